//! A guest's files: envd's `/files`, and its `filesystem.Filesystem` service.

use std::io;

use async_compression::tokio::bufread::GzipDecoder;
use axum::{
    Json,
    extract::{DefaultBodyLimit, Request},
    http::{HeaderMap, header},
    response::IntoResponse,
    routing::{get, post},
};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio_util::io::{ReaderStream, StreamReader};
use torpor_protocol::{Ability, DATA_BYTES, FileAction, FileEntry, FileKind, Metadata, Name};
use torpor_system::error::{Code, Coded};

use super::{
    Routes,
    access::Signed,
    caller::{self, Sdk, Target, User},
    entries::describe,
    form::{Form, Part},
    not_supported,
};
use crate::{
    api::{
        error::Reply,
        extract::{Body, Query},
    },
    guest::Upload,
    sandbox::{GuestClient, Handle},
};

/// The most that a listing may hold in memory, at any depth.
const LISTING_BYTES: usize = 32 << 20;

pub fn routes() -> Routes {
    Routes::new()
        .route("/files", get(read).post(write).layer(DefaultBodyLimit::disable()))
        .route("/filesystem.Filesystem/Stat", post(stat))
        .route("/filesystem.Filesystem/ListDir", post(list))
        .route("/filesystem.Filesystem/MakeDir", post(make_dir))
        .route("/filesystem.Filesystem/Move", post(rename))
        .route("/filesystem.Filesystem/Remove", post(remove))
}

#[derive(Deserialize)]
struct Transfer {
    path: Option<String>,
    username: Option<String>,
}

/// Protobuf's JSON leaves out an empty string.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Place {
    path: String,
    depth: u32,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Move {
    source: String,
    destination: String,
}

/// A guest's files, as one of its users.
struct Files {
    client: GuestClient,
    user: Option<String>,
    /// For each file that is written.
    metadata: Metadata,
}

impl Files {
    async fn of(sandbox: &Handle, user: Option<String>) -> anyhow::Result<Self> {
        Ok(Self { client: sandbox.client().await?, user, metadata: Metadata::new() })
    }

    async fn act(
        &self,
        action: FileAction,
        path: &str,
        contents: Option<Upload>,
    ) -> Result<Vec<FileEntry>, Coded> {
        let entries = self.client.file(action, named(path)?, self.user.clone(), contents).await;
        entries.map(|listing| listing.entries).map_err(|error| match Coded::from(&error) {
            // Something is in the way. To e2b a conflict would mean that all is as it wanted.
            Coded { code: Code::Conflict, message, .. } => Code::BadRequest.with(message),
            other => other,
        })
    }

    async fn one(
        &self,
        action: FileAction,
        path: &str,
        contents: Option<Upload>,
    ) -> Result<FileEntry, Coded> {
        let entry = self.act(action, path, contents).await?.pop();
        entry.ok_or_else(|| Code::GuestFailed.with("the guest agent did not describe the file"))
    }

    async fn write(&self, path: &str, contents: Upload) -> Result<Value, Coded> {
        let mut entry = self.one(FileAction::Write { mode: None }, path, Some(contents)).await?;
        if entry.metadata != self.metadata {
            entry = self.one(FileAction::Annotate(self.metadata.clone()), path, None).await?;
        }
        let mut written = json!({ "name": entry.name, "path": entry.path, "type": "file" });
        if !entry.metadata.is_empty() {
            written["metadata"] = json!(entry.metadata);
        }
        Ok(written)
    }

    /// A part borrows its request, and an upload must own its bytes, so they pass through a channel.
    async fn write_part(&self, path: &str, mut part: Part<'_>) -> Result<Value, Coded> {
        let (sender, mut chunks) = mpsc::channel(1);
        let feed = async move {
            while let Some(chunk) = part.next().await {
                let failed = chunk.is_err();
                if sender.send(chunk).await.is_err() || failed {
                    break;
                }
            }
        };
        let contents = stream::poll_fn(move |context| chunks.poll_recv(context)).boxed();
        tokio::join!(self.write(path, contents), feed).0
    }
}

/// An empty path would be the user's home, which nobody means to remove or replace.
pub fn named(path: &str) -> Result<Name, Coded> {
    if path.is_empty() { Err(Code::BadRequest.with("a path may not be empty")) } else { Ok(path.into()) }
}

async fn read(Target(sandbox): Target, Query(query): Query<Transfer>) -> Reply<impl IntoResponse> {
    let path = named(&query.path.unwrap_or_default())?;
    let (_, contents) = sandbox.client().await?.read(FileAction::Read, path, query.username).await?;
    Ok(([(header::CONTENT_TYPE, "application/octet-stream")], axum::body::Body::from_stream(contents)))
}

/// The body is the file, or else a form with a part for each file.
async fn write(
    Target(sandbox): Target,
    Query(query): Query<Transfer>,
    request: Request,
) -> Reply<Json<Vec<Value>>> {
    let Transfer { mut path, username } = query;
    let is_for_one = path.is_some() && request.extensions().get::<Signed>().is_some();
    let (metadata, request) = (metadata(request.headers())?, decompress(request)?);
    let files = Files { metadata, ..Files::of(&sandbox, username).await? };
    if !files.metadata.is_empty() {
        files.client.require(Ability::Processes)?;
    }
    if !caller::text(request.headers(), "content-type").is_some_and(|kind| kind.starts_with("multipart/")) {
        let contents = request.into_body().into_data_stream().map_err(io::Error::other).boxed();
        return Ok(Json(vec![files.write(&path.unwrap_or_default(), contents).await?]));
    }
    let (mut form, mut written, mut bytes) = (Form::open(request).await?, Vec::new(), 0);
    while let Some(part) = form.next().await? {
        if bytes > LISTING_BYTES {
            let message =
                "the list of the files written is larger than the limit of 32 MiB; send fewer at once";
            return Err(Code::TooLarge.with(message).into());
        }
        if is_for_one && path.is_none() {
            return Err(Code::Forbidden.with("the signature is for one file").into());
        }
        let path = path.take().map_or_else(|| part_path(&part), Ok)?;
        let entry = files.write_part(&path, part).await?;
        bytes += entry.to_string().len();
        written.push(entry);
    }
    Ok(Json(written))
}

