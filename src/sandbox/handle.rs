//! A sandbox as everyone but its owner has it: a published copy to read, and a queue to ask on.

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    time::SystemTime,
};

use tokio::{
    sync::{mpsc, oneshot, watch},
    time::Instant,
};
use tokio_util::sync::CancellationToken;
use torpor_gateway::{Gate, PolicyChanges};
use torpor_system::{
    blocking,
    error::{Code, Coded, stopping},
    id::Id,
};

use super::{
    Event, GuestClient, Labels, Ports, SandboxInfo, StateName, TimerChanges, Why, events::Events,
    info::Published, record::SandboxRecord,
};
use crate::{
    backend::{Guest, Logs, SnapshotSizes, State},
    metrics::Metrics,
    scheduler::{Activity, Asker, Demand, Grant, InUse, Request, Scheduler},
    template::{Defaults, Draft, Template},
};

/// Requests that may wait for one sandbox's owner.
pub const QUEUE: usize = 1024;
/// A VMM carries 1,023 vsock connections, and a handshake must still find one.
const MOST_CLIENTS: usize = 1000;

pub type Reply<T> = oneshot::Sender<anyhow::Result<T>>;
pub type Killer = oneshot::Sender<Result<(), Coded>>;

/// An owner never waits for room. It sends the asker to get some.
pub enum Woken<T> {
    Running(T),
    NeedsRoom(Demand),
}

/// A sandbox as it was at the instant of a snapshot.
pub struct Original {
    pub record: Arc<SandboxRecord>,
    pub is_paused: bool,
}

pub enum Command {
    Pause(Reply<SandboxInfo>),
    /// As [`Handle::keep`].
    Keep(Reply<SandboxInfo>),
    /// The first one creates the sandbox.
    Resume(Option<Grant>, Reply<Woken<SandboxInfo>>),
    Connect(Option<Grant>, Reply<Woken<Guest>>),
    Snapshot(Draft, Reply<Original>),
    /// With no snapshot, it is to the last pause.
    Rollback(Option<Arc<Template>>, Option<Grant>, Reply<Woken<SandboxInfo>>),
    /// With whether it is forced.
    Reboot(bool, crate::template::Sizing, Option<Grant>, Reply<Woken<SandboxInfo>>),
    SetPolicy(Box<PolicyChanges>, Reply<SandboxInfo>),
    /// Changes its record.
    Amend(Box<Amendment>, Reply<SandboxInfo>),
}

pub(super) type Amendment = dyn Fn(&mut SandboxRecord) + Send;

pub struct Handle {
    pub id: Id,
    pub(super) published: watch::Sender<Published>,
    pub(super) commands: mpsc::Sender<Box<(Command, Arc<InUse>)>>,
    pub(super) kills: mpsc::UnboundedSender<Killer>,
    pub(super) is_dying: AtomicBool,
    pub(super) activity: Arc<Activity>,
    /// Has a clone for each request that is waiting for room.
    pub(super) waiters: Arc<()>,
    /// And this, for each that is connected to the guest.
    pub(super) seats: Arc<()>,
    /// And this, for each that follows a terminal.
    pub(super) viewers: Arc<()>,
    pub(super) gate: OnceLock<Arc<Gate>>,
    pub(super) scheduler: Arc<Scheduler>,
    pub(super) events: Events,
    pub(super) stopping: CancellationToken,
}

impl Handle {
    pub fn info(&self) -> SandboxInfo {
        let published = self.published.borrow();
        let (info, state) = (published.info(&self.id, &self.activity), self.name_of(&published.status.state));
        SandboxInfo {
            state,
            why: if state == info.state { info.why } else { Some(Why::WaitingForRoom) },
            ..info
        }
    }

    pub(super) fn name_of(&self, state: &State) -> StateName {
        if *state == State::Paused && Arc::strong_count(&self.waiters) > 1 {
            StateName::Resuming
        } else {
            state.into()
        }
    }

