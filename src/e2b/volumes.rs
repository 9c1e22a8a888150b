//! Volumes, and the two ways in which a create asks for mounts.

use axum::{
    Extension, Json,
    extract::State,
    http::StatusCode,
    routing::{get, post},
};
use serde::Deserialize;
use serde_json::{Value, json};
use torpor_protocol::mounts::Mount;
use torpor_system::{
    blocking,
    error::{Code, Coded},
};
use torpor_volumes::Volume;

use super::{Routes, Service, Site, key::Scope, options::Others};
use crate::{
    api::{
        error::Reply,
        extract::{Body, Segment},
    },
    sandbox::Labels,
};

/// Cube takes this label for a list of host directories to mount.
const HOST_MOUNT: &str = "host-mount";

pub fn routes() -> Routes {
    Routes::new()
        .route("/volumes", post(create).get(list))
        .route("/volumes/{id}", get(inspect).delete(remove))
}

#[derive(Deserialize)]
struct Create {
    name: Option<String>,
    #[serde(flatten)]
    others: Others,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct VolumeMount {
    name: String,
    path: String,
    #[serde(default)]
    read_only: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct HostMount {
    host_path: String,
    mount_path: String,
    #[serde(default)]
    read_only: bool,
}

pub fn mounts(volumes: Vec<VolumeMount>, labels: Option<&Labels>) -> Result<Vec<Mount>, Coded> {
    let listed = labels.and_then(|labels| labels.get(HOST_MOUNT)).map_or("[]", String::as_str);
    let invalid = |why: String| Code::BadRequest.with(format!("invalid {HOST_MOUNT} in the metadata: {why}"));
    let dirs: Vec<HostMount> = serde_json::from_str(listed).map_err(|error| invalid(error.to_string()))?;
    if let Some(HostMount { mount_path, .. }) = dirs.iter().find(|dir| !dir.mount_path.starts_with('/')) {
        return Err(invalid(format!("mountPath must be an absolute path, unlike {mount_path:.140?}")));
    }
    let dirs = dirs.into_iter().map(|HostMount { host_path, mount_path: path, read_only }| Mount {
        volume: None,
        host_path: Some(host_path),
        path,
        read_only,
    });
    let volumes = volumes.into_iter().map(|VolumeMount { name, path, read_only }| Mount {
        volume: Some(name),
        host_path: None,
        path,
        read_only,
    });
    Ok(volumes.chain(dirs).collect())
}

fn describe(volume: &Volume) -> Value {
    json!({ "volumeID": volume.id(), "name": volume.record.name })
}

fn with_token(site: &Site, volume: &Volume) -> Json<Value> {
    let mut description = describe(volume);
    description["token"] = site.key.token(Scope::Volume, volume.id().as_str()).into();
    Json(description)
}

async fn create(
    State(service): Service,
    Extension(site): Extension<Site>,
    Body(Create { name, others }): Body<Create>,
) -> Reply<(StatusCode, Json<Value>)> {
    others.refuse()?;
    let volume =
        blocking(move || service.volumes().create(name.filter(|name| !name.is_empty()), None)).await?;
    Ok((StatusCode::CREATED, with_token(&site, &volume)))
}

async fn list(State(service): Service) -> Json<Vec<Value>> {
    Json(service.volumes().list().iter().map(|volume| describe(volume)).collect())
}

async fn inspect(Extension(site): Extension<Site>, Segment(id): Segment) -> Reply<Json<Value>> {
    Ok(with_token(&site, &*site.service.volumes().get(&id)?))
}

async fn remove(State(service): Service, Segment(id): Segment) -> Reply<StatusCode> {
    blocking(move || service.volumes().remove(&id)).await?;
    Ok(StatusCode::NO_CONTENT)
}
