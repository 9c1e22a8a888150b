//! Keeping running guests within the budget while there is no daemon.
//!
//! VMMs outlive the daemon, and may together be able to outgrow the host. While they could, the daemon has a child
//! process, the guard, which does nothing until the daemon has gone. It then stops any VMM that grows while the budget is
//! used up, with SIGSTOP. The next daemon takes a lock, at which the guard lets those VMMs go on and exits.

use std::{
    collections::{HashMap, HashSet},
    fs::TryLockError,
    io,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use fs_err as fs;
use nix::sys::signal::{SIGCONT, SIGSTOP};
use torpor_system::size::Size;

use super::memory::{Held, HostMemory, time_to_fill};

/// The arguments of the hidden command `torpor guard`.
#[derive(clap::Args)]
pub struct Guard {
    state_dir: PathBuf,
    #[arg(long)]
    budget: Option<Size>,
    #[arg(long)]
    cgroup: Option<PathBuf>,
}

/// The daemon's side.
pub struct Post {
    _lock: fs::File,
    guard: Option<Child>,
}

fn open_lock(state_dir: &Path) -> io::Result<fs::File> {
    fs::File::open(state_dir.join("sandboxes"))
}

impl Post {
    /// Once this returns, no earlier daemon's guard will stop another VMM.
    pub fn take_over(state_dir: &Path) -> io::Result<Self> {
        let lock = open_lock(state_dir)?;
        lock.file().lock().map(|()| Self { _lock: lock, guard: None })
    }

    /// Starts a guard, unless there is one.
    pub fn keep_guard(&mut self, state_dir: &Path, memory: &HostMemory) -> io::Result<()> {
        if self.guard.as_mut().is_some_and(|guard| matches!(guard.try_wait(), Ok(None))) {
            return Ok(());
        }
        // This works even after an upgrade has replaced the daemon's file.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("torpor").arg("guard").arg(state_dir).current_dir("/").process_group(0);
        command.args(memory.setting.map(|budget| format!("--budget={}", budget.0)));
        command.args(memory.cgroup.iter().flat_map(|cgroup| ["--cgroup".as_ref(), cgroup.as_os_str()]));
        self.guard = Some(command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?);
        Ok(())
    }

    /// Ends the guard, if there is one.
    pub fn dismiss_guard(&mut self) -> io::Result<()> {
        self.guard.take().map_or(Ok(()), |mut guard| guard.kill().and_then(|()| guard.wait().map(drop)))
    }
}

impl Guard {
    /// Returns once another daemon has taken over, or no VMM is left.
    pub fn run(self) -> anyhow::Result<()> {
        torpor_system::allow_many_files()?;
        let (lock, dir) = (open_lock(&self.state_dir)?, fs::File::open(&self.state_dir)?);
        io::copy(&mut io::stdin(), &mut io::sink())?;
        // The state directory may have been moved meanwhile.
        let vmms = torpor_vmm::running_under(
            format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&dir)).as_ref(),
        )?;
        let (memory, mut last) = (HostMemory { setting: self.budget, cgroup: self.cgroup }, HashMap::new());
        let mut stopped = HashSet::new();
        // The daemon closes its files one by one as it ends, so at first the lock may still be its own.
        lock.file().lock()?;
        loop {
            let alive = vmms.iter().filter(|(_, vmm)| vmm.signal(None));
            let held: HashMap<_, _> =
                alive.filter_map(|(pid, _)| Some((*pid, Held::by(*pid)?.resident))).collect();
            let used = held.values().sum();
            let budget = memory.budget(used)?;
            // One guest may pass the budget by itself, as it may under a daemon.
            let most = if held.len() > 1 { budget.now } else { budget.alone() };
            for (pid, _) in held
                .iter()
                .filter(|(pid, bytes)| used > most && last.get(*pid).is_some_and(|last| last < *bytes))
            {
                vmms[pid].signal(Some(SIGSTOP));
                stopped.insert(*pid);
            }
            if held.is_empty() {
                return Ok(());
            }
            last = held;
            lock.file().unlock()?;
            std::thread::sleep(time_to_fill(budget.spare(used)));
            match lock.file().try_lock() {
                Err(TryLockError::WouldBlock) => break,
                locked => locked?,
            }
        }
        stopped.iter().for_each(|pid| _ = vmms[pid].signal(Some(SIGCONT)));
        Ok(())
    }
}
