//! One sandbox's part of the gateway: its policy, its limits and its record of calls.

use std::{
    collections::BTreeMap,
    io,
    path::PathBuf,
    sync::{Arc, Mutex, OnceLock},
    time::Duration,
};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use tokio::{
    sync::{Semaphore, watch},
    time::Instant,
};
use torpor_common::{files, lock};
use torpor_protocol::{
    Env,
    gateway::{MOST_STREAMS, Note, Piece, Setup, Stream, Tunnel, out_of_place},
};
use torpor_system::{
    blocking,
    durable::{self, LoadError, Plausible, Stored},
    error::warn,
    id::Id,
    output::tame,
};

use crate::{
    Call, Gateway, Hidden, Policy, Rule,
    calls::{BUFFER_BYTES, Log},
    connection, exchange,
    terms::Terms,
    upstream::{Client, Dialler, Quota},
    vault::store_privately,
};

/// A sandbox has at most this many refusals reported in this time, so it cannot flood the log.
const REPORTS: (u32, Duration) = (60, Duration::from_secs(60));

/// What the gateway needs of a sandbox.
#[async_trait]
pub trait Hooks: Send + Sync {
    /// Something has come for the guest, so it must run.
    fn stir(&self);

    /// Notes that the guest is waiting for a model, until the result is dropped.
    fn wait_for_model(&self) -> Box<dyn Send + Sync>;

    /// Whether a person is at a terminal in it.
    fn is_watched(&self) -> bool;

    fn is_paused(&self) -> bool;

    /// For how long it has been paused in all.
    fn time_paused(&self) -> Duration;

    /// The idle time after which it is paused.
    fn idle_ttl(&self) -> Option<Duration>;

    /// Keeps a checkpoint of it for this call, and removes those of all but its last `most` calls.
    async fn keep(&self, call: u64, most: u64);

    fn report_refusal(&self, why: String);
}

pub struct Gate {
    gateway: Arc<Gateway>,
    dir: PathBuf,
    is_outbound: bool,
    /// The clients' idle connections were checked against that policy, so they go with it.
    policy: watch::Sender<(Arc<Policy>, Arc<Pools>)>,
    quota: Arc<Quota>,
    /// A permit for each stream's task.
    tasks: Arc<Semaphore>,
    /// When the present period began, and how many refusals it has had.
    reports: Mutex<(Instant, u32)>,
    pub(crate) log: Log,
    pub(crate) buffer: Semaphore,
    pub(crate) transcripts: Arc<Semaphore>,
}

/// For other hosts, and for models.
type Pools = [OnceLock<Client>; 2];

pub(crate) struct Clients(Arc<Pools>, Dialler);

impl Clients {
    pub fn get(self, is_for_models: bool) -> Client {
        let Self(pools, Dialler { quota, guard }) = self;
        let dialler = Dialler { quota, guard: guard.filter(|_| !is_for_models) };
        pools[usize::from(is_for_models)].get_or_init(|| dialler.into_client(false)).clone()
    }
}

/// One stream from the guest, and what serves it.
pub(crate) struct Visit {
    pub gate: Arc<Gate>,
    pub hooks: Arc<dyn Hooks>,
    pub stream: Stream,
}

/// The values of a sandbox's rules' headers. Each is stored with its rule, so it can never be taken for another's.
#[derive(Serialize, Deserialize)]
struct HeaderValues {
    rules: Vec<(Rule, Values)>,
}

type Values = BTreeMap<String, Option<Arc<str>>>;

impl Plausible for HeaderValues {
    fn check(&self) -> anyhow::Result<()> {
        Ok(())
    }
}

impl Stored for HeaderValues {
    const FORMAT: u32 = 1;
    const HAS_CHECKSUM: bool = true;
}

impl Gateway {
    fn values_path(&self, id: &Id) -> PathBuf {
        self.sandboxes.join(id.as_str()).join("headers.json")
    }

    /// Makes the values of a policy's headers durable, since a sandbox's record leaves them out. This blocks.
    pub fn store_values(&self, id: &Id, policy: &Policy) -> io::Result<()> {
        let values =
            |rule: &Rule| rule.headers.iter().map(|(name, value)| (name.clone(), value.0.clone())).collect();
        let rules = policy
            .rules
            .iter()
            .filter(|rule| !rule.headers.is_empty())
            .map(|rule| (rule.clone(), values(rule)));
        let (rules, path) = (Vec::from_iter(rules), self.values_path(id));
        if rules.is_empty() { files::remove(&path) } else { store_privately(&path, &HeaderValues { rules }) }
    }

    /// Puts them back into a policy that was read from a record. This blocks.
    pub fn load_values(&self, id: &Id, policy: &mut Policy) {
        let stored = match durable::load::<HeaderValues>(&self.values_path(id)) {
            Ok(stored) => stored.rules,
            Err(LoadError::Missing(..)) => return,
            Err(error) => return warn::<()>(Err(error), "a sandbox's rules have lost their headers' values"),
        };
        for rule in &mut policy.rules {
            if let Some((_, values)) = stored.iter().find(|(same, _)| same == rule) {
                rule.headers =
                    values.iter().map(|(name, value)| (name.clone(), Hidden(value.clone()))).collect();
            }
        }
    }

