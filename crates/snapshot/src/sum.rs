//! Checksums, and a memory of the files that have been read for them.
//!
//! A file's checksum is the sum of a term for each page that is not zeros. So holes make no difference, and the
//! checksum of a guest's RAM can be brought up to date from the pages that have changed.

use std::{
    collections::BTreeMap,
    fs::Metadata,
    io,
    os::unix::fs::MetadataExt,
    path::Path,
    sync::Mutex,
    time::{Duration, Instant},
};

use fs_err as fs;
use torpor_common::lock;
use torpor_system::sparse;
use twox_hash::XxHash3_64;

use super::{layer::Content, page};

/// Why a file was read, which decides for how long the outcome holds.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Memo {
    /// For a check in full. It holds for a minute, since the page cache would answer again, or until any change to
    /// the file sets its ctime.
    Audit,
    /// For a start, which must be quick. It holds for a day, or until the file's modification time changes.
    Start,
    /// The same, for a migration.
    Migration,
}

/// The purpose, the device, the inode and the times.
type Key = (Memo, u64, u64, [i64; 2]);

static KNOWN: Mutex<BTreeMap<Key, (Vec<u64>, Instant)>> = Mutex::new(BTreeMap::new());

pub fn term(page: u32, content: Content) -> u64 {
    if let Content::Data(hash) = content {
        XxHash3_64::oneshot_with_seed(page.into(), &hash.to_le_bytes())
    } else {
        0
    }
}

pub fn of(path: &Path) -> io::Result<u64> {
    let (file, mut sum) = (fs::File::open(path)?, 0u64);
    page::read(&file, &sparse::data_ranges(&file)?, |page, bytes| {
        sum = sum.wrapping_add(term(page, Content::of(bytes)));
        Ok(())
    })?;
    Ok(sum)
}

/// A file's modification time, in nanoseconds.
pub fn modified(found: &Metadata) -> i64 {
    found.mtime().wrapping_mul(1_000_000_000).wrapping_add(found.mtime_nsec())
}

impl Memo {
    /// Gives what `read` finds in a file, or what it found before if that still holds.
    pub fn once(
        self,
        path: &Path,
        read: impl FnOnce() -> anyhow::Result<Vec<u64>>,
    ) -> anyhow::Result<Vec<u64>> {
        let key = self.key(path)?;
        if let Some((found, _)) = lock(&KNOWN).get(&key).filter(|(_, until)| Instant::now() < *until) {
            return Ok(found.clone());
        }
        read().inspect(|found| self.note(key, found.clone()))
    }

    /// Gives a file's checksum.
    pub fn sum(self, path: &Path) -> anyhow::Result<u64> {
        Ok(self.once(path, || Ok(vec![of(path)?]))?.into_iter().sum())
    }

    /// Spares the next start from reading a file that this daemon has just written.
    pub fn vouch(path: &Path) -> io::Result<()> {
        Self::Start.key(path).map(|key| Self::Start.note(key, Vec::new()))
    }

    fn key(self, path: &Path) -> io::Result<Key> {
        let found = fs::metadata(path)?;
        let changed =
            if self == Self::Audit { found.ctime() * 1_000_000_000 + found.ctime_nsec() } else { 0 };
        Ok((self, found.dev(), found.ino(), [modified(&found), changed]))
    }

    fn note(self, key: Key, found: Vec<u64>) {
        /// Past this many, the entry that would expire first makes way.
        const MOST: usize = 4096;
        let (mut known, seconds) = (lock(&KNOWN), if self == Self::Audit { 60 } else { 24 * 3600 });
        known.insert(key, (found, Instant::now() + Duration::from_secs(seconds)));
        if known.len() > MOST {
            let first = known.iter().min_by_key(|(_, (_, until))| *until).map(|(key, _)| *key);
            first.map(|key| known.remove(&key));
        }
    }
}
