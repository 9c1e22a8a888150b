//! Layers on top of one another, of which the newest that has a page says what it holds.

use std::{io, ops::Range, path::Path};

use anyhow::ensure;
use fs_err::{self as fs, os::unix::fs::FileExt};
use torpor_system::ranges::Ranges;
use twox_hash::XxHash3_64;

use super::{
    layer::{Content, Layer, Run, altered},
    name::Name,
    page::{BATCH, GLANCE, PAGE, ZEROS, bytes_of, offset},
};

/// The part of a run that no newer layer covers.
#[derive(Clone, Copy, Debug)]
pub struct Piece {
    pub start: u32,
    pub end: u32,
    pub layer: usize,
    pub run: Run,
}

impl Piece {
    pub fn pages(&self) -> Range<u32> {
        self.start..self.end
    }

    /// Of its first page.
    pub fn slot(&self) -> u32 {
        self.run.slot + (self.start - self.run.page)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Stack {
    /// Oldest first.
    pub layers: Vec<Layer>,
    /// In the order of their pages.
    pub pieces: Vec<Piece>,
}

impl Stack {
    pub fn open(dir: &Path, names: &[Name]) -> anyhow::Result<Self> {
        let mut stack = Self::default();
        for name in names {
            stack.push(Layer::open(&name.under(dir), name.sum)?);
        }
        Ok(stack)
    }

    pub fn push(&mut self, layer: Layer) {
        let runs = layer.runs.iter().filter(|run| !matches!(run.content, Content::Index(_)));
        let piece = |run: &Run| Piece {
            start: run.page,
            end: run.page + run.count,
            layer: self.layers.len(),
            run: *run,
        };
        let mut top = Vec::from_iter(runs.map(piece));
        top.sort_by_key(|piece| piece.start);
        let merged = Vec::with_capacity(top.len() + self.pieces.len());
        let mut below = std::mem::replace(&mut self.pieces, merged).into_iter().peekable();
        for piece in top {
            while let Some(lower) = below.peek_mut().filter(|lower| lower.start < piece.end) {
                if lower.start < piece.start {
                    self.pieces.push(Piece { end: lower.end.min(piece.start), ..*lower });
                }
                if lower.end > piece.end {
                    lower.start = piece.end;
                } else {
                    below.next();
                }
            }
            self.pieces.push(piece);
        }
        self.pieces.extend(below);
        self.layers.push(layer);
    }

    /// The pieces that have any of `pages`, cut down to those.
    pub fn within(&self, pages: Range<u32>) -> impl Iterator<Item = Piece> {
        let rest = &self.pieces[self.pieces.partition_point(|piece| piece.end <= pages.start)..];
        let cut = move |piece: &Piece| Piece {
            start: piece.start.max(pages.start),
            end: piece.end.min(pages.end),
            ..*piece
        };
        rest.iter().map(cut).take_while(|piece| piece.start < piece.end)
    }

    pub fn content(&self, page: u32) -> Content {
        self.within(page..page + 1).next().map_or(Content::Base, |piece| piece.run.content)
    }

    /// Where the base does not show through.
    pub fn covered(&self) -> Ranges {
        let pieces = self.pieces.iter().filter(|piece| piece.run.content != Content::Base);
        pieces.map(|piece| bytes_of(piece.pages())).collect()
    }

    /// The pages of data in each layer that still count.
    pub fn live(&self) -> Vec<u64> {
        let mut counts = vec![0; self.layers.len()];
        for piece in self.pieces.iter().filter(|piece| piece.run.content.is_data()) {
            counts[piece.layer] += u64::from(piece.end - piece.start);
        }
        counts
    }

    /// The pieces of the layers that are `wanted` which hide the base, in the order that [`Self::read`] needs.
    pub fn in_file_order(&self, wanted: impl Fn(usize) -> bool) -> Vec<Piece> {
        let pieces =
            self.pieces.iter().filter(|piece| wanted(piece.layer) && piece.run.content != Content::Base);
        let mut pieces = Vec::from_iter(pieces.copied());
        pieces.sort_unstable_by_key(|piece| {
            (piece.layer, !piece.run.content.is_data(), piece.run.slot, piece.start)
        });
        pieces
    }

    /// Hands `visit` the pages of `pieces`, a batch at a time, once each run matches its hash.
    pub fn read(
        &self,
        pieces: &[Piece],
        mut visit: impl FnMut(&[(u32, &[u8])]) -> io::Result<()>,
    ) -> anyhow::Result<()> {
        let mut buffer = Vec::new();
        for pieces in pieces.chunk_by(|one, next| one.layer == next.layer) {
            let layer = &self.layers[pieces[0].layer];
            let (data, zeros) = pieces.split_at(pieces.partition_point(|piece| piece.run.content.is_data()));
            let file = fs::File::open(&layer.path)?;
            let span = if layer.is_packed() { BATCH } else { GLANCE };
            let frame = |piece: &Piece| piece.run.slot as usize / span;
            for batch in data.chunk_by(|one, next| frame(one) == frame(next)) {
                let (first, last) = (batch[0].run, batch[batch.len() - 1].run);
                let at = |slot: u32| (slot as usize - frame(&batch[0]) * span) * PAGE;
                buffer.resize(buffer.len().max(span * PAGE).max(at(last.slot + last.count)), 0);
                if layer.is_packed() {
                    layer.unpack(&file, first.slot, &mut buffer)?;
                } else {
                    file.read_exact_at(
                        &mut buffer[at(first.slot)..at(last.slot + last.count)],
                        offset(first.slot),
                    )?;
                }
                let mut pages = Vec::with_capacity(span);
                for piece @ Piece { run, .. } in batch {
                    let hash = XxHash3_64::oneshot(&buffer[at(run.slot)..at(run.slot + run.count)]);
                    ensure!(run.content == Content::Data(hash), altered(&layer.path));
                    pages.extend(piece.pages().zip(buffer[at(piece.slot())..].chunks(PAGE)));
                }
                visit(&pages)?;
            }
            let mut zeros = zeros.iter().flat_map(Piece::pages).map(|page| (page, &ZEROS[..])).peekable();
            while zeros.peek().is_some() {
                visit(&Vec::from_iter(zeros.by_ref().take(BATCH)))?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn each_page_comes_from_the_newest_layer_that_has_it(
            layers in prop::collection::vec(prop::collection::vec((0..9u32, 1..20u32), 0..8), 0..6),
        ) {
            let (mut stack, mut model) = (Stack::default(), [None; 250]);
            for (index, gaps_and_counts) in layers.into_iter().enumerate() {
                let (mut layer, mut page) = (Layer::default(), 0);
                for (gap, count) in gaps_and_counts {
                    page += gap + count;
                    layer.runs.insert(0, Run { page: page - count, count, content: Content::Data(0), slot: page });
                    (page - count..page).for_each(|at| model[at as usize] = Some((index, at + count)));
                }
                stack.push(layer);
            }
            for (page, expected) in (0..).zip(model) {
                let found = Vec::from_iter(stack.within(page..page + 1).map(|piece| (piece.layer, piece.slot())));
                prop_assert_eq!(found, Vec::from_iter(expected));
            }
        }
    }
}
