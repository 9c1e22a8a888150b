//! Saving a machine: to pause it, and to copy it.

use tokio_util::sync::CancellationToken;
use torpor_snapshot::{Facts, Unsynced};
use torpor_system::{blocking, error::warn, fault};

use super::{
    Chore, MicroVm, classify,
    record::{MachineRecord, StoredState},
};
use crate::{
    backend::{SnapshotSizes, State},
    template::Draft,
};

impl MicroVm {
    /// Takes a running machine to paused. A failure leaves it running.
    pub async fn pause(&mut self) -> anyhow::Result<()> {
        self.pause_to_disk().await.map_err(|error| classify(error, "pause the sandbox"))
    }

    /// Saves a running or paused machine into `draft`, durably, and leaves it as it was.
    pub async fn snapshot(&mut self, draft: &Draft) -> anyhow::Result<()> {
        self.save_copy(draft).await.map_err(|error| classify(error, "snapshot the sandbox"))
    }

    pub(super) async fn pause_to_disk(&mut self) -> anyhow::Result<()> {
        let (proven, before) = (self.run()?.record.proven.clone(), self.sizes.clone());
        if let Err(error) = self.save_in_place().await {
            self.sizes = before;
            self.undo_freeze().await;
            return Err(error);
        }
        self.end_run("was paused").await;
        (self.state, self.chore) = (State::Paused, Some(Chore::Merge(proven)));
        Ok(())
    }

    async fn save_in_place(&mut self) -> anyhow::Result<()> {
        // A guest that did not answer after its resume would not answer this either.
        let flushed = if self.state == State::Running { self.flush().await } else { None };
        let facts = Facts { is_urgent: true, ..self.facts(flushed.is_some())? };
        let (unsynced, run) = (self.take_unsynced(), self.run()?);
        let state = StoredState::Running(run.record.clone());
        run.vmm.pause().await?;
        fault::step("pause.frozen")?;
        // Not sooner, or a VMM that hangs would keep it from the others.
        let _slot = self.host.scheduler.slot().await;
        run.share.spend();
        let mut captured =
            torpor_snapshot::capture(&run.vmm, &run.record.proven, &self.vm_dir, None, facts).await?;
        (self.sums, self.is_flushed) = (captured.sums(), flushed.is_some());

        let (vm_dir, written_bytes) = (self.vm_dir.clone(), captured.written());
        let pause_seq = self.sizes.as_ref().map_or(0, |sizes| sizes.pause_seq) + 1;
        let sealed = blocking(move || {
            captured.seal(unsynced)?;
            if pause_seq == 1 {
                vm_dir.sync_root_and_entry()?;
            }
            fault::step("pause.synced")?;
            Ok::<_, std::io::Error>((vm_dir.sizes()?, captured))
        });
        let (sealed, ()) = tokio::join!(sealed, self.meter.update());
        let (sizes, captured) = sealed?;
        let earlier = self.sizes.replace(SnapshotSizes { sizes, pause_seq, written_bytes });
        let recorded = self.store(StoredState::Paused).await.and_then(|()| fault::step("pause.recorded"));
        if recorded.is_err() {
            // The record may say either now, and the guest must not run on while it says paused.
            let sizes = std::mem::replace(&mut self.sizes, earlier);
            if self.may_say_paused().await && self.store(state).await.is_err() {
                self.sizes = sizes;
                captured.keep();
                return Ok(());
            }
        }
        Ok(recorded.map(|()| captured.keep())?)
    }

    fn facts(&self, is_flushed: bool) -> anyhow::Result<Facts> {
        Ok(Facts {
            nonces: self.run()?.record.nonces.clone(),
            is_flushed,
            sums: self.sums.clone(),
            is_urgent: false,
        })
    }

    /// A capture that fails, or that is for a copy, may leave files that it never synced.
    fn take_unsynced(&mut self) -> Unsynced {
        self.run.as_mut().map_or(Unsynced::All, |run| std::mem::replace(&mut run.unsynced, Unsynced::All))
    }

