//! A guest's processes and sessions, across any number of pauses.
//!
//! A pause ends every connection. Each request here may be repeated, and a reader goes on from its offset.

use std::{sync::Arc, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use futures_util::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use torpor_protocol::{
    DATA_BYTES, Operation, ProcessAction, ProcessInfo, ProcessRequest, Reply, SessionInfo, Start,
};
use torpor_system::{
    error::{Code, Coded, stopping},
    id::Id,
};

use super::{GuestClient, Handle};
use crate::guest::{Error, Output, Position};

pub type Outputs = BoxStream<'static, anyhow::Result<Output>>;

/// How a process's output is to be read.
#[derive(Clone, Debug, Default)]
pub struct Reading {
    pub process: String,
    pub offset: u64,
    /// Whether to go on until it exits. That is no use of the sandbox, and waits out a pause.
    pub follow: bool,
    /// Whether a sandbox that is paused at the start is left so.
    pub is_passive: bool,
}

/// What a guest is asked when this is dropped, as by a client that leaves. That waits until the sandbox runs.
pub struct Parting(Arc<Handle>, Option<Operation>);

impl Parting {
    pub fn new(sandbox: &Arc<Handle>, operation: Operation) -> Self {
        Self(sandbox.clone(), Some(operation))
    }

    pub fn cancel(&mut self) {
        self.1 = None;
    }
}

impl Drop for Parting {
    fn drop(&mut self) {
        let sandbox = self.0.clone();
        if let Some(operation) = self.1.take().filter(|_| !sandbox.stopping.is_cancelled()) {
            tokio::spawn(async move { sandbox.ask_guest(operation, false).await });
        }
    }
}

impl Handle {
    /// Repeats `exchange` for as long as pauses cut into it. Unless it `wakes` the sandbox, it waits them out.
    async fn persist<T, F: Future<Output = anyhow::Result<T>>>(
        &self,
        wakes: bool,
        exchange: impl Fn(GuestClient) -> F,
    ) -> anyhow::Result<T> {
        loop {
            match exchange(if wakes { self.another_client().await? } else { self.when_running().await? })
                .await
            {
                Err(error) if is_interruption(&error) => {}
                outcome => return outcome,
            }
        }
    }

    pub async fn ask_guest(&self, operation: Operation, wakes: bool) -> anyhow::Result<Reply> {
        let _seat = wakes.then(|| self.seat()).transpose()?;
        self.exchange(operation, wakes).await
    }

    async fn exchange(&self, operation: Operation, wakes: bool) -> anyhow::Result<Reply> {
        self.persist(wakes, |client| {
            let operation = operation.clone();
            async move { client.ask(operation).await }
        })
        .await
    }

    /// Gives it an id, unless it has one. If the guest knows that id, nothing more is started.
    pub async fn start(&self, start: Start) -> anyhow::Result<ProcessInfo> {
        let _seat = self.seat()?;
        self.spawn(start).await
    }

    pub(super) async fn spawn(&self, start: Start) -> anyhow::Result<ProcessInfo> {
        let id = if start.id.is_empty() { Id::random().to_string() } else { start.id.clone() };
        let reply = self.persist(true, |client| {
            let start = Start { id: id.clone(), ..start.clone() };
            async move {
                let start = Start { exec: client.complete(start.exec)?, ..start };
                client.ask(Operation::Process(ProcessRequest::Start(start.into()))).await
            }
        });
        let Reply::Process(info) = reply.await? else { return Err(confused()) };
        Ok(ProcessInfo { id, ..info })
    }

    pub async fn processes(&self) -> anyhow::Result<Vec<ProcessInfo>> {
        let Reply::Processes(all) = self.ask_guest(Operation::Process(ProcessRequest::List), true).await?
        else {
            return Err(confused());
        };
        Ok(all)
    }

    pub async fn process(&self, process: String) -> anyhow::Result<ProcessInfo> {
        let Reply::Process(info) = self.act(process, ProcessAction::Describe).await? else {
            return Err(confused());
        };
        Ok(info)
    }

    pub async fn act(&self, process: String, action: ProcessAction) -> anyhow::Result<Reply> {
        self.ask_guest(Operation::Process(ProcessRequest::Act(process, action)), true).await
    }

    pub async fn sessions(&self) -> anyhow::Result<Vec<SessionInfo>> {
        let Reply::Sessions(all) = self.ask_guest(Operation::Process(ProcessRequest::Sessions), true).await?
        else {
            return Err(confused());
        };
        Ok(all)
    }

    pub async fn end_session(&self, name: String) -> anyhow::Result<()> {
        self.ask_guest(Operation::Process(ProcessRequest::EndSession(name)), true).await.map(drop)
    }

    /// Returns once the guest has it all. Sent again with the same `token`, none of it arrives twice.
    pub async fn send_input(
        &self,
        process: &str,
        bytes: &[u8],
        close: bool,
        token: &str,
    ) -> anyhow::Result<()> {
        let _seat = self.seat()?;
        self.push_input(process, bytes, close, token, true).await
    }

    pub(super) async fn push_input(
        &self,
        process: &str,
        bytes: &[u8],
        close: bool,
        token: &str,
        wakes: bool,
    ) -> anyhow::Result<()> {
        let count = bytes.len().div_ceil(DATA_BYTES).max(1);
        for (at, piece) in bytes.chunks(DATA_BYTES).chain([&[][..]]).take(count).enumerate() {
            let input = ProcessAction::Input {
                token: format!("{token}.{at}"),
                base64: BASE64_STANDARD.encode(piece),
                close: close && at + 1 == count,
            };
            let operation = Operation::Process(ProcessRequest::Act(process.into(), input));
            // Waiting for a process to read ends a sleep, but must not undo a user's pause.
            let mut wakes = wakes;
            loop {
                self.activity.stir();
                let reply = self.exchange(operation.clone(), std::mem::take(&mut wakes)).await?;
                self.activity.stir();
                let Reply::Alive = reply else { break };
            }
        }
        Ok(())
    }

    /// A follower gets an error as the daemon stops, so that it can come back to the next one.
    pub async fn output(self: &Arc<Self>, reading: Reading) -> anyhow::Result<(ProcessInfo, Outputs)> {
        let (info, outputs) = self.read(reading, None).await?;
        let until_stop = stream::unfold(Some((outputs, self.stopping.clone())), |open| async move {
            let (mut outputs, stop) = open?;
            match stop.run_until_cancelled(outputs.next()).await {
                Some(output) => Some((output?, Some((outputs, stop)))),
                None => Some((Err(stopping()), None)),
            }
        });
        Ok((info, until_stop.boxed()))
    }

    /// The same with no regard for a stop. `limit` is the process's timeout, for a guest that ignores it.
    pub async fn read(
        self: &Arc<Self>,
        reading: Reading,
        limit: Option<Duration>,
    ) -> anyhow::Result<(ProcessInfo, Outputs)> {
        self.read_as(reading, false, limit, self.seat()?).await
    }

    /// `seat` is held for as long as the stream is.
    pub(super) async fn read_as(
        self: &Arc<Self>,
        reading: Reading,
        is_owner: bool,
        limit: Option<Duration>,
        seat: impl Send + 'static,
    ) -> anyhow::Result<(ProcessInfo, Outputs)> {
        let (info, outputs) = self.open(&reading, is_owner, limit).await?;
        // A pid may have gone to another process by the next connection.
        let reading = Reading { process: info.id.clone(), is_passive: reading.follow, ..reading };
        let viewer = (info.terminal && reading.follow).then(|| self.viewers.clone());
        let state = (self.clone(), reading, outputs, (seat, viewer));
        let outputs =
            stream::try_unfold(state, move |(sandbox, mut reading, mut outputs, seat)| async move {
                // The guest may have fallen asleep while this reader was not reading, with output still to send.
                sandbox.activity.stir();
                let output = loop {
                    match outputs.try_next().await {
                        Err(error) if is_interruption(&error) => {
                            outputs = sandbox.open(&reading, is_owner, limit).await?.1
                        }
                        output => break output?,
                    }
                };
                Ok(output.map(|output| {
                    reading.offset = output.after(reading.offset);
                    (output, (sandbox, reading, outputs, seat))
                }))
            });
        Ok((info, outputs.boxed()))
    }

    async fn open(
        &self,
        reading: &Reading,
        is_owner: bool,
        limit: Option<Duration>,
    ) -> anyhow::Result<(ProcessInfo, Outputs)> {
        let Reading { process, offset, follow, is_passive } = reading;
        let from = Position { offset: *offset, follow: *follow, is_owner };
        self.persist(!is_passive, |client| client.output(process.clone(), from, limit)).await
    }
}

fn is_interruption(error: &anyhow::Error) -> bool {
    error.downcast_ref::<Coded>().is_some_and(|coded| coded.code == Code::Interrupted)
}

fn confused() -> anyhow::Error {
    Code::GuestFailed.error(Error::Confused.to_string())
}
