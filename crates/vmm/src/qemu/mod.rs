//! QEMU, over QMP, with KVM or its own emulator.
//!
//! A save is `xen-save-devices-state`, which needs no Xen and is the one command that writes the
//! devices' state without RAM. A restore is an incoming migration of that. The daemon writes
//! the overlay into the process first. The agent is on a serial
//! port, since vsock would need a vhost device.

mod config;
mod hardware;
mod qmp;

use std::{io, sync::Arc, time::Duration};

use anyhow::{Context, ensure};
use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use fs_err as fs;
use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::{io::AsyncWriteExt, net::UnixStream, sync::Mutex, time::timeout};
use tokio_util::task::AbortOnDropHandle;
use torpor_protocol::mux::Mux;
use torpor_system::{
    blocking,
    durable::{self, Plausible, Stored},
    error::Code,
};

use self::config::{AGENT_SOCKET, API_SOCKET, Arguments, Config, FIRMWARE_LOG, LOW_MEMORY, NETWORK_ID};
pub use self::{
    config::{LAST_ARGUMENTS, has_network_device, vet, with_paths},
    hardware::Settings,
    qmp::Qmp,
};
use super::{
    Accelerator, Blueprint, CONFIG_FILE, Channel, DeviceCounters, Dialect, Error, GuestMemory, OUTBOX_DIR,
    Overlay, Ram, Release, Saved, Source, VmState, Vmm,
    blueprint::{INITRAMFS, KERNEL},
    driver::{Command, Driver},
    instance::Instance,
    outbox::Outbox,
};
use crate::net;

/// In the VMM's directory, for the next daemon: the tap's counters when this VMM opened it.
const TAP_FILE: &str = "tap.json";
const OLDEST: [u32; 2] = [6, 2];

/// A saved VM's state.
#[derive(Serialize, Deserialize)]
struct State {
    /// QEMU's migration stream, in Base64.
    devices: String,
}

impl Stored for State {
    const FORMAT: u32 = 1;
}

impl Plausible for State {
    /// A manifest has the hash of the file.
    fn check(&self) -> anyhow::Result<()> {
        Ok(())
    }
}

#[derive(Debug)]
struct Qemu {
    instance: Arc<Instance>,
    qmp: Qmp,
    release: Release,
    agent: Mutex<AgentLine>,
}

#[derive(Debug, Default)]
struct AgentLine {
    session: Option<(Mux, AbortOnDropHandle<()>)>,
    is_held: bool,
}

pub fn without_vm(accelerator: Accelerator) -> Command {
    let mut arguments = Arguments::new(accelerator);
    arguments.add("-machine", "none");
    Command { arguments: arguments.finish(), ..Command::default() }
}

/// Asks a VMM that has no VM what it is and what hardware it offers, and ends it.
pub async fn identify(instance: Arc<Instance>, accelerator: Accelerator) -> anyhow::Result<Release> {
    let dialect = Dialect::Qemu;
    let mut release =
        Release { name: dialect.name().into(), dialect, version: String::new(), hardware: None };
    let vmm = drive(instance, &release);
    let found = async {
        vmm.ready().await?;
        let qmp = Qmp::new(vmm.instance.path(config::MONITOR_SOCKET), vmm.instance.deadlines);
        release.version = qmp.version().await?;
        ensure!(release.series() >= OLDEST, "{release} is too old; torpor needs QEMU 6.2 or later");
        release.hardware = Some(hardware::choose(&qmp, accelerator).await?);
        Ok(release)
    };
    let found = found.await;
    vmm.stop().await;
    found
}

pub fn to_boot(release: &Release, blueprint: &Blueprint) -> anyhow::Result<Command> {
    let config = Config::of(blueprint, release.hardware.clone().context("no hardware was chosen")?);
    let mut files = vec![(CONFIG_FILE, durable::encode(&config)?.into()), (KERNEL, blueprint.kernel.clone())];
    files.extend(blueprint.initramfs.clone().map(|bytes| (INITRAMFS, bytes)));
    Ok(Command { arguments: config.to_boot(release, blueprint), files, only_reads: None })
}

pub fn to_restore(release: &Release, source: &Source) -> anyhow::Result<Command> {
    let config: Config = serde_json::from_slice(&source.config)?;
    let opens_read_only = release.series() >= [8, 2];
    Ok(Command {
        arguments: config.to_restore(release, opens_read_only),
        files: vec![(CONFIG_FILE, source.config.clone().into())],
        only_reads: (!opens_read_only).then_some(config.memory_file),
    })
}

pub fn drive(instance: Arc<Instance>, release: &Release) -> Vmm {
    let qmp = Qmp::new(instance.path(API_SOCKET), instance.deadlines);
    let driver = Qemu { instance: instance.clone(), qmp, release: release.clone(), agent: Mutex::default() };
    Vmm { driver: Box::new(driver), instance }
}

