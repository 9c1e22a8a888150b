//! Packing directories that have very many entries.
//!
//! mke2fs reads all of a directory for each entry that it adds. So a crowded directory's entries are first moved
//! into small directories of one block each, the shards. In the finished image those blocks are copied into the real
//! directory. e2fsck then corrects the link counts and the `..` entries, and builds an index for the guest's lookups.

use std::{
    collections::HashMap,
    fmt::Write,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use fs_err::{self as fs, os::unix::fs::FileExt};
use torpor_common::in_memory;
use torpor_system::id::Id;

use crate::template::ext4::{self, BLOCK};

/// With fewer entries than this, mke2fs takes a fraction of a second.
const CROWD: usize = 2048;
/// An entry for `.` or `..`. Each starts with its inode's number.
const DOT_BYTES: usize = 12;
const ROOT_INODE: u32 = 2;
/// The build looks for these at the top of the tree.
const STAYING: [&str; 2] = ["bin", "lost+found"];

pub struct Shards {
    /// The directory at the top of the tree that holds them. Each is named by its place in `owners`.
    name: String,
    /// The directory that each belongs to, by its inode on the host. The root is `None`.
    owners: Vec<Option<u64>>,
}

/// The crowded directories in a tree, each before those that hold it.
pub fn find(tree: &Path) -> anyhow::Result<Vec<PathBuf>> {
    let (mut counts, mut crowded) = (HashMap::<usize, usize>::new(), Vec::new());
    for entry in walkdir::WalkDir::new(tree).contents_first(true) {
        let entry = entry?;
        *counts.entry(entry.depth()).or_default() += 1;
        if counts.remove(&(entry.depth() + 1)) > Some(CROWD) {
            crowded.push(entry.into_path());
        }
    }
    Ok(crowded)
}

impl Shards {
    pub fn split(tree: &Path) -> anyhow::Result<Self> {
        let mut shards = Self { name: format!(".torpor-{}", Id::random()), owners: Vec::new() };
        for dir in find(tree)? {
            let owner = (dir != tree).then_some(fs::metadata(&dir)?.ino());
            let (mut shard, mut room) = (PathBuf::new(), 0);
            for entry in fs::read_dir(&dir)?.collect::<Result<Vec<_>, _>>()? {
                let name = entry.file_name();
                if owner.is_none() && (name == *shards.name || STAYING.iter().any(|kept| name == *kept)) {
                    continue;
                }
                let size = 8 + name.len().next_multiple_of(4);
                if size > room {
                    shard = tree.join(&shards.name).join(shards.owners.len().to_string());
                    fs::create_dir_all(&shard)?;
                    shards.owners.push(owner);
                    room = in_memory(BLOCK) - 2 * DOT_BYTES;
                }
                room -= size;
                fs::rename(entry.path(), shard.join(name))?;
            }
        }
        Ok(shards)
    }

    /// `inodes` has the number in the image for each inode on the host.
    pub fn join(self, image: &Path, scratch: &Path, inodes: &HashMap<u64, u32>) -> anyhow::Result<()> {
        if self.owners.is_empty() {
            return Ok(());
        }
        let (mut commands, mut lengths) = (String::new(), HashMap::<u32, u32>::new());
        for (number, owner) in self.owners.iter().enumerate() {
            let owner = owner.map_or(Some(&ROOT_INODE), |owner| inodes.get(&owner));
            let (&owner, shard) =
                (owner.context("a directory is missing")?, format!("/{}/{number}", self.name));
            let last = lengths.entry(owner).and_modify(|last| *last += 1).or_insert(1);
            writeln!(commands, "expand_dir <{owner}>\nbmap {shard} 0\nbmap <{owner}> {last}\nclri {shard}")?;
        }
        writeln!(commands, "clri /{}", self.name)?;
        let edited = ext4::edit(image, scratch, &commands)?;
        let blocks = Vec::from_iter(edited.output.lines().filter_map(|line| line.parse::<u64>().ok()));
        ensure!(
            edited.complaints.is_empty() && blocks.len() == 2 * self.owners.len() && !blocks.contains(&0),
            "debugfs could not join a large directory: {:?}",
            edited.complaints.first()
        );
        let file = fs::File::options().read(true).write(true).open(image)?;
        let mut entries = vec![0; in_memory(BLOCK)];
        for [from, to] in blocks.as_chunks().0 {
            file.read_exact_at(&mut entries, from * BLOCK)?;
            // An entry with no inode is unused.
            [0, DOT_BYTES].into_iter().for_each(|dot| entries[dot..dot + 4].fill(0));
            file.write_all_at(&entries, to * BLOCK)?;
        }
        ext4::mend(image)
    }
}
