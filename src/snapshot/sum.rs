//! A checksum of a base, which a pause can keep up to date without reading the rest of it.
//!
//! It is the sum of a hash of each page that is not zeros. It is kept in an extended attribute, with the version
//! that it is of, so it serves every link to the file, and is void once that has been written.

use std::{io, os::unix::fs::MetadataExt, path::Path};

use anyhow::ensure;
use fs_err as fs;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::layer::{self, PAGE, ZEROS};
use crate::host::{sparse, version::Version};

const NAME: &str = "user.torpor.sum";

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Sum(u64);

impl Sum {
    pub fn replace(&mut self, page: u32, old: &[u8], new: &[u8]) {
        let hash = |bytes: &[u8]| if *bytes == ZEROS { 0 } else { xxh3_64_with_seed(bytes, page.into()) };
        self.0 = self.0.wrapping_sub(hash(old)).wrapping_add(hash(new));
    }

    fn compute(base: &Path) -> io::Result<Self> {
        let (file, mut sum, page) = (fs::File::open(base)?, Self::default(), PAGE as u64);
        let data = sparse::data_ranges(&file)?;
        let pages = data.chunks().map(|run| run.start / page * page..run.end.next_multiple_of(page));
        sparse::read(&file, &pages.collect(), |bytes, offset| {
            (layer::page_at(offset)..)
                .zip(bytes.chunks(PAGE))
                .for_each(|(page, new)| sum.replace(page, &ZEROS, new));
            Ok(())
        })?;
        Ok(sum)
    }

    pub fn stored(base: &Path) -> Option<Self> {
        let text = String::from_utf8(xattr::get(base, NAME).ok()??).ok()?;
        let (version, sum) = text.split_once(' ')?;
        (version.parse() == Ok(fs::metadata(base).ok()?.mtime())).then_some(Self(sum.parse().ok()?))
    }

    /// Takes it afresh unless it is `known`. A file system with no such attributes goes without. Nothing is synced.
    pub fn store(known: Option<Self>, base: &Path) -> io::Result<()> {
        if xattr::get(base, NAME).is_ok() {
            let (Self(sum), Version(version)) =
                (known.map_or_else(|| Self::compute(base), Ok)?, Version::settle(base)?);
            let _ = xattr::set(base, NAME, format!("{version} {sum}").as_bytes());
        }
        Ok(())
    }

    pub fn verify(base: &Path) -> anyhow::Result<()> {
        let Some(stored) = Self::stored(base) else { return Ok(()) };
        ensure!(Self::compute(base)? == stored, "its memory is not what was saved there");
        Ok(())
    }
}
