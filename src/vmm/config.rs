//! The VM configuration that torpor boots templates with.
//!
//! Every path is relative to the VMM's working directory. One `config.json` then serves every
//! clone, the state directory can move, and socket paths stay short.

use std::path::PathBuf;

use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::Dialect;
use crate::{host::size::Size, net};

pub const VSOCK_SOCKET: &str = "vsock.sock";
pub const CONSOLE_SOCKET: &str = "console.sock";

#[derive(Clone, Debug, Default)]
pub struct Blueprint {
    pub vcpus: u8,
    pub memory: Size,
    /// The file that holds guest RAM while the template boots.
    pub memory_file: PathBuf,
    pub kernel: PathBuf,
    pub initramfs: Option<PathBuf>,
    pub cmdline: String,
    /// Read-only, and first in the guest's order of disks.
    pub root: Option<PathBuf>,
    pub disk: Option<PathBuf>,
    pub vsock: bool,
    pub network: bool,
}

impl Blueprint {
    pub(super) fn config(&self, dialect: Dialect) -> Value {
        let disks: Vec<_> = [("root", &self.root, true), ("disk", &self.disk, false)]
            .into_iter()
            .filter(|(_, path, _)| path.is_some())
            .map(|(id, path, readonly)| json!({ "id": id, "path": path, "readonly": readonly, "image_type": "Raw" }))
            .collect();
        let mut config = json!({
            "cpus": { "boot_vcpus": self.vcpus, "max_vcpus": self.vcpus, "nested": false },
            "payload": { "kernel": self.kernel, "initramfs": self.initramfs, "cmdline": self.cmdline },
            "disks": (!disks.is_empty()).then_some(disks),
            "vsock": self.vsock.then(|| json!({ "id": "vsock", "cid": 3, "socket": VSOCK_SOCKET })),
            "net": self.network.then(|| [network_device()]),
            "console": { "mode": "Off" },
        });
        // A guest could fill the host's disk through a console that goes to a file.
        (config["memory"], config["serial"]) = match dialect {
            Dialect::CloudHypervisor => (
                json!({ "size": 0, "zones": [
                    { "id": "ram", "size": self.memory, "file": self.memory_file, "shared": true },
                ] }),
                json!({ "mode": "Socket", "socket": CONSOLE_SOCKET }),
            ),
            // Cube maps a snapshot's own memory file privately, and has no socket console.
            Dialect::CubeHypervisor => (json!({ "size": self.memory }), json!({ "mode": "Null" })),
        };
        config
    }
}

pub(super) fn network_device() -> Value {
    json!({ "id": "net", "tap": net::TAP, "mac": net::GUEST_MAC })
}

pub(super) fn has_network_device(config: &Value) -> bool {
    config["net"].as_array().is_some_and(|devices| !devices.is_empty())
}

/// Whether a restore of the snapshot with this `config.json` opens a tap.
pub fn needs_tap(config: &[u8]) -> bool {
    serde_json::from_slice(config).is_ok_and(|config| has_network_device(&config))
}

/// Rewrites a snapshot's `config.json` so that a restore maps each zone's file privately, and
/// needs none of the files that the VM booted from.
pub fn for_clones(config: &[u8]) -> serde_json::Result<Vec<u8>> {
    let mut config: Value = serde_json::from_slice(config)?;
    let zones = config.pointer_mut("/memory/zones").and_then(Value::as_array_mut);
    for shared in zones.into_iter().flatten().filter_map(|zone| zone.get_mut("shared")) {
        *shared = false.into();
    }
    // A restore opens this one, though it has no use for it.
    if let Some(initramfs) = config.pointer_mut("/payload/initramfs") {
        *initramfs = Value::Null;
    }
    serde_json::to_vec(&config)
}

/// Checks one of a snapshot's JSON files. The VMM does not notice a short write on a full disk.
pub fn check_saved(file: &[u8]) -> serde_json::Result<()> {
    serde_json::from_slice::<IgnoredAny>(file).map(drop)
}
