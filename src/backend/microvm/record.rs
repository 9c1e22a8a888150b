//! What a microVM keeps on disk about itself. It lives in the image, so a rollback swaps both at once.

use std::{io, path::PathBuf};

use serde::{Deserialize, Serialize};

use crate::{
    backend::SnapshotSizes,
    host::{
        durable::{self, LoadError, Stored},
        process::Identity,
    },
    metrics::Totals,
    snapshot::{Image, ProvenVmm},
};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MachineRecord {
    pub claim: Claim,
    pub sizes: Option<SnapshotSizes>,
    /// Up to the start of the current VMM.
    pub totals: Totals,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Claim {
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
    const IS_RECORD: bool = true;
}

impl MachineRecord {
    pub fn path(image: &Image) -> PathBuf {
        image.dir().join("machine.json")
    }

    pub fn load(image: &Image) -> Result<Self, LoadError> {
        durable::load(&Self::path(image))
    }

    pub fn store(&self, image: &Image) -> io::Result<()> {
        durable::replace(&Self::path(image), self)
    }

    /// For a sandbox that has never paused, and so has nothing that a power cut could spare.
    pub fn store_unsynced(&self, image: &Image) -> io::Result<()> {
        durable::create(&Self::path(image), self).map(drop)
    }
}
