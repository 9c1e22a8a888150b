//! Where a VMM writes a snapshot. Its guest may have broken into it, so nothing there is trusted.

use std::{
    io::{self, Read},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use fs_err::{self as fs, os::unix::fs::OpenOptionsExt};
use nix::unistd::{getegid, geteuid};

use super::Image;
use crate::vmm::{self, MEMORY_FILE};

/// Inside the VMM's working directory.
pub const NAME: &str = "outbox";
/// Of a JSON file. A vCPU's state takes well under 100 KiB.
const LARGEST: u64 = 64 << 20;

pub struct Outbox(PathBuf);

impl Outbox {
    /// An empty one, as open to the VMM as its working directory is.
    pub fn make(image: &Image) -> io::Result<Self> {
        let dir = image.run_dir().join(NAME);
        image.empty_outbox()?;
        fs::create_dir(&dir)?;
        fs::set_permissions(&dir, fs::metadata(image.run_dir())?.permissions())?;
        Ok(Self(dir))
    }

    /// Takes the memory file's name, so that the VMM stops short of writing it.
    pub fn block_memory(&self) -> io::Result<()> {
        fs::File::create_new(self.0.join(MEMORY_FILE)).map(drop)
    }

    pub fn read_json(&self, name: &str) -> anyhow::Result<Vec<u8>> {
        let (path, mut bytes) = (self.0.join(name), Vec::new());
        open_plain(&path)?.take(LARGEST).read_to_end(&mut bytes)?;
        vmm::check_saved(&bytes)
            .with_context(|| format!("the VMM left {} incomplete; is the disk full?", path.display()))?;
        Ok(bytes)
    }

    /// Moves the memory file to where the VMM cannot rename it, and makes it the daemon's.
    pub fn take_memory(&self, to: &Path) -> anyhow::Result<()> {
        fs::rename(self.0.join(MEMORY_FILE), to)?;
        let file = open_plain(to)?;
        std::os::unix::fs::fchown(&file, Some(geteuid().as_raw()), Some(getegid().as_raw()))?;
        Ok(file.set_permissions(PermissionsExt::from_mode(0o644))?)
    }
}

fn open_plain(path: &Path) -> anyhow::Result<fs::File> {
    let file = fs::File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path)?;
    ensure!(file.metadata()?.is_file(), "the VMM left something other than a file at {}", path.display());
    Ok(file)
}
