//! What an inode says of its file, apart from the contents.
//!
//! This reads the inode's own bytes, because ext4plus gives no device numbers, and it ends a list of extended
//! attributes at the first ACL, which would hide all that follow.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};

const MAGIC: [u8; 4] = 0xea02_0000_u32.to_le_bytes();
/// ext4 stores the prefix `trusted.` as this number.
const TRUSTED: u8 = 4;

#[derive(Default, PartialEq)]
pub struct Attributes {
    /// The file's type and permissions.
    pub mode: u32,
    pub owner: (u32, u32),
    pub device: u32,
    /// The extended attributes that a guest sees, by the number of their prefix and the rest of their name.
    pub extended: BTreeMap<(u8, Vec<u8>), Vec<u8>>,
}

/// What overlayfs has noted in extended attributes of its own.
#[derive(Default)]
pub struct Marks {
    pub is_opaque: bool,
    pub redirect: Option<Vec<u8>>,
    /// The kernel may show something other than what was read here.
    pub is_doubtful: bool,
}

/// The little-endian number in the `N` bytes at `at`.
pub fn number<const N: usize>(bytes: &[u8], at: usize) -> anyhow::Result<u32> {
    Ok(slice(bytes, at, N)?.iter().rev().fold(0, |high, &low| high << 8 | u32::from(low)))
}

fn slice(bytes: &[u8], at: usize, length: usize) -> anyhow::Result<&[u8]> {
    bytes.get(at..).and_then(|rest| rest.get(..length)).context("an inode's attributes are damaged")
}

/// `block` holds the extended attributes that did not fit in the inode.
pub fn parse(inode: &[u8], block: Option<&[u8]>) -> anyhow::Result<(Attributes, Marks)> {
    let id = |low, high| anyhow::Ok(number::<2>(inode, low)? | number::<2>(inode, high)? << 16);
    let (mode, owner) = (number::<2>(inode, 0)?, (id(0x02, 0x78)?, id(0x18, 0x7a)?));
    let device = match (mode >> 12, number::<4>(inode, 0x28)?) {
        // Character and block devices have their number in the second word if it is too long for the first.
        (2 | 6, 0) => number::<4>(inode, 0x2c)?,
        (2 | 6, short) => short & 0xffff,
        _ => 0,
    };
    let (mut attributes, mut marks) =
        (Attributes { mode, owner, device, ..Default::default() }, Marks::default());

    let extra = number::<2>(inode, 0x80).unwrap_or(0) as usize;
    let inside = inode.get(0x80 + extra..).filter(|_| extra > 0).and_then(|rest| rest.strip_prefix(&MAGIC));
    let mut all = inside.map_or(Ok(Vec::new()), |inside| entries(inside, 0))?;
    if let Some(block) = block {
        ensure!(block.starts_with(&MAGIC), "a block of extended attributes is damaged");
        let more = entries(block, 32)?;
        // The kernel stops searching a block at the first name that is out of order.
        marks.is_doubtful = !more.is_sorted_by_key(|&(prefix, name, _)| (prefix, name.len(), name));
        all.extend(more);
    }
    // Of two that have the same name the kernel finds the first, so that one is taken last.
    for (prefix, name, value) in all.into_iter().rev() {
        // A guest's own `trusted.overlay.x` is stored as `trusted.overlay.overlay.x`.
        match name.strip_prefix(b"overlay.").filter(|own| prefix == TRUSTED && !own.starts_with(b"overlay."))
        {
            None => drop(attributes.extended.insert((prefix, name.into()), value.into())),
            Some(b"opaque") => marks.is_opaque = value == b"y",
            Some(b"redirect") => marks.redirect = Some(value.into()),
            Some(b"impure" | b"nlink" | b"origin" | b"protattr" | b"upper" | b"uuid") => {}
            Some(_) => marks.is_doubtful = true,
        }
    }
    Ok((attributes, marks))
}

type Entry<'a> = (u8, &'a [u8], &'a [u8]);

/// The prefix, name and value of each extended attribute in the list that starts at `at`.
fn entries(bytes: &[u8], mut at: usize) -> anyhow::Result<Vec<Entry<'_>>> {
    let (mut found, mut total) = (Vec::new(), 0);
    while number::<4>(bytes, at)? != 0 {
        let head = slice(bytes, at, 16)?;
        let name = slice(bytes, at + 16, head[0].into())?;
        let value = slice(bytes, number::<2>(head, 2)? as usize, number::<4>(head, 8)? as usize)?;
        total += value.len();
        ensure!(number::<4>(head, 4)? == 0 && total <= bytes.len(), "an extended attribute is damaged");
        found.push((head[1], name, value));
        at += 16 + name.len().next_multiple_of(4);
    }
    Ok(found)
}
