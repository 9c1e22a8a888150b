//! Walks one merged view, and gives each file as its guest sees it.

use std::{
    collections::{HashMap, HashSet},
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, bail, ensure};

use crate::{
    attributes::number,
    overlay::{Entry, Overlay},
    volume::{BLOCK, Node},
    walk::LONGEST_PATH,
};

/// Holes count, since they take time to read.
const MOST_BYTES: u64 = 128 << 30;

pub struct File<'a> {
    /// From the root, with no slash at its start.
    pub path: &'a Path,
    pub form: Form,
    /// Its permissions.
    pub mode: u32,
    pub owner: (u32, u32),
    /// Seconds since 1970, and nanoseconds.
    pub modified: (i64, u32),
    /// Names and values, as `getxattr` gives them.
    pub extended: Vec<(Vec<u8>, Vec<u8>)>,
    node: &'a Node<'a>,
}

pub enum Form {
    Regular,
    Directory,
    Symlink(PathBuf),
    /// Another name for a file that has been given already.
    HardLink(PathBuf),
    Fifo,
    Device,
}

impl File<'_> {
    /// Hands `take` each block that is not all zeros, with its offset. Gives the file's length.
    pub fn contents(&self, mut take: impl FnMut(&[u8], u64) -> anyhow::Result<()>) -> anyhow::Result<u64> {
        let (length, mut buffer) = (self.node.inode.size_in_bytes(), [0; BLOCK]);
        for offset in (0..length).step_by(BLOCK) {
            let block = self.node.block(offset, &mut buffer)?;
            if *block != [0; BLOCK][..block.len()] {
                take(block, offset)?;
            }
        }
        Ok(length)
    }
}

pub fn each(
    overlay: &Overlay,
    from_root: &[&str],
    mut visit: impl FnMut(File) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let (mut dirs, mut seen, mut first_names) =
        (vec![(overlay.top()?, PathBuf::new())], HashSet::new(), HashMap::new());
    let mut bytes = 0;
    while let Some((dir, dir_path)) = dirs.pop() {
        let listings =
            dir.upper.iter().chain(&dir.lower).map(Node::list).collect::<anyhow::Result<Vec<_>>>()?;
        for name in std::collections::BTreeSet::from_iter(listings.iter().flat_map(|listing| listing.keys()))
        {
            let path = dir_path.join(path_of(name));
            ensure!(path.as_os_str().len() <= LONGEST_PATH, "a path is longer than {LONGEST_PATH} bytes");
            let mut step = || {
                let entry = match &dir.lower {
                    _ if !from_root.iter().any(|own| path == Path::new(own)) => {
                        overlay.look_up(&dir, name)?
                    }
                    Some(lower) => Entry { upper: None, lower: lower.child(name)? },
                    None => Entry::default(),
                };
                let Some(node) = entry.shown() else { return Ok(()) };
                ensure!(!node.marks.is_doubtful, "it cannot be read for certain");
                let (identity, mode) = ((entry.upper.is_some(), node.inode.index), node.attributes.mode);
                let first = (!node.is_dir() && node.inode.links_count() > 1)
                    .then(|| first_names.entry(identity).or_insert(path.clone()).clone());
                let form = match (mode >> 12, first.filter(|first| *first != path)) {
                    // A socket means nothing without the process that made it.
                    (0o14, _) => return Ok(()),
                    (0o02 | 0o06, _) => Form::Device,
                    (_, Some(first)) => Form::HardLink(first),
                    (0o04, _) => Form::Directory,
                    (0o10, _) => Form::Regular,
                    (0o12, _) => Form::Symlink(path_of(node.target()?.as_ref()).into()),
                    (0o01, _) => Form::Fifo,
                    _ => bail!("it is of an unknown type"),
                };
                ensure!(!node.is_dir() || seen.insert(identity), "a directory has two names");
                bytes += if matches!(form, Form::Regular) {
                    node.inode.size_in_bytes().min(MOST_BYTES)
                } else {
                    0
                };
                ensure!(bytes < MOST_BYTES, "the files' lengths pass the limit of {} GiB", MOST_BYTES >> 30);
                let (owner, modified, extended) = (node.attributes.owner, node.modified, extended(node)?);
                visit(File { path: &path, form, mode: mode & 0o7777, owner, modified, extended, node })?;
                dirs.extend(entry.is_dir().then(|| (entry, path.clone())));
                Ok(())
            };
            step().with_context(|| format!("at /{:.200}", path.to_string_lossy()))?;
        }
    }
    Ok(())
}

fn path_of(bytes: &[u8]) -> &Path {
    OsStr::from_bytes(bytes).as_ref()
}

fn extended(node: &Node) -> anyhow::Result<Vec<(Vec<u8>, Vec<u8>)>> {
    let mut all = Vec::new();
    for ((prefix, rest), value) in &node.attributes.extended {
        let (prefix, value) = match prefix {
            1 => ("user.", value.clone()),
            2 => ("system.posix_acl_access", acl(value)?),
            3 => ("system.posix_acl_default", acl(value)?),
            4 => ("trusted.", value.clone()),
            6 => ("security.", value.clone()),
            _ => continue,
        };
        all.push(([prefix.as_bytes(), rest].concat(), value));
    }
    Ok(all)
}

/// ext4 stores an id only in those entries that name a user or a group. The system calls give one in every entry.
fn acl(stored: &[u8]) -> anyhow::Result<Vec<u8>> {
    let (mut given, mut at) = (2_u32.to_le_bytes().to_vec(), 4);
    while at < stored.len() {
        let has_id = matches!(number::<2>(stored, at)?, 2 | 8);
        let id = if has_id { number::<4>(stored, at + 4)? } else { u32::MAX };
        given.extend([number::<4>(stored, at)?, id].map(u32::to_le_bytes).concat());
        at += if has_id { 8 } else { 4 };
    }
    Ok(given)
}
