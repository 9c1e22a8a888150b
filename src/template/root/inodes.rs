//! Giving the files in a root image the owners, modes, times and attributes that their archives gave them.
//!
//! mke2fs takes these from the host's files, where only root can set them all, and it drops parts of a
//! second. So each file goes in with a serial number for its time, and its inode is then found by that
//! and rewritten. The offsets are from the kernel's `Documentation/filesystems/ext4`.

use std::{
    collections::{BTreeSet, HashMap},
    fmt::Write,
    os::unix::fs::MetadataExt,
    path::Path,
};

use anyhow::{Context, ensure};
use fs_err::{self as fs, os::unix::fs::FileExt};
use nix::{
    fcntl::AT_FDCWD,
    sys::{
        stat::{UtimensatFlags, utimensat},
        time::TimeSpec,
    },
};
use torpor_common::in_memory;

use super::{archive::Attributes, tree::Tree};
use crate::template::ext4::{self, BLOCK, INODE};

/// Those before it are ext4's own.
const FIRST_INODE: u32 = 11;
const GROUP_DESCRIPTOR: u64 = 32;
/// A file's extended attributes must share one block.
const ATTRIBUTE_ROOM: usize = 4040;

/// The inode on the host, and the attributes, of the file whose time is one more than their place here.
pub struct Numbered(Vec<(u64, Attributes)>);

impl Numbered {
    pub fn stamp(mut tree: Tree) -> anyhow::Result<Self> {
        let mut numbered = Vec::new();
        for entry in walkdir::WalkDir::new(&tree.dir).min_depth(1) {
            let entry = entry?;
            if let Some(file) = tree.attributes.remove_entry(&fs::symlink_metadata(entry.path())?.ino()) {
                numbered.push(file);
                let time = TimeSpec::new(numbered.len().try_into()?, 0);
                utimensat(AT_FDCWD, entry.path(), &time, &time, UtimensatFlags::NoFollowSymlink)?;
            }
        }
        Ok(Self(numbered))
    }

    /// Gives each host inode's number in the image, and notes on the extended attributes that were left out.
    /// `scratch` is an empty directory.
    pub fn apply(&self, image: &Path, scratch: &Path) -> anyhow::Result<(HashMap<u64, u32>, Vec<String>)> {
        let file = fs::File::options().read(true).write(true).open(image)?;
        let number_at = |offset| {
            let mut bytes = [0; 4];
            file.read_exact_at(&mut bytes, offset).map(|()| u32::from_le_bytes(bytes))
        };
        let (inodes, per_group) = (number_at(1024)?, number_at(1024 + 0x28)?);
        let (mut table, mut found) = (vec![0; in_memory(per_group.into()) * INODE], HashMap::new());
        let mut extended = Extended { scratch, commands: String::new(), left_out: BTreeSet::new() };
        for group in 0..inodes / per_group {
            let start = u64::from(number_at(BLOCK + u64::from(group) * GROUP_DESCRIPTOR + 8)?) * BLOCK;
            file.read_exact_at(&mut table, start)?;
            let before = found.len();
            for (inode, number) in table.as_chunks_mut::<INODE>().0.iter_mut().zip(group * per_group + 1..) {
                let serial = u32::from_le_bytes(*inode[0x10..].first_chunk().context("an inode is short")?);
                let place = in_memory(serial.into()).checked_sub(1).filter(|_| number >= FIRST_INODE);
                if let Some((on_host, attributes)) = place.and_then(|place| self.0.get(place)) {
                    extended.add(number, rewrite(inode, attributes), attributes)?;
                    found.insert(*on_host, number);
                }
            }
            if found.len() > before {
                file.write_all_at(&table, start)?;
            }
        }
        ensure!(
            found.len() == self.0.len(),
            "mke2fs wrote {} of the root's {} files as expected",
            found.len(),
            self.0.len()
        );
        Ok((found, extended.write(image)?))
    }
}

/// Gives the file's type.
fn rewrite(inode: &mut [u8; INODE], attributes: &Attributes) -> u32 {
    let kind = u32::from(inode[1] & 0xf0) << 8;
    let mode = kind | if kind == libc::S_IFLNK { 0o777 } else { attributes.mode };
    let mut put = |offset: usize, bytes: &[u8]| inode[offset..offset + bytes.len()].copy_from_slice(bytes);
    put(0, &mode.to_le_bytes()[..2]);
    for (id, low, high) in [(attributes.uid, 0x2, 0x78), (attributes.gid, 0x18, 0x7a)] {
        put(low, &id.to_le_bytes()[..2]);
        put(high, &id.to_le_bytes()[2..]);
    }
    // A time is 32 signed bits, and two more that count how often those have wrapped.
    let seconds = attributes.modified.0.clamp(-(1 << 31), (1 << 34) - (1 << 31) - 1);
    let extra = attributes.modified.1 << 2 | u32::from((seconds + (1 << 31)).to_le_bytes()[4]);
    for (time, rest) in [(0x8, 0x8c), (0xc, 0x84), (0x10, 0x88)] {
        put(time, &seconds.to_le_bytes()[..4]);
        put(rest, &extra.to_le_bytes());
    }
    kind
}

struct Extended<'a> {
    scratch: &'a Path,
    commands: String,
    left_out: BTreeSet<String>,
}

impl Extended<'_> {
    fn add(&mut self, inode: u32, kind: u32, attributes: &Attributes) -> anyhow::Result<()> {
        let (mut room, mut all) = (ATTRIBUTE_ROOM, Vec::from_iter(&attributes.extended));
        all.sort_by_key(|(name, _)| name.starts_with(b"user."));
        for (name, value) in all {
            let size = 16 + name.len().next_multiple_of(4) + value.len().next_multiple_of(4);
            let Some(word) = ext4::word(name).filter(|_| size <= room && may_have(kind, name)) else {
                self.left_out.insert(String::from_utf8_lossy(name).into());
                continue;
            };
            room -= size;
            let file = self.commands.len().to_string();
            fs::write(self.scratch.join(&file), value)?;
            writeln!(self.commands, "ea_set -f {file} <{inode}> {word}")?;
        }
        Ok(())
    }

    fn write(self, image: &Path) -> anyhow::Result<Vec<String>> {
        let names = Vec::from_iter(self.left_out.iter().take(10).map(|name| format!("{name:.80?}")));
        let mut notes = Vec::from_iter((!names.is_empty()).then(|| {
            format!(
                "left out extended attributes that the guest's file system cannot hold: {}",
                names.join(", ")
            )
        }));
        if !self.commands.is_empty() {
            let complaints = ext4::edit(image, self.scratch, &self.commands)?.complaints;
            notes.extend(
                complaints.first().map(|first| format!("left out malformed extended attributes: {first}")),
            );
        }
        Ok(notes)
    }
}

/// Overlayfs would obey its own, and a label is for the policy of the machine that built the image.
fn may_have(kind: u32, name: &[u8]) -> bool {
    let starts = |prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix.as_bytes()));
    let is_plain = [libc::S_IFREG, libc::S_IFDIR].contains(&kind);
    name.len() <= 255
        && !starts(&["trusted.overlay.", "security.selinux"])
        && (starts(&["trusted.", "security.", "system.posix_acl_"]) || is_plain && starts(&["user."]))
}
