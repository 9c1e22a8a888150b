//! Making templates: from files, and from sandboxes. Each finishes even if its client leaves.

use std::{
    collections::HashMap,
    path::PathBuf,
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use tokio::time::Instant;
use torpor_common::{files, lock};
use torpor_gateway::Policy;
use torpor_snapshot::{Checkpoint, VmDir};
use torpor_system::{
    blocking, detached,
    error::{Code, stopping, warn},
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

/// The directory in the state directory that holds the files of builds. Each start empties it.
pub const BUILDS_DIR: &str = "builds";

pub struct Templates {
    pub store: Arc<Store>,
    pub registry: Arc<Registry>,
    pub microvms: Arc<microvm::Host>,
    pub scratch: PathBuf,
    /// A lock for each cached template that is being looked for or made.
    pub turns: Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>,
}

/// A new template, and notes on what its build left out.
pub type Built = (Arc<Template>, Vec<String>);

impl Templates {
    pub async fn build(self: &Arc<Self>, recipe: Recipe) -> anyhow::Result<Built> {
        template::check_name(&recipe.name)?;
        self.build_hidden(recipe).await
    }

    /// The same, under any name.
    pub async fn build_hidden(self: &Arc<Self>, recipe: Recipe) -> anyhow::Result<Built> {
        let record =
            TemplateRecord { name: recipe.name.clone(), profile: recipe.check()?, ..Default::default() };
        let (agent, store) = (self.microvms.guest_agent.clone(), self.store.clone());
        self.build_with(record, recipe.replace, move |vm_dir, progress| {
            recipe.lay_out(vm_dir, &agent, &store, progress)
        })
        .await
    }

    /// Builds a template whose disks and kernel `lay_out` provides.
    pub async fn build_with(
        self: &Arc<Self>,
        record: TemplateRecord,
        replace: bool,
        lay_out: impl FnOnce(&VmDir, &Progress) -> anyhow::Result<Payload> + Send + 'static,
    ) -> anyhow::Result<Built> {
        let name = record.name.clone();
        if !replace {
            self.store.check_vacant(&name)?;
        }
        let templates = self.clone();
        detached(self.registry.tasks.track_future(async move {
            let start = Instant::now();
            let built = templates.assemble(record, replace, lay_out).await;
            let event = Event::outcome("template_build", start.elapsed(), &built);
            templates.registry.events.emit(Event { template: Some(name), ..event });
            built
        }))
        .await
    }

    async fn assemble(
        &self,
        record: TemplateRecord,
        replace: bool,
        lay_out: impl FnOnce(&VmDir, &Progress) -> anyhow::Result<Payload> + Send + 'static,
    ) -> anyhow::Result<Built> {
        let (events, template) = (self.registry.events.clone(), Some(record.name.clone()));
        let progress: Progress = Arc::new(move |step| {
            events.emit(Event {
                template: template.clone(),
                detail: Some(step.into()),
                ..Event::new("template_progress")
            });
        });
        let (binaries, shape) = (&self.microvms.binaries, record.profile.shape);
        let vmm = binaries.proven().await?.vmm.name;
        let request = Request {
            demand: Demand::to_boot(shape.memory),
            arrival: Instant::now(),
            asker: Asker::Creator,
            activity: None,
        };
        let _room = self.registry.scheduler.admit(request).await?;
        let mut draft = self.draft(TemplateRecord { created_at: timestamp(), vmm, ..record }).await?;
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
                // A build takes long, so nobody may lose one by a slip.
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

    /// Saves a build's sandbox as a hidden template.
    pub async fn cache(
        self: &Arc<Self>,
        sandbox: Arc<Handle>,
        name: String,
    ) -> anyhow::Result<Arc<Template>> {
        let service = self.clone();
        detached(async move { service.publish(service.capture(&sandbox, name).await?.0, true).await }).await
    }

    /// Gives a template a second name, for a client. The two share all of their files.
    pub async fn copy(&self, template: Arc<Template>, name: String) -> anyhow::Result<()> {
        let record =
            TemplateRecord { name, created_at: timestamp(), is_clients: true, ..template.record.clone() };
        let store = self.store.clone();
        blocking(move || {
            let draft = store.draft(record)?;
            template.checkpoint()?.link_into(&draft.0.vm_dir())?.commit()?;
            store.publish(draft, true).map(drop)
        })
        .await
    }

    /// Waits until nobody else is making the cached template of that name, and keeps others waiting until it is dropped.
    pub async fn turn_at(&self, name: &str) -> tokio::sync::OwnedMutexGuard<()> {
        let turn = {
            let mut turns = lock(&self.turns);
            turns.retain(|_, turn| turn.strong_count() > 0);
            let turn = turns.get(name).and_then(Weak::upgrade).unwrap_or_default();
            turns.insert(name.into(), Arc::downgrade(&turn));
            turn
        };
        turn.lock_owned().await
    }

    /// Holds the archives that the E2B SDKs have sent, by their hashes, and the images that were pulled for clients.
    pub fn uploads(&self) -> PathBuf {
        self.scratch.join("uploads")
    }

    /// Keeps removing what is cached and has not been used for so long, until the daemon stops.
    pub async fn expire(self: Arc<Self>, unused: Duration) {
        let period = unused.clamp(Duration::from_secs(1), Duration::from_secs(600));
        while self.registry.stopping.run_until_cancelled(tokio::time::sleep(period)).await.is_some() {
            self.prune(unused).await;
        }
    }

    pub async fn prune(&self, unused: Duration) {
        let (store, uploads) = (self.store.clone(), self.uploads());
        blocking(move || {
            store.expire(unused);
            let all = std::fs::read_dir(uploads).into_iter().flatten().flatten().map(|found| found.path());
            all.filter(|path| files::is_unused_for(path, unused))
                .for_each(|path| warn(files::remove(&path), "cannot remove an upload"));
        })
        .await;
    }

    pub async fn remove(&self, name: String) -> anyhow::Result<()> {
        let (templates, template) = (self.store.clone(), Some(name.clone()));
        blocking(move || templates.remove(&name).map(|()| templates.expire(Duration::MAX))).await?;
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
