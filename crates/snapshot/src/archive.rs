//! A VM directory as one stream, for another host.
//!
//! ```text
//! "torpor archive 1\n"
//! one zstd frame, with its checksum, of
//!   the header's length (4 bytes), and the header, in JSON
//!   for each file that it lists, in order: runs of an offset (8), a length (4) and that many bytes; then a length of 0
//! ```
//!
//! Numbers are big-endian. Runs start on blocks of 4 KiB, and ascend. What no run covers is as the
//! *parent* VM directory has it, or else zeros. Nothing in an archive names a file, and nothing in it is trusted.

use std::{
    collections::BTreeMap,
    io::{self, Read, Write},
    os::unix::fs::{FileExt, MetadataExt},
    path::PathBuf,
};

use anyhow::{Context, ensure};
use fs_err as fs;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use torpor_common::{files, in_memory};
use torpor_system::{error::Code, fault, ranges::Ranges, size::Size, sparse};
use torpor_vmm::{Blueprint, CONFIG_FILE, Release, STATE_FILE};

use super::{Facts, Part, VmDir, manifest::Manifest, merge, migrate};

const MAGIC: &[u8] = b"torpor archive ";
const VERSION: &[u8] = b"1\n";
const BLOCK: usize = 4096;
const LONGEST_RUN: usize = 1 << 20;
const LARGEST_HEADER: usize = 16 << 20;

/// What a header says of the VM directory.
#[derive(Serialize, Deserialize)]
pub struct Contents {
    pub vmm: Release,
    /// No more than this is written.
    pub data_bytes: u64,
    nonces: Vec<String>,
    #[serde(default)]
    is_flushed: bool,
    config: String,
    state: String,
    /// The length of each file that follows.
    files: BTreeMap<Part, u64>,
    /// Those that are the parent's own.
    shared: Vec<Part>,
}

impl Part {
    fn open(self, vm_dir: Option<&VmDir>) -> io::Result<Option<fs::File>> {
        vm_dir.map(|vm_dir| self.of(vm_dir)).filter(|path| path.exists()).map(fs::File::open).transpose()
    }
}

/// Whether both have the one file there, or neither has any.
pub fn is_shared(file: fn(&VmDir) -> PathBuf, one: &VmDir, other: &VmDir) -> bool {
    let inode = |vm_dir| fs::metadata(file(vm_dir)).ok().map(|found| found.ino());
    inode(one) == inode(other)
}

/// Where either file has data.
fn extent(own: &fs::File, parent: Option<&fs::File>) -> io::Result<Ranges> {
    let theirs = parent.map(sparse::data_ranges).transpose()?.unwrap_or_default();
    let (length, block) = (own.metadata()?.len(), BLOCK as u64);
    let chunks = Vec::from_iter(sparse::data_ranges(own)?.union(&theirs).chunks());
    let aligned =
        chunks.into_iter().map(|run| run.start / block * block..run.end.next_multiple_of(block).min(length));
    Ok(aligned.filter(|run| !run.is_empty()).collect())
}

impl Contents {
    /// Merges the VM directory's layers, so it must be a copy that is made for this.
    pub fn of(vm_dir: &VmDir, parent: Option<&VmDir>) -> anyhow::Result<Self> {
        [vm_dir].into_iter().chain(parent).try_for_each(super::verify_in_full)?;
        let (mut manifest, stack) = migrate::open(vm_dir)?;
        merge::merge_sealed(vm_dir, &mut manifest, &stack)?;
        let (mut files, mut shared, mut data_bytes) = (BTreeMap::new(), Vec::new(), 0);
        for part in Part::ALL {
            let Some(file) = part.open(Some(vm_dir))? else { continue };
            if part > Part::Disk && parent.is_some_and(|parent| is_shared(part.file(), vm_dir, parent)) {
                shared.push(part);
            } else {
                let theirs = part.open(parent.filter(|_| part <= Part::Disk))?;
                data_bytes += extent(&file, theirs.as_ref())?.bytes();
                files.insert(part, file.metadata()?.len());
            }
        }
        let [config, state] = [CONFIG_FILE, STATE_FILE].map(|name| fs::read_to_string(vm_dir.file(name)));
        Ok(Self {
            vmm: manifest.vmm,
            data_bytes,
            nonces: manifest.nonces,
            is_flushed: manifest.is_flushed,
            config: config?,
            state: state?,
            files,
            shared,
        })
    }

