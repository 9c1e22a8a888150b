//! What a check of the store can find, and checking a VM directory. Nothing here changes a file.

use std::{
    io,
    path::{Path, PathBuf},
};

use fs_err as fs;
use serde::Serialize;
use torpor_system::{
    durable::{self, LoadError},
    entry::Entry,
    process::Process,
};

use super::{
    Depth, VmDir, migrate,
    name::{Draft, Name},
};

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

/// Checks a VM directory, which may also hold its owner's files `others`. If it `is_at_rest`, it is a template's or a
/// paused sandbox's.
pub fn check(dir: &VmDir, is_at_rest: bool, others: &[PathBuf], findings: &mut Findings) {
    let Some(loaded) = findings.loaded(&dir.manifest(), dir.load()) else { return };
    let old = dir.dir().join(migrate::MANIFEST);
    let flaws = match &loaded {
        Some(checkpoint) => checkpoint.flaws(Depth::Full),
        None if is_at_rest => {
            let manifest = findings.loaded(&old, durable::load::<migrate::Manifest>(&old));
            manifest.map(|manifest| manifest.flaws(dir.dir())).unwrap_or_default()
        }
        None => Vec::new(),
    };
    flaws.into_iter().for_each(|(path, flaw)| findings.damaged(&path, flaw));

    let mut orphans = Vec::from_iter(
        dir.list().into_iter().flatten().filter(|path| Draft::is_one(path) && !others.contains(path)),
    );
    // While a manifest has its first name, the files of the one before it are what a daemon would fall back on.
    match (loaded, dir.interrupted()) {
        (_, Ok(Some(_)) | Err(_)) => {}
        (loaded, Ok(None)) => {
            orphans.extend(
                loaded.and_then(|checkpoint| dir.garbage_beside(&checkpoint).ok()).unwrap_or_default(),
            );
            orphans.extend(dir.live_files().into_iter().filter(|_| is_at_rest).chain([dir.next_manifest()]));
        }
    }
    orphans.iter().for_each(|path| findings.unfinished(path));
    let known = [dir.manifest(), dir.next_manifest(), dir.new_root(), dir.new_boot(), dir.rescued_disk()];
    let known = [&known[..], &dir.live_files(), &orphans, others].concat();
    findings
        .survey(dir.dir(), |path| known.contains(path) || Name::of(path).is_some() || migrate::is_old(path));
}
