//! Folding layers into a base of the VM directory's own.
//!
//! Each step leaves the same RAM described, so a crash anywhere is mended by starting over: the new
//! base is renamed in only once it is durable, and laying the layers over it again changes nothing.

use std::io;

use fs_err as fs;
use torpor_system::{durable, ranges::Ranges, size::Size, sparse, version::Version};

use super::{
    Part, ProvenVmm, Sums, VmDir, changes::write_pages, extents::copy_cost, layer::as_damage,
    manifest::Manifest, migrate, stack::Stack,
};

/// The disk space that a merge may take, if one is due.
///
/// A resume copies the layers, and only maps the base, so large ones are worth merging. But a merge
/// stops sharing the rest of the base. It waits until that rest is small beside the layers, so that no
/// step adds more than half to what a sandbox holds.
pub(super) fn cost(
    vm_dir: &VmDir,
    overlay: &Ranges,
    proven: &ProvenVmm,
    threshold: Size,
) -> io::Result<Option<u64>> {
    let is_forced = !proven.overlays() || threshold == Size(0);
    if overlay.is_empty() || !is_forced && overlay.bytes() <= threshold.0 {
        return Ok(None);
    }
    let merged = sparse::data_ranges(&fs::File::open(vm_dir.base())?)?.union(overlay).bytes();
    let is_due = is_forced || merged - overlay.bytes() <= overlay.bytes() / 2;
    Ok(is_due.then_some(merged.min(copy_cost(&vm_dir.base()) + overlay.bytes())))
}

/// As [`cost`], for a snapshot that is sealed.
pub fn merge_cost(vm_dir: &VmDir, proven: &ProvenVmm, threshold: Size) -> anyhow::Result<Option<u64>> {
    let manifest: Manifest = durable::load(&vm_dir.manifest())?;
    if manifest.is_full() {
        return Ok(Some(0));
    }
    Ok(cost(vm_dir, &Stack::open(manifest.layer_paths(vm_dir))?.ranges(), proven, threshold)?)
}

/// Merges a snapshot that is sealed. No VMM may be running from it.
pub fn merge(vm_dir: &VmDir) -> anyhow::Result<()> {
    let (mut manifest, stack) = migrate::open(vm_dir)?;
    merge_sealed(vm_dir, &mut manifest, &stack)
}

pub(super) fn merge_sealed(vm_dir: &VmDir, manifest: &mut Manifest, stack: &Stack) -> anyhow::Result<()> {
    if stack.layers.is_empty() {
        return Ok(());
    }
    manifest.sums.verify(vm_dir, &[Part::Memory])?;
    vm_dir.replace_base(manifest.next_version(), |draft| flatten(vm_dir, stack, draft))?;
    Ok(manifest.rewrite(vm_dir, &[])?)
}

/// Merges under a VMM, which goes on with the base that it has mapped. It has its own copy of every
/// page in which the two differ, so its next capture can be made against the new one.
pub(super) fn merge_running(vm_dir: &VmDir, stack: &Stack, sums: &Sums) -> anyhow::Result<()> {
    sums.verify(vm_dir, &[Part::Memory])?;
    if !fs::exists(vm_dir.replaced_base())? {
        fs::hard_link(vm_dir.base(), vm_dir.replaced_base())?;
    }
    vm_dir.replace_base(Version::random(), |draft| flatten(vm_dir, stack, draft))?;
    Ok(vm_dir.keep_only(&[])?)
}

fn flatten(vm_dir: &VmDir, stack: &Stack, to: &std::path::Path) -> anyhow::Result<fs::File> {
    let base = sparse::clone(&vm_dir.base(), to)?;
    let written = stack.read(|pages| write_pages(&base, pages).map(|_| durable::start_writeback(&base)));
    written.map_err(as_damage).map(|()| base)
}
