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
    Event, Handle, IdleAction, Labels, SandboxInfo, Usage, admission::Admission, events::Events,
    owner::Owner, record::SandboxRecord,
};
use crate::{
    backend::{
        Backend, Machine,
        cape::{self, Cape},
        microvm::{self, MicroVm},
    },
    config::Config,
    guest::protocol::Env,
    host::{blocking, detached, entry::Entry, error::Code, id::Id, lock, size::Size, timestamp},
    launcher::Launcher,
    net::Network,
    template::{Defaults, Shape, Store, Template, VmProfile},
};

pub struct Sandboxes {
    pub config: Config,
    pub templates: Arc<Store>,
    /// Cancelled when the daemon stops. Owners finish what they are doing, and leave their VMMs running.
    pub stopping: CancellationToken,
    pub(super) dir: PathBuf,
    pub(super) microvms: Arc<microvm::Host>,
    pub(super) cape: Arc<cape::Pool>,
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
    /// Unset, it is the template's.
    pub network: Option<Network>,
    /// For that backend, in place of a template.
    pub cape: cape::Order,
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

    /// Oldest first. Views are large, so each is made only when it is asked for.
    pub fn list(&self) -> impl Iterator<Item = SandboxInfo> + use<> {
        let mut handles = self.handles();
        handles.sort_by_cached_key(|handle| handle.record().created_at.clone());
        handles.into_iter().map(|handle| handle.info())
    }

    pub fn get(&self, id: &str) -> anyhow::Result<Arc<Handle>> {
        let found = lock(&self.registry).get(id).cloned();
        found.ok_or_else(|| {
            Code::SandboxNotFound.error(format!("there is no sandbox {id:.64?}; see `torpor ls`"))
        })
    }

    /// Gives a sandbox that answers commands. After a failure, or if the caller leaves, none exists.
    pub async fn create(self: &Arc<Self>, spec: Spec) -> anyhow::Result<SandboxInfo> {
        if spec.backend == Backend::Cape {
            return self.create_on_cape(spec).await;
        }
        let template = self.templates.get(spec.template.as_deref().unwrap_or("default"))?;
        let mut profile = template.record.profile.clone();
        profile.defaults.env.extend(spec.env);
        profile.network = spec.network.unwrap_or(profile.network);
        let record = SandboxRecord {
            created_at: timestamp(),
            backend: spec.backend,
            template: template.record.name.clone(),
            parent: None,
            vmm: template.record.vmm.clone(),
            metadata: spec.metadata,
            profile,
            idle_ttl: spec.idle_ttl.or(self.config.idle.ttl).filter(|ttl| !ttl.is_zero()),
            idle_action: spec.idle_action.unwrap_or(self.config.idle.action),
        };
        let mut views = self.create_all(template, record, 1).await?;
        Ok(views.remove(0))
    }

    async fn create_on_cape(self: &Arc<Self>, spec: Spec) -> anyhow::Result<SandboxInfo> {
        let (order, idle_action) = (spec.cape, spec.idle_action.unwrap_or(self.config.idle.action));
        let shape = Shape {
            vcpus: order.cpu_cores.map_or(0, |cores| cores.try_into().unwrap_or(u8::MAX)),
            memory: Size::gib(order.memory_gib.unwrap_or_default()),
        };
        let defaults = Defaults { env: spec.env.clone(), ..Defaults::default() };
        let default_ttl = self.config.idle.ttl.filter(|_| idle_action == IdleAction::Kill);
        let record = SandboxRecord {
            created_at: timestamp(),
            backend: Backend::Cape,
            template: order.image.clone().unwrap_or("default".into()),
            parent: None,
            vmm: cape::NAME.into(),
            metadata: spec.metadata,
            profile: VmProfile { shape, agent: order.bundle.is_none(), defaults, ..VmProfile::default() },
            idle_ttl: spec.idle_ttl.or(default_ttl).filter(|ttl| !ttl.is_zero()),
            idle_action,
        };
        record.check_idle()?;
        let entry = Entry::fresh(&self.dir);
        let machine = Box::new(Cape::new(self.cape.clone(), entry.clone(), order, spec.env)?);
        Ok(self.start_all(vec![(entry, machine)], record).await?.remove(0))
    }

    /// Gives `count` copies of a sandbox as it is now, or none.
    pub async fn fork(
        self: &Arc<Self>,
        parent: Arc<Handle>,
        count: usize,
    ) -> anyhow::Result<Vec<SandboxInfo>> {
        parent.record().backend.check_saves("fork")?;
        let record = SandboxRecord {
            parent: Some(parent.id.clone()),
            created_at: timestamp(),
            ..(*parent.record()).clone()
        };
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
        record: SandboxRecord,
        count: usize,
    ) -> anyhow::Result<Vec<SandboxInfo>> {
        let new = |entry: Entry| -> (Entry, Box<dyn Machine>) {
            let machine = MicroVm::new(self.microvms.clone(), &entry, &record.profile, template.clone());
            (entry, Box::new(machine))
        };
        let machines = (0..count).map(|_| new(Entry::fresh(&self.dir))).collect();
        drop(template);
        self.start_all(machines, record).await
    }

    async fn start_all(
        self: &Arc<Self>,
        machines: Vec<(Entry, Box<dyn Machine>)>,
        record: SandboxRecord,
    ) -> anyhow::Result<Vec<SandboxInfo>> {
        let (mut unclaimed, replies): (Vec<_>, Vec<_>) = machines
            .into_iter()
            .map(|(entry, machine)| {
                let (reply, created) = oneshot::channel();
                let handle = Owner::spawn(self, entry, record.clone(), machine, Some(reply));
                (
                    Unclaimed(Some(handle.clone())),
                    async move { created.await.map_err(|_| handle.cut_short())? },
                )
            })
            .unzip();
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
