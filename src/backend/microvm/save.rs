//! Saving a machine: to pause it, and to copy it.

use torpor_snapshot::{Captured, Depth, Facts, LARGE_DISK_CHANGE, Purpose, Unsettled, VmDir};
use torpor_system::{blocking, durable, entry, error::warn, fault};
use torpor_vmm::net::Tripwire;

use super::{
    MicroVm, classify,
    record::{MachineRecord, StoredState},
};
use crate::{
    backend::{Cause, Sleep, SnapshotSizes, State},
    scheduler::Resource,
};

impl MicroVm {
    /// Takes a running machine to paused. A failure leaves it running. With no `sleep`, a user has asked for it.
    pub async fn pause(&mut self, sleep: Option<Sleep>) -> anyhow::Result<()> {
        self.pause_to_disk(sleep).await.map_err(|error| classify(error, "pause the sandbox"))
    }

    /// Makes a paused machine's sleep a pause that only a user ends.
    pub async fn stay_paused(&mut self) -> anyhow::Result<()> {
        let Some(sleep) = self.sleep.take() else { return Ok(()) };
        let stored = self.store(StoredState::Paused).await;
        stored
            .inspect_err(|_| self.sleep = Some(sleep))
            .map_err(|error| classify(error.into(), "pause the sandbox"))
    }

    /// Sees the packets that come for its guest from now on, if it has a network.
    pub fn tripwire(&self) -> anyhow::Result<Option<Tripwire>> {
        tokio::task::block_in_place(|| self.cell.tripwire())
    }

    /// Saves a running or paused machine into `copy`, durably, and leaves it as it was. If it `has_clients`, it keeps
    /// its VMM wherever it can, since their connections would end with that.
    pub async fn snapshot(&mut self, copy: VmDir, has_clients: bool) -> anyhow::Result<()> {
        self.interrupt_compaction().await;
        let saved = self.save_copy(copy, has_clients).await;
        self.compact(Vec::new());
        saved.map_err(|error| classify(error, "snapshot the sandbox"))
    }

    pub(super) async fn pause_to_disk(&mut self, sleep: Option<Sleep>) -> anyhow::Result<()> {
        self.interrupt_compaction().await;
        self.sleep = sleep;
        if let Err(error) = self.commit_pause().await {
            self.sleep = None;
            self.sweep_capture().await;
            self.thaw().await;
            return Err(error);
        }
        self.come_to_rest("was paused").await;
        Ok(())
    }

    async fn commit_pause(&mut self) -> anyhow::Result<()> {
        // A guest that did not answer after its resume would not answer this either.
        let flushed = if self.state == State::Running { self.flush().await } else { None };
        let run = self.run()?;
        run.vmm.pause().await?;
        fault::step("pause.frozen")?;
        // Not sooner, or a VMM that hangs would keep it from the others.
        let _slot = self.host.scheduler.slot().await;
        run.share.spend();
        let (captured, ()) =
            tokio::join!(self.capture(Purpose::Pause, flushed.is_some()), self.meter.update());
        self.commit(captured?).await
    }

    /// For a machine whose VMM has no VM. Says whether that was closed for a pause, which is now complete.
    pub(super) async fn finish_closed_pause(&mut self) -> anyhow::Result<bool> {
        self.run()?.share.spend();
        let vm_dir = self.vm_dir.clone();
        let Some(captured) = blocking(move || torpor_snapshot::finish_closed(&vm_dir)).await? else {
            return Ok(false);
        };
        // Nobody has been told that it is paused.
        self.sleep = Some(Sleep::brief(Cause::Saving));
        self.commit(captured).await?;
        self.come_to_rest("was paused").await;
        Ok(true)
    }

    async fn commit(&mut self, Captured { checkpoint, written }: Captured) -> anyhow::Result<()> {
        let pause_seq = self.sizes.as_ref().map_or(0, |sizes| sizes.pause_seq) + 1;
        let sizes = Some(SnapshotSizes { pause_seq, written_bytes: written, ..SnapshotSizes::default() });
        let record = MachineRecord { sizes: sizes.clone(), ..self.record(StoredState::Paused) };
        let has_synced = pause_seq > 1 || self.agent;
        blocking(move || {
            if !has_synced {
                sync_new(&checkpoint.dir)?;
            }
            checkpoint.with_record(&record)?.commit()
        })
        .await?;
        self.sizes = sizes;
        let _ = fault::step("pause.recorded");
        Ok(())
    }

