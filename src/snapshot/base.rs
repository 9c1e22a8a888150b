//! Turning a freshly booted VM into a snapshot that is all base.

use fs_err as fs;
use torpor_common::files;
use torpor_system::{blocking, ranges::Ranges, sparse};
use torpor_vmm::{Ram, Vmm};

use super::{Captured, Facts, Image, changes::Changes};

/// Saves the VM that was booted with its RAM in the base, and ends its VMM.
pub async fn capture_base(vmm: &Vmm, image: &Image, facts: Facts) -> anyhow::Result<Captured> {
    vmm.pause().await?;
    let saved = vmm.save(Ram::AsBooted).await?;
    vmm.stop().await;

    let image = image.clone();
    blocking(move || {
        image.write_state(&saved)?;
        let (ram, len) = (image.diff(), fs::metadata(image.base())?.len());
        match saved.memory {
            Some(memory) => memory.move_to(&ram, len).and_then(|()| Ok(fs::remove_file(image.base())?))?,
            None => fs::rename(image.base(), &ram)?,
        }
        sparse::compact(&ram, &image.base(), sparse::ZERO_BLOCK)?;
        fs::remove_file(ram)?;
        files::remove(&image.run_dir())?;
        Ok(Captured {
            image,
            vmm: saved.release,
            diff: Ranges::default(),
            changes: Changes::default(),
            facts,
        })
    })
    .await
}
