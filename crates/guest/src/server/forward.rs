//! Carrying one connection to a port on the loopback.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr},
    pin::pin,
    time::Duration,
};

use futures_util::{SinkExt, StreamExt};
use tokio::{
    io::AsyncWriteExt,
    net::{
        TcpStream,
        tcp::{ReadHalf, WriteHalf},
    },
    sync::oneshot,
    time::timeout,
};
use tokio_util::io::ReaderStream;
use torpor_protocol::{DATA_BYTES, Frame, Reply};

use super::{Incoming, Outgoing};

/// On the loopback, only a listener whose backlog is full keeps a connection waiting.
const ACCEPT_WAIT: Duration = Duration::from_secs(20);
const HEARTBEAT: Duration = Duration::from_secs(5);

/// Ends when both directions have.
pub async fn run(port: u16, incoming: &mut Incoming, outgoing: &mut Outgoing) -> io::Result<()> {
    let mut stream = connect(port).await?;
    stream.set_nodelay(true)?;
    outgoing.send(Frame::Message(Reply::Connected)).await?;
    let ((from, to), (fed, all_fed)) = (stream.split(), oneshot::channel());
    let outcome = tokio::select! {
        outcome = relay(from, all_fed, outgoing) => outcome,
        () = feed(incoming, to, fed) => Err(io::ErrorKind::ConnectionAborted.into()),
    };
    outcome.map_err(|cause| {
        // An orderly close would pass half of a request off as the whole.
        let _ = stream.set_zero_linger();
        let message = format!("the connection to port {port} in the sandbox broke: {cause}");
        io::Error::new(io::ErrorKind::ConnectionReset, message)
    })
}

/// A server that was told `localhost` may have taken either address, and one may have been told the host name.
async fn connect(port: u16) -> io::Result<TcpStream> {
    let others: [std::net::SocketAddr; 2] =
        [(Ipv6Addr::LOCALHOST, port).into(), (super::OWN_ADDRESS, port).into()];
    let either = async {
        match TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await {
            Ok(stream) => Ok(stream),
            Err(first) => TcpStream::connect(&others[..]).await.map_err(|_| first),
        }
    };
    let message = match timeout(ACCEPT_WAIT, either).await {
        Ok(Ok(stream)) => return Ok(stream),
        Ok(Err(cause)) if cause.kind() == io::ErrorKind::ConnectionRefused => {
            format!("nothing listens on port {port} of the sandbox's loopback")
        }
        Ok(Err(cause)) => format!("cannot connect to port {port} in the sandbox: {cause}"),
        Err(_) => format!("what listens on port {port} in the sandbox is not accepting connections"),
    };
    Err(io::Error::new(io::ErrorKind::ConnectionRefused, message))
}

/// Passes the host's bytes on, tells `fed` how that ended, and returns when the host hangs up.
async fn feed(incoming: &mut Incoming, mut to: WriteHalf<'_>, fed: oneshot::Sender<io::Result<()>>) {
    let outcome = loop {
        match incoming.next().await {
            Some(Ok(Frame::Data(bytes))) => {
                if let Err(error) = to.write_all(&bytes).await {
                    break Err(error);
                }
            }
            Some(Ok(Frame::End)) => break to.shutdown().await,
            _ => return,
        }
    };
    let _ = fed.send(outcome);
    while let Some(Ok(_)) = incoming.next().await {}
}

/// Passes on all that the server says, even if it has stopped listening, and then waits for [`feed`].
async fn relay(
    from: ReadHalf<'_>,
    all_fed: oneshot::Receiver<io::Result<()>>,
    outgoing: &mut Outgoing,
) -> io::Result<()> {
    let mut from = ReaderStream::with_capacity(from, DATA_BYTES);
    while let Some(bytes) = with_heartbeat(from.next(), outgoing).await? {
        outgoing.send(Frame::<Reply>::Data(bytes?)).await?;
    }
    outgoing.send(Frame::<Reply>::End).await?;
    with_heartbeat(all_fed, outgoing).await?.map_err(io::Error::other)?
}

async fn with_heartbeat<T>(wait: impl Future<Output = T>, outgoing: &mut Outgoing) -> io::Result<T> {
    let mut wait = pin!(wait);
    loop {
        match timeout(HEARTBEAT, &mut wait).await {
            Ok(value) => return Ok(value),
            Err(_) => outgoing.send(Frame::Message(Reply::Alive)).await?,
        }
    }
}
