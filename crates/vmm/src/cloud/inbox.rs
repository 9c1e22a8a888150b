//! The directory that a VMM restores from, and getting an overlay into it half way through.
//!
//! A restore maps guest RAM, copies a memory file's data over it, and then wakes the devices, which read
//! it. The memory file here is one hole, with a lease on it, so the VMM's `open` waits while the daemon
//! writes the pages into its process. Putting them in that file would copy each of them twice more.

use std::{io, os::fd::AsRawFd, path::Path, time::Duration};

use anyhow::Context;
use fs_err as fs;
use nix::errno::Errno;
use tokio_util::sync::CancellationToken;
use torpor_system::{fault, sparse};

use crate::{CONFIG_FILE, GuestMemory, MEMORY_FILE, Overlay, STATE_FILE, Source};

/// Inside the VMM's working directory.
pub const DIR: &str = "inbox";

#[derive(Debug, thiserror::Error)]
#[error("the VMM did not wait for its memory")]
pub struct Missed;

/// The lease, until it is dropped.
#[derive(Debug)]
pub struct Gate(fs::File);

pub fn make(
    working_dir: &Path,
    source: &Source,
    is_held: bool,
    is_cube: bool,
) -> anyhow::Result<Option<Gate>> {
    let dir = working_dir.join(DIR);
    fs::create_dir(&dir)?;
    let mut config = serde_json::from_slice(&source.config)?;
    if !is_cube {
        super::disk::write_directly(&mut config, working_dir);
    }
    fs::write(dir.join(CONFIG_FILE), config.to_string())?;
    fs::write(dir.join(STATE_FILE), super::clock::stop(source.state.to_vec()))?;
    if !source.takes_overlay {
        // That is right whether the VMM maps it or reads it.
        fs::os::unix::fs::symlink(Path::new("..").join(&source.memory), dir.join(MEMORY_FILE))?;
        return Ok(None);
    }
    let blank = sparse::blank(&dir.join(MEMORY_FILE), source.memory_bytes)?;
    is_held.then(|| Gate::close(blank).context("cannot take a lease; see fs.leases-enable")).transpose()
}

impl Gate {
    fn close(file: fs::File) -> io::Result<Self> {
        let gate = Self(file);
        // The VMM's `open` signals the holder, by default with a signal that would end it.
        gate.control(linux_raw_sys::general::F_SETSIG.cast_signed(), libc::SIGURG)?;
        gate.control(libc::F_SETLEASE, libc::F_WRLCK)?;
        Ok(gate)
    }

    fn control(&self, command: libc::c_int, argument: libc::c_int) -> nix::Result<libc::c_int> {
        // SAFETY: the descriptor is open, and no memory is passed.
        Errno::result(unsafe { libc::fcntl(self.0.as_raw_fd(), command, argument) })
    }

    /// Waits for the VMM to arrive, unless it has `answered`, and lets it go on once it has the overlay.
    pub fn hold(
        self,
        pid: i32,
        bytes: u64,
        overlay: Overlay,
        answered: &CancellationToken,
    ) -> anyhow::Result<()> {
        let start = std::time::Instant::now();
        while self.control(libc::F_GETLEASE, 0)? == libc::F_WRLCK {
            anyhow::ensure!(!answered.is_cancelled(), Missed);
            std::thread::sleep((start.elapsed() / 16).max(Duration::from_micros(50)));
        }
        fault::step("start.mapped")?;
        overlay(&GuestMemory::open(pid, bytes).context("cannot reach guest RAM")?)?;
        // The kernel takes a lease away after fs.lease-break-time, and there is then none to give up.
        self.control(libc::F_SETLEASE, libc::F_UNLCK).context(Missed).map(drop)
    }
}

impl Drop for Gate {
    /// A child that is about to execute a program may have a copy of the descriptor.
    fn drop(&mut self) {
        let _ = self.control(libc::F_SETLEASE, libc::F_UNLCK);
    }
}
