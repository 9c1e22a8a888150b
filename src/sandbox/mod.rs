//! The lifecycle of a sandbox.
//!
//! ```text
//!  Creating ───────▶ Running ───────▶ Pausing ───────▶ Paused ───────▶ Resuming
//!     │               │ ▲ ▲              │               ▲                │ │
//!     ▼ failure       │ │ ╰── failure ───╯               ╰─── failure ────╯ │
//!   Gone              │ ╰───────────────────────────────────────────────────╯
//!                     ▼ the VMM ends, or the guest has lost its memory
//!                   Failed ── rollback or reboot ──▶ Paused
//!
//!  a new daemon, or a VMM that is silent after a freeze ──▶ Unconfirmed ──▶ Running, Paused or Failed
//!  a kill, in any state ──▶ Gone, or Remains while something cannot be released ──▶ Gone
//! ```
//!
//! One task, the sandbox's [`owner`], makes every move. Clients ask it through a [`Handle`], and wait
//! for room with the scheduler themselves. The idle timer and the scheduler ask for pauses too. Such a
//! pause is a *sleep*, and the owner ends it when the guest has something to do. A kill has
//! a channel of its own, cuts into any operation, and waits for that operation's jobs.

mod client;
mod diff;
mod events;
mod exec;
mod factory;
pub mod fsck;
mod gateway;
mod handle;
mod info;
mod owner;
mod processes;
mod record;
mod recovery;
mod registry;
mod sizes;
mod templates;
mod timers;
mod transfer;
mod upgrades;
mod usage;
mod why;

use std::sync::Arc;

pub use client::GuestClient;
pub use events::Event;
pub use factory::{Factory, Spec};
pub use handle::Handle;
pub use info::{SandboxInfo, StateName};
pub use processes::{Outputs, Parting, Reading};
pub use record::{Labels, Ports};
pub use recovery::Recovered;
pub use registry::Registry;
pub use templates::{BUILDS_DIR, Built, Templates};
pub use timers::TimerChanges;
pub use transfer::{Imported, Subject};
pub use upgrades::OldVmm;
pub use usage::StoreUsage;
pub use why::Why;

pub use crate::config::IdleAction;
use crate::{binaries::Binaries, config::Config};

/// All that a daemon offers.
pub struct Services {
    pub config: Config,
    pub sandboxes: Arc<Registry>,
    pub factory: Factory,
    pub templates: Arc<Templates>,
}

impl Services {
    pub fn volumes(&self) -> &Arc<torpor_volumes::Volumes> {
        &self.factory.microvms.volumes
    }

    pub fn binaries(&self) -> &Binaries {
        &self.factory.microvms.binaries
    }
}
