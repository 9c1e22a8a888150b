//! Giving a machine another checkpoint: a snapshot's, its own last one, or that of a fresh boot of its disk.
//!
//! Until the new one is committed the machine is untouched, so an operation that is cut short can be repeated.

use std::sync::Arc;

use anyhow::Context;
use torpor_common::files;
use torpor_snapshot::{Checkpoint, Depth, Part};
use torpor_system::{
    blocking,
    error::{Code, warn},
    fault,
};

use super::{
    MicroVm,
    record::{MachineRecord, StoredState},
};
use crate::{
    backend::{Machine, State},
    scheduler::Grant,
    template::{self, Payload, Progress, Sizing, Template, Used, VmProfile},
};

/// What a reboot needs, gathered before anything is changed.
pub struct Boot {
    payload: Payload,
    disk_bytes: u64,
    /// Whether the guest is paused, and may have writes that are only in its saved memory.
    pub has_unsaved_writes: bool,
    _space: Grant,
}

impl MicroVm {
    /// Takes a running, paused or failed machine to paused, as `snapshot` was, or else as it was at its last pause.
    /// A failure changes nothing.
    pub async fn roll_back(
        &mut self,
        snapshot: Option<Arc<Template>>,
        profile: VmProfile,
    ) -> anyhow::Result<()> {
        self.interrupt_compaction().await;
        let source = snapshot.as_ref().map_or(self.vm_dir.clone(), |snapshot| snapshot.vm_dir());
        let (checkpoint, ..) = self.open(source).await?;
        self.meter.update().await;
        let (vm_dir, _slot) = (self.vm_dir.clone(), self.host.scheduler.slot().await);
        let linked = blocking(move || {
            checkpoint.verify(Depth::Copy)?;
            if snapshot.is_some() { checkpoint.link_into(&vm_dir) } else { Ok(checkpoint) }
        });
        self.switch_to(linked.await, profile, "was rolled back").await
    }

