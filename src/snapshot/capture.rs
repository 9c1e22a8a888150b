//! Saving a paused VM.

use std::io;

use anyhow::Context;
use fs_err as fs;

use super::{Image, Method, ProvenVmm, manifest::Manifest, merge};
use crate::{
    host::{blocking, fault, ranges::Ranges, sparse},
    vmm::{GuestMemory, Ram, Release, Vmm},
};

/// A snapshot whose files are written. The VM may run again before it is sealed.
#[must_use]
pub struct Captured {
    pub(super) image: Image,
    pub(super) vmm: Release,
    pub(super) diff: Ranges,
    /// Bytes of guest RAM that were written.
    pub written: u64,
}

impl Captured {
    /// Adds the manifest, and makes the snapshot directory durable.
    pub fn seal(self, nonces: Vec<String>) -> io::Result<()> {
        Manifest::seal(&self.image, self.vmm, self.diff, nonces)?;
        fault::step("capture.sealed")?;
        self.image.sync_snapshot()
    }
}

/// Saves the paused VM that runs from `image`: into `copy`, or else into `image` itself.
///
/// Whether it succeeds or fails, the VM is unharmed and can be resumed or captured again.
pub async fn capture(
    vmm: &Vmm,
    proven: &ProvenVmm,
    image: &Image,
    copy: Option<&Image>,
) -> anyhow::Result<Captured> {
    let memory = blocking({
        let (pid, image, method) = (vmm.process().pid(), image.clone(), proven.method);
        move || {
            image.expire()?;
            let warn = |error: &io::Error| tracing::warn!("taking a full snapshot: cannot read RAM: {error}");
            let open = || GuestMemory::open(pid, &image.base()).inspect_err(warn).ok();
            Ok::<_, io::Error>((method == Method::Diff).then(open).flatten())
        }
    })
    .await?;
    let saved = vmm.save(if memory.is_some() { Ram::Skip } else { Ram::All }).await?;
    fault::step("capture.state")?;

    let (image, copy, proven) = (image.clone(), copy.cloned(), proven.clone());
    blocking(move || {
        if let Some(copy) = &copy {
            image.share_storage(copy)?;
        }
        let image = copy.unwrap_or(image);
        image.write_state(&saved)?;
        let len = fs::metadata(image.base())?.len();
        let (diff, written) = match memory {
            Some(memory) => save_changes(&memory, &image, &proven, len)?,
            None => {
                saved.memory.context("the VMM saved no memory")?.move_to(&image.diff(), len)?;
                (Ranges::whole(len), len)
            }
        };
        fault::step("capture.memory")?;
        Ok(Captured { image, vmm: saved.release, diff, written })
    })
    .await
}

/// Gives the diff's ranges, and the bytes written.
fn save_changes(
    memory: &GuestMemory,
    image: &Image,
    proven: &ProvenVmm,
    len: u64,
) -> anyhow::Result<(Ranges, u64)> {
    let changed = memory.changed().context("cannot list the guest's changed pages")?;
    let written = changed.bytes();
    if image.base_is_shared()? {
        memory.save(&changed, &sparse::blank(&image.diff(), len)?)?;
        Ok((changed, written))
    } else {
        memory.save(&changed, &fs::File::options().write(true).open(image.base())?)?;
        merge::create_empty_diff(image, &image.diff(), proven)?;
        Ok((Ranges::default(), written))
    }
}
