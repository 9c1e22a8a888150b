//! The manifest, which says what files a checkpoint is made of, and how it is committed.

use std::{
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use fs_err as fs;
use serde::{Deserialize, Serialize};
use torpor_common::files;
use torpor_system::{
    durable::{self, Plausible, Stored},
    error::Code,
    fault,
};
use torpor_vmm::Release;

use super::{
    Image, VmDir,
    check::as_damage,
    name::{Kind, Name},
    stack::Stack,
    sum,
};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Checkpoint {
    #[serde(skip)]
    pub dir: VmDir,
    /// It and `ram` are unset until a guest has been captured.
    pub vm: Option<Vm>,
    pub(super) ram: Option<Ram>,
    pub(super) disk: Option<Disk>,
    pub(super) root: Option<Plain>,
    pub(super) boot: Option<Plain>,
    /// Whether the disk has all that the guest had written. If not, the rest is only in its RAM.
    pub is_flushed: bool,
    /// Whatever its owner must store in the same step. A copy does not get it.
    pub record: Option<serde_json::Value>,
}

/// What a VMM needs beside RAM and disks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Vm {
    pub vmm: Release,
    /// What the guest agent may answer at its next handshake.
    pub nonces: Vec<String>,
    pub(super) config: String,
    pub(super) state: Plain,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Ram {
    pub base: Plain,
    /// Oldest first.
    pub layers: Vec<Name>,
    /// The checksum of the RAM that these make together. No merge or packing changes it.
    pub sum: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Disk {
    /// Its size, as the guest sees it.
    pub bytes: u64,
    /// Oldest first. The first is also a raw image, and the others are also qcow2 images.
    pub layers: Vec<Name>,
}

/// A file that is not a layer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Plain {
    pub name: Name,
    pub bytes: u64,
    /// Only a hint: a start reads the file through if it has another time, as after a copy.
    pub modified: i64,
}

/// One of the things that a guest is made of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Part {
    Memory,
    Disk,
    Root,
    Boot,
}

impl Plain {
    pub fn at(dir: &Path, name: Name) -> io::Result<Self> {
        let found = fs::metadata(name.under(dir))?;
        Ok(Self { name, bytes: found.len(), modified: sum::modified(&found) })
    }

    /// Gives the file at `path` a name in `dir` too.
    pub fn link(path: &Path, dir: &Path, kind: Kind, sum: u64) -> io::Result<Self> {
        let name = Name::new(kind, sum);
        fs::hard_link(path, name.under(dir)).and_then(|()| Self::at(dir, name))
    }
}

impl Stored for Checkpoint {
    /// `migrate` reads the first two.
    const FORMAT: u32 = 3;
    const HAS_CHECKSUM: bool = true;
}

impl Plausible for Checkpoint {
    fn check(&self) -> anyhow::Result<()> {
        ensure!(self.disk.iter().all(|disk| disk.bytes <= 1 << 43), "its disk is larger than any");
        ensure!(self.vm.is_none() || self.ram.is_some(), "it has devices and no RAM");
        Ok(())
    }
}

impl Checkpoint {
    pub(super) fn path(&self, name: Name) -> PathBuf {
        name.under(self.dir.dir())
    }

    pub(super) fn names_mut(&mut self) -> impl Iterator<Item = &mut Name> {
        let plain = self.vm.iter_mut().map(|vm| &mut vm.state).chain(&mut self.root).chain(&mut self.boot);
        let ram = self.ram.iter_mut().flat_map(|ram| [&mut ram.base.name].into_iter().chain(&mut ram.layers));
        plain
            .map(|file| &mut file.name)
            .chain(ram)
            .chain(self.disk.iter_mut().flat_map(|disk| &mut disk.layers))
    }

    pub(super) fn names(&self) -> Vec<Name> {
        self.clone().names_mut().map(|name| *name).collect()
    }

    pub fn vm(&self) -> anyhow::Result<&Vm> {
        self.vm.as_ref().context(Code::Conflict.with("it has not been paused since torpor was upgraded"))
    }

    pub(super) fn ram(&self) -> anyhow::Result<(&Ram, Stack)> {
        let ram = self.ram.as_ref().context("it has no saved memory")?;
        Ok((ram, Stack::open(self.dir.dir(), &ram.layers).map_err(as_damage)?))
    }

    pub(super) fn disk_stack(&self) -> anyhow::Result<Stack> {
        Stack::open(self.dir.dir(), self.disk.as_ref().map_or(&[], |disk| &disk.layers)).map_err(as_damage)
    }

