//! Turning a freshly booted VM into a snapshot that is all base.

use std::path::Path;

use fs_err as fs;

use super::{
    Captured, Image, Technique,
    capture::{OUTBOX, read_saved},
    merge,
    ranges::Ranges,
    sparse,
};
use crate::{
    host::{blocking, durable},
    vmm::{self, Blueprint, CONFIG_FILE, MEMORY_FILE, STATE_FILE, Vmm},
};

/// Boots a VM in a new VMM that runs in `image`, with its RAM shared with the base file.
pub async fn boot_for_base(
    vmm: &Vmm,
    technique: &Technique,
    image: &Image,
    blueprint: Blueprint,
) -> anyhow::Result<()> {
    sparse::blank(&image.base(), blueprint.memory.0)?;
    let blueprint = Blueprint { memory_file: Image::from_inside().base(), ..blueprint };
    Ok(vmm.api.boot(&blueprint, technique.vmm.dialect).await?)
}

/// Saves the VM that [`boot_for_base`] started, and ends its VMM.
pub async fn capture_base(vmm: &Vmm, technique: &Technique, image: &Image) -> anyhow::Result<Captured> {
    let outbox = image.run_dir().join(OUTBOX);
    fs::create_dir(&outbox)?;
    vmm.api.pause().await?;
    vmm.api.snapshot(Path::new(OUTBOX)).await?;
    vmm.stop().await;

    let (image, technique) = (image.clone(), technique.clone());
    blocking(move || {
        // A zone that is shared with a named file is left out of the VMM's snapshot.
        let ram = outbox.join(MEMORY_FILE);
        if technique.vmm.dialect.restores_over_a_zone() {
            fs::rename(image.base(), &ram)?;
        } else {
            fs::remove_file(image.base())?;
        }
        sparse::compact(&ram, &image.base())?;
        fs::write(image.file(CONFIG_FILE), vmm::map_privately(&read_saved(&outbox.join(CONFIG_FILE))?)?)?;
        fs::write(image.file(STATE_FILE), read_saved(&outbox.join(STATE_FILE))?)?;
        durable::remove(&image.run_dir())?;
        merge::create_empty_diff(&image, &image.diff(), &technique)?;
        Ok(Captured { image, technique, diff: Ranges::default(), written: 0 })
    })
    .await
}
