//! The guest's side of the protocol. It runs as PID 1, on a CAPE node or in the stand-in.

mod accounts;
mod children;
mod clock;
mod family;
mod files;
mod flush;
mod forward;
mod gateway;
mod load;
mod log;
mod mounts;
mod pack;
mod process;
mod relay;
mod shell;
mod sockets;
mod spool;
mod survey;
mod unpack;
mod watch;
mod write;

use std::{
    io,
    path::PathBuf,
    sync::{Arc, Mutex},
};

use futures_util::{SinkExt, StreamExt};
use nix::errno::Errno;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::codec::{FramedRead, FramedWrite};
use torpor_common::{errnos, in_full, lock, on_own_thread};
use torpor_protocol::{
    Abilities, Codec, Env, Findings, Frame, Hello, Operation, Refusal, Reply, Request, Savings, VERSION, Work,
};

pub use self::family::COMMAND_CGROUPS;

/// What differs between the places where the agent runs.
pub trait Platform: Send + Sync + 'static {
    /// Takes in a handshake, and gives the nonce of the one before.
    fn greet(&self, hello: Hello) -> io::Result<Option<String>>;

    fn savings(&self) -> Option<Savings> {
        None
    }

    /// Writes all files out to the disk, and keeps writers waiting until `then` has returned. This blocks.
    fn flush(&self, then: Box<dyn FnOnce(io::Result<()>)>) {
        then(Ok(()));
    }

    /// Whether the agent is PID 1, and so may use the machine's sessions, groups and cgroups as it likes.
    fn owns_machine(&self) -> bool {
        false
    }

    /// Stands for every user's home directory, where the accounts' own should not be used.
    fn home(&self) -> Option<PathBuf> {
        None
    }

    /// Called before each command. Gives variables for it, which the request may override.
    fn before_command(&self) -> io::Result<Env> {
        Ok(Env::new())
    }
}

pub struct Server {
    platform: Box<dyn Platform>,
    children: Arc<children::Children>,
    cgroups: family::Cgroups,
    image_env: Mutex<Env>,
    processes: process::Processes,
    watchers: watch::Watchers,
    gauge: load::Gauge,
    flushes: flush::Flushes,
    mounts: mounts::Mounts,
    surveyor: survey::Surveyor,
    gateway: tokio::sync::OnceCell<Arc<gateway::Gateway>>,
    /// The id of the sandbox, as of the last handshake that gave one.
    sandbox: Mutex<Option<String>>,
    runtime: tokio::runtime::Handle,
}

type Incoming = FramedRead<Box<dyn AsyncRead + Send + Unpin>, Codec<Request>>;
type Outgoing = FramedWrite<Box<dyn AsyncWrite + Send + Unpin>, Codec<Request>>;

