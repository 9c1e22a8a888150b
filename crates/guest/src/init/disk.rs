//! The sandbox's own disk, and bringing it up to date for the host.

use std::{io, os::fd::AsRawFd};

use fs_err as fs;
use nix::{errno::Errno, mount::MsFlags};

use super::mount;

pub const DEVICE: &str = "/dev/vdb";

mod ioctl {
    nix::ioctl_readwrite!(freeze, b'X', 119, libc::c_int);
    nix::ioctl_readwrite!(thaw, b'X', 120, libc::c_int);
}

pub struct Disk {
    /// The top of its file system, which no path reaches once the root has been changed.
    top: fs::File,
    device: fs::File,
}

impl Disk {
    /// `/sys` must be mounted.
    pub fn mount(dir: &str) -> anyhow::Result<Self> {
        // Initialising the inode tables would fill in the sparse disk.
        mount(DEVICE, dir, "ext4", MsFlags::MS_NOATIME, "noinit_itable,errors=remount-ro")?;
        // A freeze waits for three RCU grace periods. Some kernels have no such setting.
        let _ = fs::write("/sys/kernel/rcu_expedited", "1");
        Ok(Self { top: fs::File::open(dir)?, device: fs::File::open(DEVICE)? })
    }

    /// As [`crate::server::Platform::flush`].
    pub fn flush(&self, then: impl FnOnce(io::Result<()>)) {
        if has_loop_devices() {
            // The file systems on them write into files on this disk.
            nix::unistd::sync();
        }
        let disk = self.top.as_raw_fd();
        // SAFETY: the kernel does not use the argument.
        match unsafe { ioctl::freeze(disk, &mut 0) } {
            Ok(_) => {
                // A VMM may write its own tables only at a flush, and not every kernel ends a freeze with one.
                then(self.device.sync_data());
                // SAFETY: as above.
                let _ = unsafe { ioctl::thaw(disk, &mut 0) };
            }
            // A program in the guest has frozen it, and the thaw is that program's too.
            Err(Errno::EBUSY) => then(self.device.sync_data()),
            Err(cause) => then(Err(cause.into())),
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
