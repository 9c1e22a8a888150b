//! The disk's layers, and the live disk that a running guest writes to.
//!
//! A VMM reads the layers where they are, as a chain of qcow2 images over a raw one. It writes to an overlay on top of
//! them, which a capture turns into the next layer.

mod qcow2;
mod unused;

use std::{
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use fs_err::{self as fs, os::unix::fs::FileExt};
use nix::unistd::{getegid, geteuid};
use torpor_common::in_memory;
use torpor_system::{fault, ranges::Ranges, sparse};
use twox_hash::XxHash3_64;

use super::{
    Checkpoint, Depth, Image, VmDir,
    checkpoint::Disk,
    layer::{Content, Layer, Run, Writer, altered},
    name::{Draft, Kind, Name},
    page::{self, PAGE, ZEROS, bytes_of, narrow, offset, pages_of},
    stack::Stack,
    sum::Memo,
};

/// A live disk that holds more than this is worth making a layer as it is, and not by a copy.
pub const LARGE: u64 = 16 << 20;
/// The most blocks in a run. Its space can be freed only when none of them counts any more.
const LONGEST_RUN: usize = 64;

/// A live disk that its guest is not writing to.
pub struct Live {
    dir: VmDir,
    disk: Disk,
    path: PathBuf,
    /// The layers that it is to be added to. A raw disk has all of its blocks, and replaces them.
    stored: Option<Image>,
    /// The disk as its guest sees it. Its top layer is the live disk.
    view: Image,
    /// The blocks that its file system has no use for, if that was frozen.
    unused: Option<Ranges>,
}

/// A file that has its blocks in their own places, as a layer with no hashes.
fn in_place(path: &Path, blocks: &Ranges) -> Layer {
    let run = |pages: std::ops::Range<u32>| Run {
        page: pages.start,
        count: pages.end - pages.start,
        content: Content::Data(0),
        slot: pages.start,
    };
    Layer { path: path.into(), runs: blocks.iter().map(pages_of).map(run).collect(), ..Layer::default() }
}

/// Makes a file's last block whole, and gives the blocks that have data.
fn blocks_of(path: &Path) -> io::Result<Ranges> {
    let file = fs::File::options().read(true).write(true).open(path)?;
    let length = file.metadata()?.len();
    if !length.is_multiple_of(PAGE as u64) {
        file.set_len(length.next_multiple_of(PAGE as u64))?;
    }
    Ok(page::aligned(&sparse::data_ranges(&file)?, u64::MAX))
}

impl Checkpoint {
    /// The stand-in's disk grows past the size that it started with.
    pub(super) fn disk_image(&self, stack: Stack) -> Image {
        let end = stack
            .pieces
            .iter()
            .rfind(|piece| piece.run.content.is_data())
            .map_or(0, |piece| offset(piece.end));
        Image::of(stack, self.disk_bytes().max(end))
    }

    /// Its layers, under the live disk if there is one. Gives that one's path.
    fn with_live_disk(&self) -> anyhow::Result<(Stack, Option<PathBuf>)> {
        let (raw, overlay) = (self.dir.raw_disk(), self.dir.overlay());
        let (mut stack, top) = if fs::exists(&raw)? {
            (Stack::default(), in_place(&raw, &blocks_of(&raw)?))
        } else if fs::exists(&overlay)? {
            (self.disk_stack()?, qcow2::read_overlay(&overlay, self.disk_bytes())?)
        } else {
            return Ok((self.disk_stack()?, None));
        };
        let path = top.path.clone();
        stack.push(top);
        Ok((stack, Some(path)))
    }

    /// Writes the disk, with all that is on the live disk, as a raw image. Nothing is checked, and nothing synced.
    pub fn write_disk(&self, to: &Path) -> anyhow::Result<()> {
        let stack = self.with_live_disk()?.0;
        let upper = stack.pieces.iter().filter(|piece| piece.layer > 0);
        let upper: Ranges = upper.map(|piece| bytes_of(piece.pages())).collect();
        let bottom = stack.layers.first().context("it has no disk")?;
        let file = sparse::clone(&bottom.path, to, &upper)?;
        if bottom.path != self.dir.raw_disk() {
            file.set_len(bottom.table_at)?;
        }
        let mut image = self.disk_image(stack);
        image.read(&upper, |bytes, at| {
            page::write(&file, &Vec::from_iter((pages_of(at..at).start..).zip(bytes.chunks(PAGE)))).map(drop)
        })?;
        Ok(file.set_len(image.length)?)
    }

    /// Makes an empty live disk over its layers. Gives the links through which a VMM finds each image under another.
    pub(super) fn make_overlay(&self) -> anyhow::Result<Vec<(String, PathBuf)>> {
        let names = self.disk.as_ref().map_or(&[][..], |disk| &disk.layers);
        qcow2::create_overlay(&self.dir.overlay(), self.disk_bytes(), names.len() == 1)?;
        let above = names.iter().skip(1).map(|name| self.path(*name)).chain([self.dir.overlay()]);
        let link = |(above, name): (PathBuf, &Name)| {
            Ok((qcow2::link_of(&above)?, name.under(VmDir::from_inside().dir())))
        };
        above.zip(names).map(link).collect()
    }

    /// Whether the guest may have written to its live disk.
    pub fn has_live_writes(&self) -> io::Result<bool> {
        let overlay = self.dir.overlay();
        let has_grown =
            || Ok::<_, io::Error>(fs::metadata(&overlay)?.len() != qcow2::empty_length(self.disk_bytes()));
        Ok(fs::exists(self.dir.raw_disk())? || fs::exists(&overlay)? && has_grown()?)
    }

    /// Adds the blocks of `path` that are in `ranges` as a layer.
    pub(super) fn add_blocks(&mut self, path: &Path, ranges: &Ranges) -> anyhow::Result<()> {
        let (stored, disk) = (self.disk_stack()?, self.disk.clone().context("it has no disk")?);
        let mut view = stored.clone();
        view.push(in_place(path, ranges));
        let (stored, view) = (Some(self.disk_image(stored)), self.disk_image(view));
        self.disk = Some(
            Live { dir: self.dir.clone(), disk, path: path.into(), stored, view, unused: None }
                .save(false)?,
        );
        Ok(())
    }
}

impl Live {
    /// `is_flushed` says whether the guest has written its files out, and has promised to write no more.
    pub fn open(last: &Checkpoint, is_flushed: bool) -> anyhow::Result<Option<Self>> {
        let Some(disk) = last.disk.clone() else { return Ok(None) };
        let (stack, path) = last.with_live_disk()?;
        let path = path.with_context(|| format!("{} is missing", last.dir.overlay().display()))?;
        let stored = (path == last.dir.overlay()).then(|| last.disk_stack()).transpose()?;
        let mut view = last.disk_image(stack);
        let unused = if is_flushed { unused::blocks(&mut view)? } else { None };
        Ok(Some(Self {
            dir: last.dir.clone(),
            disk,
            path,
            stored: stored.map(|stack| last.disk_image(stack)),
            view,
            unused,
        }))
    }

    /// Whether the file has all of the guest's writes, even if its VMM writes its tables only when the guest flushes.
    pub fn is_complete(&self) -> bool {
        self.stored.is_none() || self.unused.is_some()
    }

    /// Gives the disk with what has changed. If the live file `may_stay`, it may itself become the new layer. That
    /// only adds to its end, and rewrites a header that a VMM never reads again, so the guest can still run on.
    pub fn save(mut self, may_stay: bool) -> anyhow::Result<Disk> {
        let (unused, draft) = (self.unused.take().unwrap_or_default(), Draft::under(self.dir.dir()));
        let writer = match self.stored.take() {
            Some(stored) => self.save_changes(stored, &unused, may_stay, &draft)?,
            None => {
                self.disk.layers.clear();
                if may_stay {
                    take_over(&self.path, &draft)?
                } else {
                    drop(sparse::clone(&self.path, &draft.0, &unused)?)
                }
                let writer = describe_raw(&draft.0, &unused)?;
                // The stand-in's disk grows, and no guest may see the table that follows it.
                self.disk.bytes = offset(writer.slot.min(1 << 31));
                Some(writer)
            }
        };
        fault::step("capture.disk")?;
        if let Some(writer) = writer {
            let name = draft.keep_as(Name::new(Kind::Disk, writer.finish()?))?;
            Memo::vouch(&name.under(self.dir.dir()))?;
            self.disk.layers.push(name);
        }
        Ok(self.disk)
    }

    /// Blocks are compared by their bytes, so that no guest can hide a change behind an equal hash.
    fn save_changes(
        &mut self,
        mut stored: Image,
        unused: &Ranges,
        may_stay: bool,
        draft: &Draft,
    ) -> anyhow::Result<Option<Writer>> {
        let top = self.view.stack.layers.len() - 1;
        let written = |is_data: bool| -> Ranges {
            let pieces = self
                .view
                .stack
                .pieces
                .iter()
                .filter(|piece| piece.layer == top && piece.run.content.is_data() == is_data);
            pieces.map(|piece| bytes_of(piece.pages())).collect()
        };
        let (data, zeros) = (written(true).minus(unused), written(false).union(unused));
        let stays = may_stay && data.bytes() > LARGE;
        let mut writer = if stays {
            take_over(&self.path, draft)?;
            let file = fs::File::options().read(true).write(true).open(&draft.0)?;
            let slots = pages_of(0..file.metadata()?.len()).end;
            Writer::new(file, slots, false)
        } else {
            Writer::new(draft.create()?, 1, false)
        };
        let held = stored.extent();
        for pages in held.minus(&held.minus(&zeros)).iter().map(pages_of) {
            writer.runs.push(Run {
                page: pages.start,
                count: pages.end - pages.start,
                content: Content::Zeros,
                slot: 0,
            });
        }
        let (mut new, mut old) = (vec![0; LONGEST_RUN * PAGE], vec![0; LONGEST_RUN * PAGE]);
        for piece in Vec::from_iter(data.iter().flat_map(|range| self.view.stack.within(pages_of(range)))) {
            for first in piece.pages().step_by(LONGEST_RUN) {
                let length = LONGEST_RUN.min((piece.end - first) as usize) * PAGE;
                self.view.read_at(offset(first), &mut new[..length])?;
                stored.read_at(offset(first), &mut old[..length])?;
                let judge = |(new, old): (&[u8], &[u8])| (new != old).then(|| *new == ZEROS);
                let (verdicts, mut done) =
                    (Vec::from_iter(new[..length].chunks(PAGE).zip(old.chunks(PAGE)).map(judge)), 0);
                for alike in verdicts.chunk_by(|one, next| one == next) {
                    let (page, bytes) = (first + narrow(done), &new[done * PAGE..][..alike.len() * PAGE]);
                    let content = || Content::Data(XxHash3_64::oneshot(bytes));
                    match alike[0] {
                        None => {}
                        Some(true) => writer.add(page, Content::Zeros, bytes)?,
                        Some(false) if stays => {
                            let slot = piece.slot() + (page - piece.start);
                            writer.runs.push(Run {
                                page,
                                count: narrow(alike.len()),
                                content: content(),
                                slot,
                            });
                        }
                        Some(false) => writer.add(page, content(), bytes)?,
                    }
                    done += alike.len();
                }
            }
        }
        if writer.runs.is_empty() {
            return Ok(None);
        }
        qcow2::add_index(&mut writer, self.disk.bytes, self.disk.layers.len() == 1)?;
        Ok(Some(writer))
    }
}

/// Gives a VMM's file the name `draft` too, and the daemon for its owner. The VMM's descriptor still works.
fn take_over(path: &Path, draft: &Draft) -> io::Result<()> {
    std::os::unix::fs::chown(path, Some(geteuid().as_raw()), Some(getegid().as_raw()))?;
    fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(0o644))?;
    fs::hard_link(path, &draft.0)
}

