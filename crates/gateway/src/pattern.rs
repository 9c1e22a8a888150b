//! The names, addresses and ports that a rule is about.

use std::{fmt, net::Ipv4Addr, ops::RangeInclusive, str::FromStr};

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};
use torpor_protocol::gateway::Destination;
use utoipa::{
    PartialSchema, ToSchema,
    openapi::{ObjectBuilder, RefOr, Schema, Type},
};

/// Some hosts, and perhaps some of their ports. Its schema gives the forms.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Pattern {
    hosts: Hosts,
    ports: Option<RangeInclusive<u16>>,
}

impl ToSchema for Pattern {}

impl PartialSchema for Pattern {
    fn schema() -> RefOr<Schema> {
        let about = "A name, a wildcard such as `*.example.org`, an IPv4 address or range, or `*` for everything. It may end in \
                     a port or a range of ports, as in `example.org:443` or `10.0.0.0/8:8000-8100`.";
        ObjectBuilder::new().schema_type(Type::String).description(Some(about)).into()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Hosts {
    All,
    Name(String),
    /// The names that end in this, which starts with a dot.
    Under(String),
    Range(Ipv4Net),
}

/// Whether it is a DNS name in lower case. One that ends in a number is an address to some resolvers.
pub fn is_name(text: &str) -> bool {
    let allowed = |byte: u8| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_');
    let is_label = |label: &str| (1..=63).contains(&label.len()) && label.bytes().all(allowed);
    let ends_in_number =
        text.rsplit('.').next().is_some_and(|last| last.bytes().all(|byte| byte.is_ascii_digit()));
    text.len() <= 253 && text.split('.').all(is_label) && !ends_in_number
}

impl Pattern {
    pub const ALL: Self = Self { hosts: Hosts::All, ports: None };

    pub fn matches(&self, destination: &Destination) -> bool {
        let Destination { host, port } = destination;
        let has_host = match &self.hosts {
            Hosts::All => true,
            Hosts::Name(name) => host == name,
            Hosts::Under(suffix) => host.ends_with(suffix),
            Hosts::Range(range) => host.parse().is_ok_and(|address: Ipv4Addr| range.contains(&address)),
        };
        has_host && self.ports.as_ref().is_none_or(|ports| ports.contains(port))
    }

    /// The same, except that a pattern with no port stands only for those in `usual`.
    pub fn matches_on(&self, destination: &Destination, usual: &[u16]) -> bool {
        self.matches(destination) && (self.ports.is_some() || usual.contains(&destination.port))
    }

    /// Its addresses, unless it is about names or about only some ports.
    pub fn range(&self) -> Option<Ipv4Net> {
        self.addresses().filter(|_| self.ports.is_none())
    }

    /// The same, whatever its ports.
    pub(crate) fn addresses(&self) -> Option<Ipv4Net> {
        match self.hosts {
            Hosts::All => Some(Ipv4Net::default()),
            Hosts::Range(range) => Some(range),
            _ => None,
        }
    }

    pub fn is_every_host(&self) -> bool {
        self.hosts == Hosts::All
    }
}

/// The parts of a range that are in none of `holes`.
pub fn without(range: Ipv4Net, holes: &[Ipv4Net]) -> Vec<Ipv4Net> {
    if holes.iter().any(|hole| hole.contains(&range)) {
        return Vec::new();
    }
    let inside = Vec::from_iter(holes.iter().copied().filter(|hole| range.contains(hole)));
    match range.subnets(range.prefix_len() + 1) {
        Ok(halves) if !inside.is_empty() => halves.flat_map(|half| without(half, &inside)).collect(),
        _ => vec![range],
    }
}

impl From<Ipv4Net> for Pattern {
    fn from(range: Ipv4Net) -> Self {
        Self {
            hosts: if range.prefix_len() == 0 { Hosts::All } else { Hosts::Range(range.trunc()) },
            ports: None,
        }
    }
}

impl FromStr for Pattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.trim().to_ascii_lowercase();
        let parse = || {
            let (host, ports) =
                lower.split_once(':').map_or((&*lower, None), |(host, ports)| (host, Some(ports)));
            let range = |ports: &str| {
                let (first, last) = ports.split_once('-').unwrap_or((ports, ports));
                Some(first.parse().ok()?..=last.parse().ok()?)
                    .filter(|range| !range.is_empty() && *range.start() > 0)
            };
            let ports = ports.map_or(Some(None), |ports| range(ports).map(Some))?;
            let host = host.strip_suffix('.').unwrap_or(host);
            let hosts = match host.parse().or_else(|_| host.parse::<Ipv4Addr>().map(Ipv4Net::from)) {
                Ok(range) => Self::from(range).hosts,
                Err(_) if host == "*" => Hosts::All,
                Err(_) => match host.strip_prefix("*.") {
                    Some(parent) => is_name(parent).then(|| Hosts::Under(format!(".{parent}")))?,
                    None => is_name(host).then(|| Hosts::Name(host.into()))?,
                },
            };
            Some(Self { hosts, ports })
        };
        parse().ok_or_else(|| {
            let advice = match () {
                () if text.contains("://") => "give the host's name without the rest of the URL",
                () if !text.is_ascii() => "give an international name in its xn-- form",
                () if text.matches(':').count() > 1 => "the gateway reaches only IPv4 addresses",
                () => "use a form such as example.org, *.example.org, 10.0.0.0/8, example.org:443 or *",
            };
            format!("{text:.100?} is not a host that a rule can name; {advice}")
        })
    }
}

impl TryFrom<String> for Pattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Pattern> for String {
    fn from(pattern: Pattern) -> Self {
        pattern.to_string()
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.hosts {
            Hosts::All => f.write_str("*"),
            Hosts::Name(name) => f.write_str(name),
            Hosts::Under(suffix) => write!(f, "*{suffix}"),
            Hosts::Range(range) if range.prefix_len() == 32 => range.addr().fmt(f),
            Hosts::Range(range) => range.fmt(f),
        }?;
        match &self.ports {
            Some(ports) if ports.start() == ports.end() => write!(f, ":{}", ports.start()),
            Some(ports) => write!(f, ":{}-{}", ports.start(), ports.end()),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_matches_only_what_it_names() {
        for (text, hits, misses) in [
            (" Example.ORG. ", "example.org:22", "a.example.org:22 example.org.evil.test:22"),
            ("*.example.org", "a.example.org:1 a.b.example.org:443", "example.org:443 badexample.org:443"),
            ("example.org:8000-8001", "example.org:8000 example.org:8001", "example.org:8002"),
            ("10.1.2.3/16:53", "10.1.255.1:53", "10.2.0.1:53 10.1.0.1:54 example.org:53"),
            ("0.0.0.0/0:443", "example.org:443 203.0.113.1:443", "example.org:80"),
        ] {
            let pattern: Pattern = text.parse().unwrap();
            let matches = |place: &str| {
                let (host, port) = place.split_once(':').unwrap();
                pattern.matches(&Destination { host: host.into(), port: port.parse().unwrap() })
            };
            assert!(hits.split(' ').all(matches) && !misses.split(' ').any(matches), "{text}");
            assert_eq!(pattern.to_string().parse(), Ok(pattern));
        }
        for text in [
            "",
            "a*.org",
            "*..org",
            "a..b",
            "10.0.0.256",
            "2130706433",
            "a:0",
            "a:9-8",
            "::1",
            "a/b",
            "é.org",
        ] {
            assert!(text.parse::<Pattern>().is_err(), "{text}");
        }
    }
}
