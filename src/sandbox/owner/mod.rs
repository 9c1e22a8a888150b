//! The one task that changes a sandbox: its loop, and its end.

mod duties;
mod operations;
mod replace;

use std::sync::{Arc, atomic::Ordering};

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

use super::{
    Event, Registry, SandboxInfo,
    handle::{BUG, Command, Handle, Killer, QUEUE, Reply, Woken},
    info::Published,
    record::SandboxRecord,
};
use crate::{
    backend::{AnyMachine, State, Tidied},
    scheduler::{Amounts, Grant, InUse},
};

pub struct Owner {
    registry: Arc<Registry>,
    handle: Arc<Handle>,
    entry: Entry,
    machine: AnyMachine,
    commands: mpsc::Receiver<Box<(Command, Arc<InUse>)>>,
    /// What the machine has of the host's.
    holding: Option<Grant>,
    not_before: Instant,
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
        registry: &Arc<Registry>,
        entry: Entry,
        record: SandboxRecord,
        machine: AnyMachine,
    ) -> Arc<Handle> {
        let ((sender, commands), (killer, kills)) = (mpsc::channel(QUEUE), mpsc::unbounded_channel());
        let activity = registry.scheduler.activity(record.timers.unused_since);
        let handle = Arc::new(Handle {
            id: entry.id.clone(),
            published: watch::Sender::new(Published {
                record: record.into(),
                status: machine.status(),
                guest: None,
            }),
            commands: sender,
            kills: killer,
            is_dying: false.into(),
            activity,
            waiters: Arc::default(),
            followers: Arc::default(),
            scheduler: registry.scheduler.clone(),
            events: registry.events.clone(),
            stopping: registry.stopping.clone(),
        });
        let mut owner = Self {
            registry: registry.clone(),
            handle: handle.clone(),
            entry,
            machine,
            commands,
            holding: None,
            not_before: Instant::now(),
            pack_at: None,
            creator: None,
        };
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
            let paused = self.pause(Some("for a shutdown")).await;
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
        self.holding = None;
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
        let holds = status.holds;
        self.pack_at = match &self.machine {
            AnyMachine::MicroVm(vm) if status.state == State::Paused => {
                vm.packs_after().map(|after| self.pack_at.unwrap_or(Instant::now() + after))
            }
            _ => None,
        };
        activity.may_leave_from((status.state == State::Running).then_some(self.not_before));
        let guest = (status.state == State::Running).then(|| self.machine.guest().ok()).flatten();
        self.handle.published.send_modify(|published| {
            if let Some(profile) = status.profile.as_deref().filter(|new| **new != published.record.profile) {
                Arc::make_mut(&mut published.record).profile = profile.clone();
            }
            (published.status, published.guest) = (status, guest);
        });
        match &self.holding {
            _ if holds == Amounts::default() => self.holding = None,
            Some(grant) => grant.resize(holds),
            None => self.holding = Some(self.registry.scheduler.impose(holds, activity.clone())),
        }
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
