//! Running a command in a guest that an earlier release stored. It still has that release's agent, which ties a
//! plain command to its connection, so a pause ends the command.

use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use tokio::time::{Instant, timeout_at};
use tokio_util::task::AbortOnDropHandle;
use torpor_protocol::{Exec, Exit, Frame, Operation, Refusal, Reply};

use super::{Endpoint, Replies, upload};
use crate::guest::{Error, Output, Upload};

impl Endpoint {
    /// Runs a command. The stream ends after [`Output::Exited`] or an error, and dropping it
    /// sooner kills the command.
    pub async fn exec_on_connection(
        &self,
        exec: Exec,
        input: Option<Upload>,
    ) -> Result<impl Stream<Item = Result<Output, Error>> + use<>, Error> {
        let exec = Exec { stdin: input.is_some(), ..exec };
        let limit = exec.timeout;
        let (mut requests, mut replies) = self.open(Operation::Exec(exec)).await?;
        let Frame::Message(Reply::Started { pid }) = replies.next_promptly().await? else {
            return Err(Error::Confused);
        };
        // The guest enforces the timeout. This is for one that does not.
        let deadline = limit.map(|limit| Instant::now() + limit + self.patience);
        let feeder = AbortOnDropHandle::new(tokio::spawn(async move {
            if let Some(input) = input {
                let _ = upload(&mut requests, input, None).await;
            }
            // Closing this half would read as hanging up.
            std::future::pending::<()>().await;
        }));
        let rest = stream::try_unfold(Some((replies, feeder)), move |open| async move {
            let Some((mut replies, feeder)) = open else { return Ok(None) };
            let output = match deadline {
                Some(deadline) if deadline <= Instant::now() => Output::Exited(Exit::TIMED_OUT),
                Some(deadline) => timeout_at(deadline, replies.output())
                    .await
                    .unwrap_or(Ok(Output::Exited(Exit::TIMED_OUT)))?,
                None => replies.output().await?,
            };
            let open = (!matches!(output, Output::Exited(_))).then_some((replies, feeder));
            Ok(Some((output, open)))
        });
        Ok(stream::once(std::future::ready(Ok(Output::Started { pid }))).chain(rest))
    }

    /// For an agent that cannot be asked to flush.
    pub(super) async fn run_sync(&self) -> Result<(), Error> {
        let sync = Exec { command: "sync".into(), timeout: Some(self.patience), ..Exec::default() };
        let last = self
            .exec_on_connection(sync, None)
            .await?
            .try_fold(None, async |_, output| Ok(Some(output)))
            .await?;
        match last {
            Some(Output::Exited(exit)) if exit.exit_code == 0 => Ok(()),
            _ => {
                Err(Error::Refused { reason: Refusal::Invalid, message: "`sync` failed".into(), errno: None })
            }
        }
    }
}

impl Replies {
    async fn output(&mut self) -> Result<Output, Error> {
        match self.next_news().await? {
            Frame::Data(bytes) => Ok(Output::Stdout(bytes)),
            Frame::Stderr(bytes) => Ok(Output::Stderr(bytes)),
            Frame::Message(Reply::Exited(exit)) => Ok(Output::Exited(exit)),
            _ => Err(Error::Confused),
        }
    }
}
