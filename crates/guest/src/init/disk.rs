//! The sandbox's own disk, and bringing it up to date for the host.

use std::{io, os::fd::AsRawFd};

use fs_err as fs;
use linux_raw_sys::general::fstrim_range;
use nix::{errno::Errno, mount::MsFlags};

use super::mount;

pub const DEVICE: &str = "/dev/vdb";
/// `EXT4_IOC_CHECKPOINT_FLAG_DISCARD`
const DISCARD_JOURNAL: u32 = 1;

mod ioctl {
    nix::ioctl_readwrite!(freeze, b'X', 119, libc::c_int);
    nix::ioctl_readwrite!(thaw, b'X', 120, libc::c_int);
    nix::ioctl_readwrite!(trim, b'X', 121, super::fstrim_range);
    nix::ioctl_write_ptr!(checkpoint, b'f', 43, u32);
}

/// The top of its file system, which no path reaches once the root has been changed.
pub struct Disk(fs::File);

impl Disk {
    /// `/sys` must be mounted.
    pub fn mount(dir: &str) -> anyhow::Result<Self> {
        // Initialising the inode tables would fill in the sparse disk.
        mount(DEVICE, dir, "ext4", MsFlags::MS_NOATIME, "noinit_itable,errors=remount-ro")?;
        // A trim skips the blocks that ext4 sets aside for small files, and they may hold deleted data.
        fs::write("/sys/fs/ext4/vdb/mb_group_prealloc", "0")?;
        // A freeze waits for three RCU grace periods. Some kernels have no such setting.
        let _ = fs::write("/sys/kernel/rcu_expedited", "1");
        Ok(Self(fs::File::open(dir)?))
    }

    /// As [`crate::server::Platform::flush`].
    pub fn flush(&self, then: impl FnOnce(io::Result<()>)) {
        if has_loop_devices() {
            // The file systems on them write into files on this disk.
            nix::unistd::sync();
        }
        let disk = self.0.as_raw_fd();
        // SAFETY: the kernel does not use the argument.
        match unsafe { ioctl::freeze(disk, &mut 0) } {
            Ok(_) => {
                self.give_back();
                then(Ok(()));
                // SAFETY: as above.
                let _ = unsafe { ioctl::thaw(disk, &mut 0) };
            }
            // A program in the guest has frozen it, and the thaw is that program's too.
            Err(Errno::EBUSY) => then(Ok(())),
            Err(cause) => then(Err(cause.into())),
        }
    }

    /// Discards the free blocks, and the journal, which the freeze has emptied. Not every VMM takes
    /// discards, and Linux before 5.14 cannot discard a journal.
    fn give_back(&self) {
        let mut everything = fstrim_range { start: 0, len: u64::MAX, minlen: 0 };
        // SAFETY: each argument has the type that the kernel expects, and outlives the call.
        unsafe {
            let _ = ioctl::trim(self.0.as_raw_fd(), &raw mut everything);
            let _ = ioctl::checkpoint(self.0.as_raw_fd(), &DISCARD_JOURNAL);
        }
    }
}

/// A loop device has the directory `loop` while a file is attached to it.
fn has_loop_devices() -> bool {
    fs::read_dir("/sys/block")
        .into_iter()
        .flatten()
        .flatten()
        .any(|device| device.path().join("loop").exists())
}
