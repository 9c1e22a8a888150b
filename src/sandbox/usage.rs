//! Where the state directory's space goes, as it is now.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use torpor_common::files::free_space;
use torpor_snapshot::Sizes;
use torpor_system::{blocking, id::Id};
use utoipa::ToSchema;

use super::{Handle, Services};
use crate::{backend::SnapshotSizes, observe::Space, template::Template};

/// The state directory's space. The five parts add up to the total.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct StoreUsage {
    pub total_bytes: u64,
    pub sandboxes: Holders,
    pub snapshots: Holders,
    pub templates: Holders,
    #[serde(default)]
    #[schema(required)]
    pub volumes: Holders,
    /// Space that sandboxes, snapshots or templates share, counted once, and the daemon's own files.
    pub shared_bytes: u64,
    /// What is left on its file system, which is no part of the total.
    pub free_bytes: u64,
}

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Holders {
    /// The sum of their `exclusive_bytes`.
    pub bytes: u64,
    pub each: Vec<Holder>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Holder {
    pub id: Id,
    /// Of a template, a snapshot or a volume.
    pub name: Option<String>,
    /// What killing or removing it would free.
    pub exclusive_bytes: u64,
}

impl Holders {
    fn add(&mut self, id: &Id, name: Option<String>, exclusive_bytes: u64) {
        self.bytes += exclusive_bytes;
        self.each.push(Holder { id: id.clone(), name, exclusive_bytes });
    }
}

impl Services {
    /// This waits for no operation, so one that is under way may be counted in part.
    pub async fn store_usage(self: &Arc<Self>) -> StoreUsage {
        let service = self.clone();
        blocking(move || {
            let mut usage = StoreUsage::default();
            for handle in service.sandboxes.handles() {
                usage.sandboxes.add(
                    &handle.id,
                    None,
                    Space::under(&service.factory.dir.join(handle.id.as_str())).exclusive_bytes,
                );
            }
            for template in service.templates.store.all() {
                let holders = if template.record.sandbox.is_some() {
                    &mut usage.snapshots
                } else {
                    &mut usage.templates
                };
                holders.add(
                    template.id(),
                    Some(template.record.name.clone()),
                    Space::under(template.dir()).exclusive_bytes,
                );
            }
            for volume in service.volumes().list() {
                usage.volumes.add(volume.id(), Some(volume.record.name.clone()), volume.used());
            }
            let own =
                usage.sandboxes.bytes + usage.snapshots.bytes + usage.templates.bytes + usage.volumes.bytes;
            // Guests can nest a volume's directories too deeply for this walk.
            let others = Space::under_except(
                &service.config.state_dir,
                &service.config.state_dir.join(torpor_volumes::DIR),
            );
            let total_bytes = (others.total_bytes + usage.volumes.bytes).max(own);
            let free_bytes = free_space(&service.config.state_dir).unwrap_or_default();
            StoreUsage { total_bytes, shared_bytes: total_bytes - own, free_bytes, ..usage }
        })
        .await
    }

    /// As recorded at its last pause, with what a kill would free now.
    pub async fn sizes(&self, sandbox: &Handle) -> Option<SnapshotSizes> {
        let (mut recorded, dir) = (sandbox.recorded_sizes()?, self.factory.dir.join(sandbox.id.as_str()));
        recorded.sizes.exclusive_bytes = Some(blocking(move || Space::under(&dir)).await.exclusive_bytes);
        Some(recorded)
    }

    pub async fn template_sizes(&self, template: Arc<Template>) -> anyhow::Result<Sizes> {
        blocking(move || {
            Ok(Sizes {
                exclusive_bytes: Some(Space::under(template.dir()).exclusive_bytes),
                ..template.checkpoint()?.sizes()?
            })
        })
        .await
    }
}
