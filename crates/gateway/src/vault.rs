//! The operator's models and secrets. One file holds them all, and their keys are written nowhere else.

use std::{
    collections::BTreeMap,
    fs::Permissions,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use anyhow::Context;
use http::Uri;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use torpor_common::lock;
use torpor_protocol::{
    Env,
    gateway::{Destination, MODEL_DOMAIN},
};
use torpor_system::{
    durable::{self, LoadError, Plausible, Stored},
    error::{Code, Coded},
};
use utoipa::ToSchema;

use crate::{Pattern, Policy, Scheme, pattern::is_name};

const LONGEST_KEY: usize = 8192;

/// The protocol that a model speaks. It decides which header has the key, and which variables a guest gets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Api {
    #[default]
    Openai,
    Anthropic,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = ModelRequest)]
pub struct Model {
    /// The base URL that its SDK would be given, such as `https://api.example.com/v1`.
    pub url: String,
    #[serde(default)]
    pub api: Api,
    pub key: Option<String>,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = SecretRequest)]
pub struct Secret {
    /// The hosts that may be sent it, over HTTPS. One with no port stands for port 443.
    pub hosts: Vec<Pattern>,
    pub value: String,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Vault {
    pub models: BTreeMap<String, Model>,
    pub secrets: BTreeMap<String, Secret>,
}

/// The parts of a model's URL.
pub(crate) struct Base {
    pub scheme: Scheme,
    pub destination: Destination,
    /// With no slash at its end.
    pub path: String,
}

impl Model {
    pub(crate) fn base(&self) -> Option<Base> {
        let url: Uri = self.url.parse().ok()?;
        let (scheme, usual) = match url.scheme_str()? {
            "http" => (Scheme::Http, 80),
            "https" => (Scheme::Https, 443),
            _ => return None,
        };
        let (host, path) = (url.host()?.to_ascii_lowercase(), url.path().trim_end_matches('/'));
        // Anthropic's SDKs add this themselves.
        let path = path.strip_suffix("/v1").filter(|_| self.api == Api::Anthropic).unwrap_or(path).into();
        // A port that is no number is part of the authority, and is otherwise ignored.
        let authority = url.port_u16().map_or(host.clone(), |port| format!("{host}:{port}"));
        let is_plain = !host.is_empty() && *url.authority()? == *authority && !self.url.contains(['?', '#']);
        is_plain.then(|| Base {
            scheme,
            destination: Destination { host, port: url.port_u16().unwrap_or(usual) },
            path,
        })
    }

    fn check(&self, name: &str) -> Result<(), String> {
        if name.len() > 63 || !is_name(&format!("{name}{MODEL_DOMAIN}")) || name.contains('_') {
            return Err(format!(
                "{name:.80?} is not a usable name for a model: use up to 63 lower-case letters, digits, dots and hyphens"
            ));
        }
        // The URL is not repeated, since it may have a password in it.
        self.base().ok_or(
            "a model's URL must start with http:// or https://, and have no user, password or query",
        )?;
        self.key.as_deref().map_or(Ok(()), check_key)
    }
}

impl Secret {
    /// What a guest has in its place.
    pub fn placeholder(name: &str) -> String {
        format!("torpor-secret-{name}-placeholder")
    }

