//! The `/v1` API on the Unix socket: its routes, its wire types and its client.

mod client;
pub mod e2b;
mod error;
mod extract;
mod linger;
mod routes;
pub mod wire;

use std::sync::Arc;

use axum::{
    extract::connect_info::Connected,
    http::{Method, Uri},
    routing::get,
    serve::IncomingStream,
};
use tokio::net::UnixListener;
use utoipa::openapi::{InfoBuilder, OpenApi};

pub use client::{Answer, Client};

use self::error::Failure;
use crate::{host::error::Code, sandbox::Sandboxes};

/// Who is on the other end of a connection, according to the kernel.
#[derive(Clone, Copy, Debug)]
struct Caller {
    uid: Option<u32>,
}

impl Connected<IncomingStream<'_, UnixListener>> for Caller {
    fn connect_info(stream: IncomingStream<'_, UnixListener>) -> Self {
        Self { uid: stream.io().peer_cred().ok().map(|peer| peer.uid()) }
    }
}

/// Serves until the daemon stops, and the requests in flight have their replies.
pub async fn serve(listener: UnixListener, sandboxes: Arc<Sandboxes>) -> std::io::Result<()> {
    let stopping = sandboxes.stopping.clone().cancelled_owned();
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
        .layer(axum::middleware::map_request(async |request| linger::wrap(request)))
        .with_state(sandboxes);
    axum::serve(listener, app.into_make_service_with_connect_info::<Caller>())
        .with_graceful_shutdown(stopping)
        .await
}

fn description() -> OpenApi {
    let mut description = routes::all().into_openapi();
    let about = "Served over HTTP/1.1 on the daemon's Unix socket. Replies may gain fields.";
    description.info = InfoBuilder::new().title("torpor").version("1").description(Some(about)).build();
    error::describe(&mut description);
    description
}
