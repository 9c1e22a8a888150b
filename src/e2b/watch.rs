//! Watching a directory. The watcher is the guest's, so it misses nothing at a pause, and it is no use of the sandbox.

use std::{convert::Infallible, sync::Arc};

use axum::{Json, http::HeaderMap, response::IntoResponse, routing::post};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};
use torpor_protocol::{Change, ChangeKind, FileAction, Operation, WatchAction};
use torpor_system::{
    error::{Code, Coded},
    id::Id,
};

use super::{
    Routes,
    caller::{Target, User},
    entries, errors, files, frames,
};
use crate::{
    api::{error::Reply, extract::Body},
    sandbox::{Handle, Parting},
};

/// Ends the id of a watcher whose events describe their files.
const WITH_ENTRIES: &str = "-entries";

pub fn routes() -> Routes {
    Routes::new()
        .route("/filesystem.Filesystem/WatchDir", post(follow))
        .route("/filesystem.Filesystem/CreateWatcher", post(create))
        .route("/filesystem.Filesystem/GetWatcherEvents", post(poll))
        .route("/filesystem.Filesystem/RemoveWatcher", post(remove))
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Watch {
    path: String,
    recursive: bool,
    include_entry: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Watcher {
    watcher_id: String,
}

/// Gives the watcher's id, and what removes it.
async fn start(
    sandbox: &Arc<Handle>,
    user: Option<String>,
    watch: Watch,
) -> anyhow::Result<(String, Parting)> {
    let id = format!("{}{}", Id::random(), if watch.include_entry { WITH_ENTRIES } else { "" });
    let (path, client) = (files::named(&watch.path)?, sandbox.client().await?);
    let parting = Parting::new(sandbox, Operation::Watch(id.clone(), WatchAction::Remove));
    let create = WatchAction::Create {
        dir: client.request(FileAction::Stat, path, user)?,
        recursive: watch.recursive,
    };
    sandbox.ask_guest(Operation::Watch(id.clone(), create), true).await?;
    Ok((id, parting))
}

async fn take(sandbox: &Handle, id: &str, from: Option<u64>) -> anyhow::Result<Vec<Value>> {
    let taken =
        sandbox.ask_guest(Operation::Watch(id.into(), WatchAction::Take(from)), from.is_none()).await?;
    let torpor_protocol::Reply::Changes(changes) = taken else {
        return Err(Code::GuestFailed.error("the guest agent did not list the changes"));
    };
    Ok(Vec::from_iter(changes.into_iter().map(|Change { kind, name, entry }| {
        let kind = match kind {
            ChangeKind::Create => "EVENT_TYPE_CREATE",
            ChangeKind::Write => "EVENT_TYPE_WRITE",
            ChangeKind::Remove => "EVENT_TYPE_REMOVE",
            ChangeKind::Rename => "EVENT_TYPE_RENAME",
            ChangeKind::Chmod => "EVENT_TYPE_CHMOD",
        };
        let entry = entry.as_ref().filter(|_| id.ends_with(WITH_ENTRIES)).map(entries::describe);
        json!({ "name": name, "type": kind, "entry": entry })
    })))
}

async fn follow(
    Target(sandbox): Target,
    User(user): User,
    headers: HeaderMap,
    body: axum::body::Body,
) -> Reply<impl IntoResponse> {
    let (watch, seat) = (frames::request(&headers, body).await?, sandbox.seat()?);
    let (id, parting) = start(&sandbox, user, watch).await?;
    let batches = stream::unfold(Some((sandbox, id, 0, (parting, seat))), |open| async move {
        let (sandbox, id, from, held) = open?;
        let events = match take(&sandbox, &id, Some(from)).await {
            Ok(events) => events,
            Err(error) => return Some((errors::last_frame(&Coded::from(&error)), None)),
        };
        let next = from + events.len() as u64;
        let keepalive = events.is_empty().then(|| json!({ "keepalive": {} }));
        let messages = events.into_iter().map(|event| json!({ "filesystem": event })).chain(keepalive);
        let batch = Bytes::from_iter(messages.flat_map(|message| frames::message(&message)));
        Some((batch, Some((sandbox, id, next, held))))
    });
    let all = stream::iter([frames::message(&json!({ "start": {} }))]).chain(batches);
    Ok((frames::CONTENT_TYPE, axum::body::Body::from_stream(all.map(Ok::<_, Infallible>))))
}

async fn create(Target(sandbox): Target, User(user): User, Body(watch): Body<Watch>) -> Reply<Json<Value>> {
    let (id, mut parting) = start(&sandbox, user, watch).await?;
    parting.cancel();
    Ok(Json(json!({ "watcherId": id })))
}

async fn poll(Target(sandbox): Target, Body(watcher): Body<Watcher>) -> Reply<Json<Value>> {
    Ok(Json(json!({ "events": take(&sandbox, &watcher.watcher_id, None).await? })))
}

async fn remove(Target(sandbox): Target, Body(watcher): Body<Watcher>) -> Reply<Json<Value>> {
    sandbox.ask_guest(Operation::Watch(watcher.watcher_id, WatchAction::Remove), true).await?;
    Ok(Json(json!({})))
}
