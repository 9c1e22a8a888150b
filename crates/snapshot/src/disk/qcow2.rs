//! As much of the qcow2 format as torpor needs: an empty overlay, the blocks that a VMM has put in one, and the index
//! that lets a VMM read a layer. A cluster is one block.
//!
//! A header names the file under its image, so torpor writes every header that a VMM opens, and never reads one
//! that a VMM could write. The name is that of a link in the VMM's working directory. So a layer does not change
//! when the one under it does.

use std::{collections::BTreeMap, io, path::Path};

use anyhow::{Context, ensure};
use bytes::BufMut;
use fs_err::{self as fs, os::unix::fs::FileExt};
use torpor_common::{in_memory, random};
use twox_hash::XxHash3_64;

use crate::{
    layer::{Content, Layer, Run, Writer, altered},
    page::{PAGE, ZEROS, narrow, offset, pages_of},
};

/// In a cluster of a table, and of reference counts.
const ENTRIES: u32 = 512;
const COUNTS: u32 = 2048;
/// The bits of a table's entry: where the cluster is, that nothing else refers to it, and that it reads as zeros.
const OFFSET: u64 = 0x00ff_ffff_ffff_fe00;
const COPIED: u64 = 1 << 63;
const ZERO: u64 = 1;
/// Where the header has the backing file's path, which is this, a tag of 16 digits, and the ending.
const PATH_AT: usize = 256;
const LINKS: &str = "/proc/self/cwd/";
const ENDING: &str = ".under";

/// The clusters that a disk's tables take.
struct Shape {
    bytes: u64,
    first_level: u32,
    count_table: u32,
}

impl Shape {
    fn of(bytes: u64) -> Self {
        let second_level = pages_of(0..bytes).end.div_ceil(ENTRIES);
        // There is room to count the tables, and the spare copies of them that a VMM makes.
        let counts = (pages_of(0..bytes).end / COUNTS * 9 / 8 + 16).div_ceil(ENTRIES);
        Self { bytes, first_level: second_level.div_ceil(ENTRIES).max(1), count_table: counts }
    }

    /// How many clusters an empty overlay has: the header, the first level, the reference counts and their table.
    fn empty(&self) -> (u32, u32) {
        let others = 1 + self.first_level + self.count_table;
        let counts = (others + 16).div_ceil(COUNTS);
        (others + counts, counts)
    }

    fn header(&self, version: u32, first_level_at: u32, count_table_at: u32, is_over_raw: bool) -> Vec<u8> {
        let (mut header, path) =
            (b"QFI\xfb".to_vec(), format!("{LINKS}{}{ENDING}", hex::encode(random::<8>())));
        header.put_u32(version);
        header.put_u64(PATH_AT as u64);
        header.put_u32(narrow(path.len()));
        header.put_u32(PAGE.ilog2());
        header.put_u64(self.bytes);
        header.put_u32(0);
        header.put_u32(pages_of(0..self.bytes).end.div_ceil(ENTRIES));
        header.put_u64(offset(first_level_at));
        header.put_u64(offset(count_table_at));
        // QEMU takes no larger table.
        header.put_u32(self.count_table.min(2048));
        header.put_bytes(0, 12);
        if version == 3 {
            // No features, and counts of 16 bits. Cloud Hypervisor reads extensions only after a header this long.
            header.put_bytes(0, 24);
            [4, 112, 0, 0].into_iter().for_each(|field| header.put_u32(field));
        }
        let format = if is_over_raw { "raw" } else { "qcow2" };
        header.put_u32(0xe279_2aca);
        header.put_u32(narrow(format.len()));
        header.put_slice(format.as_bytes());
        header.resize(PATH_AT, 0);
        header.put_slice(path.as_bytes());
        header.resize(PAGE, 0);
        header
    }
}

/// The name of the link through which a VMM opens the file under this image.
pub fn link_of(image: &Path) -> anyhow::Result<String> {
    let mut tag = [0; 16];
    fs::File::open(image)?
        .read_exact_at(&mut tag, (PATH_AT + LINKS.len()) as u64)
        .with_context(|| altered(image))?;
    ensure!(tag.iter().all(u8::is_ascii_hexdigit), altered(image));
    Ok(format!("{}{ENDING}", String::from_utf8_lossy(&tag)))
}

pub fn empty_length(bytes: u64) -> u64 {
    offset(Shape::of(bytes).empty().0)
}

