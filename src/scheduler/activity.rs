//! Whether a sandbox is in use, and whether it has been asked for its room.

use std::{
    sync::{Arc, Mutex},
    time::SystemTime,
};

use tokio::{sync::Notify, time::Instant};
use torpor_common::lock;

use super::decide::Stage;

pub struct Activity {
    use_of: Mutex<Use>,
    /// Tells the owner to look again.
    pub changed: Notify,
    /// Called each time that its last user leaves.
    on_idle: Box<dyn Fn() + Send + Sync>,
}

struct Use {
    users: usize,
    last: Instant,
    last_by_clock: SystemTime,
    may_leave_from: Option<Instant>,
    is_leaving: bool,
}

/// Keeps a sandbox from counting as idle.
pub struct InUse(Arc<Activity>);

impl Activity {
    pub(super) fn new(
        last_used: Option<SystemTime>,
        on_idle: impl Fn() + Send + Sync + 'static,
    ) -> Arc<Self> {
        let last_by_clock = last_used.into_iter().fold(SystemTime::now(), SystemTime::min);
        let use_of = Use {
            users: 0,
            last: Instant::now() - last_by_clock.elapsed().unwrap_or_default(),
            last_by_clock,
            may_leave_from: None,
            is_leaving: false,
        };
        Arc::new(Self { use_of: use_of.into(), changed: Notify::new(), on_idle: Box::new(on_idle) })
    }

    pub fn begin(self: &Arc<Self>) -> InUse {
        let mut use_of = lock(&self.use_of);
        use_of.users += 1;
        if use_of.users == 1 {
            self.changed.notify_one();
        }
        InUse(self.clone())
    }

    pub fn users(&self) -> usize {
        lock(&self.use_of).users
    }

    pub fn idle_since(&self) -> Option<Instant> {
        let use_of = lock(&self.use_of);
        (use_of.users == 0).then_some(use_of.last)
    }

    /// Now, if it is in use.
    pub fn last_used(&self) -> SystemTime {
        let use_of = lock(&self.use_of);
        if use_of.users == 0 { use_of.last_by_clock } else { SystemTime::now() }
    }

    /// Says from when it could be paused, if it could. One that could not now is no longer asked to.
    pub fn may_leave_from(&self, from: Option<Instant>) {
        let mut use_of = lock(&self.use_of);
        use_of.may_leave_from = from;
        use_of.is_leaving &= from.is_some_and(|from| from <= Instant::now());
    }

    /// It was unused when it was asked, and requests that have come since are to wait their turn.
    pub fn is_asked_to_leave(&self) -> bool {
        lock(&self.use_of).is_leaving
    }

    pub(super) fn ask_to_leave(&self) {
        let mut use_of = lock(&self.use_of);
        use_of.is_leaving = use_of.users == 0 && use_of.may_leave_from.is_some();
        self.changed.notify_one();
    }

    pub(super) fn stage(&self, now: Instant) -> Stage {
        match *lock(&self.use_of) {
            Use { is_leaving: true, .. } => Stage::Leaving,
            Use { users: 0, last, may_leave_from: Some(from), .. } if from <= now => Stage::Idle(last),
            _ => Stage::Held,
        }
    }
}

impl Drop for InUse {
    fn drop(&mut self) {
        let mut use_of = lock(&self.0.use_of);
        (use_of.users, use_of.last) = (use_of.users - 1, Instant::now());
        use_of.last_by_clock = SystemTime::now();
        let is_idle = use_of.users == 0;
        drop(use_of);
        if is_idle {
            (self.0.on_idle)();
            self.0.changed.notify_one();
        }
    }
}
