//! Building a template from a Dockerfile.
//!
//! Each step that changes files runs in a sandbox, which is then saved as a cached snapshot. That is named by a hash of
//! the step and of the snapshot before it. The host reads the last one's files, and makes the template's root of them.

mod base;
mod context;
mod copy;
mod finish;
mod stage;
mod worker;

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use anyhow::{Context as _, ensure};
use sha2::{Digest, Sha256};
use tokio::sync::{Semaphore, mpsc};
use torpor_dockerfile::{Dockerfile, Ignore, Settings, Variables};
use torpor_gateway::{Pattern, Policy, PolicyChanges};
use torpor_system::error::Code;

pub use self::context::{Scratch, receive};
use crate::{
    sandbox::{Built, Services},
    template::{Sizing, Startup, Template, check_name},
};

/// More builds than this wait for their turn.
const AT_ONCE: usize = 16;

/// What to build.
pub struct Order {
    pub name: String,
    pub dockerfile: Dockerfile,
    /// The tar archives that `COPY` takes files from, by name.
    pub contexts: BTreeMap<String, PathBuf>,
    /// What to leave out of those.
    pub ignore: Arc<Ignore>,
    pub arguments: Variables,
    /// The stage to build. The default is the last.
    pub target: Option<String>,
    /// What it leaves out is as in the template that `FROM` names, or else as in any new template.
    pub sizing: Sizing,
    /// What steps may reach, and what they may not.
    pub allow: Vec<Pattern>,
    pub deny: Vec<Pattern>,
    /// Whether it may use the host's images and credentials, and replace any template.
    pub is_operators: bool,
    /// For a stage that starts from an image. The default is the stock kernel.
    pub kernel: Option<PathBuf>,
    pub startup: Startup,
    pub uses_cache: bool,
    pub replace: bool,
    /// What the template is to know its build by. The default is a hash of all that went into it.
    pub key: Option<String>,
}

/// What a build says as it goes.
pub enum News {
    Step(String),
    /// Whole lines.
    Output(String),
}

/// The step that an error is about, as the context of that error.
#[derive(Debug, thiserror::Error)]
#[error("{title} failed")]
pub struct Failed {
    pub line: usize,
    title: String,
}

/// A stage, as far as it has been built.
#[derive(Clone)]
struct Layer {
    files: Arc<Template>,
    settings: Settings,
    /// Of the template that it started from, if there is one.
    sizing: Sizing,
}

struct Build {
    services: Arc<Services>,
    order: Order,
    /// The variables that `FROM` may use.
    global: Variables,
    news: mpsc::Sender<News>,
    /// The stages that have been built, by their numbers.
    stages: BTreeMap<usize, Layer>,
    sources: context::Sources,
}

fn hash(parts: impl serde::Serialize) -> anyhow::Result<String> {
    Ok(hex::encode(&Sha256::digest(serde_json::to_vec(&parts)?)[..16]))
}

impl Order {
    /// For a client who is not an operator.
    pub fn new(name: String, dockerfile: Dockerfile) -> Self {
        Self {
            name,
            dockerfile,
            contexts: BTreeMap::new(),
            ignore: Arc::default(),
            arguments: Variables::new(),
            target: None,
            sizing: Sizing::default(),
            allow: vec![Pattern::ALL],
            deny: Vec::new(),
            is_operators: false,
            kernel: None,
            startup: Startup::default(),
            uses_cache: true,
            replace: false,
            key: None,
        }
    }

    /// Refuses what cannot work, before any file is received.
    pub fn check(&self, services: &Services) -> anyhow::Result<()> {
        check_name(&self.name)?;
        self.sizing.check()?;
        self.policy().apply(Policy::default()).check()?;
        ensure!(
            self.is_operators || self.kernel.is_none(),
            Code::Forbidden
                .with("only root or the daemon's user may name a kernel, since that is a file of the host's")
        );
        ensure!(
            services.binaries().caveat().is_none(),
            Code::NotSupported
                .with("a build needs a real VMM, since the stand-in would run its steps on the host")
        );
        match (self.replace, self.is_operators) {
            (false, _) => services.templates.store.check_vacant(&self.name),
            (true, false) => services.templates.store.check_replaceable(&self.name),
            (true, true) => Ok(()),
        }
    }

    /// It sets everything, since a snapshot that a stage starts from has a policy of its own.
    fn policy(&self) -> PolicyChanges {
        let (allow, deny) = (Some(self.allow.clone()), Some(self.deny.clone()));
        let (models, secrets, rules) = (Some(Vec::new()), Some(Vec::new()), Some(Vec::new()));
        PolicyChanges { models, secrets, allow, deny, rules, keep_calls: Some(0), fails_early: Some(false) }
    }

    fn last_stage(&self) -> anyhow::Result<usize> {
        let (stages, target) = (&self.dockerfile.stages, self.target.as_deref());
        let found = match target {
            Some(target) => stages.iter().position(|stage| stage.name == Some(target.to_lowercase())),
            None => stages.len().checked_sub(1),
        };
        found.with_context(|| {
            Code::BadRequest.with(format!("the Dockerfile has no stage {:.80}", target.unwrap_or_default()))
        })
    }
}

/// The order must have been checked. Dropping this ends the build. What it has cached stays, and after a failure there is
/// no new template.
pub async fn build(services: Arc<Services>, order: Order, news: mpsc::Sender<News>) -> anyhow::Result<Built> {
    static TURNS: Semaphore = Semaphore::const_new(AT_ONCE);
    let (stopping, limit) = (services.sandboxes.stopping.clone(), services.config.timeouts.build);
    let built = async {
        let global = order.dockerfile.global_arguments(&order.arguments, torpor_common::arch::NAME);
        let global = global.context(Code::BadRequest.with("cannot use an ARG before the first FROM"))?;
        let (last, _turn) = (order.last_stage()?, TURNS.acquire().await?);
        let sources = context::Sources::new(&services)?;
        let mut build = Build { services, order, global, news, stages: BTreeMap::new(), sources };
        let layer = build.stage(last).await?;
        build.finish(layer).await
    };
    let built = stopping
        .run_until_cancelled(tokio::time::timeout(limit, built))
        .await
        .ok_or_else(torpor_system::error::stopping)?;
    built.map_err(|_| {
        Code::BadRequest.error(format!(
            "the build ran past timeouts.build, which is {}",
            humantime::format_duration(limit)
        ))
    })?
}

impl Build {
    async fn say(&self, step: String) {
        let _ = self.news.send(News::Step(step)).await;
    }
}
