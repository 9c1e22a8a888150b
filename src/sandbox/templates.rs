//! Making templates: from files, and from sandboxes. Each finishes even if its client leaves.

use std::sync::Arc;

use tokio::time::Instant;
use torpor_gateway::Policy;
use torpor_snapshot::{Checkpoint, VmDir};
use torpor_system::{
    blocking, detached,
    error::{Code, stopping},
    fault,
    jobs::{self, Ending},
    timestamp,
};

use super::{Event, Handle, Registry, handle::Original};
use crate::{
    backend::microvm,
    scheduler::{Asker, Demand, Request},
    template::{self, Draft, Payload, Progress, Recipe, Store, Template, TemplateRecord, VmProfile},
};

pub struct Templates {
    pub store: Arc<Store>,
    pub registry: Arc<Registry>,
    pub microvms: Arc<microvm::Host>,
}

/// A new template, and notes on what its build left out.
pub type Built = (Arc<Template>, Vec<String>);

impl Templates {
    pub async fn build(self: &Arc<Self>, recipe: Recipe) -> anyhow::Result<Built> {
        let profile = recipe.check()?;
        let (agent, store) = (self.microvms.guest_agent.clone(), self.store.clone());
        let (name, replace) = (recipe.name.clone(), recipe.replace);
        self.build_with(name, profile, replace, move |vm_dir, progress| {
            recipe.lay_out(vm_dir, &agent, &store, progress)
        })
        .await
    }

    /// Builds a template whose disks and kernel `lay_out` provides.
    pub async fn build_with(
        self: &Arc<Self>,
        name: String,
        profile: VmProfile,
        replace: bool,
        lay_out: impl FnOnce(&VmDir, &Progress) -> anyhow::Result<Payload> + Send + 'static,
    ) -> anyhow::Result<Built> {
        if !replace {
            self.store.check_vacant(&name)?;
        }
        let templates = self.clone();
        detached(self.registry.tasks.track_future(async move {
            let start = Instant::now();
            let built = templates.assemble(name.clone(), profile, replace, lay_out).await;
            let event = Event::outcome("template_build", start.elapsed(), &built);
            templates.registry.events.emit(Event { template: Some(name), ..event });
            built
        }))
        .await
    }

    async fn assemble(
        &self,
        name: String,
        profile: VmProfile,
        replace: bool,
        lay_out: impl FnOnce(&VmDir, &Progress) -> anyhow::Result<Payload> + Send + 'static,
    ) -> anyhow::Result<Built> {
        let (events, template) = (self.registry.events.clone(), Some(name.clone()));
        let progress: Progress = Arc::new(move |step| {
            events.emit(Event {
                template: template.clone(),
                detail: Some(step.into()),
                ..Event::new("template_progress")
            });
        });
        let (binaries, shape) = (&self.microvms.binaries, profile.shape);
        let vmm = binaries.proven().await?.vmm.name;
        let request = Request {
            demand: Demand::to_boot(shape.memory),
            arrival: Instant::now(),
            asker: Asker::Creator,
            activity: None,
        };
        let _room = self.registry.scheduler.admit(request).await?;
        let mut draft = self
            .draft(TemplateRecord {
                name,
                created_at: timestamp(),
                vmm,
                profile,
                ..TemplateRecord::default()
            })
            .await?;
        let vm_dir = draft.0.vm_dir();
        let booted = async {
            let (target, report) = (vm_dir.clone(), progress.clone());
            let (payload, disks) = blocking(move || {
                target.create()?;
                let payload = lay_out(&target, &report)?;
                if payload.agent {
                    payload.keep(&target)?;
                }
                anyhow::Ok((payload, Checkpoint::before_boot(&target)?))
            })
            .await?;
            fault::step("template.laid_out")?;
            let (root_key, notes) = (payload.root_key.clone(), payload.notes.clone());
            let _share = self.registry.scheduler.reserve().enter(None, disks.disk_bytes());
            let (checkpoint, booted) =
                template::boot(binaries, disks, shape, payload, self.microvms.boot_patience, &progress)
                    .await?;
            blocking(move || {
                checkpoint.commit()?;
                vm_dir.forget_run()?;
                vm_dir.sweep()
            })
            .await?;
            anyhow::Ok((booted, root_key, notes))
        };
        // The draft is deleted only once nothing is writing to it.
        let (booted, root_key, notes) = match jobs::until(self.registry.stopping.cancelled(), booted).await {
            Ending::Done(booted) => booted?,
            Ending::Stopped(()) => return Err(stopping()),
            Ending::Panicked => return Err(Code::Internal.error(super::handle::BUG)),
        };
        let profile = booted
            .describe(VmProfile { defaults: booted.defaults.clone(), ..draft.0.record.profile.clone() });
        let amend = |record: &mut TemplateRecord| (record.profile, record.root_key) = (profile, root_key);
        let draft = blocking(move || draft.amend(amend).map(|()| draft)).await?;
        Ok((self.publish(draft, replace).await?, notes))
    }

