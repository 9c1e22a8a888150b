//! A guest's files. Each route wakes a paused sandbox.

use std::io;

use axum::{
    Json,
    body::Body,
    extract::FromRequestParts,
    http::{StatusCode, header, request::Parts},
    response::{IntoResponse, Response},
};
use futures_util::{StreamExt, TryStreamExt};
use torpor_protocol::{FileAction, FileEntry, Name};
use torpor_system::error::{Code, Coded};
use utoipa_axum::routes;

use super::{Router, json_array};
use crate::{
    api::{
        error::{Failure, Reply},
        extract::{Query, Sandbox},
        wire::FileQuery,
    },
    guest::{Listing, Upload},
};

pub fn routes() -> Router {
    Router::new()
        .routes(routes!(read_file, write_file, remove_file))
        .routes(routes!(read_tree, write_tree))
        .routes(routes!(stat_file))
        .routes(routes!(list_files))
        .routes(routes!(make_dir))
        .routes(routes!(make_symlink))
        .routes(routes!(make_link))
        .routes(routes!(make_node))
        .routes(routes!(set_attributes))
        .routes(routes!(rename_file))
}

/// A [`FileQuery`], with its paths as the bytes that were sent.
struct Place {
    path: Name,
    to: Option<Name>,
    user: Option<String>,
    mode: Option<String>,
}

impl<S: Sync> FromRequestParts<S> for Place {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Failure> {
        let Query(FileQuery { path, user, mode, .. }) = Query::from_request_parts(parts, state).await?;
        let exact = |key: &str| {
            let value = parts.uri.query()?.split('&').find_map(|pair| pair.strip_prefix(key))?;
            Some(Name::from(
                percent_encoding::percent_decode_str(&value.replace('+', " ")).collect::<Vec<_>>(),
            ))
        };
        Ok(Self { path: exact("path=").unwrap_or(path.into()), to: exact("to="), user, mode })
    }
}

impl Place {
    fn mode(&self) -> Result<Option<u32>, Coded> {
        let mode = self.mode.as_ref().map(|octal| u32::from_str_radix(octal, 8)).transpose();
        mode.map_err(|_| Code::BadRequest.with("mode must be octal, such as 644"))
    }
}

async fn act(
    Sandbox(sandbox): Sandbox,
    action: FileAction,
    query: Place,
    contents: Option<Upload>,
) -> Reply<Listing> {
    if query.path.path().as_os_str().is_empty() {
        return Err(Code::BadRequest.with("path may not be empty").into());
    }
    Ok(sandbox.client().await?.file(action, query.path, query.user, contents).await?)
}

fn only(mut listing: Listing) -> Reply<Json<FileEntry>> {
    Ok(Json(
        listing
            .entries
            .pop()
            .ok_or_else(|| Code::GuestFailed.with("the guest agent did not describe the file"))?,
    ))
}

fn destination(query: &Place) -> Result<Name, Coded> {
    query.to.clone().ok_or_else(|| Code::BadRequest.with("the query needs `to`"))
}

/// Read a regular file.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/files", params(("id" = String, Path), FileQuery),
    responses((status = 200, description = "Its contents", body = String, content_type = "application/octet-stream")))]
async fn read_file(Sandbox(sandbox): Sandbox, query: Place) -> Reply<impl IntoResponse> {
    let (_, contents) = sandbox.client().await?.read(FileAction::Read, query.path, query.user).await?;
    Ok(([(header::CONTENT_TYPE, "application/octet-stream")], Body::from_stream(contents)))
}

/// Read a directory's files, directories and symlinks, as a tar archive.
///
/// The directory has the name `.` there, and so has a single file. The guest makes the archive, so unpack it as a stranger's.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/files/tar", params(("id" = String, Path), FileQuery),
    responses((status = 200, description = "Its paths are from the directory", body = String, content_type = "application/x-tar")))]
async fn read_tree(Sandbox(sandbox): Sandbox, query: Place) -> Reply<impl IntoResponse> {
    let (_, archive) = sandbox.client().await?.read(FileAction::Pack, query.path, query.user).await?;
    Ok(([(header::CONTENT_TYPE, "application/x-tar")], Body::from_stream(archive)))
}

/// Unpack a tar archive into a directory, which is made if need be.
///
/// Directories are merged with those that are there, and other files are replaced. The call's user owns them all.
#[utoipa::path(put, path = "/v1/sandboxes/{id}/files/tar", params(("id" = String, Path), FileQuery),
    request_body(content = String, content_type = "application/x-tar"),
    responses((status = 200, description = "The directory", body = FileEntry)))]
async fn write_tree(sandbox: Sandbox, query: Place, body: Body) -> Reply<Json<FileEntry>> {
    let owner = Some(query.user.clone().or(sandbox.0.profile().defaults.user).unwrap_or_default());
    let archive = body.into_data_stream().map_err(io::Error::other).boxed();
    only(act(sandbox, FileAction::Unpack { owner }, query, Some(archive)).await?)
}

