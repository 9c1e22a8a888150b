//! Starting a confined VMM, of whichever kind the daemon serves with.

use std::{path::Path, sync::Arc};

use futures_util::{FutureExt, future::BoxFuture};
use torpor_common::arch::IS_ARM;
use torpor_system::{
    error::{Code, Coded},
    process::Process,
};

use super::{
    Blueprint, Deadlines, Dialect, Error, Kvm, Program, QemuSettings, Release, Site, Source, Vmm, cloud,
    error::Reason,
    instance::{Command, Instance},
    qemu,
};
use crate::jail::Jail;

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
            true if IS_ARM => return Err(Code::VmmUnavailable.error(super::program::ON_ARM)),
            true => qemu::identify(self, site).await?,
            false => cloud::identify(self, site).await?,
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
        Ok(Arc::new(match release.dialect {
            Dialect::Qemu => qemu::to_boot(self, site, release, blueprint)?,
            _ => cloud::to_boot(self, site, release, blueprint).await?,
        }))
    }

    /// For [`Vmm::restore`]. The snapshot is not read before `checked` has succeeded, which the caller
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
            return Ok((qemu::to_restore(self, site, release, source)?.into(), checked));
        }
        match cloud::to_restore(self, site, release) {
            Ok(vmm) => Ok((vmm.into(), checked.boxed())),
            Err(error) => checked.await.and(Err(error)),
        }
    }

    /// Takes over a VMM that an earlier daemon started in `dir`.
    pub fn adopt(&self, process: Process, dir: &Path, release: &Release) -> anyhow::Result<Arc<Vmm>> {
        let instance = Instance::adopt(process, dir, self.deadlines)?;
        Ok(Arc::new(match release.dialect {
            Dialect::Qemu => qemu::drive(instance, release),
            _ => cloud::drive(instance, release),
        }))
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

    pub(super) fn spawn(&self, site: &Site<'_>, command: Command) -> anyhow::Result<Arc<Instance>> {
        Instance::spawn(&self.program, site, command, self.deadlines)
    }
}
