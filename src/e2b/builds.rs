//! Building a template. The SDK asks for a build, uploads its files, starts it, and then polls.

use std::{
    collections::VecDeque,
    path::PathBuf,
    sync::{Arc, Mutex},
};

use anyhow::Context;
use axum::{
    Extension, Json,
    extract::{Path, State},
    http::{HeaderMap, StatusCode, header},
    routing::{get, post, put},
};
use futures_util::TryStreamExt;
use serde::Deserialize;
use serde_json::{Value, json};
use subtle::ConstantTimeEq;
use torpor_common::{in_full, lock};
use torpor_system::{
    error::{Code, Coded},
    size::Size,
    timestamp,
};

use super::{Routes, Service, Site, key::Scope, options::Others, steps::Plan, tags};
use crate::{
    api::{
        error::Reply,
        extract::{Body, Query},
    },
    build::{self, Failed, News, Order, Scratch},
    sandbox::Services,
    template::Sizing,
};

pub const UPLOADS: &str = "/uploads/";
const MOST_REMEMBERED: usize = 256;
const MOST_LOG_BYTES: usize = 1 << 20;
const PAGE: usize = 100;

pub fn routes() -> Routes {
    Routes::new()
        .route("/v2/templates", post(request))
        .route("/v3/templates", post(request))
        .route("/templates/{id}/files/{hash}", get(offer_upload))
        .route("/uploads/{hash}/{token}", put(upload))
        .route("/v2/templates/{id}/builds/{build}", post(start))
        .route("/templates/{id}/builds/{build}/status", get(status))
}

/// The latest builds, oldest first. A restart forgets them.
#[derive(Default)]
pub struct Builds(Mutex<VecDeque<Arc<Job>>>);

struct Job {
    id: String,
    name: String,
    tags: Vec<String>,
    sizing: Sizing,
    record: Mutex<Record>,
}

