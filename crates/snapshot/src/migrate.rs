//! Turning a snapshot's `memory-ranges` file into a base or a layer, which are all that later steps know.
//!
//! That file is either a full snapshot that the VMM has just written, or a diff that format 1 stored.

use fs_err as fs;
use torpor_system::{durable, ranges::Ranges};

use super::{
    VmDir,
    layer::{self, Content, Layer, Writer},
    manifest::Manifest,
    stack::Stack,
};

/// Opens a snapshot in order to change it or to run it. No VMM may be running from it.
pub(super) fn open(vm_dir: &VmDir) -> anyhow::Result<(Manifest, Stack)> {
    let (mut manifest, stack) = Manifest::open(vm_dir)?;
    if manifest.diff.is_empty() {
        return Ok((manifest, stack));
    }
    manifest.sweep(vm_dir)?;
    let layers = if manifest.is_full() {
        vm_dir.replace_base(manifest.next_version(), |draft| {
            Ok(fs::hard_link(vm_dir.diff(), draft).and_then(|()| fs::File::open(draft))?)
        })?;
        Vec::new()
    } else {
        into_layer(vm_dir, &manifest.diff)?
    };
    manifest.rewrite(vm_dir, &layers)?;
    Ok((manifest, Stack::of(layers)))
}

/// Copies `ranges` of the `memory-ranges` file into a durable layer, unless there are none.
pub(super) fn into_layer(vm_dir: &VmDir, ranges: &Ranges) -> anyhow::Result<Vec<Layer>> {
    let mut writer = Writer::create(&vm_dir.layer_draft(), false)?;
    let file = fs::File::open(vm_dir.diff())?;
    layer::read_pages(&file, ranges, |page, bytes| writer.add(page, Content::of(bytes), bytes))?;
    let Some((new, provisional, _)) = writer.finish(&vm_dir.snapshot_dir())? else { return Ok(Vec::new()) };
    durable::sync_all(&[new.path.clone(), vm_dir.snapshot_dir()])?;
    provisional.keep();
    Ok(vec![new])
}
