//! Where Cube keeps a sandbox's files. A host that has been upgraded has several layouts at once.
//!
//! | Cube        | Pause snapshot                       | Volumes                                  |
//! |-------------|--------------------------------------|------------------------------------------|
//! | before v0.3 | `PAUSE/<sandbox>`, memory included   | named by its `config.json`               |
//! | v0.3 - v0.6 | that, or `SNAPSHOT/cubebox/*/<spec>` | `STORAGE/cubecow-reflink/volumes/*/NAME` |
//! | from v0.7   | `STORAGE/xfs/pause-snapshots/*`      | `STORAGE/xfs/objects/volumes/*/NAME`     |

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    path::{Path, PathBuf},
    time::SystemTime,
};

use fs_err as fs;
use serde_json::Value;
use torpor_vmm::{CONFIG_FILE, MEMORY_FILE};

use super::{Files, Settings};

const POOLS: [&str; 2] = ["cubecow-reflink/volumes", "xfs/objects/volumes"];
const LOCAL_BACKEND: &str = "xfs";
const LARGEST_JSON: u64 = 1 << 20;

/// One pause's snapshot.
pub struct Package {
    pub layout: String,
    pub files: Files,
    /// Writable disks that were left where they are.
    pub disks: Files,
    taken: Option<SystemTime>,
}

pub struct Store<'a> {
    settings: &'a Settings,
    /// The configured directories that exist, with their links resolved.
    roots: Vec<PathBuf>,
    /// By file name. A clone is in the directory of its oldest ancestor, so directories mean nothing.
    volumes: BTreeMap<String, PathBuf>,
}

impl<'a> Store<'a> {
    pub fn open(settings: &'a Settings) -> io::Result<Self> {
        let roots = [&settings.pause_dir, &settings.snapshot_dir, &settings.storage_dir];
        let roots = roots.into_iter().filter_map(|root| root.canonicalize().ok()).collect();
        let mut store = Self { settings, roots, volumes: BTreeMap::new() };
        for pool in POOLS {
            for origin in store.list(&settings.storage_dir.join(pool), std::fs::FileType::is_dir)? {
                let volumes = store.list(&origin, std::fs::FileType::is_file)?;
                store.volumes.extend(volumes.into_iter().map(|path| (name(&path).to_owned(), path)));
            }
        }
        Ok(store)
    }

    pub fn volumes_of(&self, id: &str) -> BTreeSet<PathBuf> {
        let prefix = format!("sb-{id}-");
        self.volumes
            .iter()
            .filter(|(name, _)| name.starts_with(&prefix))
            .map(|(_, path)| path.clone())
            .collect()
    }

    /// Oldest first.
    pub fn packages(&self, id: &str) -> io::Result<Vec<Package>> {
        let directories = |dir: &Path| self.list(dir, std::fs::FileType::is_dir);
        let mut packages = Vec::from_iter(self.dump(id));
        for home in directories(&self.settings.snapshot_dir.join("cubebox"))? {
            // Templates and users' snapshots are here too, and they outlive the sandbox.
            let is_pause = |dir: &PathBuf| self.json(&dir.join("catalog.json"))["kind"] == "pause_snapshot";
            let specs = directories(&home)?.into_iter().filter(is_pause);
            packages.extend(specs.filter_map(|dir| self.catalogued(id, "cubebox", dir)));
        }
        for backend in directories(&self.settings.storage_dir)? {
            let homes = directories(&backend.join("pause-snapshots"))?.into_iter();
            packages
                .extend(homes.filter_map(|home| self.catalogued(id, name(&backend), home.join("metadata"))));
        }
        packages.sort_by_key(|package| package.taken);
        Ok(packages)
    }

