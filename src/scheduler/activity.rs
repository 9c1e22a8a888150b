//! Whether a sandbox is in use or working, and whether it has been asked for its room.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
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
    /// Requests that a pause would cut short, and requests that only wait for a command.
    users: usize,
    waiters: usize,
    /// Calls that its guest has made to a model, whose replies are not whole yet.
    calls: usize,
    /// When it was last used, or last known to be working.
    last: Instant,
    last_by_clock: SystemTime,
    /// When a request last began to wait, or ended.
    last_request: Instant,
    is_working: bool,
    /// How many requests have ended, and how often input or output has passed.
    uses: u64,
    stirs: u64,
    /// Set while it could be paused.
    tenure: Option<Tenure>,
    is_leaving: bool,
    /// For how long it had had no VMM when `tenure` was last set.
    paused: (Duration, Instant),
}

/// What the scheduler must know of a sandbox that is running.
#[derive(Clone, Copy)]
pub struct Tenure {
    pub since: Instant,
    /// A pause has failed, and is not to be tried again before this.
    pub not_before: Instant,
    pub is_pinned: bool,
}

/// Keeps a sandbox from being killed for idleness. A user also keeps it awake.
pub struct InUse {
    activity: Arc<Activity>,
    kind: Kind,
}

enum Kind {
    User,
    Waiter,
    Call,
}

impl Use {
    fn touch(&mut self) {
        (self.last, self.last_by_clock) = (Instant::now(), SystemTime::now());
    }

    fn note_request(&mut self) {
        self.touch();
        (self.uses, self.last_request) = (self.uses + 1, self.last);
    }

    fn time_paused(&self) -> Duration {
        self.paused.0 + if self.tenure.is_none() { self.paused.1.elapsed() } else { Duration::ZERO }
    }

    fn is_busy(&self) -> bool {
        self.users > 0 || self.is_working
    }
}

impl Activity {
    pub(super) fn new(
        last_used: Option<SystemTime>,
        on_idle: impl Fn() + Send + Sync + 'static,
    ) -> Arc<Self> {
        let last_by_clock = last_used.into_iter().fold(SystemTime::now(), SystemTime::min);
        let use_of = Use {
            users: 0,
            waiters: 0,
            calls: 0,
            last: Instant::now() - last_by_clock.elapsed().unwrap_or_default(),
            last_by_clock,
            last_request: Instant::now(),
            is_working: false,
            uses: 0,
            stirs: 0,
            tenure: None,
            is_leaving: false,
            paused: (Duration::ZERO, Instant::now()),
        };
        Arc::new(Self { use_of: use_of.into(), changed: Notify::new(), on_idle: Box::new(on_idle) })
    }

    pub fn begin(self: &Arc<Self>) -> InUse {
        let mut use_of = lock(&self.use_of);
        use_of.users += 1;
        if use_of.users == 1 {
            self.changed.notify_one();
        }
        InUse { activity: self.clone(), kind: Kind::User }
    }

    /// For a request that waits for a command, and lives through a pause. The guest is taken to be working until it is seen not to be.
    pub fn begin_waiting(self: &Arc<Self>) -> InUse {
        let mut use_of = lock(&self.use_of);
        (use_of.waiters, use_of.is_working) = (use_of.waiters + 1, true);
        use_of.note_request();
        self.changed.notify_one();
        InUse { activity: self.clone(), kind: Kind::Waiter }
    }

    /// For a call that its guest makes to a model. The guest is soon looked at, since it is most likely only waiting now.
    pub fn begin_call(self: &Arc<Self>) -> InUse {
        let mut use_of = lock(&self.use_of);
        use_of.calls += 1;
        use_of.note_request();
        self.changed.notify_one();
        InUse { activity: self.clone(), kind: Kind::Call }
    }

    pub fn calls(&self) -> usize {
        lock(&self.use_of).calls
    }

    /// For how long it has had no VMM under this daemon.
    pub fn time_paused(&self) -> Duration {
        lock(&self.use_of).time_paused()
    }

    pub fn users(&self) -> usize {
        lock(&self.use_of).users
    }

    pub fn waiters(&self) -> usize {
        lock(&self.use_of).waiters
    }

