//! Sending a directory or a file as a tar archive, in which it has the name `.`. A root file system need have no `tar`.

use std::{
    io::{self, Read, Write},
    path::{Path, PathBuf},
};

use fs_err as fs;
use futures_util::{SinkExt, TryStreamExt};
use tar::{Builder, Header};
use tokio_util::io::{ReaderStream, SyncIoBridge};
use torpor_protocol::{DATA_BYTES, Frame, Reply};

use super::Outgoing;
use crate::blocking;

pub async fn run(dir: PathBuf, outgoing: &mut Outgoing) -> io::Result<()> {
    let (to, from) = tokio::io::duplex(4 * DATA_BYTES);
    let to = io::BufWriter::with_capacity(DATA_BYTES, SyncIoBridge::new(to));
    let (packed, mut pieces) =
        (blocking(move || pack(&dir, to)), ReaderStream::with_capacity(from, DATA_BYTES));
    while let Some(bytes) = pieces.try_next().await? {
        outgoing.send(Frame::<Reply>::Data(bytes)).await?;
    }
    packed.await
}

/// Programs may be changing the directory. A file that vanishes is left out, and each has the length that it was found with.
fn pack(top: &Path, to: impl Write) -> io::Result<()> {
    let (mut archive, mut waiting) = (Builder::new(to), vec![PathBuf::from(".")]);
    while let Some(name) = waiting.pop() {
        let (path, is_top) = (PathBuf::from_iter(top.join(&name).components()), name == Path::new("."));
        let mut add = || {
            let (found, mut header) = (fs::symlink_metadata(&path)?, Header::new_gnu());
            header.set_metadata(&found);
            if found.is_file() {
                let contents = fs::File::open(&path)?.chain(io::repeat(0)).take(found.len());
                archive.append_data(&mut header, &name, contents)?;
            } else if found.is_symlink() {
                archive.append_link(&mut header, &name, fs::read_link(&path)?)?;
            } else if found.is_dir() {
                archive.append_data(&mut header, &name, io::empty())?;
                fs::read_dir(&path)?
                    .try_for_each(|entry| entry.map(|entry| waiting.push(name.join(entry.file_name()))))?;
            }
            io::Result::Ok(())
        };
        add().or_else(|error| {
            if error.kind() == io::ErrorKind::NotFound && !is_top { Ok(()) } else { Err(error) }
        })?;
    }
    archive.into_inner()?.flush()
}
