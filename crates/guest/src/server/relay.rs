//! Seeing a command to its end: its output, its timeout and why it died.

use std::{
    io,
    os::fd::OwnedFd,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use bytes::{Bytes, BytesMut};
use nix::{
    fcntl::{FcntlArg, OFlag, fcntl},
    sys::signal::SIGKILL,
};
use tokio::{
    io::AsyncReadExt,
    net::unix::pipe,
    sync::oneshot,
    time::{Instant, Interval, MissedTickBehavior},
};
use torpor_protocol::{DATA_BYTES, Exit, Frame, Reply};

use super::{
    clock::Deadline,
    family::{Family, unread},
    log::Log,
};

/// A command that fills the disk often removes what it wrote before it ends.
const DISK_LOOK: Duration = Duration::from_millis(200);
/// How often, and how many times, filters are looked at once the shell has gone.
const FILTER_LOOKS: (Duration, u32) = (Duration::from_millis(5), 1000);
pub const KILLED: i32 = 128 + SIGKILL as i32;

pub struct Relay<'a> {
    pub family: &'a Family,
    pub timeout: Option<Duration>,
    /// How long after the shell's exit anything that holds a stream may still write to it.
    pub linger: Duration,
    pub owns_machine: bool,
}

impl Relay<'_> {
    /// Ends when the shell does. What it leaves in the background runs on.
    pub async fn run(
        self,
        (stdout, stderr): (OwnedFd, Option<OwnedFd>),
        exited: oneshot::Receiver<i32>,
        log: &Log,
    ) -> io::Result<Exit> {
        let mut outputs = [Output::new(Some(stdout), Frame::Data)?, Output::new(stderr, Frame::Stderr)?];
        let [has_exited, timed_out, disk_was_full] = [(); 3].map(|()| AtomicBool::new(false));
        let look_at_disk =
            || _ = disk_was_full.fetch_or(self.owns_machine && is_disk_full(), Ordering::Relaxed);
        let timer = async {
            if let Some(timeout) = self.timeout {
                Deadline::after(timeout).passed().await;
                if !has_exited.load(Ordering::Relaxed) {
                    self.family.kill();
                    timed_out.store(true, Ordering::Relaxed);
                }
            }
            std::future::pending().await
        };
        let relayed = async {
            let code = self.until_exit(&mut outputs, exited, log, &look_at_disk).await?;
            has_exited.store(true, Ordering::Relaxed);
            // Nothing else would show that the guest still has to report the command's end.
            let _awake = Deadline::after(Duration::ZERO);
            self.drain(outputs, log).await.map(|()| code)
        };
        let code = tokio::select! {
            code = relayed => code?,
            never = timer => never,
        };
        let exit = if code == KILLED && timed_out.into_inner() { Exit::TIMED_OUT } else { Exit::with(code) };
        look_at_disk();
        let disk_full = exit.exit_code != 0 && disk_was_full.into_inner();
        Ok(Exit { out_of_memory: self.family.lost_one_for_memory(), disk_full, ..exit })
    }

    async fn until_exit(
        &self,
        [stdout, stderr]: &mut [Output; 2],
        mut exited: oneshot::Receiver<i32>,
        log: &Log,
        look_at_disk: impl Fn(),
    ) -> io::Result<i32> {
        let mut looks = every(DISK_LOOK);
        loop {
            let frame = tokio::select! {
                code = &mut exited => return code.map_err(io::Error::other),
                frame = stdout.next() => frame,
                frame = stderr.next() => frame.inspect(|_| look_at_disk()),
                // A detached process may sleep for days, and should not wake the guest.
                _ = looks.tick(), if self.linger.is_zero() => {
                    look_at_disk();
                    None
                }
            };
            if let Some(frame) = frame {
                log.put(frame).await;
            }
        }
    }

    /// Passes on the rest: until the streams end, or until whatever holds them is not filtering the shell's
    /// output. That must be so at two looks in a row, since output may pass between filters during one.
    async fn drain(&self, [mut stdout, mut stderr]: [Output; 2], log: &Log) -> io::Result<()> {
        let mut looks = every(FILTER_LOOKS.0);
        let (mut left, mut quiet, first_look) = (FILTER_LOOKS.1, 0, Instant::now() + self.linger);
        looks.reset_at(first_look + FILTER_LOOKS.0);
        while (stdout.is_open() || stderr.is_open()) && left > 0 && quiet < 2 {
            let frame = tokio::select! {
                frame = stdout.next() => frame,
                frame = stderr.next() => frame,
                _ = looks.tick() => {
                    (left, quiet) = (left - 1, if self.family.is_filtering() { 0 } else { quiet + 1 });
                    looks.reset();
                    None
                }
            };
            if let Some(frame) = frame {
                log.put(frame).await;
            }
        }
        for output in [stdout, stderr] {
            // A background process may keep the pipe open, and closing it would kill that process. So the rest is
            // discarded, except in a session, which keeps it for its next command.
            if let Some(mut pipe) = output.finish(log).await?.filter(|_| self.family.elders.is_none()) {
                tokio::spawn(async move { tokio::io::copy(&mut pipe, &mut tokio::io::sink()).await });
            }
        }
        Ok(())
    }
}

fn is_disk_full() -> bool {
    nix::sys::statvfs::statvfs("/").is_ok_and(|disk| {
        disk.blocks_available() * disk.fragment_size() < 256 << 10 || disk.files_available() == 0
    })
}

fn every(period: Duration) -> Interval {
    let mut ticks = tokio::time::interval_at(Instant::now() + period, period);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    ticks
}

fn without_blocking(end: OwnedFd) -> io::Result<OwnedFd> {
    fcntl(&end, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    Ok(end)
}

/// For a pipe or a terminal.
pub fn writer(end: OwnedFd) -> io::Result<pipe::Sender> {
    pipe::Sender::from_owned_fd_unchecked(without_blocking(end)?)
}

/// For a pipe or a terminal.
pub fn reader(end: OwnedFd) -> io::Result<pipe::Receiver> {
    pipe::Receiver::from_owned_fd_unchecked(without_blocking(end)?)
}

pub struct Output {
    pipe: Option<pipe::Receiver>,
    frame: fn(Bytes) -> Frame<Reply>,
}

impl Output {
    pub fn new(end: Option<OwnedFd>, frame: fn(Bytes) -> Frame<Reply>) -> io::Result<Self> {
        Ok(Self { pipe: end.map(reader).transpose()?, frame })
    }

    pub fn is_open(&self) -> bool {
        self.pipe.is_some()
    }

    /// Gives nothing as the pipe ends, and never returns after that.
    pub async fn next(&mut self) -> Option<Frame<Reply>> {
        let Some(pipe) = &mut self.pipe else { return std::future::pending().await };
        let mut buffer = BytesMut::with_capacity(DATA_BYTES);
        if let Ok(1..) = pipe.read_buf(&mut buffer).await {
            return Some((self.frame)(buffer.freeze()));
        }
        self.pipe = None;
        None
    }

    /// Sends what the pipe holds now, and gives it back if it is still open.
    async fn finish(self, log: &Log) -> io::Result<Option<pipe::Receiver>> {
        let Some(mut pipe) = self.pipe else { return Ok(None) };
        let (mut held, count) = (Vec::new(), unread(&pipe)?);
        (&mut pipe).take(count.into()).read_to_end(&mut held).await?;
        for piece in held.chunks(DATA_BYTES) {
            log.put((self.frame)(Bytes::copy_from_slice(piece))).await;
        }
        Ok(Some(pipe))
    }
}
