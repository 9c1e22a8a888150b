//! A sandbox's running totals, carried from each of its VMMs to the next.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use serde::{Deserialize, Serialize};
use torpor_common::lock;
use torpor_system::blocking;
use torpor_vmm::{DeviceCounters, Vmm};
use utoipa::ToSchema;

use super::{
    operations::OPERATIONS,
    process::{Cpu, Memory},
};

/// A VMM answers nothing while it saves or hangs. Its last known counters serve meanwhile.
const COUNTERS_WAIT: Duration = Duration::from_millis(500);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Totals {
    cpu: Cpu,
    devices: DeviceCounters,
}

/// CPU time and device counters cover the sandbox's whole life. Memory is its VMM's now, and zero
/// while it has none.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Metrics {
    pub cpu_seconds: f64,
    /// The part of `cpu_seconds` spent running the guest.
    pub vcpu_seconds: f64,
    #[serde(flatten)]
    pub memory: Memory,
    /// The VMM's counters, by device and by name.
    #[schema(value_type = BTreeMap<String, BTreeMap<String, u64>>)]
    pub devices: DeviceCounters,
}

/// Read without asking the sandbox's owner, so a slow operation does not hold up a reading.
#[derive(Debug, Default)]
pub struct Meter(Mutex<Dials>);

#[derive(Debug, Default)]
struct Dials {
    /// The current VMM, and the totals from before it.
    live: Option<(Arc<Vmm>, Totals)>,
    latest: Totals,
}

impl Meter {
    pub fn new(carried: Totals) -> Self {
        Self(Mutex::new(Dials { live: None, latest: carried }))
    }

    pub fn totals(&self) -> Totals {
        lock(&self.0).latest.clone()
    }

    /// Counts `vmm` on top of the totals so far.
    pub fn attach(&self, vmm: &Arc<Vmm>) {
        let mut dials = lock(&self.0);
        dials.live = Some((vmm.clone(), dials.latest.clone()));
    }

    /// Call just before the VMM is ended, so that all its CPU time is counted however short its life.
    pub fn detach(&self) {
        let mut dials = lock(&self.0);
        let Some((vmm, carried)) = dials.live.take() else { return };
        let last_seen = dials.latest.cpu.total.saturating_sub(carried.cpu.total);
        OPERATIONS.vmm_ended(Cpu::total_of(vmm.process().pid()).unwrap_or_default().max(last_seen));
    }

    /// CPU time over the sandbox's life, for the cost of two system calls.
    pub fn cpu(&self) -> Duration {
        let Dials { live, latest } = &mut *lock(&self.0);
        if let Some((vmm, carried)) = live {
            let now = carried.cpu.total + Cpu::total_of(vmm.process().pid()).unwrap_or_default();
            latest.cpu.total = latest.cpu.total.max(now);
        }
        latest.cpu.total
    }

    /// Brings the totals up to date. No reading ever lowers them.
    pub async fn update(&self) {
        let Some((vmm, carried)) = lock(&self.0).live.clone() else { return };
        let pid = vmm.process().pid();
        let (cpu, devices) =
            tokio::join!(blocking(move || Cpu::of(pid)), tokio::time::timeout(COUNTERS_WAIT, vmm.counters()));
        let mut dials = lock(&self.0);
        // The pid may be another process's by now.
        if !dials.live.as_ref().is_some_and(|(live, _)| Arc::ptr_eq(live, &vmm)) {
            return;
        }
        let (cpu, latest) = (cpu.unwrap_or_default(), &mut dials.latest);
        latest.cpu.total = latest.cpu.total.max(carried.cpu.total + cpu.total);
        latest.cpu.vcpu = latest.cpu.vcpu.max(carried.cpu.vcpu + cpu.vcpu);
        for (device, counters) in devices.ok().and_then(Result::ok).unwrap_or_default() {
            for (name, count) in counters {
                let before = carried.devices.get(&device).and_then(|counters| counters.get(&name));
                let count = count.saturating_add(before.copied().unwrap_or_default());
                let total = latest.devices.entry(device.clone()).or_default().entry(name).or_default();
                *total = count.max(*total);
            }
        }
    }

    pub async fn read(&self) -> Metrics {
        let pid = lock(&self.0).live.as_ref().map(|(vmm, _)| vmm.process().pid());
        let ((), memory) = tokio::join!(self.update(), blocking(move || Memory::of(pid?)));
        let Totals { cpu, devices } = self.totals();
        Metrics {
            cpu_seconds: cpu.total.as_secs_f64(),
            vcpu_seconds: cpu.vcpu.as_secs_f64(),
            memory: memory.unwrap_or_default(),
            devices,
        }
    }
}
