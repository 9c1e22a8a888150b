//! The protocol of the `e2b` and `cubesandbox` SDKs, on a loopback port.
//!
//! Both have a control plane, whose paths name the sandbox, and a data plane, whose headers do.
//! The two share no path but `/health`, so one port serves both. Handlers fail as those of `/v1`
//! do, and [`errors`] puts that in the SDKs' form.

mod access;
mod builds;
mod caller;
mod code;
mod commands;
mod entries;
mod errors;
mod files;
mod form;
mod frames;
mod key;
mod listing;
mod network;
mod options;
mod ports;
mod relay;
mod sandboxes;
mod snapshots;
mod steps;
mod tags;
mod tls;
mod volume_files;
mod volumes;
mod watch;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::Context;
use axum::{
    Extension, Router,
    extract::Request,
    http::{Method, Uri},
    middleware::{Next, from_fn, from_fn_with_state},
    response::Response,
};
use futures_util::future::try_join_all;
use hyper::service::Service as _;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;
use torpor_system::error::{Code, Coded};

use self::key::Key;
use crate::{
    api::{audit, error::Failure, listen},
    config::E2b,
    sandbox::Services,
};

/// How long requests in flight get at a stop.
const GRACE: Duration = Duration::from_secs(10);
/// e2b gives up on a request after a minute, and would never learn that the host was full.
const WAIT_FOR_ROOM: Duration = Duration::from_secs(45);

type Routes = Router<Arc<Services>>;
type Service = axum::extract::State<Arc<Services>>;

/// What the adapter is to its clients.
#[derive(Clone)]
struct Site {
    key: Key,
    /// A sandbox's ports are at `PORT-ID.DOMAIN`.
    domain: Arc<str>,
    scheme: &'static str,
    service: Arc<Services>,
    builds: Arc<builds::Builds>,
}

pub struct Adapter {
    listeners: Vec<(TcpListener, Option<TlsAcceptor>)>,
    key: Key,
}

impl Adapter {
    /// Takes the ports and the key, if the settings turn the adapter on. It writes nothing.
    pub async fn bind(settings: &E2b) -> anyhow::Result<Option<Self>> {
        let secure = settings.https.as_ref().map(|https| (https.listen, Some(https)));
        let mut listeners = Vec::new();
        for (address, https) in settings.listen.map(|address| (address, None)).into_iter().chain(secure) {
            let bound = async {
                check_loopback(address)?;
                anyhow::Ok((TcpListener::bind(address).await?, https.map(tls::acceptor).transpose()?))
            };
            listeners.push(bound.await.with_context(|| format!("cannot serve the E2B API on {address}"))?);
        }
        if listeners.is_empty() {
            return Ok(None);
        }
        Ok(Some(Self { listeners, key: Key::find(settings).context("cannot serve the E2B API")? }))
    }

    /// Serves until the daemon stops, and the requests in flight have their replies.
    pub async fn serve(self, service: Arc<Services>) -> anyhow::Result<()> {
        let (key, builds, service) = (&self.key, &Arc::<builds::Builds>::default(), &service);
        let sites = self.listeners.into_iter().map(|(listener, tls)| async move {
            // A wildcard in a certificate must have two labels after it.
            let (scheme, host) =
                if tls.is_some() { ("https", "e2b.localhost") } else { ("http", "localhost") };
            let port = listener.local_addr()?.port();
            let domain = service.config.e2b.domain.clone().unwrap_or(format!("{host}:{port}")).into();
            let site =
                Site { key: key.clone(), domain, scheme, service: service.clone(), builds: builds.clone() };
            site.serve(listener, tls).await
        });
        try_join_all(sites).await.map(drop)
    }
}

impl Site {
    async fn serve(self, listener: TcpListener, tls: Option<TlsAcceptor>) -> anyhow::Result<()> {
        let (service, stopping) = (self.service.clone(), self.service.sandboxes.stopping.clone());
        let refuse = async |method: Method, uri: Uri| {
            Failure::from(not_supported(format_args!("{method} {:.200}", uri.path())))
        };
        let app = Router::new()
            .merge(sandboxes::routes())
            .merge(listing::routes())
            .merge(snapshots::routes())
            .merge(builds::routes())
            .merge(tags::routes())
            .merge(volumes::routes())
            .merge(volume_files::routes())
            .merge(commands::routes())
            .merge(files::routes())
            .merge(watch::routes())
            .fallback(refuse)
            .method_not_allowed_fallback(refuse);
        let guard = |routes: Routes| {
            routes
                .layer(from_fn_with_state(self.clone(), access::admit))
                .layer(Extension(self.clone()))
                .layer(from_fn(listen::screen))
                .layer(from_fn(errors::translate))
                .with_state(service.clone())
        };
        // A guest's own paths may be spelt as the adapter's are.
        let planes = [guard(app).layer(from_fn(record)), guard(Router::new().fallback(ports::reach))];
        let planes = planes.map(TowerToHyperService::<Router>::new);
        let app = Router::new().fallback(async move |request: Request| {
            let plane = &planes[usize::from(caller::guest_port(request.headers()).is_some())];
            crate::scheduler::LONGEST_QUEUE.scope(WAIT_FOR_ROOM, plane.call(request)).await
        });
        tracing::info!("serving the E2B API on {}://{}", self.scheme, listener.local_addr()?);
        tokio::select! {
            () = listen::serve(listener, app, listen::MOST_CONNECTIONS, tls, stopping.clone()) => Ok(()),
            () = async { stopping.cancelled().await; tokio::time::sleep(GRACE).await } => Ok(()),
        }
    }
}

async fn record(request: Request, next: Next) -> Response {
    // Connect has these sent by POST, though they change nothing.
    let method = request.uri().path().rsplit('/').next().unwrap_or_default();
    if ["Stat", "ListDir", "List", "GetWatcherEvents"].contains(&method)
        && errors::is_connect(request.uri().path())
    {
        return next.run(request).await;
    }
    let sandbox = caller::destination(request.headers()).and_then(|(_, id)| id.parse().ok());
    audit::record("e2b", sandbox, request, next).await
}

fn check_loopback(address: SocketAddr) -> anyhow::Result<()> {
    anyhow::ensure!(
        address.ip().is_loopback(),
        "it listens on loopback only; use 127.0.0.1:{}",
        address.port()
    );
    Ok(())
}

fn not_supported(what: impl std::fmt::Display) -> Coded {
    Code::NotSupported.with(format!("{what} is not supported by torpor"))
}
