//! A sandbox's side of the gateway: keeping its tunnel attached across pauses, and keeping checkpoints of its calls.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use tokio::sync::watch;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use torpor_gateway::{Call, Gate, Gateway, Hooks, Policy, PolicyChanges};
use torpor_protocol::{
    Ability,
    gateway::{Attach, Tunnel},
};
use torpor_system::{
    blocking,
    error::{Code, warn},
    id::Id,
};
use torpor_vmm::net::Network;

use super::{Event, Handle, Templates};
use crate::{
    backend::State,
    template::{Store, Template, VmProfile},
};

/// A guest that keeps breaking its line gets no more than one in this time.
const RETRY: Duration = Duration::from_millis(100);

/// Gives the policy that `changes` make of `old`, if a sandbox with this profile can have it.
pub fn check_policy(
    changes: PolicyChanges,
    old: Policy,
    profile: &VmProfile,
    gateway: &Gateway,
) -> anyhow::Result<Policy> {
    anyhow::ensure!(
        profile.agent && profile.abilities.has(Ability::Gateway),
        Code::NotSupported.with(
            "the gateway needs a guest agent, and one from this release; rebuild the template, or reboot the sandbox"
        )
    );
    // What it had before may have been removed since, and that must not stand in the way of other changes.
    gateway.vault.get().check_names(&changes.clone().apply(Policy::default()))?;
    let policy = changes.apply(old);
    Ok(policy.check().map(|()| policy)?)
}

/// The task that carries a sandbox's tunnel whenever its guest runs.
pub struct Carrier {
    pub gate: Arc<Gate>,
    tunnel: Tunnel,
    hooks: Arc<SandboxHooks>,
    /// Changes when the guest has gone back in time, so that its streams are not the host's any more.
    rewinds: watch::Sender<()>,
    task: AbortOnDropHandle<()>,
}

struct SandboxHooks {
    handle: Arc<Handle>,
    templates: Arc<Templates>,
    is_gone: CancellationToken,
}

impl Carrier {
    pub fn start(templates: &Arc<Templates>, handle: &Arc<Handle>, policy: Arc<Policy>) -> Self {
        let (record, gateway) = (handle.record(), &templates.registry.gateway);
        let is_outbound = record.profile.network == Network::Outbound;
        let gate = handle
            .gate
            .get_or_init(|| gateway.gate(&handle.id, policy, is_outbound, record.first_call.unwrap_or(1)));
        let hooks = Arc::new(SandboxHooks {
            handle: handle.clone(),
            templates: templates.clone(),
            is_gone: Default::default(),
        });
        let ((rewinds, rewound), tunnel) = (watch::channel(()), Tunnel::host());
        // A new sandbox is a copy of another, and sends that one's unanswered calls as its own.
        let resends = handle.state() == State::Creating;
        let task = AbortOnDropHandle::new(tokio::spawn(carry(
            gate.clone(),
            tunnel.clone(),
            hooks.clone(),
            rewound,
            resends,
        )));
        Self { gate: gate.clone(), tunnel, hooks, rewinds, task }
    }

    /// Until it is, the guest has not heard what has come for it, or what has become of its calls.
    pub fn is_attached(&self) -> bool {
        self.tunnel.has_line()
    }

    /// Call it before the guest runs again.
    pub fn begin_again(&self) {
        self.rewinds.send_replace(());
    }

    /// Ends its connections, and removes its calls and their checkpoints.
    pub async fn remove(self) {
        self.hooks.is_gone.cancel();
        let _ = self.task.await;
        warn(self.gate.remove().await, "cannot remove a sandbox's calls until the next start");
        self.hooks.forget_calls(u64::MAX).await;
    }
}

async fn carry(
    gate: Arc<Gate>,
    tunnel: Tunnel,
    hooks: Arc<SandboxHooks>,
    mut rewound: watch::Receiver<()>,
    mut resends: bool,
) {
    let shared: Arc<dyn Hooks> = hooks.clone();
    while !hooks.is_gone.is_cancelled() && rewound.has_changed().is_ok() {
        let attach = Attach { session: Id::random().to_string(), resends };
        let stale = rewound.clone();
        tokio::select! {
            () = hooks.is_gone.cancelled() => {}
            _ = rewound.changed() => {}
            () = gate.serve(&tunnel, &shared) => {}
            () = stay_attached(&hooks.handle, &tunnel, attach, stale) => {}
        }
        tunnel.begin_again(false);
        resends = true;
    }
}

