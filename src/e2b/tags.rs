//! E2B's tags. Each is a template named `NAME:TAG`, but for the default tag, which is `NAME` itself.

use std::sync::Arc;

use axum::{
    Json,
    extract::State,
    http::StatusCode,
    routing::{get, post},
};
use serde::Deserialize;
use serde_json::{Value, json};
use torpor_system::error::{Code, Coded};

use super::{Routes, Service, not_supported};
use crate::{
    api::{
        error::Reply,
        extract::{Body, Segment},
    },
    sandbox::Services,
    template::{Template, check_name},
};

pub const DEFAULT: &str = "default";
const MOST_AT_ONCE: usize = 64;

pub fn routes() -> Routes {
    Routes::new()
        .route("/templates/aliases/{name}", get(exists))
        .route("/templates/{id}/tags", get(list))
        .route("/templates/tags", post(add).delete(remove))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Change {
    #[serde(alias = "target")]
    name: String,
    tags: Vec<String>,
}

pub fn split(name: &str) -> (&str, Option<&str>) {
    name.split_once(':').map_or((name, None), |(name, tag)| (name, Some(tag)))
}

pub fn name_with(name: &str, tag: &str) -> String {
    if tag == DEFAULT { name.into() } else { format!("{name}:{tag}") }
}

/// The SDKs take only a UUID for a build's id.
pub fn uuid(digits: &str) -> String {
    let digits = format!("{:0>32.32}", digits.replace('-', ""));
    [0..8, 8..12, 12..16, 16..20, 20..32].map(|part| digits.get(part).unwrap_or_default()).join("-")
}

fn build_id(template: &Template) -> String {
    uuid(template.record.build_key.as_deref().unwrap_or(template.id().as_str()))
}

/// A built template under each of its tags.
pub fn family(service: &Services, name: &str) -> Vec<Arc<Template>> {
    let mut all = service.templates.store.list();
    all.retain(|template| template.record.sandbox.is_none() && split(&template.record.name).0 == name);
    all
}

/// By its name, by `NAME:default` or by `NAME:BUILD`.
pub fn find(service: &Services, wanted: &str) -> Result<Arc<Template>, Coded> {
    service.templates.store.get(wanted).or_else(|missing| match split(wanted) {
        (name, Some(DEFAULT)) => service.templates.store.get(name),
        (name, Some(build)) => {
            family(service, name).into_iter().find(|found| build_id(found) == build).ok_or(missing)
        }
        _ => Err(missing),
    })
}

/// Refuses tags that the holder of the key may not set.
pub fn check(service: &Services, name: &str, tags: &[String]) -> anyhow::Result<()> {
    anyhow::ensure!(
        tags.len() <= MOST_AT_ONCE,
        Code::TooLarge.with(format!("a request may have {MOST_AT_ONCE} tags"))
    );
    tags.iter().try_for_each(|tag| {
        check_name(tag)?;
        anyhow::ensure!(!tag.contains(':'), Code::BadRequest.with(format!("the tag {tag:?} has a colon")));
        check_name(&name_with(name, tag))?;
        service.templates.store.check_replaceable(&name_with(name, tag))
    })
}

pub async fn assign(
    service: &Services,
    template: &Arc<Template>,
    name: &str,
    tags: &[String],
) -> anyhow::Result<()> {
    for name in tags.iter().map(|tag| name_with(name, tag)).filter(|name| *name != template.record.name) {
        service.templates.copy(template.clone(), name).await?;
    }
    Ok(())
}

/// The key must not be able to lose a template that it could not build again.
pub async fn remove_all(service: &Services, templates: Vec<Arc<Template>>) -> anyhow::Result<()> {
    if templates.iter().any(|template| template.record.is_operators()) {
        return Err(not_supported("removing a built template through an SDK").into());
    }
    for id in Vec::from_iter(templates.into_iter().map(|template| template.id().to_string())) {
        service.templates.remove(id).await?;
    }
    Ok(())
}

fn existing(service: &Services, name: &str) -> Result<Vec<Arc<Template>>, Coded> {
    let found = family(service, name);
    if found.is_empty() {
        find(service, &super::listing::template_name(service, name.into())).map(|one| vec![one])
    } else {
        Ok(found)
    }
}

async fn exists(State(service): Service, Segment(name): Segment) -> Reply<Json<Value>> {
    existing(&service, &name)?;
    Ok(Json(json!({ "templateID": split(&name).0, "public": false })))
}

async fn list(State(service): Service, Segment(name): Segment) -> Reply<Json<Value>> {
    let describe = |template: Arc<Template>| {
        let tag = split(&template.record.name).1.unwrap_or(DEFAULT);
        json!({ "tag": tag, "buildID": build_id(&template), "createdAt": template.record.created_at })
    };
    Ok(Json(existing(&service, &name)?.into_iter().map(describe).collect()))
}

async fn add(
    State(service): Service,
    Body(Change { name, tags }): Body<Change>,
) -> Reply<(StatusCode, Json<Value>)> {
    let template = find(&service, &name)?;
    let name = split(&template.record.name).0;
    check(&service, name, &tags)?;
    assign(&service, &template, name, &tags).await?;
    Ok((StatusCode::CREATED, Json(json!({ "tags": tags, "buildID": build_id(&template) }))))
}

async fn remove(State(service): Service, Body(Change { name, tags }): Body<Change>) -> Reply<StatusCode> {
    let mut found = existing(&service, &name)?;
    found.retain(|template| tags.iter().any(|tag| name_with(&name, tag) == template.record.name));
    remove_all(&service, found).await?;
    Ok(StatusCode::NO_CONTENT)
}
