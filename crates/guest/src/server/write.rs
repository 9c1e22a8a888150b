//! Writing a file as the shell's `>` would, but only once all of it has arrived.

use std::{
    fs::{File, Metadata, Permissions},
    io::{self, Seek},
    os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown, lchown},
    path::{Path, PathBuf},
};

use fs_err as fs;
use futures_util::{SinkExt, StreamExt};
use nix::{
    errno::Errno,
    fcntl::{FallocateFlags, fallocate},
};
use tempfile::NamedTempFile;
use tokio::io::AsyncWriteExt;
use torpor_protocol::{Frame, Reply};

use super::{Incoming, Outgoing, accounts::Account, failure};
use crate::blocking;

/// As many as Linux follows.
const MOST_LINKS: usize = 40;
const DRAFT: &str = ".torpor-upload-";

pub fn is_draft(name: &std::ffi::OsStr) -> bool {
    name.as_encoded_bytes().starts_with(DRAFT.as_bytes())
}

pub async fn write(
    path: &Path,
    mode: Option<u32>,
    account: &Account,
    incoming: &mut Incoming,
    outgoing: &mut Outgoing,
) -> io::Result<()> {
    let path = follow(path)?;
    let old = fs::metadata(&path).ok();
    if let Some(old) = old.as_ref().filter(|old| !old.is_file()) {
        return Err(irregular(&path, old));
    }
    make_parents(&path, account)?;
    // Some directories take no new file: those of /proc, and those that the user may not write to.
    let draft = draft_in(path.parent().unwrap_or(&path)).or_else(|error| match error.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied if old.is_some() => {
            draft_in("/".as_ref()).or_else(|_| draft_in(&std::env::temp_dir()))
        }
        _ => Err(error),
    });
    let draft = draft.map_err(|cause| cannot_write(&path, cause))?;
    match &old {
        // That matters only if the draft takes the file's place, and a user may not give files away.
        Some(old) => drop(fchown(&draft, Some(old.uid()), Some(old.gid()))),
        None => give(draft.path(), account)?,
    }

    outgoing.send(Frame::Message(Reply::Alive)).await?;
    let mut file = tokio::fs::File::from(draft.as_file().try_clone()?);
    loop {
        match incoming.next().await.transpose()? {
            Some(Frame::Data(bytes)) => file.write_all(&bytes).await?,
            Some(Frame::End) => break,
            _ => return Err(io::ErrorKind::UnexpectedEof.into()),
        }
    }
    file.flush().await?;
    let bits = |mode: u32| Permissions::from_mode(mode & 0o7777);
    file.set_permissions(bits(mode.or(old.map(|old| old.mode())).unwrap_or(0o644))).await?;
    blocking(move || put_in_place(draft, &path, mode.map(bits))).await
}

pub fn irregular(path: &Path, found: &Metadata) -> io::Error {
    let errno = if found.is_dir() { Errno::EISDIR } else { Errno::EINVAL };
    failure(errno, format!("{} is not a regular file", path.display()))
}

fn cannot_write(path: &Path, cause: io::Error) -> io::Error {
    failure(
        cause.raw_os_error().map_or(Errno::EIO, Errno::from_raw),
        format!("cannot write {}", path.display()),
    )
}

/// `tempfile_in` would hide the error's number.
fn draft_in(dir: &Path) -> io::Result<NamedTempFile> {
    let create = |path: &Path| File::options().read(true).write(true).create_new(true).mode(0o600).open(path);
    tempfile::Builder::new().prefix(DRAFT).make_in(dir, create)
}

/// A file that is there keeps its inode, and so its other names, its attributes and its readers.
fn put_in_place(mut draft: NamedTempFile, path: &Path, mode: Option<Permissions>) -> io::Result<()> {
    let mut file = match File::options().write(true).open(path) {
        // A program that is running can only be replaced.
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::ExecutableFileBusy) => {
            return Ok(draft.persist(path).map(drop)?);
        }
        opened => opened.map_err(|cause| cannot_write(path, cause))?,
    };
    // Two uploads to one file must not mix. A lock on the file itself could be any program's to hold.
    static TURN: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _turn = torpor_common::lock(&TURN);
    let length = draft.stream_position()?;
    if fallocate(&file, FallocateFlags::FALLOC_FL_KEEP_SIZE, 0, length.cast_signed()) == Err(Errno::ENOSPC) {
        // This gives back what it did get.
        file.set_len(file.metadata()?.len())?;
        return Err(Errno::ENOSPC.into());
    }
    // Only its owner may change it, and a refusal must leave the contents alone.
    let old_mode = file.metadata()?.mode() & 0o7777;
    mode.filter(|mode| mode.mode() != old_mode).map_or(Ok(()), |mode| file.set_permissions(mode))?;
    draft.rewind()?;
    io::copy(draft.as_file_mut(), &mut file)?;
    file.set_len(length)
}

/// Where a chain of symlinks ends, whether or not anything is there.
fn follow(path: &Path) -> io::Result<PathBuf> {
    let mut path = path.to_owned();
    for _ in 0..=MOST_LINKS {
        let Ok(target) = std::fs::read_link(&path) else { return Ok(path) };
        path.pop();
        path.push(target);
    }
    Err(failure(Errno::ELOOP, format!("{} is in a loop of symlinks", path.display())))
}

pub fn make_parents(path: &Path, account: &Account) -> io::Result<()> {
    path.parent().map_or(Ok(()), |parent| make_dirs(parent, account))
}

pub fn make_dirs(path: &Path, account: &Account) -> io::Result<()> {
    if path.is_dir() {
        return Ok(());
    }
    make_parents(path, account)?;
    match fs::create_dir(path) {
        // It ends in `..`.
        Err(_) if path.is_dir() => Ok(()),
        made => made.and_then(|()| give(path, account)),
    }
}

/// Makes a new file look as if the user had made it. A set-group-id directory chooses the group.
pub fn give(path: &Path, account: &Account) -> io::Result<()> {
    let inherits = fs::metadata(path.parent().unwrap_or(path))?.mode() & libc::S_ISGID != 0;
    lchown(path, Some(account.uid), (!inherits).then_some(account.gid))
}
