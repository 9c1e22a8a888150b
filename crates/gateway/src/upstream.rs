//! One sandbox's connections from the host to the outside.

use std::{
    io,
    net::{SocketAddr, ToSocketAddrs},
    pin::Pin,
    sync::{Arc, LazyLock},
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::Uri;
use http_body_util::combinators::UnsyncBoxBody;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{self, connect},
    rt::{TokioExecutor, TokioIo, TokioTimer},
};
use rustls::{ClientConfig, RootCertStore};
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
    sync::{OwnedSemaphorePermit, Semaphore, oneshot},
    time::timeout,
};
use torpor_protocol::gateway::{Destination, MOST_STREAMS};

use crate::{Gateway, refusal, terms::Terms};

/// A sandbox can always have this many connections, whatever others hold.
const OWN_CONNECTIONS: usize = 16;
const LOOKUPS: usize = 8;
/// For each address of a name.
const CONNECT_WAIT: Duration = Duration::from_secs(10);
/// A program's own keep-alive probes end at its guest agent. Without these, a peer that has vanished would hang it.
const KEEP_ALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(30))
    .with_interval(Duration::from_secs(10))
    .with_retries(6);
const IDLE_CONNECTION: Duration = Duration::from_secs(30);

/// The host's own roots, or those that `SSL_CERT_FILE` names.
#[expect(
    deprecated,
    reason = "the other provider takes minutes to build, and only adds post-quantum key exchange"
)]
static TLS: LazyLock<ClientConfig> = LazyLock::new(|| {
    let (found, mut roots) = (rustls_native_certs::load_native_certs(), RootCertStore::empty());
    found.errors.iter().for_each(|error| tracing::warn!("cannot read the host's certificates: {error}"));
    roots.add_parsable_certificates(found.certs);
    ClientConfig::builder_with_provider(rustls::crypto::ring::default_provider().into())
        .with_safe_default_protocol_versions()
        .expect("ring has both versions of TLS")
        .with_root_certificates(roots)
        .with_no_client_auth()
});

pub type Body = UnsyncBoxBody<Bytes, io::Error>;
pub type Client = legacy::Client<HttpsConnector<Dialler>, Body>;

/// What one sandbox may use at once. Past that it waits.
pub struct Quota {
    gateway: Arc<Gateway>,
    own: Arc<Semaphore>,
    /// How many of the gateway's shared connections it may take.
    borrowed: Arc<Semaphore>,
    lookups: Arc<Semaphore>,
    /// The HTTP client goes on dialling after a request has found another connection, so those are counted too.
    diallings: Arc<Semaphore>,
}

#[derive(Clone)]
pub struct Dialler {
    pub quota: Arc<Quota>,
    /// Unset for a model, whose address is the operator's choice.
    pub guard: Option<Terms>,
}

pub struct Connection {
    pub socket: TcpStream,
    _permits: Vec<OwnedSemaphorePermit>,
}

impl Quota {
    pub fn new(gateway: Arc<Gateway>) -> Arc<Self> {
        let [own, borrowed, lookups, diallings] =
            [OWN_CONNECTIONS, MOST_STREAMS - OWN_CONNECTIONS, LOOKUPS, 2 * MOST_STREAMS]
                .map(|count| Semaphore::new(count).into());
        Arc::new(Self { gateway, own, borrowed, lookups, diallings })
    }

    async fn take(&self) -> io::Result<Vec<OwnedSemaphorePermit>> {
        let take = async |from: &Arc<Semaphore>| from.clone().acquire_owned().await.map_err(io::Error::other);
        let shared = async { Ok(vec![take(&self.borrowed).await?, take(&self.gateway.connections).await?]) };
        tokio::select! {
            biased;
            own = take(&self.own) => Ok(vec![own?]),
            shared = shared => shared,
        }
    }

