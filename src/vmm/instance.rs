//! Starting, adopting and ending VMM processes.

use std::{
    collections::HashMap,
    ffi::OsString,
    io::{self, Read},
    os::{
        fd::AsRawFd,
        unix::{fs::MetadataExt, net::UnixStream},
    },
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use anyhow::Context;
use fs_err as fs;
use nix::{
    sys::{
        signal::{SIGKILL, kill},
        wait::waitpid,
    },
    unistd::Pid,
};

use super::{Client, Deadlines, config::VSOCK_SOCKET, peer};
use crate::{
    host::{blocking, durable, error::Code, process::Process},
    jail::{Cell, Launch},
};

const API_SOCKET: &str = "api.sock";
const LOG: &str = "vmm.log";
/// Cube logs under /data/log unless told otherwise. Both VMMs have seccomp on unless told otherwise.
const ARGUMENTS: [&str; 4] = ["--api-socket", API_SOCKET, "--log-file", "/dev/stderr"];

/// How to start a VMM.
#[derive(Clone, Debug)]
pub struct Program {
    /// A path, or a name to look up on PATH at each use.
    pub path: PathBuf,
    pub leading_arguments: Vec<OsString>,
    /// What to call it, where that is not the name of its dialect.
    pub alias: Option<&'static str>,
    pub caveat: Option<&'static str>,
}

impl Program {
    pub fn at(path: PathBuf) -> Self {
        Self { path, leading_arguments: Vec::new(), alias: None, caveat: None }
    }

    pub fn locate(&self) -> anyhow::Result<PathBuf> {
        let found = which::which(&self.path).map_err(|_| {
            Code::VmmUnavailable.error(format!(
                "cannot find the VMM {:?}, or it is not executable; install Cloud Hypervisor, name it with \
                 --vmm PATH, or try torpor on its stand-in with --vmm sim",
                self.path
            ))
        })?;
        Ok(std::path::absolute(found)?)
    }
}

/// A VMM process in a working directory of its own.
#[derive(Debug)]
pub struct Vmm {
    pub api: Client,
    process: Arc<Process>,
    dir: fs::File,
    deadlines: Deadlines,
    kill_on_drop: AtomicBool,
}

impl Vmm {
    /// Starts a VMM in `dir`, which is made afresh so that no stale socket is in its way.
    ///
    /// This does not yield, so a cancelled caller cannot lose track of the process.
    pub fn spawn(
        program: &Program,
        cell: &Cell,
        dir: &Path,
        writable: &[PathBuf],
        deadlines: Deadlines,
    ) -> anyhow::Result<Self> {
        tokio::task::block_in_place(|| {
            let path = program.locate()?;
            durable::remove(dir)?;
            cell.create_dir(dir)?;
            let opened = fs::File::open(dir)?;
            let log = fs::File::options().append(true).create_new(true).open(dir.join(LOG))?;
            let arguments =
                program.leading_arguments.iter().cloned().chain(ARGUMENTS.map(Into::into)).collect();
            let pid = cell
                .spawn(&Launch { program: &path, arguments, dir: &opened, log: &log, writable })
                .with_context(|| Code::VmmUnavailable.with(format!("cannot start {}", path.display())))?;
            match Process::open(pid) {
                Ok(process) => Ok(Self::new(process, opened, deadlines, true)),
                Err(error) => {
                    let child = Pid::from_raw(pid);
                    let _ = kill(child, SIGKILL).and_then(|()| waitpid(child, None));
                    Err(error).context("cannot watch the VMM")
                }
            }
        })
    }

    /// Takes over a VMM that an earlier daemon started in `dir`.
    pub fn adopt(process: Process, dir: &Path, deadlines: Deadlines) -> io::Result<Self> {
        Ok(Self::new(process, fs::File::open(dir)?, deadlines, false))
    }

    fn new(process: Process, dir: fs::File, deadlines: Deadlines, kill_on_drop: bool) -> Self {
        let api = Client::new(short_path(&dir, API_SOCKET), deadlines);
        Self { api, process: Arc::new(process), dir, deadlines, kill_on_drop: kill_on_drop.into() }
    }

    /// From now on only [`Self::stop`] ends the process.
    pub fn outlive_the_daemon(&self) {
        self.kill_on_drop.store(false, Ordering::Relaxed);
    }

    pub fn process(&self) -> &Process {
        &self.process
    }

    /// A file in the VMM's directory, by a path that is valid while `self` lives.
    pub fn path(&self, name: &str) -> PathBuf {
        short_path(&self.dir, name)
    }

    pub async fn connect_to_vsock(&self) -> io::Result<tokio::net::UnixStream> {
        peer::connect_as_owner(self.path(VSOCK_SOCKET)).await
    }

    /// Waits until a new VMM listens on its API socket.
    pub async fn listening(self: &Arc<Self>) -> anyhow::Result<()> {
        let watched = Arc::downgrade(self);
        // On a thread, because it takes about a millisecond and tokio's timers are no finer.
        let polled = blocking(move || {
            let start = Instant::now();
            while let Some(vmm) = watched.upgrade().filter(|vmm| start.elapsed() < vmm.deadlines.call) {
                if UnixStream::connect(vmm.path(API_SOCKET)).is_ok() {
                    return true;
                }
                std::thread::sleep((start.elapsed() / 16).max(Duration::from_micros(50)));
            }
            false
        });
        tokio::select! {
            listening = polled => {
                listening.then_some(()).ok_or_else(|| Code::VmmFailed.error("the VMM did not open its API socket"))
            }
            how = self.exited() => Err(Code::VmmUnavailable.error(how)),
        }
    }

    /// Waits for the process to end, and says how it did, with its last words.
    pub async fn exited(&self) -> String {
        let how = self.process.exited().await;
        let mut log = Vec::new();
        let _ = fs::File::open(self.path(LOG)).and_then(|file| file.take(1 << 16).read_to_end(&mut log));
        let log = String::from_utf8_lossy(&log);
        // A reboot fails for want of the kernel's file, and a VMM exits cleanly when its guest does.
        if log.contains("VmReboot") {
            return "the guest panicked or rebooted".into();
        } else if how.ends_with("status 0") {
            return "the guest powered off (or, on cube-hypervisor, was reset by a panic or a reboot), or its VMM \
                    was told to shut down"
                .into();
        }
        let is_news = |line: &&str| !line.is_empty() && !line.contains(" WARN:");
        let lines: Vec<_> = log.lines().map(str::trim).filter(is_news).collect();
        match lines[lines.len().saturating_sub(6)..].join(" ") {
            last if last.is_empty() => format!("the VMM {how}"),
            last => format!("the VMM {how}: {last}"),
        }
    }

    /// Ends the process and waits until it is gone, and its disk locks with it.
    ///
    /// The VMM buffers no guest data, so an orderly shutdown would save nothing, and could hang.
    pub async fn stop(&self) {
        self.process.kill();
        self.process.exited().await;
    }
}

impl Drop for Vmm {
    fn drop(&mut self) {
        if *self.kill_on_drop.get_mut() {
            self.process.kill();
            let process = self.process.clone();
            tokio::spawn(async move { process.exited().await });
        }
    }
}

/// A socket's path may have only 107 bytes, however deep the state directory is.
fn short_path(dir: &fs::File, name: &str) -> PathBuf {
    format!("/proc/self/fd/{}/{name}", dir.as_raw_fd()).into()
}

/// The VMMs that torpor started in the state directory `root`, by pid.
///
/// A working directory marks a VMM from its first instruction, which no record can. It also tells
/// a moved state directory, whose VMMs follow it, from a copy, whose records name another's VMMs.
pub fn running_under(root: &Path) -> anyhow::Result<HashMap<i32, Process>> {
    /// A VMM works in `sandboxes/ID/vm/run` at the deepest.
    const DEPTH: usize = 4;
    let inode = |path: &Path| std::fs::metadata(path).ok().map(|found| (found.dev(), found.ino()));
    let root = inode(root).context("cannot read the state directory")?;
    let is_ours = |process: &procfs::process::Process| {
        let mut dir = PathBuf::from(format!("/proc/{}/cwd", process.pid));
        process.cmdline().is_ok_and(|words| words.ends_with(&ARGUMENTS.map(String::from)))
            && (0..DEPTH).any(|_| {
                dir.push("..");
                inode(&dir) == Some(root)
            })
    };
    let found = procfs::process::all_processes()?.flatten().filter(is_ours).filter_map(|candidate| {
        let process = Process::open(candidate.pid).ok()?;
        // The procfs handle is bound to the process that was checked, so the pid was not reused.
        candidate.is_alive().then_some((candidate.pid, process))
    });
    Ok(found.collect())
}
