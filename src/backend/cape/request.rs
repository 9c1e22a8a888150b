//! One request, from its submission to its release. The sandbox's owner shares it with the tasks that
//! must finish whatever becomes of the owner's own calls.

use std::{
    io,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::Context;
use serde::{Deserialize, Serialize};
use tokio::{sync::watch, task::block_in_place, time::sleep};
use torpor_common::{files, in_full, lock};
use torpor_protocol::Env;
use torpor_system::{blocking, durable, entry::Entry, error::Code, fault, id::Id, jobs};
use utoipa::ToSchema;

use super::{
    Pool,
    cli::{Cli, Harvest, Job, RequestId, State},
    record::RequestRecord,
    settings::Account,
    workload,
};

/// The wait between two tries at a cancel doubles up to this.
const LONGEST_BACKOFF: Duration = Duration::from_secs(30);

/// A sandbox's CAPE request.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[schema(as = CapeRequest)]
pub struct Standing {
    /// Identifies the request at the controller even where its id is unknown.
    pub session_key: String,
    pub task_id: String,
    pub request_id: Option<String>,
    /// CAPE's word for it at the last poll, such as `QUEUED`.
    pub state: Option<String>,
    pub gpus: u32,
    /// The node's address, once the workload has answered.
    pub node: Option<String>,
    pub port: u16,
    /// On the node.
    #[schema(value_type = String)]
    pub workspace: PathBuf,
}

/// How far giving the request back has come.
#[derive(Clone, Debug, PartialEq)]
pub enum Release {
    Held,
    Begun,
    /// With the reason why the last try failed.
    Retrying(String),
    /// A request may be live, and there is no id to cancel it by.
    Impossible,
    Done,
}

pub struct Request {
    pub pool: Arc<Pool>,
    pub entry: Entry,
    pub standing: watch::Sender<Standing>,
    pub release: watch::Sender<Release>,
    record: Mutex<RequestRecord>,
    /// Keeps writes in order, without making readers wait for the disk.
    storing: Mutex<()>,
    controller_url: String,
}

/// Why a poll gave no live state.
enum Setback {
    Ended(String),
    /// Perhaps only for now, as while a controller starts.
    Forgotten,
    Failed(anyhow::Error),
}

pub fn session_key(id: &Id) -> String {
    format!("torpor-{id}")
}

impl Request {
    pub fn new(pool: Arc<Pool>, entry: Entry, record: RequestRecord) -> Arc<Self> {
        let session_key = session_key(&entry.id);
        let standing = Standing {
            task_id: record.order.task_id.clone().unwrap_or(session_key.clone()),
            session_key,
            request_id: record.request.as_ref().map(ToString::to_string),
            state: None,
            gpus: record.order.gpus,
            node: record.node.clone(),
            port: record.port,
            workspace: record.workspace.clone(),
        };
        Arc::new(Self {
            pool,
            entry,
            standing: watch::Sender::new(standing),
            release: watch::Sender::new(Release::Held),
            controller_url: record.controller_url.clone(),
            record: record.into(),
            storing: Mutex::default(),
        })
    }

    pub fn record(&self) -> RequestRecord {
        lock(&self.record).clone()
    }

    pub fn url(&self) -> Option<String> {
        let record = lock(&self.record);
        Some(self.pool.settings.url_template.fill(record.node.as_ref()?, record.port))
    }

    /// The change holds in memory even if it cannot be stored.
    pub fn update(&self, change: impl FnOnce(&mut RequestRecord)) -> io::Result<()> {
        // Not on another thread, where it could put the record back after a kill.
        block_in_place(|| {
            let _turn = lock(&self.storing);
            change(&mut lock(&self.record));
            let record = self.record();
            self.standing.send_modify(|standing| {
                standing.request_id = record.request.as_ref().map(ToString::to_string);
                standing.node = record.node.clone();
            });
            durable::replace(&RequestRecord::path(&self.entry.dir), &record)
        })
    }

    fn cli(&self) -> Cli<'_> {
        Cli { settings: &self.pool.settings, controller_url: &self.controller_url }
    }

    fn receipt(&self) -> PathBuf {
        self.entry.dir.join("cape.receipt")
    }

    /// Must run to its end. However that goes, [`Self::give_back`] can then undo it.
    pub async fn submit(&self, account: Account, env: Env) -> anyhow::Result<()> {
        self.update(|_| {})?;
        block_in_place(|| self.entry.sync())?;
        fault::step("cape.intended")?;
        let (record, session_key) = (self.record(), &session_key(&self.entry.id));
        block_in_place(|| workload::furnish(&record, session_key, &self.pool.guest_agent))
            .context(Code::CapeUnavailable.with("cannot prepare the workload"))?;
        fault::step("cape.furnished")?;
        anyhow::ensure!(*self.release.borrow() == Release::Held, "the sandbox is no longer wanted");
        let launch = workload::launch(&record, session_key, env, &self.pool.settings);
        let job = Job { account: &account, order: &record.order, session_key, launch };
        let id = self.cli().run(job, &self.receipt()).await?;
        let reached = fault::step("cape.submitted");
        reached.and(self.learn(id))?;
        Ok(fault::step("cape.recorded")?)
    }

    fn learn(&self, id: RequestId) -> io::Result<()> {
        self.update(|record| record.request = Some(id))?;
        files::remove(&self.receipt())
    }

    /// Waits for the workload to answer. `obstacle` always says what is being waited for.
    pub async fn discover(&self, obstacle: &mut String) -> anyhow::Result<()> {
        let (settings, mut failures) = (&self.pool.settings, 0);
        loop {
            let failure = match self.poll().await {
                Ok(()) => None,
                Err(Setback::Ended(why)) => return Err(Code::CapeFailed.error(why)),
                Err(Setback::Forgotten) => Some(anyhow::anyhow!(self.forgotten())),
                Err(Setback::Failed(error)) => Some(error),
            };
            match self.find().await {
                Ok(node) => return Ok(self.update(|record| record.node = Some(node))?),
                Err(error) => {
                    let state = self.standing.borrow().state.clone().unwrap_or("in no known state".into());
                    *obstacle = format!("its request is {state}, and {error:#}");
                }
            }
            failures = if failure.is_some() { failures + 1 } else { 0 };
            if let Some(error) = failure.filter(|_| failures > settings.failed_polls) {
                return Err(error.context(Code::CapeFailed.with(format!("{failures} polls in a row failed"))));
            }
            sleep(settings.poll_interval).await;
        }
    }

    async fn find(&self) -> anyhow::Result<String> {
        let (record, copy) = (self.record(), self.record());
        let node = jobs::disposable(move || workload::read_marker(&copy)).await?;
        workload::probe(&record, &self.pool.settings.url_template.fill(&node, record.port)).await?;
        Ok(node)
    }

    /// For a request that an earlier daemon saw running. Gives the reason if it has ended since.
    pub async fn confirm(&self) -> anyhow::Result<Option<String>> {
        let setback = match self.poll().await {
            Err(Setback::Ended(why)) => return Ok(Some(why)),
            polled => polled.err(),
        };
        // A workload that answers is usable, even while its controller is down.
        match workload::probe(&self.record(), &self.url().unwrap_or_default()).await {
            Err(_) if matches!(setback, Some(Setback::Forgotten)) => Ok(Some(self.forgotten())),
            answered => answered.map(|()| None),
        }
    }

    /// Waits for a running request to end, and says why. A controller that is down ends nothing.
    pub async fn watch(&self) -> String {
        let settings = &self.pool.settings;
        let (mut wait, mut forgotten, mut failing) = (settings.poll_interval, 0, false);
        loop {
            sleep(wait).await;
            wait = settings.watch_interval;
            match self.poll().await {
                Ok(()) => (forgotten, failing) = (0, false),
                Err(Setback::Ended(why)) => return why,
                Err(Setback::Forgotten) if forgotten >= settings.failed_polls => return self.forgotten(),
                Err(Setback::Forgotten) => (forgotten, wait) = (forgotten + 1, settings.poll_interval),
                Err(Setback::Failed(error)) => {
                    if !std::mem::replace(&mut failing, true) {
                        tracing::warn!(id = %self.entry.id, "cannot watch the CAPE request: {error:#}");
                    }
                }
            }
        }
    }

    async fn poll(&self) -> Result<(), Setback> {
        let id = self.record().request.ok_or(Setback::Forgotten)?;
        let state = self.cli().status(&id).await.map_err(Setback::Failed)?.ok_or(Setback::Forgotten)?;
        self.publish(&state);
        if !state.is_final() {
            return Ok(());
        }
        let logs = match self.cli().logs(&id).await {
            Ok(logs) if logs.is_empty() => "with empty logs".into(),
            Ok(logs) => format!("with these logs: {logs}"),
            Err(error) => format!("and {error:#}"),
        };
        Err(Setback::Ended(format!("the CAPE request {id} ended as {state}, {logs}")))
    }

    fn publish(&self, state: &State) {
        let state = state.to_string();
        if self
            .standing
            .send_if_modified(|standing| standing.state.replace(state.clone()) != Some(state.clone()))
        {
            (self.pool.announce)(&self.entry.id, &state);
        }
    }

    fn forgotten(&self) -> String {
        let id = self.standing.borrow().request_id.clone().unwrap_or_default();
        format!("the CAPE controller no longer knows the request {id}")
    }

    /// Undoes a submission that has finished. Gives nothing if the daemon stops first.
    pub async fn give_back(&self, reason: &'static str) -> Option<Release> {
        let clear = || {
            let record = self.record();
            blocking(move || workload::clear(&record))
        };
        // A shared file system that hangs must not hold up the cancel, nor the other way round.
        let (_, outcome) = tokio::join!(clear(), self.cancel(reason));
        if let Err(error) = clear().await {
            tracing::warn!(id = %self.entry.id, "cannot remove the meta directory: {}", in_full(error));
        }
        // It outlives the sandbox if there is anything in it, or if this host cannot see it.
        let workspace = self.record().workspace;
        let _ = blocking(move || std::fs::remove_dir(workspace)).await;
        outcome
    }

    async fn cancel(&self, reason: &'static str) -> Option<Release> {
        let warn = |error: io::Error| tracing::warn!(id = %self.entry.id, "cannot record the CAPE request: {}", in_full(error));
        let id = match self.record() {
            RequestRecord { released: true, .. } => return Some(Release::Done),
            RequestRecord { request: Some(id), .. } => id,
            _ if self.controller_url.is_empty() => return Some(Release::Impossible),
            _ => match self.cli().harvest(&self.receipt()).await {
                Harvest::NotSubmitted => return Some(Release::Done),
                Harvest::Unknown => return Some(Release::Impossible),
                Harvest::Submitted(id) => {
                    self.learn(id.clone()).unwrap_or_else(warn);
                    id
                }
            },
        };
        let mut wait = self.pool.settings.poll_interval;
        while let Err(error) = self.cli().cancel(&id, reason).await {
            let now = Release::Retrying(format!("{error:#}"));
            self.release.send_if_modified(|before| std::mem::replace(before, now.clone()) != now);
            self.pool.stopping.run_until_cancelled(sleep(wait)).await?;
            wait = LONGEST_BACKOFF.min(wait * 2);
        }
        let _ = fault::step("cape.cancelled");
        self.update(|record| record.released = true).unwrap_or_else(warn);
        Some(Release::Done)
    }
}
