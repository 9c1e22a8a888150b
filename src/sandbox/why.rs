//! Why a sandbox is awake or asleep.

use std::fmt;

use serde::{Deserialize, Serialize};
use torpor_protocol::Work;
use utoipa::ToSchema;

/// Why a sandbox is running, or why it is paused. More reasons may be added.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Why {
    /// A request is using it, or has just done so.
    Request,
    /// Its guest is computing.
    Cpu,
    /// Its guest is using its disk.
    Disk,
    /// Its guest is using the network.
    Network,
    /// A job in its guest is counting down to its next step.
    Timer,
    /// It is pinned awake.
    Pinned,
    /// Its guest only waits for input. If it is paused, its idle TTL ran out.
    Idle,
    /// Its guest only waits for a model's reply, which will wake it if it is paused.
    Model,
    /// A user paused it, and only a user's request will resume it.
    User,
    /// It was idle, and was paused to make room for another.
    Evicted,
    /// It was idle, and was paused because the host was shutting down.
    Shutdown,
    /// It has something to do, and will be resumed as soon as there is room.
    WaitingForRoom,
}

impl From<Work> for Why {
    fn from(work: Work) -> Self {
        match work {
            Work::Cpu => Self::Cpu,
            Work::Disk => Self::Disk,
            Work::Network => Self::Network,
            Work::Timer => Self::Timer,
        }
    }
}

impl fmt::Display for Why {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl Why {
    /// With the process that is the reason, if that is known.
    pub fn describe(self, process: Option<&str>) -> String {
        process.map_or_else(|| self.to_string(), |process| format!("{self}: {process}"))
    }
}
