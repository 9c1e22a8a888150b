//! The `[cape]` table. A value that is wrong stops the daemon; one that is missing stops a create.

use std::{
    net::IpAddr,
    ops::RangeInclusive,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, ensure};
use hyper::Uri;
use serde::{Deserialize, Deserializer, de::Error};
use torpor_system::{LONGEST_WAIT, error::Code, from_home, size::Size};

use super::{MOST_MEMORY, MOST_UNITS};

pub(super) const TOKEN_VARIABLE: &str = "CAPE_TOKEN";

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    binary: Option<PathBuf>,
    controller_url: Option<String>,
    token_file: Option<PathBuf>,
    pool: Option<String>,
    user: Option<String>,
    /// Has the same path here and on the nodes.
    meta_root: Option<String>,
    #[serde(deserialize_with = "cores")]
    pub(super) cpu: Option<u32>,
    #[serde(rename = "memory", deserialize_with = "whole_gib")]
    pub(super) memory_gib: Option<u64>,
    /// As the nodes see it.
    pub(super) workspace_root: String,
    pub(super) isolation_policy: String,
    pub(super) runtime_adapter: Option<String>,
    pub(super) binds: Vec<String>,
    #[serde(deserialize_with = "port_range")]
    pub(super) ports: RangeInclusive<u16>,
    /// Unset, a node finds its own address, and the agent listens on all that it has.
    pub(super) node_address: Option<IpAddr>,
    pub(super) url_template: UrlTemplate,
    #[serde(deserialize_with = "wait")]
    pub(super) max_duration: Duration,
    #[serde(deserialize_with = "wait")]
    pub(super) call_timeout: Duration,
    #[serde(deserialize_with = "wait")]
    pub(super) create_timeout: Duration,
    #[serde(deserialize_with = "wait")]
    pub(super) poll_interval: Duration,
    #[serde(deserialize_with = "wait")]
    pub(super) watch_interval: Duration,
    pub(super) failed_polls: u32,
}

/// The settings that have no default, and that a create needs.
pub(super) struct Account {
    pub controller_url: String,
    pub pool: String,
    pub user: String,
    pub meta_root: PathBuf,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            binary: None,
            controller_url: None,
            token_file: None,
            pool: None,
            user: None,
            meta_root: None,
            cpu: None,
            memory_gib: None,
            workspace_root: "/workspace".into(),
            isolation_policy: "default".into(),
            runtime_adapter: None,
            binds: Vec::new(),
            ports: 8710..=8909,
            node_address: None,
            url_template: UrlTemplate("http://{host}:{port}".into()),
            max_duration: Duration::from_secs(14400),
            call_timeout: Duration::from_secs(60),
            create_timeout: Duration::from_secs(600),
            poll_interval: Duration::from_secs(2),
            watch_interval: Duration::from_secs(10),
            failed_polls: 5,
        }
    }
}

impl Settings {
    /// Whether anybody has set out to use CAPE on this host.
    pub fn is_wanted(&self) -> bool {
        let names = ["CAPE_BINARY", "CAPE_CONTROLLER_URL", "CAPE_TOKEN_FILE", TOKEN_VARIABLE];
        *self != Self::default() || names.into_iter().any(|name| variable(name).is_some())
    }

    pub(super) fn binary(&self) -> anyhow::Result<PathBuf> {
        let name = self.binary.clone().or(variable("CAPE_BINARY").map(Into::into)).unwrap_or("cape".into());
        which::which(from_home(&name)).map_err(|_| {
            Code::CapeUnavailable.error(format!(
                "{} is not an executable, or is not on PATH; install cape, or set cape.binary or CAPE_BINARY",
                name.display()
            ))
        })
    }

    pub(super) fn token_file(&self) -> Option<PathBuf> {
        self.token_file.clone().or(variable("CAPE_TOKEN_FILE").map(Into::into)).map(from_home)
    }

