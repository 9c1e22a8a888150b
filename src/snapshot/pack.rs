//! Making what a paused sandbox alone holds of its RAM smaller, and converting the diff of format 1.
//!
//! The new layer is durable before the manifest names it, and the old files go last. Until then it is
//! a file that nothing uses.

use std::{io, os::unix::fs::MetadataExt};

use fs_err as fs;
use tokio_util::sync::CancellationToken;
use torpor_system::{durable, fault, ranges::Ranges, sparse};

use super::{
    Image, Part,
    layer::{self, Content, PAGE, Writer, as_damage},
    manifest::Manifest,
    merge,
    stack::Stack,
};

/// The disk space that packing may take, if there is anything to pack.
pub fn pack_cost(image: &Image) -> anyhow::Result<Option<u64>> {
    let manifest: Manifest = durable::load(&image.manifest())?;
    let is_own = |path: &std::path::PathBuf| fs::metadata(path).ok().filter(|found| found.nlink() == 1);
    let layers = Stack::open(manifest.layer_paths(image))?.layers;
    let raw = layers
        .into_iter()
        .filter(|layer| !layer.is_packed() && layer.data().next().is_some())
        .map(|layer| layer.path);
    let files = raw.chain([image.base()]).chain((!manifest.diff.is_empty()).then(|| image.diff()));
    Ok(Some(files.filter_map(|path| is_own(&path)).map(|found| found.blocks() * 512).sum())
        .filter(|bytes| *bytes > 0))
}

/// Says whether it packed anything. Once `stop` is cancelled it soon returns, and leaves the snapshot as it was.
pub fn pack(image: &Image, stop: &CancellationToken) -> anyhow::Result<bool> {
    let (mut manifest, stack) = Manifest::open(image)?;
    manifest.sweep(image)?;
    fault::step("pack.begun")?;
    match rewrite(image, &mut manifest, stack, Some(stop)) {
        Err(_) if stop.is_cancelled() => Ok(false),
        packed => packed,
    }
}

/// Puts a diff into a layer. With `packing`, it compresses that, and takes in every other file that is not shared.
pub(super) fn rewrite(
    image: &Image,
    manifest: &mut Manifest,
    stack: Stack,
    packing: Option<&CancellationToken>,
) -> anyhow::Result<bool> {
    let takes_base = packing.is_some() && !image.base_is_shared()?;
    if let Some(stop) = packing.filter(|_| takes_base) {
        manifest.sums.verify_until(image, &[Part::Memory], stop)?;
    }
    let is_taken = |index: &usize| takes_base || packing.is_some() && !stack.layers[*index].is_shared;
    let (taken, kept): (Vec<_>, Vec<_>) = (0..stack.layers.len()).partition(is_taken);
    let mut writer = Writer::create(&image.layer_draft(), packing.is_some())?;
    let mut add = |page, content, bytes: &[u8]| match packing {
        Some(stop) if stop.is_cancelled() => Err(io::ErrorKind::Interrupted.into()),
        _ => writer.add(page, content, bytes),
    };
    let mut add_file = |path, ranges: &Ranges, wanted: &dyn Fn(u32, Content) -> bool| {
        let whole_pages = ranges
            .chunks()
            .map(|run| run.start / PAGE as u64 * PAGE as u64..run.end.next_multiple_of(PAGE as u64));
        sparse::read(&fs::File::open(path)?, &whole_pages.collect(), |bytes, offset| {
            let pages = (layer::page_at(offset)..)
                .zip(bytes.chunks(PAGE))
                .map(|(page, bytes)| (page, Content::of(bytes), bytes));
            pages
                .filter(|(page, content, _)| wanted(*page, *content))
                .try_for_each(|(page, content, bytes)| add(page, content, bytes))
        })
    };
    if !manifest.diff.is_empty() {
        add_file(image.diff(), &manifest.diff, &|_, _| true)?;
    }
    let data = sparse::data_ranges(&fs::File::open(image.base())?)?;
    if takes_base {
        let is_in_diff = |page| manifest.diff.overlaps(&(layer::offset(page)..layer::offset(page) + 1));
        add_file(image.base(), &data, &|page, content| {
            content != Content::Zeros && stack.content(page) == Content::Base && !is_in_diff(page)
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
    let Some((new, provisional, length)) = writer.finish(&image.snapshot_dir())? else { return Ok(false) };
    // A resume would have to unpack all of a base that it now only maps.
    if takes_base && stack.layers.is_empty() && manifest.diff.is_empty() && length > data.bytes() / 8 * 7 {
        return Ok(false);
    }
    durable::sync_all(&[new.path.clone(), image.snapshot_dir()])?;
    fault::step("pack.synced")?;

    // After a failure from here on, the manifest may name it or not.
    provisional.keep();
    let kept = stack.layers.into_iter().enumerate().filter(|(index, _)| kept.contains(index));
    let layers = Vec::from_iter(kept.map(|(_, layer)| layer).chain([new]));
    manifest.rewrite(image, &layers)?;
    if takes_base {
        merge::replace_base(image, manifest.next_version(), |draft| {
            Ok(sparse::blank(draft, manifest.memory_bytes)?)
        })?;
        manifest.rewrite(image, &layers)?;
    }
    Ok(true)
}

/// Frees the pages of a paused sandbox that newer ones have replaced. Says whether there were enough to bother.
/// Each hole takes a trip to the disk, so once `stop` is cancelled it leaves the rest for the next time.
pub fn trim(image: &Image, stop: &CancellationToken) -> anyhow::Result<bool> {
    Ok(Stack::open(durable::load::<Manifest>(&image.manifest())?.layer_paths(image))?.trim(stop)?)
}