    fn check(&self, name: &str) -> Result<(), String> {
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'_';
        if !(1..=128).contains(&name.len())
            || !name.bytes().all(allowed)
            || name.as_bytes()[0].is_ascii_digit()
        {
            return Err(format!(
                "{name:.140?} is not a usable name for a secret: use a variable's, such as GITHUB_TOKEN"
            ));
        }
        if self.hosts.is_empty() || self.hosts.iter().any(Pattern::is_every_host) {
            return Err("a secret needs the hosts that may be sent it, and they cannot be all hosts".into());
        }
        check_key(&self.value)
    }
}

fn check_key(key: &str) -> Result<(), String> {
    let is_printable = key.bytes().all(|byte| byte.is_ascii_graphic() || byte == b' ');
    if !(1..=LONGEST_KEY).contains(&key.len()) || !is_printable || key.trim() != key {
        return Err(format!(
            "a key must be one line of 1 to {LONGEST_KEY} printable ASCII characters, with no space around it"
        ));
    }
    Ok(())
}

impl Vault {
    /// Refuses a policy that names a model or a secret which does not exist.
    pub fn check_names(&self, policy: &Policy) -> Result<(), Coded> {
        let models =
            policy.models.iter().filter(|name| !self.models.contains_key(*name)).map(|name| ("model", name));
        let secrets = policy
            .secrets
            .iter()
            .filter(|name| !self.secrets.contains_key(*name))
            .map(|name| ("secret", name));
        models.chain(secrets).next().map_or(Ok(()), |(kind, name)| {
            Err(Code::BadRequest.with(format!(
                "there is no {kind} {name:.140?}; see `torpor {kind} ls`, or add it with `torpor {kind} add`"
            )))
        })
    }

    /// The variables that a sandbox's commands get. Of several models with one API, the first sets them.
    pub fn env(&self, policy: &Policy) -> Env {
        let mut env =
            Env::from_iter(policy.secrets.iter().map(|name| (name.clone(), Secret::placeholder(name))));
        for (name, model) in policy.models.iter().rev().filter_map(|name| self.models.get_key_value(name)) {
            let prefix = if model.api == Api::Anthropic { "ANTHROPIC" } else { "OPENAI" };
            let path = model.base().map(|base| base.path).unwrap_or_default();
            env.insert(format!("{prefix}_BASE_URL"), format!("http://{name}{MODEL_DOMAIN}{path}"));
            env.insert(format!("{prefix}_API_KEY"), model_placeholder(name));
        }
        env
    }
}

pub(crate) fn model_placeholder(name: &str) -> String {
    format!("torpor-model-{name}-placeholder")
}

impl Plausible for Vault {
    fn check(&self) -> anyhow::Result<()> {
        let models = self.models.iter().map(|(name, model)| model.check(name));
        let mut all = models.chain(self.secrets.iter().map(|(name, secret)| secret.check(name)));
        all.try_for_each(|checked| checked.map_err(|why| Code::BadRequest.error(why)))
    }
}

impl Stored for Vault {
    const FORMAT: u32 = 1;
    const HAS_CHECKSUM: bool = true;
}

pub struct VaultFile {
    path: PathBuf,
    pub(crate) now: watch::Sender<Arc<Vault>>,
    writing: Mutex<()>,
}

impl VaultFile {
    pub fn path_in(dir: &Path) -> PathBuf {
        dir.join("secrets.json")
    }

    pub(crate) fn open(dir: &Path) -> anyhow::Result<Self> {
        let path = Self::path_in(dir);
        torpor_common::files::remove(&durable::draft_of(&path))?;
        let vault = match durable::load(&path) {
            Err(LoadError::Missing(..)) => Vault::default(),
            loaded => {
                loaded.context("mend the file of models and secrets, or remove it and add them again")?
            }
        };
        Ok(Self { path, now: watch::Sender::new(vault.into()), writing: Mutex::default() })
    }

    pub fn get(&self) -> Arc<Vault> {
        self.now.borrow().clone()
    }

    /// Makes a change durable, and then puts it in force for every sandbox. This blocks.
    pub fn change(&self, change: impl FnOnce(&mut Vault) -> anyhow::Result<()>) -> anyhow::Result<()> {
        let (_writing, mut vault) = (lock(&self.writing), Vault::clone(&self.get()));
        change(&mut vault)?;
        vault.check()?;
        store_privately(&self.path, &vault)?;
        self.now.send_replace(vault.into());
        Ok(())
    }
}

/// Its directory keeps others out. The file's own mode is for when it is copied.
pub(crate) fn store_privately(path: &Path, value: &impl Stored) -> std::io::Result<()> {
    path.parent().map_or(Ok(()), crate::create_private)?;
    durable::replace(path, value)?;
    fs_err::set_permissions(path, Permissions::from_mode(0o600))
}
