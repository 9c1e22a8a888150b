//! The commands that only read. With `--json` they print the daemon's own replies.

use std::collections::BTreeMap;

use anyhow::bail;
use axum::body::Body;
use futures_util::TryStreamExt;
use hyper::Method;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{
    Context,
    select::{labelled, resolve},
};
use crate::{
    backend::SnapshotSizes,
    host::{
        error::{Code, Coded},
        id::Id,
        output::{self, or_none},
        size::Size,
    },
    metrics::Metrics,
    observe::cube,
    sandbox::{Event, StateName},
};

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
    /// One sandbox; `sizes` also takes a CubeSandbox id. Without it, all are shown, and JSON is an object keyed by id
    id: Option<String>,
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
        let rows = views.into_iter().map(|view| {
            let labels: Vec<_> =
                view.metadata.iter().map(|(key, value)| format!("{key:.40}={value:.40}")).collect();
            [
                view.id.to_string(),
                view.state.to_string(),
                view.template,
                Size(view.memory_bytes).to_string(),
                view.vmm,
                or_none(view.vmm_pid),
                output::age(&view.created_at),
                labels.join(","),
            ]
        });
        Ok(output::table(["ID", "STATE", "TEMPLATE", "MEMORY", "VMM", "PID", "AGE", "LABELS"], rows)?)
    }
}

pub async fn inspect(Context { client, .. }: &Context, id: &str) -> anyhow::Result<()> {
    output::json(&client.get::<Value>(&format!("/v1/sandboxes/{}", resolve(client, id).await?)).await?)
}

pub async fn sizes(context: &Context, subjects: Subjects) -> anyhow::Result<()> {
    if let Some(id) = subjects.id.as_deref().map(str::trim).filter(|id| cube::is_id(id)) {
        return cube_sizes(context, id).await;
    }
    let header =
        ["ID", "PAUSES", "LOGICAL", "DISK", "EXCLUSIVE", "INHERITED", "CUMULATIVE", "WRITTEN", "FILES"];
    subjects
        .show(context, "snapshot-sizes", header, |id, recorded: Option<SnapshotSizes>| {
            let size =
                |pick: fn(&SnapshotSizes) -> Option<u64>| or_none(recorded.as_ref().and_then(pick).map(Size));
            [
                id.to_string(),
                recorded.as_ref().map_or(0, |recorded| recorded.pause_seq).to_string(),
                size(|recorded| Some(recorded.sizes.logical_bytes)),
                size(|recorded| Some(recorded.sizes.disk_bytes)),
                size(|recorded| recorded.sizes.exclusive_bytes),
                size(|recorded| Some(recorded.sizes.inherited_bytes)),
                size(|recorded| Some(recorded.sizes.cumulative_bytes)),
                size(|recorded| Some(recorded.written_bytes)),
                or_none(recorded.as_ref().map(|recorded| recorded.sizes.files)),
            ]
        })
        .await
}

async fn cube_sizes(Context { client, json }: &Context, id: &str) -> anyhow::Result<()> {
    let reply: Value = client.get(&format!("/v1/cube/sandboxes/{id}/snapshot-sizes")).await?;
    if *json {
        return output::json(&reply);
    }
    let sizes: cube::Sizes = serde_json::from_value(reply)?;
    let size = |bytes: Option<u64>| or_none(bytes.map(Size));
    output::table(
        ["ID", "LAYOUT", "LOGICAL", "DISK", "INHERITED", "CUMULATIVE", "GENERATIONS", "FILES"],
        [[
            id.into(),
            or_none(sizes.layout),
            size(sizes.logical_bytes),
            size(sizes.disk_bytes),
            size(sizes.inherited_bytes),
            size(sizes.cumulative_bytes),
            or_none(sizes.generations),
            or_none(sizes.files),
        ]],
    )?;
    sizes.reason.iter().for_each(output::note);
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
    async fn show<T: DeserializeOwned, const N: usize>(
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
