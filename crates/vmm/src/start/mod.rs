//! Starting a VMM. Every VMM process that torpor makes or takes over comes from a [`Starter`].
//!
//! The VMM's driver gives the command line, and the jail gives the [`Cell`] that confines it. `exec` makes the
//! process inside that cell, and the driver then takes it over as a [`Vmm`].

mod exec;
mod find;
mod trace;
mod vfork;

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
use fs_err as fs;
use futures_util::{FutureExt, future::BoxFuture};
use nix::{
    sys::{
        signal::{SIGKILL, kill},
        wait::waitpid,
    },
    unistd::Pid,
};
use torpor_common::{arch::IS_ARM, files};
use torpor_system::{
    error::{Code, Coded},
    process::{Exit, Process},
};

use self::exec::Launch;
pub use self::find::running_under;
use crate::{
    Blueprint, Deadlines, Dialect, Error, Kvm, Program, QemuSettings, Release, Source, Vmm, cloud,
    driver::Command,
    error::Reason,
    instance::Instance,
    jail::{Cell, Jail},
    log::Log,
    program::ON_ARM,
    qemu,
};

/// Where a VMM is to run.
pub struct Site<'a> {
    pub cell: &'a Cell,
    /// Its working directory, which is made afresh so that no stale socket is in its way.
    pub dir: PathBuf,
    /// The files outside that directory that it writes to.
    pub writable: Vec<PathBuf>,
    /// Symbolic links to make in that directory, with where each leads.
    pub links: Vec<(String, PathBuf)>,
}

/// A VMM that this starts is killed when dropped. No call yields once it has made a process, so a
/// cancelled caller cannot lose track of one.
#[derive(Clone)]
pub struct Starter {
    pub program: Program,
    pub qemu: QemuSettings,
    pub deadlines: Deadlines,
    pub jail: Arc<Jail>,
}

impl Starter {
    /// Runs the program for a moment, to find out what it is.
    pub async fn identify(&self, site: &Site<'_>) -> anyhow::Result<Release> {
        let release = match self.program.alias.is_none() && self.program.is_qemu(self.deadlines.call).await? {
            true if IS_ARM => return Err(Code::VmmUnavailable.error(ON_ARM)),
            true => {
                let accelerator = self.qemu.accelerator();
                qemu::identify(self.spawn(site, qemu::without_vm(accelerator))?, accelerator).await?
            }
            false => cloud::identify(self.spawn(site, cloud::without_vm())?).await?,
        };
        Ok(Release { name: self.program.alias.map_or(release.name, Into::into), ..release })
    }

    /// For [`Vmm::boot`].
    pub async fn to_boot(
        &self,
        site: &Site<'_>,
        release: &Release,
        blueprint: &Blueprint,
    ) -> anyhow::Result<Arc<Vmm>> {
        let command = match release.dialect {
            Dialect::Qemu => qemu::to_boot(release, blueprint)?,
            _ => cloud::to_boot(release, blueprint).await?,
        };
        Ok(drive(self.spawn(site, command)?, release))
    }

    /// For [`Vmm::restore`]. Its disks are not opened before `checked` has succeeded, which the caller
    /// awaits through the future that is given back. A VMM that can start meanwhile does.
    pub async fn to_restore<'a, T: Send + 'a>(
        &self,
        site: &Site<'_>,
        release: &Release,
        source: &Source,
        checked: impl Future<Output = anyhow::Result<T>> + Send + 'a,
    ) -> anyhow::Result<(Arc<Vmm>, BoxFuture<'a, anyhow::Result<T>>)> {
        if release.dialect == Dialect::Qemu {
            let checked = std::future::ready(Ok(checked.await?)).boxed();
            return Ok((drive(self.spawn(site, qemu::to_restore(release, source)?)?, release), checked));
        }
        match self.spawn(site, cloud::without_vm()) {
            Ok(instance) => Ok((drive(instance, release), checked.boxed())),
            Err(error) => checked.await.and(Err(error)),
        }
    }

