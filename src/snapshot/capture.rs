//! Saving a paused VM.

use std::{io, path::Path};

use anyhow::Context;
use fs_err as fs;

use super::{
    Image, Method, Technique,
    manifest::Manifest,
    memory::GuestMemory,
    merge,
    outbox::{self, Outbox},
    ranges::Ranges,
    sparse,
};
use crate::{
    host::{blocking, fault},
    vmm::{CONFIG_FILE, STATE_FILE, Vmm},
};

/// A snapshot whose files are written. The VM may run again before it is sealed.
#[must_use]
pub struct Captured {
    pub(super) image: Image,
    pub(super) technique: Technique,
    pub(super) diff: Ranges,
    /// Bytes of guest RAM that were written.
    pub written: u64,
}

impl Captured {
    /// Adds the manifest, and makes the snapshot directory durable.
    pub fn seal(self, nonces: Vec<String>) -> io::Result<()> {
        Manifest::seal(&self.image, self.technique.vmm, self.diff, nonces)?;
        fault::step("capture.sealed")?;
        self.image.sync_snapshot()
    }
}

/// Saves the paused VM that runs from `image`: into `copy`, or else into `image` itself.
///
/// Whether it succeeds or fails, the VM is unharmed and can be resumed or captured again.
pub async fn capture(
    vmm: &Vmm,
    technique: &Technique,
    image: &Image,
    copy: Option<&Image>,
) -> anyhow::Result<Captured> {
    let (outbox, memory) = blocking({
        let (pid, image, method) = (vmm.process().pid(), image.clone(), technique.method);
        move || {
            image.expire()?;
            let outbox = Outbox::make(&image)?;
            let memory =
                (method == Method::Diff).then(|| GuestMemory::open(pid, &image.base())).and_then(|opened| {
                    opened
                        .inspect_err(|error| {
                            tracing::warn!("taking a full snapshot: cannot read RAM: {error}")
                        })
                        .ok()
                });
            if memory.is_some() {
                outbox.block_memory()?;
            }
            Ok::<_, io::Error>((outbox, memory))
        }
    })
    .await?;

    // Reading the vCPUs' state can write to guest RAM, so that comes first.
    match memory {
        Some(_) => vmm.api.snapshot_without_memory(Path::new(outbox::NAME), technique.vmm.dialect).await?,
        None => vmm.api.snapshot(Path::new(outbox::NAME)).await?,
    }
    fault::step("capture.state")?;

    let (image, copy, technique) = (image.clone(), copy.cloned(), technique.clone());
    blocking(move || {
        if let Some(copy) = &copy {
            image.share_storage(copy)?;
        }
        let image = copy.unwrap_or(image);
        for name in [CONFIG_FILE, STATE_FILE] {
            fs::write(image.file(name), outbox.read_json(name)?)?;
        }
        let (diff, written) = save_memory(memory, &outbox, &image, &technique)?;
        fault::step("capture.memory")?;
        Ok(Captured { image, technique, diff, written })
    })
    .await
}

/// Gives the diff's ranges, and the bytes written.
fn save_memory(
    memory: Option<GuestMemory>,
    outbox: &Outbox,
    image: &Image,
    technique: &Technique,
) -> anyhow::Result<(Ranges, u64)> {
    let len = fs::metadata(image.base())?.len();
    let Some(memory) = memory else {
        outbox.take_memory(&image.diff())?;
        return Ok((Ranges::whole(len), len));
    };
    let changed = memory.changed().context("cannot list the guest's changed pages")?;
    let written = changed.bytes();
    if image.base_is_shared()? {
        memory.save(&changed, &sparse::blank(&image.diff(), len)?)?;
        Ok((changed, written))
    } else {
        memory.save(&changed, &fs::File::options().write(true).open(image.base())?)?;
        merge::create_empty_diff(image, &image.diff(), technique)?;
        Ok((Ranges::default(), written))
    }
}
