//! The login shell that runs a command: its user, directory, variables and streams.

use std::{
    ffi::OsStr,
    fs::File,
    io,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::{
            ffi::OsStrExt,
            fs::{OpenOptionsExt, fchown},
            process::CommandExt,
        },
    },
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use nix::{
    errno::Errno,
    fcntl::OFlag,
    pty::{posix_openpt, ptsname_r, unlockpt},
    unistd::{Gid, Pid, Uid, gethostname, setgid, setgroups, setsid, setuid},
};
use tokio::sync::oneshot;
use torpor_common::lock;
use torpor_protocol::{Env, Exec, LONGEST_ARGUMENT, TerminalSize};

use super::{
    Server,
    accounts::{Account, Accounts},
    failure,
    family::{Cgroup, Family},
    invalid,
};

pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const AFTER_PROFILE: &str = include_str!("after-profile.sh");
/// What a shell runs once its profile has.
pub const PREAMBLE: &str = r#"eval "${TORPOR_SETUP-}"; "#;

#[derive(Clone, Copy)]
pub enum Streams {
    Pipes,
    Terminal(TerminalSize),
    /// The shell is interactive, and takes its commands from its input. Its prompts go nowhere.
    Session,
}

/// One that has started, with the agent's ends of its streams.
pub struct Shell {
    pub family: Family,
    pub account: Account,
    pub stdin: Option<OwnedFd>,
    pub outputs: Outputs,
    pub exited: oneshot::Receiver<i32>,
}

type Outputs = (OwnedFd, Option<OwnedFd>);

impl Shell {
    pub fn start(server: &Server, exec: &Exec, streams: Streams) -> io::Result<Self> {
        let (account, owns_machine) =
            (Accounts::read().find(server, exec.user.as_deref())?, server.platform.owns_machine());
        let mut command = describe(server, exec, &account, streams)?;
        let switches = owns_machine || !account.is_current();
        let (stdin, outputs) = connect(&mut command, exec.stdin, streams, switches.then_some(account.uid))?;
        let cgroup = owns_machine.then(|| server.cgroups.create()).flatten();

        let (door, has_terminal) =
            (cgroup.as_ref().and_then(Cgroup::door), matches!(streams, Streams::Terminal(_)));
        let groups = Vec::from_iter(account.groups.iter().copied().map(Gid::from_raw));
        let (leads_session, uid, gid) = (owns_machine || has_terminal, account.uid, account.gid);
        if !leads_session {
            command.process_group(0);
        }
        // With no cgroup, a job that loses its parent is found only if it stays among the session's descendants.
        let adopts_orphans = matches!(streams, Streams::Session) && cgroup.is_none();
        let enter = move || {
            if adopts_orphans {
                nix::sys::prctl::set_child_subreaper(true)?;
            }
            if leads_session {
                setsid()?;
            }
            if has_terminal {
                // SAFETY: this request takes a number.
                Errno::result(unsafe { libc::ioctl(0, libc::TIOCSCTTY, 0) })?;
            }
            // The guest's user may have rearranged its cgroups. The command runs all the same.
            door.iter().for_each(|door| _ = nix::unistd::write(door, b"0"));
            if switches {
                setgroups(&groups)?;
                setgid(Gid::from_raw(gid))?;
                setuid(Uid::from_raw(uid))?;
            }
            Ok(())
        };
        if switches || has_terminal || adopts_orphans {
            // SAFETY: the calls are async-signal-safe, and nothing is allocated.
            unsafe { command.pre_exec(enter) };
        }
        let input = stdin.as_ref().map(nix::sys::stat::fstat).transpose()?.map(|found| found.st_ino);
        let (child, exited) = server.children.spawn(&mut command).map_err(|error| {
            let what = format!("cannot start {} in the sandbox", command.get_program().display());
            match error.raw_os_error().filter(|_| !exec.program.is_empty()) {
                Some(errno) => failure(Errno::from_raw(errno), what),
                None => invalid(format!("{what}: {error}")),
            }
        })?;
        let family = Family { leader: Pid::from_raw(child.id().cast_signed()), cgroup, input, elders: None };
        Ok(Self { family, account, stdin, outputs, exited })
    }
}

/// Where a command that asks for `cwd` starts.
pub fn directory(account: &Account, cwd: Option<&str>) -> io::Result<PathBuf> {
    let cwd = Path::new(cwd.unwrap_or_default());
    let cwd: PathBuf = account.base().join(cwd.strip_prefix("~").unwrap_or(cwd)).components().collect();
    if !cwd.is_dir() {
        return Err(invalid(format!("cwd {} is not a directory in the sandbox", cwd.display())));
    }
    Ok(cwd)
}

