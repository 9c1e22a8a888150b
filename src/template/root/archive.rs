//! Reading a tar archive, in any of its formats, from a stream.

use std::{
    ffi::OsStr,
    io::{self, BufReader, Read, Seek, SeekFrom},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, bail, ensure};
use fs_err as fs;
use sha2::{Digest, Sha256};
use tar_core::{
    EntryType, HEADER_SIZE, PaxExtensions, SparseEntry,
    parse::{Limits, ParseEvent, ParsedEntry, Parser},
};

/// Of the headers before one file's contents.
const LARGEST_HEADERS: usize = 16 << 20;

#[derive(Clone, Debug, PartialEq)]
pub enum Kind {
    File,
    Directory,
    Symlink(PathBuf),
    HardLink(PathBuf),
    Fifo,
    Device,
    /// It describes the archive, and no file.
    Label,
}

/// What an inode holds besides its contents.
#[derive(Clone, Debug, Default)]
pub struct Attributes {
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    /// Seconds since 1970, and nanoseconds.
    pub modified: (i64, u32),
    pub extended: Vec<(Vec<u8>, Vec<u8>)>,
}

pub struct Entry {
    pub path: PathBuf,
    pub kind: Kind,
    pub attributes: Attributes,
    /// Where in the file its stored bytes go, and the file's length.
    runs: (Vec<SparseEntry>, u64),
}

pub struct Archive {
    stream: Hashed<Box<dyn Read>>,
    parser: Parser,
    /// What is left of the last entry's contents, and their padding.
    left: (u64, u64),
}

/// Hashes what is read through it.
pub struct Hashed<R>(R, Sha256);

impl<R: Read> Read for Hashed<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|count| self.1.update(&buffer[..*count]))
    }
}

impl<R: Read> Hashed<R> {
    /// Reads the rest, and gives the SHA-256 of it all.
    fn finish(mut self) -> io::Result<String> {
        io::copy(&mut BufReader::with_capacity(1 << 16, &mut self), &mut io::sink())?;
        Ok(hex::encode(self.1.finalize()))
    }
}

pub fn sha256(file: &Path) -> io::Result<String> {
    Hashed(fs::File::open(file)?, Sha256::new()).finish()
}

/// Whether it is a tar archive, which may be compressed, and has an entry.
pub fn is_archive(file: &Path) -> bool {
    Archive::open(file).and_then(|mut archive| archive.next()).is_ok_and(|first| first.is_some())
}

impl Entry {
    pub fn length(&self) -> u64 {
        self.runs.1
    }

    /// Of its contents, less their holes.
    pub fn stored_bytes(&self) -> u64 {
        self.runs.0.iter().fold(0, |sum, run| sum.saturating_add(run.length))
    }
}

impl Archive {
    /// The file may be compressed, or empty.
    pub fn open(file: &Path) -> anyhow::Result<Self> {
        let stream: Box<dyn Read> = match fs::metadata(file)?.len() {
            0 => Box::new(io::empty()),
            _ => niffler::get_reader(Box::new(BufReader::new(fs::File::open(file)?)))?.0,
        };
        let mut parser = Parser::new(Limits { max_sparse_entries: 100_000, ..Limits::default() });
        // It would refuse a time before 1970.
        parser.set_ignore_pax_errors(true);
        Ok(Self { stream: Hashed(stream, Sha256::new()), parser, left: (0, 0) })
    }