pub fn create_overlay(path: &Path, bytes: u64, is_over_raw: bool) -> io::Result<()> {
    let (shape, file) = (Shape::of(bytes), fs::File::create_new(path)?);
    let ((clusters, counts), counts_at) = (shape.empty(), 1 + shape.first_level);
    file.set_len(offset(clusters))?;
    // Cloud Hypervisor syncs an image of version 3 as it opens it, which a resume would wait for. But under one of
    // version 2 it guesses the backing file's format, and a guest could make a raw disk look like anything.
    file.write_all_at(&shape.header(if is_over_raw { 3 } else { 2 }, 1, counts_at + counts, is_over_raw), 0)?;
    let mut tables = 1u16.to_be_bytes().repeat(clusters as usize);
    tables.resize(in_memory(offset(counts)), 0);
    (counts_at..counts_at + counts).for_each(|cluster| tables.put_u64(offset(cluster)));
    file.write_all_at(&tables, offset(counts_at))
}

/// The blocks in an overlay, as a layer with no hashes. After a power cut its tables may point past its end, at data
/// that the guest had not synced.
pub fn read_overlay(path: &Path, bytes: u64) -> anyhow::Result<Layer> {
    let file = fs::File::open(path)?;
    let clusters = narrow(in_memory(file.metadata()?.len()) / PAGE);
    // A power cut came before the guest's first flush.
    if file.metadata()?.len() < empty_length(bytes) {
        return Ok(Layer { path: path.into(), ..Layer::default() });
    }
    let read = |first: u32, count: u32| {
        let mut table = vec![0; in_memory(offset(count))];
        file.read_exact_at(&mut table, offset(first)).with_context(|| altered(path))?;
        anyhow::Ok(Vec::from_iter(table.as_chunks().0.iter().copied().map(u64::from_be_bytes)))
    };
    let cluster = |entry: u64| {
        Some(pages_of(entry & OFFSET..0).start).filter(|cluster| (1..clusters).contains(cluster))
    };
    // A file that uses one cluster many times could describe far more than it holds.
    let (mut runs, mut used) = (Vec::<Run>::new(), 0);
    for (entry, first) in
        read(1, Shape::of(bytes).first_level)?.into_iter().zip((0..).step_by(ENTRIES as usize))
    {
        let Some(table) = cluster(entry) else { continue };
        used += 1;
        for (entry, page) in read(table, 1)?.into_iter().zip(first..) {
            ensure!(entry & !(OFFSET | COPIED | ZERO) == 0, altered(path));
            let (content, slot) = match cluster(entry) {
                _ if entry & ZERO != 0 => (Content::Zeros, page),
                Some(slot) => (Content::Data(0), slot),
                None => continue,
            };
            used += u32::from(content.is_data());
            ensure!(used <= clusters, altered(path));
            match runs.last_mut() {
                Some(run)
                    if (run.page + run.count, run.content, run.slot + run.count) == (page, content, slot) =>
                {
                    run.count += 1
                }
                _ => runs.push(Run { page, count: 1, content, slot }),
            }
        }
    }
    Ok(Layer { path: path.into(), runs, ..Layer::default() })
}

/// Adds tables that say what a layer's runs do, and puts a header in its first slot. It counts no references, since
/// only a writer needs those.
pub fn add_index(writer: &mut Writer, bytes: u64, is_over_raw: bool) -> io::Result<()> {
    let (shape, mut tables) = (Shape::of(bytes), BTreeMap::new());
    for run in &writer.runs {
        for (page, slot) in (run.page..run.page + run.count).zip(run.slot..) {
            let entry = if run.content.is_data() { offset(slot) | COPIED } else { ZERO };
            tables.entry(page / ENTRIES).or_insert(ZEROS).as_chunks_mut().0[(page % ENTRIES) as usize] =
                entry.to_be_bytes();
        }
    }
    let mut first_level = vec![0; in_memory(offset(shape.first_level))];
    for (index, table) in tables {
        let entry =
            first_level.as_chunks_mut().0.get_mut(index as usize).ok_or(io::ErrorKind::InvalidData)?;
        *entry = (offset(writer.slot) | COPIED).to_be_bytes();
        writer.add(0, Content::Index(XxHash3_64::oneshot(&table)), &table)?;
    }
    let header = shape.header(3, writer.slot, writer.slot + shape.first_level, is_over_raw);
    first_level
        .chunks(PAGE)
        .try_for_each(|part| writer.add(0, Content::Index(XxHash3_64::oneshot(part)), part))?;
    writer.skip(shape.count_table)?;
    writer.runs.push(Run {
        page: 0,
        count: 1,
        content: Content::Index(XxHash3_64::oneshot(&header)),
        slot: 0,
    });
    writer.file.write_all_at(&header, 0)
}
