//! Copying a running VM's files, for a snapshot or a fork.

use std::io;

use fs_err as fs;
use torpor_system::{fault, sparse, version::Version};

use super::{Part, VmDir, layer, manifest::Manifest};

/// A VM directory that is to hold a running VM's snapshot. Its disk is copied while the guest still runs,
/// and has only to be brought up to date once that is frozen.
pub struct Copy {
    pub(super) vm_dir: VmDir,
    /// Of the VM's disk, from before it was read. Setting a version waits for any write that has begun.
    copied: Option<Version>,
}

impl Copy {
    pub fn begin(source: &VmDir, vm_dir: VmDir) -> io::Result<Self> {
        let copied = source.disk().exists().then(|| Version::settle(&source.disk())).transpose()?;
        source.share_disks(&vm_dir)?;
        let mut copy = Self { vm_dir, copied };
        // A guest that wrote during that long copy may well not during this shorter one.
        copy.catch_up(source)?;
        fault::step("snapshot.disk_copied")?;
        Ok(copy)
    }

    /// Brings the disk up to date, if the guest has written to it.
    pub fn catch_up(&mut self, source: &VmDir) -> io::Result<()> {
        let Some(copied) = self.copied else { return Ok(()) };
        let (now, copy) = (Version::settle(&source.disk())?, self.vm_dir.disk());
        if now != copied {
            sparse::refresh(
                &fs::File::open(source.disk())?,
                &fs::File::options().read(true).write(true).open(copy)?,
            )?;
            self.copied = Some(now);
        }
        Ok(())
    }
}

impl VmDir {
    /// Makes `copy`, which does not exist yet, a clone of this snapshot. Nothing is synced.
    pub fn clone_to(&self, copy: &Self) -> anyhow::Result<()> {
        let sums = Manifest::sums_of(self);
        sums.verify(self, &[Part::Disk])?;
        let cloned = || {
            self.share_disks(copy)?;
            sums.vouch_for_disk(copy)?;
            self.share_memory(copy, &layer::list(&self.snapshot_dir())?)?;
            let mut files = self.per_pause_files().into_iter().zip(copy.per_pause_files());
            files.try_for_each(|(from, to)| {
                if from == self.diff() && !from.exists() { Ok(()) } else { fs::hard_link(from, to) }
            })
        };
        // Where a file is missing, the manifest says so better.
        cloned().or_else(|error: io::Error| super::verify(self).and(Err(error.into())))
    }
}
