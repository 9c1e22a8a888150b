//! How busy and how full the guest is.

use std::{io, sync::Mutex};

use procfs::{Current, CurrentSI, KernelStats, Meminfo};
use torpor_common::lock;
use torpor_protocol::Load;

/// The CPUs' busy and idle ticks at the last reading.
#[derive(Default)]
pub struct Gauge(Mutex<[u64; 2]>);

impl Gauge {
    pub fn read(&self) -> io::Result<Load> {
        let (cpu, memory) = (
            KernelStats::current().map_err(io::Error::other)?.total,
            Meminfo::current().map_err(io::Error::other)?,
        );
        let now = [cpu.user + cpu.nice + cpu.system, cpu.idle + cpu.iowait.unwrap_or(0)];
        let before = std::mem::replace(&mut *lock(&self.0), now);
        let [busy, idle] = [0, 1].map(|which| now[which].saturating_sub(before[which]) as f64);
        let disk = nix::sys::statvfs::statvfs("/")?;
        Ok(Load {
            cpu_percent: 100.0 * busy / (busy + idle).max(1.0),
            memory_used: memory.mem_total.saturating_sub(memory.mem_available.unwrap_or(memory.mem_free)),
            memory_cached: memory.cached,
            memory_total: memory.mem_total,
            disk_used: (disk.blocks() - disk.blocks_free()) * disk.fragment_size(),
            disk_total: disk.blocks() * disk.fragment_size(),
        })
    }
}