    pub(super) fn record(&self) -> Arc<SandboxRecord> {
        self.published.borrow().record.clone()
    }

    pub(super) fn state(&self) -> State {
        self.published.borrow().status.state.clone()
    }

    pub fn recorded_sizes(&self) -> Option<SnapshotSizes> {
        self.published.borrow().status.sizes.clone()
    }

    pub async fn metrics(&self) -> Metrics {
        let meter = self.published.borrow().status.meter.clone();
        meter.read().await
    }

    pub async fn logs(&self) -> Logs {
        let journal = self.published.borrow().status.journal.clone();
        blocking(move || journal.read()).await
    }

    pub(super) async fn create(&self) -> anyhow::Result<SandboxInfo> {
        Ok(self.wake(Command::Resume).await?.0)
    }

    pub async fn pause(&self) -> anyhow::Result<SandboxInfo> {
        self.record().backend.check_saves("pause")?;
        self.ask(Command::Pause).await
    }

    pub async fn resume(&self) -> anyhow::Result<SandboxInfo> {
        self.until(|state| *state != State::Creating).await;
        Ok(self.wake(Command::Resume).await?.0)
    }

    /// A client for its guest agent. This wakes the sandbox if it is paused.
    pub async fn client(&self) -> anyhow::Result<GuestClient> {
        let seat = self.seat()?;
        Ok(GuestClient { seat: Some(seat), ..self.another_client().await? })
    }

    /// The same, for a request that has been counted already.
    pub(super) async fn another_client(&self) -> anyhow::Result<GuestClient> {
        self.until(|state| *state != State::Creating).await;
        let (guest, in_use) = self.wake(Command::Connect).await?;
        Ok(GuestClient { guest, defaults: self.defaults(&self.record()), seat: None, _in_use: Some(in_use) })
    }

    /// A client that does not wake the sandbox or reset its idle timer, if the sandbox is running now.
    pub fn client_if_running(&self) -> Option<GuestClient> {
        let published = self.published.borrow();
        let is_live =
            |guest: &Guest| published.status.state == State::Running && guest.ended.borrow().is_none();
        let guest = published.guest.clone().filter(is_live)?;
        Some(GuestClient { guest, defaults: self.defaults(&published.record), seat: None, _in_use: None })
    }

    fn defaults(&self, record: &SandboxRecord) -> Defaults {
        let mut defaults = record.profile.defaults.clone();
        defaults.env.extend(self.gate.get().into_iter().flat_map(|gate| gate.env()));
        defaults
    }

    /// As [`Self::client_if_running`], once something else has woken it.
    pub async fn when_running(&self) -> anyhow::Result<GuestClient> {
        let mut published = self.published.subscribe();
        loop {
            if let Some(client) = self.client_if_running() {
                return Ok(client);
            }
            if let State::Failed(reason) | State::Remains(reason) = self.state() {
                return Err(Code::SandboxFailed.error(format!("the sandbox has failed: {reason}")));
            }
            tokio::select! {
                _ = published.changed() => {}
                () = self.commands.closed() => return Err(self.cut_short()),
            }
        }
    }

    /// Counts a request against the limit on connections to the guest, until it is dropped.
    pub fn seat(&self) -> anyhow::Result<Arc<()>> {
        if Arc::strong_count(&self.seats) > MOST_CLIENTS {
            let message =
                format!("temporarily unavailable: {MOST_CLIENTS} requests are using this sandbox already");
            return Err(Code::Busy.error(message));
        }
        Ok(self.seats.clone())
    }

    /// Counts as use until it is dropped, and wakes nothing.
    pub fn hold(&self) -> InUse {
        self.activity.begin()
    }

    /// For a request that only waits for a command, once the sandbox is running. No timer kills the sandbox for idleness
    /// until this is dropped, but it may sleep while the command only waits too.
    pub fn attend(&self) -> InUse {
        let may_sleep =
            self.published.borrow().guest.as_ref().is_some_and(|guest| guest.sleeps_under_commands);
        if may_sleep { self.activity.begin_waiting() } else { self.hold() }
    }

