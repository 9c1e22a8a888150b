//! Pausing a sandbox that nobody asked to pause, and waking it when its guest has something to do.

use std::time::{Duration, SystemTime};

use futures_util::future::OptionFuture;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;
use torpor_system::{LONGEST_WAIT, error::warn};
use torpor_vmm::net::Tripwire;

use super::Owner;
use crate::{
    backend::{Cause, Sleep, State},
    scheduler::{Asker, Grant, NEW_VMM, Request},
};

/// A guest whose timers may be a job's sleeps no longer than this at a time, so the job is slowed and never stopped.
const NAP: Duration = Duration::from_secs(60);
/// Between tries to wake a guest. It doubles after each failure, up to this many times.
const RETRY: (Duration, u32) = (Duration::from_secs(1), 6);

const FOR_WORK: &str = "to go on with its work";
const FOR_DATA: &str = "data has come for it";
const FOR_CONNECTIONS: &str = "to check its connections";
const FOR_TIMER: &str = "a timer is due";

/// What ends a sleep, besides what is stored with it. It is dropped when the sleep ends.
#[derive(Default)]
pub struct Alarm {
    tripwire: Option<Tripwire>,
    /// How often input or output had passed when the guest was last found idle.
    stirs: u64,
    /// Why it is to wake, once that is known.
    cause: Option<&'static str>,
    failures: u32,
    /// Its place in the queue for room.
    queued: Option<AbortOnDropHandle<anyhow::Result<Grant>>>,
}

pub enum Ring {
    Packet,
    Admitted(Option<Grant>),
}

impl Alarm {
    /// For a sandbox that an earlier daemon left asleep. Nothing has been listening for its packets since.
    pub fn after_restart(sleep: Option<&Sleep>) -> Self {
        let cause = sleep.filter(|sleep| sleep.has_connections).map(|_| FOR_CONNECTIONS);
        Self { cause, ..Self::default() }
    }

    pub fn is_raised(&self) -> bool {
        self.cause.is_some()
    }

    pub fn descriptors(&self) -> u64 {
        self.tripwire.is_some().into()
    }

    /// Dropping this is harmless.
    pub async fn rings(&mut self) -> Option<Ring> {
        if let Some(queued) = &mut self.queued {
            let granted = queued.await;
            self.queued = None;
            return Some(Ring::Admitted(granted.ok().and_then(Result::ok)));
        }
        let tripwire = self.tripwire.as_ref().filter(|_| self.cause.is_none());
        OptionFuture::from(tripwire.map(Tripwire::tripped)).await.map(|()| Ring::Packet)
    }
}

impl Owner {
    /// Pauses a running guest, unless it turns out to be working and that is a reason not to.
    pub(super) async fn fall_asleep(&mut self, cause: Cause) -> anyhow::Result<()> {
        let activity = self.handle.activity.clone();
        // Whatever comes after these two is news to the survey.
        let (stirs, tripwire) = (activity.stirs(), self.machine.microvm("pause")?.tripwire());
        // Without one, a guest that must be paused anyway is woken again at once.
        let is_needed = self.handle.record().timers.is_pinned || tripwire.is_err();
        let tripwire = if cause == Cause::Idle { tripwire? } else { tripwire.unwrap_or_default() };
        let has_work = match cause {
            Cause::Idle if !self.is_still_idle().await => return Ok(()),
            Cause::Idle if tripwire.as_ref().is_some_and(Tripwire::has_tripped) => {
                activity.stir();
                return Ok(());
            }
            Cause::Idle => false,
            _ if activity.is_working() || self.handle.state() != State::Running => true,
            _ => self.survey().await || is_needed,
        };
        // It was taken for idle, and may now be due a turn.
        if cause == Cause::Eviction && !activity.is_asked_to_leave() {
            return Ok(());
        }
        let findings = self.surveyed.as_ref().map(|last| last.findings.clone());
        let (held, since) =
            (self.machine.status().gauge.map_or(0, |gauge| gauge.sample()), SystemTime::now());
        let nap = findings.as_ref().filter(|found| found.has_doubtful_timers).map(|_| NAP);
        let timeout = findings.as_ref().and_then(|found| found.next_timeout);
        let sleep = Sleep {
            cause,
            since,
            has_work,
            wake_at: timeout.into_iter().chain(nap).min().map(|time| since + time.min(LONGEST_WAIT)),
            has_connections: findings.as_ref().is_some_and(|found| found.has_connections),
            // What the guest has freed is left out of the checkpoint, so it needs no room for that.
            working_set: held.min(findings.map_or(held, |found| found.memory_used.saturating_add(NEW_VMM))),
        };
        self.alarm = Alarm { tripwire, stirs, ..Alarm::default() };
        self.pause(Some(sleep)).await
    }

    /// When a sleeping sandbox is to queue for room, and why.
    pub(super) fn next_waking(&self) -> Option<(&'static str, Instant)> {
        let status = &self.handle.published.borrow().status;
        let (sleep, alarm) = (status.sleep.as_ref().filter(|_| self.alarm.queued.is_none())?, &self.alarm);
        // A merge under way leaves out memory that the guest has freed, which a resume would otherwise bring back.
        let is_merging = status.sizes.as_ref().is_some_and(|sizes| sizes.is_compacting);
        let at_once = [
            alarm.cause,
            (alarm.stirs != self.handle.activity.stirs()).then_some(FOR_DATA),
            (sleep.has_work && !is_merging).then_some(FOR_WORK),
            self.handle.record().timers.is_pinned.then_some("it is pinned").filter(|_| !is_merging),
        ];
        let left = |at: SystemTime| at.duration_since(SystemTime::now()).unwrap_or_default();
        let later = sleep.wake_at.map(|at| (FOR_TIMER, Instant::now() + left(at)));
        at_once.into_iter().flatten().next().map(|why| (why, Instant::now())).or(later)
    }

    pub(super) async fn queue_for_room(&mut self, why: &'static str) {
        let Some(demand) = self.machine.demand().await else { return };
        let (scheduler, activity) = (self.registry.scheduler.clone(), Some(self.handle.activity.clone()));
        let request = Request { demand, arrival: Instant::now(), asker: Asker::Sleeper, activity };
        self.alarm.queued =
            Some(AbortOnDropHandle::new(tokio::spawn(async move { scheduler.admit(request).await })));
        self.alarm.cause = Some(why);
        self.publish();
    }

    pub(super) async fn answer_alarm(&mut self, ring: Ring) {
        match ring {
            Ring::Packet => self.queue_for_room(FOR_DATA).await,
            Ring::Admitted(None) => self.not_before = Instant::now() + RETRY.0,
            Ring::Admitted(Some(room)) => {
                self.take_room(room);
                let cause = self.alarm.cause;
                let resumed = self.resume(cause).await;
                // What it woke for may take a moment to reach it.
                if resumed.is_ok() && !matches!(cause, Some(FOR_TIMER | FOR_CONNECTIONS)) {
                    self.handle.activity.set_working(true);
                }
                self.roused_at = Some(Instant::now());
                if resumed.is_err() {
                    self.not_before = Instant::now() + RETRY.0 * (1 << self.alarm.failures.min(RETRY.1));
                    self.alarm.failures += 1;
                }
                warn(resumed, "cannot wake a sandbox that has something to do");
            }
        }
    }
}
