//! Shells that stay, and run one command after another. An interactive bash on a terminal is the model.

mod dialogue;
mod streams;
mod turn;

use std::{
    collections::BTreeMap,
    fmt::Write,
    io,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::{FutureExt, future::Shared};
use nix::sys::signal::SIGHUP;
use tokio::{sync::oneshot, time::timeout};
use torpor_common::lock;
use torpor_protocol::{Exec, InSession, Refusal, SessionInfo};

use self::{
    dialogue::{Dialogue, quote},
    streams::Fifos,
    turn::Turn,
};
use super::PATIENCE;
use crate::server::{
    Server,
    accounts::{Account, Accounts},
    clock::Deadline,
    family::Family,
    invalid, refuse,
    shell::{self, Shell, Streams},
};

const MOST_SESSIONS: usize = 64;
/// How long a shell has for its traps after a hang-up, before it is killed.
const LAST_WORDS: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Sessions(Mutex<BTreeMap<String, Arc<Session>>>);

struct Session {
    family: Family,
    account: Account,
    exited: Shared<oneshot::Receiver<i32>>,
    /// Commands wait for it in the order that they came.
    line: tokio::sync::Mutex<(Dialogue, Fifos)>,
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

    /// Hangs up, as closing a terminal does. The shell passes that on to the jobs that it has not disowned.
    pub async fn end(&self, name: &str) -> io::Result<()> {
        let session = lock(&self.0).remove(name).filter(|session| !session.has_ended());
        let session = session
            .ok_or_else(|| refuse(Refusal::NoProcess, format!("the sandbox has no session {name:?}")))?;
        session.family.signal(SIGHUP);
        let ending = tokio::spawn(async move {
            if timeout(LAST_WORDS, session.exited.clone()).await.is_err() {
                session.family.kill();
            }
        });
        let _ = timeout(PATIENCE, ending).await;
        Ok(())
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
        let deadline = exec.timeout.map(Deadline::after);
        Ok(Turn { session, script: script + &exec.command, has_input: exec.stdin, deadline, opened })
    }
}

impl Session {
    fn open(server: &Server, exec: &Exec) -> io::Result<Self> {
        let Shell { family, account, stdin, outputs, exited } = Shell::start(server, exec, Streams::Session)?;
        // Each command has a cgroup of its own.
        let family = Family { cgroup: None, ..family };
        let fifos = Fifos::new(server.platform.owns_machine(), account.uid)?;
        let commands = stdin.ok_or(io::ErrorKind::BrokenPipe)?;
        let dialogue = Dialogue::new(commands, outputs.0, fifos.dir(), lock(&server.sandbox).clone())?;
        Ok(Self { family, account, exited: exited.shared(), line: (dialogue, fifos).into() })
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
}