/// Write a file, making its directories.
///
/// Links are written through. An upload that is cut short, or does not fit, leaves the old contents.
#[utoipa::path(put, path = "/v1/sandboxes/{id}/files", params(("id" = String, Path), FileQuery),
    request_body(content = String, content_type = "application/octet-stream"),
    responses((status = 200, description = "The file", body = FileEntry)))]
async fn write_file(sandbox: Sandbox, query: Place, body: Body) -> Reply<Json<FileEntry>> {
    let mode = query.mode()?;
    let contents = body.into_data_stream().map_err(io::Error::other).boxed();
    only(act(sandbox, FileAction::Write { mode }, query, Some(contents)).await?)
}

/// Remove a file or a whole directory.
#[utoipa::path(delete, path = "/v1/sandboxes/{id}/files", params(("id" = String, Path), FileQuery),
    responses((status = 204, description = "It is gone, or was already")))]
async fn remove_file(sandbox: Sandbox, query: Place) -> Reply<StatusCode> {
    act(sandbox, FileAction::Remove, query, None).await.map(|_| StatusCode::NO_CONTENT)
}

/// Describe a file, without following a symlink.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/files/stat", params(("id" = String, Path), FileQuery),
    responses((status = 200, description = "The file", body = FileEntry)))]
async fn stat_file(sandbox: Sandbox, query: Place) -> Reply<Json<FileEntry>> {
    only(act(sandbox, FileAction::Stat, query, None).await?)
}

/// List a directory.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/files/list", params(("id" = String, Path), FileQuery),
    responses((status = 200, description = "Its entries, in no order", body = [FileEntry])))]
async fn list_files(sandbox: Sandbox, query: Place) -> Reply<Response> {
    let Listing { entries, allowance } = act(sandbox, FileAction::List, query, None).await?;
    Ok(json_array(entries.into_iter().inspect(move |_| _ = &allowance)))
}

/// Make a directory and its parents, if they are missing.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/files/mkdir", params(("id" = String, Path), FileQuery),
    responses((status = 200, description = "The directory", body = FileEntry)))]
async fn make_dir(sandbox: Sandbox, query: Place) -> Reply<Json<FileEntry>> {
    let action = query.mode()?.map_or(FileAction::MakeDir, |mode| FileAction::MakeDirWith { mode });
    only(act(sandbox, action, query, None).await?)
}

/// Make a symlink.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/files/symlink", params(("id" = String, Path), FileQuery),
    responses((status = 200, description = "The link", body = FileEntry)))]
async fn make_symlink(sandbox: Sandbox, query: Place) -> Reply<Json<FileEntry>> {
    only(act(sandbox, FileAction::Symlink { target: destination(&query)? }, query, None).await?)
}

/// Make a hard link, in place of any file that has its name.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/files/link", params(("id" = String, Path), FileQuery),
    responses((status = 200, description = "The file, under its new name", body = FileEntry)))]
async fn make_link(sandbox: Sandbox, query: Place) -> Reply<Json<FileEntry>> {
    only(act(sandbox, FileAction::Link { original: destination(&query)? }, query, None).await?)
}

/// Make a FIFO or a device, in place of any file that has its name.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/files/mknod", params(("id" = String, Path), FileQuery),
    responses((status = 200, description = "The file", body = FileEntry)))]
async fn make_node(sandbox: Sandbox, query: Place, Query(rest): Query<FileQuery>) -> Reply<Json<FileEntry>> {
    let is_special = |mode: &u32| [libc::S_IFIFO, libc::S_IFCHR, libc::S_IFBLK].contains(&(mode & !0o7777));
    let mode = query.mode()?.filter(is_special).ok_or_else(|| {
        Code::BadRequest.with("mode must have the type of a FIFO or a device, as in 10644, 20644 or 60644")
    })?;
    only(act(sandbox, FileAction::MakeNode { mode, device: rest.device.unwrap_or(0) }, query, None).await?)
}

/// Set a file's mode, modification time or capabilities, without following a symlink.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/files/attributes", params(("id" = String, Path), FileQuery),
    responses((status = 200, description = "The file", body = FileEntry)))]
async fn set_attributes(
    sandbox: Sandbox,
    query: Place,
    Query(rest): Query<FileQuery>,
) -> Reply<Json<FileEntry>> {
    let capabilities = rest.capabilities.map(hex::decode).transpose();
    let action = FileAction::SetAttributes {
        mode: query.mode()?,
        modified: rest.modified.map(|seconds| (seconds, rest.modified_nanos.unwrap_or(0))),
        capabilities: capabilities.map_err(|_| Code::BadRequest.with("capabilities must be in hex"))?,
    };
    only(act(sandbox, action, query, None).await?)
}

/// Rename a file or a directory.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/files/rename", params(("id" = String, Path), FileQuery),
    responses((status = 200, description = "It, under its new name", body = FileEntry)))]
async fn rename_file(sandbox: Sandbox, query: Place) -> Reply<Json<FileEntry>> {
    only(act(sandbox, FileAction::Rename { to: destination(&query)? }, query, None).await?)
}
