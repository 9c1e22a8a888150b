//! Sampling every VMM on the host.
//!
//! Counters that the kernel keeps are read for every VMM in every sample. Walking page tables and
//! asking the API each cost a hundred times as much, so VMMs take turns at those, oldest figures first.

use std::{
    io,
    time::{Duration, Instant},
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::sync::Mutex;

use super::{
    census::Census,
    gauges::{Gauges, Reading},
};

/// Each VMM's turn comes round in about this time, however often samples are taken.
const ROUND: Duration = Duration::from_secs(90);
/// A sample has at least this many turns, so a small host's figures are always fresh.
const FEWEST_TURNS: usize = 8;
/// A sample starts no more walks after this time. Large guests' figures then grow older than a round.
const LONGEST_WALK: Duration = Duration::from_millis(250);
const ASKED_AT_ONCE: usize = 256;

/// Whose API a sample asks for their state and device counters.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ask {
    InTurn,
    All,
}

pub(super) struct Sampler {
    census: Census<Box<Gauges>>,
    last: Option<Instant>,
    detailed: bool,
}

/// Takes a sample. Callers share one sampler, so each gains from the others' turns.
pub async fn readings(ask: Ask) -> io::Result<Vec<Reading>> {
    static SHARED: Mutex<Sampler> = Mutex::const_new(Sampler::new(true));
    let mut sampler = SHARED.lock().await;
    let turns = tokio::task::block_in_place(|| sampler.sample())?;
    sampler.ask(if ask == Ask::All { usize::MAX } else { turns }).await;
    Ok(sampler.readings().cloned().collect())
}

impl Sampler {
    /// Only a `detailed` one reads vCPU time and I/O, which doubles the cost of a busy VMM.
    pub const fn new(detailed: bool) -> Self {
        Self { census: Census::new(), last: None, detailed }
    }

    pub fn knows(&self, pid: i32) -> bool {
        self.census.members.contains_key(&pid)
    }

    /// Reads procfs only. Gives the number of turns that this sample is due.
    pub fn sample(&mut self) -> io::Result<usize> {
        self.census.members.retain(|_, gauges| gauges.glance().is_some());
        self.census.scan(|pid| Gauges::of(pid, self.detailed))?;

        let start = Instant::now();
        let passed = self.last.replace(start).map_or(ROUND, |last| (start - last).min(ROUND));
        let due = self.census.members.len() as u128 * passed.as_millis() / ROUND.as_millis();
        let turns = usize::try_from(due).unwrap_or(usize::MAX).max(FEWEST_TURNS);
        // New VMMs go first, but a stream of them must not starve the old.
        let due = |gauges: &Gauges| Some(gauges.walked.map_or(gauges.first_seen, |walked| walked + ROUND));
        let queue = self.longest_waiting(turns, due);
        queue.into_iter().take_while(|_| start.elapsed() < LONGEST_WALK).for_each(Gauges::walk);
        Ok(turns)
    }

    /// A VMM that has never been asked does not wait for its turn.
    async fn ask(&mut self, turns: usize) {
        let is_new = |gauges: &Gauges| gauges.asked.is_none();
        let new = self.census.members.values().filter(|gauges| is_new(gauges)).count();
        let mut asking = FuturesUnordered::new();
        for gauges in self.longest_waiting(turns.saturating_add(new), |gauges| gauges.asked) {
            if asking.len() == ASKED_AT_ONCE {
                asking.next().await;
            }
            asking.push(gauges.ask());
        }
        while asking.next().await.is_some() {}
        drop(asking);
        // One that ended meanwhile is not a VMM in trouble.
        self.census.members.retain(|_, gauges| gauges.reading.error.is_none() || gauges.glance().is_some());
    }

    /// In order of pid.
    pub fn readings(&mut self) -> impl Iterator<Item = &Reading> {
        let now = Instant::now();
        self.census.members.values_mut().map(move |gauges| {
            gauges.state_ages(now);
            &gauges.reading
        })
    }

    fn longest_waiting(&mut self, count: usize, since: fn(&Gauges) -> Option<Instant>) -> Vec<&mut Gauges> {
        let mut queue: Vec<_> = self.census.members.values_mut().map(Box::as_mut).collect();
        if count < queue.len() {
            queue.select_nth_unstable_by_key(count, |gauges| since(gauges));
            queue.truncate(count);
        }
        queue.sort_unstable_by_key(|gauges| since(gauges));
        queue
    }
}
