//! What files take up on disk, given holes, hard links and reflinks.

use std::{
    collections::{HashMap, HashSet, hash_map::Entry},
    ffi::{CStr, OsStr},
    fs::File,
    io,
    ops::Range,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd},
        unix::ffi::OsStrExt,
    },
    path::{Path, PathBuf},
};

use nix::{
    dir::{Dir, OwningIter},
    errno::Errno,
    fcntl::{AT_FDCWD, AtFlags, OFlag, openat},
    sys::stat::{FileStat, Mode, fstat, fstatat, lstat},
};
use serde::Serialize;

use super::extents;

const OPEN: OFlag = OFlag::O_NOFOLLOW.union(OFlag::O_NONBLOCK).union(OFlag::O_NOCTTY).union(OFlag::O_CLOEXEC);

/// Regular files only, each once however many names it has.
#[derive(Clone, Debug, Serialize)]
pub struct DiskUsage {
    pub apparent_bytes: u64,
    /// As `du` gives it: a reflinked extent counts in every file that has it.
    pub allocated_bytes: u64,
    /// Held by one of these files alone, so certain to be freed by deleting them.
    pub exclusive_bytes: Option<u64>,
    /// Reflinked, or hard-linked from elsewhere, each byte once. With `exclusive_bytes`, the space in use.
    pub shared_bytes: Option<u64>,
    pub files: u64,
    /// Why those two are null.
    pub reason: Option<String>,
}

/// What a tree takes up, directories included. Where extents cannot be mapped, none counts as shared.
#[derive(Clone, Copy, Debug)]
pub struct Space {
    /// What deleting it would free.
    pub exclusive_bytes: u64,
    /// With what it shares, each byte once.
    pub total_bytes: u64,
}

impl Space {
    /// A tree that has gone takes none.
    pub fn under(path: &Path) -> Self {
        Self::under_except(path, Path::new(""))
    }

    /// The same, without the directory `left_out`.
    pub fn under_except(path: &Path, left_out: &Path) -> Self {
        let mut tally = Tally::default();
        tally.directories.extend(lstat(left_out).map(|found| (found.st_dev, found.st_ino)));
        let _ = tally.add(path);
        let (exclusive, shared) = tally.split();
        Self {
            exclusive_bytes: exclusive + tally.in_directories,
            total_bytes: exclusive + shared + tally.in_directories,
        }
    }
}

/// A device and a number on it.
type Inode = (u64, u64);

/// Adds up files and trees. It opens each name relative to its directory and follows no symlink,
/// so a tree that changes meanwhile cannot lead it elsewhere.
#[derive(Default)]
pub struct Tally {
    apparent: u64,
    allocated: u64,
    files: u64,
    /// Allocated bytes that are in no reflinked extent.
    unreflinked: u64,
    reflinked: HashMap<u64, Vec<Range<u64>>>,
    /// For each file with several names: how many are yet to be seen, and its part of `unreflinked`.
    linked: HashMap<Inode, (u64, u64)>,
    directories: HashSet<Inode>,
    in_directories: u64,
    has_reflinks: HashMap<u64, bool>,
    reason: Option<String>,
    /// What could not be read, and is missing from the figures.
    pub skipped: Vec<String>,
}

impl Tally {
    /// Does not look for reflinks, which takes opening every file.
    pub fn without_extents() -> Self {
        Self { reason: Some("extents were not asked for".into()), ..Self::default() }
    }

    /// Fails only if `path` itself cannot be found. What vanishes under it is left out.
    pub fn add(&mut self, path: &Path) -> io::Result<()> {
        lstat(path)?;
        let name = std::ffi::CString::new(path.as_os_str().as_bytes())?;
        let mut open = Vec::from_iter(self.visit(AT_FDCWD, Path::new(""), &name));
        while let Some((dir, path)) = open.last_mut() {
            match dir.next() {
                Some(Ok(entry)) if matches!(entry.file_name().to_bytes(), b"." | b"..") => {}
                Some(Ok(entry)) => {
                    // SAFETY: `dir` stays open until it is popped.
                    let parent = unsafe { BorrowedFd::borrow_raw(dir.as_raw_fd()) };
                    let below = self.visit(parent, path, entry.file_name());
                    open.extend(below);
                }
                Some(Err(error)) => self.skip(path, error),
                None => drop(open.pop()),
            }
        }
        Ok(())
    }

    /// The exclusive bytes, and the shared.
    fn split(&mut self) -> (u64, u64) {
        let named_elsewhere = self.linked.values().filter(|(unseen, _)| *unseen > 0);
        let named_elsewhere: u64 = named_elsewhere.map(|(_, bytes)| bytes).sum();
        let reflinked: u64 = self.reflinked.values_mut().map(|extents| covered(extents)).sum();
        (self.unreflinked - named_elsewhere, reflinked + named_elsewhere)
    }

