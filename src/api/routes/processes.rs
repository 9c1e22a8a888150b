//! Processes and sessions, which belong to the guest. Each route wakes a paused sandbox.

use axum::{Json, http::StatusCode, response::Response};
use base64::{Engine, prelude::BASE64_STANDARD};
use futures_util::{StreamExt, TryStreamExt, stream};
use torpor_protocol::{ProcessAction, ProcessInfo, SessionInfo, TerminalSize};
use torpor_system::{
    LONGEST_WAIT,
    error::{Code, Coded},
    id::Id,
};
use utoipa_axum::routes;

use super::{Router, json_lines};
use crate::{
    api::{
        error::Reply,
        extract::{self, Body, Query, Sandbox, Segment},
        wire::{
            self, InputQuery, LARGEST_EXEC, LARGEST_JSON, OutputLine, OutputQuery, SignalRequest,
            StartRequest, WaitRequest,
        },
    },
    guest::Output,
    sandbox::Reading,
};

const LONGEST_TOKEN: usize = 64;

pub fn routes() -> Router {
    Router::new()
        .routes(routes!(start_process, list_processes))
        .routes(routes!(inspect_process, remove_process))
        .routes(routes!(process_output))
        .routes(routes!(process_input))
        .routes(routes!(signal_process))
        .routes(routes!(resize_process))
        .routes(routes!(wait_for_process))
        .routes(routes!(list_sessions))
        .routes(routes!(end_session))
}

/// Start a process that outlives this request, any pause, and the daemon.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/processes", params(("id" = String, Path)), request_body = StartRequest,
    responses((status = 201, description = "It started", body = ProcessInfo)))]
async fn start_process(
    Sandbox(sandbox): Sandbox,
    Body(request): Body<StartRequest, LARGEST_EXEC>,
) -> Reply<(StatusCode, Json<ProcessInfo>)> {
    Ok((StatusCode::CREATED, Json(sandbox.start(request.try_into()?).await?)))
}

/// List the processes that are running, and the last 64 that ended.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/processes", params(("id" = String, Path)),
    responses((status = 200, description = "Oldest first", body = Vec<ProcessInfo>)))]
async fn list_processes(Sandbox(sandbox): Sandbox) -> Reply<Json<Vec<ProcessInfo>>> {
    Ok(Json(sandbox.processes().await?))
}

/// Describe a process, which is named by its id or its pid.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/processes/{process}", params(("id" = String, Path), ("process" = String, Path)),
    responses((status = 200, description = "The process", body = ProcessInfo)))]
async fn inspect_process(Sandbox(sandbox): Sandbox, Segment(process): Segment) -> Reply<Json<ProcessInfo>> {
    Ok(Json(sandbox.process(process).await?))
}

/// Kill a process with all that it started, and forget it.
#[utoipa::path(delete, path = "/v1/sandboxes/{id}/processes/{process}", params(("id" = String, Path), ("process" = String, Path)),
    responses((status = 204, description = "It is gone")))]
async fn remove_process(Sandbox(sandbox): Sandbox, Segment(process): Segment) -> Reply<StatusCode> {
    sandbox.act(process, ProcessAction::Remove).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Read a process's output. The guest keeps the last 64 MiB of it.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/processes/{process}/output",
    params(("id" = String, Path), ("process" = String, Path), OutputQuery),
    responses((status = 200, description = "The output", body = OutputLine, content_type = "application/x-ndjson")))]
async fn process_output(
    Sandbox(sandbox): Sandbox,
    Segment(process): Segment,
    Query(query): Query<OutputQuery>,
) -> Reply<Response> {
    let mut next_offset = query.offset.unwrap_or_default();
    let (follow, is_passive) = (query.follow == Some(true), query.wake == Some(false));
    let (info, outputs) =
        sandbox.output(Reading { process, offset: next_offset, follow, is_passive }).await?;
    let lines = outputs.filter_map(move |output| {
        next_offset = output.as_ref().map_or(next_offset, |output| output.after(next_offset));
        std::future::ready(match output {
            Ok(Output::Started { .. }) => None,
            Ok(Output::Stdout(bytes)) => {
                Some(OutputLine::Stdout { base64: BASE64_STANDARD.encode(bytes), next_offset })
            }
            Ok(Output::Stderr(bytes)) => {
                Some(OutputLine::Stderr { base64: BASE64_STANDARD.encode(bytes), next_offset })
            }
            Ok(Output::Dropped(bytes)) => Some(OutputLine::Dropped { bytes, next_offset }),
            Ok(Output::Exited(exit)) => Some(OutputLine::Exit { exit, explanation: exit.explanation() }),
            Err(error) => Some(OutputLine::Error(Coded::from(&error))),
        })
    });
    Ok(json_lines(stream::iter([OutputLine::Process(info)]).chain(lines)))
}

