//! Volumes and host directories, which sandboxes mount. A volume is a directory in the state directory.
//!
//! [`torpor_protocol::mounts`] describes the calls that a guest makes. The guest is not trusted, so the host itself keeps
//! each call inside its mount, and within what that mount allows.

mod file;
mod mounts;
mod store;
mod tree;
mod volume;

use std::path::{Path, PathBuf};

use serde::Deserialize;
use torpor_system::size::Size;

pub use self::{
    mounts::{Mounted, check_mounts},
    store::Volumes,
    tree::Tree,
    volume::{Volume, VolumeRecord},
};

/// The directory in the state directory.
pub const DIR: &str = "volumes";

/// The `[volumes]` table.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Of a volume that is created with none.
    pub size: Size,
    /// The directories whose contents clients may mount.
    pub host_prefixes: Vec<PathBuf>,
}

impl Default for Settings {
    fn default() -> Self {
        Self { size: Size::gib(100), host_prefixes: Vec::new() }
    }
}

impl Settings {
    /// `state_dir` is canonical.
    fn check(&self, state_dir: &Path) -> anyhow::Result<()> {
        for prefix in &self.host_prefixes {
            let real = prefix.canonicalize().unwrap_or(prefix.clone());
            anyhow::ensure!(
                prefix.is_absolute() && !real.starts_with(state_dir) && !state_dir.starts_with(real),
                "volumes.host_prefixes cannot have {}; each must be an absolute path that neither holds the state \
                 directory nor is in it",
                prefix.display()
            );
        }
        Ok(())
    }
}
