//! The routes. Their doc comments are the API's description.

mod exec;
mod files;
mod forward;
mod host;
mod observe;
mod sandboxes;
mod templates;

use std::sync::Arc;

use axum::{
    http::header,
    response::{IntoResponse, Response},
};
use futures_util::{Stream, StreamExt};
use serde::Serialize;
use utoipa_axum::router::OpenApiRouter;

pub use forward::{ForwardLine, check_forwards};

use crate::sandbox::Sandboxes;

type Service = axum::extract::State<Arc<Sandboxes>>;
type Router = OpenApiRouter<Arc<Sandboxes>>;

pub fn all() -> Router {
    let exec = exec::routes().route_layer(axum::middleware::from_fn(observe::time_exec));
    let groups = [
        host::routes(),
        sandboxes::routes(),
        exec,
        files::routes(),
        forward::routes(),
        templates::routes(),
        observe::routes(),
    ];
    groups.into_iter().fold(Router::new(), Router::merge)
}

fn json_lines(items: impl Stream<Item = impl Serialize> + Send + 'static) -> Response {
    let lines = items.map(|item| serde_json::to_string(&item).map(|json| json + "\n"));
    ([(header::CONTENT_TYPE, "application/x-ndjson")], axum::body::Body::from_stream(lines)).into_response()
}
