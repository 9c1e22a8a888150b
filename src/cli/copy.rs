//! `torpor cp`. Names that a guest reports are never trusted to stay inside the destination.

use std::{
    ffi::{OsStr, OsString},
    fs::Permissions,
    os::unix::{
        ffi::{OsStrExt, OsStringExt},
        fs::PermissionsExt,
    },
    path::{Path, PathBuf},
};

use anyhow::{Context as _, bail, ensure};
use axum::body::Body;
use fs_err as fs;
use hyper::Method;
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio_util::io::{ReaderStream, StreamReader};

use super::{Context, select::resolve};
use crate::{
    api::{Answer, Client},
    guest::protocol::{DATA_BYTES, FileEntry, FileKind},
    host::{error::Coded, id::Id, output},
};

/// A guest could make up directories for ever.
const DEEPEST: usize = 128;

#[derive(clap::Args)]
#[command(
    after_help = "As with `cp -r`, a destination that is a directory gets the source inside it. Symlinks \
    inside a directory are copied as symlinks. `-` is standard input or output."
)]
pub struct Cp {
    /// Who owns the files made in the sandbox [default: the image's user, or else root]
    #[arg(short, long, value_name = "USER[:GROUP]")]
    user: Option<String>,
    /// PATH or ID:PATH
    source: OsString,
    /// ID:PATH or PATH
    destination: OsString,
}

struct Guest<'a> {
    client: &'a Client,
    id: Id,
    user: Option<String>,
}

/// `./a:b` is a local path.
fn in_sandbox(argument: &OsStr) -> Option<(&str, &Path)> {
    let (id, rest) =
        argument.as_bytes().split_at(argument.as_bytes().iter().position(|byte| !byte.is_ascii_hexdigit())?);
    let path = rest.strip_prefix(b":")?;
    Some((str::from_utf8(id).ok()?, OsStr::from_bytes(if path.is_empty() { b"." } else { path }).as_ref()))
}

impl Cp {
    pub async fn run(self, Context { client, .. }: &Context) -> anyhow::Result<()> {
        let guest =
            async |id| anyhow::Ok(Guest { client, id: resolve(client, id).await?, user: self.user.clone() });
        match (in_sandbox(&self.source), in_sandbox(&self.destination)) {
            (None, Some((id, to))) => guest(id).await?.copy_in(self.source.as_ref(), to).await,
            (Some((id, from)), None) => guest(id).await?.copy_out(from, self.destination.as_ref()).await,
            _ => bail!("exactly one of the two paths must be in a sandbox, written ID:PATH"),
        }
    }
}

