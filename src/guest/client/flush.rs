//! Having a guest write its files out.

use torpor_protocol::{Abilities, Ability, Frame, Operation, Reply};

use super::{Endpoint, Replies, Requests};
use crate::guest::Error;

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
}
