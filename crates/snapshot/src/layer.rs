//! A layer: a file of guest pages that is written once. After that it is only linked, deleted, or rid of
//! the pages that newer layers cover.
//!
//! ```text
//! pages     4 KiB each, in the table's order; in a packed layer, a zstd frame for each 256
//! table     for each page, u32 its number, u32 its kind, u64 the XXH3 of its data
//! frames    for each frame, u32 its length
//! footer    u32 pages, u32 frames, u32 format, u64 the XXH3 of all since the pages
//! ```
//!
//! Numbers are little-endian. Only pages of kind 0 have data: 1 is all zeros, and 2 is as in the base.

use std::{
    io::{self, Write},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use bytes::{Buf, BufMut};
use fs_err::{self as fs, os::unix::fs::FileExt};
use tokio_util::sync::CancellationToken;
use torpor_common::{files, in_memory, random};
use torpor_system::{
    durable,
    error::{Code, HostFault},
    ranges::Ranges,
    sparse,
    version::Version,
};
use xxhash_rust::xxh3::xxh3_64;

pub const PAGE: usize = 4096;
pub const ZEROS: [u8; PAGE] = [0; PAGE];
/// Pages that are read, written or compressed at once.
pub const BATCH: usize = 256;
const FORMAT: u32 = 1;
const FOOTER: usize = 20;
const PREFIX: &str = "pages-";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    /// With its hash.
    Data(u64),
    Zeros,
    Base,
}

impl Content {
    pub fn of(page: &[u8]) -> Self {
        if *page == ZEROS { Self::Zeros } else { Self::Data(xxh3_64(page)) }
    }
}

/// A layer's table. It holds no descriptor.
#[derive(Debug)]
pub struct Layer {
    pub path: PathBuf,
    pub pages: Vec<(u32, Content)>,
    /// Where each frame ends. A layer that is not packed has none.
    frames: Vec<u64>,
    pub hash: u64,
    pub is_shared: bool,
    /// The pages that it takes up on disk, but for its table.
    pub allocated: usize,
}

pub fn is_name(name: &str) -> bool {
    sequence(name).is_some()
}

/// Names sort oldest first. Their random ends tell the layers of forks apart.
fn sequence(name: &str) -> Option<u64> {
    let (number, end) = name.strip_prefix(PREFIX)?.split_once('-')?;
    end.bytes().all(|byte| byte.is_ascii_hexdigit()).then_some(number.parse::<u32>().ok()?.into())
}

/// The layers in a directory, oldest first.
pub fn list(dir: &Path) -> io::Result<Vec<PathBuf>> {
    let mut paths = fs::read_dir(dir)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.retain(|path| is_name(&name_of(path)));
    paths.sort();
    Ok(paths)
}

pub fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into()
}

impl Layer {
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let (found, altered) = (fs::metadata(path)?, || format!("{} has been altered", path.display()));
        ensure!(found.is_file() && found.len() >= FOOTER as u64, altered());
        let (file, mut footer) = (fs::File::open(path)?, [0; FOOTER]);
        file.read_exact_at(&mut footer, found.len() - FOOTER as u64)?;
        let mut footer = &footer[..];
        let [pages, frames, format] = [(); 3].map(|()| u64::from(footer.get_u32_le()));
        let (hash, length) = (footer.get_u64_le(), pages * 16 + frames * 4 + 12);
        let data = found
            .len()
            .checked_sub(length + 8)
            .filter(|_| format == u64::from(FORMAT))
            .with_context(altered)?;
        let mut table = vec![0; in_memory(length)];
        file.read_exact_at(&mut table, data)?;
        ensure!(xxh3_64(&table) == hash, altered());

