//! The `/v1` API on the Unix socket: its routes, its wire types and its client.

pub mod audit;
mod client;
pub mod error;
pub mod extract;
mod linger;
pub mod listen;
mod routes;
pub mod wire;

use std::sync::Arc;

use axum::{
    extract::State,
    http::{Method, StatusCode, Uri, header},
    middleware::from_fn,
    routing::get,
};
pub use client::{Answer, Client};
pub use routes::{ForwardLine, check_forwards};
use tokio::net::{TcpListener, UnixListener};
use torpor_system::error::Code;
use utoipa::openapi::{InfoBuilder, OpenApi};

use self::{error::Failure, listen::Caller};
use crate::{observe, sandbox::Services};

/// Each scrape measures every VMM, and a host has few scrapers.
const MOST_SCRAPERS: usize = 64;

/// Serves until the daemon stops, and the requests in flight have their replies.
pub async fn serve(listener: UnixListener, service: Arc<Services>) {
    let stopping = service.sandboxes.stopping.clone();
    let app = axum::Router::from(routes::all())
        .route("/openapi.json", get(async || axum::Json(description())))
        .fallback(async |uri: Uri| {
            Failure::from(
                Code::RouteNotFound.with(format!("there is no route {:.200}; see /openapi.json", uri.path())),
            )
        })
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            Failure::from(Code::MethodNotAllowed.with(format!("{:.200} does not take {method}", uri.path())))
        })
        .layer(from_fn(|request, next| audit::record("socket", None, request, next)))
        .layer(from_fn(listen::screen))
        .with_state(service);
    listen::serve(listener, app, listen::MOST_CONNECTIONS, None, stopping).await;
}

/// This listener has no authentication, so it has none of the API's routes either.
pub async fn serve_metrics(listener: TcpListener, service: Arc<Services>) {
    let stopping = service.sandboxes.stopping.clone();
    let scrape = async |State(service): State<Arc<Services>>| match service.sandboxes.scrape().await {
        Ok(text) => Ok(([(header::CONTENT_TYPE, observe::CONTENT_TYPE)], text)),
        Err(error) => Err((StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}"))),
    };
    let app = axum::Router::new().route("/metrics", get(scrape)).layer(from_fn(listen::screen));
    listen::serve(listener, app.with_state(service), MOST_SCRAPERS, None, stopping).await;
}

fn description() -> OpenApi {
    let mut description = routes::all().into_openapi();
    let about = "Served over HTTP/1.1 on the daemon's Unix socket. Replies may gain fields.";
    description.info = InfoBuilder::new().title("torpor").version("1").description(Some(about)).build();
    error::describe(&mut description);
    description
}
