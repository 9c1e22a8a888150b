//! The files of one VM, whether it is a template, a named snapshot or a sandbox.
//!
//! ```text
//! root.img           the read-only root file system, if any; a link shared by all clones
//! boot.tar           what it was booted with, if it has an agent; a link too
//! snapshot/
//!   config.json      the VMM's own two files
//!   state.json
//!   base.mem         guest RAM, mapped privately; often a shared link
//!   pages-N-X        layers of the pages that differ from it; links shared with forks and snapshots
//!   memory-ranges    in their place, a full snapshot until it is merged, or the diff of format 1
//!   disk.img         the writable disk, if any; never shared
//!   manifest.json    what all of the above should hold
//! mapped.mem         the base that the VMM has mapped, if that has been replaced since
//! run/               the VMM's working directory, while there is a VMM
//! ```
//!
//! Only the disk and an unshared base are ever rewritten. The rest are replaced, so they can be linked.

use std::{
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use fs_err as fs;
use serde::{Deserialize, Serialize};
use torpor_common::files;
use torpor_system::{durable, entry, fault, size::Size, sparse, version::Version};
use torpor_vmm::{
    Blueprint, CONFIG_FILE, MEMORY_FILE, OUTBOX_DIR, STATE_FILE, Saved, Site, Source, jail::Cell,
};

use super::{ProvenVmm, Sizes, layer};

const BASE: &str = "base.mem";

/// One of a VM directory's large files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Part {
    Memory,
    Disk,
    Root,
    Boot,
}

impl Part {
    pub const ALL: [Self; 4] = [Self::Memory, Self::Disk, Self::Root, Self::Boot];
    /// Those that are never written once their template is built.
    pub const FIXED: [Self; 2] = [Self::Root, Self::Boot];

    pub(super) fn file(self) -> fn(&VmDir) -> PathBuf {
        [VmDir::base, VmDir::disk, VmDir::root, VmDir::boot][self as usize]
    }

    pub(super) fn of(self, vm_dir: &VmDir) -> PathBuf {
        self.file()(vm_dir)
    }
}

#[derive(Clone, Debug)]
pub struct VmDir {
    dir: PathBuf,
}

impl VmDir {
    pub fn at(dir: impl Into<PathBuf>) -> Self {
        Self { dir: dir.into() }
    }

