//! The commands that make and move sandboxes.

use std::process::ExitCode;

use axum::body::Body;
use futures_util::{StreamExt, stream};
use hyper::Method;
use serde_json::{Value, json};
use torpor_system::{id::Id, output, size::Size};
use torpor_vmm::net::Network;

use super::{
    Context, gateway, pair, seconds,
    select::{Selection, resolve},
};
use crate::{
    api::{
        Client,
        wire::{
            CreateRequest, ForkRequest, IdleRequest, RebootRequest, RollbackRequest, SnapshotRequest,
            Template,
        },
    },
    backend::Backend,
    sandbox::{Event, IdleAction, SandboxInfo, StateName},
    sim,
};

/// Requests in flight when a command names many sandboxes.
const AT_ONCE: usize = 16;
const CAPE: &str = "With --backend cape";

#[derive(clap::Args)]
pub struct Create {
    /// A template or a snapshot [default: default]
    #[arg(value_name = "TEMPLATE", conflicts_with = "template")]
    from: Option<String>,
    /// Another way to give TEMPLATE
    #[arg(short, long)]
    template: Option<String>,
    /// How many sandboxes to create, one after another
    #[arg(short = 'n', long, value_parser = clap::value_parser!(u16).range(1..=1000))]
    count: Option<u16>,
    /// Where the sandbox runs
    #[arg(long, value_enum)]
    backend: Option<Backend>,
    /// A label, kept in the sandbox's metadata
    #[arg(short, long = "label", value_name = "KEY=VALUE", value_parser = pair)]
    labels: Vec<(String, String)>,
    /// An environment variable for every command in the sandbox
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = pair)]
    env: Vec<(String, String)>,
    #[command(flatten)]
    timers: Timers,
    /// What the guest can reach [default: the template's]
    #[arg(long, value_enum)]
    network: Option<Network>,
    #[command(flatten)]
    size: SizeFlags,
    /// Mount a volume, or a directory of the host's. Add :ro to make it read-only
    #[arg(short, long = "volume", value_name = "NAME:/PATH", value_parser = super::volume::mount)]
    volumes: Vec<torpor_protocol::mounts::Mount>,
    /// The container image [default: the pool's]
    #[arg(long, help_heading = CAPE)]
    image: Option<String>,
    /// How many GPUs [default: 0]
    #[arg(long, value_name = "COUNT", help_heading = CAPE)]
    gpus: Option<u32>,
    /// Run this Agentix bundle, a directory on the nodes, in place of the guest agent
    #[arg(long, value_name = "DIR", help_heading = CAPE)]
    bundle: Option<String>,
    #[command(flatten)]
    policy: gateway::Policy,
}

#[derive(clap::Args)]
struct SizeFlags {
    /// Cores, rounded up
    #[arg(long, aliases = ["cpus", "vcpus"], value_name = "CORES", value_parser = cores)]
    cpu: Option<f64>,
    /// Memory, such as 4G
    #[arg(long, value_name = "SIZE")]
    memory: Option<Size>,
    /// The size of its sparse disk, such as 20G
    #[arg(long, value_name = "SIZE")]
    disk: Option<Size>,
}

#[derive(clap::Args)]
struct Timers {
    /// Pause the sandbox once it has been idle for this long; 0 turns this off
    #[arg(long, value_name = "TIME", value_parser = seconds)]
    idle_ttl: Option<f64>,
    /// What to do when --idle-ttl runs out. A new sandbox takes the daemon's idle.action, which is pause by default
    #[arg(long, value_enum)]
    idle_action: Option<IdleAction>,
    /// Kill the sandbox this long from now, even if it is busy; 0 turns this off
    #[arg(long, value_name = "TIME", value_parser = seconds)]
    kill_after: Option<f64>,
    /// Kill the sandbox once it has been idle for this long, whether it is running or paused; 0 turns this off
    #[arg(long, value_name = "TIME", value_parser = seconds)]
    kill_unused: Option<f64>,
    /// Keep the sandbox awake, whatever its guest does
    #[arg(long)]
    pin: bool,
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("changes").required(true).multiple(true)
    .args(["idle_ttl", "idle_action", "kill_after", "kill_unused", "pin", "unpin"])
    .args(["model", "secret", "allow", "deny", "rules", "keep_calls"]))]
pub struct Update {
    id: String,
    #[command(flatten)]
    timers: Timers,
    /// Let a pinned sandbox sleep again
    #[arg(long, conflicts_with = "pin")]
    unpin: bool,
    #[command(flatten)]
    policy: gateway::Policy,
}

