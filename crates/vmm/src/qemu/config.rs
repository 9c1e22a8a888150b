//! A VM as QEMU is to make it. QEMU saves no configuration, so torpor stores this.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
};

use anyhow::ensure;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use torpor_protocol::mux;
use torpor_system::{
    durable::{Plausible, Stored},
    size::Size,
};

use super::hardware;
use crate::{
    Accelerator, Blueprint, Paths, Release,
    blueprint::{CONSOLE_SOCKET, INITRAMFS, KERNEL},
    net,
    release::Hardware,
};

/// The daemon's own monitor.
pub const API_SOCKET: &str = "api.sock";
pub const AGENT_SOCKET: &str = "agent.sock";
pub const STATE_SOCKET: &str = "state.sock";
/// A second monitor, for whoever looks at the host's VMMs, since each serves one client at a time.
pub const LAST_ARGUMENTS: [&str; 2] = ["-qmp", "unix:monitor.sock,server=on,wait=off"];
pub const MONITOR_SOCKET: &str = "monitor.sock";
pub const FIRMWARE_LOG: &str = "firmware";
pub const NETWORK_ID: &str = "net";
/// RAM beyond this much is at 4 GiB and up.
pub const LOW_MEMORY: Size = Size::gib(3);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Config {
    pub hardware: Hardware,
    pub vcpus: u8,
    pub memory: Size,
    pub memory_file: PathBuf,
    pub root: Option<PathBuf>,
    #[serde(default)]
    pub mapped_root: Option<Size>,
    pub disk: Option<PathBuf>,
    #[serde(default)]
    pub is_layered: bool,
    pub agent: bool,
    pub network: bool,
}

impl Stored for Config {
    const FORMAT: u32 = 1;
}

impl Plausible for Config {
    /// A manifest has the hash of the file.
    fn check(&self) -> anyhow::Result<()> {
        Ok(())
    }
}

pub fn has_network_device(config: &Value) -> bool {
    config["network"] == true
}

pub fn with_paths(config: &[u8], paths: &Paths) -> anyhow::Result<Vec<u8>> {
    let Paths { memory: memory_file, root, disk, is_layered } = paths.clone();
    Ok(torpor_system::durable::encode(&Config {
        memory_file,
        root,
        disk,
        is_layered,
        ..serde_json::from_slice(config)?
    })?)
}

/// Checks a configuration that came from another host, and gives it as it was read.
pub fn vet(config: &[u8], release: &Release, expected: &Blueprint) -> anyhow::Result<Vec<u8>> {
    let config: Config = serde_json::from_slice(config)?;
    let Hardware { machine, cpu, .. } = &config.hardware;
    let is_plain = |text: &str| text.chars().all(hardware::is_plain);
    let is_harmless = |option: &str| match option.split_once('=') {
        Some((name, value)) => hardware::IDENTITY.contains(&name) && is_plain(value),
        None => is_plain(option),
    };
    let is_pc = machine.starts_with("pc-") && is_plain(machine) && cpu.split(',').all(is_harmless);
    ensure!(is_pc && release.hardware.as_ref() == Some(&config.hardware), "its machine is not as stated");
    let mapped_root = config.mapped_root.and(expected.mapped_root);
    let own = Blueprint { network: config.network, mapped_root, ..expected.clone() };
    ensure!(
        config == Config::of(&own, config.hardware.clone()),
        "its files or its shape are not the image's own"
    );
    Ok(torpor_system::durable::encode(&config)?)
}

/// The arguments of `netdev_add` and of `device_add`.
pub fn network_device() -> [Value; 2] {
    [
        json!({ "type": "tap", "id": NETWORK_ID, "ifname": net::TAP, "script": "no", "downscript": "no" }),
        json!({ "driver": "virtio-net-pci", "id": NETWORK_ID, "netdev": NETWORK_ID, "mac": net::GUEST_MAC,
                "addr": "6", "romfile": "" }),
    ]
}

/// A command line in the making.
#[derive(Default)]
pub struct Arguments(Vec<OsString>);

