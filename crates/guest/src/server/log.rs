//! The last of a process's output. One offset counts the bytes of both streams, in the order that they came.

use std::{
    collections::{BTreeMap, VecDeque},
    io,
    path::PathBuf,
    time::Duration,
};

use futures_util::{SinkExt, StreamExt};
use tokio::sync::watch;
use torpor_protocol::{DATA_BYTES, Exit, Frame, ProcessInfo, Reply};

use super::spool::{IN_RAM, Spool};
use crate::server::{Incoming, Outgoing, invalid};

/// How far a process may get ahead of a reader, besides what is on the disk. The rest of what is kept covers bytes
/// that the host had taken, and lost.
const LEAD: u64 = IN_RAM / 2;
/// Of the changes between the two streams, which are kept in RAM. Output from before these counts as dropped.
const MOST_RUNS: usize = 1 << 20;
/// A reader says how far it has got after this much.
const WINDOW: u64 = LEAD / 4;
/// How long a process waits for a reader that has stalled, or whose connection has broken, as it does at a pause.
const GRACE: Duration = Duration::from_secs(5);
/// The key of the place that a tethered process's client has reached. The process waits for that reader for ever.
const OWNER: u64 = 0;

#[derive(Clone)]
pub struct Log(watch::Sender<State>);

struct State {
    bytes: Spool,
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

/// Holds the process back while a reader that is still reading would lose output.
pub struct Bookmark(Log, u64);

impl State {
    fn new(dir: Option<PathBuf>) -> Self {
        let (runs, places) = Default::default();
        Self { bytes: Spool::new(dir), runs, exit: None, places, readers_so_far: 0 }
    }

    fn start(&self) -> u64 {
        self.bytes.start().max(self.runs.front().map_or(0, |(start, _)| *start))
    }

    fn end(&self) -> u64 {
        self.bytes.end()
    }

    fn append(&mut self, bytes: &[u8], is_stderr: bool) {
        if self.runs.back().is_none_or(|(_, last)| *last != is_stderr) {
            self.runs.push_back((self.end(), is_stderr));
        }
        self.bytes.append(bytes);
        while self.runs.len() > MOST_RUNS || self.runs.get(1).is_some_and(|(start, _)| *start <= self.start())
        {
            self.runs.pop_front();
        }
    }

    /// The place of the reader that more output would be lost to.
    fn laggard(&self) -> Option<(u64, u64)> {
        let last = self.places.iter().map(|(key, place)| (place.offset, *key)).min();
        last.filter(|(offset, _)| {
            self.end() >= offset + LEAD + self.bytes.on_disk() && !self.bytes.can_grow()
        })
    }

    /// What comes at `offset`, and the offset after it.
    fn at(&self, offset: u64) -> io::Result<Option<(Frame<Reply>, u64)>> {
        if offset < self.start() {
            return Ok(Some((Frame::Message(Reply::Dropped(self.start() - offset)), self.start())));
        } else if offset == self.end() {
            return Ok(None);
        }
        let next = self.runs.partition_point(|(start, _)| *start <= offset);
        let end = self.runs.get(next).map_or(self.end(), |(start, _)| *start).min(offset + DATA_BYTES as u64);
        let bytes = self.bytes.read(offset, end)?;
        let (frame, after) =
            (if self.runs[next - 1].1 { Frame::Stderr } else { Frame::Data }, offset + bytes.len() as u64);
        Ok(Some((frame(bytes), after)))
    }
}

impl Log {
    pub async fn put(&self, frame: Frame<Reply>) {
        let (Frame::Data(bytes) | Frame::Stderr(bytes)) = &frame else { return };
        let mut changes = self.0.subscribe();
        while let Some(laggard @ (_, key)) = { changes.borrow().laggard() } {
            let moved = changes.wait_for(|state| state.laggard() != Some(laggard));
            if key == OWNER {
                drop(moved.await);
            } else if tokio::time::timeout(GRACE, moved).await.is_err() {
                self.0.send_modify(|state| _ = state.places.remove(&key));
            }
        }
        self.0.send_modify(|state| state.append(bytes, matches!(frame, Frame::Stderr(_))));
    }

