//! Requests and replies, and the limits on what a request may hold.

mod build;
mod dockerfile;
mod gateway;
mod guest;
mod process;
mod volume;

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};
use torpor_gateway::PolicyChanges;
use torpor_protocol::{Env, mounts::Mount};
use torpor_snapshot::Method;
use torpor_system::{
    LONGEST_WAIT,
    error::{Code, Coded},
    id::Id,
    size::Size,
};
use torpor_vmm::{STAND_IN, jail::Measure, net::Network};
use utoipa::ToSchema;

use self::guest::check_env;
pub use self::{
    build::TemplateRequest,
    dockerfile::{BuildLine, BuildRequest},
    gateway::{CallsQuery, ModelInfo, SecretInfo},
    guest::{CommandLine, ExecLine, ExecReply, ExecRequest, FileQuery, LARGEST_EXEC, check_session},
    process::{InputQuery, OutputLine, OutputQuery, SignalRequest, StartRequest, WaitRequest},
    volume::{VolumeInfo, VolumeRequest},
};
use crate::{
    backend::{
        Backend,
        cape::{self, MOST_MEMORY, MOST_UNITS},
    },
    sandbox::{IdleAction, Labels, Spec, StateName, TimerChanges},
    scheduler::Usage,
    template,
};

pub const LARGEST_JSON: usize = 1 << 20;
const MOST_LABELS: usize = 64;
const LONGEST_LABEL_KEY: usize = 256;
const LONGEST_LABEL_VALUE: usize = 4096;
const LONGEST_NAME: usize = 4096;
const SAVINGS: &str = "the root by DAX, and pauses that leave out freed memory";
pub const MOST_FORKS: usize = 1000;
/// Of each of standard output and standard error, in a reply that is not streamed.
pub const KEPT_OUTPUT: usize = 8 << 20;

/// The body of a request that takes no options.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Nothing {}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct ErrorReply {
    pub error: Coded,
}

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CreateRequest {
    /// A template's or a snapshot's name or id. The default is `default`.
    pub template: Option<String>,
    pub backend: Option<Backend>,
    /// Labels, which torpor only keeps.
    #[schema(value_type = Option<BTreeMap<String, String>>)]
    pub metadata: Option<Labels>,
    /// Variables for every command.
    #[schema(value_type = Option<BTreeMap<String, String>>)]
    pub env: Option<Env>,
    /// Seconds of idleness before `idle_action` is taken. 0 is never; the default is the daemon's.
    pub idle_ttl_s: Option<f64>,
    pub idle_action: Option<IdleAction>,
    /// Seconds from now at which it is killed, even if it is in use. The default is never.
    pub kill_after_s: Option<f64>,
    /// Seconds of idleness after which it is killed, whether it is running or paused. The default is never.
    pub kill_unused_s: Option<f64>,
    /// Keeps it awake, whatever its guest does. The default is false.
    pub pinned: Option<bool>,
    /// For `microvm`. The default is the template's.
    pub network: Option<Network>,
    /// For `microvm`: sends its connections through the gateway. It changes the policy that a snapshot has.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gateway: Option<PolicyChanges>,
    /// For `microvm`: volumes and host directories. They are added to those that a snapshot has.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mounts: Option<Vec<Mount>>,
    /// For `cape`. The default is the pool's.
    pub image: Option<String>,
    /// For `cape`. The default is 0.
    pub gpus: Option<u32>,
    /// Cores, rounded up. The default is the template's, and for `cape` it is `cape.cpu` or else the pool's.
    pub cpu: Option<f64>,
    /// Bytes, or text such as `16G`. The default is the template's. For `cape` it is rounded up to whole GiB, and the
    /// default is `cape.memory` or else the pool's.
    pub memory: Option<Size>,
    /// For `microvm`: the size of its disk. The default is the template's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub disk: Option<Size>,
    /// For `cape`: an Agentix bundle's directory on the nodes, to run in place of the guest agent.
    pub bundle: Option<String>,
    /// For `cape`: the request's task id. The default is its session key.
    pub task_id: Option<String>,
}

