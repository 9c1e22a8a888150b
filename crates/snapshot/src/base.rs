//! Turning a freshly booted VM into a snapshot that is all base.

use fs_err as fs;
use torpor_common::files;
use torpor_system::{blocking, ranges::Ranges, sparse};
use torpor_vmm::{Ram, Vmm};

use super::{Captured, Facts, VmDir, changes::Changes};

/// Saves the VM that was booted with its RAM in the base, and ends its VMM.
pub async fn capture_base(vmm: &Vmm, vm_dir: &VmDir, facts: Facts) -> anyhow::Result<Captured> {
    vmm.pause().await?;
    let saved = vmm.save(Ram::AsBooted).await?;
    vmm.stop().await;

    let vm_dir = vm_dir.clone();
    blocking(move || {
        vm_dir.write_state(&saved)?;
        let (ram, len) = (vm_dir.diff(), fs::metadata(vm_dir.base())?.len());
        match saved.memory {
            Some(memory) => memory.move_to(&ram, len).and_then(|()| Ok(fs::remove_file(vm_dir.base())?))?,
            None => fs::rename(vm_dir.base(), &ram)?,
        }
        sparse::compact(&ram, &vm_dir.base(), sparse::ZERO_BLOCK)?;
        fs::remove_file(ram)?;
        files::remove(&vm_dir.run_dir())?;
        Ok(Captured {
            vm_dir,
            vmm: saved.release,
            diff: Ranges::default(),
            changes: Changes::default(),
            facts,
        })
    })
    .await
}
