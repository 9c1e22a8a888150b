//! Volumes.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use torpor_system::{id::Id, size::Size};
use utoipa::ToSchema;

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct VolumeRequest {
    /// The default is its id.
    pub name: Option<String>,
    /// The most that it may hold: bytes, or text such as `20G`. The default is the daemon's `volumes.size`.
    pub size: Option<Size>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = Volume)]
pub struct VolumeInfo {
    pub id: Id,
    pub name: String,
    pub created_at: String,
    /// The most that it may hold.
    pub size_bytes: u64,
    /// Each file counts as at least 4 KiB.
    pub used_bytes: u64,
    /// The directory on the host that has its files.
    #[schema(value_type = String)]
    pub path: PathBuf,
    /// Those that mount it, in any state.
    pub sandboxes: Vec<Id>,
}
