//! How a call to a VMM's API can fail.

use std::time::Duration;

pub(super) type Cause = Box<dyn std::error::Error + Send + Sync>;

/// A `route` is an HTTP route or a QMP command.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the VMM did not answer {route} within {}", humantime::format_duration(*waited))]
    Timeout { route: &'static str, waited: Duration },
    #[error("cannot reach the VMM for {route}")]
    Unreachable { route: &'static str, source: Cause },
    #[error("the VMM refused {route}: {message}")]
    Refused { route: &'static str, reason: Reason, message: String },
    #[error("cannot read the VMM's reply to {route}")]
    Garbled { route: &'static str, source: serde_json::Error },
    #[error("the VMM overwrote an existing memory file")]
    Overwrote,
}

impl Error {
    pub fn is_for_a_full_disk(&self) -> bool {
        matches!(self, Self::Refused { reason: Reason::DiskFull, .. })
    }
}

/// The refusals that torpor acts on. Each API's client reads them from the VMM's reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    BadRequest,
    NoVm,
    /// Cube does not say which file.
    FileExists {
        is_memory: bool,
    },
    NoNestedState,
    DiskFull,
    Other,
}
