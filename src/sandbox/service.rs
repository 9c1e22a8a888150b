//! All of this host's sandboxes, and making new ones.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::{Stream, future::join_all};
use tokio::sync::oneshot;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    Event, Handle, IdleAction, Labels, Usage, View, admission::Admission, events::Events, owner::Owner,
    record::Record,
};
use crate::{
    backend::{
        Backend,
        microvm::{self, MicroVm},
    },
    config::Config,
    guest::protocol::Env,
    host::{blocking, detached, entry::Entry, error::Code, id::Id, lock, timestamp},
    snapshot::Launcher,
    template::{Store, Template},
};

pub struct Sandboxes {
    pub config: Config,
    pub templates: Arc<Store>,
    /// Cancelled when the daemon stops. Owners finish what they are doing, and leave their VMMs running.
    pub stopping: CancellationToken,
    pub(super) dir: PathBuf,
    pub(super) microvms: Arc<microvm::Host>,
    pub(super) admission: Arc<Admission>,
    pub(super) events: Events,
    pub(super) registry: Mutex<BTreeMap<Id, Arc<Handle>>>,
    pub(super) owners: TaskTracker,
}

/// What a client may choose about a new sandbox.
#[derive(Clone, Debug, Default)]
pub struct Spec {
    pub template: Option<String>,
    pub backend: Backend,
    pub metadata: Labels,
    pub env: Env,
    /// Unset, it is the daemon's default. Zero is never.
    pub idle_ttl: Option<Duration>,
    pub idle_action: Option<IdleAction>,
}

/// A new sandbox that nobody has been told of. Nobody could ever kill it, so dropping this does.
struct Unclaimed(Option<Arc<Handle>>);

impl Drop for Unclaimed {
    fn drop(&mut self) {
        self.0.iter().for_each(|handle| handle.doomed.cancel());
    }
}

impl Sandboxes {
    pub fn launcher(&self) -> &Launcher {
        &self.microvms.launcher
    }

    pub fn usage(&self) -> Usage {
        self.admission.usage()
    }

    pub fn events(&self) -> impl Stream<Item = Event> + use<> {
        self.events.follow()
    }

    pub fn handles(&self) -> Vec<Arc<Handle>> {
        lock(&self.registry).values().cloned().collect()
    }

    /// Oldest first.
    pub fn list(&self) -> Vec<View> {
        let mut views: Vec<_> = self.handles().iter().map(|handle| handle.view()).collect();
        views.sort_by(|a, b| a.created_at.cmp(&b.created_at));
        views
    }

    pub fn get(&self, id: &str) -> anyhow::Result<Arc<Handle>> {
        let found = lock(&self.registry).get(id).cloned();
        found.ok_or_else(|| {
            Code::SandboxNotFound.error(format!("there is no sandbox {id:.64?}; see `torpor ls`"))
        })
    }

    /// Gives a sandbox that answers commands. After a failure, or if the caller leaves, none exists.
    pub async fn create(self: &Arc<Self>, spec: Spec) -> anyhow::Result<View> {
        let template = self.templates.get(spec.template.as_deref().unwrap_or("default"))?;
        let mut traits = template.record.traits.clone();
        traits.defaults.env.extend(spec.env);
        let record = Record {
            created_at: timestamp(),
            backend: spec.backend,
            template: template.record.name.clone(),
            parent: None,
            vmm: template.record.vmm.clone(),
            metadata: spec.metadata,
            traits,
            idle_ttl: spec.idle_ttl.or(self.config.idle.ttl).filter(|ttl| !ttl.is_zero()),
            idle_action: spec.idle_action.unwrap_or(self.config.idle.action),
        };
        let mut views = self.create_all(template, record, 1).await?;
        Ok(views.remove(0))
    }

    /// Gives `count` copies of a sandbox as it is now, or none.
    pub async fn fork(self: &Arc<Self>, parent: Arc<Handle>, count: usize) -> anyhow::Result<Vec<View>> {
        let record =
            Record { parent: Some(parent.id.clone()), created_at: timestamp(), ..(*parent.record()).clone() };
        let service = self.clone();
        let image = detached(async move { service.capture(&parent, String::new()).await }).await?.0;
        let forks = self.create_all(image.clone(), record, count).await;
        // Its links to the forks' files go before they are measured.
        blocking(|| drop(image)).await;
        forks
    }

    async fn create_all(
        self: &Arc<Self>,
        template: Arc<Template>,
        record: Record,
        count: usize,
    ) -> anyhow::Result<Vec<View>> {
        let (mut unclaimed, replies): (Vec<_>, Vec<_>) = (0..count)
            .map(|_| {
                let (entry, (reply, created)) = (Entry::fresh(&self.dir), oneshot::channel());
                let machine = Box::new(MicroVm::new(self.microvms.clone(), &entry.dir, template.clone()));
                let handle = Owner::spawn(self, entry, record.clone(), machine, Some(reply));
                (
                    Unclaimed(Some(handle.clone())),
                    async move { created.await.map_err(|_| handle.cut_short())? },
                )
            })
            .unzip();
        drop(template);
        let views = futures_util::future::try_join_all(replies).await;
        if views.is_err() {
            join_all(unclaimed.iter().flat_map(|new| &new.0).map(|handle| handle.kill())).await;
        }
        unclaimed.iter_mut().for_each(|new| new.0 = None);
        views
    }

    /// Waits for the operations in flight once [`Self::stopping`] is cancelled.
    pub async fn stopped(&self) {
        self.owners.close();
        self.owners.wait().await;
    }
}
