//! Checking a snapshot, and making it fit to restore.

use super::{Image, ProvenVmm, layer::as_damage, manifest::Manifest, merge, pack, stack::Stack};
use crate::{
    host::{durable, error::Code, ranges::Ranges, size::Size},
    vmm::{Overlay, Release},
};

pub struct Prepared {
    /// What its guest may answer with.
    pub nonces: Vec<String>,
    pub overlay: Option<Overlay>,
}

pub fn saved_by(image: &Image) -> Result<Release, durable::LoadError> {
    durable::load(&image.manifest()).map(|manifest: Manifest| manifest.vmm)
}

/// Checks that a snapshot is whole, down to each page of its layers.
pub fn verify(image: &Image) -> anyhow::Result<()> {
    Manifest::open(image)?.1.read(|_| Ok(())).map_err(as_damage)
}

/// Checks a snapshot but for its layers' pages, which the overlay does, and puts it in a form that
/// `proven` restores correctly.
pub fn prepare(image: &Image, proven: &ProvenVmm, threshold: Size) -> anyhow::Result<Prepared> {
    let (mut manifest, mut stack) = Manifest::open(image)?;
    if !proven.vmm.restores(&manifest.vmm) {
        return Err(Code::SnapshotIncompatible.error(format!(
            "the snapshot was made by {}, and {} cannot restore it; serve with that VMM, or rebuild the template",
            manifest.vmm, proven.vmm
        )));
    }
    if manifest.diff.is_empty() && manifest.has_next_base(&image.base()) {
        manifest.rewrite(image, &stack.layers)?;
    }
    manifest.sweep(image)?;
    // Any other merge can wait until after the next pause.
    let is_pressing = !proven.overlays() || stack.layers.iter().any(|layer| layer.is_packed());
    if manifest.diff == Ranges::whole(manifest.memory_bytes)
        || is_pressing
            && merge::cost(image, &stack.ranges().union(&manifest.diff), proven, threshold)?.is_some()
    {
        merge::merge_sealed(image, &mut manifest, &stack)?;
        stack = Stack::default();
    } else if !manifest.diff.is_empty() {
        pack::rewrite(image, &mut manifest, stack, None)?;
        stack = Stack::open(manifest.layer_paths(image))?;
    }
    let has_pages = stack.pages().next().is_some();
    let overlay: Overlay = Box::new(move |memory| stack.lay(memory));
    Ok(Prepared { nonces: manifest.nonces, overlay: has_pages.then_some(overlay) })
}
