//! A checkpoint as one stream, for another host.
//!
//! ```text
//! "torpor archive 1\n"
//! one zstd frame, with its checksum, of
//!   the header's length (4 bytes), and the header, in JSON
//!   for each file that it lists, in order: runs of an offset (8), a length (4) and that many bytes; then a length of 0
//! ```
//!
//! Numbers are big-endian. Runs start on blocks of 4 KiB, and ascend. What no run covers is as the
//! *parent* checkpoint has it, or else zeros. Nothing in an archive names a file, and nothing in it is trusted.

use std::{
    collections::BTreeMap,
    io::{self, Read, Write},
    os::unix::fs::FileExt,
};

use anyhow::{Context, ensure};
use fs_err as fs;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use torpor_system::{error::Code, fault, ranges::Ranges, size::Size};
use torpor_vmm::{Blueprint, Paths, Release};

use super::{
    Checkpoint, Depth, Image, Part, VmDir,
    checkpoint::{Disk, Plain},
    name::{Draft, Kind},
    page::{self, PAGE},
    ram::{Origin, Rebase},
    sum,
};

const MAGIC: &[u8] = b"torpor archive ";
const VERSION: &[u8] = b"1\n";
const LONGEST_RUN: usize = 1 << 20;
const LARGEST_HEADER: usize = 16 << 20;

/// What a header says of the checkpoint.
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

/// Where an archive's configuration has the VM's files.
fn paths(has: impl Fn(Part) -> bool) -> Paths {
    let path = |part, name: &str| has(part).then(|| name.into());
    let (root, disk) = (path(Part::Root, "../root.img"), path(Part::Disk, "../snapshot/disk.img"));
    Paths { memory: "../snapshot/base.mem".into(), root, disk, is_layered: false }
}

/// What a part's runs are laid over.
fn inherited(parent: Option<&Checkpoint>, part: Part) -> anyhow::Result<Option<Image>> {
    parent.filter(|_| part <= Part::Disk).map_or(Ok(None), |parent| parent.image(part))
}

/// Where either has data.
fn extent(own: &Image, theirs: Option<&Image>) -> Ranges {
    page::aligned(&own.extent().union(&theirs.map(Image::extent).unwrap_or_default()), own.length)
}

impl Contents {
    pub fn of(checkpoint: &Checkpoint, parent: Option<&Checkpoint>) -> anyhow::Result<Self> {
        [checkpoint].into_iter().chain(parent).try_for_each(|checkpoint| checkpoint.verify(Depth::Full))?;
        let (mut files, mut shared, mut data_bytes) = (BTreeMap::new(), Vec::new(), 0);
        for part in [Part::Memory, Part::Disk, Part::Root, Part::Boot] {
            let Some(image) = checkpoint.image(part)? else { continue };
            if part > Part::Disk && parent.is_some_and(|parent| checkpoint.shares(parent, part)) {
                shared.push(part);
            } else {
                data_bytes += extent(&image, inherited(parent, part)?.as_ref()).bytes();
                files.insert(part, image.length);
            }
        }
        let vm = checkpoint.vm()?;
        let config = paths(|part| checkpoint.file(part).is_some()).put_in(vm.config.as_bytes(), &vm.vmm)?;
        Ok(Self {
            vmm: vm.vmm.clone(),
            data_bytes,
            nonces: vm.nonces.clone(),
            is_flushed: checkpoint.is_flushed,
            config: String::from_utf8(config)?,
            state: fs::read_to_string(checkpoint.path(vm.state.name))?,
            files,
            shared,
        })
    }

    /// `header` holds these contents.
    pub fn write(
        &self,
        header: &impl Serialize,
        checkpoint: &Checkpoint,
        parent: Option<&Checkpoint>,
        mut to: impl Write,
    ) -> anyhow::Result<()> {
        to.write_all(&[MAGIC, VERSION].concat())?;
        let (mut to, header) = (zstd::Encoder::new(to, 3)?, serde_json::to_vec(header)?);
        to.include_checksum(true)?;
        to.write_all(&u32::try_from(header.len())?.to_be_bytes())?;
        to.write_all(&header)?;
        for part in self.files.keys() {
            let (mut own, mut theirs) =
                (checkpoint.image(*part)?.context("it lacks a file")?, inherited(parent, *part)?);
            own.read(&extent(&own, theirs.as_ref()), |bytes, offset| {
                let mut old = vec![0; bytes.len()];
                theirs.iter_mut().try_for_each(|theirs| theirs.read_at(offset, &mut old))?;
                let blocks = bytes.chunks(PAGE).zip(old.chunks(PAGE)).zip((offset..).step_by(PAGE));
                blocks
                    .filter(|((new, old), _)| new != old)
                    .try_for_each(|((new, _), at)| put_run(&mut to, at, new))
            })?;
            put_run(&mut to, 0, &[])?;
        }
        Ok(to.finish()?.flush()?)
    }

