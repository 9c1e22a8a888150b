//! The gateway: models, secrets, each sandbox's policy, and its calls.

use axum::{
    Json,
    extract::{ConnectInfo, State},
    http::StatusCode,
    response::Response,
};
use futures_util::stream;
use torpor_gateway::{Call, Model, PolicyChanges, Secret, Vault};
use torpor_system::{blocking, error::Code};
use utoipa_axum::routes;

use super::{Router, Service, json_array_of};
use crate::{
    api::{
        Caller,
        error::Reply,
        extract::{Body, Query, Sandbox, Segment},
        wire::{CallsQuery, ModelInfo, SecretInfo},
    },
    sandbox::{SandboxInfo, Services},
};

pub fn routes() -> Router {
    Router::new()
        .routes(routes!(set_gateway))
        .routes(routes!(calls))
        .routes(routes!(list_models))
        .routes(routes!(put_model, remove_model))
        .routes(routes!(list_secrets))
        .routes(routes!(put_secret, remove_secret))
}

/// Change what a sandbox may reach. This does not wake it.
///
/// From now on its connections go through the gateway. Open connections that the new policy forbids are reset.
#[utoipa::path(put, path = "/v1/sandboxes/{id}/gateway", params(("id" = String, Path)), request_body = PolicyChanges,
    responses((status = 200, description = "The policy is durable, and in force", body = SandboxInfo)))]
async fn set_gateway(
    Sandbox(sandbox): Sandbox,
    Body(changes): Body<PolicyChanges>,
) -> Reply<Json<SandboxInfo>> {
    Ok(Json(sandbox.set_policy(changes).await?))
}

/// List a sandbox's last 1000 calls to models, oldest first. This does not wake it.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/calls", params(("id" = String, Path), CallsQuery),
    responses((status = 200, description = "The calls", body = [Call])))]
async fn calls(
    State(service): Service,
    Sandbox(sandbox): Sandbox,
    Query(query): Query<CallsQuery>,
) -> Response {
    let calls = blocking(move || service.templates.calls(&sandbox, query.bodies == Some(true))).await;
    // Bodies may be large, so only one call's are read at a time.
    json_array_of(stream::unfold(calls, |mut calls| blocking(move || Some((vec![calls.next()?], calls)))))
}

/// Only an operator may say where a key is sent, or open a private address as a model.
async fn change_vault(
    service: &Services,
    caller: Caller,
    change: impl FnOnce(&mut Vault) -> anyhow::Result<()> + Send + 'static,
) -> anyhow::Result<()> {
    let denied = Code::Forbidden.with("only root or the daemon's user may change models and secrets");
    anyhow::ensure!(caller.is_operator(), denied);
    let gateway = service.sandboxes.gateway.clone();
    blocking(move || gateway.vault.change(change)).await
}

fn removed<T>(found: Option<T>, kind: &str, name: &str) -> anyhow::Result<()> {
    let missing =
        || Code::BadRequest.error(format!("there is no {kind} {name:.140?}; see `torpor {kind} ls`"));
    found.map(drop).ok_or_else(missing)
}

/// List the models, by name.
#[utoipa::path(get, path = "/v1/models", responses((status = 200, description = "All of them", body = [ModelInfo])))]
async fn list_models(State(service): Service) -> Json<Vec<ModelInfo>> {
    Json(service.sandboxes.gateway.vault.get().models.iter().map(Into::into).collect())
}

/// Add a model, or replace one. Sandboxes use the new one from their next call.
///
/// Only root and the daemon's own user may.
#[utoipa::path(put, path = "/v1/models/{name}", params(("name" = String, Path)), request_body = Model,
    responses((status = 200, description = "It is durable", body = ModelInfo)))]
async fn put_model(
    State(service): Service,
    ConnectInfo(caller): ConnectInfo<Caller>,
    Segment(name): Segment,
    Body(model): Body<Model>,
) -> Reply<Json<ModelInfo>> {
    let info = (&name, &model).into();
    change_vault(&service, caller, |vault| {
        vault.models.insert(name, model);
        Ok(())
    })
    .await?;
    Ok(Json(info))
}

/// Remove a model. Sandboxes' calls to it are refused from now on.
#[utoipa::path(delete, path = "/v1/models/{name}", params(("name" = String, Path)),
    responses((status = 204, description = "It is gone")))]
async fn remove_model(
    State(service): Service,
    ConnectInfo(caller): ConnectInfo<Caller>,
    Segment(name): Segment,
) -> Reply<StatusCode> {
    change_vault(&service, caller, move |vault| removed(vault.models.remove(&name), "model", &name)).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// List the secrets, by name and without their values.
#[utoipa::path(get, path = "/v1/secrets", responses((status = 200, description = "All of them", body = [SecretInfo])))]
async fn list_secrets(State(service): Service) -> Json<Vec<SecretInfo>> {
    Json(service.sandboxes.gateway.vault.get().secrets.iter().map(Into::into).collect())
}

/// Add a secret, or replace one. Sandboxes use the new one from their next request.
///
/// Only root and the daemon's own user may.
#[utoipa::path(put, path = "/v1/secrets/{name}", params(("name" = String, Path)), request_body = Secret,
    responses((status = 200, description = "It is durable", body = SecretInfo)))]
async fn put_secret(
    State(service): Service,
    ConnectInfo(caller): ConnectInfo<Caller>,
    Segment(name): Segment,
    Body(secret): Body<Secret>,
) -> Reply<Json<SecretInfo>> {
    let info = (&name, &secret).into();
    change_vault(&service, caller, |vault| {
        vault.secrets.insert(name, secret);
        Ok(())
    })
    .await?;
    Ok(Json(info))
}

/// Remove a secret. Its placeholder is sent as it is from now on.
#[utoipa::path(delete, path = "/v1/secrets/{name}", params(("name" = String, Path)),
    responses((status = 204, description = "It is gone")))]
async fn remove_secret(
    State(service): Service,
    ConnectInfo(caller): ConnectInfo<Caller>,
    Segment(name): Segment,
) -> Reply<StatusCode> {
    change_vault(&service, caller, move |vault| removed(vault.secrets.remove(&name), "secret", &name))
        .await?;
    Ok(StatusCode::NO_CONTENT)
}
