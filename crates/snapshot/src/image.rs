//! Reading a checkpoint's RAM, disk or root as if it were one plain file. No checksum is verified here.

use std::{collections::HashMap, io, ops::Range, path::Path};

use fs_err::{self as fs, os::unix::fs::FileExt};
use torpor_common::in_memory;
use torpor_system::{ranges::Ranges, sparse};

use super::{
    layer::Content,
    page::{self, BATCH, PAGE, bytes_of, narrow, offset, pages_of},
    stack::Stack,
};

pub struct Image {
    pub length: u64,
    /// With where it has data. Reading a hole would fill the page cache with its zeros.
    base: Option<(fs::File, Ranges)>,
    pub(super) stack: Stack,
    /// Only the layer that was read last is kept open.
    open: Option<(usize, fs::File)>,
    /// The last frame that was unpacked from each packed layer, and its first slot.
    frames: HashMap<usize, (u32, Vec<u8>)>,
}

impl Image {
    /// Zeros, under layers.
    pub(super) fn of(stack: Stack, length: u64) -> Self {
        Self { length, base: None, stack, open: None, frames: HashMap::new() }
    }

    /// A file, under layers.
    pub(super) fn over(base: &Path, stack: Stack) -> io::Result<Self> {
        let file = fs::File::open(base)?;
        let (length, data) = (file.metadata()?.len(), sparse::data_ranges(&file)?);
        Ok(Self { base: Some((file, data)), ..Self::of(stack, length) })
    }

    /// The whole pages outside which it is all zeros.
    pub fn extent(&self) -> Ranges {
        let data = self.stack.pieces.iter().filter(|piece| piece.run.content.is_data());
        let data: Ranges = data.map(|piece| bytes_of(piece.pages())).collect();
        page::aligned(&self.base.iter().fold(data, |data, (_, more)| data.union(more)), self.length)
    }

    /// Past its end there are zeros.
    pub fn read_at(&mut self, start: u64, bytes: &mut [u8]) -> io::Result<()> {
        let end = start.checked_add(bytes.len() as u64).ok_or(io::ErrorKind::InvalidInput)?;
        let part = |range: Range<u64>| in_memory(range.start - start)..in_memory(range.end - start);
        bytes.fill(0);
        if let Some((file, _)) = self.base.as_ref().filter(|(_, data)| data.overlaps(&(start..end))) {
            file.read_exact_at(&mut bytes[part(start..end.min(self.length))], start)?;
        }
        for piece in
            self.stack.within(pages_of(start..end)).filter(|piece| piece.run.content != Content::Base)
        {
            let from = offset(piece.start).max(start);
            let bytes = &mut bytes[part(from..offset(piece.end).min(end))];
            if !piece.run.content.is_data() {
                bytes.fill(0);
                continue;
            }
            let (layer, at) =
                (&self.stack.layers[piece.layer], offset(piece.slot()) + from - offset(piece.start));
            let file = match &mut self.open {
                Some((index, file)) if *index == piece.layer => file,
                other => &other.insert((piece.layer, fs::File::open(&layer.path)?)).1,
            };
            if !layer.is_packed() {
                file.read_exact_at(bytes, at)?;
                continue;
            }
            let first = piece.slot() / narrow(BATCH) * narrow(BATCH);
            let (held, frame) =
                self.frames.entry(piece.layer).or_insert_with(|| (u32::MAX, vec![0; BATCH * PAGE]));
            if *held != first {
                layer.unpack(file, first, frame)?;
                *held = first;
            }
            bytes.copy_from_slice(&frame[in_memory(at - offset(first))..][..bytes.len()]);
        }
        Ok(())
    }

    /// As [`sparse::digest`] would give for a plain file.
    pub fn digest(&mut self) -> io::Result<String> {
        sparse::digest_of(|visit| self.read(&self.extent(), visit))
    }

    /// Hands `visit` each chunk of `ranges`, with its offset.
    pub fn read(
        &mut self,
        ranges: &Ranges,
        mut visit: impl FnMut(&[u8], u64) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut buffer = Vec::new();
        ranges.chunks().try_for_each(|chunk| {
            buffer.resize(in_memory(chunk.end - chunk.start), 0);
            self.read_at(chunk.start, &mut buffer).and_then(|()| visit(&buffer, chunk.start))
        })
    }
}
