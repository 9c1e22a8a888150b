//! The guest's two ext4 images.

use std::{
    ffi::OsStr,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, anyhow};
use fs_err as fs;

use super::{
    Defaults, Progress, container,
    tree::{Archive, Tree},
};
use crate::{
    host::{
        durable,
        error::{Code, blame_full_disk},
        size::Size,
    },
    snapshot::Image,
};

/// With no journal, backups or inode tables written, an empty disk allocates almost nothing, and
/// a clone has almost nothing to copy. A disk is only ever used with the RAM that it was paused
/// with, so it never needs recovery.
const FEATURES: &str = "^has_journal,^resize_inode,sparse_super2";
const OPTIONS: &str = "lazy_itable_init=1,num_backup_sb=0,root_owner=0:0";

/// Makes the root from a directory or a tar archive.
pub fn make_root(source: &Path, image: &Image, progress: &Progress) -> anyhow::Result<()> {
    if source.is_dir() {
        return pack(source, &image.root(), progress);
    }
    progress("unpacking the root");
    let tree = unpack(source, image.dir().join("tree"))?;
    pack(&tree.0, &image.root(), progress)?;
    Ok(durable::remove(&tree.0)?)
}

/// Makes the root from a container image, which is a directory or a tar archive too.
pub fn make_root_from_container(
    source: &Path,
    tag: Option<&str>,
    image: &Image,
    progress: &Progress,
) -> anyhow::Result<Defaults> {
    progress("reading the image");
    let unpacked = image.dir().join("layout");
    let layout = if source.is_dir() { Tree(source.into()) } else { unpack(source, unpacked.clone())? };
    let tree = Tree::create(image.dir().join("tree"))?;
    let defaults = container::unpack(&layout, tag, &tree, progress)
        .with_context(|| Code::BadRequest.with(format!("cannot use the image {}", source.display())))?;
    durable::remove(&unpacked)?;
    pack(&tree.0, &image.root(), progress)?;
    durable::remove(&tree.0)?;
    Ok(defaults)
}

fn unpack(archive: &Path, dir: PathBuf) -> anyhow::Result<Tree> {
    let tree = Tree::create(dir)?;
    tree.unpack(archive, Archive::Plain).with_context(|| {
        Code::BadRequest.with(format!("cannot unpack {} as a tar archive", archive.display()))
    })?;
    Ok(tree)
}

fn pack(tree: &Path, image: &Path, progress: &Progress) -> anyhow::Result<()> {
    if fs::symlink_metadata(tree.join("bin")).is_err() {
        return Err(Code::BadRequest.error(
            "the root has no /bin, so it could run no shell; its top level must be the file system's own, and a container image takes --image",
        ));
    }
    let (mut inodes, mut bytes) = (1024, 0);
    for entry in walkdir::WalkDir::new(tree) {
        bytes += entry?.metadata()?.len() + 8192;
        inodes += 1;
    }
    progress(&format!("packing the root ({} files)", inodes - 1024));
    // The file is sparse, so room to spare costs nothing.
    let size = Size(bytes + bytes / 4 + Size::mib(64).0);
    mke2fs(image, size, &["-N".as_ref(), inodes.to_string().as_ref(), "-d".as_ref(), tree.as_ref()])
}

pub fn make_writable(image: &Path, size: Size) -> anyhow::Result<()> {
    mke2fs(image, size, &[])
}

pub fn find_mke2fs() -> anyhow::Result<PathBuf> {
    crate::host::find_tool("mke2fs", "e2fsprogs")
}

fn mke2fs(image: &Path, size: Size, arguments: &[&OsStr]) -> anyhow::Result<()> {
    // Persistent memory comes in pieces of 2 MiB.
    fs::File::create_new(image)?.set_len(size.0.next_multiple_of(2 << 20))?;
    let output = Command::new(find_mke2fs()?)
        .args(["-q", "-t", "ext4", "-b", "4096", "-m", "0", "-O", FEATURES, "-E", OPTIONS])
        .args(arguments)
        .arg(image)
        .stdin(Stdio::null())
        .output()?;
    if output.status.success() {
        return Ok(());
    }
    let failure = anyhow!("mke2fs failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    Err(blame_full_disk(failure, image))
}
