//! Storing the pages of RAM that differ from a checkpoint's, and putting a checkpoint's into a VMM.
//!
//! Every page in which a checkpoint differs from the base that its VMM has mapped is anonymous in that VMM, and stays
//! so. Only those pages need to be looked at, whatever has been merged or captured since the VMM started.

use std::{
    io,
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering},
    },
};

use anyhow::Context;
use fs_err::{self as fs, os::unix::fs::FileExt};
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use torpor_common::{in_memory, lock};
use torpor_system::{
    durable,
    error::Code,
    fault,
    ranges::{CHUNK, Ranges},
    size::Size,
    sparse,
};
use torpor_vmm::GuestMemory;

use super::{
    Checkpoint,
    check::as_damage,
    checkpoint::{Plain, Ram},
    layer::{Content, Writer},
    name::{Draft, Kind, Name},
    page::{self, GLANCE, PAGE, offset, pages_of},
    stack::Stack,
    sum::term,
};

/// Where new pages are read from.
pub enum Origin {
    Vmm(GuestMemory),
    File(fs::File),
}

/// When the pages go into a new base, and not into a layer.
#[derive(Clone, Copy)]
pub enum Rebase {
    Always,
    /// If [`is_worth_a_base`] says so of the new pages alone, for this threshold.
    ForNew(Size),
    /// If it says so of them and the layers together.
    ForAll(Size),
}

/// A resume copies layers, and only maps a base, so many pages are better off in a base. But a new base stops sharing
/// the rest of the old one. So it waits until that rest is small, and no step adds more than half to what a sandbox holds.
pub fn is_worth_a_base(pages: &Ranges, base_data: &Ranges, threshold: Size) -> bool {
    pages.bytes() > threshold.0 && base_data.minus(pages).bytes() <= pages.bytes() / 2
}

/// A page as it is now, and what a layer must say of it, if it has changed.
type Seen<'a> = (u32, &'a [u8], Option<Content>);

impl Origin {
    fn read(&self, pages: &[u32], buffer: &mut [u8]) -> io::Result<()> {
        match self {
            Self::Vmm(memory) => memory.read_parts(page::runs(pages), buffer),
            Self::File(file) => read_runs(pages, buffer, |at, bytes| file.read_exact_at(bytes, at)),
        }
    }
}

fn read_runs(
    pages: &[u32],
    mut buffer: &mut [u8],
    mut read: impl FnMut(u64, &mut [u8]) -> io::Result<()>,
) -> io::Result<()> {
    for run in page::runs(pages) {
        let bytes;
        (bytes, buffer) = buffer.split_at_mut(in_memory(run.end - run.start));
        read(run.start, bytes)?;
    }
    Ok(())
}

impl Checkpoint {
    /// Takes in those of the pages in `ranges` that have changed. `stack` is its own. Gives the bytes that it wrote.
    pub(super) fn add_pages(
        &mut self,
        stack: &Stack,
        origin: &Origin,
        ranges: &Ranges,
        rebase: Rebase,
    ) -> anyhow::Result<u64> {
        let dir = self.dir.dir();
        let ram = self.ram.as_mut().context("it has no saved memory")?;
        let (path, draft) = (ram.base.name.under(dir), Draft::under(dir));
        let base = fs::File::open(&path)?;
        let base_data = sparse::data_ranges(&base)?;
        let scan = |ranges: &Ranges, visit: &(dyn Fn(&[Seen]) -> io::Result<()> + Sync)| {
            let pages = Vec::from_iter(ranges.iter().flat_map(pages_of));
            let sums =
                page::in_halves(&pages, |pages| compare(origin, pages, stack, (&base, &base_data), visit))?;
            io::Result::Ok(sums.into_iter().fold(ram.sum, u64::wrapping_add))
        };
        let is_due = |pages: &Ranges| match rebase {
            Rebase::Always => !pages.is_empty() || !stack.layers.is_empty(),
            Rebase::ForNew(threshold) => is_worth_a_base(pages, &base_data, threshold),
            Rebase::ForAll(threshold) => {
                is_worth_a_base(&pages.union(&stack.covered()), &base_data, threshold)
            }
        };
        let changed = Mutex::new(Vec::new());
        if is_due(ranges) {
            scan(ranges, &|seen| {
                lock(&changed).extend(seen.iter().filter_map(|(page, _, change)| change.map(|_| *page)));
                Ok(())
            })?;
            lock(&changed).sort_unstable();
        }
        let changed: Ranges = page::runs(&lock(&changed)).collect();

        if is_due(&changed) {
            let (file, written) = (flatten(&path, stack, &changed, &draft, || Ok(()))?, AtomicU64::new(0));
            let sum = scan(&changed, &|seen| {
                let bytes =
                    page::write(&file, &Vec::from_iter(seen.iter().map(|(page, bytes, _)| (*page, *bytes))))?;
                // The disk works while the rest is read.
                if written.fetch_add(bytes, Ordering::Relaxed) % (4 * CHUNK) + bytes >= 4 * CHUNK {
                    durable::start_writeback(&file);
                }
                Ok(())
            })?;
            fault::step("capture.pages_written")?;
            *ram = Ram {
                base: Plain::at(dir, draft.keep_as(Name::new(Kind::Base, sum))?)?,
                layers: Vec::new(),
                sum,
            };
            return Ok(written.into_inner());
        }

        let writer = Mutex::new(Writer::new(draft.create()?, 0, false));
        let sum = scan(ranges, &|seen| {
            let mut changes =
                seen.iter().filter_map(|(page, bytes, change)| Some((*page, (*change)?, *bytes)));
            changes.try_for_each(|(page, content, bytes)| lock(&writer).add(page, content, bytes))
        })?;
        fault::step("capture.pages_written")?;
        let writer = writer.into_inner().unwrap_or_else(std::sync::PoisonError::into_inner);
        let written = offset(writer.slot);
        if !writer.runs.is_empty() {
            let mut spent = vec![0; stack.layers.len()];
            stack.pieces.iter().for_each(|piece| spent[piece.layer] += 1);
            let replaced = writer.runs.iter().flat_map(|run| stack.within(run.page..run.page + 1));
            replaced.for_each(|piece| spent[piece.layer] -= 1);
            let mut counts = spent.into_iter();
            ram.layers.retain(|_| counts.next() != Some(0));
            ram.layers.push(draft.keep_as(Name::new(Kind::Pages, writer.finish()?))?);
        }
        ram.sum = sum;
        Ok(written)
    }