impl Server {
    /// From here on the server reaps every child of this process.
    pub fn start(platform: impl Platform) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            platform: Box::new(platform),
            children: children::Children::reap()?,
            cgroups: family::Cgroups::default(),
            image_env: Mutex::default(),
            processes: process::Processes::default(),
            watchers: watch::Watchers::default(),
            gauge: load::Gauge::default(),
            flushes: flush::Flushes::default(),
            mounts: mounts::Mounts::default(),
            surveyor: survey::Surveyor::default(),
            gateway: tokio::sync::OnceCell::new(),
            sandbox: Mutex::default(),
            runtime: tokio::runtime::Handle::current(),
        }))
    }

    /// Serves one connection to its end.
    ///
    /// Handshakes, flushes and the mounts' calls are handled on the caller's thread, and all else on the one that started
    /// the server. That one may be waiting for a mounted file, or for a frozen disk that a handshake must thaw.
    pub async fn serve(self: Arc<Self>, stream: impl AsyncRead + AsyncWrite + Send + 'static) {
        let (from, to) = tokio::io::split(stream);
        let mut incoming: Incoming = FramedRead::new(Box::new(from), Codec::default());
        let outgoing: Outgoing = FramedWrite::new(Box::new(to), Codec::default());
        let operation = match incoming.next().await {
            Some(Ok(Frame::Message(Request { operation, .. }))) => Some(operation),
            _ => None,
        };
        let is_urgent =
            matches!(operation, Some(Operation::Hello(_) | Operation::Flush | Operation::AnswerCalls));
        let is_limited = matches!(&operation, Some(Operation::File(request)) if request.is_limited);
        let (runtime, work) = (self.runtime.clone(), self.finish(operation, incoming, outgoing));
        if is_urgent {
            work.await;
        } else if is_limited {
            // It gives up the agent's rights for good, so it gets a thread, and a runtime whose threads end with it.
            let run = || tokio::runtime::Builder::new_current_thread().build().map(|own| own.block_on(work));
            drop(runtime.spawn_blocking(|| on_own_thread(run)).await);
        } else {
            drop(runtime.spawn(work).await);
        }
    }

    async fn finish(
        self: Arc<Self>,
        operation: Option<Operation>,
        mut incoming: Incoming,
        mut outgoing: Outgoing,
    ) {
        let last = self.answer(operation, &mut incoming, &mut outgoing).await.unwrap_or_else(|error| {
            let named =
                error.get_ref().and_then(|inner| inner.downcast_ref()).map(|Refused(reason, _)| *reason);
            let reason = named.unwrap_or(match error.kind() {
                io::ErrorKind::NotFound => Refusal::NotFound,
                io::ErrorKind::AlreadyExists => Refusal::Exists,
                io::ErrorKind::Unsupported => Refusal::Unsupported,
                io::ErrorKind::StorageFull if self.platform.owns_machine() => Refusal::NoSpace,
                io::ErrorKind::ConnectionRefused | io::ErrorKind::ConnectionReset => Refusal::Unreachable,
                _ => Refusal::Invalid,
            });
            let errno = errnos(&error).next().map(|errno| errno as i32);
            Reply::Refused { reason, message: in_full(error), errno }
        });
        if outgoing.send(Frame::Message(last)).await.is_ok() {
            // Closing on unread input would reset the connection, and could lose that reply.
            while let Some(Ok(_)) = incoming.next().await {}
        }
    }

    async fn greet(self: &Arc<Self>, hello: Hello) -> io::Result<Reply> {
        self.flushes.release();
        clock::add_sleep(hello.slept, &hello.nonce);
        hello.sandbox.iter().for_each(|id| *lock(&self.sandbox) = Some(id.clone()));
        let gateway = self.gateway.get();
        // Connections that it made over a network device end when it goes over to the gateway.
        let may_have_peers = hello.network || hello.gateway.is_some() && gateway.is_none();
        let has_calls = gateway.is_some_and(|gateway| gateway.has_calls());
        let setup = hello.gateway.clone().filter(|setup| gateway.is_none_or(|open| !open.is_prepared(setup)));
        // This reseeds the generator, which must come before any key is made.
        let nonce = self.platform.greet(hello.clone())?;
        match hello.ends_tethers {
            true if hello.spares_callers && has_calls => self.processes.detach_tethered(),
            true => self.processes.end_tethered(),
            false => {}
        }
        if let Some(setup) = setup {
            self.runtime.spawn(gateway::Gateway::prepare(self.clone(), setup)).await??;
        }
        if may_have_peers && self.platform.owns_machine() && self.surveyor.ask_for_probes() {
            let server = self.clone();
            self.runtime.spawn(async move { server.surveyor.probe().await });
        }
        Ok(Reply::Welcome {
            version: VERSION,
            nonce,
            abilities: Abilities::current(),
            savings: self.platform.savings(),
        })
    }

    async fn answer(
        self: &Arc<Self>,
        operation: Option<Operation>,
        incoming: &mut Incoming,
        outgoing: &mut Outgoing,
    ) -> io::Result<Reply> {
        let Some(operation) = operation else {
            let message =
                format!("this template's guest agent (protocol {VERSION}) cannot do that; rebuild it");
            return Err(io::Error::new(io::ErrorKind::Unsupported, message));
        };
        match operation {
            Operation::Hello(hello) => self.greet(hello).await,
            Operation::Flush => flush::run(self, incoming, outgoing).await.map(|()| Reply::Done),
            Operation::Exec(_) => Err(io::ErrorKind::Unsupported.into()),
            Operation::File(request) => {
                files::carry_out(self, request, incoming, outgoing).await.map(|()| Reply::Done)
            }
            Operation::SetImageEnv(env) => {
                *lock(&self.image_env) = env;
                Ok(Reply::Done)
            }
            Operation::Process(request) => self.processes.answer(self, request, incoming, outgoing).await,
            Operation::Watch(id, action) => self.watchers.answer(self, id, action).await,
            Operation::Survey(survey) => {
                let leaders = (!self.platform.owns_machine()).then(|| self.processes.leaders());
                let findings =
                    self.surveyor.answer(survey, leaders, self.gateway.get().map(Arc::as_ref)).await?;
                let work = findings.work.or(self.mounts.line.is_busy().then_some(Work::Disk));
                Ok(Reply::Findings(Findings { work, ..findings }))
            }
            Operation::Attach(attach) => {
                let gateway = self.gateway.get().ok_or(io::ErrorKind::NotConnected)?;
                gateway.attach(attach, incoming, outgoing).await.map(|()| Reply::Done)
            }
            Operation::Settle | Operation::Mount(_) if !self.platform.owns_machine() => {
                Err(io::ErrorKind::Unsupported.into())
            }
            Operation::Mount(wanted) => {
                let server = self.clone();
                crate::blocking(move || server.mounts.set(wanted)).await.map(|()| Reply::Done)
            }
            Operation::AnswerCalls => self.mounts.line.carry(incoming, outgoing).await.map(|()| Reply::Done),
            Operation::Settle => {
                // This spares the first process, which is the agent. It fails if there is no other.
                let _ = nix::sys::signal::kill(nix::unistd::Pid::from_raw(-1), nix::sys::signal::SIGKILL);
                let emptied = crate::blocking(|| {
                    nix::unistd::sync();
                    fs_err::write("/proc/sys/vm/drop_caches", "3")
                });
                emptied.await.map(|()| Reply::Done)
            }
            Operation::Load => self.gauge.read().map(Reply::Load),
            Operation::Forward { port } => forward::run(port, incoming, outgoing).await.map(|()| Reply::Done),
        }
    }
}

/// What a guest's own host name stands for.
pub const OWN_ADDRESS: std::net::Ipv4Addr = std::net::Ipv4Addr::new(127, 0, 1, 1);

fn invalid(message: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, message)
}

/// A failure as the system would report it, with words that name its subject.
fn failure(errno: Errno, message: String) -> io::Error {
    let cause = io::Error::from(errno);
    io::Error::new(cause.kind(), anyhow::Error::from(cause).context(message))
}

/// A refusal that no kind of I/O error stands for.
#[derive(Debug, thiserror::Error)]
#[error("{1}")]
struct Refused(Refusal, String);

fn refuse(reason: Refusal, message: String) -> io::Error {
    io::Error::other(Refused(reason, message))
}
