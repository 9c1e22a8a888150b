//! A sandbox as clients are told of it.

use std::{fmt, path::PathBuf, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{IdleAction, Labels, record::SandboxRecord};
use crate::{
    backend::{Backend, Guest, State, Status, cape},
    host::id::Id,
    net::Network,
};

/// What an owner last said of its sandbox.
pub(super) struct Published {
    pub record: Arc<SandboxRecord>,
    pub status: Status,
    /// Set while it runs.
    pub guest: Option<Guest>,
}

/// What clients call a state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StateName {
    Creating,
    Running,
    Pausing,
    Paused,
    Resuming,
    Failed,
}

impl StateName {
    pub const ALL: [Self; 6] =
        [Self::Creating, Self::Running, Self::Pausing, Self::Paused, Self::Resuming, Self::Failed];
}

impl From<&State> for StateName {
    fn from(state: &State) -> Self {
        match state {
            State::Creating => Self::Creating,
            State::Running => Self::Running,
            State::Pausing => Self::Pausing,
            State::Paused => Self::Paused,
            State::Resuming | State::Unconfirmed => Self::Resuming,
            State::Failed(_) | State::Remains(_) | State::Gone => Self::Failed,
        }
    }
}

impl fmt::Display for StateName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SandboxInfo {
    pub id: Id,
    pub state: StateName,
    pub error: Option<String>,
    pub stalled: Option<String>,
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
    pub kill_at: Option<String>,
    pub kill_unused_s: Option<f64>,
    pub vmm: String,
    pub vmm_pid: Option<i32>,
    pub snapshot_dir: Option<PathBuf>,
    pub console_socket: Option<PathBuf>,
    pub pause_seq: u64,
    pub runtime_url: Option<String>,
    pub cape: Option<cape::Standing>,
}

impl Published {
    pub fn info(&self, id: &Id) -> SandboxInfo {
        let Self { record, status, .. } = self;
        SandboxInfo {
            id: id.clone(),
            state: (&status.state).into(),
            error: if let State::Failed(reason) | State::Remains(reason) = &status.state {
                Some(reason.clone())
            } else {
                None
            },
            stalled: status.stall.reason().map(Into::into),
            backend: record.backend,
            template: record.template.clone(),
            parent: record.parent.clone(),
            metadata: record.metadata.clone(),
            created_at: record.created_at.clone(),
            vcpus: record.profile.shape.vcpus,
            memory_bytes: record.profile.shape.memory.0,
            network: (record.backend == Backend::Microvm).then_some(record.profile.network),
            idle_ttl_s: record.timers.active_ttl().map(|ttl| ttl.as_secs_f64()),
            idle_action: record.timers.idle_action,
            kill_at: record.timers.kill_at.map(|at| humantime::format_rfc3339_micros(at).to_string()),
            kill_unused_s: record.timers.kill_unused.map(|time| time.as_secs_f64()),
            vmm: record.vmm.clone(),
            vmm_pid: status.vmm_pid,
            snapshot_dir: status.snapshot_dir.clone(),
            console_socket: status.console_socket.clone(),
            pause_seq: status.sizes.as_ref().map_or(0, |sizes| sizes.pause_seq),
            runtime_url: status.runtime_url.clone(),
            cape: status.cape.as_ref().map(|standing| standing.borrow().clone()),
        }
    }
}
