//! Carrying one process's output to its client, as Connect events.

use std::{convert::Infallible, sync::Arc, time::Duration};

use axum::response::{IntoResponse, Response};
use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::sync::mpsc;
use torpor_protocol::Exit;
use torpor_system::error::{Code, Coded};

use super::{
    caller::{Sdk, not_running},
    errors,
    frames::{self, WholeCharacters},
};
use crate::{
    guest::Output,
    sandbox::{Handle, Outputs},
    scheduler::InUse,
};

/// The longest that a stream stays silent.
const KEEPALIVE: Duration = Duration::from_secs(30);

pub struct Relay {
    pub sandbox: Arc<Handle>,
    pub sdk: Sdk,
    pub timeout: Option<Duration>,
    pub is_pty: bool,
}

struct Client(mpsc::Sender<Bytes>);

impl Relay {
    pub fn respond(self, pid: u32, outputs: Outputs, in_use: Option<InUse>) -> Response {
        let (client, mut frames) = mpsc::channel(4);
        tokio::spawn(self.run(Client(client), pid, outputs, in_use));
        let frames = stream::poll_fn(move |context| frames.poll_recv(context)).map(Ok::<_, Infallible>);
        (frames::CONTENT_TYPE, axum::body::Body::from_stream(frames)).into_response()
    }

    async fn run(self, client: Client, pid: u32, outputs: Outputs, in_use: Option<InUse>) {
        client.event(json!({ "start": { "pid": pid } })).await;
        let mut streams = [("stdout", WholeCharacters::default()), ("stderr", WholeCharacters::default())];
        let outcome = tokio::select! {
            outcome = self.follow(&client, outputs, &mut streams) => outcome,
            // e2b leaves its background commands by hanging up, and expects them to run on.
            () = client.0.closed() => return,
        };
        drop(in_use);
        for (name, stream) in &mut streams {
            client.data(name, &stream.finish()).await;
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
                client.event(json!({ "end": end })).await;
                frames::end()
            }
            // Only a kill interrupts a process. e2b raises its SandboxNotRunningException for this error.
            Err(Coded { code: Code::Interrupted, .. }) if self.sdk == Sdk::E2b => {
                let why = "the sandbox was killed or reached its end of life";
                errors::last_frame(&not_running(self.sandbox.id.as_str(), why))
            }
            Err(error) => errors::last_frame(&error),
        };
        let _ = client.0.send(last).await;
    }

    async fn follow(
        &self,
        client: &Client,
        mut outputs: Outputs,
        [stdout, stderr]: &mut [(&str, WholeCharacters); 2],
    ) -> anyhow::Result<Exit> {
        // cubesandbox also gives up after a silence as long as the timeout, and would race the guest to it.
        let keepalive = self.timeout.map_or(KEEPALIVE, |timeout| (timeout / 3).min(KEEPALIVE));
        loop {
            let Ok(output) = tokio::time::timeout(keepalive, outputs.next()).await else {
                // A client that is not reading needs none.
                let _ = client.0.try_send(frames::event(json!({ "keepalive": {} })));
                continue;
            };
            match output.transpose()? {
                Some(Output::Stdout(bytes)) if self.is_pty => client.data("pty", &bytes).await,
                Some(Output::Stdout(bytes)) => client.data(stdout.0, &stdout.1.push(&bytes)).await,
                Some(Output::Stderr(bytes)) => client.data(stderr.0, &stderr.1.push(&bytes)).await,
                Some(Output::Dropped(count)) => client.data(stderr.0, Output::gap(count).as_bytes()).await,
                Some(Output::Exited(exit)) => return Ok(exit),
                _ => return Err(Code::GuestFailed.error("the guest agent gave no exit code")),
            }
        }
    }
}

impl Client {
    async fn data(&self, name: &str, bytes: &[u8]) {
        if !bytes.is_empty() {
            self.event(json!({ "data": { name: BASE64_STANDARD.encode(bytes) } })).await;
        }
    }

    async fn event(&self, event: Value) {
        let _ = self.0.send(frames::event(event)).await;
    }
}
