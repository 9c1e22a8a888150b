//! Running commands. Each is a process that outlives its connections, and so lives through a pause.

mod session;

use std::{
    collections::VecDeque,
    io,
    os::fd::OwnedFd,
    sync::{Arc, Mutex},
    time::Duration,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use futures_util::FutureExt;
use nix::sys::signal::{SIGKILL, Signal};
use tokio::{
    io::AsyncWriteExt,
    sync::mpsc,
    time::{sleep, timeout},
};
use torpor_common::lock;
use torpor_protocol::{Exit, Frame, ProcessAction, ProcessInfo, ProcessRequest, Refusal, Reply, Start};

use self::session::Sessions;
use super::{
    Incoming, Outgoing, Server, invalid,
    log::Log,
    refuse,
    relay::{self, KILLED, Relay},
    shell::{self, Shell, Streams},
};

/// These three limits leave out tethered processes, whose number the host limits.
const MOST_RUNNING: usize = 256;
const MOST_ENDED: usize = 64;
/// Of the output of processes that have ended, besides the last one's.
const MOST_ENDED_BYTES: u64 = 256 << 20;
/// As on E2B, whose SDKs may connect to a command after its first reader has had its status.
const E2B_MEMORY: Duration = Duration::from_secs(30);
/// Of a command, in a listing.
const SHOWN_BYTES: usize = 1000;
/// Pieces of input that may wait for the process to read.
const QUEUED_INPUT: usize = 16;
/// For room for input, and for a kill to take effect. The host is waiting for a reply.
const PATIENCE: Duration = Duration::from_secs(1);
const LINGER: Duration = Duration::from_secs(1);
const END_OF_FILE: u8 = 4;

#[derive(Default)]
pub struct Processes {
    /// Oldest first.
    all: Mutex<Vec<Arc<Process>>>,
    sessions: Sessions,
}

struct Process {
    /// As it was at the start.
    info: ProcessInfo,
    is_awaited: bool,
    is_tethered: bool,
    log: Log,
    input: Mutex<Input>,
    signals: mpsc::UnboundedSender<Signal>,
    terminal: Mutex<Option<OwnedFd>>,
}

struct Input {
    queue: Option<mpsc::Sender<Vec<u8>>>,
    last_tokens: VecDeque<String>,
}

/// What the task that runs a process has of it.
struct Controls {
    log: Log,
    input: mpsc::Receiver<Vec<u8>>,
    signals: mpsc::UnboundedReceiver<Signal>,
}

impl Processes {
    pub async fn answer(
        &self,
        server: &Arc<Server>,
        request: ProcessRequest,
        incoming: &mut Incoming,
        outgoing: &mut Outgoing,
    ) -> io::Result<Reply> {
        let (process, action) = match request {
            ProcessRequest::Start(start) => {
                return Ok(Reply::Process(self.start(server, *start)?.describe()));
            }
            ProcessRequest::List => {
                let all = lock(&self.all);
                let listed = all.iter().filter(|process| !(process.is_awaited && process.has_ended()));
                return Ok(Reply::Processes(listed.map(|process| process.describe()).collect()));
            }
            ProcessRequest::Sessions => return Ok(Reply::Sessions(self.sessions.list())),
            ProcessRequest::EndSession(name) => return self.sessions.end(&name).await.map(|()| Reply::Done),
            ProcessRequest::Act(name, action) => (self.find(&name)?, action),
        };
        match action {
            ProcessAction::Describe => return Ok(Reply::Process(process.describe())),
            ProcessAction::Read { offset, follow, is_owner } => {
                if process
                    .log
                    .read(process.describe(), (offset, follow, is_owner), incoming, outgoing)
                    .await?
                    && process.is_awaited
                    && is_owner == process.is_tethered
                {
                    if process.info.label.is_none() || process.is_tethered {
                        self.forget(&process.info.id);
                    } else {
                        let (server, id) = (server.clone(), process.info.id.clone());
                        tokio::spawn(sleep(E2B_MEMORY).map(move |()| server.processes.forget(&id)));
                    }
                }
            }
            ProcessAction::Input { token, base64, close } => {
                let bytes = BASE64_STANDARD.decode(base64).map_err(io::Error::other)?;
                return process.take_input(token, bytes, close).await;
            }
            ProcessAction::Signal(number) => process.signal(number.try_into()?).await?,
            ProcessAction::Resize(size) => match &*lock(&process.terminal) {
                Some(terminal) => shell::resize(terminal, size)?,
                None => return Err(process.lacks("a terminal")),
            },
            ProcessAction::Remove => {
                process.log.disown();
                let _ = process.signal(SIGKILL).await;
                self.forget(&process.info.id);
            }
        }
        Ok(Reply::Done)
    }

    /// Kills and forgets every tethered process.
    pub fn end_tethered(&self) {
        for process in lock(&self.all).extract_if(.., |process| process.is_tethered) {
            process.log.disown();
            let _ = process.signals.send(SIGKILL);
        }
    }

    /// Makes every tethered process a detached one. Each gets a new id, so its old client cannot end it.
    pub fn detach_tethered(&self) {
        for process in lock(&self.all).iter_mut().filter(|process| process.is_tethered) {
            process.log.disown();
            let info = ProcessInfo { id: hex::encode(torpor_common::random::<8>()), ..process.info.clone() };
            let input = Input { queue: lock(&process.input).queue.take(), last_tokens: VecDeque::new() };
            let (log, signals) = (process.log.clone(), process.signals.clone());
            let (input, terminal) = (input.into(), Mutex::default());
            *process = Arc::new(Process {
                info,
                is_awaited: false,
                is_tethered: false,
                log,
                input,
                signals,
                terminal,
            });
        }
    }

    /// The pids of its sessions' shells, and of the commands that it remembers.
    pub fn leaders(&self) -> Vec<i32> {
        let shells = self.sessions.list().into_iter().map(|session| session.pid);
        shells.chain(lock(&self.all).iter().map(|process| process.info.pid)).map(u32::cast_signed).collect()
    }

    fn forget(&self, id: &str) {
        lock(&self.all).retain(|process| process.info.id != id);
    }

    /// A session's commands all have its shell's pid, so only an id names one.
    fn find(&self, name: &str) -> io::Result<Arc<Process>> {
        let is_it =
            |info: &ProcessInfo| info.id == name || info.session.is_none() && name.parse() == Ok(info.pid);
        let found = lock(&self.all).iter().rfind(|process| is_it(&process.info)).cloned();
        found.ok_or_else(|| refuse(Refusal::NoProcess, format!("the sandbox has no process {name:.40?}")))
    }

    fn start(&self, server: &Arc<Server>, start: Start) -> io::Result<Arc<Process>> {
        if let Ok(started) = self.find(&start.id) {
            return Ok(started);
        }
        let counts = |process: &&Arc<Process>| !process.is_tethered && !process.has_ended();
        if !start.is_tethered && lock(&self.all).iter().filter(counts).count() >= MOST_RUNNING {
            let message =
                format!("the sandbox has {MOST_RUNNING} processes running, which is the limit; end one");
            return Err(refuse(Refusal::Limit, message));
        }
        let Start { id, exec, terminal: size, session, is_awaited, is_tethered, label } = start;
        let ((queue, input), (signaller, signals)) = (mpsc::channel(QUEUED_INPUT), mpsc::unbounded_channel());
        let (log, queue) = (
            Log::new((!is_tethered).then(|| server.platform.home().unwrap_or("/".into()))),
            (exec.stdin || size.is_some()).then_some(queue),
        );
        let controls = Controls { log: log.clone(), input, signals };
        let command = exec.command[..exec.command.floor_char_boundary(SHOWN_BYTES)].into();
        let (name, mut terminal) = (session.as_ref().map(|session| session.name.clone()), None);
        let (pid, running) = match session {
            Some(asked) => {
                let turn = self.sessions.queue(server, exec, asked)?;
                (turn.pid(), tokio::spawn(turn.run(server.clone(), controls)))
            }
            None => {
                let shell = Shell::start(server, &exec, size.map_or(Streams::Pipes, Streams::Terminal))?;
                terminal = size.and_then(|_| shell.outputs.0.try_clone().ok());
                let owns_machine = server.platform.owns_machine();
                let linger = if is_tethered { Duration::ZERO } else { LINGER };
                (shell.family.pid(), tokio::spawn(run(shell, exec.timeout, linger, owns_machine, controls)))
            }
        };
        let (output_start, output_end, exit) = log.summary();
        let process = Arc::new(Process {
            info: ProcessInfo {
                id,
                pid,
                command,
                session: name,
                terminal: size.is_some(),
                label,
                output_start,
                output_end,
                exit,
            },
            is_awaited,
            is_tethered,
            log,
            input: Input { queue, last_tokens: VecDeque::new() }.into(),
            signals: signaller,
            terminal: terminal.into(),
        });
        drop(is_awaited.then(|| process.log.mark(0, is_tethered)));
        lock(&self.all).push(process.clone());
        let (server, own) = (server.clone(), process.clone());
        tokio::spawn(async move {
            server.processes.finish(&own, running.await.unwrap_or_else(|bug| Err(bug.into()))).await
        });
        Ok(process)
    }

    async fn finish(&self, process: &Arc<Process>, outcome: io::Result<Exit>) {
        if let Err(error) = &outcome {
            process.log.put(Frame::Stderr(format!("torpor: {error}\n").into())).await;
        }
        lock(&process.terminal).take();
        let mut all = lock(&self.all);
        loop {
            let ended = Vec::from_iter(all.iter().filter(|other| !other.is_tethered && other.has_ended()));
            let bytes: u64 =
                ended.iter().map(|other| other.log.summary()).map(|(start, end, _)| end - start).sum();
            // Those that were started to be read at once go first.
            let oldest =
                ended.iter().min_by_key(|other| !other.is_awaited).map(|other| other.info.id.clone());
            match oldest.filter(|_| ended.len() >= MOST_ENDED || bytes > MOST_ENDED_BYTES) {
                Some(id) => all.retain(|other| other.info.id != id),
                None => break,
            }
        }
        process.log.finish(outcome.unwrap_or(Exit::with(125)));
    }
}

impl Process {
    fn describe(&self) -> ProcessInfo {
        let (output_start, output_end, exit) = self.log.summary();
        ProcessInfo { output_start, output_end, exit, ..self.info.clone() }
    }

    fn has_ended(&self) -> bool {
        self.log.summary().2.is_some()
    }

    fn ended(&self) -> io::Error {
        refuse(Refusal::NoProcess, format!("the process {} has ended", self.info.id))
    }

    fn lacks(&self, what: &str) -> io::Error {
        if self.has_ended() {
            self.ended()
        } else {
            invalid(format!("the process {} does not have {what}", self.info.id))
        }
    }

    async fn signal(&self, signal: Signal) -> io::Result<()> {
        self.signals.send(signal).map_err(|_| self.ended())?;
        if signal == SIGKILL {
            let _ = timeout(PATIENCE, self.log.finished()).await;
        }
        Ok(())
    }

    async fn take_input(&self, token: String, mut bytes: Vec<u8>, close: bool) -> io::Result<Reply> {
        let queue = lock(&self.input).queue.clone();
        let room = async { queue?.reserve_owned().await.ok() };
        let room = timeout(PATIENCE, room).await;
        let mut input = lock(&self.input);
        if input.last_tokens.contains(&token) {
            return Ok(Reply::Done);
        }
        let Ok(room) = room else { return Ok(Reply::Alive) };
        bytes.extend((close && self.info.terminal).then_some(END_OF_FILE));
        room.ok_or_else(|| self.lacks("its input open"))?.send(bytes);
        input.queue.take_if(|_| close && !self.info.terminal);
        input.last_tokens.truncate(4 * QUEUED_INPUT);
        input.last_tokens.push_front(token);
        Ok(Reply::Done)
    }
}

async fn run(
    shell: Shell,
    timeout: Option<Duration>,
    linger: Duration,
    owns_machine: bool,
    controls: Controls,
) -> io::Result<Exit> {
    let (Shell { family, stdin, outputs, exited, .. }, Controls { log, input, mut signals }) =
        (shell, controls);
    let relay = Relay { family: &family, timeout, linger, owns_machine };
    let obey = async {
        while let Some(signal) = signals.recv().await {
            family.signal(signal);
        }
        Ok(Exit::with(KILLED))
    };
    let outcome = tokio::select! {
        outcome = relay.run(outputs, exited, &log) => outcome,
        outcome = obey => outcome,
        never = feed(input, stdin) => match never {},
    };
    outcome.inspect_err(|_| family.kill())
}

async fn feed(mut input: mpsc::Receiver<Vec<u8>>, stdin: Option<OwnedFd>) -> std::convert::Infallible {
    if let Some(Ok(mut stdin)) = stdin.map(relay::writer) {
        while let Some(bytes) = input.recv().await
            && stdin.write_all(&bytes).await.is_ok()
        {}
    }
    drop(input);
    std::future::pending().await
}
