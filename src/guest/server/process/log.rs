//! The last of a process's output. One offset counts the bytes of both streams, in the order that they came.

use std::{
    collections::{BTreeMap, VecDeque},
    io,
    time::Duration,
};

use async_trait::async_trait;
use futures_util::{SinkExt, StreamExt};
use tokio::sync::watch;

use crate::{
    guest::{
        protocol::{DATA_BYTES, Exit, Frame, KEPT_BYTES, ProcessInfo, Reply},
        server::{Incoming, Outgoing, invalid, relay::Outlet},
    },
    host::size::in_memory,
};

/// How far a process may get ahead of a reader. The rest of what is kept covers bytes that the host had
/// taken, and lost.
const LEAD: u64 = KEPT_BYTES / 2;
/// A reader says how far it has got after this much.
const WINDOW: u64 = LEAD / 4;
/// How long a reader's place is held after its connection breaks, as it does at a pause.
const GRACE: Duration = Duration::from_secs(5);

#[derive(Clone, Default)]
pub struct Log(watch::Sender<State>);

#[derive(Default)]
struct State {
    bytes: VecDeque<u8>,
    start: u64,
    /// Where each run of one stream begins, and whether that is standard error.
    runs: VecDeque<(u64, bool)>,
    exit: Option<Exit>,
    places: BTreeMap<u64, Place>,
    readers_so_far: u64,
}

#[derive(Clone, Copy)]
struct Place {
    offset: u64,
    is_left: bool,
}

/// Holds the process back while a reader is far behind.
pub struct Bookmark(Log, u64);

impl State {
    fn end(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }

    fn append(&mut self, bytes: &[u8], is_stderr: bool) {
        if self.runs.back().is_none_or(|(_, last)| *last != is_stderr) {
            self.runs.push_back((self.end(), is_stderr));
        }
        let excess = (self.bytes.len() + bytes.len()).saturating_sub(in_memory(KEPT_BYTES));
        self.bytes.drain(..excess);
        self.start += excess as u64;
        self.bytes.extend(bytes);
        while self.runs.get(1).is_some_and(|(start, _)| *start <= self.start) {
            self.runs.pop_front();
        }
    }

    /// What comes at `offset`, and the offset after it.
    fn at(&self, offset: u64) -> Option<(Frame<Reply>, u64)> {
        if offset < self.start {
            return Some((Frame::Message(Reply::Dropped(self.start - offset)), self.start));
        }
        let next = self.runs.partition_point(|(start, _)| *start <= offset);
        let end = self.runs.get(next).map_or(self.end(), |(start, _)| *start).min(offset + DATA_BYTES as u64);
        let bytes = self.bytes.range(in_memory(offset - self.start)..in_memory(end - self.start));
        let frame = if self.runs.get(next.checked_sub(1)?)?.1 { Frame::Stderr } else { Frame::Data };
        (end > offset).then(|| (frame(bytes.copied().collect()), end))
    }
}

#[async_trait]
impl Outlet for Log {
    async fn put(&mut self, frame: Frame<Reply>) -> io::Result<()> {
        let (Frame::Data(bytes) | Frame::Stderr(bytes)) = &frame else { return Ok(()) };
        let has_room = |state: &State| state.places.values().all(|place| state.end() < place.offset + LEAD);
        drop(self.0.subscribe().wait_for(has_room).await);
        self.0.send_modify(|state| state.append(bytes, matches!(frame, Frame::Stderr(_))));
        Ok(())
    }
}

impl Log {
    /// The offsets of the first byte that is kept and of the next to come, and how the process ended.
    pub fn summary(&self) -> (u64, u64, Option<Exit>) {
        let state = self.0.borrow();
        (state.start, state.end(), state.exit)
    }

    pub fn finish(&self, exit: Exit) {
        self.0.send_modify(|state| state.exit = Some(exit));
    }

    pub async fn finished(&self) {
        drop(self.0.subscribe().wait_for(|state| state.exit.is_some()).await);
    }

    /// It takes over from one that was left.
    pub fn mark(&self, offset: u64) -> Bookmark {
        let mut key = 0;
        self.0.send_modify(|state| {
            let left = state.places.iter().find(|(_, place)| place.is_left).map(|(key, _)| *key);
            left.into_iter().for_each(|left| _ = state.places.remove(&left));
            state.readers_so_far += 1;
            key = state.readers_so_far;
            state.places.insert(key, Place { offset: offset.max(state.start), is_left: false });
        });
        Bookmark(self.clone(), key)
    }

