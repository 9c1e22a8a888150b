//! A build from a Dockerfile, and what it reports.

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::Context;
use serde::{Deserialize, Serialize};
use torpor_dockerfile::{Dockerfile, Ignore};
use torpor_gateway::Pattern;
use torpor_system::{
    error::{Code, Coded},
    size::Size,
};
use torpor_vmm::net::Network;
use utoipa::ToSchema;

use super::Template;
use crate::{
    build::Order,
    template::{Sizing, Startup},
};

/// The fields that a `TemplateRequest` has too mean the same here.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct BuildRequest {
    pub name: String,
    /// The Dockerfile's text.
    pub dockerfile: String,
    /// The text of a `.dockerignore`, for a client that has not applied that to the files itself.
    pub ignore: String,
    /// Values for its `ARG`s.
    pub build_args: BTreeMap<String, String>,
    /// The stage to build. The default is the last.
    pub target: Option<String>,
    /// Runs every step, even if it is cached.
    pub no_cache: bool,
    /// Its steps can reach only these. The default is every public address.
    pub allow: Option<Vec<Pattern>>,
    /// Its steps cannot reach these.
    pub deny: Vec<Pattern>,
    /// For a stage that starts from an image. Only root and the daemon's own user may name one.
    #[schema(value_type = Option<String>)]
    pub kernel: Option<PathBuf>,
    /// These three default to the size of a template that `FROM` names.
    pub vcpus: Option<u8>,
    pub memory: Option<Size>,
    pub disk: Option<Size>,
    pub entrypoint: bool,
    pub setup: Vec<String>,
    pub code_kernels: bool,
    pub network: Network,
    pub replace: bool,
}

/// The last line is a `template` or an `error`.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum BuildLine {
    /// What the build is doing now.
    Step(String),
    /// What a step has printed.
    Output(String),
    Template(Box<Template>),
    Error(Coded),
}

impl BuildRequest {
    pub fn into_order(self, is_operator: bool) -> anyhow::Result<Order> {
        let Self { vcpus, memory, disk, entrypoint, setup, code_kernels, network, .. } = self;
        let mut order = Order::new(
            self.name,
            Dockerfile::parse(&self.dockerfile)
                .context(Code::BadRequest.with("cannot use the Dockerfile"))?,
        );
        order.arguments = super::guest::check_env(Some(self.build_args))?;
        order.allow = self.allow.unwrap_or(order.allow);
        Ok(Order {
            ignore: Ignore::parse(&self.ignore)
                .context(Code::BadRequest.with("cannot use the .dockerignore"))?
                .into(),
            target: self.target,
            sizing: Sizing { vcpus, memory, disk },
            deny: self.deny,
            is_operators: is_operator,
            kernel: self.kernel,
            startup: Startup { network, entrypoint, setup, code_kernels },
            uses_cache: !self.no_cache,
            replace: self.replace,
            ..order
        })
    }
}
