//! The code interpreter's API, for a guest with no such service of its own.

mod cells;
mod contexts;

use std::sync::Arc;

use axum::{
    Json,
    extract::Request,
    response::{IntoResponse, Response},
};
use torpor_protocol::Env;

use self::contexts::Contexts;
use super::{caller::Sdk, not_supported};
use crate::{
    api::{error::Reply, extract},
    sandbox::{Handle, SandboxInfo},
};

pub const PORT: u16 = 49999;

/// Adds the variables by which a program knows that it is in a sandbox, and in which.
pub fn introduce(view: &SandboxInfo, env: &mut Env) {
    for (name, value) in
        [("E2B_SANDBOX", "true"), ("E2B_SANDBOX_ID", view.id.as_str()), ("E2B_TEMPLATE_ID", &view.template)]
    {
        env.entry(name.into()).or_insert(value.into());
    }
}

pub async fn serve(sandbox: Arc<Handle>, request: Request) -> Reply<Response> {
    let (head, body) = request.into_parts();
    let (body, contexts) =
        (extract::collect(body, crate::api::wire::LARGEST_JSON).await?, Contexts(&sandbox));
    let _in_use = sandbox.hold();
    Ok(match (head.method.as_str(), &Vec::from_iter(head.uri.path().split('/').skip(1))[..]) {
        ("GET", ["health"]) => Json("OK").into_response(),
        ("POST", ["execute"]) => cells::run(&sandbox, extract::parse(&body)?, Sdk::of(&head.headers)).await?,
        ("GET", ["contexts"]) => Json(contexts.list().await?).into_response(),
        ("POST", ["contexts"]) => Json(contexts.create(extract::parse(&body)?).await?).into_response(),
        ("POST", ["contexts", id, "restart"]) => Json(contexts.restart(id).await?).into_response(),
        ("DELETE", ["contexts", id]) => Json(contexts.remove(id).await?).into_response(),
        _ => {
            return Err(
                not_supported(format_args!("{:.200} of the code interpreter", head.uri.path())).into()
            );
        }
    })
}
