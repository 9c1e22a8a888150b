//! The one task that changes a sandbox.

use std::{panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures_util::FutureExt;
use tokio::{sync::mpsc, time::Instant};
use tokio_util::sync::CancellationToken;

use super::{
    Event, IdleAction, Sandboxes, State,
    activity::{Activity, InUse},
    admission::Charge,
    handle::{Command, Handle, Published, QUEUE, Reply, SandboxInfo},
    record::SandboxRecord,
    state::{Request, Verdict, judge},
};
use crate::{
    backend::{Backend, Machine, Phase, Status},
    host::{blocking, entry::Entry, error::Code, fault, lock},
    template::Template,
};

/// Between tries at something that the owner does unasked.
const RETRY: Duration = Duration::from_secs(2);

pub struct Owner {
    service: Arc<Sandboxes>,
    handle: Arc<Handle>,
    entry: Entry,
    machine: Box<dyn Machine>,
    commands: mpsc::Receiver<Box<(Command, Arc<InUse>)>>,
    /// Held while the machine may have a VMM.
    charge: Option<Charge>,
    not_before: Instant,
}

/// What the owner does when nobody asks for anything.
#[derive(Clone, Copy)]
enum Duty {
    Confirm,
    Pause(&'static str),
    Expire,
}

impl Owner {
    /// Lists the sandbox and starts its task. With `created`, the task creates it first.
    pub fn spawn(
        service: &Arc<Sandboxes>,
        entry: Entry,
        record: SandboxRecord,
        machine: Box<dyn Machine>,
        created: Option<Reply<SandboxInfo>>,
    ) -> Arc<Handle> {
        let (status, activity) = (machine.status(), Activity::new());
        let charge =
            status.vmm_pid.map(|_| service.admission.impose(record.profile.shape.memory, activity.clone()));
        let (sender, commands) = mpsc::channel(QUEUE);
        let handle = Arc::new(Handle {
            id: entry.id.clone(),
            published: Published { record: record.into(), state: (&status.phase).into(), status }.into(),
            commands: sender,
            activity,
            doomed: CancellationToken::new(),
            gone: CancellationToken::new(),
        });
        lock(&service.registry).insert(entry.id.clone(), handle.clone());
        let not_before = Instant::now();
        let owner = Self {
            service: service.clone(),
            handle: handle.clone(),
            entry,
            machine,
            commands,
            charge,
            not_before,
        };
        service.owners.spawn(owner.live(created));
        handle
    }

    // Operations are boxed so that a sandbox which only waits takes little memory.
    async fn live(mut self, created: Option<Reply<SandboxInfo>>) {
        let doomed = self.handle.doomed.clone();
        if let Some(reply) = created {
            match doomed.run_until_cancelled(Box::pin(self.create())).await {
                Some(Ok(())) => drop(reply.send(Ok(self.handle.info()))),
                failed => {
                    doomed.cancel();
                    Box::pin(self.die()).await;
                    return failed.and_then(Result::err).map_or((), |error| drop(reply.send(Err(error))));
                }
            }
        }
        while let Some(served) =
            doomed.run_until_cancelled(AssertUnwindSafe(self.serve()).catch_unwind()).await
        {
            match served {
                Ok(()) if !doomed.is_cancelled() => return,
                Ok(()) => {}
                // A sandbox with no owner could never be killed.
                Err(_) => Box::pin(self.fail("torpor met a bug; see its log".into())).await,
            }
        }
        Box::pin(self.die()).await;
    }

    /// Returns when the daemon stops, or the sandbox expires.
    async fn serve(&mut self) {
        while !self.handle.doomed.is_cancelled() {
            let (duty, due) = self.next_duty().unzip();
            let duty = async {
                tokio::time::sleep_until(due?).await;
                duty
            };
            tokio::select! {
                biased;
                () = self.service.stopping.cancelled() => return,
                reason = self.machine.stopped() => match self.is_lingering() {
                    true => self.handle.doomed.cancel(),
                    false => Box::pin(self.fail(reason)).await,
                },
                Some(command) = self.commands.recv() => Box::pin(self.obey(command.0)).await,
                () = self.handle.activity.changed.notified() => continue,
                Some(duty) = duty => Box::pin(self.attend(duty)).await,
            }
            Box::pin(self.tidy()).await;
        }
    }

    fn next_duty(&self) -> Option<(Duty, Instant)> {
        let (record, activity) = (self.handle.record(), &self.handle.activity);
        let expiry = || Some(activity.idle_since()? + record.idle_ttl?);
        let (duty, due) = match (self.phase(), record.idle_action) {
            _ if self.is_lingering() => return None,
            (Phase::Unconfirmed, _) => (Duty::Confirm, self.not_before),
            (Phase::Running, _) if activity.is_asked_to_leave() => {
                (Duty::Pause("to make room"), self.not_before)
            }
            (Phase::Running, IdleAction::Pause) => (Duty::Pause("idle"), expiry()?),
            (_, IdleAction::Kill) => (Duty::Expire, expiry()?),
            _ => return None,
        };
        Some((duty, due.max(self.not_before)))
    }

    async fn attend(&mut self, duty: Duty) {
        let outcome = match duty {
            Duty::Confirm => self.confirm().await,
            _ if self.handle.activity.idle_since().is_none() => Ok(()),
            Duty::Pause(why) => self.pause(Some(why)).await,
            Duty::Expire => return self.handle.doomed.cancel(),
        };
        if outcome.is_err() {
            // Counting it as used sends admission to another sandbox.
            drop(self.handle.activity.begin());
            self.not_before = Instant::now() + RETRY;
        }
    }

    async fn obey(&mut self, command: Command) {
        match command {
            Command::Pause(reply) => drop(reply.send(self.pause(None).await.map(|()| self.handle.info()))),
            Command::Resume(reply) => drop(reply.send(self.resume().await.map(|()| self.handle.info()))),
            Command::Lease(reply) => {
                drop(reply.send(self.resume().await.and_then(|()| self.machine.guest())))
            }
            Command::Snapshot(draft, reply) => {
                let saved = async {
                    self.permits(Request::Snapshot).await?;
                    let start = Instant::now();
                    let saved = self.machine.snapshot(&draft).await;
                    self.report("snapshot", None, start, saved)
                };
                let saved = saved.await;
                drop(draft);
                let _ = reply.send(saved);
            }
            Command::Rollback(snapshot, reply) => {
                drop(reply.send(self.rollback(snapshot).await.map(|()| self.handle.info())));
            }
            // Its record is marked as rubbish, and must stay so.
            Command::SetIdle(.., reply) if self.is_lingering() => {
                drop(reply.send(Err(Code::Conflict.error("the sandbox has been killed"))));
            }
            Command::SetIdle(idle_ttl, action, reply) => {
                let old = self.handle.record();
                let record = SandboxRecord {
                    idle_ttl,
                    idle_action: action.unwrap_or(old.idle_action),
                    ..(*old).clone()
                };
                // Not on another thread, where it could put the record back after a kill.
                let store = |()| Ok(tokio::task::block_in_place(|| self.entry.rewrite(&record))?);
                let stored = record.check_idle().and_then(store);
                let _ = reply.send(stored.map(|()| {
                    lock(&self.handle.published).record = record.into();
                    self.handle.info()
                }));
            }
        }
    }

    /// Says whether there is anything to do.
    async fn permits(&mut self, request: Request) -> anyhow::Result<bool> {
        loop {
            match judge(&self.phase(), request) {
                Verdict::Proceed => return Ok(true),
                Verdict::Repeat => return Ok(false),
                Verdict::Confirm => self.confirm().await?,
                Verdict::Deny(reason) => {
                    let remedy = match self.handle.record().backend {
                        _ if self.is_lingering() => "",
                        Backend::Microvm => "; kill it, or roll it back to a snapshot",
                        Backend::Cape => "; kill it",
                    };
                    return Err(
                        Code::SandboxFailed.error(format!("the sandbox has failed: {reason}{remedy}"))
                    );
                }
            }
        }
    }

    async fn create(&mut self) -> anyhow::Result<()> {
        let (start, _in_use) = (Instant::now(), self.handle.activity.begin());
        let created = async {
            self.admit().await?;
            tokio::task::block_in_place(|| self.entry.begin(&*self.handle.record()))?;
            fault::step("create.begun")?;
            self.machine.create().await?;
            fault::step("create.started")?;
            Ok(self.entry.commit()?)
        };
        let created = created.await;
        self.report("create", None, start, created)?;
        self.tidy().await;
        Ok(())
    }

    async fn confirm(&mut self) -> anyhow::Result<()> {
        let start = Instant::now();
        let confirmed = self.machine.confirm().await;
        self.report("adopt", None, start, confirmed)
    }

    async fn pause(&mut self, why: Option<&str>) -> anyhow::Result<()> {
        if !self.permits(Request::Pause).await? {
            return Ok(());
        }
        let start = self.announce(State::Pausing);
        let paused = self.machine.pause().await;
        self.report("pause", why, start, paused)
    }

    async fn resume(&mut self) -> anyhow::Result<()> {
        if !self.permits(Request::Resume).await? {
            return Ok(());
        }
        let start = self.announce(State::Resuming);
        let resumed = async {
            self.admit().await?;
            self.machine.resume().await
        };
        let resumed = resumed.await;
        self.report("resume", None, start, resumed)
    }

    async fn rollback(&mut self, snapshot: Arc<Template>) -> anyhow::Result<()> {
        self.permits(Request::Rollback).await?;
        let (start, was_paused, name) =
            (Instant::now(), self.phase() == Phase::Paused, snapshot.record.name.clone());
        let swapped = self.machine.rollback(snapshot).await;
        // A running sandbox keeps its room, and does not queue again.
        let charge = self.charge.take_if(|_| swapped.is_ok());
        self.report("rollback", Some(&name), start, swapped)?;
        self.charge = charge;
        if was_paused { Ok(()) } else { self.resume().await }
    }

    async fn admit(&mut self) -> anyhow::Result<()> {
        let memory = self.handle.record().profile.shape.memory;
        if self.charge.is_none() && self.handle.record().backend == Backend::Microvm {
            self.charge =
                Some(self.service.admission.admit(memory, Some(self.handle.activity.clone())).await?);
        }
        Ok(())
    }

    async fn tidy(&mut self) {
        let start = Instant::now();
        match self.machine.tidy().await {
            Ok(false) => {}
            merged => drop(self.report("merge", None, start, merged)),
        }
    }

    async fn fail(&mut self, reason: String) {
        self.machine.fail(reason.clone()).await;
        let _ = self.report::<()>("fail", None, Instant::now(), Err(Code::SandboxFailed.error(reason)));
    }

    /// Never fails. What cannot be removed now is marked as rubbish, for the next start.
    async fn die(mut self) {
        let start = Instant::now();
        self.commands.close();
        while self.commands.try_recv().is_ok() {}
        let entry = self.entry.clone();
        let condemned = blocking(move || entry.condemn()).await;
        let _ = fault::step("kill.condemned");
        self.machine.destroy().await;
        self.charge = None;
        let _ = fault::step("kill.stopped");
        if let Status { lingering: true, phase: Phase::Failed(why), .. } = self.machine.status() {
            let (id, outcome) = (Some(self.entry.id.clone()), Err::<(), _>(Code::CapeFailed.error(why)));
            // A kill cannot be taken back, so what is left needs a new handle to be killed by.
            Self::spawn(&self.service, self.entry, (*self.handle.record()).clone(), self.machine, None);
            let event = Event::outcome("kill", start.elapsed(), &outcome);
            self.service.events.emit(Event { id, state: Some(State::Failed), ..event });
            return self.handle.gone.cancel();
        }
        let entry = self.entry.clone();
        // File work that the kill cut into may still be adding to the directory.
        let removed =
            blocking(move || (0..20).fold(entry.remove(), |removed, _| removed.or_else(|_| entry.remove())));
        let removed = removed.await.or_else(|error| condemned.and(Err(error))).map_err(Into::into);
        lock(&self.service.registry).remove(&self.entry.id);
        let id = Some(self.entry.id.clone());
        self.service.events.emit(Event { id, ..Event::outcome("kill", start.elapsed(), &removed) });
        self.handle.gone.cancel();
    }

    fn phase(&self) -> Phase {
        lock(&self.handle.published).status.phase.clone()
    }

    fn is_lingering(&self) -> bool {
        lock(&self.handle.published).status.lingering
    }

    fn announce(&self, state: State) -> Instant {
        lock(&self.handle.published).state = state;
        Instant::now()
    }

    /// Publishes where an operation has left the machine.
    fn report<T>(
        &mut self,
        event: &str,
        detail: Option<&str>,
        start: Instant,
        outcome: anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let status = self.machine.status();
        let state = State::from(&status.phase);
        if matches!(state, State::Paused | State::Failed) {
            self.charge = None;
            self.handle.activity.has_left();
        }
        let mut published = lock(&self.handle.published);
        (published.state, published.status) = (state, status);
        drop(published);
        self.service.events.emit(Event {
            id: Some(self.entry.id.clone()),
            state: Some(state),
            detail: detail.map(Into::into),
            ..Event::outcome(event, start.elapsed(), &outcome)
        });
        outcome
    }
}
