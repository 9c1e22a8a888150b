//! What an owner does for each request.

use anyhow::Context;
use tokio::time::Instant;
use torpor_system::{blocking, durable, error::Code, fault};

use super::{Owner, duties::MAKE_ROOM};
use crate::{
    backend::{Request, Sleep, State, Verdict},
    sandbox::{
        SandboxInfo,
        handle::{Amendment, Command, Original, Reply, Woken},
        record::SandboxRecord,
    },
    scheduler::Grant,
    template::Draft,
};

impl Owner {
    /// Fails only if the command was a create, and that failed.
    pub(super) async fn obey(&mut self, command: Command) -> anyhow::Result<()> {
        self.note_use().await;
        match command {
            Command::Resume(room, reply) if self.handle.state() == State::Creating => {
                return self.create(room, reply).await;
            }
            // Nobody is left to use the sandbox.
            Command::Resume(_, reply) if reply.is_closed() => {}
            Command::Connect(_, reply) if reply.is_closed() => {}
            Command::Resume(room, reply) => drop(reply.send(self.wake(room, |owner| Ok(owner.info())).await)),
            Command::Connect(room, reply) => {
                drop(reply.send(self.wake(room, |owner| owner.machine.guest()).await))
            }
            Command::Pause(reply) => drop(reply.send(self.pause(None).await.map(|()| self.info()))),
            Command::Keep(reply) => drop(reply.send(self.keep().await.map(|()| self.info()))),
            Command::Snapshot(draft, reply) => drop(reply.send(self.snapshot(draft).await)),
            Command::Rollback(snapshot, room, reply) => drop(reply.send(self.rollback(snapshot, room).await)),
            Command::Reboot(force, sizing, room, reply) => {
                drop(reply.send(self.reboot(force, sizing, room).await))
            }
            Command::SetPolicy(changes, reply) => {
                drop(reply.send(self.set_policy(*changes).await.map(|()| self.info())))
            }
            Command::Amend(change, reply) => {
                let amended = self.amend(change).await;
                self.publish();
                drop(reply.send(amended.map(|()| self.info())));
            }
        }
        Ok(())
    }

    pub(super) fn info(&self) -> SandboxInfo {
        self.handle.published.borrow().info(&self.entry.id, &self.handle.activity)
    }

    /// Says whether there is anything to do.
    pub(super) async fn permits(&mut self, request: Request) -> anyhow::Result<bool> {
        loop {
            let state = self.handle.state();
            match state.judge(request) {
                Verdict::Proceed => return Ok(true),
                Verdict::Repeat => return Ok(false),
                Verdict::Confirm => self.confirm().await?,
                Verdict::Deny(reason) => {
                    let remedy = match state {
                        State::Failed(_) if self.handle.record().backend.saves() => {
                            "; kill it, or go back to its last pause with `torpor rollback`, or keep its latest files with `torpor reboot`"
                        }
                        State::Failed(_) => "; kill it",
                        _ => "",
                    };
                    return Err(
                        Code::SandboxFailed.error(format!("the sandbox has failed: {reason}{remedy}"))
                    );
                }
            }
        }
    }

    /// Takes `room` for a start, or says how much the machine needs.
    pub(super) async fn settle_in<T>(&mut self, room: Option<Grant>) -> Option<Woken<T>> {
        let Some(room) = room else { return self.machine.demand().await.map(Woken::NeedsRoom) };
        self.take_room(room);
        None
    }

    pub(super) fn take_room(&mut self, room: Grant) {
        self.machine.microvm("admission").into_iter().for_each(|vm| room.start(vm.gauge()));
        self.holding = Some(room);
    }

    async fn create(&mut self, room: Option<Grant>, reply: Reply<Woken<SandboxInfo>>) -> anyhow::Result<()> {
        if let Some(needs_room) = self.settle_in(room).await {
            let _ = reply.send(Ok(needs_room));
            return Ok(());
        }
        let (start, entry, record) = (Instant::now(), self.entry.clone(), self.handle.record());
        self.creator = Some(reply);
        // Only a guest with a disk has anything that a power cut could spare.
        let has_files = record.backend.saves() && record.profile.agent;
        let created = async {
            blocking({
                let (entry, gateway) = (entry.clone(), self.registry.gateway.clone());
                move || {
                    entry.begin(&*record)?;
                    record.gateway.iter().try_for_each(|policy| gateway.store_values(&entry.id, policy))
                }
            })
            .await?;
            fault::step("create.begun")?;
            self.machine.create().await?;
            fault::step("create.started")?;
            Ok(blocking(move || {
                entry
                    .commit()
                    .and_then(|()| if has_files { durable::sync_parent(&entry.record()) } else { Ok(()) })
            })
            .await?)
        };
        match created.await {
            Ok(()) => self.report("create", None, start, Ok(()))?,
            failed => return self.emit("create", None, start, failed),
        }
        self.tidy().await;
        if let Some(creator) = self.creator.take() {
            let _ = creator.send(Ok(Woken::Running(self.info())));
        }
        Ok(())
    }

