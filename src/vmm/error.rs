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
    Refused { route: &'static str, status: Option<hyper::StatusCode>, message: String },
    #[error("cannot read the VMM's reply to {route}")]
    Garbled { route: &'static str, source: serde_json::Error },
    #[error("the VMM overwrote an existing memory file")]
    Overwrote,
}

impl Error {
    pub fn is_disk_full(&self) -> bool {
        matches!(self, Self::Refused { message, .. } if message.contains("No space left"))
    }
}
