//! What a client asks of CAPE.

use serde::{Deserialize, Serialize};
use torpor_system::size::Size;

/// Of GPUs and of cores.
pub const MOST_UNITS: u32 = 4096;
pub const MOST_MEMORY: Size = Size::gib(1 << 20);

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
