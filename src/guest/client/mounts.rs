//! Answering a guest's calls about the files in its mounts.

use std::sync::Arc;

use futures_util::{SinkExt, StreamExt};
use torpor_protocol::{
    Codec, Frame, Operation,
    mounts::{Answer, Call},
};
use torpor_system::blocking;
use torpor_volumes::Mounted;

use super::Endpoint;
use crate::guest::Error;

impl Endpoint {
    /// Returns when the connection breaks, or the guest hangs up.
    pub async fn answer_calls(&self, mounted: Arc<Mounted>) -> Result<(), Error> {
        let (mut answers, replies) = self.open(Operation::AnswerCalls).await?;
        let mut calls = replies.frames.map_decoder(|_| Codec::<Call>::default());
        while let Some(Frame::Message(call)) = calls.next().await.transpose()? {
            let Some(Frame::Data(data)) = calls.next().await.transpose()? else { break };
            let mounted = mounted.clone();
            let (answer, data) = blocking(move || mounted.answer(call, &data)).await;
            answers.feed(Frame::Message(answer)).await?;
            answers.send(Frame::<Answer>::Data(data.into())).await?;
        }
        Ok(())
    }
}
