//! A guest's processes and sessions, across any number of pauses.
//!
//! A pause ends every connection. Each request here may be repeated, and a reader goes on from its offset.

use std::{sync::Arc, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use futures_util::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use tokio_util::task::AbortOnDropHandle;
use torpor_protocol::{
    DATA_BYTES, Exec, Operation, ProcessAction, ProcessInfo, ProcessRequest, Reply, SessionInfo, Start,
};
use torpor_system::{
    detached,
    error::{Code, Coded, stopping},
    id::Id,
};

use super::{Handle, Lease};
use crate::guest::{Error, Output, Upload};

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

    fn kill(sandbox: &Arc<Handle>, process: &str) -> Self {
        Self::new(sandbox, Operation::Process(ProcessRequest::Act(process.into(), ProcessAction::Remove)))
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
        exchange: impl Fn(Lease) -> F,
    ) -> anyhow::Result<T> {
        loop {
            match exchange(if wakes { self.lease().await? } else { self.when_running().await? }).await {
                Err(error) if is_interruption(&error) => {}
                outcome => return outcome,
            }
        }
    }

    pub async fn ask_guest(&self, operation: Operation, wakes: bool) -> anyhow::Result<Reply> {
        self.persist(wakes, |lease| {
            let operation = operation.clone();
            async move { lease.ask(operation).await }
        })
        .await
    }

    /// Gives it an id, unless it has one. If the guest knows that id, nothing more is started.
    pub async fn start(&self, start: Start) -> anyhow::Result<ProcessInfo> {
        let id = if start.id.is_empty() { Id::random().to_string() } else { start.id.clone() };
        let reply = self.persist(true, |lease| {
            let start = Start { id: id.clone(), exec: lease.complete(start.exec.clone()), ..start.clone() };
            async move { lease.ask(Operation::Process(ProcessRequest::Start(start.into()))).await }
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
        let (_seat, count) = (self.follower()?, bytes.len().div_ceil(DATA_BYTES).max(1));
        for (at, piece) in bytes.chunks(DATA_BYTES).chain([&[][..]]).take(count).enumerate() {
            let input = ProcessAction::Input {
                token: format!("{token}.{at}"),
                base64: BASE64_STANDARD.encode(piece),
                close: close && at + 1 == count,
            };
            let operation = Operation::Process(ProcessRequest::Act(process.into(), input));
            // Waiting for a process to read must not undo a pause.
            let mut wakes = true;
            while let Reply::Alive = self.ask_guest(operation.clone(), std::mem::take(&mut wakes)).await? {}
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
        let seat = self.follower()?;
        let (info, outputs) = self.open(&reading, limit).await?;
        // A pid may have gone to another process by the next connection.
        let reading = Reading { process: info.id.clone(), is_passive: reading.follow, ..reading };
        let is_terminal = info.terminal;
        let state = (self.clone(), reading, outputs, seat);
        let outputs =
            stream::try_unfold(state, move |(sandbox, mut reading, mut outputs, seat)| async move {
                let output = loop {
                    match outputs.try_next().await {
                        Err(error) if is_interruption(&error) => {
                            outputs = sandbox.open(&reading, limit).await?.1
                        }
                        output => break output?,
                    }
                };
                // Somebody is watching it work.
                drop(is_terminal.then(|| sandbox.hold()));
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
        limit: Option<Duration>,
    ) -> anyhow::Result<(ProcessInfo, Outputs)> {
        let Reading { process, offset, follow, is_passive } = reading;
        self.persist(!is_passive, |lease| lease.output(process.clone(), (*offset, *follow), limit)).await
    }

    /// Runs a command, in a session if one is named. Dropping the stream before [`Output::Exited`] kills it.
    pub async fn exec(self: &Arc<Self>, start: Start, input: Option<Upload>) -> anyhow::Result<Outputs> {
        let lease = self.lease().await?;
        if start.session.is_none() {
            return Ok(lease.exec(start.exec, input).await?.boxed());
        }
        let (sandbox, limit) = (self.clone(), start.exec.timeout);
        let start = Start { exec: Exec { stdin: input.is_some(), ..start.exec }, is_awaited: true, ..start };
        let (started, mut leash) = detached(async move {
            let started = sandbox.start(start).await?;
            anyhow::Ok((started.clone(), Parting::kill(&sandbox, &started.id)))
        })
        .await?;
        let feeder = input
            .map(|input| AbortOnDropHandle::new(tokio::spawn(self.clone().feed(started.id.clone(), input))));
        let reading = Reading { process: started.id, offset: 0, follow: true, is_passive: true };
        let outputs = self.read(reading, limit).await?.1.inspect_ok(move |output| {
            // A guest that has not said so itself may still be running it.
            if matches!(output, Output::Exited(exit) if !exit.timed_out) {
                leash.cancel();
            }
            let _held = (&lease, &feeder);
        });
        Ok(stream::iter([Ok(Output::Started { pid: started.pid })]).chain(outputs).boxed())
    }

    async fn feed(self: Arc<Self>, process: String, mut input: Upload) -> anyhow::Result<()> {
        while let Some(bytes) = input.try_next().await? {
            self.send_input(&process, &bytes, false, Id::random().as_str()).await?;
        }
        self.send_input(&process, &[], true, "end").await
    }
}

fn is_interruption(error: &anyhow::Error) -> bool {
    error.downcast_ref::<Coded>().is_some_and(|coded| coded.code == Code::Interrupted)
}

fn confused() -> anyhow::Error {
    Code::GuestFailed.error(Error::Confused.to_string())
}