    /// `is_outbound` says whether the sandbox may reach every public address while its allow list is empty. Its calls
    /// are numbered from `first_call`, unless it has made some.
    pub fn gate(
        self: &Arc<Self>,
        id: &Id,
        policy: Arc<Policy>,
        is_outbound: bool,
        first_call: u64,
    ) -> Arc<Gate> {
        let dir = self.sandboxes.join(id.as_str());
        Arc::new(Gate {
            gateway: self.clone(),
            log: Log::open(dir.clone(), first_call),
            dir,
            is_outbound,
            policy: watch::Sender::new((policy, Arc::default())),
            quota: Quota::new(self.clone()),
            tasks: Semaphore::new(MOST_STREAMS).into(),
            reports: (Instant::now(), 0).into(),
            buffer: Semaphore::new(BUFFER_BYTES),
            transcripts: Semaphore::new(BUFFER_BYTES).into(),
        })
    }
}

impl Gate {
    /// Connections and requests that it forbids are ended.
    pub fn set_policy(&self, policy: Arc<Policy>) {
        self.policy.send_replace((policy, Arc::default()));
    }

    pub fn setup(&self) -> Setup {
        self.terms().setup()
    }

    /// The variables that the sandbox's commands get.
    pub fn env(&self) -> Env {
        self.gateway.vault.get().env(&self.policy.borrow().0)
    }

    /// Oldest first. This blocks, and so does each step if it is `with_bodies`.
    pub fn calls(self: Arc<Self>, with_bodies: bool) -> impl Iterator<Item = Call> + Send + use<> {
        self.log
            .list()
            .into_iter()
            .map(move |call| if with_bodies { self.log.with_bodies(call) } else { call })
    }

    pub fn first_call_of_a_fork(&self) -> u64 {
        self.log.number_for_a_fork()
    }

    /// Serves each stream that the guest opens, in a task that ends when the stream does.
    pub async fn serve(self: &Arc<Self>, tunnel: &Tunnel, hooks: &Arc<dyn Hooks>) {
        while let Ok(permit) = self.tasks.clone().acquire_owned().await {
            let visit = Visit { gate: self.clone(), hooks: hooks.clone(), stream: tunnel.accept().await };
            tokio::spawn(async move { (Box::pin(visit.run()).await, permit) });
        }
    }

    /// Waits for its streams' tasks, whose tunnel must have been closed, and removes its files.
    pub async fn remove(&self) -> io::Result<()> {
        let _all = self.tasks.acquire_many(MOST_STREAMS.try_into().map_err(io::Error::other)?).await;
        let dir = self.dir.clone();
        blocking(move || files::remove(&dir)).await
    }

    pub(crate) fn terms(&self) -> Terms {
        self.terms_and_clients().0
    }

    pub(crate) fn terms_and_clients(&self) -> (Terms, Clients) {
        let (policy, pools) = self.policy.borrow().clone();
        let terms = Terms { policy, vault: self.gateway.vault.get(), is_outbound: self.is_outbound };
        (terms.clone(), Clients(pools, self.dialler(Some(terms))))
    }

    pub(crate) fn dialler(&self, guard: Option<Terms>) -> Dialler {
        Dialler { quota: self.quota.clone(), guard }
    }

    pub(crate) fn deliver_within(&self) -> Duration {
        self.gateway.settings.deliver_within
    }

    /// Does `work` until a change to the policy or to the vault makes `passes` fail.
    pub(crate) async fn for_as_long_as(
        &self,
        passes: impl Fn(Terms) -> io::Result<()>,
        work: impl Future<Output = io::Result<()>>,
    ) -> io::Result<()> {
        let (mut policy, mut vault) = (self.policy.subscribe(), self.gateway.vault.now.subscribe());
        let forbidden = async {
            loop {
                passes(self.terms())?;
                tokio::select! {
                    _ = policy.changed() => {}
                    _ = vault.changed() => {}
                }
            }
        };
        tokio::select! {
            biased;
            outcome = forbidden => outcome,
            outcome = work => outcome,
        }
    }

    fn may_report(&self) -> bool {
        let (since, count) = &mut *lock(&self.reports);
        if since.elapsed() > REPORTS.1 {
            (*since, *count) = (Instant::now(), 0);
        }
        *count = count.saturating_add(1);
        *count <= REPORTS.0
    }
}

impl Visit {
    async fn run(self) {
        let outcome = match self.stream.receive_note().await {
            Ok(Note::Dial(destination)) => connection::serve(&self, destination).await,
            Ok(Note::Request(head)) => exchange::serve(&self, head).await,
            _ => Err(out_of_place()),
        };
        if let Err(error) = outcome {
            let (why, is_refusal) =
                (tame(&error.to_string()), error.kind() == io::ErrorKind::PermissionDenied);
            if is_refusal && self.gate.may_report() {
                self.hooks.report_refusal(why.clone());
            }
            let why = format!("torpor's gateway: {why}");
            let _ = self.send(if is_refusal { Note::Refused(why) } else { Note::Failed(why) }).await;
        }
        // The guest stays awake for as long as it is reading.
        while !self.stream.is_settled() {
            self.hooks.stir();
            self.stream.progress().await;
        }
    }

    /// Sends something that the guest is to be woken for.
    pub async fn send(&self, piece: impl Into<Piece>) -> io::Result<()> {
        self.hooks.stir();
        self.stream.send(piece).await.inspect(|()| self.hooks.stir())
    }

    /// Does `work`, unless the guest hangs up first.
    pub async fn unless_closed<T>(&self, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
        tokio::select! {
            biased;
            outcome = work => outcome,
            () = self.stream.closed() => Err(io::Error::other("the guest closed the connection")),
        }
    }
}
