//! The error codes that clients see.
//!
//! Lower layers have small error enums of their own. Where a failure needs a particular code, a
//! [`Coded`] is put in its chain of causes, and the API finds it there.

use std::{error::Error, path::Path};

use nix::errno::Errno;
use serde::{Deserialize, Serialize};
use torpor_common::errnos;
use utoipa::ToSchema;

/// Why a request was not carried out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    BadRequest,
    Forbidden,
    SandboxNotFound,
    TemplateNotFound,
    VolumeNotFound,
    FileNotFound,
    ProcessNotFound,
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
        Coded { code: self, message: message.into(), errno: None }
    }
}

/// An error as clients get it.
#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error, ToSchema)]
#[error("{message}")]
#[schema(as = Error)]
pub struct Coded {
    pub code: Code,
    /// The cause and, where one exists, the remedy.
    pub message: String,
    /// Linux's number for why a call failed in the guest, such as 13 for EACCES. Only then is it there.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub errno: Option<i32>,
}

/// Something that the host lacks or refuses. It says nothing about a sandbox or its files, and it can pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HostFault {
    DiskFull,
    TooManyFiles,
    OutOfMemory,
    ReadOnly,
    Denied,
    Io,
    TooManyLinks,
}

impl HostFault {
    pub fn of(error: &(dyn Error + 'static)) -> Option<Self> {
        errnos(error).find_map(|number| {
            Some(match number {
                Errno::ENOSPC | Errno::EDQUOT => Self::DiskFull,
                Errno::EMFILE | Errno::ENFILE => Self::TooManyFiles,
                Errno::ENOMEM => Self::OutOfMemory,
                Errno::EROFS => Self::ReadOnly,
                Errno::EACCES | Errno::EPERM => Self::Denied,
                Errno::EIO => Self::Io,
                Errno::EMLINK => Self::TooManyLinks,
                _ => return None,
            })
        })
    }

    pub fn remedy(self) -> &'static str {
        match self {
            Self::DiskFull => "free some disk space, as by killing sandboxes or removing snapshots",
            Self::TooManyFiles => "raise the daemon's limit on open files (LimitNOFILE=, or `ulimit -n`)",
            Self::OutOfMemory => "free some of the host's memory, or lower admission.memory_budget",
            Self::ReadOnly => "mount that file system for writing",
            Self::Denied => "the daemon's user must own the state directory and all that is in it",
            Self::Io => "check the disk; the kernel's log may say more",
            Self::TooManyLinks => {
                "the file system limits how many sandboxes and snapshots can share a template's files, on ext4 \
                 to 65,000; remove some, or keep the state directory on XFS"
            }
        }
    }
}

impl From<&anyhow::Error> for Coded {
    fn from(error: &anyhow::Error) -> Self {
        let (given, errno) =
            error.downcast_ref::<Coded>().map_or((Code::Internal, None), |coded| (coded.code, coded.errno));
        let (code, fault) = match HostFault::of(error.as_ref()) {
            Some(fault @ HostFault::DiskFull) => (Code::NoDiskSpace, fault),
            Some(fault @ (HostFault::TooManyFiles | HostFault::OutOfMemory)) => (Code::Busy, fault),
            Some(fault @ HostFault::TooManyLinks) => (Code::Conflict, fault),
            Some(fault) if given == Code::Internal => (given, fault),
            _ => return Self { errno, ..given.with(format!("{error:#}")) },
        };
        code.with(format!("{error:#}; {}", fault.remedy()))
    }
}

/// Logs a failure that no client is waiting to hear of.
pub fn warn<T>(outcome: Result<T, impl Into<anyhow::Error>>, what: &str) {
    if let Err(error) = outcome {
        tracing::warn!("{what}: {}", Coded::from(&error.into()));
    }
}

/// Puts a failure down to the disk that holds `path`, if that is full now. A program that writes
/// through a mapping, or through a library, may fail for want of room and not say so.
pub fn blame_full_disk(error: anyhow::Error, path: &Path) -> anyhow::Error {
    /// A file system may refuse a large write while it has a little left.
    const DREGS: u64 = 4 << 20;
    let is_full = nix::sys::statvfs::statvfs(path).is_ok_and(|disk| {
        disk.blocks_available() * disk.fragment_size() < DREGS
            || disk.files() > 0 && disk.files_available() == 0
    });
    if is_full { error.context(Code::NoDiskSpace.with("the host's disk is full")) } else { error }
}

pub fn stopping() -> anyhow::Error {
    Code::Busy.error("temporarily unavailable: the daemon is stopping")
}
