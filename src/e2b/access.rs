//! Who may make a request: the holder of the key, of one sandbox's or one volume's token, or of a signed URL.

use axum::{
    extract::{Request, State},
    http::{HeaderValue, Method, StatusCode, header},
    middleware::Next,
    response::Response,
};
use base64::{Engine, prelude::BASE64_STANDARD_NO_PAD};
use jiff::Timestamp;
use serde::Deserialize;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use torpor_system::error::{Code, Coded};

use super::{Site, caller, code, errors, key::Scope};
use crate::api::error::Reply;

/// The headers that may carry the key or an access token.
const KEY_HEADERS: [&str; 3] = ["x-api-key", "x-access-token", "authorization"];
const TRAFFIC_HEADERS: [&str; 2] = ["e2b-traffic-access-token", "cube-traffic-access-token"];

/// Marks a request that may touch only the path in its URL.
#[derive(Clone)]
pub struct Signed;

#[derive(Deserialize)]
struct Signature {
    #[serde(default)]
    path: String,
    #[serde(default)]
    username: String,
    signature: String,
    signature_expiration: Option<i64>,
}

/// Takes torpor's own credentials out of the request, since it may go on to a guest.
pub async fn admit(State(site): State<Site>, mut request: Request, next: Next) -> Reply<Response> {
    let id = caller::destination(request.headers()).map(|(_, id)| id.to_owned());
    let tokens = id.as_ref().map(|id| [Scope::Access, Scope::Traffic].map(|scope| site.key.token(scope, id)));
    let [offers_key, offers_traffic] = [&KEY_HEADERS[..], &TRAFFIC_HEADERS]
        .map(|names| names.iter().any(|name| request.headers().contains_key(*name)));
    let volume = request
        .uri()
        .path()
        .strip_prefix(super::volume_files::PREFIX)
        .and_then(|rest| rest.split('/').next());
    let bearer = volume.map(|id| format!("Bearer {}", site.key.token(Scope::Volume, id)));
    let has_volume = bearer
        .zip(request.headers().get(header::AUTHORIZATION))
        .is_some_and(|(wanted, offered)| wanted.as_bytes().ct_eq(offered.as_bytes()).into());
    let mut held = [false; 3];
    for name in KEY_HEADERS.into_iter().chain(TRAFFIC_HEADERS) {
        let header::Entry::Occupied(entry) = request.headers_mut().entry(name) else { continue };
        let mut is_ours = false;
        for offered in entry.iter().map(HeaderValue::as_bytes) {
            let offered = offered.strip_prefix(b"Bearer ").unwrap_or(offered);
            let is_token =
                |at: usize| tokens.as_ref().is_some_and(|all| all[at].as_bytes().ct_eq(offered).into());
            for (held, is_it) in held.iter_mut().zip([site.key.matches(offered), is_token(0), is_token(1)]) {
                (*held, is_ours) = (*held || is_it, is_ours || is_it);
            }
        }
        if is_ours {
            entry.remove();
        }
    }
    let ([has_key, has_access, has_traffic], path) = (held, request.uri().path());
    let is_public = |id| site.service.sandboxes.get(id).ok().is_none_or(|sandbox| sandbox.ports().are_public);
    let reaches_ports = || has_access || has_traffic || id.as_deref().is_none_or(is_public);
    let asks_health = path == "/health" && id.is_some() && !offers_key;
    let is_allowed = match caller::guest_port(request.headers()) {
        _ if has_key => true,
        // The SDKs send the access token with a cell, but not with their calls about contexts.
        Some(port) if port.parse() == Ok(code::PORT) && path.split('/').nth(1) != Some("contexts") => {
            has_access
        }
        Some(_) if reaches_ports() => true,
        Some(_) => return Ok(refuse_port()),
        // To a request that offers no key, a sandbox's health is as public as its ports.
        None if asks_health && reaches_ports() => true,
        None if asks_health => return Ok(refuse_port()),
        None if has_volume => true,
        None if has_access => ["/files", "/health"].contains(&path) || errors::is_connect(path),
        // Its handler checks the token in its path.
        None if path.starts_with(super::builds::UPLOADS) => request.method() == Method::PUT,
        None if path == "/files" => accept_signature(&site, id, &mut request)?,
        None => path == "/health" && id.is_none() && !offers_key && !offers_traffic,
    };
    if !is_allowed {
        let message = "the key is missing or wrong; set E2B_API_KEY or CUBE_API_KEY to the daemon's";
        return Err(Code::Forbidden.with(message).into());
    }
    Ok(next.run(request).await)
}

fn refuse_port() -> Response {
    let message = "this sandbox's ports are not public; send its token as E2B-Traffic-Access-Token";
    errors::plain(StatusCode::FORBIDDEN, message)
}

/// A URL under `E2B_SANDBOX_URL` does not name its sandbox, so that is found by its signature.
fn accept_signature(site: &Site, named: Option<String>, request: &mut Request) -> Result<bool, Coded> {
    let query = serde_urlencoded::from_str(request.uri().query().unwrap_or_default());
    let Ok(Signature { path, username, signature, signature_expiration }) = query else { return Ok(false) };
    let operation = if request.method() == Method::POST { "write" } else { "read" };
    let until = signature_expiration.map(|time| format!(":{time}")).unwrap_or_default();
    let subject = Sha256::new_with_prefix(format!("{path}:{operation}:{username}:"));
    let fits = |id: &String| {
        let digest =
            subject.clone().chain_update(site.key.token(Scope::Access, id)).chain_update(&until).finalize();
        format!("v1_{}", BASE64_STANDARD_NO_PAD.encode(digest)).as_bytes().ct_eq(signature.as_bytes()).into()
    };
    let all = || site.service.sandboxes.handles().iter().map(|sandbox| sandbox.id.to_string()).collect();
    let found = named.map_or_else(all, |id| vec![id]).into_iter().find(fits);
    let id =
        found.and_then(|id| id.try_into().ok()).ok_or_else(|| Code::Forbidden.with("invalid signature"))?;
    if signature_expiration.is_some_and(|time| time < Timestamp::now().as_second()) {
        return Err(Code::Forbidden.with("signature is already expired"));
    }
    request.headers_mut().insert(caller::SANDBOX_ID, id);
    request.extensions_mut().insert(Signed);
    Ok(true)
}