        let mut table = &table[..];
        let entry = |_| match (table.get_u32_le(), table.get_u32_le(), table.get_u64_le()) {
            (page, 0, hash) => (page, Content::Data(hash)),
            (page, 1, _) => (page, Content::Zeros),
            (page, ..) => (page, Content::Base),
        };
        let pages = (0..pages).map(entry).collect();
        let frames = (0..frames).scan(0, |end, _| {
            *end += u64::from(table.get_u32_le());
            Some(*end)
        });
        let layer = Self {
            path: path.into(),
            pages,
            frames: frames.collect(),
            hash,
            is_shared: found.nlink() > 1,
            allocated: in_memory((found.blocks() * 512).saturating_sub(length)) / PAGE,
        };
        ensure!(
            data == layer.frames.last().copied().unwrap_or((layer.data().count() * PAGE) as u64),
            altered()
        );
        Ok(layer)
    }

    pub fn is_packed(&self) -> bool {
        !self.frames.is_empty()
    }

    /// The pages that have data, and its hash, in the order of the file.
    pub fn data(&self) -> impl Iterator<Item = (u32, u64)> {
        self.pages.iter().filter_map(|(page, content)| {
            if let Content::Data(hash) = content { Some((*page, *hash)) } else { None }
        })
    }

    /// Frees the space of the pages that are not `wanted`, until it is told to stop.
    pub fn punch(&self, wanted: impl Fn(u32) -> bool, stop: &CancellationToken) -> io::Result<()> {
        let file = fs::File::options().read(true).write(true).open(&self.path)?;
        let dead = self
            .data()
            .zip(0..)
            .filter(|((page, _), _)| !wanted(*page))
            .map(|(_, slot)| offset(slot)..offset(slot + 1));
        let held = sparse::data_ranges(&file)?;
        dead.collect::<Ranges>()
            .chunks()
            .filter(|run| held.overlaps(run) && !stop.is_cancelled())
            .try_for_each(|run| sparse::punch(&file, run))?;
        Version::random().put_on(&file).map(drop)
    }

    /// Hands `visit` the data of the pages that are `wanted`, a batch at a time, once each matches its hash.
    pub fn read(
        &self,
        wanted: impl Fn(u32) -> bool,
        visit: &mut impl FnMut(&[(u32, &[u8])]) -> io::Result<()>,
    ) -> anyhow::Result<()> {
        let (file, data) = (fs::File::open(&self.path)?, Vec::from_iter(self.data()));
        let (mut buffer, altered) =
            (vec![0; BATCH.min(data.len()) * PAGE], || format!("{} has been altered", self.path.display()));
        for (index, batch) in data.chunks(BATCH).enumerate() {
            let slots = Vec::from_iter((0..batch.len()).filter(|slot| wanted(batch[*slot].0)));
            let (Some(first), Some(last)) = (slots.first(), slots.last()) else { continue };
            if self.is_packed() {
                let (start, end) = (
                    index.checked_sub(1).map_or(0, |before| self.frames[before]),
                    self.frames.get(index).with_context(altered)?,
                );
                let mut frame = vec![0; in_memory(end - start)];
                file.read_exact_at(&mut frame, start)?;
                zstd::bulk::decompress_to_buffer(&frame, &mut buffer[..]).with_context(altered)?;
            } else {
                file.read_exact_at(
                    &mut buffer[first * PAGE..(last + 1) * PAGE],
                    ((index * BATCH + first) * PAGE) as u64,
                )?;
            }
            let pages =
                Vec::from_iter(slots.iter().map(|slot| (batch[*slot].0, &buffer[slot * PAGE..][..PAGE])));
            ensure!(
                slots.iter().zip(&pages).all(|(slot, (_, bytes))| xxh3_64(bytes) == batch[*slot].1),
                altered()
            );
            visit(&pages)?;
        }
        Ok(())
    }
}

/// A new layer's file, which is deleted unless it is kept.
#[derive(Debug)]
pub struct Provisional(Option<PathBuf>);

impl Provisional {
    pub fn keep(mut self) {
        self.0 = None;
    }
}

impl Drop for Provisional {
    fn drop(&mut self) {
        self.0.iter().for_each(|path| drop(fs::remove_file(path)));
    }
}

/// Writes a layer on top of those in a directory. Nothing is synced.
pub struct Writer {
    file: fs::File,
    provisional: Provisional,
    is_packed: bool,
    pages: Vec<(u32, Content)>,
    frames: Vec<u32>,
    pending: Vec<u8>,
}

impl Writer {
    /// `draft` is where it is until it is whole.
    pub fn create(draft: &Path, is_packed: bool) -> io::Result<Self> {
        files::remove(draft)?;
        let (file, provisional) = (fs::File::create_new(draft)?, Provisional(Some(draft.into())));
        Ok(Self {
            file,
            provisional,
            is_packed,
            pages: Vec::new(),
            frames: Vec::new(),
            pending: Vec::with_capacity(BATCH * PAGE),
        })
    }