/// New values for a sandbox's timers. A timer that is left out is unchanged, and 0 turns a timer off.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct IdleRequest {
    /// Seconds of idleness before `idle_action` is taken.
    pub idle_ttl_s: Option<f64>,
    pub idle_action: Option<IdleAction>,
    /// Seconds from now at which it is killed, even if it is in use.
    pub kill_after_s: Option<f64>,
    /// Seconds of idleness after which it is killed, whether it is running or paused.
    pub kill_unused_s: Option<f64>,
    /// Whether it is kept awake, whatever its guest does. To pin a sandbox does not end a pause that a user asked for.
    pub pinned: Option<bool>,
}

#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct LabelsRequest {
    /// All the labels that it is to have.
    #[schema(value_type = BTreeMap<String, String>)]
    pub metadata: Labels,
}

#[derive(Debug, Deserialize, utoipa::IntoParams)]
#[into_params(parameter_in = Query)]
pub struct PauseQuery {
    /// Adds `snapshot_sizes`. They change as the snapshot is merged or packed, so a repeat may give others.
    pub sizes: Option<bool>,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct PauseReply {
    #[serde(flatten)]
    pub sandbox: crate::sandbox::SandboxInfo,
    /// As they were recorded, so without `exclusive_bytes`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshot_sizes: Option<crate::backend::SnapshotSizes>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SnapshotRequest {
    /// The default is the snapshot's id.
    pub name: Option<String>,
    /// Takes the place of a snapshot of that name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replace: Option<bool>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RollbackRequest {
    /// A name or an id. Without it, the sandbox goes back to its last pause.
    pub snapshot: Option<String>,
    /// In place of a snapshot: the number of one of its kept calls, which it then sends again.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub call: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize, utoipa::IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct DiffQuery {
    /// What to compare with: another sandbox's id, or a template's or a snapshot's name or id. The default is the template
    /// that the sandbox was made from.
    pub other: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RebootRequest {
    /// Boot the disk even if it is damaged, or if the last writes to it are in memory that cannot be restored.
    pub force: Option<bool>,
    /// These three give it another size. Its disk cannot shrink.
    pub cpu: Option<f64>,
    pub memory: Option<Size>,
    pub disk: Option<Size>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ForkRequest {
    /// From 1, the default, to 1000.
    pub count: Option<usize>,
    /// The number of one of its kept calls, from which the forks go on. The default is the present.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub call: Option<u64>,
    /// Labels to add to the parent's.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<BTreeMap<String, String>>)]
    pub metadata: Option<Labels>,
}

/// What an archive held. One of `sandbox` and `template` is set.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct ImportReply {
    pub id: Id,
    pub sandbox: Option<crate::sandbox::SandboxInfo>,
    pub template: Option<Template>,
}

/// A template, or a named snapshot.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Template {
    pub id: Id,
    pub name: String,
    pub created_at: String,
    /// The sandbox that this is a snapshot of.
    pub sandbox: Option<Id>,
    pub vmm: String,
    pub vcpus: u8,
    pub memory_bytes: u64,
    /// False for a bare kernel, whose sandboxes have no exec and no files.
    pub guest_agent: bool,
    /// What its sandboxes get unless they choose otherwise.
    pub network: Network,
    /// The features that its guest agent lacks, and that rebuilding the template would add.
    pub rebuild_brings: Vec<String>,
    /// Whether its guests map the shared root, and so keep no copy of what they read there.
    pub root_by_dax: bool,
    /// Whether they zero the memory that they free, which a pause then leaves out.
    pub zeroes_freed_memory: bool,
    /// What its files take up on disk, those that it shares included.
    pub size_bytes: u64,
    /// Only in the reply to a build: what it left out.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Health {
    /// `ok`, or `degraded` while the VMM is unusable.
    pub status: String,
    pub version: String,
    /// The VMM's name and version.
    pub vmm: Option<String>,
    /// Null for the stand-in, and while the VMM is unusable.
    pub accelerator: Option<torpor_vmm::Accelerator>,
    pub snapshot_method: Option<Method>,
    /// Why the VMM is unusable, why it takes full snapshots, what emulation costs, or that it is the stand-in.
    pub warning: Option<String>,
    pub stand_in: bool,
    /// How many are in each state.
    #[schema(value_type = BTreeMap<String, u64>)]
    pub sandboxes: BTreeMap<StateName, u64>,
    pub memory: Usage,
    pub confinement: Vec<Measure>,
    /// Earlier versions of the VMM that are kept, and who needs each.
    pub old_vmms: Vec<crate::sandbox::OldVmm>,
}

impl Template {
    /// Why its sandboxes take more memory and disk than they might.
    pub fn shortfalls(&self) -> impl Iterator<Item = &'static str> {
        let shortfalls = [
            (
                self.root_by_dax,
                "guests copy the root into their RAM; mapping it takes nd_pmem, FS_DAX and virtio_pmem (nd_e820 on \
                 QEMU) in the kernel, a VMM other than cube-hypervisor, and a root of at most 16 times the RAM",
            ),
            (
                self.zeroes_freed_memory,
                "pauses save memory that guests have freed; leaving it out takes init_on_free, from Linux 5.3",
            ),
        ];
        let could = self.guest_agent
            && self.vmm != STAND_IN
            && !self.rebuild_brings.iter().any(|what| what == SAVINGS);
        shortfalls.into_iter().filter(move |(has, _)| could && !has).map(|(_, shortfall)| shortfall)
    }
}

