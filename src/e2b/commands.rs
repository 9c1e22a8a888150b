//! Commands and ptys: envd's `process.Process` service.

use axum::{Json, http::HeaderMap, response::Response, routing::post};
use base64::{Engine, prelude::BASE64_STANDARD};
use futures_util::StreamExt;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use torpor_protocol::{Env, ProcessAction, ProcessInfo, TerminalSize};
use torpor_system::{
    error::{Code, Coded},
    id::Id,
};

use super::{
    Routes,
    caller::{self, Sdk, Target, User},
    code, frames, not_supported,
    options::Others,
    relay::Relay,
};
use crate::{
    api::{error::Reply, extract::Body, wire::StartRequest},
    guest::{Output, kernel::CodeContext},
    sandbox::{Handle, IdleAction, Reading},
};

/// Of what a process was started with, as the guest keeps it for a listing.
const LONGEST_LABEL: usize = 3000;

pub fn routes() -> Routes {
    Routes::new()
        .route("/process.Process/Start", post(start))
        .route("/process.Process/Connect", post(connect))
        .route("/process.Process/List", post(list))
        .route("/process.Process/Update", post(resize))
        .route("/process.Process/SendInput", post(send_input))
        .route("/process.Process/CloseStdin", post(close_input))
        .route("/process.Process/SendSignal", post(signal))
}

