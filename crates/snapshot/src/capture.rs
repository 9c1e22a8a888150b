//! Making a checkpoint of a frozen VM. Templates, pauses, snapshots and forks all come this way.

use std::io::Write;

use anyhow::{Context, ensure};
use fs_err as fs;
use torpor_common::{files, in_full};
use torpor_system::{
    blocking, durable,
    error::{Code, HostFault},
    fault,
    size::Size,
    sparse,
};
use torpor_vmm::{Blueprint, GuestMemory, Ram, Release, Saved, Site, Vmm, jail::Cell};

use super::{
    Checkpoint, Method, ProvenVmm, Vm, VmDir,
    checkpoint::{Disk, Plain},
    disk::Live,
    name::{Draft, Kind, Name},
    ram::{Origin, Rebase},
    stack::Stack,
    sum,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// The VM was booted with its RAM in a file. Its VMM is ended.
    Template,
    /// The VMM will be ended if the checkpoint is committed, so its live disk may become a layer as it is.
    Pause,
    /// The guest runs on.
    Copy,
}

/// What a capture cannot find out by itself.
#[derive(Clone, Debug, Default)]
pub struct Facts {
    pub nonces: Vec<String>,
    pub is_flushed: bool,
    /// The setting `merge_threshold`.
    pub threshold: Size,
}

/// A checkpoint whose files are written. They are garbage unless it is stored.
#[must_use]
pub struct Captured {
    pub checkpoint: Checkpoint,
    /// Bytes of guest RAM that were written.
    pub written: u64,
}

/// Why a guest can be paused, but not copied while it runs on.
#[derive(Debug, thiserror::Error)]
#[error("the VMM may hold some of its guest's writes back until it ends")]
pub struct Unsettled;

impl Checkpoint {
    /// For the root, the kernel and the raw disk that a build has put in `dir`, of which any may be missing.
    pub fn before_boot(dir: &VmDir) -> std::io::Result<Self> {
        let take = |path: std::path::PathBuf, kind| {
            path.exists().then(|| Plain::link(&path, dir.dir(), kind, sum::of(&path)?)).transpose()
        };
        let disk =
            fs::metadata(dir.raw_disk()).ok().map(|found| Disk { bytes: found.len(), layers: Vec::new() });
        let (root, boot) = (take(dir.new_root(), Kind::Root)?, take(dir.new_boot(), Kind::Boot)?);
        Ok(Self { dir: dir.clone(), root, boot, disk, ..Self::default() })
    }

    /// Gives the same in `dir`, with this one's root and kernel, and a copy of all that its guest has on its disk.
    /// The copy has this many `bytes`, which are no fewer than the disk's.
    pub fn copy_for_boot(&self, dir: &VmDir, bytes: u64) -> anyhow::Result<Self> {
        let disk = self.disk.as_ref().map(|_| Disk { bytes, layers: Vec::new() });
        let copy = Self { disk, ..self.without_memory() }.link_into(dir)?;
        self.write_larger_disk(&dir.raw_disk(), bytes).map(|()| copy)
    }

    /// As [`Self::write_disk`], with a hole at its end if it is shorter than `bytes`.
    pub fn write_larger_disk(&self, to: &std::path::Path, bytes: u64) -> anyhow::Result<()> {
        self.write_disk(to)?;
        let file = fs::File::options().write(true).open(to)?;
        Ok(file.set_len(bytes.max(file.metadata()?.len()))?)
    }

    /// Makes an empty file for RAM, and gives `blueprint` that and the disks. Gives the site for a VMM to boot it.
    pub fn prepare_boot<'a>(&self, cell: &'a Cell, blueprint: &mut Blueprint) -> std::io::Result<Site<'a>> {
        let inside = VmDir::from_inside();
        sparse::blank(&self.dir.new_ram(), blueprint.memory.0)?;
        blueprint.memory_file = inside.new_ram();
        blueprint.root = self.root.as_ref().map(|root| root.name.under(inside.dir()));
        blueprint.disk = self.disk.as_ref().map(|_| inside.raw_disk());
        let mut site = self.dir.site(cell);
        site.writable.push(self.dir.new_ram());
        Ok(site)
    }

    pub(super) fn set_vm(
        &mut self,
        vmm: Release,
        nonces: Vec<String>,
        config: Vec<u8>,
        state: &[u8],
    ) -> anyhow::Result<()> {
        let draft = Draft::under(self.dir.dir());
        let mut file = draft.create()?;
        file.write_all(state)?;
        durable::start_writeback(&file);
        let name = Name::new(Kind::State, sum::of(&draft.0)?);
        let state = Plain::at(self.dir.dir(), draft.keep_as(name)?)?;
        self.vm = Some(Vm { vmm, nonces, config: String::from_utf8(config)?, state });
        Ok(())
    }

    /// Its layers of RAM and the VMM's memory, if only the changes need to be saved.
    fn reach(&self, pid: i32) -> anyhow::Result<Option<(Stack, GuestMemory)>> {
        let reached = || {
            let (ram, stack) = self.ram()?;
            ensure!(
                Plain::at(self.dir.dir(), ram.base.name)?.bytes == ram.base.bytes,
                "its base has been cut"
            );
            Ok((stack, ram.base.bytes))
        };
        let found = match reached() {
            Err(error) if HostFault::of(error.as_ref()).is_some() => return Err(error),
            stored => stored.and_then(|(stack, bytes)| Ok((stack, GuestMemory::open(pid, bytes)?))),
        };
        Ok(found.map_err(|error| tracing::warn!("taking a full snapshot: {}", in_full(error))).ok())
    }

    /// Gives the bytes that it wrote.
    fn take_all_ram(&mut self, saved: &mut Saved, purpose: Purpose, bytes: u64) -> anyhow::Result<u64> {
        let (whole, compact) = (Draft::under(self.dir.dir()), Draft::under(self.dir.dir()));
        match saved.memory.take() {
            Some(memory) => memory.move_to(&whole.0, bytes)?,
            None => fs::rename(self.dir.new_ram(), &whole.0).context("the VMM saved no memory")?,
        }
        if purpose == Purpose::Template {
            sparse::compact(&whole.0, &compact.0)?;
        }
        self.set_ram(if purpose == Purpose::Template { compact } else { whole })?;
        Ok(bytes)
    }
}

