//! The stand-in's guest RAM: a real mapping, so that the memory method is really exercised.

use std::{
    collections::BTreeSet,
    fs::File,
    io,
    ops::Range,
    os::unix::fs::FileExt,
    path::Path,
    sync::{Mutex, MutexGuard},
};

use memmap2::{MmapMut, MmapOptions};
use nix::unistd::{Whence, lseek};
use torpor_common::{in_memory, lock};

pub const PAGE: usize = 4096;

pub struct Ram {
    bytes: Mutex<MmapMut>,
    written: Mutex<BTreeSet<usize>>,
}

impl Ram {
    /// Maps a file, shared or not, or else anonymous memory.
    pub fn map(len: u64, file: Option<(&Path, bool)>) -> io::Result<Self> {
        let mut options = MmapOptions::new();
        options.len(in_memory(len)).no_reserve_swap();
        let bytes = match file {
            None => options.map_anon()?,
            // SAFETY: as with the real VMM, only pages that this process has copied change in the file.
            Some((path, false)) => unsafe { options.map_copy(&File::open(path)?) }?,
            Some((path, true)) => {
                let file = File::options().read(true).write(true).open(path)?;
                // SAFETY: the file is this VM's alone.
                unsafe { options.map_mut(&file) }?
            }
        };
        Ok(Self { bytes: Mutex::new(bytes), written: Mutex::default() })
    }

    pub fn read(&self) -> MutexGuard<'_, impl std::ops::Deref<Target = [u8]> + use<>> {
        lock(&self.bytes)
    }

    /// Lets `change` at a range of RAM, unless that is out of bounds.
    pub fn write<T>(&self, range: Range<usize>, change: impl FnOnce(&mut [u8]) -> T) -> Option<T> {
        let outcome = change(lock(&self.bytes).get_mut(range.clone())?);
        lock(&self.written).extend(range.start / PAGE..range.end.div_ceil(PAGE));
        Some(outcome)
    }

    /// Copies a file's data over RAM and skips its holes, as Cloud Hypervisor does from v52.
    pub fn overlay(&self, path: &Path) -> io::Result<()> {
        let (file, mut at) = (File::open(path)?, 0);
        while let Ok(start) = lseek(&file, at, Whence::SeekData) {
            at = lseek(&file, start, Whence::SeekHole)?;
            let (start, at) = (start.cast_unsigned(), at.cast_unsigned());
            self.write(in_memory(start)..in_memory(at), |bytes| file.read_exact_at(bytes, start))
                .transpose()?;
        }
        Ok(())
    }

    pub fn save(&self, file: &File) -> io::Result<()> {
        file.write_all_at(&self.read(), 0)
    }

    pub fn save_changed(&self, file: &File) -> io::Result<()> {
        let bytes = self.read();
        lock(&self.written)
            .iter()
            .try_for_each(|page| file.write_all_at(&bytes[page * PAGE..][..PAGE], (page * PAGE) as u64))
    }
}
