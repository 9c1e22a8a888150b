//! What a snapshot's files should hold, so that a damaged one is refused before it runs.
//!
//! The files that a restore reads anyway are hashed. The base and the disks are too large for
//! that, and are held to their length and [`Version`], which `cp -a`, rsync and tar keep.

use std::{
    collections::BTreeMap,
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{anyhow, ensure};
use fs_err as fs;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::Image;
use crate::{
    host::{
        durable::{self, LoadError, Plausible, Stored},
        error::{Code, HostFault},
        ranges::Ranges,
        sparse,
        version::Version,
    },
    vmm::{CONFIG_FILE, Release, STATE_FILE},
};

#[derive(Debug, Serialize, Deserialize)]
pub struct Manifest {
    pub vmm: Release,
    pub memory_bytes: u64,
    /// The parts of the memory file that count. Holes cannot be trusted to say: a copy may turn a
    /// page that the guest zeroed into one, and the base would then show through.
    pub diff: Ranges,
    diff_hash: String,
    /// By path from the image's directory.
    files: BTreeMap<PathBuf, Expected>,
    /// What the guest agent may answer at its next handshake.
    pub nonces: Vec<String>,
    /// Of `vmm` and `nonces`, which no file bears out. A wrong nonce would fail the sandbox for good.
    own_hash: Option<String>,
}

impl Stored for Manifest {
    const FORMAT: u32 = 1;
}

impl Plausible for Manifest {
    fn check(&self) -> anyhow::Result<()> {
        let (hashed, stamped) = (Self::hashed(), Self::stamped());
        for (name, expected) in &self.files {
            let allowed = if matches!(expected, Expected::Hash(_)) { &hashed[..] } else { &stamped[..] };
            ensure!(allowed.contains(name), "it has a wrong entry for {name:?}");
        }
        let base = self.files.get(&Image::at("").base());
        ensure!(
            matches!(base, Some(Expected::Stamp { bytes, .. }) if *bytes == self.memory_bytes),
            "its memory and its base differ in length"
        );
        ensure!(self.diff.fit(self.memory_bytes), "its diff is out of order, or outside its memory");
        ensure!(
            self.own_hash.as_ref().is_none_or(|hash| *hash == own_hash(&self.vmm, &self.nonces)),
            "its VMM or its nonces have been altered"
        );
        Ok(())
    }
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Expected {
    Hash(String),
    Stamp { bytes: u64, modified: i64 },
}

impl Manifest {
    fn hashed() -> [PathBuf; 2] {
        [CONFIG_FILE, STATE_FILE].map(|name| Image::at("").file(name))
    }

    /// The large files, by path from an image's directory. Only the base is in every image.
    pub fn stamped() -> [PathBuf; 3] {
        let image = Image::at("");
        [image.base(), image.disk(), image.root()]
    }

    /// Describes a finished snapshot, and writes the description into it. Nothing is synced.
    pub fn seal(image: &Image, vmm: Release, diff: Ranges, nonces: Vec<String>) -> io::Result<()> {
        let mut files = BTreeMap::new();
        for name in Self::hashed() {
            Version::settle(&image.dir().join(&name))?;
            let hash = hash_file(&image.dir().join(&name))?;
            files.insert(name, Expected::Hash(hash));
        }
        for name in Self::stamped() {
            let path = image.dir().join(&name);
            if path.exists() {
                files.insert(name, stamp(&path)?);
            }
        }
        Version::settle(&image.diff())?;
        let memory_bytes = fs::metadata(image.base())?.len();
        let (diff_hash, own_hash) = (hash_ranges(&image.diff(), &diff)?, Some(own_hash(&vmm, &nonces)));
        let manifest = Self { vmm, memory_bytes, diff, diff_hash, files, nonces, own_hash };
        durable::create(&image.manifest(), &manifest).map(drop)
    }

    /// Loads a snapshot's manifest and holds every file to it.
    pub fn verify(image: &Image) -> anyhow::Result<Self> {
        let refusal = |code: Code| code.with("the snapshot cannot be used");
        let manifest: Self = durable::load(&image.manifest()).map_err(|error| {
            let code = match &error {
                LoadError::Unread(..) => return error.into(),
                LoadError::Newer { .. } => Code::SnapshotIncompatible,
                LoadError::Missing(..) | LoadError::Damaged(..) => Code::SnapshotDamaged,
            };
            anyhow::Error::from(error).context(refusal(code))
        })?;
        match manifest.flaws(image).into_iter().next() {
            Some((_, unread)) if HostFault::of(unread.as_ref()).is_some() => Err(unread),
            Some((_, flaw)) => Err(flaw.context(refusal(Code::SnapshotDamaged))),
            None => Ok(manifest),
        }
    }

    /// Each file that is not what it should be, and why.
    pub fn flaws(&self, image: &Image) -> Vec<(PathBuf, anyhow::Error)> {
        let (hashed, stamped) = (Self::hashed(), Self::stamped());
        let files = hashed.iter().map(|name| (name, true)).chain(stamped.iter().map(|name| (name, false)));
        let files = files.map(|(name, is_needed)| {
            let path = image.dir().join(name);
            match self.files.get(name) {
                // A merge was cut short after it had put the new base in place.
                Some(Expected::Stamp { bytes, .. }) if path == image.base() && self.has_merged(&path) => {
                    (path.clone(), check_length(&path, *bytes))
                }
                Some(expected) => (path.clone(), expected.check(&path)),
                None if is_needed || path.exists() => {
                    let manifest = image.manifest();
                    let flaw = anyhow!("{} has no entry for {}", manifest.display(), name.display());
                    (manifest, Err(flaw))
                }
                None => (path, Ok(())),
            }
        });
        let checked = files.chain([(image.diff(), self.check_diff(&image.diff()))]);
        checked.filter_map(|(path, outcome)| Some((path, outcome.err()?))).collect()
    }

    fn check_diff(&self, path: &Path) -> anyhow::Result<()> {
        check_length(path, self.memory_bytes)?;
        ensure!(hash_ranges(path, &self.diff)? == self.diff_hash, "{} has been altered", path.display());
        Ok(())
    }

    /// The version of a base that holds the diff too.
    pub fn merged_version(&self) -> Version {
        let base = self.files.get(&Image::at("").base());
        let old = if let Some(Expected::Stamp { modified, .. }) = base { *modified } else { 0 };
        Version::from_hash(xxh3_64(format!("{old} {}", self.diff_hash).as_bytes()))
    }

    fn has_merged(&self, base: &Path) -> bool {
        !self.diff.is_empty()
            && fs::metadata(base).is_ok_and(|found| found.mtime() == self.merged_version().0)
    }

    /// Records, durably, that the base now holds the diff too.
    pub fn forget_diff(&mut self, image: &Image) -> io::Result<()> {
        let merged = Expected::Stamp { bytes: self.memory_bytes, modified: self.merged_version().0 };
        self.files.insert(Image::at("").base(), merged);
        self.diff = Ranges::default();
        self.diff_hash = hash_ranges(&image.diff(), &self.diff)?;
        durable::replace(&image.manifest(), self)
    }
}

impl Expected {
    fn check(&self, path: &Path) -> anyhow::Result<()> {
        let name = path.display();
        match self {
            Self::Hash(hash) => ensure!(hash_file(path)? == *hash, "{name} has been altered"),
            Self::Stamp { bytes, modified } => {
                check_length(path, *bytes)?;
                ensure!(
                    fs::metadata(path)?.mtime() == *modified,
                    "{name} has been altered, or copied without its modification time (@{modified})"
                );
            }
        }
        Ok(())
    }
}

fn own_hash(vmm: &Release, nonces: &[String]) -> String {
    let text = [vmm.fingerprint(), nonces.join("\n")].join("\n");
    format!("{:016x}", xxh3_64(text.as_bytes()))
}

fn check_length(path: &Path, expected: u64) -> anyhow::Result<()> {
    let found = fs::metadata(path)?.len();
    ensure!(found == expected, "{} has {found} bytes, not {expected}", path.display());
    Ok(())
}

fn stamp(path: &Path) -> io::Result<Expected> {
    Ok(Expected::Stamp { bytes: fs::metadata(path)?.len(), modified: Version::settle(path)?.0 })
}

fn hash_file(path: &Path) -> io::Result<String> {
    let (whole, mut hasher) = (Ranges::whole(fs::metadata(path)?.len()), Xxh3::new());
    sparse::read(&fs::File::open(path)?, &whole, |bytes, _| {
        hasher.update(bytes);
        Ok(())
    })?;
    Ok(format!("{:016x}", hasher.digest()))
}

fn hash_ranges(path: &Path, ranges: &Ranges) -> io::Result<String> {
    let mut hasher = Xxh3::new();
    sparse::read(&fs::File::open(path)?, ranges, |bytes, offset| {
        hasher.update(&offset.to_le_bytes());
        hasher.update(bytes);
        Ok(())
    })?;
    Ok(format!("{:016x}", hasher.digest()))
}
