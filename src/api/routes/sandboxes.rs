//! A sandbox's lifecycle and figures.

use axum::{Json, extract::State, http::StatusCode, response::Response};
use torpor_system::error::Code;
use utoipa_axum::routes;

use super::{Router, Service, json_array};
use crate::{
    api::{
        error::Reply,
        extract::{Body, Query, Sandbox, Segment},
        wire::{
            self, CreateRequest, ForkRequest, IdleRequest, LabelsRequest, MOST_FORKS, PauseQuery, PauseReply,
            RollbackRequest, SnapshotRequest, Template,
        },
    },
    backend::{Logs, SnapshotSizes},
    metrics::Metrics,
    sandbox::SandboxInfo,
};

pub fn routes() -> Router {
    Router::new()
        .routes(routes!(create, list))
        .routes(routes!(inspect, kill))
        .routes(routes!(pause))
        .routes(routes!(resume))
        .routes(routes!(set_idle))
        .routes(routes!(set_labels))
        .routes(routes!(snapshot))
        .routes(routes!(rollback))
        .routes(routes!(reboot))
        .routes(routes!(logs))
        .routes(routes!(fork))
        .routes(routes!(diff))
        .routes(routes!(sizes))
        .routes(routes!(metrics))
}

/// Create a sandbox.
///
/// It waits for room in the memory budget, or in CAPE's queue. After a failure, or if the client leaves first,
/// no sandbox exists.
#[utoipa::path(post, path = "/v1/sandboxes", request_body = Option<CreateRequest>,
    responses((status = 201, description = "It answers commands", body = SandboxInfo)))]
async fn create(
    State(service): Service,
    Body(request): Body<CreateRequest>,
) -> Reply<(StatusCode, Json<SandboxInfo>)> {
    Ok((StatusCode::CREATED, Json(service.factory.create(request.try_into()?).await?)))
}

/// List the sandboxes, oldest first.
#[utoipa::path(get, path = "/v1/sandboxes", responses((status = 200, description = "All of them", body = [SandboxInfo])))]
async fn list(State(service): Service) -> Response {
    json_array(service.sandboxes.list())
}

/// Describe a sandbox. This never waits for an operation.
#[utoipa::path(get, path = "/v1/sandboxes/{id}", params(("id" = String, Path)),
    responses((status = 200, description = "The sandbox", body = SandboxInfo)))]
async fn inspect(Sandbox(sandbox): Sandbox) -> Json<SandboxInfo> {
    Json(sandbox.info())
}

/// Kill a sandbox in any state, cutting into whatever it is doing.
///
/// A CAPE sandbox stays listed, as failed, for as long as its request may be live. If a sandbox's files cannot be
/// removed, this request fails, and the sandbox also stays listed.
#[utoipa::path(delete, path = "/v1/sandboxes/{id}", params(("id" = String, Path)),
    responses((status = 204, description = "Its process and files are gone, or were already")))]
async fn kill(State(service): Service, Segment(id): Segment) -> Reply<StatusCode> {
    if let Ok(sandbox) = service.sandboxes.get(&id) {
        sandbox.kill().await?;
    }
    Ok(StatusCode::NO_CONTENT)
}

/// Pause a sandbox to disk.
///
/// Running commands wait, and go on at the next resume. File operations and forwarded connections end with the error
/// `interrupted`. After a failure the sandbox is still running.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/pause", params(("id" = String, Path), PauseQuery),
    responses((status = 200, description = "The snapshot is durable and the VMM is gone, or was already", body = PauseReply)))]
async fn pause(
    Sandbox(sandbox): Sandbox,
    Query(query): Query<PauseQuery>,
    _: Body<wire::Nothing>,
) -> Reply<Json<PauseReply>> {
    let paused = sandbox.pause().await?;
    let snapshot_sizes = sandbox.recorded_sizes().filter(|_| query.sizes == Some(true));
    Ok(Json(PauseReply { sandbox: paused, snapshot_sizes }))
}

/// Resume a sandbox.
///
/// It waits for room in the memory budget. After a failure the sandbox is still paused.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/resume", params(("id" = String, Path)),
    responses((status = 200, description = "The guest has answered, or was running already", body = SandboxInfo)))]
async fn resume(Sandbox(sandbox): Sandbox, _: Body<wire::Nothing>) -> Reply<Json<SandboxInfo>> {
    Ok(Json(sandbox.resume().await?))
}

/// Change a sandbox's timers. This resets its idle time, and does not wake it.
#[utoipa::path(put, path = "/v1/sandboxes/{id}/idle", params(("id" = String, Path)), request_body = IdleRequest,
    responses((status = 200, description = "The sandbox", body = SandboxInfo)))]
async fn set_idle(Sandbox(sandbox): Sandbox, Body(request): Body<IdleRequest>) -> Reply<Json<SandboxInfo>> {
    Ok(Json(sandbox.set_timers(request.try_into()?).await?))
}

/// Replace a sandbox's labels. This does not wake it.
#[utoipa::path(put, path = "/v1/sandboxes/{id}/metadata", params(("id" = String, Path)), request_body = LabelsRequest,
    responses((status = 200, description = "They are durable", body = SandboxInfo)))]
async fn set_labels(
    Sandbox(sandbox): Sandbox,
    Body(request): Body<LabelsRequest>,
) -> Reply<Json<SandboxInfo>> {
    Ok(Json(sandbox.set_labels(wire::check_labels(Some(request.metadata))?).await?))
}

