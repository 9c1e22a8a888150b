//! Copying out of a sandbox. Names that a guest reports are never trusted to stay inside the destination.
//!
//! A guest could make up directories for ever. The host's limit on the length of a path ends that.

use std::{
    collections::HashMap,
    ffi::OsString,
    fs::Permissions,
    os::unix::{ffi::OsStringExt, fs::PermissionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context as _, bail, ensure};
use fs_err as fs;
use nix::sys::stat::Mode;
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio_util::io::StreamReader;
use torpor_common::files::set_modified;
use torpor_protocol::{FileEntry, FileKind};
use torpor_system::output;

use super::{Guest, last_name};

/// A guest's program must not run on the host with the rights of whoever copied it.
const WITHOUT_SET_ID: u32 = 0o1777;

impl Guest<'_> {
    pub(super) async fn copy_out(&self, from: &Path, destination: &Path) -> anyhow::Result<()> {
        if destination.as_os_str() == "-" {
            return self.download(from, tokio::io::stdout()).await;
        }
        let top = self.stat_through_links(from).await?;
        let mut to = fs::canonicalize(destination).unwrap_or_else(|_| destination.into());
        if to.is_dir() {
            to.extend(last_name(from));
        }
        match top.kind {
            FileKind::File
                if fs::symlink_metadata(&to).is_ok_and(|found| !found.is_file() && !found.is_symlink()) =>
            {
                self.download(from, tokio::fs::File::from(fs::File::create(&to)?.into_file())).await
            }
            FileKind::File | FileKind::Directory => self.copy_tree(from, top, to).await,
            _ => bail!("{from:?} is not a regular file or a directory"),
        }
    }

    async fn stat_through_links(&self, path: &Path) -> anyhow::Result<FileEntry> {
        let entry: FileEntry = self.get("/stat", path).await?.json().await?;
        if entry.kind != FileKind::Symlink {
            return Ok(entry);
        }
        if let Some(target) = &entry.resolved
            && let Ok(found) = self.get("/stat", target.path.as_ref()).await
        {
            return found.json().await;
        }
        let (kind, mode) =
            if self.is_dir(path).await? { (FileKind::Directory, 0o755) } else { (FileKind::File, 0o644) };
        Ok(FileEntry { kind, mode, ..entry })
    }

    async fn copy_tree(&self, from: &Path, top: FileEntry, to: PathBuf) -> anyhow::Result<()> {
        let (mut pending, mut dirs) = (vec![(from.to_owned(), top, to)], Vec::new());
        let mut first_names = HashMap::<_, PathBuf>::new();
        while let Some((from, entry, to)) = pending.pop() {
            let time = (entry.modified, entry.modified_nanos);
            if entry.kind == FileKind::Directory {
                // Never through a symlink, which the guest may just have had made.
                let is_new = !fs::symlink_metadata(&to).is_ok_and(|found| found.is_dir());
                if is_new {
                    fs::create_dir(&to)?;
                    fs::set_permissions(&to, Permissions::from_mode(0o700))?;
                }
                for child in self.get("/list", &from).await?.json::<Vec<FileEntry>>().await? {
                    let name = exact(child.name.clone(), child.name_bytes.clone());
                    ensure!(
                        last_name(name.as_ref()) == Some(&name),
                        "the guest lists an impossible name, {name:?}"
                    );
                    pending.push((from.join(&name), child, to.join(name)));
                }
                dirs.push((to, is_new.then_some(entry.mode & 0o3777), time));
                continue;
            }
            // Each is made in a private directory, so it is never seen half done.
            let parent = std::path::absolute(&to)?.parent().map(Path::to_owned).unwrap_or_default();
            let private =
                tempfile::Builder::new().permissions(Permissions::from_mode(0o700)).tempdir_in(parent)?;
            let draft = private.path().join("f");
            if let Some(first) = entry.shared_inode.and_then(|inode| first_names.get(&inode)) {
                fs::hard_link(first, &draft)?;
            } else if self.make(&from, &entry, &draft).await? {
                set_modified(&draft, time)?;
                first_names.extend(entry.shared_inode.map(|inode| (inode, to.clone())));
            } else {
                output::note(format_args!("skipping {from:?}, which is a device or a socket"));
                continue;
            }
            fs::rename(draft, &to)?;
        }
        // Filling a directory changes its time, and its mode may forbid that, so these come last.
        for (dir, mode, time) in dirs.into_iter().rev() {
            if let Some(mode) = mode {
                fs::set_permissions(&dir, Permissions::from_mode(mode))?;
            }
            match set_modified(&dir, time) {
                // It was there already, and is another user's.
                Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => {}
                outcome => outcome?,
            }
        }
        Ok(())
    }

    /// Makes a copy of what is not a directory, unless it is of a kind that is left out.
    async fn make(&self, from: &Path, entry: &FileEntry, to: &Path) -> anyhow::Result<bool> {
        match (entry.kind, entry.symlink_target.clone()) {
            (FileKind::Symlink, Some(target)) => {
                fs::os::unix::fs::symlink(exact(target, entry.symlink_target_bytes.clone()), to)?;
                return Ok(true);
            }
            (FileKind::File, _) => {
                self.download(from, tokio::fs::File::from(fs::File::create_new(to)?.into_file())).await?
            }
            _ if entry.is_fifo => nix::unistd::mkfifo(to, Mode::empty())?,
            _ => return Ok(false),
        }
        fs::set_permissions(to, Permissions::from_mode(entry.mode & WITHOUT_SET_ID))?;
        Ok(true)
    }

    async fn download(&self, path: &Path, mut to: impl AsyncWrite + Unpin) -> anyhow::Result<()> {
        let mut contents = StreamReader::new(self.get("", path).await?.bytes());
        tokio::io::copy_buf(&mut contents, &mut to).await.with_context(|| format!("cannot copy {path:?}"))?;
        Ok(to.flush().await?)
    }
}

fn exact(text: String, bytes: Option<Vec<u8>>) -> OsString {
    bytes.map_or(text.into(), OsString::from_vec)
}
