//! `torpor sizes` and `torpor df`.

use serde_json::Value;
use torpor_snapshot::Sizes;
use torpor_system::{
    error::{Code, Coded},
    id::Id,
    output::{self, NONE, or_none},
    size::Size,
};

use super::{Context, report::Subjects, select::labelled};
use crate::{backend::SnapshotSizes, observe::cube, sandbox::StoreUsage, template::check_name};

const HEADER: [&str; 9] =
    ["ID", "PAUSES", "LOGICAL", "DISK", "EXCLUSIVE", "INHERITED", "CUMULATIVE", "WRITTEN", "FILES"];

fn row(name: String, pauses: Option<u64>, sizes: Option<&Sizes>, written: Option<u64>) -> [String; 9] {
    let size = |pick: fn(&Sizes) -> Option<u64>| or_none(sizes.and_then(pick).map(Size));
    [
        name,
        or_none(pauses),
        size(|sizes| Some(sizes.logical_bytes)),
        size(|sizes| Some(sizes.disk_bytes)),
        size(|sizes| sizes.exclusive_bytes),
        size(|sizes| Some(sizes.inherited_bytes)),
        size(|sizes| Some(sizes.cumulative_bytes)),
        or_none(written.map(Size)),
        or_none(sizes.map(|sizes| sizes.files)),
    ]
}

pub async fn sizes(context: &Context, subjects: Subjects) -> anyhow::Result<()> {
    if let Some(name) = subjects.id.as_deref().map(str::trim) {
        if cube::is_id(name) {
            return cube_sizes(context, name).await;
        }
        if let Some(sizes) = template_sizes(context, name).await? {
            return if context.json {
                output::json(&sizes)
            } else {
                Ok(output::table(HEADER, [row(name.into(), None, Some(&sizes), None)])?)
            };
        }
    }
    let sandbox = |id: Id, recorded: Option<SnapshotSizes>| match recorded {
        Some(recorded) => {
            row(id.to_string(), Some(recorded.pause_seq), Some(&recorded.sizes), Some(recorded.written_bytes))
        }
        None => row(id.to_string(), Some(0), None, None),
    };
    subjects.show(context, "snapshot-sizes", HEADER, sandbox).await
}

/// Gives nothing unless `name` is a template's, and starts no sandbox's id.
async fn template_sizes(Context { client, .. }: &Context, name: &str) -> anyhow::Result<Option<Sizes>> {
    if check_name(name).is_err() {
        return Ok(None);
    }
    let sizes = match client.get(&format!("/v1/templates/{name}/snapshot-sizes")).await {
        Err(error) if Coded::from(&error).code == Code::TemplateNotFound => {
            return Ok(None);
        }
        sizes => sizes?,
    };
    Ok(labelled(client, &[])
        .await?
        .iter()
        .all(|sandbox| !sandbox.id.as_str().starts_with(name))
        .then_some(sizes))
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

#[derive(clap::Args)]
pub struct Df {
    /// Give each sandbox, snapshot, template and volume a row
    #[arg(short, long)]
    verbose: bool,
}

impl Df {
    pub async fn run(self, Context { client, json }: &Context) -> anyhow::Result<()> {
        if *json {
            return output::json(&client.get::<Value>("/v1/usage").await?);
        }
        let usage: StoreUsage = client.get("/v1/usage").await?;
        let mut rows = Vec::new();
        for (one, many, holders) in [
            ("sandbox", "sandboxes", usage.sandboxes),
            ("snapshot", "snapshots", usage.snapshots),
            ("template", "templates", usage.templates),
            ("volume", "volumes", usage.volumes),
        ] {
            if self.verbose {
                rows.extend(holders.each.into_iter().map(|holder| {
                    (one, holder.name.unwrap_or(holder.id.to_string()), holder.exclusive_bytes)
                }));
            } else {
                rows.push((many, holders.each.len().to_string(), holders.bytes));
            }
        }
        rows.extend([("shared", NONE.into(), usage.shared_bytes), ("total", NONE.into(), usage.total_bytes)]);
        let rows = rows.into_iter().map(|(kind, which, bytes)| [kind.into(), which, Size(bytes).to_string()]);
        Ok(output::table(["KIND", if self.verbose { "NAME" } else { "COUNT" }, "SIZE"], rows)?)
    }
}
