//! Copies of the VMM's binary, for the snapshots that a later version cannot restore.
//!
//! Each is `vmms/NAME-VERSION/`, with the program and `release.json`. That is written last, and removed first.

use std::{
    io,
    path::{Path, PathBuf},
};

use fs_err as fs;
use serde::{Deserialize, Serialize};
use torpor_common::files;
use torpor_snapshot::fsck::Findings;
use torpor_system::{
    durable::{self, Plausible, Stored},
    sparse,
};
use torpor_vmm::Release;

const RECORD: &str = "release.json";

#[derive(Clone)]
pub struct Kept {
    pub release: Release,
    dir: PathBuf,
}

#[derive(Serialize, Deserialize)]
struct Record {
    #[serde(flatten)]
    release: Release,
    /// Of the program.
    digest: Option<String>,
}

impl Stored for Record {
    const FORMAT: u32 = 1;
    const HAS_CHECKSUM: bool = true;
}

impl Plausible for Record {
    /// The program is asked what it is before it is used.
    fn check(&self) -> anyhow::Result<()> {
        Ok(())
    }
}

impl Kept {
    /// Removes any that a crash left unfinished.
    pub fn list(parent: &Path) -> Vec<Self> {
        let dirs = fs::read_dir(parent).into_iter().flatten().flatten().map(|found| found.path());
        let load = |dir: PathBuf| match durable::load::<Record>(&dir.join(RECORD)) {
            Err(durable::LoadError::Missing(..)) => files::remove(&dir).ok().and(None),
            loaded => Some(Self { release: loaded.ok()?.release, dir }),
        };
        dirs.filter_map(load).collect()
    }

    pub fn add(parent: &Path, release: Release, program: &Path) -> io::Result<Self> {
        let name = release.to_string().replace(|c: char| !c.is_ascii_alphanumeric() && c != '.', "-");
        let kept = Self { release, dir: parent.join(name) };
        let made = || {
            files::remove(&kept.dir)?;
            fs::create_dir_all(&kept.dir)?;
            fs::copy(program, kept.program())?;
            durable::sync_all(&[kept.program(), kept.dir.clone(), parent.into()])?;
            durable::sync_parent(parent)?;
            let record =
                Record { release: kept.release.clone(), digest: Some(sparse::digest(&kept.program())?) };
            durable::replace(&kept.dir.join(RECORD), &record)
        };
        made().inspect_err(|_| drop(files::remove(&kept.dir))).map(|()| kept)
    }

    /// Its name is the process's, by which others know a VMM.
    pub fn program(&self) -> PathBuf {
        self.dir.join(self.release.dialect().name())
    }

    pub fn remove(&self) -> io::Result<()> {
        files::remove(&self.dir.join(RECORD)).and_then(|()| files::remove(&self.dir))
    }
}

/// Checks each finished copy under `parent`.
pub fn fsck(parent: &Path, findings: &mut Findings) {
    let dirs = fs::read_dir(parent).into_iter().flatten().flatten().map(|found| found.path());
    for dir in dirs.filter(|dir| dir.join(RECORD).exists()) {
        let path = dir.join(RECORD);
        let Some(Record { release, digest }) = findings.loaded(&path, durable::load(&path)) else { continue };
        let program = Kept { release, dir }.program();
        match sparse::digest(&program) {
            Ok(found) if digest.is_none_or(|digest| digest == found) => {}
            Ok(_) => findings.damaged(&program, anyhow::anyhow!("it has been altered")),
            Err(error) => findings.damaged(&program, error),
        }
    }
}
