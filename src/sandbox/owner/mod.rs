//! The one task that changes a sandbox: its loop, and its end.

mod duties;
mod operations;
mod policy;
mod replace;
mod sleep;
mod survey;

use std::sync::{Arc, OnceLock, atomic::Ordering};

use futures_util::future::OptionFuture;
use tokio::{
    sync::{mpsc, watch},
    time::Instant,
};
use torpor_common::lock;
use torpor_system::{
    blocking,
    entry::Entry,
    error::{Code, Coded, warn},
    fault,
    jobs::{self, Ending},
};

use self::{sleep::Alarm, survey::Surveyed};
use super::{
    Event, Registry, SandboxInfo, Templates,
    gateway::Carrier,
    handle::{BUG, Command, Handle, Killer, QUEUE, Reply, Woken},
    info::Published,
    record::SandboxRecord,
};
use crate::{
    backend::{AnyMachine, Cause, State, Tidied},
    scheduler::{Amounts, Grant, InUse, Resource, Tenure},
};

pub struct Owner {
    registry: Arc<Registry>,
    templates: Arc<Templates>,
    handle: Arc<Handle>,
    entry: Entry,
    machine: AnyMachine,
    commands: mpsc::Receiver<Box<(Command, Arc<InUse>)>>,
    /// What the machine has of the host's.
    holding: Option<Grant>,
    /// A duty has failed, and is not to be tried again before this.
    not_before: Instant,
    /// Set while it has a VMM.
    running_since: Option<Instant>,
    surveyed: Option<Surveyed>,
    alarm: Alarm,
    /// Set once its connections go through the gateway.
    carrier: Option<Carrier>,
    /// When it last woke by itself.
    roused_at: Option<Instant>,
    /// When it is to be packed, if it is still paused by then.
    pack_at: Option<Instant>,
    /// Whoever asked for a create that has not succeeded. It is told once nothing is left.
    creator: Option<Reply<Woken<SandboxInfo>>>,
}

/// Why the owner stops serving.
enum Leave {
    Stopping,
    Die,
    NotCreated(anyhow::Error),
}

impl Owner {
    /// Lists the sandbox and starts its task.
    pub fn spawn(
        templates: &Arc<Templates>,
        entry: Entry,
        record: SandboxRecord,
        machine: AnyMachine,
    ) -> Arc<Handle> {
        let registry = &templates.registry;
        let ((sender, commands), (killer, kills)) = (mpsc::channel(QUEUE), mpsc::unbounded_channel());
        let activity = registry.scheduler.activity(record.timers.unused_since);
        let handle = Arc::new(Handle {
            id: entry.id.clone(),
            published: watch::Sender::new(Published {
                record: record.into(),
                status: machine.status(),
                guest: None,
                survey: None,
                is_roused: false,
            }),
            commands: sender,
            kills: killer,
            is_dying: false.into(),
            activity,
            waiters: Arc::default(),
            seats: Arc::default(),
            viewers: Arc::default(),
            gate: OnceLock::new(),
            scheduler: registry.scheduler.clone(),
            events: registry.events.clone(),
            stopping: registry.stopping.clone(),
        });
        let mut owner = Self {
            registry: registry.clone(),
            templates: templates.clone(),
            carrier: None,
            handle: handle.clone(),
            entry,
            alarm: Alarm::after_restart(machine.status().sleep.as_ref()),
            running_since: None,
            surveyed: None,
            roused_at: None,
            machine,
            commands,
            holding: None,
            not_before: Instant::now(),
            pack_at: None,
            creator: None,
        };
        owner.apply_policy();
        owner.publish();
        registry.insert(handle.clone());
        registry.tasks.spawn(owner.live(kills));
        handle
    }

