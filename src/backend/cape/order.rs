//! What a client asks of CAPE.

use serde::{Deserialize, Serialize};

/// Whatever is unset is the pool's to choose.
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
