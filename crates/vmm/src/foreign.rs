//! Holding a saved configuration that came from elsewhere to what torpor would have written.
//!
//! A VMM opens whatever that names, so it may name only the image's own files, in the ways that are safe.

use std::path::Path;

use anyhow::{bail, ensure};
use serde_json::{Value, json};

use super::{
    Blueprint, Dialect, Release,
    blueprint::{CONSOLE_SOCKET, KERNEL},
    cloud, qemu,
};
use crate::net;

/// The parts of Cloud Hypervisor's configuration that may be set.
const PARTS: [&str; 11] = [
    "cpus",
    "memory",
    "payload",
    "disks",
    "pmem",
    "net",
    "rng",
    "serial",
    "console",
    "debug_console",
    "vsock",
];
/// Keys that lead out of the VM, wherever they are.
const DOORS: [&str; 14] = [
    "path",
    "file",
    "socket",
    "src",
    "kernel",
    "initramfs",
    "firmware",
    "igvm",
    "tap",
    "fds",
    "vhost_user",
    "vhost_socket",
    "backing_files",
    "hotplug_size",
];

/// Gives the configuration as it was read, so that the VMM cannot read it otherwise.
pub fn vet(config: &[u8], release: &Release, expected: &Blueprint) -> anyhow::Result<Vec<u8>> {
    if release.dialect == Dialect::Qemu {
        return qemu::vet(config, release, expected);
    }
    let config: Value = serde_json::from_slice(config)?;
    let text = |path: Option<&Path>| json!(path);
    let (root, disk) = (text(expected.root.as_deref()), text(expected.disk.as_deref()));
    let own = [
        ("/memory/zones/0/file", text(Some(&expected.memory_file))),
        ("/disks/0/path", if root.is_null() { disk.clone() } else { root.clone() }),
        ("/disks/1/path", disk),
        ("/pmem/0/file", root.clone()),
        ("/payload/kernel", KERNEL.into()),
        ("/payload/cmdline", config["payload"]["cmdline"].as_str().into()),
        ("/serial/socket", CONSOLE_SOCKET.into()),
        ("/vsock/socket", cloud::VSOCK_SOCKET.into()),
        ("/rng/src", "/dev/urandom".into()),
        ("/net/0/tap", net::TAP.into()),
    ];
    let Some(parts) = config.as_object() else { bail!("it is not an object") };
    for (key, value) in parts.iter().filter(|(_, value)| !is_unset(value)) {
        ensure!(PARTS.contains(&key.as_str()), "it sets {key:.40?}");
        walk(&format!("/{key}"), value, &own)?;
    }
    let each = |part: &str| config[part].as_array().into_iter().flatten();
    let is_raw = |disk: &Value| disk["image_type"] == "Raw" || release.dialect == Dialect::CubeHypervisor;
    ensure!(
        each("disks").all(|disk| is_raw(disk) && (disk["path"] != root || disk["readonly"] == true)),
        "a disk is not as torpor makes it"
    );
    ensure!(each("pmem").all(|root| root["discard_writes"] == true), "it may write to the shared root");
    ensure!(each("net").all(|device| device["tap"] == net::TAP), "it has another network device");
    let (memory, size) = (&config["memory"], expected.memory.0);
    let fits = match memory["zones"].as_array().map(Vec::as_slice) {
        Some([zone]) => memory["size"] == 0 && zone["size"] == size && zone["shared"] == false,
        _ => memory["size"] == size && memory["zones"].is_null(),
    };
    ensure!(
        fits && config["cpus"]["max_vcpus"] == expected.vcpus,
        "its memory or its vCPUs are not as stated"
    );
    ensure!(
        config["cpus"]["nested"] != true && config["cpus"]["affinity"].is_null(),
        "it asks more of the CPUs"
    );
    Ok(serde_json::to_vec(&config)?)
}

fn is_unset(value: &Value) -> bool {
    matches!(value, Value::Null | Value::Bool(false))
}

fn walk(at: &str, value: &Value, own: &[(&str, Value)]) -> anyhow::Result<()> {
    if is_unset(value) || own.iter().any(|(place, right)| *place == at && right == value) {
        return Ok(());
    }
    let is_door = DOORS.contains(&at.rsplit('/').next().unwrap_or_default());
    let is_path = value.as_str().is_some_and(|text| text.contains('/') || text == "..");
    ensure!(!is_door && !is_path, "it sets {at:.80?} to {:.80}", value.to_string());
    match value {
        Value::Object(fields) => {
            fields.iter().try_for_each(|(key, value)| walk(&format!("{at}/{key}"), value, own))
        }
        // The VMM would take a list for a struct's fields in order, with no keys to look at.
        Value::Array(items) => items.iter().enumerate().try_for_each(|(index, value)| {
            ensure!(
                value.is_object() && ["/disks", "/pmem", "/net", "/memory/zones"].contains(&at),
                "it has a list at {at:.80?}"
            );
            walk(&format!("{at}/{index}"), value, own)
        }),
        _ => Ok(()),
    }
}
