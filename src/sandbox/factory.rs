//! Making new sandboxes: from a template, on CAPE, and as forks.

use std::{path::PathBuf, sync::Arc};

use futures_util::future::{join_all, try_join_all};
use torpor_protocol::Env;
use torpor_system::{blocking, detached, entry::Entry, size::Size, timestamp};
use torpor_vmm::net::Network;

use super::{
    Handle, IdleAction, Labels, Registry, SandboxInfo, Templates, TimerChanges, owner::Owner,
    record::SandboxRecord, timers::Timers,
};
use crate::{
    backend::{
        AnyMachine, Backend,
        cape::{self, Cape},
        microvm::{self, MicroVm},
    },
    config::Idle,
    template::{Defaults, Draft, E2B_USER, Shape, Template, VmProfile},
};

pub struct Factory {
    pub dir: PathBuf,
    pub idle: Idle,
    pub registry: Arc<Registry>,
    pub templates: Arc<Templates>,
    pub microvms: Arc<microvm::Host>,
    pub cape: Arc<cape::Pool>,
}

/// What a client may choose about a new sandbox.
#[derive(Clone, Debug, Default)]
pub struct Spec {
    pub template: Option<String>,
    pub backend: Backend,
    pub metadata: Labels,
    pub env: Env,
    /// To the daemon's defaults.
    pub timers: TimerChanges,
    /// Unset, it is the template's.
    pub network: Option<Network>,
    /// For that backend, in place of a template.
    pub cape: cape::Order,
    pub ports: super::Ports,
    /// Whether E2B's account is to be the default user, where the template has it and names no other.
    pub prefers_e2b_user: bool,
}

/// New sandboxes that nobody has been told of. Nobody could ever kill them, so dropping this does.
struct Unclaimed(Vec<Arc<Handle>>);

impl Drop for Unclaimed {
    fn drop(&mut self) {
        self.0.iter().for_each(|handle| drop(handle.discard()));
    }
}

impl Factory {
    /// Gives a sandbox that answers commands. After a failure, or if the caller leaves, none exists.
    pub async fn create(&self, spec: Spec) -> anyhow::Result<SandboxInfo> {
        if spec.backend == Backend::Cape {
            return self.create_on_cape(spec).await;
        }
        let template = self.templates.store.get(spec.template.as_deref().unwrap_or("default"))?;
        let mut profile = template.record.profile.clone();
        profile.defaults.env.extend(spec.env);
        // A snapshot's files belong to the user that its sandbox had.
        if spec.prefers_e2b_user && profile.has_e2b_user && template.record.sandbox.is_none() {
            profile.defaults.user = Some(E2B_USER.into());
        }
        profile.network = spec.network.unwrap_or(profile.network);
        let record = SandboxRecord {
            created_at: timestamp(),
            backend: spec.backend,
            template: template.record.name.clone(),
            parent: None,
            vmm: template.record.vmm.clone(),
            metadata: spec.metadata,
            profile,
            timers: self.timers(spec.timers, spec.backend),
            ports: spec.ports,
        };
        let mut views = self.create_all(template, record, 1).await?;
        Ok(views.remove(0))
    }

    /// A default TTL that pauses does not apply to a backend that cannot.
    fn timers(&self, asked: TimerChanges, backend: Backend) -> Timers {
        let idle_action = asked.idle_action.unwrap_or(self.idle.action);
        let applies = backend.saves() || idle_action == IdleAction::Kill;
        let idle_ttl = self.idle.ttl.filter(|ttl| applies && !ttl.is_zero());
        let mut timers = Timers { idle_ttl, idle_action, ..Timers::default() };
        asked.dated()(&mut timers);
        timers
    }

    async fn create_on_cape(&self, spec: Spec) -> anyhow::Result<SandboxInfo> {
        let order = self.cape.complete(spec.cape);
        let shape = Shape {
            vcpus: order.cpu_cores.map_or(0, |cores| cores.try_into().unwrap_or(u8::MAX)),
            memory: Size::gib(order.memory_gib.unwrap_or_default()),
        };
        let defaults = Defaults { env: spec.env.clone(), ..Defaults::default() };
        let record = SandboxRecord {
            created_at: timestamp(),
            backend: Backend::Cape,
            template: order.image.clone().unwrap_or("default".into()),
            parent: None,
            vmm: cape::NAME.into(),
            metadata: spec.metadata,
            profile: VmProfile { shape, agent: order.bundle.is_none(), defaults, ..VmProfile::default() },
            timers: self.timers(spec.timers, spec.backend),
            ports: spec.ports,
        };
        record.check_idle()?;
        let entry = Entry::fresh(&self.dir);
        let machine = AnyMachine::Cape(Cape::new(self.cape.clone(), entry.clone(), order, spec.env)?.into());
        Ok(self.start_all(vec![(entry, machine)], record).await?.remove(0))
    }

    /// Gives `count` copies of a sandbox as it is now, with `labels` in place of its own, or none.
    pub async fn fork(
        &self,
        parent: Arc<Handle>,
        count: usize,
        labels: Labels,
    ) -> anyhow::Result<Vec<SandboxInfo>> {
        parent.record().backend.check_saves("fork")?;
        let (templates, id) = (self.templates.clone(), parent.id.clone());
        let (Draft(copy), original) =
            detached(async move { templates.capture(&parent, String::new()).await }).await?;
        let record = SandboxRecord {
            parent: Some(id),
            metadata: labels,
            created_at: timestamp(),
            timers: original.record.timers.for_a_copy(),
            ..(*original.record).clone()
        };
        let forks = self.create_all(copy.clone(), record, count).await;
        // Its links to the forks' files go before they are measured.
        blocking(|| drop(copy)).await;
        forks
    }

    /// Gives a sandbox that has shown that it runs, or none.
    pub(super) async fn revive(
        &self,
        draft: Draft,
        record: SandboxRecord,
        pauses: bool,
    ) -> anyhow::Result<SandboxInfo> {
        let view = self.create_all(draft.0, record, 1).await?.remove(0);
        let mut unclaimed = Unclaimed(vec![self.registry.get(view.id.as_str())?]);
        let view = if pauses { unclaimed.0[0].pause().await } else { Ok(view) };
        let handle = unclaimed.0.remove(0);
        if view.is_err() {
            handle.discard().await;
        }
        view
    }

    async fn create_all(
        &self,
        template: Arc<Template>,
        record: SandboxRecord,
        count: usize,
    ) -> anyhow::Result<Vec<SandboxInfo>> {
        let new = |entry: Entry| -> (Entry, AnyMachine) {
            let machine = MicroVm::new(self.microvms.clone(), &entry, &record.profile, template.clone());
            (entry, AnyMachine::MicroVm(machine.into()))
        };
        let machines = (0..count).map(|_| new(Entry::fresh(&self.dir))).collect();
        drop(template);
        self.start_all(machines, record).await
    }

    async fn start_all(
        &self,
        machines: Vec<(Entry, AnyMachine)>,
        record: SandboxRecord,
    ) -> anyhow::Result<Vec<SandboxInfo>> {
        let spawn = |(entry, machine)| Owner::spawn(&self.registry, entry, record.clone(), machine);
        let mut unclaimed = Unclaimed(machines.into_iter().map(spawn).collect());
        let created = try_join_all(unclaimed.0.iter().map(|handle| handle.create())).await;
        let handles = std::mem::take(&mut unclaimed.0);
        if created.is_err() {
            join_all(handles.iter().map(|handle| handle.discard())).await;
        }
        created
    }
}
