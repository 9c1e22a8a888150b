//! What a template is built from.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Context;
use fs_err as fs;
use torpor_common::arch::IS_ARM;
use torpor_snapshot::VmDir;
use torpor_system::{error::Code, size::Size};
use torpor_vmm::net::Network;

use super::{
    Payload, Progress, Shape, Store, VmProfile, check_name, initramfs,
    modules::{self, Modules},
    root::{Made, Maker, Source},
};
use crate::template::ext4;

/// `panic=-1` reboots at once, and with the kernel's file gone a reboot ends the VMM. A pause is no lockup, and
/// no fault of the clock. The last three make a freed page zeros again, as it is in the base, and keep a small write
/// from touching 2 MiB.
const CMDLINE: &str =
    "quiet panic=-1 cryptomgr.notests nowatchdog init_on_free=1 init_on_alloc=0 transparent_hugepage=madvise";
const FOR_THIS_CPU: &str = if IS_ARM { "console=ttyAMA0" } else { "console=ttyS0 reboot=k tsc=nowatchdog" };

const ENTRY_POINT_LOG: &str = "/tmp/entrypoint.log";

/// Paths are on the daemon's host.
#[derive(Clone, Debug)]
pub struct Recipe {
    pub name: String,
    pub kernel: PathBuf,
    pub root: Option<PathBuf>,
    pub image: Option<PathBuf>,
    pub tag: Option<String>,
    pub entrypoint: bool,
    pub setup: Vec<String>,
    pub code_kernels: bool,
    pub network: Network,
    pub modules: Option<PathBuf>,
    pub initramfs: Option<PathBuf>,
    pub cmdline: Option<String>,
    pub vcpus: u8,
    pub memory: Size,
    pub disk: Size,
    pub boot_wait_s: f64,
    pub replace: bool,
}

impl Recipe {
    /// Refuses what cannot work, before anything is written.
    pub fn check(&self) -> anyhow::Result<VmProfile> {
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
        require(!self.entrypoint || self.image.is_some(), "an entry point needs an image")?;
        require(
            self.image.as_ref().is_none_or(|image| image.is_absolute()),
            "image must be an absolute path; `torpor template build` pulls one that is given by name",
        )?;
        require(!agent || self.initramfs.is_none(), "an initramfs is for a bare kernel, with no root")?;
        require(agent || self.setup.is_empty(), "set-up commands need a root or an image")?;
        require(agent || !self.code_kernels, "kernels for code cells need a root or an image")?;
        for (what, path, is_right) in [
            ("kernel", Some(&self.kernel), Path::is_file as fn(&Path) -> bool),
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
        Ok(VmProfile { shape, agent, network: self.network, ..VmProfile::default() })
    }

    /// Writes the disks into `vm_dir`, and gathers what to boot them with.
    pub fn lay_out(
        &self,
        vm_dir: &VmDir,
        guest_agent: &Path,
        store: &Store,
        progress: &Progress,
    ) -> anyhow::Result<Payload> {
        let extra = self.cmdline.clone().unwrap_or_default();
        let mut payload =
            Payload { kernel: fs::read(&self.kernel)?, network: self.network, ..Payload::default() };
        let Some(root) = self.root.as_ref().or(self.image.as_ref()) else {
            payload.initramfs = self.initramfs.as_ref().map(fs::read).transpose()?;
            return Ok(Payload {
                cmdline: extra,
                boot_wait: Duration::from_secs_f64(self.boot_wait_s),
                ..payload
            });
        };
        progress("packing the guest agent");
        let modules =
            self.modules.clone().or(modules::beside(&self.kernel)).map(Modules::list).transpose()?;
        let for_boot = modules.as_ref().map(Modules::for_boot).transpose()?;
        payload.initramfs = Some(initramfs::pack(guest_agent, &for_boot.unwrap_or_default())?);
        let source = if self.image.is_some() {
            Source::Container(root, self.tag.as_deref())
        } else {
            Source::Files(root)
        };
        let Made { defaults, entry_point, key, mut notes } =
            Maker { vm_dir, modules: modules.as_ref(), store, progress }.make(source)?;
        progress("formatting the disk");
        ext4::make_writable(&vm_dir.raw_disk(), self.disk)?;

        let mut setup = Vec::new();
        match (shlex::try_join(entry_point.iter().map(String::as_str))?, self.entrypoint) {
            (words, true) if words.is_empty() => {
                return Err(Code::BadRequest.error("the image has no entry point"));
            }
            (words, true) => setup.push(format!(
                "set -- {words}; command -v \"$1\" >/dev/null || {{ echo \"there is no $1\"; exit 127; }}; \
                 (exec \"$@\") >{ENTRY_POINT_LOG} 2>&1 &"
            )),
            (words, false) if words.is_empty() => {}
            (words, false) => {
                notes.push(format!("left out the image's entry point, {words:.200?}; --entrypoint runs it"))
            }
        }
        setup.extend(self.setup.clone());
        Ok(Payload {
            cmdline: format!("{FOR_THIS_CPU} {CMDLINE} {extra}"),
            agent: true,
            indexes_modules: modules.is_some_and(|modules| !modules.are_indexed()),
            defaults,
            setup,
            starts_kernels: self.code_kernels,
            root_key: key,
            notes,
            ..payload
        })
    }
}
