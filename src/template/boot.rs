//! Booting a template's VM once, and saving it.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use anyhow::Context;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncReadExt;
use torpor_snapshot::{Captured, Checkpoint, Facts, Part, Purpose};
use torpor_system::{
    error::{Code, blame_full_disk},
    fault,
    id::Id,
    size::Size,
};
use torpor_vmm::{Blueprint, Vmm, net::Network};

use super::{Defaults, Progress, Shape, VmProfile, repair::repair, setup};
use crate::{
    binaries::Binaries,
    guest::{Endpoint, Greeting, Introduction},
};

#[derive(Default)]
pub struct Payload {
    pub kernel: Vec<u8>,
    pub initramfs: Option<Vec<u8>>,
    pub cmdline: String,
    /// With an agent, the boot is over when it answers. Without, after `boot_wait`.
    pub agent: bool,
    pub boot_wait: Duration,
    pub defaults: Defaults,
    /// The image's. They are only kept, for a build that starts from the template.
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    /// Unset if it is not to be done, or if an earlier release kept no record of it.
    pub setup: Option<Setup>,
    /// Set if a guest has been on the disk before.
    pub used: Option<Used>,
    pub network: Network,
    pub root_key: Option<String>,
    /// What the build leaves out.
    pub notes: Vec<String>,
}

/// What is done in a guest once it has booted.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Setup {
    /// Whether the kernel's modules lack the indexes that kmod reads.
    pub indexes_modules: bool,
    pub commands: Vec<String>,
    /// Whether to start the kernels for code cells after those.
    pub starts_kernels: bool,
}

/// A disk that must be mended before it is booted.
#[derive(Clone, Copy)]
pub struct Used {
    /// Whether it is now larger than its file system.
    pub has_grown: bool,
}

impl Payload {
    /// The set-up is not done again, since its files are on that disk.
    pub fn on_used_disk(self, used: Used) -> Self {
        Self { setup: None, used: Some(used), ..self }
    }
}

/// What is known once a guest has booted.
pub struct Booted {
    /// Less what its agent keeps by itself.
    pub defaults: Defaults,
    greeting: Greeting,
    cpu_features: Vec<String>,
    has_e2b_user: bool,
}

impl Booted {
    /// Adds what the boot has shown to the profile of the guest.
    pub fn describe(&self, profile: VmProfile) -> VmProfile {
        let (abilities, savings) = (self.greeting.abilities.clone(), self.greeting.savings);
        let cpu_features = self.cpu_features.join(" ").into();
        VmProfile { abilities, savings, cpu_features, has_e2b_user: self.has_e2b_user, ..profile }
    }
}

