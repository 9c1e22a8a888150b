//! Limits through a delegated cgroup v2.

use std::{
    io,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use fs_err as fs;
use torpor_system::size::Size;

const CONTROLLERS: [&str; 3] = ["memory", "cpu", "pids"];
const PREFIX: &str = "vmm-";
/// Beside its vCPUs: a thread for each device queue, and the kernel's I/O workers.
const OTHER_THREADS: u32 = 512;
const PERIOD_US: u32 = 100_000;

/// Lets `parent`'s children have limits.
pub fn take_over(parent: &Path) -> anyhow::Result<()> {
    let offered = fs::read_to_string(parent.join("cgroup.controllers")).context("that is not a cgroup v2")?;
    for wanted in CONTROLLERS {
        let is_offered = offered.split_whitespace().any(|name| name == wanted);
        ensure!(is_offered, "{} has no {wanted} controller", parent.display());
    }
    let enable = || fs::write(parent.join("cgroup.subtree_control"), format!("+{}", CONTROLLERS.join(" +")));
    match enable() {
        // The kernel allows no process in a cgroup that hands controllers down.
        Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
            fs::create_dir_all(parent.join("main"))?;
            for pid in fs::read_to_string(parent.join("cgroup.procs"))?.lines() {
                fs::write(parent.join("main/cgroup.procs"), pid)?;
            }
            Ok(enable()?)
        }
        enabled => Ok(enabled?),
    }
}

/// The kernel refuses to remove one that has a process.
pub fn sweep(parent: &Path) {
    for found in fs::read_dir(parent).into_iter().flatten().flatten() {
        if found.file_name().to_string_lossy().starts_with(PREFIX) {
            let _ = fs::remove_dir(found.path());
        }
    }
}

#[derive(Debug)]
pub struct Cgroup {
    dir: PathBuf,
    vcpus: u8,
    memory: Size,
}

impl Cgroup {
    pub fn under(parent: &Path, name: &str, vcpus: u8, memory: Size) -> Self {
        Self { dir: parent.join(format!("{PREFIX}{name}")), vcpus, memory }
    }

    /// Makes it if need be, with its limits, and opens it.
    pub fn open(&self) -> io::Result<fs::File> {
        fs::create_dir_all(&self.dir)?;
        // A restart of the unit that delegates the parent makes it afresh, with no controllers handed down.
        if let Some(parent) = self.dir.parent().filter(|_| !self.dir.join("memory.max").exists()) {
            take_over(parent).map_err(io::Error::other)?;
        }
        let vcpus = u32::from(self.vcpus);
        for (file, value) in [
            ("memory.max", self.memory.0.to_string()),
            // One CPU more, for its devices.
            ("cpu.max", format!("{} {PERIOD_US}", (vcpus + 1) * PERIOD_US)),
            ("pids.max", (vcpus + OTHER_THREADS).to_string()),
        ] {
            fs::write(self.dir.join(file), value)?;
        }
        fs::File::open(&self.dir)
    }

    pub fn out_of_memory(&self) -> Option<String> {
        let events = fs::read_to_string(self.dir.join("memory.events")).ok()?;
        let happened = |event| {
            events
                .lines()
                .filter_map(|line| line.split_once(' '))
                .any(|(name, count)| name == event && count != "0")
        };
        let cause = match happened("oom") {
            true => "it reached its cgroup's limit; see confinement.vmm_memory",
            false => "the host had none left; see admission.memory_budget",
        };
        happened("oom_kill")
            .then(|| format!("the VMM ran out of memory, and the OOM killer ended it: {cause}"))
    }

    pub fn remove(&self) {
        let _ = fs::remove_dir(&self.dir);
    }
}
