//! The memory method: clones that share pages, and pauses that write only what changed.
//!
//! Guest RAM is a private mapping of a file, the *base*. Pages that the guest writes become
//! anonymous, so the kernel's page tables already list them. A capture writes those of them that
//! differ from what is stored
//!
//! - straight into the base, if nothing else uses it, or else
//! - into a new *layer*. The layers are laid over the base at the next restore.
//!
//! Layers that have grown large beside their base are merged into one of the sandbox's own. Those of a
//! sandbox that stays paused are packed.
//!
//! Sharing is counted by the file system. Every user of a base or a layer holds a hard link to it for as
//! long as it needs it, and only a link's holder makes more, so a count of one cannot race.

pub mod archive;
mod base;
mod capture;
mod changes;
mod copy;
pub mod extents;
pub mod fsck;
mod layer;
mod manifest;
mod merge;
mod migrate;
mod pack;
mod prepare;
mod sizes;
mod stack;
mod sum;
mod vm_dir;

pub use base::capture_base;
pub use capture::{Captured, Unsynced, capture};
pub use copy::Copy;
pub use manifest::Facts;
pub use merge::{merge, merge_cost};
pub use pack::{pack, pack_cost, trim};
pub use prepare::{
    Prepared, complete_sums, prepare, saved_by, stored_facts, verify, verify_disk, verify_in_full,
};
use serde::{Deserialize, Serialize};
pub use sizes::Sizes;
pub use sum::Sums;
use torpor_vmm::Release;
use utoipa::ToSchema;
pub use vm_dir::{Part, VmDir};

/// How a VMM's memory is saved.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Method {
    /// torpor writes the pages that changed.
    Diff,
    /// The VMM writes all of guest RAM.
    Full,
}

/// A VMM, and the method that has been proved for it on the state directory's file system.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProvenVmm {
    pub vmm: Release,
    pub method: Method,
}

impl ProvenVmm {
    /// Whether layers can be laid over the base at a restore. If not, they are merged first.
    fn overlays(&self) -> bool {
        self.method == Method::Diff && self.vmm.takes_overlays()
    }
}
