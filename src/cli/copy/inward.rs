//! Copying into a sandbox.

use std::{
    collections::HashMap,
    ffi::OsStr,
    fs::Metadata,
    os::unix::{
        ffi::OsStrExt,
        fs::{FileTypeExt, MetadataExt},
    },
    path::{Path, PathBuf},
};

use axum::body::Body;
use fs_err as fs;
use hyper::Method;
use tokio_util::io::ReaderStream;
use torpor_common::files::CAPABILITIES;
use torpor_protocol::{DATA_BYTES, FileEntry};
use torpor_system::{
    error::{Code, Coded},
    output,
};

use super::{Guest, at, last_name};

/// What a directory's owner needs in order to fill it.
const OWNER: u32 = 0o700;

impl Guest<'_> {
    pub(super) async fn copy_in(&self, source: &Path, to: &Path) -> anyhow::Result<()> {
        if source.as_os_str() == "-" {
            let input = Body::from_stream(ReaderStream::with_capacity(tokio::io::stdin(), DATA_BYTES));
            return self.call(Method::PUT, "", &[at(to)], input).await.map(drop);
        }
        fs::metadata(source)?;
        let mut top = PathBuf::from(to);
        if to.as_os_str().as_bytes().ends_with(b"/") || self.is_dir(to).await? {
            top.extend(last_name(source));
        }
        let (mut first_names, mut dirs, mut is_whole) = (HashMap::new(), Vec::new(), true);
        for entry in walkdir::WalkDir::new(source) {
            let entry = entry?;
            let (from, is_top) = (entry.path(), entry.depth() == 0);
            let path: PathBuf = top.join(from.strip_prefix(source)?).components().collect();
            let found = if is_top { fs::metadata(from)? } else { fs::symlink_metadata(from)? };
            let (bits, inode) = (found.mode() & 0o7777, (found.dev(), found.ino()));
            if found.is_dir() {
                let query = [at(&path), ("mode", &*octal(bits | OWNER))];
                let made: FileEntry =
                    self.call(Method::POST, "/mkdir", &query, Body::empty()).await?.json().await?;
                // One that was there already keeps its own mode.
                let is_too_open = bits & OWNER != OWNER && made.mode & 0o777 == (bits | OWNER) & 0o777;
                dirs.push((path, found, is_too_open.then(|| ("mode", format!("{bits:o}")))));
                continue;
            }
            if let Some(first) = first_names.get(&inode).map(PathBuf::as_path)
                && self.try_to("/link", &[at(&path), ("to", first.as_ref())]).await?
            {
                continue;
            }
            let (mut written, mut capabilities) = (path.clone(), None);
            if found.is_symlink() {
                let to = fs::read_link(from)?;
                self.call(Method::POST, "/symlink", &[at(&path), ("to", to.as_ref())], Body::empty()).await?;
            } else if found.is_file() || is_top {
                written = self.upload(from, &path, bits).await?;
                capabilities = xattr::get_deref(from, CAPABILITIES).ok().flatten().map(hex::encode);
            } else if found.file_type().is_socket() {
                output::note(format_args!("skipping {from:?}, which is a socket"));
                continue;
            } else {
                let (mode, device) = (octal(found.mode()), found.rdev().to_string());
                if !self.try_to("/mknod", &[at(&path), ("mode", &mode), ("device", device.as_ref())]).await? {
                    output::note(format_args!("skipping {from:?}, which is not a regular file"));
                    continue;
                }
            }
            is_whole = is_whole
                && self.finish(&written, &found, capabilities.map(|hex| ("capabilities", hex))).await?;
            first_names.extend((found.nlink() > 1).then_some((inode, path)));
        }
        // Filling a directory changes its time, so these come last.
        for (path, found, mode) in dirs.into_iter().rev() {
            is_whole = is_whole && self.finish(&path, &found, mode).await?;
        }
        if !is_whole {
            output::note(
                "this sandbox's agent is too old to keep times and hard links; rebuild its template",
            );
        }
        Ok(())
    }

    /// Gives the path that was written, which is another if `to` is a symlink.
    async fn upload(&self, from: &Path, to: &Path, mode: u32) -> anyhow::Result<PathBuf> {
        let file = tokio::fs::File::from(fs::File::open(from)?.into_file());
        let contents = Body::from_stream(ReaderStream::with_capacity(file, DATA_BYTES));
        let written = self.call(Method::PUT, "", &[at(to), ("mode", &octal(mode))], contents).await?;
        Ok(written.json::<FileEntry>().await?.resolved.map_or(to.into(), |target| target.path.into()))
    }

    /// Gives a copy its original's time, and one more attribute. Says whether the guest's agent can do that.
    async fn finish(
        &self,
        path: &Path,
        original: &Metadata,
        more: Option<(&str, String)>,
    ) -> anyhow::Result<bool> {
        let time = [("modified", original.mtime()), ("modified_nanos", original.mtime_nsec())];
        let values =
            Vec::from_iter(time.map(|(name, number)| (name, number.to_string())).into_iter().chain(more));
        let query = values.iter().map(|(name, value)| (*name, value.as_ref())).chain([at(path)]);
        match self.try_to("/attributes", &Vec::from_iter(query)).await {
            // Only its owner may change them, and a user may write to files and directories of others.
            Err(error)
                if error.downcast_ref::<Coded>().is_some_and(|error| error.errno == Some(libc::EPERM)) =>
            {
                output::note(format_args!("{path:?} was copied, but this user may not set its attributes"));
                Ok(true)
            }
            outcome => outcome,
        }
    }

    /// Makes a call that a stored guest's agent may not know, and says whether it did.
    async fn try_to(&self, route: &str, query: &[(&str, &OsStr)]) -> anyhow::Result<bool> {
        match self.call(Method::POST, route, query, Body::empty()).await {
            Err(error)
                if error.downcast_ref::<Coded>().is_some_and(|error| error.code == Code::NotSupported) =>
            {
                Ok(false)
            }
            outcome => outcome.map(|_| true),
        }
    }
}

fn octal(mode: u32) -> std::ffi::OsString {
    format!("{mode:o}").into()
}
