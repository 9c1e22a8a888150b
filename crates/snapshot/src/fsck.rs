//! What a check of the store can find, and checking a VM directory. Nothing here changes a file.

use std::{
    collections::BTreeMap,
    io,
    path::{Path, PathBuf},
};

use fs_err as fs;
use serde::{Deserialize, Serialize};
use torpor_system::{
    durable::{self, LoadError, Plausible, Stored},
    entry::Entry,
    process::Process,
    sparse,
};
use torpor_vmm::{CONFIG_FILE, STATE_FILE};

use super::{Sums, VmDir, layer, manifest::Manifest};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Damaged,
    /// Written by a later torpor.
    Newer,
    /// Left by an operation that never finished, and of no use to any sandbox or template.
    Orphan,
    /// Not torpor's.
    Unknown,
}

/// What removing an orphan takes.
pub enum Remedy {
    Delete,
    Discard(Entry),
    End(Process),
}

pub struct Finding {
    pub kind: Kind,
    pub path: PathBuf,
    pub detail: String,
    pub remedy: Option<Remedy>,
}

#[derive(Default)]
pub struct Findings(pub Vec<Finding>);

impl Findings {
    pub fn add(&mut self, kind: Kind, path: &Path, detail: impl Into<String>) {
        self.0.push(Finding { kind, path: path.into(), detail: detail.into(), remedy: None });
    }

    pub fn damaged(&mut self, path: &Path, error: impl Into<anyhow::Error>) {
        let is_missing = path.try_exists().is_ok_and(|exists| !exists);
        self.add(
            Kind::Damaged,
            path,
            if is_missing { "it is missing".into() } else { format!("{:#}", error.into()) },
        );
    }

    pub fn orphan(&mut self, path: &Path, detail: impl Into<String>, remedy: Remedy) {
        self.0.push(Finding {
            kind: Kind::Orphan,
            path: path.into(),
            detail: detail.into(),
            remedy: Some(remedy),
        });
    }

    /// Notes a file or directory that only an operation in progress has a use for, if it is there.
    pub fn unfinished(&mut self, path: &Path) {
        if path.symlink_metadata().is_ok() {
            self.orphan(path, "an operation that was cut short left it", Remedy::Delete);
        }
    }

    pub fn loaded<T>(&mut self, path: &Path, loaded: Result<T, LoadError>) -> Option<T> {
        match loaded {
            Ok(value) => return Some(value),
            Err(newer @ LoadError::Newer { .. }) => self.add(Kind::Newer, path, newer.to_string()),
            Err(damage) => self.damaged(path, damage),
        }
        None
    }

    /// Notes whatever is in `dir` and not among `known`.
    pub fn survey(&mut self, dir: &Path, known: impl Fn(&PathBuf) -> bool) {
        let paths = fs::read_dir(dir).and_then(|found| found.map(|found| Ok(found?.path())).collect());
        let paths: Vec<_> = match paths {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return,
            Err(error) => return self.damaged(dir, error),
            Ok(paths) => paths,
        };
        for path in paths.iter().filter(|path| !known(path)) {
            self.add(Kind::Unknown, path, "torpor does not keep such a file");
        }
    }

    pub fn has(&self, kind: Kind) -> bool {
        self.0.iter().any(|finding| finding.kind == kind)
    }

    pub fn is_sound(&self) -> bool {
        !self.has(Kind::Damaged) && !self.has(Kind::Newer)
    }
}

/// Checks a VM directory that no VM runs from: a template's, or a paused sandbox's.
pub fn at_rest(vm_dir: &VmDir, findings: &mut Findings) {
    let path = vm_dir.manifest();
    if let Some(manifest) = findings.loaded(&path, durable::load::<Manifest>(&path)) {
        manifest.all_flaws(vm_dir).into_iter().for_each(|(path, flaw)| findings.damaged(&path, flaw));
        let (listed, found) =
            (manifest.layer_paths(vm_dir), layer::list(&vm_dir.snapshot_dir()).unwrap_or_default());
        found.iter().filter(|path| !listed.contains(path)).for_each(|path| findings.unfinished(path));
    }
    vm_dir.working_files().iter().for_each(|path| findings.unfinished(path));
}

/// Checks a VM directory that has no snapshot, by the checksums that its machine has kept.
pub fn by_sums(vm_dir: &VmDir, sums: Sums, findings: &mut Findings) {
    sums.current(vm_dir).flaws(vm_dir).for_each(|(path, flaw)| findings.damaged(&path, flaw));
}

/// The same, while a VM runs from it. Its next pause needs the base.
pub fn in_use(vm_dir: &VmDir, sums: Sums, findings: &mut Findings) {
    if let Err(error) = fs::metadata(vm_dir.base()) {
        findings.damaged(&vm_dir.base(), error);
    }
    by_sums(vm_dir, sums, findings);
}

/// Looks for files that are neither the VM directory's own nor among `guests`.
pub fn survey(vm_dir: &VmDir, guests: &[PathBuf], findings: &mut Findings) {
    let draft = durable::draft_of(&vm_dir.manifest());
    findings.unfinished(&draft);
    let outer =
        [&[vm_dir.root(), vm_dir.boot(), vm_dir.snapshot_dir()][..], &vm_dir.working_files()].concat();
    findings.survey(vm_dir.dir(), |path| outer.contains(path) || guests.contains(path));
    let [config, state] = [CONFIG_FILE, STATE_FILE].map(|name| vm_dir.file(name));
    let inner = [config, state, vm_dir.base(), vm_dir.diff(), vm_dir.disk(), vm_dir.manifest(), draft];
    findings
        .survey(&vm_dir.snapshot_dir(), |path| inner.contains(path) || layer::is_name(&layer::name_of(path)));
}

/// Hashes of a built template's large files, which tell it from any other.
#[derive(Debug, Serialize, Deserialize)]
pub struct Digests {
    /// By path from the VM directory.
    files: BTreeMap<PathBuf, String>,
}

impl Stored for Digests {
    const FORMAT: u32 = 1;
    const HAS_CHECKSUM: bool = true;
}

impl Plausible for Digests {
    fn check(&self) -> anyhow::Result<()> {
        let stranger = self.files.keys().find(|name| !Manifest::stamped().contains(name));
        stranger.map_or(Ok(()), |name| Err(anyhow::anyhow!("it has a wrong entry for {name:?}")))
    }
}

impl Digests {
    pub fn take(vm_dir: &VmDir) -> io::Result<Self> {
        let present = Manifest::stamped().into_iter().filter(|name| vm_dir.dir().join(name).exists());
        let files =
            present.map(|name| sparse::digest(&vm_dir.dir().join(&name)).map(|digest| (name, digest)));
        Ok(Self { files: files.collect::<io::Result<_>>()? })
    }

    /// The same for two VM directories that hold the same.
    pub fn key(&self) -> String {
        Vec::from_iter(self.files.values().map(String::as_str)).join("-")
    }

    pub fn verify(&self, vm_dir: &VmDir, findings: &mut Findings) {
        for (name, expected) in &self.files {
            let path = vm_dir.dir().join(name);
            if findings.0.iter().any(|finding| finding.path == path) {
                continue;
            }
            match sparse::digest(&path) {
                Ok(found) if found == *expected => {}
                Ok(_) => {
                    let detail =
                        "it is not as it was built, and nor is any sandbox's or snapshot's link to it";
                    findings.add(Kind::Damaged, &path, detail);
                }
                Err(error) => findings.damaged(&path, error),
            }
        }
    }
}
