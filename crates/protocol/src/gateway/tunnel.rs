//! Many streams over one connection to the guest agent, the *line*, which may break at any byte and be replaced.
//!
//! Only the guest opens streams, and it numbers them in rising order. On each new line, both ends send again whatever has
//! not been acknowledged, and the receiver drops what it has had. Each stream has a window, so one that is not being
//! read holds up no other, and a hostile guest cannot make the host keep more than that.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    io,
    sync::{Arc, Mutex},
};

use bytes::{Buf, Bytes};
use futures_util::{Sink, SinkExt, StreamExt};
use tokio::sync::Notify;
use torpor_common::lock;

use super::{
    Stream, out_of_place,
    stream::{ACK, CLOSE, HEADER, Shared, packet},
};
use crate::Frame;

/// How many may be open at once. The guest waits for a place, and the host closes any more.
pub const MOST_STREAMS: usize = 256;

/// One end of the tunnel.
#[derive(Clone, Default)]
pub struct Tunnel(Arc<Inner>);

#[derive(Default)]
struct Inner {
    is_host: bool,
    state: Mutex<State>,
    /// There may be something to send, or the line has been replaced.
    news: Notify,
    /// A stream has come or gone.
    census: Notify,
    /// Has a clone for each line that is being carried.
    lines: Arc<()>,
}

#[derive(Default)]
struct State {
    streams: BTreeMap<u64, Arc<Shared>>,
    newest: u64,
    /// Those that the host has yet to accept, and those that the other end is to be told are closed.
    arrivals: VecDeque<u64>,
    closing: BTreeSet<u64>,
    /// Counts the lines. Only the last is heeded.
    line: u64,
}

impl Tunnel {
    /// The end that accepts streams. The default is the end that opens them.
    pub fn host() -> Self {
        Self(Arc::new(Inner { is_host: true, ..Inner::default() }))
    }

    async fn when<T>(&self, mut ready: impl FnMut(&mut State) -> Option<T>) -> T {
        loop {
            let changed = self.0.census.notified();
            if let Some(value) = ready(&mut lock(&self.0.state)) {
                return value;
            }
            changed.await;
        }
    }

    /// Send on it before any other is opened, or the host would take it for one that has ended. If it `may_resend`, it
    /// can begin again with another host until a reply has come.
    pub async fn open(&self, may_resend: bool) -> Stream {
        let shared = Shared::new(may_resend);
        let add = |state: &mut State| {
            (state.streams.len() < MOST_STREAMS).then(|| {
                state.newest += 1;
                state.streams.insert(state.newest, shared.clone());
                state.newest
            })
        };
        Stream { id: self.when(add).await, shared, tunnel: self.clone() }
    }

    pub async fn accept(&self) -> Stream {
        let next = |state: &mut State| state.arrivals.pop_front().map(|id| (id, state.streams[&id].clone()));
        let (id, shared) = self.when(next).await;
        Stream { id, shared, tunnel: self.clone() }
    }

    pub fn has_line(&self) -> bool {
        Arc::strong_count(&self.0.lines) > 1
    }

    /// Whether the other end has read all that was sent on every stream.
    pub fn is_settled(&self) -> bool {
        lock(&self.0.state).streams.values().all(|stream| stream.is_settled())
    }

    /// For when the other end has been replaced by one that knows none of the streams. The host closes them all. The
    /// guest keeps those that it has not sent anything on, and with `resends`, those that can begin again.
    pub fn begin_again(&self, resends: bool) {
        let mut state = lock(&self.0.state);
        state.streams.retain(|_, stream| {
            stream.change(|flow| {
                let goes_on = !self.0.is_host && flow.begin_again(resends);
                if !goes_on {
                    flow.close();
                }
                goes_on
            })
        });
        (state.arrivals, state.closing) = Default::default();
        (state.newest, state.line) = (if self.0.is_host { 0 } else { state.newest }, state.line + 1);
        self.0.census.notify_waiters();
        self.has_news();
    }

