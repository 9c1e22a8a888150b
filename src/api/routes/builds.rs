//! Building a template from a Dockerfile.

use axum::{
    body::Body,
    extract::{ConnectInfo, State},
    http::StatusCode,
    response::Response,
};
use futures_util::{StreamExt, stream};
use tokio_util::task::AbortOnDropHandle;
use torpor_system::{blocking, error::Coded};
use utoipa_axum::routes;

use super::{Router, Service, json_lines};
use crate::{
    api::{
        Caller,
        error::Reply,
        extract::{first_line, parse},
        wire::{BuildLine, BuildRequest, LARGEST_JSON},
    },
    build::{self, News, Scratch},
};

pub fn routes() -> Router {
    Router::new().routes(routes!(build_dockerfile)).routes(routes!(clear_cache))
}

/// Build a template from a Dockerfile.
///
/// The body is one line of JSON, a `BuildRequest`, and then a tar archive of the files that `COPY` may take. The archive
/// may be compressed, or left out. Any client may ask. Hanging up ends the build, and after a failure there is no new template.
#[utoipa::path(post, path = "/v1/builds", request_body(content = BuildRequest, content_type = "application/octet-stream"),
    responses((status = 200, description = "One for each line", body = BuildLine, content_type = "application/x-ndjson")))]
async fn build_dockerfile(
    State(service): Service,
    ConnectInfo(caller): ConnectInfo<Caller>,
    body: Body,
) -> Reply<Response> {
    let (line, files) = first_line(body, LARGEST_JSON).await?;
    let mut order = blocking(move || parse::<BuildRequest>(&line)?.into_order(caller.is_operator())).await?;
    order.check(&service)?;
    let archive = Scratch::new(&service).map_err(anyhow::Error::from)?;
    build::receive(&service, files, &archive.0).await?;
    order.contexts.insert(String::new(), archive.0.clone());

    let (sender, mut news) = tokio::sync::mpsc::channel(16);
    let built = AbortOnDropHandle::new(tokio::spawn(async move {
        (build::build(service, order, sender).await, archive).0
    }));
    let progress = stream::poll_fn(move |context| news.poll_recv(context)).map(|news| match news {
        News::Step(step) => BuildLine::Step(step),
        News::Output(text) => BuildLine::Output(text),
    });
    let end = stream::once(async {
        match built.await.unwrap_or_else(|bug| Err(bug.into())) {
            Ok((template, notes)) => {
                BuildLine::Template(crate::api::wire::Template { notes, ..template.as_ref().into() }.into())
            }
            Err(error) => BuildLine::Error(Coded::from(&error)),
        }
    });
    Ok(json_lines(progress.chain(end)))
}

/// Remove all cached steps of builds, and all cached sizes of templates. No template or sandbox is affected.
#[utoipa::path(delete, path = "/v1/builds/cache", responses((status = 204, description = "They are gone")))]
async fn clear_cache(State(service): Service) -> StatusCode {
    service.templates.prune(std::time::Duration::ZERO).await;
    StatusCode::NO_CONTENT
}
