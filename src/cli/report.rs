//! The commands that only read. With `--json` they print the daemon's own replies.

use std::collections::BTreeMap;

use anyhow::bail;
use axum::body::Body;
use futures_util::TryStreamExt;
use hyper::Method;
use serde::de::DeserializeOwned;
use serde_json::Value;
use torpor_diff::{Change, Kind};
use torpor_system::{
    error::{Code, Coded},
    id::Id,
    output::{self, or_none},
    size::Size,
};

use super::{
    Context,
    select::{labelled, resolve},
};
use crate::{
    api::wire,
    api::wire::Health,
    backend::{Logs, Stall},
    metrics::Metrics,
    sandbox::{Event, StateName},
    scheduler::Resource,
};

const HEALTH_WAIT: std::time::Duration = std::time::Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Ls {
    /// Only those with this label; repeat it to need several
    #[arg(short, long = "label", value_name = "KEY[=VALUE]")]
    labels: Vec<String>,
    /// Only those in this state
    #[arg(long, value_enum)]
    state: Option<StateName>,
    /// Print only the ids
    #[arg(short, long)]
    quiet: bool,
}

#[derive(clap::Args)]
pub struct Subjects {
    /// The sandbox to show; `sizes` also takes a snapshot, a template or a CubeSandbox id. By default every sandbox is
    /// shown, and --json prints an object keyed by id
    pub id: Option<String>,
}

impl Ls {
    pub async fn run(self, context: &Context) -> anyhow::Result<()> {
        let mut views = labelled(&context.client, &self.labels).await?;
        views.retain(|view| self.state.is_none_or(|state| view.state == state));
        if context.json {
            return output::json(&views);
        }
        if self.quiet {
            return Ok(views.iter().try_for_each(|view| output::line(&view.id))?);
        }
        // A VMM that is being proved would hold the listing up.
        if let Ok(Ok(health)) =
            tokio::time::timeout(HEALTH_WAIT, context.client.get::<Health>("/v1/health")).await
        {
            health.old_vmms.iter().for_each(output::note);
        }
        let rows = views.into_iter().map(|view| {
            let labels: Vec<_> =
                view.metadata.iter().map(|(key, value)| format!("{key:.40}={value:.40}")).collect();
            let stall = match &view.stalled {
                Some(why) if *why == Stall::explain(Resource::Memory).message => " (host memory full)",
                Some(_) => " (host disk full)",
                None => "",
            };
            [
                view.id.to_string(),
                format!("{}{stall}", view.state),
                view.template,
                Size(view.memory_bytes).to_string(),
                view.vmm,
                or_none(view.vmm_pid),
                output::age(&view.created_at),
                or_none(view.parent),
                or_none(view.why),
                labels.join(","),
            ]
        });
        Ok(output::table(
            ["ID", "STATE", "TEMPLATE", "MEMORY", "VMM", "PID", "AGE", "PARENT", "WHY", "LABELS"],
            rows,
        )?)
    }
}

pub async fn inspect(Context { client, .. }: &Context, id: &str) -> anyhow::Result<()> {
    output::json(&client.get::<Value>(&format!("/v1/sandboxes/{}", resolve(client, id).await?)).await?)
}

pub async fn logs(Context { client, json }: &Context, id: &str) -> anyhow::Result<()> {
    let logs: Logs = client.get(&format!("/v1/sandboxes/{}/logs", resolve(client, id).await?)).await?;
    if *json {
        return output::json(&logs);
    }
    let mut lines = [("console", &logs.console), ("vmm", &logs.vmm)]
        .into_iter()
        .flat_map(|(source, text)| text.lines().map(move |line| format!("{source}: {line}")));
    Ok(lines.try_for_each(output::line)?)
}