    /// Names everything that is missing at once.
    pub(super) fn account(&self) -> anyhow::Result<Account> {
        let mut missing = Vec::new();
        let mut need = |name, value: Option<String>| {
            let value = value.unwrap_or_default();
            missing.extend(value.is_empty().then_some(name));
            value
        };
        let controller_url = self.controller_url.clone().or(variable("CAPE_CONTROLLER_URL"));
        let account = Account {
            controller_url: need("cape.controller_url (or CAPE_CONTROLLER_URL)", controller_url),
            pool: need("cape.pool", self.pool.clone()),
            user: need("cape.user", self.user.clone()),
            meta_root: from_home(need("cape.meta_root", self.meta_root.clone())),
        };
        if self.token_file().is_none() && variable(TOKEN_VARIABLE).is_none() {
            missing.push("cape.token_file (or CAPE_TOKEN_FILE or CAPE_TOKEN)");
        }
        let usable = || {
            ensure!(missing.is_empty(), "set {} for the daemon, and restart it", missing.join(", "));
            check_bindable(&account.meta_root.to_string_lossy()).context("cape.meta_root")?;
            ensure!(
                self.workspace_root.starts_with('/'),
                "cape.workspace_root must be an absolute path, since the nodes' homes are not known here"
            );
            ensure!(
                self.runtime_adapter.as_deref() != Some("podman"),
                "a workload under podman cannot be reached; set cape.runtime_adapter to apptainer or bubblewrap"
            );
            Ok(())
        };
        usable().context(Code::CapeUnavailable.with("CAPE is not set up"))?;
        Ok(account)
    }
}

/// A bind is written `src:dst:mode`, with no way to escape a colon.
pub fn check_bindable(path: &str) -> anyhow::Result<()> {
    ensure!(
        Path::new(path).is_absolute() && !path.contains(':'),
        "{path:.200?} must be an absolute path with no colon in it"
    );
    Ok(())
}

/// An empty variable counts as unset.
pub(super) fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?.to_string_lossy().trim().to_owned();
    (!value.is_empty()).then_some(value)
}

/// Turns a node's address into the URL at which this host reaches it.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct UrlTemplate(String);

impl UrlTemplate {
    pub fn fill(&self, host: &str, port: u16) -> String {
        let host = if host.contains(':') { format!("[{host}]") } else { host.into() };
        self.0.trim_end_matches('/').replace("{host}", &host).replace("{port}", &port.to_string())
    }
}

impl TryFrom<String> for UrlTemplate {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let template = Self(text);
        let example = template.fill("node", 1);
        let is_http = example.parse::<Uri>().is_ok_and(|url| url.scheme_str() == Some("http"));
        // Without the port, every sandbox on a node would have the same URL.
        if is_http && template.0.contains("{port}") && !example.contains(['{', '}']) {
            return Ok(template);
        }
        Err("expected a plain HTTP URL with {port} in it, such as \"http://{host}:{port}\"")
    }
}

fn wait<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    let wait: Duration = humantime_serde::deserialize(deserializer)?;
    let fits = !wait.is_zero() && wait <= LONGEST_WAIT;
    fits.then_some(wait).ok_or_else(|| D::Error::custom("it must be more than zero, and at most a year"))
}

fn cores<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u32>, D::Error> {
    let cores = Some(u32::deserialize(deserializer)?).filter(|cores| (1..=MOST_UNITS).contains(cores));
    cores.map(Some).ok_or_else(|| D::Error::custom(format!("it must be from 1 to {MOST_UNITS} cores")))
}

/// A bare number is bytes, as it is everywhere, so `32` would quietly become 1 GiB.
fn whole_gib<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u64>, D::Error> {
    let memory = Size::deserialize(deserializer)?;
    if !(Size::mib(1)..=MOST_MEMORY).contains(&memory) {
        return Err(D::Error::custom(format!(
            "it must be from 1M to {MOST_MEMORY}, with a unit, as in \"32G\""
        )));
    }
    Ok(Some(memory.0.div_ceil(Size::gib(1).0)))
}

fn port_range<'de, D: Deserializer<'de>>(deserializer: D) -> Result<RangeInclusive<u16>, D::Error> {
    let text = String::deserialize(deserializer)?;
    let (first, last) = text.split_once('-').unwrap_or((&text, &text));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(first @ 1..), Ok(last)) if first <= last => Ok(first..=last),
        _ => Err(D::Error::custom("expected a range of ports, such as \"8710-8909\"")),
    }
}
