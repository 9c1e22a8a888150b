//! What a request's headers say: the key, the SDK, the sandbox and the user.

use std::{convert::Infallible, sync::Arc};

use axum::{
    Extension,
    extract::{FromRequestParts, Request},
    http::{HeaderMap, header, request::Parts},
    middleware::Next,
    response::Response,
};
use base64::{Engine, prelude::BASE64_STANDARD};

use super::{key::Key, not_supported};
use crate::{
    api::error::{Failure, Reply},
    host::error::Code,
    sandbox::{Handle, Services},
};

/// Where E2B's own agent, envd, listens in a guest. The data plane stands in for it.
const ENVD_PORT: &str = "49983";
const SANDBOX_ID: &str = "e2b-sandbox-id";

/// The two read a few replies differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sdk {
    E2b,
    /// Or any other client.
    Cube,
}

/// The sandbox that a data-plane request is for.
pub struct Target(pub Arc<Handle>);

/// The user's name, which comes as a Basic credential with no password.
pub struct User(pub Option<String>);

/// Lets through only what has the key, and is not meant for a port in a guest.
pub async fn admit(Extension(key): Extension<Key>, request: Request, next: Next) -> Reply<Response> {
    let headers = request.headers();
    let mut offered = ["x-api-key", "x-access-token"].into_iter().filter_map(|name| headers.get(name));
    if !offered.any(|offered| key.matches(offered.as_bytes())) {
        let message = "the key is missing or wrong; set E2B_API_KEY or CUBE_API_KEY to the daemon's";
        return Err(Code::Forbidden.with(message).into());
    }
    if let Some((port, _)) = destination(headers).filter(|(port, _)| *port != ENVD_PORT) {
        return Err(not_supported(format_args!("reaching port {port:.20} of a sandbox")).into());
    }
    Ok(next.run(request).await)
}

/// The port and the sandbox. e2b has headers for them; cubesandbox sends `Host: PORT-ID.DOMAIN`.
pub fn destination(headers: &HeaderMap) -> Option<(&str, &str)> {
    if let Some(id) = text(headers, SANDBOX_ID) {
        return Some((text(headers, "e2b-sandbox-port").unwrap_or(ENVD_PORT), id));
    }
    let (label, _) = text(headers, header::HOST.as_str())?.split_once('.')?;
    label.split_once('-').filter(|(port, _)| port.parse::<u16>().is_ok())
}

pub fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

impl<S: Sync> FromRequestParts<S> for Sdk {
    type Rejection = Infallible;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Infallible> {
        let is_e2b =
            parts.headers.contains_key(SANDBOX_ID) || text(&parts.headers, "publisher") == Some("e2b");
        Ok(if is_e2b { Self::E2b } else { Self::Cube })
    }
}

impl FromRequestParts<Arc<Services>> for Target {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, service: &Arc<Services>) -> Reply<Self> {
        let (_, id) = destination(&parts.headers).ok_or_else(|| {
            Code::BadRequest.with("name the sandbox in E2b-Sandbox-Id, or in Host as 49983-ID.DOMAIN")
        })?;
        Ok(Self(
            service
                .sandboxes
                .get(id)
                .map_err(|_| super::errors::not_running(id, "there is no such sandbox"))?,
        ))
    }
}

impl<S: Sync> FromRequestParts<S> for User {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Reply<Self> {
        let Some(credential) = parts.headers.get(header::AUTHORIZATION) else { return Ok(Self(None)) };
        let name = || {
            let decoded = BASE64_STANDARD.decode(credential.as_bytes().strip_prefix(b"Basic ")?).ok()?;
            // The last colon, so that `USER:GROUP` gets through.
            Some(str::from_utf8(&decoded).ok()?.rsplit_once(':')?.0.to_owned())
        };
        let name =
            name().ok_or_else(|| Code::BadRequest.with("Authorization must be Basic, and hold `USER:`"))?;
        Ok(Self(Some(name).filter(|name| !name.is_empty())))
    }
}
