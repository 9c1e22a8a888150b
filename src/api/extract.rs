//! Reading requests, with errors in the API's own form.

use std::{io, sync::Arc};

use axum::{
    body::HttpBody,
    extract::{FromRequest, FromRequestParts, Path, Request},
    http::request::Parts,
};
use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, AsyncReadExt};
use tokio_util::io::{ReaderStream, StreamReader};
use torpor_protocol::DATA_BYTES;
use torpor_system::error::{Code, Coded};

use super::{error::Failure, listen::PROMPTLY, wire::LARGEST_JSON};
use crate::sandbox::{Handle, Services};

/// A JSON body, whatever its content type says. An empty one stands for `{}`.
pub struct Body<T, const MOST: usize = LARGEST_JSON>(pub T);

/// The query string.
pub struct Query<T>(pub T);

/// The last variable in the route's path.
pub struct Segment(pub String);

/// The sandbox that the path names.
pub struct Sandbox(pub Arc<Handle>);

fn too_large(most: usize) -> Coded {
    Code::TooLarge.with(format!("the request's JSON is larger than the limit of {} MiB", most >> 20))
}

/// Gives up on a client that is slow to send its JSON.
pub async fn promptly<T>(read: impl Future<Output = T>) -> Result<T, Coded> {
    tokio::time::timeout(PROMPTLY, read).await.map_err(|_| {
        Code::BadRequest.with(format!("the request's JSON did not arrive within {} s", PROMPTLY.as_secs()))
    })
}

/// Reads the line of JSON that a body begins with, and gives the rest of the body too.
pub async fn first_line(
    body: axum::body::Body,
    most: usize,
) -> Result<(Vec<u8>, impl Stream<Item = io::Result<Bytes>> + Unpin), Coded> {
    let (mut rest, mut line) =
        (StreamReader::new(TryStreamExt::map_err(body.into_data_stream(), io::Error::other)), Vec::new());
    let read = promptly((&mut rest).take(most as u64 + 1).read_until(b'\n', &mut line)).await?;
    if read.map_err(|cause| Code::BadRequest.with(format!("cannot read the request: {cause}")))? > most {
        return Err(too_large(most));
    }
    Ok((line, ReaderStream::with_capacity(rest, DATA_BYTES)))
}

/// Reads a body that holds JSON, of up to `most` bytes.
pub async fn collect(body: axum::body::Body, most: usize) -> Result<Bytes, Coded> {
    if body.size_hint().lower() > most as u64 {
        return Err(too_large(most));
    }
    match promptly(Limited::new(body, most).collect()).await? {
        Ok(body) => Ok(body.to_bytes()),
        Err(cause) if cause.is::<LengthLimitError>() => Err(too_large(most)),
        Err(cause) => Err(Code::BadRequest.with(format!("cannot read the request: {cause}"))),
    }
}

pub fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T, Coded> {
    let refuse = |cause: &dyn std::fmt::Display| {
        Code::BadRequest.with(format!("cannot use the request's JSON: {:.400}", cause.to_string()))
    };
    let json = if json.trim_ascii().is_empty() { b"{}" } else { json };
    let mut reader = serde_json::Deserializer::from_slice(json);
    let value = serde_path_to_error::deserialize(&mut reader).map_err(|cause| refuse(&cause))?;
    reader.end().map_err(|cause| refuse(&cause))?;
    // serde would take an array for a struct's fields in order.
    if json.trim_ascii_start().starts_with(b"{") { Ok(value) } else { Err(refuse(&"expected an object")) }
}

impl<S: Sync, T: DeserializeOwned, const MOST: usize> FromRequest<S> for Body<T, MOST> {
    type Rejection = Failure;

    async fn from_request(request: Request, _: &S) -> Result<Self, Failure> {
        Ok(Self(parse(&collect(request.into_body(), MOST).await?)?))
    }
}

impl<S: Sync, T: DeserializeOwned> FromRequestParts<S> for Query<T> {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Failure> {
        let query = serde_urlencoded::from_str(parts.uri.query().unwrap_or_default());
        Ok(Self(query.map_err(|cause| Code::BadRequest.with(format!("cannot use the query: {cause}")))?))
    }
}

impl<S: Send + Sync> FromRequestParts<S> for Segment {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Failure> {
        Ok(Self(variables(parts, state).await?.pop().unwrap_or_default()))
    }
}

async fn variables(parts: &mut Parts, state: &(impl Send + Sync)) -> Result<Vec<String>, Coded> {
    let path = Path::from_request_parts(parts, state).await;
    Ok(path.map_err(|cause| Code::BadRequest.with(cause.body_text()))?.0)
}

impl FromRequestParts<Arc<Services>> for Sandbox {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, service: &Arc<Services>) -> Result<Self, Failure> {
        let id = variables(parts, service).await?.into_iter().next().unwrap_or_default();
        Ok(Self(service.sandboxes.get(&id)?))
    }
}
