//! Copying a running VM's image.

use std::io;

use fs_err as fs;
use torpor_system::{fault, sparse, version::Version};

use super::Image;

/// An image that is to hold a running VM's snapshot. Its disk is copied while the guest still runs,
/// and has only to be brought up to date once that is frozen.
pub struct Copy {
    pub(super) image: Image,
    /// Of the VM's disk, from before it was read. Setting a version waits for any write that has begun.
    copied: Option<Version>,
}

impl Copy {
    pub fn begin(source: &Image, image: Image) -> io::Result<Self> {
        let copied = source.disk().exists().then(|| Version::settle(&source.disk())).transpose()?;
        source.share_disks(&image)?;
        let mut copy = Self { image, copied };
        // A guest that wrote during that long copy may well not during this shorter one.
        copy.catch_up(source)?;
        fault::step("snapshot.disk_copied")?;
        Ok(copy)
    }

    /// Brings the disk up to date, if the guest has written to it.
    pub fn catch_up(&mut self, source: &Image) -> io::Result<()> {
        let Some(copied) = self.copied else { return Ok(()) };
        let (now, copy) = (Version::settle(&source.disk())?, self.image.disk());
        if now != copied {
            sparse::refresh(
                &fs::File::open(source.disk())?,
                &fs::File::options().read(true).write(true).open(copy)?,
            )?;
            self.copied = Some(now);
        }
        Ok(())
    }
}
