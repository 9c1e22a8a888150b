//! Reading and copying sparse files.

use std::{io, os::fd::AsRawFd, path::Path};

use fs_err::{self as fs, os::unix::fs::FileExt};
use nix::{
    errno::Errno,
    unistd::{Whence, lseek},
};
use torpor_common::in_memory;
use xxhash_rust::xxh3::Xxh3;

use super::{
    durable,
    ranges::{CHUNK, Ranges},
};

/// Zeros are dropped in blocks of this size. Smaller ones would shatter a file of RAM into extents.
pub const ZERO_BLOCK: usize = 64 << 10;

/// Makes a file that is one hole.
pub fn blank(path: &Path, len: u64) -> io::Result<fs::File> {
    let file = fs::File::create_new(path)?;
    file.set_len(len)?;
    Ok(file)
}

/// Where the file system says that a file has data, which is what the VMM asks it too.
pub fn data_ranges(file: &fs::File) -> io::Result<Ranges> {
    let (mut ranges, mut at) = (Ranges::default(), 0);
    loop {
        let start = match lseek(file, at, Whence::SeekData) {
            Err(Errno::ENXIO) => return Ok(ranges),
            start => start?,
        };
        at = lseek(file, start, Whence::SeekHole)?;
        ranges.push(start.cast_unsigned()..at.cast_unsigned());
    }
}

/// Hands each chunk of `ranges` to `visit`, with its offset.
pub fn read(
    file: &fs::File,
    ranges: &Ranges,
    mut visit: impl FnMut(&[u8], u64) -> io::Result<()>,
) -> io::Result<()> {
    let mut buffer = vec![0; in_memory(CHUNK.min(ranges.bytes()))];
    ranges.chunks().try_for_each(|chunk| {
        let bytes = &mut buffer[..in_memory(chunk.end - chunk.start)];
        file.read_exact_at(bytes, chunk.start)?;
        visit(bytes, chunk.start)
    })
}

/// Hashes a file without reading its holes. Zeros count the same whether or not they are one.
pub fn digest(path: &Path) -> io::Result<String> {
    const BLOCK: usize = 4096;
    let (file, mut hasher) = (fs::File::open(path)?, Xxh3::new());
    let (len, block) = (file.metadata()?.len(), BLOCK as u64);
    let data = data_ranges(&file)?;
    let blocks = data.chunks().map(|run| run.start / block * block..run.end.next_multiple_of(block).min(len));
    read(&file, &blocks.collect(), |bytes, offset| {
        for (bytes, at) in bytes.chunks(BLOCK).zip((offset..).step_by(BLOCK)) {
            if *bytes != [0; BLOCK][..bytes.len()] {
                hasher.update(&at.to_le_bytes());
                hasher.update(bytes);
            }
        }
        Ok(())
    })?;
    Ok(format!("{:016x}", hasher.digest()))
}

/// Copies `ranges` to the same offsets. `copy_file_range` would leave small folios in the page
/// cache, and each of those costs a guest a page fault.
pub fn copy_ranges(from: &fs::File, to: &fs::File, ranges: &Ranges) -> io::Result<()> {
    read(from, ranges, |bytes, offset| {
        to.write_all_at(bytes, offset)?;
        if bytes.len() as u64 == CHUNK {
            durable::start_writeback(to);
        }
        Ok(())
    })
}

/// Makes `to` share all of `from`'s extents, where the file system can.
pub fn reflink(from: &fs::File, to: &fs::File) -> nix::Result<()> {
    // SAFETY: both descriptors are open, and no memory is passed.
    Errno::result(unsafe { libc::ioctl(to.as_raw_fd(), libc::FICLONE, from.as_raw_fd()) }).map(drop)
}

/// Copies a file and its modification time: as a reflink where that works, else with holes for its zeros.
pub fn clone(from: &Path, to: &Path) -> io::Result<fs::File> {
    let source = fs::File::open(from)?;
    let found = source.metadata()?;
    let copy = fs::File::create_new(to)?;
    if reflink(&source, &copy).is_err() {
        copy.set_len(found.len())?;
        copy_data(&source, &copy, ZERO_BLOCK)?;
    }
    copy.file().set_modified(found.modified()?)?;
    Ok(copy)
}

/// Copies a file, leaving a hole for each block of this size that is all zeros.
pub fn compact(from: &Path, to: &Path, block: usize) -> io::Result<fs::File> {
    let source = fs::File::open(from)?;
    let copy = blank(to, source.metadata()?.len())?;
    copy_data(&source, &copy, block).map(|()| copy)
}

/// Copies all but the runs of zeros into a file that is one hole.
fn copy_data(source: &fs::File, copy: &fs::File, block: usize) -> io::Result<()> {
    read(source, &data_ranges(source)?, |bytes, offset| {
        let blocks = bytes.chunks(block).zip((0..).step_by(block));
        let used = blocks.filter(|(block, _)| !is_zeros(block));
        let used: Ranges = used.map(|(block, at)| at..at + block.len() as u64).collect();
        used.chunks().try_for_each(|run| {
            copy.write_all_at(&bytes[in_memory(run.start)..in_memory(run.end)], offset + run.start)
        })?;
        if bytes.len() as u64 == CHUNK {
            durable::start_writeback(copy);
        }
        Ok(())
    })
}

fn is_zeros(block: &[u8]) -> bool {
    *block == [0; ZERO_BLOCK][..block.len()]
}

/// Makes `copy` hold what `source` does again, and writes only what differs.
pub fn refresh(source: &fs::File, copy: &fs::File) -> io::Result<()> {
    if reflink(source, copy).is_ok() {
        return Ok(());
    }
    copy.set_len(source.metadata()?.len())?;
    let mut old = vec![0; in_memory(CHUNK)];
    read(source, &data_ranges(source)?.union(&data_ranges(copy)?), |bytes, offset| {
        copy.read_exact_at(&mut old[..bytes.len()], offset)?;
        let blocks = bytes.chunks(ZERO_BLOCK).zip(old.chunks(ZERO_BLOCK)).zip((offset..).step_by(ZERO_BLOCK));
        blocks.filter(|((new, old), _)| **new != old[..new.len()]).try_for_each(|((new, _), at)| {
            let is_hole = is_zeros(new) && punch(copy, at..at + new.len() as u64).is_ok();
            if is_hole { Ok(()) } else { copy.write_all_at(new, at) }
        })
    })
}

pub fn punch(file: &fs::File, range: std::ops::Range<u64>) -> nix::Result<()> {
    use nix::fcntl::{FallocateFlags, fallocate};
    let flags = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
    fallocate(file, flags, range.start.cast_signed(), (range.end - range.start).cast_signed())
}

/// Writes `parts` one after another, in one call where that takes them all.
pub fn write_parts<'a>(
    file: &fs::File,
    parts: impl Iterator<Item = &'a [u8]>,
    mut at: u64,
) -> io::Result<()> {
    let mut parts = Vec::from_iter(parts.map(io::IoSlice::new));
    let mut rest = &mut parts[..];
    while !rest.is_empty() {
        let count = nix::sys::uio::pwritev(file, rest, at.cast_signed())?;
        io::IoSlice::advance_slices(&mut rest, count);
        at += count as u64;
    }
    Ok(())
}