    pub fn next(&mut self) -> anyhow::Result<Option<Entry>> {
        let (contents, padding) = std::mem::take(&mut self.left);
        let skipped = io::copy(&mut (&mut self.stream).take(contents + padding), &mut io::sink())?;
        ensure!(skipped >= contents, "it is cut short");
        let mut headers = Vec::new();
        loop {
            let (entry, runs) = match self.parser.parse(&headers)? {
                ParseEvent::NeedData { min_bytes } => {
                    ensure!(min_bytes <= LARGEST_HEADERS, "a file's headers pass the limit of 16 MiB");
                    // It may ask for a part of a block, and must be given nothing of the contents.
                    let more = (min_bytes - headers.len()).min(HEADER_SIZE - headers.len() % HEADER_SIZE);
                    let wanted =
                        (min_bytes / HEADER_SIZE * HEADER_SIZE).saturating_sub(headers.len()).max(more);
                    if (&mut self.stream).take(wanted as u64).read_to_end(&mut headers)? == wanted {
                        continue;
                    }
                    // Some writers leave out the end mark.
                    ensure!(headers.iter().all(|byte| *byte == 0), "it is cut short");
                    return Ok(None);
                }
                ParseEvent::GlobalExtensions { .. } => {
                    headers.clear();
                    continue;
                }
                ParseEvent::End { .. } => return Ok(None),
                ParseEvent::SparseEntry { entry, sparse_map, real_size, .. } => {
                    (entry, (sparse_map, real_size))
                }
                ParseEvent::Entry { entry, .. } => {
                    let whole = (vec![SparseEntry { offset: 0, length: entry.size }], entry.size);
                    (entry, whole)
                }
            };
            ensure!(entry.size < 1 << 62, "a file has an impossible size");
            let found = describe(&entry, runs)?;
            // Old writers give these a size, and no contents.
            if entry.is_file() || matches!(entry.entry_type, EntryType::GnuSparse | EntryType::Other(_)) {
                self.left = (entry.size, entry.padded_size() - entry.size);
            }
            return Ok(Some(found));
        }
    }

    /// Writes the contents of the entry that was read last. Its holes stay holes.
    pub fn extract(&mut self, entry: &Entry, to: &mut fs::File) -> anyhow::Result<()> {
        let (runs, length) = &entry.runs;
        for run in runs {
            let fits = run.offset.checked_add(run.length).is_some_and(|end| end <= *length);
            ensure!(fits && run.length <= self.left.0, "its map of holes is wrong");
            to.seek(SeekFrom::Start(run.offset))?;
            let mut contents = BufReader::with_capacity(1 << 16, (&mut self.stream).take(run.length));
            ensure!(io::copy(&mut contents, to)? == run.length, "it is cut short");
            self.left.0 -= run.length;
        }
        Ok(to.set_len(*length)?)
    }

    /// Gives the SHA-256 of the uncompressed archive. A compressed stream's own checksum comes last too.
    pub fn finish(self) -> io::Result<String> {
        self.stream.finish()
    }
}

fn describe(entry: &ParsedEntry, runs: (Vec<SparseEntry>, u64)) -> anyhow::Result<Entry> {
    let path = |bytes: &[u8]| PathBuf::from(OsStr::from_bytes(bytes));
    let target = || path(entry.link_target.as_deref().unwrap_or_default());
    let kind = match entry.entry_type {
        EntryType::Symlink => Kind::Symlink(target()),
        EntryType::Link => Kind::HardLink(target()),
        EntryType::Fifo => Kind::Fifo,
        EntryType::Char | EntryType::Block => Kind::Device,
        EntryType::Directory | EntryType::Other(b'D') => Kind::Directory,
        EntryType::Other(b'V') => Kind::Label,
        EntryType::Other(b'M') => bail!("it is one volume of several"),
        _ if entry.path.ends_with(b"/") => Kind::Directory,
        _ => Kind::File,
    };
    let mut records = PaxExtensions::new(entry.pax.unwrap_or_default()).map_while(Result::ok);
    let exact =
        records.find(|record| record.key() == Ok("mtime")).and_then(|record| time(record.value().ok()?));
    let [uid, gid] =
        [entry.uid, entry.gid].map(|id| u32::try_from(id).context("an owner's number is too large"));
    let attributes = Attributes {
        mode: entry.mode & 0o7777,
        uid: uid?,
        gid: gid?,
        modified: exact.unwrap_or((entry.mtime.cast_signed(), 0)),
        extended: entry.xattrs.iter().map(|(name, value)| (name.to_vec(), value.to_vec())).collect(),
    };
    Ok(Entry { path: path(&entry.path), kind, attributes, runs })
}

/// From decimal seconds.
fn time(text: &str) -> Option<(i64, u32)> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let nanoseconds: i128 = format!("{whole}{fraction:0<9.9}").parse().ok()?;
    Some((
        nanoseconds.div_euclid(1_000_000_000).try_into().ok()?,
        nanoseconds.rem_euclid(1_000_000_000).try_into().ok()?,
    ))
}
