//! Checking a whole state directory, and removing its orphans.
//!
//! A daemon keeps every entry fit to be crashed in, so an entry that holds still while it is read can
//! be judged beside one. Orphans cannot: they look just like a daemon's work in progress.

use std::{
    collections::HashMap,
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use anyhow::{Context, ensure};
use torpor_common::files;
use torpor_gateway::{Vault, VaultFile};
use torpor_snapshot::fsck::{Finding, Findings, Kind, Remedy};
use torpor_system::{
    LONGEST_WAIT,
    durable::{self, LoadError, Plausible},
    entry::Entry,
    id::Id,
    process::Identity,
};

use super::{record::SandboxRecord, timers::Timers};
use crate::{
    backend::{
        Backend,
        cape::{Cape, RequestRecord},
        microvm,
    },
    binaries, scheduler, template,
};

/// How often an entry is read before it counts as too busy to judge.
const TRIES: usize = 5;
const EXIT_WAIT: Duration = Duration::from_secs(10);

impl Plausible for SandboxRecord {
    fn check(&self) -> anyhow::Result<()> {
        let Timers { idle_ttl, kill_unused, kill_at, nap_after, .. } = self.timers;
        let left = kill_at.and_then(|at| at.duration_since(SystemTime::now()).ok());
        ensure!(
            idle_ttl.max(kill_unused).max(nap_after) <= Some(LONGEST_WAIT),
            "its idle TTL is over a year"
        );
        // The host's clock may have been set back, even to 1970.
        ensure!(left <= Some(200 * LONGEST_WAIT), "its deadline is centuries away");
        self.gateway.iter().try_for_each(|policy| policy.check())?;
        // On CAPE the shape is only what was asked of the pool, and nothing is charged for it.
        if self.backend == Backend::Microvm { self.profile.check() } else { Ok(()) }
    }
}

#[derive(Default)]
pub struct Report {
    pub findings: Findings,
    /// How many were checked.
    pub sandboxes: usize,
    pub templates: usize,
    /// Entries that changed under every reading.
    pub busy: usize,
    /// Nothing in these is an orphan, since it is not known what they need.
    spared: Vec<PathBuf>,
}

impl Report {
    /// Changes nothing. `root` is canonical, and the orphans found are true ones only if no daemon ran meanwhile.
    pub fn of(root: &Path) -> anyhow::Result<Self> {
        let dirs = ["sandboxes", "templates", "scratch"].map(|name| root.join(name));
        let [sandboxes, templates, scratch] = &dirs;
        ensure!(
            sandboxes.is_dir() || templates.is_dir(),
            "{} is not a state directory of torpor's; pass --state-dir",
            root.display()
        );
        let mut report = Self::default();
        report.findings.survey(root, |path| {
            dirs.contains(path)
                || [
                    "lost+found",
                    "vmms",
                    super::BUILDS_DIR,
                    scheduler::RESERVE_FILE,
                    torpor_gateway::DIR,
                    torpor_volumes::DIR,
                ]
                .iter()
                .any(|name| path.ends_with(name))
        });
        binaries::fsck(&root.join("vmms"), &mut report.findings);
        let vault = VaultFile::path_in(&root.join(torpor_gateway::DIR));
        if vault.exists() {
            report.findings.loaded(&vault, durable::load::<Vault>(&vault));
        }
        let [vm, proof] = ["vm", binaries::PROOF_FILE].map(|name| scratch.join(name));
        let draft = torpor_system::durable::draft_of(&proof);
        report.findings.survey(scratch, |path| [&vm, &proof, &draft].contains(&path));
        report.findings.unfinished(&vm);
        binaries::fsck_proof(&proof, &mut report.findings);

        report.each(&root.join(torpor_volumes::DIR), |entry, findings| {
            findings.loaded(&entry.record(), entry.load::<torpor_volumes::VolumeRecord>())
        })?;
        let found = report.each(templates, template::fsck::check)?;
        report.templates = found.len();
        report.find_replaced(found);
        let found = report.each(sandboxes, check_sandbox)?;
        report.sandboxes = found.len();

        let claimed: Vec<_> = found.into_iter().filter_map(|(_, vmm)| vmm).collect();
        for (pid, process) in torpor_vmm::running_under(root)? {
            let Ok(dir) = std::fs::read_link(format!("/proc/{pid}/cwd")) else { continue };
            if !claimed.contains(process.identity()) && dirs.iter().any(|ours| dir.starts_with(ours)) {
                let detail = format!("no sandbox owns the VMM that works here, process {pid}");
                report.findings.orphan(&dir, detail, Remedy::End(process));
            }
        }
        let Self { findings: Findings(findings), spared, .. } = &mut report;
        findings.retain(|found| {
            found.kind != Kind::Orphan || !spared.iter().any(|dir| found.path.starts_with(dir))
        });
        findings.sort_by(|a, b| (a.kind, &a.path).cmp(&(b.kind, &b.path)));
        Ok(report)
    }

    /// Checks the entries under `dir`, and gives what `check` said of each committed one.
    fn each<T>(&mut self, dir: &Path, check: fn(&Entry, &mut Findings) -> T) -> io::Result<Vec<(Entry, T)>> {
        let mut entries = if dir.exists() { Entry::list(dir)? } else { Vec::new() };
        let is_foreign = |path: &Path| path.symlink_metadata().is_ok_and(|found| !found.is_dir());
        let is_id =
            |path: &Path| path.file_name().is_some_and(|name| name.to_string_lossy().parse::<Id>().is_ok());
        self.findings.survey(dir, |path| is_id(path) && !is_foreign(path));
        entries.retain(|entry| !is_foreign(&entry.dir));

        let mut found = Vec::new();
        for entry in entries {
            let Some((findings, said)) = (0..TRIES).find_map(|_| read_steadily(&entry, check)) else {
                self.busy += 1;
                continue;
            };
            if !findings.is_sound() {
                self.spared.push(entry.dir.clone());
            }
            self.findings.0.extend(findings.0);
            found.extend(said.map(|said| (entry, said)));
        }
        Ok(found)
    }

    /// A crash during a build that replaces a template leaves two of one name.
    fn find_replaced(&mut self, templates: Vec<(Entry, Option<template::TemplateRecord>)>) {
        let mut named: Vec<_> =
            templates.into_iter().filter_map(|(entry, record)| Some((entry, record?))).collect();
        named.sort_by(|(_, a), (_, b)| a.created_at.cmp(&b.created_at));
        let mut by_name = HashMap::new();
        for (entry, record) in named {
            if let Some(replaced) = by_name.insert(record.name, entry.clone())
                && !self.spared.contains(&entry.dir)
            {
                let detail = format!("the template {} has replaced it", entry.id);
                self.findings.orphan(&replaced.dir.clone(), detail, Remedy::Discard(replaced));
            }
        }
    }
}

/// Gives nothing if something seemed wrong, but the entry changed while it was read.
fn read_steadily<T>(entry: &Entry, check: fn(&Entry, &mut Findings) -> T) -> Option<(Findings, Option<T>)> {
    let (before, mut findings, mut said) = (outline(&entry.dir), Findings::default(), None);
    if entry.is_rubbish() {
        check_rubbish(entry, &mut findings);
    } else if entry.dir.exists() {
        said = Some(check(entry, &mut findings));
    }
    (findings.0.iter().all(|found| found.kind == Kind::Orphan) || outline(&entry.dir) == before)
        .then_some((findings, said))
}

/// Every operation makes, removes or replaces a file, and so changes this. A guest's writes do not.
fn outline(dir: &Path) -> Vec<(PathBuf, u64, Option<std::time::SystemTime>)> {
    let walk = walkdir::WalkDir::new(dir).max_depth(3).sort_by_file_name().into_iter();
    let files = walk.filter_entry(|found| found.file_name() != "run").flatten().filter_map(|found| {
        let about = std::fs::symlink_metadata(found.path()).ok()?;
        Some((found.into_path(), about.ino(), about.modified().ok().filter(|_| about.is_dir())))
    });
    files.collect()
}

fn check_rubbish(entry: &Entry, findings: &mut Findings) {
    // The header is alike in every kind of record. The rest may never have been written.
    if let Err(newer @ LoadError::Newer { .. }) = entry.load_any::<SandboxRecord>() {
        findings.add(Kind::Newer, &entry.record(), newer.to_string());
    } else if Cape::is_in(entry) {
        let detail =
            "its CAPE request may be live, so only a daemon can remove it; start one, and see `torpor ls`";
        findings.add(Kind::Orphan, &entry.dir, detail);
    } else {
        findings.orphan(&entry.dir, "it was being made or removed", Remedy::Discard(entry.clone()));
    }
}

/// Gives the VMM that the sandbox claims.
fn check_sandbox(entry: &Entry, findings: &mut Findings) -> Option<Identity> {
    let path = entry.record();
    let record = findings.loaded(&path, entry.load::<SandboxRecord>());
    if findings.has(Kind::Newer) {
        return None;
    }
    let (mut known, vmm) =
        if Cape::is_in(entry) || record.is_some_and(|record| record.backend == Backend::Cape) {
            (RequestRecord::fsck(entry, findings), None)
        } else {
            microvm::fsck::check(&entry.dir, findings)
        };
    findings.unfinished(&durable::draft_of(&path));
    known.extend([durable::draft_of(&path), path]);
    findings.survey(&entry.dir, |path| known.contains(path));
    vmm
}

/// Removes an orphan, if it can be, and says whether it was. The caller has held the state directory's
/// lock since before the fsck, and passes VMMs before files.
pub async fn remove(orphan: &Finding) -> anyhow::Result<bool> {
    match &orphan.remedy {
        None => return Ok(false),
        Some(Remedy::Delete) => files::remove(&orphan.path)?,
        Some(Remedy::Discard(entry)) => entry.discard()?,
        Some(Remedy::End(process)) => {
            process.kill();
            let exited = tokio::time::timeout(EXIT_WAIT, process.exited()).await;
            exited.ok().with_context(|| format!("process {} does not end", process.pid()))?;
        }
    }
    Ok(true)
}
