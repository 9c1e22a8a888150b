//! Carrying out a guest's calls on the files under one directory, and on no others.

use std::{ffi::OsStr, io, mem::MaybeUninit, os::unix::ffi::OsStrExt, path::Path, sync::Arc};

use cap_std::fs::Dir;
use rustix::{
    fs::{self, AtFlags, FileType, Mode, OFlags, RawDir, RenameFlags, SeekFrom},
    io::Errno,
};
use torpor_protocol::mounts::{Action, Answer, Attributes, Call, Changes, Entry, Place};

use crate::{
    Volume, Volumes,
    file::{File, describe, one_name},
    volume::BLOCK,
};

/// Begins the names that [`Action::Hold`] makes at the top. No listing shows them.
const HELD: &str = ".torpor-removed-";

pub struct Tree {
    volumes: Arc<Volumes>,
    volume: Option<Arc<Volume>>,
    top: Dir,
    is_read_only: bool,
}

/// Takes that error for success if the call `is_repeat`, since its first try then caused it.
fn unless_done(outcome: io::Result<()>, errno: Errno, is_repeat: bool) -> io::Result<()> {
    outcome.or_else(|error| {
        if is_repeat && Errno::from_io_error(&error) == Some(errno) { Ok(()) } else { Err(error) }
    })
}

impl Tree {
    pub(crate) fn new(volumes: Arc<Volumes>, volume: Option<Arc<Volume>>, top: Dir) -> Self {
        Self { volumes, volume, top, is_read_only: false }
    }

    pub(crate) fn read_only(self) -> Self {
        Self { is_read_only: true, ..self }
    }

    /// `holder` is the sandbox that calls. This blocks.
    pub fn carry_out(&self, holder: &str, call: Call, data: &[u8]) -> io::Result<(Answer, Vec<u8>)> {
        let Call { file: place, action, is_repeat, .. } = call;
        let file = self.find(&place)?;
        if action.writes() {
            self.admit(&file, &action, data)?;
        }
        let held = || format!("{HELD}{holder}-{:x}", file.attributes.id);
        let described = |file| (Answer::Attributes(file), Vec::new());
        let (with_data, done) = (|data| (Answer::Done, data), |()| (Answer::Done, Vec::new()));
        match action {
            Action::Stat => Ok(described(file.attributes)),
            Action::Lookup { name } => describe(&file.fd, one_name(name.path())?).map(described),
            Action::Make { name, mode, uid, gid } => {
                make(&file, name.path(), mode, (uid, gid), data, is_repeat).map(described)
            }
            Action::Change(changes) => file.change(changes).map(described),
            Action::Link { to, new_name } => {
                unless_done(file.link(self.find(&to)?.fd, new_name.path()), Errno::EXIST, is_repeat)?;
                describe(&file.fd, "").map(described)
            }
            Action::Rename { name, to, new_name, replaces } => {
                let (name, to, new_name) =
                    (one_name(name.path())?, self.find(&to)?.fd, one_name(new_name.path())?);
                let (moved, flags) = (
                    describe(&file.fd, name),
                    if replaces { RenameFlags::empty() } else { RenameFlags::NOREPLACE },
                );
                let renamed = fs::renameat_with(&file.fd, name, &to, new_name, flags).map_err(Into::into);
                unless_done(renamed, Errno::NOENT, is_repeat)?;
                moved.or_else(|_| describe(to, new_name)).map(described)
            }
            Action::Remove { name, is_dir } => {
                let flags = if is_dir { AtFlags::REMOVEDIR } else { AtFlags::empty() };
                let removed = fs::unlinkat(&file.fd, one_name(name.path())?, flags).map_err(Into::into);
                unless_done(removed, Errno::NOENT, is_repeat).map(done)
            }
            Action::List { from } => Ok((Answer::Entries(list(&file, from)?), Vec::new())),
            Action::Space => Ok((self.space()?, Vec::new())),
            Action::ReadLink => Ok(with_data(fs::readlinkat(&file.fd, "", Vec::new())?.into_bytes())),
            Action::Read { offset, size } => file.read(offset, size).map(with_data),
            Action::Write { offset, appends: true } if is_repeat && file.ends_with(offset, data)? => {
                Ok(done(()))
            }
            Action::Write { offset, appends } => file.write((!appends).then_some(offset), data).map(done),
            Action::Sync => file.open(OFlags::RDONLY)?.sync_all().map(done),
            Action::SyncAll => fs::syncfs(file.open(OFlags::RDONLY)?).map(done).map_err(Into::into),
            Action::Hold => {
                unless_done(file.link(&self.top, held().as_ref()), Errno::EXIST, true)?;
                Ok(with_data(held().into()))
            }
            Action::Release => self.top.remove_file(held()).map(done),
        }
    }

