//! What a CAPE sandbox keeps on disk about its request.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::cli::RequestId;
use crate::{guest::Secret, host::durable::Stored};

/// What a client asks of CAPE. Whatever is unset is the pool's to choose.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Order {
    pub image: Option<String>,
    pub gpus: u32,
    pub cpu_cores: Option<u32>,
    pub memory_gib: Option<u64>,
    /// An Agentix bundle, to run in place of the guest agent.
    pub bundle: Option<String>,
    pub task_id: Option<String>,
}

/// Durable before anything that it names exists. The default stands for one that is damaged.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Record {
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

impl Stored for Record {
    const FORMAT: u32 = 1;
}

impl Record {
    pub fn path(dir: &Path) -> PathBuf {
        dir.join("cape.json")
    }
}