impl Qemu {
    /// As it was started. The daemon wrote this, and the VMM cannot change it.
    fn config(&self) -> anyhow::Result<Config> {
        Ok(durable::load(&self.instance.path(CONFIG_FILE))?)
    }

    async fn has_network(&self) -> Result<bool, Error> {
        let devices: Vec<Value> = self.qmp.call("qom-list", json!({ "path": "/machine/peripheral" })).await?;
        Ok(devices.iter().any(|device| device["name"] == NETWORK_ID))
    }

    /// QEMU counts nothing for a network device, so the tap's counters serve, as the guest sees them.
    fn tap_counters(&self) -> Option<[u64; 4]> {
        let process = procfs::process::Process::new(self.instance.process.pid()).ok()?;
        let tap = process.dev_status().ok()?.remove(net::TAP)?;
        Some([tap.sent_bytes, tap.sent_packets, tap.recv_bytes, tap.recv_packets])
    }

    /// A tap outlives its VMMs.
    fn note_tap(&self) {
        if let Some(counters) = self.tap_counters() {
            let noted = fs::File::create_new(self.instance.path(TAP_FILE));
            let _ = noted.map(|file| serde_json::to_writer(file, &counters));
        }
    }

    fn network_counters(&self) -> Option<impl Iterator<Item = (String, u64)>> {
        let noted = super::outbox::read_small(&self.instance.path(TAP_FILE)).ok()?;
        let before: [u64; 4] = serde_json::from_slice(&noted).ok()?;
        let counts =
            self.tap_counters()?.into_iter().zip(before).map(|(now, before)| now.saturating_sub(before));
        Some(["rx_bytes", "rx_frames", "tx_bytes", "tx_frames"].map(String::from).into_iter().zip(counts))
    }

    /// While the daemon reads, QEMU goes on emptying the port's queue, even of a VM that is stopped.
    /// That changes guest RAM, which would then not match the saved state.
    async fn hold_agent(&self, is_held: bool) {
        let mut line = self.agent.lock().await;
        line.is_held = is_held;
        line.session.iter().for_each(|(mux, _)| mux.hold(is_held));
    }

    async fn load(&self, source: &Source, overlay: Option<Overlay>) -> anyhow::Result<()> {
        const ROUTE: &str = "migrate-incoming";
        let (pid, bytes, state) = (self.instance.process.pid(), source.memory_bytes, source.state.clone());
        let patience = self.qmp.deadlines.snapshot;
        let state = blocking(move || {
            if let Some(overlay) = overlay {
                overlay(&GuestMemory::open(pid, bytes).context("cannot reach guest RAM")?)?;
            }
            let State { devices } = serde_json::from_slice(&state)?;
            anyhow::Ok(BASE64_STANDARD.decode(devices)?)
        });
        let state = state.await?;
        let sent = async {
            let mut stream = UnixStream::connect(self.instance.path(config::STATE_SOCKET)).await?;
            stream.write_all(&state).await?;
            stream.shutdown().await?;
            // QEMU hangs up when it has loaded the state, or has exited.
            let _ = tokio::io::copy(&mut stream, &mut tokio::io::sink()).await;
            Ok::<_, io::Error>(())
        };
        let sent =
            timeout(patience, sent).await.map_err(|_| Error::Timeout { route: ROUTE, waited: patience })?;
        sent.map_err(|cause| Error::Unreachable { route: ROUTE, source: cause.into() })?;
        match self.qmp.state().await? {
            VmState::Paused => Ok(()),
            _ => Err(Error::Unreachable { route: ROUTE, source: "it did not load the state".into() }.into()),
        }
    }

    /// Writes all of RAM, in one part for each side of the hole under 4 GiB.
    async fn save_ram(&self, size: u64) -> Result<&'static [&'static str], Error> {
        const PARTS: [&str; 2] = ["low", "high"];
        let low = size.min(LOW_MEMORY.0);
        for (name, (address, size)) in PARTS.into_iter().zip([(0, low), (4u64 << 30, size - low)]) {
            let part = json!({ "val": address, "size": size, "filename": format!("{OUTBOX_DIR}/{name}") });
            self.qmp.call_within::<Value>("pmemsave", part, self.qmp.deadlines.snapshot).await?;
        }
        Ok(&PARTS)
    }
}

#[async_trait]
impl Driver for Qemu {
    async fn ready(&self) -> anyhow::Result<()> {
        self.qmp.take_over(self.instance.connect_once_open(API_SOCKET).await?).await;
        // The socket opens early. The first answer comes when the machine is made.
        self.qmp.state().await?;
        if self.config().is_ok_and(|config| config.network) {
            self.note_tap();
        }
        Ok(())
    }