    /// The file that holds a part, or the bottom of it.
    pub fn file(&self, part: Part) -> Option<PathBuf> {
        let name = match part {
            Part::Memory => self.ram.as_ref()?.base.name,
            Part::Disk => *self.disk.as_ref()?.layers.first()?,
            Part::Root => self.root.as_ref()?.name,
            Part::Boot => self.boot.as_ref()?.name,
        };
        Some(self.path(name))
    }

    /// Whether both have a file with the same checksum there, or neither has any.
    pub fn shares(&self, other: &Self, part: Part) -> bool {
        let sum = |checkpoint: &Self| Some(Name::of(&checkpoint.file(part)?)?.sum);
        sum(self) == sum(other)
    }

    pub fn image(&self, part: Part) -> anyhow::Result<Option<Image>> {
        let Some(path) = self.file(part) else { return Ok(None) };
        Ok(Some(match part {
            Part::Memory => Image::over(&path, self.ram()?.1)?,
            Part::Disk => self.disk_image(self.disk_stack()?),
            Part::Root | Part::Boot => Image::over(&path, Stack::default())?,
        }))
    }

    /// The size of the disk as its guest sees it, or zero if it has none.
    pub fn disk_bytes(&self) -> u64 {
        self.disk.as_ref().map_or(0, |disk| disk.bytes)
    }

    /// The space that one plain copy of the disk may take.
    pub fn disk_cost(&self) -> u64 {
        let layers = self.disk.iter().flat_map(|disk| &disk.layers).map(|name| self.path(*name));
        let stored: u64 =
            layers.filter_map(|path| fs::metadata(path).ok()).map(|found| found.blocks() * 512).sum();
        stored + self.dir.live_disk_cost()
    }

    pub fn needs_tap(&self) -> bool {
        self.vm.as_ref().is_some_and(|vm| torpor_vmm::needs_tap(vm.config.as_bytes()))
    }

    /// Gives `dir` a link to each file, and gives the same checkpoint there. It is not stored yet.
    pub fn link_into(&self, dir: &VmDir) -> anyhow::Result<Self> {
        dir.create()?;
        let mut copy = Self { dir: dir.clone(), record: None, ..self.clone() };
        // A directory that is in use may have had the same names, and be about to delete them.
        let is_in_use = !dir.list()?.is_empty();
        for name in copy.names_mut() {
            let path = self.path(*name);
            *name = if is_in_use { Name::new(name.kind, name.sum) } else { *name };
            fs::hard_link(path, name.under(dir.dir())).map_err(|error| as_damage(error.into()))?;
        }
        Ok(copy)
    }

    /// Stores it in a directory that has no checkpoint yet. Nothing is synced.
    pub fn store_unsynced(&self) -> io::Result<()> {
        durable::create(&self.dir.manifest(), self).map(drop)
    }

    /// Keeps a running guest's capture, so that its next one adds only what has changed since. The directory's
    /// checkpoint stays as it was.
    pub fn store_as_latest(&self) -> io::Result<()> {
        files::remove(&self.dir.latest()).and_then(|()| durable::create(&self.dir.latest(), self).map(drop))
    }

    pub fn with_record(self, record: &impl Serialize) -> io::Result<Self> {
        Ok(Self { record: Some(serde_json::to_value(record)?), ..self })
    }

    /// Makes it the directory's checkpoint, durably. After a failure the earlier one still is.
    ///
    /// The manifest and the new files are synced together, so a power cut may leave some without the others.
    /// [`VmDir::load`] therefore believes a manifest that still has its first name only if every file matches it.
    pub fn commit(&self) -> io::Result<()> {
        let (earlier, next) =
            (durable::load::<Self>(&self.dir.manifest()).unwrap_or_default(), self.dir.next_manifest());
        // A merge that was cut short has written to the base, and this may rely on what it wrote.
        let is_touched = |base: &Plain| Plain::at(self.dir.dir(), base.name).is_ok_and(|now| now != *base);
        let touched =
            earlier.ram.as_ref().map(|ram| &ram.base).filter(|base| is_touched(base)).map(|base| base.name);
        let (synced, names) = (earlier.names(), self.names());
        let new = names.into_iter().filter(|name| !synced.contains(name) || touched == Some(*name));
        let paths =
            Vec::from_iter(new.map(|name| self.path(name)).chain([next.clone(), self.dir.dir().into()]));
        let committed = || {
            durable::start_writeback(&durable::create(&next, self)?);
            fault::step("commit.written")?;
            durable::sync_all(&paths)?;
            fault::step("commit.synced")?;
            fs::rename(&next, self.dir.manifest())
        };
        committed().inspect_err(|_| drop(files::remove(&next).and_then(|()| durable::sync_parent(&next))))
    }
}
