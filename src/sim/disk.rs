//! The stand-in's writable disk: a raw image, or a qcow2 overlay that it follows down as the real VMM does.

use std::{
    fs::File,
    io::{self, Read, Write},
    os::unix::fs::FileExt,
    path::Path,
};

use torpor_common::in_memory;

const CLUSTER: u64 = 4096;
const OFFSET: u64 = 0x00ff_ffff_ffff_fe00;
const ZERO: u64 = 1;
type Block = [u8; 4096];

pub struct Disk {
    pub file: File,
    /// For a qcow2 image: where its first table is, and the image under it.
    overlay: Option<(u64, Box<Disk>)>,
    /// How much of it counts. Only an overlay's first table limits how far the stand-in writes past that.
    bytes: u64,
}

/// Reads or writes a disk from its start.
pub struct Stream<'a> {
    disk: &'a Disk,
    pub at: u64,
    pending: Vec<u8>,
}

fn number_at(file: &File, at: u64) -> io::Result<u64> {
    let mut bytes = [0; 8];
    file.read_exact_at(&mut bytes, at).map(|()| u64::from_be_bytes(bytes))
}

impl Disk {
    pub fn open(path: &Path, is_qcow2: bool, is_writable: bool) -> io::Result<Self> {
        let file = File::options().read(true).write(is_writable).open(path)?;
        if !is_qcow2 {
            return Ok(Self { file, overlay: None, bytes: u64::MAX });
        }
        let mut header = vec![0; in_memory(number_at(&file, 8)? + (number_at(&file, 16)? >> 32))];
        file.read_exact_at(&mut header, 0)?;
        let (fields, name) = header.split_at(in_memory(number_at(&file, 8)?));
        let is_over_qcow2 = fields.windows(5).any(|word| word == b"qcow2");
        let under = Self::open(Path::new(&*String::from_utf8_lossy(name)), is_over_qcow2, false)?;
        Ok(Self { overlay: Some((number_at(&file, 40)?, under.into())), bytes: number_at(&file, 24)?, file })
    }

    pub fn stream(&self) -> Stream<'_> {
        Stream { disk: self, at: 0, pending: Vec::new() }
    }

    fn read(&self, block: u64) -> io::Result<Block> {
        let mut bytes = [0; _];
        let Some((first_level, under)) = &self.overlay else {
            return self.file.read_at(&mut bytes, block * CLUSTER).map(|_| bytes);
        };
        let table = number_at(&self.file, first_level + block / 512 * 8)? & OFFSET;
        match if table == 0 { 0 } else { number_at(&self.file, table + block % 512 * 8)? } {
            0 if under.overlay.is_none() && block * CLUSTER >= self.bytes => Ok(bytes),
            0 => under.read(block),
            ZERO => Ok(bytes),
            entry => self.file.read_exact_at(&mut bytes, entry & OFFSET).map(|()| bytes),
        }
    }

    /// It keeps no reference counts, and never frees a cluster.
    fn write(&self, block: u64, bytes: &Block) -> io::Result<()> {
        if self.read(block)? == *bytes {
            return Ok(());
        }
        let Some((first_level, _)) = &self.overlay else {
            return self.file.write_all_at(bytes, block * CLUSTER);
        };
        let append = |entry_at: u64, bytes: &Block| {
            let end = self.file.metadata()?.len().next_multiple_of(CLUSTER);
            self.file
                .write_all_at(bytes, end)
                .and_then(|()| self.file.write_all_at(&end.to_be_bytes(), entry_at))
                .map(|()| end)
        };
        let table = match number_at(&self.file, first_level + block / 512 * 8)? {
            0 => append(first_level + block / 512 * 8, &[0; _])?,
            table => table,
        };
        match number_at(&self.file, table + block % 512 * 8)? {
            _ if *bytes == [0; _] => self.file.write_all_at(&ZERO.to_be_bytes(), table + block % 512 * 8),
            0 | ZERO => append(table + block % 512 * 8, bytes).map(drop),
            cluster => self.file.write_all_at(bytes, cluster),
        }
    }
}

impl Read for Stream<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = (&self.disk.read(self.at / CLUSTER)?[in_memory(self.at % CLUSTER)..]).read(buffer)?;
        self.at += count as u64;
        Ok(count)
    }
}

impl Write for Stream<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.pending.extend_from_slice(bytes);
        for block in self.pending.as_chunks().0 {
            self.disk.write(self.at / CLUSTER, block)?;
            self.at += CLUSTER;
        }
        self.pending.drain(..self.pending.len() - self.pending.len() % size_of::<Block>());
        Ok(bytes.len())
    }

    /// Fills the last block with zeros.
    fn flush(&mut self) -> io::Result<()> {
        self.write_all(&vec![0; self.pending.len().next_multiple_of(size_of::<Block>()) - self.pending.len()])
    }
}
