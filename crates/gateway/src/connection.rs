//! A connection whose bytes pass unread, apart from the server's name in a TLS handshake.

use std::io;

use bytes::Bytes;
use rustls::server::Acceptor;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio_util::sync::CancellationToken;
use torpor_protocol::gateway::{Destination, Note, Piece, Stream, out_of_place};

use crate::{
    gate::Visit,
    refusal,
    terms::{Passage, Terms},
};

/// The first bytes of TLS records. Some servers skip other records that come before a handshake.
const TLS: std::ops::RangeInclusive<u8> = 0x14..=0x17;
const LARGEST_HELLO: usize = 64 << 10;

pub async fn serve(visit: &Visit, destination: Destination) -> io::Result<()> {
    let Visit { gate, stream, .. } = visit;
    if let Passage::Opened { is_model } = gate.terms().passage(&destination)? {
        return stream.send(Note::Opened { is_model }).await;
    }
    let dialler = gate.dialler(Some(gate.terms()));
    let mut upstream = visit.unless_closed(dialler.connect(&destination)).await?;
    let (address, socket) = (upstream.socket.peer_addr()?, &mut upstream.socket);
    visit.send(Note::Connected).await?;
    let still_passes = |terms: Terms| match terms.passage(&destination)? {
        Passage::Whole => gate.dialler(Some(terms)).check(&destination, address),
        Passage::Opened { .. } => Err(io::Error::other(format!("the rules for {destination} have changed"))),
    };
    let opening = async {
        let (bytes, server_name, has_ended) = read_opening(stream).await?;
        server_name.iter().try_for_each(|name| gate.terms().check_named(&destination, name))?;
        Ok((bytes, has_ended))
    };
    let outcome = gate.for_as_long_as(still_passes, splice(visit, &mut *socket, opening)).await;
    // An orderly close would pass half of a request off as the whole.
    outcome.inspect_err(|_| _ = socket.set_zero_linger())
}

/// Passes bytes in both directions, until both have ended. The guest's begin with what `opening` gives, which also says
/// whether that was all.
pub async fn splice(
    visit: &Visit,
    upstream: impl AsyncRead + AsyncWrite,
    opening: impl Future<Output = io::Result<(Vec<Bytes>, bool)>>,
) -> io::Result<()> {
    let (Visit { stream, hooks, .. }, (from, mut to)) = (visit, tokio::io::split(upstream));
    let has_said_all = CancellationToken::new();
    let sent = async {
        let (pieces, has_ended) = opening.await?;
        let written = async {
            for bytes in pieces {
                to.write_all(&bytes).await?;
            }
            if has_ended { to.shutdown().await } else { stream.copy_to(&mut to).await }
        };
        let Err(error) = written.await else { return Ok(()) };
        // A peer that has stopped listening may still have something to say. The guest gets that before the error.
        let discard = async { tokio::join!(stream.copy_to(tokio::io::sink()), std::future::pending::<()>()) };
        has_said_all.run_until_cancelled(discard).await;
        Err(error)
    };
    let said = async { stream.copy_from(from, || hooks.stir()).await.inspect(|()| has_said_all.cancel()) };
    visit.unless_closed(async { tokio::try_join!(sent, said) }).await.map(drop)
}

/// Reads the guest's first piece, or a whole TLS ClientHello. Gives that, the name in it, and whether the guest has ended.
async fn read_opening(stream: &Stream) -> io::Result<(Vec<Bytes>, Option<String>, bool)> {
    let (mut pieces, mut acceptor, mut length) = (Vec::<Bytes>::new(), Acceptor::default(), 0);
    let unreadable =
        || refusal("a TLS handshake could not be read, so its server's name is not known".into());
    while length <= LARGEST_HELLO {
        let bytes = match stream.receive().await? {
            Piece::Data(bytes) if !bytes.is_empty() => bytes,
            Piece::End if pieces.is_empty() => return Ok((pieces, None, true)),
            _ => return Err(out_of_place()),
        };
        pieces.push(bytes.clone());
        if !TLS.contains(&pieces[0][0]) {
            return Ok((pieces, None, false));
        }
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            length += acceptor.read_tls(&mut rest).map_err(|_| unreadable())?;
            if let Some(accepted) = acceptor.accept().map_err(|_| unreadable())? {
                return Ok((pieces, accepted.client_hello().server_name().map(Into::into), false));
            }
        }
    }
    Err(unreadable())
}
