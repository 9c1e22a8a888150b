//! A sandbox as everyone but its owner has it: a published copy to read, and a queue to ask on.

use std::{
    path::PathBuf,
    sync::{Arc, Mutex},
    time::Duration,
};

use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use super::{
    IdleAction, Labels, Lease, State,
    activity::{Activity, InUse},
    record::SandboxRecord,
};
use crate::{
    backend::{Backend, Guest, Phase, SnapshotSizes, Status, cape},
    host::{error::Code, id::Id, lock},
    metrics::Metrics,
    net::Network,
    template::{Draft, Template},
};

/// Requests that may wait for one sandbox's owner.
pub const QUEUE: usize = 1024;
/// A VMM carries 1,023 vsock connections, and a handshake must still find one.
const MOST_LEASES: usize = 1000;

pub type Reply<T> = oneshot::Sender<anyhow::Result<T>>;

pub enum Command {
    Pause(Reply<SandboxInfo>),
    Resume(Reply<SandboxInfo>),
    Lease(Reply<Guest>),
    Snapshot(Draft, Reply<()>),
    Rollback(Arc<Template>, Reply<SandboxInfo>),
    SetIdle(Option<Duration>, Option<IdleAction>, Reply<SandboxInfo>),
}

pub struct Handle {
    pub id: Id,
    pub(super) published: Mutex<Published>,
    pub(super) commands: mpsc::Sender<Box<(Command, Arc<InUse>)>>,
    pub(super) activity: Arc<Activity>,
    pub(super) doomed: CancellationToken,
    pub(super) gone: CancellationToken,
}

pub(super) struct Published {
    pub record: Arc<SandboxRecord>,
    pub state: State,
    pub status: Status,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SandboxInfo {
    pub id: Id,
    pub state: State,
    pub error: Option<String>,
    pub backend: Backend,
    pub template: String,
    pub parent: Option<Id>,
    pub metadata: Labels,
    pub created_at: String,
    pub vcpus: u8,
    pub memory_bytes: u64,
    pub network: Option<Network>,
    pub idle_ttl_s: Option<f64>,
    pub idle_action: IdleAction,
    pub vmm: String,
    pub vmm_pid: Option<i32>,
    pub snapshot_dir: Option<PathBuf>,
    pub console_socket: Option<PathBuf>,
    pub pause_seq: u64,
    pub runtime_url: Option<String>,
    pub cape: Option<cape::Standing>,
}

impl Handle {
    pub fn info(&self) -> SandboxInfo {
        let Published { record, state, status } = &*lock(&self.published);
        SandboxInfo {
            id: self.id.clone(),
            state: *state,
            error: if let Phase::Failed(reason) = &status.phase { Some(reason.clone()) } else { None },
            backend: record.backend,
            template: record.template.clone(),
            parent: record.parent.clone(),
            metadata: record.metadata.clone(),
            created_at: record.created_at.clone(),
            vcpus: record.profile.shape.vcpus,
            memory_bytes: record.profile.shape.memory.0,
            network: (record.backend == Backend::Microvm).then_some(record.profile.network),
            idle_ttl_s: record.idle_ttl.map(|ttl| ttl.as_secs_f64()),
            idle_action: record.idle_action,
            vmm: record.vmm.clone(),
            vmm_pid: status.vmm_pid,
            snapshot_dir: status.snapshot_dir.clone(),
            console_socket: status.console_socket.clone(),
            pause_seq: status.sizes.as_ref().map_or(0, |sizes| sizes.pause_seq),
            runtime_url: status.runtime_url.clone(),
            cape: status.cape.as_ref().map(|standing| standing.borrow().clone()),
        }
    }

    pub(super) fn record(&self) -> Arc<SandboxRecord> {
        lock(&self.published).record.clone()
    }

    pub fn sizes(&self) -> Option<SnapshotSizes> {
        lock(&self.published).status.sizes.clone()
    }

    pub async fn metrics(&self) -> Metrics {
        let meter = lock(&self.published).status.meter.clone();
        meter.read().await
    }

    pub async fn pause(&self) -> anyhow::Result<SandboxInfo> {
        self.record().backend.check_saves("pause")?;
        Ok(self.ask(Command::Pause).await?.0)
    }

    pub async fn resume(&self) -> anyhow::Result<SandboxInfo> {
        Ok(self.ask(Command::Resume).await?.0)
    }

    /// Wakes the sandbox if it is paused.
    pub async fn lease(&self) -> anyhow::Result<Lease> {
        if self.activity.users() >= MOST_LEASES {
            let message =
                format!("temporarily unavailable: {MOST_LEASES} requests are using this sandbox already");
            return Err(Code::Busy.error(message));
        }
        let (guest, _in_use) = self.ask(Command::Lease).await?;
        Ok(Lease { guest, defaults: self.record().profile.defaults.clone(), _in_use })
    }

    pub(super) async fn snapshot(&self, draft: Draft) -> anyhow::Result<()> {
        self.ask(|reply| Command::Snapshot(draft, reply)).await.map(drop)
    }

    /// A paused sandbox stays paused. Any other is running afterwards.
    pub async fn rollback(&self, snapshot: Arc<Template>) -> anyhow::Result<SandboxInfo> {
        let (own, other) = (&self.record().profile, &snapshot.record.profile);
        if own.shape != other.shape || own.agent != other.agent {
            return Err(Code::Conflict.error(format!(
                "{:?} is of a different kind of VM than the sandbox; create a sandbox from it instead",
                snapshot.record.name
            )));
        }
        Ok(self.ask(|reply| Command::Rollback(snapshot, reply)).await?.0)
    }

    /// Replaces the idle TTL, and starts it afresh.
    pub async fn set_idle(
        &self,
        ttl: Option<Duration>,
        action: Option<IdleAction>,
    ) -> anyhow::Result<SandboxInfo> {
        Ok(self.ask(|reply| Command::SetIdle(ttl, action, reply)).await?.0)
    }

    /// Returns once the process and the files are gone, or the sandbox has been left lingering.
    pub async fn kill(&self) {
        self.doomed.cancel();
        self.gone.cancelled().await;
    }

    async fn ask<T>(&self, command: impl FnOnce(Reply<T>) -> Command) -> anyhow::Result<(T, Arc<InUse>)> {
        let (reply, answer) = oneshot::channel();
        let in_use = Arc::new(self.activity.begin());
        if let Err(mpsc::error::TrySendError::Full(_)) =
            self.commands.try_send((command(reply), in_use.clone()).into())
        {
            let message =
                format!("temporarily unavailable: {QUEUE} requests are waiting for this sandbox already");
            return Err(Code::Busy.error(message));
        }
        Ok((answer.await.map_err(|_| self.cut_short())??, in_use))
    }

    pub(super) fn cut_short(&self) -> anyhow::Error {
        match self.doomed.is_cancelled() {
            true => Code::Interrupted.error("the sandbox was killed before this finished"),
            false => Code::Busy.error("temporarily unavailable: the daemon is stopping"),
        }
    }
}
