//! One volume, and keeping it within its size.

use std::{
    io,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use cap_std::fs::{Dir, Metadata, MetadataExt};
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
        let bytes = match measure(&self.files()) {
            Ok(bytes) => bytes,
            // A guest can move files to paths that are too long to look at, and there may be any number there.
            Err(error) if error.kind() == io::ErrorKind::InvalidFilename => self.record.size.0,
            Err(_) => known,
        };
        used.insert(Used { bytes, counted: Some(Instant::now()) }).bytes
    }
}

/// Paths are taken from `top`, as a guest's are, so this can look at whatever a guest can.
fn measure(top: &Path) -> io::Result<u64> {
    let top = Dir::open_ambient_dir(top, cap_std::ambient_authority())?;
    let space = |file: &Metadata| {
        BLOCK.max(file.blocks() * 512 / if file.is_dir() { 1 } else { file.nlink().max(1) })
    };
    let (mut bytes, mut waiting) = (space(&top.dir_metadata()?), vec![PathBuf::new()]);
    while let Some(dir) = waiting.pop() {
        let name = if dir.as_os_str().is_empty() { ".".as_ref() } else { &*dir };
        for entry in unless_gone(top.read_dir(name))?.into_iter().flatten() {
            let Some(entry) = unless_gone(entry)? else { break };
            let Some(file) = unless_gone(entry.metadata())? else { continue };
            bytes += space(&file);
            waiting.extend(file.is_dir().then(|| dir.join(entry.file_name())));
        }
    }
    Ok(bytes)
}

fn unless_gone<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
            Ok(None)
        }
        outcome => outcome.map(Some),
    }
}
