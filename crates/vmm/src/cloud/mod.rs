//! Cloud Hypervisor and its fork cube-hypervisor, over their HTTP API.

mod arm;
mod client;
mod clock;
mod config;
mod disk;
mod inbox;
mod options;
mod peer;
mod vmlinux;
mod vsock;

use std::{io, path::Path, sync::Arc};

use anyhow::Context;
use async_trait::async_trait;
use futures_util::future::BoxFuture;
use tokio_util::sync::CancellationToken;
use torpor_common::{arch::IS_ARM, lock};
use torpor_system::{blocking, error::Code};

pub use self::{
    client::{Client, Info},
    config::{VSOCK_SOCKET, has_network_device, with_paths},
    disk::has_lost_a_write,
    options::{Overrides, SnapshotType},
};
use super::{
    Blueprint, CONFIG_FILE, Channel, DeviceCounters, Dialect, Error, MEMORY_FILE, OUTBOX_DIR, Overlay, Ram,
    Release, STATE_FILE, Saved, Source, VmState, Vmm,
    blueprint::{INITRAMFS, KERNEL},
    driver::{Command, Driver},
    instance::Instance,
    outbox::Outbox,
};

const API_SOCKET: &str = "api.sock";
/// Cube logs under /data/log unless told otherwise. Both VMMs have seccomp on unless told otherwise.
pub const ARGUMENTS: [&str; 4] = ["--api-socket", API_SOCKET, "--log-file", "/dev/stderr"];

#[derive(Debug)]
struct Cloud {
    instance: Arc<Instance>,
    api: Client,
    release: Release,
    /// Between the two parts of a restore.
    gate: std::sync::Mutex<Option<inbox::Gate>>,
}

/// A VMM starts with no VM. It is given one, to boot or to restore, through its API.
pub fn without_vm() -> Command {
    Command { arguments: ARGUMENTS.map(Into::into).into(), ..Command::default() }
}

/// Asks a VMM that has no VM what it is, and ends it.
pub async fn identify(instance: Arc<Instance>) -> anyhow::Result<Release> {
    let release = |(dialect, version): (Dialect, String)| Release {
        name: dialect.name().into(),
        dialect,
        version,
        hardware: None,
    };
    let vmm = drive(instance, &release((Dialect::CloudHypervisor, String::new())));
    let api = Client::new(vmm.instance.path(API_SOCKET), vmm.instance.deadlines);
    let found = async {
        vmm.ready().await?;
        Ok(release(api.identify().await?))
    }
    .await;
    vmm.stop().await;
    found
}

pub async fn to_boot(release: &Release, blueprint: &Blueprint) -> anyhow::Result<Command> {
    let mut kernel = blueprint.kernel.clone();
    if IS_ARM && release.name != super::STAND_IN {
        let refusal = Code::BadRequest.with("cannot unpack the kernel");
        kernel = blocking(move || arm::unpack(&kernel)).await.context(refusal)?.into();
    } else if release.dialect == Dialect::CubeHypervisor {
        // Cube boots only an ELF kernel, by its PVH entry point.
        let refusal = format!("{release} boots only a vmlinux, and none can be had from this kernel");
        kernel =
            blocking(|| vmlinux::unpack(kernel.into())).await.context(Code::BadRequest.with(refusal))?.into();
    }
    let files =
        [(KERNEL, kernel)].into_iter().chain(blueprint.initramfs.clone().map(|bytes| (INITRAMFS, bytes)));
    Ok(Command { files: files.collect(), ..without_vm() })
}

pub fn drive(instance: Arc<Instance>, release: &Release) -> Vmm {
    let api = Client::new(instance.path(API_SOCKET), instance.deadlines);
    Vmm {
        driver: Box::new(Cloud {
            instance: instance.clone(),
            api,
            release: release.clone(),
            gate: Default::default(),
        }),
        instance,
    }
}

impl Cloud {
    fn is_cube(&self) -> bool {
        self.release.dialect == Dialect::CubeHypervisor
    }
}

#[async_trait]
impl Driver for Cloud {
    async fn ready(&self) -> anyhow::Result<()> {
        self.instance.connect_once_open(API_SOCKET).await.map(drop)
    }

