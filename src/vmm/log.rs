//! The end of what a VMM writes to standard error.
//!
//! That is a named pipe in its working directory, so a VMM that logs without end takes no disk space, a full
//! disk loses no message, and the next daemon can open it. While no daemon runs, the pipe holds what is written.

use std::{collections::VecDeque, io, os::unix::fs::OpenOptionsExt, path::Path, sync::Mutex, time::Duration};

use fs_err as fs;
use nix::sys::stat::Mode;
use tokio::net::unix::pipe;

use crate::host::lock;

const NAME: &str = "log.pipe";
/// As much as a pipe holds.
const KEPT: usize = 64 << 10;
/// A VMM that floods is read no faster than a piece, or 64 small writes, in this time.
const PIECE: (usize, Duration) = (16 << 10, Duration::from_millis(5));
/// A read may begin in the middle of a line.
const LONGEST_LINE: usize = 16 << 10;

#[derive(Debug)]
pub struct Log {
    pipe: pipe::Receiver,
    kept: Mutex<VecDeque<u8>>,
}

impl Log {
    /// Gives the VMM's end. That is open for reading too, so the pipe never breaks when a daemon exits.
    pub fn create(dir: &Path) -> io::Result<fs::File> {
        nix::unistd::mkfifo(&dir.join(NAME), Mode::S_IRUSR | Mode::S_IWUSR)?;
        fs::File::options().read(true).write(true).open(dir.join(NAME))
    }

    pub fn open(dir: &Path) -> io::Result<Self> {
        let flags = libc::O_NONBLOCK | libc::O_NOFOLLOW;
        let file = std::fs::File::options().read(true).custom_flags(flags).open(dir.join(NAME))?;
        Ok(Self { pipe: pipe::Receiver::from_file(file)?, kept: Mutex::default() })
    }

    /// Keeps reading, and returns true once `is_wanted` holds for some of the text, or false at its end.
    pub async fn read_until(&self, is_wanted: impl Fn(&str) -> bool) -> bool {
        let mut work = 0;
        while self.pipe.readable().await.is_ok() {
            match self.pipe.try_io(|| self.take(PIECE.0)) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Ok(0) | Err(_) => break,
                Ok(count) if is_wanted(&self.last(count + LONGEST_LINE)) => return true,
                Ok(count) => work += count.max(PIECE.0 / 64),
            }
            if work >= PIECE.0 {
                work = 0;
                tokio::time::sleep(PIECE.1).await;
            }
        }
        false
    }

    /// Reads what a VMM that has ended left in the pipe.
    pub fn finish(&self) {
        let _ = self.take(KEPT);
    }

    pub fn text(&self) -> String {
        self.last(KEPT)
    }

    fn take(&self, most: usize) -> io::Result<usize> {
        let (mut kept, mut piece) = (lock(&self.kept), vec![0; most]);
        let count = nix::unistd::read(&self.pipe, &mut piece)?;
        let excess = (kept.len() + count).saturating_sub(KEPT);
        kept.drain(..excess);
        kept.extend(&piece[..count]);
        Ok(count)
    }

    fn last(&self, count: usize) -> String {
        let mut kept = lock(&self.kept);
        let start = kept.len().saturating_sub(count);
        String::from_utf8_lossy(&kept.make_contiguous()[start..]).into_owned()
    }
}
