//! A sandbox's lifecycle.

use std::time::SystemTime;

use axum::{
    Extension, Json,
    extract::State,
    http::{HeaderMap, StatusCode, uri::Authority},
    routing::{delete, post, put},
};
use serde::Deserialize;
use serde_json::{Value, json};
use torpor_protocol::Env;
use torpor_system::error::Code;
use torpor_vmm::net::Network;

use super::{
    Routes, Service, Site,
    caller::Sdk,
    key::Scope,
    listing::{self, describe},
    network::Outbound,
    not_supported,
    options::{Others, Timeout},
    volumes,
};
use crate::{
    api::{
        error::Reply,
        extract::{Body, Sandbox},
        wire::{CreateRequest, MOST_FORKS},
    },
    sandbox::{self, IdleAction, Labels, Ports, SandboxInfo, Spec},
};

pub fn routes() -> Routes {
    Routes::new()
        .route("/sandboxes", post(create))
        .route("/v2/sandboxes", post(create))
        .route("/sandboxes/{id}", delete(kill))
        .route("/sandboxes/{id}/connect", post(connect))
        .route("/v2/sandboxes/{id}/connect", post(connect))
        .route("/sandboxes/{id}/resume", post(resume))
        .route("/sandboxes/{id}/pause", post(pause))
        .route("/sandboxes/{id}/timeout", post(set_timeout))
        .route("/sandboxes/{id}/network", put(update_network))
        .route("/sandboxes/{id}/fork", post(fork))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Create {
    #[serde(rename = "templateID")]
    template: Option<String>,
    timeout: Option<Timeout>,
    metadata: Option<Labels>,
    env_vars: Option<Env>,
    cpu_count: Option<f64>,
    #[serde(rename = "memoryMB")]
    memory: Option<u32>,
    /// How e2b asks for a pause at the timeout.
    auto_pause: Option<bool>,
    /// How cubesandbox does.
    lifecycle: Option<Lifecycle>,
    /// Unset, the sandbox has its template's network.
    #[serde(rename = "allow_internet_access")]
    internet: Option<bool>,
    network: Option<Traffic>,
    volume_mounts: Option<Vec<volumes::VolumeMount>>,
    #[serde(flatten)]
    others: Others,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Traffic {
    allow_public_traffic: Option<bool>,
    mask_request_host: Option<String>,
    #[serde(flatten)]
    outbound: Outbound,
    #[serde(flatten)]
    others: Others,
}

#[derive(Deserialize)]
struct NetworkUpdate {
    #[serde(rename = "allow_internet_access", alias = "allowInternetAccess")]
    internet: Option<bool>,
    #[serde(flatten)]
    outbound: Outbound,
    #[serde(flatten)]
    others: Others,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Lifecycle {
    on_timeout: Option<IdleAction>,
    #[serde(flatten)]
    others: Others,
}

#[derive(Deserialize)]
struct Timed {
    timeout: Option<Timeout>,
    #[serde(flatten)]
    others: Others,
}

#[derive(Deserialize)]
struct Fork {
    count: Option<usize>,
    timeout: Option<Timeout>,
    #[serde(flatten)]
    others: Others,
}

fn connection(view: &SandboxInfo, site: &Site) -> Value {
    let (mut description, id) = (describe(site, view), view.id.as_str());
    description["envdAccessToken"] = site.key.token(Scope::Access, id).into();
    if site.service.sandboxes.get(id).is_ok_and(|sandbox| !sandbox.ports().are_public) {
        description["trafficAccessToken"] = site.key.token(Scope::Traffic, id).into();
    }
    description
}

async fn create(
    State(service): Service,
    Extension(site): Extension<Site>,
    headers: HeaderMap,
    Body(request): Body<Create>,
) -> Reply<(StatusCode, Json<Value>)> {
    let lifecycle = request.lifecycle.unwrap_or_default();
    request.others.refuse()?;
    lifecycle.others.refuse()?;
    let Traffic { allow_public_traffic, mask_request_host: host, outbound, others } =
        request.network.unwrap_or_default();
    others.refuse()?;
    if host
        .as_ref()
        .is_some_and(|host| host.replace("${PORT}", "1").parse::<Authority>().is_err() || host.len() > 300)
    {
        return Err(Code::BadRequest
            .with("maskRequestHost must be a host, with a port or ${PORT} if any")
            .into());
    }
    if headers.contains_key("idempotency-key") {
        return Err(not_supported("an idempotency key").into());
    }
    let asked = request.auto_pause.map(|pause| if pause { IdleAction::Pause } else { IdleAction::Kill });
    // The SDKs' timeouts kill. The daemon's own default TTL keeps the action that it was set with.
    let is_daemons = request.timeout.is_none() && service.config.idle.ttl.is_some();
    let timeout = request.timeout.or((Sdk::of(&headers) == Sdk::E2b && !is_daemons).then_some(Timeout::E2B));
    let template = request.template.map(|name| listing::template_name(&service, name));
    let source = service.templates.store.get(template.as_deref().unwrap_or("default"))?;
    let is_confined = source
        .record
        .gateway
        .as_ref()
        .is_some_and(|policy| !policy.allow.is_empty() || !policy.deny.is_empty());
    let is_open =
        request.internet.unwrap_or(source.record.profile.network == Network::Outbound && !is_confined);
    // A snapshot's policy would otherwise decide.
    let overrides = request.internet.is_some() && source.record.gateway.is_some();
    drop(source);
    let spec = Spec::try_from(CreateRequest {
        template,
        gateway: (overrides || !outbound.is_empty())
            .then(|| outbound.into_changes(is_open, Sdk::of(&headers)))
            .transpose()?,
        mounts: Some(volumes::mounts(request.volume_mounts.unwrap_or_default(), request.metadata.as_ref())?),
        metadata: request.metadata,
        env: request.env_vars,
        cpu: request.cpu_count,
        memory: request.memory.map(|memory| torpor_system::size::Size::mib(memory.into())),
        network: request.internet.map(|is_wanted| if is_wanted { Network::Outbound } else { Network::None }),
        idle_ttl_s: timeout.map(|Timeout(ttl)| ttl.unwrap_or_default().as_secs_f64()),
        idle_action: lifecycle.on_timeout.or(asked).or((!is_daemons).then_some(IdleAction::Kill)),
        ..CreateRequest::default()
    })?;
    let ports = Ports { are_public: allow_public_traffic != Some(false), host };
    let is_e2b = Sdk::of(&headers) == Sdk::E2b;
    // The stand-in's processes would end at each pause.
    let naps = is_e2b && service.binaries().caveat().is_none();
    let nap_after = Some(service.config.e2b.sleep_after).filter(|time| naps && !time.is_zero());
    let spec = Spec { ports, nap_after, prefers_e2b_user: is_e2b, ..spec };
    Ok((StatusCode::CREATED, Json(connection(&service.factory.create(spec).await?, &site))))
}

async fn kill(Sandbox(sandbox): Sandbox) -> Reply<StatusCode> {
    sandbox.kill().await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn connect(
    Sandbox(sandbox): Sandbox,
    Extension(site): Extension<Site>,
    Body(request): Body<Timed>,
) -> Reply<Json<Value>> {
    request.others.refuse()?;
    let left = sandbox.expiry().and_then(|end| end.duration_since(SystemTime::now()).ok());
    let has_time =
        request.timeout.and_then(|Timeout(ttl)| ttl).zip(left).is_some_and(|(wanted, left)| wanted <= left);
    // Any use would move its end.
    if has_time && (sandbox.client_if_running().is_some() || sandbox.info().is_napping) {
        return Ok(Json(connection(&sandbox.info(), &site)));
    }
    let was_kept = sandbox.is_kept();
    let mut view = sandbox.resume().await?;
    // Connecting never shortens a timeout, but it replaces one that the SDK's own pause had put off.
    let is_longer = |Timeout(new): &Timeout| {
        view.idle_ttl_s.is_some_and(|old| new.is_none_or(|new| new.as_secs_f64() > old))
    };
    if let Some(timeout) = request.timeout.filter(|timeout| was_kept || is_longer(timeout)) {
        view = timeout.set_on(&sandbox).await?;
    }
    Ok(Json(connection(&view, &site)))
}

async fn resume(
    Sandbox(sandbox): Sandbox,
    Extension(site): Extension<Site>,
    Body(request): Body<Timed>,
) -> Reply<(StatusCode, Json<Value>)> {
    request.others.refuse()?;
    if sandbox.info().state == sandbox::StateName::Running {
        return Err(Code::Conflict.with("the sandbox is running already; connect works in any state").into());
    }
    let mut view = sandbox.resume().await?;
    if let Some(timeout) = request.timeout {
        view = timeout.set_on(&sandbox).await?;
    }
    Ok((StatusCode::CREATED, Json(connection(&view, &site))))
}

/// Replies once the pause is complete, so cubesandbox's first look finds it and it never sleeps.
async fn pause(Sandbox(sandbox): Sandbox, sdk: Sdk, Body(others): Body<Others>) -> Reply<StatusCode> {
    others.refuse()?;
    let was_paused = listing::state(&sandbox.info()) == Some("paused");
    // On E2B no timeout kills a paused sandbox.
    sandbox.keep().await?;
    // e2b turns this into False, where cubesandbox would raise.
    if was_paused && sdk == Sdk::E2b {
        return Err(Code::Conflict.with("the sandbox is paused already").into());
    }
    Ok(StatusCode::NO_CONTENT)
}

async fn set_timeout(Sandbox(sandbox): Sandbox, Body(request): Body<Timed>) -> Reply<StatusCode> {
    request.others.refuse()?;
    let timeout = request.timeout.ok_or_else(|| Code::BadRequest.with("the request needs `timeout`"))?;
    timeout.set_on(&sandbox).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// What the request leaves out is cleared.
async fn update_network(
    Sandbox(sandbox): Sandbox,
    sdk: Sdk,
    Body(request): Body<NetworkUpdate>,
) -> Reply<StatusCode> {
    request.others.refuse()?;
    let is_open = request.internet.unwrap_or(sandbox.profile().network == Network::Outbound);
    sandbox.set_policy(request.outbound.into_changes(is_open, sdk)?).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn fork(
    State(service): Service,
    Sandbox(sandbox): Sandbox,
    Extension(site): Extension<Site>,
    Body(request): Body<Fork>,
) -> Reply<(StatusCode, Json<Vec<Value>>)> {
    request.others.refuse()?;
    let count = request.count.unwrap_or(1);
    if !(1..=MOST_FORKS).contains(&count) {
        return Err(Code::BadRequest.with(format!("count must be from 1 to {MOST_FORKS}")).into());
    }
    let mut forks = Vec::new();
    for view in service.factory.fork(sandbox.clone(), count, sandbox.info().metadata, None).await? {
        let timed = async {
            let Some(timeout) = request.timeout else { return Ok(view) };
            timeout.set_on(&*service.sandboxes.get(view.id.as_str())?).await
        };
        // Each has its own result, so that one failure does not hide the others' ids.
        forks.push(match timed.await {
            Ok(view) => json!({ "sandbox": connection(&view, &site) }),
            Err(error) => json!({ "error": { "code": 500, "message": format!("{error:#}") } }),
        });
    }
    Ok((StatusCode::CREATED, Json(forks)))
}
