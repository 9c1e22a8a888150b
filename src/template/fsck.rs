//! Checking a stored template.

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};
use torpor_snapshot::{
    Checkpoint, Part,
    fsck::{self, Findings, Kind},
};
use torpor_system::{
    durable::{self, Plausible, Stored},
    entry::Entry,
    size::Size,
};

use super::{TemplateRecord, VmProfile, check_name, vm_dir_of};

impl Plausible for VmProfile {
    fn check(&self) -> anyhow::Result<()> {
        let memory = self.shape.memory;
        ensure!((Size::mib(1)..=Size::gib(4096)).contains(&memory), "no guest has {memory} of memory");
        Ok(torpor_volumes::check_mounts(self.mounts.clone()).map(drop)?)
    }
}

impl Plausible for TemplateRecord {
    fn check(&self) -> anyhow::Result<()> {
        match self.sandbox.as_ref().zip(self.call) {
            Some((sandbox, call)) => anyhow::ensure!(
                self.name == super::Store::name_of_call(sandbox, call),
                "its name is not its call's"
            ),
            None => self.name.split('/').try_for_each(check_name)?,
        }
        self.gateway.iter().try_for_each(torpor_gateway::Policy::check)?;
        humantime::parse_rfc3339(&self.created_at).context("created_at is not a time")?;
        self.profile.check()
    }
}

/// What `digests.json` calls each part.
const DIGESTED: [(&str, Part); 3] =
    [("root.img", Part::Root), ("snapshot/base.mem", Part::Memory), ("snapshot/disk.img", Part::Disk)];

/// Hashes of what a built template holds, which tell it from any other however its files are laid out.
#[derive(Serialize, Deserialize)]
struct Digests {
    files: BTreeMap<String, String>,
}

impl Stored for Digests {
    const FORMAT: u32 = 1;
    const HAS_CHECKSUM: bool = true;
}

impl Plausible for Digests {
    fn check(&self) -> anyhow::Result<()> {
        let stranger = self.files.keys().find(|name| DIGESTED.iter().all(|(known, _)| known != name));
        stranger.map_or(Ok(()), |name| Err(anyhow::anyhow!("it has a wrong entry for {name:?}")))
    }
}

fn digest(checkpoint: &Checkpoint, part: Part) -> anyhow::Result<Option<String>> {
    Ok(checkpoint.image(part)?.map(|mut image| image.digest()).transpose()?)
}

fn digests(entry: &Entry) -> PathBuf {
    entry.dir.join("digests.json")
}

/// Known only for a template that was built.
pub(super) fn key(entry: &Entry) -> Option<String> {
    durable::load::<Digests>(&digests(entry))
        .ok()
        .map(|digests| Vec::from_iter(digests.files.into_values()).join("-"))
}

/// Records what a finished template's large files hold. The entry's directory is not synced.
pub(super) fn take_digests(entry: &Entry) -> anyhow::Result<()> {
    let (checkpoint, mut files) = (vm_dir_of(entry).open()?, BTreeMap::new());
    for (name, part) in DIGESTED {
        files.extend(digest(&checkpoint, part)?.map(|digest| (name.into(), digest)));
    }
    Ok(durable::create(&digests(entry), &Digests { files })?.sync_data()?)
}

/// Checks a committed template, and gives its record if that can be read.
pub fn check(entry: &Entry, findings: &mut Findings) -> Option<TemplateRecord> {
    let (vm_dir, path, digests) = (vm_dir_of(entry), entry.record(), digests(entry));
    let record = findings.loaded(&path, entry.load::<TemplateRecord>());
    if findings.has(Kind::Newer) {
        return None;
    }
    fsck::check(&vm_dir, true, &[], findings);
    let built =
        digests.exists().then(|| findings.loaded(&digests, durable::load::<Digests>(&digests))).flatten();
    // A migration gives a file a new checksum, and only these can show that it was damaged before that.
    if let (Some(built), Ok(Some(checkpoint)), true) = (built, vm_dir.load(), findings.is_sound()) {
        for (name, part) in DIGESTED {
            let path = checkpoint.file(part).unwrap_or(digests.clone());
            match digest(&checkpoint, part) {
                Ok(found) if found.as_ref() == built.files.get(name) => {}
                Ok(_) => findings.add(
                    Kind::Damaged,
                    &path,
                    "it is not as it was built, and nor is any sandbox's or snapshot's link to it",
                ),
                Err(error) => findings.damaged(&path, error),
            }
        }
    }
    let known = [path, digests, vm_dir.dir().into()];
    findings.survey(&entry.dir, |path| known.contains(path));
    record
}
