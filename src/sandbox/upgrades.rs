//! Who still needs a VMM that has been upgraded since.

use std::{fmt, sync::Arc};

use serde::{Deserialize, Serialize};
use torpor_system::{blocking, id::Id};
use torpor_vmm::Release;
use utoipa::ToSchema;

use super::Services;
use crate::backend::{Backend, microvm};

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct OldVmm {
    pub vmm: String,
    pub sandboxes: Vec<Id>,
    pub templates: Vec<String>,
}

impl fmt::Display for OldVmm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = Vec::from_iter(
            self.templates.iter().map(String::as_str).chain(self.sandboxes.iter().map(Id::as_str)),
        );
        let more = if names.len() > 8 { format!(" and {} more", names.len() - 8) } else { String::new() };
        write!(f, "{} is kept for {}{more}", self.vmm, names[..names.len().min(8)].join(", "))
    }
}

impl Services {
    /// Also says whether every record could be read.
    fn users_of(&self, old: Vec<Release>) -> (Vec<(Release, OldVmm)>, bool) {
        let unused = |release: Release| {
            (
                release.clone(),
                OldVmm { vmm: release.to_string(), sandboxes: Vec::new(), templates: Vec::new() },
            )
        };
        let (mut all, mut is_whole) =
            (Vec::from_iter(old.into_iter().map(unused)), self.templates.store.is_whole());
        if all.is_empty() {
            return (all, true);
        }
        for handle in
            self.sandboxes.handles().iter().filter(|handle| handle.record().backend == Backend::Microvm)
        {
            let release = microvm::release_in(&self.factory.dir.join(handle.id.as_str()));
            is_whole &= release.is_ok();
            let Ok(Some(release)) = release else { continue };
            all.iter_mut()
                .filter(|(old, _)| old.restores(&release))
                .for_each(|(_, old)| old.sandboxes.push(handle.id.clone()));
        }
        for template in self.templates.store.all() {
            let release = template.vm_dir().saved_by();
            is_whole &= release.is_ok();
            let Ok(Some(release)) = release else { continue };
            all.iter_mut()
                .filter(|(old, _)| old.restores(&release))
                .for_each(|(_, old)| old.templates.push(template.record.name.clone()));
        }
        all.retain(|(_, old)| !old.sandboxes.is_empty() || !old.templates.is_empty());
        (all, is_whole)
    }

    pub async fn old_vmms(self: &Arc<Self>, current: &Release) -> Vec<OldVmm> {
        let (service, old) = (self.clone(), self.binaries().old_releases(current));
        blocking(move || service.users_of(old)).await.0.into_iter().map(|(_, old)| old).collect()
    }

    /// Only before the daemon serves.
    pub fn remove_spare_vmms(&self, current: &Release) {
        if let (needed, true) = self.users_of(self.binaries().old_releases(current)) {
            self.binaries()
                .keep_only(current, &Vec::from_iter(needed.into_iter().map(|(release, _)| release)));
        }
    }
}