fn describe(server: &Server, exec: &Exec, account: &Account, streams: Streams) -> io::Result<Command> {
    let (cwd, has_bash) = (directory(account, exec.cwd.as_deref())?, has_bash());
    let program = exec.program.split_first().map(|(program, arguments)| {
        let mut command = Command::new(program);
        command.args(arguments);
        command
    });
    let shell = if has_bash { "/bin/bash" } else { "/bin/sh" };
    let mut inherited = server.platform.before_command()?;
    inherited.extend(lock(&server.image_env).clone());
    inherited.extend(server.gateway.get().into_iter().flat_map(|gateway| gateway.env()));

    let mut command = program.unwrap_or_else(|| Command::new(shell));
    if exec.is_bare {
        command.env_clear().env("HOME", &account.home).envs(&exec.env).current_dir(cwd);
        return Ok(command);
    }
    command.env_clear().envs([("PATH", DEFAULT_PATH), ("SHELL", shell), ("LANG", "C.UTF-8")]);
    command.env("HOME", &account.home).envs([("USER", &account.name), ("LOGNAME", &account.name)]);
    command.envs(matches!(streams, Streams::Terminal(_)).then_some(("TERM", "xterm-256color")));
    command.env("HOSTNAME", gethostname()?).envs(&inherited).envs(&exec.env);
    if !exec.program.is_empty() {
        command.env("PWD", &cwd).current_dir(cwd);
        return Ok(command);
    }
    let mut kept = to_keep(&exec.env, inherited.remove("PATH"));
    kept.extend(exec.cwd.as_ref().map(|_| ("TORPOR_CWD".into(), cwd.to_string_lossy().into())));
    let preamble = if kept.is_empty() { "" } else { PREAMBLE };
    command.envs((!kept.is_empty()).then_some(("TORPOR_SETUP", AFTER_PROFILE))).envs(kept).current_dir(cwd);
    match streams {
        Streams::Session => command.args(has_bash.then_some("--noediting")).args(["-l", "-i", "+m"]),
        _ if exec.command.len() <= LONGEST_ARGUMENT => {
            command.args(["-l", "-c", "--", &format!("{preamble}{}", exec.command)])
        }
        // The shell puts the pieces together, and forgets them before the command begins.
        _ => {
            let pieces = exec.command.as_bytes().chunks(LONGEST_ARGUMENT).map(OsStr::from_bytes);
            let whole = String::from_iter((1..=pieces.len()).map(|number| format!("${{{number}}}")));
            command
                .args(["-l", "-c", "--", &format!("{preamble}eval \"set --; {whole}\""), shell])
                .args(pieces)
        }
    };
    Ok(command)
}

pub fn has_bash() -> bool {
    Path::new("/bin/bash").exists()
}

pub fn is_identifier(name: &str) -> bool {
    !name.starts_with(|first: char| first.is_ascii_digit())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

/// The variables that tell [`AFTER_PROFILE`] what to put back.
fn to_keep(env: &Env, image_path: Option<String>) -> Env {
    let pairs = env.iter().filter(|(name, _)| is_identifier(name)).enumerate();
    let mut kept: Env =
        pairs.map(|(at, (name, value))| (format!("TORPOR_{at}"), format!("{name}={value}"))).collect();
    if !kept.is_empty() {
        kept.insert("TORPOR_COUNT".into(), kept.len().to_string());
    }
    kept.extend(image_path.map(|path| ("TORPOR_PATH".into(), path)));
    kept
}

/// Only a stream's owner can open it again, as `/dev/stdout` does.
fn connect(
    command: &mut Command,
    has_input: bool,
    streams: Streams,
    owner: Option<u32>,
) -> io::Result<(Option<OwnedFd>, Outputs)> {
    if let Streams::Terminal(size) = streams {
        let master = posix_openpt(OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC)?;
        unlockpt(&master)?;
        let own =
            File::options().read(true).write(true).custom_flags(libc::O_NOCTTY).open(ptsname_r(&master)?)?;
        fchown(&own, owner, None)?;
        let master = OwnedFd::from(master);
        resize(&master, size)?;
        command.stdin(own.try_clone()?).stdout(own.try_clone()?).stderr(own);
        return Ok((Some(master.try_clone()?), (master, None)));
    }
    let pipe = || {
        let (reader, writer) = io::pipe()?;
        fchown(&reader, owner, None).map(|()| (OwnedFd::from(reader), OwnedFd::from(writer)))
    };
    let is_session = matches!(streams, Streams::Session);
    let (input, stdin) = (has_input || is_session).then(pipe).transpose()?.unzip();
    let ((stdout, output), (stderr, errors)) = (pipe()?, (!is_session).then(pipe).transpose()?.unzip());
    let or_null = |end: Option<OwnedFd>| end.map_or(Stdio::null(), Stdio::from);
    command.stdin(or_null(input)).stdout(output).stderr(or_null(errors));
    Ok((stdin, (stdout, stderr)))
}

pub fn resize(terminal: &OwnedFd, TerminalSize { rows, cols }: TerminalSize) -> io::Result<()> {
    let size = libc::winsize { ws_row: rows, ws_col: cols, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: the descriptor is open, and the kernel reads one `winsize`.
    Ok(Errno::result(unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCSWINSZ, &raw const size) })
        .map(drop)?)
}