async fn stay_attached(handle: &Handle, tunnel: &Tunnel, attach: Attach, rewound: watch::Receiver<()>) {
    let mut published = handle.published.subscribe();
    loop {
        published.mark_unchanged();
        let client = handle.client_if_running().filter(|client| client.can(Ability::Gateway));
        let Some(client) = client.filter(|_| rewound.has_changed().is_ok_and(|is_stale| !is_stale)) else {
            let _ = published.changed().await;
            continue;
        };
        let (mut ended, not_before) = (client.guest.ended.clone(), tokio::time::sleep(RETRY));
        tokio::select! {
            _ = ended.wait_for(Option::is_some) => {}
            _ = async { tokio::join!(client.guest.endpoint.carry(tunnel, attach.clone()), not_before) } => {}
        }
    }
}

impl SandboxHooks {
    /// Removes the checkpoints of the calls up to that number.
    async fn forget_calls(&self, last: u64) {
        let (store, id) = (self.templates.store.clone(), self.handle.id.clone());
        let removed = blocking(move || {
            let old = store.calls_of(&id).into_iter().take_while(|(number, _)| *number <= last);
            old.map(|(_, template)| template.record.name.clone()).try_for_each(|name| store.remove(&name))
        });
        warn(removed.await, "cannot remove the checkpoint of a call");
    }
}

#[async_trait]
impl Hooks for SandboxHooks {
    fn stir(&self) {
        self.handle.activity.stir();
    }

    fn wait_for_model(&self) -> Box<dyn Send + Sync> {
        Box::new(self.handle.activity.begin_call())
    }

    fn is_watched(&self) -> bool {
        Arc::strong_count(&self.handle.viewers) > 1
    }

    fn is_paused(&self) -> bool {
        self.handle.state() != State::Running
    }

    fn time_paused(&self) -> Duration {
        self.handle.activity.time_paused()
    }

    fn idle_ttl(&self) -> Option<Duration> {
        let timers = &self.handle.record().timers;
        timers.pause_after_idle().filter(|_| !timers.is_pinned)
    }

    async fn keep(&self, call: u64, most: u64) {
        let Self { handle, templates, is_gone } = self;
        let kept = async {
            let captured = templates.capture(handle, Store::name_of_call(&handle.id, call));
            let Some((mut draft, _)) = is_gone.run_until_cancelled(captured).await.transpose()? else {
                return Ok(());
            };
            let draft =
                blocking(move || draft.amend(|record| record.call = Some(call)).map(|()| draft)).await?;
            templates.publish(draft, true).await.map(drop)
        };
        warn(kept.await, &format!("cannot keep a checkpoint of call {call} of the sandbox {}", handle.id));
        self.forget_calls(call.saturating_sub(most)).await;
    }

    fn report_refusal(&self, why: String) {
        self.handle.events.emit(Event {
            id: Some(self.handle.id.clone()),
            detail: Some(why),
            ..Event::new("refuse")
        });
    }
}

impl Templates {
    /// A sandbox's calls, oldest first. This blocks, and so does each step if it is `with_bodies`.
    pub fn calls(&self, sandbox: &Handle, with_bodies: bool) -> impl Iterator<Item = Call> + Send + use<> {
        let kept = Vec::from_iter(self.store.calls_of(&sandbox.id).into_keys());
        let calls = sandbox.gate.get().cloned().map(|gate| gate.calls(with_bodies));
        calls
            .into_iter()
            .flatten()
            .map(move |call| Call { has_checkpoint: kept.contains(&call.number), ..call })
    }

    pub fn checkpoint_of_call(&self, sandbox: &Handle, number: u64) -> anyhow::Result<Arc<Template>> {
        let mut kept = self.store.calls_of(&sandbox.id);
        let advice = match kept.keys().next().zip(kept.keys().next_back()) {
            Some((first, last)) => format!("those of calls {first} to {last} are kept"),
            None => "a sandbox keeps them only with --keep-calls (keep_calls)".into(),
        };
        let missing = || {
            Code::TemplateNotFound.error(format!("the sandbox has no checkpoint of call {number}; {advice}"))
        };
        kept.remove(&number).ok_or_else(missing)
    }
}
