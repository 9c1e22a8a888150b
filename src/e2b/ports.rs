//! HTTP and WebSocket to a port in a guest.
//!
//! Each request has a connection of its own to the guest. So it wakes the sandbox, and the client's idle
//! connection holds nothing.

use std::{future::ready, io, num::NonZeroU16, sync::Arc};

use axum::{
    Extension, Json,
    body::Body,
    extract::{Request, State},
    http::{HeaderMap, StatusCode, header},
    response::{IntoResponse, Response},
};
use futures_util::{StreamExt, TryStreamExt};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use serde_json::json;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::io::{ReaderStream, StreamReader};
use torpor_protocol::DATA_BYTES;
use torpor_system::error::{Code, Coded};

use super::{Service, caller, code, errors::Verbatim};
use crate::{
    api::{check_forwards, error::Reply, listen::Seat},
    guest::Flow,
    sandbox::GuestClient,
};

pub async fn reach(State(service): Service, mut request: Request) -> Reply<Response> {
    let (_, id) = caller::destination(request.headers()).unwrap_or_default();
    let Ok(sandbox) = service.sandboxes.get(id) else {
        // Clients compare these very words.
        let gone = json!({ "code": 502, "message": "The sandbox was not found", "sandboxId": id });
        return Ok((StatusCode::BAD_GATEWAY, Extension(Verbatim), Json(gone)).into_response());
    };
    let port = caller::guest_port(request.headers()).and_then(|port| port.parse::<NonZeroU16>().ok());
    let port = port.ok_or_else(|| Code::BadRequest.with("a port is a number from 1 to 65535"))?.get();
    check_forwards(sandbox.info().backend)?;
    let connection = match connect(sandbox.client().await?, port).await.map_err(|error| Coded::from(&error)) {
        Err(Coded { code: Code::GuestFailed, .. }) if port == code::PORT => {
            return code::serve(sandbox, request).await;
        }
        Err(Coded { code: code @ Code::GuestFailed, message, .. }) => {
            return Err(code
                .with(format!("the sandbox is running, but its port is not open: {message}"))
                .into());
        }
        connection => connection?,
    };
    let broken =
        |cause| Code::GuestFailed.with(format!("port {port} of the sandbox gave no HTTP reply: {cause}"));
    let mut http = http1::Builder::new();
    // Some servers and clients mind the case of a header's name.
    let (mut sender, connection) =
        http.title_case_headers(true).handshake(TokioIo::new(connection)).await.map_err(broken)?;
    tokio::spawn(connection.with_upgrades());

    if let Some(Ok(host)) =
        sandbox.ports().host.map(|host| host.replace("${PORT}", &port.to_string()).try_into())
        && let Some(asked) = request.headers_mut().insert(header::HOST, host)
    {
        request.headers_mut().insert("x-forwarded-host", asked);
    }
    forget_hop(request.headers_mut());
    let (client, seat) = (hyper::upgrade::on(&mut request), request.extensions().get::<Arc<Seat>>().cloned());
    let mut response = sender.send_request(request).await.map_err(broken)?;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        let (guest, stopping) = (hyper::upgrade::on(&mut response), service.sandboxes.stopping.clone());
        tokio::spawn(stopping.run_until_cancelled_owned(async move {
            let (_seat, (client, guest)) = (seat, tokio::try_join!(client, guest)?);
            anyhow::Ok(
                tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(guest)).await?,
            )
        }));
    }
    forget_hop(response.headers_mut());
    *response.version_mut() = hyper::Version::HTTP_11;
    response.extensions_mut().insert(Verbatim);
    Ok(response.map(Body::new))
}

/// Whether one connection is kept alive says nothing of the other.
fn forget_hop(headers: &mut HeaderMap) {
    if !headers.contains_key(header::UPGRADE) {
        headers.remove(header::CONNECTION);
    }
    headers.remove("keep-alive");
}

async fn connect(
    client: GuestClient,
    port: u16,
) -> anyhow::Result<impl AsyncRead + AsyncWrite + Unpin + use<>> {
    let (to, input) = tokio::io::duplex(DATA_BYTES);
    let flow = client.forward(port, ReaderStream::with_capacity(input, DATA_BYTES).boxed()).await?;
    let from = flow.try_take_while(|flow| ready(Ok(matches!(flow, Flow::Data(_))))).map(|flow| match flow {
        Ok(Flow::Data(bytes)) => Ok(bytes),
        Ok(Flow::End | Flow::Closed) => Ok(bytes::Bytes::new()),
        Err(error) => Err(io::Error::other(error)),
    });
    Ok(tokio::io::join(StreamReader::new(from.boxed()), to))
}
