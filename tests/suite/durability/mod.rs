//! A sandbox never loses a file.

mod damage;
mod full_host;
mod pairs;
mod reboots;
mod space;
mod writers;

use std::{fs, path::PathBuf};

use nix::fcntl::{FallocateFlags, fallocate};

use crate::fixture::Mount;

/// Another program's file, which takes all of a disk's free space until it is dropped.
struct Filler(PathBuf);

impl Filler {
    fn on(disk: &Mount) -> Self {
        let path = disk.path().join("filler");
        let file = fs::File::create(&path).unwrap();
        // ext4 keeps what it had allocated when it ran out.
        assert_eq!(fallocate(&file, FallocateFlags::empty(), 0, 1 << 40), Err(nix::errno::Errno::ENOSPC));
        Self(path)
    }
}

impl Drop for Filler {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

/// 2 GiB, with no blocks kept back for root.
fn small_disk() -> Mount {
    Mount::image("mkfs.ext4 -m 0")
}
