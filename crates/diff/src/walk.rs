//! Walks two merged views side by side, and compares what each path leads to.

use std::{collections::HashSet, ops::Bound};

use anyhow::{Context, ensure};

use crate::{
    Change, Kind,
    overlay::{Entry, Overlay},
    volume::{BLOCK, Node},
};

const MOST_CHANGES: usize = 1_000_000;
const MOST_PATH_BYTES: usize = 256 << 20;
pub const LONGEST_PATH: usize = 4096;
/// A larger file is listed as changed without being read. A sparse one of any size costs a guest nothing.
const LARGEST_FILE: u64 = 16 << 30;

/// A path that is being walked, before and after.
struct Place<'a> {
    entries: [Entry<'a>; 2],
    path: Vec<u8>,
    /// The name in it that was visited last.
    name: Vec<u8>,
}

pub fn changes(before: &Overlay, after: &Overlay, have_same_root: bool) -> anyhow::Result<Vec<Change>> {
    // An indexed file can have names anywhere in the root, and only a walk of all of it finds them.
    let may_skip = have_same_root && have_same_index(before, after)?;
    let (mut changes, mut path_bytes, mut seen) = (Vec::new(), 0, HashSet::new());
    let mut visit = |entries: &[Entry; 2], path: &[u8]| {
        ensure!(path.len() <= LONGEST_PATH, "the path is longer than {LONGEST_PATH} bytes");
        for (side, entry) in entries.iter().enumerate() {
            let dir = entry.upper.as_ref().filter(|upper| upper.is_dir());
            ensure!(dir.is_none_or(|dir| seen.insert((side, dir.inode.index))), "a directory has two names");
        }
        let is_untouched =
            have_same_root && share_lower(entries) && entries.iter().all(|entry| entry.upper.is_none());
        let (change, node) = match entries.each_ref().map(Entry::shown) {
            [None, Some(new)] => (Kind::Added, new),
            [Some(old), None] => (Kind::Removed, old),
            [Some(old), Some(new)] if !is_untouched && !are_same(old, new)? => (Kind::Changed, new),
            _ => return Ok(()),
        };
        let path = escape(path);
        path_bytes += path.len();
        ensure!(changes.len() < MOST_CHANGES, "there are more than {MOST_CHANGES} changes");
        ensure!(
            path_bytes <= MOST_PATH_BYTES,
            "the changed paths take more than {} MiB",
            MOST_PATH_BYTES >> 20
        );
        changes.push(Change { path, change, is_dir: node.is_dir() });
        Ok(())
    };

    let top = [before.top()?, after.top()?];
    visit(&top, b"/")?;
    let mut stack = vec![Place { entries: top, path: Vec::new(), name: Vec::new() }];
    while let Some(place) = stack.last_mut() {
        let next =
            next_name(place, may_skip).with_context(|| format!("cannot list {:?}", brief(&place.path)))?;
        let Some(name) = next else {
            stack.pop();
            continue;
        };
        let path = [&place.path[..], b"/", &name].concat();
        let mut step = || {
            let entries =
                [before.look_up(&place.entries[0], &name)?, after.look_up(&place.entries[1], &name)?];
            visit(&entries, &path).map(|()| entries)
        };
        let entries = step().with_context(|| format!("cannot compare {:?}", brief(&path)))?;
        place.name = name;
        stack.push(Place { entries, path, name: Vec::new() });
    }
    changes.sort_unstable_by(|one, other| one.path.cmp(&other.path));
    Ok(changes)
}

/// The next name in any layer of either side. One that is only in a shared lower directory cannot differ.
fn next_name(place: &Place, may_skip: bool) -> anyhow::Result<Option<Vec<u8>>> {
    let skips_lower = may_skip && share_lower(&place.entries);
    let layers = place
        .entries
        .iter()
        .flat_map(|entry| entry.upper.iter().chain(entry.lower.iter().filter(|_| !skips_lower)));
    let listings = layers.filter(|node| node.is_dir()).map(Node::list).collect::<anyhow::Result<Vec<_>>>()?;
    let later = (Bound::Excluded(&place.name[..]), Bound::Unbounded);
    Ok(listings
        .iter()
        .filter_map(|listing| listing.range::<[u8], _>(later).next())
        .min()
        .map(|(name, _)| name.clone()))
}

fn share_lower(entries: &[Entry; 2]) -> bool {
    let [old, new] = entries.each_ref().map(|entry| entry.lower.as_ref().map(|lower| lower.inode.index));
    old == new
}

fn have_same_index(before: &Overlay, after: &Overlay) -> anyhow::Result<bool> {
    for handle in before.index.keys() {
        match (before.indexed(handle)?, after.indexed(handle)?) {
            (Some(old), Some(new)) if are_same(&old, &new)? => {}
            _ => return Ok(false),
        }
    }
    Ok(before.index.len() == after.index.len())
}

fn are_same(old: &Node, new: &Node) -> anyhow::Result<bool> {
    let (kind, size) = (old.inode.file_type(), old.inode.size_in_bytes());
    if old.marks.is_doubtful || new.marks.is_doubtful || old.attributes != new.attributes {
        return Ok(false);
    } else if kind.is_symlink() {
        return Ok(old.target()? == new.target()?);
    } else if !kind.is_regular_file() {
        return Ok(true);
    } else if size != new.inode.size_in_bytes() || size > LARGEST_FILE {
        return Ok(false);
    }
    let (mut one, mut other) = ([0; BLOCK], [0; BLOCK]);
    for offset in (0..size).step_by(BLOCK) {
        if old.block(offset, &mut one)? != new.block(offset, &mut other)? {
            return Ok(false);
        }
    }
    Ok(true)
}

fn escape(path: &[u8]) -> String {
    let chunks = path.utf8_chunks();
    chunks
        .map(|chunk| format!("{}{}", chunk.valid().replace('\\', r"\\"), chunk.invalid().escape_ascii()))
        .collect()
}

/// As much of a directory's or a file's path as an error should quote.
fn brief(path: &[u8]) -> String {
    if path.is_empty() { "/".into() } else { escape(&path[..path.len().min(200)]) }
}
