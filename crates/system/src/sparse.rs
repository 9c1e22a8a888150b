//! Reading and copying sparse files.

use std::{hash::Hasher, io, os::fd::AsRawFd, path::Path};

use fs_err::{self as fs, os::unix::fs::FileExt};
use nix::{
    errno::Errno,
    unistd::{Whence, lseek},
};
use torpor_common::in_memory;
use twox_hash::XxHash3_64;

use super::{
    durable,
    ranges::{CHUNK, Ranges},
};

/// Zeros are dropped in blocks of this size. Smaller ones would shatter a file of RAM into extents.
const ZERO_BLOCK: usize = 64 << 10;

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

/// Hashes a file. Zeros count the same whether or not they are a hole.
pub fn digest(path: &Path) -> io::Result<String> {
    let file = fs::File::open(path)?;
    digest_of(|visit| read(&file, &Ranges::whole(file.metadata()?.len()), visit))
}

/// The same for what `read` hands over, in order, in whole blocks of 4 KiB, and with their offsets.
pub fn digest_of(
    read: impl FnOnce(&mut dyn FnMut(&[u8], u64) -> io::Result<()>) -> io::Result<()>,
) -> io::Result<String> {
    const BLOCK: usize = 4096;
    let mut hasher = XxHash3_64::new();
    read(&mut |bytes, offset| {
        for (bytes, at) in
            bytes.chunks(BLOCK).zip((offset..).step_by(BLOCK)).filter(|(bytes, _)| !is_zeros(bytes))
        {
            hasher.write(&at.to_le_bytes());
            hasher.write(bytes);
        }
        Ok(())
    })?;
    Ok(format!("{:016x}", hasher.finish()))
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

/// Copies a file: as a reflink where that works, else with holes for its zeros and for the ranges that are `spared`.
pub fn clone(from: &Path, to: &Path, spared: &Ranges) -> io::Result<fs::File> {
    let (source, copy) = (fs::File::open(from)?, fs::File::create_new(to)?);
    if reflink(&source, &copy).is_err() {
        copy.set_len(source.metadata()?.len())?;
        copy_data(&source, &copy, &data_ranges(&source)?.minus(spared))?;
    }
    Ok(copy)
}

/// Copies a file, leaving holes for its zeros.
pub fn compact(from: &Path, to: &Path) -> io::Result<fs::File> {
    let source = fs::File::open(from)?;
    let copy = blank(to, source.metadata()?.len())?;
    copy_data(&source, &copy, &data_ranges(&source)?).map(|()| copy)
}

/// Copies all but the runs of zeros into a file that is one hole.
fn copy_data(source: &fs::File, copy: &fs::File, ranges: &Ranges) -> io::Result<()> {
    read(source, ranges, |bytes, offset| {
        let blocks = bytes.chunks(ZERO_BLOCK).zip((0..).step_by(ZERO_BLOCK));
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
