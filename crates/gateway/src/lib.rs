//! The gateway: the host's end of every connection that a sandbox with a [`Policy`] makes to the outside.
//!
//! ```text
//!  program ─▶ guest agent ══ tunnel ══▶ Gate ─▶ Terms: may it? with which secrets? ─▶ upstream
//! ```
//!
//! The guest agent is not trusted. All that it says is a name, a port and perhaps a request. The host resolves that name
//! itself, checks the certificate against it, and adds a secret only if the secret is for it.

mod calls;
mod connection;
mod exchange;
mod fetch;
mod gate;
mod headers;
mod mask;
mod pattern;
mod policy;
mod terms;
mod upstream;
mod vault;

use std::{
    io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use serde::Deserialize;
use tokio::sync::Semaphore;
use torpor_common::files;
use torpor_system::{error::warn, id::Id};
use torpor_vmm::net;

pub use self::{
    calls::Call,
    gate::{Gate, Hooks},
    pattern::{Pattern, without},
    policy::{Hidden, MOST_KEPT_CALLS, Policy, PolicyChanges, Rule, Scheme},
    vault::{Api, Model, Secret, Vault, VaultFile},
};

/// The directory in the state directory.
pub const DIR: &str = "gateway";
/// The most connections that all sandboxes share, on top of the few that each can always have.
const SHARED_CONNECTIONS: u64 = 4096;

/// The `[gateway]` table.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    #[serde(with = "humantime_serde")]
    pub deliver_within: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self { deliver_within: Duration::from_secs(60) }
    }
}

/// What all sandboxes' gates share.
pub struct Gateway {
    pub vault: VaultFile,
    /// Has a directory for each sandbox that has a gate. No VMM can reach these, as it can its sandbox's own.
    sandboxes: PathBuf,
    settings: Settings,
    network: net::Settings,
    connections: Arc<Semaphore>,
}

impl Gateway {
    /// It writes nothing until there is something to store. This blocks.
    pub fn open(state_dir: &Path, settings: Settings, network: net::Settings) -> anyhow::Result<Arc<Self>> {
        let dir = state_dir.join(DIR);
        let shared = SHARED_CONNECTIONS.min(torpor_system::file_limit() / 4);
        Ok(Arc::new(Self {
            vault: VaultFile::open(&dir)?,
            sandboxes: dir.join("sandboxes"),
            settings,
            network,
            connections: Semaphore::new(torpor_common::in_memory(shared)).into(),
        }))
    }

    /// Removes what a crash has left of sandboxes that no longer exist. This blocks.
    pub fn sweep(&self, exists: impl Fn(&Id) -> bool) {
        for found in std::fs::read_dir(&self.sandboxes).into_iter().flatten().flatten() {
            if found.file_name().to_string_lossy().parse().is_ok_and(|id| !exists(&id)) {
                warn(files::remove(&found.path()), "cannot tidy up");
            }
        }
    }
}

/// Makes a directory that only the daemon's user can enter, durably.
fn create_private(dir: &Path) -> io::Result<()> {
    let missing = Vec::from_iter(dir.ancestors().take_while(|dir| !dir.exists()));
    std::fs::DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
    missing.into_iter().try_for_each(torpor_system::durable::sync_parent)
}

/// The error for something that a rule forbids. The guest is told `why`.
fn refusal(why: String) -> io::Error {
    io::Error::new(io::ErrorKind::PermissionDenied, why)
}
