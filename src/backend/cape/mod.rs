//! A sandbox as one long-lived request to CAPE, a lease-based GPU pool.
//!
//! ```text
//!  intent ──▶ meta directory ──▶ `cape run` ──▶ id ──▶ marker ──▶ answer ──▶ running
//!     ╰─────────────┴────────────────┴───────────┴───────┴──────────┴──────────╯
//!                                    ▼ a failure, a kill, a crash, or the lease's end
//!                       harvest the id ──▶ cancel, until confirmed ──▶ released
//!                              ╰── there is none ──▶ listed with its session key, until killed
//! ```
//!
//! No verb lists requests, so one whose id is lost cannot be found again. The sandbox therefore stays
//! on disk and in the list for as long as its request may be live.

mod check;
mod cli;
mod order;
mod ports;
mod process;
mod record;
mod request;
mod settings;
mod token;
mod workload;

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
use async_trait::async_trait;
use tokio::{sync::watch, task::JoinHandle, time::timeout};
use tokio_util::{
    sync::CancellationToken,
    task::{AbortOnDropHandle, TaskTracker},
};
use torpor_protocol::{Abilities, Env, Secret};
use torpor_system::{
    blocking, durable,
    entry::Entry,
    error::{Code, stopping, warn},
    fault,
    id::Id,
};

pub use self::{
    check::check,
    order::{MOST_MEMORY, MOST_UNITS, Order},
    record::RequestRecord,
    request::Standing,
    settings::{Settings, check_bindable},
    workload::PORT_VARIABLE,
};
use self::{
    ports::{Port, Ports},
    request::{Release, Request, session_key},
    settings::Account,
};
use super::{Guest, Machine, State, Status};

/// Stands where a microVM has the name of its VMM.
pub const NAME: &str = "cape";
/// How long a kill waits for a slow controller. The cancel goes on without it.
const KILL_WAIT: Duration = Duration::from_secs(10);

/// Is told each time that a sandbox's request is seen in a new state.
pub type Announce = Box<dyn Fn(&Id, &str) + Send + Sync>;

/// What all of this host's CAPE sandboxes share.
pub struct Pool {
    settings: Settings,
    guest_agent: PathBuf,
    guest_patience: Duration,
    ports: Arc<Ports>,
    stopping: CancellationToken,
    /// A daemon that is stopping waits for these.
    tasks: TaskTracker,
    announce: Announce,
}

impl Pool {
    pub fn new(
        settings: Settings,
        guest_agent: PathBuf,
        guest_patience: Duration,
        stopping: CancellationToken,
        tasks: TaskTracker,
        announce: Announce,
    ) -> Arc<Self> {
        let ports = Ports::new(settings.ports.clone());
        Arc::new(Self { settings, guest_agent, guest_patience, ports, stopping, tasks, announce })
    }

    /// Fills in what an order leaves to the settings.
    pub fn complete(&self, order: Order) -> Order {
        let (cpu_cores, memory_gib) = (self.settings.cpu, self.settings.memory_gib);
        Order {
            cpu_cores: order.cpu_cores.or(cpu_cores),
            memory_gib: order.memory_gib.or(memory_gib),
            ..order
        }
    }
}

pub struct Cape {
    request: Arc<Request>,
    state: State,
    /// Until the create.
    plan: Option<(Account, Env)>,
    /// Until the release begins.
    port: Option<Port>,
    submission: Option<JoinHandle<anyhow::Result<()>>>,
    watcher: Option<AbortOnDropHandle<String>>,
    ended: watch::Sender<Option<String>>,
    /// What is shown of a destroyed sandbox whose request may still be live.
    lingering: Option<Release>,
    /// Whether the sandbox's own record has survived a sync under its final name.
    durable: bool,
}

