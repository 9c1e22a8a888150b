//! All the processes that one command started.
//!
//! In a VM they are in a cgroup. Elsewhere they are its process group and their descendants, so a process
//! that has both left the group and lost its parent escapes.

use std::{
    collections::HashSet,
    fs::{self, File},
    os::{
        fd::AsRawFd,
        unix::fs::{MetadataExt, OpenOptionsExt},
    },
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use nix::{
    sys::signal::{SIGKILL, SIGSTOP, Signal, kill, killpg},
    unistd::Pid,
};
use procfs::process::{FDPermissions, FDTarget, Process, Stat, StatFlags, all_processes};
use torpor_common::lock;

pub const COMMAND_CGROUPS: &str = "/sys/fs/cgroup/torpor";
/// Each finds what was forked during the last. Only a process that does nothing but flee outlasts them.
const ROUNDS: usize = 16;

/// They are used again, since one that is removed stays in RAM for as long as any page that it cached.
#[derive(Default)]
pub struct Cgroups(Mutex<Vec<Arc<PathBuf>>>);

pub struct Cgroup {
    dir: Arc<PathBuf>,
    earlier_kills: u64,
}

impl Cgroups {
    /// An empty one, unless the kernel has none.
    pub fn create(&self) -> Option<Cgroup> {
        let mut all = lock(&self.0);
        let is_free = |dir: &&Arc<PathBuf>| {
            Arc::strong_count(dir) == 1
                && counter(&dir.join("cgroup.events"), "populated") == 0
                && fs::metadata(&***dir).map_or(true, |found| found.nlink() <= 2)
        };
        let dir = all.iter().find(is_free).cloned().unwrap_or_else(|| {
            let dir = Arc::new(Path::new(COMMAND_CGROUPS).join(all.len().to_string()));
            all.push(dir.clone());
            dir
        });
        let _ = fs::create_dir(&*dir);
        dir.exists().then(|| Cgroup { earlier_kills: oom_kills(&dir), dir })
    }
}

impl Cgroup {
    /// A process joins by writing `0` to this.
    pub fn door(&self) -> Option<File> {
        File::options().write(true).open(self.dir.join("cgroup.procs")).ok()
    }

    fn members(&self) -> Vec<i32> {
        let listed = fs::read_to_string(self.dir.join("cgroup.procs")).unwrap_or_default();
        listed.lines().filter_map(|pid| pid.parse().ok()).collect()
    }
}

fn oom_kills(cgroup: &Path) -> u64 {
    counter(&cgroup.join("memory.events"), "oom_kill")
}

fn counter(file: &Path, key: &str) -> u64 {
    let text = fs::read_to_string(file).unwrap_or_default();
    text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok()).unwrap_or(0)
}

pub struct Family {
    /// The shell, which leads a process group.
    pub leader: Pid,
    pub cgroup: Option<Cgroup>,
    /// The inode of the command's own standard input.
    pub input: Option<u64>,
    /// Set if the shell is a session's, and so is not one of them. With no cgroup, it has that shell's earlier jobs.
    pub elders: Option<HashSet<i32>>,
}

impl Family {
    pub fn pid(&self) -> u32 {
        self.leader.as_raw().cast_unsigned()
    }

    /// What this session's shell starts from now on.
    pub fn branch(&self, cgroup: Option<Cgroup>, input: Option<u64>) -> Self {
        let join =
            |cgroup: &Cgroup| fs::write(cgroup.dir.join("cgroup.procs"), self.leader.to_string()).is_ok();
        let cgroup = cgroup.filter(join);
        let mut elders = if cgroup.is_some() { HashSet::new() } else { self.everyone() };
        elders.remove(&self.leader.as_raw());
        Self { leader: self.leader, cgroup, input, elders: Some(elders) }
    }

    /// SIGKILL ends them all. Any other goes to the process group, as a terminal's would.
    pub fn signal(&self, signal: Signal) {
        match (signal, &self.elders) {
            (SIGKILL, _) => self.kill(),
            (_, None) => _ = killpg(self.leader, signal),
            _ => self.everyone().into_iter().for_each(|pid| _ = kill(Pid::from_raw(pid), signal)),
        }
    }

