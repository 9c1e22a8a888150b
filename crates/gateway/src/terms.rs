//! Deciding whether a connection or a request may pass. These functions do no I/O.

use std::{io, net::Ipv4Addr, sync::Arc};

use http::{HeaderMap, header::HOST, uri::Authority};
use ipnet::Ipv4Net;
use percent_encoding::percent_decode_str;
use torpor_protocol::gateway::{Destination, MODEL_DOMAIN, NAMES, RequestHead, Setup};

use crate::{
    Model, Pattern, Policy, Rule, Scheme, Secret, Vault,
    pattern::{is_name, without},
    refusal,
    vault::{Base, model_placeholder},
};

/// Each range is a route in the guest, and a part of each handshake.
const MOST_CLOSED: usize = 256;

/// All that decides about one sandbox's traffic, as it is at one time.
#[derive(Clone)]
pub struct Terms {
    pub policy: Arc<Policy>,
    pub vault: Arc<Vault>,
    /// Whether it may reach every public address while its allow list is empty.
    pub is_outbound: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Passage {
    /// The connection's bytes pass unread.
    Whole,
    /// Each request is judged.
    Opened { is_model: bool },
}

/// Where a request goes, and what may be added to it.
pub struct Route<'a> {
    pub scheme: Scheme,
    pub destination: Destination,
    /// Set if the Host header is to name another than the destination.
    pub other_host: Option<String>,
    pub model: Option<(&'a str, &'a Model)>,
    pub rule: Option<&'a Rule>,
    pub secrets: Vec<(&'a str, &'a Secret)>,
}

impl Terms {
    pub fn setup(&self) -> Setup {
        let is_secure = self.models().any(|(_, _, base)| base.scheme == Scheme::Https);
        Setup {
            opens_tls: is_secure || !self.policy.secrets.is_empty() || !self.policy.rules.is_empty(),
            closed: self.closed(),
        }
    }

    /// The addresses that the guest is to refuse by itself. The host refuses any that are left out.
    fn closed(&self) -> Vec<(Ipv4Addr, u8)> {
        let Policy { allow, deny, fails_early, .. } = &*self.policy;
        if !fails_early || allow.len() + deny.len() > MOST_CLOSED {
            return Vec::new();
        }
        let mut closed = Vec::from_iter(deny.iter().filter_map(Pattern::range));
        if !(allow.is_empty() && self.is_outbound) {
            closed.extend(without(
                Ipv4Net::default(),
                &Vec::from_iter(allow.iter().filter_map(Pattern::addresses)),
            ));
        }
        let models = self.models().filter_map(|(_, _, base)| base.destination.host.parse::<Ipv4Addr>().ok());
        let open = Vec::from_iter(models.map(Ipv4Net::from).chain([Ipv4Net::new_assert(NAMES, 16)]));
        let ranges = closed.into_iter().flat_map(|range| without(range, &open));
        ranges.take(MOST_CLOSED).map(|range| (range.network(), range.prefix_len())).collect()
    }

    fn models(&self) -> impl Iterator<Item = (&str, &Model, Base)> {
        let found = self.policy.models.iter().filter_map(|name| self.vault.models.get_key_value(name));
        found.filter_map(|(name, model)| Some((name.as_str(), model, model.base()?)))
    }

    fn secrets_for(&self, destination: &Destination) -> Vec<(&str, &Secret)> {
        let found = self.policy.secrets.iter().filter_map(|name| self.vault.secrets.get_key_value(name));
        let own =
            found.filter(|(_, secret)| secret.hosts.iter().any(|host| host.matches_on(destination, &[443])));
        own.map(|(name, secret)| (name.as_str(), secret)).collect()
    }

    /// It also applies to the addresses that a name resolves to.
    pub fn check_not_denied(&self, destination: &Destination) -> io::Result<()> {
        match self.policy.deny.iter().find(|pattern| pattern.matches(destination)) {
            Some(pattern) => {
                Err(refusal(format!("{destination} matches {pattern} on the sandbox's deny list")))
            }
            None => Ok(()),
        }
    }

    fn check_allowed(&self, destination: &Destination) -> io::Result<()> {
        let Self { policy, is_outbound, .. } = self;
        if !is_name(&destination.host) && destination.host.parse::<Ipv4Addr>().is_err() {
            return Err(refusal(format!(
                "{:.100?} is neither a host's name nor an IPv4 address",
                destination.host
            )));
        }
        self.check_not_denied(destination)?;
        if policy.allow.is_empty() && *is_outbound
            || policy.allow.iter().any(|pattern| pattern.matches(destination))
        {
            return Ok(());
        }
        Err(refusal(format!("{destination} is not on the sandbox's allow list")))
    }

    fn has_rules(&self, destination: &Destination) -> bool {
        self.policy.rules.iter().any(|rule| rule.covers(destination))
    }

    pub fn passage(&self, destination: &Destination) -> io::Result<Passage> {
        if self.models().any(|(_, _, base)| base.destination == *destination) {
            return Ok(Passage::Opened { is_model: true });
        }
        self.check_allowed(destination)?;
        let is_opened = destination.port == 80
            || self.has_rules(destination)
            || !self.secrets_for(destination).is_empty();
        Ok(if is_opened { Passage::Opened { is_model: false } } else { Passage::Whole })
    }

