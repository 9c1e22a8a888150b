//! Templates and named snapshots. cubesandbox clones by taking one and creating sandboxes from it.

use std::num::NonZeroUsize;

use axum::{
    Json,
    extract::State,
    http::StatusCode,
    response::Response,
    routing::{get, post},
};
use serde::Deserialize;
use serde_json::{Value, json};
use torpor_system::id::Id;

use super::{
    Routes, Service,
    listing::{Order, page, template_name},
    options::Others,
    tags,
};
use crate::{
    api::{
        error::Reply,
        extract::{Body, Query, Sandbox, Segment},
    },
    template::Template,
};

pub fn routes() -> Routes {
    Routes::new()
        .route("/sandboxes/{id}/snapshots", post(create))
        .route("/sandboxes/{id}/rollback", post(rollback))
        .route("/snapshots", get(list))
        .route("/templates", get(list_templates))
        .route("/templates/{id}", get(inspect_template).delete(remove))
}

#[derive(Deserialize)]
struct Create {
    name: Option<String>,
    #[serde(flatten)]
    others: Others,
}

#[derive(Deserialize)]
struct Rollback {
    #[serde(rename = "snapshotID")]
    snapshot: String,
    #[serde(flatten)]
    others: Others,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Filter {
    #[serde(rename = "sandboxID")]
    sandbox: Option<String>,
    name: Option<String>,
    limit: Option<NonZeroUsize>,
    next_token: Option<String>,
}

fn describe(snapshot: &Template) -> Value {
    let name = Some(&snapshot.record.name).filter(|name| *name != snapshot.id().as_str());
    json!({ "snapshotID": snapshot.id(), "names": name.as_slice() })
}

async fn create(
    State(service): Service,
    Sandbox(sandbox): Sandbox,
    Body(request): Body<Create>,
) -> Reply<(StatusCode, Json<Value>)> {
    request.others.refuse()?;
    Ok((
        StatusCode::CREATED,
        Json(describe(&*service.templates.snapshot(sandbox, request.name, false).await?)),
    ))
}

async fn rollback(
    State(service): Service,
    Sandbox(sandbox): Sandbox,
    Body(request): Body<Rollback>,
) -> Reply<Json<Value>> {
    request.others.refuse()?;
    let snapshot = service.templates.store.get(&request.snapshot)?;
    let id = snapshot.id().clone();
    let view = sandbox.rollback(Some(snapshot)).await?;
    Ok(Json(
        json!({ "sandboxID": view.id, "snapshotID": id, "operationID": Id::random(), "status": "READY" }),
    ))
}

async fn list(State(service): Service, Query(filter): Query<Filter>) -> Response {
    let mut found = service.templates.store.list();
    found.retain(|template| {
        let Some(source) = &template.record.sandbox else { return false };
        filter.sandbox.as_ref().is_none_or(|id| id == source.as_str())
            && filter.name.as_ref().is_none_or(|name| *name == template.record.name)
    });
    let keyed =
        found.iter().map(|found| (format!("{}_{}", found.record.created_at, found.id()), describe(found)));
    page(keyed.collect(), Order::Desc, filter.limit, filter.next_token)
}

fn describe_template(template: &Template) -> Value {
    let (record, shape) = (&template.record, &template.record.profile.shape);
    json!({
        "templateID": template.id(),
        "aliases": [record.name],
        "status": "READY",
        "createdAt": record.created_at,
        "cpuCount": shape.vcpus,
        "memoryMB": shape.memory.0 >> 20,
    })
}

async fn list_templates(State(service): Service) -> Json<Vec<Value>> {
    let all = service.templates.store.list();
    Json(
        all.iter()
            .filter(|found| found.record.sandbox.is_none())
            .map(|found| describe_template(found))
            .collect(),
    )
}

async fn inspect_template(State(service): Service, Segment(name): Segment) -> Reply<Json<Value>> {
    Ok(Json(describe_template(&*service.templates.store.get(&template_name(&service, name))?)))
}

async fn remove(State(service): Service, Segment(name): Segment) -> Reply<StatusCode> {
    let (one, family) = (tags::find(&service, &name), tags::family(&service, &name));
    let is_snapshot = one.as_ref().is_ok_and(|found| found.record.sandbox.is_some());
    let found = if is_snapshot || family.is_empty() { vec![one?] } else { (drop(one), family).1 };
    tags::remove_all(&service, found).await?;
    Ok(StatusCode::NO_CONTENT)
}
