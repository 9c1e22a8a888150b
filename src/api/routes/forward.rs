//! Reaching a port in a guest.

use std::{io, num::NonZeroU16};

use axum::{body::Body, extract::State, response::Response};
use base64::{Engine, prelude::BASE64_STANDARD};
use futures_util::{StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};
use torpor_system::error::{Code, Coded};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::{Router, Service, json_lines};
use crate::{
    api::{
        error::Reply,
        extract::{Query, Sandbox},
    },
    backend::Backend,
    guest::Flow,
};

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct ForwardQuery {
    /// A TCP port on the guest's loopback.
    #[param(value_type = u16, minimum = 1, maximum = 65535)]
    port: NonZeroU16,
}

/// One line of a forwarded connection's reply. The last is `closed` or `error`.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ForwardLine {
    /// Base64.
    Data(String),
    /// The guest's end will send no more, and may still be reading.
    End {},
    /// Both ends have finished.
    Closed {},
    Error(Coded),
}

pub fn routes() -> Router {
    Router::new().routes(routes!(forward))
}

pub fn check_forwards(backend: Backend) -> Result<(), Coded> {
    match backend {
        Backend::Microvm => Ok(()),
        Backend::Cape => Err(Code::NotSupported.with(
            "a sandbox on CAPE may share its node's loopback, where a port could be anybody's; \
             torpor does not forward to it",
        )),
    }
}

/// Connect to a TCP port on the guest's loopback, waking the sandbox if it is paused.
///
/// The request's body is sent there, and its end closes that direction only. The sandbox is in use until the reply
/// ends. If the client leaves first, the connection is reset.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/forward", params(("id" = String, Path), ForwardQuery),
    request_body(content = String, content_type = "application/octet-stream"),
    responses((status = 200, description = "It is connected", body = ForwardLine, content_type = "application/x-ndjson")))]
async fn forward(
    State(service): Service,
    Sandbox(sandbox): Sandbox,
    Query(query): Query<ForwardQuery>,
    body: Body,
) -> Reply<Response> {
    check_forwards(sandbox.info().backend)?;
    let input = body.into_data_stream().map_err(io::Error::other).boxed();
    let flow = sandbox.client().await?.forward(query.port.get(), input).await?;
    let lines = flow.map(|flow| match flow {
        Ok(Flow::Data(bytes)) => ForwardLine::Data(BASE64_STANDARD.encode(bytes)),
        Ok(Flow::End) => ForwardLine::End {},
        Ok(Flow::Closed) => ForwardLine::Closed {},
        Err(error) => ForwardLine::Error(Coded::from(&error)),
    });
    // A connection may stay open for days, so a stop does not wait for it.
    Ok(json_lines(lines.take_until(service.sandboxes.stopping.clone().cancelled_owned())))
}
