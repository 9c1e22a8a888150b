//! Running commands.

use std::io;

use axum::response::Response;
use base64::{Engine, prelude::BASE64_STANDARD};
use futures_util::{StreamExt, TryStreamExt};
use tokio::io::{AsyncBufReadExt, AsyncReadExt};
use tokio_util::io::{ReaderStream, StreamReader};
use torpor_protocol::DATA_BYTES;
use torpor_system::error::{Code, Coded};
use utoipa_axum::routes;

use super::{
    Router, json_lines,
    kept::{Kept, STDERR, STDOUT},
};
use crate::{
    api::{
        error::Reply,
        extract::{self, Body, Sandbox},
        wire::{ExecLine, ExecReply, ExecRequest, LARGEST_JSON},
    },
    guest::Output,
};

pub fn routes() -> Router {
    Router::new().routes(routes!(exec)).routes(routes!(exec_stream))
}

/// Run a command, waking the sandbox if it is paused.
///
/// It ends when its shell does; background processes run on. It is killed if the client disconnects. If
/// the sandbox is paused meanwhile, the request waits, and the command goes on when the sandbox is resumed.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/exec", params(("id" = String, Path)), request_body = ExecRequest,
    responses((status = 200, description = "It ended, with any exit code", body = ExecReply)))]
async fn exec(Sandbox(sandbox): Sandbox, Body(request): Body<ExecRequest>) -> Reply<Response> {
    let mut outputs = sandbox.exec(request.try_into()?, None).await?;
    let mut kept = Kept::default();
    while let Some(output) = outputs.try_next().await? {
        match output {
            Output::Started { .. } => {}
            Output::Dropped(_) => kept.truncated = true,
            Output::Stdout(bytes) => kept.add(STDOUT, &bytes).await,
            Output::Stderr(bytes) => kept.add(STDERR, &bytes).await,
            Output::Exited(exit) => return Ok(kept.into_reply(exit).await),
        }
    }
    Err(Code::GuestFailed.with("the guest agent gave no exit code").into())
}

/// Run a command, with its input and output streamed.
///
/// The request's first line is an `ExecRequest`, and the rest is the command's standard input.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/exec/stream", params(("id" = String, Path)),
    request_body(content = String, content_type = "application/octet-stream"),
    responses((status = 200, description = "It started", body = ExecLine, content_type = "application/x-ndjson")))]
async fn exec_stream(Sandbox(sandbox): Sandbox, body: axum::body::Body) -> Reply<Response> {
    let (mut body, mut line) =
        (StreamReader::new(body.into_data_stream().map_err(io::Error::other)), Vec::new());
    let mut start = (&mut body).take(LARGEST_JSON as u64 + 1);
    if extract::promptly(start.read_until(b'\n', &mut line)).await?? > LARGEST_JSON {
        return Err(extract::too_large().into());
    }
    let start = extract::parse::<ExecRequest>(&line)?.try_into()?;
    let input = ReaderStream::with_capacity(body, DATA_BYTES).boxed();
    let outputs = sandbox.exec(start, Some(input)).await?;
    Ok(json_lines(outputs.map(|output| match output {
        Ok(Output::Started { pid }) => ExecLine::Started { pid },
        Ok(Output::Stdout(bytes)) => ExecLine::Stdout(BASE64_STANDARD.encode(bytes)),
        Ok(Output::Stderr(bytes)) => ExecLine::Stderr(BASE64_STANDARD.encode(bytes)),
        Ok(Output::Dropped(count)) => ExecLine::Stderr(BASE64_STANDARD.encode(Output::gap(count))),
        Ok(Output::Exited(exit)) => ExecLine::Exit { exit, explanation: exit.explanation() },
        Err(error) => ExecLine::Error(Coded::from(&error)),
    })))
}