/// Saves the frozen VM that has run since `last`, which is its start or its latest capture, and has `memory` of RAM.
///
/// Whether it succeeds or fails, the VM can be resumed or captured again, unless it is for a template. A pause that would be
/// [`Unsettled`] as a copy closes the VM, and may then leave the rest to [`finish_closed`].
pub async fn capture(
    vmm: &Vmm,
    proven: &ProvenVmm,
    mut last: Checkpoint,
    memory: Size,
    purpose: Purpose,
    facts: Facts,
) -> anyhow::Result<Captured> {
    let (pid, is_flushed) = (vmm.process().pid(), facts.is_flushed);
    let takes_diff = proven.method == Method::Diff && purpose != Purpose::Template;
    let opened = blocking(move || {
        last.make_room()?;
        let reached = if takes_diff { last.reach(pid)? } else { None };
        let live = Live::open(&last, is_flushed)?;
        anyhow::Ok((last, reached, live))
    });
    let (mut checkpoint, reached, live) = opened.await?;
    let is_settled = live.as_ref().is_none_or(|live| live.is_complete() || proven.vmm.flushes_at_a_pause());
    ensure!(is_settled || purpose != Purpose::Copy, Unsettled);

    let rebase = match purpose {
        Purpose::Copy if !proven.overlays() => Rebase::Always,
        // Clones share a base, and would each hold a private copy of the layers.
        Purpose::Copy => Rebase::ForAll(facts.threshold),
        // Less than this costs a resume nothing, and can be merged in the background.
        _ => Rebase::ForNew(facts.threshold.max(Size::mib(1))),
    };
    let last = checkpoint.clone();
    let ram = async {
        let how = match purpose {
            Purpose::Template => Ram::AsBooted,
            _ if reached.is_some() => Ram::Skip,
            _ => Ram::All,
        };
        let mut saved = vmm.save(how).await?;
        fault::step("capture.state")?;
        if purpose == Purpose::Template {
            vmm.stop().await;
        }
        blocking(move || {
            checkpoint.set_vm(
                saved.release.clone(),
                facts.nonces,
                std::mem::take(&mut saved.config),
                &saved.state,
            )?;
            let written = match reached {
                Some((stack, memory)) => {
                    let own = memory.changed().context("cannot list the guest's changed pages")?;
                    checkpoint.add_pages(&stack, &Origin::Vmm(memory), &own, rebase)?
                }
                None => checkpoint.take_all_ram(&mut saved, purpose, memory.0)?,
            };
            fault::step("capture.memory")?;
            anyhow::Ok((checkpoint, written))
        })
        .await
    };
    let save = move |live: Option<Live>| live.map(|live| live.save(purpose != Purpose::Copy)).transpose();
    if !is_settled {
        let (checkpoint, written) = ram.await?;
        let (checkpoint, dir) = (Checkpoint { is_flushed, record: None, ..checkpoint }, last.dir.clone());
        blocking(move || {
            // Nothing reports a write that fails as the VM is closed.
            ensure!(
                files::free_space(dir.dir())? >= Size::mib(1).0,
                Code::NoDiskSpace.with("the host's disk is full")
            );
            files::remove(&dir.closing())?;
            anyhow::Ok(durable::create(&dir.closing(), &checkpoint)?)
        })
        .await?;
        vmm.close().await?;
        let finished = blocking(move || finish_closed(&last.dir)).await?;
        return Ok(Captured { written, ..finished.context("the capture of its RAM has gone")? });
    }
    let (ram, disk) = tokio::join!(ram, blocking(move || save(live)));
    let (checkpoint, written) = ram?;
    Ok(Captured { checkpoint: Checkpoint { disk: disk?, is_flushed, record: None, ..checkpoint }, written })
}

/// Adds the disk to a capture whose VM has been closed, if there is one. That VM cannot run again, so after a failure or a
/// crash this is the only way on. It can be repeated.
pub fn finish_closed(dir: &VmDir) -> anyhow::Result<Option<Captured>> {
    let Some(checkpoint) = dir.read_if_whole(&dir.closing())? else { return Ok(None) };
    fault::step("capture.closed")?;
    let disk = Live::open(&checkpoint, checkpoint.is_flushed)?.map(|live| live.save(true)).transpose()?;
    Ok(Some(Captured { checkpoint: Checkpoint { disk, ..checkpoint }, written: 0 }))
}
