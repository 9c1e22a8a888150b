//! A pause that torpor chose, and so will end by itself.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

/// It is stored with the checkpoint, so it holds across a restart of the daemon.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sleep {
    pub cause: Cause,
    pub since: SystemTime,
    /// Whether the guest was working, and so is to go on as soon as there is room.
    pub has_work: bool,
    /// When it is to run although nothing has come for it.
    pub wake_at: Option<SystemTime>,
    /// Its network does not outlast the daemon, so the next one wakes the guest to find out what is left of those.
    pub has_connections: bool,
    /// The memory that it is expected to need again for its work, in bytes.
    pub working_set: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Idle,
    Eviction,
    Shutdown,
    /// It could not be saved in any other way.
    Saving,
}

impl Cause {
    /// What an event says of it.
    pub fn detail(self) -> &'static str {
        match self {
            Self::Idle => "idle",
            Self::Eviction => "to make room",
            Self::Shutdown => "for a shutdown",
            Self::Saving => "to be saved",
        }
    }
}

impl Sleep {
    /// For a guest that is to go on at once.
    pub fn brief(cause: Cause) -> Self {
        Self {
            cause,
            since: SystemTime::now(),
            has_work: true,
            wake_at: None,
            has_connections: false,
            working_set: 0,
        }
    }

    /// The time that commands' timeouts count. A guest with work has been kept from it, and is not charged for that.
    pub fn time_idle(&self) -> Duration {
        if self.has_work { Duration::ZERO } else { self.since.elapsed().unwrap_or_default() }
    }
}
