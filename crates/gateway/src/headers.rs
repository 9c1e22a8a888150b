//! Changing a request's headers on its way out, which is where secrets are added.

use std::io;

use base64::{Engine, prelude::BASE64_STANDARD};
use http::{
    HeaderMap, HeaderName, HeaderValue,
    header::{
        ACCEPT_ENCODING, AUTHORIZATION, CONNECTION, CONTENT_LENGTH, EXPECT, HOST, PROXY_AUTHORIZATION,
        SEC_WEBSOCKET_EXTENSIONS, TE, TRANSFER_ENCODING, UPGRADE,
    },
};

use crate::{Api, Hidden, Secret, mask::Mask, refusal, terms::Route};

const API_KEY: HeaderName = HeaderName::from_static("x-api-key");
/// A header with one of these in its name is taken to hold a secret. Others, such as `Accept`, have values that replies need.
const CREDENTIALS: [&str; 6] = ["auth", "cookie", "key", "password", "secret", "token"];
/// These are about one connection, and so end at the gateway.
static HOP_BY_HOP: [HeaderName; 7] = [
    CONNECTION,
    EXPECT,
    PROXY_AUTHORIZATION,
    TRANSFER_ENCODING,
    UPGRADE,
    HeaderName::from_static("keep-alive"),
    HeaderName::from_static("proxy-connection"),
];

/// Whether the gateway decides a header's value itself.
pub fn is_the_gateways(name: &HeaderName) -> bool {
    HOP_BY_HOP.contains(name) || [HOST, CONTENT_LENGTH, TE].contains(name)
}

pub fn remove_hop_by_hop(headers: &mut HeaderMap) {
    HOP_BY_HOP.iter().for_each(|name| _ = headers.remove(name));
}

/// Gives the mask that takes what it has added out of the reply again.
pub fn prepare(headers: &mut HeaderMap, route: &Route, is_websocket: bool) -> io::Result<Mask> {
    remove_hop_by_hop(headers);
    headers.remove(HOST);
    if let Some(host) = &route.other_host {
        headers.insert(HOST, value(host)?);
    }
    if is_websocket {
        headers.extend([(CONNECTION, value("Upgrade")?), (UPGRADE, value("websocket")?)]);
    }
    let mut hidden = Vec::new();
    for (name, Hidden(text)) in route.rule.iter().flat_map(|rule| &rule.headers) {
        let lost = || {
            refusal(format!(
                "a snapshot or an archive does not keep the value of {name}; set the rules again"
            ))
        };
        headers.insert(
            HeaderName::try_from(name).map_err(io::Error::other)?,
            value(text.as_deref().ok_or_else(lost)?)?,
        );
        // The last word is the credential, in a value such as `Bearer abc`.
        let is_credential = CREDENTIALS.iter().any(|word| name.to_ascii_lowercase().contains(word));
        let credential = text.as_deref().filter(|_| is_credential).and_then(|text| text.rsplit(' ').next());
        hidden.extend(credential.map(Into::into));
    }
    for (name, secret) in &route.secrets {
        hidden.push(secret.value.clone());
        for header in headers.values_mut() {
            hidden.extend(swap(header, &Secret::placeholder(name), &secret.value)?);
        }
    }
    if let Some((key, api)) = route.model.and_then(|(_, model)| Some((model.key.as_ref()?, model.api))) {
        [AUTHORIZATION, API_KEY].iter().for_each(|name| _ = headers.remove(name));
        match api {
            Api::Openai => headers.insert(AUTHORIZATION, value(&format!("Bearer {key}"))?),
            Api::Anthropic => headers.insert(API_KEY, value(key)?),
        };
        hidden.push(key.clone());
    }
    // A compressed reply could be searched neither for secrets nor for its count of tokens.
    if route.model.is_some() || !hidden.is_empty() {
        headers.insert(ACCEPT_ENCODING, value("identity")?);
        headers.remove(SEC_WEBSOCKET_EXTENSIONS);
    }
    Ok(Mask::new(hidden))
}

fn value(text: &str) -> io::Result<HeaderValue> {
    HeaderValue::try_from(text).map_err(io::Error::other)
}

/// Puts a secret in the place of its placeholder. If that is in Basic credentials, as git sends it, this gives their new
/// encoding, which is as good as the secret.
fn swap(header: &mut HeaderValue, placeholder: &str, secret: &str) -> io::Result<Option<String>> {
    let Ok(text) = header.to_str() else { return Ok(None) };
    let basic = text.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("basic"));
    let pair =
        basic.and_then(|(_, encoded)| String::from_utf8(BASE64_STANDARD.decode(encoded.trim()).ok()?).ok());
    // It may be both the user and the password. With no limit, a guest could make a header grow by thousands of copies.
    let encoded = pair
        .filter(|pair| pair.contains(placeholder))
        .map(|pair| BASE64_STANDARD.encode(pair.replacen(placeholder, secret, 2)));
    *header = match &encoded {
        Some(encoded) => value(&format!("Basic {encoded}"))?,
        None if text.contains(placeholder) => value(&text.replacen(placeholder, secret, 2))?,
        None => return Ok(None),
    };
    Ok(encoded)
}