#[derive(clap::Args)]
pub struct Snapshot {
    id: String,
    /// A name to use in place of the snapshot's id
    #[arg(value_name = "NAME", conflicts_with = "name")]
    called: Option<String>,
    /// Another way to give NAME
    #[arg(long)]
    name: Option<String>,
    /// Replace an existing snapshot of that name
    #[arg(long)]
    replace: bool,
}

#[derive(clap::Args)]
pub struct Rollback {
    id: String,
    /// The snapshot's name or id. Without it, the sandbox goes back to its last pause
    snapshot: Option<String>,
    /// Go back to this call to a model, which `torpor calls` lists as kept, and send it again
    #[arg(long, value_name = "NUMBER", conflicts_with = "snapshot")]
    call: Option<u64>,
}

#[derive(clap::Args)]
pub struct Reboot {
    id: String,
    /// Boot the disk even if it is damaged, or if the last writes to it are in memory that cannot be restored
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    size: SizeFlags,
}

#[derive(clap::Args)]
pub struct Fork {
    id: String,
    /// How many copies
    #[arg(short = 'n', long, default_value_t = 1)]
    count: usize,
    /// Copy the sandbox as it was at this call to a model, which `torpor calls` lists as kept. Each copy sends it again
    #[arg(long, value_name = "NUMBER")]
    call: Option<u64>,
    /// A label for the copies, which also get the original's labels
    #[arg(short, long = "label", value_name = "KEY=VALUE", value_parser = pair)]
    labels: Vec<(String, String)>,
}

impl Create {
    pub async fn run(self, context: &Context) -> anyhow::Result<()> {
        let mut request = CreateRequest {
            template: self.template.or(self.from),
            backend: self.backend,
            metadata: Some(self.labels.into_iter().collect()),
            env: Some(self.env.into_iter().collect()),
            idle_ttl_s: self.timers.idle_ttl,
            idle_action: self.timers.idle_action,
            kill_after_s: self.timers.kill_after,
            kill_unused_s: self.timers.kill_unused,
            pinned: self.timers.pin.then_some(true),
            network: self.network,
            gateway: None,
            mounts: Some(self.volumes).filter(|mounts| !mounts.is_empty()),
            image: self.image,
            gpus: self.gpus,
            cpu: self.size.cpu,
            memory: self.size.memory,
            disk: self.size.disk,
            bundle: self.bundle,
            task_id: None,
        };
        let (policy, mut views) = (self.policy.into_json()?, Vec::new());
        let created = async {
            for _ in 0..self.count.unwrap_or(1) {
                request.task_id =
                    (self.backend == Some(Backend::Cape)).then(|| format!("torpor-task-{}", Id::random()));
                let view = create(&context.client, &request, policy.as_ref()).await?;
                if let Some(url) = view.runtime_url.as_ref().filter(|_| !context.json) {
                    output::note(format_args!("the bundle answers at {url}"));
                }
                if view.vmm == torpor_vmm::STAND_IN && views.is_empty() {
                    output::note(sim::WARNING);
                }
                if !context.json {
                    output::line(&view.id)?;
                }
                views.push(view);
            }
            anyhow::Ok(())
        }
        .await;
        // Those that were made before a failure stay, so they are told of.
        match (context.json, self.count) {
            (true, Some(_)) => output::json(&views)?,
            (true, None) => views.iter().try_for_each(output::json)?,
            (false, _) => {}
        }
        created
    }
}

/// Shows a CAPE request's way through the queue. Until the reply, only its task id says which it is.
async fn create(
    client: &Client,
    request: &CreateRequest,
    policy: Option<&Value>,
) -> anyhow::Result<SandboxInfo> {
    // The typed request would leave out the values of headers.
    let mut body = serde_json::to_value(request)?;
    policy.into_iter().for_each(|policy| body["gateway"] = policy.clone());
    let created = client.post("/v1/sandboxes", &body);
    let Some(task_id) = &request.task_id else { return created.await };
    let mut events = client.send(Method::GET, "/v1/events", Body::empty()).await?.lines::<Event>();
    let narrate = async {
        while let Some(Ok(Event { event, id, detail, .. })) = events.next().await {
            if let ("cape_state", Some(id), Some(state)) = (event.as_str(), id, detail)
                && let Ok(SandboxInfo { cape: Some(cape), .. }) =
                    client.get(&format!("/v1/sandboxes/{id}")).await
                && cape.task_id == *task_id
            {
                output::note(format_args!("{} is {state}", cape.request_id.unwrap_or_default()));
            }
        }
        std::future::pending().await
    };
    tokio::select! {
        view = created => view,
        never = narrate => never,
    }
}

/// JSON would turn a number that is not finite into null, which asks for the default.
fn cores(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|cores: &f64| cores.is_finite()).ok_or("expected a number")
}

