//! Answering the kernel's requests about one mount.
//!
//! The kernel checks permissions and keeps locks itself. Writes go to the host before they return. A file's name and
//! attributes are asked for again at each use, and its pages at each open, so it shows what other sandboxes have written.

use std::{
    ffi::OsStr,
    io,
    os::unix::ffi::OsStrExt,
    path::Path,
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use fuser::{
    FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Generation, INodeNo, KernelConfig, LockOwner,
    Mode, OpenFlags, Owner, RenameFlags, ReplyAttr, ReplyCreate, ReplyData, ReplyDirectory, ReplyEmpty,
    ReplyEntry, ReplyOpen, ReplyStatfs, ReplyWrite, Request, SecurityContext, SetAttr, TimeOrNow, WriteFlags,
};
use nix::errno::Errno;
use torpor_common::lock;
use torpor_protocol::mounts::{Action, Answer, Attributes, Changes, LARGEST_PIECE, Time};

use super::{nodes::TOP, remote::Remote};

const BLOCK: u32 = 4096;
const KINDS: [(u32, FileType); 7] = [
    (libc::S_IFREG, FileType::RegularFile),
    (libc::S_IFDIR, FileType::Directory),
    (libc::S_IFLNK, FileType::Symlink),
    (libc::S_IFIFO, FileType::NamedPipe),
    (libc::S_IFSOCK, FileType::Socket),
    (libc::S_IFCHR, FileType::CharDevice),
    (libc::S_IFBLK, FileType::BlockDevice),
];

pub struct Fuse(pub Arc<Remote>);

fn kind(mode: u32) -> FileType {
    KINDS
        .iter()
        .find(|(bits, _)| *bits == mode & libc::S_IFMT)
        .map_or(FileType::RegularFile, |(_, kind)| *kind)
}

/// For how long the kernel may trust what it was told. A directory is passed through on the way to each file in it.
fn lifetime(file: &Attributes) -> Duration {
    Duration::from_secs((kind(file.mode) == FileType::Directory).into())
}

fn for_kernel(file: &Attributes) -> FileAttr {
    let time = |(seconds, nanos): Time| {
        let whole = Duration::from_secs(seconds.unsigned_abs());
        (if seconds < 0 { UNIX_EPOCH - whole } else { UNIX_EPOCH + whole }) + Duration::new(0, nanos)
    };
    FileAttr {
        ino: INodeNo(file.id),
        size: file.size,
        blocks: file.blocks,
        atime: time(file.accessed),
        mtime: time(file.modified),
        ctime: time(file.changed),
        crtime: UNIX_EPOCH,
        kind: kind(file.mode),
        perm: (file.mode & 0o7777) as u16,
        nlink: file.links,
        uid: file.uid,
        gid: file.gid,
        rdev: 0,
        // Programs choose the size of their buffers by this, and each write is a call to the host.
        blksize: 16 * BLOCK,
        flags: 0,
    }
}

fn for_host(time: TimeOrNow) -> Time {
    let TimeOrNow::SpecificTime(time) = time else {
        return (0, libc::UTIME_NOW.try_into().unwrap_or_default());
    };
    let signed = |span: Duration| span.as_nanos().cast_signed();
    let nanos = time.duration_since(UNIX_EPOCH).map_or_else(|before| -signed(before.duration()), signed);
    let (seconds, nanos) = (nanos.div_euclid(1_000_000_000), nanos.rem_euclid(1_000_000_000));
    (seconds.try_into().unwrap_or_default(), nanos.try_into().unwrap_or_default())
}

fn entry(reply: ReplyEntry, outcome: io::Result<Attributes>) {
    match outcome {
        Ok(file) => reply.entry(&lifetime(&file), &for_kernel(&file), Generation(0)),
        Err(error) => reply.error(error.into()),
    }
}

fn done<T>(reply: ReplyEmpty, outcome: io::Result<T>) {
    match outcome {
        Ok(_) => reply.ok(),
        Err(error) => reply.error(error.into()),
    }
}

impl Fuse {
    fn attributes(&self, INodeNo(id): INodeNo, action: Action, reply: ReplyAttr) {
        match self.0.describe(id, action, &[]) {
            Ok(file) => {
                let id = if id == TOP { TOP } else { file.id };
                reply.attr(&lifetime(&file), &for_kernel(&Attributes { id, ..file }));
            }
            Err(error) => reply.error(error.into()),
        }
    }

    fn data(&self, file: INodeNo, action: Action, reply: ReplyData) {
        match self.0.call(file.0, action, &[]) {
            Ok((_, data)) => reply.data(&data),
            Err(error) => reply.error(error.into()),
        }
    }

    fn make(
        &self,
        dir: INodeNo,
        name: &OsStr,
        mode: u32,
        owner: Owner,
        data: &[u8],
    ) -> io::Result<Attributes> {
        let action = Action::Make { name: name.as_bytes().into(), mode, uid: owner.uid, gid: owner.gid };
        self.0.enter(dir.0, name, action, data)
    }

    /// The host decides where an append goes, so the guest must not cache it at a place of its own choosing.
    fn opened(&self, id: u64, flags: OpenFlags) -> FopenFlags {
        lock(&self.0.nodes).opened(id);
        if flags.0 & libc::O_APPEND == 0 { FopenFlags::empty() } else { FopenFlags::FOPEN_DIRECT_IO }
    }
}

impl Filesystem for Fuse {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        config.set_max_write(LARGEST_PIECE).map(drop).map_err(|_| Errno::EINVAL.into())
    }

    fn lookup(&self, _: &Request, dir: INodeNo, name: &OsStr, reply: ReplyEntry) {
        entry(reply, self.0.enter(dir.0, name, Action::Lookup { name: name.as_bytes().into() }, &[]));
    }

    fn forget(&self, _: &Request, file: INodeNo, lookups: u64) {
        lock(&self.0.nodes).forget(file.0, lookups);
    }

    fn getattr(&self, _: &Request, file: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        self.attributes(file, Action::Stat, reply);
    }

    fn setattr(
        &self,
        _: &Request,
        file: INodeNo,
        new: SetAttr,
        _: Option<FileHandle>,
        _: bool,
        reply: ReplyAttr,
    ) {
        let changes = Changes {
            mode: new.mode.map(|mode| mode.bits().into()),
            uid: new.uid,
            gid: new.gid,
            size: new.size,
            accessed: new.atime.map(for_host),
            modified: new.mtime.map(for_host),
        };
        self.attributes(file, Action::Change(changes), reply);
    }

    fn readlink(&self, _: &Request, file: INodeNo, reply: ReplyData) {
        self.data(file, Action::ReadLink, reply);
    }

    fn mknod(
        &self,
        _: &Request,
        dir: INodeNo,
        name: &OsStr,
        kind: FileType,
        mode: Mode,
        _: Mode,
        _: u32,
        owner: Owner,
        _: &[SecurityContext],
        reply: ReplyEntry,
    ) {
        let bits = KINDS.iter().find(|(_, known)| *known == kind).map_or(0, |(bits, _)| *bits);
        entry(reply, self.make(dir, name, bits | u32::from(mode.bits()), owner, &[]));
    }

    fn mkdir(
        &self,
        _: &Request,
        dir: INodeNo,
        name: &OsStr,
        mode: Mode,
        _: Mode,
        owner: Owner,
        _: &[SecurityContext],
        reply: ReplyEntry,
    ) {
        entry(reply, self.make(dir, name, libc::S_IFDIR | u32::from(mode.bits()), owner, &[]));
    }

    fn symlink(
        &self,
        _: &Request,
        dir: INodeNo,
        name: &OsStr,
        target: &Path,
        owner: Owner,
        _: &[SecurityContext],
        reply: ReplyEntry,
    ) {
        entry(reply, self.make(dir, name, libc::S_IFLNK, owner, target.as_os_str().as_bytes()));
    }

    fn create(
        &self,
        _: &Request,
        dir: INodeNo,
        name: &OsStr,
        mode: Mode,
        _: Mode,
        flags: OpenFlags,
        _: bool,
        owner: Owner,
        _: &[SecurityContext],
        reply: ReplyCreate,
    ) {
        match self.make(dir, name, libc::S_IFREG | u32::from(mode.bits()), owner, &[]) {
            Ok(file) => {
                let flags = self.opened(file.id, flags);
                reply.created(&lifetime(&file), &for_kernel(&file), Generation(0), FileHandle(0), flags);
            }
            // Another sandbox has just made it. This has the kernel look again, and open that file.
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists && flags.0 & libc::O_EXCL == 0 => {
                reply.error(fuser::Errno::ESTALE);
            }
            Err(error) => reply.error(error.into()),
        }
    }

    fn unlink(&self, _: &Request, dir: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        done(reply, self.0.remove(dir.0, name, false));
    }

    fn rmdir(&self, _: &Request, dir: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        done(reply, self.0.remove(dir.0, name, true));
    }

    fn rename(
        &self,
        _: &Request,
        dir: INodeNo,
        name: &OsStr,
        new_dir: INodeNo,
        new_name: &OsStr,
        flags: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        if !RenameFlags::RENAME_NOREPLACE.contains(flags) {
            return reply.error(fuser::Errno::EINVAL);
        }
        done(reply, self.0.rename((dir.0, name), (new_dir.0, new_name), flags.is_empty()));
    }

    fn link(&self, _: &Request, file: INodeNo, dir: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let to = lock(&self.0.nodes).place(dir.0);
        let linked = to.and_then(|to| {
            self.0.describe(file.0, Action::Link { to, new_name: name.as_bytes().into() }, &[])
        });
        entry(reply, linked.inspect(|file| lock(&self.0.nodes).found(dir.0, name, file)));
    }

    fn open(&self, _: &Request, file: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        reply.opened(FileHandle(0), self.opened(file.0, flags));
    }

    fn release(
        &self,
        _: &Request,
        file: INodeNo,
        _: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        self.0.close(file.0);
        reply.ok();
    }

    fn read(
        &self,
        _: &Request,
        file: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        self.0.drop_behind(file.0, offset);
        self.data(file, Action::Read { offset, size }, reply);
    }

    fn write(
        &self,
        _: &Request,
        file: INodeNo,
        _: FileHandle,
        offset: u64,
        data: &[u8],
        _: WriteFlags,
        flags: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        self.0.drop_behind(file.0, offset);
        match self.0.call(file.0, Action::Write { offset, appends: flags.0 & libc::O_APPEND != 0 }, data) {
            Ok(_) => reply.written(data.len().try_into().unwrap_or_default()),
            Err(error) => reply.error(error.into()),
        }
    }

    /// With this answered, a close waits until the file's mapped pages have been written.
    fn flush(&self, _: &Request, _: INodeNo, _: FileHandle, _: LockOwner, reply: ReplyEmpty) {
        reply.ok();
    }

    fn fsync(&self, _: &Request, file: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        done(reply, self.0.call(file.0, Action::Sync, &[]));
    }

    fn fsyncdir(&self, _: &Request, dir: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        done(reply, self.0.call(dir.0, Action::Sync, &[]));
    }

    fn readdir(&self, _: &Request, dir: INodeNo, _: FileHandle, from: u64, mut reply: ReplyDirectory) {
        match self.0.call(dir.0, Action::List { from }, &[]) {
            Ok((Answer::Entries(entries), _)) => {
                entries.iter().any(|entry| {
                    reply.add(INodeNo(entry.id), entry.next, kind(entry.mode), entry.name.path())
                });
                reply.ok();
            }
            other => reply.error(other.err().map_or(fuser::Errno::EIO, Into::into)),
        }
    }

    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        match self.0.call(TOP, Action::Space, &[]) {
            Ok((Answer::Space { total, free }, _)) => {
                // Each file takes at least a block.
                let [total, free] = [total, free].map(|bytes| bytes / u64::from(BLOCK));
                reply.statfs(total, free, free, total, free, BLOCK, 255, BLOCK);
            }
            other => reply.error(other.err().map_or(fuser::Errno::EIO, Into::into)),
        }
    }
}