#[derive(Deserialize)]
struct Start {
    process: Process,
    stdin: Option<bool>,
    pty: Option<Pty>,
    tag: Option<String>,
    #[serde(flatten)]
    others: Others,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Process {
    cmd: String,
    #[serde(default)]
    args: Vec<String>,
    envs: Option<Env>,
    cwd: Option<String>,
}

#[derive(Deserialize)]
struct Pty {
    size: TerminalSize,
}

/// Any request about one process.
#[derive(Deserialize)]
struct About {
    process: Selector,
    pty: Option<Pty>,
    input: Option<Input>,
    signal: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Selector {
    Pid(u32),
    Tag(String),
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Input {
    Stdin(String),
    Pty(String),
}

#[derive(Default, Serialize, Deserialize)]
struct Label {
    config: Option<Process>,
    tag: Option<String>,
}

impl Start {
    /// envd gives a command input unless it is told not to. cubesandbox says nothing, and sends none.
    fn into_guests(
        self,
        sdk: Sdk,
        user: Option<String>,
        timeout_s: Option<f64>,
    ) -> Result<torpor_protocol::Start, Coded> {
        self.others.refuse()?;
        let label = |config| json!(Label { config, tag: self.tag.clone() }).to_string();
        let label = [Some(self.process.clone()), None]
            .map(label)
            .into_iter()
            .find(|text| text.len() <= LONGEST_LABEL);
        let label = Some(
            label.ok_or_else(|| Code::TooLarge.with("the tag is longer than the limit of 2,900 bytes"))?,
        );
        let Process { cmd, args, envs, cwd } = self.process;
        let words: Vec<_> = [&cmd].into_iter().chain(&args).map(String::as_str).collect();
        let command = match words[..] {
            // The guest agent starts a login shell itself, and finds one where there is no bash.
            ["/bin/bash", "-l", "-c", text] => text.to_owned(),
            ["/bin/bash", "-i", "-l"] => r#"exec "$SHELL" -i"#.into(),
            _ => format!(
                "exec {}",
                shlex::try_join(words).map_err(|cause| Code::BadRequest.with(cause.to_string()))?
            ),
        };
        let (cwd, terminal) = (cwd.filter(|cwd| !cwd.is_empty()), self.pty.map(|pty| pty.size));
        let (stdin, session) = (self.stdin.unwrap_or(sdk == Sdk::E2b), None);
        let request = StartRequest {
            command: command.into(),
            timeout_s,
            cwd,
            env: envs,
            user,
            session,
            stdin,
            terminal,
            awaited: true,
        };
        Ok(torpor_protocol::Start { label, ..request.try_into()? })
    }
}

impl Label {
    fn of(info: &ProcessInfo) -> Self {
        info.label.as_ref().and_then(|label| serde_json::from_str(label).ok()).unwrap_or_default()
    }
}

impl Selector {
    /// To the SDKs a process that has ended is gone, except that they can still connect for its status.
    async fn find(self, sandbox: &Handle) -> anyhow::Result<ProcessInfo> {
        Some(self.find_even_ended(sandbox).await?).filter(|info| info.exit.is_none()).ok_or_else(not_running)
    }

    async fn find_even_ended(self, sandbox: &Handle) -> anyhow::Result<ProcessInfo> {
        match self {
            Self::Pid(pid) => sandbox.process(pid.to_string()).await,
            Self::Tag(tag) => running(sandbox)
                .await?
                .find(|info| Label::of(info).tag.as_ref() == Some(&tag))
                .ok_or_else(not_running),
        }
    }
}

fn not_running() -> anyhow::Error {
    Code::ProcessNotFound.error("no such process is running")
}

async fn running(sandbox: &Handle) -> anyhow::Result<impl Iterator<Item = ProcessInfo>> {
    let is_listed =
        |info: &ProcessInfo| info.exit.is_none() && info.session.is_none() && CodeContext::of(info).is_none();
    Ok(sandbox.processes().await?.into_iter().filter(is_listed))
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
    headers: HeaderMap,
    body: axum::body::Body,
) -> Reply<Response> {
    let mut start =
        frames::request::<Start>(&headers, body).await?.into_guests(sdk, user, timeout_s(&headers)?)?;
    let (view, _awake, timeout) = (sandbox.info(), sandbox.client().await?, start.exec.timeout);
    code::introduce(&view, &mut start.exec.env);
    let relay = Relay { sandbox: sandbox.clone(), sdk, timeout, is_pty: start.terminal.is_some() };
    // cubesandbox has no background commands, so its own are plain execs.
    if sdk == Sdk::Cube && !start.exec.stdin && !relay.is_pty {
        let mut outputs = sandbox.exec(start, None).await?;
        let Some(Output::Started { pid }) = outputs.next().await.transpose()? else {
            return Err(Code::GuestFailed.with("the guest agent did not start the command").into());
        };
        return Ok(relay.respond(pid, outputs, None));
    }
    // Nothing in a request says that it is in the background. One with no end is taken for a server.
    let is_server = sdk == Sdk::E2b
        && timeout.is_none()
        && view.idle_ttl_s.is_some()
        && view.idle_action == IdleAction::Pause;
    let in_use = (!is_server && !relay.is_pty).then(|| sandbox.attend());
    let info = sandbox.start(start).await?;
    let reading = Reading { process: info.id, offset: 0, follow: true, is_passive: false };
    Ok(relay.respond(info.pid, sandbox.read(reading, timeout).await?.1, in_use))
}

/// Gives only what the process writes from now on.
async fn connect(
    Target(sandbox): Target,
    sdk: Sdk,
    headers: HeaderMap,
    body: axum::body::Body,
) -> Reply<Response> {
    let info = frames::request::<About>(&headers, body).await?.process.find_even_ended(&sandbox).await?;
    let reading = Reading { process: info.id, offset: info.output_end, follow: true, is_passive: false };
    let (outputs, in_use) =
        (sandbox.read(reading, None).await?.1, (!info.terminal).then(|| sandbox.attend()));
    Ok(Relay { sandbox, sdk, timeout: None, is_pty: info.terminal }.respond(info.pid, outputs, in_use))
}

async fn list(Target(sandbox): Target) -> Reply<Json<Value>> {
    let processes = running(&sandbox).await?.map(|info| {
        let Label { config, tag } = Label::of(&info);
        let args = vec!["-l".into(), "-c".into(), info.command];
        let config = config.unwrap_or(Process { cmd: "/bin/bash".into(), args, ..Process::default() });
        json!({ "pid": info.pid, "config": config, "tag": tag })
    });
    Ok(Json(json!({ "processes": Vec::from_iter(processes) })))
}

async fn resize(Target(sandbox): Target, Body(about): Body<About>) -> Reply<Json<Value>> {
    let process = about.process.find(&sandbox).await?.id;
    if let Some(Pty { size }) = about.pty {
        sandbox.act(process, ProcessAction::Resize(size)).await?;
    }
    Ok(Json(json!({})))
}

async fn send_input(Target(sandbox): Target, Body(about): Body<About>) -> Reply<Json<Value>> {
    let (Input::Stdin(text) | Input::Pty(text)) = about.input.unwrap_or(Input::Stdin(String::new()));
    let bytes = BASE64_STANDARD
        .decode(text)
        .map_err(|cause| Code::BadRequest.with(format!("the input is not Base64: {cause}")))?;
    sandbox.send_input(&about.process.find(&sandbox).await?.id, &bytes, false, Id::random().as_str()).await?;
    Ok(Json(json!({})))
}

async fn close_input(Target(sandbox): Target, Body(about): Body<About>) -> Reply<Json<Value>> {
    sandbox.send_input(&about.process.find(&sandbox).await?.id, &[], true, Id::random().as_str()).await?;
    Ok(Json(json!({})))
}

async fn signal(Target(sandbox): Target, Body(about): Body<About>) -> Reply<Json<Value>> {
    let number = match about.signal.as_deref().unwrap_or_default() {
        "SIGNAL_SIGKILL" => libc::SIGKILL,
        "SIGNAL_SIGTERM" => libc::SIGTERM,
        other => return Err(not_supported(format_args!("the signal {other:.40?}")).into()),
    };
    sandbox.act(about.process.find(&sandbox).await?.id, ProcessAction::Signal(number)).await?;
    Ok(Json(json!({})))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use torpor_fuzz::{config, mutated};

    use super::*;
    use crate::api::extract;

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
            let Ok(torpor_protocol::Start { exec, .. }) = start.into_guests(Sdk::E2b, None, None) else { return Ok(()) };
            match &words[1..] {
                [shell @ .., text] if shell == ["/bin/bash", "-l", "-c"] => prop_assert_eq!(&exec.command, text),
                _ => prop_assert_eq!(shlex::split(&exec.command), Some(words)),
            }
        }
    }
}
