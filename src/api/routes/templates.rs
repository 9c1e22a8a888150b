//! Templates and named snapshots.

use axum::{
    Json,
    extract::{ConnectInfo, State},
    http::StatusCode,
};
use torpor_snapshot::Sizes;
use torpor_system::error::Code;
use utoipa_axum::routes;

use super::{Router, Service};
use crate::api::{
    Caller,
    error::Reply,
    extract::{Body, Segment},
    wire::{Template, TemplateRequest},
};

pub fn routes() -> Router {
    Router::new()
        .routes(routes!(build_template, list_templates))
        .routes(routes!(inspect_template, remove_template))
        .routes(routes!(template_sizes))
}

/// Build a template from files on the daemon's host.
///
/// Only root and the daemon's own user may. Progress is reported in events. After a failure nothing is left.
#[utoipa::path(post, path = "/v1/templates", request_body = TemplateRequest,
    responses((status = 201, description = "It is durable", body = Template)))]
async fn build_template(
    State(service): Service,
    ConnectInfo(caller): ConnectInfo<Caller>,
    Body(mut recipe): Body<TemplateRequest>,
) -> Reply<(StatusCode, Json<Template>)> {
    if !caller.is_operator() {
        let message = "a build reads host files with the daemon's rights, so only root or the daemon's user may ask for one";
        return Err(Code::Forbidden.with(message).into());
    }
    if recipe.kernel.is_none() {
        crate::template::check_name(&recipe.name)?;
        let flavour = recipe.flavour();
        recipe.complete(
            torpor_system::blocking(move || {
                crate::template::Debian::fetch(flavour, |step| tracing::info!("{step}"))
            })
            .await?,
        );
    }
    let (template, notes) = service.templates.build(recipe.into()).await?;
    Ok((StatusCode::CREATED, Json(Template { notes, ..template.as_ref().into() })))
}

/// List the templates and named snapshots, by name.
#[utoipa::path(get, path = "/v1/templates", responses((status = 200, description = "All of them", body = [Template])))]
async fn list_templates(State(service): Service) -> Json<Vec<Template>> {
    Json(service.templates.store.list().iter().map(|template| template.as_ref().into()).collect())
}

/// Describe a template, by name or id.
#[utoipa::path(get, path = "/v1/templates/{name}", params(("name" = String, Path)),
    responses((status = 200, description = "The template", body = Template)))]
async fn inspect_template(State(service): Service, Segment(name): Segment) -> Reply<Json<Template>> {
    Ok(Json(service.templates.store.get(&name)?.as_ref().into()))
}

/// Remove a template, by name or id. Sandboxes that were made from it are not affected.
#[utoipa::path(delete, path = "/v1/templates/{name}", params(("name" = String, Path)),
    responses((status = 204, description = "It is gone")))]
async fn remove_template(State(service): Service, Segment(name): Segment) -> Reply<StatusCode> {
    service.templates.remove(name).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Measure a template or a named snapshot, as a paused sandbox is measured.
#[utoipa::path(get, path = "/v1/templates/{name}/snapshot-sizes", params(("name" = String, Path)),
    responses((status = 200, description = "Its sizes now", body = Sizes)))]
async fn template_sizes(State(service): Service, Segment(name): Segment) -> Reply<Json<Sizes>> {
    Ok(Json(service.template_sizes(service.templates.store.get(&name)?).await?))
}
