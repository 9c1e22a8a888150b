//! The guest's root: the shared read-only image, with the sandbox's own disk laid over it.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use anyhow::ensure;
use fs_err as fs;
use nix::{
    mount::MsFlags,
    sys::stat::{Mode, SFlag, mknod},
};
use torpor_common::files;

use super::{
    ALL_MODULES_DIR,
    disk::{self, Disk},
    mount,
};

/// Makes it the root. Gives the disk, and whether the image is mapped.
pub fn enter() -> anyhow::Result<(Disk, bool)> {
    ensure!(appears(disk::DEVICE), "no disks appeared; the kernel needs virtio_pci and virtio_blk");
    // The image is offered both ways. Mapped, its pages are the host's, and one copy serves all guests.
    // Inodes are still copied into this guest's RAM, and reading ahead in memory saves no time.
    let is_mapped = has_persistent_memory()?
        && appears("/dev/pmem0")
        && mount("/dev/pmem0", "/image", "ext4", MsFlags::MS_RDONLY, "dax,inode_readahead_blks=0").is_ok();
    if !is_mapped {
        mount("/dev/vda", "/image", "ext4", MsFlags::MS_RDONLY, "")?;
    }
    let disk = Disk::mount("/disk")?;
    fs::create_dir_all("/disk/upper")?;
    fs::create_dir_all("/disk/work")?;
    // This is a whiteout.
    let hidden = Path::new("/disk/upper").join(ALL_MODULES_DIR);
    files::remove(&hidden)?;
    mknod(&hidden, SFlag::S_IFCHR, Mode::empty(), 0)?;
    // With these the image's directories can be renamed, its hard links stay one file, and inode numbers hold.
    let options = "lowerdir=/image,upperdir=/disk/upper,workdir=/disk/work,redirect_dir=on,index=on,xino=on";
    mount("overlay", "/root", "overlay", MsFlags::empty(), options)?;
    std::env::set_current_dir("/root")?;
    mount(".", "/", "", MsFlags::MS_MOVE, "")?;
    nix::unistd::chroot(".")?;
    Ok((disk, is_mapped))
}

/// Whether there is such a device, and both of the drivers that it takes.
fn has_persistent_memory() -> anyhow::Result<bool> {
    mount("sysfs", "/sys", "sysfs", MsFlags::empty(), "")?;
    let is_bound = |(driver, device)| {
        let mut entries = fs::read_dir(driver).into_iter().flatten().flatten();
        entries.any(|entry| entry.file_name().to_string_lossy().starts_with(device))
    };
    let kinds =
        [("/sys/bus/virtio/drivers/virtio_pmem", "virtio"), ("/sys/bus/platform/drivers/e820_pmem", "e820")];
    Ok(kinds.into_iter().any(is_bound) && Path::new("/sys/bus/nd/drivers/nd_pmem").exists())
}

/// Drivers find their devices some time after they are loaded.
fn appears(device: &str) -> bool {
    let start = Instant::now();
    while !Path::new(device).exists() && start.elapsed().as_secs() < 20 {
        std::thread::sleep(Duration::from_millis(5));
    }
    Path::new(device).exists()
}