impl Disk {
    /// Makes a raw image the only layer of a disk of `bytes`.
    pub(crate) fn of_raw(draft: Draft, bytes: u64) -> io::Result<Self> {
        let sum = describe_raw(&draft.0, &Ranges::default())?.finish()?;
        Ok(Self { bytes, layers: vec![draft.keep_as(Name::new(Kind::Disk, sum))?] })
    }
}

/// Frees a raw image's unused blocks, and gives a writer that has the others and has only to be finished.
fn describe_raw(path: &Path, unused: &Ranges) -> io::Result<Writer> {
    let (blocks, file) = (blocks_of(path)?, fs::File::options().read(true).write(true).open(path)?);
    // A file system that cannot punch holes keeps them.
    blocks.minus(&blocks.minus(unused)).iter().for_each(|range| _ = sparse::punch(&file, range));
    let mut runs = Vec::new();
    sparse::read(&file, &blocks.minus(unused), |bytes, at| {
        for (bytes, page) in
            bytes.chunks(LONGEST_RUN * PAGE).zip((pages_of(at..at).start..).step_by(LONGEST_RUN))
        {
            if bytes.chunks(PAGE).any(|block| *block != ZEROS) {
                runs.push(Run {
                    page,
                    count: narrow(bytes.len() / PAGE),
                    content: Content::Data(XxHash3_64::oneshot(bytes)),
                    slot: page,
                });
            }
        }
        Ok(())
    })?;
    let slots = pages_of(0..file.metadata()?.len()).end;
    let mut writer = Writer::new(file, slots, false);
    writer.runs = runs;
    Ok(writer)
}

