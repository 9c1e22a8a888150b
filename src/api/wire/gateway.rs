//! Models and secrets as clients are told of them, which is without their keys.

use serde::{Deserialize, Serialize};
use torpor_gateway::{Api, Model, Pattern, Secret};
use utoipa::ToSchema;

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = Model)]
pub struct ModelInfo {
    pub name: String,
    pub url: String,
    pub api: Api,
    pub has_key: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = Secret)]
pub struct SecretInfo {
    pub name: String,
    pub hosts: Vec<Pattern>,
    /// What a guest has in its place.
    pub placeholder: String,
}

#[derive(Debug, Deserialize, utoipa::IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct CallsQuery {
    /// Adds `request` and `reply` to each call that was kept.
    pub bodies: Option<bool>,
}

impl From<(&String, &Model)> for ModelInfo {
    fn from((name, model): (&String, &Model)) -> Self {
        Self { name: name.clone(), url: model.url.clone(), api: model.api, has_key: model.key.is_some() }
    }
}

impl From<(&String, &Secret)> for SecretInfo {
    fn from((name, secret): (&String, &Secret)) -> Self {
        Self { name: name.clone(), hosts: secret.hosts.clone(), placeholder: Secret::placeholder(name) }
    }
}
