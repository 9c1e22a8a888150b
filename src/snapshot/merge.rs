//! Folding layers into a base of the image's own.
//!
//! Each step leaves the same RAM described, so a crash anywhere is mended by starting over: the new
//! base is renamed in only once it is durable, and laying the layers over it again changes nothing.

use std::io;

use fs_err as fs;
use torpor_common::files;
use torpor_system::{durable, fault, ranges::Ranges, size::Size, sparse, version::Version};

use super::{
    Image, Part, ProvenVmm, Sums, changes::write_pages, extents::copy_cost, layer::as_damage,
    manifest::Manifest, stack::Stack,
};

/// The disk space that a merge may take, if one is due.
///
/// A resume copies the layers, and only maps the base, so large ones are worth merging. But a merge
/// stops sharing the rest of the base. It waits until that rest is small beside the layers, so that no
/// step adds more than half to what a sandbox holds.
pub(super) fn cost(
    image: &Image,
    overlay: &Ranges,
    proven: &ProvenVmm,
    threshold: Size,
) -> io::Result<Option<u64>> {
    let is_forced = !proven.overlays() || threshold == Size(0);
    if overlay.is_empty() || !is_forced && overlay.bytes() <= threshold.0 {
        return Ok(None);
    }
    let merged = sparse::data_ranges(&fs::File::open(image.base())?)?.union(overlay).bytes();
    let is_due = is_forced || merged - overlay.bytes() <= overlay.bytes() / 2;
    Ok(is_due.then_some(merged.min(copy_cost(&image.base()) + overlay.bytes())))
}

/// As [`cost`], for a snapshot that is sealed.
pub fn merge_cost(image: &Image, proven: &ProvenVmm, threshold: Size) -> anyhow::Result<Option<u64>> {
    let manifest: Manifest = durable::load(&image.manifest())?;
    if manifest.diff == Ranges::whole(manifest.memory_bytes) {
        return Ok(Some(0));
    }
    Ok(cost(
        image,
        &Stack::open(manifest.layer_paths(image))?.ranges().union(&manifest.diff),
        proven,
        threshold,
    )?)
}

/// Merges a snapshot that is sealed. No VMM may be running from it.
pub fn merge(image: &Image) -> anyhow::Result<()> {
    let (mut manifest, stack) = Manifest::open(image)?;
    merge_sealed(image, &mut manifest, &stack)
}

pub(super) fn merge_sealed(image: &Image, manifest: &mut Manifest, stack: &Stack) -> anyhow::Result<()> {
    let version = manifest.next_version();
    if manifest.diff == Ranges::whole(manifest.memory_bytes) {
        replace_base(image, version, |draft| {
            Ok(fs::hard_link(image.diff(), draft).and_then(|()| fs::File::open(draft))?)
        })?;
    } else {
        manifest.sums.verify(image, &[Part::Memory])?;
        replace_base(image, version, |draft| flatten(image, stack, &manifest.diff, draft))?;
    }
    Ok(manifest.rewrite(image, &[])?)
}

/// Merges under a VMM, which goes on with the base that it has mapped. It has its own copy of every
/// page in which the two differ, so its next capture can be made against the new one.
pub(super) fn merge_running(image: &Image, stack: &Stack, sums: &Sums) -> anyhow::Result<()> {
    sums.verify(image, &[Part::Memory])?;
    if !fs::exists(image.replaced_base())? {
        fs::hard_link(image.base(), image.replaced_base())?;
    }
    replace_base(image, Version::random(), |draft| flatten(image, stack, &Ranges::default(), draft))?;
    Ok(image.keep_only(&[])?)
}

fn flatten(image: &Image, stack: &Stack, diff: &Ranges, to: &std::path::Path) -> anyhow::Result<fs::File> {
    let base = sparse::clone(&image.base(), to)?;
    if !diff.is_empty() {
        sparse::copy_ranges(&fs::File::open(image.diff())?, &base, diff)?;
    }
    let written = stack.read(|pages| write_pages(&base, pages).map(|_| durable::start_writeback(&base)));
    written.map_err(as_damage).map(|()| base)
}

pub(super) fn replace_base(
    image: &Image,
    version: Version,
    make: impl FnOnce(&std::path::Path) -> anyhow::Result<fs::File>,
) -> anyhow::Result<()> {
    let draft = image.merge_draft();
    let replaced = || {
        files::remove(&draft)?;
        let base = make(&draft)?;
        version.put_on(&base)?;
        base.sync_all()?;
        fault::step("merge.drafted")?;
        fs::rename(&draft, image.base())?;
        durable::sync_parent(&image.base())?;
        Ok(fault::step("merge.renamed")?)
    };
    let replaced = replaced();
    files::remove(&draft)?;
    replaced
}
