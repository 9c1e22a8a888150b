//! The last of a stream of bytes: the newest in RAM, and what came before those on the disk.

use std::{collections::VecDeque, fs::File, io, os::unix::fs::FileExt, path::PathBuf};

use bytes::Bytes;
use torpor_common::in_memory;

/// At least this much is in RAM, so most commands never touch the disk, and a full disk costs only older output.
pub const IN_RAM: u64 = 1 << 20;
const SLOT: u64 = 256 << 10;
const MOST_SLOTS: usize = 256;
/// The guest's own files come first: the spool stops growing when the disk has only this much left.
const LEFT_FREE: u64 = 32 << 20;

pub struct Spool {
    /// Unset, nothing goes to the disk.
    dir: Option<PathBuf>,
    /// It has no name, so nothing is left of it after a crash.
    file: Option<File>,
    /// The offset of the oldest byte that is kept.
    start: u64,
    /// Where each piece is in the file, oldest first.
    slots: VecDeque<u64>,
    newest: VecDeque<u8>,
}

impl Spool {
    pub fn new(dir: Option<PathBuf>) -> Self {
        Self { dir, file: None, start: 0, slots: VecDeque::new(), newest: VecDeque::new() }
    }

    pub fn start(&self) -> u64 {
        self.start
    }

    pub fn end(&self) -> u64 {
        self.start + self.on_disk() + self.newest.len() as u64
    }

    pub fn on_disk(&self) -> u64 {
        self.slots.len() as u64 * SLOT
    }

    /// Whether more can be added without dropping the oldest.
    pub fn can_grow(&self) -> bool {
        self.slots.len() < MOST_SLOTS
            && self
                .dir
                .as_ref()
                .is_some_and(|dir| torpor_common::files::free_space(dir).is_ok_and(|free| free > LEFT_FREE))
    }

    pub fn append(&mut self, bytes: &[u8]) {
        self.newest.extend(bytes);
        while self.newest.len() as u64 >= IN_RAM + SLOT {
            let piece = Vec::from_iter(self.newest.drain(..in_memory(SLOT)));
            if self.spill(&piece).is_err() {
                // What is kept must have no gap.
                self.start += self.on_disk() + SLOT;
                (self.file, self.slots) = (None, VecDeque::new());
            }
        }
    }

    fn spill(&mut self, piece: &[u8]) -> io::Result<()> {
        let slot = if self.can_grow() {
            self.on_disk()
        } else {
            let oldest = self.slots.pop_front().ok_or(io::ErrorKind::StorageFull)?;
            self.start += SLOT;
            oldest
        };
        let dir = self.dir.as_ref().ok_or(io::ErrorKind::StorageFull)?;
        let file = self.file.take().map_or_else(|| tempfile::tempfile_in(dir), Ok)?;
        self.file.insert(file).write_all_at(piece, slot)?;
        self.slots.push_back(slot);
        Ok(())
    }

    /// Gives some of the bytes from `offset` to `end`, which are among those kept.
    pub fn read(&self, offset: u64, end: u64) -> io::Result<Bytes> {
        let (from, length) = (offset - self.start, end - offset);
        let (Some(slot), Some(file)) = (self.slots.get(in_memory(from / SLOT)), &self.file) else {
            let from = in_memory(from - self.on_disk());
            return Ok(self.newest.range(from..from + in_memory(length)).copied().collect());
        };
        let mut bytes = vec![0; in_memory(length.min(SLOT - from % SLOT))];
        file.read_exact_at(&mut bytes, slot + from % SLOT).map(|()| bytes.into())
    }
}
