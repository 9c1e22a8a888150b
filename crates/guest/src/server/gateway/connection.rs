//! One connection from a program in the guest, from the host's verdict on it to its end.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use futures_util::FutureExt;
use rustls::server::ResolvesServerCertUsingSni;
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncWrite, BufReader},
    net::TcpStream,
    time::timeout,
};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use torpor_protocol::gateway::{Destination, MODEL_DOMAIN, Note, Stream, out_of_place};

use super::{
    Gateway,
    authority::tls_server,
    requests::{self, Service},
};
use crate::server::sockets::Use;

/// The first byte of a TLS handshake.
const TLS: u8 = 0x16;
/// For a client that has been turned away to show which protocol it speaks.
const PATIENCE: Duration = Duration::from_secs(5);

pub trait Socket: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Socket for T {}

pub enum Verdict {
    Connected(Stream),
    Opened { is_model: bool },
    TurnedAway(Rebuff),
}

/// Why a connection or a request did not get through.
#[derive(Clone)]
pub struct Rebuff {
    /// Whether a rule forbids it. Otherwise it may work another time.
    pub is_by_rule: bool,
    pub why: String,
}

impl Rebuff {
    /// For any answer but the one that was hoped for.
    pub fn of(gateway: &Gateway, answer: io::Result<Note>) -> Self {
        let (is_by_rule, why) = match answer {
            Ok(Note::Refused(why)) => (true, why),
            Ok(Note::Failed(why)) => (false, why),
            other => (false, other.err().unwrap_or_else(out_of_place).to_string()),
        };
        gateway.note_refusal(&why);
        Self { is_by_rule, why }
    }
}

pub async fn serve(gateway: Arc<Gateway>, mut socket: TcpStream, client: SocketAddr) -> io::Result<()> {
    socket.set_nodelay(true)?;
    let dialled = socket.local_addr()?;
    if dialled == gateway.address {
        let service = Service::Proxy(socket2::SockRef::from(&socket).try_clone()?.into());
        return requests::serve(gateway, socket, client, service).await;
    }
    let name = match (dialled.ip(), &gateway.names) {
        (IpAddr::V4(address), Some(names)) => names.name_of(address),
        _ => None,
    };
    let destination = Destination { host: name.unwrap_or(dialled.ip().to_string()), port: dialled.port() };
    match dial(&gateway, &destination, client).await {
        Verdict::Connected(stream) => {
            // An orderly close would pass half of a reply off as the whole.
            splice(&gateway, &stream, &mut socket, client).await.or_else(|_| socket.set_zero_linger())
        }
        Verdict::TurnedAway(rebuff) => turn_away(gateway, socket, client, rebuff).await,
        Verdict::Opened { is_model } => open(gateway, socket, client, destination, is_model).await,
    }
}

pub async fn dial(gateway: &Gateway, destination: &Destination, client: SocketAddr) -> Verdict {
    // The host judges each request, so this saves a model's client a round trip.
    if destination.host.ends_with(MODEL_DOMAIN) && destination.port == 80 {
        return Verdict::Opened { is_model: true };
    }
    let (_listed, stream) = (gateway.note_client(client, Use::Connected), gateway.tunnel.open(true).await);
    let answer = async {
        stream.send(Note::Dial(destination.clone())).await?;
        stream.receive_note().await
    };
    match answer.await {
        Ok(Note::Connected) => Verdict::Connected(stream),
        Ok(Note::Opened { is_model }) => Verdict::Opened { is_model },
        other => Verdict::TurnedAway(Rebuff::of(gateway, other)),
    }
}

/// Passes bytes in both directions, until both have ended.
pub async fn splice(
    gateway: &Gateway,
    stream: &Stream,
    socket: impl AsyncRead + AsyncWrite,
    client: SocketAddr,
) -> io::Result<()> {
    let (_listed, (from, to)) = (gateway.note_client(client, Use::Connected), tokio::io::split(socket));
    let (mut has_sent_all, has_heard_all) = (false, CancellationToken::new());
    let sent = async {
        let copied = async {
            stream.copy_from(from, || {}).await?;
            has_sent_all = true;
            while stream.progress().await {}
            io::Result::Ok(())
        };
        // All that the peer said is passed on, even if it has stopped listening. Only news of that follows its end mark.
        tokio::select! {
            biased;
            () = stream.closed() => Ok(()),
            _ = has_heard_all.cancelled().then(|()| stream.receive()) => Ok(()),
            copied = copied => copied,
        }
    };
    let received = async {
        let copied = stream.copy_to(to).await.inspect(|()| has_heard_all.cancel());
        copied.inspect_err(|error| {
            if error.kind() == io::ErrorKind::Other {
                gateway.note_refusal(&error.to_string());
            }
        })
    };
    tokio::try_join!(sent, received)?;
    if has_sent_all { Ok(()) } else { Err(io::ErrorKind::BrokenPipe.into()) }
}

/// Speaks HTTP to the client, over TLS if it begins with that.
pub async fn open(
    gateway: Arc<Gateway>,
    socket: impl Socket,
    client: SocketAddr,
    destination: Destination,
    is_model: bool,
) -> io::Result<()> {
    let mut socket = BufReader::new(socket);
    if socket.fill_buf().await?.first() != Some(&TLS) {
        let service = Service::Opened { destination, server_name: None, is_model };
        return requests::serve(gateway, socket, client, service).await;
    }
    let (authority, _) = gateway.authority.get().ok_or(io::ErrorKind::Unsupported)?;
    let server = authority.server_for(&destination.host).map_err(io::Error::other)?;
    let socket = TlsAcceptor::from(server).accept(socket).await?;
    let server_name = Some(socket.get_ref().1.server_name().unwrap_or_default().to_owned());
    requests::serve(gateway, socket, client, Service::Opened { destination, server_name, is_model }).await
}

/// Tells the client as much as its protocol can. No certificate is made for a host that it may not reach.
async fn turn_away(
    gateway: Arc<Gateway>,
    socket: TcpStream,
    client: SocketAddr,
    rebuff: Rebuff,
) -> io::Result<()> {
    let (listed, mut start) = (gateway.note_client(client, Use::Sends), [0; 8]);
    timeout(PATIENCE, socket.peek(&mut start)).await.unwrap_or(Ok(0))?;
    let method = start.split(|byte| *byte == b' ').next().unwrap_or_default();
    if start[0] == TLS && rebuff.is_by_rule {
        // With no certificate to offer, rustls sends the alert "access denied".
        let none = Arc::new(ResolvesServerCertUsingSni::new());
        let server = tls_server().map_err(io::Error::other)?.with_cert_resolver(none);
        return timeout(PATIENCE, TlsAcceptor::from(Arc::new(server)).accept(socket)).await?.map(drop);
    }
    if (3..8).contains(&method.len()) && method.iter().all(u8::is_ascii_uppercase) {
        drop(listed);
        return requests::serve(gateway, socket, client, Service::TurnedAway(rebuff)).await;
    }
    socket.set_zero_linger()
}