    /// Says whether the host has passed on the exit.
    pub async fn read(
        &self,
        info: ProcessInfo,
        mut offset: u64,
        follow: bool,
        incoming: &mut Incoming,
        outgoing: &mut Outgoing,
    ) -> io::Result<bool> {
        let (end, mut changes) = (self.0.borrow().end(), self.0.subscribe());
        if offset > end {
            return Err(invalid(format!(
                "the offset {offset} is past the end of the output, which is {end}"
            )));
        }
        let (bookmark, mut confirmed) = (self.mark(offset), offset);
        outgoing.send(Frame::Message(Reply::Process(info))).await?;
        loop {
            let (next, exit) = {
                let state = changes.borrow_and_update();
                (state.at(offset), state.exit)
            };
            match (next, exit) {
                (None, Some(exit)) => {
                    return confirm(Reply::Exited(exit), incoming, outgoing).await.map(|()| true);
                }
                _ if !follow && offset >= end => {
                    bookmark.change(|_| None);
                    return Ok(false);
                }
                (Some((frame, after)), _) => {
                    outgoing.send(frame).await?;
                    offset = after;
                }
                (None, None) => tokio::select! {
                    _ = changes.changed() => {}
                    _ = incoming.next() => return Err(io::ErrorKind::ConnectionAborted.into()),
                },
            }
            if offset - confirmed >= WINDOW {
                confirm(Reply::Alive, incoming, outgoing).await?;
                confirmed = offset;
                bookmark.change(|place| Some(Place { offset, ..place }));
            }
        }
    }
}

async fn confirm(reply: Reply, incoming: &mut Incoming, outgoing: &mut Outgoing) -> io::Result<()> {
    outgoing.send(Frame::Message(reply)).await?;
    match incoming.next().await {
        Some(Ok(Frame::End)) => Ok(()),
        _ => Err(io::ErrorKind::ConnectionAborted.into()),
    }
}

impl Bookmark {
    fn change(&self, change: impl FnOnce(Place) -> Option<Place>) {
        self.0.0.send_modify(|state| {
            let place = state.places.remove(&self.1).and_then(change);
            state.places.extend(place.map(|place| (self.1, place)));
        });
    }
}

impl Drop for Bookmark {
    fn drop(&mut self) {
        self.change(|place| Some(Place { is_left: true, ..place }));
        let (state, key) = (self.0.0.clone(), self.1);
        tokio::spawn(async move {
            tokio::time::sleep(GRACE).await;
            state.send_modify(|state| _ = state.places.remove(&key));
        });
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::Index};

    use super::*;
    use crate::host::mutation::config;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 12, ..config() })]

        #[test]
        fn a_reader_gets_each_byte_once_or_a_count_of_those_it_lost(
            writes in prop::collection::vec((any::<bool>(), prop_oneof![1..9usize, Just(DATA_BYTES)]), 0..60),
            from in any::<Index>(),
        ) {
            let (mut state, mut all) = (State::default(), Vec::new());
            for ((is_stderr, length), fill) in writes.into_iter().zip(0..) {
                state.append(&vec![fill; length], is_stderr);
                all.resize(all.len() + length, (is_stderr, fill));
            }
            let (mut offset, mut expected) = Some(from.index(all.len() + 1)).map(|at| (at as u64, &all[at..])).unwrap();
            while let Some((frame, after)) = state.at(offset) {
                let span = expected.split_off(..in_memory(after - offset)).unwrap();
                match &frame {
                    Frame::Data(bytes) | Frame::Stderr(bytes) => {
                        let read = bytes.iter().map(|byte| (matches!(frame, Frame::Stderr(_)), *byte));
                        prop_assert!(read.eq(span.iter().copied()));
                    }
                    other => {
                        let is_count = matches!(other, Frame::Message(Reply::Dropped(count)) if *count == after - offset);
                        prop_assert!(is_count && expected.len() as u64 == KEPT_BYTES);
                    }
                }
                offset = after;
            }
            prop_assert!(expected.is_empty());
        }
    }
}
