//! Checking a stored template.

use std::{io, path::PathBuf};

use anyhow::{Context, ensure};
use torpor_snapshot::fsck::{self, Digests, Findings};
use torpor_system::{
    durable::{self, Plausible},
    entry::Entry,
    size::Size,
};

use super::{TemplateRecord, VmProfile, check_name, vm_dir_of};

impl Plausible for VmProfile {
    fn check(&self) -> anyhow::Result<()> {
        let memory = self.shape.memory;
        ensure!((Size::mib(1)..=Size::gib(4096)).contains(&memory), "no guest has {memory} of memory");
        Ok(())
    }
}

impl Plausible for TemplateRecord {
    fn check(&self) -> anyhow::Result<()> {
        check_name(&self.name)?;
        humantime::parse_rfc3339(&self.created_at).context("created_at is not a time")?;
        self.profile.check()
    }
}

fn digests(entry: &Entry) -> PathBuf {
    entry.dir.join("digests.json")
}

/// Known only for a template that was built.
pub(super) fn key(entry: &Entry) -> Option<String> {
    durable::load::<Digests>(&digests(entry)).ok().map(|digests| digests.key())
}

/// Records what a finished template's large files hold. The entry's directory is not synced.
pub(super) fn take_digests(entry: &Entry) -> io::Result<()> {
    durable::create(&digests(entry), &Digests::take(&vm_dir_of(entry))?)?.sync_data()
}

/// Checks a committed template, and gives its record if that can be read.
pub fn check(entry: &Entry, findings: &mut Findings) -> Option<TemplateRecord> {
    let (vm_dir, path, digests) = (vm_dir_of(entry), entry.record(), digests(entry));
    let record = findings.loaded(&path, entry.load::<TemplateRecord>());
    if findings.has(fsck::Kind::Newer) {
        return None;
    }
    fsck::at_rest(&vm_dir, findings);
    if digests.exists()
        && let Some(digests) = findings.loaded(&digests, durable::load::<Digests>(&digests))
    {
        digests.verify(&vm_dir, findings);
    }
    fsck::survey(&vm_dir, &[], findings);
    let known = [path, digests, vm_dir.dir().into()];
    findings.survey(&entry.dir, |path| known.contains(path));
    record
}