    /// Firmware runs first, and the kernel's time starts when that hands over.
    async fn boot(&self, _: &Blueprint) -> anyhow::Result<()> {
        self.resume().await?;
        let handed_over = async {
            let mut log = String::new();
            while !log.contains("Booting from ROM") {
                tokio::time::sleep(Duration::from_millis(5)).await;
                log.drain(..log.floor_char_boundary(log.len().saturating_sub(64)));
                let read = json!({ "device": FIRMWARE_LOG, "size": 1 << 16 });
                log += &self.qmp.call::<String>("ringbuf-read", read).await?;
            }
            Ok(())
        };
        let handed_over = timeout(self.qmp.deadlines.call, handed_over).await;
        handed_over.context(Code::VmmFailed.with("QEMU's firmware did not start the kernel"))?
    }

    async fn restore(
        &self,
        source: &Source,
        overlay: Option<Overlay>,
        recorded: BoxFuture<'_, io::Result<()>>,
    ) -> anyhow::Result<()> {
        let (recorded, loaded) = tokio::join!(recorded, self.load(source, overlay));
        recorded?;
        loaded
    }

    async fn state(&self) -> Result<Option<VmState>, Error> {
        self.qmp.state().await.map(Some)
    }

    async fn pause(&self) -> Result<(), Error> {
        self.hold_agent(true).await;
        self.qmp.run("stop", json!({})).await
    }

    async fn resume(&self) -> Result<(), Error> {
        self.hold_agent(false).await;
        self.qmp.run("cont", json!({})).await
    }

    async fn plug_network(&self) -> Result<(), Error> {
        if self.has_network().await? {
            return Ok(());
        }
        // The last daemon may have got half way.
        let _ = self.qmp.run("netdev_del", json!({ "id": NETWORK_ID })).await;
        self.note_tap();
        let [backend, device] = config::network_device();
        self.qmp.run("netdev_add", backend).await?;
        self.qmp.run("device_add", device).await
    }

    async fn counters(&self) -> Result<DeviceCounters, Error> {
        let mut devices = self.qmp.disk_counters().await?;
        devices.extend(self.network_counters().map(|counters| (NETWORK_ID.into(), counters.collect())));
        Ok(devices)
    }

    async fn save(&self, ram: Ram, outbox: Outbox) -> anyhow::Result<Saved> {
        const DEVICES: &str = "devices";
        let config = Config { network: self.has_network().await?, ..self.config()? };
        let written = async {
            let file = json!({ "filename": format!("{OUTBOX_DIR}/{DEVICES}"), "live": false });
            self.qmp
                .call_within::<Value>("xen-save-devices-state", file, self.qmp.deadlines.snapshot)
                .await?;
            if ram == Ram::All { self.save_ram(config.memory.0).await.map(Some) } else { Ok(None) }
        };
        let parts = written.await?;
        let release = Release { hardware: Some(config.hardware.clone()), ..self.release.clone() };
        blocking(move || {
            let state = State { devices: BASE64_STANDARD.encode(outbox.read(DEVICES)?) };
            let (config, state) = (durable::encode(&config)?, durable::encode(&state)?);
            Ok(Saved { release, config, state, memory: parts.map(|parts| outbox.memory(parts)) })
        })
        .await
    }

    async fn connect_to_agent(&self) -> io::Result<Channel> {
        let mut line = self.agent.lock().await;
        let stream = match line.session.as_ref().and_then(|(mux, _)| mux.open()) {
            Some(stream) => stream,
            None => {
                line.session = None;
                let (socket, mux) =
                    (UnixStream::connect(self.instance.path(AGENT_SOCKET)).await?, Mux::host());
                mux.hold(line.is_held);
                let (stream, carried) = (mux.open().ok_or(io::ErrorKind::NotConnected)?, mux.clone());
                let carrier = tokio::spawn(async move { drop(carried.carry(socket).await) });
                line.session = Some((mux, AbortOnDropHandle::new(carrier)));
                stream
            }
        };
        let (from, to) = stream.into_split();
        Ok((Box::new(from), Box::new(to)))
    }

    fn has_console(&self) -> bool {
        true
    }

    async fn blocked_on_disk(&self) {
        self.qmp.blocked_on_disk().await;
    }

    async fn guest_ending(&self, _: &str, _: bool) -> Option<&'static str> {
        match self.qmp.shutdown_reason().await? {
            "guest-reset" | "guest-panic" => Some("the guest panicked or rebooted"),
            "guest-shutdown" => Some("the guest powered off"),
            "host-qmp-quit" | "host-signal" => Some("its VMM was told to shut down"),
            _ => None,
        }
    }
}
