//! The VMMs: Cloud Hypervisor, its fork cube-hypervisor, and QEMU. Nothing else tells them apart.
//!
//! A [`Starter`] gives a [`Vmm`], which boots or restores one VM, saves it, and reaches its agent.
//! The two API clients are exported only to reach VMMs that others started.

mod blueprint;
mod cloud;
mod driver;
mod error;
mod foreign;
mod instance;
pub mod jail;
mod log;
mod memory;
pub mod net;
mod outbox;
mod program;
mod qemu;
mod release;
mod start;

pub use blueprint::{Blueprint, Overlay, Paths, Source};
pub use cloud::{Client, Info, Overrides, SnapshotType};
pub use driver::{Channel, DeviceCounters, Ram, Saved, VmState, Vmm};
pub use error::Error;
pub use foreign::vet;
pub use instance::{Deadlines, is_vcpu};
pub use memory::GuestMemory;
pub use outbox::{OUTBOX_DIR, check_json};
pub use program::{Kvm, Program, STAND_IN};
pub use qemu::{Qmp, Settings as QemuSettings};
pub use release::{Accelerator, Dialect, Release};
pub use start::{Site, Starter, run_confined, running_under};

/// The files of a snapshot, as Cloud Hypervisor names them.
pub const CONFIG_FILE: &str = "config.json";
pub const STATE_FILE: &str = "state.json";
pub const MEMORY_FILE: &str = "memory-ranges";

/// Whether a restore of the snapshot with this `config.json` opens a tap.
pub fn needs_tap(config: &[u8]) -> bool {
    let config: serde_json::Value = serde_json::from_slice(config).unwrap_or_default();
    cloud::has_network_device(&config) || qemu::has_network_device(&config)
}