    /// Refuses what torpor would not have written for a VM of this shape.
    pub fn check(&mut self, shape: Blueprint, parent: Option<&Checkpoint>) -> anyhow::Result<()> {
        let mut lengths = self.files.clone();
        for part in &self.shared {
            let file = parent
                .filter(|_| *part > Part::Disk)
                .and_then(|parent| parent.file(*part))
                .context("it lacks a file")?;
            ensure!(lengths.insert(*part, fs::metadata(file)?.len()).is_none(), "it lists a file twice");
        }
        let most = |part| if part == Part::Boot { Size::gib(1) } else { Size::gib(8192) };
        ensure!(lengths.iter().all(|(part, length)| *length <= most(*part).0), "a file in it is too large");
        ensure!(self.data_bytes <= lengths.values().sum(), "it has more data than its files can hold");
        ensure!(lengths.get(&Part::Memory) == Some(&shape.memory.0), "its memory is not as stated");
        let theirs = parent.and_then(|parent| parent.ram.as_ref());
        ensure!(
            theirs.is_none_or(|ram| ram.base.bytes == shape.memory.0),
            "its memory is not its template's size"
        );
        let Paths { memory, root, disk, .. } = paths(|part| lengths.contains_key(&part));
        let mapped_root = lengths.get(&Part::Root).copied().map(Size);
        let expected = Blueprint { memory_file: memory, root, mapped_root, disk, ..shape };
        let config = torpor_vmm::vet(self.config.as_bytes(), &self.vmm, &expected)
            .context("its VM's configuration is not torpor's")?;
        self.config = String::from_utf8(config)?;
        Ok(())
    }

    /// Makes a checkpoint in `dir` of the rest of an archive whose contents have been checked. It is not stored yet.
    /// `threshold` is the setting `merge_threshold`.
    pub fn unpack(
        self,
        mut from: impl Read,
        dir: &VmDir,
        parent: Option<&Checkpoint>,
        threshold: Size,
    ) -> anyhow::Result<Checkpoint> {
        dir.create()?;
        let mut made = parent
            .map_or(Ok(Checkpoint { dir: dir.clone(), ..Checkpoint::default() }), |parent| {
                parent.link_into(dir)
            })?;
        made.root.take_if(|_| !self.shared.contains(&Part::Root));
        made.boot.take_if(|_| !self.shared.contains(&Part::Boot));
        made.disk.take_if(|_| !self.files.contains_key(&Part::Disk));
        let mut left = self.data_bytes;
        for (part, length) in self.files {
            let draft = Draft::under(dir.dir());
            let file = draft.create()?;
            file.set_len(if part == Part::Disk { length.next_multiple_of(PAGE as u64) } else { length })?;
            let written = page::aligned(&take_runs(&mut from, &file, length, &mut left)?, u64::MAX);
            let plain = |kind| Plain::link(&draft.0, dir.dir(), kind, sum::of(&draft.0)?).map(Some);
            match (part, &mut made.disk) {
                (Part::Memory, _) if parent.is_some() => {
                    made.add_pages(&made.ram()?.1, &Origin::File(file), &written, Rebase::ForAll(threshold))?;
                }
                (Part::Memory, _) => made.set_ram(draft)?,
                (Part::Disk, Some(disk)) => {
                    disk.bytes = length;
                    made.add_blocks(&draft.0, &written)?;
                }
                (Part::Disk, None) => made.disk = Some(Disk::of_raw(draft, length)?),
                (Part::Root, _) => made.root = plain(Kind::Root)?,
                (Part::Boot, _) => made.boot = plain(Kind::Boot)?,
            }
            fault::step("import.written")?;
        }
        ensure!(matches!(from.read(&mut [0]).map_err(unreadable)?, 0), refusal("it goes on past its end"));
        made.set_vm(self.vmm, self.nonces, self.config.into(), self.state.as_bytes())?;
        Ok(Checkpoint { is_flushed: self.is_flushed, ..made })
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
        let (end, block) = (offset.saturating_add(count.into()), PAGE as u64);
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