#[derive(Default)]
struct Record {
    has_started: bool,
    /// Times and messages.
    log: Vec<(String, String)>,
    log_bytes: usize,
    /// A failure is its step and its message.
    outcome: Option<Result<(), (String, String)>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Request {
    #[serde(alias = "alias")]
    name: String,
    #[serde(default)]
    tags: Vec<String>,
    cpu_count: Option<f64>,
    #[serde(rename = "memoryMB")]
    memory: Option<u32>,
    min_free_disk_mb: Option<u32>,
    /// Any template can be had in any size, so these two ask for nothing more.
    #[serde(rename = "maxCpuCount")]
    _most_cpus: Option<u32>,
    #[serde(rename = "maxMemoryMB")]
    _most_memory: Option<u32>,
    #[serde(flatten)]
    others: Others,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Page {
    #[serde(default)]
    logs_offset: usize,
}

impl Builds {
    fn get(&self, id: &str) -> Result<Arc<Job>, Coded> {
        let found = lock(&self.0).iter().find(|job| job.id == id).cloned();
        found.ok_or_else(|| {
            Code::TemplateNotFound.with("there is no such build; a restart of the daemon ends builds")
        })
    }
}

impl Job {
    fn note(&self, text: &str) {
        let mut record = lock(&self.record);
        for line in text.lines() {
            if record.log_bytes <= MOST_LOG_BYTES {
                record.log_bytes += 64 + line.len();
                let line = if record.log_bytes > MOST_LOG_BYTES {
                    "the log has reached its limit of 1 MiB"
                } else {
                    line
                };
                record.log.push((timestamp(), line.into()));
            }
        }
    }

    async fn run(self: Arc<Self>, service: Arc<Services>, order: Order) {
        let (sender, mut news) = tokio::sync::mpsc::channel(16);
        let follow = async {
            while let Some(News::Step(text) | News::Output(text)) = news.recv().await {
                self.note(&text);
            }
        };
        let built = async {
            let (template, notes) = build::build(service.clone(), order, sender).await?;
            notes.iter().for_each(|note| self.note(note));
            tags::assign(&service, &template, &self.name, &self.tags).await
        };
        let outcome = tokio::join!(built, follow).0.map_err(|error| {
            let step = match error.downcast_ref::<Failed>() {
                Some(Failed { line: 0, .. }) => "base".into(),
                Some(failed) => failed.line.to_string(),
                None => "finalize".into(),
            };
            (step, in_full(error))
        });
        lock(&self.record).outcome = Some(outcome);
    }
}

async fn request(
    State(service): Service,
    Extension(site): Extension<Site>,
    Body(mut request): Body<Request>,
) -> Reply<(StatusCode, Json<Value>)> {
    request.others.refuse()?;
    let (name, tag) = tags::split(&request.name);
    request.tags.splice(..0, tag.map(Into::into));
    let tags = if request.tags.is_empty() { vec![tags::DEFAULT.into()] } else { request.tags };
    tags::check(&service, name, &tags)?;
    // A template's files are in its root, so nearly all of its disk is free.
    let disk = request
        .min_free_disk_mb
        .map(|free| Size::mib(u64::from(free) * 17 / 16 + 64).max(Sizing::default().disk()));
    let sizing =
        Sizing::asked(request.cpu_count, request.memory.map(|memory| Size::mib(memory.into())), disk)?;
    let job = Job {
        id: tags::uuid(&hex::encode(torpor_common::random::<16>())),
        name: name.into(),
        tags,
        sizing,
        record: Mutex::default(),
    };
    let reply = json!({ "templateID": name, "buildID": job.id, "public": false, "names": [name], "aliases": [name], "tags": job.tags });
    let mut all = lock(&site.builds.0);
    // Only a build that is running has another holder.
    if let Some(oldest) =
        all.iter().position(|job| Arc::strong_count(job) == 1).filter(|_| all.len() >= MOST_REMEMBERED)
    {
        all.remove(oldest);
    }
    all.push_back(job.into());
    Ok((StatusCode::ACCEPTED, Json(reply)))
}

fn path_of_upload(service: &Services, hash: &str) -> Result<PathBuf, Coded> {
    match (1..=128).contains(&hash.len()) && hash.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        true => Ok(service.templates.uploads().join(hash)),
        false => Err(Code::BadRequest.with("the hash of an upload must be up to 128 letters and digits")),
    }
}

async fn offer_upload(
    State(service): Service,
    Extension(site): Extension<Site>,
    Path((_, hash)): Path<(String, String)>,
    headers: HeaderMap,
) -> Reply<(StatusCode, Json<Value>)> {
    let is_present = torpor_common::files::touch(&path_of_upload(&service, &hash)?).is_ok();
    let host = headers.get(header::HOST).and_then(|host| host.to_str().ok()).unwrap_or(&site.domain);
    let is_proxied = headers.get("x-forwarded-proto").is_some_and(|scheme| scheme == "https");
    let scheme = if is_proxied { "https" } else { site.scheme };
    let url = format!("{scheme}://{host}{UPLOADS}{hash}/{}", site.key.token(Scope::Upload, &hash));
    Ok((StatusCode::CREATED, Json(json!({ "present": is_present, "url": url }))))
}

/// The SDK sends no key with this.
async fn upload(
    State(service): Service,
    Extension(site): Extension<Site>,
    Path((hash, token)): Path<(String, String)>,
    body: axum::body::Body,
) -> Reply<StatusCode> {
    if !bool::from(site.key.token(Scope::Upload, &hash).as_bytes().ct_eq(token.as_bytes())) {
        return Err(Code::Forbidden.with("invalid signature").into());
    }
    let stored = async {
        let (path, draft) = (path_of_upload(&service, &hash)?, Scratch::new(&service)?);
        build::receive(&service, body.into_data_stream().map_err(std::io::Error::other), &draft.0).await?;
        fs_err::create_dir_all(service.templates.uploads())?;
        anyhow::Ok(fs_err::rename(&draft.0, path)?)
    };
    Ok(stored.await.map(|()| StatusCode::OK)?)
}

async fn start(
    State(service): Service,
    Extension(site): Extension<Site>,
    Path((_, id)): Path<(String, String)>,
    Body(plan): Body<Plan>,
) -> Reply<StatusCode> {
    plan.others.refuse()?;
    let job = site.builds.get(&id)?;
    let dockerfile = plan.dockerfile(&service).context(Code::BadRequest.with("cannot build the template"))?;
    let mut order = Order::new(tags::name_with(&job.name, &job.tags[0]), dockerfile);
    for hash in plan.uploads() {
        order.contexts.extend(
            Some(path_of_upload(&service, hash)?)
                .filter(|path| path.exists())
                .map(|path| (hash.clone(), path)),
        );
    }
    order.startup.setup.extend(plan.setup()?);
    let order = Order {
        sizing: job.sizing,
        uses_cache: !plan.force,
        replace: true,
        key: Some(job.id.clone()),
        ..order
    };
    order.check(&service)?;
    if std::mem::replace(&mut lock(&job.record).has_started, true) {
        return Err(Code::Conflict.with("the build has been started already").into());
    }
    tokio::spawn(job.run(service, order));
    Ok(StatusCode::ACCEPTED)
}

async fn status(
    Extension(site): Extension<Site>,
    Path((_, id)): Path<(String, String)>,
    Query(page): Query<Page>,
) -> Reply<Json<Value>> {
    let job = site.builds.get(&id)?;
    let record = lock(&job.record);
    let log = record.log.iter().skip(page.logs_offset).take(PAGE);
    let entries = Vec::from_iter(
        log.clone().map(|(time, message)| json!({ "timestamp": time, "message": message, "level": "info" })),
    );
    let status = match &record.outcome {
        None if record.has_started => "building",
        None => "waiting",
        Some(Ok(())) => "ready",
        Some(Err(_)) => "error",
    };
    let logs = Vec::from_iter(log.map(|(_, message)| message));
    let mut reply = json!({ "templateID": job.name, "buildID": job.id, "status": status, "logs": logs, "logEntries": entries });
    if let Some(Err((step, message))) = &record.outcome {
        reply["reason"] = json!({ "step": step, "message": message });
    }
    Ok(Json(reply))
}
