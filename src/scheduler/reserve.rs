//! Keeping guests' own writes out of the disk space that is held for pauses.
//!
//! Disks are sparse, so running guests may together be able to write more than the host has. While that is so,
//! the space for their pauses is allocated to one file, where nothing else can take it, and each pause has its
//! part given back just before it writes. Guests are stopped while a little is still free beside that file.

use std::{
    collections::BTreeMap,
    io,
    os::unix::fs::MetadataExt,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::Duration,
};

use fs_err as fs;
use nix::fcntl::{FallocateFlags, fallocate};
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;
use torpor_common::{
    files::{self, free_space},
    lock,
};
use torpor_system::size::Size;

use super::Gauge;

/// In the state directory.
pub const RESERVE_FILE: &str = "reserve";
/// Nothing signals that a disk is filling. It is looked at often enough for writers this fast, in bytes a second.
const FASTEST: f64 = 8e9;
const LOOK: (Duration, Duration) = (Duration::from_millis(2), Duration::from_millis(100));

pub struct Reserve {
    state_dir: PathBuf,
    /// The setting `disk_reserve`. No operation may take this, and guests may take half of it.
    margin: u64,
    stopping: CancellationToken,
    book: Mutex<Book>,
    has_shares: Notify,
    is_short: watch::Sender<bool>,
}

#[derive(Default)]
struct Book {
    count: u64,
    shares: BTreeMap<u64, Vm>,
    /// The size of the file.
    allocated: u64,
}

struct Vm {
    /// Says what its next pause may write.
    gauge: Option<Arc<Gauge>>,
    /// The size of its whole disk, in bytes.
    disk: u64,
    kept: Kept,
}

/// How much of the space for a VM's pause is in the file.
#[derive(Clone, Copy, PartialEq)]
enum Kept {
    All,
    AllButItsFiles,
    Nothing,
}

/// One VM's place in the reserve, until it is dropped.
pub struct Share {
    reserve: Arc<Reserve>,
    key: u64,
}

impl Vm {
    /// For its RAM, and for the files that its guest has yet to write out.
    fn pause_bytes(&self) -> (u64, u64) {
        self.gauge.as_ref().map_or((0, 0), |gauge| gauge.pause_bytes())
    }

    fn kept_bytes(&self) -> u64 {
        let (ram, files) = self.pause_bytes();
        match self.kept {
            Kept::All => ram,
            Kept::AllButItsFiles => ram.saturating_sub(files),
            Kept::Nothing => 0,
        }
    }
}

impl Book {
    fn sum(&self, part: fn(&Vm) -> u64) -> u64 {
        self.shares.values().map(part).sum()
    }
}

impl Reserve {
    pub(super) fn open(state_dir: PathBuf, margin: Size, stopping: CancellationToken) -> Arc<Self> {
        let allocated = fs::metadata(state_dir.join(RESERVE_FILE)).map_or(0, |found| found.blocks() * 512);
        let (book, is_short) = (Book { allocated, ..Book::default() }.into(), watch::Sender::new(false));
        Arc::new(Self { state_dir, margin: margin.0, stopping, book, has_shares: Notify::new(), is_short })
    }

    /// Starts watching the disk. Call it once every VM that is running already has its share.
    pub fn watch(self: &Arc<Self>) {
        let reserve = self.clone();
        self.adjust(&mut lock(&self.book), true);
        tokio::spawn(self.stopping.clone().run_until_cancelled_owned(async move {
            loop {
                if lock(&reserve.book).shares.is_empty() {
                    reserve.has_shares.notified().await;
                }
                let spare = reserve.adjust(&mut lock(&reserve.book), true);
                let time =
                    if reserve.is_short() { LOOK.1 } else { Duration::from_secs_f64(spare as f64 / FASTEST) };
                tokio::time::sleep(time.clamp(LOOK.0, LOOK.1)).await;
            }
        }));
    }

    /// The free space, with what is in the file.
    pub(super) fn total(&self) -> u64 {
        let book = lock(&self.book);
        self.free().saturating_add(book.allocated)
    }

    /// An operation on a directory that cannot be looked at says so better.
    fn free(&self) -> u64 {
        free_space(&self.state_dir).unwrap_or(u64::MAX)
    }

