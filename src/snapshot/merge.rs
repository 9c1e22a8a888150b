//! Folding a diff into a base of the snapshot's own. No VMM may be running from the image.
//!
//! Each step leaves the same RAM described, so a crash anywhere is mended by starting over: the new
//! base is renamed in only once it is durable, and laying the diff over it again changes nothing.

use std::{io, os::unix::fs::MetadataExt, path::Path};

use fs_err as fs;

use super::{Image, ProvenVmm, extents::copy_cost, manifest::Manifest};
use crate::host::{durable, error::Code, fault, ranges::Ranges, size::Size, sparse, version::Version};

/// Checks that a snapshot is whole.
pub fn verify(image: &Image) -> anyhow::Result<()> {
    Manifest::verify(image).map(drop)
}

/// Checks a snapshot and puts it in a form that `proven` restores correctly. Gives the nonces
/// that its guest may answer with.
pub fn prepare(image: &Image, proven: &ProvenVmm) -> anyhow::Result<Vec<String>> {
    let mut manifest = Manifest::verify(image)?;
    if !proven.vmm.restores(&manifest.vmm) {
        return Err(Code::SnapshotIncompatible.error(format!(
            "the snapshot was made by {}, and {} cannot restore it; serve with that VMM, or rebuild the template",
            manifest.vmm, proven.vmm
        )));
    }
    if !is_restorable(image, &manifest, proven)? {
        tracing::info!(image = %image.dir().display(), "rebuilding guest memory from the manifest");
        merge(image, &mut manifest, proven)?;
    }
    Ok(manifest.nonces)
}

/// The disk space that a merge may take, if carrying a fresh snapshot's diff would cost too much.
pub fn merge_cost(image: &Image, proven: &ProvenVmm, threshold: Size) -> anyhow::Result<Option<u64>> {
    let manifest: Manifest = durable::load(&image.manifest())?;
    let is_due = manifest.diff.bytes() > threshold.0 || !is_restorable(image, &manifest, proven)?;
    Ok(is_due.then_some(manifest.memory_bytes.min(copy_cost(&image.base()) + manifest.diff.bytes())))
}

/// Merges a fresh snapshot's diff.
pub fn settle(image: &Image, proven: &ProvenVmm) -> anyhow::Result<()> {
    Ok(merge(image, &mut durable::load(&image.manifest())?, proven)?)
}

fn is_restorable(image: &Image, manifest: &Manifest, proven: &ProvenVmm) -> io::Result<bool> {
    let diff = fs::File::open(image.diff())?;
    if proven.overlays() {
        Ok(sparse::data_ranges(&diff)? == manifest.diff)
    } else {
        Ok(manifest.diff.is_empty() && diff.metadata()?.ino() == fs::metadata(image.base())?.ino())
    }
}

fn merge(image: &Image, manifest: &mut Manifest, proven: &ProvenVmm) -> io::Result<()> {
    let draft = image.merge_draft();
    let merged = replace_files(image, manifest, proven, &draft);
    durable::remove(&draft).and(merged)
}

fn replace_files(image: &Image, manifest: &mut Manifest, proven: &ProvenVmm, draft: &Path) -> io::Result<()> {
    if !manifest.diff.is_empty() {
        durable::remove(draft)?;
        let base = if manifest.diff == Ranges::whole(manifest.memory_bytes) {
            fs::hard_link(image.diff(), draft)?;
            fs::File::open(draft)?
        } else {
            let base = sparse::clone(&image.base(), draft)?;
            sparse::copy_ranges(&fs::File::open(image.diff())?, &base, &manifest.diff)?;
            base
        };
        manifest.merged_version().put_on(&base)?;
        base.sync_all()?;
        fault::step("merge.drafted")?;
        fs::rename(draft, image.base())?;
        durable::sync_parent(&image.base())?;
        fault::step("merge.renamed")?;
        manifest.forget_diff(image)?;
        fault::step("merge.recorded")?;
    }
    durable::remove(draft)?;
    create_empty_diff(image, draft, proven)?;
    fs::File::open(draft)?.sync_all()?;
    fs::rename(draft, image.diff())?;
    durable::sync_parent(&image.diff())
}

/// Makes at `path` a memory file that changes nothing in the image's base.
pub(super) fn create_empty_diff(image: &Image, path: &Path, proven: &ProvenVmm) -> io::Result<()> {
    if proven.overlays() {
        Version::random().put_on(&sparse::blank(path, fs::metadata(image.base())?.len())?).map(drop)
    } else {
        // With a second name it would pass for shared.
        Version::settle(&image.base())?;
        fs::hard_link(image.base(), path)
    }
}
