//! The nftables rules. Each set replaces its predecessor in one transaction.

use std::net::Ipv4Addr;

use torpor_protocol::{GATEWAY, GUEST};

use super::{
    DOWNLINK, Settings, TAP, UPLINK,
    settings::{Allowed, CLOSED},
};

/// Guests take every link for 1500 bytes, and clouds and VPNs have smaller ones.
const CLAMP: &str = "tcp flags syn / syn,rst tcp option maxseg size set rt mtu";
const PORT: &str = "meta l4proto { tcp, udp } th dport";

/// For a sandbox's namespace. They hold its VMM as they hold its guest.
///
/// The host's addresses are closed here too, since reloading the host's firewall can drop torpor's table.
pub fn for_sandbox(settings: &Settings, resolver: Option<Ipv4Addr>, host: &[Ipv4Addr]) -> String {
    let closed = CLOSED.iter().map(ToString::to_string).chain(host.iter().map(ToString::to_string));
    let closed =
        closed.map(|addresses| format!("ip daddr {addresses} reject with icmp type admin-prohibited\n"));
    let (allowed, closed, range) =
        (accept(&settings.allow), closed.collect::<String>(), settings.range.trunc());
    let dns = resolver.map(|resolver| format!("ip daddr {GATEWAY} {PORT} 53 dnat to {resolver}"));
    let dns = dns.unwrap_or_default();
    format!(
        "flush ruleset
        table ip torpor {{
            chain leaving {{
                ct state invalid drop
                ct status dnat accept
                ip daddr {range} reject with icmp type admin-prohibited
                {allowed}
                {closed}
                accept
            }}
            chain forward {{
                type filter hook forward priority filter; policy drop;
                iifname {TAP:?} ip saddr {GUEST} jump leaving
                ct state established,related accept
            }}
            chain output {{ type filter hook output priority filter; oifname {UPLINK:?} jump leaving; }}
            chain guest_dns {{ type nat hook prerouting priority -100; {dns}
            }}
            chain own_dns {{ type nat hook output priority -100; {dns}
            }}
            chain source {{ type nat hook postrouting priority 100; oifname {UPLINK:?} masquerade; }}
        }}"
    )
}

/// For the host. They touch only packets to or from a sandbox.
pub fn for_host(settings: &Settings, resolver: Option<Ipv4Addr>) -> String {
    let dns = resolver.map(|resolver| Allowed { addresses: resolver.into(), port: Some(53) });
    let (allowed, links) = (accept(settings.allow.iter().chain(&dns)), format!("{DOWNLINK}*"));
    format!(
        "add table inet torpor
        delete table inet torpor
        table inet torpor {{
            chain input {{
                type filter hook input priority filter;
                iifname != {links:?} accept
                {allowed}
                reject with icmpx type admin-prohibited
            }}
            chain forward {{
                type filter hook forward priority filter;
                iifname {links:?} {CLAMP}
                oifname != {links:?} accept
                {CLAMP}
                ct state established,related accept
                drop
            }}
            chain source {{ type nat hook postrouting priority 100; iifname {links:?} masquerade; }}
        }}"
    )
}

fn accept<'a>(allowed: impl IntoIterator<Item = &'a Allowed>) -> String {
    let rules = allowed.into_iter().map(|Allowed { addresses, port }| {
        let port = port.map(|port| format!("{PORT} {port}")).unwrap_or_default();
        format!("ip daddr {addresses} {port} accept\n")
    });
    rules.collect()
}