    pub(super) async fn confirm(&mut self) -> anyhow::Result<()> {
        let start = Instant::now();
        let confirmed = self.machine.confirm().await;
        self.report("adopt", None, start, confirmed)
    }

    /// With no `sleep`, a user has asked for it.
    pub(super) async fn pause(&mut self, sleep: Option<Sleep>) -> anyhow::Result<()> {
        if !self.permits(Request::Pause).await? {
            let stays =
                if sleep.is_none() { self.machine.microvm("pause")?.stay_paused().await } else { Ok(()) };
            self.publish();
            return stays;
        }
        self.save(sleep).await
    }

    /// Pauses a sandbox that has a VMM, whether or not its guest has answered.
    pub(super) async fn save(&mut self, sleep: Option<Sleep>) -> anyhow::Result<()> {
        let (start, why) = (self.announce(State::Pausing), sleep.as_ref().map(|sleep| sleep.cause.detail()));
        let paused = self.machine.microvm("pause")?.pause(sleep).await;
        self.report("pause", why, start, paused)
    }

    async fn keep(&mut self) -> anyhow::Result<()> {
        self.pause(None).await?;
        self.amend(Box::new(|record| record.timers.is_kept = true)).await
    }

    async fn wake<T>(
        &mut self,
        room: Option<Grant>,
        then: fn(&Self) -> anyhow::Result<T>,
    ) -> anyhow::Result<Woken<T>> {
        // Those who were waiting for its room came before this request.
        if self.handle.activity.is_asked_to_leave() {
            self.attend(MAKE_ROOM).await;
        }
        if self.permits(Request::Resume).await? {
            match self.settle_in(room).await {
                Some(needs_room) => return Ok(needs_room),
                None => self.resume(None).await?,
            }
        }
        then(self).map(Woken::Running)
    }

    /// `why` is set if no client asked for it.
    pub(super) async fn resume(&mut self, why: Option<&str>) -> anyhow::Result<()> {
        let start = self.announce(State::Resuming);
        let resumed = self.machine.microvm("resume")?.resume().await;
        self.report("resume", why, start, resumed)?;
        self.note_use().await;
        Ok(())
    }

    async fn snapshot(&mut self, draft: Draft) -> anyhow::Result<Original> {
        self.permits(Request::Snapshot).await?;
        // One that is only waiting for its turn is as good as running.
        let is_paused = self.handle.state() == State::Paused && !self.handle.activity.is_working();
        let original = Original { record: self.handle.record(), is_paused };
        // This request is one of its users.
        let (start, has_clients) = (Instant::now(), self.handle.activity.users() > 1);
        let saved = self.machine.microvm("snapshot")?.snapshot(draft.0.vm_dir(), has_clients).await;
        self.report("snapshot", None, start, saved).map(|()| original)
    }

    /// Changes the record as it is on disk. One that is damaged there is left for its operator to mend.
    pub(super) async fn amend(&mut self, change: Box<Amendment>) -> anyhow::Result<()> {
        if let State::Remains(_) = self.handle.state() {
            return Err(Code::Conflict.error("the sandbox has been killed"));
        }
        // The time of last use may be stale, and the change may set a timer that counts from it.
        let change = move |record: &mut SandboxRecord| {
            record.timers.unused_since = None;
            change(record);
        };
        let (entry, mut record) = (self.entry.clone(), (*self.handle.record()).clone());
        change(&mut record);
        record.check_idle()?;
        blocking(move || {
            let mut stored: SandboxRecord = match entry.load() {
                Err(error) if error.is_damage() => {
                    Err(error).context(Code::Conflict.with("mend the sandbox's record first, or kill it"))
                }
                loaded => Ok(loaded?),
            }?;
            change(&mut stored);
            anyhow::Ok(entry.rewrite(&stored)?)
        })
        .await?;
        self.handle.published.send_modify(|published| published.record = record.into());
        Ok(())
    }

    pub(super) async fn fail(&mut self, reason: String) {
        self.machine.fail(reason.clone()).await;
        let _ = self.report::<()>("fail", None, Instant::now(), Err(Code::SandboxFailed.error(reason)));
    }

    pub(super) fn announce(&self, state: State) -> Instant {
        self.handle.published.send_modify(|published| published.status.state = state);
        Instant::now()
    }
}