/// Writes one layer with all that counts in those from `first` up, which must not include the raw one.
pub fn merge(
    stack: &Stack,
    first: usize,
    bytes: u64,
    draft: &Draft,
    go_on: impl Fn() -> io::Result<()>,
) -> anyhow::Result<u64> {
    let mut writer = Writer::new(draft.create()?, 1, false);
    let (data, zeros): (Vec<_>, Vec<_>) = stack
        .in_file_order(|layer| layer >= first)
        .into_iter()
        .partition(|piece| piece.run.content.is_data());
    writer.runs.extend(zeros.iter().map(|piece| Run {
        page: piece.start,
        count: piece.end - piece.start,
        ..piece.run
    }));
    stack.read(&data, |pages| {
        go_on()?;
        let neighbours = pages.chunk_by(|(page, _), (next, _)| page + 1 == *next);
        neighbours.flat_map(|run| run.chunks(LONGEST_RUN)).try_for_each(|run| {
            let bytes = Vec::from_iter(run.iter().map(|(_, bytes)| *bytes)).concat();
            writer.add(run[0].0, Content::Data(XxHash3_64::oneshot(&bytes)), &bytes)
        })
    })?;
    qcow2::add_index(&mut writer, bytes, first == 1)?;
    Ok(writer.finish()?)
}