impl Arguments {
    /// What every QEMU is started with.
    pub fn new(accelerator: Accelerator) -> Self {
        let mut arguments =
            Self(["-nodefaults", "-no-user-config", "-no-reboot", "-S"].map(Into::into).into());
        let accelerator = match accelerator {
            Accelerator::Kvm => "kvm",
            // The default lets each guest's translated code take a GiB.
            Accelerator::Tcg => "tcg,tb-size=64",
        };
        arguments
            .add("-accel", accelerator)
            .add("-display", "none")
            .add("-name", "torpor")
            .add("-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny")
            .socket("api", API_SOCKET)
            .add("-mon", "chardev=api,mode=control");
        arguments
    }

    pub fn add(&mut self, flag: &str, value: impl Into<OsString>) -> &mut Self {
        self.0.extend([flag.into(), value.into()]);
        self
    }

    fn socket(&mut self, id: &str, path: &str) -> &mut Self {
        self.add("-chardev", format!("socket,id={id},path={path},server=on,wait=off"))
    }

    pub fn finish(mut self) -> Vec<OsString> {
        self.add(LAST_ARGUMENTS[0], LAST_ARGUMENTS[1]);
        self.0
    }
}

/// In an option's value, a comma is written twice.
fn escaped(text: &str) -> String {
    text.replace(',', ",,")
}

fn escaped_path(path: &Path) -> String {
    escaped(&path.to_string_lossy())
}

impl Config {
    pub fn of(blueprint: &Blueprint, hardware: Hardware) -> Self {
        let Blueprint { vcpus, memory, memory_file, root, mapped_root, disk, agent, network, .. } =
            blueprint.clone();
        Self {
            hardware,
            vcpus,
            memory,
            memory_file,
            root,
            mapped_root,
            disk,
            is_layered: false,
            agent,
            network,
        }
    }

    pub fn to_boot(&self, release: &Release, blueprint: &Blueprint) -> Vec<OsString> {
        let mut arguments = self.machine(release, "share=on");
        // An emulator on a busy host misses the timer ticks that Linux looks for as it boots.
        let mut own_words =
            if self.agent { format!("{} no_timer_check ", mux::KERNEL_WORD) } else { String::new() };
        // They would slow the emulator down, and what it makes of them protects nothing.
        if self.agent && self.hardware.accelerator == Accelerator::Tcg {
            own_words += "mitigations=off ";
        }
        // Linux maps files from an NVDIMM only if it is formatted for that, or is named in this way. Seeing
        // memory that high, it would set 64 MiB aside for bounce buffers, which no device here uses.
        own_words.extend(
            self.mapped_root
                .map(|Size(bytes)| format!("memmap={bytes}!{} swiotlb=noforce ", self.root_address())),
        );
        arguments
            .add("-kernel", KERNEL)
            .add("-append", own_words + &blueprint.cmdline)
            .add("-chardev", format!("ringbuf,id={FIRMWARE_LOG}"))
            .add("-device", format!("isa-debugcon,iobase=0x402,chardev={FIRMWARE_LOG}"));
        if blueprint.initramfs.is_some() {
            arguments.add("-initrd", INITRAMFS);
        }
        arguments.finish()
    }

    /// Only since 8.2 can QEMU be told that a file which it maps privately need not be writable.
    pub fn to_restore(&self, release: &Release, opens_read_only: bool) -> Vec<OsString> {
        let mut arguments = self
            .machine(release, if opens_read_only { "share=off,readonly=on,rom=off" } else { "share=off" });
        arguments.add("-incoming", format!("unix:{STATE_SOCKET}"));
        arguments.finish()
    }

    /// Where QEMU's room for memory devices begins.
    fn root_address(&self) -> u64 {
        (Size::gib(4).0 + self.memory.0.saturating_sub(LOW_MEMORY.0)).next_multiple_of(Size::gib(1).0)
    }