    async fn boot(&self, blueprint: &Blueprint) -> anyhow::Result<()> {
        let mut config = config::to_boot(blueprint, self.release.dialect);
        if !self.is_cube() {
            disk::write_directly(&mut config, self.instance.dir());
        }
        Ok(self.api.boot(config).await?)
    }

    async fn stage(&self, source: &Source, has_overlay: bool) -> anyhow::Result<()> {
        let (dir, from, is_cube) = (self.instance.dir().to_owned(), source.clone(), self.is_cube());
        *lock(&self.gate) = blocking(move || inbox::make(&dir, &from, has_overlay, is_cube)).await?;
        Ok(())
    }

    async fn restore(
        &self,
        source: &Source,
        overlay: Option<Overlay>,
        recorded: BoxFuture<'_, io::Result<()>>,
    ) -> anyhow::Result<()> {
        let gate = lock(&self.gate).take();
        let restored = self.api.restore(Path::new(inbox::DIR));
        if self.is_cube() {
            recorded.await?;
            return Ok(restored.await?);
        }
        let answered = CancellationToken::new();
        let restored = async {
            let _guard = answered.clone().drop_guard();
            restored.await
        };
        let laid = async {
            if let Some((gate, overlay)) = gate.zip(overlay) {
                let (pid, bytes, answered) =
                    (self.instance.process.pid(), source.memory_bytes, answered.clone());
                blocking(move || gate.hold(pid, bytes, overlay, &answered)).await?;
            }
            anyhow::Ok(recorded.await?)
        };
        match tokio::join!(laid, restored) {
            (Err(error), Err(refusal)) if error.is::<inbox::Missed>() => Err(refusal.into()),
            (laid, restored) => laid.and(restored.map_err(Into::into)),
        }
    }

    async fn state(&self) -> Result<Option<VmState>, Error> {
        self.api.state().await
    }

    async fn pause(&self) -> Result<(), Error> {
        self.api.pause().await
    }

    async fn resume(&self) -> Result<(), Error> {
        self.api.resume().await
    }

    async fn close(&self) -> Result<(), Error> {
        self.api.delete().await
    }

    async fn plug_network(&self) -> Result<(), Error> {
        self.api.plug_network().await
    }

    async fn counters(&self) -> Result<DeviceCounters, Error> {
        self.api.counters().await
    }

    async fn save(&self, ram: Ram, outbox: Outbox) -> anyhow::Result<Saved> {
        if ram == Ram::Skip {
            outbox.reserve(MEMORY_FILE)?;
            self.api.snapshot_without_memory(Path::new(OUTBOX_DIR), self.release.dialect).await?;
        } else {
            self.api.snapshot(Path::new(OUTBOX_DIR)).await?;
        }
        // Upstream leaves out a zone that is shared with a named file. Cube has no such zone.
        let has_memory = ram == Ram::All || ram == Ram::AsBooted && self.is_cube();
        let release = self.release.clone();
        blocking(move || {
            let (config, state) = (outbox.read_json(CONFIG_FILE)?, outbox.read_json(STATE_FILE)?);
            Ok(Saved {
                release,
                config: if ram == Ram::AsBooted { config::for_clones(&config)? } else { config },
                state: if IS_ARM { arm::park_unused_queues(&state) } else { state },
                memory: has_memory.then(|| outbox.memory(&[MEMORY_FILE])),
            })
        })
        .await
    }

    async fn connect_to_agent(&self) -> io::Result<Channel> {
        let mut stream = peer::connect_as_owner(self.instance.path(config::VSOCK_SOCKET)).await?;
        vsock::dial(&mut stream).await?;
        let (from, to) = stream.into_split();
        Ok((Box::new(from), Box::new(to)))
    }

    fn has_console(&self) -> bool {
        !self.is_cube()
    }

    /// A reboot fails for want of the kernel's file, and a VMM exits cleanly when its guest does.
    async fn guest_ending(&self, log: &str, was_clean: bool) -> Option<&'static str> {
        if log.contains("VmReboot") {
            return Some("the guest panicked or rebooted");
        }
        was_clean.then_some(
            "the guest powered off (or, on cube-hypervisor, was reset by a panic or a reboot), or its VMM was told \
             to shut down",
        )
    }
}
