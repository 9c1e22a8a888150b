//! A layer: a file of some of the pages of a guest's RAM or disk.
//!
//! ```text
//! slots     4 KiB each; in a packed layer, a zstd frame for each 256
//! table     for each run of pages, u32 its first page, u32 its kind, u64 the XXH3 of its data, u32 its pages, u32 its slot
//! frames    for each frame, u32 its length
//! footer    u32 runs, u32 frames, u32 format, u64 the XXH3 of all since the slots, which is the layer's checksum
//! ```
//!
//! Numbers are little-endian. The kinds are those of [`Content`], in order. In format 1 a run lacks its last two numbers:
//! it is one page, and takes the next slot.

use std::{
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use bytes::{Buf, BufMut};
use fs_err::{self as fs, os::unix::fs::FileExt};
use torpor_common::in_memory;
use torpor_system::durable;
use twox_hash::XxHash3_64;

use super::page::{BATCH, PAGE, ZEROS, narrow, offset};

const FORMAT: u32 = 2;
const FOOTER: usize = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    /// With its hash.
    Data(u64),
    Zeros,
    /// As the base has it, whatever lower layers have.
    Base,
    /// No part of the guest's: what a VMM reads to find the data in a layer of the disk. With its hash.
    Index(u64),
}

impl Content {
    pub fn of(page: &[u8]) -> Self {
        if ZEROS.starts_with(page) { Self::Zeros } else { Self::Data(XxHash3_64::oneshot(page)) }
    }

    pub fn is_data(self) -> bool {
        matches!(self, Self::Data(_))
    }

    pub fn hash(self) -> Option<u64> {
        if let Self::Data(hash) | Self::Index(hash) = self { Some(hash) } else { None }
    }
}

/// Neighbouring pages, in neighbouring slots if they have data. In RAM a run is always one page.
#[derive(Clone, Copy, Debug)]
pub struct Run {
    pub page: u32,
    pub count: u32,
    pub content: Content,
    pub slot: u32,
}

/// A layer's table. It holds no descriptor.
#[derive(Clone, Debug, Default)]
pub struct Layer {
    pub path: PathBuf,
    pub runs: Vec<Run>,
    /// Where each frame ends. A layer that is not packed has none.
    pub frames: Vec<u64>,
    /// Where the table begins.
    pub table_at: u64,
    pub is_shared: bool,
}

pub fn altered(path: &Path) -> String {
    format!("{} has been altered", path.display())
}

impl Layer {
    pub fn open(path: &Path, sum: u64) -> anyhow::Result<Self> {
        let found = fs::metadata(path)?;
        ensure!(found.is_file() && found.len() >= FOOTER as u64, altered(path));
        let (file, mut footer) = (fs::File::open(path)?, [0; FOOTER]);
        file.read_exact_at(&mut footer, found.len() - FOOTER as u64)?;
        let mut footer = &footer[..];
        let [runs, frames, format] = [(); 3].map(|()| u64::from(footer.get_u32_le()));
        let length = runs * if format == 1 { 16 } else { 24 } + frames * 4 + 12;
        let table_at = found.len().checked_sub(length + 8).filter(|_| footer.get_u64_le() == sum);
        let table_at = table_at.with_context(|| altered(path))?;
        let mut table = vec![0; in_memory(length)];
        file.read_exact_at(&mut table, table_at)?;
        ensure!(XxHash3_64::oneshot(&table) == sum, altered(path));

        let (mut table, mut next) = (&table[..], 0);
        let run = |_| {
            let (page, kind, hash) = (table.get_u32_le(), table.get_u32_le(), table.get_u64_le());
            let content =
                [Content::Data(hash), Content::Zeros, Content::Base, Content::Index(hash)][kind as usize % 4];
            let (count, slot) =
                if format == 1 { (1, next) } else { (table.get_u32_le(), table.get_u32_le()) };
            next += u32::from(content.is_data());
            Run { page, count, content, slot }
        };
        let runs = (0..runs).map(run).collect();
        let frames = (0..frames).scan(0, |end, _| {
            *end += u64::from(table.get_u32_le());
            Some(*end)
        });
        Ok(Self { path: path.into(), runs, frames: frames.collect(), table_at, is_shared: found.nlink() > 1 })
    }

