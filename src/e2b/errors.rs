//! Errors in the form that the SDKs read: `{code, message}`.
//!
//! The code is one of Connect's names on that protocol's paths, and elsewhere the status. The SDKs choose their
//! exception, or their return value, by it.

use axum::{
    Json,
    extract::Request,
    http::{StatusCode, header},
    middleware::Next,
    response::{IntoResponse, Response},
};
use serde_json::json;
use torpor_system::error::{Code, Coded};

use super::{caller::Sdk, frames};
use crate::api::{error, wire::ErrorReply};

/// Room for any message that a guest can send.
const LARGEST_ERROR: usize = 8 << 20;
const STREAMS: [&str; 3] =
    ["/process.Process/Start", "/process.Process/Connect", "/filesystem.Filesystem/WatchDir"];

/// Marks a reply that is to be passed on as it is.
#[derive(Clone)]
pub struct Verbatim;

pub fn is_connect(path: &str) -> bool {
    path.starts_with("/process.Process/") || path.starts_with("/filesystem.Filesystem/")
}

pub fn plain(status: StatusCode, message: &str) -> Response {
    (status, axum::Extension(Verbatim), Json(json!({ "code": status.as_u16(), "message": message })))
        .into_response()
}

pub async fn translate(request: Request, next: Next) -> Response {
    let path = request.uri().path();
    let (is_connect, is_e2b_stream) =
        (is_connect(path), STREAMS.contains(&path) && Sdk::of(request.headers()) == Sdk::E2b);
    let response = next.run(request).await;
    if response.status().is_success() || response.extensions().get::<Verbatim>().is_some() {
        return response;
    }
    let (mut head, body) = response.into_parts();
    let body = axum::body::to_bytes(body, LARGEST_ERROR).await.unwrap_or_default();
    let message = match serde_json::from_slice(&body) {
        Ok(ErrorReply { error }) => {
            head.status = status(error.code);
            // Programs that were written for Cube look for these words.
            match error.code {
                Code::SandboxNotFound => format!("sandbox not found: {}", error.message),
                Code::TemplateNotFound => format!("template not found: {}", error.message),
                _ => error.message,
            }
        }
        // One of axum's own refusals, which are plain text.
        Err(_) => String::from_utf8_lossy(&body).into_owned(),
    };
    // Connect's clients read no body of a stream that failed, and tell only these two by the status.
    if is_e2b_stream && ![StatusCode::UNAUTHORIZED, StatusCode::BAD_GATEWAY].contains(&head.status) {
        return (frames::CONTENT_TYPE, frames::failure(name(head.status), &message)).into_response();
    }
    head.headers.remove(header::CONTENT_LENGTH);
    head.headers.remove(header::CONTENT_TYPE);
    let code = if is_connect { json!(name(head.status)) } else { json!(head.status.as_u16()) };
    (head.status, head.headers, Json(json!({ "code": code, "message": message }))).into_response()
}

/// The last frame of a stream that fails after it has begun.
pub fn last_frame(error: &Coded) -> bytes::Bytes {
    frames::failure(
        if error.code == Code::Interrupted { "canceled" } else { name(status(error.code)) },
        &error.message,
    )
}

fn name(status: StatusCode) -> &'static str {
    match status.as_u16() {
        400 => "invalid_argument",
        401 => "unauthenticated",
        404 => "not_found",
        409 => "already_exists",
        422 => "failed_precondition",
        501 => "unimplemented",
        502 | 503 => "unavailable",
        _ => "internal",
    }
}

fn status(code: Code) -> StatusCode {
    match code {
        Code::Forbidden => StatusCode::UNAUTHORIZED,
        // e2b would report 413 as a rate limit.
        Code::TooLarge => StatusCode::BAD_REQUEST,
        // It would take 409 for "paused already" or "exists already", and raise nothing.
        Code::Interrupted | Code::SandboxFailed | Code::SnapshotIncompatible => {
            StatusCode::UNPROCESSABLE_ENTITY
        }
        _ => error::status(code),
    }
}
