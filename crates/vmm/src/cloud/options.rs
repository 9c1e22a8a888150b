//! What cube-hypervisor's snapshot and restore take, beyond upstream's.

use std::path::PathBuf;

use anyhow::ensure;
use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// Which pages a snapshot writes. Upstream has only `Full`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum SnapshotType {
    /// All of memory
    #[default]
    Full,
    /// The pages changed since the restore, over a copy of the memory that was restored
    Incremental,
    /// The pages changed since the last soft-dirty snapshot, over a copy of --base
    SoftDirty,
}

/// What Cube's restore can use in place of what the snapshot names.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Overrides {
    /// Files, by device id.
    pub disks: Vec<(String, PathBuf)>,
    /// Tap interfaces, by device id.
    pub taps: Vec<(String, String)>,
    pub vsock: Option<PathBuf>,
    /// The memory file, where that is a volume outside the snapshot's directory.
    pub memory: Option<PathBuf>,
}

impl Overrides {
    /// Cube skips an override that matches no device without a word, and would write to the old disk.
    pub fn check(&self, config: &Value) -> anyhow::Result<()> {
        let disks = self.disks.iter().map(|(id, _)| ("disks", "disk", id));
        for (key, device, id) in disks.chain(self.taps.iter().map(|(id, _)| ("net", "network device", id))) {
            let known = config[key].as_array().into_iter().flatten().filter_map(|known| known["id"].as_str());
            let known: Vec<_> = known.collect();
            ensure!(known.contains(&id.as_str()), "the snapshot has no {device} {id:?}; it has {known:?}");
        }
        ensure!(self.vsock.is_none() || config["vsock"].is_object(), "the snapshot has no vsock device");
        Ok(())
    }

    /// Adds these to the body of a `vm.restore`.
    pub fn apply(&self, request: &mut Value) {
        if !self.disks.is_empty() {
            let disks =
                self.disks.iter().map(|(id, path)| json!({ "id": id, "path": path.to_string_lossy() }));
            request["disks"] = disks.collect();
        }
        if !self.taps.is_empty() {
            request["net"] = self.taps.iter().map(|(id, tap)| json!({ "id": id, "tap": tap })).collect();
        }
        if let Some(socket) = &self.vsock {
            // It needs an id and a cid, and looks at neither.
            request["vsock"] = json!({ "id": "vsock", "cid": 3, "socket": socket.to_string_lossy() });
        }
        if let Some(memory) = &self.memory {
            request["memory_vol_url"] = memory.to_string_lossy().into();
        }
    }
}