    fn find(&self, Place { path, id }: &Place) -> io::Result<File> {
        let path = path.path();
        let found = match path.parent().zip(path.file_name()) {
            _ if path.as_os_str().is_empty() => File::of(self.top.try_clone()?.into()),
            Some((dir, name)) if dir.as_os_str().is_empty() => File::in_dir(&self.top, name.as_ref()),
            Some((dir, name)) => self.top.open_dir(dir).and_then(|dir| File::in_dir(dir, name.as_ref())),
            None => Err(Errno::INVAL.into()),
        };
        let is_gone = |error: &io::Error| {
            matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory)
        };
        match (found, id) {
            (Ok(file), Some(id)) if file.attributes.id != *id => Err(Errno::STALE.into()),
            (Err(error), Some(_)) if is_gone(&error) => Err(Errno::STALE.into()),
            (found, _) => found,
        }
    }

    /// A write must fit in its volume, and must leave the space that the daemon keeps for pauses.
    fn admit(&self, file: &File, action: &Action, data: &[u8]) -> io::Result<()> {
        if self.is_read_only {
            return Err(Errno::ROFS.into());
        }
        let growth = match action {
            // It may begin and end in the middle of blocks.
            Action::Write { .. } => (data.len() as u64).next_multiple_of(BLOCK) + BLOCK,
            Action::Make { .. } | Action::Link { .. } => BLOCK,
            // A directory keeps the space of entries that have left it, so moving files about can fill a disk.
            Action::Rename { to, .. } if self.find(to)?.attributes.id != file.attributes.id => BLOCK,
            _ => 0,
        };
        if growth > 0
            && fs::fstat(&file.fd)?.st_dev == self.volumes.device
            && !(self.volumes.has_room)(growth)
        {
            return Err(Errno::NOSPC.into());
        }
        self.volume.iter().try_for_each(|volume| volume.admit(growth))
    }

    fn space(&self) -> io::Result<Answer> {
        let disk = fs::fstatvfs(&self.top)?;
        let (total, free) = (disk.f_blocks * disk.f_frsize, disk.f_bavail * disk.f_frsize);
        Ok(self.volume.as_ref().map_or(Answer::Space { total, free }, |volume| {
            let total = volume.record.size.0;
            Answer::Space { total, free: free.min(total.saturating_sub(volume.used())) }
        }))
    }

    pub(crate) fn release_all(&self, holder: &str) -> io::Result<()> {
        let own = format!("{HELD}{holder}-");
        self.volume.iter().try_for_each(|volume| volume.admit(0))?;
        let mut held = self
            .top
            .entries()?
            .flatten()
            .filter(|entry| entry.file_name().as_bytes().starts_with(own.as_bytes()));
        held.try_for_each(|entry| entry.remove_file())
    }
}

fn make(
    dir: &File,
    name: &Path,
    mode: u32,
    (uid, gid): (u32, u32),
    target: &[u8],
    is_repeat: bool,
) -> io::Result<Attributes> {
    let (name, kind, bits) = (one_name(name)?, FileType::from_raw_mode(mode), mode & 0o1777);
    let made = match kind {
        FileType::Directory => fs::mkdirat(&dir.fd, name, Mode::from_raw_mode(bits)),
        FileType::Symlink => fs::symlinkat(OsStr::from_bytes(target), &dir.fd, name),
        FileType::RegularFile | FileType::Fifo | FileType::Socket => {
            fs::mknodat(&dir.fd, name, kind, Mode::from_raw_mode(bits), 0)
        }
        _ => Err(Errno::PERM),
    };
    unless_done(made.map_err(Into::into), Errno::EXIST, is_repeat)?;
    // A set-group-id directory chooses the group, and passes that on to the directories in it.
    let inherited = dir.attributes.mode & libc::S_ISGID;
    let mode = Some(if kind == FileType::Directory { bits | inherited } else { bits });
    let file = File::in_dir(&dir.fd, name)?;
    file.change(Changes { mode, uid: Some(uid), gid: (inherited == 0).then_some(gid), ..Changes::default() })
}

/// Gives about as many entries as the guest's kernel takes at once, and none only at the end.
fn list(dir: &File, from: u64) -> io::Result<Vec<Entry>> {
    let (dir, mut buffer, mut entries) =
        (dir.open(OFlags::DIRECTORY)?, [MaybeUninit::uninit(); 4096], Vec::new());
    fs::seek(&dir, SeekFrom::Start(from))?;
    let mut reader = RawDir::new(&dir, &mut buffer);
    while (entries.is_empty() || !reader.is_buffer_empty())
        && let Some(entry) = reader.next().transpose()?
    {
        let (name, next) = (entry.file_name().to_bytes(), entry.next_entry_cookie());
        // What is above the top is not the guest's to see, and its kernel does not use this id.
        let found = describe(&dir, if name == b".." { b"." } else { name });
        if let Some(Attributes { id, mode, .. }) = found.ok().filter(|_| !name.starts_with(HELD.as_bytes())) {
            entries.push(Entry { name: name.into(), id, mode, next });
        }
    }
    Ok(entries)
}
