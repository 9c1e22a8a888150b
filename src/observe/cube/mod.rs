//! The sizes of CubeSandbox's pause snapshots, which its API does not give, from its files.

mod layout;

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use torpor_system::error::Code;
use utoipa::ToSchema;

use self::layout::{Package, Store};
use super::{DiskUsage, Tally};

/// Cube's directories. Nothing outside them is read or measured.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub pause_dir: PathBuf,
    pub snapshot_dir: PathBuf,
    pub storage_dir: PathBuf,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            pause_dir: "/data/cubelet/root/pausevm".into(),
            snapshot_dir: "/usr/local/services/cubetoolbox/cube-snapshot".into(),
            storage_dir: "/data/cubelet/storage".into(),
        }
    }
}

/// A Cube sandbox's newest pause snapshot, with the volumes that it names.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[schema(as = CubeSizes)]
pub struct Sizes {
    /// Where the snapshot is kept: `pausevm`, `cubebox`, `xfs`, or another of Cube's storage backends.
    pub layout: Option<String>,
    /// Apparent size of the snapshot's files.
    pub logical_bytes: Option<u64>,
    /// Allocated bytes that the snapshot shares with nothing.
    pub disk_bytes: Option<u64>,
    /// Bytes that it shares with its template, with other snapshots or with a live disk.
    pub inherited_bytes: Option<u64>,
    /// The space under all of the sandbox's pause snapshots and disks, each byte once.
    pub cumulative_bytes: Option<u64>,
    /// Its pause snapshots on disk.
    pub generations: Option<u64>,
    pub files: Option<u64>,
    /// Why any figure is null.
    pub reason: Option<String>,
}

/// Files to measure, or why they cannot all be found.
type Files = Result<BTreeSet<PathBuf>, String>;

/// Cube's ids are 32 hexadecimal digits, so one is safe in a path and is never one of torpor's.
pub fn is_id(text: &str) -> bool {
    text.len() == 32 && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

pub fn sizes(settings: &Settings, id: &str) -> anyhow::Result<Sizes> {
    if !is_id(id) {
        let message = format!("{id:.64?} is not a CubeSandbox id, which is 32 hexadecimal digits");
        return Err(Code::BadRequest.error(message));
    }
    let store = Store::open(settings)?;
    let (packages, disks) = (store.packages(id)?, store.volumes_of(id));
    if packages.is_empty() && disks.is_empty() {
        let Settings { pause_dir, snapshot_dir, storage_dir } = settings;
        return Err(Code::SandboxNotFound.error(format!(
            "Cube has no pause snapshot or volume for {id} under {pause_dir:?}, {snapshot_dir:?} or \
             {storage_dir:?}; see [cube] in the config file"
        )));
    }

    let newest = packages.last();
    let snapshot =
        measure(newest.map_or(Err("it has no pause snapshot".into()), |newest| newest.files.clone()));
    let everything = packages.iter().flat_map(|Package { files, disks, .. }| [files, disks]);
    let everything = measure(everything.cloned().try_fold(disks, |all, more| Ok(&all | &more?)));
    let reason = [&snapshot, &everything].into_iter().find_map(|measured| match measured {
        Ok(usage) => usage.reason.clone(),
        Err(reason) => Some(reason.clone()),
    });
    let snapshot = snapshot.as_ref().ok();
    Ok(Sizes {
        layout: newest.map(|newest| newest.layout.clone()),
        logical_bytes: snapshot.map(|usage| usage.apparent_bytes),
        disk_bytes: snapshot.and_then(|usage| usage.exclusive_bytes),
        inherited_bytes: snapshot.and_then(|usage| usage.shared_bytes),
        cumulative_bytes: everything
            .ok()
            .and_then(|usage| Some(usage.exclusive_bytes? + usage.shared_bytes?)),
        generations: newest.map(|_| packages.len() as u64),
        files: snapshot.map(|usage| usage.files),
        reason,
    })
}

fn measure(files: Files) -> Result<DiskUsage, String> {
    let mut tally = Tally::default();
    for path in files?.iter().map(Path::new) {
        tally.add(path).map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    }
    tally.skipped.pop().map_or_else(|| Ok(tally.usage()), Err)
}
