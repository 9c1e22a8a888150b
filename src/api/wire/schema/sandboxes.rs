//! Sandboxes, their snapshots and their events.

use std::path::PathBuf;

use crate::{
    backend::{
        Backend, SnapshotSizes,
        cape::{self, Standing},
    },
    config::IdleAction,
    host::{error::Coded, id::Id},
    net::Network,
    sandbox::{Event, Holder, Holders, Labels, SandboxInfo, StateName, StoreUsage},
    scheduler::Usage,
    snapshot::{Method, Sizes},
};

describe! {
    /// A sandbox's CAPE request.
    struct CapeRequest for Standing {
        /// Identifies the request at the controller even where its id is unknown.
        session_key: String,
        task_id: String,
        request_id: Option<String>,
        /// CAPE's word for it at the last poll, such as `QUEUED`.
        state: Option<String>,
        gpus: u32,
        /// The node's address, once the workload has answered.
        node: Option<String>,
        port: u16,
        /// On the node.
        #[schema(value_type = String)]
        workspace: PathBuf,
    }
}

describe! {
    #[serde(rename_all = "snake_case")]
    enum Backend for Backend {
        Microvm,
        /// A request to a CAPE GPU pool
        Cape,
    }
}

describe! {
    /// A snapshot's sizes, as recorded when it was taken.
    struct SnapshotSizes for SnapshotSizes {
        #[serde(flatten)]
        sizes: Sizes,
        /// Counts the sandbox's pauses from 1.
        pause_seq: u64,
        /// Bytes of guest RAM that the pause wrote.
        written_bytes: u64,
    }
}

describe! {
    #[serde(rename_all = "snake_case")]
    enum IdleAction for IdleAction {
        Pause,
        Kill,
    }
}

describe! {
    #[serde(rename_all = "snake_case")]
    enum Network for Network {
        /// Loopback only
        None,
        /// Public IPv4 addresses, DNS, and whatever the daemon's `network.allow` lists
        Outbound,
    }
}

describe! {
    struct Usage for Usage {
        budget_bytes: u64,
        /// The RAM of all running guests.
        charged_bytes: u64,
        /// Creates and resumes that are waiting for room.
        waiting: usize,
    }
}

describe! {
    struct Event for Event {
        time: String,
        /// `create`, `pause`, `resume`, `checksum`, `merge`, `trim`, `pack`, `snapshot`, `rollback`, `reboot`,
        /// `adopt`, `fail`, `kill`,
        /// `template_progress`, `template_build`, `template_remove`, `cape_state` or `lost`. More may be added.
        event: String,
        /// The sandbox.
        id: Option<Id>,
        /// The sandbox's state afterwards.
        state: Option<StateName>,
        template: Option<String>,
        /// Why it happened, where no client asked; or the step that a build has reached.
        detail: Option<String>,
        duration_ms: Option<f64>,
        /// Set if the operation failed.
        error: Option<Coded>,
    }
}

describe! {
    struct Sandbox for SandboxInfo {
        id: Id,
        state: StateName,
        /// Why the state is `failed`.
        error: Option<String>,
        /// Why its guest is stopped although it is not paused: the host has no room for its writes.
        stalled: Option<String>,
        backend: Backend,
        /// On CAPE, the image.
        template: String,
        /// The sandbox that this one was forked from.
        parent: Option<Id>,
        #[schema(value_type = BTreeMap<String, String>)]
        metadata: Labels,
        created_at: String,
        vcpus: u8,
        memory_bytes: u64,
        /// Null on CAPE, where the pool decides.
        network: Option<Network>,
        idle_ttl_s: Option<f64>,
        idle_action: IdleAction,
        /// When it is killed, even if it is in use.
        kill_at: Option<String>,
        /// Seconds without a request after which it is killed, whether it is running or paused.
        kill_unused_s: Option<f64>,
        /// `cloud-hypervisor`, `cube-hypervisor`, `cape`, or `stand-in`, which isolates nothing.
        vmm: String,
        vmm_pid: Option<i32>,
        /// Set while paused.
        #[schema(value_type = Option<String>)]
        snapshot_dir: Option<PathBuf>,
        /// The guest's first serial port, while running.
        #[schema(value_type = Option<String>)]
        console_socket: Option<PathBuf>,
        /// How often it has been paused.
        pause_seq: u64,
        /// Where a running Agentix bundle answers.
        runtime_url: Option<String>,
        cape: Option<cape::Standing>,
    }
}

describe! {
    #[serde(rename_all = "snake_case")]
    enum State for StateName {
        Creating,
        /// The guest has answered since its restore.
        Running,
        Pausing,
        /// The snapshot is durable, and the VMM is gone.
        Paused,
        Resuming,
        Failed,
    }
}

describe! {
    /// How a VMM's memory is saved.
    #[serde(rename_all = "snake_case")]
    enum Method for Method {
        /// torpor writes the pages that changed.
        Diff,
        /// The VMM writes all of guest RAM.
        Full,
    }
}

describe! {
    /// The sizes of a snapshot directory. A file is inherited if it is also named elsewhere, as a
    /// template's memory is.
    struct Sizes for Sizes {
        /// Apparent size of all files.
        logical_bytes: u64,
        /// Allocated bytes of the files that are not inherited, each inode once.
        disk_bytes: u64,
        /// Apparent size of the inherited files.
        inherited_bytes: u64,
        /// Allocated bytes of all files, each inode once.
        cumulative_bytes: u64,
        /// Generations on disk. Each pause replaces the one before.
        generations: u64,
        files: u64,
        /// What killing the sandbox, or removing the template, would free now.
        exclusive_bytes: Option<u64>,
    }
}

describe! {
    /// The state directory's space. The four parts add up to the total.
    struct StoreUsage for StoreUsage {
        total_bytes: u64,
        sandboxes: Holders,
        snapshots: Holders,
        templates: Holders,
        /// What several of them hold, each byte once, and the daemon's own directories.
        shared_bytes: u64,
        /// What is left on its file system, which is no part of the total.
        free_bytes: u64,
    }
}

describe! {
    struct Holders for Holders {
        /// What each holds alone, added up.
        bytes: u64,
        each: Vec<Holder>,
    }
}

describe! {
    struct Holder for Holder {
        id: Id,
        /// Of a template or a snapshot.
        name: Option<String>,
        /// What killing or removing it would free.
        exclusive_bytes: u64,
    }
}

describe! {
    struct OldVmm for crate::sandbox::OldVmm {
        vmm: String,
        sandboxes: Vec<Id>,
        templates: Vec<String>,
    }
}

describe! {
    /// The ends of both, with control characters spelt out.
    struct Logs for crate::backend::Logs {
        console: String,
        vmm: String,
    }
}
