//! Asking a guest whether it is working, or only waiting for input.

use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Survey {
    /// Whether what has happened since the last survey counts, as well as what is happening now.
    pub looks_back: bool,
    /// Whether a client is waiting for a command, so that more kinds of timer are taken for work.
    pub is_awaited: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Findings {
    pub work: Option<Work>,
    /// The name and pid of a process that is doing that work, if it is known.
    pub process: Option<String>,
    /// The time until the first command's timeout runs out.
    pub next_timeout: Option<Duration>,
    /// Whether a timer was taken for housekeeping that may yet be a job's.
    pub has_doubtful_timers: bool,
    /// Whether it has a TCP connection to the outside.
    pub has_connections: bool,
    /// Its RAM that is not free, in bytes.
    pub memory_used: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Work {
    Cpu,
    Disk,
    Network,
    /// A job is counting down to its next step.
    Timer,
}
