//! Saving a paused VM.

use std::io;

use anyhow::Context;
use fs_err as fs;

use super::{Image, Method, ProvenVmm, manifest::Manifest, merge};
use crate::{
    host::{blocking, error::in_full, fault, ranges::Ranges, sparse, version::Version},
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

/// An image that is to hold a running VM's snapshot. Its disk is copied while the guest still runs,
/// and has only to be brought up to date once that is frozen.
pub struct Copy {
    image: Image,
    /// Of the VM's disk, from before it was read. Setting a version waits for any write that has begun.
    copied: Option<Version>,
}

impl Copy {
    pub fn begin(source: &Image, image: Image) -> io::Result<Self> {
        let copied = source.disk().exists().then(|| Version::settle(&source.disk())).transpose()?;
        source.share_storage(&image)?;
        let mut copy = Self { image, copied };
        // A guest that wrote during that long copy may well not during this shorter one.
        copy.catch_up(source)?;
        fault::step("snapshot.disk_copied")?;
        Ok(copy)
    }

    fn catch_up(&mut self, source: &Image) -> io::Result<()> {
        let Some(copied) = self.copied else { return Ok(()) };
        let (now, copy) = (Version::settle(&source.disk())?, self.image.disk());
        if now != copied {
            sparse::refresh(
                &fs::File::open(source.disk())?,
                &fs::File::options().read(true).write(true).open(copy)?,
            )?;
            self.copied = Some(now);
        }
        Ok(())
    }
}

/// Saves the paused VM that runs from `image`: into `copy`, or else into `image` itself.
///
/// Whether it succeeds or fails, the VM is unharmed and can be resumed or captured again.
pub async fn capture(
    vmm: &Vmm,
    proven: &ProvenVmm,
    image: &Image,
    mut copy: Option<Copy>,
) -> anyhow::Result<Captured> {
    let memory = blocking({
        let (pid, image, method) = (vmm.process().pid(), image.clone(), proven.method);
        move || {
            image.expire()?;
            let warn = |error| tracing::warn!("taking a full snapshot: cannot read RAM: {}", in_full(error));
            let open = || GuestMemory::open(pid, &image.base()).map_err(warn).ok();
            Ok::<_, io::Error>((method == Method::Diff).then(open).flatten())
        }
    })
    .await?;
    let saved = vmm.save(if memory.is_some() { Ram::Skip } else { Ram::All }).await?;
    fault::step("capture.state")?;

    let (image, proven) = (image.clone(), proven.clone());
    blocking(move || {
        if let Some(copy) = &mut copy {
            copy.catch_up(&image)?;
        }
        let image = copy.map_or(image, |copy| copy.image);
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
        let (base, chunks) =
            (fs::File::options().write(true).open(image.base())?, Vec::from_iter(changed.chunks()));
        let (first, second) = chunks.split_at(chunks.len() / 2);
        memory.save(&first.iter().cloned().collect(), &base)?;
        fault::step("capture.base_half_written")?;
        memory.save(&second.iter().cloned().collect(), &base)?;
        fault::step("capture.base_written")?;
        merge::create_empty_diff(image, &image.diff(), proven)?;
        Ok((Ranges::default(), written))
    }
}
