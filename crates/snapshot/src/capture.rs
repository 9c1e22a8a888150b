//! Saving a frozen VM.

use std::{io, path::PathBuf};

use anyhow::Context;
use fs_err as fs;
use torpor_common::in_full;
use torpor_system::{blocking, durable, fault, ranges::Ranges, size::Size, version::Version};
use torpor_vmm::{CONFIG_FILE, GuestMemory, Ram, Release, STATE_FILE, Vmm};

use super::{
    Copy, Facts, Method, ProvenVmm, Sums, VmDir,
    changes::{self, Changes},
    layer,
    manifest::Manifest,
    merge,
    stack::Stack,
};

/// A snapshot whose files are written. The VM may run again before it is sealed. Its new layer is
/// deleted when this is dropped, unless it is kept.
#[must_use]
pub struct Captured {
    pub(super) vm_dir: VmDir,
    pub(super) vmm: Release,
    pub(super) diff: Ranges,
    pub(super) changes: Changes,
    pub(super) facts: Facts,
}

/// Which of a snapshot's files may not be durable yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unsynced {
    All,
    /// The VM was restored from this VM directory when that was durable, and has not been captured since.
    New,
}

impl Captured {
    /// Bytes of guest RAM that were written.
    pub fn written(&self) -> u64 {
        self.changes.written
    }

    /// Of the files as the capture has left them.
    pub fn sums(&self) -> Sums {
        self.facts.sums.clone()
    }

    fn layers(&self) -> Vec<PathBuf> {
        self.changes.layers.iter().map(|layer| layer.path.clone()).collect()
    }

    /// Adds the manifest, and makes the snapshot directory durable.
    pub fn seal(&mut self, unsynced: Unsynced) -> io::Result<()> {
        let vm_dir = &self.vm_dir;
        self.facts.sums = Manifest::seal(
            vm_dir,
            self.vmm.clone(),
            self.diff.clone(),
            &self.changes.layers,
            self.facts.clone(),
        )?;
        fault::step("capture.sealed")?;
        if unsynced == Unsynced::All {
            vm_dir.sync_snapshot()?;
        } else {
            let ram = match &self.changes.new {
                Some(_) => self.layers().pop(),
                None if self.diff.is_empty() => (!vm_dir.base_is_shared()?).then(|| vm_dir.base()),
                None => Some(vm_dir.diff()),
            };
            let disk = fs::exists(vm_dir.disk())?.then(|| vm_dir.disk());
            let small =
                [vm_dir.file(CONFIG_FILE), vm_dir.file(STATE_FILE), vm_dir.manifest(), vm_dir.snapshot_dir()];
            durable::sync_all(&Vec::from_iter(ram.into_iter().chain(disk).chain(small)))?;
        }
        if layer::list(&vm_dir.snapshot_dir())? != self.layers() {
            // It has taken in those that go now.
            self.changes.new.take().into_iter().for_each(|new| new.keep());
        }
        vm_dir.keep_only(&self.layers())
    }

    pub fn keep(self) {
        self.changes.new.into_iter().for_each(|new| new.keep());
    }

    /// The disk space that a merge before [`Self::share_memory`] may take, if one is due.
    pub fn merge_cost(
        &self,
        source: &VmDir,
        proven: &ProvenVmm,
        threshold: Size,
    ) -> anyhow::Result<Option<u64>> {
        Ok(merge::cost(source, &Stack::open(self.layers())?.ranges(), proven, threshold)?)
    }

    /// Finishes a capture into a copy. The copy and `source`, whose VM runs on, then share all of their memory.
    pub fn share_memory(&mut self, source: &VmDir, merges: bool) -> anyhow::Result<()> {
        self.changes.new.take().into_iter().for_each(|new| new.keep());
        if merges {
            merge::merge_running(
                source,
                &Stack::of(std::mem::take(&mut self.changes.layers)),
                &self.facts.sums,
            )?;
        }
        source.keep_only(&self.layers())?;
        // Once it is shared, its time is left as it is.
        Version::settle(&source.base())?;
        source.share_memory(&self.vm_dir, &self.layers())?;
        self.changes
            .layers
            .iter_mut()
            .for_each(|layer| layer.path = self.vm_dir.file(&layer::name_of(&layer.path)));
        Ok(())
    }
}

/// Saves the frozen VM that runs from `vm_dir`: into `copy`, or else into `vm_dir` itself. Changed pages
/// always go into `vm_dir`, so that its next pause need not write them again.
///
/// Whether it succeeds or fails, the VM is unharmed and can be resumed or captured again.
pub async fn capture(
    vmm: &Vmm,
    proven: &ProvenVmm,
    vm_dir: &VmDir,
    mut copy: Option<Copy>,
    mut facts: Facts,
) -> anyhow::Result<Captured> {
    let memory = blocking({
        let (pid, vm_dir, method) = (vmm.process().pid(), vm_dir.clone(), proven.method);
        move || {
            vm_dir.expire()?;
            let (mapped, warn) = (vm_dir.mapped_base()?, |error| {
                tracing::warn!("taking a full snapshot: cannot read RAM: {}", in_full(error))
            });
            Ok::<_, io::Error>(
                (method == Method::Diff)
                    .then(|| GuestMemory::open(pid, &mapped).map_err(warn).ok())
                    .flatten(),
            )
        }
    })
    .await?;
    let saved = vmm.save(if memory.is_some() { Ram::Skip } else { Ram::All }).await?;
    fault::step("capture.state")?;

    let source = vm_dir.clone();
    blocking(move || {
        if let Some(copy) = &mut copy {
            copy.catch_up(&source)?;
        }
        let vm_dir = copy.map_or(source.clone(), |copy| copy.vm_dir);
        vm_dir.write_state(&saved)?;
        facts.sums = facts.sums.but_the_disk().current(&source);
        let (diff, changes) = match memory {
            Some(memory) => (Ranges::default(), changes::save(&memory, &source, &mut facts.sums)?),
            None => {
                let written = fs::metadata(source.base())?.len();
                saved.memory.context("the VMM saved no memory")?.move_to(&vm_dir.diff(), written)?;
                (Ranges::whole(written), Changes { written, ..Changes::default() })
            }
        };
        fault::step("capture.memory")?;
        Ok(Captured { vm_dir, vmm: saved.release, diff, changes, facts })
    })
    .await
}