    // Operations are boxed so that a sandbox which only waits takes little memory.
    async fn live(mut self, mut kills: mpsc::UnboundedReceiver<Killer>) {
        while self.handle.state() != State::Gone {
            let handle = self.handle.clone();
            let killed = async {
                let killer = kills.recv().await;
                handle.is_dying.store(true, Ordering::SeqCst);
                killer
            };
            let (killer, why_not) = match jobs::until(killed, self.serve()).await {
                Ending::Done(Leave::Stopping) => return,
                Ending::Done(Leave::Die) => (None, None),
                Ending::Done(Leave::NotCreated(error)) => (None, Some(error)),
                Ending::Stopped(killer) => (killer, None),
                Ending::Panicked if self.creator.is_some() => (None, Some(Code::Internal.error(BUG))),
                // A sandbox with no owner could never be killed.
                Ending::Panicked => {
                    Box::pin(self.fail(BUG.into())).await;
                    continue;
                }
            };
            handle.is_dying.store(true, Ordering::SeqCst);
            let outcome = Box::pin(self.die()).await.map_err(|error| Coded::from(&error));
            if let Some(creator) = self.creator.take() {
                let _ = creator.send(Err(why_not.unwrap_or_else(|| handle.cut_short())));
            }
            for killer in killer.into_iter().chain(std::iter::from_fn(|| kills.try_recv().ok())) {
                let _ = killer.send(outcome.clone());
            }
        }
    }

    async fn serve(&mut self) -> Leave {
        loop {
            Box::pin(self.note_use()).await;
            let (duty, due) = self.next_duty().unzip();
            let duty = async {
                tokio::time::sleep_until(due?).await;
                duty
            };
            let pack_at = self.pack_at;
            let packing = async {
                tokio::time::sleep_until(pack_at?).await;
                Some(())
            };
            let compacted = OptionFuture::from(if let AnyMachine::MicroVm(vm) = &self.machine {
                vm.compacted()
            } else {
                None
            });
            let left = tokio::select! {
                biased;
                () = self.registry.stopping.cancelled() => Some(Box::pin(self.leave()).await),
                reason = self.machine.stopped() => match self.handle.state() {
                    State::Remains(_) => Some(Leave::Die),
                    _ => {
                        Box::pin(self.fail(reason)).await;
                        None
                    }
                },
                Some(command) = self.commands.recv() => Box::pin(self.obey(command.0)).await.err().map(Leave::NotCreated),
                Some(ring) = self.alarm.rings() => {
                    Box::pin(self.answer_alarm(ring)).await;
                    None
                }
                () = self.handle.activity.changed.notified() => continue,
                Some(duty) = duty => Box::pin(self.attend(duty)).await,
                Some(()) = packing => {
                    self.machine.microvm("packing").into_iter().for_each(|vm| vm.pack());
                    self.publish();
                    None
                }
                Some(()) = compacted => {
                    Box::pin(self.tidy()).await;
                    self.publish();
                    None
                }
            };
            if let Some(left) = left {
                return left;
            }
        }
    }

    async fn leave(&mut self) -> Leave {
        let runs = matches!(self.handle.state(), State::Running | State::Unconfirmed);
        if runs && self.handle.record().backend.saves() && self.registry.pauses_at_stop.load(Ordering::SeqCst)
        {
            let paused = self.fall_asleep(Cause::Shutdown).await;
            if paused.is_err() {
                lock(&self.registry.not_paused).push(self.entry.id.clone());
            }
            warn(paused, "a sandbox's processes will be lost with the host");
        }
        if let AnyMachine::MicroVm(vm) = &mut self.machine {
            vm.stop_compaction().await;
        }
        self.store_last_use().await;
        Leave::Stopping
    }

    async fn tidy(&mut self) {
        if let Some(Tidied { event, start, outcome }) = self.machine.tidy().await {
            let _ = self.report(event, None, start, outcome);
        }
    }

