//! Making what a paused sandbox alone holds of its RAM smaller.
//!
//! The new layer is durable before the manifest names it, and the old files go last. Until then it is
//! a file that nothing uses.

use std::{io, os::unix::fs::MetadataExt};

use fs_err as fs;
use tokio_util::sync::CancellationToken;
use torpor_system::{durable, fault, sparse};

use super::{
    Part, VmDir,
    layer::{self, Content, Writer, as_damage},
    manifest::Manifest,
    migrate,
    stack::Stack,
};

/// The disk space that packing may take, if there is anything to pack.
pub fn pack_cost(vm_dir: &VmDir) -> anyhow::Result<Option<u64>> {
    let manifest: Manifest = durable::load(&vm_dir.manifest())?;
    let is_own = |path: &std::path::PathBuf| fs::metadata(path).ok().filter(|found| found.nlink() == 1);
    let layers = Stack::open(manifest.layer_paths(vm_dir))?.layers;
    let raw = layers
        .into_iter()
        .filter(|layer| !layer.is_packed() && layer.data().next().is_some())
        .map(|layer| layer.path);
    let files = raw.chain([vm_dir.base(), vm_dir.diff()]);
    Ok(Some(files.filter_map(|path| is_own(&path)).map(|found| found.blocks() * 512).sum())
        .filter(|bytes| *bytes > 0))
}

/// Says whether it packed anything. Once `stop` is cancelled it soon returns, and leaves the snapshot as it was.
pub fn pack(vm_dir: &VmDir, stop: &CancellationToken) -> anyhow::Result<bool> {
    let (mut manifest, stack) = migrate::open(vm_dir)?;
    manifest.sweep(vm_dir)?;
    fault::step("pack.begun")?;
    match rewrite(vm_dir, &mut manifest, stack, stop) {
        Err(_) if stop.is_cancelled() => Ok(false),
        packed => packed,
    }
}

/// Compresses the base and the layers that nothing else uses into one layer.
fn rewrite(
    vm_dir: &VmDir,
    manifest: &mut Manifest,
    stack: Stack,
    stop: &CancellationToken,
) -> anyhow::Result<bool> {
    let takes_base = !vm_dir.base_is_shared()?;
    let is_taken = |index: &usize| takes_base || !stack.layers[*index].is_shared;
    let (taken, kept): (Vec<_>, Vec<_>) = (0..stack.layers.len()).partition(is_taken);
    let mut writer = Writer::create(&vm_dir.layer_draft(), true)?;
    let mut add = |page, content, bytes: &[u8]| {
        if stop.is_cancelled() {
            Err(io::ErrorKind::Interrupted.into())
        } else {
            writer.add(page, content, bytes)
        }
    };
    let base = fs::File::open(vm_dir.base())?;
    let data = sparse::data_ranges(&base)?;
    if takes_base {
        manifest.sums.verify_until(vm_dir, &[Part::Memory], stop)?;
        layer::read_pages(&base, &data, |page, bytes| match Content::of(bytes) {
            content if content != Content::Zeros && stack.content(page) == Content::Base => {
                add(page, content, bytes)
            }
            _ => Ok(()),
        })?;
    }
    for index in taken {
        let mut add_all = |pages: &[(u32, &[u8])]| {
            pages.iter().try_for_each(|(page, bytes)| add(*page, Content::of(bytes), bytes))
        };
        stack.read_layer(index, &mut add_all).map_err(as_damage)?;
        let mut masks =
            stack.live(index).filter(|(_, content)| *content == Content::Base && !kept.is_empty());
        masks.try_for_each(|(page, content)| add(page, content, &[]))?;
    }
    fault::step("pack.written")?;
    let Some((new, provisional, length)) = writer.finish(&vm_dir.snapshot_dir())? else { return Ok(false) };
    // A resume would have to unpack all of a base that it now only maps.
    if takes_base && stack.layers.is_empty() && length > data.bytes() / 8 * 7 {
        return Ok(false);
    }
    durable::sync_all(&[new.path.clone(), vm_dir.snapshot_dir()])?;
    fault::step("pack.synced")?;

    // After a failure from here on, the manifest may name it or not.
    provisional.keep();
    let kept = stack.layers.into_iter().enumerate().filter(|(index, _)| kept.contains(index));
    let layers = Vec::from_iter(kept.map(|(_, layer)| layer).chain([new]));
    manifest.rewrite(vm_dir, &layers)?;
    if takes_base {
        vm_dir.replace_base(manifest.next_version(), |draft| {
            Ok(sparse::blank(draft, manifest.memory_bytes)?)
        })?;
        manifest.rewrite(vm_dir, &layers)?;
    }
    Ok(true)
}

/// Frees the pages of a paused sandbox that newer ones have replaced. Says whether there were enough to bother.
/// Each hole takes a trip to the disk, so once `stop` is cancelled it leaves the rest for the next time.
pub fn trim(vm_dir: &VmDir, stop: &CancellationToken) -> anyhow::Result<bool> {
    Ok(Stack::open(durable::load::<Manifest>(&vm_dir.manifest())?.layer_paths(vm_dir))?.trim(stop)?)
}