    /// Saved state is matched to devices by their addresses, so those are fixed.
    fn machine(&self, release: &Release, sharing: &str) -> Arguments {
        let Hardware { accelerator, machine, cpu } = &self.hardware;
        let (mut arguments, file, size) =
            (Arguments::new(*accelerator), escaped_path(&self.memory_file), self.memory.0);
        let options = format!("smm=off,vmport=off,suppress-vmdesc=on,max-ram-below-4g={}", LOW_MEMORY.0);
        arguments
            .add("-machine", format!("{},memory-backend=ram,{options}", escaped(machine)))
            .add("-cpu", cpu)
            .add("-smp", self.vcpus.to_string())
            .add(
                "-m",
                self.mapped_root
                    .map_or(format!("{size}B"), |root| format!("{size}B,slots=1,maxmem={}B", size + root.0)),
            )
            .add(
                "-object",
                format!(
                    "memory-backend-file,id=ram,mem-path={file},size={size},merge=off,dump=off,{sharing}"
                ),
            )
            // The devices' state is saved with no such section.
            .add("-global", "migration.send-configuration=off")
            .add("-global", "apic-common.vapic=off")
            .socket("console", CONSOLE_SOCKET)
            .add("-serial", "chardev:console");
        // Later versions always name their threads, and have dropped the option.
        if release.series() < [11, 0] {
            arguments.add("-name", "debug-threads=on");
        }
        // A guest's flush reaches the host's device. A write that the host refuses stops the VM, and is kept.
        let format = if self.is_layered { "qcow2" } else { "raw" };
        let writable = format!("format={format},cache=writeback,discard=unmap,werror=stop");
        for (id, path, address, access) in
            [("root", &self.root, 3, "format=raw,read-only=on"), ("disk", &self.disk, 4, &writable)]
        {
            let Some(path) = path.as_deref().map(escaped_path) else { continue };
            let options = "if=none,file.locking=off,rerror=report";
            arguments
                .add("-drive", format!("id={id},file.filename={path},{access},{options}"))
                .add("-device", format!("virtio-blk-pci,drive={id},addr={address}"));
        }
        if let Some((root, Size(bytes))) = self.root.as_deref().map(escaped_path).zip(self.mapped_root) {
            // What a guest writes there is dropped. virtio-pmem would not do: QEMU saves none of its state, so
            // a restored guest would wait for ever on the flush that it sends as it powers off.
            arguments
                .add("-machine", "nvdimm=on")
                .add("-object", format!("memory-backend-file,id=mapped,mem-path={root},size={bytes},share=off,readonly=on,merge=off,dump=off"))
                .add("-device", format!("nvdimm,memdev=mapped,unarmed=on,addr={}", self.root_address()));
        }
        if self.agent {
            arguments
                .socket("agent", AGENT_SOCKET)
                .add("-device", "virtio-serial-pci,max_ports=2,addr=5")
                .add("-device", "virtserialport,chardev=agent,name=torpor");
        }
        if self.network {
            // Before 7.2, `-netdev` takes no JSON.
            let [_, device] = network_device();
            arguments
                .add("-netdev", format!("tap,id={NETWORK_ID},ifname={},script=no,downscript=no", net::TAP))
                .add("-device", device.to_string());
        }
        arguments
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Dialect;

    /// The tests on real guests have only the QEMU that is installed.
    #[test]
    fn the_oldest_and_the_newest_qemu_are_given_only_what_they_take() {
        let hardware = Hardware { accelerator: Accelerator::Tcg, machine: "pc".into(), cpu: "base".into() };
        let config = Config::of(&Blueprint { network: true, ..Blueprint::default() }, hardware);
        let has = |version: &str, start: &str| {
            let release = Release {
                name: "qemu".into(),
                dialect: Dialect::Qemu,
                version: version.into(),
                hardware: None,
            };
            config.to_restore(&release, false).iter().any(|word| word.to_string_lossy().starts_with(start))
        };
        assert!(has("6.2.0", "tap,id=") && has("6.2.0", "debug-threads"));
        assert!(!has("11.2.0", "debug-threads"));
    }
}
