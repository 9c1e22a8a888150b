//! The lifecycle of a sandbox.
//!
//! ```text
//!  creating ───────▶ running ───────▶ pausing ───────▶ paused ───────▶ resuming
//!     │               │ ▲ ▲              │               ▲                │ │
//!     ▼ failure       │ │ ╰── failure ───╯               ╰─── failure ────╯ │
//!   (gone)            │ ╰───────────────────────────────────────────────────╯
//!                     ▼ the VMM ends, or the guest has lost its memory
//!                   failed ── rollback ──▶ paused ──▶ resuming
//! ```
//!
//! One task, the sandbox's [`owner`], makes every move. Clients ask it for a pause, a resume, a
//! snapshot or a rollback; an exec asks for a resume; the idle timer and memory [`admission`] ask
//! for a pause. A kill has a channel of its own, cuts into any of them, and ends every state.
//!
//! A running sandbox that a new daemon has not yet heard from shows as `resuming`. A killed one whose
//! machine cannot be released yet gets a new owner, and shows as `failed` until it can.

mod activity;
mod admission;
mod events;
pub mod fsck;
mod handle;
mod lease;
mod owner;
mod record;
mod recovery;
mod service;
mod state;
mod templates;

pub use admission::Usage;
pub use events::Event;
pub use handle::{Handle, SandboxInfo};
pub use lease::Lease;
pub use record::Labels;
pub use service::{Sandboxes, Spec};
pub use state::State;

pub use crate::config::IdleAction;
