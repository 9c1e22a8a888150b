//! The routes. Their doc comments are the API's description.

mod archives;
mod builds;
mod exec;
mod files;
mod forward;
mod gateway;
mod host;
mod kept;
mod observe;
mod processes;
mod sandboxes;
mod templates;
mod volumes;

use std::sync::Arc;

use axum::{
    http::header,
    response::{IntoResponse, Response},
};
use futures_util::{Stream, StreamExt, stream};
use serde::Serialize;
use utoipa_axum::router::OpenApiRouter;

pub use forward::{ForwardLine, check_forwards};

use crate::sandbox::Services;

type Service = axum::extract::State<Arc<Services>>;
type Router = OpenApiRouter<Arc<Services>>;

pub fn all() -> Router {
    let exec = exec::routes().route_layer(axum::middleware::from_fn(observe::time_exec));
    let groups = [
        host::routes(),
        sandboxes::routes(),
        exec,
        processes::routes(),
        files::routes(),
        forward::routes(),
        gateway::routes(),
        templates::routes(),
        builds::routes(),
        volumes::routes(),
        archives::routes(),
        observe::routes(),
    ];
    groups.into_iter().fold(Router::new(), Router::merge)
}

fn json_lines(items: impl Stream<Item = impl Serialize> + Send + 'static) -> Response {
    let lines = items.map(|item| serde_json::to_string(&item).map(|json| json + "\n"));
    ([(header::CONTENT_TYPE, "application/x-ndjson")], axum::body::Body::from_stream(lines)).into_response()
}

/// Serialises a batch at a time, as the client reads, so a long array is never held whole.
fn json_array(items: impl Iterator<Item: Serialize + Send> + Send + 'static) -> Response {
    json_array_of(stream::iter(items).chunks(64))
}

/// No batch may be empty.
fn json_array_of(batches: impl Stream<Item = Vec<impl Serialize>> + Send + 'static) -> Response {
    let batches = batches.enumerate().map(|(index, batch)| {
        let mut json = serde_json::to_string(&batch)?;
        json.pop();
        json.replace_range(..1, if index == 0 { "" } else { "," });
        serde_json::Result::Ok(json)
    });
    let [open, close] = ["[", "]"].map(|bracket| stream::iter([Ok(bracket.to_owned())]));
    let body = axum::body::Body::from_stream(open.chain(batches).chain(close));
    ([(header::CONTENT_TYPE, "application/json")], body).into_response()
}
