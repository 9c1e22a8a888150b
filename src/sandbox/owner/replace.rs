//! Rollbacks and reboots, which replace a sandbox's VM with another.

use std::sync::Arc;

use tokio::time::Instant;
use torpor_gateway::PolicyChanges;
use torpor_system::error::Coded;

use super::Owner;
use crate::{
    backend::{Request, State, microvm::classify},
    sandbox::{SandboxInfo, gateway::Carrier, handle::Woken},
    scheduler::Grant,
    template::{Sizing, Template, VmProfile},
};

impl Owner {
    pub(super) async fn rollback(
        &mut self,
        snapshot: Option<Arc<Template>>,
        room: Option<Grant>,
    ) -> anyhow::Result<Woken<SandboxInfo>> {
        self.permits(Request::Rollback).await?;
        // A sandbox that sleeps with nothing to do stays paused, as one that a user has paused does.
        let is_awaited = self.handle.activity.waiters() > 0 || self.handle.record().timers.is_pinned;
        let has_call = snapshot.as_ref().is_some_and(|snapshot| snapshot.record.call.is_some());
        let is_wanted =
            self.machine.status().sleep.is_some_and(|sleep| sleep.has_work || is_awaited || has_call);
        let will_run = self.handle.state() != State::Paused || is_wanted || self.info().is_napping;
        if will_run && let Some(needs_room) = self.keep_or_settle_in(room).await {
            return Ok(needs_room);
        }
        // The snapshot's guest sends its connections to the gateway, and nothing would answer them.
        if self.carrier.is_none()
            && snapshot.as_ref().is_some_and(|snapshot| snapshot.record.gateway.is_some())
        {
            self.set_policy(PolicyChanges::default()).await?;
        }
        let (start, name, own) = (
            Instant::now(),
            snapshot.as_ref().map(|snapshot| snapshot.record.name.clone()),
            self.handle.record(),
        );
        let profile = snapshot
            .as_ref()
            .map_or(own.profile.clone(), |snapshot| own.profile.rolled_back_to(&snapshot.record));
        let swapped = self.machine.microvm("rollback")?.roll_back(snapshot, profile).await;
        let swapped = swapped.map_err(|error| classify(error, "roll the sandbox back"));
        self.go_on("rollback", name.as_deref(), start, swapped, will_run).await
    }

    pub(super) async fn reboot(
        &mut self,
        force: bool,
        sizing: Sizing,
        room: Option<Grant>,
    ) -> anyhow::Result<Woken<SandboxInfo>> {
        self.permits(Request::Rollback).await?;
        if let Some(needs_room) = self.keep_or_settle_in(room).await {
            return Ok(needs_room);
        }
        let start = self.announce(State::Resuming);
        let booted =
            self.boot_on_own_disk(force, sizing).await.map_err(|error| classify(error, "reboot the sandbox"));
        self.go_on("reboot", None, start, booted, true).await
    }

    /// With `force` it accepts a damaged disk, and the loss of writes that are only in memory that cannot be restored.
    async fn boot_on_own_disk(&mut self, force: bool, sizing: Sizing) -> anyhow::Result<()> {
        let (vm, profile) = (self.machine.microvm("reboot")?, self.handle.record().profile.clone());
        let profile = VmProfile { shape: sizing.or(profile.shape.into()).shape(), ..profile };
        let boot = vm.prepare_reboot(force, sizing).await?;
        // Only a guest that runs can be asked to write its files out.
        if boot.has_unsaved_writes
            && let Err(error) = vm.resume().await
            && !force
        {
            let advice = Coded::from(&error).code.with(
                "its last writes may be only in its saved memory; make that restorable, or reboot with --force to \
                 boot its disk as it is",
            );
            return Err(error.context(advice));
        }
        vm.shut_down().await;
        vm.boot(boot, profile).await
    }

    /// A sandbox that has a VMM keeps its room, and does not queue again.
    async fn keep_or_settle_in<T>(&mut self, room: Option<Grant>) -> Option<Woken<T>> {
        if self.machine.status().vmm_pid.is_some() { None } else { self.settle_in(room).await }
    }

    /// Finishes an operation that has left the machine paused with other files. No request comes in between.
    async fn go_on(
        &mut self,
        event: &str,
        detail: Option<&str>,
        start: Instant,
        outcome: anyhow::Result<()>,
        will_run: bool,
    ) -> anyhow::Result<Woken<SandboxInfo>> {
        self.surveyed = None;
        if outcome.is_ok() {
            self.carrier.iter().for_each(Carrier::begin_again);
        }
        if outcome.is_ok() && will_run {
            self.emit(event, detail, start, outcome)?;
            self.resume(None).await?;
        } else {
            self.report(event, detail, start, outcome)?;
        }
        Ok(Woken::Running(self.info()))
    }
}
