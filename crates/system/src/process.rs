//! Processes that may outlive the daemon, named so that a reused pid is never mistaken for one.

use std::{
    fmt, io,
    os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd},
    sync::OnceLock,
};

use nix::{
    errno::Errno,
    sys::{
        signal::Signal,
        wait::{Id, WaitPidFlag, WaitStatus, waitid},
    },
};
use procfs::{FromRead, process::Stat};
use serde::{Deserialize, Serialize};
use tokio::{
    io::{Interest, unix::AsyncFd},
    signal::unix::{SignalKind, signal},
};

fn boot_id() -> io::Result<&'static String> {
    static KNOWN: OnceLock<String> = OnceLock::new();
    if let Some(id) = KNOWN.get() {
        return Ok(id);
    }
    let id = match std::fs::read_to_string("/proc/sys/kernel/random/boot_id") {
        Err(error) if error.kind() == io::ErrorKind::NotFound => String::new(),
        id => id?,
    };
    Ok(KNOWN.get_or_init(|| id.trim().into()))
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub pid: i32,
    /// Clock ticks after boot.
    start_time: u64,
    boot_id: String,
}

impl Identity {
    fn of(pid: i32) -> io::Result<Self> {
        let stat =
            Stat::from_read(&*std::fs::read(format!("/proc/{pid}/stat"))?).map_err(io::Error::other)?;
        Ok(Self { pid, start_time: stat.starttime, boot_id: boot_id()?.clone() })
    }

    pub fn is_from_this_boot(&self) -> io::Result<bool> {
        Ok(self.boot_id == *boot_id()?)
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
        // SAFETY: no memory is passed.
        let opened = Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) })?;
        // SAFETY: the descriptor is new, and nothing else has it.
        let pidfd = unsafe { OwnedFd::from_raw_fd(opened.try_into().map_err(io::Error::other)?) };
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
        self.signal(Some(Signal::SIGKILL));
    }

    /// Says whether the process was still there. With no signal, that is all that it does.
    pub fn signal(&self, signal: Option<Signal>) -> bool {
        let number = signal.map_or(0, |signal| signal as libc::c_int);
        // SAFETY: the descriptor is open, and no memory is passed.
        unsafe { libc::syscall(libc::SYS_pidfd_send_signal, self.pidfd.as_raw_fd(), number, 0usize, 0) == 0 }
    }

    /// Waits until every thread is gone, reaps the process if it is a child, and says how it ended.
    pub async fn exited(&self) -> Exit {
        let _ = self.pidfd.readable().await;
        *self.exit.get_or_init(|| {
            match waitid(Id::PIDFd(self.pidfd.as_fd()), WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG) {
                Ok(WaitStatus::Exited(_, code)) => Exit::Status(code),
                Ok(WaitStatus::Signaled(_, signal, _)) => Exit::Signal(signal as i32),
                _ => Exit::Unknown,
            }
        })
    }
}

/// From now on, the signals that would end the process complete this instead.
pub fn interruption() -> io::Result<impl Future<Output = ()>> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}
