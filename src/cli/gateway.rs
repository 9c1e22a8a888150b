//! The commands for the gateway: models, secrets, a sandbox's policy, and its calls.

use std::{
    io::Read,
    path::{Path, PathBuf},
};

use anyhow::Context as _;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json, value::RawValue};
use torpor_gateway::{Api, Call, MOST_KEPT_CALLS, Pattern};
use torpor_system::output::{self, or_none};

use super::{Context, select::resolve};
use crate::api::wire::{LARGEST_JSON, ModelInfo, SecretInfo};

/// Each list is given by repeating its option, or with commas. An empty value gives an empty list.
#[derive(clap::Args)]
#[command(next_help_heading = "Gateway")]
pub struct Policy {
    /// Let the sandbox call this model, and give its commands the variables that the model's SDK reads
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    model: Option<Vec<String>>,
    /// Give its commands a variable of this name, whose placeholder the gateway replaces with the secret
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    secret: Option<Vec<String>>,
    /// Let it reach only these, such as example.org, '*.example.org', 203.0.113.0/24 or example.org:443
    #[arg(long, value_name = "HOST", value_delimiter = ',')]
    allow: Option<Vec<String>>,
    /// Never let it reach these
    #[arg(long, value_name = "HOST", value_delimiter = ',')]
    deny: Option<Vec<String>>,
    /// A JSON list of rules that refuse single HTTP requests, or set headers on them
    #[arg(long, value_name = "FILE")]
    rules: Option<PathBuf>,
    /// Keep a checkpoint, the request and the reply for each of its latest model calls [default COUNT: 100]
    #[arg(long, value_name = "COUNT", num_args = 0..=1, require_equals = true, default_missing_value = "100",
        value_parser = clap::value_parser!(u64).range(..=MOST_KEPT_CALLS))]
    keep_calls: Option<u64>,
}

#[derive(clap::Subcommand)]
pub enum Model {
    /// Add a model, or replace one of that name
    Add {
        name: String,
        /// The base URL that its SDK would be given, such as https://api.example.com/v1
        #[arg(long)]
        url: String,
        /// The protocol that it speaks
        #[arg(long, value_enum, default_value_t)]
        api: Api,
        /// A file that holds its key, or - for standard input. The daemon keeps a copy
        #[arg(long, value_name = "FILE")]
        key_file: Option<PathBuf>,
    },
    /// List the models
    #[command(visible_alias = "list")]
    Ls,
    /// Remove a model
    Rm { name: String },
}

#[derive(clap::Subcommand)]
pub enum Secret {
    /// Add a secret, or replace one of that name
    Add {
        /// The variable that holds its placeholder in a guest, such as GITHUB_TOKEN
        name: String,
        /// A host that may be sent it over HTTPS, such as api.example.com or '*.example.com'
        #[arg(long, required = true, value_delimiter = ',')]
        host: Vec<Pattern>,
        /// A file that holds it, or - for standard input. The daemon keeps a copy
        #[arg(long, value_name = "FILE")]
        key_file: PathBuf,
    },
    /// List the secrets, without their values
    #[command(visible_alias = "list")]
    Ls,
    /// Remove a secret
    Rm { name: String },
}

/// Leaves out what an editor or `echo` adds around the text.
fn read_text(path: &Path) -> anyhow::Result<String> {
    let from: Box<dyn Read> =
        if path == "-" { Box::new(std::io::stdin()) } else { Box::new(fs_err::File::open(path)?) };
    let mut bytes = Vec::new();
    from.take(LARGEST_JSON as u64 + 1).read_to_end(&mut bytes)?;
    anyhow::ensure!(bytes.len() <= LARGEST_JSON, "{} is larger than the limit of 1 MiB", path.display());
    let text =
        String::from_utf8(bytes).ok().with_context(|| format!("{} is not UTF-8 text", path.display()))?;
    Ok(text.trim_start_matches('\u{feff}').trim().into())
}

pub fn route(kind: &str, name: &str) -> String {
    format!("/v1/{kind}/{}", utf8_percent_encode(name, NON_ALPHANUMERIC))
}

