//! A sandbox as clients are told of it.

use std::{fmt, path::PathBuf, sync::Arc};

use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use torpor_gateway::Policy;
use torpor_protocol::{Findings, mounts::Mount};
use torpor_system::id::Id;
use torpor_vmm::net::Network;
use utoipa::ToSchema;

use super::{IdleAction, Labels, Why, record::SandboxRecord};
use crate::{
    backend::{Backend, Cause, Guest, State, Status, cape},
    scheduler::Activity,
};

/// What an owner last said of its sandbox.
pub(super) struct Published {
    pub record: Arc<SandboxRecord>,
    pub status: Status,
    /// Set while it runs.
    pub guest: Option<Guest>,
    /// The last survey of its guest, and how many uses it had had by then.
    pub survey: Option<(u64, Findings)>,
    /// Whether it is asleep, and something has come up for it to do.
    pub is_roused: bool,
}

/// A sandbox's state, as clients see it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema, ValueEnum)]
#[serde(rename_all = "snake_case")]
#[schema(as = State)]
pub enum StateName {
    Creating,
    /// The guest has answered since its restore.
    Running,
    Pausing,
    /// The snapshot is durable, and the VMM is gone.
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

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = Sandbox)]
pub struct SandboxInfo {
    pub id: Id,
    pub state: StateName,
    /// Why the state is `failed`.
    pub error: Option<String>,
    /// Why it is running or paused. Null in any other state.
    pub why: Option<Why>,
    /// The name and pid of a process in the guest that keeps it awake, if one is known.
    pub busy_process: Option<String>,
    /// Why its guest is stopped although it is not paused: the host has no room for its writes, or no memory for it.
    pub stalled: Option<String>,
    pub backend: Backend,
    /// On CAPE, the image.
    pub template: String,
    /// The sandbox that this one was forked from.
    pub parent: Option<Id>,
    #[schema(value_type = BTreeMap<String, String>)]
    pub metadata: Labels,
    pub created_at: String,
    pub vcpus: u8,
    pub memory_bytes: u64,
    /// The memory that it is charged now, against the host's budget.
    pub charged_bytes: u64,
    /// Null on CAPE, where the pool decides.
    pub network: Option<Network>,
    /// Set if its connections go through the gateway.
    #[schema(value_type = Option<Policy>)]
    pub gateway: Option<Arc<Policy>>,
    #[serde(default)]
    #[schema(required)]
    pub mounts: Vec<Mount>,
    pub idle_ttl_s: Option<f64>,
    pub idle_action: IdleAction,
    /// Whether it is kept awake, whatever its guest does.
    pub pinned: bool,
    /// When it is killed, even if it is in use.
    pub kill_at: Option<String>,
    /// Seconds of idleness after which it is killed, whether it is running or paused.
    pub kill_unused_s: Option<f64>,
    /// `cloud-hypervisor`, `cube-hypervisor`, `cape`, or `stand-in`, which isolates nothing.
    pub vmm: String,
    pub vmm_pid: Option<i32>,
    /// Set while paused.
    #[schema(value_type = Option<String>)]
    pub snapshot_dir: Option<PathBuf>,
    /// The guest's first serial port, while running.
    #[schema(value_type = Option<String>)]
    pub console_socket: Option<PathBuf>,
    /// How often it has been paused.
    pub pause_seq: u64,
    /// Where a running Agentix bundle answers.
    pub runtime_url: Option<String>,
    pub cape: Option<cape::Standing>,
    /// Whether it has [`super::timers::Timers::nap_after`], is asleep, and has not reached its idle TTL.
    #[serde(skip)]
    pub is_napping: bool,
}

impl Published {
    fn why(&self, activity: &Activity) -> Option<Why> {
        let (work, is_pinned) =
            (self.survey.as_ref().and_then(|(_, found)| found.work), self.record.timers.is_pinned);
        let is_surveyed = self.survey.as_ref().is_some_and(|(uses, _)| *uses == activity.uses());
        Some(match (&self.status.state, &self.status.sleep) {
            (State::Running, _) => match work.filter(|_| activity.is_working()) {
                Some(work) => work.into(),
                None if is_pinned => Why::Pinned,
                None if is_surveyed && activity.users() == 0 && activity.calls() > 0 => Why::Model,
                None if is_surveyed && activity.users() == 0 => Why::Idle,
                None => Why::Request,
            },
            (State::Paused, None) => Why::User,
            (State::Paused, Some(sleep)) if sleep.has_work || self.is_roused => Why::WaitingForRoom,
            (State::Paused, Some(_)) if activity.calls() > 0 => Why::Model,
            (State::Paused, Some(sleep)) => match sleep.cause {
                Cause::Idle => Why::Idle,
                Cause::Eviction | Cause::Saving => Why::Evicted,
                Cause::Shutdown => Why::Shutdown,
            },
            _ => return None,
        })
    }

    pub fn info(&self, id: &Id, activity: &Activity) -> SandboxInfo {
        let Self { record, status, survey, .. } = self;
        SandboxInfo {
            id: id.clone(),
            is_napping: record.timers.nap_after.is_some()
                && status.sleep.is_some()
                && record
                    .timers
                    .active_ttl()
                    .is_none_or(|ttl| activity.last_used() + ttl > std::time::SystemTime::now()),
            state: (&status.state).into(),
            error: if let State::Failed(reason) | State::Remains(reason) = &status.state {
                Some(reason.clone())
            } else {
                None
            },
            why: self.why(activity),
            busy_process: survey
                .as_ref()
                .filter(|_| activity.is_working())
                .and_then(|(_, found)| found.process.clone()),
            stalled: status.stall.reason().map(|reason| reason.message),
            charged_bytes: status.gauge.as_ref().map_or(0, |gauge| gauge.charge()),
            pinned: record.timers.is_pinned,
            backend: record.backend,
            template: record.template.clone(),
            parent: record.parent.clone(),
            metadata: record.metadata.clone(),
            created_at: record.created_at.clone(),
            vcpus: record.profile.shape.vcpus,
            memory_bytes: record.profile.shape.memory.0,
            network: (record.backend == Backend::Microvm).then_some(record.profile.network),
            gateway: record.gateway.clone(),
            mounts: record.profile.mounts.clone(),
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
