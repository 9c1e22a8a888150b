//! What a request's headers say: the SDK, the sandbox and the user.

use std::{convert::Infallible, sync::Arc};

use axum::{
    extract::FromRequestParts,
    http::{HeaderMap, header, request::Parts},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use torpor_system::error::{Code, Coded};

use crate::{
    api::error::{Failure, Reply},
    sandbox::{Handle, Services},
};

/// Where E2B's own agent, envd, listens in a guest. The data plane stands in for it.
const ENVD_PORT: &str = "49983";
pub const SANDBOX_ID: &str = "e2b-sandbox-id";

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

/// The port, if the request is for something in a guest other than envd.
pub fn guest_port(headers: &HeaderMap) -> Option<&str> {
    destination(headers).map(|(port, _)| port).filter(|port| *port != ENVD_PORT)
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
        Ok(Self::of(&parts.headers))
    }
}

impl Sdk {
    pub fn of(headers: &HeaderMap) -> Self {
        let is_e2b = headers.contains_key(SANDBOX_ID) || text(headers, "publisher") == Some("e2b");
        if is_e2b { Self::E2b } else { Self::Cube }
    }
}

impl FromRequestParts<Arc<Services>> for Target {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, service: &Arc<Services>) -> Reply<Self> {
        let (_, id) = destination(&parts.headers).ok_or_else(|| {
            Code::BadRequest.with("name the sandbox in E2b-Sandbox-Id, or in Host as 49983-ID.DOMAIN")
        })?;
        Ok(Self(service.sandboxes.get(id).map_err(|_| not_running(id, "there is no such sandbox"))?))
    }
}

impl<S: Sync> FromRequestParts<S> for User {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Reply<Self> {
        let credential = parts.headers.get(header::AUTHORIZATION);
        let Some(credential) = credential.filter(|value| !value.as_bytes().starts_with(b"Bearer ")) else {
            return Ok(Self(None));
        };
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

/// For the data plane, where 404 means that a file is missing. e2b looks for 502 and "was not found".
pub fn not_running(id: &str, why: &str) -> Coded {
    Code::GuestFailed.with(format!("a running sandbox {id:.64?} was not found: {why}"))
}
