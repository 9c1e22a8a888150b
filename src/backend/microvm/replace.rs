//! Putting another image in a machine's place: a snapshot's, or a fresh boot of its own disk.
//!
//! The new image is made beside the old, with the machine's record in it, and the two are swapped in one step.
//! Until then the old one is untouched, so an operation that is cut short can be repeated.

use std::sync::Arc;

use anyhow::Context;
use nix::fcntl::{AT_FDCWD, RenameFlags, renameat2};
use torpor_common::files;
use torpor_system::{
    blocking, durable,
    error::{Code, Coded, warn},
    fault,
};

use super::{
    MicroVm,
    record::{Claim, MachineRecord},
};
use crate::{
    backend::{Machine, State},
    scheduler::Needs,
    snapshot::{self, Facts, Part},
    template::{self, Payload, Progress, Template, VmProfile},
};

const FORCE: &str = "or reboot with --force to boot its disk as it is";

impl MicroVm {
    pub(super) async fn roll_back(
        &mut self,
        snapshot: Arc<Template>,
        profile: VmProfile,
    ) -> anyhow::Result<()> {
        let (_, proven) = self.host.launcher.for_image(&snapshot.image()).await?;
        let (spare, threshold, scheduler) =
            (self.spare_image(), self.host.merge_threshold, &self.host.scheduler);
        self.meter.update().await;
        let _held = (scheduler.hold_disk(snapshot.image().copy_cost())?, scheduler.slot().await);
        let copied = blocking(move || {
            files::remove(spare.dir())?;
            snapshot.image().clone_to(&spare)?;
            snapshot::verify(&spare)?;
            snapshot::prepare(&spare, &proven, threshold)?;
            Ok(profile)
        });
        self.swap_images(copied.await, "was rolled back").await
    }

    pub(super) async fn boot_afresh(&mut self, profile: VmProfile, force: bool) -> anyhow::Result<()> {
        if !self.image.boot().exists() {
            return Err(Code::NotSupported.error(format!(
                "its template kept no kernel; what it wrote is under upper/ in the ext4 image {}, which you can \
                 copy, mend with e2fsck and mount",
                self.image.disk().display()
            )));
        }
        let _space = self.host.scheduler.hold_disk(self.image.copy_cost())?;
        let payload = self.ready_disks(force).await?;
        if let Some(vmm) = self.run.as_ref().map(|run| run.vmm.clone()) {
            // A guest that does not answer is what a reboot is for.
            let flushed = self.flush().await;
            if flushed.is_some() {
                warn(vmm.pause().await, "cannot stop a guest before its reboot");
            }
            self.run()?.tell_commands("was rebooted");
            self.fail("it was stopped for a reboot; reboot it again if that has not finished".into()).await;
        }
        let booted = self.boot_copy(payload, profile).await;
        self.swap_images(booted, "was rebooted").await
    }

    /// Checks the files that a boot needs, and gives what to boot them with. A paused guest that may have writes
    /// only in its memory is resumed, so that it can be asked for them.
    async fn ready_disks(&mut self, force: bool) -> anyhow::Result<Payload> {
        let (image, agent) = (self.image.clone(), self.host.guest_agent.clone());
        let is_paused = self.state == State::Paused;
        let recorded = Facts { sums: self.sums.clone(), is_flushed: self.is_flushed, ..Facts::default() };
        let (payload, is_flushed) = blocking(move || {
            let stored = snapshot::stored_facts(&image).ok().filter(|_| is_paused);
            let Facts { sums, is_flushed, .. } = stored.unwrap_or(recorded);
            if !force {
                let checked = sums.verify(&image, &[Part::Disk, Part::Root, Part::Boot]);
                checked.with_context(|| format!("put the file back, {FORCE}"))?;
            }
            anyhow::Ok((
                Payload { sums: sums.only(&Part::FIXED), ..Payload::kept_in(&image, &agent)? },
                is_flushed,
            ))
        })
        .await?;
        if is_paused
            && !is_flushed
            && let Err(error) = self.start_from_pause().await
            && !force
        {
            let error = super::classify(error, "resume it");
            let advice =
                format!("its last writes may be only in its saved memory; make that restorable, {FORCE}");
            let code = Coded::from(&error).code;
            return Err(error.context(code.with(advice)));
        }
        Ok(payload)
    }

    /// Makes the spare image as a template is made, and gives the profile of the guest in it.
    async fn boot_copy(&mut self, payload: Payload, profile: VmProfile) -> anyhow::Result<VmProfile> {
        let (launcher, scheduler, patience) =
            (&self.host.launcher, &self.host.scheduler, self.host.boot_patience);
        let (image, spare, slot) = (self.image.clone(), self.spare_image(), scheduler.slot().await);
        blocking(move || files::remove(spare.dir()).and_then(|()| image.share_disks(&spare))).await?;
        drop(slot);
        fault::step("reboot.copied")?;
        let spare = self.spare_image();
        let _share = scheduler.reserve().enter(Needs { disk: spare.disk_size().0, ..Needs::default() });
        // The stand-in's disk is no file system.
        if launcher.caveat().is_none() {
            template::repair(&self.cell, &spare, patience).await?;
        }
        let quiet: Progress = Arc::new(|_| {});
        let payload = Payload { network: self.network, ..payload };
        let booted = template::boot(launcher, &spare, profile.shape, payload, patience, &quiet).await?;
        Ok(booted.describe(profile))
    }

    /// Swaps the spare image in if it has been `made`, and removes whichever is then left over.
    async fn swap_images(&mut self, made: anyhow::Result<VmProfile>, why: &str) -> anyhow::Result<()> {
        let (image, spare, record) = (self.image.clone(), self.spare_image(), self.record(Claim::Paused));
        let swapped = blocking(move || {
            let profile = Some(Arc::new(made?));
            let Facts { sums, is_flushed, .. } = snapshot::stored_facts(&spare)?;
            let record = MachineRecord { profile, sums: sums.but_the_disk(), is_flushed, ..record };
            record.store(&spare)?;
            spare.sync_snapshot()?;
            spare.sync_root_and_entry()?;
            fault::step("rollback.prepared")?;
            fs_err::create_dir_all(image.dir())?;
            renameat2(AT_FDCWD, spare.dir(), AT_FDCWD, image.dir(), RenameFlags::RENAME_EXCHANGE)
                .map_err(std::io::Error::from)?;
            let synced = fault::step("rollback.swapped").and_then(|()| durable::sync_parent(image.dir()));
            warn(synced, "a power cut may undo this rollback or reboot");
            anyhow::Ok(record)
        })
        .await;
        if let Ok(record) = &swapped {
            self.end_run(why).await;
            self.take_facts(record);
            (self.state, self.chore) = (State::Paused, None);
        }
        let spare = self.spare_image();
        let removed = blocking(move || files::remove(spare.dir())).await;
        warn(removed, "cannot remove a spare image until the next start");
        swapped.map(drop)
    }
}
