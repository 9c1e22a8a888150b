//! What a template is built from.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Context;
use fs_err as fs;
use serde::{Deserialize, Serialize};

use super::{Debian, Payload, Progress, Shape, Traits, check_name, disks, initramfs, modules};
use crate::{
    host::{error::Code, size::Size},
    net::Network,
    snapshot::Image,
};

/// `panic=-1` reboots at once, and with the kernel's file gone a reboot ends the VMM.
const CMDLINE: &str = "console=ttyS0 quiet panic=-1 reboot=k cryptomgr.notests";

/// Paths are on the daemon's host.
#[derive(Clone, Debug, Serialize, Deserialize, clap::Args, utoipa::ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = TemplateRequest)]
pub struct Recipe {
    /// The template's name; `default` is the one that `create` uses unless told otherwise
    #[arg(default_value_t = name())]
    #[serde(default = "name")]
    pub name: String,
    /// A Linux bzImage or vmlinux, or any other kernel that the VMM boots. The command line has a
    /// default: Debian's cloud kernel, with a small Debian for the root unless one is named
    #[arg(long, value_name = "FILE", value_parser = absolute)]
    #[serde(deserialize_with = "Option::deserialize")]
    #[schema(value_type = String)]
    pub kernel: Option<PathBuf>,
    /// The root file system: a directory, or a tar archive that may be compressed. A kernel with neither
    /// this nor an image is bare, and has no exec
    #[arg(long, alias = "rootfs", value_name = "PATH", value_parser = absolute)]
    #[schema(value_type = Option<String>)]
    pub root: Option<PathBuf>,
    /// A container image for the root: an OCI layout or a `docker save` archive. Commands get its
    /// environment, user and working directory
    #[arg(long, value_name = "PATH", value_parser = absolute)]
    #[schema(value_type = Option<String>)]
    pub image: Option<PathBuf>,
    /// Which image, where there are several
    #[arg(long)]
    pub tag: Option<String>,
    /// Shell text to run before the snapshot; repeat it for several. What it leaves in the
    /// background is running in every sandbox
    #[arg(long, value_name = "COMMAND")]
    #[serde(default)]
    pub setup: Vec<String>,
    /// What set-up commands can reach, and its sandboxes unless they choose otherwise
    #[arg(long, value_enum, default_value_t)]
    #[serde(default)]
    pub network: Network,
    /// The kernel's modules [default: ../lib/modules/VERSION from a kernel named vmlinuz-VERSION]
    #[arg(long, value_name = "DIR", value_parser = absolute)]
    #[schema(value_type = Option<String>)]
    pub modules: Option<PathBuf>,
    /// An initramfs for a bare kernel
    #[arg(long, value_name = "FILE", value_parser = absolute)]
    #[schema(value_type = Option<String>)]
    pub initramfs: Option<PathBuf>,
    /// More words for the kernel's command line
    #[arg(long, value_name = "TEXT")]
    pub cmdline: Option<String>,
    /// Virtual CPUs
    #[arg(long, alias = "cpus", default_value_t = vcpus())]
    #[serde(default = "vcpus")]
    pub vcpus: u8,
    /// Guest RAM, in whole MiB
    #[arg(long, value_name = "SIZE", default_value_t = memory())]
    #[serde(default = "memory")]
    pub memory: Size,
    /// The size of each sandbox's sparse writable disk
    #[arg(long, value_name = "SIZE", default_value_t = disk())]
    #[serde(default = "disk")]
    pub disk: Size,
    /// How long a bare kernel runs before its snapshot, in seconds
    #[arg(long = "boot-wait", value_name = "SECONDS", default_value_t = boot_wait_s())]
    #[serde(default = "boot_wait_s")]
    pub boot_wait_s: f64,
    /// Replace a template of the same name. Its sandboxes are not affected
    #[arg(long)]
    #[serde(default)]
    pub replace: bool,
}

fn name() -> String {
    "default".into()
}

fn vcpus() -> u8 {
    1
}

fn memory() -> Size {
    Size::mib(512)
}

fn disk() -> Size {
    Size::gib(4)
}

fn boot_wait_s() -> f64 {
    1.0
}

fn absolute(path: &str) -> std::io::Result<PathBuf> {
    std::path::absolute(path)
}

