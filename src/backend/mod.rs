//! What a sandbox runs on.

pub mod cape;
mod journal;
pub mod microvm;
mod sleep;
mod state;

use std::{
    ops::{Deref, DerefMut},
    path::PathBuf,
    sync::{Arc, Mutex},
};

use async_trait::async_trait;
use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use tokio::{sync::watch, time::Instant};
use torpor_common::lock;
use torpor_protocol::Abilities;
use torpor_snapshot::Sizes;
use torpor_system::error::{Code, Coded};
use utoipa::ToSchema;

pub use self::{
    journal::{Journal, Logs},
    sleep::{Cause, Sleep},
    state::{Request, State, Verdict},
};
use crate::{
    guest::Endpoint,
    metrics::Meter,
    scheduler::{Amounts, Demand, Gauge, Resource},
    template::VmProfile,
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema, ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Backend {
    #[default]
    Microvm,
    /// A request to a CAPE GPU pool
    Cape,
}

impl Backend {
    /// Whether it can save and restore memory.
    pub fn saves(self) -> bool {
        self == Self::Microvm
    }

    /// Refuses an operation that needs that, unless this backend can.
    pub fn check_saves(self, operation: &str) -> anyhow::Result<()> {
        if self.saves() { Ok(()) } else { Err(unsupported(operation)) }
    }
}

/// The sizes of a sandbox's last checkpoint.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct SnapshotSizes {
    #[serde(flatten)]
    pub sizes: Sizes,
    /// Counts the sandbox's pauses from 1.
    pub pause_seq: u64,
    /// Bytes of guest RAM that the pause wrote.
    pub written_bytes: u64,
    /// Whether a background job is merging, packing or deleting its files, and so may yet change these sizes.
    #[serde(default)]
    pub is_compacting: bool,
}

/// Work that a machine has done by itself, and how that went.
pub struct Tidied {
    pub event: &'static str,
    pub start: Instant,
    pub outcome: anyhow::Result<()>,
}

#[derive(Clone, Debug, Default)]
pub struct Status {
    pub state: State,
    /// Says what it has of the host's, while it has a VMM.
    pub gauge: Option<Arc<Gauge>>,
    /// What it has of the host's while it has none.
    pub holds: Amounts,
    /// Set while it is paused, unless a user paused it.
    pub sleep: Option<Sleep>,
    pub vmm_pid: Option<i32>,
    pub snapshot_dir: Option<PathBuf>,
    pub console_socket: Option<PathBuf>,
    pub sizes: Option<SnapshotSizes>,
    pub meter: Arc<Meter>,
    pub journal: Arc<Journal>,
    pub stall: Stall,
    /// Set once a rollback or a reboot has replaced the one that it was created with.
    pub profile: Option<Arc<VmProfile>>,
    pub runtime_url: Option<String>,
    /// Keeps up with the request during an operation too.
    pub cape: Option<watch::Receiver<cape::Standing>>,
}

/// Whether a running guest has been stopped for want of disk space or memory. It keeps up between operations too.
#[derive(Clone, Debug, Default)]
pub struct Stall(Arc<Mutex<Option<Resource>>>);

impl Stall {
    pub fn resource(&self) -> Option<Resource> {
        *lock(&self.0)
    }

    /// Why the guest is stopped, if it is.
    pub fn reason(&self) -> Option<Coded> {
        self.resource().map(Self::explain)
    }

    pub fn explain(lacking: Resource) -> Coded {
        match lacking {
            Resource::Memory => Code::Busy.with(
                "the host's memory budget is used up, so the guest is stopped; it goes on by itself once other \
                 sandboxes have been paused to make room",
            ),
            _ => Code::NoDiskSpace.with(
                "the host's disk is full or is failing writes, so the guest is stopped; free some space there, as by \
                 killing sandboxes or removing snapshots, and it goes on by itself",
            ),
        }
    }

    fn set(&self, lacking: Option<Resource>) {
        *lock(&self.0) = lacking;
    }
}

/// The way to a running machine's agent, good until that run ends.
#[derive(Clone, Debug)]
pub struct Guest {
    pub endpoint: Endpoint,
    pub abilities: Abilities,
    /// Completes the sentence "the sandbox ...", once the run is over.
    pub ended: watch::Receiver<Option<String>>,
    pub stall: Stall,
    /// Whether it can be paused while a client waits for a command, and be woken when the command has news.
    pub sleeps_under_commands: bool,
}

/// What a microVM and a CAPE request can both do. Only the sandbox's owner calls it, in the state that each method
/// names.
///
/// Any call may be dropped at any `await`, and once its jobs have ended is followed only by [`Machine::destroy`].
/// Afterwards [`Machine::status`] says where the machine stands, whatever the call returned.
#[async_trait]
pub trait Machine: Send + Sync {
    fn status(&self) -> Status;

    /// What it must be granted before it runs, if it takes anything of this host's.
    async fn demand(&mut self) -> Option<Demand>;

    /// Creating to running. After a failure the machine is only destroyed.
    async fn create(&mut self) -> anyhow::Result<()>;

    /// Unconfirmed to running, paused or failed. After an error it is still unconfirmed.
    async fn confirm(&mut self) -> anyhow::Result<()>;

    /// While running.
    fn guest(&self) -> anyhow::Result<Guest>;

    /// Waits for a running machine to stop by itself, and says why. Dropping this is harmless.
    ///
    /// If something remains of it, this waits until another [`Machine::destroy`] would have news.
    async fn stopped(&mut self) -> String;

    /// Any state to failed.
    async fn fail(&mut self, reason: String);

    /// Any state to gone, but for the sandbox's directory. After an error, something else remains.
    async fn destroy(&mut self) -> anyhow::Result<()>;

    /// Does the little that is left of work for which no reply waits. Says how that went, if it is news.
    async fn tidy(&mut self) -> Option<Tidied>;
}

/// A machine on either backend.
pub enum AnyMachine {
    MicroVm(Box<microvm::MicroVm>),
    Cape(Box<cape::Cape>),
}

impl AnyMachine {
    /// The microVM, for an operation that needs to save or restore memory.
    pub fn microvm(&mut self, operation: &str) -> anyhow::Result<&mut microvm::MicroVm> {
        match self {
            Self::MicroVm(vm) => Ok(vm),
            Self::Cape(_) => Err(unsupported(operation)),
        }
    }
}

impl Deref for AnyMachine {
    type Target = dyn Machine;

    fn deref(&self) -> &Self::Target {
        match self {
            Self::MicroVm(vm) => &**vm,
            Self::Cape(request) => &**request,
        }
    }
}

impl DerefMut for AnyMachine {
    fn deref_mut(&mut self) -> &mut Self::Target {
        match self {
            Self::MicroVm(vm) => &mut **vm,
            Self::Cape(request) => &mut **request,
        }
    }
}

fn unsupported(operation: &str) -> anyhow::Error {
    Code::NotSupported.error(format!("{operation} is not supported by this backend"))
}
