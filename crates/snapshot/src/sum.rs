//! Checksums of a VM directory's large files.
//!
//! A file's checksum is the sum of a hash of each page that is not zeros. So holes make no difference, and a
//! pause that writes a few pages into a base can update its checksum without reading the rest.

use std::{
    collections::BTreeMap,
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Mutex,
    time::{Duration, Instant},
};

use anyhow::ensure;
use fs_err as fs;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;
use torpor_common::lock;
use torpor_system::{sparse, version::Version};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{
    Part, VmDir,
    layer::{self, ZEROS, as_damage},
};

/// Where format 2 kept a base's checksum, after the version that it was of.
const ATTRIBUTE: &str = "user.torpor.sum";
/// A file that was read this recently, and has not changed, is not read again. The page cache would answer.
const FRESH: Duration = Duration::from_secs(60);

/// The device, the inode and the times. Any change to a file sets its ctime, which no program can set back.
type Identity = (u64, u64, [i64; 3]);

static RECENT: Mutex<BTreeMap<Identity, (Sum, Instant)>> = Mutex::new(BTreeMap::new());

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Sum(u64);

impl From<Sum> for String {
    fn from(sum: Sum) -> Self {
        format!("{:016x}", sum.0)
    }
}

impl TryFrom<String> for Sum {
    type Error = std::num::ParseIntError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        u64::from_str_radix(&text, 16).map(Self)
    }
}

impl Sum {
    pub fn replace(&mut self, page: u32, old: &[u8], new: &[u8]) {
        let hash =
            |bytes: &[u8]| if ZEROS.starts_with(bytes) { 0 } else { xxh3_64_with_seed(bytes, page.into()) };
        self.0 = self.0.wrapping_sub(hash(old)).wrapping_add(hash(new));
    }

    /// Fails soon after `stop` is cancelled.
    fn of(path: &Path, stop: &CancellationToken) -> io::Result<Self> {
        let (file, mut sum) = (fs::File::open(path)?, Self::default());
        let found = file.metadata()?;
        if let Some((sum, _)) = lock(&RECENT).get(&identity(&found)).filter(|(_, at)| at.elapsed() < FRESH) {
            return Ok(*sum);
        }
        layer::read_pages(&file, &sparse::data_ranges(&file)?, |page, new| {
            sum.replace(page, &ZEROS, new);
            if stop.is_cancelled() { Err(io::ErrorKind::Interrupted.into()) } else { Ok(()) }
        })?;
        sum.remember(&found);
        Ok(sum)
    }

    fn remember(self, file: &std::fs::Metadata) {
        let mut recent = lock(&RECENT);
        recent.retain(|_, (_, at)| at.elapsed() < FRESH);
        recent.insert(identity(file), (self, Instant::now()));
    }

    fn in_attribute(base: &Path) -> Option<Entry> {
        let text = String::from_utf8(xattr::get(base, ATTRIBUTE).ok()??).ok()?;
        let (version, sum) = text.split_once(' ')?;
        Some(Entry { modified: version.parse().ok()?, sum: Self(sum.parse().ok()?) })
    }
}

fn identity(file: &std::fs::Metadata) -> Identity {
    (file.dev(), file.ino(), [file.mtime(), file.ctime(), file.ctime_nsec()])
}

/// The checksums that are known of one VM directory's files.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sums(BTreeMap<Part, Entry>);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct Entry {
    /// The [`Version`] that it is of.
    modified: i64,
    sum: Sum,
}

impl Sums {
    /// Leaves out those of a base or a disk that has been written since.
    pub fn current(mut self, vm_dir: &VmDir) -> Self {
        if !self.0.contains_key(&Part::Memory) {
            self.0.extend(Sum::in_attribute(&vm_dir.base()).map(|entry| (Part::Memory, entry)));
        }
        self.0.retain(|part, entry| {
            Part::FIXED.contains(part)
                || fs::metadata(part.of(vm_dir)).is_ok_and(|found| found.mtime() == entry.modified)
        });
        self
    }

    pub fn only(mut self, parts: &[Part]) -> Self {
        self.0.retain(|part, _| parts.contains(part));
        self
    }

    /// Those that still hold once a guest runs.
    pub fn but_the_disk(mut self) -> Self {
        self.0.remove(&Part::Disk);
        self
    }

    pub(super) fn get(&self, part: Part) -> Option<Sum> {
        self.0.get(&part).map(|entry| entry.sum)
    }

    /// For a file that has just been written.
    pub(super) fn set(&mut self, vm_dir: &VmDir, part: Part, sum: Sum) -> io::Result<()> {
        self.0.insert(part, Entry { modified: Version::settle(&part.of(vm_dir))?.0, sum });
        Ok(())
    }

    /// Gives each file that has been written a new version, for a new manifest. Checksums that hold are kept.
    pub(super) fn settle(&mut self, vm_dir: &VmDir) -> io::Result<()> {
        *self = std::mem::take(self).current(vm_dir);
        for part in Part::ALL.into_iter().filter(|part| part.of(vm_dir).exists()) {
            let Version(modified) = Version::settle(&part.of(vm_dir))?;
            self.0.entry(part).and_modify(|entry| entry.modified = modified);
        }
        Ok(())
    }

    /// Takes those that are not known yet, of the files among `parts` that hold at most `largest` bytes.
    pub(super) fn complete(
        &mut self,
        vm_dir: &VmDir,
        parts: &[Part],
        largest: u64,
        stop: &CancellationToken,
    ) -> io::Result<()> {
        *self = std::mem::take(self).current(vm_dir);
        for part in parts {
            let path = part.of(vm_dir);
            if !self.0.contains_key(part)
                && fs::exists(&path)?
                && fs::metadata(&path)?.blocks() * 512 <= largest
            {
                let modified = fs::metadata(&path)?.mtime();
                self.0.insert(*part, Entry { modified, sum: Sum::of(&path, stop)? });
            }
        }
        Ok(())
    }

    /// Notes that `copy`'s disk has just been copied from one that was verified.
    pub(super) fn vouch_for_disk(&self, copy: &VmDir) -> io::Result<()> {
        self.get(Part::Disk).map_or(Ok(()), |sum| fs::metadata(copy.disk()).map(|found| sum.remember(&found)))
    }

    /// Reads those of `parts` whose checksums are known, and refuses one that has changed.
    pub fn verify(&self, vm_dir: &VmDir, parts: &[Part]) -> anyhow::Result<()> {
        self.verify_until(vm_dir, parts, &CancellationToken::new())
    }

    pub(super) fn verify_until(
        &self,
        vm_dir: &VmDir,
        parts: &[Part],
        stop: &CancellationToken,
    ) -> anyhow::Result<()> {
        parts.iter().try_for_each(|part| self.check(vm_dir, *part, stop)).map_err(as_damage)
    }

    /// Each file that has changed, and why it is refused.
    pub(super) fn flaws(&self, vm_dir: &VmDir) -> impl Iterator<Item = (PathBuf, anyhow::Error)> {
        let never = CancellationToken::new();
        self.0
            .keys()
            .filter_map(move |part| Some((part.of(vm_dir), self.check(vm_dir, *part, &never).err()?)))
    }

    fn check(&self, vm_dir: &VmDir, part: Part, stop: &CancellationToken) -> anyhow::Result<()> {
        let (Some(expected), path) = (self.get(part), part.of(vm_dir)) else { return Ok(()) };
        ensure!(Sum::of(&path, stop)? == expected, "{} has been altered", path.display());
        Ok(())
    }
}
