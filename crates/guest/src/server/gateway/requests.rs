//! Serving HTTP to a program in the guest. Each request goes to the host on a stream of its own.

use std::{convert::Infallible, io, net::SocketAddr, pin::Pin, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::stream;
use http_body_util::{BodyExt, Empty, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::{
    Method, Request, Response, StatusCode,
    body::{Body, Incoming},
    header::{CONNECTION, CONTENT_TYPE, HOST, HeaderValue, UPGRADE},
    service::service_fn,
};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use tokio_util::task::AbortOnDropHandle;
use torpor_protocol::gateway::{Destination, MODEL_DOMAIN, Note, Piece, RequestHead, Stream};

use super::{
    Gateway,
    connection::{self, Rebuff, Socket, Verdict},
};
use crate::server::sockets::Use;

type Reply = Response<UnsyncBoxBody<Bytes, io::Error>>;

/// What the agent is to the client of one connection.
#[derive(Clone)]
pub enum Service {
    /// The server that it dialled. `server_name` is as in [`RequestHead`].
    Opened {
        destination: Destination,
        server_name: Option<String>,
        is_model: bool,
    },
    /// With another descriptor of the connection, by which a tunnel that breaks resets it.
    Proxy(Arc<socket2::Socket>),
    TurnedAway(Rebuff),
}

// The future is boxed since a proxy's tunnel leads back here.
pub fn serve(
    gateway: Arc<Gateway>,
    socket: impl Socket,
    client: SocketAddr,
    service: Service,
) -> Pin<Box<dyn Future<Output = io::Result<()>> + Send>> {
    // A client that has closed its half may still want its reply. A model's is taken to have given up, to save the tokens.
    let allows_half_close = matches!(service, Service::Opened { is_model: false, .. });
    let answer = service_fn(move |request| {
        let (gateway, service) = (gateway.clone(), service.clone());
        async move { Ok::<_, Infallible>(answer(gateway, request, client, service).await.unwrap_or_else(explain)) }
    });
    let socket: Box<dyn Socket> = Box::new(socket);
    Box::pin(async move {
        let mut server = auto::Builder::new(TokioExecutor::new());
        server.http1().auto_date_header(false).half_close(allows_half_close);
        server.serve_connection_with_upgrades(TokioIo::new(socket), answer).await.map_err(io::Error::other)
    })
}

/// The body has the form in which both OpenAI's and Anthropic's SDKs expect an error. They retry after a 502.
fn explain(Rebuff { is_by_rule, why }: Rebuff) -> Reply {
    let body = serde_json::json!({ "error": { "type": "torpor_gateway", "message": why } });
    let mut reply =
        Response::new(Full::from(format!("{body}\n")).map_err(|never| match never {}).boxed_unsync());
    *reply.status_mut() = if is_by_rule { StatusCode::FORBIDDEN } else { StatusCode::BAD_GATEWAY };
    reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    reply
}

fn empty() -> Reply {
    Response::new(Empty::new().map_err(|never| match never {}).boxed_unsync())
}

async fn answer(
    gateway: Arc<Gateway>,
    request: Request<Incoming>,
    client: SocketAddr,
    service: Service,
) -> Result<Reply, Rebuff> {
    let (destination, server_name, is_model) = match service {
        Service::Opened { destination, server_name, is_model } => (destination, server_name, is_model),
        Service::TurnedAway(rebuff) => {
            // The client's next request is to be judged afresh.
            let mut reply = explain(rebuff);
            reply.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            return Ok(reply);
        }
        Service::Proxy(socket) => {
            let (uri, is_connect) = (request.uri(), request.method() == Method::CONNECT);
            let why = "a request to a proxy must be a CONNECT, or have an http:// URL".into();
            let host = uri.host().filter(|_| is_connect || uri.scheme_str() == Some("http"));
            let host = host.ok_or(Rebuff { is_by_rule: true, why })?.to_ascii_lowercase();
            let is_model = host.ends_with(MODEL_DOMAIN);
            let destination = Destination { host, port: uri.port_u16().unwrap_or(80) };
            if is_connect {
                return connect(gateway, request, client, destination, socket).await;
            }
            (destination, None, is_model)
        }
    };
    let is_call = is_model && request.method() == Method::POST;
    pass_on(gateway, request, client, (destination, server_name), is_call).await
}

async fn connect(
    gateway: Arc<Gateway>,
    request: Request<Incoming>,
    client: SocketAddr,
    destination: Destination,
    socket: Arc<socket2::Socket>,
) -> Result<Reply, Rebuff> {
    match connection::dial(&gateway, &destination, client).await {
        Verdict::TurnedAway(rebuff) => return Err(rebuff),
        Verdict::Connected(stream) => {
            let spliced = splice(gateway, request, client, stream.into());
            tokio::spawn(async move { spliced.await.or_else(|_| socket.set_linger(Some(Duration::ZERO))) });
        }
        Verdict::Opened { is_model } => drop(tokio::spawn(async move {
            let socket = TokioIo::new(hyper::upgrade::on(request).await.map_err(io::Error::other)?);
            connection::open(gateway, socket, client, destination, is_model).await
        })),
    }
    Ok(empty())
}

/// Joins the client's connection to a stream, once the reply to its request has been sent.
async fn splice(
    gateway: Arc<Gateway>,
    request: Request<Incoming>,
    client: SocketAddr,
    stream: Arc<Stream>,
) -> io::Result<()> {
    let socket = TokioIo::new(hyper::upgrade::on(request).await.map_err(io::Error::other)?);
    connection::splice(&gateway, &stream, socket, client).await
}

async fn pass_on(
    gateway: Arc<Gateway>,
    mut request: Request<Incoming>,
    client: SocketAddr,
    (destination, server_name): (Destination, Option<String>),
    is_call: bool,
) -> Result<Reply, Rebuff> {
    // HTTP/2 has no Host header, and in a request to a proxy the URL counts.
    if let Some(Ok(host)) = request.uri().authority().map(|authority| authority.as_str().parse()) {
        request.headers_mut().insert(HOST, host);
    }
    let head = RequestHead {
        destination,
        server_name,
        method: request.method().to_string(),
        target: request.uri().path_and_query().map_or("/".into(), ToString::to_string),
        headers: request.headers().into(),
        has_body: !request.body().is_end_stream(),
    };
    let failed = |answer| Rebuff::of(&gateway, answer);
    let listed = gateway.note_client(client, if is_call { Use::Calls } else { Use::Connected });
    let (stream, has_body) = (gateway.tunnel.open(is_call).await, head.has_body);
    stream.send(Note::Request(head)).await.map_err(|error| failed(Err(error)))?;

    let stream = Arc::new(stream);
    listed.call.get_or_init(|| stream.clone());
    let (upgrade, feeder) = match request.headers().contains_key(UPGRADE) && !has_body {
        true => (Some(request), None),
        false => {
            (None, Some(AbortOnDropHandle::new(tokio::spawn(feed(request.into_body(), stream.clone())))))
        }
    };
    let (status, headers, has_body) = match stream.receive_note().await {
        Ok(Note::Response { status, headers, has_body }) => (status, headers, has_body),
        other => return Err(failed(other)),
    };
    let mut reply = empty();
    *reply.status_mut() = StatusCode::from_u16(status).unwrap_or(StatusCode::BAD_GATEWAY);
    *reply.headers_mut() = headers.into_map().map_err(|error| failed(Err(error)))?;
    if let Some(request) = upgrade.filter(|_| reply.status() == StatusCode::SWITCHING_PROTOCOLS) {
        tokio::spawn(splice(gateway.clone(), request, client, stream));
        return Ok(reply);
    }
    if !has_body {
        return Ok(reply);
    }
    let frames = stream::try_unfold((stream, feeder, listed), async |held| {
        Ok(held.0.receive().await?.into_frame()?.map(|frame| (frame, held)))
    });
    Ok(reply.map(|_| StreamBody::new(frames).boxed_unsync()))
}

async fn feed(mut body: Incoming, stream: Arc<Stream>) -> io::Result<()> {
    while let Some(frame) = body.frame().await {
        match frame {
            Ok(frame) => stream.send(frame).await?,
            Err(error) => return stream.send(Note::Failed(error.to_string())).await,
        }
    }
    stream.send(Piece::End).await
}
