//! Shells that stay, and run one command after another.
//!
//! The shell is interactive, since only then does an error or an interrupt end the command and not the shell.
//! It is sent nothing but the agent's own lines. A command is a file that it sources, with FIFOs for its
//! streams, so no text can leave it waiting for more, and no output can be taken for a status.

use std::{
    collections::BTreeMap,
    fmt::Write,
    fs::File,
    io,
    os::{
        fd::OwnedFd,
        unix::fs::{OpenOptionsExt, chown},
    },
    path::Path,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::{FutureExt, StreamExt, future::Shared};
use nix::{
    sys::{
        signal::{SIGINT, SIGKILL, SIGURG, Signal, kill},
        stat::Mode,
    },
    unistd::mkfifo,
};
use tokio::{
    io::AsyncWriteExt,
    net::unix::pipe,
    sync::{mpsc, oneshot},
    time::{Instant, sleep_until, timeout},
};
use tokio_util::codec::{AnyDelimiterCodec, FramedRead};

use super::{Controls, feed};
use crate::{
    guest::{
        protocol::{Exec, Exit, InSession, Refusal, SessionInfo},
        server::{
            Server,
            accounts::{Account, Accounts},
            family::Family,
            invalid, refuse,
            relay::{self, KILLED, Relay},
            shell::{self, PREAMBLE, Shell, Streams},
        },
    },
    host::{id::Id, lock, random},
};

const MOST_SESSIONS: usize = 64;
/// A shell takes a child that did not die of SIGINT to have handled it, and goes on. A trap runs after the child.
const TRAP: &str = r"trap 'trap - INT; kill -INT $$' URG";
const OPENING: &str = r#"unset HISTFILE MAILCHECK TMOUT; [ -z "${BASH-}" ] || set +H +o history"#;
/// After a syntax error inside `$(`, bash 5.2 corrupts its heap at the next quote that it reads. Another syntax
/// error, with no quote before it, resets its parser. This leaves `$?` as it was.
const RESET: &str =
    r#"\eval "torpor_status() { \command eval \) 2>/dev/null || return $?; }; torpor_status && :""#;
/// The first wait for a shell that was interrupted, and how many there are. Each is twice the last.
const INTERRUPTS: (Duration, u32) = (Duration::from_millis(100), 7);

#[derive(Default)]
pub struct Sessions(Mutex<BTreeMap<String, Arc<Session>>>);

struct Session {
    family: Family,
    account: Account,
    exited: Shared<oneshot::Receiver<i32>>,
    /// Commands wait for it in the order that they came.
    line: tokio::sync::Mutex<Line>,
}

/// To the shell and back.
struct Line {
    commands: pipe::Sender,
    reports: FramedRead<pipe::Receiver, AnyDelimiterCodec>,
    is_set_up: bool,
    /// The sandbox in which the shell's generator was last seeded.
    seeded_in: Option<String>,
}

/// A command that has yet to run.
pub struct Turn {
    session: Arc<Session>,
    script: String,
    has_input: bool,
    deadline: Option<Instant>,
    opened: bool,
}

impl Sessions {
    pub fn list(&self) -> Vec<SessionInfo> {
        let all = lock(&self.0);
        let open = all.iter().filter(|(_, session)| !session.has_ended());
        Vec::from_iter(open.map(|(name, session)| SessionInfo {
            name: name.clone(),
            pid: session.family.pid(),
            user: session.account.name.clone(),
            is_busy: session.line.try_lock().is_err(),
        }))
    }

    /// With its jobs.
    pub fn end(&self, name: &str) -> io::Result<()> {
        let session = lock(&self.0).remove(name).filter(|session| !session.has_ended());
        let missing = || refuse(Refusal::NoProcess, format!("the sandbox has no session {name:?}"));
        session.ok_or_else(missing).map(|session| session.family.kill())
    }

    pub fn queue(&self, server: &Server, exec: Exec, asked: InSession) -> io::Result<Turn> {
        let mut all = lock(&self.0);
        all.retain(|_, session| !session.has_ended());
        let (mut script, opened) = (String::new(), !all.contains_key(&asked.name));
        let session = match all.get(&asked.name) {
            Some(session) => session.adjust(server, &asked, &mut script).map(|()| session.clone())?,
            None if all.len() >= MOST_SESSIONS => {
                let message =
                    format!("the sandbox has {MOST_SESSIONS} sessions, which is the limit; end one");
                return Err(refuse(Refusal::Limit, message));
            }
            None => all.entry(asked.name).or_insert(Session::open(server, &exec)?.into()).clone(),
        };
        let deadline = exec.timeout.map(|timeout| Instant::now() + timeout);
        Ok(Turn { session, script: script + &exec.command, has_input: exec.stdin, deadline, opened })
    }
}

impl Session {
    fn open(server: &Server, exec: &Exec) -> io::Result<Self> {
        let Shell { family, account, stdin, outputs, exited } = Shell::start(server, exec, Streams::Session)?;
        // Each command has a cgroup of its own.
        let family = Family { cgroup: None, ..family };
        let lines = AnyDelimiterCodec::new_with_max_length(b"\n".into(), Vec::new(), 1 << 16);
        let line = Line {
            commands: relay::writer(stdin.ok_or(io::ErrorKind::BrokenPipe)?)?,
            reports: FramedRead::new(relay::reader(outputs.0)?, lines),
            is_set_up: false,
            seeded_in: lock(&server.sandbox).clone(),
        };
        Ok(Self { family, account, exited: exited.shared(), line: line.into() })
    }

    fn has_ended(&self) -> bool {
        self.exited.clone().now_or_never().is_some()
    }

    /// Adds the `cd` and the `export`s that a request stands for.
    fn adjust(&self, server: &Server, asked: &InSession, script: &mut String) -> io::Result<()> {
        if let Some(user) = &asked.user {
            let (wanted, own) = (Accounts::read().find(server, Some(user))?, &self.account);
            if (wanted.uid, wanted.gid) != (own.uid, own.gid) {
                return Err(invalid(format!(
                    "the session {:?} runs as {}; name another",
                    asked.name, own.name
                )));
            }
        }
        if asked.cwd.is_some() {
            let dir = shell::directory(&self.account, asked.cwd.as_deref())?;
            let _ = write!(script, "command cd {} || return; ", quote(&dir.to_string_lossy())?);
        }
        for (name, value) in &asked.env {
            if !shell::is_identifier(name) {
                return Err(invalid(format!("a shell that is open cannot be given the variable {name:?}")));
            }
            let _ = write!(script, "export {name}={}; ", quote(value)?);
        }
        Ok(())
    }

    /// Ends the command, and waits until the shell is back at its prompt. One that does not come is killed.
    async fn interrupt(&self, line: &mut Line, command: &Family) {
        for round in 0..INTERRUPTS.1 {
            let _ = kill(self.family.leader, SIGURG);
            command.kill();
            // An interrupt may make the shell drop the input that it has read.
            let token = Id::random();
            let text = format!("\n{}\n", report(&token));
            if timeout(INTERRUPTS.0 * (1 << round), line.ask(&text, &token)).await.is_ok() {
                return;
            }
        }
        self.family.kill();
        std::future::pending().await
    }
}

impl Line {
    /// Sends text that holds a [`report`], and gives the status in that. Never returns if the shell has gone.
    async fn ask(&mut self, text: &str, token: &Id) -> i32 {
        let _ = self.commands.write_all(text.as_bytes()).await;
        self.hear(token).await
    }

    async fn hear(&mut self, token: &Id) -> i32 {
        // A profile or a trap may print too. After an overlong line the stream has a gap, and goes on.
        let mut has_erred = false;
        loop {
            match self.reports.next().await {
                Some(Ok(text)) => {
                    let status = String::from_utf8_lossy(&text)
                        .split_once(token.as_str())
                        .map(|(_, rest)| rest.trim().parse());
                    if let Some(Ok(status)) = status {
                        return status;
                    }
                }
                Some(Err(_)) => has_erred = true,
                None if std::mem::take(&mut has_erred) => {}
                None => std::future::pending().await,
            }
        }
    }
}

/// Prints the token and `$?`, and leaves `$?` as it was.
fn report(token: &Id) -> String {
    format!(
        r#"\eval "\command echo {token} $?; torpor_status() {{ return $?; }}; {}; torpor_status && :""#,
        TRAP.replace('$', r"\$")
    )
}

fn quote(text: &str) -> io::Result<String> {
    shlex::try_quote(text).map(Into::into).map_err(io::Error::other)
}

impl Turn {
    pub fn pid(&self) -> u32 {
        self.session.family.pid()
    }

    pub async fn run(self, server: Arc<Server>, controls: Controls) -> io::Result<Exit> {
        let Controls { mut log, input, mut signals } = controls;
        let mut line = tokio::select! {
            biased;
            line = self.session.line.lock() => line,
            exit = self.cut_short(&mut signals, None) => return Ok(exit),
        };
        if !self.opened && self.session.has_ended() {
            return Err(io::Error::other("the session ended before this command's turn"));
        }
        let owns_machine = server.platform.owns_machine();
        // /dev is in RAM, so a full disk stops no command.
        let parent = if owns_machine { "/dev".into() } else { std::env::temp_dir() };
        let dir = tempfile::Builder::new().prefix(".torpor").tempdir_in(parent)?;
        let [(_, held), stdout, stderr] = self.lay_out(dir.path())?;
        let input_inode = Some(nix::sys::stat::fstat(&held)?.st_ino);
        let family =
            self.session.family.branch(owns_machine.then(|| server.cgroups.claim()).flatten(), input_inode);

        let (ended, exited) = oneshot::channel();
        let (begun, over, shown) = (Id::random(), Id::random(), quote(&dir.path().to_string_lossy())?);
        let stdin = if self.has_input { format!("{shown}/in") } else { "/dev/null".into() };
        let mut opening = if line.is_set_up { String::new() } else { format!("{PREAMBLE}{OPENING}\n") };
        let sandbox = lock(&server.sandbox).clone();
        if line.seeded_in != sandbox {
            // Copies of one shell would all give the same numbers. This leaves `$?` as it was.
            let seed = u32::from_ne_bytes(random());
            let _ = writeln!(
                opening,
                r#"\eval "RANDOM={seed}; torpor_status() {{ return $?; }}; torpor_status && :""#
            );
        }
        (line.is_set_up, line.seeded_in) = (true, sandbox);
        let text = format!(
            "{opening}{{ {}; \\. {shown}/command >{shown}/out 2>{shown}/err; }} <{stdin}; {RESET}\n{}\n",
            report(&begun),
            report(&over)
        );
        let converse = async {
            let finished = async {
                line.ask(&text, &begun).await;
                tokio::select! {
                    status = line.hear(&over) => Exit::with(status),
                    never = feed(input, Some(held)) => match never {},
                }
            };
            let exit = tokio::select! {
                exit = finished => return exit,
                exit = self.cut_short(&mut signals, Some(&family)) => exit,
            };
            self.session.interrupt(&mut line, &family).await;
            exit
        };
        let drive = async {
            let exit = tokio::select! {
                exit = converse => exit,
                code = self.session.exited.clone() => Exit { session_ended: true, ..Exit::with(code.unwrap_or(KILLED)) },
            };
            drop((stdout.1, stderr.1));
            let _ = ended.send(exit.exit_code);
            exit
        };
        let relay =
            Relay { family: &family, timeout: None, heartbeat: false, linger: Duration::ZERO, owns_machine };
        let (relayed, exit) = tokio::join!(relay.run((stdout.0, Some(stderr.0)), exited, &mut log), drive);
        Ok(Exit {
            timed_out: exit.timed_out,
            session_ended: exit.session_ended,
            session_opened: self.opened,
            ..relayed?
        })
    }

    /// Gives both ends of each FIFO. While the agent holds them, the shell opens them at once.
    fn lay_out(&self, dir: &Path) -> io::Result<[(OwnedFd, OwnedFd); 3]> {
        let give = |name: &str| chown(dir.join(name), Some(self.session.account.uid), None);
        std::fs::write(dir.join("command"), &self.script)?;
        ["", "command"].into_iter().try_for_each(give)?;
        let fifo = |name| {
            mkfifo(&dir.join(name), Mode::S_IRUSR | Mode::S_IWUSR)?;
            give(name)?;
            let open = |write: bool| {
                File::options().read(!write).write(write).custom_flags(libc::O_NONBLOCK).open(dir.join(name))
            };
            io::Result::Ok((open(false)?.into(), open(true)?.into()))
        };
        Ok([fifo("in")?, fifo("out")?, fifo("err")?])
    }

    /// Waits for the timeout, or a signal that ends the command. Any other is passed on to it.
    async fn cut_short(
        &self,
        signals: &mut mpsc::UnboundedReceiver<Signal>,
        command: Option<&Family>,
    ) -> Exit {
        loop {
            tokio::select! {
                () = sleep_until(self.deadline.unwrap_or_else(Instant::now)), if self.deadline.is_some() => {
                    return Exit::TIMED_OUT;
                }
                signal = signals.recv() => match (signal.unwrap_or(SIGKILL), command) {
                    (signal @ (SIGKILL | SIGINT), _) | (signal, None) => return Exit::with(128 + signal as i32),
                    (signal, Some(command)) => command.signal(signal),
                },
            }
        }
    }
}
