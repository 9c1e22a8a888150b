//! How much of a file is shared with other files through reflinks.

use std::{fs::File, io, ops::Range, os::fd::AsFd};

use fiemap::{Fiemap, FiemapExtentFlags, FiemapFlags};
use nix::sys::statfs;

/// Whether files here may have reflinks. Asking saves walking a fragmented file, which takes milliseconds.
pub fn can_be_shared(on: impl AsFd) -> io::Result<bool> {
    Ok(![statfs::EXT4_SUPER_MAGIC, statfs::TMPFS_MAGIC].contains(&statfs::fstatfs(on)?.filesystem_type()))
}

/// Where on its device a file's shared extents are, or `None` if the file system will not say.
pub fn shared(file: &File) -> io::Result<Option<Vec<Range<u64>>>> {
    match map(file, FiemapFlags::empty())? {
        // An extent that has been overwritten in the page cache shows as shared until it is written back.
        Some(extents) if !extents.is_empty() => map(file, FiemapFlags::SYNC),
        nothing => Ok(nothing),
    }
}

fn map(file: &File, flags: FiemapFlags) -> io::Result<Option<Vec<Range<u64>>>> {
    let mut shared = Vec::new();
    for extent in Fiemap::with_flags(file, flags) {
        match extent {
            Ok(extent) if extent.fe_flags.contains(FiemapExtentFlags::SHARED) => {
                shared.push(extent.fe_physical..extent.fe_physical + extent.fe_length);
            }
            Ok(_) => {}
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => return Ok(None),
            Err(error) => return Err(error),
        }
    }
    Ok(Some(shared))
}