    pub(super) fn has_news(&self) {
        self.0.news.notify_waiters();
    }

    pub(super) fn forget(&self, id: u64, stream: &Arc<Shared>) {
        let mut state = lock(&self.0.state);
        if state.streams.get(&id).is_some_and(|listed| Arc::ptr_eq(listed, stream)) {
            state.streams.remove(&id);
            state.closing.insert(id);
            self.0.census.notify_waiters();
            self.has_news();
        }
    }

    /// Carries the streams until the line breaks or is replaced, or the other end breaks the rules.
    pub async fn carry<Heard, Said>(
        &self,
        from: &mut (impl futures_util::Stream<Item = io::Result<Frame<Heard>>> + Unpin),
        to: &mut (impl Sink<Frame<Said>, Error = io::Error> + Unpin),
    ) -> io::Result<()> {
        let _counted = self.0.lines.clone();
        let line = {
            let mut state = lock(&self.0.state);
            state.streams.values().for_each(|stream| stream.change(|flow| flow.reconnect()));
            state.line += 1;
            state.line
        };
        self.has_news();
        let hear = async {
            while let Some(frame) = from.next().await {
                // One read can bring thousands of frames, and a flood of them must not keep the thread.
                tokio::task::coop::consume_budget().await;
                let Frame::Data(packet) = frame? else { return Err(out_of_place()) };
                self.receive(line, packet)?;
            }
            Ok(())
        };
        let say = async {
            loop {
                let (news, packets) = (self.0.news.notified(), self.take_due(line)?);
                if packets.is_empty() {
                    to.flush().await?;
                    news.await;
                }
                for packet in packets {
                    to.feed(Frame::Data(packet)).await?;
                }
            }
        };
        tokio::select! {
            outcome = hear => outcome,
            outcome = say => outcome,
        }
    }

    fn state_of(&self, line: u64) -> io::Result<std::sync::MutexGuard<'_, State>> {
        Some(lock(&self.0.state))
            .filter(|state| state.line == line)
            .ok_or(io::ErrorKind::ConnectionAborted.into())
    }

    fn take_due(&self, line: u64) -> io::Result<Vec<Bytes>> {
        let mut state = self.state_of(line)?;
        let closing = std::mem::take(&mut state.closing);
        let mut packets = Vec::from_iter(closing.into_iter().map(|id| packet(CLOSE, id, 0, &[])));
        state.streams.iter().for_each(|(id, stream)| stream.take_due(*id, &mut packets));
        Ok(packets)
    }

    fn receive(&self, line: u64, mut packet: Bytes) -> io::Result<()> {
        let mut state = self.state_of(line)?;
        if packet.len() < HEADER || state.closing.len() > 16 * MOST_STREAMS {
            return Err(out_of_place());
        }
        let (kind, id, number) = (packet.get_u8(), packet.get_u64(), packet.get_u64());
        if self.0.is_host && id > state.newest {
            if [ACK, CLOSE].contains(&kind) {
                return Ok(());
            }
            state.newest = id;
            if state.streams.len() < MOST_STREAMS {
                state.streams.insert(id, Shared::new(false));
                state.arrivals.push_back(id);
                self.0.census.notify_waiters();
            }
        }
        match (kind, state.streams.get(&id)) {
            (CLOSE, None) => {}
            (CLOSE, Some(stream)) => {
                stream.change(|flow| flow.close());
                state.streams.remove(&id);
                state.arrivals.retain(|other| *other != id);
                self.0.census.notify_waiters();
            }
            // The other end missed its closing.
            (_, None) => {
                state.closing.insert(id);
                self.has_news();
            }
            (ACK, Some(stream)) => {
                stream.change(|flow| flow.acknowledge(number));
                self.has_news();
            }
            (_, Some(stream)) => stream.change(|flow| flow.receive(kind, number, &packet))?,
        }
        Ok(())
    }
}
