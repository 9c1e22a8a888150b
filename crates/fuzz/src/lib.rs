//! Damaged copies of well-formed input, for fuzzing the parsers of what a guest or a node can write.
//!
//! The seed is fixed. `PROPTEST_CASES` makes a run longer.

use std::io::Cursor;

use proptest::{
    prelude::*,
    sample::{Index, select},
    test_runner::RngSeed,
};
use tokio::io::AsyncReadExt;

/// What tends to matter to a parser: lengths, separators, signs, extremes and broken UTF-8.
#[rustfmt::skip]
const TOKENS: &[&[u8]] = &[
    b"\0", b"\0\0\0\0", b"\0\0\0\x01", b"\0\x40\0\x01", b"\xff\xff\xff\xff", b"\n", b"\r\n", b" ", b"\t", b"\"", b"\\",
    b"{", b"}", b"[", b"]", b",", b":", b"/", b"@", b"-", b"+", b".", b"0", b"null", b"1e999", b"18446744073709551616",
    b"\\n", b"\\u001b[2J", b"\\ud800", b"\x1b[2J", b"\xc2\x85", b"\xc3", b"\xef\xbb\xbf", b"\xf0\x9f\x92\xa4",
];

#[derive(Clone, Debug)]
enum Edit {
    Flip(u8),
    Insert(Vec<u8>),
    Overwrite(Vec<u8>),
    Remove(usize),
    Repeat { length: usize, times: usize },
    Truncate,
}

pub fn config() -> ProptestConfig {
    ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() }
}

/// One of `samples`, after up to three edits.
pub fn mutated<S: AsRef<[u8]>>(samples: &[S]) -> BoxedStrategy<Vec<u8>> {
    damage(select(samples.iter().map(|sample| sample.as_ref().to_vec()).collect::<Vec<_>>())).boxed()
}

pub fn damage(input: impl Strategy<Value = Vec<u8>>) -> impl Strategy<Value = Vec<u8>> {
    let bytes = || prop_oneof![select(TOKENS).prop_map(Vec::from), prop::collection::vec(any::<u8>(), 1..4)];
    let edit = prop_oneof![
        (0..8u8).prop_map(Edit::Flip),
        bytes().prop_map(Edit::Insert),
        bytes().prop_map(Edit::Overwrite),
        (1..12usize).prop_map(Edit::Remove),
        (1..24usize, prop_oneof![1..3usize, 1..2000usize])
            .prop_map(|(length, times)| Edit::Repeat { length, times }),
        Just(Edit::Truncate),
    ];
    (input, prop::collection::vec((any::<Index>(), edit), 0..4)).prop_map(|(mut input, edits)| {
        for (place, edit) in edits {
            let (before, after) = input.split_at(place.index(input.len() + 1));
            let (new, skipped) = match edit {
                Edit::Flip(bit) => (after.iter().take(1).map(|byte| byte ^ 1 << bit).collect(), 1),
                Edit::Insert(bytes) => (bytes, 0),
                Edit::Overwrite(bytes) => (bytes.clone(), bytes.len()),
                Edit::Remove(length) => (Vec::new(), length),
                Edit::Repeat { length, times } => (after[..length.min(after.len())].repeat(times), 0),
                Edit::Truncate => (Vec::new(), after.len()),
            };
            input = [before, &new, after.get(skipped..).unwrap_or_default()].concat();
        }
        input
    })
}

pub fn run<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(work)
}

/// A peer that says `input` in two pieces, and what it was told.
pub fn peer(input: &[u8], cut: usize) -> tokio::io::Join<impl tokio::io::AsyncRead + Unpin, Vec<u8>> {
    let (first, second) = input.split_at(cut.min(input.len()));
    tokio::io::join(Cursor::new(first).chain(Cursor::new(second)), Vec::new())
}