    /// The VMM's own three files, in a directory named for the sandbox.
    fn dump(&self, id: &str) -> Option<Package> {
        let dir = self.confine(&self.settings.pause_dir.join(id))?;
        let config = self.json(&dir.join(CONFIG_FILE));
        let writable =
            config["disks"].as_array().into_iter().flatten().filter(|disk| disk["readonly"] != true);
        let disks = writable.filter_map(|disk| disk["path"].as_str()).map(|path| {
            let found = self.confine(Path::new(path)).filter(|path| path.is_file());
            found.ok_or_else(|| {
                format!("its disk {path:.200?} is missing, or outside the configured directories")
            })
        });
        let files = match dir.join(MEMORY_FILE).symlink_metadata().is_ok_and(|memory| memory.is_file()) {
            true => Ok([dir.clone()].into()),
            false => Err(format!("its snapshot has no {MEMORY_FILE}; Cube may be writing it")),
        };
        Some(Package {
            layout: "pausevm".into(),
            files,
            disks: disks.collect(),
            taken: modified(&dir.join(CONFIG_FILE)),
        })
    }

    /// A directory of JSON, whose catalog names the volumes with the data.
    fn catalogued(&self, id: &str, layout: &str, dir: PathBuf) -> Option<Package> {
        let (dir, config) = (self.confine(&dir)?, dir.join("snapshot").join(CONFIG_FILE));
        if !belongs_to(&self.json(&config), id) {
            return None;
        }
        let catalog = self.json(&dir.join("catalog.json"));
        let backend = catalog["backend"].as_str().filter(|backend| !backend.is_empty());
        let backend = backend.unwrap_or(if layout == "cubebox" { LOCAL_BACKEND } else { layout });
        let volumes = ["memory_vol", "rootfs_vol"].into_iter().map(|key| {
            let name = catalog[key].as_str().filter(|name| !name.is_empty());
            let name = name.ok_or_else(|| format!("its catalog.json is unreadable, or has no {key}"))?;
            self.volumes
                .get(name)
                .cloned()
                .ok_or_else(|| format!("its volume {name:.200?} is in no local pool"))
        });
        let files = match backend {
            LOCAL_BACKEND => volumes.chain([Ok(dir)]).collect(),
            _ => Err(format!("its data is in Cube's {backend:.40?} backend, not in this host's pool")),
        };
        Some(Package { layout: layout.into(), files, disks: Ok(BTreeSet::new()), taken: modified(&config) })
    }

    /// Where a path leads, if that exists and is inside a configured directory.
    fn confine(&self, path: &Path) -> Option<PathBuf> {
        path.canonicalize().ok().filter(|path| self.roots.iter().any(|root| path.starts_with(root)))
    }

    /// The entries of one type, so never a symlink. What Cube is still writing ends in `.tmp`.
    fn list(&self, dir: &Path, is_wanted: fn(&std::fs::FileType) -> bool) -> io::Result<Vec<PathBuf>> {
        let entries = match self.confine(dir).map(fs::read_dir) {
            Some(Ok(entries)) => entries.flatten(),
            Some(Err(error)) if error.kind() == io::ErrorKind::PermissionDenied => return Err(error),
            _ => return Ok(Vec::new()),
        };
        let wanted = entries.filter(|entry| entry.file_type().is_ok_and(|kind| is_wanted(&kind)));
        Ok(wanted.map(|entry| entry.path()).filter(|path| !name(path).ends_with(".tmp")).collect())
    }

    /// Null if it is missing or damaged.
    fn json(&self, path: &Path) -> Value {
        let is_small =
            |path: &PathBuf| path.metadata().is_ok_and(|file| file.is_file() && file.len() <= LARGEST_JSON);
        let text = self.confine(path).filter(is_small).and_then(|path| fs::read_to_string(path).ok());
        text.and_then(|text| serde_json::from_str(text.trim_start_matches('\u{feff}')).ok())
            .unwrap_or_default()
    }
}

/// Neither a package's path nor its catalog has the sandbox's id. The VM's devices do.
fn belongs_to(config: &Value, id: &str) -> bool {
    let (vsock, disk) = (format!("/{id}/cube.sock"), format!("sb-{id}-rootfs-gen"));
    let mut disks = config["disks"].as_array().into_iter().flatten().filter_map(|disk| disk["path"].as_str());
    config["vsock"]["socket"].as_str().is_some_and(|socket| socket.ends_with(&vsock))
        || disks.any(|path| name(Path::new(path)).starts_with(&disk))
}

fn name(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

fn modified(path: &Path) -> Option<SystemTime> {
    path.symlink_metadata().and_then(|found| found.modified()).ok()
}
