//! A template in another size. Each size is booted once, and is then a cached template that shares the first one's root.

use std::sync::Arc;

use anyhow::Context;
use fs_err as fs;
use torpor_snapshot::{Depth, Part};
use torpor_system::{blocking, error::Code};
use torpor_vmm::net::Network;

use super::Templates;
use crate::template::{Payload, Sizing, Store, Template, TemplateRecord, Used, VmProfile, make_disk};

impl Templates {
    /// A built template gets an empty disk and its set-up again, unless it `keeps_disk`. Any other is booted on a copy of
    /// its disk, and so has its files and none of its processes.
    pub async fn sized(
        self: &Arc<Self>,
        template: Arc<Template>,
        asked: Sizing,
        keeps_disk: bool,
    ) -> anyhow::Result<Arc<Template>> {
        if asked == Sizing::default() {
            return Ok(template);
        }
        let source = template.clone();
        let own = blocking(move || source.sizing()).await?;
        let (sizing, shape) = (asked.or(own), asked.or(own).shape());
        if (shape, sizing.disk()) == (own.shape(), own.disk()) {
            return Ok(template);
        }
        let name = Store::name_of_size(
            template.id(),
            &format!("{}-{}-{}-{keeps_disk}", shape.vcpus, shape.memory.0, sizing.disk().0),
        );
        let _turn = self.turn_at(&name).await;
        if let Some(cached) = self.store.cached(&name) {
            return Ok(cached);
        }
        let (agent, scheduler) = (self.microvms.guest_agent.clone(), self.registry.scheduler.clone());
        let record = TemplateRecord {
            name,
            profile: VmProfile { shape, ..template.record.profile.clone() },
            ..Default::default()
        };
        let built = self.build_with(record, true, move |vm_dir, _| {
            let (checkpoint, profile) = (template.checkpoint()?, &template.record.profile);
            let mut payload = template.payload(Some(&agent))?;
            checkpoint.without_memory().verify(Depth::Copy)?;
            checkpoint.file(Part::Root).iter().try_for_each(|root| fs::hard_link(root, vm_dir.new_root()))?;
            if payload.setup.is_some() && template.record.sandbox.is_none() && !keeps_disk {
                make_disk(vm_dir, sizing.disk())?;
                (payload.defaults.user, payload.defaults.cwd) = (profile.defaults.user.clone(), profile.defaults.cwd.clone());
                return Ok(Payload { network: profile.network, ..payload });
            }
            anyhow::ensure!(
                checkpoint.is_flushed || template.record.sandbox.is_none(),
                Code::Conflict.with("some of its files may be only in its saved memory; create a sandbox from it, and reboot that")
            );
            let (old, _space) = (checkpoint.disk_bytes(), scheduler.hold_disk(checkpoint.disk_cost())?);
            let bytes = asked.grown_from(old)?;
            checkpoint.write_larger_disk(&vm_dir.raw_disk(), bytes)?;
            Ok(Payload { network: Network::None, ..payload.on_used_disk(Used { has_grown: bytes > old }) })
        });
        Ok(built.await.context("cannot boot the template in that size")?.0)
    }
}
