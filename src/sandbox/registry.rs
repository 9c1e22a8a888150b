//! This host's sandboxes by id, and what their owners share.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, atomic::AtomicBool},
};

use tokio_util::{sync::CancellationToken, task::TaskTracker};
use torpor_common::lock;
use torpor_gateway::Gateway;
use torpor_system::{error::Code, id::Id};

use super::{Handle, SandboxInfo, StateName, events::Events};
use crate::{
    observe::{self, SandboxFigures},
    scheduler::Scheduler,
};

pub struct Registry {
    pub scheduler: Arc<Scheduler>,
    pub gateway: Arc<Gateway>,
    pub events: Events,
    /// Cancelled when the daemon stops. Owners finish what they are doing, and leave their VMMs running.
    pub stopping: CancellationToken,
    /// Set before that if the host is going down, so that owners pause first.
    pub pauses_at_stop: AtomicBool,
    /// Those that could then not be paused.
    pub not_paused: Mutex<Vec<Id>>,
    /// A daemon that is stopping waits for these.
    pub tasks: TaskTracker,
    handles: Mutex<BTreeMap<Id, Arc<Handle>>>,
}

impl Registry {
    pub fn new(scheduler: Arc<Scheduler>, gateway: Arc<Gateway>, stopping: CancellationToken) -> Arc<Self> {
        Arc::new(Self {
            scheduler,
            gateway,
            events: Events::default(),
            stopping,
            pauses_at_stop: false.into(),
            not_paused: Mutex::default(),
            tasks: TaskTracker::new(),
            handles: Mutex::default(),
        })
    }

    pub(super) fn insert(&self, handle: Arc<Handle>) {
        lock(&self.handles).insert(handle.id.clone(), handle);
    }

    pub(super) fn remove(&self, id: &Id) {
        lock(&self.handles).remove(id);
    }

    pub fn handles(&self) -> Vec<Arc<Handle>> {
        lock(&self.handles).values().cloned().collect()
    }

    /// Oldest first. Views are large, so each is made only when it is asked for.
    pub fn list(&self) -> impl Iterator<Item = SandboxInfo> + use<> {
        let mut handles = self.handles();
        handles.sort_by_cached_key(|handle| handle.record().created_at.clone());
        handles.into_iter().map(|handle| handle.info())
    }

    pub fn get(&self, id: &str) -> anyhow::Result<Arc<Handle>> {
        let found = lock(&self.handles).get(id).cloned();
        found.ok_or_else(|| {
            Code::SandboxNotFound.error(format!("there is no sandbox {id:.64?}; see `torpor ls`"))
        })
    }

    /// The text of `/metrics`. It waits for no operation, and wakes no sandbox.
    pub async fn scrape(&self) -> anyhow::Result<String> {
        let figures = self.handles().into_iter().map(|handle| {
            let status = &handle.published.borrow().status;
            SandboxFigures {
                id: handle.id.to_string(),
                state: handle.name_of(&status.state).to_string(),
                cpu: status.meter.cpu(),
                snapshot: status.sizes.as_ref().map(|recorded| recorded.sizes.clone()),
            }
        });
        observe::scrape(StateName::ALL.map(|state| state.to_string()).into(), figures.collect()).await
    }

    /// Waits for the operations in flight once [`Self::stopping`] is cancelled.
    pub async fn stopped(&self) {
        self.tasks.close();
        self.tasks.wait().await;
    }
}
