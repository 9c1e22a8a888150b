//! Running commands: the part of envd's `process.Process` service that `commands.run` needs.

use std::{
    convert::Infallible,
    pin::pin,
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use axum::{
    Extension, Json,
    http::{HeaderMap, header},
    response::IntoResponse,
    routing::post,
};
use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::{
    Routes,
    caller::{self, Sdk, Target, User},
    frames::{self, WholeCharacters},
    not_supported,
    options::Others,
};
use crate::{
    api::{
        error::Reply,
        extract::{self, Body},
        wire::ExecRequest,
    },
    guest::{
        Output,
        protocol::{Env, Exec, Exit},
    },
    host::{
        error::{Code, Coded},
        id::Id,
        lock,
    },
};

/// The longest that a stream stays silent.
const KEEPALIVE: Duration = Duration::from_secs(30);
const KILLED: Exit = Exit::with(128 + libc::SIGKILL);

pub fn routes() -> Routes {
    Routes::new()
        .route("/process.Process/Start", post(start))
        .route("/process.Process/SendSignal", post(kill))
        .layer(Extension(Commands::default()))
}

#[derive(Deserialize)]
struct Start {
    process: Process,
    #[serde(default)]
    stdin: bool,
    pty: Option<Value>,
    #[serde(flatten)]
    others: Others,
}

#[derive(Deserialize)]
struct Process {
    cmd: String,
    #[serde(default)]
    args: Vec<String>,
    envs: Option<Env>,
    cwd: Option<String>,
}

#[derive(Deserialize)]
struct Signal {
    process: Selector,
    signal: String,
}

#[derive(Deserialize)]
struct Selector {
    pid: u32,
}

/// Those that were started here. Each stays alive for as long as it is relayed.
type Commands = Arc<Mutex<Vec<Weak<Command>>>>;

struct Command {
    sandbox: Id,
    pid: u32,
    killed: CancellationToken,
}

impl Start {
    fn into_exec(self, user: Option<String>, timeout_s: Option<f64>) -> Result<Exec, Coded> {
        self.others.refuse()?;
        if self.pty.is_some() || self.stdin {
            return Err(not_supported(if self.stdin { "a command's standard input" } else { "a pty" }));
        }
        let Process { cmd, args, envs, cwd } = self.process;
        let words: Vec<_> = [&cmd].into_iter().chain(&args).map(String::as_str).collect();
        let command = match words[..] {
            // The guest agent starts a login shell itself, and finds one where there is no bash.
            ["/bin/bash", "-l", "-c", text] => text.to_owned(),
            _ => format!(
                "exec {}",
                shlex::try_join(words).map_err(|cause| Code::BadRequest.with(cause.to_string()))?
            ),
        };
        ExecRequest { command, timeout_s, cwd: cwd.filter(|cwd| !cwd.is_empty()), env: envs, user }.try_into()
    }
}

fn timeout_s(headers: &HeaderMap) -> Result<Option<f64>, Coded> {
    let Some(text) = caller::text(headers, "connect-timeout-ms") else { return Ok(None) };
    let milliseconds: f64 =
        text.parse().map_err(|_| Code::BadRequest.with("Connect-Timeout-Ms must be a number"))?;
    Ok(Some(milliseconds / 1000.0))
}

async fn start(
    Target(sandbox): Target,
    sdk: Sdk,
    User(user): User,
    Extension(commands): Extension<Commands>,
    headers: HeaderMap,
    body: axum::body::Body,
) -> Reply<impl IntoResponse> {
    if caller::text(&headers, "content-type").is_some_and(|kind| kind.ends_with("proto")) {
        return Err(not_supported("binary protobuf").into());
    }
    let body = extract::collect(body, frames::HEADER).await?;
    let exec =
        extract::parse::<Start>(frames::only_message(&body)?)?.into_exec(user, timeout_s(&headers)?)?;
    // cubesandbox also gives up after a silence as long as the timeout, and would race the guest to it.
    let keepalive = exec.timeout.map_or(KEEPALIVE, |timeout| (timeout / 3).min(KEEPALIVE));
    let mut outputs = Box::pin(sandbox.lease().await?.exec(exec, None).await?);
    let Some(Output::Started { pid }) = outputs.next().await.transpose()? else {
        return Err(Code::GuestFailed.with("the guest agent did not start the command").into());
    };
    let command = Arc::new(Command { sandbox: sandbox.id.clone(), pid, killed: CancellationToken::new() });
    let mut commands = lock(&commands);
    commands.retain(|command| command.strong_count() > 0);
    commands.push(Arc::downgrade(&command));

    let (client, mut frames) = mpsc::channel(4);
    tokio::spawn(Relay { client, sdk, keepalive }.run(command, outputs));
    let frames = stream::poll_fn(move |context| frames.poll_recv(context)).map(Ok::<_, Infallible>);
    Ok(([(header::CONTENT_TYPE, "application/connect+json")], axum::body::Body::from_stream(frames)))
}

async fn kill(
    Target(sandbox): Target,
    Extension(commands): Extension<Commands>,
    Body(Signal { process: Selector { pid }, signal }): Body<Signal>,
) -> Reply<Json<Value>> {
    if signal != "SIGNAL_SIGKILL" {
        return Err(not_supported(format_args!("the signal {signal:.40?}")).into());
    }
    let is_it = |command: &Arc<Command>| command.sandbox == sandbox.id && command.pid == pid;
    let found = lock(&commands).iter().rev().filter_map(Weak::upgrade).find(is_it);
    found.ok_or_else(|| Code::FileNotFound.with(format!("no command has the pid {pid}")))?.killed.cancel();
    Ok(Json(json!({})))
}

/// Carries one command's output to its client.
struct Relay {
    client: mpsc::Sender<Bytes>,
    sdk: Sdk,
    keepalive: Duration,
}

impl Relay {
    async fn run(self, command: Arc<Command>, outputs: impl Stream<Item = anyhow::Result<Output>>) {
        self.event(json!({ "start": { "pid": command.pid } })).await;
        let mut streams = [("stdout", WholeCharacters::default()), ("stderr", WholeCharacters::default())];
        // Any way out of this drops the outputs, which kills the command if it is still running.
        let outcome = tokio::select! {
            outcome = self.follow(outputs, &mut streams) => outcome,
            () = command.killed.cancelled() => Ok(KILLED),
            // e2b leaves its background commands by hanging up, and expects them to run on.
            () = self.client.closed(), if self.sdk == Sdk::Cube => return,
        };
        drop(command);
        for (name, stream) in &mut streams {
            self.data(name, &stream.finish()).await;
        }
        let last = match outcome.map_err(|error| Coded::from(&error)) {
            // e2b raises its TimeoutException for this. cubesandbox has none, so it gets the exit code.
            Ok(Exit { timed_out: true, .. }) if self.sdk == Sdk::E2b => {
                frames::failure("deadline_exceeded", "the command timed out, and was killed")
            }
            Ok(exit @ Exit { exit_code, .. }) => {
                let why = exit.explanation().filter(|_| !exit.timed_out).map(|why| format!(": {why}"));
                let status = format!("exit status {exit_code}{}", why.unwrap_or_default());
                let error = (exit_code != 0).then_some(&status);
                let end = json!({ "exitCode": exit_code, "exited": true, "status": status, "error": error });
                self.event(json!({ "end": end })).await;
                frames::end()
            }
            Err(Coded { code: Code::Interrupted, message }) => frames::failure("canceled", &message),
            Err(Coded { message, .. }) => frames::failure("internal", &message),
        };
        let _ = self.client.send(last).await;
    }

    async fn follow(
        &self,
        outputs: impl Stream<Item = anyhow::Result<Output>>,
        [stdout, stderr]: &mut [(&str, WholeCharacters); 2],
    ) -> anyhow::Result<Exit> {
        let mut outputs = pin!(outputs);
        loop {
            let Ok(output) = tokio::time::timeout(self.keepalive, outputs.next()).await else {
                // A client that is not reading needs none.
                let _ = self.client.try_send(frames::event(json!({ "keepalive": {} })));
                continue;
            };
            let ((name, stream), bytes) = match output.transpose()? {
                Some(Output::Stdout(bytes)) => (&mut *stdout, bytes),
                Some(Output::Stderr(bytes)) => (&mut *stderr, bytes),
                Some(Output::Exited(exit)) => return Ok(exit),
                _ => return Err(Code::GuestFailed.error("the guest agent gave no exit code")),
            };
            self.data(name, &stream.push(&bytes)).await;
        }
    }

    async fn data(&self, name: &str, bytes: &[u8]) {
        if !bytes.is_empty() {
            self.event(json!({ "data": { name: BASE64_STANDARD.encode(bytes) } })).await;
        }
    }

    async fn event(&self, event: Value) {
        let _ = self.client.send(frames::event(event)).await;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::host::mutation::{config, mutated};

    const STARTS: [&str; 2] = [
        r#"{"process":{"cmd":"/bin/bash","args":["-l","-c","echo $A"],"envs":{"A":"b"},"cwd":"/"},"stdin":false}"#,
        r#"{"process":{"cmd":"printf","args":["%s and more","it's $(quoted)",""]},"tag":null}"#,
    ];

    proptest! {
        #![proptest_config(config())]

        #[test]
        fn fuzz_a_connect_frames_command(json in mutated(&STARTS)) {
            let Ok(start) = extract::parse::<Start>(&json) else { return Ok(()) };
            let words = [&["exec".into(), start.process.cmd.clone()], &start.process.args[..]].concat();
            let Ok(exec) = start.into_exec(None, None) else { return Ok(()) };
            match &words[1..] {
                [shell @ .., text] if shell == ["/bin/bash", "-l", "-c"] => prop_assert_eq!(&exec.command, text),
                _ => prop_assert_eq!(shlex::split(&exec.command), Some(words)),
            }
        }
    }
}