    /// Takes over a VMM that an earlier daemon started in `dir`.
    pub fn adopt(&self, process: Process, dir: &Path, release: &Release) -> anyhow::Result<Arc<Vmm>> {
        let (log, dir) = (Log::of(process.pid())?, fs::File::open(dir)?);
        let instance = Instance::new(process, dir, log, self.deadlines, cloud::has_lost_a_write);
        instance.outlive_the_daemon();
        Ok(drive(instance, release))
    }

    /// Names the faults of the host that a VMM reports obscurely. `release` is known if it got that far.
    pub fn explain(error: anyhow::Error, release: Option<&Release>) -> anyhow::Error {
        if Coded::from(&error).code == Code::NoDiskSpace {
            return error;
        }
        let needs_kvm = release.is_some_and(|release| release.cost().is_none());
        let remedy = if matches!(
            error.downcast_ref(),
            Some(Error::Refused { reason: Reason::NoNestedState, .. })
        ) {
            "this host's KVM has no nested state, as under PVM, and Cloud Hypervisor v49 and later cannot snapshot \
             without it; use cube-hypervisor, --vmm qemu, or a host with hardware virtualisation"
                .to_owned()
        } else if let (true, Kvm::Unusable(kvm)) = (needs_kvm, Kvm::find()) {
            format!(
                "the VMM cannot run a VM, and KVM is not usable ({kvm}); enable it and join the kvm group, or \
                 emulate with --vmm qemu"
            )
        } else {
            "the VMM cannot boot and snapshot a VM".to_owned()
        };
        error.context(Code::VmmUnavailable.with(remedy))
    }

    fn spawn(&self, site: &Site<'_>, command: Command) -> anyhow::Result<Arc<Instance>> {
        spawn(&self.program, site, command, self.deadlines)
    }
}

/// Runs a program other than a VMM to its end, confined as a VMM is. Gives how it ended, and its last words.
pub async fn run_confined(
    site: &Site<'_>,
    program: PathBuf,
    arguments: Vec<OsString>,
    patience: Duration,
) -> anyhow::Result<(Exit, String)> {
    let (command, deadlines) =
        (Command { arguments, ..Command::default() }, Deadlines { call: patience, snapshot: patience });
    let instance = spawn(&Program::at(program), site, command, deadlines)?;
    if tokio::time::timeout(patience, instance.process.exited()).await.is_err() {
        instance.process.kill();
    }
    Ok((instance.exited().await, torpor_system::output::tame(&instance.last_words())))
}

fn spawn(
    program: &Program,
    Site { cell, dir, writable, links }: &Site,
    command: Command,
    deadlines: Deadlines,
) -> anyhow::Result<Arc<Instance>> {
    tokio::task::block_in_place(|| {
        let path = program.locate()?;
        files::remove(dir)?;
        cell.create_dir(dir)?;
        command.files.iter().try_for_each(|(name, contents)| fs::write(dir.join(name), contents))?;
        links.iter().try_for_each(|(name, to)| fs::os::unix::fs::symlink(to, dir.join(name)))?;
        let (dir, (reader, log)) = (fs::File::open(dir)?, Log::create()?);
        let arguments = [program.leading_arguments.clone(), command.arguments].concat();
        let only_reads = command.only_reads.as_deref();
        let launch = Launch { program: &path, arguments, dir: &dir, log: &log, writable, only_reads };
        let pid = cell
            .confinement()
            .and_then(|confinement| launch.spawn(&confinement))
            .with_context(|| Code::VmmUnavailable.with(format!("cannot start {}", path.display())))?;
        match Process::open(pid) {
            Ok(process) => Ok(Instance::new(process, dir, Some(reader), deadlines, cloud::has_lost_a_write)),
            Err(error) => {
                let child = Pid::from_raw(pid);
                let _ = kill(child, SIGKILL).and_then(|()| waitpid(child, None));
                Err(error).context("cannot watch the VMM")
            }
        }
    })
}

fn drive(instance: Arc<Instance>, release: &Release) -> Arc<Vmm> {
    Arc::new(match release.dialect {
        Dialect::Qemu => qemu::drive(instance, release),
        _ => cloud::drive(instance, release),
    })
}