impl Cape {
    /// Takes a port, and touches nothing else.
    pub fn new(pool: Arc<Pool>, entry: Entry, order: Order, env: Env) -> anyhow::Result<Self> {
        let (account, port) = (pool.settings.account()?, pool.ports.take()?);
        let record = RequestRecord {
            order,
            controller_url: account.controller_url.clone(),
            port: port.number,
            meta_dir: account.meta_root.join(entry.id.as_str()),
            workspace: Path::new(&pool.settings.workspace_root).join(entry.id.as_str()),
            secret: Secret::random(),
            ..RequestRecord::default()
        };
        Ok(Self { plan: Some((account, env)), ..Self::blank(Request::new(pool, entry, record), port) })
    }

    fn blank(request: Arc<Request>, port: Port) -> Self {
        Self {
            request,
            state: State::Creating,
            plan: None,
            port: Some(port),
            submission: None,
            watcher: None,
            ended: watch::Sender::default(),
            lingering: None,
            durable: false,
        }
    }

    /// Whether a request may ever have been submitted for this entry.
    pub fn is_in(entry: &Entry) -> bool {
        RequestRecord::path(&entry.dir).exists()
    }

    /// Takes up what an earlier daemon left. If that was being created or killed, its release begins.
    pub fn load(pool: Arc<Pool>, entry: Entry) -> anyhow::Result<Self> {
        let record = match durable::load(&RequestRecord::path(&entry.dir)) {
            Ok(record) => record,
            Err(error) if !error.is_damage() => return Err(error.into()),
            Err(damage) => {
                let (damage, key) = (anyhow::Error::from(damage), session_key(&entry.id));
                let failure = format!("{damage:#}; its CAPE request has the session key {key}");
                RequestRecord { failure: Some(failure), ..RequestRecord::default() }
            }
        };
        let (unwanted, failure) = (entry.is_rubbish(), record.failure.clone());
        let port = pool.ports.impose(if record.released { 0 } else { record.port });
        let mut machine = Self::blank(Request::new(pool, entry, record), port);
        machine.state = failure.map_or(State::Unconfirmed, State::Failed);
        if unwanted || machine.state != State::Unconfirmed {
            machine.begin_release("torpor-recovery");
        }
        if unwanted {
            machine.linger(Release::Begun);
        }
        Ok(machine)
    }

    async fn start(&mut self, obstacle: &mut String) -> anyhow::Result<()> {
        let (request, (account, env)) = (self.request.clone(), self.plan.take().context("created twice")?);
        let task = self.request.pool.tasks.spawn(async move { request.submit(account, env).await });
        let submitted = self.submission.insert(task).await;
        self.submission = None;
        submitted??;
        *obstacle = "`cape status` has not answered".into();
        self.request.discover(obstacle).await?;
        Ok(fault::step("cape.found")?)
    }

    fn begin_run(&mut self) {
        let request = self.request.clone();
        self.watcher = Some(AbortOnDropHandle::new(tokio::spawn(async move { request.watch().await })));
        self.state = State::Running;
    }

    /// Only the first call does anything.
    fn begin_release(&mut self, reason: &'static str) {
        let Some(port) = self.port.take() else { return };
        let (request, submission) = (self.request.clone(), self.submission.take());
        self.watcher = None;
        request.release.send_replace(Release::Begun);
        self.request.pool.tasks.spawn(async move {
            if let Some(submission) = submission {
                let _ = submission.await;
            }
            if let Some(outcome) = request.give_back(reason).await {
                drop(port);
                request.release.send_replace(outcome);
            }
        });
    }

    fn linger(&mut self, release: Release) {
        let key = session_key(&self.request.entry.id);
        self.state = State::Remains(match &release {
            Release::Impossible => format!(
                "CAPE may hold a request whose id torpor never learnt; have the one with the session key {key} \
                 cancelled, then kill this sandbox"
            ),
            Release::Retrying(why) => format!(
                "its CAPE request (session key {key}) is not cancelled yet, and torpor keeps trying: {why}"
            ),
            _ => format!("its CAPE request (session key {key}) is being cancelled"),
        });
        self.lingering = Some(release);
    }
}

