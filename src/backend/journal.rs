//! The last that a guest has said on its console, and its VMM in its log.

use std::{
    collections::VecDeque,
    io,
    path::PathBuf,
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use serde::{Deserialize, Serialize};
use tokio::{io::AsyncReadExt, task::JoinHandle};
use torpor_common::lock;
use torpor_system::{
    durable::{self, Plausible, Stored},
    output::tame,
};
use torpor_vmm::Vmm;
use utoipa::ToSchema;

const KEPT: usize = 64 << 10;
/// A console that floods is read no faster than a piece in this time.
const PIECE: (usize, Duration) = (16 << 10, Duration::from_millis(5));
/// In a sandbox's directory, once it has failed.
pub const FILE: &str = "logs.json";

/// The end of the guest's console and of the VMM's log, with control characters escaped.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Logs {
    pub console: String,
    pub vmm: String,
}

impl Stored for Logs {
    const FORMAT: u32 = 1;
    const HAS_CHECKSUM: bool = true;
}

impl Plausible for Logs {
    /// It is only shown.
    fn check(&self) -> anyhow::Result<()> {
        Ok(())
    }
}

#[derive(Debug, Default)]
pub struct Journal {
    path: PathBuf,
    console: Mutex<VecDeque<u8>>,
    vmm: Mutex<Weak<Vmm>>,
}

impl Journal {
    pub fn in_dir(dir: &std::path::Path) -> Arc<Self> {
        Self { path: dir.join(FILE), ..Self::default() }.into()
    }

    pub fn attach(&self, vmm: &Arc<Vmm>) {
        *lock(&self.vmm) = Arc::downgrade(vmm);
    }

    /// Keeps what the console carries until the VMM ends, or gives it to another client.
    pub async fn listen(self: &Arc<Self>, vmm: &Vmm) -> Option<JoinHandle<()>> {
        let (mut console, journal) = (vmm.connect_to_console().await.ok()?, self.clone());
        Some(tokio::spawn(async move {
            while console.readable().await.is_ok() {
                let mut piece = Vec::with_capacity(PIECE.0);
                let Ok(1..) = console.read_buf(&mut piece).await else { return };
                journal.add(&piece);
                tokio::time::sleep(PIECE.1).await;
            }
        }))
    }

    fn add(&self, bytes: &[u8]) {
        let mut kept = lock(&self.console);
        let excess = (kept.len() + bytes.len()).saturating_sub(KEPT).min(kept.len());
        kept.drain(..excess);
        kept.extend(bytes);
    }

    /// What was stored at its last failure, and all since. This blocks.
    pub fn read(&self) -> Logs {
        let stored: Logs = durable::load(&self.path).unwrap_or_default();
        let console = String::from_utf8_lossy(lock(&self.console).make_contiguous()).into_owned();
        let vmm = lock(&self.vmm).upgrade().map(|vmm| vmm.log()).unwrap_or_default();
        Logs { console: harmless(&(stored.console + &console)), vmm: harmless(&(stored.vmm + &vmm)) }
    }

    /// Call before the VMM is dropped. This blocks.
    pub fn store(&self) -> io::Result<()> {
        durable::replace(&self.path, &self.read())?;
        (*lock(&self.console), *lock(&self.vmm)) = Default::default();
        Ok(())
    }
}

fn harmless(text: &str) -> String {
    let text = String::from_iter(text.lines().map(|line| tame(line.trim_end_matches('\r')) + "\n"));
    text[text.ceil_char_boundary(text.len().saturating_sub(KEPT))..].into()
}
