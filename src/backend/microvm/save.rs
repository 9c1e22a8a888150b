//! Saving a machine: to pause it, to copy it, and to put a copy in its place.

use std::sync::Arc;

use nix::fcntl::{AT_FDCWD, RenameFlags, renameat2};

use super::{Chore, MicroVm, record::Claim};
use crate::{
    backend::{Phase, SnapshotSizes},
    host::{blocking, durable, fault},
    snapshot,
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
        (self.phase, self.chore) = (Phase::Paused, Some(Chore::Merge(proven)));
        Ok(())
    }

    async fn save_in_place(&mut self) -> anyhow::Result<()> {
        let run = self.run()?;
        let claim = Claim::Running(run.record.clone());
        run.vmm.pause().await?;
        fault::step("pause.frozen")?;
        let captured = snapshot::capture(&run.vmm, &run.record.proven, &self.image, None).await?;

        let (image, nonces, written_bytes) =
            (self.image.clone(), run.record.nonces.clone(), captured.written);
        let pause_seq = self.sizes.as_ref().map_or(0, |sizes| sizes.pause_seq) + 1;
        let sealed = blocking(move || {
            captured.seal(nonces)?;
            if pause_seq == 1 {
                image.sync_root_and_entry()?;
            }
            fault::step("pause.synced")?;
            image.sizes()
        });
        let (sizes, ()) = tokio::join!(sealed, self.meter.update());
        let earlier = self.sizes.replace(SnapshotSizes { sizes: sizes?, pause_seq, written_bytes });
        let recorded = self.store(Claim::Paused).await.and_then(|()| fault::step("pause.recorded"));
        if recorded.is_err() {
            // The record may say either now, and the guest must not run on while it says paused.
            let sizes = std::mem::replace(&mut self.sizes, earlier);
            if self.record_says_paused() && self.store(claim).await.is_err() {
                self.sizes = sizes;
                return Ok(());
            }
        }
        Ok(recorded?)
    }

    fn record_says_paused(&self) -> bool {
        super::MachineRecord::load(&self.image).is_ok_and(|record| matches!(record.claim, Claim::Paused))
    }

    /// Lets the guest run on after a pause that failed, with no partial files left.
    async fn undo_freeze(&mut self) {
        let image = self.image.clone();
        if let Err(error) = blocking(move || image.expire().and_then(|()| image.empty_outbox())).await {
            tracing::warn!("cannot remove a failed snapshot: {error}");
        }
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
            Ok(()) => self.phase = Phase::Running,
            Err(_) if self.run.is_none() => {}
            Err(error) => {
                tracing::warn!("the sandbox does not answer after a freeze: {error:#}");
                self.phase = Phase::Unconfirmed;
            }
        }
    }

    pub(super) async fn save_copy(&mut self, draft: &Draft) -> anyhow::Result<()> {
        let (image, draft, threshold) = (self.image.clone(), draft.clone(), self.host.merge_threshold);
        let Some(run) = &self.run else {
            let proven = self.host.launcher.proven().await?;
            return blocking(move || {
                snapshot::prepare(&image, &proven)?;
                image.clone_to(&draft.0.image())?;
                fault::step("snapshot.copied")?;
                Ok(draft.0.image().sync_snapshot()?)
            })
            .await;
        };
        let (proven, nonces, copy) = (run.record.proven.clone(), run.record.nonces.clone(), draft.0.image());
        let captured = async {
            run.vmm.pause().await?;
            fault::step("snapshot.frozen")?;
            snapshot::capture(&run.vmm, &proven, &image, Some(&copy)).await
        };
        let captured = captured.await;
        self.thaw().await;
        blocking(move || {
            image.empty_outbox()?;
            captured?.seal(nonces)?;
            // Clones share a base, and would each hold a private copy of a diff.
            snapshot::settle(&draft.0.image(), &proven, threshold).map(drop)
        })
        .await
    }

    pub(super) async fn swap_image(&mut self, snapshot: Arc<Template>) -> anyhow::Result<()> {
        let proven = self.host.launcher.proven().await?;
        self.meter.update().await;
        let (image, spare, record) = (self.image.clone(), self.spare_image(), self.record(Claim::Paused));
        let swapped = blocking(move || {
            durable::remove(spare.dir())?;
            snapshot.image().clone_to(&spare)?;
            snapshot::prepare(&spare, &proven)?;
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
        if let Ok(synced) = &swapped {
            self.end_run("was rolled back").await;
            (self.phase, self.chore) = (Phase::Paused, None);
            if let Err(error) = synced {
                tracing::warn!("a power cut may undo this rollback: {error}");
            }
        }
        let spare = self.spare_image();
        if let Err(error) = blocking(move || durable::remove(spare.dir())).await {
            tracing::warn!("cannot remove a spare image until the next start: {error}");
        }
        swapped.map(drop)
    }
}
