//! Making new sandboxes: from a template, on CAPE, and as forks.

use std::{path::PathBuf, sync::Arc};

use futures_util::future::{join_all, try_join_all};
use torpor_gateway::PolicyChanges;
use torpor_protocol::{Ability, Env, mounts::Mount};
use torpor_system::{blocking, detached, entry::Entry, error::Code, size::Size, timestamp};
use torpor_vmm::net::Network;

use super::{
    Handle, IdleAction, Labels, Registry, SandboxInfo, Templates, TimerChanges, gateway::check_policy,
    owner::Owner, record::SandboxRecord, timers::Timers,
};
use crate::{
    backend::{
        AnyMachine, Backend,
        cape::{self, Cape},
        microvm::{self, MicroVm},
    },
    config::Idle,
    template::{Defaults, Draft, E2B_USER, Shape, Sizing, Template, VmProfile},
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
    /// As [`Timers::nap_after`].
    pub nap_after: Option<std::time::Duration>,
    /// Unset, it is the template's.
    pub network: Option<Network>,
    pub sizing: Sizing,
    /// Besides the snapshot's. One that has the same path takes the place of that.
    pub mounts: Vec<Mount>,
    /// To the snapshot's policy. If neither is set, its connections do not go through the gateway.
    pub gateway: Option<PolicyChanges>,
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
        let sized = self.templates.sized(template.clone(), spec.sizing, false).await?;
        self.create_from(template, sized, spec).await
    }

    /// The sandbox is a clone of `sized`, and in all else it is `template`'s.
    pub async fn create_from(
        &self,
        template: Arc<Template>,
        sized: Arc<Template>,
        spec: Spec,
    ) -> anyhow::Result<SandboxInfo> {
        let VmProfile { defaults, has_e2b_user, mounts, .. } = template.record.profile.clone();
        let mut profile = VmProfile { defaults, has_e2b_user, ..sized.record.profile.clone() };
        profile.mounts = self.mounts(mounts, spec.mounts, &profile)?;
        profile.defaults.env.extend(spec.env);
        // A snapshot's files belong to the user that its sandbox had.
        if spec.prefers_e2b_user && profile.has_e2b_user && template.record.sandbox.is_none() {
            profile.defaults.user = Some(E2B_USER.into());
        }
        profile.network = spec.network.unwrap_or(profile.network);
        let mut policy = template.record.gateway.clone();
        if spec.network == Some(Network::None) {
            policy.iter_mut().for_each(|policy| policy.allow.clear());
        }
        if let Some(changes) = spec.gateway {
            policy =
                Some(check_policy(changes, policy.unwrap_or_default(), &profile, &self.registry.gateway)?);
        }
        let record = SandboxRecord {
            created_at: timestamp(),
            backend: spec.backend,
            template: template.record.name.clone(),
            parent: None,
            vmm: sized.record.vmm.clone(),
            metadata: spec.metadata,
            profile,
            timers: Timers { nap_after: spec.nap_after, ..self.timers(spec.timers, spec.backend) },
            ports: spec.ports,
            gateway: policy.map(Arc::new),
            first_call: None,
        };
        drop(template);
        let mut views = self.create_all(sized, record, 1).await?;
        Ok(views.remove(0))
    }

    fn mounts(
        &self,
        mut all: Vec<Mount>,
        asked: Vec<Mount>,
        profile: &VmProfile,
    ) -> anyhow::Result<Vec<Mount>> {
        all.retain(|inherited| asked.iter().all(|mount| mount.path != inherited.path));
        all.extend(asked);
        // An id stands for a name.
        for name in all.iter_mut().filter_map(|mount| mount.volume.as_mut()) {
            *name = self.microvms.volumes.get(name)?.record.name.clone();
        }
        if !all.is_empty() {
            let why = "mounts need a real VMM, and a guest agent from this release; rebuild the template";
            let is_able = profile.agent && profile.abilities.has(Ability::Mounts);
            anyhow::ensure!(
                is_able && self.microvms.binaries.caveat().is_none(),
                Code::NotSupported.with(why)
            );
        }
        Ok(torpor_volumes::check_mounts(all)?)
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
        anyhow::ensure!(
            spec.mounts.is_empty(),
            Code::NotSupported.with("a sandbox on CAPE cannot have mounts")
        );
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
            vmm: cape::NAME.into(),
            metadata: spec.metadata,
            profile: VmProfile { shape, agent: order.bundle.is_none(), defaults, ..VmProfile::default() },
            timers: self.timers(spec.timers, spec.backend),
            ports: spec.ports,
            ..SandboxRecord::default()
        };
        record.check_idle()?;
        let entry = Entry::fresh(&self.dir);
        let machine = AnyMachine::Cape(Cape::new(self.cape.clone(), entry.clone(), order, spec.env)?.into());
        Ok(self.start_all(vec![(entry, machine)], record).await?.remove(0))
    }

    /// Gives `count` copies of a sandbox as it is now or as it was at a `call`, with `labels` in place of its own, or none.
    pub async fn fork(
        &self,
        parent: Arc<Handle>,
        count: usize,
        labels: Labels,
        call: Option<u64>,
    ) -> anyhow::Result<Vec<SandboxInfo>> {
        parent.record().backend.check_saves("fork")?;
        let (templates, id) = (self.templates.clone(), parent.id.clone());
        let first_call = call.or(parent.gate.get().map(|gate| gate.first_call_of_a_fork()));
        let (copy, original) = match call {
            Some(number) => (templates.checkpoint_of_call(&parent, number)?, parent.record()),
            None => {
                let (Draft(copy), original) =
                    detached(async move { templates.capture(&parent, String::new()).await }).await?;
                (copy, original.record)
            }
        };
        let record = SandboxRecord {
            parent: Some(id),
            metadata: labels,
            created_at: timestamp(),
            timers: original.timers.for_a_copy(),
            profile: copy.record.profile.clone(),
            first_call,
            ..(*original).clone()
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
        let spawn = |(entry, machine)| Owner::spawn(&self.templates, entry, record.clone(), machine);
        let mut unclaimed = Unclaimed(machines.into_iter().map(spawn).collect());
        let created = try_join_all(unclaimed.0.iter().map(|handle| handle.create())).await;
        let handles = std::mem::take(&mut unclaimed.0);
        if created.is_err() {
            join_all(handles.iter().map(|handle| handle.discard())).await;
        }
        created
    }
}