impl Policy {
    /// The changes as the API takes them, or nothing if no option was given.
    pub fn into_json(self) -> anyhow::Result<Option<Value>> {
        let list = |items: Option<Vec<String>>| {
            items.map(|items| {
                Vec::from_iter(
                    items.iter().map(|item| item.trim().to_owned()).filter(|item| !item.is_empty()),
                )
            })
        };
        let read = |path: PathBuf| {
            let rules = serde_json::from_str::<Value>(&read_text(&path)?);
            rules.with_context(|| format!("{} is not JSON", path.display()))
        };
        let changes = json!({
            "models": list(self.model), "secrets": list(self.secret), "allow": list(self.allow), "deny": list(self.deny),
            "rules": self.rules.map(read).transpose()?, "keep_calls": self.keep_calls,
        });
        Ok(Some(changes)
            .filter(|changes| changes.as_object().into_iter().flatten().any(|(_, value)| !value.is_null())))
    }
}

impl Model {
    pub async fn run(self, Context { client, json }: &Context) -> anyhow::Result<()> {
        match self {
            Self::Add { name, url, api, key_file } => {
                let key = key_file.as_deref().map(read_text).transpose()?;
                let model = torpor_gateway::Model { url: url.trim().into(), api, key };
                let added: ModelInfo = client.put(&route("models", &name), &model).await?;
                if *json { output::json(&added) } else { Ok(()) }
            }
            Self::Ls => {
                let models: Vec<ModelInfo> = client.get("/v1/models").await?;
                let row = |ModelInfo { name, url, api, has_key }: &ModelInfo| {
                    let api = format!("{api:?}").to_lowercase();
                    [name.clone(), api, url.clone(), if *has_key { "yes" } else { "no" }.into()]
                };
                if *json {
                    output::json(&models)
                } else {
                    Ok(output::table(["NAME", "API", "URL", "KEY"], models.iter().map(row))?)
                }
            }
            Self::Rm { name } => client.delete(&route("models", &name)).await,
        }
    }
}

impl Secret {
    pub async fn run(self, Context { client, json }: &Context) -> anyhow::Result<()> {
        match self {
            Self::Add { name, host, key_file } => {
                let secret = torpor_gateway::Secret { hosts: host, value: read_text(&key_file)? };
                let added: SecretInfo = client.put(&route("secrets", &name), &secret).await?;
                if *json { output::json(&added) } else { Ok(()) }
            }
            Self::Ls => {
                let secrets: Vec<SecretInfo> = client.get("/v1/secrets").await?;
                let row = |SecretInfo { name, hosts, .. }: &SecretInfo| {
                    [name.clone(), Vec::from_iter(hosts.iter().map(Pattern::to_string)).join(",")]
                };
                if *json {
                    output::json(&secrets)
                } else {
                    Ok(output::table(["NAME", "HOSTS"], secrets.iter().map(row))?)
                }
            }
            Self::Rm { name } => client.delete(&route("secrets", &name)).await,
        }
    }
}

pub async fn calls(Context { client, json }: &Context, id: &str) -> anyhow::Result<()> {
    let path = format!("/v1/sandboxes/{}/calls?bodies={json}", resolve(client, id).await?);
    if *json {
        // A body may be nested more deeply than a parser allows, so each call is printed as it is.
        return output::json(&client.get::<Vec<Box<RawValue>>>(&path).await?);
    }
    let calls: Vec<Call> = client.get(&path).await?;
    let seconds = |time: f64| format!("{time:.1}s");
    let row = |call: Call| {
        let is_open = call.duration_s.is_none();
        let status = call.status.filter(|_| !is_open).map_or("waiting".into(), |status| status.to_string());
        [
            call.number.to_string(),
            format!("{:.19}Z", call.started_at),
            call.model,
            or_none(call.duration_s.map(seconds)),
            or_none((!is_open).then(|| seconds(call.asleep_s))),
            or_none(call.input_tokens),
            or_none(call.output_tokens),
            if call.has_checkpoint { "yes" } else { "no" }.into(),
            call.error.unwrap_or(status),
        ]
    };
    let header = ["CALL", "STARTED", "MODEL", "TOOK", "ASLEEP", "TOKENS IN", "TOKENS OUT", "KEPT", "STATUS"];
    Ok(output::table(header, calls.into_iter().map(row))?)
}