    pub fn is_packed(&self) -> bool {
        !self.frames.is_empty()
    }

    /// How many pages of data it was written with.
    pub fn size(&self) -> u64 {
        self.runs.iter().filter(|run| run.content.is_data()).map(|run| u64::from(run.count)).sum()
    }

    /// Unpacks the frame that has `slot`, to the start of `buffer`.
    pub fn unpack(&self, file: &fs::File, slot: u32, buffer: &mut [u8]) -> io::Result<()> {
        let (index, damage) = (slot as usize / BATCH, || io::Error::other(altered(&self.path)));
        let start = index.checked_sub(1).and_then(|before| self.frames.get(before)).copied().unwrap_or(0);
        let mut frame = vec![0; in_memory(self.frames.get(index).ok_or_else(damage)? - start)];
        file.read_exact_at(&mut frame, start)?;
        zstd::bulk::decompress_to_buffer(&frame, buffer).map(drop).map_err(|_| damage())
    }
}

/// Writes a layer. Nothing is synced.
pub struct Writer {
    pub file: fs::File,
    pub runs: Vec<Run>,
    is_packed: bool,
    frames: Vec<u32>,
    /// The next slot, and where in the file `pending` is to go.
    pub slot: u32,
    at: u64,
    pending: Vec<u8>,
}

impl Writer {
    /// The file's first `slots` are left as they are.
    pub fn new(file: fs::File, slots: u32, is_packed: bool) -> Self {
        Self {
            file,
            runs: Vec::new(),
            is_packed,
            frames: Vec::new(),
            slot: slots,
            at: offset(slots),
            pending: Vec::with_capacity(BATCH * PAGE),
        }
    }

    /// Adds whole pages. Their bytes are stored only if `content` has a hash.
    pub fn add(&mut self, page: u32, content: Content, bytes: &[u8]) -> io::Result<()> {
        let count = narrow(bytes.len() / PAGE);
        self.runs.push(Run { page, count, content, slot: self.slot });
        if content.hash().is_some() {
            self.pending.extend_from_slice(bytes);
            self.slot += count;
        }
        if self.pending.len() >= BATCH * PAGE {
            self.flush()?;
            durable::start_writeback(&self.file);
        }
        Ok(())
    }

    /// Leaves slots as holes.
    pub fn skip(&mut self, slots: u32) -> io::Result<()> {
        self.flush()?;
        (self.slot, self.at) = (self.slot + slots, self.at + offset(slots));
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.is_packed && !self.pending.is_empty() {
            self.pending = zstd::bulk::compress(&self.pending, zstd::DEFAULT_COMPRESSION_LEVEL)?;
            self.frames.push(narrow(self.pending.len()));
        }
        self.file.write_all_at(&self.pending, self.at)?;
        self.at += self.pending.len() as u64;
        self.pending.clear();
        Ok(())
    }

    /// Gives the layer's checksum.
    pub fn finish(mut self) -> io::Result<u64> {
        self.flush()?;
        let mut table = Vec::with_capacity(self.runs.len() * 24 + FOOTER);
        for Run { page, count, content, slot } in &self.runs {
            table.put_u32_le(*page);
            table.put_u32_le(match content {
                Content::Data(_) => 0,
                Content::Zeros => 1,
                Content::Base => 2,
                Content::Index(_) => 3,
            });
            table.put_u64_le(content.hash().unwrap_or(0));
            table.put_u32_le(*count);
            table.put_u32_le(*slot);
        }
        let counts = [narrow(self.runs.len()), narrow(self.frames.len()), FORMAT];
        self.frames.iter().chain(&counts).for_each(|number| table.put_u32_le(*number));
        let sum = XxHash3_64::oneshot(&table);
        table.put_u64_le(sum);
        self.file.write_all_at(&table, self.at)?;
        durable::start_writeback(&self.file);
        Ok(sum)
    }
}