    pub fn usage(&mut self) -> DiskUsage {
        let (exclusive, shared) = self.split();
        let if_known = |bytes| self.reason.is_none().then_some(bytes);
        DiskUsage {
            apparent_bytes: self.apparent,
            allocated_bytes: self.allocated,
            exclusive_bytes: if_known(exclusive),
            shared_bytes: if_known(shared),
            files: self.files,
            reason: self.reason.clone(),
        }
    }

    /// Counts a file, or opens a directory.
    fn visit(&mut self, parent: BorrowedFd, above: &Path, name: &CStr) -> Option<(OwningIter, PathBuf)> {
        let path = || above.join(OsStr::from_bytes(name.to_bytes()));
        let visited = fstatat(parent, name, AtFlags::AT_SYMLINK_NOFOLLOW).and_then(|found| {
            match found.st_mode & libc::S_IFMT {
                libc::S_IFREG => self.count(parent, name, found, path),
                // A bind mount can show a directory twice.
                libc::S_IFDIR if self.directories.insert((found.st_dev, found.st_ino)) => {
                    self.in_directories += found.st_blocks.cast_unsigned() * 512;
                    let dir = openat(parent, name, OPEN | OFlag::O_DIRECTORY, Mode::empty())?;
                    return Ok(Some((Dir::from_fd(dir)?.into_iter(), path())));
                }
                _ => {}
            }
            Ok(None)
        });
        visited.inspect_err(|error| self.skip(&path(), *error)).ok()?
    }

    fn skip(&mut self, path: &Path, error: Errno) {
        if !has_vanished(error) {
            self.skipped.push(format!("cannot read {}: {}", path.display(), io::Error::from(error)));
        }
    }

    fn count(&mut self, parent: BorrowedFd, name: &CStr, mut found: FileStat, path: impl Fn() -> PathBuf) {
        #[allow(clippy::useless_conversion, reason = "it is 32 bits on aarch64")]
        let (inode, names) = ((found.st_dev, found.st_ino), u64::from(found.st_nlink));
        if names > 1
            && let Some((unseen, _)) = self.linked.get_mut(&inode)
        {
            *unseen = unseen.saturating_sub(1);
            return;
        }
        let mut shared = 0;
        if self.reason.is_none()
            && found.st_blocks > 0
            && self.has_reflinks.get(&found.st_dev) != Some(&false)
        {
            match self.note_reflinks(parent, name, &mut found) {
                Ok(bytes) => shared = bytes,
                Err(error) if error.raw_os_error().map(Errno::from_raw).is_some_and(has_vanished) => return,
                Err(error) => {
                    self.reason = Some(format!("cannot map the extents of {}: {error}", path().display()))
                }
            }
        }
        let allocated = found.st_blocks.cast_unsigned() * 512;
        self.files += 1;
        self.apparent = self.apparent.saturating_add(found.st_size.cast_unsigned());
        self.allocated += allocated;
        self.unreflinked += allocated.saturating_sub(shared);
        if names > 1 {
            self.linked.insert(inode, (names - 1, allocated.saturating_sub(shared)));
        }
    }

    /// Gives the file's reflinked bytes. Mapping them may write the file back, so `found` is read again.
    fn note_reflinks(&mut self, parent: BorrowedFd, name: &CStr, found: &mut FileStat) -> io::Result<u64> {
        if let Entry::Vacant(unknown) = self.has_reflinks.entry(found.st_dev) {
            let pinned = openat(parent, name, OPEN | OFlag::O_PATH, Mode::empty())?;
            if !*unknown.insert(extents::can_be_shared(pinned)?) {
                return Ok(0);
            }
        }
        let file = File::from(openat(parent, name, OPEN, Mode::empty())?);
        let shared =
            extents::shared(&file)?.ok_or_else(|| io::Error::other("its file system has no FIEMAP"))?;
        *found = fstat(file.as_fd())?;
        let bytes = shared.iter().map(|extent| extent.end - extent.start).sum();
        self.reflinked.entry(found.st_dev).or_default().extend(shared);
        Ok(bytes)
    }
}

/// The name is gone, or now stands for something of another type.
fn has_vanished(error: Errno) -> bool {
    [Errno::ENOENT, Errno::ENOTDIR, Errno::ELOOP, Errno::ESTALE].contains(&error)
}

/// The bytes that are in any of the ranges.
fn covered(ranges: &mut [Range<u64>]) -> u64 {
    ranges.sort_unstable_by_key(|range| range.start);
    let add = |(sum, reached): (u64, u64), range: &Range<u64>| {
        (sum + range.end.saturating_sub(range.start.max(reached)), reached.max(range.end))
    };
    ranges.iter().fold((0, 0), add).0
}