    /// Goes up whenever a request ends, or begins to wait.
    pub fn uses(&self) -> u64 {
        lock(&self.use_of).uses
    }

    pub fn last_request(&self) -> Instant {
        lock(&self.use_of).last_request
    }

    /// Notes that input or output has passed between a client and a process, so the guest may have more to do.
    pub fn stir(&self) {
        let mut use_of = lock(&self.use_of);
        use_of.stirs += 1;
        use_of.touch();
        if use_of.tenure.is_none() {
            self.changed.notify_one();
        }
    }

    pub fn stirs(&self) -> u64 {
        lock(&self.use_of).stirs
    }

    pub fn is_working(&self) -> bool {
        lock(&self.use_of).is_working
    }

    /// One that is found to be working may keep its room for its turn, so the scheduler must ask for that again.
    pub fn set_working(&self, is_working: bool) {
        let mut use_of = lock(&self.use_of);
        if use_of.is_working {
            use_of.touch();
        }
        use_of.is_leaving &= use_of.is_working || !is_working;
        use_of.is_working = is_working;
    }

    /// Since when it has neither worked nor had a request that needs it awake.
    pub fn idle_since(&self) -> Option<Instant> {
        let use_of = lock(&self.use_of);
        (!use_of.is_busy()).then_some(use_of.last)
    }

    /// The same, if nobody is waiting for it, and it is waiting for no model.
    pub fn unused_since(&self) -> Option<Instant> {
        self.idle_since().filter(|_| self.waiters() + self.calls() == 0)
    }

    /// Now, if it is in use or working.
    pub fn last_used(&self) -> SystemTime {
        let use_of = lock(&self.use_of);
        if use_of.is_busy() || use_of.waiters + use_of.calls > 0 {
            SystemTime::now()
        } else {
            use_of.last_by_clock
        }
    }

    /// One that could not be paused now is no longer asked to.
    pub fn set_tenure(&self, tenure: Option<Tenure>) {
        let mut use_of = lock(&self.use_of);
        (use_of.paused, use_of.tenure) = ((use_of.time_paused(), Instant::now()), tenure);
        use_of.is_leaving &= tenure.is_some_and(|tenure| tenure.not_before <= Instant::now());
    }

    /// Requests that have come since it was asked are to wait their turn.
    pub fn is_asked_to_leave(&self) -> bool {
        lock(&self.use_of).is_leaving
    }

    /// A request that has come since the decision saves it, unless it was `in_use` then too.
    pub(super) fn ask_to_leave(&self, in_use: bool) {
        let mut use_of = lock(&self.use_of);
        use_of.is_leaving = (in_use || use_of.users == 0) && use_of.tenure.is_some();
        self.changed.notify_one();
    }

    /// With the start of its turn, if it is running. A guest that `is_stopped` was working, or it would not have grown.
    pub(super) fn stage(&self, now: Instant, is_stopped: bool) -> (Stage, Option<Instant>) {
        let mut use_of = lock(&self.use_of);
        use_of.is_working |= is_stopped && use_of.tenure.is_some();
        let stage = match use_of.tenure.filter(|tenure| tenure.not_before <= now) {
            _ if use_of.is_leaving => Stage::Leaving,
            None => Stage::Held,
            Some(tenure) if tenure.is_pinned || use_of.users > 0 => Stage::InUse,
            Some(_) if use_of.is_working => Stage::Working,
            Some(_) => Stage::Idle(use_of.last),
        };
        (stage, use_of.tenure.map(|tenure| tenure.since))
    }
}

impl Drop for InUse {
    fn drop(&mut self) {
        let mut use_of = lock(&self.activity.use_of);
        match self.kind {
            Kind::User => use_of.users -= 1,
            Kind::Call => use_of.calls -= 1,
            Kind::Waiter => {
                use_of.waiters -= 1;
                // Its command has most likely ended. The guest is looked at before anything is done about that.
                use_of.is_working &= use_of.waiters > 0;
            }
        }
        use_of.note_request();
        let is_free = use_of.users == 0;
        drop(use_of);
        if is_free {
            if !matches!(self.kind, Kind::Call) {
                (self.activity.on_idle)();
            }
            self.activity.changed.notify_one();
        }
    }
}
