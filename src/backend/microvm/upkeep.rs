//! Work on a paused machine's files that no reply waits for: merging, checksums and packing.

use std::time::Duration;

use tokio_util::sync::CancellationToken;
use torpor_snapshot::{ProvenVmm, VmDir};
use torpor_system::{blocking, fault};

use super::{MicroVm, record::StoredState};

impl MicroVm {
    /// Merges a fresh snapshot's layers if that is due, and the disk has the room to spare. Says whether it did.
    pub(super) async fn settle(&self, vm_dir: &VmDir, proven: ProvenVmm) -> anyhow::Result<bool> {
        let (vm_dir, threshold, scheduler) =
            (vm_dir.clone(), self.host.merge_threshold, &self.host.scheduler);
        let cost = blocking({
            let (vm_dir, proven) = (vm_dir.clone(), proven.clone());
            move || torpor_snapshot::merge_cost(&vm_dir, &proven, threshold)
        });
        let Some(Ok(_space)) = cost.await?.map(|cost| scheduler.hold_disk(cost)) else { return Ok(false) };
        let _slot = scheduler.slot().await;
        blocking(move || torpor_snapshot::merge(&vm_dir)).await.map(|()| true)
    }

    /// Takes the checksums that a paused machine's manifest lacks, unless `stop` is cancelled first.
    pub(super) async fn complete_sums(&self, stop: &CancellationToken) -> anyhow::Result<()> {
        let (vm_dir, stop) = (self.vm_dir.clone(), stop.clone());
        let Some(_slot) = stop.run_until_cancelled(self.host.scheduler.slot()).await else { return Ok(()) };
        blocking(move || torpor_snapshot::complete_sums(&vm_dir, &stop)).await
    }

    /// How long it must have been paused to be worth packing, if it ever is.
    pub fn packs_after(&self) -> Option<Duration> {
        self.host.pack_after
    }

    /// Makes a paused machine smaller, and says whether it did. It soon returns once `stop` is cancelled.
    ///
    /// One sandbox is packed at a time, so that pauses keep their slots.
    pub async fn pack(&mut self, stop: CancellationToken) -> anyhow::Result<bool> {
        let host = self.host.clone();
        let (vm_dir, scheduler) = (self.vm_dir.clone(), &host.scheduler);
        let Some(_turn) = stop.run_until_cancelled(host.packing.lock()).await else { return Ok(false) };
        // A kill drops this call, and waits for its jobs.
        let _guard = stop.clone().drop_guard();
        self.complete_sums(&stop).await?;
        let cost = blocking({
            let vm_dir = vm_dir.clone();
            move || torpor_snapshot::pack_cost(&vm_dir)
        });
        let Some(Ok(_space)) = cost.await?.map(|cost| scheduler.hold_disk(cost)) else { return Ok(false) };
        let Some(_slot) = stop.run_until_cancelled(scheduler.slot()).await else { return Ok(false) };
        fault::note_when("pack.stopped", &stop);
        let is_packed = blocking(move || torpor_snapshot::pack(&vm_dir, &stop)).await?;
        if is_packed {
            self.measure_again().await?;
        }
        Ok(is_packed)
    }

    /// After the snapshot has changed its form.
    pub(super) async fn measure_again(&mut self) -> anyhow::Result<()> {
        let vm_dir = self.vm_dir.clone();
        let sizes = blocking(move || vm_dir.sizes()).await?;
        self.sizes.iter_mut().for_each(|recorded| recorded.sizes = sizes.clone());
        Ok(self.store(StoredState::Paused).await?)
    }
}