    /// A lookup cannot be cancelled, and a guest can choose names that are slow to resolve. So each gets a thread
    /// of its own, and none of those that the daemon's other work needs.
    async fn resolve(&self, destination: &Destination) -> io::Result<Vec<SocketAddr>> {
        if let Ok(address) = destination.to_string().parse() {
            return Ok(vec![address]);
        }
        let permit = self.lookups.clone().acquire_owned().await.map_err(io::Error::other)?;
        let ((sender, found), name) = (oneshot::channel(), (destination.host.clone(), destination.port));
        std::thread::Builder::new().spawn(move || (sender.send(name.to_socket_addrs()).is_ok(), permit))?;
        Ok(found.await.map_err(io::Error::other)??.collect())
    }
}

impl Dialler {
    /// The addresses that are checked are the ones that are dialled, so a name cannot change its meaning in between.
    pub async fn connect(&self, destination: &Destination) -> io::Result<Connection> {
        let unreachable = |cause: io::Error| io::Error::other(format!("cannot reach {destination}: {cause}"));
        let crowded = |_| unreachable(io::Error::other("the sandbox has too many connections waiting"));
        let _dialling = self.quota.diallings.try_acquire().map_err(crowded)?;
        let mut failure = io::Error::other(format!("{destination} has no IPv4 address"));
        let mut addresses = self.quota.resolve(destination).await.map_err(unreachable)?;
        addresses.retain(|address| self.guard.is_none() || address.is_ipv4());
        addresses.sort_by_key(SocketAddr::is_ipv6);
        let _permits = self.quota.take().await?;
        for address in addresses {
            if let Err(refused) = self.check(destination, address) {
                failure = refused;
                continue;
            }
            match timeout(CONNECT_WAIT, TcpStream::connect(address))
                .await
                .unwrap_or_else(|late| Err(late.into()))
            {
                Ok(socket) => {
                    SockRef::from(&socket).set_tcp_keepalive(&KEEP_ALIVE)?;
                    return socket.set_nodelay(true).map(|()| Connection { socket, _permits });
                }
                Err(cause) => failure = unreachable(cause),
            }
        }
        Err(failure)
    }

    pub fn check(&self, destination: &Destination, address: SocketAddr) -> io::Result<()> {
        let (Some(terms), SocketAddr::V4(address)) = (&self.guard, address) else { return Ok(()) };
        if !self.quota.gateway.network.is_open(address)? {
            return Err(refusal(format!(
                "{destination} has a private address or one of the host's, and network.allow does not open that"
            )));
        }
        terms.check_not_denied(&Destination { host: address.ip().to_string(), port: address.port() })
    }

    /// It follows no redirect, and sends a request again only if none of that had been sent.
    pub fn into_client(self, is_for_upgrades: bool) -> Client {
        let tls = HttpsConnectorBuilder::new().with_tls_config(TLS.clone()).https_or_http();
        let connector = match is_for_upgrades {
            true => tls.enable_http1().wrap_connector(self),
            false => tls.enable_all_versions().wrap_connector(self),
        };
        let mut client = legacy::Client::builder(TokioExecutor::new());
        client.pool_timer(TokioTimer::new()).pool_idle_timeout(IDLE_CONNECTION).pool_max_idle_per_host(4);
        client.build(connector)
    }
}

impl tower_service::Service<Uri> for Dialler {
    type Response = TokioIo<Connection>;
    type Error = io::Error;
    type Future = BoxFuture<'static, io::Result<Self::Response>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        let port = uri.port_u16().unwrap_or(if uri.scheme_str() == Some("https") { 443 } else { 80 });
        let (dialler, destination) =
            (self.clone(), Destination { host: uri.host().unwrap_or_default().into(), port });
        Box::pin(async move { dialler.connect(&destination).await.map(TokioIo::new) })
    }
}

impl connect::Connection for Connection {
    fn connected(&self) -> connect::Connected {
        connect::Connected::new()
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        to: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_read(context, to)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}
