//! Which blocks of a guest's ext4 file system hold nothing, so that no layer need keep them.
//!
//! A guest's discards cannot say this: Cloud Hypervisor keeps no record of one that falls on a lower layer. A guest that
//! lies here loses only its own data.

use std::io;

use torpor_system::ranges::Ranges;

use crate::{
    Image,
    page::{PAGE, bytes_of, offset, pages_of},
};

const BLOCKS_IN_A_GROUP: u32 = 8 * 4096;

fn field(bytes: &[u8], at: usize, length: usize) -> u32 {
    bytes[at..at + length].iter().rev().fold(0, |number, byte| number << 8 | u32::from(*byte))
}

/// Gives nothing unless the file system is as torpor formats it, is frozen and has found no errors. Only then are its
/// maps of free blocks up to date, and its journal empty.
pub fn blocks(disk: &mut Image) -> io::Result<Option<Ranges>> {
    let mut superblock = [0; 1024];
    disk.read_at(1024, &mut superblock)?;
    let number = |at, length| field(&superblock, at, length);
    let (is_ext4, has_journal) =
        (number(0x38, 2) == 0xef53 && number(0x18, 4) == 2, number(0x5c, 4) & 0x4 != 0);
    let (is_in_use, has_errors) = (number(0x60, 4) & 0x4 != 0, number(0x3a, 2) & 0x2 != 0);
    if !is_ext4 || !has_journal || is_in_use || has_errors {
        return Ok(None);
    }
    // With meta_bg or bigalloc, which torpor never asks for, the maps are not where this looks.
    if number(0x60, 4) & 0x10 != 0 || number(0x64, 4) & 0x200 != 0 || number(0x20, 4) != BLOCKS_IN_A_GROUP {
        return Ok(Some(Ranges::default()));
    }
    let end = number(0x4, 4).min(pages_of(0..disk.length).end);
    let descriptor_size = if number(0x60, 4) & 0x80 == 0 { 32 } else { number(0xfe, 2) };
    let mut groups = Vec::from_iter(
        disk.extent()
            .iter()
            .map(pages_of)
            .flat_map(|blocks| blocks.start / BLOCKS_IN_A_GROUP..blocks.end.div_ceil(BLOCKS_IN_A_GROUP)),
    );
    groups.dedup();
    let (mut free, mut descriptor, mut map) = (Ranges::default(), [0; 32], [0; PAGE]);
    for group in groups {
        disk.read_at(offset(1) + u64::from(group) * u64::from(descriptor_size), &mut descriptor)?;
        let has_no_map = field(&descriptor, 0x12, 2) & 0x2 != 0;
        if has_no_map {
            continue;
        }
        disk.read_at(offset(field(&descriptor, 0, 4)), &mut map)?;
        for (byte, first) in map.iter().zip((group * BLOCKS_IN_A_GROUP..end).step_by(8)) {
            match byte {
                0 => free.push(bytes_of(first..end.min(first + 8))),
                0xff => {}
                _ => (first..end.min(first + 8))
                    .filter(|block| byte >> (block % 8) & 1 == 0)
                    .for_each(|block| free.push(bytes_of(block..block + 1))),
            }
        }
    }

    // The superblock has a copy of the root of the journal's extent tree. The journal's first block is its header.
    let tree = &superblock[0x10c..0x10c + 60];
    let is_flat = number(0xfd, 1) == 1 && field(tree, 0, 2) == 0xf30a && field(tree, 6, 2) == 0;
    for extent in tree[12..].chunks(12).take(if is_flat { field(tree, 2, 2) as usize } else { 0 }) {
        let (start, header) = (field(extent, 8, 4).min(end), u32::from(field(extent, 0, 4) == 0));
        let blocks = start + header..end.min(start + field(extent, 4, 2).min(BLOCKS_IN_A_GROUP));
        free = free
            .union(&Ranges::from_iter((field(extent, 4, 2) <= BLOCKS_IN_A_GROUP).then(|| bytes_of(blocks))));
    }
    Ok(Some(free))
}
