//! What one sandbox may reach, and what is added to its requests.

use std::{collections::BTreeMap, fmt, sync::Arc};

use http::{HeaderName, HeaderValue, Method};
use serde::{Deserialize, Serialize, Serializer};
use torpor_protocol::gateway::Destination;
use torpor_system::error::{Code, Coded};
use utoipa::ToSchema;

use crate::{Pattern, headers};

const MOST_PATTERNS: usize = 8192;
const MOST_RULES: usize = 256;
const MOST_HEADERS: usize = 32;
const LONGEST_VALUE: usize = 8192;
pub const MOST_KEPT_CALLS: u64 = 1000;

/// A sandbox's settings for the gateway.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Policy {
    pub models: Vec<String>,
    pub secrets: Vec<String>,
    pub allow: Vec<Pattern>,
    pub deny: Vec<Pattern>,
    pub rules: Vec<Rule>,
    pub keep_calls: u64,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub fails_early: bool,
}

/// New settings for the gateway. A field that is left out is unchanged, and a list replaces the whole list.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct PolicyChanges {
    /// The names of the models that it may call.
    pub models: Option<Vec<String>>,
    /// The names of the secrets that it may use. Each is a variable in the guest, which holds a placeholder.
    pub secrets: Option<Vec<String>>,
    /// If this is not empty, it can reach only these and its models. Otherwise its `network` decides.
    pub allow: Option<Vec<Pattern>>,
    /// It cannot reach these, even if they are allowed.
    pub deny: Option<Vec<Pattern>>,
    /// Rules for single HTTP requests. The first that matches a request counts.
    pub rules: Option<Vec<Rule>>,
    /// For how many of its latest model calls a checkpoint, the request and the reply are kept. At most 1000.
    pub keep_calls: Option<u64>,
    /// Makes a `connect` to an IPv4 address that the lists forbid fail in the guest. The host then reports no refusal.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fails_early: Option<bool>,
}

/// Refuses some HTTP requests, or sets headers on them. It grants no access to its host.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    /// With no port, it stands for the scheme's usual one.
    pub host: Pattern,
    /// The default is both.
    pub scheme: Option<Scheme>,
    /// The default is all.
    #[serde(default)]
    pub methods: Vec<String>,
    /// A whole path, or the start of one and then `*`. The default is all.
    pub path: Option<String>,
    #[serde(default)]
    pub deny: bool,
    /// They are set only on HTTPS requests. Replies have null for each value.
    #[serde(default)]
    #[schema(value_type = BTreeMap<String, Option<String>>)]
    pub headers: BTreeMap<String, Hidden>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Scheme {
    Http,
    Https,
}

/// A header's value. It is serialised as null, so it cannot get into a record, an archive, a reply or the log.
#[derive(Clone, Default, PartialEq, Deserialize)]
pub struct Hidden(pub Option<Arc<str>>);

impl Serialize for Hidden {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_none()
    }
}

impl fmt::Debug for Hidden {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Hidden")
    }
}

impl PolicyChanges {
    pub fn apply(self, policy: Policy) -> Policy {
        Policy {
            models: self.models.unwrap_or(policy.models),
            secrets: self.secrets.unwrap_or(policy.secrets),
            allow: self.allow.unwrap_or(policy.allow),
            deny: self.deny.unwrap_or(policy.deny),
            rules: self.rules.unwrap_or(policy.rules),
            keep_calls: self.keep_calls.unwrap_or(policy.keep_calls),
            fails_early: self.fails_early.unwrap_or(policy.fails_early),
        }
    }
}

impl Policy {
    /// Refuses one that is past a limit, or that could never be carried out.
    pub fn check(&self) -> Result<(), Coded> {
        let refuse = |message| Err(Code::BadRequest.with(message));
        if self.allow.len().max(self.deny.len()) > MOST_PATTERNS {
            return refuse(format!("allow and deny may each have {MOST_PATTERNS} entries"));
        }
        if [self.rules.len(), self.models.len(), self.secrets.len()]
            .into_iter()
            .any(|count| count > MOST_RULES)
        {
            return refuse(format!("a sandbox may have {MOST_RULES} each of rules, models and secrets"));
        }
        if self.keep_calls > MOST_KEPT_CALLS {
            return refuse(format!("keep_calls must be from 0 to {MOST_KEPT_CALLS}"));
        }
        match self.rules.iter().find_map(|rule| Some((rule, rule.flaw()?))) {
            Some((rule, flaw)) => refuse(format!("the rule for {} {flaw}", rule.host)),
            None => Ok(()),
        }
    }

    /// As it is stored with a snapshot.
    pub fn without_values(&self) -> Self {
        Self { rules: self.rules.iter().map(Rule::without_values).collect(), ..self.clone() }
    }
}

impl Rule {
    fn flaw(&self) -> Option<String> {
        if self.headers.len() > MOST_HEADERS {
            return Some(format!("has more than {MOST_HEADERS} headers"));
        }
        if self.path.as_ref().is_some_and(|path| !path.starts_with(['/', '*'])) {
            return Some("has a path that does not start with /".into());
        }
        if let Some(method) = self.methods.iter().find(|method| method.parse::<Method>().is_err()) {
            return Some(format!("has {method:.40?}, which is not a method"));
        }
        self.headers.iter().find_map(|(name, Hidden(value))| {
            let fits = |value: &str| value.len() <= LONGEST_VALUE && HeaderValue::try_from(value).is_ok();
            match HeaderName::try_from(name) {
                Err(_) => Some(format!("has {name:.80?}, which is not a header's name")),
                Ok(name) if headers::is_the_gateways(&name) => Some(format!("cannot set {name}")),
                Ok(name) => (!value.as_deref().is_none_or(fits)).then(|| {
                    format!(
                        "has a value for {name} with control characters, or of over {LONGEST_VALUE} bytes"
                    )
                }),
            }
        })
    }

    pub(crate) fn without_values(&self) -> Self {
        Self {
            headers: self.headers.keys().map(|name| (name.clone(), Hidden(None))).collect(),
            ..self.clone()
        }
    }

    /// Whether it could match a request on a connection to that destination.
    pub(crate) fn covers(&self, destination: &Destination) -> bool {
        let usual: &[u16] = match self.scheme {
            Some(Scheme::Http) => &[80],
            Some(Scheme::Https) => &[443],
            None => &[80, 443],
        };
        self.host.matches_on(destination, usual)
    }

    pub(crate) fn matches(&self, scheme: Scheme, method: &str, path: &str) -> bool {
        let has_path =
            |own: &String| own.strip_suffix('*').map_or(own == path, |start| path.starts_with(start));
        self.scheme.is_none_or(|own| own == scheme)
            && (self.methods.is_empty() || self.methods.iter().any(|own| own.eq_ignore_ascii_case(method)))
            && self.path.as_ref().is_none_or(has_path)
    }
}
