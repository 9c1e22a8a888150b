//! VMMs and their figures.

use std::collections::BTreeMap;

use crate::{
    jail::Measure,
    metrics::{Memory, Metrics},
    observe::{Kind, Reading, Stat, cube},
    vmm::{Accelerator, DeviceCounters},
};

describe! {
    /// One way in which VMMs are confined.
    struct Measure for Measure {
        /// `vmm user` or `vmm limits`.
        name: String,
        in_force: bool,
        /// What it does, or why it is not in force.
        detail: String,
    }
}

describe! {
    /// CPU time and device counters cover the sandbox's whole life. Memory is its VMM's now, and zero
    /// while it has none.
    struct Metrics for Metrics {
        cpu_seconds: f64,
        /// The part of `cpu_seconds` spent running the guest.
        vcpu_seconds: f64,
        #[serde(flatten)]
        memory: Memory,
        /// The VMM's counters, by device and by name.
        #[schema(value_type = BTreeMap<String, BTreeMap<String, u64>>)]
        devices: DeviceCounters,
    }
}

describe! {
    struct Memory for Memory {
        rss_bytes: u64,
        /// RSS, with each shared page divided among the processes that map it.
        pss_bytes: u64,
        /// Anonymous pages: what the guest has written since its restore, and the VMM's heap. Ending
        /// the VMM frees these. The rest of RSS is page cache.
        private_bytes: u64,
        swap_bytes: u64,
    }
}

describe! {
    /// A Cube sandbox's newest pause snapshot, with the volumes that it names.
    struct CubeSizes for cube::Sizes {
        /// Where the snapshot is kept: `pausevm`, `cubebox`, `xfs`, or another of Cube's storage backends.
        layout: Option<String>,
        /// Apparent size of the snapshot's files.
        logical_bytes: Option<u64>,
        /// Allocated bytes that the snapshot shares with nothing.
        disk_bytes: Option<u64>,
        /// Bytes that it shares with its template, with other snapshots or with a live disk.
        inherited_bytes: Option<u64>,
        /// The space under all of the sandbox's pause snapshots and disks, each byte once.
        cumulative_bytes: Option<u64>,
        /// Its pause snapshots on disk.
        generations: Option<u64>,
        files: Option<u64>,
        /// Why any figure is null.
        reason: Option<String>,
    }
}

describe! {
    #[serde(rename_all = "kebab-case")]
    enum VmmKind for Kind {
        CloudHypervisor,
        CubeHypervisor,
        /// CubeSandbox's containerd shim, which has cube-hypervisor linked in.
        CubeShim,
        Qemu,
    }
}

describe! {
    /// A VMM process. A figure is null if it has not been read yet, or this user may not read it.
    struct Vmm for Reading {
        pid: i32,
        kind: Kind,
        /// Whether it is torpor's stand-in for that kind.
        stand_in: bool,
        version: Option<String>,
        /// Cube's or torpor's.
        sandbox_id: Option<String>,
        /// A path through `/proc` if the socket is in another mount namespace.
        api_socket: Option<String>,
        /// `running`, `paused`, `created`, `shutdown`, `breakpoint`, `empty` (it holds no VM),
        /// `unresponsive`, or `unknown` (its API cannot be reached).
        state: &'static str,
        /// Why the state is `unresponsive` or `unknown`.
        error: Option<String>,
        /// The VMM's counters, by device and by name.
        #[schema(value_type = Option<BTreeMap<String, BTreeMap<String, u64>>>)]
        devices: Option<DeviceCounters>,
        /// The age of `state` and `devices`.
        api_age_s: Option<f64>,
        cpu_seconds: f64,
        /// The part of `cpu_seconds` spent by vCPU threads.
        vcpu_seconds: f64,
        /// The part spent by all other threads.
        other_cpu_seconds: f64,
        rss_bytes: u64,
        /// The part of RSS that is anonymous.
        private_bytes: u64,
        minor_faults: u64,
        major_faults: u64,
        /// From storage, not counting what the page cache had.
        read_bytes: Option<u64>,
        write_bytes: Option<u64>,
        pss_bytes: Option<u64>,
        swap_bytes: Option<u64>,
        /// Resident memory, by NUMA node.
        numa_bytes: Option<BTreeMap<u32, u64>>,
        /// The age of `pss_bytes`, `swap_bytes` and `numa_bytes`.
        memory_age_s: Option<f64>,
        #[serde(skip)]
        stat: Stat,
    }
}

describe! {
    /// What runs a guest's instructions.
    #[serde(rename_all = "snake_case")]
    enum Accelerator for Accelerator {
        Kvm,
        /// QEMU's emulator.
        Tcg,
    }
}
