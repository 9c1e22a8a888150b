//! Export and import.

use std::io;

use axum::{
    Json,
    body::Body,
    extract::State,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use futures_util::TryStreamExt;
use serde::Deserialize;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio_util::io::{StreamReader, SyncIoBridge};
use torpor_system::{
    error::{Code, Coded},
    pipe::written_by,
};
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::{Router, Service};
use crate::{
    api::{
        error::Reply,
        extract::{Query, Sandbox, Segment},
        wire::ImportReply,
    },
    sandbox::{Imported, Subject},
};

/// Each holds a thread for as long as its client takes.
static TRANSFERS: Semaphore = Semaphore::const_new(16);

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct ExportQuery {
    /// Leaves out the built template that it came from, which the importing host must have.
    thin: Option<bool>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct ImportQuery {
    /// For a template or a snapshot. The default is its own.
    name: Option<String>,
    /// Lets it use this host's models and secrets that have the names of those that it had. The default is false.
    keep_keys: Option<bool>,
    /// Lets it mount this host's volumes and directories that have the names of those that it had. Without this, an archive
    /// that has mounts is refused.
    keep_mounts: Option<bool>,
}

pub fn routes() -> Router {
    Router::new().routes(routes!(export_sandbox)).routes(routes!(export_template)).routes(routes!(import))
}

fn turn() -> Result<SemaphorePermit<'static>, Coded> {
    TRANSFERS
        .try_acquire()
        .map_err(|_| Code::Busy.with("temporarily unavailable: 16 exports and imports are under way"))
}

async fn export(State(service): Service, subject: Subject, query: ExportQuery) -> Reply<Response> {
    let (turn, export) = (turn()?, service.export(subject, query.thin == Some(true)).await?);
    let body = Body::from_stream(written_by(move |to| (export.write(to), turn).0));
    Ok(([(header::CONTENT_TYPE, "application/octet-stream")], body).into_response())
}

/// Export a running or paused sandbox as it is now, leaving it as it was.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/export", params(("id" = String, Path), ExportQuery),
    responses((status = 200, description = "An archive", body = String, content_type = "application/octet-stream")))]
async fn export_sandbox(
    service: Service,
    Sandbox(sandbox): Sandbox,
    Query(query): Query<ExportQuery>,
) -> Reply<Response> {
    export(service, Subject::Sandbox(sandbox), query).await
}

/// Export a template or a named snapshot.
#[utoipa::path(get, path = "/v1/templates/{name}/export", params(("name" = String, Path), ExportQuery),
    responses((status = 200, description = "An archive", body = String, content_type = "application/octet-stream")))]
async fn export_template(
    service: Service,
    Segment(name): Segment,
    Query(query): Query<ExportQuery>,
) -> Reply<Response> {
    let template = service.templates.store.get(&name)?;
    export(service, Subject::Template(template), query).await
}

/// Import an archive, under a new id.
///
/// The VMM, the CPU and the template are checked before anything is written. After a failure nothing is left.
#[utoipa::path(post, path = "/v1/import", params(ImportQuery),
    request_body(content = String, content_type = "application/octet-stream"),
    responses((status = 201, description = "A sandbox is running or paused, as it was", body = ImportReply)))]
async fn import(
    State(service): Service,
    Query(query): Query<ImportQuery>,
    body: Body,
) -> Reply<(StatusCode, Json<ImportReply>)> {
    let (_turn, from) = (turn()?, StreamReader::new(body.into_data_stream().map_err(io::Error::other)));
    let reply = match service
        .import(
            SyncIoBridge::new(from),
            query.name,
            query.keep_keys == Some(true),
            query.keep_mounts == Some(true),
        )
        .await?
    {
        Imported::Sandbox(view) => ImportReply { id: view.id.clone(), sandbox: Some(*view), template: None },
        Imported::Template(new) => {
            ImportReply { id: new.id().clone(), sandbox: None, template: Some(new.as_ref().into()) }
        }
    };
    Ok((StatusCode::CREATED, Json(reply)))
}
