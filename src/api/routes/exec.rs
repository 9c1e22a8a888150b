//! Running commands.

use std::sync::Arc;

use axum::{body::Body, response::Response};
use base64::{Engine, prelude::BASE64_STANDARD};
use futures_util::{StreamExt, TryStreamExt};
use torpor_system::error::{Code, Coded};
use utoipa_axum::routes;

use super::{
    Router, json_lines,
    kept::{Kept, STDERR, STDOUT},
};
use crate::{
    api::{
        error::Reply,
        extract::{Query, Sandbox, collect, first_line, parse},
        wire::{ExecLine, ExecReply, ExecRequest, LARGEST_EXEC},
    },
    guest::Output,
    sandbox::{Handle, Outputs},
};

pub fn routes() -> Router {
    Router::new().routes(routes!(exec)).routes(routes!(exec_stream))
}

#[derive(serde::Deserialize, utoipa::IntoParams)]
#[into_params(parameter_in = Query)]
struct ExecQuery {
    /// If true, the request's first line is the `ExecRequest`, and the rest is the command's standard input.
    stdin: Option<bool>,
}

async fn start_with_input(sandbox: &Arc<Handle>, body: Body) -> anyhow::Result<Outputs> {
    let (line, input) = first_line(body, LARGEST_EXEC).await?;
    sandbox.exec(parse::<ExecRequest>(&line)?.try_into()?, Some(input.boxed())).await
}

/// Run a command, waking the sandbox if it is paused.
///
/// It ends when its shell does; background processes run on. It is killed if the client disconnects. If
/// the sandbox is paused meanwhile, the request waits, and the command goes on when the sandbox is resumed.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/exec", params(("id" = String, Path), ExecQuery), request_body = ExecRequest,
    responses((status = 200, description = "It ended, with any exit code", body = ExecReply)))]
async fn exec(Sandbox(sandbox): Sandbox, Query(query): Query<ExecQuery>, body: Body) -> Reply<Response> {
    let mut outputs = if query.stdin == Some(true) {
        start_with_input(&sandbox, body).await?
    } else {
        sandbox.exec(parse::<ExecRequest>(&collect(body, LARGEST_EXEC).await?)?.try_into()?, None).await?
    };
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
async fn exec_stream(Sandbox(sandbox): Sandbox, body: Body) -> Reply<Response> {
    let outputs = start_with_input(&sandbox, body).await?;
    Ok(json_lines(outputs.map(|output| match output {
        Ok(Output::Started { pid }) => ExecLine::Started { pid },
        Ok(Output::Stdout(bytes)) => ExecLine::Stdout(BASE64_STANDARD.encode(bytes)),
        Ok(Output::Stderr(bytes)) => ExecLine::Stderr(BASE64_STANDARD.encode(bytes)),
        Ok(Output::Dropped(count)) => ExecLine::Stderr(BASE64_STANDARD.encode(Output::gap(count))),
        Ok(Output::Exited(exit)) => ExecLine::Exit { exit, explanation: exit.explanation() },
        Err(error) => ExecLine::Error(Coded::from(&error)),
    })))
}
