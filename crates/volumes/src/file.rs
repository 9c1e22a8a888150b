//! One file in a mount. It is held by a descriptor that opens nothing, so a device or a FIFO is harmless, and a link is
//! not followed.

use std::{
    io,
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::fs::FileExt,
    },
    path::Path,
};

use rustix::{
    fs::{self, AtFlags, CWD, Gid, Mode, OFlags, StatxFlags, Timespec, Timestamps, Uid},
    io::Errno,
};
use torpor_protocol::mounts::{Attributes, Changes, LARGEST_PIECE, Time};

const SET_ID: u32 = libc::S_ISUID | libc::S_ISGID;

pub struct File {
    pub fd: OwnedFd,
    /// As they were when it was found.
    pub attributes: Attributes,
}

/// Of the entry `name` of a directory, or of `at` itself if that is empty.
pub fn describe(at: impl AsFd, name: impl rustix::path::Arg) -> io::Result<Attributes> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW;
    let found = fs::statx(at, name, flags, StatxFlags::BASIC_STATS | StatxFlags::BTIME)?;
    let (time, mode) = (|time: fs::StatxTimestamp| (time.tv_sec, time.tv_nsec), u32::from(found.stx_mode));
    // A file system gives a deleted file's inode to the next that it makes.
    let (seconds, nanos) = time(found.stx_btime);
    let identity = [found.stx_ino, seconds.cast_unsigned(), nanos.into(), (mode & libc::S_IFMT).into()];
    Ok(Attributes {
        // Some programs keep an inode's number in a signed integer.
        id: (twox_hash::XxHash3_64::oneshot(identity.map(u64::to_le_bytes).as_flattened()) >> 1).max(2),
        mode,
        links: found.stx_nlink,
        uid: found.stx_uid,
        gid: found.stx_gid,
        size: found.stx_size,
        blocks: found.stx_blocks,
        accessed: time(found.stx_atime),
        modified: time(found.stx_mtime),
        changed: time(found.stx_ctime),
    })
}

/// Refuses what would be more than one step down from a directory.
pub fn one_name(name: &Path) -> io::Result<&Path> {
    if name.file_name() == Some(name.as_os_str()) { Ok(name) } else { Err(Errno::INVAL.into()) }
}

impl File {
    pub fn of(fd: OwnedFd) -> io::Result<Self> {
        Ok(Self { attributes: describe(&fd, "")?, fd })
    }

    pub fn in_dir(dir: impl AsFd, name: &Path) -> io::Result<Self> {
        Self::of(fs::openat(
            dir,
            one_name(name)?,
            OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC,
            Mode::empty(),
        )?)
    }

    pub fn is(&self, kind: u32) -> bool {
        self.attributes.mode & libc::S_IFMT == kind
    }

    /// For the calls that take no such descriptor.
    fn path(&self) -> String {
        format!("/proc/self/fd/{}", self.fd.as_raw_fd())
    }

    /// Only a regular file or a directory is opened, and no lease on it is waited for.
    pub fn open(&self, flags: OFlags) -> io::Result<std::fs::File> {
        if !self.is(libc::S_IFREG) && !self.is(libc::S_IFDIR) {
            return Err(Errno::INVAL.into());
        }
        Ok(fs::open(self.path(), flags | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?.into())
    }

    /// The kernel would let the daemon change a setuid program and leave it so.
    fn open_to_write(&self, flags: OFlags) -> io::Result<std::fs::File> {
        let file = self.open(flags | OFlags::WRONLY)?;
        if self.attributes.mode & SET_ID != 0 {
            fs::fchmod(&file, Mode::from_raw_mode(self.attributes.mode & !SET_ID))?;
        }
        Ok(file)
    }

    /// Gives less only at the end of the file.
    pub fn read(&self, offset: u64, size: u32) -> io::Result<Vec<u8>> {
        use io::{Read, Seek};
        let (mut file, size) = (self.open(OFlags::RDONLY)?, size.min(LARGEST_PIECE));
        let mut data = Vec::with_capacity(size as usize);
        file.seek(io::SeekFrom::Start(offset))?;
        file.take(size.into()).read_to_end(&mut data).map(|_| data)
    }

    /// Whether `data` is all that it has after that offset.
    pub fn ends_with(&self, offset: u64, data: &[u8]) -> io::Result<bool> {
        Ok(self.attributes.size.checked_sub(offset) == Some(data.len() as u64)
            && self.read(offset, LARGEST_PIECE)? == data)
    }

    /// With no offset, it appends.
    pub fn write(&self, offset: Option<u64>, data: &[u8]) -> io::Result<()> {
        match offset {
            Some(offset) => self.open_to_write(OFlags::empty())?.write_all_at(data, offset),
            None => io::Write::write_all(&mut self.open_to_write(OFlags::APPEND)?, data),
        }
    }

    /// Refuses to act on a file that would give its user some power over the host if it had this mode.
    fn check_harmless(&self, mode: u32) -> io::Result<()> {
        let is_device = self.is(libc::S_IFCHR) || self.is(libc::S_IFBLK);
        if is_device || mode & SET_ID != 0 && !self.is(libc::S_IFDIR) {
            Err(Errno::PERM.into())
        } else {
            Ok(())
        }
    }

    pub fn link(&self, dir: impl AsFd, name: &Path) -> io::Result<()> {
        self.check_harmless(self.attributes.mode)?;
        Ok(fs::linkat(CWD, self.path(), dir, one_name(name)?, AtFlags::SYMLINK_FOLLOW)?)
    }

    pub fn change(&self, changes: Changes) -> io::Result<Attributes> {
        let Changes { mode, uid, gid, size, accessed, modified } = changes;
        self.check_harmless(mode.unwrap_or(0))?;
        if uid.or(gid).is_some() {
            let (uid, gid) = (uid.map(Uid::from_raw_unchecked), gid.map(Gid::from_raw_unchecked));
            fs::chownat(&self.fd, "", uid, gid, AtFlags::EMPTY_PATH)?;
        }
        size.iter().try_for_each(|size| self.open_to_write(OFlags::empty())?.set_len(*size))?;
        if let Some(mode) = mode.filter(|_| !self.is(libc::S_IFLNK)) {
            fs::chmod(self.path(), Mode::from_raw_mode(mode))?;
        }
        if accessed.or(modified).is_some() {
            let time = |time: Option<Time>| {
                let (tv_sec, tv_nsec) =
                    time.map_or((0, fs::UTIME_OMIT), |(seconds, nanos)| (seconds, nanos.into()));
                Timespec { tv_sec, tv_nsec }
            };
            let times = Timestamps { last_access: time(accessed), last_modification: time(modified) };
            fs::utimensat(CWD, self.path(), &times, AtFlags::empty())?;
        }
        describe(&self.fd, "")
    }
}
