//! The login shell that runs a command: its user, directory, variables and streams.

use std::{
    io::{self, PipeReader, PipeWriter},
    os::unix::{fs::fchown, process::CommandExt},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use nix::unistd::{Gid, Uid, gethostname, setgid, setgroups, setsid, setuid};

use super::{
    Server,
    accounts::{Account, Accounts},
    family::Cgroup,
    invalid,
};
use crate::{
    guest::protocol::{Env, Exec},
    host::lock,
};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const AFTER_PROFILE: &str = include_str!("after-profile.sh");

/// The agent's ends of a command's streams.
pub struct Pipes {
    pub stdin: Option<PipeWriter>,
    pub stdout: PipeReader,
    pub stderr: PipeReader,
}

pub fn prepare(server: &Server, exec: &Exec, cgroup: Option<&Cgroup>) -> io::Result<(Command, Pipes)> {
    let account = Accounts::read().find(server, exec.user.as_deref())?;
    let cwd: PathBuf = account.base().join(exec.cwd.as_deref().unwrap_or_default()).components().collect();
    if !cwd.is_dir() {
        return Err(invalid(format!("cwd {} is not a directory in the sandbox", cwd.display())));
    }
    let shell = if Path::new("/bin/bash").exists() { "/bin/bash" } else { "/bin/sh" };
    let (mut inherited, owns_machine) = (server.platform.before_command()?, server.platform.owns_machine());
    inherited.extend(lock(&server.image_env).clone());

    let mut command = Command::new(shell);
    command.env_clear().envs([("PATH", DEFAULT_PATH), ("SHELL", shell), ("LANG", "C.UTF-8")]);
    command.env("HOME", &account.home).envs([("USER", &account.name), ("LOGNAME", &account.name)]);
    command.env("HOSTNAME", gethostname()?).envs(&inherited).envs(&exec.env);
    let mut kept = to_keep(&exec.env, inherited.remove("PATH"));
    kept.extend(exec.cwd.as_ref().map(|_| ("TORPOR_CWD".into(), cwd.to_string_lossy().into())));
    let mut preamble = "";
    if !kept.is_empty() {
        command.envs(kept).env("TORPOR_SETUP", AFTER_PROFILE);
        preamble = r#"eval "$TORPOR_SETUP"; "#;
    }
    command.args(["-l", "-c", "--", &format!("{preamble}{}", exec.command)]).current_dir(cwd);

    let switches = owns_machine || !account.is_current();
    let pipes = connect(&mut command, exec.stdin, switches.then_some(&account))?;
    let (groups, door) =
        (Vec::from_iter(account.groups.iter().copied().map(Gid::from_raw)), cgroup.and_then(Cgroup::door));
    if !owns_machine {
        command.process_group(0);
    }
    let enter = move || {
        if owns_machine {
            setsid()?;
        }
        // The guest's user may have rearranged its cgroups. The command runs all the same.
        door.iter().for_each(|door| _ = nix::unistd::write(door, b"0"));
        setgroups(&groups)?;
        setgid(Gid::from_raw(account.gid))?;
        Ok(setuid(Uid::from_raw(account.uid))?)
    };
    if switches {
        // SAFETY: the calls are async-signal-safe, and nothing is allocated.
        unsafe { command.pre_exec(enter) };
    }
    Ok((command, pipes))
}

/// The variables that tell [`AFTER_PROFILE`] what to put back.
fn to_keep(env: &Env, image_path: Option<String>) -> Env {
    let is_identifier = |name: &str| {
        !name.starts_with(|first: char| first.is_ascii_digit())
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
    };
    let pairs = env.iter().filter(|(name, _)| is_identifier(name)).enumerate();
    let mut kept: Env =
        pairs.map(|(at, (name, value))| (format!("TORPOR_{at}"), format!("{name}={value}"))).collect();
    if !kept.is_empty() {
        kept.insert("TORPOR_COUNT".into(), kept.len().to_string());
    }
    kept.extend(image_path.map(|path| ("TORPOR_PATH".into(), path)));
    kept
}

/// Only a pipe's owner can open it again, as `/dev/stdout` does.
fn connect(command: &mut Command, has_input: bool, owner: Option<&Account>) -> io::Result<Pipes> {
    let pipe = || {
        let (reader, writer) = io::pipe()?;
        owner.map_or(Ok(()), |owner| fchown(&reader, Some(owner.uid), None)).map(|()| (reader, writer))
    };
    let ((input, stdin), (stdout, output), (stderr, errors)) =
        (has_input.then(pipe).transpose()?.unzip(), pipe()?, pipe()?);
    command.stdin(input.map_or(Stdio::null(), Stdio::from)).stdout(output).stderr(errors);
    Ok(Pipes { stdin, stdout, stderr })
}
