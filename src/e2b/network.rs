//! The SDKs' outbound rules, as a policy for the gateway.

use std::{cmp::Reverse, collections::BTreeMap};

use serde::Deserialize;
use serde_json::Value;
use torpor_gateway::{Hidden, Pattern, PolicyChanges, Rule, Scheme, Secret, without};
use torpor_system::error::{Code, Coded};

use super::caller::Sdk;
use super::not_supported;

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Outbound {
    allow_out: Option<Vec<Pattern>>,
    deny_out: Option<Vec<Pattern>>,
    /// e2b sends an object, and cubesandbox a list.
    rules: Option<Value>,
    /// The host resolves names, so there is no server to open.
    #[serde(rename = "dnsServers")]
    _dns_servers: Option<Vec<String>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct E2bRule {
    transform: Option<Transform>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Transform {
    #[serde(default)]
    headers: BTreeMap<String, String>,
}

#[derive(Deserialize)]
struct CubeRule {
    #[serde(default)]
    r#match: Match,
    action: Action,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Match {
    sni: Option<String>,
    host: Option<String>,
    method: Option<Vec<String>>,
    path: Option<String>,
    scheme: Option<Scheme>,
    port: Option<u16>,
}

#[derive(Deserialize)]
struct Action {
    allow: bool,
    inject: Option<Vec<Inject>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Inject {
    header: String,
    secret: String,
    format: Option<String>,
}

fn bad(why: impl std::fmt::Display) -> Coded {
    Code::BadRequest.with(format!("cannot use the network's rules: {:.400}", why.to_string()))
}

fn for_host(host: Pattern) -> Rule {
    Rule { host, scheme: None, methods: Vec::new(), path: None, deny: false, headers: BTreeMap::new() }
}

impl Outbound {
    pub fn is_empty(&self) -> bool {
        let has_rules = |rules: &Value| {
            rules.as_array().is_none_or(|list| !list.is_empty()) && *rules != serde_json::json!({})
        };
        [&self.allow_out, &self.deny_out].into_iter().flatten().all(Vec::is_empty)
            && !self.rules.as_ref().is_some_and(has_rules)
    }

    /// It replaces both lists, all rules, and the secrets. `is_open` says whether what it does not mention can be reached.
    pub fn into_changes(self, is_open: bool, sdk: Sdk) -> Result<PolicyChanges, Coded> {
        let (mut allow, deny) = (self.allow_out.unwrap_or_default(), self.deny_out.unwrap_or_default());
        let mut secrets = Vec::new();
        let rules = match self.rules {
            None => Vec::new(),
            Some(list @ Value::Array(_)) => {
                from_cube(serde_json::from_value(list).map_err(bad)?, &mut allow)?
            }
            Some(by_host) => from_e2b(serde_json::from_value(by_host).map_err(bad)?, &mut secrets)?,
        };
        // To the SDKs an allowed address wins over a denied one, and to torpor a denied one wins.
        let allowed = Vec::from_iter(allow.iter().filter_map(Pattern::range));
        let (allow, deny) = if is_open && !deny.contains(&Pattern::ALL) {
            let rest = |denied: Pattern| {
                denied.range().map_or(vec![denied], |range| {
                    without(range, &allowed).into_iter().map(Into::into).collect()
                })
            };
            (vec![Pattern::ALL], deny.into_iter().flat_map(rest).collect())
        } else {
            let nothing = allow.is_empty().then_some(Pattern::ALL);
            (allow, Vec::from_iter(nothing))
        };
        Ok(PolicyChanges {
            allow: Some(allow),
            deny: Some(deny),
            rules: Some(rules),
            secrets: Some(secrets),
            // On Cube no connection is made to such an address, and on E2B one is made and then broken.
            fails_early: Some(sdk == Sdk::Cube),
            ..PolicyChanges::default()
        })
    }
}

/// An exact name wins, and then the longest wildcard. `${e2b.secrets.NAME}` stands for the operator's secret of that name.
fn from_e2b(by_host: BTreeMap<String, Vec<E2bRule>>, secrets: &mut Vec<String>) -> Result<Vec<Rule>, Coded> {
    let (mut hosts, mut rules) = (Vec::from_iter(by_host), Vec::new());
    hosts.sort_by_key(|(host, _)| (host.starts_with('*'), Reverse(host.len())));
    for (host, own) in hosts {
        let mut rule = Rule { scheme: Some(Scheme::Https), ..for_host(host.parse().map_err(bad)?) };
        for (header, mut value) in
            own.into_iter().flat_map(|rule| rule.transform).flat_map(|transform| transform.headers)
        {
            while let Some((before, rest)) = value.split_once("${e2b.secrets.")
                && let Some((name, after)) = rest.split_once('}').filter(|(name, _)| !name.contains('$'))
            {
                secrets.push(name.into());
                value = format!("{before}{}{after}", Secret::placeholder(name));
            }
            if value.contains("${e2b.") {
                return Err(not_supported("a header with a workload identity token"));
            }
            rule.headers.insert(header, Hidden(Some(value.into())));
        }
        rules.push(rule);
    }
    Ok(rules)
}

/// A rule that allows a request also grants access to its host, and a request there that matches no rule is denied.
fn from_cube(list: Vec<CubeRule>, allow: &mut Vec<Pattern>) -> Result<Vec<Rule>, Coded> {
    let (mut rules, mut closing) = (Vec::new(), Vec::new());
    for CubeRule { r#match: Match { sni, host, method, path, scheme, port }, action } in list {
        // The gateway lets a request pass only if the two names are the same, so the narrower one says it all.
        let name = [sni, host].into_iter().flatten().max_by_key(|name| (!name.starts_with('*'), name.len()));
        let on =
            |port: u16| format!("{}:{port}", name.as_deref().unwrap_or("*")).parse::<Pattern>().map_err(bad);
        let usual = [(Scheme::Http, 80), (Scheme::Https, 443)]
            .into_iter()
            .filter(|(own, _)| scheme.is_none_or(|it| it == *own));
        let render = |Inject { header, secret, format }: &Inject| {
            let value = format.as_deref().unwrap_or("${SECRET}").replacen("${SECRET}", secret, 2);
            (header.clone(), Hidden(Some(value.into())))
        };
        for (scheme, usual) in usual {
            let host = on(port.unwrap_or(usual))?;
            allow.extend(name.as_ref().filter(|_| action.allow).map(|_| host.clone()));
            closing.extend(name.as_ref().map(|_| Rule { deny: true, ..for_host(host.clone()) }));
            rules.push(Rule {
                scheme: Some(scheme),
                methods: method.clone().unwrap_or_default(),
                path: path.clone(),
                deny: !action.allow,
                headers: action.inject.iter().flatten().map(render).collect(),
                host,
            });
        }
    }
    rules.extend(closing);
    Ok(rules)
}
