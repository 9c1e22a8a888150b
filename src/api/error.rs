//! Errors as HTTP replies.

use axum::{
    Json,
    http::{HeaderValue, StatusCode, header},
    response::{IntoResponse, Response},
};
use torpor_system::error::{Code, Coded};
use utoipa::{
    PartialSchema, ToSchema,
    openapi::{Content, OpenApi, Ref, ResponseBuilder},
};

use super::wire::ErrorReply;

pub type Reply<T> = Result<T, Failure>;

#[derive(Debug)]
pub struct Failure(pub Coded);

impl<E: Into<anyhow::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self(Coded::from(&error.into()))
    }
}

pub fn status(code: Code) -> StatusCode {
    match code {
        Code::BadRequest => StatusCode::BAD_REQUEST,
        Code::Forbidden => StatusCode::FORBIDDEN,
        Code::SandboxNotFound
        | Code::TemplateNotFound
        | Code::VolumeNotFound
        | Code::FileNotFound
        | Code::ProcessNotFound
        | Code::RouteNotFound => StatusCode::NOT_FOUND,
        Code::MethodNotAllowed => StatusCode::METHOD_NOT_ALLOWED,
        Code::Conflict | Code::Interrupted | Code::SandboxFailed | Code::SnapshotIncompatible => {
            StatusCode::CONFLICT
        }
        Code::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
        Code::NotSupported => StatusCode::NOT_IMPLEMENTED,
        Code::Busy | Code::VmmUnavailable | Code::NetworkUnavailable | Code::CapeUnavailable => {
            StatusCode::SERVICE_UNAVAILABLE
        }
        Code::NoMemory | Code::NoDiskSpace => StatusCode::INSUFFICIENT_STORAGE,
        Code::VmmFailed | Code::GuestFailed | Code::CapeFailed => StatusCode::BAD_GATEWAY,
        Code::SnapshotDamaged | Code::Internal => StatusCode::INTERNAL_SERVER_ERROR,
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let code = self.0.code;
        let mut response = (status(code), Json(ErrorReply { error: self.0 })).into_response();
        if code == Code::Busy {
            response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from(1));
        }
        response
    }
}

/// Adds the error reply to every operation.
pub fn describe(description: &mut OpenApi) {
    let mut schemas = vec![(ErrorReply::name().into_owned(), ErrorReply::schema())];
    ErrorReply::schemas(&mut schemas);
    description.components.get_or_insert_default().schemas.extend(schemas);
    let content = Content::new(Some(Ref::from_schema_name(ErrorReply::name())));
    let reply = ResponseBuilder::new().description("An error").content("application/json", content).build();
    for path in description.paths.paths.values_mut() {
        for operation in
            [&mut path.get, &mut path.put, &mut path.post, &mut path.delete].into_iter().flatten()
        {
            operation.responses.responses.insert("default".into(), reply.clone().into());
        }
    }
}
