//! Asking after what the guest keeps between connections.

use std::time::Duration;

use futures_util::{Stream, stream};
use tokio::time::{Instant, timeout_at};
use torpor_protocol::{
    Exit, Findings, Frame, Operation, ProcessAction, ProcessInfo, ProcessRequest, Reply, Survey,
};

use super::{Endpoint, Replies, Requests, send};
use crate::guest::{Error, Output};

/// Where a read of a process's output begins, and how it goes on. [`ProcessAction::Read`] describes the fields.
#[derive(Clone, Copy, Debug, Default)]
pub struct Position {
    pub offset: u64,
    pub follow: bool,
    pub is_owner: bool,
}

impl Endpoint {
    /// For an operation with one reply, which the guest may hold back for `wait`.
    pub async fn ask(&self, operation: Operation, wait: Duration) -> Result<Reply, Error> {
        let (_requests, mut replies) = self.open(operation).await?;
        replies.patience += wait;
        match replies.next_promptly().await? {
            Frame::Message(reply) => Ok(reply),
            _ => Err(Error::Confused),
        }
    }

    pub async fn survey(&self, survey: Survey) -> Result<Findings, Error> {
        let Reply::Findings(findings) = self.ask(Operation::Survey(survey), Duration::ZERO).await? else {
            return Err(Error::Confused);
        };
        Ok(findings)
    }

    /// Reads a process's output from `offset`. `limit` is its timeout, for a guest that does not enforce that.
    pub async fn output(
        &self,
        process: String,
        Position { offset, follow, is_owner }: Position,
        limit: Option<Duration>,
    ) -> Result<(ProcessInfo, impl Stream<Item = Result<Output, Error>> + use<>), Error> {
        let read = ProcessRequest::Act(process, ProcessAction::Read { offset, follow, is_owner });
        let (requests, mut replies) = self.open(Operation::Process(read)).await?;
        let Frame::Message(Reply::Process(info)) = replies.next_promptly().await? else {
            return Err(Error::Confused);
        };
        let deadline = limit.map(|limit| Instant::now() + limit + self.patience);
        let outputs = stream::try_unfold(Some((requests, replies)), move |open| async move {
            let Some((mut requests, mut replies)) = open else { return Ok(None) };
            let next = next_output(&mut requests, &mut replies, follow);
            let output = match deadline {
                Some(deadline) if deadline <= Instant::now() => {
                    drop(next);
                    None
                }
                Some(deadline) => timeout_at(deadline, next).await.ok(),
                None => Some(next.await),
            };
            Ok(match output.transpose()? {
                None => Some((Output::Exited(Exit::TIMED_OUT), None)),
                Some(Some(exited @ Output::Exited(_))) => {
                    // The guest may forget the process once it hears this, so nothing may wait for it.
                    tokio::spawn(async move {
                        send(&mut requests, Frame::End, replies.patience).await?;
                        replies.next_promptly().await
                    });
                    Some((exited, None))
                }
                Some(output) => output.map(|output| (output, Some((requests, replies)))),
            })
        });
        Ok((info, outputs))
    }
}

async fn next_output(
    requests: &mut Requests,
    replies: &mut Replies,
    follow: bool,
) -> Result<Option<Output>, Error> {
    loop {
        return Ok(Some(
            match if follow { replies.next().await? } else { replies.next_promptly().await? } {
                Frame::Data(bytes) => Output::Stdout(bytes),
                Frame::Stderr(bytes) => Output::Stderr(bytes),
                Frame::Message(Reply::Dropped(count)) => Output::Dropped(count),
                Frame::Message(Reply::Exited(exit)) => Output::Exited(exit),
                Frame::Message(Reply::Done) if !follow => return Ok(None),
                Frame::Message(Reply::Alive) => {
                    send(requests, Frame::End, replies.patience).await?;
                    continue;
                }
                _ => return Err(Error::Confused),
            },
        ));
    }
}
