//! Running one command.

use std::{
    io,
    os::fd::AsRawFd,
    os::{fd::OwnedFd, unix::process::CommandExt},
    path::Path,
    process::{Command, Stdio},
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use bytes::{Bytes, BytesMut};
use futures_util::{SinkExt, StreamExt};
use nix::{
    sys::signal::{SIGKILL, killpg},
    unistd::{Gid, Pid, Uid, setgid, setgroups, setuid},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::unix::pipe,
    sync::oneshot,
};

use super::{Incoming, Outgoing, Server, accounts::Accounts, invalid};
use crate::guest::protocol::{DATA_BYTES, Exec, Exit, Frame, Reply};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// A login shell's profile sets PATH afresh, which would drop the one that was asked for.
const RESTORE_PATH: &str = "PATH=$TORPOR_PATH; unset TORPOR_PATH; ";
const HEARTBEAT: Duration = Duration::from_secs(1);

/// Ends when the shell does. What it leaves in the background runs on.
pub async fn run(
    server: &Server,
    exec: Exec,
    incoming: &mut Incoming,
    outgoing: &mut Outgoing,
) -> io::Result<Exit> {
    let mut command = shell(server, &exec)?;
    let (mut child, exited) = server.children.spawn(&mut command).map_err(|error| {
        invalid(format!("cannot start {} in the sandbox: {error}", command.get_program().display()))
    })?;
    let group = Pid::from_raw(child.id().cast_signed());
    let timed_out = AtomicBool::new(false);
    let outcome = async {
        let stdin = child.stdin.take().map(|stdin| pipe::Sender::from_owned_fd(stdin.into())).transpose()?;
        let outputs = [
            Output::new(child.stdout.take(), Frame::Data)?,
            Output::new(child.stderr.take(), Frame::Stderr)?,
        ];
        outgoing.send(Frame::Message(Reply::Started { pid: child.id() })).await?;
        let timer = async {
            if let Some(timeout) = exec.timeout {
                tokio::time::sleep(timeout).await;
                timed_out.store(killpg(group, SIGKILL).is_ok(), Ordering::Relaxed);
            }
            std::future::pending().await
        };
        tokio::select! {
            code = relay(outputs, exited, outgoing, exec.stdin) => code,
            () = feed(incoming, stdin) => Err(io::ErrorKind::ConnectionAborted.into()),
            never = timer => never,
        }
    };
    match outcome.await {
        Ok(KILLED) if timed_out.into_inner() => Ok(Exit::TIMED_OUT),
        Ok(exit_code) => Ok(Exit { exit_code, timed_out: false }),
        Err(error) => {
            let _ = killpg(group, SIGKILL);
            Err(error)
        }
    }
}

const KILLED: i32 = 128 + SIGKILL as i32;

fn shell(server: &Server, exec: &Exec) -> io::Result<Command> {
    let account = Accounts::read().find(server, exec.user.as_deref())?;
    let cwd = account
        .home
        .join(exec.cwd.as_deref().unwrap_or_default())
        .components()
        .collect::<std::path::PathBuf>();
    if !cwd.is_dir() {
        return Err(invalid(format!("cwd {} is not a directory in the sandbox", cwd.display())));
    }
    let shell = if Path::new("/bin/bash").exists() { "/bin/bash" } else { "/bin/sh" };
    let mut env = server.platform.before_command()?;
    env.extend(exec.env.clone());

    let mut command = Command::new(shell);
    command.env_clear().envs([("PATH", DEFAULT_PATH), ("SHELL", shell), ("LANG", "C.UTF-8")]);
    command.env("HOME", &account.home).envs([("USER", &account.name), ("LOGNAME", &account.name)]).envs(&env);
    let mut preamble = "";
    if let Some(path) = env.get("PATH") {
        command.env("TORPOR_PATH", path);
        preamble = RESTORE_PATH;
    }
    command
        .args(["-l", "-c", "--", &format!("{preamble}{}", exec.command)])
        .current_dir(cwd)
        .process_group(0);
    command
        .stdin(if exec.stdin { Stdio::piped() } else { Stdio::null() })
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    if !account.is_current() {
        let groups: Vec<_> = account.groups.iter().copied().map(Gid::from_raw).collect();
        let become_user = move || {
            setgroups(&groups)?;
            setgid(Gid::from_raw(account.gid))?;
            Ok(setuid(Uid::from_raw(account.uid))?)
        };
        // SAFETY: the three calls are async-signal-safe, and nothing is allocated.
        unsafe { command.pre_exec(become_user) };
    }
    Ok(command)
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
    [mut stdout, mut stderr]: [Output; 2],
    mut exited: oneshot::Receiver<i32>,
    outgoing: &mut Outgoing,
    heartbeat: bool,
) -> io::Result<i32> {
    let code = loop {
        let frame = tokio::select! {
            code = &mut exited => break code.map_err(io::Error::other)?,
            frame = stdout.next() => frame,
            frame = stderr.next() => frame,
            () = tokio::time::sleep(HEARTBEAT), if heartbeat => Frame::Message(Reply::Alive),
        };
        outgoing.send(frame).await?;
    };
    stdout.finish(outgoing).await?;
    stderr.finish(outgoing).await?;
    Ok(code)
}

struct Output {
    pipe: Option<pipe::Receiver>,
    frame: fn(Bytes) -> Frame<Reply>,
}

impl Output {
    fn new(pipe: Option<impl Into<OwnedFd>>, frame: fn(Bytes) -> Frame<Reply>) -> io::Result<Self> {
        Ok(Self { pipe: pipe.map(|pipe| pipe::Receiver::from_owned_fd(pipe.into())).transpose()?, frame })
    }

    /// Never returns once the pipe has ended.
    async fn next(&mut self) -> Frame<Reply> {
        if let Some(pipe) = &mut self.pipe {
            let mut buffer = BytesMut::with_capacity(DATA_BYTES);
            if let Ok(1..) = pipe.read_buf(&mut buffer).await {
                return (self.frame)(buffer.freeze());
            }
            self.pipe = None;
        }
        std::future::pending().await
    }

    /// Sends what the pipe holds now. A background process may keep it open, so the rest is
    /// discarded instead of awaited, and it is not closed, which would kill that process.
    async fn finish(self, outgoing: &mut Outgoing) -> io::Result<()> {
        let Some(mut pipe) = self.pipe else { return Ok(()) };
        let mut held = Vec::new();
        let mut count: libc::c_int = 0;
        // SAFETY: the descriptor is open, and the kernel writes one `int`.
        nix::errno::Errno::result(unsafe { libc::ioctl(pipe.as_raw_fd(), libc::FIONREAD, &raw mut count) })?;
        (&mut pipe).take(count.cast_unsigned().into()).read_to_end(&mut held).await?;
        for piece in held.chunks(DATA_BYTES) {
            outgoing.feed((self.frame)(Bytes::copy_from_slice(piece))).await?;
        }
        tokio::spawn(async move { tokio::io::copy(&mut pipe, &mut tokio::io::sink()).await });
        Ok(())
    }
}