    /// Makes a file of all of RAM its base, with no layers.
    pub(super) fn set_ram(&mut self, draft: Draft) -> io::Result<()> {
        let sum = super::sum::of(&draft.0)?;
        let base = Plain::at(self.dir.dir(), draft.keep_as(Name::new(Kind::Base, sum))?)?;
        self.ram = Some(Ram { base, layers: Vec::new(), sum });
        Ok(())
    }
}

/// Reads `pages` once, and tells `visit` of each. Gives what they add to the RAM's checksum.
fn compare(
    origin: &Origin,
    pages: &[u32],
    stack: &Stack,
    (base, base_data): (&fs::File, &Ranges),
    visit: &dyn Fn(&[Seen]) -> io::Result<()>,
) -> io::Result<u64> {
    let (mut ram, mut old, mut sum) = (vec![0; GLANCE * PAGE], vec![0; GLANCE * PAGE], 0u64);
    for batch in pages.chunks(GLANCE) {
        origin.read(batch, &mut ram)?;
        // A page that a layer has is known by its hash, and is worth comparing with the base only if it is now zeros.
        let look = |(page, bytes): (&u32, &[u8])| match stack.content(*page) {
            Content::Base => (Content::Base, None),
            stored => (stored, Some(Content::of(bytes))),
        };
        let looks = Vec::from_iter(batch.iter().zip(ram.chunks(PAGE)).map(look));
        let needs_base = |(stored, now): &(Content, Option<Content>)| {
            now.is_none_or(|now| now == Content::Zeros && now != *stored)
        };
        let wanted = Vec::from_iter(
            batch.iter().zip(&looks).filter(|(_, look)| needs_base(look)).map(|(page, _)| *page),
        );
        // Reading a hole would fill the page cache with its zeros.
        read_runs(&wanted, &mut old, |at, bytes| {
            if base_data.overlaps(&(at..at + bytes.len() as u64)) {
                base.read_exact_at(bytes, at)?
            } else {
                bytes.fill(0)
            }
            Ok(())
        })?;
        let (mut olds, mut seen) = (old.chunks(PAGE), Vec::with_capacity(GLANCE));
        for ((page, bytes), look @ (stored, now)) in batch.iter().zip(ram.chunks(PAGE)).zip(looks) {
            let old = needs_base(&look).then(|| olds.next()).flatten();
            let (before, after) = match (old, now) {
                (Some(old), None) if old == bytes => (stored, stored),
                (Some(old), None) => (Content::of(old), Content::of(bytes)),
                (Some(old), Some(_)) if old == bytes => (stored, Content::Base),
                _ => (stored, now.unwrap_or(stored)),
            };
            sum = sum.wrapping_sub(term(*page, before)).wrapping_add(term(*page, after));
            let is_changed = before != after || now.is_none() && old != Some(bytes);
            seen.push((*page, bytes, is_changed.then_some(after)));
        }
        visit(&seen)?;
    }
    Ok(sum)
}

/// Writes a base under its layers into `draft`, but for what the caller will write over. `go_on` can end it early.
pub fn flatten(
    base: &std::path::Path,
    stack: &Stack,
    spared: &Ranges,
    draft: &Draft,
    go_on: impl Fn() -> io::Result<()>,
) -> anyhow::Result<fs::File> {
    let file = sparse::clone(base, &draft.0, &spared.union(&stack.covered()))?;
    let mut pieces = stack.in_file_order(|_| true);
    pieces.retain(|piece| !spared.overlaps(&page::bytes_of(piece.pages())));
    let written = stack.read(&pieces, |pages| go_on().and_then(|()| page::write(&file, pages)).map(drop));
    written.map_err(as_damage).map(|()| file)
}

/// Writes layers into a VMM that has mapped their base.
pub fn lay(stack: &Stack, memory: &GuestMemory) -> anyhow::Result<()> {
    let lay = |pieces: &[_]| {
        // A VMM that has ended says nothing about the layers.
        let mut written = Ok(());
        let write = |pages: &[(u32, &[u8])]| {
            if written.is_ok() {
                written = memory.write_parts(pages.iter().map(|(page, bytes)| (offset(*page), *bytes)));
            }
            Ok(())
        };
        stack.read(pieces, write).map_err(as_damage)?;
        written.context(Code::VmmFailed.with("cannot write into guest RAM"))
    };
    page::in_halves(&stack.in_file_order(|_| true), lay).map(drop)
}

/// From a cold cache, the layers are then read side by side while the VMM starts.
pub fn read_ahead(stack: &Stack) {
    for file in stack.layers.iter().filter_map(|layer| std::fs::File::open(&layer.path).ok()) {
        let _ = posix_fadvise(file, 0, 0, PosixFadviseAdvice::POSIX_FADV_WILLNEED);
    }
}
