//! Whether a sandbox is in use, and since when it has not been.

use std::sync::{Arc, Mutex};

use tokio::{sync::Notify, time::Instant};

use crate::host::lock;

#[derive(Debug)]
pub struct Activity {
    use_of: Mutex<Use>,
    /// Tells the owner to look again.
    pub changed: Notify,
}

#[derive(Debug)]
struct Use {
    users: usize,
    last: Instant,
    eviction_wanted: bool,
}

/// Keeps a sandbox from counting as idle.
#[derive(Debug)]
pub struct InUse(Arc<Activity>);

impl Activity {
    pub fn new() -> Arc<Self> {
        let use_of = Mutex::new(Use { users: 0, last: Instant::now(), eviction_wanted: false });
        Arc::new(Self { use_of, changed: Notify::new() })
    }

    pub fn begin(self: &Arc<Self>) -> InUse {
        let mut use_of = lock(&self.use_of);
        use_of.users += 1;
        use_of.eviction_wanted = false;
        InUse(self.clone())
    }

    pub fn users(&self) -> usize {
        lock(&self.use_of).users
    }

    pub fn idle_since(&self) -> Option<Instant> {
        let use_of = lock(&self.use_of);
        (use_of.users == 0).then_some(use_of.last)
    }

    /// Asks for a pause. The next use withdraws the request.
    pub fn ask_to_leave(&self) {
        let mut use_of = lock(&self.use_of);
        use_of.eviction_wanted = use_of.users == 0;
        self.changed.notify_one();
    }

    pub fn is_asked_to_leave(&self) -> bool {
        lock(&self.use_of).eviction_wanted
    }

    /// Forgets a request that has been carried out.
    pub fn has_left(&self) {
        lock(&self.use_of).eviction_wanted = false;
    }
}

impl Drop for InUse {
    fn drop(&mut self) {
        let mut use_of = lock(&self.0.use_of);
        use_of.users -= 1;
        use_of.last = Instant::now();
        self.0.changed.notify_one();
    }
}
