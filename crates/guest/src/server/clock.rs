//! The clock that commands' timeouts go by.
//!
//! The guest's own clock stands still during a pause. That is right for a pause that a user asked for, and for one that
//! took the guest's turn away. But a guest that slept because it only waited has lost no time, so this clock counts that.

use std::{
    sync::{Arc, LazyLock, Mutex, Weak},
    time::Duration,
};

use tokio::{sync::watch, time::Instant};
use torpor_common::lock;

/// The time slept in all, and the nonce of the handshake that last added to it.
static SLEPT: LazyLock<watch::Sender<(Duration, String)>> = LazyLock::new(watch::Sender::default);
static DEADLINES: Mutex<Vec<Weak<Instant>>> = Mutex::new(Vec::new());

/// The host wakes the guest for it, until it is dropped.
pub struct Deadline(Arc<Instant>);

fn now() -> Instant {
    Instant::now() + SLEPT.borrow().0
}

/// A handshake may be repeated, and counts once.
pub fn add_sleep(slept: Duration, nonce: &str) {
    if SLEPT.borrow().1 != nonce {
        SLEPT.send_modify(|known| *known = (known.0 + slept, nonce.into()));
    }
}

pub fn next_deadline() -> Option<Duration> {
    lock(&DEADLINES).iter().filter_map(Weak::upgrade).min().map(|at| at.saturating_duration_since(now()))
}

impl Deadline {
    pub fn after(time: Duration) -> Self {
        let (at, mut all) = (Arc::new(now() + time), lock(&DEADLINES));
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&at));
        Self(at)
    }

    pub async fn passed(&self) {
        let mut slept = SLEPT.subscribe();
        while tokio::time::timeout(self.0.saturating_duration_since(now()), slept.changed()).await.is_ok() {}
    }
}
