//! Reading, writing and arranging files.

use std::{
    fs::{Metadata, Permissions},
    io,
    os::unix::fs::{MetadataExt, PermissionsExt, fchown, lchown},
    path::{Path, PathBuf},
};

use fs_err as fs;
use futures_util::{SinkExt, StreamExt};
use tokio::io::AsyncWriteExt;
use tokio_util::io::ReaderStream;

use super::{
    Incoming, Outgoing, Server,
    accounts::{Account, Accounts},
    invalid,
};
use crate::guest::protocol::{DATA_BYTES, FileAction, FileEntry, FileKind, FileRequest, Frame, Reply};

/// Every action but a removal reports the entry that it leaves; a listing reports its children.
pub async fn carry_out(
    server: &Server,
    request: FileRequest,
    incoming: &mut Incoming,
    outgoing: &mut Outgoing,
) -> io::Result<()> {
    let accounts = Accounts::read();
    let account = accounts.find(server, request.user.as_deref())?;
    let resolve = |path: &str| -> PathBuf {
        let (from, path) = match path.strip_prefix("~/").or((path == "~").then_some("")) {
            Some(path) => ("", path),
            None => (request.cwd.as_deref().unwrap_or_default(), path),
        };
        account.home.join(from).join(path).components().collect()
    };
    let report = |path: &Path, found| Frame::Message(Reply::Entry(describe(&accounts, path, &found)));
    let mut path = resolve(&request.path);
    match &request.action {
        FileAction::Read => {
            let found = fs::metadata(&path)?;
            if !found.is_file() {
                return Err(invalid(format!("{} is not a regular file", path.display())));
            }
            let file = fs::File::open(&path)?;
            outgoing.feed(report(&path, found)).await?;
            let mut contents =
                ReaderStream::with_capacity(tokio::fs::File::from(file.into_file()), DATA_BYTES);
            while let Some(bytes) = contents.next().await {
                outgoing.send(Frame::<Reply>::Data(bytes?)).await?;
            }
            return Ok(());
        }
        FileAction::List => {
            for child in fs::read_dir(&path)? {
                let child = child?;
                if let Ok(found) = child.metadata() {
                    outgoing.feed(report(&child.path(), found)).await?;
                }
            }
            return Ok(());
        }
        FileAction::Remove => {
            return crate::host::blocking(move || crate::host::durable::remove(&path)).await;
        }
        FileAction::Stat => {}
        FileAction::Write { mode } => write(&path, *mode, &account, incoming, outgoing).await?,
        FileAction::MakeDir => make_dirs(&path, &account)?,
        FileAction::Symlink { target } => {
            make_parents(&path, &account)?;
            if fs::read_link(&path).is_ok() {
                fs::remove_file(&path)?;
            }
            fs::os::unix::fs::symlink(target, &path)?;
            lchown(&path, Some(account.uid), Some(account.gid))?;
        }
        FileAction::Rename { to } => {
            let to = resolve(to);
            fs::symlink_metadata(&path)?;
            make_parents(&to, &account)?;
            fs::rename(&path, &to)?;
            path = to;
        }
    }
    outgoing.feed(report(&path, fs::symlink_metadata(&path)?)).await
}

/// Writes beside the file and renames, so an upload that is cut short leaves the old contents.
async fn write(
    path: &Path,
    mode: Option<u32>,
    account: &Account,
    incoming: &mut Incoming,
    outgoing: &mut Outgoing,
) -> io::Result<()> {
    let path = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
    let old = fs::metadata(&path).ok();
    if old.as_ref().is_some_and(|old| !old.is_file()) {
        return Err(invalid(format!("{} exists, and is not a regular file", path.display())));
    }
    make_parents(&path, account)?;
    let draft = tempfile::Builder::new().prefix(".torpor").tempfile_in(path.parent().unwrap_or(&path))?;
    let (uid, gid, old_mode) =
        old.map_or((account.uid, account.gid, 0o644), |old| (old.uid(), old.gid(), old.mode()));
    fchown(&draft, Some(uid), Some(gid))?;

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
    file.set_permissions(Permissions::from_mode(mode.unwrap_or(old_mode) & 0o7777)).await?;
    draft.persist(path)?;
    Ok(())
}

fn make_parents(path: &Path, account: &Account) -> io::Result<()> {
    path.parent().map_or(Ok(()), |parent| make_dirs(parent, account))
}

fn make_dirs(path: &Path, account: &Account) -> io::Result<()> {
    if path.is_dir() {
        return Ok(());
    }
    make_parents(path, account)?;
    fs::create_dir(path)?;
    lchown(path, Some(account.uid), Some(account.gid))
}

fn describe(accounts: &Accounts, path: &Path, found: &Metadata) -> FileEntry {
    FileEntry {
        name: path.file_name().unwrap_or_default().to_string_lossy().into_owned(),
        path: path.to_string_lossy().into_owned(),
        kind: match found {
            _ if found.is_file() => FileKind::File,
            _ if found.is_dir() => FileKind::Directory,
            _ if found.is_symlink() => FileKind::Symlink,
            _ => FileKind::Other,
        },
        size_bytes: found.len(),
        mode: found.mode() & 0o7777,
        owner: accounts.user_name(found.uid()),
        group: accounts.group_name(found.gid()),
        modified: found.mtime(),
        symlink_target: std::fs::read_link(path).ok().map(|target| target.to_string_lossy().into_owned()),
    }
}
