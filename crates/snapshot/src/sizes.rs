//! What a checkpoint costs on disk.

use std::{io, os::unix::fs::MetadataExt};

use fs_err as fs;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Checkpoint, name::Kind};

/// The sizes of the files that hold a saved guest. A file is inherited if it is also named elsewhere, as a
/// template's memory is.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Sizes {
    /// Apparent size of all files.
    pub logical_bytes: u64,
    /// Allocated bytes of the files that are not inherited, each inode once.
    pub disk_bytes: u64,
    /// Apparent size of the inherited files.
    pub inherited_bytes: u64,
    /// Allocated bytes of all files, each inode once.
    pub cumulative_bytes: u64,
    /// Generations on disk. Each pause replaces the one before.
    pub generations: u64,
    pub files: u64,
    /// What killing the sandbox, or removing the template, would free now.
    pub exclusive_bytes: Option<u64>,
}

impl Checkpoint {
    /// How much of its RAM a restore writes into the VMM. The rest is only mapped.
    pub fn layered_bytes(&self) -> anyhow::Result<u64> {
        Ok(self.ram()?.1.covered().bytes())
    }

    /// Of its manifest and its files, but for the root and the kernel.
    pub fn sizes(&self) -> io::Result<Sizes> {
        let names = self.names().into_iter().filter(|name| ![Kind::Root, Kind::Boot].contains(&name.kind));
        let mut sizes = Sizes { generations: 1, ..Sizes::default() };
        for path in names.map(|name| self.path(name)).chain([self.dir.manifest()]) {
            let found = fs::metadata(path)?;
            sizes.files += 1;
            sizes.logical_bytes += found.len();
            sizes.cumulative_bytes += found.blocks() * 512;
            if found.nlink() > 1 {
                sizes.inherited_bytes += found.len();
            } else {
                sizes.disk_bytes += found.blocks() * 512;
            }
        }
        Ok(sizes)
    }
}
