//! Where a VMM writes a snapshot. Its guest may have broken into it, so nothing there is trusted.

use std::{
    io::{self, Read, Seek},
    os::{fd::AsRawFd, unix::fs::PermissionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use fs_err::{self as fs, os::unix::fs::OpenOptionsExt};
use nix::unistd::{getegid, geteuid};
use serde::de::IgnoredAny;
use torpor_common::files;
use torpor_system::sparse;

/// Inside the VMM's working directory.
pub const OUTBOX_DIR: &str = "outbox";
/// Of any file but memory. A vCPU's state takes well under 100 KiB.
const LARGEST: u64 = 64 << 20;

pub struct Outbox(PathBuf);

/// All of a guest's RAM, in one or more parts that are still in the outbox.
pub struct MemoryFile(Vec<PathBuf>);

impl Outbox {
    /// An empty one, as open to the VMM as its working directory is.
    pub fn make(working_dir: &Path) -> io::Result<Self> {
        let dir = working_dir.join(OUTBOX_DIR);
        files::remove(&dir)?;
        fs::create_dir(&dir)?;
        fs::set_permissions(&dir, fs::metadata(working_dir)?.permissions())?;
        Ok(Self(dir))
    }

    /// Takes a name, so that the VMM cannot.
    pub fn reserve(&self, name: &str) -> io::Result<()> {
        fs::File::create_new(self.0.join(name)).map(drop)
    }

    pub fn read(&self, name: &str) -> anyhow::Result<Vec<u8>> {
        read_small(&self.0.join(name))
    }

    pub fn read_json(&self, name: &str) -> anyhow::Result<Vec<u8>> {
        let (path, bytes) = (self.0.join(name), self.read(name)?);
        check_json(&bytes)
            .with_context(|| format!("the VMM left {} incomplete; is the disk full?", path.display()))?;
        Ok(bytes)
    }

    pub fn memory(&self, parts: &[&str]) -> MemoryFile {
        MemoryFile(parts.iter().map(|name| self.0.join(name)).collect())
    }
}

/// Reads a file that a VMM could have made.
pub fn read_small(path: &Path) -> anyhow::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    open_plain(path)?.take(LARGEST).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Cloud Hypervisor does not notice a short write on a full disk.
pub fn check_json(file: &[u8]) -> serde_json::Result<()> {
    serde_json::from_slice::<IgnoredAny>(file).map(drop)
}

impl MemoryFile {
    /// Makes it a file of `len` bytes at `to`, which only the daemon can change.
    pub fn move_to(self, to: &Path, len: u64) -> anyhow::Result<()> {
        let (first, rest) = self.0.split_first().context("the VMM saved no memory")?;
        fs::rename(first, to)?;
        let file = open_plain(to)?;
        std::os::unix::fs::fchown(&file, Some(geteuid().as_raw()), Some(getegid().as_raw()))?;
        file.set_permissions(PermissionsExt::from_mode(0o644))?;
        ensure!(file.metadata()?.len() <= len, "the VMM saved more memory than its guest has");
        if may_have_a_writer(&file) {
            fs::remove_file(to)?;
            sparse::copy_ranges(
                &file,
                &sparse::blank(to, file.metadata()?.len())?,
                &sparse::data_ranges(&file)?,
            )?;
        }
        let mut whole = fs::File::options().write(true).open(to)?;
        for part in rest {
            let room = len.saturating_sub(whole.seek(io::SeekFrom::End(0))?);
            io::copy(&mut open_plain(part)?.into_file().take(room), whole.file_mut())?;
        }
        ensure!(whole.metadata()?.len() == len, "the VMM left its memory incomplete; is the disk full?");
        Ok(())
    }
}

/// A change of owner does not close a descriptor. The kernel grants a read lease only on a file
/// that nobody has open, or mapped, for writing.
fn may_have_a_writer(file: &fs::File) -> bool {
    // SAFETY: the descriptor is open, and no memory is passed.
    let lease = |kind: libc::c_int| unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, kind) };
    lease(libc::F_RDLCK) != 0 || lease(libc::F_UNLCK) != 0
}

fn open_plain(path: &Path) -> anyhow::Result<fs::File> {
    let file = fs::File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path)?;
    ensure!(file.metadata()?.is_file(), "the VMM left something other than a file at {}", path.display());
    Ok(file)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_vmm_that_keeps_its_memory_file_open_cannot_change_the_snapshot() {
        let dir = tempfile::tempdir().unwrap();
        let (outbox, taken) = (Outbox::make(dir.path()).unwrap(), dir.path().join("taken"));
        let mut held = fs::File::create_new(outbox.0.join("low")).unwrap();
        held.write_all(b"low ").unwrap();
        fs::write(outbox.0.join("high"), "high").unwrap();
        outbox.memory(&["low", "high"]).move_to(&taken, 8).unwrap();
        held.rewind().and_then(|()| held.write_all(b"evil")).unwrap();
        assert_eq!(fs::read(taken).unwrap(), b"low high");
    }
}