/// Send up to 1 MiB to a process's input. It waits while the process is 1 MiB behind.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/processes/{process}/input",
    params(("id" = String, Path), ("process" = String, Path), InputQuery),
    request_body(content = String, content_type = "application/octet-stream"),
    responses((status = 204, description = "The guest has it")))]
async fn process_input(
    Sandbox(sandbox): Sandbox,
    Segment(process): Segment,
    Query(query): Query<InputQuery>,
    body: axum::body::Body,
) -> Reply<StatusCode> {
    let token = query.token.unwrap_or_else(|| Id::random().to_string());
    if token.len() > LONGEST_TOKEN {
        return Err(Code::TooLarge
            .with(format!("token is longer than the limit of {LONGEST_TOKEN} bytes"))
            .into());
    }
    let bytes = extract::collect(body, LARGEST_JSON).await.map_err(|error| match error.code {
        Code::TooLarge => {
            Code::TooLarge.with("the input is larger than the limit of 1 MiB; send it in pieces")
        }
        _ => error,
    })?;
    sandbox.send_input(&process, &bytes, query.close == Some(true), &token).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Signal a process's group. `KILL` reaches all that it started.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/processes/{process}/signal",
    params(("id" = String, Path), ("process" = String, Path)), request_body = SignalRequest,
    responses((status = 204, description = "It was sent")))]
async fn signal_process(
    Sandbox(sandbox): Sandbox,
    Segment(process): Segment,
    Body(request): Body<SignalRequest>,
) -> Reply<StatusCode> {
    sandbox.act(process, ProcessAction::Signal(request.number()?)).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Change the size of a process's terminal.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/processes/{process}/resize",
    params(("id" = String, Path), ("process" = String, Path)), request_body = TerminalSize,
    responses((status = 204, description = "It has that size")))]
async fn resize_process(
    Sandbox(sandbox): Sandbox,
    Segment(process): Segment,
    Body(size): Body<TerminalSize>,
) -> Reply<StatusCode> {
    sandbox.act(process, ProcessAction::Resize(size)).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Wait for a process to exit. No timer kills the sandbox for idleness meanwhile.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/processes/{process}/wait",
    params(("id" = String, Path), ("process" = String, Path)), request_body = WaitRequest,
    responses((status = 200, description = "The process, whose `exit` is null if the wait timed out", body = ProcessInfo)))]
async fn wait_for_process(
    Sandbox(sandbox): Sandbox,
    Segment(process): Segment,
    Body(request): Body<WaitRequest>,
) -> Reply<Json<ProcessInfo>> {
    let limit = request.timeout_s.map(|limit| wire::seconds("timeout_s", limit)).transpose()?;
    let (mut info, _waiting) = (sandbox.process(process).await?, sandbox.attend());
    let reading =
        Reading { process: info.id.clone(), offset: info.output_end, follow: true, is_passive: true };
    let exited = async {
        let mut outputs = sandbox.output(reading).await?.1;
        while let Some(output) = outputs.try_next().await? {
            info.output_end = output.after(info.output_end);
            if let Output::Exited(exit) = output {
                info.exit = Some(exit);
            }
        }
        anyhow::Ok(())
    };
    let limit = limit.filter(|limit| !limit.is_zero()).unwrap_or(LONGEST_WAIT);
    tokio::time::timeout(limit, exited).await.unwrap_or(Ok(()))?;
    if let Ok(now) = sandbox.process(info.id.clone()).await {
        info.output_start = now.output_start;
    }
    Ok(Json(info))
}

/// List the sessions.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/sessions", params(("id" = String, Path)),
    responses((status = 200, description = "By name", body = Vec<SessionInfo>)))]
async fn list_sessions(Sandbox(sandbox): Sandbox) -> Reply<Json<Vec<SessionInfo>>> {
    Ok(Json(sandbox.sessions().await?))
}

/// Hang up a session's shell, which ends the jobs that it has not disowned.
#[utoipa::path(delete, path = "/v1/sandboxes/{id}/sessions/{name}", params(("id" = String, Path), ("name" = String, Path)),
    responses((status = 204, description = "It is gone")))]
async fn end_session(Sandbox(sandbox): Sandbox, Segment(name): Segment) -> Reply<StatusCode> {
    wire::check_session(&name)?;
    sandbox.end_session(name).await?;
    Ok(StatusCode::NO_CONTENT)
}
