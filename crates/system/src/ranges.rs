//! Sets of byte ranges in a file.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// The most that is read or written at once. Aligned writes of this size get huge folios.
pub const CHUNK: u64 = 2 << 20;

/// Ascending `(start, end)` pairs that neither touch nor overlap, so equal sets compare equal.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ranges(Vec<(u64, u64)>);

impl Ranges {
    pub fn whole(len: u64) -> Self {
        std::iter::once(0..len).collect()
    }

    /// Adds a range that starts at or after the start of the last one.
    pub fn push(&mut self, range: Range<u64>) {
        match self.0.last_mut() {
            _ if range.is_empty() => {}
            Some((_, end)) if *end >= range.start => *end = range.end.max(*end),
            _ => self.0.push((range.start, range.end)),
        }
    }

    pub fn union(&self, other: &Self) -> Self {
        let mut all = [&self.0[..], &other.0].concat();
        all.sort_unstable();
        all.into_iter().map(|(start, end)| start..end).collect()
    }

    /// What is in these and not in `other`.
    pub fn minus(&self, other: &Self) -> Self {
        let mut left = Self::default();
        for &(mut start, end) in &self.0 {
            let holes = other.0[other.0.partition_point(|(_, end)| *end <= start)..].iter();
            for &(from, to) in holes.take_while(|(from, _)| *from < end) {
                left.push(start..from);
                start = to;
            }
            left.push(start..end);
        }
        left
    }

    pub fn iter(&self) -> impl Iterator<Item = Range<u64>> {
        self.0.iter().map(|&(start, end)| start..end)
    }

    pub fn overlaps(&self, range: &Range<u64>) -> bool {
        self.0
            .get(self.0.partition_point(|(_, end)| *end <= range.start))
            .is_some_and(|(start, _)| *start < range.end)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether these are in order and inside a file of `len` bytes, which stored ones may not be.
    pub fn fit(&self, len: u64) -> bool {
        let bounds = self.0.iter().flat_map(|&(start, end)| [start, end]);
        bounds.is_sorted_by(|earlier, later| earlier < later)
            && self.0.last().is_none_or(|(_, end)| *end <= len)
    }

    pub fn bytes(&self) -> u64 {
        self.0.iter().map(|(start, end)| end.saturating_sub(*start)).sum()
    }

    /// The ranges, cut at every multiple of [`CHUNK`].
    pub fn chunks(&self) -> impl Iterator<Item = Range<u64>> {
        self.0.iter().flat_map(|&(start, end)| {
            (start / CHUNK..end.div_ceil(CHUNK))
                .map(move |at| start.max(at * CHUNK)..end.min((at + 1) * CHUNK))
        })
    }
}

impl FromIterator<Range<u64>> for Ranges {
    fn from_iter<I: IntoIterator<Item = Range<u64>>>(ascending: I) -> Self {
        let mut ranges = Self::default();
        ascending.into_iter().for_each(|range| ranges.push(range));
        ranges
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn chunks_cover_exactly_the_pages_pushed(pages in prop::collection::btree_set(0..1500u64, 0..1200)) {
            let ranges: Ranges = pages.iter().map(|page| page << 12..(page + 1) << 12).collect();
            let covered: BTreeSet<_> = ranges.chunks().flat_map(|chunk| chunk.start >> 12..chunk.end >> 12).collect();
            prop_assert!(ranges.fit(1500 << 12));
            prop_assert_eq!(&covered, &pages);
            prop_assert_eq!(ranges.bytes(), (pages.len() as u64) << 12);
            prop_assert!(ranges.chunks().all(|chunk| chunk.start / CHUNK == (chunk.end - 1) / CHUNK));
            prop_assert_eq!(ranges.chunks().collect::<Ranges>(), ranges);
        }

        #[test]
        fn minus_leaves_what_only_the_first_has(sets in prop::array::uniform2(prop::collection::btree_set(0..80u64, 0..70))) {
            let ranges = |set: &BTreeSet<u64>| set.iter().map(|at| *at..at + 1).collect::<Ranges>();
            prop_assert_eq!(ranges(&sets[0]).minus(&ranges(&sets[1])), ranges(&(&sets[0] - &sets[1])));
        }
    }
}