    /// Checks the files that a reboot needs. With `force` it accepts damaged ones.
    pub async fn prepare_reboot(&mut self, force: bool, sizing: Sizing) -> anyhow::Result<Boot> {
        let memory = sizing.memory.unwrap_or(self.shape.memory);
        self.host.scheduler.check_fits(memory)?;
        self.interrupt_compaction().await;
        let mut opened = self.open_own().await;
        let vm_dir = self.vm_dir.clone();
        // An earlier release's saved memory is damaged, and so cannot be migrated. Its disk still can.
        if force && opened.is_err() && blocking(move || matches!(vm_dir.load(), Ok(None))).await {
            let reason = "its saved memory was given up for a reboot";
            self.store(StoredState::Failed(reason.into())).await?;
            self.fail(reason.into()).await;
            opened = self.open_own().await;
        }
        let advice = "put the file back, or reboot with --force to boot its disk as it is";
        let (checkpoint, agent, is_paused) =
            (opened.context(advice)?, self.host.guest_agent.clone(), self.state == State::Paused);
        // A guest that boots has its RAM in a file, which its pause has not set that much space aside for.
        let ram = memory.0.saturating_sub(self.gauge.pause_bytes().0);
        let _space = self.host.scheduler.hold_disk(checkpoint.disk_cost() + ram)?;
        let has_failed = matches!(self.state, State::Failed(_));
        blocking(move || {
            let Some(kernel) = checkpoint.file(Part::Boot) else { return Err(rescue(&checkpoint)) };
            if !force {
                // Only a checkpoint that this sandbox made has a record. An earlier release's template never flushed.
                let is_unflushed = has_failed && checkpoint.record.is_some() && !checkpoint.is_flushed;
                anyhow::ensure!(!is_unflushed, Code::Conflict.with(
                    "its guest did not write its files out at its last pause, so some may be only in that pause's memory; \
                     go back to that with `torpor rollback`, or reboot with --force to boot its disk as it is",
                ));
                checkpoint.without_memory().verify(Depth::Full).context(advice)?;
            }
            let disk_bytes = sizing.grown_from(checkpoint.disk_bytes())?;
            let used = Used { has_grown: disk_bytes > checkpoint.disk_bytes() };
            Ok(Boot {
                payload: Payload::kept_in(&kernel, Some(&agent))?.on_used_disk(used),
                disk_bytes,
                has_unsaved_writes: is_paused && !checkpoint.is_flushed,
                _space,
            })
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
        let booted = match self.boot_copy(boot.payload, boot.disk_bytes, profile).await {
            Ok((checkpoint, profile)) => {
                let vm_dir = self.vm_dir.clone();
                self.switch_to(blocking(move || checkpoint.link_into(&vm_dir)).await, profile, "was rebooted")
                    .await
            }
            Err(error) => Err(error),
        };
        let spare = self.spare_dir();
        warn(
            blocking(move || files::remove(spare.dir())).await,
            "cannot remove a reboot's files until the next start",
        );
        self.measure().await;
        booted
    }

    /// Boots a copy of the disk in the spare VM directory, as a template is made. Gives the guest, and its profile.
    async fn boot_copy(
        &mut self,
        payload: Payload,
        disk_bytes: u64,
        profile: VmProfile,
    ) -> anyhow::Result<(Checkpoint, VmProfile)> {
        let (binaries, scheduler, patience) =
            (&self.host.binaries, &self.host.scheduler, self.host.boot_patience);
        let (own, spare, slot) = (self.open_own().await?, self.spare_dir(), scheduler.slot().await);
        let disks =
            blocking(move || files::remove(spare.dir()).map(|()| own.copy_for_boot(&spare, disk_bytes)))
                .await??;
        drop(slot);
        fault::step("reboot.copied")?;
        let _share = scheduler.reserve().enter(None, disks.disk_bytes());
        let quiet: Progress = Arc::new(|_| {});
        let payload = Payload { network: self.network, ..payload };
        let (checkpoint, booted) =
            template::boot(binaries, disks, profile.shape, payload, patience, &quiet).await?;
        Ok((checkpoint, booted.describe(profile)))
    }

    /// Commits a checkpoint whose files are `linked` into the machine's directory, and leaves the machine paused at it.
    async fn switch_to(
        &mut self,
        linked: anyhow::Result<Checkpoint>,
        profile: VmProfile,
        why: &str,
    ) -> anyhow::Result<()> {
        let (vm_dir, profile) = (self.vm_dir.clone(), Some(Arc::new(profile)));
        let record =
            MachineRecord { profile: profile.clone(), sleep: None, ..self.record(StoredState::Paused) };
        blocking(move || {
            let committed = linked.and_then(|checkpoint| {
                fault::step("rollback.prepared")?;
                Ok(checkpoint.with_record(&record)?.commit()?)
            });
            committed.inspect_err(|_| drop(vm_dir.sweep()))?;
            let _ = fault::step("rollback.committed");
            // The one that is there may be damaged, and a bare kernel's directory may never have been synced.
            let stored =
                record.store(&vm_dir).and_then(|()| files::remove(&MachineRecord::next_path(&vm_dir)));
            warn(
                stored.and_then(|()| super::save::sync_new(&vm_dir)),
                "cannot replace a sandbox's machine.json",
            );
            anyhow::Ok(())
        })
        .await?;
        self.set_profile(profile);
        (self.has_greeted, self.is_rewound, self.sleep) = (false, true, None);
        self.come_to_rest(why).await;
        self.resident = None;
        Ok(())
    }
}

/// Gives the files of a guest that cannot be booted in a form that an operator can read, and says where.
fn rescue(checkpoint: &Checkpoint) -> anyhow::Error {
    let (path, cause) = (checkpoint.dir.rescued_disk(), "its template kept no kernel");
    if checkpoint.disk_bytes() == 0 {
        return Code::NotSupported.error(cause);
    }
    match files::remove(&path).map_err(Into::into).and_then(|()| checkpoint.write_disk(&path)) {
        Ok(()) => Code::NotSupported.error(format!(
            "{cause}; what it wrote is under upper/ in the ext4 image {}, which you can mend with e2fsck and mount",
            path.display()
        )),
        Err(error) => error.context(format!("{cause}, and its disk cannot be copied")),
    }
}
