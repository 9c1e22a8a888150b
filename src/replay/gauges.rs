//! The fleet over time, as the daemon sees it: it may pause a sandbox of its own accord.

use std::{convert::Infallible, time::Duration};

use procfs::{Current, CurrentSI, KernelStats, Meminfo, process::Process};
use serde::Serialize;

use super::fleet::Fleet;
use crate::sandbox::{StateName, Why};

#[derive(Default, Serialize)]
pub struct Reading {
    /// Seconds into the run.
    pub at: f64,
    /// Also those that are being created, resumed or paused, since they hold memory.
    running: u32,
    paused: u32,
    /// The agents that are thinking or being served, and so neither waiting for room nor finished.
    #[serde(skip)]
    pub held: u32,
    /// The RAM that the running guests were given.
    guest_bytes: u64,
    /// What the daemon charges them against its budget.
    pub charged_bytes: u64,
    /// How many of them are charged, and how many sandboxes are waiting for room.
    #[serde(skip)]
    pub admitted: u32,
    pub waiting: u32,
    /// The anonymous memory of their VMMs.
    private_bytes: u64,
    /// What the paused sandboxes' snapshots take on disk.
    snapshot_bytes: u64,
    /// The host's RAM that the kernel could not give out, whoever has it.
    host_used_bytes: u64,
    host_cache_bytes: u64,
    /// For which the host's cores have been busy since it booted.
    #[serde(skip)]
    pub host_cpu_seconds: f64,
}

pub async fn watch(fleet: &Fleet<'_>, readings: &mut Vec<Reading>) -> Infallible {
    loop {
        let start = fleet.series.elapsed();
        readings.extend(read(fleet).await);
        // A short run still gets a curve, and a long or a large one is not slowed by being watched.
        let cost = fleet.series.elapsed() - start;
        tokio::time::sleep(Duration::from_secs_f64((start / 200.0).max(cost * 10.0).clamp(0.02, 1.0))).await;
    }
}

/// Gives nothing if the daemon does not answer, which the steps will report.
pub async fn read(fleet: &Fleet<'_>) -> Option<Reading> {
    let views = tokio::time::timeout(Duration::from_secs(5), fleet.list()).await.ok()?.ok()?;
    let (memory, cpu) = (Meminfo::current().ok()?, KernelStats::current().ok()?.total);
    let busy = cpu.user + cpu.nice + cpu.system + cpu.irq.unwrap_or(0) + cpu.softirq.unwrap_or(0);
    let mut reading = Reading {
        at: fleet.series.elapsed(),
        host_used_bytes: memory.mem_total.saturating_sub(memory.mem_available?),
        host_cache_bytes: memory.cached,
        host_cpu_seconds: busy as f64 / procfs::ticks_per_second() as f64,
        ..Reading::default()
    };
    for view in views {
        reading.charged_bytes += view.charged_bytes;
        reading.admitted += u32::from(view.charged_bytes > 0);
        match view.state {
            StateName::Failed => {}
            _ if view.why == Some(Why::WaitingForRoom) => reading.waiting += 1,
            StateName::Paused => {
                reading.paused += 1;
                reading.snapshot_bytes += fleet.series.measured().disk_bytes.get(&view.id).unwrap_or(&0);
            }
            StateName::Creating | StateName::Running | StateName::Pausing | StateName::Resuming => {
                reading.running += 1;
                reading.guest_bytes += view.memory_bytes;
                reading.private_bytes += view.vmm_pid.and_then(private_bytes).unwrap_or(0);
            }
        }
    }
    reading.held = (reading.running + reading.paused).saturating_sub(fleet.finished.get());
    fleet.progress.set_message(format!("{} running, {} paused", reading.running, reading.paused));
    Some(reading)
}

/// From a counter. The daemon's metrics walk page tables, which would show in the latencies.
fn private_bytes(pid: i32) -> Option<u64> {
    Some(Process::new(pid).ok()?.status().ok()?.rssanon? << 10)
}
