//! Reads sandboxes' disk images on the host: to list the files that differ between two, or to give all files of one.
//!
//! No guest takes part, and a guest may have written anything to its disk. What cannot be interpreted for
//! certain is listed as changed or refused, and all work has a limit.

mod attributes;
mod overlay;
mod read;
mod volume;
mod walk;

use std::{io, os::unix::fs::FileExt, panic};

use anyhow::{Context, anyhow};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use overlay::Overlay;
pub use read::{File, Form};

/// The bytes of an ext4 file system, which must not change during a comparison.
pub trait Image: Send + 'static {
    /// Fills all of `bytes`, or fails.
    fn read_at(&mut self, offset: u64, bytes: &mut [u8]) -> io::Result<()>;
}

impl Image for std::fs::File {
    fn read_at(&mut self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.read_exact_at(bytes, offset)
    }
}

/// The two images that make a sandbox's file system.
pub struct Files {
    /// The read-only lower layer.
    pub root: Box<dyn Image>,
    /// The sandbox's own disk, whose `/upper` is laid over the root.
    pub disk: Box<dyn Image>,
}

/// A file or directory that differs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[schema(as = FileChange)]
pub struct Change {
    /// The absolute path. A byte that is not UTF-8 is written as `\xNN`, and a backslash as `\\`.
    pub path: String,
    pub change: Kind,
    /// Whether it is a directory now or, if it was removed, whether it was one.
    pub is_dir: bool,
}

/// How a path differs. It is `changed` if its type, mode, owner, group, contents, link target, device number
/// or extended attributes differ, or if it could not be compared. Times and link counts are ignored, and a
/// directory is not changed by what happens inside it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = ChangeKind)]
pub enum Kind {
    Added,
    Changed,
    Removed,
}

/// Lists what differs, sorted by path. This blocks.
///
/// If both roots hold the same bytes, `have_same_root` skips whatever neither disk has touched. When an
/// image cannot be read, its `io::Error` is in the error's chain.
pub fn compare(before: Files, after: Files, have_same_root: bool) -> anyhow::Result<Vec<Change>> {
    guarded(|| {
        let before = Overlay::open(before).context("cannot read the earlier file system")?;
        let after = Overlay::open(after).context("cannot read the later file system")?;
        walk::changes(&before, &after, have_same_root)
    })
}

/// Gives `visit` every file, and each directory before what it holds. This blocks.
///
/// The paths `from_root` are as the root image has them, whatever the guest has done to them.
pub fn read(
    files: Files,
    from_root: &[&str],
    visit: impl FnMut(File) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    guarded(|| read::each(&Overlay::open(files)?, from_root, visit))
}

/// ext4plus trusts some of what it reads. `volume` checks most of that first, but it cannot reach the count in a
/// directory's hash index.
fn guarded<T>(work: impl FnOnce() -> anyhow::Result<T>) -> anyhow::Result<T> {
    panic::catch_unwind(panic::AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err(anyhow!("a file system is damaged")))
}