fn metadata(headers: &HeaderMap) -> Result<Metadata, Coded> {
    let mut metadata = Metadata::new();
    for (key, value) in
        headers.iter().filter_map(|(name, value)| Some((name.as_str().strip_prefix("x-metadata-")?, value)))
    {
        let value = value.to_str().ok().filter(|_| (1..=246).contains(&key.len()));
        let value = value.ok_or_else(|| {
            Code::BadRequest.with("metadata takes keys of 1 to 246 bytes, and ASCII values")
        })?;
        metadata.entry(key.into()).or_insert(value.into());
    }
    if metadata.iter().map(|(key, value)| 9 + key.len() + value.len()).sum::<usize>() > 4096 {
        return Err(Code::TooLarge.with("the metadata is larger than the limit of 4 KiB"));
    }
    Ok(metadata)
}

fn decompress(request: Request) -> Result<Request, Coded> {
    match caller::text(request.headers(), "content-encoding") {
        None | Some("identity") => Ok(request),
        Some("gzip") => Ok(request.map(|body| {
            let mut plain =
                GzipDecoder::new(StreamReader::new(body.into_data_stream().map_err(io::Error::other)));
            plain.multiple_members(true);
            axum::body::Body::from_stream(ReaderStream::with_capacity(plain, DATA_BYTES))
        })),
        Some(other) => Err(not_supported(format_args!("an upload that is compressed with {other:.40?}"))),
    }
}

/// httpx escapes quotes, backslashes and control characters in a part's name, but not `%` itself,
/// so the name that was meant cannot be told.
fn part_path(part: &Part) -> Result<String, Coded> {
    let name =
        part.file_name().ok_or_else(|| Code::BadRequest.with("a part of the form has no file name"))?;
    let escaped = |byte| name.contains(&format!("%{byte:02X}"));
    if name.contains('\\') || (0..b' ').chain([b'"']).any(escaped) {
        let message = format!("the name {name:.200?} is ambiguous in a form; write that file by itself");
        return Err(Code::BadRequest.with(message));
    }
    Ok(name.into())
}

async fn stat(Target(sandbox): Target, User(user): User, Body(place): Body<Place>) -> Reply<Json<Value>> {
    let entry = Files::of(&sandbox, user).await?.one(FileAction::Stat, &place.path, None).await?;
    Ok(Json(json!({ "entry": describe(&entry) })))
}

/// Follows a symlink only where it is the path that was asked for.
async fn list(Target(sandbox): Target, User(user): User, Body(place): Body<Place>) -> Reply<Json<Value>> {
    let files = Files::of(&sandbox, user).await?;
    let (mut pending, mut entries, mut bytes) = (vec![(place.path, 1)], Vec::new(), 0);
    while let Some((dir, depth)) = pending.pop() {
        let children = match files.act(FileAction::List, &dir, None).await {
            // It was removed since its parent was listed.
            Err(Coded { code: Code::FileNotFound, .. }) if depth > 1 => continue,
            children => children?,
        };
        for child in children {
            // The protocol has no way to name what is under a name that is not UTF-8.
            if child.kind == FileKind::Directory && child.name_bytes.is_none() && depth < place.depth {
                pending.push((child.path.clone(), depth + 1));
            }
            bytes += describe(&child).to_string().len();
            if bytes > LISTING_BYTES {
                return Err(Code::TooLarge.with("the listing is larger than the limit of 32 MiB").into());
            }
            entries.push(child);
        }
    }
    entries.sort_by(|a, b| a.path.cmp(&b.path));
    Ok(Json(json!({ "entries": entries.iter().map(describe).collect::<Vec<_>>() })))
}

async fn make_dir(
    Target(sandbox): Target,
    sdk: Sdk,
    User(user): User,
    Body(place): Body<Place>,
) -> Reply<Json<Value>> {
    let files = Files::of(&sandbox, user).await?;
    let existed = sdk == Sdk::E2b && files.one(FileAction::Stat, &place.path, None).await.is_ok();
    let entry = files.one(FileAction::MakeDir, &place.path, None).await?;
    // e2b turns this into False, where cubesandbox would raise.
    if existed {
        return Err(Code::Conflict.with("the directory exists already").into());
    }
    Ok(Json(json!({ "entry": describe(&entry) })))
}

async fn rename(Target(sandbox): Target, User(user): User, Body(request): Body<Move>) -> Reply<Json<Value>> {
    let action = FileAction::Rename { to: named(&request.destination)? };
    let entry = Files::of(&sandbox, user).await?.one(action, &request.source, None).await?;
    Ok(Json(json!({ "entry": describe(&entry) })))
}

async fn remove(Target(sandbox): Target, User(user): User, Body(place): Body<Place>) -> Reply<Json<Value>> {
    Files::of(&sandbox, user).await?.act(FileAction::Remove, &place.path, None).await?;
    Ok(Json(json!({})))
}
