//! The `[network]` table.

use std::{
    io,
    net::{Ipv4Addr, SocketAddrV4},
};

use anyhow::ensure;
use ipnet::Ipv4Net;
use serde::Deserialize;

/// What is not the public internet. Clouds keep their credentials at link-local addresses, in the
/// shared range and, on Azure, at the one public address here.
pub(super) const CLOSED: [&str; 11] = [
    "0.0.0.0/8",
    "10.0.0.0/8",
    "100.64.0.0/10",
    "127.0.0.0/8",
    "168.63.129.16/32",
    "169.254.0.0/16",
    "172.16.0.0/12",
    "192.0.0.0/24",
    "192.168.0.0/16",
    "198.18.0.0/15",
    "224.0.0.0/3",
];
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

    /// Whether a guest may connect to an address. The firewall's rules say the same.
    pub fn is_open(&self, place: SocketAddrV4) -> io::Result<bool> {
        let address = place.ip();
        let opens = |allowed: &Allowed| {
            allowed.addresses.contains(address) && allowed.port.is_none_or(|port| port == place.port())
        };
        let is_public =
            !CLOSED.iter().flat_map(|range| range.parse()).any(|range: Ipv4Net| range.contains(address));
        Ok(!self.range.contains(address)
            && (self.allow.iter().any(opens) || is_public && !own_addresses()?.any(|own| own == *address)))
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

/// The host's addresses.
pub(super) fn own_addresses() -> io::Result<impl Iterator<Item = Ipv4Addr>> {
    Ok(nix::ifaddrs::getifaddrs()?.filter_map(|found| Some(found.address?.as_sockaddr_in()?.ip())))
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