#[async_trait]
impl Machine for Cape {
    fn status(&self) -> Status {
        let serves_bundle = self.state == State::Running && self.request.record().order.bundle.is_some();
        Status {
            state: self.state.clone(),
            runtime_url: self.request.url().filter(|_| serves_bundle),
            cape: Some(self.request.standing.subscribe()),
            ..Status::default()
        }
    }

    async fn demand(&mut self) -> Option<crate::scheduler::Demand> {
        None
    }

    async fn create(&mut self) -> anyhow::Result<()> {
        let (pool, mut obstacle) = (self.request.pool.clone(), "`cape run` has not answered".to_owned());
        let limit = pool.settings.create_timeout;
        // A queue can outlast any grace that a stopping daemon gives.
        let started = pool.stopping.run_until_cancelled(timeout(limit, self.start(&mut obstacle))).await;
        let started = started.ok_or_else(stopping)?;
        started.map_err(|_| {
            let limit = humantime::format_duration(limit);
            Code::CapeFailed
                .error(format!("the sandbox was not ready within cape.create_timeout, {limit}: {obstacle}"))
        })??;
        self.begin_run();
        Ok(())
    }

    async fn confirm(&mut self) -> anyhow::Result<()> {
        let doing = Code::CapeFailed.with("cannot take the sandbox over from the last daemon");
        match self.request.confirm().await.context(doing)? {
            Some(reason) => self.fail(reason).await,
            None => self.begin_run(),
        }
        Ok(())
    }

    fn guest(&self) -> anyhow::Result<Guest> {
        let (record, url) = (self.request.record(), self.request.url().unwrap_or_default());
        if record.order.bundle.is_some() {
            return Err(Code::NotSupported.error(format!(
                "the sandbox runs a bundle, with no guest agent; use its runtime_url, {url}"
            )));
        }
        let endpoint = workload::endpoint(&record, &url, self.request.pool.guest_patience)?;
        Ok(Guest {
            endpoint,
            abilities: Abilities::current(),
            ended: self.ended.subscribe(),
            stall: Default::default(),
            sleeps_under_commands: false,
        })
    }

    async fn stopped(&mut self) -> String {
        if let Some(shown) = &self.lingering {
            let _ = self.request.release.subscribe().wait_for(|release| release != shown).await;
            return String::new();
        }
        let Some(watcher) = &mut self.watcher else { return std::future::pending().await };
        let reason = watcher.await.unwrap_or_else(|_| "torpor met a bug; see its log".into());
        self.watcher = None;
        reason
    }

    async fn fail(&mut self, reason: String) {
        // Without the record, the next daemon asks CAPE and comes to the same end.
        warn(self.request.update(|record| record.failure = Some(reason.clone())), "cannot record a failure");
        self.ended.send_replace(Some(format!("failed ({reason})")));
        self.state = State::Failed(reason);
        self.begin_release("torpor-failed");
    }

    async fn destroy(&mut self) -> anyhow::Result<()> {
        self.ended.send_replace(Some("was killed".into()));
        self.begin_release(if self.state == State::Creating {
            "torpor-create-failed"
        } else {
            "torpor-kill"
        });
        let mut release = self.request.release.subscribe();
        let _ = timeout(KILL_WAIT, release.wait_for(|release| *release != Release::Begun)).await;
        let release = release.borrow().clone();
        match (self.lingering.take(), release) {
            // Whoever kills it now has been shown the session key.
            (_, Release::Done) | (Some(Release::Impossible), _) => self.state = State::Gone,
            (_, release) => self.linger(release),
        }
        if let State::Remains(what) = &self.state { Err(Code::CapeFailed.error(what)) } else { Ok(()) }
    }

    /// The request outlives a power cut here, so the record of whose it is must too.
    async fn tidy(&mut self) -> Option<super::Tidied> {
        if !self.durable && self.state == State::Running {
            let entry = self.request.entry.clone();
            let synced = blocking(move || entry.sync()).await;
            self.durable = synced.is_ok();
            warn(synced, "cannot make the sandbox's record durable");
        }
        None
    }
}
