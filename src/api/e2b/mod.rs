//! The protocol of the `e2b` and `cubesandbox` SDKs, on a loopback port.
//!
//! Both have a control plane, whose paths name the sandbox, and a data plane, whose headers do.
//! The two share no path but `/health`, so one port serves both. Handlers fail as those of `/v1`
//! do, and [`errors`] puts that in the SDKs' form.

mod caller;
mod commands;
mod errors;
mod files;
mod form;
mod frames;
mod key;
mod listing;
mod options;
mod sandboxes;
mod snapshots;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::Context;
use axum::{
    Extension, Router,
    extract::Request,
    http::{Method, Uri},
    middleware::{Next, from_fn, map_response},
    response::Response,
};
use tokio::net::TcpListener;

use self::key::Key;
use super::{audit, error::Failure, listen};
use crate::{
    config::E2b,
    host::error::{Code, Coded},
    sandbox::Services,
};

/// How long requests in flight get at a stop.
const GRACE: Duration = Duration::from_secs(10);

type Routes = Router<Arc<Services>>;
type Service = axum::extract::State<Arc<Services>>;

pub struct Adapter {
    listener: TcpListener,
    key: Key,
}

impl Adapter {
    /// Takes the port and the key, if the settings turn the adapter on. It writes nothing.
    pub async fn bind(settings: &E2b) -> anyhow::Result<Option<Self>> {
        let Some(address) = settings.listen else { return Ok(None) };
        let bound = async {
            check_loopback(address)?;
            let key = Key::find(settings)?;
            anyhow::Ok(Some(Self { listener: TcpListener::bind(address).await?, key }))
        };
        bound.await.with_context(|| format!("cannot serve the E2B API on {address}"))
    }

    /// Serves until the daemon stops, and the requests in flight have their replies.
    pub async fn serve(self, service: Arc<Services>) -> anyhow::Result<()> {
        let stopping = service.sandboxes.stopping.clone();
        let refuse = async |method: Method, uri: Uri| {
            Failure::from(not_supported(format_args!("{method} {:.200}", uri.path())))
        };
        let app = Router::new()
            .merge(sandboxes::routes())
            .merge(listing::routes())
            .merge(snapshots::routes())
            .merge(commands::routes())
            .merge(files::routes())
            .fallback(refuse)
            .method_not_allowed_fallback(refuse)
            .layer(from_fn(caller::admit))
            .layer(Extension(self.key))
            .layer(from_fn(listen::screen))
            .layer(map_response(errors::translate))
            .layer(from_fn(record))
            .with_state(service);
        tracing::info!("serving the E2B API on http://{}", self.listener.local_addr()?);
        tokio::select! {
            () = listen::serve(self.listener, app, listen::MOST_CONNECTIONS, stopping.clone()) => Ok(()),
            () = async { stopping.cancelled().await; tokio::time::sleep(GRACE).await } => Ok(()),
        }
    }
}

async fn record(request: Request, next: Next) -> Response {
    if files::ONLY_READ.contains(&request.uri().path()) {
        return next.run(request).await;
    }
    let sandbox = caller::destination(request.headers()).and_then(|(_, id)| id.parse().ok());
    audit::record("e2b", sandbox, request, next).await
}

fn check_loopback(address: SocketAddr) -> anyhow::Result<()> {
    anyhow::ensure!(
        address.ip().is_loopback(),
        "it is plain HTTP, so it listens on loopback only; use 127.0.0.1:{}",
        address.port()
    );
    Ok(())
}

fn not_supported(what: impl std::fmt::Display) -> Coded {
    Code::NotSupported.with(format!("{what} is not supported by torpor"))
}
