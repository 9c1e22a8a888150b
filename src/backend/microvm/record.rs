//! What a microVM keeps on disk about itself.
//!
//! A record goes into `machine.json`, or into a checkpoint's manifest where both must change in one step, as at a pause.
//! Each has a higher serial number than the last, and the highest counts.

use std::{io, path::PathBuf, sync::Arc};

use serde::{Deserialize, Serialize};
use torpor_common::files;
use torpor_snapshot::{ProvenVmm, VmDir};
use torpor_system::{
    durable::{self, LoadError, Plausible, Stored},
    process::Identity,
};

use crate::{
    backend::{Sleep, SnapshotSizes},
    metrics::Totals,
    template::VmProfile,
};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MachineRecord {
    #[serde(default)]
    pub serial: u64,
    #[serde(rename = "claim")]
    pub state: StoredState,
    pub sizes: Option<SnapshotSizes>,
    /// Up to the start of the current VMM.
    pub totals: Totals,
    /// In place of the one in the sandbox's record, since a rollback or a reboot.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub profile: Option<Arc<VmProfile>>,
    /// Set if it is paused, and no user asked for that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sleep: Option<Sleep>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StoredState {
    /// Durable before the vCPUs start. From then on the live disk may have writes that the checkpoint lacks.
    Running(RunRecord),
    /// The checkpoint is all that there is to the guest.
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
    /// Format 1 had no serial number.
    const FORMAT: u32 = 2;
    const HAS_CHECKSUM: bool = true;
}

impl MachineRecord {
    pub fn path(vm_dir: &VmDir) -> PathBuf {
        vm_dir.dir().join("machine.json")
    }

    /// Where a resume makes its record durable while the VMM starts. It is renamed, with no sync, once the VMM has all of
    /// the guest's RAM. So the guest has not run if this file is still there, unless the host has restarted since.
    pub fn next_path(vm_dir: &VmDir) -> PathBuf {
        vm_dir.dir().join("machine.next")
    }

    pub fn load(vm_dir: &VmDir) -> Result<Self, LoadError> {
        let mut found = vec![durable::load::<Self>(&Self::path(vm_dir))?];
        match durable::load::<Self>(&Self::next_path(vm_dir)) {
            Ok(next) => {
                let has_not_run = if let StoredState::Running(run) = &next.state {
                    run.vmm.is_from_this_boot()
                } else {
                    Ok(true)
                };
                let has_not_run =
                    has_not_run.map_err(|error| LoadError::Unread(Self::next_path(vm_dir), error))?;
                found.extend((!has_not_run).then_some(next));
            }
            Err(torn) if torn.is_damage() => {}
            Err(error) => return Err(error),
        }
        if let Some(record) = vm_dir.load()?.and_then(|checkpoint| checkpoint.record) {
            let checked = serde_json::from_value::<Self>(record)
                .and_then(|record| record.check().map(|()| record).map_err(serde::de::Error::custom));
            found.push(checked.map_err(|error| LoadError::Damaged(vm_dir.manifest(), error))?);
        }
        found.sort_by_key(|record| record.serial);
        Ok(found.swap_remove(found.len() - 1))
    }

    pub fn store(&self, vm_dir: &VmDir) -> io::Result<()> {
        durable::replace(&Self::path(vm_dir), self)
    }

    pub fn store_next(&self, vm_dir: &VmDir) -> io::Result<()> {
        let path = Self::next_path(vm_dir);
        files::remove(&path)?;
        durable::create(&path, self)?.sync_data()?;
        durable::sync_parent(&path)
    }
}