pub async fn diff(Context { client, json }: &Context, id: &str, other: Option<String>) -> anyhow::Result<()> {
    let mut other = other.map(|name| name.trim().to_owned());
    // A template's whole name comes before the start of a sandbox's id.
    let templates: Vec<wire::Template> = client.get("/v1/templates").await?;
    if let Some(name) = other.as_mut().filter(|name| templates.iter().all(|template| template.name != **name))
        && let Ok(id) = resolve(client, name).await
    {
        *name = id.to_string();
    }
    let query = serde_urlencoded::to_string(wire::DiffQuery { other })?;
    let changes: Vec<Change> =
        client.get(&format!("/v1/sandboxes/{}/diff?{query}", resolve(client, id).await?)).await?;
    if *json {
        return output::json(&changes);
    }
    for Change { path, change, is_dir } in changes {
        let letter = match change {
            Kind::Added => 'A',
            Kind::Changed => 'C',
            Kind::Removed => 'D',
        };
        output::line(format!(
            "{letter} {}{}",
            output::tame(&path),
            if is_dir && path != "/" { "/" } else { "" }
        ))?;
    }
    Ok(())
}

pub async fn metrics(context: &Context, subjects: Subjects) -> anyhow::Result<()> {
    let header = ["ID", "CPU", "VCPU", "RSS", "PSS", "PRIVATE", "DISK READ", "DISK WRITE"];
    subjects
        .show(context, "metrics", header, |id, metrics: Metrics| {
            let total = |name| Size(metrics.devices.values().filter_map(|counters| counters.get(name)).sum());
            [
                id.to_string(),
                format!("{:.2}s", metrics.cpu_seconds),
                format!("{:.2}s", metrics.vcpu_seconds),
                Size(metrics.memory.rss_bytes).to_string(),
                Size(metrics.memory.pss_bytes).to_string(),
                Size(metrics.memory.private_bytes).to_string(),
                total("read_bytes").to_string(),
                total("write_bytes").to_string(),
            ]
        })
        .await
}

impl Subjects {
    pub async fn show<T: DeserializeOwned, const N: usize>(
        self,
        Context { client, json }: &Context,
        route: &str,
        header: [&str; N],
        row: impl Fn(Id, T) -> [String; N],
    ) -> anyhow::Result<()> {
        let ids = match &self.id {
            Some(prefix) => vec![resolve(client, prefix).await?],
            None => labelled(client, &[]).await?.into_iter().map(|view| view.id).collect(),
        };
        let was_killed =
            |error: &anyhow::Error| self.id.is_none() && Coded::from(error).code == Code::SandboxNotFound;
        let mut replies = Vec::new();
        for id in ids {
            match client.get::<Value>(&format!("/v1/sandboxes/{id}/{route}")).await {
                Err(error) if was_killed(&error) => {}
                reply => replies.push((id, reply?)),
            }
        }
        match (json, &self.id) {
            (true, Some(_)) => output::json(&replies[0].1),
            (true, None) => output::json(&BTreeMap::from_iter(replies)),
            (false, _) => {
                let rows = replies.into_iter().map(|(id, reply)| Ok(row(id, serde_json::from_value(reply)?)));
                Ok(output::table(header, rows.collect::<anyhow::Result<Vec<_>>>()?)?)
            }
        }
    }
}

pub async fn events(context: &Context) -> anyhow::Result<()> {
    let mut events = context.client.send(Method::GET, "/v1/events", Body::empty()).await?.lines::<Value>();
    while let Some(event) = events.try_next().await? {
        if context.json {
            output::line(event)?;
            continue;
        }
        let Event { time, event, id, state, template, detail, duration_ms, error } =
            serde_json::from_value(event)?;
        let words = [
            id.map(|id| id.to_string()).or(template),
            Some(event),
            state.map(|state| format!("-> {state}")),
            duration_ms.map(|ms| format!("in {ms:.1} ms")),
            detail.map(|detail| format!("({detail})")),
            error.map(|error| format!("error: {error}")),
        ];
        output::line(output::tame(&format!(
            "{time} {}",
            words.into_iter().flatten().collect::<Vec<_>>().join(" ")
        )))?;
    }
    bail!("the daemon has stopped")
}
