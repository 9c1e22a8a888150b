//! What a snapshot's files should hold, so that a damaged one is refused before it runs.
//!
//! The files that a restore reads anyway are hashed. The base and the disks are too large for
//! that, and are held to their length and modification time, which `cp -a`, rsync and tar keep.

use std::{
    collections::BTreeMap,
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use anyhow::{Context, ensure};
use fs_err as fs;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::{Image, ranges::Ranges, sparse};
use crate::{
    host::{
        durable::{self, Stored},
        error::Code,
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
}

impl Stored for Manifest {
    const FORMAT: u32 = 1;
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Expected {
    Hash(String),
    Stamp { bytes: u64, modified: i64 },
}

impl Manifest {
    /// Describes a finished snapshot, and writes the description into it. Nothing is synced.
    pub fn seal(image: &Image, vmm: Release, diff: Ranges, nonces: Vec<String>) -> io::Result<()> {
        let relative = Image::at("");
        let mut files = BTreeMap::new();
        for name in [CONFIG_FILE, STATE_FILE] {
            files.insert(relative.file(name), Expected::Hash(hash_file(&image.file(name))?));
        }
        for name in [relative.base(), relative.disk(), relative.root()] {
            let path = image.dir().join(&name);
            if path.exists() {
                files.insert(name, stamp(&path)?);
            }
        }
        let memory_bytes = fs::metadata(image.base())?.len();
        let diff_hash = hash_ranges(&image.diff(), &diff)?;
        durable::create(&image.manifest(), &Self { vmm, memory_bytes, diff, diff_hash, files, nonces })
            .map(drop)
    }

    /// Loads a snapshot's manifest and holds every file to it.
    pub fn verify(image: &Image) -> anyhow::Result<Self> {
        let checked = || {
            let manifest: Self = durable::load(&image.manifest())?;
            for (name, expected) in &manifest.files {
                expected.check(&image.dir().join(name))?;
            }
            let diff = image.diff();
            check_length(&diff, manifest.memory_bytes)?;
            ensure!(
                hash_ranges(&diff, &manifest.diff)? == manifest.diff_hash,
                "{} has been altered",
                diff.display()
            );
            Ok(manifest)
        };
        checked().context(Code::SnapshotDamaged.with("the snapshot cannot be used"))
    }

    /// Records, durably, that the base now holds the diff too.
    pub fn forget_diff(&mut self, image: &Image) -> io::Result<()> {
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

fn check_length(path: &Path, expected: u64) -> anyhow::Result<()> {
    let found = fs::metadata(path)?.len();
    ensure!(found == expected, "{} has {found} bytes, not {expected}", path.display());
    Ok(())
}

fn stamp(path: &Path) -> io::Result<Expected> {
    backdate(path)?;
    let found = fs::metadata(path)?;
    Ok(Expected::Stamp { bytes: found.len(), modified: found.mtime() })
}

/// Archives keep whole seconds only, so a fresh file is backdated: any later write then shows.
/// A shared file is in another manifest already, and is left as it is.
pub fn backdate(path: &Path) -> io::Result<()> {
    let file = fs::File::open(path)?;
    let found = file.metadata()?;
    let past = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs().saturating_sub(2);
    if found.nlink() == 1 && found.mtime() > past.cast_signed() {
        file.file().set_modified(UNIX_EPOCH + Duration::from_secs(past))?;
    }
    Ok(())
}

fn hash_file(path: &Path) -> io::Result<String> {
    Ok(format!("{:016x}", xxh3_64(&fs::read(path)?)))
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
