//! Keeping what a VM was booted with, so that its disk can be booted again.

use std::{
    io::{self, Read},
    path::Path,
};

use anyhow::Context;
use fs_err as fs;
use serde::{Deserialize, Serialize};
use torpor_protocol::Env;
use torpor_snapshot::{Part, VmDir};
use torpor_system::error::Code;

use super::{Defaults, Payload, Setup, Template, initramfs};

const NAMES: [&str; 3] = ["boot.json", "kernel", "initramfs"];

#[derive(Serialize, Deserialize)]
struct Settings {
    format: u32,
    cmdline: String,
    /// The image's, which the agent holds only in RAM.
    env: Env,
    #[serde(default)]
    entrypoint: Vec<String>,
    #[serde(default)]
    cmd: Vec<String>,
    #[serde(default)]
    setup: Option<Setup>,
}

impl Payload {
    /// Puts it where a new template is to find it.
    pub fn keep(&self, vm_dir: &VmDir) -> io::Result<()> {
        let settings = Settings {
            format: 1,
            cmdline: self.cmdline.clone(),
            env: self.defaults.env.clone(),
            entrypoint: self.entrypoint.clone(),
            cmd: self.cmd.clone(),
            setup: self.setup.clone(),
        };
        let parts =
            [&serde_json::to_vec(&settings)?, &self.kernel, self.initramfs.as_deref().unwrap_or_default()];
        let mut archive = tar::Builder::new(fs::File::create_new(vm_dir.new_boot())?);
        for (name, bytes) in NAMES.into_iter().zip(parts) {
            let mut header = tar::Header::new_gnu();
            header.set_size(bytes.len() as u64);
            header.set_mode(0o644);
            archive.append_data(&mut header, name, bytes)?;
        }
        archive.finish()
    }

    /// It has `guest_agent` in place of the one that was kept. Without that, it is not for booting.
    pub fn kept_in(path: &Path, guest_agent: Option<&Path>) -> anyhow::Result<Self> {
        let read = || {
            let (mut archive, mut parts) =
                (tar::Archive::new(fs::File::open(path)?), NAMES.map(|_| Vec::new()));
            for (entry, part) in archive.entries()?.raw(true).zip(&mut parts) {
                entry?.read_to_end(part)?;
            }
            let [settings, kernel, initramfs] = parts;
            let Settings { format, cmdline, env, entrypoint, cmd, setup } =
                serde_json::from_slice(&settings)?;
            anyhow::ensure!(format == 1, "it has format {format}; upgrade torpor");
            let initramfs = guest_agent
                .filter(|_| !initramfs.is_empty())
                .map(|agent| initramfs::renew(&initramfs, agent))
                .transpose()?;
            let defaults = Defaults { env, ..Defaults::default() };
            Ok(Self {
                kernel,
                initramfs,
                cmdline,
                agent: true,
                defaults,
                entrypoint,
                cmd,
                setup,
                ..Self::default()
            })
        };
        read().context("cannot read the kernel that it was booted with")
    }
}

impl Template {
    /// As [`Payload::kept_in`]. This blocks.
    pub fn payload(&self, guest_agent: Option<&Path>) -> anyhow::Result<Payload> {
        let no_kernel =
            Code::NotSupported.with("it kept no kernel, so it cannot be booted again; rebuild it");
        Payload::kept_in(&self.checkpoint()?.file(Part::Boot).context(no_kernel)?, guest_agent)
    }
}