    /// When its first timer runs out, if nothing uses it from now on.
    pub fn expiry(&self) -> Option<SystemTime> {
        let timers = &self.record().timers;
        let idle = timers.active_ttl().into_iter().chain(timers.kill_unused);
        idle.map(|time| self.activity.last_used() + time).chain(timers.kill_at).min()
    }

    /// Whether [`Self::keep`] is in force.
    pub fn is_kept(&self) -> bool {
        self.record().timers.is_kept
    }

    pub fn profile(&self) -> crate::template::VmProfile {
        self.record().profile.clone()
    }

    pub fn ports(&self) -> Ports {
        self.record().ports.clone()
    }

    pub(super) async fn snapshot(&self, draft: Draft) -> anyhow::Result<Original> {
        self.ask(|reply| Command::Snapshot(draft, reply)).await
    }

    /// Goes back to a snapshot, or else to the last pause. A paused sandbox stays paused. Any other is running afterwards.
    pub async fn rollback(&self, snapshot: Option<Arc<Template>>) -> anyhow::Result<SandboxInfo> {
        let own = &self.record().profile;
        let differs = |other: &crate::template::VmProfile| {
            let can_mount = own.mounts.is_empty() || other.abilities.has(torpor_protocol::Ability::Mounts);
            // Only a guest that is to have some mounts is told to give up others.
            own.shape != other.shape
                || own.agent != other.agent
                || !can_mount
                || own.mounts.is_empty() && !other.mounts.is_empty()
        };
        if let Some(snapshot) = snapshot.as_ref().filter(|snapshot| differs(&snapshot.record.profile)) {
            return Err(Code::Conflict.error(format!(
                "{:?} is of a different kind of VM than the sandbox; create a sandbox from it instead",
                snapshot.record.name
            )));
        }
        self.until(|state| *state != State::Creating).await;
        Ok(self.wake(|room, reply| Command::Rollback(snapshot.clone(), room, reply)).await?.0)
    }

    /// Boots it afresh on its own disk. It is running afterwards.
    pub async fn reboot(&self, force: bool, sizing: crate::template::Sizing) -> anyhow::Result<SandboxInfo> {
        self.record().backend.check_saves("reboot")?;
        self.until(|state| *state != State::Creating).await;
        Ok(self.wake(|room, reply| Command::Reboot(force, sizing, room, reply)).await?.0)
    }

    /// This counts as use.
    pub async fn set_timers(&self, changes: TimerChanges) -> anyhow::Result<SandboxInfo> {
        let change = changes.dated();
        self.amend(move |record| change(&mut record.timers)).await
    }

    /// Pauses it, and puts off an idle TTL that would kill it until it next runs.
    pub async fn keep(&self) -> anyhow::Result<SandboxInfo> {
        self.record().backend.check_saves("pause")?;
        self.ask(Command::Keep).await
    }

    /// Its connections go through the gateway from now on. A paused sandbox stays paused.
    pub async fn set_policy(&self, changes: PolicyChanges) -> anyhow::Result<SandboxInfo> {
        self.ask(|reply| Command::SetPolicy(changes.into(), reply)).await
    }

    pub async fn set_labels(&self, labels: Labels) -> anyhow::Result<SandboxInfo> {
        self.amend(move |record| record.metadata.clone_from(&labels)).await
    }

    async fn amend(
        &self,
        change: impl Fn(&mut SandboxRecord) + Send + 'static,
    ) -> anyhow::Result<SandboxInfo> {
        self.ask(|reply| Command::Amend(Box::new(change), reply)).await
    }

