//! Saving a machine: to pause it, and to copy it.

use tokio_util::sync::CancellationToken;
use torpor_system::{blocking, error::warn, fault};

use super::{
    Chore, MicroVm,
    record::{Claim, MachineRecord},
};
use crate::{
    backend::{SnapshotSizes, State},
    snapshot::{self, Facts, Image, ProvenVmm, Unsynced},
    template::Draft,
};

impl MicroVm {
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
        let claim = Claim::Running(run.record.clone());
        run.vmm.pause().await?;
        fault::step("pause.frozen")?;
        // Not sooner, or a VMM that hangs would keep it from the others.
        let _slot = self.host.scheduler.slot().await;
        run.share.spend();
        let mut captured = snapshot::capture(&run.vmm, &run.record.proven, &self.image, None, facts).await?;
        (self.sums, self.is_flushed) = (captured.sums(), flushed.is_some());

        let (image, written_bytes) = (self.image.clone(), captured.written());
        let pause_seq = self.sizes.as_ref().map_or(0, |sizes| sizes.pause_seq) + 1;
        let sealed = blocking(move || {
            captured.seal(unsynced)?;
            if pause_seq == 1 {
                image.sync_root_and_entry()?;
            }
            fault::step("pause.synced")?;
            Ok::<_, std::io::Error>((image.sizes()?, captured))
        });
        let (sealed, ()) = tokio::join!(sealed, self.meter.update());
        let (sizes, captured) = sealed?;
        let earlier = self.sizes.replace(SnapshotSizes { sizes, pause_seq, written_bytes });
        let recorded = self.store(Claim::Paused).await.and_then(|()| fault::step("pause.recorded"));
        if recorded.is_err() {
            // The record may say either now, and the guest must not run on while it says paused.
            let sizes = std::mem::replace(&mut self.sizes, earlier);
            if self.may_say_paused().await && self.store(claim).await.is_err() {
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
        let image = self.image.clone();
        !matches!(
            blocking(move || MachineRecord::load(&image)).await,
            Ok(MachineRecord { claim: Claim::Running(_), .. })
        )
    }

    /// Lets the guest run on after a pause that failed, with no partial files left.
    async fn undo_freeze(&mut self) {
        let image = self.image.clone();
        warn(
            blocking(move || image.expire().and_then(|()| image.empty_outbox())).await,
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

    pub(super) async fn save_copy(&mut self, draft: &Draft) -> anyhow::Result<()> {
        let (image, copy, scheduler) = (self.image.clone(), draft.0.image(), self.host.scheduler.clone());
        let threshold = self.host.merge_threshold;
        self.take_unsynced();
        if self.run.is_none() {
            let (_, proven) = self.host.launcher.for_image(&image).await?;
            let _held = (scheduler.hold_disk(image.copy_cost())?, scheduler.slot().await);
            return blocking(move || {
                snapshot::verify(&image)?;
                snapshot::prepare(&image, &proven, threshold)?;
                snapshot::complete_sums(&image, &CancellationToken::new())?;
                image.clone_to(&copy)?;
                fault::step("snapshot.copied")?;
                Ok(copy.sync_snapshot()?)
            })
            .await;
        }
        let (vmm, proven) = self.run().map(|run| (run.vmm.clone(), run.record.proven.clone()))?;
        let held = (scheduler.hold_disk(image.copy_cost() + self.memory.0)?, scheduler.slot().await);
        let source = image.clone();
        let mut copy = blocking(move || snapshot::Copy::begin(&source, copy)).await?;
        let flushed = self.flush().await;
        let captured = async {
            let (source, is_flushed) = (image.clone(), flushed.is_some());
            // Only its writers wait for this.
            let copy =
                blocking(move || if is_flushed { copy.catch_up(&source) } else { Ok(()) }.map(|()| copy));
            let copy = copy.await?;
            vmm.pause().await?;
            fault::step("snapshot.frozen")?;
            snapshot::capture(&vmm, &proven, &image, Some(copy), self.facts(is_flushed)?).await
        };
        let captured = captured.await;
        drop(flushed);
        self.thaw().await;
        captured.iter().for_each(|captured| self.sums = captured.sums());
        let (source, by) = (image.clone(), proven.clone());
        let (mut captured, cost) = blocking(move || {
            source.empty_outbox()?;
            let captured = captured?;
            captured.merge_cost(&source, &by, threshold).map(|cost| (captured, cost))
        })
        .await?;
        // Clones share a base, and would each hold a private copy of the layers.
        let space = cost.and_then(|cost| scheduler.hold_disk(cost).ok());
        self.sums = blocking(move || {
            captured.share_memory(&image, space.is_some())?;
            captured.seal(Unsynced::All)?;
            anyhow::Ok(captured.sums().but_the_disk())
        })
        .await?;
        drop(held);
        self.settle(&draft.0.image(), proven).await.map(drop)
    }

    /// Merges a fresh snapshot's layers if that is due, and the disk has the room to spare. Says whether it did.
    pub(super) async fn settle(&self, image: &Image, proven: ProvenVmm) -> anyhow::Result<bool> {
        let (image, threshold, scheduler) = (image.clone(), self.host.merge_threshold, &self.host.scheduler);
        let cost = blocking({
            let (image, proven) = (image.clone(), proven.clone());
            move || snapshot::merge_cost(&image, &proven, threshold)
        });
        let Some(Ok(_space)) = cost.await?.map(|cost| scheduler.hold_disk(cost)) else { return Ok(false) };
        let _slot = scheduler.slot().await;
        blocking(move || snapshot::merge(&image)).await.map(|()| true)
    }

    /// Takes the checksums that a paused machine's manifest lacks, unless `stop` is cancelled first.
    pub(super) async fn complete_sums(&self, stop: &CancellationToken) -> anyhow::Result<()> {
        let (image, stop) = (self.image.clone(), stop.clone());
        let Some(_slot) = stop.run_until_cancelled(self.host.scheduler.slot()).await else { return Ok(()) };
        blocking(move || snapshot::complete_sums(&image, &stop)).await
    }

    /// One sandbox is packed at a time, so that pauses keep their slots.
    pub(super) async fn pack_memory(&mut self, stop: CancellationToken) -> anyhow::Result<bool> {
        let (image, scheduler) = (self.image.clone(), &self.host.scheduler);
        let Some(_turn) = stop.run_until_cancelled(self.host.packing.lock()).await else { return Ok(false) };
        // A kill drops this call, and waits for its jobs.
        let _guard = stop.clone().drop_guard();
        self.complete_sums(&stop).await?;
        let cost = blocking({
            let image = image.clone();
            move || snapshot::pack_cost(&image)
        });
        let Some(Ok(_space)) = cost.await?.map(|cost| scheduler.hold_disk(cost)) else { return Ok(false) };
        let Some(_slot) = stop.run_until_cancelled(scheduler.slot()).await else { return Ok(false) };
        fault::note_when("pack.stopped", &stop);
        blocking(move || snapshot::pack(&image, &stop)).await
    }

    /// After the snapshot has changed its form.
    pub(super) async fn measure_again(&mut self) -> anyhow::Result<()> {
        let image = self.image.clone();
        let sizes = blocking(move || image.sizes()).await?;
        self.sizes.iter_mut().for_each(|recorded| recorded.sizes = sizes.clone());
        Ok(self.store(Claim::Paused).await?)
    }
}
