//! Storing the pages of a frozen guest that differ from what its VM directory holds.
//!
//! Every page that differs from the base is anonymous in the VMM, and stays so. So this is right
//! whatever layers it finds, and whatever an earlier try left half done.

use std::{collections::HashSet, io, ops::Range};

use anyhow::Context;
use fs_err::{self as fs, os::unix::fs::FileExt};
use torpor_system::{durable, error::HostFault, fault, ranges::Ranges, sparse};
use torpor_vmm::GuestMemory;

use super::{
    Part, Sums, VmDir,
    layer::{self, BATCH, Content, Layer, PAGE, Provisional, Writer, ZEROS},
    stack::Stack,
};

/// What now stands for guest RAM, with the base.
#[derive(Default)]
pub struct Changes {
    pub layers: Vec<Layer>,
    /// The last of them, if it is new.
    pub new: Option<Provisional>,
    /// Bytes of guest RAM that were written.
    pub written: u64,
}

/// Goes straight into the base if nothing else uses that, and otherwise into a new layer.
pub fn save(memory: &GuestMemory, vm_dir: &VmDir, sums: &mut Sums) -> anyhow::Result<Changes> {
    let own = memory.changed().context("cannot list the guest's changed pages")?;
    let pages =
        Vec::from_iter(own.chunks().flat_map(|run| layer::page_at(run.start)..layer::page_at(run.end)));
    if vm_dir.base_is_shared()? {
        into_layer(memory, &pages, vm_dir)
    } else {
        Ok(into_base(memory, &pages, vm_dir, sums)?)
    }
}

fn into_layer(memory: &GuestMemory, pages: &[u32], vm_dir: &VmDir) -> anyhow::Result<Changes> {
    let stack = match Stack::open(layer::list(&vm_dir.snapshot_dir())?) {
        Ok(stack) if stack.pages().all(|page| pages.binary_search(&page).is_ok()) => stack,
        Err(error) if HostFault::of(error.as_ref()).is_some() => return Err(error),
        // The VMM has all that they had.
        _ => Stack::default(),
    };
    let (base, mut writer) = (Base::open(vm_dir, false)?, Writer::create(&vm_dir.layer_draft(), false)?);
    for news in layer::in_halves(pages, |pages| differing(memory, pages, &stack, &base))? {
        store(memory, &news?, &mut writer)?;
    }
    fault::step("capture.layer_half_written")?;

    let spent = stack.spent(writer.pages());
    let written: HashSet<_> = writer.pages().iter().map(|(page, _)| *page).collect();
    let kept = (0..stack.layers.len()).filter(|index| !spent.contains(index));
    let covered: HashSet<_> =
        kept.flat_map(|index| &stack.layers[index].pages).map(|(page, _)| *page).collect();
    let carried = spent.iter().flat_map(|index| stack.live(*index));
    let carried = carried.filter(|(page, content)| {
        !written.contains(page) && (*content != Content::Base || covered.contains(page))
    });
    store(memory, &Vec::from_iter(carried), &mut writer)?;

    let kept = stack.layers.into_iter().enumerate().filter(|(index, _)| !spent.contains(index));
    let mut changes = Changes { layers: kept.map(|(_, layer)| layer).collect(), ..Changes::default() };
    if let Some((layer, new, _)) = writer.finish(&vm_dir.snapshot_dir())? {
        (changes.written, changes.new) = ((layer.data().count() * PAGE) as u64, Some(new));
        changes.layers.push(layer);
    }
    Ok(changes)
}

/// Those of `pages` that are not as the VM directory has them.
fn differing(
    memory: &GuestMemory,
    pages: &[u32],
    stack: &Stack,
    base: &Base,
) -> io::Result<Vec<(u32, Content)>> {
    let (mut ram, mut old, mut found) = (vec![0; BATCH * PAGE], vec![0; BATCH * PAGE], Vec::new());
    for batch in pages.chunks(BATCH) {
        memory.read_parts(runs(batch), &mut ram)?;
        let contents =
            batch.iter().zip(ram.chunks(PAGE)).map(|(page, bytes)| (*page, Content::of(bytes), bytes));
        let news = Vec::from_iter(contents.filter(|(page, content, _)| stack.content(*page) != *content));
        base.read(&Vec::from_iter(news.iter().map(|(page, ..)| *page)), &mut old)?;
        let news = news.into_iter().zip(old.chunks(PAGE));
        let news = news
            .map(|((page, content, bytes), old)| (page, if bytes == old { Content::Base } else { content }));
        found.extend(news.filter(|(page, content)| stack.content(*page) != *content));
    }
    Ok(found)
}

