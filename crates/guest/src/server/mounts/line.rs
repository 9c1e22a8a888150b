//! The connection that carries calls about mounted files to the host. A call waits for as long as there is none.

use std::{
    io,
    sync::{Mutex, MutexGuard, mpsc},
};

use bytes::Bytes;
use futures_util::{SinkExt, StreamExt};
use tokio::sync::watch;
use tokio_util::codec::FramedRead;
use torpor_common::lock;
use torpor_protocol::{
    Codec, Frame,
    mounts::{Answer, Call},
};

use crate::server::{Incoming, Outgoing};

#[derive(Default)]
pub struct Line {
    turn: Mutex<()>,
    waiting: watch::Sender<Option<Waiting>>,
    /// Changes to end the present connection.
    hang_ups: watch::Sender<()>,
}

#[derive(Clone)]
struct Waiting {
    call: Call,
    data: Bytes,
    caller: mpsc::Sender<(Answer, Bytes)>,
}

/// No other thread makes a call until this is dropped.
pub struct Turn<'a> {
    line: &'a Line,
    _held: MutexGuard<'a, ()>,
}

impl Line {
    pub fn turn(&self) -> Turn<'_> {
        Turn { line: self, _held: lock(&self.turn) }
    }

    pub fn is_busy(&self) -> bool {
        self.waiting.borrow().is_some()
    }

    /// Carries calls until the connection breaks, or another takes its place. All must be carried by one thread.
    pub async fn carry(&self, incoming: &mut Incoming, outgoing: &mut Outgoing) -> io::Result<()> {
        self.hang_ups.send_replace(());
        let (mut hang_ups, mut waiting) = (self.hang_ups.subscribe(), self.waiting.subscribe());
        // The host says nothing more until it is called, so no answer has been read ahead.
        let mut answers = FramedRead::new(incoming.get_mut(), Codec::<Answer>::default());
        let carried = async {
            loop {
                let next = async { waiting.wait_for(Option::is_some).await.ok()?.clone() };
                let Waiting { call, data, caller } = tokio::select! {
                    biased;
                    _ = answers.next() => return Ok(()),
                    Some(next) = next => next,
                };
                self.waiting.send_modify(|sent| sent.iter_mut().for_each(|sent| sent.call.is_repeat = true));
                outgoing.feed(Frame::Message(call)).await?;
                outgoing.send(Frame::<Call>::Data(data)).await?;
                let (Some(Ok(Frame::Message(answer))), Some(Ok(Frame::Data(data)))) =
                    (answers.next().await, answers.next().await)
                else {
                    return Ok(());
                };
                self.waiting.send_replace(None);
                let _ = caller.send((answer, data));
            }
        };
        tokio::select! {
            biased;
            _ = hang_ups.changed() => Ok(()),
            outcome = carried => outcome,
        }
    }
}

impl Turn<'_> {
    /// This blocks.
    pub fn call(&self, call: Call, data: Bytes) -> io::Result<(Answer, Bytes)> {
        let (caller, answered) = mpsc::channel();
        self.line.waiting.send_replace(Some(Waiting { call, data, caller }));
        match answered.recv().map_err(io::Error::other)? {
            (Answer::Failed { errno }, _) => Err(io::Error::from_raw_os_error(errno)),
            answer => Ok(answer),
        }
    }

    /// Makes the host connect again. A call that was sent on a dead connection would later pass for a repeat.
    pub fn hang_up(&self) {
        self.line.hang_ups.send_replace(());
    }
}
