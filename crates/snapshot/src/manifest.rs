//! What a snapshot's files should hold, so that a damaged one is refused before it runs.
//!
//! The small files are hashed. The large ones have [`Sums`], which are checked whenever they are read through.
//! A restore reads neither the base nor the root, and holds them to their length and [`Version`].

use std::{
    collections::BTreeMap,
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{anyhow, ensure};
use fs_err as fs;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;
use torpor_common::files;
use torpor_system::{
    durable::{self, LoadError, Plausible, Stored},
    error::Code,
    ranges::Ranges,
    sparse,
    version::Version,
};
use torpor_vmm::{CONFIG_FILE, Release, STATE_FILE};
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::{
    Part, Sums, VmDir,
    layer::{self, Layer, REFUSAL, as_damage},
    stack::Stack,
};

#[derive(Debug, Serialize, Deserialize)]
pub struct Manifest {
    pub vmm: Release,
    pub memory_bytes: u64,
    /// Oldest first.
    #[serde(default)]
    layers: Vec<ListedLayer>,
    /// The parts of the memory file that count: all of a full snapshot's, or a diff of format 1. Holes cannot be
    /// trusted to say: a copy may turn a page that the guest zeroed into one, and the base would then show through.
    pub diff: Ranges,
    diff_hash: String,
    /// By path from the VM directory.
    files: BTreeMap<PathBuf, Expected>,
    /// What the guest agent may answer at its next handshake.
    pub nonces: Vec<String>,
    /// Of `vmm`, `nonces` and `layers`, which no file bears out. A wrong nonce would fail the sandbox for good.
    own_hash: Option<String>,
    #[serde(default)]
    pub sums: Sums,
    /// Whether the disk has all that the guest had written. If not, the rest is only in its RAM.
    #[serde(default)]
    pub is_flushed: bool,
}

/// What a new manifest says that cannot be told from the files.
#[derive(Clone, Debug, Default)]
pub struct Facts {
    pub nonces: Vec<String>,
    pub is_flushed: bool,
    /// Those that are known already.
    pub sums: Sums,
    /// Whether to leave large files to `complete_sums`, since someone is waiting.
    pub is_urgent: bool,
}

#[derive(Debug, Serialize, Deserialize)]
struct ListedLayer {
    name: String,
    /// Of its table, which has each page's.
    hash: String,
}

impl Stored for Manifest {
    /// Format 1 had no layers.
    const FORMAT: u32 = 2;
    const HAS_CHECKSUM: bool = true;
}

impl Plausible for Manifest {
    fn check(&self) -> anyhow::Result<()> {
        let (hashed, stamped) = (Self::hashed(), Self::stamped());
        for (name, expected) in &self.files {
            let allowed = if matches!(expected, Expected::Hash(_)) { &hashed[..] } else { &stamped[..] };
            ensure!(allowed.contains(name), "it has a wrong entry for {name:?}");
        }
        let base = self.files.get(&VmDir::at("").base());
        ensure!(
            matches!(base, Some(Expected::Stamp { bytes, .. }) if *bytes == self.memory_bytes),
            "its memory and its base differ in length"
        );
        ensure!(
            self.layers.iter().all(|listed| layer::is_name(&listed.name)),
            "it lists a file that is no layer"
        );
        ensure!(self.diff.fit(self.memory_bytes), "its diff is out of order, or outside its memory");
        ensure!(
            self.own_hash.as_ref().is_none_or(|hash| *hash == self.own_hash()),
            "its VMM, its nonces or its list of layers have been altered"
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
        [CONFIG_FILE, STATE_FILE].map(|name| VmDir::at("").file(name))
    }

    /// The large files, by path from a VM directory. Only the base is in every VM directory.
    pub fn stamped() -> [PathBuf; 3] {
        let vm_dir = VmDir::at("");
        [vm_dir.base(), vm_dir.disk(), vm_dir.root()]
    }

    /// Describes a finished snapshot, and writes the description into it. Nothing is synced.
    /// Gives the checksums that it has.
    pub fn seal(
        vm_dir: &VmDir,
        vmm: Release,
        diff: Ranges,
        layers: &[Layer],
        Facts { nonces, is_flushed, mut sums, is_urgent }: Facts,
    ) -> io::Result<Sums> {
        /// Reading this much takes about as long as the rest of a pause's writing.
        const QUICK: u64 = 32 << 20;
        sums.settle(vm_dir)?;
        sums.complete(
            vm_dir,
            &Part::ALL,
            if is_urgent { QUICK } else { u64::MAX },
            &CancellationToken::new(),
        )?;
        let mut files = BTreeMap::new();
        for name in Self::hashed() {
            Version::settle(&vm_dir.dir().join(&name))?;
            let hash = hash_file(&vm_dir.dir().join(&name))?;
            files.insert(name, Expected::Hash(hash));
        }
        for name in Self::stamped() {
            let path = vm_dir.dir().join(&name);
            if path.exists() {
                files.insert(name, stamp(&path)?);
            }
        }
        if !diff.is_empty() {
            Version::settle(&vm_dir.diff())?;
        }
        let (memory_bytes, diff_hash) =
            (fs::metadata(vm_dir.base())?.len(), hash_ranges(&vm_dir.diff(), &diff)?);
        let mut manifest = Self {
            vmm,
            memory_bytes,
            layers: Vec::new(),
            diff,
            diff_hash,
            files,
            nonces,
            own_hash: None,
            sums,
            is_flushed,
        };
        manifest.list(layers);
        durable::create(&vm_dir.manifest(), &manifest).map(|_| manifest.sums)
    }

    fn list(&mut self, layers: &[Layer]) {
        let listed = |layer: &Layer| ListedLayer {
            name: layer::name_of(&layer.path),
            hash: format!("{:016x}", layer.hash),
        };
        self.layers = layers.iter().map(listed).collect();
        self.own_hash = Some(self.own_hash());
    }

    fn own_hash(&self) -> String {
        let layers = self.layers.iter().map(|listed| format!(" {} {}", listed.name, listed.hash));
        let text = [self.vmm.fingerprint(), self.nonces.join("\n")].join("\n") + &layers.collect::<String>();
        format!("{:016x}", xxh3_64(text.as_bytes()))
    }

    /// Loads a snapshot's manifest and holds every file to it. A layer's pages are checked as they are read.
    pub fn open(vm_dir: &VmDir) -> anyhow::Result<(Self, Stack)> {
        let mut manifest: Self = durable::load(&vm_dir.manifest()).map_err(|error| {
            let code = match &error {
                LoadError::Unread(..) => return error.into(),
                LoadError::Newer { .. } => Code::SnapshotIncompatible,
                LoadError::Missing(..) | LoadError::Damaged(..) => Code::SnapshotDamaged,
            };
            anyhow::Error::from(error).context(code.with(REFUSAL))
        })?;
        if let Some((_, flaw)) = manifest.flaws(vm_dir).into_iter().next() {
            return Err(as_damage(flaw));
        }
        let layers = manifest.open_layers(vm_dir).collect::<anyhow::Result<_>>().map_err(as_damage)?;
        manifest.sums = manifest.sums.current(vm_dir);
        Ok((manifest, Stack::of(layers)))
    }

    /// A manifest that cannot be read gives none, and [`Self::open`] says what is wrong with it.
    pub fn sums_of(vm_dir: &VmDir) -> Sums {
        durable::load::<Self>(&vm_dir.manifest())
            .map(|manifest| manifest.sums.current(vm_dir))
            .unwrap_or_default()
    }

    /// Whether all of RAM is in the `memory-ranges` file.
    pub fn is_full(&self) -> bool {
        self.diff == Ranges::whole(self.memory_bytes)
    }

    pub fn layer_paths(&self, vm_dir: &VmDir) -> Vec<PathBuf> {
        self.layers.iter().map(|listed| vm_dir.file(&listed.name)).collect()
    }

    fn open_layers(&self, vm_dir: &VmDir) -> impl Iterator<Item = anyhow::Result<Layer>> {
        self.layers.iter().map(|listed| {
            let layer = Layer::open(&vm_dir.file(&listed.name))?;
            let fits = layer.pages.iter().all(|(page, _)| layer::offset(*page) < self.memory_bytes);
            ensure!(
                fits && format!("{:016x}", layer.hash) == listed.hash,
                "{} is another snapshot's",
                layer.path.display()
            );
            Ok(layer)
        })
    }

    /// Each file that is not what it should be, and why. This reads them all through.
    pub fn all_flaws(&self, vm_dir: &VmDir) -> Vec<(PathBuf, anyhow::Error)> {
        let (mut flaws, mut layers) = (self.flaws(vm_dir), Vec::new());
        for (path, layer) in self.layer_paths(vm_dir).into_iter().zip(self.open_layers(vm_dir)) {
            match layer {
                Ok(layer) => layers.push(layer),
                Err(flaw) => flaws.push((path, flaw)),
            }
        }
        let altered = Vec::from_iter(self.sums.clone().current(vm_dir).flaws(vm_dir));
        for (path, flaw) in altered {
            if flaws.iter().all(|(other, _)| *other != path) {
                flaws.push((path, flaw));
            }
        }
        // Only all of them together say which pages count.
        let stack = Stack::of(if layers.len() == self.layers.len() { layers } else { Vec::new() });
        for (index, layer) in stack.layers.iter().enumerate() {
            flaws.extend(
                stack.read_layer(index, &mut |_| Ok(())).err().map(|flaw| (layer.path.clone(), flaw)),
            );
        }
        flaws
    }

    fn flaws(&self, vm_dir: &VmDir) -> Vec<(PathBuf, anyhow::Error)> {
        let (hashed, stamped) = (Self::hashed(), Self::stamped());
        let files = hashed.iter().map(|name| (name, true)).chain(stamped.iter().map(|name| (name, false)));
        let files = files.map(|(name, is_needed)| {
            let path = vm_dir.dir().join(name);
            match self.files.get(name) {
                // A merge or a packing was cut short after it had put the new base in place.
                Some(Expected::Stamp { bytes, .. }) if path == vm_dir.base() && self.has_next_base(&path) => {
                    (path.clone(), check_length(&path, *bytes))
                }
                Some(expected) => (path.clone(), expected.check(&path)),
                None if is_needed || path.exists() => {
                    let manifest = vm_dir.manifest();
                    let flaw = anyhow!("{} has no entry for {}", manifest.display(), name.display());
                    (manifest, Err(flaw))
                }
                None => (path, Ok(())),
            }
        });
        let checked =
            files.chain((!self.diff.is_empty()).then(|| (vm_dir.diff(), self.check_diff(&vm_dir.diff()))));
        checked.filter_map(|(path, outcome)| Some((path, outcome.err()?))).collect()
    }

    fn check_diff(&self, path: &Path) -> anyhow::Result<()> {
        check_length(path, self.memory_bytes)?;
        ensure!(hash_ranges(path, &self.diff)? == self.diff_hash, "{} has been altered", path.display());
        Ok(())
    }

    /// The version of the next base. Until the manifest says otherwise, all that it lays over the
    /// present one must give the same RAM when it is laid over that.
    pub fn next_version(&self) -> Version {
        let base = self.files.get(&VmDir::at("").base());
        let old = if let Some(Expected::Stamp { modified, .. }) = base { *modified } else { 0 };
        Version::from_hash(xxh3_64(format!("{old} {} {}", self.diff_hash, self.own_hash()).as_bytes()))
    }

    pub fn has_next_base(&self, base: &Path) -> bool {
        fs::metadata(base).is_ok_and(|found| found.mtime() == self.next_version().0)
    }

    /// Records, durably, that RAM is now the base as it is, under `layers`. Then removes what held it before.
    pub fn rewrite(&mut self, vm_dir: &VmDir, layers: &[Layer]) -> io::Result<()> {
        self.sums.complete(vm_dir, &[Part::Memory], u64::MAX, &CancellationToken::new())?;
        let modified = fs::metadata(vm_dir.base())?.mtime();
        self.files.insert(VmDir::at("").base(), Expected::Stamp { bytes: self.memory_bytes, modified });
        self.diff = Ranges::default();
        self.diff_hash = hash_ranges(&vm_dir.diff(), &self.diff)?;
        self.list(layers);
        durable::replace(&vm_dir.manifest(), self)?;
        torpor_system::fault::step("merge.recorded")?;
        self.sweep(vm_dir)
    }

    /// Removes the memory files that it has no use for.
    pub fn sweep(&self, vm_dir: &VmDir) -> io::Result<()> {
        if self.diff.is_empty() {
            files::remove(&vm_dir.diff())?;
        }
        vm_dir.keep_only(&self.layer_paths(vm_dir))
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
    if !ranges.is_empty() {
        sparse::read(&fs::File::open(path)?, ranges, |bytes, offset| {
            hasher.update(&offset.to_le_bytes());
            hasher.update(bytes);
            Ok(())
        })?;
    }
    Ok(format!("{:016x}", hasher.digest()))
}