impl From<&template::Template> for Template {
    fn from(template: &template::Template) -> Self {
        let template::TemplateRecord { name, created_at, sandbox, vmm, profile, .. } =
            template.record.clone();
        let mut rebuild_brings = if profile.agent { profile.abilities.lacking() } else { Vec::new() };
        if profile.agent && profile.savings.is_none() && vmm != STAND_IN {
            rebuild_brings.push(SAVINGS.into());
        }
        let savings = profile.savings.unwrap_or_default();
        let (vcpus, memory_bytes) = (profile.shape.vcpus, profile.shape.memory.0);
        Self {
            id: template.id().clone(),
            name,
            created_at,
            sandbox,
            vmm,
            vcpus,
            memory_bytes,
            guest_agent: profile.agent,
            network: profile.network,
            rebuild_brings,
            root_by_dax: savings.root_by_dax,
            zeroes_freed_memory: savings.zeroes_freed_memory,
            size_bytes: tokio::task::block_in_place(|| crate::observe::Space::under(template.dir()))
                .total_bytes,
            notes: Vec::new(),
        }
    }
}

impl CreateRequest {
    fn order(&self) -> Result<cape::Order, Coded> {
        let refuse = |message: String| Err(Code::BadRequest.with(message));
        let texts = [("image", &self.image), ("bundle", &self.bundle), ("task_id", &self.task_id)];
        if self.backend != Some(Backend::Cape) {
            let amounts = [("gpus", self.gpus.is_some())];
            let mut fields = texts.into_iter().map(|(field, text)| (field, text.is_some())).chain(amounts);
            return fields.find(|(_, given)| *given).map_or(Ok(cape::Order::default()), |(field, _)| {
                refuse(format!("{field} is only for the backend cape; a microVM is as its template makes it"))
            });
        }
        if self.template.as_ref().is_some_and(|name| name != "default") {
            return refuse("the backend cape takes an image, and no template".into());
        }
        if self.network.is_some() || self.gateway.is_some() {
            return refuse(
                "network is only for the backend microvm, and so is gateway; on CAPE the pool decides".into(),
            );
        }
        if self.disk.is_some() {
            return refuse("disk is only for the backend microvm".into());
        }
        for (field, text) in texts {
            let unusable =
                |text: &String| !(1..=LONGEST_NAME).contains(&text.len()) || text.contains(char::is_control);
            if text.as_ref().is_some_and(unusable) {
                return refuse(format!(
                    "{field} must be 1 to {LONGEST_NAME} bytes, with no control characters"
                ));
            }
        }
        if let Some(bundle) = &self.bundle {
            cape::check_bindable(bundle)
                .map_err(|cause| Code::BadRequest.with(format!("bundle: {cause}")))?;
            if self.env.as_ref().is_some_and(|env| env.contains_key(cape::PORT_VARIABLE)) {
                return refuse(format!("{} is torpor's to set, from cape.ports", cape::PORT_VARIABLE));
            }
        }
        if self.gpus > Some(MOST_UNITS) {
            return refuse(format!("gpus must be from 0 to {MOST_UNITS}"));
        }
        if self.memory.is_some_and(|memory| memory == Size(0) || memory > MOST_MEMORY) {
            return refuse(format!("memory must be more than zero, and at most {MOST_MEMORY}"));
        }
        let round_up = |cpu: f64| (1..=MOST_UNITS).find(|cores| cpu > 0.0 && f64::from(*cores) >= cpu);
        let cpu_cores = self.cpu.and_then(round_up);
        if self.cpu.is_some() && cpu_cores.is_none() {
            return refuse(format!("cpu must be more than zero, and at most {MOST_UNITS}"));
        }
        Ok(cape::Order {
            image: self.image.clone(),
            gpus: self.gpus.unwrap_or_default(),
            cpu_cores,
            memory_gib: self.memory.map(|memory| memory.0.div_ceil(Size::gib(1).0)),
            bundle: self.bundle.clone(),
            task_id: self.task_id.clone(),
        })
    }
}

