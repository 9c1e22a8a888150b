//! One VMM process, as the kernel accounts for it.

use std::time::Duration;

use nix::{time::clock_getcpuclockid, unistd::Pid};
use procfs::process::Process;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Cpu {
    pub total: Duration,
    /// The part spent by vCPU threads.
    pub vcpu: Duration,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Memory {
    pub rss_bytes: u64,
    /// RSS, with each shared page divided among the processes that map it.
    pub pss_bytes: u64,
    /// Anonymous pages: what the guest has written since its restore, and the VMM's heap. Ending
    /// the VMM frees these. The rest of RSS is page cache.
    pub private_bytes: u64,
    pub swap_bytes: u64,
}

impl Cpu {
    /// In nanoseconds, since a VM may live for less than one of `/proc/PID/stat`'s ticks.
    pub fn of(pid: i32) -> Option<Self> {
        let process = Process::new(pid).ok()?;
        let vcpus = process
            .tasks()
            .ok()?
            .flatten()
            .filter(|task| task.stat().is_ok_and(|stat| torpor_vmm::is_vcpu(&stat.comm)));
        let vcpu = vcpus.filter_map(|task| task.schedstat().ok()).map(|time| time.sum_exec_runtime).sum();
        Some(Self { total: Self::total_of(pid)?, vcpu: Duration::from_nanos(vcpu) })
    }

    /// Threads that have ended count too.
    pub fn total_of(pid: i32) -> Option<Duration> {
        Some(clock_getcpuclockid(Pid::from_raw(pid)).ok()?.now().ok()?.into())
    }
}

impl Memory {
    /// This walks the process's page tables, which takes milliseconds for each GiB.
    pub fn of(pid: i32) -> Option<Self> {
        let rollup = Process::new(pid).ok()?.smaps_rollup().ok()?.memory_map_rollup;
        let fields = &rollup.iter().next()?.extension.map;
        let field = |name: &str| fields.get(name).copied();
        Some(Self {
            rss_bytes: field("Rss")?,
            pss_bytes: field("Pss")?,
            private_bytes: field("Anonymous")?,
            swap_bytes: field("Swap")?,
        })
    }
}
