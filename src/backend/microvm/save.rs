//! Saving a machine: to pause it, to copy it, and to put a copy in its place.

use std::sync::Arc;

use nix::fcntl::{AT_FDCWD, RenameFlags, renameat2};
use tokio_util::sync::CancellationToken;

use super::{
    Chore, MicroVm,
    record::{Claim, MachineRecord},
};
use crate::{
    backend::{Machine, SnapshotSizes, State},
    host::{
        blocking, durable,
        error::{Code, warn},
        fault,
    },
    snapshot::{self, Image, ProvenVmm, Unsynced},
    template::{Draft, Template},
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
        let (unsynced, run) = (self.take_unsynced(), self.run()?);
        let claim = Claim::Running(run.record.clone());
        run.vmm.pause().await?;
        fault::step("pause.frozen")?;
        // Not sooner, or a VMM that hangs would keep it from the others.
        let _slot = self.host.scheduler.slot().await;
        let mut captured = snapshot::capture(&run.vmm, &run.record.proven, &self.image, None).await?;

        let (image, nonces, written_bytes) =
            (self.image.clone(), run.record.nonces.clone(), captured.written());
        let pause_seq = self.sizes.as_ref().map_or(0, |sizes| sizes.pause_seq) + 1;
        let sealed = blocking(move || {
            captured.seal(nonces, unsynced)?;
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
        let Some(vmm) = self.run.as_ref().map(|run| run.vmm.clone()) else { return };
        let thawed = async {
            vmm.resume().await?;
            self.greet().await
        };
        match thawed.await {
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
        let Some(run) = &self.run else {
            let (_, proven) = self.host.launcher.for_image(&image).await?;
            let _held = (scheduler.hold_disk(image.copy_cost())?, scheduler.slot().await);
            return blocking(move || {
                snapshot::verify(&image)?;
                snapshot::prepare(&image, &proven, threshold)?;
                image.clone_to(&copy)?;
                fault::step("snapshot.copied")?;
                Ok(copy.sync_snapshot()?)
            })
            .await;
        };
        let (proven, nonces) = (run.record.proven.clone(), run.record.nonces.clone());
        let held = (scheduler.hold_disk(image.copy_cost() + self.memory.0)?, scheduler.slot().await);
        let source = image.clone();
        let copy = blocking(move || snapshot::Copy::begin(&source, copy)).await?;
        let captured = async {
            run.vmm.pause().await?;
            fault::step("snapshot.frozen")?;
            snapshot::capture(&run.vmm, &proven, &image, Some(copy)).await
        };
        let captured = captured.await;
        self.thaw().await;
        let (source, by) = (image.clone(), proven.clone());
        let (mut captured, cost) = blocking(move || {
            source.empty_outbox()?;
            let captured = captured?;
            captured.merge_cost(&source, &by, threshold).map(|cost| (captured, cost))
        })
        .await?;
        // Clones share a base, and would each hold a private copy of the layers.
        let space = cost.and_then(|cost| scheduler.hold_disk(cost).ok());
        blocking(move || {
            captured.share_memory(&image, space.is_some())?;
            anyhow::Ok(captured.seal(nonces, Unsynced::All)?)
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

    /// One sandbox is packed at a time, so that pauses keep their slots.
    pub(super) async fn pack_memory(&mut self, stop: CancellationToken) -> anyhow::Result<bool> {
        let (image, scheduler) = (self.image.clone(), &self.host.scheduler);
        let Some(_turn) = stop.run_until_cancelled(self.host.packing.lock()).await else { return Ok(false) };
        let cost = blocking({
            let image = image.clone();
            move || snapshot::pack_cost(&image)
        });
        let Some(Ok(_space)) = cost.await?.map(|cost| scheduler.hold_disk(cost)) else { return Ok(false) };
        let Some(_slot) = stop.run_until_cancelled(scheduler.slot()).await else { return Ok(false) };
        // A kill drops this call, and waits for the job.
        let _guard = stop.clone().drop_guard();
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

    pub(super) async fn give_up_disks(&mut self, draft: &Draft) -> anyhow::Result<()> {
        let (image, copy) = (self.image.clone(), draft.0.image());
        if !image.boot().exists() {
            return Err(Code::NotSupported.error(format!(
                "its template kept no kernel, as only those with a root do that were built by this release; what it \
                 wrote is under upper/ in the ext4 image {}",
                image.disk().display()
            )));
        }
        let _held = (self.host.scheduler.hold_disk(image.copy_cost())?, self.host.scheduler.slot().await);
        if !matches!(self.state, State::Failed(_)) {
            self.fail("it was stopped for a reboot; reboot it again if that has not finished".into()).await;
        }
        Ok(blocking(move || image.share_disks(&copy)).await?)
    }

    pub(super) async fn swap_image(&mut self, snapshot: Arc<Template>) -> anyhow::Result<()> {
        let (_, proven) = self.host.launcher.for_image(&snapshot.image()).await?;
        let threshold = self.host.merge_threshold;
        self.meter.update().await;
        let _held =
            (self.host.scheduler.hold_disk(snapshot.image().copy_cost())?, self.host.scheduler.slot().await);
        let (image, spare, record) = (self.image.clone(), self.spare_image(), self.record(Claim::Paused));
        let swapped = blocking(move || {
            durable::remove(spare.dir())?;
            snapshot.image().clone_to(&spare)?;
            snapshot::verify(&spare)?;
            snapshot::prepare(&spare, &proven, threshold)?;
            record.store(&spare)?;
            spare.sync_snapshot()?;
            spare.sync_root_and_entry()?;
            fault::step("rollback.prepared")?;
            fs_err::create_dir_all(image.dir())?;
            renameat2(AT_FDCWD, spare.dir(), AT_FDCWD, image.dir(), RenameFlags::RENAME_EXCHANGE)
                .map_err(std::io::Error::from)?;
            anyhow::Ok(fault::step("rollback.swapped").and_then(|()| durable::sync_parent(image.dir())))
        })
        .await;
        if swapped.is_ok() {
            self.end_run("was rolled back").await;
            (self.state, self.chore) = (State::Paused, None);
        }
        let spare = self.spare_image();
        warn(
            blocking(move || durable::remove(spare.dir())).await,
            "cannot remove a spare image until the next start",
        );
        swapped.map(|synced| warn(synced, "a power cut may undo this rollback"))
    }
}