    async fn may_say_paused(&self) -> bool {
        let vm_dir = self.vm_dir.clone();
        !matches!(
            blocking(move || MachineRecord::load(&vm_dir)).await,
            Ok(MachineRecord { state: StoredState::Running(_), .. })
        )
    }

    /// Lets the guest run on after a pause that failed, with no partial files left.
    async fn undo_freeze(&mut self) {
        let vm_dir = self.vm_dir.clone();
        warn(
            blocking(move || vm_dir.expire().and_then(|()| vm_dir.empty_outbox())).await,
            "cannot remove a failed snapshot",
        );
        self.thaw().await;
    }

    /// Restarts the vCPUs after a freeze. If the VMM or guest does not answer, it is asked again later.
    async fn thaw(&mut self) {
        self.take_control().await;
        if self.agent && self.state == State::Running && self.host.scheduler.reserve().is_short() {
            self.stall.set(true);
            return self.watch_room();
        }
        match self.run_and_greet(false).await {
            Ok(()) => self.state = State::Running,
            Err(_) if self.run.is_none() => {}
            Err(error) => {
                tracing::warn!("the sandbox does not answer after a freeze: {error:#}");
                self.state = State::Unconfirmed;
            }
        }
    }

    async fn save_copy(&mut self, draft: &Draft) -> anyhow::Result<()> {
        let (vm_dir, copy, scheduler) = (self.vm_dir.clone(), draft.0.vm_dir(), self.host.scheduler.clone());
        let threshold = self.host.merge_threshold;
        self.take_unsynced();
        if self.run.is_none() {
            let (_, proven) = self.host.binaries.for_snapshot(&vm_dir).await?;
            let _held = (scheduler.hold_disk(vm_dir.copy_cost())?, scheduler.slot().await);
            return blocking(move || {
                torpor_snapshot::verify(&vm_dir)?;
                torpor_snapshot::prepare(&vm_dir, &proven, threshold)?;
                torpor_snapshot::complete_sums(&vm_dir, &CancellationToken::new())?;
                vm_dir.clone_to(&copy)?;
                fault::step("snapshot.copied")?;
                Ok(copy.sync_snapshot()?)
            })
            .await;
        }
        let (vmm, proven) = self.run().map(|run| (run.vmm.clone(), run.record.proven.clone()))?;
        let held = (scheduler.hold_disk(vm_dir.copy_cost() + self.memory.0)?, scheduler.slot().await);
        let source = vm_dir.clone();
        let mut copy = blocking(move || torpor_snapshot::Copy::begin(&source, copy)).await?;
        let flushed = self.flush().await;
        let captured = async {
            let (source, is_flushed) = (vm_dir.clone(), flushed.is_some());
            // Only its writers wait for this.
            let copy =
                blocking(move || if is_flushed { copy.catch_up(&source) } else { Ok(()) }.map(|()| copy));
            let copy = copy.await?;
            vmm.pause().await?;
            fault::step("snapshot.frozen")?;
            torpor_snapshot::capture(&vmm, &proven, &vm_dir, Some(copy), self.facts(is_flushed)?).await
        };
        let captured = captured.await;
        drop(flushed);
        self.thaw().await;
        captured.iter().for_each(|captured| self.sums = captured.sums());
        let (source, by) = (vm_dir.clone(), proven.clone());
        let (mut captured, cost) = blocking(move || {
            source.empty_outbox()?;
            let captured = captured?;
            captured.merge_cost(&source, &by, threshold).map(|cost| (captured, cost))
        })
        .await?;
        // Clones share a base, and would each hold a private copy of the layers.
        let space = cost.and_then(|cost| scheduler.hold_disk(cost).ok());
        self.sums = blocking(move || {
            captured.share_memory(&vm_dir, space.is_some())?;
            captured.seal(Unsynced::All)?;
            anyhow::Ok(captured.sums().but_the_disk())
        })
        .await?;
        drop(held);
        self.settle(&draft.0.vm_dir(), proven).await.map(drop)
    }
}
