//! Pages of 4 KiB, in which both RAM and disks are stored. A disk's pages are also called blocks.

use std::{io, ops::Range};

use fs_err as fs;
use torpor_common::in_memory;
use torpor_system::{ranges::Ranges, sparse};

pub const PAGE: usize = 4096;
pub const ZEROS: [u8; PAGE] = [0; PAGE];
/// Pages that are written or compressed at once.
pub const BATCH: usize = 256;
/// Pages that are read and hashed at once, which fit in a CPU's cache.
pub const GLANCE: usize = 64;

pub fn offset(page: u32) -> u64 {
    u64::from(page) * PAGE as u64
}

pub fn bytes_of(pages: Range<u32>) -> Range<u64> {
    offset(pages.start)..offset(pages.end)
}

/// The pages that a range of bytes touches.
pub fn pages_of(bytes: Range<u64>) -> Range<u32> {
    narrow(in_memory(bytes.start) / PAGE)..narrow(in_memory(bytes.end).div_ceil(PAGE))
}

/// A guest has at most 2^30 pages of RAM, and 2^31 of disk.
pub fn narrow(count: usize) -> u32 {
    count.try_into().unwrap_or(u32::MAX)
}

/// Where ascending pages are, with neighbours joined.
pub fn runs(pages: &[u32]) -> impl Iterator<Item = Range<u64>> {
    pages.chunk_by(|page, next| page + 1 == *next).map(|run| bytes_of(run[0]..run[run.len() - 1] + 1))
}

/// Widens `ranges` to whole pages, within a file of `length` bytes.
pub fn aligned(ranges: &Ranges, length: u64) -> Ranges {
    ranges.iter().map(|run| bytes_of(pages_of(run))).map(|run| run.start..run.end.min(length)).collect()
}

/// Calls `each` with the number and the bytes of every page of `file` that `ranges` touch.
pub fn read(
    file: &fs::File,
    ranges: &Ranges,
    mut each: impl FnMut(u32, &[u8]) -> io::Result<()>,
) -> io::Result<()> {
    sparse::read(file, &aligned(ranges, file.metadata()?.len()), |bytes, at| {
        (pages_of(at..at).start..).zip(bytes.chunks(PAGE)).try_for_each(|(page, bytes)| each(page, bytes))
    })
}

/// Puts pages in their places in a file, where zeros take no space. Gives the bytes of data among them.
pub fn write(file: &fs::File, pages: &[(u32, &[u8])]) -> io::Result<u64> {
    let mut written = 0;
    for run in pages
        .chunk_by(|(page, bytes), (next, more)| page + 1 == *next && (**bytes == ZEROS) == (**more == ZEROS))
    {
        let (start, length) = (offset(run[0].0), (run.len() * PAGE) as u64);
        if *run[0].1 != ZEROS || sparse::punch(file, start..start + length).is_err() {
            sparse::write_parts(file, run.iter().map(|(_, bytes)| *bytes), start)?;
            written += length;
        }
    }
    Ok(written)
}

/// Does `work` on each half of `pages` at once, if there are enough to pay for a thread. More threads
/// would need more descriptors than a VM is allowed.
pub fn in_halves<P: Sync, T: Send, E: From<io::Error> + Send>(
    pages: &[P],
    work: impl Fn(&[P]) -> Result<T, E> + Sync,
) -> Result<Vec<T>, E> {
    if pages.len() < 2 * BATCH {
        return Ok(vec![work(pages)?]);
    }
    let (first, second) = pages.split_at(pages.len() / 2);
    std::thread::scope(|scope| {
        let other = std::thread::Builder::new().spawn_scoped(scope, || work(second))?;
        let outcomes = [work(first), other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))];
        outcomes.into_iter().collect()
    })
}
