//! Telling whether the guest is working, or only waiting for input.
//!
//! If no thread can run and no timer is counting down, nothing will happen until input comes. The hard part is that
//! servers have timers too. So each process gets a [`Role`], and a server may tick and use a little CPU while it is idle.

mod scan;
mod waits;

use std::{io, time::Duration};

use futures_util::future::OptionFuture;
use procfs::{Current, Meminfo};
use tokio::{
    sync::{Mutex, watch},
    time::{sleep, timeout},
};
use torpor_protocol::{Findings, Survey, Work};

use self::scan::{Role, Scan, Seen};
use super::{clock, gateway::Gateway, sockets};

/// A server or a client is working if it has used a fifth of a CPU, and at least this much time.
const LEAST_CPU: Duration = Duration::from_millis(50);
/// For how long one that happens to be running is watched.
const WATCH: Duration = Duration::from_millis(250);
/// More than housekeeping moves in a second, in bytes.
const DISK_RATE: u128 = 256 << 10;
const NETWORK_RATE: u128 = 1 << 10;
/// How long a survey waits for the peers of connections to answer their probes.
const PEERS_WAIT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Surveyor {
    last: Mutex<Option<Scan>>,
    /// How many rounds of probes have been asked for, and have yet to finish.
    probes_due: watch::Sender<u64>,
}

type Verdict = Option<(Work, Option<String>)>;

impl Surveyor {
    /// `leaders` is as for [`Scan::take`].
    pub async fn answer(
        &self,
        survey: Survey,
        leaders: Option<Vec<i32>>,
        gateway: Option<&Gateway>,
    ) -> io::Result<Findings> {
        let is_probing =
            timeout(PEERS_WAIT, self.probes_due.subscribe().wait_for(|due| *due == 0)).await.is_err();
        let carried = || gateway.map(Gateway::clients).unwrap_or_default();
        let (mut last, scan) =
            (self.last.lock().await, || Scan::take(leaders.as_deref(), survey.is_awaited, &carried()));
        // A scan takes time, and could miss work that moves from one process to another. The CPU times of two show that.
        let before = last.take().filter(|_| survey.looks_back).map_or_else(scan, Ok)?;
        let mut now = scan()?;
        let mut verdict = compare(&before, &now);
        if verdict.is_none() && now.processes.values().any(|seen| seen.is_active) {
            sleep(WATCH).await;
            let before = std::mem::replace(&mut now, scan()?);
            verdict = compare(&before, &now);
        }
        let is_sending = OptionFuture::from(gateway.map(Gateway::is_sending)).await == Some(true);
        // The kernel does not say whose an alarm is. During a call it is most likely a timeout on the caller.
        let heeds_alarms = leaders.is_none() && !now.has_callers;
        let (work, process) = verdict
            .or((is_probing || is_sending).then_some((Work::Network, None)))
            .or_else(|| (heeds_alarms && waits::is_any_alarm_set()).then_some((Work::Timer, None)))
            .unzip();
        let (memory, seen) = (Meminfo::current().map_err(io::Error::other)?, || now.processes.values());
        let findings = Findings {
            work,
            process: process.flatten(),
            next_timeout: clock::next_deadline(),
            has_doubtful_timers: seen().any(|seen| seen.has_doubtful_timer),
            has_connections: seen().any(|seen| seen.has_connections),
            memory_used: memory.mem_total - memory.mem_free,
        };
        *last = Some(now);
        Ok(findings)
    }

    /// Asks for a round of probes, since the guest has been stopped for a while. Says whether the caller must run
    /// [`Self::probe`].
    pub fn ask_for_probes(&self) -> bool {
        let mut is_first = false;
        self.probes_due.send_modify(|due| (is_first, *due) = (*due == 0, *due + 1));
        is_first
    }

    /// Rounds take turns, or one would take the other's settings for a socket's own.
    pub async fn probe(&self) {
        let mut left = *self.probes_due.borrow();
        while left > 0 {
            sockets::probe_peers().await;
            self.probes_due.send_modify(|due| (left, *due) = (*due - left, *due - left));
        }
    }
}

fn compare(before: &Scan, now: &Scan) -> Verdict {
    let window = now.at - before.at;
    let has_run = |key, seen: &Seen| match (seen.role, before.processes.get(key)) {
        (Role::Job, earlier) => earlier.is_none_or(|earlier: &Seen| earlier.cpu != seen.cpu),
        (_, earlier) => {
            seen.cpu.saturating_sub(earlier.map_or(Duration::ZERO, |earlier| earlier.cpu))
                >= LEAST_CPU.max(window / 5)
        }
    };
    let moved = |bytes: fn(&Scan) -> u64, rate| {
        u128::from(bytes(now).saturating_sub(bytes(before))) * 1000 > rate * window.as_millis().max(1000)
    };
    let by = |work, seen: &Seen| (work, Some(seen.name.clone()));
    let mut ended = before.processes.iter().filter(|(key, _)| !now.processes.contains_key(key));
    (now.processes.values().find_map(|seen| Some(by(seen.work?, seen))))
        .or_else(|| {
            now.processes.iter().find(|(key, seen)| has_run(*key, seen)).map(|(_, seen)| by(Work::Cpu, seen))
        })
        .or_else(|| ended.find(|(_, seen)| seen.role == Role::Job).map(|(_, seen)| by(Work::Cpu, seen)))
        .or(moved(|scan| scan.disk_bytes, DISK_RATE).then_some((Work::Disk, None)))
        .or(moved(|scan| scan.network_bytes, NETWORK_RATE).then_some((Work::Network, None)))
}