    /// Any VM directory, as its VMM sees it from its working directory.
    pub fn from_inside() -> Self {
        Self::at("..")
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn run_dir(&self) -> PathBuf {
        self.dir.join("run")
    }

    pub fn snapshot_dir(&self) -> PathBuf {
        self.dir.join("snapshot")
    }

    pub fn root(&self) -> PathBuf {
        self.dir.join("root.img")
    }

    pub fn boot(&self) -> PathBuf {
        self.dir.join("boot.tar")
    }

    pub fn disk(&self) -> PathBuf {
        self.file("disk.img")
    }

    pub fn base(&self) -> PathBuf {
        self.file(BASE)
    }

    pub(super) fn diff(&self) -> PathBuf {
        self.file(MEMORY_FILE)
    }

    pub(super) fn manifest(&self) -> PathBuf {
        self.file("manifest.json")
    }

    pub(super) fn file(&self, name: &str) -> PathBuf {
        self.snapshot_dir().join(name)
    }

    /// The files that a restore uses up.
    pub(super) fn per_pause_files(&self) -> [PathBuf; 4] {
        [self.manifest(), self.diff(), self.file(CONFIG_FILE), self.file(STATE_FILE)]
    }

    /// Where a VMM runs from this VM directory. Of its files, it writes only to the disk.
    pub fn site<'a>(&self, cell: &'a Cell) -> Site<'a> {
        let writable = Some(self.disk()).into_iter().filter(|disk| disk.exists()).collect();
        Site { cell, dir: self.run_dir(), writable }
    }

    /// Makes an empty base, and has `blueprint` keep the guest's RAM in it. Gives the site for a VMM to boot that.
    pub fn prepare_boot<'a>(&self, cell: &'a Cell, blueprint: &mut Blueprint) -> io::Result<Site<'a>> {
        sparse::blank(&self.base(), blueprint.memory.0)?;
        blueprint.memory_file = Self::from_inside().base();
        let mut site = self.site(cell);
        site.writable.push(self.base());
        Ok(site)
    }

    pub fn source(&self, proven: &ProvenVmm) -> Source {
        Source {
            dir: self.snapshot_dir(),
            from_inside: Self::from_inside().snapshot_dir(),
            base: BASE,
            takes_overlay: proven.overlays(),
        }
    }

    pub(super) fn write_state(&self, saved: &Saved) -> io::Result<()> {
        fs::write(self.file(CONFIG_FILE), &saved.config)?;
        fs::write(self.file(STATE_FILE), &saved.state)
    }

    /// A snapshot that cannot be read needs none, and its restore says what is wrong.
    pub fn needs_tap(&self) -> bool {
        fs::read(self.file(CONFIG_FILE)).is_ok_and(|config| torpor_vmm::needs_tap(&config))
    }

    pub fn create_dirs(&self) -> io::Result<()> {
        fs::create_dir(&self.dir)?;
        fs::create_dir(self.snapshot_dir())
    }

    pub(super) fn share_memory(&self, copy: &Self, layers: &[PathBuf]) -> io::Result<()> {
        fs::hard_link(self.base(), copy.base())?;
        layers.iter().try_for_each(|path| fs::hard_link(path, copy.file(&layer::name_of(path))))
    }

    /// The disk space that a clone takes.
    pub fn copy_cost(&self) -> u64 {
        super::extents::copy_cost(&self.disk())
    }

    /// Gives `copy` this VM directory's root and disk.
    pub fn share_disks(&self, copy: &Self) -> io::Result<()> {
        copy.create_dirs()?;
        for file in [Self::root, Self::boot].into_iter().filter(|file| file(self).exists()) {
            fs::hard_link(file(self), file(copy))?;
        }
        if self.disk().exists() {
            sparse::clone(&self.disk(), &copy.disk())?;
        }
        Ok(())
    }

    /// The size of the disk as its guest sees it, or zero if it has none.
    pub fn disk_size(&self) -> Size {
        Size(fs::metadata(self.disk()).map_or(0, |found| found.len()))
    }

    /// Gives a disk back the holes that a copy of the store has filled in. Nothing may be using the VM directory.
    pub fn restore_holes(&self) -> io::Result<()> {
        /// No guest's disk is smaller.
        const SMALLEST: Size = Size::mib(16);
        let (disk, draft) = (self.disk(), self.merge_draft());
        let is_full = |found: &std::fs::Metadata| (SMALLEST.0..=found.blocks() * 512).contains(&found.len());
        let Some(found) = fs::metadata(&disk).ok().filter(is_full) else { return Ok(()) };
        let replaced = || {
            files::remove(&draft)?;
            // A guest's file system scatters single blocks of this size.
            let copy = sparse::compact(&disk, &draft, 4096)?;
            copy.file().set_modified(found.modified()?)?;
            copy.sync_all()?;
            fs::rename(&draft, &disk).and_then(|()| durable::sync_parent(&disk))
        };
        replaced().inspect_err(|_| drop(files::remove(&draft)))
    }

    /// Puts the file that `make` writes in the base's place, once it is durable.
    pub(super) fn replace_base(
        &self,
        version: Version,
        make: impl FnOnce(&std::path::Path) -> anyhow::Result<fs::File>,
    ) -> anyhow::Result<()> {
        let draft = self.merge_draft();
        let replaced = || {
            files::remove(&draft)?;
            let base = make(&draft)?;
            version.put_on(&base)?;
            base.sync_all()?;
            fault::step("merge.drafted")?;
            fs::rename(&draft, self.base())?;
            durable::sync_parent(&self.base())?;
            Ok(fault::step("merge.renamed")?)
        };
        let replaced = replaced();
        files::remove(&draft)?;
        replaced
    }

    /// Makes the snapshot unusable, which is quick. [`Self::expire`] frees its space.
    pub fn invalidate(&self) -> io::Result<()> {
        files::remove(&self.manifest())
    }

    /// Drops a snapshot that no longer matches the disk, because the guest has run since.
    pub fn expire(&self) -> io::Result<()> {
        self.per_pause_files().iter().try_for_each(|path| files::remove(path))
    }

    /// Removes what only a VMM or a merge uses. Neither may be at work.
    pub fn sweep(&self) -> io::Result<()> {
        let leftovers = [durable::draft_of(&self.manifest())];
        self.working_files().iter().chain(&leftovers).try_for_each(|path| files::remove(path))
    }

    /// Removes the files that a capture or a merge left half written. A VMM may be running.
    pub fn sweep_drafts(&self) -> io::Result<()> {
        [self.merge_draft(), self.layer_draft()].iter().try_for_each(|path| files::remove(path))
    }

    pub(super) fn working_files(&self) -> [PathBuf; 4] {
        [self.run_dir(), self.replaced_base(), self.merge_draft(), self.layer_draft()]
    }

    /// Removes the layers that are not among `kept`.
    pub(super) fn keep_only(&self, kept: &[PathBuf]) -> io::Result<()> {
        layer::list(&self.snapshot_dir())?
            .iter()
            .filter(|path| !kept.contains(path))
            .try_for_each(fs::remove_file)
    }

    pub(super) fn replaced_base(&self) -> PathBuf {
        self.dir.join("mapped.mem")
    }

    /// The file that a running VMM has mapped.
    pub(super) fn mapped_base(&self) -> io::Result<PathBuf> {
        Ok(if fs::exists(self.replaced_base())? { self.replaced_base() } else { self.base() })
    }

    pub(super) fn layer_draft(&self) -> PathBuf {
        self.dir.join("pages.draft")
    }

    pub(super) fn merge_draft(&self) -> PathBuf {
        self.dir.join("merge.draft")
    }

    /// Removes what the VMM wrote for a capture.
    pub fn empty_outbox(&self) -> io::Result<()> {
        files::remove(&self.run_dir().join(OUTBOX_DIR))
    }

    pub(super) fn base_is_shared(&self) -> io::Result<bool> {
        Ok(fs::metadata(self.base())?.nlink() > 1)
    }

    /// Makes the snapshot directory's contents durable.
    pub fn sync_snapshot(&self) -> io::Result<()> {
        let files = fs::read_dir(self.snapshot_dir())?.map(|entry| Ok(entry?.path()));
        durable::sync_all(&files.chain([Ok(self.snapshot_dir())]).collect::<io::Result<Vec<_>>>()?)
    }

    /// Makes the rest durable, with the entry that holds the VM directory. That is needed once in a VM directory's
    /// life.
    pub fn sync_root_and_entry(&self) -> io::Result<()> {
        let paths: Vec<_> =
            [self.root(), self.boot(), self.dir.clone()].into_iter().filter(|path| path.exists()).collect();
        durable::sync_all(&paths)?;
        entry::sync(self.dir.parent().unwrap_or(&self.dir))
    }

    /// Makes all that a reboot needs durable, with `record`. It has one file open at a time.
    pub fn sync_disks(&self, record: &Path) -> io::Result<()> {
        let entry = self.dir.parent().unwrap_or(&self.dir);
        let own =
            [self.disk(), record.into(), self.root(), self.boot(), self.snapshot_dir(), self.dir.clone()];
        own.iter().filter(|path| path.exists()).try_for_each(|path| fs::File::open(path)?.sync_all())?;
        entry::sync(entry)
    }

    pub fn sizes(&self) -> io::Result<Sizes> {
        Sizes::measure(&self.snapshot_dir())
    }
}
