//! A VMM as a process, in a working directory of its own.

use std::{
    collections::HashMap,
    ffi::OsString,
    io,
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
use bytes::Bytes;
use fs_err as fs;
use nix::{
    sys::{
        signal::{SIGKILL, kill},
        wait::waitpid,
    },
    unistd::Pid,
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use torpor_common::files;
use torpor_system::{
    blocking,
    error::{Code, HostFault},
    jobs,
    process::{Exit, Process},
};

use super::{Deadlines, Program, cloud, log::Log, qemu};
use crate::jail::{Cell, Launch};

/// Where a VMM is to run.
pub struct Site<'a> {
    pub cell: &'a Cell,
    /// Its working directory, which is made afresh so that no stale socket is in its way.
    pub dir: PathBuf,
    /// The files outside that directory that it writes to.
    pub writable: Vec<PathBuf>,
}

#[derive(Default)]
pub(super) struct Command {
    pub arguments: Vec<OsString>,
    /// To be put in its directory first.
    pub files: Vec<(&'static str, Bytes)>,
    /// See [`Launch::only_reads`].
    pub only_reads: Option<PathBuf>,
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
    pub fn spawn(
        program: &Program,
        Site { cell, dir, writable }: &Site,
        Command { arguments, files, only_reads }: Command,
        deadlines: Deadlines,
    ) -> anyhow::Result<Arc<Self>> {
        tokio::task::block_in_place(|| {
            let path = program.locate()?;
            files::remove(dir)?;
            cell.create_dir(dir)?;
            files.iter().try_for_each(|(name, contents)| fs::write(dir.join(name), contents))?;
            let opened = fs::File::open(dir)?;
            let (reader, log) = Log::create()?;
            let arguments = [program.leading_arguments.clone(), arguments].concat();
            let only_reads = only_reads.as_deref();
            let pid = cell
                .spawn(&Launch { program: &path, arguments, dir: &opened, log: &log, writable, only_reads })
                .with_context(|| Code::VmmUnavailable.with(format!("cannot start {}", path.display())))?;
            match Process::open(pid) {
                Ok(process) => Ok(Self::new(process, opened, Some(reader), deadlines, true)),
                Err(error) => {
                    let child = Pid::from_raw(pid);
                    let _ = kill(child, SIGKILL).and_then(|()| waitpid(child, None));
                    Err(error).context("cannot watch the VMM")
                }
            }
        })
    }

    pub fn adopt(process: Process, dir: &Path, deadlines: Deadlines) -> io::Result<Arc<Self>> {
        let log = Log::of(process.pid())?;
        Ok(Self::new(process, fs::File::open(dir)?, log, deadlines, false))
    }

    fn new(
        process: Process,
        dir: fs::File,
        log: Option<Log>,
        deadlines: Deadlines,
        kill_on_drop: bool,
    ) -> Arc<Self> {
        let (process, lost_write) = (Arc::new(process), CancellationToken::new());
        let log = log.map(Arc::new).map(|log| {
            let (process, lost_write, read) = (process.clone(), lost_write.clone(), log.clone());
            let reader = tokio::spawn(async move {
                // Its guest would drop the data, and go on as if it had been written.
                if read.read_until(cloud::has_lost_a_write).await {
                    lost_write.cancel();
                    process.kill();
                }
            });
            (log, AbortOnDropHandle::new(reader))
        });
        Arc::new(Self { process, dir, deadlines, kill_on_drop: kill_on_drop.into(), log, lost_write })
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

/// Runs a program other than a VMM to its end, confined as a VMM is. Gives how it ended, and its last words.
pub async fn run_confined(
    site: &Site<'_>,
    program: PathBuf,
    arguments: Vec<OsString>,
    patience: Duration,
) -> anyhow::Result<(Exit, String)> {
    let (command, deadlines) =
        (Command { arguments, ..Command::default() }, Deadlines { call: patience, snapshot: patience });
    let instance = Instance::spawn(&Program::at(program), site, command, deadlines)?;
    if tokio::time::timeout(patience, instance.process.exited()).await.is_err() {
        instance.process.kill();
    }
    Ok((instance.exited().await, torpor_system::output::tame(&instance.last_words())))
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

/// The VMMs that torpor started in the state directory `root`, by pid.
///
/// A working directory marks a VMM from its first instruction, which no record can. It also tells
/// a moved state directory, whose VMMs follow it, from a copy, whose records name another's VMMs.
///
/// It fails rather than leave one out, since a VMM that is not found is taken to have ended.
pub fn running_under(root: &Path) -> anyhow::Result<HashMap<i32, Process>> {
    let (root, mut found) = (fs::metadata(root)?, HashMap::new());
    let pids = fs::read_dir("/proc")?.map(|entry| Ok(entry?.file_name().to_string_lossy().parse().ok()));
    for pid in pids.collect::<io::Result<Vec<_>>>()?.into_iter().flatten() {
        let open = || {
            let process = works_under(pid, &root)?.then(|| Process::open(pid)).transpose()?;
            // The pid may have been reused since the first look.
            Ok::<_, io::Error>(if process.is_some() && works_under(pid, &root)? { process } else { None })
        };
        match open() {
            Ok(process) => found.extend(process.map(|process| (pid, process))),
            // It has ended, or it is another user's.
            Err(error) if matches!(HostFault::of(&error), None | Some(HostFault::Denied)) => {}
            Err(error) => return Err(error).context("cannot look for running VMMs"),
        }
    }
    Ok(found)
}

fn works_under(pid: i32, root: &std::fs::Metadata) -> io::Result<bool> {
    /// A VMM works in `sandboxes/ID/vm/run` at the deepest.
    const DEPTH: usize = 4;
    let line = std::fs::read(format!("/proc/{pid}/cmdline"))?;
    let ends_with = |words: &[&str]| line.ends_with(format!("\0{}\0", words.join("\0")).as_bytes());
    if ends_with(&cloud::ARGUMENTS) || ends_with(&qemu::LAST_ARGUMENTS) {
        for depth in 1..=DEPTH {
            let above = std::fs::metadata(format!("/proc/{pid}/cwd{}", "/..".repeat(depth)))?;
            if (above.dev(), above.ino()) == (root.dev(), root.ino()) {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

/// Whether a thread of this name runs a guest. QEMU's emulator may run all vCPUs on one.
pub fn is_vcpu(thread: &str) -> bool {
    ["vcpu", "CPU ", "ALL CPUs"].iter().any(|start| thread.starts_with(start))
}