impl Guest<'_> {
    async fn call(
        &self,
        method: Method,
        route: &str,
        query: &[(&str, &OsStr)],
        body: Body,
    ) -> anyhow::Result<Answer> {
        let pairs = query.iter().copied().chain(self.user.iter().map(|user| ("user", user.as_ref())));
        let pairs =
            pairs.map(|(key, value)| format!("{key}={}", percent_encode(value.as_bytes(), NON_ALPHANUMERIC)));
        let query = Vec::from_iter(pairs).join("&");
        self.client.send(method, &format!("/v1/sandboxes/{}/files{route}?{query}", self.id), body).await
    }

    async fn get(&self, route: &str, path: &Path) -> anyhow::Result<Answer> {
        self.call(Method::GET, route, &[at(path)], Body::empty()).await
    }

    /// Follows a symlink, as a path that was typed should.
    async fn is_dir(&self, path: &Path) -> anyhow::Result<bool> {
        match self.get("/list", path).await {
            Err(error) if !error.is::<Coded>() => Err(error),
            listed => Ok(listed.is_ok()),
        }
    }

    async fn copy_in(&self, source: &Path, to: &Path) -> anyhow::Result<()> {
        if source.as_os_str() == "-" {
            let input = Body::from_stream(ReaderStream::with_capacity(tokio::io::stdin(), DATA_BYTES));
            return self.call(Method::PUT, "", &[at(to)], input).await.map(drop);
        }
        fs::metadata(source)?;
        let mut top = PathBuf::from(to);
        if to.as_os_str().as_bytes().ends_with(b"/") || self.is_dir(to).await? {
            top.extend(last_name(source));
        }
        for entry in walkdir::WalkDir::new(source) {
            let entry = entry?;
            let path: PathBuf = top.join(entry.path().strip_prefix(source)?).components().collect();
            let found = if entry.depth() == 0 {
                fs::metadata(entry.path())?
            } else {
                fs::symlink_metadata(entry.path())?
            };
            let mode = format!("{:o}", found.permissions().mode() & 0o777);
            let query = [at(&path), ("mode", mode.as_ref())];
            if found.is_dir() {
                self.call(Method::POST, "/mkdir", &query, Body::empty()).await?;
            } else if found.is_symlink() {
                let to = fs::read_link(entry.path())?;
                self.call(Method::POST, "/symlink", &[at(&path), ("to", to.as_ref())], Body::empty()).await?;
            } else if found.is_file() || entry.depth() == 0 {
                let file = tokio::fs::File::from(fs::File::open(entry.path())?.into_file());
                let contents = Body::from_stream(ReaderStream::with_capacity(file, DATA_BYTES));
                self.call(Method::PUT, "", &query, contents).await?;
            } else {
                output::note(format_args!("skipping {:?}, which is not a regular file", entry.path()));
            }
        }
        Ok(())
    }

    async fn copy_out(&self, from: &Path, destination: &Path) -> anyhow::Result<()> {
        if destination.as_os_str() == "-" {
            return self.download(from, tokio::io::stdout()).await;
        }
        let mut top: FileEntry = self.get("/stat", from).await?.json().await?;
        if top.kind == FileKind::Symlink {
            (top.kind, top.mode) =
                (if self.is_dir(from).await? { FileKind::Directory } else { FileKind::File }, 0o644);
        }
        let mut to = fs::canonicalize(destination).unwrap_or_else(|_| destination.into());
        if to.is_dir() {
            to.extend(last_name(from));
        }
        if top.kind == FileKind::File
            && fs::symlink_metadata(&to).is_ok_and(|found| !found.is_file() && !found.is_symlink())
        {
            return self.download(from, tokio::fs::File::from(fs::File::create(&to)?.into_file())).await;
        }

        let mut pending = vec![(from.to_owned(), top, to, 0)];
        while let Some((from, entry, to, depth)) = pending.pop() {
            match (entry.kind, entry.symlink_target.map(|text| exact(text, entry.symlink_target_bytes))) {
                (FileKind::Directory, _) => {
                    ensure!(depth < DEEPEST, "{from:?} is more than {DEEPEST} directories deep");
                    // Never through a symlink, which the guest may just have had made.
                    if !fs::symlink_metadata(&to).is_ok_and(|found| found.is_dir()) {
                        fs::create_dir(&to)?;
                        fs::set_permissions(&to, Permissions::from_mode(entry.mode & 0o775 | 0o700))?;
                    }
                    for child in self.get("/list", &from).await?.json::<Vec<FileEntry>>().await? {
                        let name = exact(child.name.clone(), child.name_bytes.clone());
                        ensure!(
                            last_name(name.as_ref()) == Some(&name),
                            "the guest lists an impossible name, {name:?}"
                        );
                        pending.push((from.join(&name), child, to.join(name), depth + 1));
                    }
                }
                (FileKind::File, _) => {
                    let dir = std::path::absolute(&to)?.parent().map(Path::to_owned).unwrap_or_default();
                    let draft = tempfile::NamedTempFile::new_in(dir)?;
                    self.download(&from, tokio::fs::File::from(draft.reopen()?)).await?;
                    fs::set_permissions(&draft, Permissions::from_mode(entry.mode & 0o775))?;
                    fs::rename(draft.path(), &to)?;
                }
                (FileKind::Symlink, Some(target)) => {
                    if to.is_symlink() {
                        fs::remove_file(&to)?;
                    }
                    fs::os::unix::fs::symlink(target, &to)?;
                }
                _ if depth == 0 => bail!("{from:?} is not a regular file or a directory"),
                _ => output::note(format_args!("skipping {from:?}, which is not a regular file")),
            }
        }
        Ok(())
    }

    async fn download(&self, path: &Path, mut to: impl AsyncWrite + Unpin) -> anyhow::Result<()> {
        let mut contents = StreamReader::new(self.get("", path).await?.bytes());
        tokio::io::copy_buf(&mut contents, &mut to).await.with_context(|| format!("cannot copy {path:?}"))?;
        Ok(to.flush().await?)
    }
}

fn at(path: &Path) -> (&str, &OsStr) {
    ("path", path.as_ref())
}

fn exact(text: String, bytes: Option<Vec<u8>>) -> OsString {
    bytes.map_or(text.into(), OsString::from_vec)
}

/// `dir/.` has none, so its contents are copied and not itself.
fn last_name(path: &Path) -> Option<&OsStr> {
    let name = path.as_os_str().as_bytes().rsplit(|byte| *byte == b'/').find(|name| !name.is_empty())?;
    (name != b"." && name != b"..").then(|| OsStr::from_bytes(name))
}
