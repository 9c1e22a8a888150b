//! The memory method: clones that share pages, and pauses that write only what changed.
//!
//! Guest RAM is a private mapping of a file, the *base*. Pages that the guest writes become
//! anonymous, so the kernel's page tables already list them. A capture writes those pages
//!
//! - straight into the base, if nothing else uses it, or else
//! - into a sparse *diff*, which is copied over the base at the next restore.
//!
//! Writing into the base under a live VMM is safe: the guest sees only its own copies of those
//! pages, and they stay anonymous, so a capture that fails half way is simply done again. A diff
//! that has grown large is merged into a base of the sandbox's own.
//!
//! Sharing is counted by the file system. Every user of a base holds a hard link to it for as long
//! as its VMM may map it, and only a link's holder makes more, so a count of one cannot race.

mod base;
mod capture;
pub mod extents;
pub mod fsck;
mod image;
mod manifest;
mod merge;
mod sizes;

use serde::{Deserialize, Serialize};

pub use base::capture_base;
use capture::Captured;
pub use capture::{Copy, capture};
pub use image::Image;
pub use manifest::Manifest;
pub use merge::{merge_cost, prepare, settle, verify};
pub use sizes::Sizes;

use crate::vmm::Release;

/// How a VMM's memory is saved.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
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
    /// Whether a restore takes the memory file's holes from the base. If not, the memory file is
    /// made a second name for the base, which is right however it is read.
    fn overlays(&self) -> bool {
        self.method == Method::Diff && self.vmm.lays_diffs()
    }
}
