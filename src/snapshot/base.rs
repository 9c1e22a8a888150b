//! Turning a freshly booted VM into a snapshot that is all base.

use std::{
    io,
    path::{Path, PathBuf},
};

use fs_err as fs;

use super::{
    Captured, Image, Technique, merge,
    outbox::{self, Outbox},
    ranges::Ranges,
    sparse,
};
use crate::{
    host::{blocking, durable, size::Size},
    vmm::{self, Blueprint, CONFIG_FILE, STATE_FILE, Vmm},
};

/// Makes an empty base, and gives the files that a VMM which boots on it writes to.
pub(super) fn blank_base(image: &Image, memory: Size) -> io::Result<Vec<PathBuf>> {
    sparse::blank(&image.base(), memory.0)?;
    Ok([vec![image.base()], image.writable()].concat())
}

/// Boots a VM in a new VMM, with its RAM shared with the base file.
pub async fn boot_for_base(vmm: &Vmm, technique: &Technique, blueprint: Blueprint) -> anyhow::Result<()> {
    let blueprint = Blueprint { memory_file: Image::from_inside().base(), ..blueprint };
    Ok(vmm.api.boot(&blueprint, technique.vmm.dialect).await?)
}

/// Saves the VM that [`boot_for_base`] started, and ends its VMM.
pub async fn capture_base(vmm: &Vmm, technique: &Technique, image: &Image) -> anyhow::Result<Captured> {
    let outbox = Outbox::make(image)?;
    vmm.api.pause().await?;
    vmm.api.snapshot(Path::new(outbox::NAME)).await?;
    vmm.stop().await;

    let (image, technique) = (image.clone(), technique.clone());
    blocking(move || {
        // A zone that is shared with a named file is left out of the VMM's snapshot.
        let ram = image.diff();
        if technique.vmm.dialect.restores_over_a_zone() {
            fs::rename(image.base(), &ram)?;
        } else {
            fs::remove_file(image.base())?;
            outbox.take_memory(&ram)?;
        }
        sparse::compact(&ram, &image.base())?;
        fs::remove_file(ram)?;
        fs::write(image.file(CONFIG_FILE), vmm::for_clones(&outbox.read_json(CONFIG_FILE)?)?)?;
        fs::write(image.file(STATE_FILE), outbox.read_json(STATE_FILE)?)?;
        durable::remove(&image.run_dir())?;
        merge::create_empty_diff(&image, &image.diff(), &technique)?;
        Ok(Captured { image, technique, diff: Ranges::default(), written: 0 })
    })
    .await
}
