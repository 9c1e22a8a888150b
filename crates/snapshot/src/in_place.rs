//! The only changes that are ever made to a checkpoint's file.
//!
//! Each touches only pages that a newer layer covers, in a file that no other checkpoint has a link to. So the checkpoint
//! holds the same throughout, and a crash or a copy at any point harms nothing. Without them, a guest that rewrites a
//! little of a large base at each step would have all of it copied each time, and so would a large layer of the disk from
//! which one file is deleted.

use std::{io, path::Path};

use fs_err as fs;
use torpor_system::{fault, ranges::Ranges, sparse};

use super::{
    Checkpoint, Part,
    check::as_damage,
    disk,
    page::{self, bytes_of},
    stack::Stack,
    sum::Memo,
};

/// Writes layers of RAM into their base.
pub fn fold(base: &Path, stack: &Stack, go_on: impl Fn() -> io::Result<()>) -> anyhow::Result<()> {
    let file = fs::File::options().write(true).open(base)?;
    let folded = stack.read(&stack.in_file_order(|_| true), |pages| {
        go_on()?;
        page::write(&file, pages)?;
        fault::step("compact.folding")
    });
    Memo::vouch(base)?;
    folded.map_err(as_damage)
}

/// The space in each layer of the disk that could be freed.
fn waste(stack: &Stack) -> impl Iterator<Item = io::Result<(fs::File, Ranges)>> {
    stack.layers.iter().enumerate().filter(|(_, layer)| !layer.is_shared).map(|(index, layer)| {
        let file = fs::File::options().write(true).open(&layer.path)?;
        let mut needed =
            Vec::from_iter(disk::needed(stack, index).map(|run| bytes_of(run.slot..run.slot + run.count)));
        needed.sort_by_key(|range| range.start);
        let needed = needed.into_iter().chain(std::iter::once(layer.table_at..u64::MAX)).collect();
        sparse::data_ranges(&file).map(|held| (file, held.minus(&needed)))
    })
}

pub fn is_trim_due(stack: &Stack) -> io::Result<bool> {
    Ok(waste(stack).map(|found| found.map(|(_, waste)| waste.bytes())).sum::<io::Result<u64>>()? > 1 << 20)
}

/// Punches out the blocks that no longer count.
pub fn trim(stack: &Stack, go_on: impl Fn() -> io::Result<()>) -> io::Result<()> {
    for found in waste(stack) {
        let (file, waste) = found?;
        let punched =
            waste.chunks().try_for_each(|range| go_on().and_then(|()| Ok(sparse::punch(&file, range)?)));
        if !waste.is_empty() {
            Memo::vouch(file.path())?;
        }
        punched?;
    }
    Ok(())
}

impl Checkpoint {
    /// Gives the bottom of the disk back the holes that a copy of the store has filled in. They read as they did.
    pub fn restore_holes(&self) -> anyhow::Result<()> {
        /// No guest's disk is smaller.
        const SMALLEST: u64 = 16 << 20;
        let Some(path) = self.file(Part::Disk) else { return Ok(()) };
        let found = fs::metadata(&path)?;
        if !(SMALLEST..=std::os::unix::fs::MetadataExt::blocks(&found) * 512).contains(&found.len()) {
            return Ok(());
        }
        let (file, mut zeros) = (fs::File::options().read(true).write(true).open(path)?, Ranges::default());
        page::read(&file, &Ranges::whole(found.len()), |page, bytes| {
            (*bytes == page::ZEROS).then(|| zeros.push(bytes_of(page..page + 1)));
            Ok(())
        })?;
        Ok(zeros.iter().try_for_each(|range| sparse::punch(&file, range))?)
    }
}
