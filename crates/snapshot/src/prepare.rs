//! Checking a snapshot, and making it fit to restore.

use tokio_util::sync::CancellationToken;
use torpor_system::{durable, error::Code, size::Size};
use torpor_vmm::{Overlay, Release};

use super::{
    Facts, Part, ProvenVmm, Sums, VmDir, layer::as_damage, manifest::Manifest, merge, migrate, stack::Stack,
};

pub struct Prepared {
    /// What its guest may answer with.
    pub nonces: Vec<String>,
    pub overlay: Option<Overlay>,
    pub sums: Sums,
}

pub fn saved_by(vm_dir: &VmDir) -> Result<Release, durable::LoadError> {
    durable::load(&vm_dir.manifest()).map(|manifest: Manifest| manifest.vmm)
}

/// Checks that a snapshot is whole, down to each page of its layers.
pub fn verify(vm_dir: &VmDir) -> anyhow::Result<()> {
    Manifest::open(vm_dir)?.1.read(|_| Ok(())).map_err(as_damage)
}

/// Reads the disk through. A guest that ran on a damaged one would have the damage saved as its own data.
pub fn verify_disk(vm_dir: &VmDir) -> anyhow::Result<()> {
    Manifest::sums_of(vm_dir).verify(vm_dir, &[Part::Disk])
}

/// As [`verify`], and reads every large file through.
pub fn verify_in_full(vm_dir: &VmDir) -> anyhow::Result<()> {
    verify(vm_dir).and_then(|()| Manifest::sums_of(vm_dir).verify(vm_dir, &Part::ALL))
}

/// What the manifest says, whatever has become of the files.
pub fn stored_facts(vm_dir: &VmDir) -> Result<Facts, durable::LoadError> {
    let Manifest { nonces, is_flushed, sums, .. } = durable::load(&vm_dir.manifest())?;
    Ok(Facts { nonces, is_flushed, sums, is_urgent: false })
}

/// Adds the checksums that a pause, or an earlier release, left out. It gives up once `stop` is cancelled.
pub fn complete_sums(vm_dir: &VmDir, stop: &CancellationToken) -> anyhow::Result<()> {
    let known = Manifest::sums_of(vm_dir);
    if Part::ALL.into_iter().all(|part| known.get(part).is_some() || !part.of(vm_dir).exists()) {
        return Ok(());
    }
    let mut manifest = Manifest::open(vm_dir)?.0;
    match manifest.sums.complete(vm_dir, &Part::ALL, u64::MAX, stop) {
        Err(_) if stop.is_cancelled() => Ok(()),
        completed => Ok(completed.and_then(|()| durable::replace(&vm_dir.manifest(), &manifest))?),
    }
}

/// Checks a snapshot but for its layers' pages, which the overlay does, and puts it in a form that
/// `proven` restores correctly.
pub fn prepare(vm_dir: &VmDir, proven: &ProvenVmm, threshold: Size) -> anyhow::Result<Prepared> {
    let (mut manifest, mut stack) = migrate::open(vm_dir)?;
    if !proven.vmm.restores(&manifest.vmm) {
        return Err(Code::SnapshotIncompatible.error(format!(
            "the snapshot was made by {}, and {} cannot restore it; serve with that VMM, or rebuild the template",
            manifest.vmm, proven.vmm
        )));
    }
    if manifest.has_next_base(&vm_dir.base()) {
        manifest.rewrite(vm_dir, &stack.layers)?;
    }
    manifest.sweep(vm_dir)?;
    // Any other merge can wait until after the next pause.
    let is_pressing = !proven.overlays() || stack.layers.iter().any(|layer| layer.is_packed());
    if is_pressing && merge::cost(vm_dir, &stack.ranges(), proven, threshold)?.is_some() {
        merge::merge_sealed(vm_dir, &mut manifest, &stack)?;
        stack = Stack::default();
    }
    let has_pages = stack.pages().next().is_some();
    let overlay: Overlay = Box::new(move |memory| stack.lay(memory));
    Ok(Prepared { nonces: manifest.nonces, overlay: has_pages.then_some(overlay), sums: manifest.sums })
}