/// Data is hashed as it is read here, since a device's last transfer may have landed since it was compared.
fn store(memory: &GuestMemory, entries: &[(u32, Content)], writer: &mut Writer) -> io::Result<()> {
    let (data, bare): (Vec<_>, Vec<_>) =
        entries.iter().partition(|(_, content)| matches!(content, Content::Data(_)));
    bare.into_iter().try_for_each(|(page, content)| writer.add(page, content, &[]))?;
    let mut ram = vec![0; BATCH.min(data.len()) * PAGE];
    for batch in Vec::from_iter(data.into_iter().map(|(page, _)| page)).chunks(BATCH) {
        memory.read_parts(runs(batch), &mut ram)?;
        batch
            .iter()
            .zip(ram.chunks(PAGE))
            .try_for_each(|(page, bytes)| writer.add(*page, Content::of(bytes), bytes))?;
    }
    Ok(())
}

/// The guest sees only its own copies of these pages, so its VMM is not harmed.
fn into_base(memory: &GuestMemory, pages: &[u32], vm_dir: &VmDir, sums: &mut Sums) -> io::Result<Changes> {
    let (base, mut written, mut sum) = (Base::open(vm_dir, true)?, 0, sums.get(Part::Memory));
    let (mut ram, mut old) = (vec![0; BATCH * PAGE], vec![0; BATCH * PAGE]);
    let (first, second) = pages.split_at(pages.len() / 2);
    for (half, step) in [(first, "capture.base_half_written"), (second, "capture.base_written")] {
        for batch in half.chunks(BATCH) {
            memory.read_parts(runs(batch), &mut ram)?;
            base.read(batch, &mut old)?;
            let pairs = batch.iter().zip(ram.chunks(PAGE).zip(old.chunks(PAGE)));
            let news =
                Vec::from_iter(pairs.filter(|(_, (new, old))| new != old).map(|(page, (new, old))| {
                    sum.iter_mut().for_each(|sum| sum.replace(*page, old, new));
                    (*page, new)
                }));
            written += write_pages(&base.file, &news)?;
            durable::start_writeback(&base.file);
        }
        fault::step(step)?;
    }
    sum.map_or(Ok(()), |sum| sums.set(vm_dir, Part::Memory, sum))?;
    Ok(Changes { written, ..Changes::default() })
}

/// Puts pages into a base, where zeros take no space. Gives the bytes of data among them.
pub fn write_pages(base: &fs::File, pages: &[(u32, &[u8])]) -> io::Result<u64> {
    let mut written = 0;
    for run in pages
        .chunk_by(|(page, bytes), (next, more)| page + 1 == *next && (**bytes == ZEROS) == (**more == ZEROS))
    {
        let (start, length) = (layer::offset(run[0].0), (run.len() * PAGE) as u64);
        if *run[0].1 != ZEROS || sparse::punch(base, start..start + length).is_err() {
            sparse::write_parts(base, run.iter().map(|(_, bytes)| *bytes), start)?;
            written += length;
        }
    }
    Ok(written)
}

/// Where pages are in RAM, with neighbours joined.
fn runs(pages: &[u32]) -> impl Iterator<Item = Range<u64>> {
    pages
        .chunk_by(|page, next| page + 1 == *next)
        .map(|run| layer::offset(run[0])..layer::offset(run[0]) + (run.len() * PAGE) as u64)
}

struct Base {
    file: fs::File,
    /// Reading a hole would fill the page cache with its zeros.
    data: Ranges,
}

impl Base {
    fn open(vm_dir: &VmDir, to_write: bool) -> io::Result<Self> {
        let file = fs::File::options().read(true).write(to_write).open(vm_dir.base())?;
        Ok(Self { data: sparse::data_ranges(&file)?, file })
    }

    fn read(&self, pages: &[u32], mut buffer: &mut [u8]) -> io::Result<()> {
        for run in runs(pages) {
            let bytes;
            (bytes, buffer) = buffer.split_at_mut(torpor_common::in_memory(run.end - run.start));
            if self.data.overlaps(&run) { self.file.read_exact_at(bytes, run.start)? } else { bytes.fill(0) }
        }
        Ok(())
    }
}