    /// Begins at once. It completes when the process and the files are gone, or when the sandbox is
    /// listed with what its backend has yet to release. It fails if files remain.
    pub fn kill(&self) -> impl Future<Output = anyhow::Result<()>> {
        let (killer, outcome) = oneshot::channel();
        let _ = self.kills.send(killer);
        async {
            match outcome.await {
                Ok(outcome) => Ok(outcome?),
                Err(_) if self.state() == State::Gone => Ok(()),
                Err(_) => Err(stopping()),
            }
        }
    }

    /// Kills a sandbox that nobody has been told of. What remains of one is left for someone to see.
    pub(super) fn discard(&self) -> impl Future<Output = Option<anyhow::Result<()>>> {
        futures_util::future::OptionFuture::from(
            (!matches!(self.state(), State::Remains(_))).then(|| self.kill()),
        )
    }

    /// Returns too if the sandbox has no owner any more.
    pub(super) async fn until(&self, holds: impl Fn(&State) -> bool) {
        let mut published = self.published.subscribe();
        tokio::select! {
            biased;
            _ = published.wait_for(|published| holds(&published.status.state)) => {}
            () = self.commands.closed() => {}
        }
    }

    /// Asks until the sandbox runs, and gets it room in between. The whole wait has one deadline.
    async fn wake<T>(
        &self,
        command: impl Fn(Option<Grant>, Reply<Woken<T>>) -> Command,
    ) -> anyhow::Result<(T, Arc<InUse>)> {
        let (arrival, in_use, mut room) = (Instant::now(), Arc::new(self.activity.begin()), None);
        loop {
            let demand = match self.send(|reply| command(room.take(), reply), in_use.clone()).await? {
                Woken::Running(value) => return Ok((value, in_use)),
                Woken::NeedsRoom(demand) => demand,
            };
            let (is_new, activity, _waiting) =
                (self.state() == State::Creating, Some(self.activity.clone()), self.waiters.clone());
            let asker = if is_new { Asker::Creator } else { Asker::Client };
            room = tokio::select! {
                biased;
                // Another request has woken it, or it has been killed.
                () = self.until(|state| !state.needs_room()) => None,
                granted = self.scheduler.admit(Request { demand, arrival, asker, activity }) => Some(self.note_refusal(granted, is_new, arrival)?),
            };
        }
    }

    /// The owner never hears of a start that got no room, so this is the only word of it.
    fn note_refusal(
        &self,
        granted: anyhow::Result<Grant>,
        is_new: bool,
        arrival: Instant,
    ) -> anyhow::Result<Grant> {
        if granted.is_err() {
            let event = Event::outcome(if is_new { "create" } else { "resume" }, arrival.elapsed(), &granted);
            self.events.emit(Event {
                id: Some(self.id.clone()),
                state: Some((&self.state()).into()),
                ..event
            });
        }
        granted
    }

    async fn ask<T>(&self, command: impl FnOnce(Reply<T>) -> Command) -> anyhow::Result<T> {
        self.until(|state| *state != State::Creating).await;
        self.send(command, self.activity.begin().into()).await
    }

    async fn send<T>(
        &self,
        command: impl FnOnce(Reply<T>) -> Command,
        in_use: Arc<InUse>,
    ) -> anyhow::Result<T> {
        let (reply, answer) = oneshot::channel();
        if let Err(mpsc::error::TrySendError::Full(_)) =
            self.commands.try_send((command(reply), in_use).into())
        {
            let message =
                format!("temporarily unavailable: {QUEUE} requests are waiting for this sandbox already");
            return Err(Code::Busy.error(message));
        }
        answer.await.map_err(|_| self.cut_short())?
    }

    /// Why an owner has dropped a request.
    pub(super) fn cut_short(&self) -> anyhow::Error {
        if self.is_dying.load(Ordering::SeqCst) {
            Code::Interrupted.error("the sandbox was killed before this finished")
        } else if self.stopping.is_cancelled() {
            stopping()
        } else {
            Code::Internal.error(BUG)
        }
    }
}

pub const BUG: &str = "torpor met a bug; see its log";
