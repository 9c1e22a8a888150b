//! Every VMM on the host, whoever started it.

use std::time::Instant;

use axum::{
    Json,
    body::Body,
    extract::{Request, State},
    http::header,
    middleware::Next,
    response::{IntoResponse, Response},
};
use http_body_util::BodyExt;
use torpor_system::blocking;
use utoipa_axum::routes;

use super::{Router, Service};
use crate::{
    api::{error::Reply, extract::Segment},
    metrics::OPERATIONS,
    observe::{self, Ask, Reading, cube},
};

pub fn routes() -> Router {
    Router::new().routes(routes!(vmms)).routes(routes!(scrape)).routes(routes!(cube_sizes))
}

/// List and measure every VMM on the host, by pid. This changes no VM.
#[utoipa::path(get, path = "/v1/vmms", responses((status = 200, description = "All of them", body = [Reading])))]
async fn vmms() -> Reply<Json<Vec<Reading>>> {
    Ok(Json(observe::readings(Ask::All).await?))
}

/// Give the host's, the VMMs' and the daemon's figures to Prometheus.
#[utoipa::path(get, path = "/metrics", responses(
    (status = 200, description = "Text format 0.0.4", body = String, content_type = "text/plain"),
))]
async fn scrape(State(service): Service) -> Reply<Response> {
    Ok(([(header::CONTENT_TYPE, observe::CONTENT_TYPE)], service.sandboxes.scrape().await?).into_response())
}

/// Measure a CubeSandbox sandbox's pause snapshot, from the files under the configured directories.
#[utoipa::path(get, path = "/v1/cube/sandboxes/{id}/snapshot-sizes", params(("id" = String, Path)),
    responses((status = 200, description = "What cannot be known is null", body = cube::Sizes)))]
async fn cube_sizes(State(service): Service, Segment(id): Segment) -> Reply<Json<cube::Sizes>> {
    Ok(Json(blocking(move || cube::sizes(&service.config.cube, &id)).await?))
}

/// Commands have no event to be timed by. One lasts until its reply, streamed or not, has been sent.
pub async fn time_exec(request: Request, next: Next) -> Response {
    struct Timer {
        start: Instant,
        failed: bool,
    }
    impl Drop for Timer {
        fn drop(&mut self) {
            OPERATIONS.observe("exec", self.start.elapsed().as_secs_f64(), self.failed);
        }
    }
    let mut timer = Timer { start: Instant::now(), failed: true };
    let response = next.run(request).await;
    timer.failed = !response.status().is_success();
    response.map(|body| {
        Body::new(body.map_err(move |error| {
            let _held_by_the_body = &timer;
            error
        }))
    })
}
