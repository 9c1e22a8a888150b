//! Volumes.

use axum::{Json, extract::State, http::StatusCode};
use torpor_system::blocking;
use torpor_volumes::Volume;
use utoipa_axum::routes;

use super::{Router, Service};
use crate::{
    api::{
        error::Reply,
        extract::{Body, Segment},
        wire::{VolumeInfo, VolumeRequest},
    },
    sandbox::Services,
};

pub fn routes() -> Router {
    Router::new().routes(routes!(create_volume, list_volumes)).routes(routes!(inspect_volume, remove_volume))
}

/// This blocks.
fn describe(service: &Services, volume: &Volume) -> VolumeInfo {
    let record = volume.record.clone();
    let users = service
        .sandboxes
        .list()
        .filter(|sandbox| sandbox.mounts.iter().any(|mount| mount.volume.as_ref() == Some(&record.name)));
    VolumeInfo {
        id: volume.id().clone(),
        sandboxes: users.map(|sandbox| sandbox.id).collect(),
        name: record.name,
        created_at: record.created_at,
        size_bytes: record.size.0,
        used_bytes: volume.used(),
        path: volume.files(),
    }
}

/// Create an empty volume, which sandboxes can mount.
#[utoipa::path(post, path = "/v1/volumes", request_body = VolumeRequest,
    responses((status = 201, description = "It is durable", body = VolumeInfo)))]
async fn create_volume(
    State(service): Service,
    Body(VolumeRequest { name, size }): Body<VolumeRequest>,
) -> Reply<(StatusCode, Json<VolumeInfo>)> {
    let created = blocking(move || service.volumes().create(name, size).map(|new| describe(&service, &new)));
    Ok((StatusCode::CREATED, Json(created.await?)))
}

/// List the volumes, by name.
#[utoipa::path(get, path = "/v1/volumes", responses((status = 200, description = "All of them", body = [VolumeInfo])))]
async fn list_volumes(State(service): Service) -> Json<Vec<VolumeInfo>> {
    Json(
        blocking(move || service.volumes().list().iter().map(|volume| describe(&service, volume)).collect())
            .await,
    )
}

/// Describe a volume, by name or id.
#[utoipa::path(get, path = "/v1/volumes/{name}", params(("name" = String, Path)),
    responses((status = 200, description = "The volume", body = VolumeInfo)))]
async fn inspect_volume(State(service): Service, Segment(name): Segment) -> Reply<Json<VolumeInfo>> {
    let volume = service.volumes().get(&name)?;
    Ok(Json(blocking(move || describe(&service, &volume)).await))
}

/// Remove a volume and its files, by name or id. This is refused while a sandbox mounts it.
#[utoipa::path(delete, path = "/v1/volumes/{name}", params(("name" = String, Path)),
    responses((status = 204, description = "It is gone")))]
async fn remove_volume(State(service): Service, Segment(name): Segment) -> Reply<StatusCode> {
    blocking(move || service.volumes().remove(&name)).await?;
    Ok(StatusCode::NO_CONTENT)
}
