//! The layers over one base, of which the newest that has a page says what it holds.

use std::{collections::HashMap, io, ops::RangeInclusive, path::PathBuf};

use anyhow::Context;
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use tokio_util::sync::CancellationToken;
use torpor_system::{error::Code, fault, ranges::Ranges};
use torpor_vmm::GuestMemory;

use super::layer::{self, BATCH, Content, Layer, PAGE, ZEROS, as_damage};

/// Past this many layers, small ones are folded into the next. A page is rewritten only into a layer of
/// twice the size, so that is cheap.
const MANY: usize = 12;
const MOST: usize = 32;
/// In pages. Less than this is never worth freeing.
const TRIFLE: usize = 256;

#[derive(Debug, Default)]
pub struct Stack {
    /// Oldest first.
    pub layers: Vec<Layer>,
    /// For each page, its layer and content.
    top: HashMap<u32, (usize, Content)>,
}

impl Stack {
    pub fn open(paths: impl IntoIterator<Item = PathBuf>) -> anyhow::Result<Self> {
        Ok(Self::of(paths.into_iter().map(|path| Layer::open(&path)).collect::<anyhow::Result<_>>()?))
    }

    pub fn of(layers: Vec<Layer>) -> Self {
        let mut top = HashMap::with_capacity(layers.iter().map(|layer| layer.pages.len()).sum());
        for (index, layer) in layers.iter().enumerate() {
            top.extend(layer.pages.iter().map(|(page, content)| (*page, (index, *content))));
        }
        Self { layers, top }
    }

    pub fn content(&self, page: u32) -> Content {
        self.top.get(&page).map_or(Content::Base, |(_, content)| *content)
    }

    /// The entries of one layer that no newer one covers.
    pub fn live(&self, index: usize) -> impl Iterator<Item = (u32, Content)> {
        self.layers[index].pages.iter().copied().filter(move |(page, _)| self.top[page].0 == index)
    }

    /// The pages that differ from the base, in no order.
    pub fn pages(&self) -> impl Iterator<Item = u32> {
        self.top.iter().filter(|(_, (_, content))| *content != Content::Base).map(|(page, _)| *page)
    }

    pub fn ranges(&self) -> Ranges {
        let pages = self.sorted_pages().into_iter();
        pages.map(|page| layer::offset(page)..layer::offset(page) + PAGE as u64).collect()
    }

    fn sorted_pages(&self) -> Vec<u32> {
        let mut pages = Vec::from_iter(self.pages());
        pages.sort_unstable();
        pages
    }

    /// Hands `visit` what one layer lays over the base.
    pub fn read_layer(
        &self,
        index: usize,
        visit: &mut impl FnMut(&[(u32, &[u8])]) -> io::Result<()>,
    ) -> anyhow::Result<()> {
        self.read_within(index, &(0..=u32::MAX), visit)
    }

    fn read_within(
        &self,
        index: usize,
        span: &RangeInclusive<u32>,
        visit: &mut impl FnMut(&[(u32, &[u8])]) -> io::Result<()>,
    ) -> anyhow::Result<()> {
        let (layer, wanted) =
            (&self.layers[index], |page| span.contains(&page) && self.top[&page].0 == index);
        layer.read(wanted, visit)?;
        let zeros = layer.pages.iter().filter(|(page, content)| *content == Content::Zeros && wanted(*page));
        Ok(Vec::from_iter(zeros.map(|(page, _)| (*page, &ZEROS[..]))).chunks(BATCH).try_for_each(visit)?)
    }

    pub fn read(&self, mut visit: impl FnMut(&[(u32, &[u8])]) -> io::Result<()>) -> anyhow::Result<()> {
        (0..self.layers.len()).try_for_each(|index| self.read_layer(index, &mut visit))
    }

    /// Writes it all into a VMM that has mapped the base.
    pub fn lay(&self, memory: &GuestMemory) -> anyhow::Result<()> {
        // From a cold cache, the layers are then read side by side.
        for file in self.layers.iter().filter_map(|layer| std::fs::File::open(&layer.path).ok()) {
            let _ = posix_fadvise(file, 0, 0, PosixFadviseAdvice::POSIX_FADV_WILLNEED);
        }
        let lay = |pages: &[u32]| {
            let (Some(first), Some(last)) = (pages.first(), pages.last()) else { return Ok(()) };
            // A VMM that has ended says nothing about the layers.
            let mut written = Ok(());
            let mut write = |pages: &[(u32, &[u8])]| {
                if written.is_ok() {
                    written =
                        memory.write_parts(pages.iter().map(|(page, bytes)| (layer::offset(*page), *bytes)));
                }
                Ok(())
            };
            (0..self.layers.len())
                .try_for_each(|index| self.read_within(index, &(*first..=*last), &mut write))
                .map_err(as_damage)?;
            written.context(Code::VmmFailed.with("cannot write into guest RAM"))
        };
        layer::in_halves(&self.sorted_pages(), lay)?.into_iter().collect()
    }

