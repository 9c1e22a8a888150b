//! A VMM's binary, and whether this host can accelerate it.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use torpor_common::arch::IS_ARM;
use torpor_system::error::Code;

use super::Dialect;

/// What the stand-in is called, in either dialect.
pub const STAND_IN: &str = "stand-in";
const QEMU: &str = "qemu-system-x86_64";
/// Where RHEL and its relatives keep it.
const QEMU_KVM: &str = "/usr/libexec/qemu-kvm";
pub(super) const ON_ARM: &str = "on arm64 torpor does not drive QEMU, so install Cloud Hypervisor, name it with \
    --vmm PATH, or try torpor on its stand-in with --vmm sim";

/// How to start a VMM.
#[derive(Clone, Debug)]
pub struct Program {
    /// A path, or a name to look up on PATH at each use.
    pub path: PathBuf,
    pub leading_arguments: Vec<OsString>,
    /// What to call it, where that is not the name of its dialect.
    pub alias: Option<&'static str>,
    pub caveat: Option<&'static str>,
}

impl Program {
    /// `qemu` stands for the one that runs this host's kind of guest.
    pub fn at(path: PathBuf) -> Self {
        let path = if path == Path::new(Dialect::Qemu.name()) { QEMU.into() } else { path };
        Self { path, leading_arguments: Vec::new(), alias: None, caveat: None }
    }

    /// The VMM that is used unless another is named.
    pub fn preferred() -> Self {
        let named = std::env::var_os("CLOUD_HYPERVISOR").filter(|path| !path.is_empty());
        Self::at(named.unwrap_or(Dialect::CloudHypervisor.name().into()).into())
    }

    /// The VMM that runs real guests on any machine.
    pub fn portable() -> Self {
        Self::at(QEMU.into())
    }

    pub fn locate(&self) -> anyhow::Result<PathBuf> {
        let remedy = match self.path == Path::new(QEMU) {
            _ if IS_ARM => ON_ARM,
            true => "install the package qemu-system-x86 or qemu-kvm, or name the program with --vmm PATH",
            false => {
                "install Cloud Hypervisor, name it with --vmm PATH, use QEMU with --vmm qemu, or try torpor on \
                 its stand-in with --vmm sim"
            }
        };
        let elsewhere =
            |missing| if self.path == Path::new(QEMU) { which::which(QEMU_KVM) } else { Err(missing) };
        let found = which::which(&self.path).or_else(elsewhere).map_err(|_| {
            Code::VmmUnavailable
                .error(format!("cannot find the VMM {:?}, or it is not executable; {remedy}", self.path))
        })?;
        Ok(std::path::absolute(found)?)
    }

    /// The two families share no argument but this one. A program that does not answer it is left to
    /// fail as a Cloud Hypervisor, which says more.
    pub(super) async fn is_qemu(&self, patience: Duration) -> anyhow::Result<bool> {
        let mut command = tokio::process::Command::new(self.locate()?);
        command.args(&self.leading_arguments).arg("--version").stdin(Stdio::null()).kill_on_drop(true);
        let output = tokio::time::timeout(patience, command.output()).await;
        Ok(matches!(output, Ok(Ok(output)) if output.stdout.starts_with(b"QEMU emulator")))
    }
}

/// What this host's KVM is good for.
#[derive(Debug)]
pub enum Kvm {
    Usable,
    /// PVM offers `/dev/kvm`, but emulates a guest's kernel mode, and stock Linux does not finish booting.
    Pvm,
    Unusable(std::io::Error),
}

impl Kvm {
    pub fn find() -> Self {
        match std::fs::File::options().read(true).write(true).open("/dev/kvm") {
            Err(error) => Self::Unusable(error),
            Ok(_) if Path::new("/sys/module/kvm_pvm").exists() => Self::Pvm,
            Ok(_) => Self::Usable,
        }
    }

    pub fn opens() -> bool {
        !matches!(Self::find(), Self::Unusable(_))
    }

    /// Why Linux does not boot on it, if it does not.
    pub fn obstacle(&self) -> Option<String> {
        match self {
            Self::Usable => None,
            Self::Pvm => Some("this is a PVM host, where a stock Linux guest does not finish booting".into()),
            Self::Unusable(error) => {
                Some(format!("cannot open /dev/kvm: {error}; enable virtualisation, and join the kvm group"))
            }
        }
    }
}
