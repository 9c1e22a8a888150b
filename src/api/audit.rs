//! The log's line for each request that may change something, and who made it.
//!
//! The only text in it that a client chose is an id that is well formed, or a name, quoted.

use axum::{
    RequestExt,
    body::Body,
    extract::{ConnectInfo, MatchedPath, RawPathParams, Request},
    http::{Method, StatusCode},
    middleware::Next,
    response::Response,
};
use serde::Deserialize;
use torpor_system::id::Id;

use super::Caller;

const LONGEST_NAME: usize = 128;

/// Written when it is dropped, which it also is if the client leaves.
struct Line {
    via: &'static str,
    caller: Caller,
    method: Method,
    route: MatchedPath,
    sandbox: Option<Id>,
    template: Option<String>,
    /// Of a model or a secret.
    name: Option<String>,
    status: Option<StatusCode>,
}

/// What a reply says of the sandbox or template that it made.
#[derive(Default, Deserialize)]
struct Made {
    #[serde(alias = "sandboxID")]
    id: Option<Id>,
    name: Option<String>,
}

/// Serves a request that came `via` a listener. `sandbox` is for one whose path does not name it.
pub async fn record(via: &'static str, sandbox: Option<Id>, mut request: Request, next: Next) -> Response {
    let route = request.extensions().get::<MatchedPath>().cloned();
    let Some(route) = route.filter(|_| !request.method().is_safe()) else { return next.run(request).await };
    let variables = request.extract_parts::<RawPathParams>().await.ok();
    let variable = variables.iter().flatten().next().map(|(_, text)| text);
    let named = |kinds: &[&str]| {
        let name = variable.filter(|_| kinds.iter().any(|kind| route.as_str().contains(kind)));
        name.map(|name| name.chars().take(LONGEST_NAME).collect())
    };
    let (template, name) = (named(&["/templates/"]), named(&["/models/", "/secrets/"]));
    let sandbox =
        variable.map_or(sandbox, |id| id.parse().ok().filter(|_| template.is_none() && name.is_none()));
    let caller = request.extensions().get().map_or_else(Caller::default, |ConnectInfo(caller)| *caller);
    let method = request.method().clone();
    let mut line = Line { via, caller, method, route, sandbox, template, name, status: None };

    let response = next.run(request).await;
    line.status = Some(response.status());
    if response.status() != StatusCode::CREATED || variable.is_some() {
        return response;
    }
    // Such a reply is whole in memory already.
    let (head, body) = response.into_parts();
    let body = axum::body::to_bytes(body, usize::MAX).await.unwrap_or_default();
    let made: Made = serde_json::from_slice(&body).unwrap_or_default();
    match line.route.as_str().ends_with("/templates") {
        true => line.template = made.name,
        false => line.sandbox = made.id,
    }
    Response::from_parts(head, Body::from(body))
}

impl Drop for Line {
    fn drop(&mut self) {
        tracing::info!(
            via = %self.via,
            uid = self.caller.uid,
            pid = self.caller.pid,
            from = self.caller.address.map(tracing::field::display),
            method = %format_args!("{:.16}", self.method.as_str()),
            route = %self.route.as_str(),
            id = self.sandbox.as_ref().map(tracing::field::display),
            template = self.template,
            name = self.name,
            status = %self.status.as_ref().map_or("abandoned", StatusCode::as_str),
            "request"
        );
    }
}
