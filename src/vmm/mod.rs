//! Cloud Hypervisor and its fork cube-hypervisor. Nothing else knows their routes or JSON.

mod client;
mod config;
mod dialect;
mod discovery;
mod foreign;
mod instance;
mod peer;

pub use client::{Client, Deadlines, DeviceCounters, Error, VmState};
pub use config::{Blueprint, CONSOLE_SOCKET, check_saved, for_clones, needs_tap};
pub use dialect::{Dialect, Overrides, Release, SnapshotType};
pub use discovery::{Found, Kind, Owner, threads};
pub use foreign::{Foreign, Saving};
pub use instance::{Program, Vmm, running_under};

/// The files of a snapshot, as the VMM names them.
pub const CONFIG_FILE: &str = "config.json";
pub const STATE_FILE: &str = "state.json";
pub const MEMORY_FILE: &str = "memory-ranges";
