//! The VM configuration that torpor boots templates with.

use serde_json::{Value, json};

use crate::{
    Blueprint, Dialect, Paths,
    blueprint::{CONSOLE_SOCKET, INITRAMFS, KERNEL},
    net,
};

pub const VSOCK_SOCKET: &str = "vsock.sock";

pub fn to_boot(blueprint: &Blueprint, dialect: Dialect) -> Value {
    // Where io_uring is off, AIO would slow each pause and resume, and fs.aio-max-nr would limit the host.
    let disks: Vec<_> = [("root", &blueprint.root, true), ("disk", &blueprint.disk, false)]
            .into_iter()
            .filter(|(_, path, _)| path.is_some())
            .map(|(id, path, readonly)| json!({ "id": id, "path": path, "readonly": readonly, "image_type": "Raw", "disable_aio": true }))
            .collect();
    let mut config = json!({
        "cpus": { "boot_vcpus": blueprint.vcpus, "max_vcpus": blueprint.vcpus, "nested": false, "core_scheduling": blueprint.core_scheduling },
        "payload": { "kernel": KERNEL, "initramfs": blueprint.initramfs.as_ref().map(|_| INITRAMFS), "cmdline": blueprint.cmdline },
        "disks": (!disks.is_empty()).then_some(disks),
        // The VMM maps it privately, so what a guest writes there is its own, and counts against its cgroup.
        "pmem": blueprint.mapped_root.map(|_| json!([{ "id": "mapped_root", "file": blueprint.root, "discard_writes": true }])),
        "vsock": blueprint.agent.then(|| json!({ "id": "vsock", "cid": 3, "socket": VSOCK_SOCKET })),
        "net": blueprint.network.then(|| [network_device()]),
        "console": { "mode": "Off" },
    });
    // A guest could fill the host's disk through a console that goes to a file.
    (config["memory"], config["serial"]) = match dialect {
        // Cube maps a snapshot's own memory file privately, and has no socket console.
        Dialect::CubeHypervisor => (json!({ "size": blueprint.memory }), json!({ "mode": "Null" })),
        _ => (
            json!({ "size": 0, "zones": [
                    { "id": "ram", "size": blueprint.memory, "file": blueprint.memory_file, "shared": true },
                ] }),
            json!({ "mode": "Socket", "socket": CONSOLE_SOCKET }),
        ),
    };
    config
}

pub fn network_device() -> Value {
    json!({ "id": "net", "tap": net::TAP, "mac": net::GUEST_MAC })
}

pub fn has_network_device(config: &Value) -> bool {
    config["net"].as_array().is_some_and(|devices| !devices.is_empty())
}

pub fn with_paths(config: &[u8], paths: &Paths) -> serde_json::Result<Vec<u8>> {
    let mut config: Value = serde_json::from_slice(config)?;
    for (place, path) in
        [("/memory/zones/0/file", Some(&paths.memory)), ("/pmem/0/file", paths.root.as_ref())]
    {
        config.pointer_mut(place).into_iter().for_each(|old| *old = json!(path));
    }
    for disk in config
        .get_mut("disks")
        .and_then(Value::as_array_mut)
        .into_iter()
        .flatten()
        .filter(|disk| disk.is_object())
    {
        if disk["readonly"] == true {
            disk["path"] = json!(paths.root);
            continue;
        }
        (disk["path"], disk["image_type"]) =
            (json!(paths.disk), if paths.is_layered { "Qcow2" } else { "Raw" }.into());
        // It writes qcow2 without io_uring in any case, and a ring would only slow each start and end.
        (disk["backing_files"], disk["disable_io_uring"]) =
            (paths.is_layered.into(), paths.is_layered.into());
        disk["direct"] = false.into();
    }
    serde_json::to_vec(&config)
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
