//! Turning a freshly booted VM into a snapshot that is all base.

use std::sync::Arc;

use fs_err as fs;

use super::{Captured, Image, Technique, merge};
use crate::{
    host::{blocking, durable, ranges::Ranges, sparse},
    jail::Cell,
    vmm::{Blueprint, Ram, Release, Starter, Vmm},
};

/// Makes an empty base, and starts a VMM that is to boot `blueprint` with its RAM there.
pub async fn start_for_base(
    starter: &Starter,
    cell: &Cell,
    release: &Release,
    image: &Image,
    blueprint: &mut Blueprint,
) -> anyhow::Result<Arc<Vmm>> {
    sparse::blank(&image.base(), blueprint.memory.0)?;
    blueprint.memory_file = Image::from_inside().base();
    let mut site = image.site(cell);
    site.writable.push(image.base());
    starter.to_boot(&site, release, blueprint).await
}

/// Saves the VM that was booted after [`start_for_base`], and ends its VMM.
pub async fn capture_base(vmm: &Vmm, technique: &Technique, image: &Image) -> anyhow::Result<Captured> {
    vmm.pause().await?;
    let saved = vmm.save(Ram::AsBooted).await?;
    vmm.stop().await;

    let (image, technique) = (image.clone(), technique.clone());
    blocking(move || {
        image.write_state(&saved)?;
        let (ram, len) = (image.diff(), fs::metadata(image.base())?.len());
        match saved.memory {
            Some(memory) => memory.move_to(&ram, len).and_then(|()| Ok(fs::remove_file(image.base())?))?,
            None => fs::rename(image.base(), &ram)?,
        }
        sparse::compact(&ram, &image.base())?;
        fs::remove_file(ram)?;
        durable::remove(&image.run_dir())?;
        merge::create_empty_diff(&image, &image.diff(), &technique)?;
        Ok(Captured { image, vmm: saved.release, diff: Ranges::default(), written: 0 })
    })
    .await
}