    /// Saves a sandbox's memory and disk as a template. With no name, it is named by its id.
    pub async fn snapshot(
        self: &Arc<Self>,
        sandbox: Arc<Handle>,
        name: Option<String>,
        replace: bool,
    ) -> anyhow::Result<Arc<Template>> {
        sandbox.record().backend.check_saves("snapshot")?;
        if let Some(name) = &name {
            template::check_name(name)?;
            match self.store.get(name) {
                // Only root can build one, so nobody else may lose one by a slip.
                Ok(old) if replace && old.record.sandbox.is_none() => {
                    return Err(Code::Conflict
                        .error(format!("{name:?} is a built template; remove it, or choose another name")));
                }
                _ if replace => {}
                _ => self.store.check_vacant(name)?,
            }
        }
        let service = self.clone();
        detached(async move {
            let (draft, _) = service.capture(&sandbox, name.unwrap_or_default()).await?;
            service.publish(draft, replace).await
        })
        .await
    }

    pub async fn remove(&self, name: String) -> anyhow::Result<()> {
        let (templates, template) = (self.store.clone(), Some(name.clone()));
        blocking(move || templates.remove(&name)).await?;
        self.registry.events.emit(Event { template, ..Event::new("template_remove") });
        Ok(())
    }

    pub(super) async fn capture(&self, sandbox: &Handle, name: String) -> anyhow::Result<(Draft, Original)> {
        let mut draft = self.draft_of(sandbox, name).await?;
        let original = sandbox.snapshot(draft.clone()).await?;
        // A rollback, a reboot or a change of policy may have come first.
        let now =
            (original.record.profile.clone(), original.record.gateway.as_deref().map(Policy::without_values));
        if (&now.0, &now.1) != (&draft.0.record.profile, &draft.0.record.gateway) {
            let amend = |record: &mut TemplateRecord| (record.profile, record.gateway) = now;
            draft = blocking(move || draft.amend(amend).map(|()| draft)).await?;
        }
        Ok((draft, original))
    }

    async fn draft_of(&self, sandbox: &Handle, name: String) -> anyhow::Result<Draft> {
        let source = sandbox.record();
        // A full disk is named before anything is written.
        self.registry.scheduler.hold_disk(0)?;
        let (vmm, profile) = (source.vmm.clone(), source.profile.clone());
        let record = TemplateRecord {
            name,
            created_at: timestamp(),
            sandbox: Some(sandbox.id.clone()),
            vmm,
            profile,
            gateway: source.gateway.as_deref().map(Policy::without_values),
            ..TemplateRecord::default()
        };
        Ok(self.draft(record).await?)
    }

    pub(super) async fn draft(&self, record: TemplateRecord) -> std::io::Result<Draft> {
        let store = self.store.clone();
        blocking(move || store.draft(record)).await
    }

    pub(super) async fn publish(&self, draft: Draft, replace: bool) -> anyhow::Result<Arc<Template>> {
        let templates = self.store.clone();
        blocking(move || templates.publish(draft, replace)).await
    }
}
