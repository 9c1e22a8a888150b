//! The end of what a VMM writes to standard error.
//!
//! That is a pipe, so a VMM that logs without end takes no disk space, and a full disk loses no message. The
//! next daemon opens it through `/proc`. While no daemon runs, the pipe holds what is written.

use std::{
    collections::VecDeque,
    io::{
        self,
        ErrorKind::{InvalidInput, NotFound, PermissionDenied},
    },
    os::fd::AsRawFd,
    sync::Mutex,
    time::Duration,
};

use fs_err::{self as fs, os::unix::fs::OpenOptionsExt};
use tokio::net::unix::pipe;
use torpor_common::lock;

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
    /// Gives the VMM's end too. That is open for reading as well, so the pipe never breaks when a daemon exits.
    pub fn create() -> io::Result<(Self, fs::File)> {
        let (reader, writer) = io::pipe()?;
        let both = fs::File::options()
            .read(true)
            .write(true)
            .open(format!("/proc/self/fd/{}", writer.as_raw_fd()))?;
        Ok((Self { pipe: pipe::Receiver::from_owned_fd(reader.into())?, kept: Mutex::default() }, both))
    }

    /// Of a VMM that an earlier daemon started. Earlier releases gave it a file, and it then has none.
    pub fn of(pid: i32) -> io::Result<Option<Self>> {
        let file =
            fs::File::options().read(true).custom_flags(libc::O_NONBLOCK).open(format!("/proc/{pid}/fd/2"));
        match file.and_then(|file| pipe::Receiver::from_file(file.into_file())) {
            Ok(pipe) => Ok(Some(Self { pipe, kept: Mutex::default() })),
            Err(error) if [InvalidInput, NotFound, PermissionDenied].contains(&error.kind()) => Ok(None),
            Err(error) => Err(error),
        }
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
