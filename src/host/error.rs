//! The error codes that clients see.
//!
//! Lower layers have small error enums of their own. Where a failure needs a particular code, a
//! [`Coded`] is put in its chain of causes, and the API finds it there.

use std::{io, path::Path};

use serde::{Deserialize, Serialize};

/// Why a request was not carried out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    BadRequest,
    Forbidden,
    SandboxNotFound,
    TemplateNotFound,
    FileNotFound,
    RouteNotFound,
    MethodNotAllowed,
    Conflict,
    Interrupted,
    SandboxFailed,
    SnapshotDamaged,
    SnapshotIncompatible,
    TooLarge,
    NotSupported,
    Busy,
    NoMemory,
    NoDiskSpace,
    VmmUnavailable,
    VmmFailed,
    GuestFailed,
    NetworkUnavailable,
    CapeUnavailable,
    CapeFailed,
    /// Also stands for any code that a newer daemon has added.
    #[serde(other)]
    Internal,
}

impl Code {
    /// An error with this code.
    pub fn error(self, message: impl Into<String>) -> anyhow::Error {
        self.with(message).into()
    }

    /// A context that gives this code to the error under it.
    pub fn with(self, message: impl Into<String>) -> Coded {
        Coded { code: self, message: message.into() }
    }
}

/// An error as clients get it.
#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Coded {
    pub code: Code,
    pub message: String,
}

impl From<&anyhow::Error> for Coded {
    fn from(error: &anyhow::Error) -> Self {
        let disk_full = error
            .chain()
            .filter_map(|cause| cause.downcast_ref::<io::Error>())
            .any(|cause| matches!(cause.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded));
        let message = format!("{error:#}");
        // A VMM has only words to say it with. A guest's words are about another disk.
        let says_full =
            ["No space left on device", "Disk quota exceeded"].iter().any(|words| message.contains(words));
        let code = match error.downcast_ref::<Coded>().map(|coded| coded.code) {
            _ if disk_full => Code::NoDiskSpace,
            Some(Code::VmmFailed | Code::VmmUnavailable) | None if says_full => Code::NoDiskSpace,
            code => code.unwrap_or(Code::Internal),
        };
        code.with(message)
    }
}

/// Puts a failure down to the disk that holds `path`, if that is full now. A program that writes
/// through a mapping, or through a library, may fail for want of room and not say so.
pub fn blame_full_disk(error: anyhow::Error, path: &Path) -> anyhow::Error {
    /// A file system may refuse a large write while it has a little left.
    const DREGS: u64 = 4 << 20;
    match super::free_space(path) {
        Ok(free) if free.0 < DREGS => error.context(Code::NoDiskSpace.with("the host's disk is full")),
        _ => error,
    }
}
