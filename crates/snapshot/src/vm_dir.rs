//! The directory of one VM, whether it is a template, a named snapshot or a sandbox.
//!
//! ```text
//! manifest.json      its checkpoint
//! SUM-TAG.KIND       the files that this names
//! manifest.next      the next checkpoint, while that is being committed
//! latest.json        its running guest's last snapshot or fork
//! closing.json       a pause's RAM and devices, while the VM is being closed so that its disk can be saved too
//! disk.qcow2         the live disk: what its guest has written since the checkpoint
//! disk.raw           in place of that, the whole disk, for a boot or a VMM that takes no overlay
//! run/               the VMM's working directory, while there is a VMM
//! ```

use std::{
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use fs_err as fs;
use torpor_common::files;
use torpor_system::{
    durable::{self, LoadError},
    error::{Code, HostFault},
};
use torpor_vmm::{OUTBOX_DIR, Release, Site, jail::Cell};

use super::{
    Checkpoint, Depth,
    check::REFUSAL,
    migrate,
    name::{Draft, Name},
};

#[derive(Clone, Debug, Default)]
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

    /// Where a build puts the root file system, for [`Checkpoint::before_boot`].
    pub fn new_root(&self) -> PathBuf {
        self.dir.join("root.img")
    }

    /// The same, for the kernel.
    pub fn new_boot(&self) -> PathBuf {
        self.dir.join("boot.tar")
    }

    /// The RAM of a guest that is booting.
    pub fn new_ram(&self) -> PathBuf {
        self.dir.join("boot.mem")
    }

    pub fn raw_disk(&self) -> PathBuf {
        self.dir.join("disk.raw")
    }

    /// A copy of the disk for an operator, where its guest cannot be booted.
    pub fn rescued_disk(&self) -> PathBuf {
        self.dir.join("rescued.img")
    }

    pub(super) fn overlay(&self) -> PathBuf {
        self.dir.join("disk.qcow2")
    }

    pub fn manifest(&self) -> PathBuf {
        self.dir.join("manifest.json")
    }

    pub(super) fn next_manifest(&self) -> PathBuf {
        self.dir.join("manifest.next")
    }

    pub(super) fn latest(&self) -> PathBuf {
        self.dir.join("latest.json")
    }

    pub fn closing(&self) -> PathBuf {
        self.dir.join("closing.json")
    }

    pub fn create(&self) -> io::Result<()> {
        fs::create_dir_all(&self.dir)
    }

    /// Where a VMM runs from this directory. Of its files, it writes only to the live disk.
    pub fn site<'a>(&self, cell: &'a Cell) -> Site<'a> {
        let writable = [self.overlay(), self.raw_disk()].into_iter().filter(|disk| disk.exists()).collect();
        Site { cell, dir: self.run_dir(), writable, links: Vec::new() }
    }

    /// The space that the live disk takes.
    pub fn live_disk_cost(&self) -> u64 {
        let found = [self.overlay(), self.raw_disk()].into_iter().filter_map(|path| fs::metadata(path).ok());
        found.map(|found| found.blocks() * 512).sum()
    }

    fn read(&self, manifest: &Path) -> Result<Checkpoint, LoadError> {
        Ok(Checkpoint { dir: self.clone(), ..durable::load(manifest)? })
    }

    /// Reads a manifest that may be missing or half written.
    pub(super) fn read_if_whole(&self, manifest: &Path) -> Result<Option<Checkpoint>, LoadError> {
        self.read(manifest).map(Some).or_else(|error| if error.is_damage() { Ok(None) } else { Err(error) })
    }

    /// The checkpoint that was being committed at a crash, if all of it was written.
    pub(super) fn interrupted(&self) -> Result<Option<Checkpoint>, LoadError> {
        let Some(next) = self.read_if_whole(&self.next_manifest())? else { return Ok(None) };
        match (Checkpoint { root: None, boot: None, ..next.clone() }).verify(Depth::Full) {
            Err(error) if HostFault::of(error.as_ref()).is_some() => {
                Err(LoadError::Unread(self.next_manifest(), io::Error::other(error)))
            }
            verdict => Ok(verdict.ok().map(|()| next)),
        }
    }

    /// Its checkpoint, whatever a crash has left, or nothing if it still has an earlier format. This changes nothing.
    pub fn load(&self) -> Result<Option<Checkpoint>, LoadError> {
        match self.interrupted()? {
            None if migrate::is_due(self) => Ok(None),
            None => self.read(&self.manifest()).map(Some),
            next => Ok(next),
        }
    }

    /// Finishes or undoes a commit that a crash cut short, and removes what else it left. Only a VMM may be at work here.
    pub fn recover(&self) -> anyhow::Result<()> {
        let next = self.next_manifest();
        if let Some(whole) = self.interrupted()? {
            let files = whole.names().into_iter().map(|name| whole.path(name));
            durable::sync_all(&Vec::from_iter(files.chain([next.clone(), self.dir.clone()])))?;
            fs::rename(&next, self.manifest())?;
        }
        files::remove(&next)?;
        let found = self.list()?.into_iter();
        let is_spare =
            |path: &PathBuf| Draft::is_one(path) || Name::of(path).is_some() && migrate::is_due(self);
        Ok(found.filter(is_spare).try_for_each(|path| files::remove(&path))?)
    }

    /// Its checkpoint, once it has [recovered](Self::recover). An earlier format is migrated first.
    pub fn open(&self) -> anyhow::Result<Checkpoint> {
        migrate::whole(self)?;
        self.read(&self.manifest()).map_err(refusal)
    }

    /// The same for a guest that is running, or that stopped without a pause.
    pub fn open_live(&self) -> anyhow::Result<Checkpoint> {
        migrate::live(self)?;
        self.read(&self.manifest()).map_err(refusal)
    }

    /// The VMM that saved its guest, if one has. This changes nothing.
    pub fn saved_by(&self) -> Result<Option<Release>, LoadError> {
        Ok(match self.load()? {
            Some(checkpoint) => checkpoint.vm.map(|vm| vm.vmm),
            None => Some(durable::load::<migrate::Manifest>(&self.dir.join(migrate::MANIFEST))?.vmm),
        })
    }

    /// What a running guest's next capture adds to.
    pub fn last_capture(&self) -> anyhow::Result<Checkpoint> {
        self.read_if_whole(&self.latest())?.map_or_else(|| self.open_live(), Ok)
    }

    pub(super) fn list(&self) -> io::Result<Vec<PathBuf>> {
        fs::read_dir(&self.dir)?.map(|entry| Ok(entry?.path())).collect()
    }

    /// The files that no checkpoint here needs. No capture may be under way, but they may be deleted at any later time.
    pub fn garbage(&self) -> anyhow::Result<Vec<PathBuf>> {
        self.garbage_beside(&self.read(&self.manifest())?)
    }

    pub(super) fn garbage_beside(&self, checkpoint: &Checkpoint) -> anyhow::Result<Vec<PathBuf>> {
        let mut needed = checkpoint.names();
        for capture in [self.latest(), self.closing()] {
            needed.extend(self.read_if_whole(&capture)?.unwrap_or_default().names());
        }
        // A VMM still reads the layers of the disk that it started on, after a merge has replaced them. Without its link, another
        // sandbox would take such a layer for its own, and trim it.
        if fs::exists(self.run_dir())? {
            for entry in fs::read_dir(self.run_dir())? {
                needed.extend(std::fs::read_link(entry?.path()).ok().and_then(|layer| Name::of(&layer)));
            }
        }
        let sources = [self.new_root(), self.new_boot(), self.new_ram()];
        let is_spare = |path: &PathBuf| match Name::of(path) {
            Some(name) => !needed.contains(&name),
            None => sources.contains(path) || migrate::is_old(path),
        };
        Ok(self.list()?.into_iter().filter(is_spare).collect())
    }

    /// Deletes the garbage, and what the VMM wrote for a capture.
    pub fn sweep(&self) -> anyhow::Result<()> {
        files::remove(&self.run_dir().join(OUTBOX_DIR))?;
        Ok(self.garbage()?.iter().try_for_each(|path| files::remove(path))?)
    }

    /// What belongs to one run of the guest.
    pub(super) fn live_files(&self) -> [PathBuf; 5] {
        [self.latest(), self.closing(), self.overlay(), self.raw_disk(), self.run_dir()]
    }

    /// Deletes those, and so all that the guest has written since its checkpoint.
    pub fn forget_run(&self) -> io::Result<()> {
        self.live_files().iter().try_for_each(|path| files::remove(path))
    }
}

pub(super) fn refusal(error: LoadError) -> anyhow::Error {
    let code = match &error {
        LoadError::Unread(..) => return error.into(),
        LoadError::Newer { .. } => Code::SnapshotIncompatible,
        LoadError::Missing(..) | LoadError::Damaged(..) => Code::SnapshotDamaged,
    };
    anyhow::Error::from(error).context(code.with(REFUSAL))
}
