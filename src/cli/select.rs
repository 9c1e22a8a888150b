//! Finding the sandboxes that a command line means.

use anyhow::{bail, ensure};
use torpor_system::id::Id;

use crate::{
    api::Client,
    sandbox::{SandboxInfo, StateName},
};

#[derive(clap::Args)]
#[group(required = true, multiple = true)]
pub struct Selection {
    /// Sandbox ids, or prefixes of them
    #[arg(value_name = "ID", conflicts_with_all = ["labels", "all", "state"])]
    ids: Vec<String>,
    /// Every sandbox with this label; repeat it to need several
    #[arg(short, long = "label", value_name = "KEY[=VALUE]")]
    labels: Vec<String>,
    /// Every sandbox
    #[arg(short, long, conflicts_with = "labels")]
    all: bool,
    /// Every sandbox in this state
    #[arg(long, value_enum)]
    state: Option<StateName>,
}

impl Selection {
    /// One prefix that matches nothing fails the whole selection, before anything is done. Those
    /// that are not named by id must be `fit`.
    pub async fn resolve(&self, client: &Client, fit: fn(&SandboxInfo) -> bool) -> anyhow::Result<Vec<Id>> {
        if self.ids.is_empty() {
            return Ok(labelled(client, &self.labels)
                .await?
                .into_iter()
                .filter(|view| fit(view) && self.state.is_none_or(|state| view.state == state))
                .map(|view| view.id)
                .collect());
        }
        futures_util::future::try_join_all(self.ids.iter().map(|prefix| resolve(client, prefix))).await
    }
}

pub async fn labelled(client: &Client, labels: &[String]) -> anyhow::Result<Vec<SandboxInfo>> {
    let mut views: Vec<SandboxInfo> = client.get("/v1/sandboxes").await?;
    views.retain(|view| {
        labels.iter().all(|label| match label.split_once('=') {
            Some((key, value)) => view.metadata.get(key).is_some_and(|found| found == value),
            None => view.metadata.contains_key(label),
        })
    });
    Ok(views)
}

/// A whole id is taken as it is, whether or not it exists.
pub async fn resolve(client: &Client, prefix: &str) -> anyhow::Result<Id> {
    // Ids get pasted with a space, or read from a file with CRLF line ends.
    let prefix = prefix.trim();
    ensure!(!prefix.is_empty(), "the sandbox's id is empty");
    if let Ok(id) = prefix.parse() {
        return Ok(id);
    }
    let views = labelled(client, &[]).await?;
    let mut found: Vec<_> =
        views.into_iter().map(|view| view.id).filter(|id| id.as_str().starts_with(prefix)).collect();
    match found.len() {
        0 => bail!("there is no sandbox {prefix:?}; see `torpor ls`"),
        1 => Ok(found.remove(0)),
        count => bail!("{prefix:?} is ambiguous: {count} sandboxes' ids start with it"),
    }
}
