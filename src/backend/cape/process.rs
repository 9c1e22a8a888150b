//! Running a program that may hang, within a bound.

use std::{
    fs::File,
    io,
    os::unix::fs::FileExt,
    path::Path,
    process::{ExitStatus, Stdio},
    time::Duration,
};

use futures_util::future::join_all;
use nix::{
    sys::{
        memfd::{MFdFlags, memfd_create},
        signal::{SIGKILL, killpg},
    },
    unistd::Pid,
};
use tokio::{
    process::{Child, Command},
    time::timeout,
};
use torpor_common::in_memory;
use torpor_system::{blocking, process::Process};

/// A process that is stuck in the kernel outlasts SIGKILL. The runtime reaps it when it does end.
const REAP_WAIT: Duration = Duration::from_secs(5);
/// Of each output, counted from its end.
const KEPT_OUTPUT: u64 = 1 << 20;

/// Its outputs are files. Unlike pipes, they neither wait for a grandchild nor break with the daemon.
pub struct Running {
    child: Child,
    outputs: [File; 2],
    outlives_the_daemon: bool,
}

pub struct Finished {
    /// Unset if it had to be killed.
    pub status: Option<ExitStatus>,
    pub stdout: String,
    pub stderr: String,
}

impl Running {
    /// Dropping the result kills the program, unless it has a `receipt` to write its output to.
    pub fn start(command: &mut Command, receipt: Option<File>) -> io::Result<Self> {
        let unnamed = || memfd_create("cape", MFdFlags::MFD_CLOEXEC).map(File::from);
        let outlives_the_daemon = receipt.is_some();
        let outputs = [receipt.map_or_else(unnamed, Ok)?, unnamed()?];
        command.stdin(Stdio::null()).stdout(outputs[0].try_clone()?).stderr(outputs[1].try_clone()?);
        Ok(Self { child: command.process_group(0).spawn()?, outputs, outlives_the_daemon })
    }

    pub async fn finish(mut self, limit: Duration) -> io::Result<Finished> {
        let status = timeout(limit, self.child.wait()).await.ok().transpose()?;
        if status.is_none() {
            self.kill();
            let _ = timeout(REAP_WAIT, self.child.wait()).await;
        }
        Ok(Finished { status, stdout: tail(&self.outputs[0])?, stderr: tail(&self.outputs[1])? })
    }

    fn kill(&self) {
        // It has an id until it is reaped, and until then no other group can have that number.
        if let Some(pid) = self.child.id() {
            let _ = killpg(Pid::from_raw(pid.cast_signed()), SIGKILL);
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if !self.outlives_the_daemon {
            self.kill();
        }
    }
}

pub fn tail(file: &File) -> io::Result<String> {
    let length = file.metadata()?.len();
    let mut bytes = vec![0; in_memory(length.min(KEPT_OUTPUT))];
    file.read_exact_at(&mut bytes, length.saturating_sub(KEPT_OUTPUT))?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// Waits for whatever an earlier daemon left writing to `receipt`, and kills it after `limit`.
pub async fn retry_while_held_writers(receipt: &Path, limit: Duration) {
    let receipt = receipt.to_owned();
    let writers: Vec<_> = blocking(move || {
        let writes =
            |pid: &i32| std::fs::read_link(format!("/proc/{pid}/fd/1")).is_ok_and(|to| to == receipt);
        let pids = procfs::process::all_processes().into_iter().flatten().flatten().map(|found| found.pid);
        let opened = pids.filter(writes).filter_map(|pid| Process::open(pid).ok());
        opened.filter(|process| writes(&process.pid())).collect()
    })
    .await;
    let exited = || join_all(writers.iter().map(Process::exited));
    if timeout(limit, exited()).await.is_err() {
        writers.iter().for_each(Process::kill);
        let _ = timeout(REAP_WAIT, exited()).await;
    }
}
