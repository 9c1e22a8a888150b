//! Opening a VM directory of format 1 or 2, which kept its files under `snapshot/`.
//!
//! The new files are links and copies beside the old ones, which are not changed. They become garbage only once the
//! new manifest is committed, so a migration that is cut short is simply done again.

use std::{
    collections::BTreeMap,
    hash::Hasher,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Mutex,
};

use anyhow::{Context, ensure};
use fs_err as fs;
use serde::{Deserialize, Serialize};
use torpor_common::lock;
use torpor_system::{
    durable::{self, Plausible, Stored},
    fault,
    ranges::Ranges,
    size::Size,
    sparse,
};
use torpor_vmm::Release;
use twox_hash::XxHash3_64;

use super::{
    Checkpoint, VmDir,
    check::as_damage,
    checkpoint::{Disk, Plain, Ram},
    layer::{Layer, altered},
    name::{Draft, Kind},
    page,
    ram::{Origin, Rebase},
    sum::Memo,
    vm_dir::refusal,
};

pub const MANIFEST: &str = "snapshot/manifest.json";
const CONFIG: &str = "snapshot/config.json";
const STATE: &str = "snapshot/state.json";
const BASE: &str = "snapshot/base.mem";
const DISK: &str = "snapshot/disk.img";
/// All of RAM after a full snapshot, or in format 1 the pages that differ from the base.
const DIFF: &str = "snapshot/memory-ranges";
/// The base that a running VMM had mapped, if that had been replaced since.
const MAPPED: &str = "mapped.mem";

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    pub vmm: Release,
    memory_bytes: u64,
    #[serde(default)]
    layers: Vec<Listed>,
    diff: Ranges,
    diff_hash: String,
    files: BTreeMap<String, Expected>,
    nonces: Vec<String>,
    own_hash: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Listed {
    name: String,
    hash: String,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Expected {
    Hash(String),
    /// A large file's modification time stood for its contents.
    Stamp {
        bytes: u64,
        modified: i64,
    },
}

impl Stored for Manifest {
    const FORMAT: u32 = 2;
}

impl Plausible for Manifest {
    fn check(&self) -> anyhow::Result<()> {
        let is_known = |(name, expected): (&String, &Expected)| match expected {
            Expected::Hash(_) => [CONFIG, STATE].contains(&&**name),
            Expected::Stamp { bytes, .. } => {
                [DISK, "root.img"].contains(&&**name) || name == BASE && *bytes == self.memory_bytes
            }
        };
        let is_complete = [CONFIG, STATE, BASE].iter().all(|name| self.files.contains_key(*name));
        ensure!(is_complete && self.files.iter().all(is_known), "its list of files is wrong");
        ensure!(
            self.layers.iter().all(|layer| !layer.name.contains('/')),
            "it lists a file that is no layer"
        );
        ensure!(self.diff.fit(self.memory_bytes), "its diff is out of order, or outside its memory");
        ensure!(self.own_hash.iter().all(|hash| *hash == self.own_hash()), "it has been altered");
        Ok(())
    }
}

impl Manifest {
    fn own_hash(&self) -> String {
        let layers = self.layers.iter().map(|listed| format!(" {} {}", listed.name, listed.hash));
        let text = [self.vmm.fingerprint(), self.nonces.join("\n")].join("\n") + &layers.collect::<String>();
        format!("{:016x}", XxHash3_64::oneshot(text.as_bytes()))
    }

    /// Each file that is not what it should be, and why.
    pub fn flaws(&self, dir: &Path) -> Vec<(PathBuf, anyhow::Error)> {
        let files =
            self.files.iter().map(|(name, expected)| (dir.join(name), self.check_file(dir, name, expected)));
        let layers = self.layers.iter().map(|listed| (listed.path(dir), listed.open(dir).map(drop)));
        let diff = (!self.diff.is_empty()).then(|| (dir.join(DIFF), self.check_diff(&dir.join(DIFF))));
        let unlisted = [DISK, "root.img"]
            .into_iter()
            .filter(|name| dir.join(name).exists() && !self.files.contains_key(*name));
        let unlisted = unlisted
            .map(|name| (dir.join(MANIFEST), Err(anyhow::anyhow!("{MANIFEST} has no entry for {name}"))));
        files
            .chain(layers)
            .chain(diff)
            .chain(unlisted)
            .filter_map(|(path, verdict)| Some((path, verdict.err()?)))
            .collect()
    }

    fn check_file(&self, dir: &Path, name: &str, expected: &Expected) -> anyhow::Result<()> {
        let path = dir.join(name);
        let is_right = match expected {
            Expected::Hash(hash) => format!("{:016x}", XxHash3_64::oneshot(&fs::read(&path)?)) == *hash,
            Expected::Stamp { bytes, modified } => {
                // A merge that was cut short had put in a base with this time, over which the same layers give the same RAM.
                let next = XxHash3_64::oneshot(
                    format!("{modified} {} {}", self.diff_hash, self.own_hash()).as_bytes(),
                );
                let (found, next) =
                    (fs::metadata(&path)?, 946_684_800 + next.cast_signed().rem_euclid(1 << 29));
                let advice =
                    format!("{}, or copied without its modification time (@{modified})", altered(&path));
                ensure!(found.mtime() == *modified || name == BASE && found.mtime() == next, advice);
                found.len() == *bytes && (name != BASE || matches_attribute(&path, found.mtime())?)
            }
        };
        ensure!(is_right, altered(&path));
        Ok(())
    }

    fn check_diff(&self, path: &Path) -> anyhow::Result<()> {
        let (file, mut hasher) = (fs::File::open(path)?, XxHash3_64::new());
        ensure!(file.metadata()?.len() == self.memory_bytes, altered(path));
        sparse::read(&file, &self.diff, |bytes, offset| {
            [&offset.to_le_bytes(), bytes].iter().for_each(|part| hasher.write(part));
            Ok(())
        })?;
        ensure!(format!("{:016x}", hasher.finish()) == self.diff_hash, altered(path));
        Ok(())
    }
}

impl Listed {
    fn path(&self, dir: &Path) -> PathBuf {
        dir.join("snapshot").join(&self.name)
    }

    fn open(&self, dir: &Path) -> anyhow::Result<u64> {
        let sum = u64::from_str_radix(&self.hash, 16).with_context(|| altered(&dir.join(MANIFEST)))?;
        Layer::open(&self.path(dir), sum).map(|_| sum)
    }
}

/// Format 2 kept a checksum of a sandbox's own base in an extended attribute, after the time that it was for.
fn matches_attribute(base: &Path, modified: i64) -> anyhow::Result<bool> {
    let text =
        xattr::get(base, "user.torpor.sum").ok().flatten().and_then(|bytes| String::from_utf8(bytes).ok());
    let Some(expected) = text.as_ref().and_then(|text| text.strip_prefix(&format!("{modified} "))) else {
        return Ok(true);
    };
    let (file, mut sum) = (fs::File::open(base)?, 0u64);
    page::read(&file, &sparse::data_ranges(&file)?, |page, bytes| {
        sum = sum.wrapping_add(if *bytes == page::ZEROS {
            0
        } else {
            XxHash3_64::oneshot_with_seed(page.into(), bytes)
        });
        Ok(())
    })?;
    Ok(sum.to_string() == expected)
}

pub fn is_due(dir: &VmDir) -> bool {
    !dir.manifest().exists() && dir.dir().join("snapshot").exists()
}

pub fn is_old(path: &Path) -> bool {
    path.ends_with("snapshot") || path.ends_with(MAPPED)
}

/// Migrates a template or a paused sandbox, if that is due. One that is damaged is left as it is.
pub fn whole(dir: &VmDir) -> anyhow::Result<()> {
    migrate(dir, |checkpoint| {
        let (dir, path) = (dir.dir(), |name| dir.dir().join(name));
        let old: Manifest = durable::load(&path(MANIFEST)).map_err(refusal)?;
        old.flaws(dir).into_iter().next().map_or(Ok(()), |(_, flaw)| Err(as_damage(flaw)))?;
        checkpoint.set_vm(old.vmm, old.nonces, fs::read(path(CONFIG))?, &fs::read(path(STATE))?)?;
        let is_full = old.diff == Ranges::whole(old.memory_bytes);
        let base = link(&path(if is_full { DIFF } else { BASE }), dir, Kind::Base)?;
        let link = |listed: &Listed| {
            anyhow::Ok(Plain::link(&listed.path(dir), dir, Kind::Pages, listed.open(dir)?)?.name)
        };
        let (layers, sum) = (old.layers.iter().map(link).collect::<Result<_, _>>()?, base.name.sum);
        checkpoint.ram = Some(Ram { base, layers, sum });
        let sum = checkpoint.sum_with_layers(sum)?;
        checkpoint.ram.iter_mut().for_each(|ram| ram.sum = sum);
        if !is_full && !old.diff.is_empty() {
            let (stack, diff) = (checkpoint.ram()?.1, Origin::File(fs::File::open(path(DIFF))?));
            checkpoint.add_pages(&stack, &diff, &old.diff, Rebase::ForNew(Size(u64::MAX)))?;
        }
        if let Some(disk) = &mut checkpoint.disk {
            let draft = Draft::under(dir);
            sparse::clone(&path(DISK), &draft.0, &Ranges::default())?;
            *disk = Disk::of_raw(draft, disk.bytes)?;
        }
        Ok(())
    })
}

/// Migrates a sandbox that has no snapshot to go back to. Its disk becomes the live one, which its VMM may have open.
pub fn live(dir: &VmDir) -> anyhow::Result<()> {
    migrate(dir, |checkpoint| {
        let path = |name| dir.dir().join(name);
        // Every page that differs from the mapped base is in the VMM, so its layers are not needed.
        let base = [MAPPED, BASE].map(path).into_iter().find(|base| base.exists());
        let base = base.map(|base| link(&base, dir.dir(), Kind::Base)).transpose()?;
        checkpoint.ram = base.map(|base| Ram { sum: base.name.sum, base, layers: Vec::new() });
        if checkpoint.disk.is_some() && !dir.raw_disk().exists() {
            fs::hard_link(path(DISK), dir.raw_disk())?;
        }
        Ok(())
    })
}

/// Many sandboxes share a template's files, which are read once.
fn link(path: &Path, dir: &Path, kind: Kind) -> anyhow::Result<Plain> {
    Ok(Plain::link(path, dir, kind, Memo::Migration.sum(path)?)?)
}

fn migrate(dir: &VmDir, fill: impl FnOnce(&mut Checkpoint) -> anyhow::Result<()>) -> anyhow::Result<()> {
    /// Several creates may come to one template at once.
    static TURN: Mutex<()> = Mutex::new(());
    let Some(_turn) = is_due(dir).then(|| lock(&TURN)).filter(|_| is_due(dir)) else { return Ok(()) };
    let migrated = || {
        let link = |path: PathBuf, kind| path.exists().then(|| link(&path, dir.dir(), kind)).transpose();
        let (root, boot) = (link(dir.new_root(), Kind::Root)?, link(dir.new_boot(), Kind::Boot)?);
        let disk = fs::metadata(dir.dir().join(DISK))
            .ok()
            .map(|found| Disk { bytes: found.len(), layers: Vec::new() });
        let mut checkpoint = Checkpoint { dir: dir.clone(), root, boot, disk, ..Checkpoint::default() };
        fill(&mut checkpoint)?;
        fault::step("migrate.written")?;
        checkpoint.commit()?;
        // The old files go only once the new manifest has its lasting name.
        durable::sync_parent(&dir.manifest())?;
        fault::step("migrate.committed")?;
        dir.sweep()
    };
    migrated().inspect_err(|_| drop(dir.recover()))
}
