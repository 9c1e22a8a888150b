//! The daemon as a whole.

use std::collections::BTreeMap;

use axum::{Json, extract::State, response::Response};
use futures_util::{StreamExt, future::OptionFuture};
use utoipa_axum::routes;

use super::{Router, Service, json_lines};
use crate::{
    api::wire::Health,
    sandbox::{Event, StoreUsage},
};

pub fn routes() -> Router {
    Router::new().routes(routes!(health)).routes(routes!(events)).routes(routes!(usage))
}

/// Report the health of the daemon and its VMM.
#[utoipa::path(get, path = "/v1/health", responses((status = 200, description = "The daemon is up", body = Health)))]
async fn health(State(service): Service) -> Json<Health> {
    let mut sandboxes = BTreeMap::new();
    service
        .sandboxes
        .handles()
        .iter()
        .for_each(|handle| *sandboxes.entry(handle.info().state).or_default() += 1);
    let (report, caveat) = (service.binaries().proof().await, service.binaries().caveat());
    let proven = report.as_ref().ok().map(|report| &report.proven);
    let old_vmms = OptionFuture::from(proven.map(|proven| service.old_vmms(&proven.vmm))).await;
    Json(Health {
        old_vmms: old_vmms.unwrap_or_default(),
        status: if proven.is_some() { "ok" } else { "degraded" }.into(),
        version: env!("CARGO_PKG_VERSION").into(),
        vmm: proven.map(|proven| proven.vmm.to_string()),
        accelerator: proven.filter(|_| caveat.is_none()).map(|proven| proven.vmm.accelerator()),
        snapshot_method: proven.map(|proven| proven.method),
        warning: match report {
            Ok(report) => {
                let warnings = [caveat, report.proven.vmm.cost(), report.shortfall.as_deref()];
                Some(warnings.into_iter().flatten().collect::<Vec<_>>().join("; "))
                    .filter(|all| !all.is_empty())
            }
            Err(error) => Some(format!("{error:#}")),
        },
        stand_in: caveat.is_some(),
        sandboxes,
        memory: service.sandboxes.scheduler.usage(),
        confinement: service.binaries().starter.jail.measures(),
    })
}

/// Follow events from now on, one JSON object to a line.
#[utoipa::path(get, path = "/v1/events", responses(
    (status = 200, description = "Ends when the daemon stops", body = Event, content_type = "application/x-ndjson"),
))]
async fn events(State(service): Service) -> Response {
    json_lines(
        service.sandboxes.events.follow().take_until(service.sandboxes.stopping.clone().cancelled_owned()),
    )
}

/// Say where the state directory's space goes.
#[utoipa::path(get, path = "/v1/usage", responses((status = 200, description = "As it is now", body = StoreUsage)))]
async fn usage(State(service): Service) -> Json<StoreUsage> {
    Json(service.store_usage().await)
}
