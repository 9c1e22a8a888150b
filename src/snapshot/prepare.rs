//! Checking a snapshot, and making it fit to restore.

use tokio_util::sync::CancellationToken;
use torpor_system::{durable, error::Code, ranges::Ranges, size::Size};
use torpor_vmm::{Overlay, Release};

use super::{
    Facts, Image, Part, ProvenVmm, Sums, layer::as_damage, manifest::Manifest, merge, pack, stack::Stack,
};

pub struct Prepared {
    /// What its guest may answer with.
    pub nonces: Vec<String>,
    pub overlay: Option<Overlay>,
    pub sums: Sums,
}

pub fn saved_by(image: &Image) -> Result<Release, durable::LoadError> {
    durable::load(&image.manifest()).map(|manifest: Manifest| manifest.vmm)
}

/// Checks that a snapshot is whole, down to each page of its layers.
pub fn verify(image: &Image) -> anyhow::Result<()> {
    Manifest::open(image)?.1.read(|_| Ok(())).map_err(as_damage)
}

/// Reads the disk through. A guest that ran on a damaged one would have the damage saved as its own data.
pub fn verify_disk(image: &Image) -> anyhow::Result<()> {
    Manifest::sums_of(image).verify(image, &[Part::Disk])
}

/// As [`verify`], and reads every large file through.
pub fn verify_in_full(image: &Image) -> anyhow::Result<()> {
    verify(image).and_then(|()| Manifest::sums_of(image).verify(image, &Part::ALL))
}

/// What the manifest says, whatever has become of the files.
pub fn stored_facts(image: &Image) -> Result<Facts, durable::LoadError> {
    let Manifest { nonces, is_flushed, sums, .. } = durable::load(&image.manifest())?;
    Ok(Facts { nonces, is_flushed, sums, is_urgent: false })
}

/// Adds the checksums that a pause, or an earlier release, left out. It gives up once `stop` is cancelled.
pub fn complete_sums(image: &Image, stop: &CancellationToken) -> anyhow::Result<()> {
    let known = Manifest::sums_of(image);
    if Part::ALL.into_iter().all(|part| known.get(part).is_some() || !part.of(image).exists()) {
        return Ok(());
    }
    let mut manifest = Manifest::open(image)?.0;
    match manifest.sums.complete(image, &Part::ALL, u64::MAX, stop) {
        Err(_) if stop.is_cancelled() => Ok(()),
        completed => Ok(completed.and_then(|()| durable::replace(&image.manifest(), &manifest))?),
    }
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
    Ok(Prepared { nonces: manifest.nonces, overlay: has_pages.then_some(overlay), sums: manifest.sums })
}