    /// Frees the pages that are covered, in layers that nothing else uses, if there are enough of them. Says
    /// whether it did. No layer may be removed afterwards, but by one that takes in all that is live in it.
    pub fn trim(&self, stop: &CancellationToken) -> io::Result<bool> {
        let tallies = self.tallies(&[]);
        let own = Vec::from_iter((0..tallies.len()).filter(|index| tallies[*index].is_own()));
        let sum = |count: fn(&Tally) -> usize| own.iter().map(|index| count(&tallies[*index])).sum::<usize>();
        if sum(|layer| layer.dead) <= TRIFLE.max(sum(|layer| layer.live) / 5) {
            return Ok(false);
        }
        fault::step("trim.begun")?;
        for index in own.into_iter().take_while(|_| !stop.is_cancelled()) {
            self.layers[index].punch(|page| self.top[&page].0 == index, stop)?;
        }
        Ok(true)
    }

    /// The layers that a new one is to replace, by taking in what is live in them. `new` are its own pages.
    pub fn spent(&self, new: &[(u32, Content)]) -> Vec<usize> {
        choose(&self.tallies(new), new.iter().map(|(_, content)| is_data(content)).sum())
    }

    fn tallies(&self, new: &[(u32, Content)]) -> Vec<Tally> {
        let mut counts = vec![(0usize, 0usize); self.layers.len()];
        for (index, content) in self.top.values() {
            counts[*index] = (counts[*index].0 + 1, counts[*index].1 + is_data(content));
        }
        for (index, content) in new.iter().filter_map(|(page, _)| self.top.get(page)) {
            counts[*index] = (counts[*index].0 - 1, counts[*index].1 - is_data(content));
        }
        let tally = |(layer, (entries, live)): (&Layer, (usize, usize))| Tally {
            entries,
            live,
            dead: layer.allocated.saturating_sub(live),
            is_shared: layer.is_shared,
            is_packed: layer.is_packed(),
        };
        self.layers.iter().zip(counts).map(tally).collect()
    }
}

fn is_data(content: &Content) -> usize {
    matches!(content, Content::Data(_)).into()
}

/// One layer's entries that are live, and its pages of data that are and are not.
#[derive(Clone, Copy, Debug)]
struct Tally {
    entries: usize,
    live: usize,
    dead: usize,
    is_shared: bool,
    is_packed: bool,
}

impl Tally {
    /// To rewrite a shared layer would only make a second copy, and a packed one would grow.
    fn is_own(&self) -> bool {
        !self.is_shared && !self.is_packed
    }
}

/// Picks the layers that have next to nothing left, and enough small ones to keep the rest few.
fn choose(layers: &[Tally], new: usize) -> Vec<usize> {
    let is_spent = |layer: &Tally| layer.entries == 0 || layer.is_own() && layer.live * 8 < layer.dead;
    let (mut spent, mut kept): (Vec<_>, Vec<_>) =
        (0..layers.len()).partition(|index| is_spent(&layers[*index]));
    let (mut size, is_crowded) =
        (new + spent.iter().map(|index| layers[*index].live).sum::<usize>(), kept.len() >= MANY);
    kept.sort_by_key(|index| std::cmp::Reverse((!layers[*index].is_own(), layers[*index].live)));
    while let Some(smallest) = kept.last().map(|index| layers[*index])
        && (kept.len() >= MOST || is_crowded && smallest.is_own() && smallest.live <= size)
    {
        size += smallest.live;
        spent.extend(kept.pop());
    }
    spent
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each step rewrites `hot` pages of the last step's, and adds `fresh` ones. Gives the pages written in all.
    fn simulate(steps: usize, hot: usize, fresh: usize) -> usize {
        let (mut layers, mut written) = (Vec::<Tally>::new(), 0);
        for _ in 0..steps {
            if let Some(last) = layers.last_mut() {
                (last.entries, last.live, last.dead) = (last.entries - hot, last.live - hot, last.dead + hot);
            }
            let mut spent = choose(&layers, hot + fresh);
            spent.sort_unstable();
            let live =
                hot + fresh + spent.iter().rev().map(|index| layers.remove(*index).live).sum::<usize>();
            layers.push(Tally { entries: live, live, dead: 0, is_shared: false, is_packed: false });
            written += live;
            assert!(layers.len() <= MOST);
        }
        written
    }

    #[test]
    fn layers_stay_few_and_little_is_rewritten_over_a_thousand_steps() {
        for (hot, fresh, most) in [(500, 0, 1), (500, 5, 2), (500, 100, 2), (0, 20, 6)] {
            let written = simulate(1000, hot, fresh);
            assert!(written <= most * 1000 * (hot + fresh), "{hot} and {fresh}: {written}");
        }
    }
}