/// Boots the disks of a checkpoint that has no guest yet, and gives a checkpoint of that guest. It is not stored.
pub async fn boot(
    binaries: &Binaries,
    disks: Checkpoint,
    shape: Shape,
    payload: Payload,
    patience: Duration,
    progress: &Progress,
) -> anyhow::Result<(Checkpoint, Booted)> {
    let proven = binaries.proven().await?;
    let vm_dir = disks.dir.clone();
    if vm_dir.raw_disk().exists() && !proven.vmm.drains_disks() {
        return Err(Code::VmmUnavailable.error(format!(
            "{} may lose a write to a disk at a pause; a template with a root needs v53 or later",
            proven.vmm
        )));
    }
    let mut cell = binaries.starter.jail.cell(Id::random().as_str(), shape.vcpus, shape.memory);
    // The stand-in's disk is no file system.
    if let Some(used) = payload.used.filter(|_| binaries.caveat().is_none()) {
        repair(&cell, &vm_dir, used, patience).await?;
    }
    let is_template = payload.setup.is_some();
    let Setup { indexes_modules, commands, starts_kernels } = payload.setup.unwrap_or_default();
    let network = payload.network == Network::Outbound;
    if network {
        cell.wire(payload.network).await?;
    }
    let root_size = disks.file(Part::Root).map(fs_err::metadata).transpose()?.map(|found| Size(found.len()));
    let mut blueprint = Blueprint {
        vcpus: shape.vcpus,
        memory: shape.memory,
        kernel: payload.kernel.into(),
        initramfs: payload.initramfs.map(Into::into),
        cmdline: payload.cmdline,
        // The guest keeps 64 bytes for each page that it can map, and must be able to spare them.
        mapped_root: root_size.filter(|root| proven.vmm.maps_roots() && root.0 / 64 <= shape.memory.0 / 4),
        agent: payload.agent,
        network,
        core_scheduling: binaries.starter.jail.core_scheduling(),
        ..Blueprint::default()
    };
    progress("booting");
    let site = disks.prepare_boot(&cell, &mut blueprint)?;
    let vmm = binaries.starter.to_boot(&site, &proven.vmm, &blueprint).await?;
    let saved = async {
        vmm.boot(&blueprint).await.context(Code::VmmFailed.with("cannot boot the kernel"))?;
        fault::step("template.booted")?;

        let (nonces, greeting) =
            await_guest(&vmm, payload.agent, network, payload.boot_wait, patience).await?;
        let (guest, mut defaults) = (Endpoint::new(vmm.clone(), patience), payload.defaults);
        if !defaults.env.is_empty() {
            guest.set_image_env(std::mem::take(&mut defaults.env)).await?;
        }
        // Only a real guest's agent reports savings. The stand-in's commands run on the host.
        let is_real = greeting.savings.is_some();
        if indexes_modules && is_real {
            progress("indexing the kernel's modules");
            let index = "[ ! -x /sbin/depmod ] || /sbin/depmod || :".into();
            setup::run(&guest, index, &Defaults::default(), patience).await?;
        }
        for command in commands {
            progress(&format!("running {command:.60?}"));
            setup::run(&guest, command, &defaults, patience).await?;
        }
        if starts_kernels {
            progress("starting the kernels for code cells");
            setup::start_kernels(&guest, &defaults, patience).await?;
        }
        if is_real && is_template {
            setup::warm_caches(&guest, patience).await;
        }
        let has_e2b_user = is_real && defaults.user.is_none() && setup::has_e2b_user(&guest).await;
        progress("saving the snapshot");
        let flushed = if payload.agent { Some(guest.flush(&greeting.abilities).await?) } else { None };
        let facts = Facts { nonces, is_flushed: flushed.is_some(), ..Facts::default() };
        vmm.pause().await?;
        let Captured { checkpoint, .. } =
            torpor_snapshot::capture(&vmm, &proven, disks, shape.memory, Purpose::Template, facts).await?;
        // The stand-in runs no guest.
        let cpu_features = if binaries.caveat().is_none() { proven.vmm.cpu_features() } else { Vec::new() };
        Ok((checkpoint, Booted { defaults, greeting, cpu_features, has_e2b_user }))
    };
    let saved = tokio::select! {
        saved = saved => saved,
        () = vmm.blocked_on_disk() => Err(Code::NoDiskSpace.error("the host's disk is full, or has failed a write")),
    };
    vmm.stop().await;
    // While it boots, the guest's RAM is a file.
    saved.map_err(|error| blame_full_disk(error, vm_dir.dir()))
}

/// Gives the nonces that the guest was left with, and what its agent said.
async fn await_guest(
    vmm: &Arc<Vmm>,
    agent: bool,
    network: bool,
    wait: Duration,
    patience: Duration,
) -> anyhow::Result<(Vec<String>, Greeting)> {
    let ready = async {
        if !agent {
            return match tokio::time::timeout(wait, vmm.exited()).await {
                Ok(how) => Err(anyhow::Error::msg(how)),
                Err(_) => Ok(Default::default()),
            };
        }
        let nonce = Id::random().to_string();
        let greeting = Endpoint::new(vmm.clone(), patience)
            .handshake(Introduction { nonce: &nonce, network, ..Introduction::default() })
            .await?;
        Ok((vec![nonce], greeting))
    };
    let mut console = VecDeque::new();
    let outcome = tokio::select! {
        biased;
        never = keep_last_words(vmm, &mut console) => match never {},
        outcome = ready => outcome,
    };
    outcome.with_context(|| {
        let console = String::from_utf8_lossy(console.make_contiguous());
        // The agent's own complaint is followed by a long kernel panic.
        let complaint =
            console.lines().find(|line| line.contains("torpor-guest:") || line.contains("Kernel panic"));
        let words =
            complaint.or(console.lines().last()).map(|line| format!(" (its console says {:?})", line.trim()));
        Code::GuestFailed.with(format!("the guest did not boot{}", words.unwrap_or_default()))
    })
}

async fn keep_last_words(vmm: &Vmm, kept: &mut VecDeque<u8>) -> std::convert::Infallible {
    if let Ok(mut console) = vmm.connect_to_console().await {
        let mut buffer = vec![0; 4096];
        while let Ok(count @ 1..) = console.read(&mut buffer).await {
            kept.extend(&buffer[..count]);
            kept.drain(..kept.len().saturating_sub(16 << 10));
        }
    }
    std::future::pending().await
}
