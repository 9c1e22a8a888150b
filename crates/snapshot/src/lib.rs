//! Checkpoints: a guest's RAM, devices and disk at one instant.
//!
//! A [`Checkpoint`] is a manifest that names files. RAM is a *base* under *layers* of changed pages, and the disk is
//! layers of changed blocks. A VMM maps the base privately and writes to a private overlay of the disk, so it changes
//! none of those files. A [`capture`] adds one layer of each, and a [`Job`] later tidies the layers up.
//!
//! Each file's name has its checksum. Checkpoints share a file by hard links, so the file system frees it when its
//! last user has gone. Only `in_place` ever changes such a file.

pub mod archive;
mod capture;
mod check;
mod checkpoint;
mod compact;
mod disk;
pub mod fsck;
mod image;
mod in_place;
mod layer;
mod migrate;
mod name;
mod page;
mod ram;
mod restore;
mod sizes;
mod stack;
mod sum;
mod vm_dir;

pub use capture::{Captured, Facts, Purpose, Unsettled, capture, finish_closed};
pub use check::Depth;
pub use checkpoint::{Checkpoint, Part, Vm};
pub use compact::{Job, Policy, Rewrite};
pub use disk::LARGE as LARGE_DISK_CHANGE;
pub use image::Image;
pub use restore::Restore;
use serde::{Deserialize, Serialize};
pub use sizes::Sizes;
use torpor_vmm::Release;
use utoipa::ToSchema;
pub use vm_dir::VmDir;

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
