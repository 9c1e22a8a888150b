//! A VMM as a process, in a working directory of its own.

use std::{
    os::{fd::AsRawFd, unix::net::UnixStream},
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use anyhow::Context;
use fs_err as fs;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use torpor_system::{
    blocking,
    error::Code,
    jobs,
    process::{Exit, Process},
};

use super::log::Log;

#[derive(Clone, Copy, Debug)]
pub struct Deadlines {
    pub call: Duration,
    /// For calls that may copy all of a guest's memory.
    pub snapshot: Duration,
}

#[derive(Debug)]
pub(super) struct Instance {
    pub process: Arc<Process>,
    pub deadlines: Deadlines,
    dir: fs::File,
    kill_on_drop: AtomicBool,
    /// With the task that reads it. A VMM that an earlier release started has none.
    log: Option<(Arc<Log>, AbortOnDropHandle<()>)>,
    /// Cancelled before the process is ended for a write that it could not make.
    pub lost_write: CancellationToken,
}

impl Instance {
    /// Kills the process as soon as its `log` shows that it has lost a guest's write.
    pub fn new(
        process: Process,
        dir: fs::File,
        log: Option<Log>,
        deadlines: Deadlines,
        has_lost_a_write: fn(&str) -> bool,
    ) -> Arc<Self> {
        let (process, lost_write) = (Arc::new(process), CancellationToken::new());
        let log = log.map(Arc::new).map(|log| {
            let (process, lost_write, read) = (process.clone(), lost_write.clone(), log.clone());
            let reader = tokio::spawn(async move {
                // Its guest would drop the data, and go on as if it had been written.
                if read.read_until(has_lost_a_write).await {
                    lost_write.cancel();
                    process.kill();
                }
            });
            (log, AbortOnDropHandle::new(reader))
        });
        Arc::new(Self { process, dir, deadlines, kill_on_drop: true.into(), log, lost_write })
    }

    pub fn outlive_the_daemon(&self) {
        self.kill_on_drop.store(false, Ordering::Relaxed);
    }

    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// A file in its directory, by a path that is valid while `self` lives. A socket's path may have
    /// only 107 bytes, however deep the state directory is.
    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        Path::new(&format!("/proc/self/fd/{}", self.dir.as_raw_fd())).join(name)
    }

    /// Connects to a socket that a new VMM is about to open.
    pub async fn connect_once_open(&self, name: &str) -> anyhow::Result<tokio::net::UnixStream> {
        let (dir, name, patience) = (self.dir.try_clone()?, name.to_owned(), self.deadlines.call);
        let abandoned = CancellationToken::new();
        let _guard = abandoned.clone().drop_guard();
        // On a thread, because it takes about a millisecond and tokio's timers are no finer.
        let polled = blocking(move || {
            let (start, path) = (Instant::now(), format!("/proc/self/fd/{}/{name}", dir.as_raw_fd()));
            while start.elapsed() < patience && !abandoned.is_cancelled() {
                if let Ok(stream) = UnixStream::connect(&path) {
                    return Some(stream);
                }
                std::thread::sleep((start.elapsed() / 16).max(Duration::from_micros(50)));
            }
            None
        });
        let stream = polled.await.context(Code::VmmFailed.with("the VMM did not open its API socket"))?;
        stream.set_nonblocking(true)?;
        Ok(stream.try_into()?)
    }

    /// Waits for the process to end. Its log is then complete.
    pub async fn exited(&self) -> Exit {
        let exit = self.process.exited().await;
        self.log.iter().for_each(|(log, _)| log.finish());
        exit
    }

    /// The end of what it has written to standard error.
    pub fn log(&self) -> String {
        self.log.as_ref().map(|(log, _)| log.text()).unwrap_or_default()
    }

    /// The last few lines of that, but for warnings.
    pub fn last_words(&self) -> String {
        let log = self.log();
        let is_news = |line: &&str| !line.is_empty() && !line.contains(" WARN:");
        let lines: Vec<_> = log.lines().map(str::trim).filter(is_news).collect();
        lines[lines.len().saturating_sub(6)..].join(" ")
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        if *self.kill_on_drop.get_mut() {
            self.process.kill();
            let process = self.process.clone();
            jobs::aftermath(async move { process.exited().await });
        }
    }
}

/// Whether a thread of this name runs a guest. QEMU's emulator may run all vCPUs on one.
pub fn is_vcpu(thread: &str) -> bool {
    ["vcpu", "CPU ", "ALL CPUs"].iter().any(|start| thread.starts_with(start))
}
