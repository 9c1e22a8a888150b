//! A session's files: the command, and the FIFOs that are its streams.
//!
//! All of a session's commands write to the same two FIFOs, as they would to one terminal. What a job prints between
//! commands is kept for the next.

use std::{
    collections::VecDeque,
    fs::{self, File},
    io,
    os::{
        fd::OwnedFd,
        unix::fs::{OpenOptionsExt, chown},
    },
    path::{Path, PathBuf},
};

use nix::{sys::stat::Mode, unistd::mkfifo};
use tempfile::TempDir;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use torpor_protocol::{Frame, Reply};

use crate::server::relay::Output;

const MOST_LATE_BYTES: usize = 1 << 20;
/// What a piece of output costs besides its bytes.
const PIECE_BYTES: usize = 64;

pub struct Fifos {
    dir: TempDir,
    owner: u32,
    /// These stay open, so that a job that prints between commands is not killed by SIGPIPE.
    readers: (OwnedFd, OwnedFd),
    late: Option<(CancellationToken, JoinHandle<Vec<Frame<Reply>>>)>,
}

/// The agent's ends of one command's streams.
pub struct Ends {
    pub input: OwnedFd,
    pub outputs: (OwnedFd, Option<OwnedFd>),
    /// While the agent holds the other ends too, the shell opens each FIFO at once, and none has ended.
    pub held_input: OwnedFd,
    pub held_outputs: [OwnedFd; 2],
}

impl Fifos {
    pub fn new(owns_machine: bool, owner: u32) -> io::Result<Self> {
        // /dev is in RAM, so a full disk stops no command.
        let parent = if owns_machine { "/dev".into() } else { std::env::temp_dir() };
        let dir = tempfile::Builder::new().prefix(".torpor").tempdir_in(parent)?;
        let reader = |name| open(&make_fifo(dir.path().join(name), owner)?, false);
        let readers = (reader("out")?, reader("err")?);
        make_file(&dir.path().join("traps"), "", owner)?;
        chown(dir.path(), Some(owner), None)?;
        Ok(Self { dir, owner, readers, late: None })
    }

    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// The command and its input are new files, since a job may still hold the last command's.
    pub fn lay_out(&self, script: &str) -> io::Result<Ends> {
        let [command, input, out, err] = ["command", "in", "out", "err"].map(|name| self.dir().join(name));
        for path in [&command, &input] {
            let _ = fs::remove_file(path);
        }
        make_file(&command, script, self.owner)?;
        let held_input = open(&make_fifo(input.clone(), self.owner)?, false)?;
        Ok(Ends {
            input: open(&input, true)?,
            outputs: (self.readers.0.try_clone()?, Some(self.readers.1.try_clone()?)),
            held_input,
            held_outputs: [open(&out, true)?, open(&err, true)?],
        })
    }

    /// Reads what jobs print until the next command. After a session's last, it reads until they have all ended.
    pub fn keep_late_output(&mut self) -> io::Result<()> {
        let stdout = Output::new(Some(self.readers.0.try_clone()?), Frame::Data)?;
        let stderr = Output::new(Some(self.readers.1.try_clone()?), Frame::Stderr)?;
        let stop = CancellationToken::new();
        self.late = Some((stop.clone(), tokio::spawn(gather([stdout, stderr], stop))));
        Ok(())
    }

    pub async fn take_late_output(&mut self) -> Vec<Frame<Reply>> {
        let Some((stop, gathering)) = self.late.take() else { return Vec::new() };
        stop.cancel();
        gathering.await.unwrap_or_default()
    }
}

async fn gather([mut stdout, mut stderr]: [Output; 2], stop: CancellationToken) -> Vec<Frame<Reply>> {
    let (mut kept, mut cost, mut dropped) = (VecDeque::new(), 0, 0);
    while stdout.is_open() || stderr.is_open() {
        let frame = tokio::select! {
            () = stop.cancelled() => break,
            frame = stdout.next() => frame,
            frame = stderr.next() => frame,
        };
        // A copy holds only its own bytes, and not the whole buffer that they were read into.
        let (is_error, bytes) = match frame {
            Some(Frame::Data(bytes)) => (false, bytes.to_vec()),
            Some(Frame::Stderr(bytes)) => (true, bytes.to_vec()),
            _ => continue,
        };
        cost += bytes.len() + PIECE_BYTES;
        kept.push_back((is_error, bytes));
        while cost > MOST_LATE_BYTES
            && let Some((_, oldest)) = kept.front_mut()
        {
            let excess = oldest.len().min(cost - MOST_LATE_BYTES);
            oldest.drain(..excess);
            (cost, dropped) = (cost - excess, dropped + excess);
            if oldest.is_empty() {
                kept.pop_front();
                cost -= PIECE_BYTES;
            }
        }
    }
    if dropped > 0 {
        let notice = format!("torpor: dropped {dropped} bytes that jobs printed between commands\n");
        kept.push_front((true, notice.into()));
    }
    let frame = |(is_error, bytes): (bool, Vec<u8>)| {
        if is_error { Frame::Stderr(bytes.into()) } else { Frame::Data(bytes.into()) }
    };
    kept.into_iter().map(frame).collect()
}

// The directory is the session's user's, so nothing here follows a symlink that it may have put there.

fn make_file(path: &Path, text: &str, owner: u32) -> io::Result<()> {
    let mut file = File::create_new(path)?;
    io::Write::write_all(&mut file, text.as_bytes())?;
    std::os::unix::fs::fchown(file, Some(owner), None)
}

fn make_fifo(path: PathBuf, owner: u32) -> io::Result<PathBuf> {
    mkfifo(&path, Mode::S_IRUSR | Mode::S_IWUSR)?;
    std::os::unix::fs::lchown(&path, Some(owner), None).map(|()| path)
}

fn open(fifo: &Path, write: bool) -> io::Result<OwnedFd> {
    let flags = libc::O_NONBLOCK | libc::O_NOFOLLOW;
    File::options().read(!write).write(write).custom_flags(flags).open(fifo).map(Into::into)
}
