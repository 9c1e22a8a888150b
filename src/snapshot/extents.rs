//! How much of a file is shared with other files through reflinks.

use std::{fs::File, io};

use fiemap::{Fiemap, FiemapExtentFlags};
use nix::sys::statfs;

/// Bytes in extents that another file has too, or `None` if the file system will not say.
pub fn shared_bytes(file: &File) -> io::Result<Option<u64>> {
    // These cannot share extents, and walking a fragmented file takes milliseconds.
    if [statfs::EXT4_SUPER_MAGIC, statfs::TMPFS_MAGIC].contains(&statfs::fstatfs(file)?.filesystem_type()) {
        return Ok(Some(0));
    }
    let shared = Fiemap::new(file).try_fold(0, |sum, extent| {
        let extent = extent?;
        Ok::<_, io::Error>(
            sum + if extent.fe_flags.contains(FiemapExtentFlags::SHARED) { extent.fe_length } else { 0 },
        )
    });
    match shared {
        Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => Ok(None),
        other => other.map(Some),
    }
}
