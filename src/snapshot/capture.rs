//! Saving a frozen VM.

use std::{io, path::PathBuf};

use anyhow::Context;
use fs_err as fs;
use torpor_common::in_full;
use torpor_system::{blocking, durable, fault, ranges::Ranges, size::Size, version::Version};
use torpor_vmm::{CONFIG_FILE, GuestMemory, Ram, Release, STATE_FILE, Vmm};

use super::{
    Copy, Facts, Image, Method, ProvenVmm, Sums,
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
    pub(super) image: Image,
    pub(super) vmm: Release,
    pub(super) diff: Ranges,
    pub(super) changes: Changes,
    pub(super) facts: Facts,
}

/// Which of a snapshot's files may not be durable yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unsynced {
    All,
    /// The VM was restored from this image when that was durable, and has not been captured since.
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
        let image = &self.image;
        self.facts.sums = Manifest::seal(
            image,
            self.vmm.clone(),
            self.diff.clone(),
            &self.changes.layers,
            self.facts.clone(),
        )?;
        fault::step("capture.sealed")?;
        if unsynced == Unsynced::All {
            image.sync_snapshot()?;
        } else {
            let ram = match &self.changes.new {
                Some(_) => self.layers().pop(),
                None if self.diff.is_empty() => (!image.base_is_shared()?).then(|| image.base()),
                None => Some(image.diff()),
            };
            let disk = fs::exists(image.disk())?.then(|| image.disk());
            let small =
                [image.file(CONFIG_FILE), image.file(STATE_FILE), image.manifest(), image.snapshot_dir()];
            durable::sync_all(&Vec::from_iter(ram.into_iter().chain(disk).chain(small)))?;
        }
        if layer::list(&image.snapshot_dir())? != self.layers() {
            // It has taken in those that go now.
            self.changes.new.take().into_iter().for_each(|new| new.keep());
        }
        image.keep_only(&self.layers())
    }

    pub fn keep(self) {
        self.changes.new.into_iter().for_each(|new| new.keep());
    }

    /// The disk space that a merge before [`Self::share_memory`] may take, if one is due.
    pub fn merge_cost(
        &self,
        source: &Image,
        proven: &ProvenVmm,
        threshold: Size,
    ) -> anyhow::Result<Option<u64>> {
        Ok(merge::cost(source, &Stack::open(self.layers())?.ranges(), proven, threshold)?)
    }

    /// Finishes a capture into a copy. The copy and `source`, whose VM runs on, then share all of their memory.
    pub fn share_memory(&mut self, source: &Image, merges: bool) -> anyhow::Result<()> {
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
        source.share_memory(&self.image, &self.layers())?;
        self.changes
            .layers
            .iter_mut()
            .for_each(|layer| layer.path = self.image.file(&layer::name_of(&layer.path)));
        Ok(())
    }
}

/// Saves the frozen VM that runs from `image`: into `copy`, or else into `image` itself. Changed pages
/// always go into `image`, so that its next pause need not write them again.
///
/// Whether it succeeds or fails, the VM is unharmed and can be resumed or captured again.
pub async fn capture(
    vmm: &Vmm,
    proven: &ProvenVmm,
    image: &Image,
    mut copy: Option<Copy>,
    mut facts: Facts,
) -> anyhow::Result<Captured> {
    let memory = blocking({
        let (pid, image, method) = (vmm.process().pid(), image.clone(), proven.method);
        move || {
            image.expire()?;
            let (mapped, warn) = (image.mapped_base()?, |error| {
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

    let source = image.clone();
    blocking(move || {
        if let Some(copy) = &mut copy {
            copy.catch_up(&source)?;
        }
        let image = copy.map_or(source.clone(), |copy| copy.image);
        image.write_state(&saved)?;
        facts.sums = facts.sums.but_the_disk().current(&source);
        let (diff, changes) = match memory {
            Some(memory) => (Ranges::default(), changes::save(&memory, &source, &mut facts.sums)?),
            None => {
                let written = fs::metadata(source.base())?.len();
                saved.memory.context("the VMM saved no memory")?.move_to(&image.diff(), written)?;
                (Ranges::whole(written), Changes { written, ..Changes::default() })
            }
        };
        fault::step("capture.memory")?;
        Ok(Captured { image, vmm: saved.release, diff, changes, facts })
    })
    .await
}