    /// `header` holds these contents.
    pub fn write(
        &self,
        header: &impl Serialize,
        vm_dir: &VmDir,
        parent: Option<&VmDir>,
        mut to: impl Write,
    ) -> anyhow::Result<()> {
        to.write_all(&[MAGIC, VERSION].concat())?;
        let (mut to, header) = (zstd::Encoder::new(to, 3)?, serde_json::to_vec(header)?);
        to.include_checksum(true)?;
        to.write_all(&u32::try_from(header.len())?.to_be_bytes())?;
        to.write_all(&header)?;
        for part in self.files.keys() {
            let (own, theirs) =
                (fs::File::open(part.of(vm_dir))?, part.open(parent.filter(|_| *part <= Part::Disk))?);
            sparse::read(&own, &extent(&own, theirs.as_ref())?, |bytes, offset| {
                let mut old = vec![0; bytes.len()];
                if let Some(theirs) = &theirs {
                    let held = in_memory(theirs.metadata()?.len().saturating_sub(offset)).min(old.len());
                    theirs.file().read_exact_at(&mut old[..held], offset)?;
                }
                let blocks = bytes.chunks(BLOCK).zip(old.chunks(BLOCK)).zip((offset..).step_by(BLOCK));
                blocks
                    .filter(|((new, old), _)| new != old)
                    .try_for_each(|((new, _), at)| put_run(&mut to, at, new))
            })?;
            put_run(&mut to, 0, &[])?;
        }
        Ok(to.finish()?.flush()?)
    }

    /// Refuses what torpor would not have written for a VM of this shape.
    pub fn check(&mut self, shape: Blueprint, parent: Option<&VmDir>) -> anyhow::Result<()> {
        let mut lengths = self.files.clone();
        for part in &self.shared {
            let file = part.open(parent.filter(|_| *part > Part::Disk))?.context("it lacks a file")?;
            ensure!(lengths.insert(*part, file.metadata()?.len()).is_none(), "it lists a file twice");
        }
        let most = |part| if part == Part::Boot { Size::gib(1) } else { Size::gib(8192) };
        ensure!(lengths.iter().all(|(part, length)| *length <= most(*part).0), "a file in it is too large");
        ensure!(self.data_bytes <= lengths.values().sum(), "it has more data than its files can hold");
        ensure!(lengths.get(&Part::Memory) == Some(&shape.memory.0), "its memory is not as stated");
        let inside = |part: Part| lengths.contains_key(&part).then(|| part.of(&VmDir::from_inside()));
        let expected = Blueprint {
            memory_file: VmDir::from_inside().base(),
            root: inside(Part::Root),
            mapped_root: lengths.get(&Part::Root).copied().map(Size),
            disk: inside(Part::Disk),
            ..shape
        };
        let config = torpor_vmm::vet(self.config.as_bytes(), &self.vmm, &expected)
            .context("its VM's configuration is not torpor's")?;
        self.config = String::from_utf8(config)?;
        Ok(())
    }

