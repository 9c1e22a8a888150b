//! One volume, and keeping it within its size.

use std::{
    io,
    os::unix::fs::MetadataExt,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};
use torpor_common::lock;
use torpor_system::{
    durable::{Plausible, Stored},
    entry::Entry,
    error::Code,
    id::Id,
    size::Size,
};

/// The least that a file or a write is counted as. This limits the number of files too.
pub(crate) const BLOCK: u64 = 4096;
/// No path of more levels can be looked at.
const DEEPEST: usize = 2048;
/// An operator may change a volume's files too, so a count is trusted for no longer than this.
const FRESH: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct VolumeRecord {
    pub name: String,
    pub created_at: String,
    pub size: Size,
}

impl Stored for VolumeRecord {
    const FORMAT: u32 = 1;
    const HAS_CHECKSUM: bool = true;
}

impl Plausible for VolumeRecord {
    fn check(&self) -> anyhow::Result<()> {
        let Self { name, size, .. } = self;
        anyhow::ensure!(
            name.len() <= 128
                && name.starts_with(|first: char| first.is_ascii_alphanumeric())
                && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte)),
            Code::BadRequest.with(format!(
                "{name:.140?} is not a usable name: use up to 128 ASCII letters, digits and . _ -, and start with a letter or digit"
            ))
        );
        anyhow::ensure!(*size >= Size::mib(1), Code::BadRequest.with("a volume's size must be at least 1M"));
        Ok(())
    }
}

pub struct Volume {
    pub record: VolumeRecord,
    pub(crate) entry: Entry,
    /// Has a clone for each sandbox that mounts it.
    pub(crate) users: Arc<()>,
    used: Mutex<Option<Used>>,
}

/// Each write is added to `bytes`, and nothing is taken off. The files are counted again only when that says it is full.
struct Used {
    bytes: u64,
    /// When they were counted, unless something has changed since.
    counted: Option<Instant>,
}

impl Volume {
    pub(crate) fn new(entry: Entry, record: VolumeRecord) -> Arc<Self> {
        Arc::new(Self { record, entry, users: Arc::default(), used: Mutex::default() })
    }

    pub fn id(&self) -> &Id {
        &self.entry.id
    }

    /// The directory that holds its files.
    pub fn files(&self) -> PathBuf {
        self.entry.dir.join("files")
    }

    /// The space that its files take. This blocks.
    pub fn used(&self) -> u64 {
        self.count(&mut lock(&self.used))
    }

    /// Call it before each change, with the most that the change can add. This blocks.
    pub(crate) fn admit(&self, growth: u64) -> io::Result<()> {
        let used = &mut lock(&self.used);
        let fits = |bytes: &u64| bytes.saturating_add(growth) <= self.record.size.0;
        if growth == 0 {
            used.iter_mut().for_each(|used| used.counted = None);
            return Ok(());
        }
        let bytes =
            used.as_ref().map(|used| used.bytes).filter(fits).or_else(|| Some(self.count(used)).filter(fits));
        **used = Some(Used { bytes: bytes.ok_or(rustix::io::Errno::NOSPC)? + growth, counted: None });
        Ok(())
    }

    fn count(&self, used: &mut Option<Used>) -> u64 {
        let known = used.as_ref().map_or(0, |used| used.bytes);
        if used.as_ref().and_then(|used| used.counted).is_some_and(|at| at.elapsed() < FRESH) {
            return known;
        }
        let (mut bytes, mut least) = (0, 0);
        for found in walkdir::WalkDir::new(self.files())
            .max_depth(DEEPEST)
            .into_iter()
            .map(|entry| entry?.path().symlink_metadata())
        {
            match found {
                Ok(file) => {
                    bytes +=
                        BLOCK.max(file.blocks() * 512 / if file.is_dir() { 1 } else { file.nlink().max(1) })
                }
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                // A guest can move files to paths that are too long to look at.
                Err(_) => least = known,
            }
        }
        used.insert(Used { bytes: bytes.max(least), counted: Some(Instant::now()) }).bytes
    }
}
