//! Having a guest write its files out.

use futures_util::TryStreamExt;
use torpor_protocol::{Abilities, Ability, Exec, Frame, Operation, Refusal, Reply};

use super::{Endpoint, Replies, Requests};
use crate::guest::{Error, Output};

/// The guest's disk has all of its files. Its writers wait until this is dropped.
#[must_use]
pub struct Flushed {
    _connection: Option<(Requests, Replies)>,
}

impl Endpoint {
    pub async fn flush(&self, abilities: &Abilities) -> Result<Flushed, Error> {
        if !abilities.has(Ability::Flush) {
            return self.run_sync().await.map(|()| Flushed { _connection: None });
        }
        let (requests, mut replies) = self.open(Operation::Flush).await?;
        match replies.next_promptly().await? {
            Frame::Message(Reply::Done) => Ok(Flushed { _connection: Some((requests, replies)) }),
            _ => Err(Error::Confused),
        }
    }

    /// The agents that earlier releases stored in their guests can only run a command.
    async fn run_sync(&self) -> Result<(), Error> {
        let sync = Exec { command: "sync".into(), timeout: Some(self.patience), ..Exec::default() };
        let last = self.exec(sync, None).await?.try_fold(None, async |_, output| Ok(Some(output))).await?;
        match last {
            Some(Output::Exited(exit)) if exit.exit_code == 0 => Ok(()),
            _ => {
                Err(Error::Refused { reason: Refusal::Invalid, message: "`sync` failed".into(), errno: None })
            }
        }
    }
}
