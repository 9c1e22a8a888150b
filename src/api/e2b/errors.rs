//! Errors in the form that the SDKs read: `{code, message}`, with the status as the code.
//!
//! They choose their exception, or their return value, by the status.

use axum::{
    Json,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use serde_json::json;

use crate::{
    api::{error, wire::ErrorReply},
    host::error::{Code, Coded},
};

/// Room for any message that a guest can send.
const LARGEST_ERROR: usize = 8 << 20;

pub async fn translate(response: Response) -> Response {
    if response.status().is_success() {
        return response;
    }
    let (mut head, body) = response.into_parts();
    let body = axum::body::to_bytes(body, LARGEST_ERROR).await.unwrap_or_default();
    let message = match serde_json::from_slice(&body) {
        Ok(ErrorReply { error }) => {
            head.status = status(error.code);
            error.message
        }
        // One of axum's own refusals, which are plain text.
        Err(_) => String::from_utf8_lossy(&body).into_owned(),
    };
    head.headers.remove(header::CONTENT_LENGTH);
    head.headers.remove(header::CONTENT_TYPE);
    let body = Json(json!({ "code": head.status.as_u16(), "message": message }));
    (head.status, head.headers, body).into_response()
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

/// For the data plane, where 404 means that a file is missing. e2b looks for 502 and "was not found".
pub fn not_running(id: &str, why: &str) -> Coded {
    Code::GuestFailed.with(format!("a running sandbox {id:.64?} was not found: {why}"))
}