/// The runs of one layer that a VMM may read.
pub fn needed(stack: &Stack, index: usize) -> impl Iterator<Item = Run> {
    let live = stack.pieces.iter().filter(move |piece| piece.layer == index).map(|piece| piece.run);
    let tables =
        stack.layers[index].runs.iter().copied().filter(|run| matches!(run.content, Content::Index(_)));
    live.filter(|run| run.content.is_data()).chain(tables)
}

/// Holds one layer to its hashes. A guest that read a damaged block would save the damage as its own data.
pub fn check(stack: &Stack, index: usize, depth: Depth) -> anyhow::Result<()> {
    let layer = &stack.layers[index];
    // Checkpoints that share the file need different parts of it, and those that none needs may have been freed.
    let bad_slots = || {
        let (file, mut bytes, mut bad) = (fs::File::open(&layer.path)?, Vec::new(), Vec::new());
        for (run, hash) in layer.runs.iter().filter_map(|run| Some((run, run.content.hash()?))) {
            bytes.resize(in_memory(offset(run.count)), 0);
            file.read_exact_at(&mut bytes, offset(run.slot))?;
            bad.extend((XxHash3_64::oneshot(&bytes) != hash).then_some(u64::from(run.slot)));
        }
        bad.sort_unstable();
        Ok(bad)
    };
    let bad = match depth {
        _ if fs::metadata(&layer.path)?.blocks() * 512 <= 1 << 20 => bad_slots(),
        Depth::Full => Memo::Audit.once(&layer.path, bad_slots),
        _ => Memo::Start.once(&layer.path, bad_slots),
    }?;
    ensure!(
        needed(stack, index).all(|run| bad.binary_search(&run.slot.into()).is_err()),
        altered(&layer.path)
    );
    Ok(())
}
