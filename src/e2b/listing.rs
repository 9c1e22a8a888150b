//! Describing sandboxes. Only the metrics of one that is napping wake it, or count as use.

use axum::{
    Extension, Json,
    extract::State,
    http::{HeaderMap, StatusCode},
    response::{IntoResponse, Response},
    routing::get,
};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};
use torpor_protocol::Operation;
use torpor_system::error::{Code, Coded};

use super::{
    Routes, Service, Site,
    caller::{self, not_running},
};
use crate::{
    api::{
        error::Reply,
        extract::{Query, Sandbox},
    },
    sandbox::{self, Labels, SandboxInfo, Services},
};

/// e2b chooses its requests by this. It is the first with all of a watcher's options.
const ENVD_VERSION: &str = "0.6.4";
/// A range of time that ended no longer ago than this many seconds is taken to mean "until now".
const JUST_NOW: i64 = 5;
/// e2b needs an end, even where there is none.
const NEVER: &str = "9999-01-01T00:00:00Z";

pub fn routes() -> Routes {
    Routes::new()
        .route("/health", get(health))
        .route("/sandboxes", get(list))
        .route("/v2/sandboxes", get(list))
        .route("/sandboxes/{id}", get(inspect))
        .route("/sandboxes/{id}/metrics", get(metrics))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Filter {
    metadata: Option<String>,
    /// Separated by commas.
    state: Option<String>,
    template: Option<String>,
    started_after: Option<String>,
    #[serde(default)]
    order: Order,
    limit: Option<std::num::NonZeroUsize>,
    next_token: Option<String>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Order {
    Asc,
    #[default]
    Desc,
}

/// e2b parses no other states than these two.
pub fn state(view: &SandboxInfo) -> Option<&'static str> {
    match view.state {
        sandbox::StateName::Running | sandbox::StateName::Pausing | sandbox::StateName::Resuming => {
            Some("running")
        }
        sandbox::StateName::Paused => Some(if view.is_napping { "running" } else { "paused" }),
        sandbox::StateName::Creating | sandbox::StateName::Failed => None,
    }
}

pub fn describe(site: &Site, view: &SandboxInfo) -> Value {
    let end = site.service.sandboxes.get(view.id.as_str()).ok().and_then(|sandbox| sandbox.expiry());
    let end = end.map_or(NEVER.into(), |end| humantime::format_rfc3339_micros(end).to_string());
    json!({
        "sandboxID": view.id,
        "templateID": view.template,
        "clientID": view.vmm,
        "envdVersion": ENVD_VERSION,
        "domain": site.domain,
        "state": state(view),
        "metadata": view.metadata,
        "startedAt": view.created_at,
        "endAt": end,
        "cpuCount": view.vcpus,
        "memoryMB": view.memory_bytes >> 20,
        "diskSizeMB": null,
        "volumeMounts": Vec::from_iter(view.mounts.iter().filter_map(|mount| Some(json!({ "name": mount.volume.as_ref()?, "path": mount.path })))),
        "lifecycle": { "onTimeout": view.idle_action, "autoResume": true },
        "pausedRetentionSeconds": null,
        "expiresAt": null,
    })
}

/// The name that a template's sandboxes carry. e2b and its code interpreter each have a default of their own.
pub fn template_name(service: &Services, wanted: String) -> String {
    match super::tags::find(service, &wanted) {
        Ok(template) => template.record.name.clone(),
        Err(_) if ["base", crate::template::CODE_INTERPRETER].contains(&&*wanted) => "default".into(),
        Err(_) => wanted,
    }
}

/// One page of items, by their keys. The token is the last key, so removals between pages skip nothing.
pub fn page(
    mut items: Vec<(String, Value)>,
    order: Order,
    limit: Option<std::num::NonZeroUsize>,
    token: Option<String>,
) -> Response {
    let compare = |a: &String, b: &String| if order == Order::Asc { a.cmp(b) } else { b.cmp(a) };
    items.retain(|(key, _)| token.as_ref().is_none_or(|last| compare(key, last).is_gt()));
    items.sort_by(|(a, _), (b, _)| compare(a, b));
    let next = limit.map(usize::from).filter(|limit| *limit < items.len()).map(|limit| {
        items.truncate(limit);
        [("x-next-token", items[limit - 1].0.clone())]
    });
    (next, Json(items.into_iter().map(|(_, item)| item).collect::<Vec<_>>())).into_response()
}

async fn list(
    State(service): Service,
    Extension(site): Extension<Site>,
    Query(filter): Query<Filter>,
) -> Reply<Response> {
    let labels = labels(filter.metadata.as_deref().unwrap_or_default())?;
    let template = filter.template.map(|wanted| template_name(&service, wanted));
    let since = filter.started_after.map(|time| time.parse::<Timestamp>()).transpose();
    let since = since.map_err(|cause| Code::BadRequest.with(format!("cannot use startedAfter: {cause}")))?;
    let states: Vec<_> = filter.state.as_deref().unwrap_or("running,paused").split(',').collect();
    if !states.iter().all(|state| ["running", "paused"].contains(state)) {
        return Err(Code::BadRequest.with("state may hold `running` and `paused`").into());
    }
    let wanted = |view: &SandboxInfo| {
        state(view).is_some_and(|state| states.contains(&state))
            && labels.iter().all(|(key, value)| view.metadata.get(key) == Some(value))
            && template.as_ref().is_none_or(|name| *name == view.template)
            && since.is_none_or(|since| view.created_at.parse().is_ok_and(|at: Timestamp| at >= since))
    };
    let found = service.sandboxes.list().filter(wanted);
    let items =
        found.map(|view| (format!("{}_{}", view.created_at, view.id), describe(&site, &view))).collect();
    Ok(page(items, filter.order, filter.limit, filter.next_token))
}

/// e2b escapes each key and value, makes a query of them, and puts that in the query.
fn labels(query: &str) -> Result<Labels, Coded> {
    let pairs = |query: &str| {
        serde_urlencoded::from_str::<Labels>(query)
            .map_err(|cause| Code::BadRequest.with(format!("cannot use metadata: {cause}")))
    };
    pairs(&pairs(query)?.iter().map(|(key, value)| format!("{key}={value}&")).collect::<String>())
}

async fn inspect(Sandbox(sandbox): Sandbox, Extension(site): Extension<Site>) -> Reply<Json<Value>> {
    let view = sandbox.info();
    match (state(&view), &view.error) {
        (Some(_), _) => Ok(Json(describe(&site, &view))),
        (None, Some(why)) => Err(Code::SandboxFailed.with(format!("the sandbox has failed: {why}")).into()),
        (None, None) => Err(Code::Busy.with("temporarily unavailable: the sandbox is being created").into()),
    }
}

/// In seconds since 1970.
#[derive(Deserialize)]
struct Range {
    start: Option<i64>,
    end: Option<i64>,
}

/// No history is kept, so there is one sample, of now, if the sandbox is running.
async fn metrics(Sandbox(sandbox): Sandbox, Query(Range { start, end }): Query<Range>) -> Reply<Json<Value>> {
    let now = Timestamp::now();
    let is_wanted = start.is_none_or(|start| start <= now.as_second())
        && end.is_none_or(|end| end >= now.as_second() - JUST_NOW);
    if is_wanted && sandbox.info().is_napping {
        sandbox.resume().await?;
    }
    let (_seat, client) = (sandbox.seat()?, sandbox.client_if_running().filter(|_| is_wanted));
    let Some(client) = client else { return Ok(Json(json!([]))) };
    let torpor_protocol::Reply::Load(load) = client.ask(Operation::Load).await? else {
        return Err(Code::GuestFailed.with("the guest agent did not give its load").into());
    };
    Ok(Json(json!([{
        "timestamp": format!("{now:.0}"),
        "timestampUnix": now.as_second(),
        "cpuCount": sandbox.info().vcpus,
        "cpuUsedPct": load.cpu_percent,
        "memUsed": load.memory_used,
        "memTotal": load.memory_total,
        "memCache": load.memory_cached,
        "diskUsed": load.disk_used,
        "diskTotal": load.disk_total,
    }])))
}

/// The daemon's health, or on the data plane, whether a sandbox is running.
async fn health(State(service): Service, headers: HeaderMap) -> Reply<Response> {
    let Some((_, id)) = caller::destination(&headers) else {
        let status = if service.binaries().proof().await.is_ok() { "ok" } else { "degraded" };
        return Ok(
            Json(json!({ "status": status, "sandboxes": service.sandboxes.handles().len() })).into_response()
        );
    };
    let view = service.sandboxes.get(id).map_err(|_| not_running(id, "there is no such sandbox"))?.info();
    match state(&view) {
        Some("running") => Ok(StatusCode::NO_CONTENT.into_response()),
        _ => Err(not_running(id, &format!("its state is {}", view.state)).into()),
    }
}
