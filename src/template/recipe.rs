//! What a template is built from.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Context;
use fs_err as fs;
use torpor_common::arch::IS_ARM;
use torpor_snapshot::VmDir;
use torpor_system::error::Code;
use torpor_vmm::net::Network;

use super::{
    Allowance, Payload, Progress, Setup, Sizing, Store, VmProfile, initramfs,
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

pub const ENTRY_POINT_LOG: &str = "/tmp/entrypoint.log";

/// Paths are on the daemon's host.
#[derive(Clone, Default)]
pub struct Recipe {
    pub name: String,
    pub kernel: PathBuf,
    pub root: Option<PathBuf>,
    pub image: Option<PathBuf>,
    pub tag: Option<String>,
    pub startup: Startup,
    pub modules: Option<PathBuf>,
    pub initramfs: Option<PathBuf>,
    pub cmdline: Option<String>,
    pub sizing: Sizing,
    pub boot_wait_s: f64,
    pub replace: bool,
    pub allowance: Allowance,
}

/// What runs in a template before it is saved.
#[derive(Clone, Default, serde::Serialize)]
pub struct Startup {
    pub network: Network,
    /// Whether the image's entry point is started first.
    pub entrypoint: bool,
    pub setup: Vec<String>,
    pub code_kernels: bool,
}

impl Startup {
    pub fn apply(&self, mut payload: Payload, indexes_modules: bool) -> anyhow::Result<Payload> {
        let words = payload
            .entrypoint
            .iter()
            .chain(&payload.cmd)
            .map(String::as_str)
            .skip_while(|word| word.is_empty());
        let mut commands = Vec::new();
        match (shlex::try_join(words)?, self.entrypoint) {
            (words, true) if words.is_empty() => {
                return Err(Code::BadRequest.error("the image has no entry point"));
            }
            (words, true) => commands.push(format!(
                "set -- {words}; command -v \"$1\" >/dev/null || {{ echo \"there is no $1\"; exit 127; }}; \
                 (exec \"$@\") >{ENTRY_POINT_LOG} 2>&1 &"
            )),
            (words, false) if words.is_empty() => {}
            (words, false) => payload
                .notes
                .push(format!("left out the image's entry point, {words:.200?}; --entrypoint runs it")),
        }
        commands.extend(self.setup.clone());
        let setup = Setup { indexes_modules, commands, starts_kernels: self.code_kernels };
        Ok(Payload { setup: Some(setup), network: self.network, ..payload })
    }
}

impl Recipe {
    /// Refuses what cannot work, before anything is written.
    pub fn check(&self) -> anyhow::Result<VmProfile> {
        let require =
            |holds: bool, message: &str| if holds { Ok(()) } else { Err(Code::BadRequest.error(message)) };
        self.sizing.check()?;
        require((0.0..=3600.0).contains(&self.boot_wait_s), "boot_wait_s must be from 0 to 3600")?;
        let agent = self.root.is_some() || self.image.is_some();
        require(self.root.is_none() || self.image.is_none(), "give a root or an image, not both")?;
        require(self.tag.is_none() || self.image.is_some(), "a tag needs an image")?;
        require(!self.startup.entrypoint || self.image.is_some(), "an entry point needs an image")?;
        require(
            self.image.as_ref().is_none_or(|image| image.is_absolute()),
            "image must be an absolute path; `torpor template build` pulls one that is given by name",
        )?;
        require(!agent || self.initramfs.is_none(), "an initramfs is for a bare kernel, with no root")?;
        require(agent || self.startup.setup.is_empty(), "set-up commands need a root or an image")?;
        require(agent || !self.startup.code_kernels, "kernels for code cells need a root or an image")?;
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
        Ok(VmProfile {
            shape: self.sizing.shape(),
            agent,
            network: self.startup.network,
            ..VmProfile::default()
        })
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
            Payload { kernel: fs::read(&self.kernel)?, network: self.startup.network, ..Payload::default() };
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
        let Made { defaults, entrypoint, cmd, key, notes } =
            Maker { vm_dir, modules: modules.as_ref(), store, progress, allowance: &self.allowance }
                .make(source)?;
        progress("formatting the disk");
        ext4::make_disk(vm_dir, self.sizing.disk())?;

        let cmdline = format!("{FOR_THIS_CPU} {CMDLINE} {extra}");
        let payload =
            Payload { cmdline, agent: true, defaults, entrypoint, cmd, root_key: key, notes, ..payload };
        self.startup.apply(payload, modules.is_some_and(|modules| !modules.are_indexed()))
    }
}
