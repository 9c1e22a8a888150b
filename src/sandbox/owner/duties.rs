//! What an owner does when nobody asks for anything.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use tokio::time::Instant;
use torpor_system::error::warn;

use super::{Leave, Owner};
use crate::{backend::State, sandbox::timers::Timers};

pub const MAKE_ROOM: Duty = Duty::Pause("to make room");
/// Between tries at a duty.
const RETRY: Duration = Duration::from_secs(2);
/// The time of a sandbox's last use is stored once it has been idle for this long, so a busy one writes nothing.
const SETTLING: Duration = Duration::from_millis(500);

#[derive(Clone, Copy)]
pub enum Duty {
    Confirm,
    Pause(&'static str),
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
        let after_idle = |duty, time: Option<Duration>| Some((duty, activity.idle_since()? + time?));
        let first = match state {
            State::Creating | State::Remains(_) => return None,
            State::Unconfirmed => Some((Duty::Confirm, self.not_before)),
            State::Running if activity.is_asked_to_leave() => Some((MAKE_ROOM, self.not_before)),
            State::Running => after_idle(Duty::Pause("idle"), timers.pause_after_idle()),
            _ => None,
        };
        let left = |at: SystemTime| at.duration_since(SystemTime::now()).unwrap_or_default();
        let others = [
            timers.kill_at.map(|at| (Duty::End, Instant::now() + left(at))),
            after_idle(Duty::Expire, timers.kill_after_idle()),
            after_idle(Duty::StoreLastUse, self.unstored_use().map(|_| SETTLING)),
        ];
        let retried = first.map(|(duty, due)| (duty, due.max(self.not_before)));
        others.into_iter().flatten().chain(retried).min_by_key(|(_, due)| *due)
    }

    pub(super) async fn attend(&mut self, duty: Duty) -> Option<Leave> {
        let activity = &self.handle.activity;
        let outcome = match duty {
            Duty::Confirm => self.confirm().await,
            // The host's clock may have been set back meanwhile.
            Duty::End => {
                return (self.handle.record().timers.kill_at? <= SystemTime::now()).then_some(Leave::Die);
            }
            Duty::StoreLastUse => {
                self.store_last_use().await;
                Ok(())
            }
            Duty::Expire => return self.has_expired().then_some(Leave::Die),
            Duty::Pause(_) if activity.idle_since().is_none() && !activity.is_asked_to_leave() => Ok(()),
            Duty::Pause(why) => self.pause(Some(why)).await,
        };
        if outcome.is_err() {
            // Meanwhile the scheduler asks another sandbox for its room.
            self.not_before = Instant::now() + RETRY;
            self.publish();
        }
        None
    }

    fn has_expired(&self) -> bool {
        let idle = self.handle.activity.idle_since().zip(self.handle.record().timers.kill_after_idle());
        idle.is_some_and(|(since, limit)| since.elapsed() >= limit)
    }

    /// The time of its last use, if a timer is counting from that and the record lacks it.
    fn unstored_use(&self) -> Option<SystemTime> {
        let (timers, activity) = (&self.handle.record().timers, &self.handle.activity);
        let may_pause = timers.pause_after_idle().is_some() && self.handle.state() == State::Running;
        let is_counting =
            activity.idle_since().is_some() && (may_pause || timers.kill_after_idle().is_some());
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
