//! Making and editing ext4 images with e2fsprogs.

use std::{
    collections::HashSet,
    ffi::OsStr,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::anyhow;
use fs_err as fs;
use torpor_system::{error::blame_full_disk, find_tool, size::Size, sparse};

pub const BLOCK: u64 = 4096;
pub const INODE: usize = 256;
/// With no backups, and with the inode tables and the journal left unwritten, an empty disk allocates almost
/// nothing, and a clone has almost nothing to copy.
const DISK_FEATURES: &str = "has_journal,^resize_inode,sparse_super2";
/// All are named, and none adds a checksum to an inode, because torpor writes into those itself.
const ROOT_FEATURES: &str = "none,dir_index,dir_nlink,ext_attr,extent,extra_isize,filetype,flex_bg,huge_file,\
                             large_file,sparse_super,sparse_super2,uninit_bg";
const OPTIONS: &str = "lazy_itable_init=1,num_backup_sb=0,root_owner=0:0";

/// Makes the empty disk of a guest that is about to boot.
pub fn make_disk(vm_dir: &torpor_snapshot::VmDir, size: Size) -> anyhow::Result<()> {
    // Each pause discards the journal, which takes the longer the larger that is.
    let journal = if size < Size::mib(128) { "size=4" } else { "size=16" };
    let options = format!("{OPTIONS},lazy_journal_init=1");
    mke2fs(&vm_dir.raw_disk(), size, &["-O", DISK_FEATURES, "-J", journal, "-E", &options].map(OsStr::new))
}

/// Makes an image that holds `tree`, and has room for `later` too. The host's extended attributes are
/// copied only if they are `the_guests`.
pub fn make_root(image: &Path, tree: &Path, later: Option<&Path>, the_guests: bool) -> anyhow::Result<()> {
    let (mut inodes, mut bytes) = (HashSet::new(), 0);
    for entry in [tree].into_iter().chain(later).flat_map(walkdir::WalkDir::new) {
        let entry = entry?;
        let found = fs::symlink_metadata(entry.path())?;
        bytes += 512;
        if inodes.insert((found.dev(), found.ino())) {
            let may_have_holes = found.is_file() && found.blocks() * 512 < found.len();
            let data =
                may_have_holes.then(|| sparse::data_ranges(&fs::File::open(entry.path())?)).transpose()?;
            bytes += data.map_or(found.len(), |data| data.chunks().map(|run| run.end - run.start).sum())
                + 2 * BLOCK;
        }
    }
    // The file is sparse, so room to spare costs nothing.
    let (size, inodes) = (Size(bytes + bytes / 16 + Size::mib(32).0), (inodes.len() + 1024).to_string());
    let options = format!("{OPTIONS}{}", if the_guests { "" } else { ",no_copy_xattrs" });
    let arguments = ["-O", ROOT_FEATURES, "-E", &options, "-I", &INODE.to_string(), "-N", &inodes, "-d"];
    mke2fs(image, size, &[&arguments.map(OsStr::new)[..], &[tree.as_ref()]].concat())
}

pub fn find_mke2fs() -> anyhow::Result<PathBuf> {
    find_tool("mke2fs", "e2fsprogs")
}

fn mke2fs(image: &Path, size: Size, arguments: &[&OsStr]) -> anyhow::Result<()> {
    // Persistent memory comes in pieces of 2 MiB.
    fs::File::create_new(image)?.set_len(size.0.next_multiple_of(2 << 20))?;
    let output = Command::new(find_mke2fs()?)
        .args(["-q", "-t", "ext4", "-b", &BLOCK.to_string(), "-m", "0"])
        .args(arguments)
        .arg(image)
        .env_remove("SOURCE_DATE_EPOCH")
        .stdin(Stdio::null())
        .output()?;
    if output.status.success() {
        return Ok(());
    }
    let failure = anyhow!("mke2fs failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    Err(blame_full_disk(failure, image))
}

/// What debugfs said. It goes on after a command that fails.
pub struct Edited {
    pub output: String,
    pub complaints: Vec<String>,
}

/// Runs debugfs's commands, whose paths on the host start from `dir`.
pub fn edit(image: &Path, dir: &Path, commands: &str) -> anyhow::Result<Edited> {
    fs::write(dir.join("commands"), commands)?;
    let output = Command::new(find_tool("debugfs", "e2fsprogs")?)
        .args(["-w", "-f", "commands"])
        .arg(std::path::absolute(image)?)
        .current_dir(dir)
        .stdin(Stdio::null())
        .output()?;
    let words = String::from_utf8_lossy(&output.stderr);
    anyhow::ensure!(output.status.success(), "debugfs failed: {}", words.trim());
    // The first line is its version.
    let complaints = words.lines().skip(1).map(Into::into).collect();
    Ok(Edited { output: String::from_utf8_lossy(&output.stdout).into(), complaints })
}

/// Corrects an image's counts and bitmaps, and indexes its directories.
pub fn mend(image: &Path) -> anyhow::Result<()> {
    let mut command = Command::new(find_tool("e2fsck", "e2fsprogs")?);
    let output = command.arg("-fyD").arg(image).stdin(Stdio::null()).stdout(Stdio::null()).output()?;
    // Status 1 means that all was corrected.
    if matches!(output.status.code(), Some(0 | 1)) {
        return Ok(());
    }
    let words = String::from_utf8_lossy(&output.stderr);
    Err(blame_full_disk(anyhow!("e2fsck failed with {}: {}", output.status, words.trim()), image))
}

/// A name as one of debugfs's words, if it can be one.
pub fn word(name: &[u8]) -> Option<String> {
    let name =
        std::str::from_utf8(name).ok().filter(|name| !name.contains(|c: char| c == '"' || c.is_control()))?;
    Some(format!("\"{name}\""))
}
