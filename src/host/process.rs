//! Processes that may outlive the daemon, named so that a reused pid is never mistaken for one.

use std::{
    fmt, io,
    os::fd::{AsFd, OwnedFd},
    sync::{LazyLock, OnceLock},
};

use rustix::process::{Pid, PidfdFlags, Signal, WaitId, WaitIdOptions};
use serde::{Deserialize, Serialize};
use tokio::io::{Interest, unix::AsyncFd};

static BOOT_ID: LazyLock<String> =
    LazyLock::new(|| procfs::sys::kernel::random::boot_id().unwrap_or_default().trim().to_owned());

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub pid: i32,
    /// Clock ticks after boot.
    start_time: u64,
    boot_id: String,
}

impl Identity {
    fn of(pid: i32) -> io::Result<Self> {
        let stat = procfs::process::Process::new(pid).and_then(|process| process.stat());
        Ok(Self { pid, start_time: stat.map_err(io::Error::other)?.starttime, boot_id: BOOT_ID.clone() })
    }

    pub fn is_from_this_boot(&self) -> bool {
        self.boot_id == *BOOT_ID
    }
}

/// A handle on one process, through a pidfd.
#[derive(Debug)]
pub struct Process {
    identity: Identity,
    pidfd: AsyncFd<OwnedFd>,
    /// Only the first to reap a child is told this.
    exit: OnceLock<Exit>,
}

/// How a process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Status(i32),
    Signal(i32),
    /// It was not this process's child.
    Unknown,
}

impl Exit {
    pub fn is_clean(self) -> bool {
        self == Self::Status(0)
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Status(code) => write!(f, "exited with status {code}"),
            Self::Signal(signal) => write!(f, "was killed by signal {signal}"),
            Self::Unknown => write!(f, "exited"),
        }
    }
}

impl Process {
    /// Opens whatever has this pid now. Check that it is the right process afterwards, not before.
    pub fn open(pid: i32) -> io::Result<Self> {
        let raw = Pid::from_raw(pid).ok_or(io::ErrorKind::InvalidInput)?;
        let pidfd = rustix::process::pidfd_open(raw, PidfdFlags::empty())?;
        // SAFETY: an `OwnedFd` is one open descriptor for as long as it lives.
        let pidfd = unsafe { AsyncFd::register_with_interest(pidfd, Interest::READABLE) }?;
        Ok(Self { identity: Identity::of(pid)?, pidfd, exit: OnceLock::new() })
    }

    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    pub fn pid(&self) -> i32 {
        self.identity.pid
    }

    /// Sends SIGKILL. A process that has already exited needs none.
    pub fn kill(&self) {
        let _ = rustix::process::pidfd_send_signal(&self.pidfd, Signal::KILL);
    }

    /// Waits until every thread is gone, reaps the process if it is a child, and says how it ended.
    pub async fn exited(&self) -> Exit {
        let _ = self.pidfd.readable().await;
        *self.exit.get_or_init(|| {
            let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG;
            let status = rustix::process::waitid(WaitId::PidFd(self.pidfd.as_fd()), options).ok().flatten();
            match status.map(|status| (status.exit_status(), status.terminating_signal())) {
                Some((Some(code), _)) => Exit::Status(code),
                Some((_, Some(signal))) => Exit::Signal(signal),
                _ => Exit::Unknown,
            }
        })
    }
}
