//! Putting another VM directory in a machine's place: a snapshot's, or a fresh boot of its own disk.
//!
//! The new VM directory is made beside the old, with the machine's record in it, and the two are swapped in one step.
//! Until then the old one is untouched, so an operation that is cut short can be repeated.

use std::sync::Arc;

use anyhow::Context;
use nix::fcntl::{AT_FDCWD, RenameFlags, renameat2};
use torpor_common::files;
use torpor_snapshot::{Facts, Part};
use torpor_system::{
    blocking, durable,
    error::{Code, warn},
    fault,
};

use super::{
    MicroVm,
    record::{MachineRecord, StoredState},
};
use crate::{
    backend::{Machine, State},
    scheduler::{Grant, Needs},
    template::{self, Payload, Progress, Template, VmProfile},
};

/// What a reboot needs, gathered before anything is changed.
pub struct Boot {
    payload: Payload,
    /// Whether the guest is paused, and may have writes that are only in its saved memory.
    pub has_unsaved_writes: bool,
    _space: Grant,
}

impl MicroVm {
    /// Takes a running, paused or failed machine to paused, as `snapshot` was. A failure changes nothing.
    pub async fn roll_back(&mut self, snapshot: Arc<Template>, profile: VmProfile) -> anyhow::Result<()> {
        let (_, proven) = self.host.binaries.for_snapshot(&snapshot.vm_dir()).await?;
        let (spare, threshold, scheduler) =
            (self.spare_dir(), self.host.merge_threshold, &self.host.scheduler);
        self.meter.update().await;
        let _held = (scheduler.hold_disk(snapshot.vm_dir().copy_cost())?, scheduler.slot().await);
        let copied = blocking(move || {
            files::remove(spare.dir())?;
            snapshot.vm_dir().clone_to(&spare)?;
            torpor_snapshot::verify(&spare)?;
            torpor_snapshot::prepare(&spare, &proven, threshold)?;
            Ok(profile)
        });
        self.swap_dirs(copied.await, "was rolled back").await
    }

    /// Checks the files that a reboot needs. With `force` it accepts damaged ones.
    pub async fn prepare_reboot(&self, force: bool) -> anyhow::Result<Boot> {
        if !self.vm_dir.boot().exists() {
            return Err(Code::NotSupported.error(format!(
                "its template kept no kernel; what it wrote is under upper/ in the ext4 image {}, which you can \
                 copy, mend with e2fsck and mount",
                self.vm_dir.disk().display()
            )));
        }
        let _space = self.host.scheduler.hold_disk(self.vm_dir.copy_cost())?;
        let (vm_dir, agent) = (self.vm_dir.clone(), self.host.guest_agent.clone());
        let is_paused = self.state == State::Paused;
        let recorded = Facts { sums: self.sums.clone(), is_flushed: self.is_flushed, ..Facts::default() };
        blocking(move || {
            let stored = torpor_snapshot::stored_facts(&vm_dir).ok().filter(|_| is_paused);
            let Facts { sums, is_flushed, .. } = stored.unwrap_or(recorded);
            if !force {
                let checked = sums.verify(&vm_dir, &[Part::Disk, Part::Root, Part::Boot]);
                checked.context("put the file back, or reboot with --force to boot its disk as it is")?;
            }
            let payload = Payload { sums: sums.only(&Part::FIXED), ..Payload::kept_in(&vm_dir, &agent)? };
            Ok(Boot { payload, has_unsaved_writes: is_paused && !is_flushed, _space })
        })
        .await
    }

    /// Has a guest that runs write its files out, and ends it. The machine is failed until it has booted again.
    pub async fn shut_down(&mut self) {
        let Some(vmm) = self.run.as_ref().map(|run| run.vmm.clone()) else { return };
        // A guest that does not answer is what a reboot is for.
        let flushed = self.flush().await;
        if flushed.is_some() {
            warn(vmm.pause().await, "cannot stop a guest before its reboot");
        }
        self.run.iter().for_each(|run| run.tell_commands("was rebooted"));
        self.fail("it was stopped for a reboot; reboot it again if that has not finished".into()).await;
    }

    /// Boots a machine that has no VMM on its own disk, and leaves it paused. It must have been granted room to run.
    /// A failure leaves its disk as it was.
    pub async fn boot(&mut self, boot: Boot, profile: VmProfile) -> anyhow::Result<()> {
        let booted = self.boot_copy(boot.payload, profile).await;
        self.swap_dirs(booted, "was rebooted").await
    }

    /// Makes the spare VM directory as a template is made, and gives the profile of the guest in it.
    async fn boot_copy(&mut self, payload: Payload, profile: VmProfile) -> anyhow::Result<VmProfile> {
        let (binaries, scheduler, patience) =
            (&self.host.binaries, &self.host.scheduler, self.host.boot_patience);
        let (vm_dir, spare, slot) = (self.vm_dir.clone(), self.spare_dir(), scheduler.slot().await);
        blocking(move || files::remove(spare.dir()).and_then(|()| vm_dir.share_disks(&spare))).await?;
        drop(slot);
        fault::step("reboot.copied")?;
        let spare = self.spare_dir();
        let _share = scheduler.reserve().enter(Needs { disk: spare.disk_size().0, ..Needs::default() });
        // The stand-in's disk is no file system.
        if binaries.caveat().is_none() {
            template::repair(&self.cell, &spare, patience).await?;
        }
        let quiet: Progress = Arc::new(|_| {});
        let payload = Payload { network: self.network, ..payload };
        let booted = template::boot(binaries, &spare, profile.shape, payload, patience, &quiet).await?;
        Ok(booted.describe(profile))
    }

    /// Swaps the spare VM directory in if it has been `made`, and removes whichever is then left over.
    async fn swap_dirs(&mut self, made: anyhow::Result<VmProfile>, why: &str) -> anyhow::Result<()> {
        let (vm_dir, spare, record) =
            (self.vm_dir.clone(), self.spare_dir(), self.record(StoredState::Paused));
        let swapped = blocking(move || {
            let profile = Some(Arc::new(made?));
            let Facts { sums, is_flushed, .. } = torpor_snapshot::stored_facts(&spare)?;
            let record = MachineRecord { profile, sums: sums.but_the_disk(), is_flushed, ..record };
            record.store(&spare)?;
            spare.sync_snapshot()?;
            spare.sync_root_and_entry()?;
            fault::step("rollback.prepared")?;
            fs_err::create_dir_all(vm_dir.dir())?;
            renameat2(AT_FDCWD, spare.dir(), AT_FDCWD, vm_dir.dir(), RenameFlags::RENAME_EXCHANGE)
                .map_err(std::io::Error::from)?;
            let synced = fault::step("rollback.swapped").and_then(|()| durable::sync_parent(vm_dir.dir()));
            warn(synced, "a power cut may undo this rollback or reboot");
            anyhow::Ok(record)
        })
        .await;
        if let Ok(record) = &swapped {
            self.end_run(why).await;
            self.take_facts(record);
            (self.state, self.chore, self.has_greeted) = (State::Paused, None, false);
        }
        let spare = self.spare_dir();
        let removed = blocking(move || files::remove(spare.dir())).await;
        warn(removed, "cannot remove a spare image until the next start");
        swapped.map(drop)
    }
}
