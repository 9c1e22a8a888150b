//! Unpacking a tar archive, as for a build's `COPY`. A root file system need have no `tar`.

use std::{
    fs::Permissions,
    io::{self, Read},
    os::unix::fs::{PermissionsExt, lchown},
    path::{Path, PathBuf},
};

use fs_err as fs;
use futures_util::{SinkExt, StreamExt};
use nix::sys::stat::Mode;
use tar::{Archive, Entry, EntryType};
use tokio::io::AsyncWriteExt;
use tokio_util::io::SyncIoBridge;
use torpor_common::files::set_modified;
use torpor_protocol::{DATA_BYTES, Frame, Reply};

use super::{Incoming, Outgoing};
use crate::blocking;

/// A user and a group.
pub type Owner = (u32, u32);

/// Without an `owner`, each file has the one that the archive gives it.
pub async fn run(
    dir: PathBuf,
    owner: Option<Owner>,
    incoming: &mut Incoming,
    outgoing: &mut Outgoing,
) -> io::Result<()> {
    let (mut to, from) = tokio::io::duplex(4 * DATA_BYTES);
    let from = io::BufReader::with_capacity(DATA_BYTES, SyncIoBridge::new(from));
    outgoing.send(Frame::Message(Reply::Alive)).await?;
    let received = async move {
        loop {
            match incoming.next().await.transpose()? {
                // The reader says why it has stopped.
                Some(Frame::Data(bytes)) => drop(to.write_all(&bytes).await),
                Some(Frame::End) => return Ok(()),
                _ => return Err(io::ErrorKind::UnexpectedEof.into()),
            }
        }
    };
    let (unpacked, received) =
        tokio::join!(blocking(move || unpack(Archive::new(from), &dir, owner)), received);
    unpacked.and(received)
}

fn unpack(mut archive: Archive<impl Read>, dir: &Path, owner: Option<Owner>) -> io::Result<()> {
    for missing in Vec::from_iter(dir.ancestors().take_while(|dir| !dir.is_dir())).into_iter().rev() {
        fs::create_dir(missing)?;
        lchown(missing, owner.map(|owner| owner.0), owner.map(|owner| owner.1))?;
    }
    let mut times = Vec::new();
    for entry in archive.entries()? {
        let mut entry = entry?;
        let mut path = dir.join(entry.path()?);
        make(&mut entry, &path, dir)?;
        let header = entry.header().clone();
        if header.entry_type().is_dir() {
            path = fs::canonicalize(path)?;
        }
        let id = |id: u64| u32::try_from(id).map_err(io::Error::other);
        let (uid, gid) = owner.unwrap_or((id(header.uid()?)?, id(header.gid()?)?));
        // This clears a file's set-id bits and capabilities, so it comes before them.
        lchown(&path, Some(uid), Some(gid))?;
        if !header.entry_type().is_symlink() {
            fs::set_permissions(&path, Permissions::from_mode(header.mode()?))?;
        }
        for record in entry.pax_extensions()?.into_iter().flatten() {
            let record = record?;
            if let Some(name) = record.key().ok().and_then(|key| key.strip_prefix("SCHILY.xattr.")) {
                xattr::set(&path, name, record.value_bytes())?;
            }
        }
        let time = (header.mtime()?.cast_signed(), 0);
        if header.entry_type().is_dir() { times.push((path, time)) } else { set_modified(&path, time)? }
    }
    times.into_iter().try_for_each(|(dir, time)| set_modified(&dir, time))
}

/// A directory is merged with one that is there, even through a link such as `/lib`. Anything else replaces what is there.
fn make(entry: &mut Entry<impl Read>, path: &Path, dir: &Path) -> io::Result<()> {
    let kind = entry.header().entry_type();
    if kind.is_dir() && path.is_dir() {
        return Ok(());
    }
    if fs::symlink_metadata(path).is_ok() {
        fs::remove_file(path)?;
    }
    let target = entry.link_name()?.unwrap_or_default().into_owned();
    match kind {
        EntryType::Directory => fs::create_dir(path),
        EntryType::Symlink => fs::os::unix::fs::symlink(target, path),
        EntryType::Link => fs::hard_link(dir.join(target), path),
        EntryType::Fifo => Ok(nix::unistd::mkfifo(path, Mode::empty())?),
        _ => io::copy(&mut io::BufReader::with_capacity(DATA_BYTES, entry), &mut fs::File::create_new(path)?)
            .map(drop),
    }
}