    /// Enters a VM, whether or not it fits. Its guest must not have run yet. One with no gauge is never paused.
    pub fn enter(self: &Arc<Self>, gauge: Option<Arc<Gauge>>, disk: u64) -> Share {
        let mut book = lock(&self.book);
        book.count += 1;
        let key = book.count;
        book.shares.insert(key, Vm { gauge, disk, kept: Kept::All });
        self.adjust(&mut book, false);
        self.has_shares.notify_one();
        Share { reserve: self.clone(), key }
    }

    /// Whether guests that can write must be stopped.
    pub fn is_short(&self) -> bool {
        *self.is_short.borrow()
    }

    pub async fn until_short(&self, is_short: bool) {
        let _ = self.is_short.subscribe().wait_for(|now| *now == is_short).await;
    }

    /// For a guest that must run for a moment in spite of a shortage. Completes once its next write may fail.
    pub async fn until_exhausted(&self) {
        loop {
            self.until_short(true).await;
            if self.free() < self.margin / 8 {
                return;
            }
            tokio::time::sleep(LOOK.0).await;
        }
    }

    /// Resizes the file, and says whether there is a shortage. Gives the bytes that are left before there is one.
    fn adjust(&self, book: &mut Book, may_shrink: bool) -> u64 {
        let total = self.free().saturating_add(book.allocated);
        let (pauses, cushion) =
            (book.sum(|vm| vm.pause_bytes().0), book.sum(|vm| vm.pause_bytes().1) + self.margin / 2);
        let disks = book.sum(|vm| vm.disk);
        let is_at_risk = disks > 0 && total < pauses + disks;
        let wanted = if is_at_risk { book.sum(Vm::kept_bytes) } else { 0 };
        // Growing it must not be what fills the disk.
        let size = if wanted > book.allocated { wanted.min(total.saturating_sub(cushion)) } else { wanted };
        if size >= book.allocated + Size::mib(1).0 || may_shrink && wanted < book.allocated {
            // A file system that cannot allocate ahead goes without.
            let _ = tokio::task::block_in_place(|| self.resize(size, book.allocated));
            let found = fs::metadata(self.state_dir.join(RESERVE_FILE));
            book.allocated = found.map_or(0, |found| found.len().min(found.blocks() * 512));
        }
        // Guests go on only once there is some room to use.
        let least = pauses + cushion + if self.is_short() { self.margin / 4 } else { 0 };
        let is_short = total < least;
        if self.is_short.send_if_modified(|was| std::mem::replace(was, is_short) != is_short) && disks > 0 {
            match is_short {
                true => tracing::warn!("the disk is nearly full, so guests are stopped until there is room"),
                false => tracing::info!("the disk has room again, so guests go on"),
            }
        }
        total.saturating_sub(least)
    }

    fn resize(&self, size: u64, old: u64) -> io::Result<()> {
        let path = self.state_dir.join(RESERVE_FILE);
        if size == 0 {
            return files::remove(&path);
        }
        let file = fs::File::options().write(true).create(true).truncate(false).open(&path)?;
        if size < old {
            return file.set_len(size);
        }
        Ok(fallocate(&file, FallocateFlags::empty(), 0, size.cast_signed())?)
    }
}

impl Share {
    /// Has all of its pause's space kept in the file, as at first.
    pub fn keep(&self) {
        self.keep_only(|_| Kept::All);
    }

    /// If another program has filled the disk, frees enough for its guest to write out its files.
    pub fn allow_flush(&self) {
        let free = self.reserve.free();
        self.keep_only(|vm| if free < vm.pause_bytes().1 { Kept::AllButItsFiles } else { Kept::All });
    }

    /// Frees its pause's space, for that pause.
    pub fn spend(&self) {
        self.keep_only(|_| Kept::Nothing);
    }

    fn keep_only(&self, kept: impl Fn(&Vm) -> Kept) {
        let mut book = lock(&self.reserve.book);
        if let Some(vm) = book.shares.get_mut(&self.key) {
            vm.kept = kept(vm);
        }
        self.reserve.adjust(&mut book, true);
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let mut book = lock(&self.reserve.book);
        // A daemon that stops leaves its VMs running, and the file with them.
        let is_spent = book.shares.get(&self.key).is_some_and(|vm| vm.kept_bytes() == 0);
        if is_spent || !self.reserve.stopping.is_cancelled() {
            book.shares.remove(&self.key);
            self.reserve.adjust(&mut book, true);
        }
    }
}
