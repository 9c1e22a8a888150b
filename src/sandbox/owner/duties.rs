//! What an owner does when nobody asks for anything.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use tokio::time::Instant;
use torpor_system::error::warn;

use super::{Leave, Owner};
use crate::{
    backend::{Cause, Sleep, State},
    sandbox::timers::Timers,
};

pub const MAKE_ROOM: Duty = Duty::Sleep(Cause::Eviction);
/// Between tries at a duty.
const RETRY: Duration = Duration::from_secs(2);
/// The time of a sandbox's last use is stored once it has been idle for this long, so a busy one writes nothing.
const SETTLING: Duration = Duration::from_millis(500);

#[derive(Clone, Copy)]
pub enum Duty {
    Confirm,
    Survey,
    Sleep(Cause),
    /// Queue for room to run, for this reason.
    Wake(&'static str),
    /// Kill it if it is still unused.
    Expire,
    /// Kill it, since its deadline has come.
    End,
    StoreLastUse,
}

impl Owner {
    pub(super) fn next_duty(&self) -> Option<(Duty, Instant)> {
        let (state, timers, activity) =
            (self.handle.state(), &self.handle.record().timers, &self.handle.activity);
        let has_work = self.handle.published.borrow().status.sleep.as_ref().map(|sleep| sleep.has_work);
        let is_pinned = timers.is_pinned && (has_work.is_some() || state == State::Running);
        let after = |duty, since: Option<Instant>, time: Option<Duration>| {
            Some((duty, since? + time?)).filter(|_| !is_pinned)
        };
        let first = match state {
            State::Creating | State::Remains(_) => return None,
            State::Unconfirmed => Some((Duty::Confirm, self.not_before)),
            State::Running if activity.is_asked_to_leave() => Some((MAKE_ROOM, self.not_before)),
            // A guest that woke by itself gets the time to do what it woke for.
            State::Running => after(
                Duty::Sleep(Cause::Idle),
                activity.idle_since().map(|since| self.roused_at.into_iter().fold(since, Instant::max)),
                timers.pause_after_idle(),
            ),
            State::Paused => self.next_waking().map(|(why, due)| (Duty::Wake(why), due)),
            _ => None,
        };
        let left = |at: SystemTime| at.duration_since(SystemTime::now()).unwrap_or_default();
        // A guest that has yet to be taken over, or to be woken for what has come, may be about to work.
        let is_unasked = state == State::Unconfirmed && self.not_before <= Instant::now();
        let unused = activity
            .unused_since()
            .filter(|_| !is_unasked && has_work != Some(true) && !self.alarm.is_raised());
        let others = [
            timers.kill_at.map(|at| (Duty::End, Instant::now() + left(at))),
            after(Duty::Expire, unused, timers.kill_after_idle()),
            after(Duty::StoreLastUse, unused, self.unstored_use().map(|_| SETTLING)),
            self.next_survey().filter(|_| state == State::Running).map(|due| (Duty::Survey, due)),
        ];
        let retried = first.map(|(duty, due)| (duty, due.max(self.not_before)));
        others.into_iter().flatten().chain(retried).min_by_key(|(_, due)| *due)
    }

    pub(super) async fn attend(&mut self, duty: Duty) -> Option<Leave> {
        let outcome = match duty {
            Duty::Confirm => match self.confirm().await {
                // A guest cannot keep its room by not answering.
                Err(_) if self.handle.activity.is_asked_to_leave() => {
                    self.save(Some(Sleep::brief(Cause::Eviction))).await
                }
                outcome => outcome,
            },
            // The host's clock may have been set back meanwhile.
            Duty::End => {
                return (self.handle.record().timers.kill_at? <= SystemTime::now()).then_some(Leave::Die);
            }
            Duty::StoreLastUse => {
                self.store_last_use().await;
                Ok(())
            }
            Duty::Survey => {
                self.is_still_idle().await;
                Ok(())
            }
            Duty::Expire => {
                let is_idle = self.has_expired()
                    && (self.handle.state() != State::Running || self.is_still_idle().await);
                return (is_idle && self.has_expired()).then_some(Leave::Die);
            }
            Duty::Sleep(Cause::Idle)
                if !self.has_been_idle_for(self.handle.record().timers.pause_after_idle()) =>
            {
                Ok(())
            }
            Duty::Sleep(cause) => self.fall_asleep(cause).await,
            Duty::Wake(why) => {
                self.queue_for_room(why).await;
                Ok(())
            }
        };
        if outcome.is_err() {
            // Meanwhile the scheduler asks another sandbox for its room.
            self.not_before = Instant::now() + RETRY;
            self.publish();
        }
        None
    }

    fn has_been_idle_for(&self, limit: Option<Duration>) -> bool {
        self.handle.activity.idle_since().zip(limit).is_some_and(|(since, limit)| since.elapsed() >= limit)
    }

    fn has_expired(&self) -> bool {
        self.handle.activity.unused_since().is_some()
            && self.has_been_idle_for(self.handle.record().timers.kill_after_idle())
    }

    /// The time of its last use, if a timer is counting from that and the record lacks it.
    fn unstored_use(&self) -> Option<SystemTime> {
        let (timers, activity) = (&self.handle.record().timers, &self.handle.activity);
        let may_pause = timers.pause_after_idle().is_some() && self.handle.state() == State::Running;
        let is_counting =
            activity.unused_since().is_some() && (may_pause || timers.kill_after_idle().is_some());
        Some(activity.last_used()).filter(|last| is_counting && timers.unused_since != Some(*last))
    }

    pub(super) async fn store_last_use(&mut self) {
        if let Some(last) = self.unstored_use() {
            self.remember(move |timers| timers.unused_since = Some(last)).await;
        }
    }

    /// Brings the stored timers up to date with a use. By a stale time, the next daemon could kill the sandbox early.
    pub(super) async fn note_use(&mut self) {
        let timers = self.handle.record().timers.clone();
        if timers.is_kept && self.handle.state() == State::Running {
            self.remember(|timers| timers.is_kept = false).await;
        } else if timers.kill_after_idle().is_some()
            && timers.unused_since.is_some_and(|stored| stored != self.handle.activity.last_used())
        {
            self.remember(|timers| timers.unused_since = None).await;
        }
    }

    /// This daemon goes by the change even if it cannot be stored.
    async fn remember(&mut self, change: impl Fn(&mut Timers) + Copy + Send + 'static) {
        warn(self.amend(Box::new(move |record| change(&mut record.timers))).await, "cannot store a timer");
        self.handle
            .published
            .send_modify(|published| change(&mut Arc::make_mut(&mut published.record).timers));
    }
}
