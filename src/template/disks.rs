//! The guest's two ext4 images.

use std::{
    ffi::OsStr,
    fs::Permissions,
    io::BufReader,
    os::unix::fs::PermissionsExt,
    path::Path,
    process::{Command, Stdio},
};

use anyhow::{Context, ensure};
use fs_err as fs;

use super::Progress;
use crate::{
    host::{durable, error::Code, size::Size},
    snapshot::Image,
};

/// With no journal, backups or inode tables written, an empty disk allocates almost nothing, and
/// a clone has almost nothing to copy. A disk is only ever used with the RAM that it was paused
/// with, so it never needs recovery.
const FEATURES: &str = "^has_journal,^resize_inode,sparse_super2";
const OPTIONS: &str = "lazy_itable_init=1,num_backup_sb=0,root_owner=0:0";

pub fn make_root(source: &Path, image: &Image, progress: &Progress) -> anyhow::Result<()> {
    if source.is_dir() {
        return pack(source, &image.root(), progress);
    }
    progress("unpacking the root");
    let tree = image.dir().join("tree");
    unpack(source, &tree).with_context(|| {
        Code::BadRequest.with(format!("cannot unpack {} as a tar archive", source.display()))
    })?;
    pack(&tree, &image.root(), progress)?;
    Ok(durable::remove(&tree)?)
}

fn unpack(archive: &Path, tree: &Path) -> anyhow::Result<()> {
    fs::create_dir(tree)?;
    let (reader, _) = niffler::get_reader(Box::new(BufReader::new(fs::File::open(archive)?)))?;
    let mut archive = tar::Archive::new(reader);
    let privileged = nix::unistd::geteuid().is_root();
    archive.set_preserve_permissions(true);
    archive.set_preserve_ownerships(privileged);
    archive.set_unpack_xattrs(privileged);
    for entry in archive.entries()? {
        let mut entry = entry?;
        let kind = entry.header().entry_type();
        // The guest mounts its own /dev.
        if !(kind.is_character_special() || kind.is_block_special() || kind.is_fifo()) {
            ensure!(entry.unpack_in(tree)?, "{:?} leads outside the root", entry.path()?);
        }
    }
    Ok(fs::set_permissions(tree, Permissions::from_mode(0o755))?)
}

fn pack(tree: &Path, image: &Path, progress: &Progress) -> anyhow::Result<()> {
    if fs::symlink_metadata(tree.join("bin")).is_err() {
        return Err(Code::BadRequest.error(
            "the root has no /bin, so it could run no shell; its top level must be the file system's own",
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

/// An ordinary user's PATH may lack `/sbin`.
pub fn find_mke2fs() -> anyhow::Result<std::path::PathBuf> {
    which::which("mke2fs")
        .or_else(|_| which::which("/sbin/mke2fs"))
        .ok()
        .context("cannot find mke2fs; install e2fsprogs")
}

fn mke2fs(image: &Path, size: Size, arguments: &[&OsStr]) -> anyhow::Result<()> {
    fs::File::create_new(image)?.set_len(size.0.next_multiple_of(1 << 20))?;
    let output = Command::new(find_mke2fs()?)
        .args(["-q", "-t", "ext4", "-b", "4096", "-m", "0", "-O", FEATURES, "-E", OPTIONS])
        .args(arguments)
        .arg(image)
        .stdin(Stdio::null())
        .output()?;
    ensure!(output.status.success(), "mke2fs failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}