    /// What cannot be removed stays listed, and is marked as rubbish for the next start.
    async fn die(&mut self) -> anyhow::Result<()> {
        let (start, entry) = (Instant::now(), self.entry.clone());
        while self.commands.try_recv().is_ok() {}
        warn(blocking(move || entry.condemn()).await, "cannot mark a sandbox as killed");
        let _ = fault::step("kill.condemned");
        self.handle.published.send_modify(|published| published.guest = None);
        let released = self.machine.destroy().await;
        (self.holding, self.alarm) = (None, Alarm::default());
        OptionFuture::from(self.carrier.take().map(Carrier::remove)).await;
        let _ = fault::step("kill.stopped");
        if released.is_err() {
            let _ = self.report("kill", None, start, released);
            return Ok(());
        }
        let (entry, slot) = (self.entry.clone(), self.registry.scheduler.slot().await);
        let removed = blocking(move || entry.remove()).await;
        drop(slot);
        let removed = removed.map_err(|error| {
            anyhow::Error::from(error).context("the sandbox has ended, but its files remain")
        });
        let mut status = self.machine.status();
        match &removed {
            Ok(()) => self.registry.remove(&self.entry.id),
            Err(error) => {
                status.state = State::Remains(format!("{}; then kill it again", Coded::from(error)))
            }
        }
        self.handle.published.send_modify(|published| published.status = status);
        let id = Some(self.entry.id.clone());
        self.registry.events.emit(Event { id, ..Event::outcome("kill", start.elapsed(), &removed) });
        removed
    }

    /// Tells clients and the scheduler where the machine stands.
    fn publish(&mut self) {
        let (status, activity) = (self.machine.status(), &self.handle.activity);
        if status.sleep.is_none() {
            self.alarm = Alarm::default();
        }
        let holds = status.holds + Amounts::of(Resource::Descriptors, self.alarm.descriptors());
        let (gauge, is_running) = (status.gauge.clone(), status.state == State::Running);
        self.running_since =
            (is_running || gauge.is_some()).then(|| self.running_since.unwrap_or_else(Instant::now));
        self.surveyed.take_if(|_| !is_running);
        // A guest that is waiting for its turn has been kept from its work, so no timer counts that time.
        if !is_running {
            activity.set_working(status.sleep.as_ref().is_some_and(|sleep| sleep.has_work));
        }
        self.pack_at = match &self.machine {
            AnyMachine::MicroVm(vm) if status.state == State::Paused => {
                vm.packs_after().map(|after| self.pack_at.unwrap_or(Instant::now() + after))
            }
            _ => None,
        };
        // Only a pause gives back the memory that a guest has freed, and a pinned one goes on straight after it.
        let freed = gauge
            .as_ref()
            .zip(self.surveyed.as_ref())
            .map(|(gauge, last)| gauge.has_freed_much(last.findings.memory_used));
        let is_pinned = self.handle.record().timers.is_pinned && freed != Some(true);
        // Its room goes first. Otherwise the scheduler could see it as staying, and ask another sandbox to leave too.
        if gauge.is_none() && holds == Amounts::default() {
            self.holding = None;
        } else {
            self.holding
                .get_or_insert_with(|| self.registry.scheduler.impose(activity.clone()))
                .set(gauge, holds);
        }
        activity.set_tenure(self.running_since.map(|since| Tenure {
            since,
            not_before: self.not_before,
            is_pinned,
        }));
        let guest = is_running.then(|| self.machine.guest().ok()).flatten();
        self.handle.published.send_modify(|published| {
            if let Some(profile) = status.profile.as_deref().filter(|new| **new != published.record.profile) {
                Arc::make_mut(&mut published.record).profile = profile.clone();
            }
            (published.status, published.guest, published.is_roused) =
                (status, guest, self.alarm.is_raised());
            published.survey = self.surveyed.as_ref().map(|last| (last.uses, last.findings.clone()));
        });
    }

    /// Publishes where an operation has left the machine, and how it went.
    fn report<T>(
        &mut self,
        event: &str,
        detail: Option<&str>,
        start: Instant,
        outcome: anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        self.publish();
        self.emit(event, detail, start, outcome)
    }

    fn emit<T>(
        &self,
        event: &str,
        detail: Option<&str>,
        start: Instant,
        outcome: anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        self.registry.events.emit(Event {
            id: Some(self.entry.id.clone()),
            state: Some((&self.machine.status().state).into()),
            detail: detail.map(Into::into),
            ..Event::outcome(event, start.elapsed(), &outcome)
        });
        outcome
    }
}
