//! What a microVM keeps on disk about itself. It lives in the VM directory, so a rollback swaps both at once.

use std::{io, path::PathBuf, sync::Arc};

use serde::{Deserialize, Serialize};
use torpor_snapshot::{ProvenVmm, Sums, VmDir};
use torpor_system::{
    durable::{self, LoadError, Stored},
    process::Identity,
};

use crate::{backend::SnapshotSizes, metrics::Totals, template::VmProfile};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MachineRecord {
    #[serde(rename = "claim")]
    pub state: StoredState,
    pub sizes: Option<SnapshotSizes>,
    /// Up to the start of the current VMM.
    pub totals: Totals,
    /// In place of the one in the sandbox's record, since a rollback or a reboot.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub profile: Option<Arc<VmProfile>>,
    /// These two are from its last manifest, which is gone while it runs.
    #[serde(default)]
    pub sums: Sums,
    #[serde(default)]
    pub is_flushed: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StoredState {
    /// Durable before the vCPUs start. From then on the disk may be newer than the snapshot.
    Running(RunRecord),
    /// Written only once the snapshot is durable.
    Paused,
    Failed(String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunRecord {
    pub vmm: Identity,
    #[serde(rename = "technique")]
    pub proven: ProvenVmm,
    /// What the guest may hold. The last is the one that handshakes leave with it.
    pub nonces: Vec<String>,
    /// Whether the VMM has a network namespace of its own.
    #[serde(default)]
    pub is_wired: bool,
}

impl Stored for MachineRecord {
    const FORMAT: u32 = 1;
    const HAS_CHECKSUM: bool = true;
}

impl MachineRecord {
    pub fn path(vm_dir: &VmDir) -> PathBuf {
        vm_dir.dir().join("machine.json")
    }

    pub fn load(vm_dir: &VmDir) -> Result<Self, LoadError> {
        durable::load(&Self::path(vm_dir))
    }

    pub fn store(&self, vm_dir: &VmDir) -> io::Result<()> {
        durable::replace(&Self::path(vm_dir), self)
    }

    /// For a new sandbox, which has no record to replace.
    pub fn store_unsynced(&self, vm_dir: &VmDir) -> io::Result<()> {
        durable::create(&Self::path(vm_dir), self).map(drop)
    }
}