    /// What does not fit in RAM goes into a file in `dir`, if there is one.
    pub fn new(dir: Option<PathBuf>) -> Self {
        Self(watch::Sender::new(State::new(dir)))
    }

    /// The offsets of the first byte that is kept and of the next to come, and how the process ended.
    pub fn summary(&self) -> (u64, u64, Option<Exit>) {
        let state = self.0.borrow();
        (state.start(), state.end(), state.exit)
    }

    /// Stops waiting for the owner.
    pub fn disown(&self) {
        self.0.send_modify(|state| _ = state.places.remove(&OWNER));
    }

    pub fn finish(&self, exit: Exit) {
        self.0.send_modify(|state| state.exit = Some(exit));
    }

    pub async fn finished(&self) {
        drop(self.0.subscribe().wait_for(|state| state.exit.is_some()).await);
    }

    /// Notes a reader's place. Any reader but the owner takes over from one that has left.
    pub fn mark(&self, offset: u64, is_owner: bool) -> Bookmark {
        let mut key = OWNER;
        self.0.send_modify(|state| {
            if !is_owner {
                let left = state.places.iter().find(|(_, place)| place.is_left).map(|(key, _)| *key);
                left.into_iter().for_each(|left| _ = state.places.remove(&left));
                state.readers_so_far += 1;
                key = state.readers_so_far;
            }
            state.places.insert(key, Place { offset: offset.max(state.start()), is_left: false });
        });
        Bookmark(self.clone(), key)
    }

    /// Says whether the host has passed on the exit.
    pub async fn read(
        &self,
        info: ProcessInfo,
        (mut offset, follow, is_owner): (u64, bool, bool),
        incoming: &mut Incoming,
        outgoing: &mut Outgoing,
    ) -> io::Result<bool> {
        let (end, mut changes) = (self.0.borrow().end(), self.0.subscribe());
        if offset > end {
            return Err(invalid(format!(
                "the offset {offset} is past the end of the output, which is {end}"
            )));
        }
        let (bookmark, mut confirmed) = (self.mark(offset, is_owner), offset);
        outgoing.send(Frame::Message(Reply::Process(info))).await?;
        loop {
            let (next, exit) = {
                let state = changes.borrow_and_update();
                (state.at(offset)?, state.exit)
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
        if self.1 == OWNER {
            return;
        }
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
    use torpor_common::in_memory;
    use torpor_fuzz::config;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 12, ..config() })]

        #[test]
        fn a_reader_gets_each_byte_once_or_a_count_of_those_it_lost(
            writes in prop::collection::vec((any::<bool>(), prop_oneof![1..9usize, Just(DATA_BYTES)]), 0..120),
            has_disk in any::<bool>(),
            from in any::<Index>(),
        ) {
            let (mut state, mut all) = (State::new(Some(if has_disk { std::env::temp_dir() } else { "/nowhere".into() })), Vec::new());
            for ((is_stderr, length), fill) in writes.into_iter().zip(0..) {
                state.append(&vec![fill; length], is_stderr);
                all.resize(all.len() + length, (is_stderr, fill));
            }
            let (mut offset, mut expected) = Some(from.index(all.len() + 1)).map(|at| (at as u64, &all[at..])).unwrap();
            while let Some((frame, after)) = state.at(offset).unwrap() {
                let span = expected.split_off(..in_memory(after - offset)).unwrap();
                match &frame {
                    Frame::Data(bytes) | Frame::Stderr(bytes) => {
                        let read = bytes.iter().map(|byte| (matches!(frame, Frame::Stderr(_)), *byte));
                        prop_assert!(read.eq(span.iter().copied()));
                    }
                    other => {
                        let is_count = matches!(other, Frame::Message(Reply::Dropped(count)) if *count == after - offset);
                        prop_assert!(is_count && !has_disk && expected.len() as u64 >= IN_RAM);
                    }
                }
                offset = after;
            }
            prop_assert!(expected.is_empty());
        }
    }
}
