//! What a CAPE sandbox keeps on disk about its request.

use std::path::{Path, PathBuf};

use anyhow::ensure;
use serde::{Deserialize, Serialize};
use torpor_protocol::Secret;
use torpor_snapshot::fsck::Findings;
use torpor_system::{
    durable::{self, Plausible, Stored},
    entry::Entry,
    id::Id,
};

use super::{cli::RequestId, order::Order};

/// Durable before anything that it names exists. The default stands for one that is damaged.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RequestRecord {
    pub order: Order,
    /// Another controller could know the same id as somebody else's request.
    pub controller_url: String,
    pub port: u16,
    pub meta_dir: PathBuf,
    pub workspace: PathBuf,
    pub secret: Secret,
    pub request: Option<RequestId>,
    /// The node's address, once the workload has answered there.
    pub node: Option<String>,
    pub failure: Option<String>,
    /// CAPE has confirmed that the request is not live.
    pub released: bool,
}

impl Stored for RequestRecord {
    const FORMAT: u32 = 1;
    const HAS_CHECKSUM: bool = true;
}

impl Plausible for RequestRecord {
    fn check(&self) -> anyhow::Result<()> {
        // A release removes both, and each is named after the sandbox.
        let [meta, workspace] =
            [&self.meta_dir, &self.workspace].map(|dir| dir.file_name()?.to_str()?.parse::<Id>().ok());
        let is_blank = self.meta_dir.as_os_str().is_empty() && self.workspace.as_os_str().is_empty();
        ensure!(is_blank || meta.is_some() && meta == workspace, "its directories are not a sandbox's own");
        let id = self.request.as_ref().map(ToString::to_string);
        ensure!(id.is_none_or(|id| id.starts_with("req-")), "its request's id is not one");
        Ok(())
    }
}

impl RequestRecord {
    /// Checks the record in a sandbox's directory, and gives the paths there that are CAPE's.
    pub fn fsck(entry: &Entry, findings: &mut Findings) -> Vec<PathBuf> {
        let path = Self::path(&entry.dir);
        findings.loaded(&path, durable::load::<Self>(&path));
        findings.unfinished(&durable::draft_of(&path));
        vec![durable::draft_of(&path), path.with_extension("receipt"), path]
    }

    pub fn path(dir: &Path) -> PathBuf {
        dir.join("cape.json")
    }
}