impl Snapshot {
    pub async fn run(self, Context { client, json }: &Context) -> anyhow::Result<()> {
        let path = format!("/v1/sandboxes/{}/snapshots", resolve(client, &self.id).await?);
        let snapshot: Template = client
            .post(
                &path,
                &SnapshotRequest { name: self.name.or(self.called), replace: self.replace.then_some(true) },
            )
            .await?;
        if *json { output::json(&snapshot) } else { Ok(output::line(snapshot.id)?) }
    }
}

impl Rollback {
    pub async fn run(self, Context { client, json }: &Context) -> anyhow::Result<()> {
        let path = format!("/v1/sandboxes/{}/rollback", resolve(client, &self.id).await?);
        let view: SandboxInfo = client
            .post(
                &path,
                &RollbackRequest { snapshot: self.snapshot.map(|name| name.trim().into()), call: self.call },
            )
            .await?;
        if *json { output::json(&view) } else { Ok(()) }
    }
}

impl Fork {
    pub async fn run(self, Context { client, json }: &Context) -> anyhow::Result<()> {
        let path = format!("/v1/sandboxes/{}/fork", resolve(client, &self.id).await?);
        let forks: Vec<SandboxInfo> = client
            .post(
                &path,
                &ForkRequest {
                    count: Some(self.count),
                    call: self.call,
                    metadata: (!self.labels.is_empty()).then(|| self.labels.into_iter().collect()),
                },
            )
            .await?;
        if *json {
            output::json(&forks)
        } else {
            Ok(forks.iter().try_for_each(|fork| output::line(&fork.id))?)
        }
    }
}

impl Update {
    pub async fn run(self, Context { client, json }: &Context) -> anyhow::Result<()> {
        let Timers {
            idle_ttl: idle_ttl_s,
            idle_action,
            kill_after: kill_after_s,
            kill_unused: kill_unused_s,
            pin,
        } = self.timers;
        let (policy, path) =
            (self.policy.into_json()?, format!("/v1/sandboxes/{}", resolve(client, &self.id).await?));
        let request = IdleRequest {
            idle_ttl_s,
            idle_action,
            kill_after_s,
            kill_unused_s,
            pinned: (pin || self.unpin).then_some(pin),
        };
        if let Some(policy) = policy {
            client.put::<SandboxInfo>(&format!("{path}/gateway"), &policy).await?;
        }
        let view: SandboxInfo = client.put(&format!("{path}/idle"), &request).await?;
        if *json { output::json(&view) } else { Ok(()) }
    }
}

impl Reboot {
    pub async fn run(self, Context { client, json }: &Context) -> anyhow::Result<()> {
        let path = format!("/v1/sandboxes/{}/reboot", resolve(client, &self.id).await?);
        let SizeFlags { cpu, memory, disk } = self.size;
        let view: SandboxInfo =
            client.post(&path, &RebootRequest { force: Some(self.force), cpu, memory, disk }).await?;
        if *json { output::json(&view) } else { Ok(()) }
    }
}

pub async fn transition(
    Context { client, json }: &Context,
    selection: Selection,
    verb: &str,
) -> anyhow::Result<ExitCode> {
    let ids = selection.resolve(client, |view| view.state != StateName::Failed).await?;
    let ask =
        async |id: &Id| client.post::<SandboxInfo>(&format!("/v1/sandboxes/{id}/{verb}"), &json!({})).await;
    let (views, status) = for_each(&ids, ask).await;
    if *json {
        output::json(&views)?;
    }
    Ok(status)
}

pub async fn kill(Context { client, .. }: &Context, selection: Selection) -> anyhow::Result<ExitCode> {
    let ids = selection.resolve(client, |_| true).await?;
    let kill = async |id: &Id| {
        let path = format!("/v1/sandboxes/{id}");
        client.delete(&path).await?;
        if let Ok(SandboxInfo { error: Some(why), .. }) = client.get(&path).await {
            output::note(format_args!("{id} stays listed: {why}"));
        }
        Ok(())
    };
    Ok(for_each(&ids, kill).await.1)
}

/// One failure is reported, and does not stop the rest.
async fn for_each<T>(ids: &[Id], ask: impl AsyncFn(&Id) -> anyhow::Result<T>) -> (Vec<T>, ExitCode) {
    let mut outcomes = stream::iter(ids).map(async |id| (id, ask(id).await)).buffered(AT_ONCE);
    let (mut done, mut status) = (Vec::new(), ExitCode::SUCCESS);
    while let Some((id, outcome)) = outcomes.next().await {
        match outcome {
            Ok(value) => done.push(value),
            Err(error) => {
                output::complain(&error.context(id.clone()));
                status = ExitCode::FAILURE;
            }
        }
    }
    (done, status)
}
