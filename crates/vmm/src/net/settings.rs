//! The `[network]` table.

use std::net::Ipv4Addr;

use anyhow::ensure;
use ipnet::Ipv4Net;
use serde::Deserialize;

/// The second is behind systemd-resolved's stub, which listens on loopback.
const RESOLVER_FILES: [&str; 2] = ["/etc/resolv.conf", "/run/systemd/resolve/resolv.conf"];

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub(super) allow: Vec<Allowed>,
    dns: Option<Ipv4Addr>,
    pub(super) range: Ipv4Net,
}

/// An address or a range, and perhaps one port.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Allowed {
    pub addresses: Ipv4Net,
    pub port: Option<u16>,
}

impl Default for Settings {
    fn default() -> Self {
        Self { allow: Vec::new(), dns: None, range: Ipv4Net::new_assert(Ipv4Addr::new(198, 19, 0, 0), 16) }
    }
}

impl Settings {
    pub fn check(&self) -> anyhow::Result<()> {
        ensure!((8..=30).contains(&self.range.prefix_len()), "network.range must be from a /8 to a /30");
        ensure!(
            !self.dns.is_some_and(|dns| dns.is_loopback()),
            "network.dns must not be a loopback address, which no guest can reach"
        );
        Ok(())
    }

    /// Where guests' DNS queries go.
    pub fn resolver(&self) -> Option<Ipv4Addr> {
        let first_in = |file: &&str| {
            let text = std::fs::read_to_string(file).ok()?;
            let servers = text.lines().filter_map(|line| line.strip_prefix("nameserver"));
            let mut servers = servers.filter_map(|rest| rest.split_whitespace().next()?.parse().ok());
            servers.find(|server: &Ipv4Addr| !server.is_loopback())
        };
        self.dns.or_else(|| RESOLVER_FILES.iter().find_map(first_in))
    }
}

impl TryFrom<String> for Allowed {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let parse = || {
            let (addresses, port) = match text.trim().split_once(':') {
                Some((addresses, port)) => (addresses, Some(port.parse().ok()?)),
                None => (text.trim(), None),
            };
            let one = || addresses.parse::<Ipv4Addr>().map(Ipv4Net::from);
            Some(Self { addresses: addresses.parse().or_else(|_| one()).ok()?.trunc(), port })
        };
        parse().ok_or_else(|| format!("{text:?} is not IPv4, such as 10.1.2.3, 10.1.0.0/16 or 10.1.2.3:443"))
    }
}