    /// Judges the name that a client gives a server, in TLS or in a Host header. One server may have many names, so this
    /// could otherwise be a way to a host that the rules keep closed.
    pub fn check_named(&self, dialled: &Destination, name: &str) -> io::Result<()> {
        let named = Destination { host: plain(name), port: dialled.port };
        if named == *dialled {
            return Ok(());
        }
        // An address that is allowed is so under any name.
        let is_address = dialled.host.parse::<Ipv4Addr>().is_ok();
        let checked = if is_address { self.check_not_denied(&named) } else { self.check_allowed(&named) };
        let why = match checked {
            Err(why) => why.to_string(),
            Ok(()) if self.has_rules(&named) => "that has rules of its own".into(),
            Ok(()) => return Ok(()),
        };
        Err(refusal(format!("the connection to {dialled} asks for {:.253}, and {why}", named.host)))
    }

    pub fn route(&self, head: &RequestHead, headers: &HeaderMap) -> io::Result<Route<'_>> {
        let (dialled, path) = (&head.destination, Path::of(&head.target));
        if head.method == "CONNECT" || !head.target.starts_with('/') || head.target.contains('#') {
            return Err(refusal(format!("a request to {dialled} must be for a path, with no # in it")));
        }
        let host = headers.get(HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
        let other_host = host.filter(|host| plain(host.host()) != dialled.host);
        let server_name = head.server_name.as_deref().filter(|name| !name.is_empty()).map(plain);
        let scheme = if head.server_name.is_some() { Scheme::Https } else { Scheme::Http };
        let other =
            server_name.filter(|name| *name != dialled.host).or(other_host.as_ref().map(ToString::to_string));
        let model = self.model_for(dialled, &path, headers)?;
        if let Some(other) = other.filter(|_| scheme == Scheme::Https || model.is_some()) {
            return Err(refusal(format!(
                "a request on a connection to {dialled} names another host, {other:.253}"
            )));
        }
        if let Some((name, model, Base { scheme, destination, .. })) = model {
            let (model, rule) =
                (Some((name, model)), self.rule_for(&destination, scheme, &head.method, &path)?);
            return Ok(Route {
                scheme,
                destination,
                other_host: None,
                model,
                rule: rule.filter(|_| scheme == Scheme::Https),
                secrets: Vec::new(),
            });
        }
        self.check_allowed(dialled)?;
        other_host.iter().try_for_each(|host| self.check_named(dialled, host.host()))?;
        let rule = self.rule_for(dialled, scheme, &head.method, &path)?;
        let is_secure = scheme == Scheme::Https;
        Ok(Route {
            scheme,
            destination: dialled.clone(),
            other_host: other_host.map(|host| host.to_string()),
            model: None,
            rule: rule.filter(|_| is_secure),
            secrets: if is_secure { self.secrets_for(dialled) } else { Vec::new() },
        })
    }

    /// Fails if the rule denies the request.
    fn rule_for(
        &self,
        dialled: &Destination,
        scheme: Scheme,
        method: &str,
        path: &Path,
    ) -> io::Result<Option<&Rule>> {
        let mut rules =
            self.policy.rules.iter().enumerate().filter(|(_, rule)| rule.covers(dialled)).peekable();
        if path.climbs && rules.peek().is_some() {
            return Err(refusal(format!("{dialled} has rules, so a path there may not have . or .. in it")));
        }
        let rule = rules.find(|(_, rule)| rule.matches(scheme, method, &path.decoded));
        if let Some((index, _)) = rule.filter(|(_, rule)| rule.deny) {
            let request = format!("{:.16} {dialled}{:.200}", method, path.decoded);
            return Err(refusal(format!("rule {} of the sandbox denies {request}", index + 1)));
        }
        Ok(rule.map(|(_, rule)| rule))
    }

    /// Of several models with one URL, the one whose placeholder the request has is taken, or else the first.
    fn model_for(
        &self,
        dialled: &Destination,
        path: &Path,
        headers: &HeaderMap,
    ) -> io::Result<Option<(&str, &Model, Base)>> {
        let own_name = dialled.host.strip_suffix(MODEL_DOMAIN);
        let is_dialled =
            |(name, _, base): &(&str, _, Base)| own_name == Some(name) || base.destination == *dialled;
        let lacks_placeholder = |(name, ..): &(&str, _, _)| {
            let placeholder = model_placeholder(name);
            !headers.values().any(|value| value.as_bytes().ends_with(placeholder.as_bytes()))
        };
        let candidates = Vec::from_iter(self.models().filter(is_dialled));
        let why = match (own_name, candidates.first()) {
            (Some(name), None) => Some(format!("the sandbox has no model named {name:.63}")),
            (Some(name), Some((_, _, base))) => {
                Some(format!("the model {name} takes only paths under {}/", base.path))
            }
            (None, _) => None,
        };
        let found = candidates
            .into_iter()
            .filter(|(_, _, base)| path.is_under(&base.path))
            .min_by_key(lacks_placeholder);
        match why {
            Some(why) if found.is_none() => Err(refusal(why)),
            _ => Ok(found),
        }
    }
}

fn plain(name: &str) -> String {
    name.strip_suffix('.').unwrap_or(name).to_ascii_lowercase()
}

/// A request's path as a server may read it, so that no other spelling of a path gets past a rule.
struct Path {
    decoded: String,
    /// Whether it has a segment `.` or `..`.
    climbs: bool,
}

impl Path {
    fn of(target: &str) -> Self {
        let text = percent_decode_str(target.split('?').next().unwrap_or_default()).decode_utf8_lossy();
        let segments = Vec::from_iter(text.split(['/', '\\']).filter(|segment| !segment.is_empty()));
        let climbs = segments.iter().any(|segment| matches!(segment.split(';').next(), Some("." | "..")));
        let end = if text.ends_with('/') && !segments.is_empty() { "/" } else { "" };
        Self { decoded: format!("/{}{end}", segments.join("/")), climbs }
    }

    fn is_under(&self, base: &str) -> bool {
        let rest = self.decoded.strip_prefix(Self::of(base).decoded.trim_end_matches('/'));
        !self.climbs && rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    }
}