    async fn capture(&self, purpose: Purpose, is_flushed: bool) -> anyhow::Result<Captured> {
        let (run, vm_dir) = (self.run()?, self.vm_dir.clone());
        let facts =
            Facts { nonces: run.record.nonces.clone(), is_flushed, threshold: self.host.merge_threshold };
        let last = blocking(move || vm_dir.last_capture()).await?;
        torpor_snapshot::capture(&run.vmm, &run.record.proven, last, self.shape.memory, purpose, facts).await
    }

    async fn sweep_capture(&self) {
        let vm_dir = self.vm_dir.clone();
        warn(blocking(move || vm_dir.sweep()).await, "cannot remove what a capture has left over");
    }

    /// Restarts the vCPUs after a freeze. If the VMM or guest does not answer, it is asked again later.
    async fn thaw(&mut self) {
        self.take_control().await;
        if self.agent && self.state == State::Running && self.host.scheduler.reserve().is_short() {
            self.stall.set(Some(Resource::Disk));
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

    async fn save_copy(&mut self, copy: VmDir, has_clients: bool) -> anyhow::Result<()> {
        if self.run.is_none() {
            return self.copy_paused(copy).await;
        }
        if self.copy_running(copy.clone(), has_clients).await? {
            return Ok(());
        }
        self.pause_to_disk(Some(Sleep::brief(Cause::Saving))).await?;
        self.interrupt_compaction().await;
        let copied = self.copy_paused(copy).await;
        warn(self.resume().await, "a sandbox could not be resumed straight after its snapshot");
        copied
    }

    async fn copy_paused(&mut self, copy: VmDir) -> anyhow::Result<()> {
        let (mut checkpoint, _, proven) = self.open(self.vm_dir.clone()).await?;
        let (threshold, _slot) = (self.host.merge_threshold, self.host.scheduler.slot().await);
        blocking(move || {
            checkpoint.verify(Depth::Copy)?;
            // Clones share a base, and would each hold a private copy of the layers.
            checkpoint.merge_now(&proven, threshold)?;
            checkpoint.link_into(&copy)?.commit()?;
            anyhow::Ok(fault::step("snapshot.copied")?)
        })
        .await
    }

    /// Copies what the guest has changed, unless it takes a pause to share that. Says whether it did.
    ///
    /// A VMM cannot be given another live disk. So the one that it has can become a layer, with no copy, only as it ends.
    async fn copy_running(&mut self, copy: VmDir, has_clients: bool) -> anyhow::Result<bool> {
        let (scheduler, vmm) = (self.host.scheduler.clone(), self.run()?.vmm.clone());
        let can_share = self.run()?.record.proven.vmm.takes_layered_disks() && !has_clients;
        let flushed = self.flush().await;
        let captured = async {
            let written = self.vm_dir.live_disk_cost();
            anyhow::ensure!(!can_share || written <= LARGE_DISK_CHANGE, Unsettled);
            let _space = scheduler.hold_disk(written + self.gauge.pause_bytes().0)?;
            vmm.pause().await?;
            fault::step("snapshot.frozen")?;
            let _slot = scheduler.slot().await;
            self.capture(Purpose::Copy, flushed.is_some()).await
        };
        let captured = captured.await;
        drop(flushed);
        self.thaw().await;
        let copied = blocking(move || {
            let checkpoint = captured?.checkpoint;
            checkpoint.link_into(&copy)?.commit()?;
            fault::step("snapshot.copied")?;
            anyhow::Ok(checkpoint.store_as_latest()?)
        });
        let copied = copied.await;
        self.sweep_capture().await;
        copied.map(|()| true).or_else(|error| if error.is::<Unsettled>() { Ok(false) } else { Err(error) })
    }
}

/// Makes a new sandbox durable, but for the files that it shares, which are already.
pub(super) fn sync_new(vm_dir: &VmDir) -> std::io::Result<()> {
    let own = [vm_dir.manifest(), MachineRecord::path(vm_dir), vm_dir.dir().into()];
    // A start has only one descriptor to spare.
    own.chunks(1).try_for_each(durable::sync_all)?;
    entry::sync(vm_dir.dir().parent().unwrap_or(vm_dir.dir()))
}
