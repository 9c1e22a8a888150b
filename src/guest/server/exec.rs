//! Running one command.

use std::{
    io,
    os::fd::OwnedFd,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use bytes::{Bytes, BytesMut};
use futures_util::{SinkExt, StreamExt};
use nix::{sys::signal::SIGKILL, unistd::Pid};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::unix::pipe,
    sync::oneshot,
    time::{Instant, Interval, MissedTickBehavior},
};

use super::{
    Incoming, Outgoing, Server,
    family::{Family, unread},
    invalid, shell,
};
use crate::guest::protocol::{DATA_BYTES, Exec, Exit, Frame, Reply};

const HEARTBEAT: Duration = Duration::from_secs(1);
/// A command that fills the disk often removes what it wrote before it ends.
const DISK_LOOK: Duration = Duration::from_millis(200);
/// How often, and how many times, filters are looked at once the shell has gone.
const FILTER_LOOKS: (Duration, u32) = (Duration::from_millis(5), 1000);
const KILLED: i32 = 128 + SIGKILL as i32;

/// Ends when the shell does. What it leaves in the background runs on.
pub async fn run(
    server: &Server,
    exec: Exec,
    incoming: &mut Incoming,
    outgoing: &mut Outgoing,
) -> io::Result<Exit> {
    let owns_machine = server.platform.owns_machine();
    let cgroup = owns_machine.then(|| server.cgroups.claim()).flatten();
    let (mut command, pipes) = shell::prepare(server, &exec, cgroup.as_ref())?;
    let input = pipes.stdin.as_ref().map(nix::sys::stat::fstat).transpose()?.map(|found| found.st_ino);
    let (child, exited) = server.children.spawn(&mut command).map_err(|error| {
        invalid(format!("cannot start {} in the sandbox: {error}", command.get_program().display()))
    })?;
    // It holds the child's ends of the pipes.
    drop(command);
    let family = Family { leader: Pid::from_raw(child.id().cast_signed()), cgroup, input };
    let [has_exited, timed_out, disk_was_full] = [(); 3].map(|()| AtomicBool::new(false));
    let look_at_disk = || _ = disk_was_full.fetch_or(owns_machine && is_disk_full(), Ordering::Relaxed);
    let outcome = async {
        let stdin = pipes.stdin.map(|stdin| pipe::Sender::from_owned_fd(stdin.into())).transpose()?;
        let mut outputs =
            [Output::new(pipes.stdout, Frame::Data)?, Output::new(pipes.stderr, Frame::Stderr)?];
        outgoing.send(Frame::Message(Reply::Started { pid: child.id() })).await?;
        let timer = async {
            if let Some(timeout) = exec.timeout {
                tokio::time::sleep(timeout).await;
                if !has_exited.load(Ordering::Relaxed) {
                    family.kill();
                    timed_out.store(true, Ordering::Relaxed);
                }
            }
            std::future::pending().await
        };
        let relayed = async {
            let code = relay(&mut outputs, exited, outgoing, exec.stdin, &look_at_disk).await?;
            has_exited.store(true, Ordering::Relaxed);
            drain(outputs, &family, outgoing).await.map(|()| code)
        };
        tokio::select! {
            code = relayed => code,
            () = feed(incoming, stdin) => Err(io::ErrorKind::ConnectionAborted.into()),
            never = timer => never,
        }
    };
    let exit = match outcome.await.inspect_err(|_| family.kill())? {
        KILLED if timed_out.into_inner() => Exit::TIMED_OUT,
        exit_code => Exit::with(exit_code),
    };
    look_at_disk();
    let disk_full = exit.exit_code != 0 && disk_was_full.into_inner();
    Ok(Exit { out_of_memory: family.lost_one_for_memory(), disk_full, ..exit })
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

/// Passes input on, and returns when the host hangs up.
async fn feed(incoming: &mut Incoming, mut stdin: Option<pipe::Sender>) {
    while let Some(Ok(frame)) = incoming.next().await {
        let open = match (frame, &mut stdin) {
            (Frame::Data(bytes), Some(pipe)) => pipe.write_all(&bytes).await.is_ok(),
            _ => false,
        };
        stdin = stdin.filter(|_| open);
    }
}

/// Passes output on until the shell exits, and gives its exit code.
async fn relay(
    [stdout, stderr]: &mut [Output; 2],
    mut exited: oneshot::Receiver<i32>,
    outgoing: &mut Outgoing,
    heartbeat: bool,
    look_at_disk: impl Fn(),
) -> io::Result<i32> {
    let (mut beats, mut looks) = (every(HEARTBEAT), every(DISK_LOOK));
    loop {
        let frame = tokio::select! {
            code = &mut exited => return code.map_err(io::Error::other),
            frame = stdout.next() => frame,
            frame = stderr.next() => frame.inspect(|_| look_at_disk()),
            _ = beats.tick(), if heartbeat => Some(Frame::Message(Reply::Alive)),
            _ = looks.tick() => {
                look_at_disk();
                None
            }
        };
        if let Some(frame) = frame {
            outgoing.send(frame).await?;
        }
    }
}

/// Passes on the rest: until the streams end, or until whatever holds them is not filtering the shell's
/// output. That must be so at two looks in a row, since output may pass between filters during one.
async fn drain(
    [mut stdout, mut stderr]: [Output; 2],
    family: &Family,
    outgoing: &mut Outgoing,
) -> io::Result<()> {
    let (mut looks, mut left, mut quiet) = (every(FILTER_LOOKS.0), FILTER_LOOKS.1, 0);
    while (stdout.pipe.is_some() || stderr.pipe.is_some()) && left > 0 && quiet < 2 {
        let frame = tokio::select! {
            frame = stdout.next() => frame,
            frame = stderr.next() => frame,
            _ = looks.tick() => {
                (left, quiet) = (left - 1, if family.is_filtering() { 0 } else { quiet + 1 });
                looks.reset();
                None
            }
        };
        if let Some(frame) = frame {
            outgoing.send(frame).await?;
        }
    }
    stdout.finish(outgoing).await?;
    stderr.finish(outgoing).await
}

struct Output {
    pipe: Option<pipe::Receiver>,
    frame: fn(Bytes) -> Frame<Reply>,
}

impl Output {
    fn new(pipe: impl Into<OwnedFd>, frame: fn(Bytes) -> Frame<Reply>) -> io::Result<Self> {
        Ok(Self { pipe: Some(pipe::Receiver::from_owned_fd(pipe.into())?), frame })
    }

    /// Gives nothing as the pipe ends, and never returns after that.
    async fn next(&mut self) -> Option<Frame<Reply>> {
        let Some(pipe) = &mut self.pipe else { return std::future::pending().await };
        let mut buffer = BytesMut::with_capacity(DATA_BYTES);
        if let Ok(1..) = pipe.read_buf(&mut buffer).await {
            return Some((self.frame)(buffer.freeze()));
        }
        self.pipe = None;
        None
    }

    /// Sends what the pipe holds now. A background process may keep it open, so the rest is
    /// discarded instead of awaited, and it is not closed, which would kill that process.
    async fn finish(self, outgoing: &mut Outgoing) -> io::Result<()> {
        let Some(mut pipe) = self.pipe else { return Ok(()) };
        let (mut held, count) = (Vec::new(), unread(&pipe)?);
        (&mut pipe).take(count.into()).read_to_end(&mut held).await?;
        for piece in held.chunks(DATA_BYTES) {
            outgoing.feed((self.frame)(Bytes::copy_from_slice(piece))).await?;
        }
        tokio::spawn(async move { tokio::io::copy(&mut pipe, &mut tokio::io::sink()).await });
        Ok(())
    }
}
