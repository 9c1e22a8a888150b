//! When a sandbox is paused or killed without being asked. All of it is stored, so a restart changes nothing.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::IdleAction;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Timers {
    pub idle_ttl: Option<Duration>,
    pub idle_action: IdleAction,
    /// A shorter idle time, after which it sleeps without that counting as its idle TTL. The E2B adapter shows it as running then.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub nap_after: Option<Duration>,
    /// Whether an idle TTL that kills is put off until the sandbox next runs.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_kept: bool,
    /// Whether it counts as working whatever its guest does, unless a user has paused it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_pinned: bool,
    /// It is killed then, even if it is in use.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kill_at: Option<SystemTime>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kill_unused: Option<Duration>,
    /// Unset if it may have been in use when the record was written.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unused_since: Option<SystemTime>,
}

/// What a client wants changed. An unset one is left as it is, and zero is never.
#[derive(Clone, Copy, Debug, Default)]
pub struct TimerChanges {
    pub idle_ttl: Option<Duration>,
    pub idle_action: Option<IdleAction>,
    /// From now.
    pub kill_after: Option<Duration>,
    pub kill_unused: Option<Duration>,
    pub is_pinned: Option<bool>,
}

impl TimerChanges {
    /// Gives the change as a function, whose result does not depend on when it is called.
    pub(super) fn dated(self) -> impl Fn(&mut Timers) + Send {
        let unless_never = |time: Duration| Some(time).filter(|time| !time.is_zero());
        let kill_at = self.kill_after.map(|time| unless_never(time).map(|time| SystemTime::now() + time));
        move |timers| {
            timers.idle_ttl = self.idle_ttl.map_or(timers.idle_ttl, unless_never);
            timers.idle_action = self.idle_action.unwrap_or(timers.idle_action);
            timers.is_kept &= self.idle_ttl.is_none();
            timers.is_pinned = self.is_pinned.unwrap_or(timers.is_pinned);
            timers.kill_at = kill_at.unwrap_or(timers.kill_at);
            timers.kill_unused = self.kill_unused.map_or(timers.kill_unused, unless_never);
        }
    }
}

impl Timers {
    /// The idle TTL, unless it is put off.
    pub fn active_ttl(&self) -> Option<Duration> {
        self.idle_ttl.filter(|_| !(self.is_kept && self.idle_action == IdleAction::Kill))
    }

    pub fn pause_after_idle(&self) -> Option<Duration> {
        self.idle_ttl
            .filter(|_| self.idle_action == IdleAction::Pause)
            .into_iter()
            .chain(self.nap_after)
            .min()
    }

    pub fn kill_after_idle(&self) -> Option<Duration> {
        let ttl = self.active_ttl().filter(|_| self.idle_action == IdleAction::Kill);
        ttl.into_iter().chain(self.kill_unused).min()
    }

    /// For a fork or an import, which has not been idle yet. An archive may have outlived its deadline.
    pub fn for_a_copy(&self) -> Self {
        let kill_at = self.kill_at.filter(|at| *at > SystemTime::now());
        Self { is_kept: false, unused_since: None, kill_at, ..self.clone() }
    }
}