    /// `bytes` matter only for [`Content::Data`].
    pub fn add(&mut self, page: u32, content: Content, bytes: &[u8]) -> io::Result<()> {
        self.pages.push((page, content));
        if matches!(content, Content::Data(_)) {
            self.pending.extend_from_slice(bytes);
        }
        if self.pending.len() == BATCH * PAGE { self.flush() } else { Ok(()) }
    }

    pub fn pages(&self) -> &[(u32, Content)] {
        &self.pages
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.is_packed && !self.pending.is_empty() {
            let frame = zstd::bulk::compress(&self.pending, zstd::DEFAULT_COMPRESSION_LEVEL)?;
            self.frames.push(narrow(frame.len()));
            self.file.write_all(&frame)?;
        } else {
            self.file.write_all(&self.pending)?;
        }
        self.pending.clear();
        durable::start_writeback(&self.file);
        Ok(())
    }

    /// Gives the layer and its length, unless it has no pages.
    pub fn finish(mut self, dir: &Path) -> anyhow::Result<Option<(Layer, Provisional, u64)>> {
        if self.pages.is_empty() {
            return Ok(None);
        }
        if self.is_packed {
            self.flush()?;
        }
        let start = self.pending.len();
        for (page, content) in &self.pages {
            let (kind, hash) = match content {
                Content::Data(hash) => (0, *hash),
                Content::Zeros => (1, 0),
                Content::Base => (2, 0),
            };
            self.pending.put_u32_le(*page);
            self.pending.put_u32_le(kind);
            self.pending.put_u64_le(hash);
        }
        let counts = [narrow(self.pages.len()), narrow(self.frames.len()), FORMAT];
        self.frames.iter().chain(&counts).for_each(|number| self.pending.put_u32_le(*number));
        let hash = xxh3_64(&self.pending[start..]);
        self.pending.put_u64_le(hash);
        self.file.write_all(&self.pending)?;
        Version::random().put_on(&self.file)?;
        durable::start_writeback(&self.file);

        let next = list(dir)?.last().and_then(|top| sequence(&name_of(top))).map_or(0, |top| top + 1);
        let path = dir.join(format!("{PREFIX}{next:010}-{}", hex::encode(random::<4>())));
        fs::rename(self.file.path(), &path)?;
        self.provisional.0 = Some(path.clone());
        Ok(Some((Layer::open(&path)?, self.provisional, self.file.metadata()?.len())))
    }
}

/// Does `work` on each half of `pages` at once, if there are enough to pay for a thread. More threads
/// would need more descriptors than a VM is allowed.
pub fn in_halves<T: Send>(pages: &[u32], work: impl Fn(&[u32]) -> T + Sync) -> io::Result<Vec<T>> {
    if pages.len() < 2 * BATCH {
        return Ok(vec![work(pages)]);
    }
    let (first, second) = pages.split_at(pages.len() / 2);
    std::thread::scope(|scope| {
        let other = std::thread::Builder::new().spawn_scoped(scope, || work(second))?;
        Ok(vec![work(first), other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))])
    })
}

/// A guest has at most 2^30 pages.
pub fn narrow(count: usize) -> u32 {
    count.try_into().unwrap_or(u32::MAX)
}

/// Calls `each` with the number and the bytes of every page of `file` that `ranges` touch.
pub fn read_pages(
    file: &fs::File,
    ranges: &Ranges,
    mut each: impl FnMut(u32, &[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let (page, length) = (PAGE as u64, file.metadata()?.len());
    let whole =
        ranges.chunks().map(|run| run.start / page * page..run.end.next_multiple_of(page).min(length));
    sparse::read(file, &whole.collect(), |bytes, offset| {
        (page_at(offset)..).zip(bytes.chunks(PAGE)).try_for_each(|(page, bytes)| each(page, bytes))
    })
}

pub fn offset(page: u32) -> u64 {
    u64::from(page) * PAGE as u64
}

pub fn page_at(offset: u64) -> u32 {
    narrow(in_memory(offset) / PAGE)
}

pub const REFUSAL: &str = "the snapshot cannot be used";

/// For a failure to read a snapshot, unless the host is to blame.
pub fn as_damage(flaw: anyhow::Error) -> anyhow::Error {
    if HostFault::of(flaw.as_ref()).is_some() {
        flaw
    } else {
        flaw.context(Code::SnapshotDamaged.with(REFUSAL))
    }
}
