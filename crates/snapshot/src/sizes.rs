//! What a snapshot costs on disk.

use std::{collections::HashMap, io, os::unix::fs::MetadataExt, path::Path};

use fs_err as fs;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// The sizes of a snapshot directory. A file is inherited if it is also named elsewhere, as a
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

impl Sizes {
    pub(super) fn measure(dir: &Path) -> io::Result<Self> {
        let mut inodes = HashMap::new();
        for entry in fs::read_dir(dir)? {
            let entry = entry?;
            let found = entry.metadata()?;
            inodes.entry(found.ino()).or_insert((found, 0)).1 += 1;
        }
        let mut sizes = Self { generations: 1, ..Self::default() };
        for (found, names) in inodes.into_values() {
            let allocated = found.blocks() * 512;
            sizes.files += names;
            sizes.logical_bytes += found.len() * names;
            sizes.cumulative_bytes += allocated;
            if found.nlink() > names {
                sizes.inherited_bytes += found.len() * names;
            } else {
                sizes.disk_bytes += allocated;
            }
        }
        Ok(sizes)
    }
}