    /// Makes `vm_dir` of the rest of an archive whose contents have been checked. Nothing is synced.
    pub fn unpack(self, mut from: impl Read, vm_dir: &VmDir, parent: Option<&VmDir>) -> anyhow::Result<()> {
        vm_dir.create_dirs()?;
        let (mut layers, mut left) = (Vec::new(), self.data_bytes);
        for (part, length) in &self.files {
            let file = match parent.map(|parent| part.of(parent)).filter(|path| path.exists()) {
                Some(base) if *part == Part::Memory => {
                    ensure!(
                        fs::metadata(&base)?.len() == *length,
                        refusal("its memory is not its template's size")
                    );
                    fs::hard_link(base, vm_dir.base())?;
                    sparse::blank(&vm_dir.diff(), *length)?
                }
                Some(disk) if *part == Part::Disk => sparse::clone(&disk, &vm_dir.disk())?,
                _ => sparse::blank(&part.of(vm_dir), *length)?,
            };
            file.set_len(*length)?;
            let written = take_runs(&mut from, &file, *length, &mut left)?;
            if *part == Part::Memory && parent.is_some() {
                layers = migrate::into_layer(vm_dir, &written)?;
            }
            fault::step("import.written")?;
        }
        ensure!(matches!(from.read(&mut [0]).map_err(unreadable)?, 0), refusal("it goes on past its end"));
        for (part, parent) in self.shared.iter().zip(parent.into_iter().cycle()) {
            fs::hard_link(part.of(parent), part.of(vm_dir))?;
        }
        fs::write(vm_dir.file(CONFIG_FILE), self.config)?;
        fs::write(vm_dir.file(STATE_FILE), self.state)?;
        files::remove(&vm_dir.diff())?;
        let facts = Facts { nonces: self.nonces, is_flushed: self.is_flushed, ..Facts::default() };
        Ok(Manifest::seal(vm_dir, self.vmm, Ranges::default(), &layers, facts).map(drop)?)
    }
}

fn put_run(to: &mut impl Write, offset: u64, bytes: &[u8]) -> io::Result<()> {
    let length = u32::try_from(bytes.len()).map_err(io::Error::other)?;
    [&offset.to_be_bytes()[..], &length.to_be_bytes(), bytes].iter().try_for_each(|part| to.write_all(part))
}

fn take_runs(from: &mut impl Read, file: &fs::File, length: u64, left: &mut u64) -> anyhow::Result<Ranges> {
    let (mut written, mut next, mut bytes) = (Ranges::default(), 0, Vec::new());
    loop {
        let (offset, count) = (u64::from_be_bytes(take(from)?), u32::from_be_bytes(take(from)?));
        if count == 0 {
            return Ok(written);
        }
        let (end, block) = (offset.saturating_add(count.into()), BLOCK as u64);
        let is_aligned = offset.is_multiple_of(block) && (end.is_multiple_of(block) || end == length);
        ensure!(
            is_aligned && offset >= next && end <= length && count as usize <= LONGEST_RUN,
            refusal("its data is out of place")
        );
        *left = left.checked_sub(count.into()).ok_or_else(|| refusal("it holds more than it says"))?;
        bytes.resize(count as usize, 0);
        from.read_exact(&mut bytes).map_err(unreadable)?;
        file.file().write_all_at(&bytes, offset)?;
        written.push(offset..end);
        next = end;
    }
}

/// Reads as far as the end of the header, and gives the rest.
pub fn open<T: DeserializeOwned, R: Read>(mut from: R) -> anyhow::Result<(T, impl Read + use<T, R>)> {
    let start: [u8; MAGIC.len() + VERSION.len()] = take(&mut from).unwrap_or_default();
    let version =
        start.strip_prefix(MAGIC).ok_or_else(|| refusal("it is not one that `torpor export` wrote"))?;
    ensure!(version == VERSION, refusal("it has a later format; upgrade torpor"));
    let mut from = zstd::Decoder::new(from)?;
    let length = u32::from_be_bytes(take(&mut from)?) as usize;
    ensure!(length <= LARGEST_HEADER, refusal("its header is larger than the limit of 16 MiB"));
    let mut header = vec![0; length];
    from.read_exact(&mut header).map_err(unreadable)?;
    Ok((
        serde_json::from_slice(&header).map_err(|cause| refusal(format!("{:.200}", cause.to_string())))?,
        from,
    ))
}

fn take<const N: usize>(from: &mut impl Read) -> anyhow::Result<[u8; N]> {
    let mut bytes = [0; N];
    from.read_exact(&mut bytes).map_err(unreadable).map(|()| bytes)
}

fn unreadable(cause: io::Error) -> anyhow::Error {
    refusal(format!("it is cut short or altered ({cause})"))
}

pub fn refusal(why: impl std::fmt::Display) -> anyhow::Error {
    Code::BadRequest.error(format!("cannot use the archive: {why}"))
}
