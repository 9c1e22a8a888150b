//! E2B's calls on the files in a volume, which need no sandbox. They are carried out as a guest's calls are.

use std::{
    io,
    os::unix::ffi::OsStrExt,
    path::{Component, Path, PathBuf},
    sync::Arc,
};

use axum::{
    Json,
    extract::FromRequestParts,
    http::{StatusCode, request::Parts},
    routing::get,
};
use futures_util::{TryStreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};
use torpor_protocol::{
    Name,
    mounts::{Action, Answer, Attributes, Call, Changes, LARGEST_PIECE, Place, Time},
};
use torpor_system::{blocking, error::Code, id::Id};
use torpor_volumes::Tree;

use super::Routes;
use crate::{
    api::{
        error::{Failure, Reply},
        extract::{Body, Query, Segment},
    },
    sandbox::Services,
};

/// The paths begin with this, and then the volume's id.
pub const PREFIX: &str = "/volumecontent/";
const MOST_ENTRIES: usize = 100_000;

pub fn routes() -> Routes {
    Routes::new()
        .route(&format!("{PREFIX}{{id}}/path"), get(stat).patch(change).delete(remove))
        .route(&format!("{PREFIX}{{id}}/dir"), get(list).post(make_dir))
        .route(&format!("{PREFIX}{{id}}/file"), get(read).put(write))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Options {
    #[serde(default)]
    path: PathBuf,
    depth: Option<u32>,
    uid: Option<u32>,
    gid: Option<u32>,
    mode: Option<u32>,
    #[serde(default)]
    force: bool,
}

/// A request's volume and its options, whose `path` is from the volume's top. Its methods block.
struct Files {
    tree: Tree,
    options: Options,
}

impl FromRequestParts<Arc<Services>> for Files {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, service: &Arc<Services>) -> Reply<Self> {
        let Segment(id) = Segment::from_request_parts(parts, service).await?;
        let Query::<Options>(mut options) = Query::from_request_parts(parts, service).await?;
        if options.path.as_os_str().is_empty()
            || options.path.components().any(|part| part == Component::ParentDir)
        {
            return Err(Code::BadRequest.with("the request needs a `path` that has no `..` in it").into());
        }
        options.path =
            options.path.components().filter(|part| matches!(part, Component::Normal(_))).collect();
        Ok(Self { tree: service.volumes().tree(service.volumes().get(&id)?)?, options })
    }
}

fn name(path: &Path) -> Name {
    path.file_name().unwrap_or_default().as_bytes().into()
}

fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

fn place(path: &Path) -> Place {
    Place { path: path.as_os_str().as_bytes().into(), id: None }
}

fn is(file: &Attributes, kind: u32) -> bool {
    file.mode & libc::S_IFMT == kind
}

impl Files {
    /// Runs `work` on a thread that may block.
    async fn run<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self, &Path) -> io::Result<T> + Send + 'static,
    ) -> Reply<T> {
        let files = self.clone();
        blocking(move || work(&files, &files.options.path)).await.map_err(|error| {
            let code = match error.kind() {
                io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => Code::FileNotFound,
                io::ErrorKind::AlreadyExists | io::ErrorKind::IsADirectory => Code::Conflict,
                io::ErrorKind::StorageFull => Code::NoDiskSpace,
                _ => Code::BadRequest,
            };
            Failure(
                code.with(format!("cannot use /{:.300} in the volume: {error}", self.options.path.display())),
            )
        })
    }

    fn call_at(&self, file: Place, action: Action, data: &[u8]) -> io::Result<(Answer, Vec<u8>)> {
        self.tree.carry_out("", Call { mount: String::new(), file, action, is_repeat: false }, data)
    }

    fn call(&self, path: &Path, action: Action) -> io::Result<(Answer, Vec<u8>)> {
        self.call_at(place(path), action, &[])
    }

    fn stat(&self, path: &Path) -> io::Result<Attributes> {
        match self.call(path, Action::Stat)? {
            (Answer::Attributes(file), _) => Ok(file),
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
    }

    fn describe(&self, path: &Path) -> io::Result<Json<Value>> {
        let file = self.stat(path)?;
        let kinds = [(libc::S_IFREG, "file"), (libc::S_IFDIR, "directory"), (libc::S_IFLNK, "symlink")];
        let time = |(seconds, nanos): Time| {
            jiff::Timestamp::new(seconds, nanos.cast_signed() / 1000 * 1000).unwrap_or_default().to_string()
        };
        let mut description = json!({
            "name": path.file_name().map_or("/".into(), |name| name.to_string_lossy()),
            "path": format!("/{}", path.display()),
            "type": kinds.iter().find(|(kind, _)| is(&file, *kind)).map_or("unknown", |(_, word)| word),
            "size": file.size,
            "mode": file.mode & 0o7777,
            "uid": file.uid,
            "gid": file.gid,
            "atime": time(file.accessed),
            "mtime": time(file.modified),
            "ctime": time(file.changed),
        });
        if is(&file, libc::S_IFLNK) {
            description["target"] = String::from_utf8_lossy(&self.call(path, Action::ReadLink)?.1).into();
        }
        Ok(Json(description))
    }

    /// What is in a directory, to that depth. Each directory comes before its contents.
    fn below(&self, top: &Path, depth: u32) -> io::Result<Vec<(PathBuf, bool)>> {
        let (mut found, mut dirs) = (Vec::new(), vec![(top.to_owned(), 1, 0)]);
        while let Some((dir, level, from)) = dirs.pop() {
            let (Answer::Entries(entries), _) = self.call(&dir, Action::List { from })? else { continue };
            dirs.extend(entries.last().map(|last| (dir.clone(), level, last.next)));
            for entry in entries.iter().filter(|entry| entry.name.path().file_name().is_some()) {
                let (path, is_dir) =
                    (dir.join(entry.name.path()), entry.mode & libc::S_IFMT == libc::S_IFDIR);
                dirs.extend((is_dir && level < depth).then(|| (path.clone(), level + 1, 0)));
                found.push((path, is_dir));
            }
            if found.len() > MOST_ENTRIES {
                return Err(io::Error::other(format!(
                    "it has over {MOST_ENTRIES} files; use it from a sandbox"
                )));
            }
        }
        Ok(found)
    }

    fn make(&self, path: &Path, kind: u32, usual_mode: u32) -> io::Result<()> {
        let Options { uid, gid, mode, .. } = self.options;
        let (mode, uid, gid) =
            (kind | mode.unwrap_or(usual_mode) & 0o7777, uid.unwrap_or(0), gid.unwrap_or(0));
        self.call(parent(path), Action::Make { name: name(path), mode, uid, gid }).map(drop)
    }

    fn remove(&self, path: &Path, is_dir: bool) -> io::Result<()> {
        self.call(parent(path), Action::Remove { name: name(path), is_dir }).map(drop)
    }

    /// Makes a change to a directory's entries durable.
    fn sync_parent(&self, path: &Path) -> io::Result<()> {
        self.call(parent(path), Action::Sync).map(drop)
    }
}

