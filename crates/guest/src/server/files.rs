//! Reading, writing and arranging files.

use std::{
    ffi::OsStr,
    fs::{Metadata, Permissions},
    io,
    os::unix::{
        ffi::OsStrExt,
        fs::{FileTypeExt, MetadataExt, PermissionsExt},
    },
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use fs_err as fs;
use futures_util::{SinkExt, StreamExt};
use nix::sys::stat::{Mode, SFlag, mknod};
use tokio_util::io::ReaderStream;
use torpor_common::files::{CAPABILITIES, set_modified};
use torpor_protocol::{
    DATA_BYTES, FileAction, FileEntry, FileKind, FileRequest, Frame, Name, Reply, Resolved,
};

use super::{
    Incoming, Outgoing, Server,
    accounts::{Account, Accounts},
    failure,
    write::{give, irregular, make_dirs, make_parents, write},
};

const METADATA: &str = "user.e2b.";

pub fn resolve(account: &Account, request: &FileRequest, name: &Name) -> PathBuf {
    let cwd = request.cwd.as_deref().unwrap_or_default();
    let (from, path) = name.path().strip_prefix("~").map_or((cwd, name.path()), |path| ("", path));
    account.base().join(from).join(path).components().collect()
}

/// Every action but a removal reports the entry that it leaves; a listing reports its children.
///
/// A request that is limited must have its thread to itself.
pub async fn carry_out(
    server: &Server,
    request: FileRequest,
    incoming: &mut Incoming,
    outgoing: &mut Outgoing,
) -> io::Result<()> {
    let accounts = Accounts::read();
    let account = accounts.find(server, request.user.as_deref())?;
    if request.is_limited {
        account.assume()?;
    }
    let resolve = |name| resolve(&account, &request, name);
    let report = |path: &Path, found| Frame::Message(Reply::Entry(describe(&accounts, path, &found)));
    let mut path = resolve(&request.path);
    match &request.action {
        FileAction::Read => {
            let found = fs::metadata(&path)?;
            if !found.is_file() {
                return Err(irregular(&path, &found));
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
        FileAction::Pack => {
            outgoing.feed(report(&path, fs::metadata(&path)?)).await?;
            return super::pack::run(fs::canonicalize(path)?, outgoing).await;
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
            return crate::blocking(move || torpor_common::files::remove(&path)).await;
        }
        FileAction::Stat => {}
        FileAction::Write { mode } => write(&path, *mode, &account, incoming, outgoing).await?,
        FileAction::Unpack { owner } => {
            let owner = owner
                .as_deref()
                .map(|owner| accounts.find(server, Some(owner).filter(|owner| !owner.is_empty())))
                .transpose()?;
            super::unpack::run(path.clone(), owner.map(|owner| (owner.uid, owner.gid)), incoming, outgoing)
                .await?
        }
        FileAction::Annotate(wanted) => {
            wanted.iter().try_for_each(|(key, value)| {
                xattr::set_deref(&path, format!("{METADATA}{key}"), value.as_bytes())
            })?;
            let mut stale = metadata(&path).into_keys().filter(|key| !wanted.contains_key(key));
            stale.try_for_each(|key| xattr::remove_deref(&path, format!("{METADATA}{key}")))?;
        }
        FileAction::MakeDir => make_dirs(&path, &account)?,
        FileAction::MakeDirWith { .. } if path.is_dir() => {}
        FileAction::MakeDirWith { mode } => {
            make_dirs(&path, &account)?;
            let inherited = fs::metadata(&path)?.mode() & libc::S_ISGID;
            fs::set_permissions(&path, Permissions::from_mode(mode & 0o7777 | inherited))?;
        }
        FileAction::Symlink { target } => {
            make_parents(&path, &account)?;
            if fs::read_link(&path).is_ok() {
                fs::remove_file(&path)?;
            }
            fs::os::unix::fs::symlink(target.path(), &path)?;
            give(&path, &account)?;
        }
        FileAction::Link { original } => {
            let original = resolve(original);
            let identity = |found: Metadata| (found.dev(), found.ino());
            if fs::symlink_metadata(&path).map(identity).ok()
                != Some(identity(fs::symlink_metadata(&original)?))
            {
                make_way(&path, &account)?;
                fs::hard_link(original, &path)?;
            }
        }
        FileAction::MakeNode { mode, device } => {
            make_way(&path, &account)?;
            mknod(&path, SFlag::from_bits_truncate(*mode), Mode::empty(), *device)
                .map_err(|errno| failure(errno, format!("cannot make {}", path.display())))?;
            give(&path, &account)?;
            fs::set_permissions(&path, Permissions::from_mode(mode & 0o7777))?;
        }
        FileAction::SetAttributes { mode, modified, capabilities } => {
            if let Some(mode) = mode.filter(|_| !path.is_symlink()) {
                fs::set_permissions(&path, Permissions::from_mode(mode & 0o7777))?;
            }
            capabilities.iter().try_for_each(|value| xattr::set(&path, CAPABILITIES, value))?;
            modified.iter().try_for_each(|time| set_modified(&path, *time))?;
        }
        FileAction::Rename { to } => {
            let to = resolve(to);
            fs::symlink_metadata(&path)?;
            make_parents(&to, &account)?;
            rename(server, &path, &to).await?;
            path = to;
        }
    }
    outgoing.feed(report(&path, fs::symlink_metadata(&path)?)).await
}

/// Makes a new file's directories, and removes what has its name, unless that is a directory.
fn make_way(path: &Path, account: &Account) -> io::Result<()> {
    make_parents(path, account)?;
    if fs::symlink_metadata(path).is_ok() { fs::remove_file(path) } else { Ok(()) }
}

/// Across file systems, that takes a copy.
async fn rename(server: &Server, from: &Path, to: &Path) -> io::Result<()> {
    match fs::rename(from, to) {
        Err(error) if error.kind() == io::ErrorKind::CrossesDevices && !to.is_dir() => {
            let mut command = Command::new("/bin/mv");
            command.arg("-f").args([from, to]).stdin(Stdio::null()).stderr(Stdio::null());
            let Ok((_, exited)) = server.children.spawn(&mut command) else { return Err(error) };
            if exited.await == Ok(0) { Ok(()) } else { Err(error) }
        }
        renamed => renamed,
    }
}

fn metadata(path: &Path) -> torpor_protocol::Metadata {
    let pair = |name: std::ffi::OsString| {
        let key = name.to_str()?.strip_prefix(METADATA)?;
        Some((key.to_owned(), String::from_utf8_lossy(&xattr::get_deref(path, &name).ok()??).into_owned()))
    };
    xattr::list_deref(path).into_iter().flatten().filter_map(pair).collect()
}

fn kind(found: &Metadata) -> FileKind {
    match found {
        _ if found.is_file() => FileKind::File,
        _ if found.is_dir() => FileKind::Directory,
        _ if found.is_symlink() => FileKind::Symlink,
        _ => FileKind::Other,
    }
}

fn follow(link: &Path) -> Option<Resolved> {
    let (path, found) = (link.canonicalize().ok()?, link.metadata().ok()?);
    Some(Resolved { path: path.to_string_lossy().into(), kind: kind(&found), mode: found.mode() & 0o7777 })
}

pub fn describe(accounts: &Accounts, path: &Path, found: &Metadata) -> FileEntry {
    let (name, target) = (path.file_name().unwrap_or_default(), std::fs::read_link(path).ok());
    let unless_text = |name: &OsStr| name.to_str().is_none().then(|| name.as_bytes().to_vec());
    FileEntry {
        name_bytes: unless_text(name),
        symlink_target_bytes: target.as_ref().and_then(|target| unless_text(target.as_ref())),
        name: name.to_string_lossy().into_owned(),
        path: path.to_string_lossy().into_owned(),
        kind: kind(found),
        resolved: target.as_ref().and_then(|_| follow(path)),
        metadata: metadata(path),
        size_bytes: found.len(),
        mode: found.mode() & 0o7777,
        owner: accounts.user_name(found.uid()),
        group: accounts.group_name(found.gid()),
        modified: found.mtime(),
        modified_nanos: found.mtime_nsec().try_into().unwrap_or_default(),
        shared_inode: (!found.is_dir() && found.nlink() > 1).then(|| [found.dev(), found.ino()]),
        is_fifo: found.file_type().is_fifo(),
        symlink_target: target.map(|target| target.to_string_lossy().into_owned()),
    }
}