/// Save a running or paused sandbox's memory and disk, leaving it as it was.
///
/// The snapshot outlives the sandbox. It is listed, used and removed as a template.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/snapshots", params(("id" = String, Path)),
    request_body = Option<SnapshotRequest>,
    responses((status = 201, description = "It is durable", body = Template)))]
async fn snapshot(
    State(service): Service,
    Sandbox(sandbox): Sandbox,
    Body(request): Body<SnapshotRequest>,
) -> Reply<(StatusCode, Json<Template>)> {
    Ok((
        StatusCode::CREATED,
        Json(
            service
                .templates
                .snapshot(sandbox, request.name, request.replace == Some(true))
                .await?
                .as_ref()
                .into(),
        ),
    ))
}

/// Replace a sandbox's memory and disk, and its commands' user, directory and variables, with a snapshot's.
///
/// With no snapshot, the sandbox goes back to its last pause, or to its start if it has never been paused.
///
/// A paused sandbox stays paused; a running or failed one is resumed. If the snapshot is refused, nothing changes.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/rollback", params(("id" = String, Path)),
    request_body = Option<RollbackRequest>, responses((status = 200, description = "The sandbox", body = SandboxInfo)))]
async fn rollback(
    State(service): Service,
    Sandbox(sandbox): Sandbox,
    Body(request): Body<RollbackRequest>,
) -> Reply<Json<SandboxInfo>> {
    sandbox.info().backend.check_saves("rollback")?;
    let snapshot = match (request.snapshot, request.call) {
        (Some(_), Some(_)) => return Err(Code::BadRequest.with("give either snapshot or call").into()),
        (None, Some(number)) => Some(service.templates.checkpoint_of_call(&sandbox, number)?),
        (name, None) => name.map(|name| service.templates.store.get(&name)).transpose()?,
    };
    Ok(Json(sandbox.rollback(snapshot).await?))
}

/// Boot a sandbox afresh on its own disk. Its files are kept, and its memory and processes are lost.
///
/// Other requests wait for it. If the reboot fails, the disk is unchanged, but a sandbox that was running may now be
/// `failed`.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/reboot", params(("id" = String, Path)),
    request_body = wire::RebootRequest, responses((status = 200, description = "It answers commands", body = SandboxInfo)))]
async fn reboot(
    Sandbox(sandbox): Sandbox,
    Body(request): Body<wire::RebootRequest>,
) -> Reply<Json<SandboxInfo>> {
    let sizing = crate::template::Sizing::asked(request.cpu, request.memory, request.disk)?;
    Ok(Json(sandbox.reboot(request.force == Some(true), sizing).await?))
}

/// Give the last 64 KiB of the guest's console, and of the VMM's log. This wakes nothing.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/logs", params(("id" = String, Path)),
    responses((status = 200, description = "Both", body = Logs)))]
async fn logs(Sandbox(sandbox): Sandbox) -> Json<Logs> {
    Json(sandbox.logs().await)
}

/// Fork a running or paused sandbox `count` times. The original is unchanged.
///
/// The forks inherit its labels, environment, timers and policy, and each sends again any call to a model that has had no reply yet.
/// If any fork fails, or the client disconnects first, none is
/// kept.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/fork", params(("id" = String, Path)), request_body = Option<ForkRequest>,
    responses((status = 201, description = "Each answers commands", body = [SandboxInfo])))]
async fn fork(
    State(service): Service,
    Sandbox(sandbox): Sandbox,
    Body(request): Body<ForkRequest>,
) -> Reply<(StatusCode, Json<Vec<SandboxInfo>>)> {
    let count = request.count.unwrap_or(1);
    if !(1..=MOST_FORKS).contains(&count) {
        return Err(Code::BadRequest.with(format!("count must be from 1 to {MOST_FORKS}")).into());
    }
    let mut labels = sandbox.info().metadata;
    labels.extend(request.metadata.unwrap_or_default());
    Ok((
        StatusCode::CREATED,
        Json(service.factory.fork(sandbox, count, wire::check_labels(Some(labels))?, request.call).await?),
    ))
}

/// List the files that a sandbox has added, changed and removed, sorted by path.
///
/// The daemon reads both disks itself, so nothing that runs in a guest has a say in the answer. A paused sandbox stays
/// paused.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/diff", params(("id" = String, Path), wire::DiffQuery),
    responses((status = 200, description = "The differences", body = [torpor_diff::Change])))]
async fn diff(
    State(service): Service,
    Sandbox(sandbox): Sandbox,
    Query(query): Query<wire::DiffQuery>,
) -> Reply<Response> {
    Ok(json_array(service.diff(sandbox, query.other).await?.into_iter()))
}

/// Give the sizes of the checkpoint of the last pause. They are measured again after any merge or packing.
///
/// `exclusive_bytes` is measured now.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/snapshot-sizes", params(("id" = String, Path)),
    responses((status = 200, description = "Null before the first pause", body = Option<SnapshotSizes>)))]
async fn sizes(State(service): Service, Sandbox(sandbox): Sandbox) -> Json<Option<SnapshotSizes>> {
    Json(service.sizes(&sandbox).await)
}

/// Measure a sandbox. This does not wake it, or reset its idle time.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/metrics", params(("id" = String, Path)),
    responses((status = 200, description = "Its figures", body = Metrics)))]
async fn metrics(Sandbox(sandbox): Sandbox) -> Json<Metrics> {
    Json(sandbox.metrics().await)
}
