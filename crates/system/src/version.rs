//! Modification times as version numbers.
//!
//! rsync takes a file to be unchanged if its length and the second of its time are. A sandbox can
//! pause many times in one second, and its large files keep their lengths. So a file that has changed
//! is given a second drawn from the years 2000 to 2016. Any later write replaces that with the present.

use std::{
    io,
    os::unix::fs::MetadataExt,
    path::Path,
    time::{Duration, UNIX_EPOCH},
};

use fs_err as fs;

const FIRST: i64 = 946_684_800;
const COUNT: i64 = 1 << 29;

/// Seconds since 1970.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Version(pub i64);

impl Version {
    pub fn random() -> Self {
        Self::from_hash(u64::from_ne_bytes(torpor_common::random()))
    }

    pub fn from_hash(hash: u64) -> Self {
        Self(FIRST + hash.cast_signed().rem_euclid(COUNT))
    }

    /// The file's version, which is a new one if it has been written since the last. A file with
    /// several names is in another's manifest already, and keeps its time.
    pub fn settle(path: &Path) -> io::Result<Self> {
        let file = fs::File::open(path)?;
        let found = file.metadata()?;
        if found.nlink() == 1 && !(FIRST..FIRST + COUNT).contains(&found.mtime()) {
            return Self::random().put_on(&file);
        }
        Ok(Self(found.mtime()))
    }

    pub fn put_on(self, file: &fs::File) -> io::Result<Self> {
        file.file().set_modified(UNIX_EPOCH + Duration::from_secs(self.0.cast_unsigned()))?;
        Ok(self)
    }
}
