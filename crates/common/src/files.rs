//! File operations that the standard library lacks.

use std::{io, path::Path};

use fs_err as fs;

/// Removes a file or a whole tree, if it is there.
pub fn remove(path: &Path) -> io::Result<()> {
    let removed = match fs::symlink_metadata(path) {
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(error) => Err(error),
    };
    removed.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

/// The bytes that an ordinary user may still write on the file system that holds `path`.
pub fn free_space(path: &Path) -> io::Result<u64> {
    let disk = nix::sys::statvfs::statvfs(path)?;
    Ok(disk.blocks_available() * disk.fragment_size())
}

/// The extended attribute that holds a program's capabilities.
pub const CAPABILITIES: &str = "security.capability";

/// Sets a file's modification time, in seconds since 1970 and nanoseconds. It does not follow a symlink.
pub fn set_modified(path: &Path, (seconds, nanos): (i64, u32)) -> io::Result<()> {
    use nix::sys::{
        stat::{UtimensatFlags, utimensat},
        time::TimeSpec,
    };
    let time = TimeSpec::new(seconds, nanos.into());
    Ok(utimensat(nix::fcntl::AT_FDCWD, path, &TimeSpec::UTIME_OMIT, &time, UtimensatFlags::NoFollowSymlink)?)
}

/// Notes that a file or a directory that is kept as a cache has been used now.
pub fn touch(path: &Path) -> io::Result<()> {
    std::fs::File::open(path)?.set_modified(std::time::SystemTime::now())
}

/// Whether it has not been changed or touched for so long.
pub fn is_unused_for(path: &Path, time: std::time::Duration) -> bool {
    let modified = std::fs::metadata(path).and_then(|found| found.modified());
    modified.is_ok_and(|modified| modified.elapsed().unwrap_or_default() >= time)
}