    /// They are stopped first, or a parent's death would hide its children.
    pub fn kill(&self) {
        let group = self.elders.is_none().then_some(self.leader);
        group.iter().for_each(|group| _ = killpg(*group, SIGSTOP));
        let mut stopped = HashSet::new();
        for _ in 0..ROUNDS {
            let new = Vec::from_iter(self.everyone().into_iter().filter(|pid| stopped.insert(*pid)));
            if new.is_empty() {
                break;
            }
            new.into_iter().for_each(|pid| _ = kill(Pid::from_raw(pid), SIGSTOP));
        }
        if let Some(group) = group {
            self.cgroup.iter().for_each(|cgroup| _ = fs::write(cgroup.dir.join("cgroup.kill"), "1"));
            let _ = killpg(group, SIGKILL);
        }
        stopped.into_iter().for_each(|pid| _ = kill(Pid::from_raw(pid), SIGKILL));
    }

    /// With descendants that have moved to other cgroups, as a container's do.
    fn everyone(&self) -> HashSet<i32> {
        let all: Vec<Stat> =
            all_processes().into_iter().flatten().flatten().flat_map(|process| process.stat()).collect();
        let with_descendants = |mut found: HashSet<i32>| loop {
            let before = found.len();
            for stat in &all {
                if found.contains(&stat.ppid) {
                    found.insert(stat.pid);
                }
            }
            if found.len() == before {
                return found;
            }
        };
        let leader = self.leader.as_raw();
        let (members, group) = (
            self.cgroup.iter().flat_map(Cgroup::members),
            all.iter().filter(|stat| stat.pgrp == leader).map(|stat| stat.pid),
        );
        match &self.elders {
            None => with_descendants(members.chain(group).collect()),
            Some(_) if self.cgroup.is_some() => {
                with_descendants(members.filter(|pid| *pid != leader).collect())
            }
            Some(elders) => {
                &(&with_descendants(group.collect()) - &with_descendants(elders.clone())) - &[leader].into()
            }
        }
    }

    pub fn lost_one_for_memory(&self) -> bool {
        self.cgroup.as_ref().is_some_and(|cgroup| oom_kills(&cgroup.dir) > cgroup.earlier_kills)
    }

    /// Whether one of them is a filter, such as the `tee` in `> >(tee log)`, with work in hand.
    pub fn is_filtering(&self) -> bool {
        let members = self.cgroup.as_ref().map_or_else(|| Vec::from_iter(self.everyone()), Cgroup::members);
        members.into_iter().any(|pid| pid != self.leader.as_raw() && self.filters(pid).unwrap_or(false))
    }

    fn filters(&self, pid: i32) -> anyhow::Result<bool> {
        let process = Process::new(pid)?;
        let reads_a_pipe = |open: procfs::process::FDInfo| {
            open.mode().contains(FDPermissions::READ)
                && matches!(open.target, FDTarget::Pipe(inode) if Some(inode) != self.input)
        };
        // The shell's copy of itself may not have made the pipe its input yet.
        let stat = process.stat()?;
        let is_busy = matches!(stat.state, 'R' | 'D');
        if is_busy && stat.flags & StatFlags::PF_FORKNOEXEC.bits() != 0 {
            return Ok(process.fd()?.flatten().any(reads_a_pipe));
        }
        // A filter closes its input before its output, and until then the next one has nothing to do.
        let Ok(input) = process.fd_from_fd(0) else { return Ok(is_busy) };
        if !reads_a_pipe(input) {
            return Ok(false);
        }
        let input =
            File::options().read(true).custom_flags(libc::O_NONBLOCK).open(format!("/proc/{pid}/fd/0"))?;
        Ok(is_busy || unread(&input)? > 0)
    }
}

/// The bytes that a pipe holds.
pub fn unread(pipe: &impl AsRawFd) -> nix::Result<u32> {
    let mut count: libc::c_int = 0;
    // SAFETY: the descriptor is open, and the kernel writes one `int`.
    nix::errno::Errno::result(unsafe { libc::ioctl(pipe.as_raw_fd(), libc::FIONREAD, &raw mut count) })?;
    Ok(count.cast_unsigned())
}