/// An upload's file until all of it has come. Dropping this removes it.
struct Draft(Arc<Files>, PathBuf);

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = tokio::task::block_in_place(|| self.0.remove(&self.1, false));
    }
}

async fn stat(files: Files) -> Reply<Json<Value>> {
    Arc::new(files).run(Files::describe).await
}

async fn change(files: Files, Body(Options { mode, uid, gid, .. }): Body<Options>) -> Reply<Json<Value>> {
    let action = Action::Change(Changes { mode, uid, gid, ..Changes::default() });
    Arc::new(files).run(|files, path| files.call(path, action).and_then(|_| files.describe(path))).await
}

async fn remove(files: Files) -> Reply<StatusCode> {
    let remove = |files: &Files, path: &Path| {
        if path.as_os_str().is_empty() {
            return Err(io::Error::other("its top directory cannot be removed"));
        }
        let is_dir = is(&files.stat(path)?, libc::S_IFDIR);
        let inside = if is_dir { files.below(path, u32::MAX)? } else { Vec::new() };
        inside.iter().rev().try_for_each(|(path, is_dir)| files.remove(path, *is_dir))?;
        files.remove(path, is_dir).and_then(|()| files.sync_parent(path))
    };
    Arc::new(files).run(remove).await.map(|()| StatusCode::NO_CONTENT)
}

async fn list(files: Files) -> Reply<Json<Vec<Value>>> {
    let list = |files: &Files, path: &Path| {
        let mut found = files.below(path, files.options.depth.unwrap_or(1))?;
        found.sort();
        // A sandbox may be removing files meanwhile.
        Ok(Json(found.iter().filter_map(|(path, _)| Some(files.describe(path).ok()?.0)).collect()))
    };
    Arc::new(files).run(list).await
}

async fn make_dir(files: Files) -> Reply<(StatusCode, Json<Value>)> {
    let make = |files: &Files, path: &Path| {
        let force = files.options.force;
        let wanted = Vec::from_iter(path.ancestors().take(if force { usize::MAX } else { 1 }));
        for dir in wanted.into_iter().rev() {
            if !force || !files.stat(dir).is_ok_and(|found| is(&found, libc::S_IFDIR)) {
                files.make(dir, libc::S_IFDIR, 0o755).and_then(|()| files.sync_parent(dir))?;
            }
        }
        files.describe(path)
    };
    Ok((StatusCode::CREATED, Arc::new(files).run(make).await?))
}

async fn read(files: Files) -> Reply<axum::body::Body> {
    let files = Arc::new(files);
    let regular =
        |file: Attributes| is(&file, libc::S_IFREG).then_some(file.id).ok_or(io::ErrorKind::NotFound.into());
    let id = Some(files.run(move |files, path| files.stat(path).and_then(regular)).await?);
    let pieces = stream::try_unfold((files, 0), move |(files, offset)| async move {
        let action = Action::Read { offset, size: LARGEST_PIECE };
        let piece = files.run(move |files, path| files.call_at(Place { id, ..place(path) }, action, &[]));
        let (_, data) = piece.await.map_err(|Failure(error)| error)?;
        let next = offset + data.len() as u64;
        anyhow::Ok((next > offset).then_some((data, (files, next))))
    });
    Ok(axum::body::Body::from_stream(pieces))
}

async fn write(files: Files, body: axum::body::Body) -> Reply<(StatusCode, Json<Value>)> {
    let (files, mut pieces) = (Arc::new(files), body.into_data_stream());
    let draft = Arc::new(Draft(
        files.clone(),
        parent(&files.options.path).join(format!(".torpor-upload-{}", Id::random())),
    ));
    let own = draft.clone();
    files.run(move |files, _| files.make(&own.1, libc::S_IFREG, 0o644)).await?;
    while let Some(data) = pieces.try_next().await? {
        let (own, action) = (draft.clone(), Action::Write { offset: 0, appends: true });
        files.run(move |files, _| files.call_at(place(&own.1), action, &data)).await?;
    }
    let finish = move |files: &Files, path: &Path| {
        files.call(&draft.1, Action::Sync)?;
        let (dir, replaces) = (parent(path), files.options.force);
        files.call(
            dir,
            Action::Rename { name: name(&draft.1), to: place(dir), new_name: name(path), replaces },
        )?;
        files.sync_parent(path).and_then(|()| files.describe(path))
    };
    Ok((StatusCode::CREATED, files.run(finish).await?))
}