impl TryFrom<CreateRequest> for Spec {
    type Error = Coded;

    fn try_from(request: CreateRequest) -> Result<Self, Coded> {
        let cape = request.order()?;
        let CreateRequest { idle_ttl_s, idle_action, kill_after_s, kill_unused_s, pinned, .. } = request;
        let sizing = match request.backend {
            Some(Backend::Cape) => template::Sizing::default(),
            _ => template::Sizing::asked(request.cpu, request.memory, request.disk)?,
        };
        Ok(Self {
            sizing,
            template: request.template,
            backend: request.backend.unwrap_or_default(),
            metadata: check_labels(request.metadata)?,
            env: check_env(request.env)?,
            timers: IdleRequest { idle_ttl_s, idle_action, kill_after_s, kill_unused_s, pinned }
                .try_into()?,
            network: request.network,
            gateway: request.gateway,
            mounts: torpor_volumes::check_mounts(request.mounts.unwrap_or_default())?,
            cape,
            ..Self::default()
        })
    }
}

impl TryFrom<IdleRequest> for TimerChanges {
    type Error = Coded;

    fn try_from(request: IdleRequest) -> Result<Self, Coded> {
        let time = |field, value: Option<f64>| value.map(|value| seconds(field, value)).transpose();
        Ok(Self {
            idle_ttl: time("idle_ttl_s", request.idle_ttl_s)?,
            idle_action: request.idle_action,
            kill_after: time("kill_after_s", request.kill_after_s)?,
            kill_unused: time("kill_unused_s", request.kill_unused_s)?,
            is_pinned: request.pinned,
        })
    }
}

pub fn check_labels(labels: Option<Labels>) -> Result<Labels, Coded> {
    let metadata = labels.unwrap_or_default();
    let fits = |(key, value): (&String, &String)| {
        key.len() <= LONGEST_LABEL_KEY && value.len() <= LONGEST_LABEL_VALUE
    };
    if metadata.len() > MOST_LABELS || !metadata.iter().all(fits) {
        return Err(Code::TooLarge.with(format!(
                "metadata may have {MOST_LABELS} labels, with keys of up to {LONGEST_LABEL_KEY} bytes and values of up \
                 to {LONGEST_LABEL_VALUE}"
            )));
    }
    if metadata.contains_key("") {
        return Err(Code::BadRequest.with("a label's key may not be empty"));
    }
    Ok(metadata)
}

pub fn seconds(field: &str, value: f64) -> Result<Duration, Coded> {
    let duration = Duration::try_from_secs_f64(value).ok().filter(|duration| *duration <= LONGEST_WAIT);
    duration.ok_or_else(|| Code::BadRequest.with(format!("{field} must be from 0 to a year, in seconds")))
}