impl Recipe {
    fn kernel(&self) -> anyhow::Result<&PathBuf> {
        self.kernel
            .as_ref()
            .context(Code::BadRequest.with("kernel must be a path; `torpor template fetch` gives one"))
    }

    /// Takes the kernel from `debian`, and the root too unless the recipe has its own.
    pub fn complete(&mut self, debian: Debian) {
        self.kernel = Some(debian.kernel);
        if self.root.is_none() && self.image.is_none() && self.initramfs.is_none() {
            self.root = Some(debian.root);
        }
    }

    /// Refuses what cannot work, before anything is written.
    pub fn check(&self) -> anyhow::Result<Traits> {
        check_name(&self.name)?;
        let require =
            |holds: bool, message: &str| if holds { Ok(()) } else { Err(Code::BadRequest.error(message)) };
        require(self.vcpus > 0, "vcpus must be at least 1")?;
        require(
            (Size::mib(32)..=Size::gib(4096)).contains(&self.memory) && self.memory.0.is_multiple_of(1 << 20),
            "memory must be a whole number of MiB, from 32M to 4T",
        )?;
        require((Size::mib(16)..=Size::gib(8192)).contains(&self.disk), "disk must be from 16M to 8T")?;
        require((0.0..=3600.0).contains(&self.boot_wait_s), "boot_wait_s must be from 0 to 3600")?;
        let agent = self.root.is_some() || self.image.is_some();
        require(self.root.is_none() || self.image.is_none(), "give a root or an image, not both")?;
        require(self.tag.is_none() || self.image.is_some(), "a tag needs an image")?;
        require(!agent || self.initramfs.is_none(), "an initramfs is for a bare kernel, with no root")?;
        require(agent || self.setup.is_empty(), "set-up commands need a root or an image")?;
        for (what, path, is_right) in [
            ("kernel", Some(self.kernel()?), Path::is_file as fn(&Path) -> bool),
            ("initramfs", self.initramfs.as_ref(), Path::is_file),
            ("root", self.root.as_ref(), |path| path.is_file() || path.is_dir()),
            ("image", self.image.as_ref(), |path| path.is_file() || path.is_dir()),
            ("modules", self.modules.as_ref(), Path::is_dir),
        ] {
            let Some(path) = path else { continue };
            require(path.is_absolute(), &format!("{what} must be an absolute path"))?;
            fs::metadata(path).with_context(|| Code::BadRequest.with(format!("cannot read the {what}")))?;
            require(is_right(path), &format!("{what} {} is the wrong kind of file", path.display()))?;
        }
        let shape = Shape { vcpus: self.vcpus, memory: self.memory };
        Ok(Traits { shape, agent, network: self.network, ..Traits::default() })
    }

    /// Writes the disks into `image`, and gathers what to boot them with.
    pub fn lay_out(&self, image: &Image, guest_agent: &Path, progress: &Progress) -> anyhow::Result<Payload> {
        let extra = self.cmdline.clone().unwrap_or_default();
        let mut payload =
            Payload { kernel: fs::read(self.kernel()?)?, network: self.network, ..Payload::default() };
        let Some(root) = self.root.as_ref().or(self.image.as_ref()) else {
            payload.initramfs = self.initramfs.as_ref().map(fs::read).transpose()?;
            return Ok(Payload {
                cmdline: extra,
                boot_wait: Duration::from_secs_f64(self.boot_wait_s),
                ..payload
            });
        };
        progress("packing the guest agent");
        let modules = match self.modules.clone().or(modules::beside(self.kernel()?)) {
            Some(dir) => modules::in_load_order(&dir)?,
            None => Vec::new(),
        };
        payload.initramfs = Some(initramfs::pack(guest_agent, &modules)?);
        if self.image.is_some() {
            payload.defaults = disks::make_root_from_container(root, self.tag.as_deref(), image, progress)?;
        } else {
            disks::make_root(root, image, progress)?;
        }
        progress("formatting the disk");
        disks::make_writable(&image.disk(), self.disk)?;
        Ok(Payload {
            cmdline: format!("{CMDLINE} {extra}"),
            agent: true,
            setup: self.setup.clone(),
            ..payload
        })
    }
}
