//! One HTTP request from a guest, and its reply.

use std::{error::Error, io, pin::pin};

use futures_util::{Stream, StreamExt, TryFutureExt, TryStreamExt, stream};
use http::{
    HeaderMap, Method, Request, Response, StatusCode,
    header::{CONTENT_LENGTH, UPGRADE},
};
use http_body_util::{BodyExt, Empty, StreamBody};
use hyper::body::{Body as _, Frame, Incoming};
use hyper_util::rt::TokioIo;
use tokio::sync::mpsc;
use tokio_util::io::{ReaderStream, StreamReader};
use torpor_common::in_full;
use torpor_protocol::{
    DATA_BYTES,
    gateway::{Destination, Note, Piece, RequestHead},
};

use crate::{
    Scheme, calls, connection,
    gate::Visit,
    headers,
    mask::Mask,
    refusal,
    terms::{Route, Terms},
    upstream::Body,
};

/// Passes the guest's body on to the upstream request.
pub struct Feeder(mpsc::Sender<io::Result<Option<Frame<bytes::Bytes>>>>);

pub async fn serve(visit: &Visit, head: RequestHead) -> io::Result<()> {
    let (gate, given) = (&visit.gate, head.headers.clone().into_map()?);
    let (terms, clients) = gate.terms_and_clients();
    let route = terms.route(&head, &given)?;
    let has_upgrade = given.contains_key(UPGRADE) && !head.has_body;
    let is_websocket = has_upgrade && given[UPGRADE].as_bytes().eq_ignore_ascii_case(b"websocket");
    let (feeder, request, mask) = build(&head, given.clone(), &route, is_websocket)?;
    let client = match is_websocket {
        true => gate.dialler(route.model.is_none().then(|| terms.clone())).into_client(true),
        false => clients.get(route.model.is_some()),
    };
    let is_call = request.method() == Method::POST && !has_upgrade;
    let response = client.request(request).map_err(|error| explain(error, &route.destination));
    let still_passes = |terms: Terms| terms.route(&head, &given).map(drop);

    if let Some((model, _)) = route.model.filter(|_| is_call) {
        let pieces = response.map_ok(|response| pieces(response, mask)).try_flatten_stream();
        return calls::carry(visit, model, &head, feeder, pieces, still_passes).await;
    }
    let replied = async {
        let mut response = response.await?;
        if is_websocket && response.status() == StatusCode::SWITCHING_PROTOCOLS {
            mask.headers(response.headers_mut());
            visit
                .send(Note::Response { status: 101, headers: response.headers().into(), has_body: false })
                .await?;
            let upstream = TokioIo::new(hyper::upgrade::on(response).await.map_err(io::Error::other)?);
            let (from, to) = tokio::io::split(upstream);
            let masked =
                ReaderStream::with_capacity(from, DATA_BYTES).map_ok(|bytes| mask.pass_at_once(bytes));
            let upstream = tokio::io::join(StreamReader::new(masked), to);
            return connection::splice(visit, upstream, async { Ok((Vec::new(), false)) }).await;
        }
        let mut pieces = pin!(pieces(response, mask));
        while let Some(piece) = pieces.try_next().await? {
            visit.send(piece).await?;
        }
        Ok(())
    };
    // A server may reply before it has read the whole request.
    let fed = async {
        if !has_upgrade {
            feeder.run(visit, |_| {}).await?;
        }
        std::future::pending().await
    };
    let exchanged = async {
        tokio::select! {
            outcome = replied => outcome,
            outcome = fed => outcome,
        }
    };
    gate.for_as_long_as(still_passes, visit.unless_closed(exchanged)).await
}

fn build(
    head: &RequestHead,
    mut headers: HeaderMap,
    route: &Route,
    is_websocket: bool,
) -> io::Result<(Feeder, Request<Body>, Mask)> {
    let mask = headers::prepare(&mut headers, route, is_websocket)?;
    let (sender, mut frames) = mpsc::channel(1);
    let body = if head.has_body {
        // Only the guest's end mark ends the body, so half of one is never passed off as the whole.
        let broken = || Err(io::Error::other("the request broke off"));
        let frames = stream::poll_fn(move |context| {
            frames.poll_recv(context).map(|next| next.unwrap_or_else(broken).transpose())
        });
        StreamBody::new(frames.fuse()).boxed_unsync()
    } else {
        headers.get_mut(CONTENT_LENGTH).into_iter().for_each(|length| *length = 0.into());
        Empty::new().map_err(|never| match never {}).boxed_unsync()
    };
    let (scheme, usual) = if route.scheme == Scheme::Https { ("https", 443) } else { ("http", 80) };
    let Destination { host, port } = &route.destination;
    let port = if *port == usual { String::new() } else { format!(":{port}") };
    let request =
        Request::builder().method(&*head.method).uri(format!("{scheme}://{host}{port}{}", head.target));
    let mut request =
        request.body(body).map_err(|flaw| refusal(format!("the request is malformed: {flaw}")))?;
    *request.headers_mut() = headers;
    Ok((Feeder(sender), request, mask))
}

impl Feeder {
    /// Reads the whole body, even if the upstream has stopped taking it. It shows `seen` each piece.
    pub async fn run(self, visit: &Visit, mut seen: impl FnMut(&bytes::Bytes)) -> io::Result<()> {
        loop {
            let frame = visit.stream.receive().await?.into_frame()?;
            let has_ended = frame.is_none();
            frame.iter().filter_map(Frame::data_ref).for_each(&mut seen);
            let _ = self.0.send(Ok(frame)).await;
            if has_ended {
                return Ok(());
            }
        }
    }
}

/// A reply as the guest is sent it, from its head to its end mark.
fn pieces(response: Response<Incoming>, mask: Mask) -> impl Stream<Item = io::Result<Piece>> {
    let (mut head, body) = response.into_parts();
    headers::remove_hop_by_hop(&mut head.headers);
    mask.headers(&mut head.headers);
    let first = Note::Response {
        status: head.status.as_u16(),
        headers: (&head.headers).into(),
        has_body: !body.is_end_stream(),
    };
    let rest = stream::try_unfold(Some((body, mask)), async |open| {
        let Some((mut body, mut mask)) = open else { return io::Result::Ok(None) };
        let broken = |error| io::Error::other(format!("the reply broke off: {}", in_full(error)));
        Ok(Some(match body.frame().await.transpose().map_err(broken)?.map(Frame::into_data) {
            Some(Ok(bytes)) => (vec![Piece::Data(mask.pass(bytes))], Some((body, mask))),
            Some(Err(mut trailers)) => {
                trailers.trailers_mut().into_iter().for_each(|headers| mask.headers(headers));
                (vec![Piece::Data(mask.finish()), trailers.into(), Piece::End], None)
            }
            None => (vec![Piece::Data(mask.finish()), Piece::End], None),
        }))
    });
    stream::iter([Ok(first.into())]).chain(rest.map_ok(|pieces| stream::iter(pieces).map(Ok)).try_flatten())
}

/// The dialler's own errors say all that there is to say, and may be refusals.
fn explain(error: hyper_util::client::legacy::Error, destination: &Destination) -> io::Error {
    match error.source().and_then(|cause| cause.downcast_ref::<io::Error>()) {
        Some(cause) if cause.kind() == io::ErrorKind::PermissionDenied => refusal(cause.to_string()),
        _ => {
            let error = anyhow::Error::from(error);
            io::Error::other(format!("the request to {destination} failed: {}", error.root_cause()))
        }
    }
}
