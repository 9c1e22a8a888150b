//! One sandbox's network namespace, and its link to the host's.

use std::{
    net::Ipv4Addr,
    os::fd::{AsFd, BorrowedFd},
    sync::Mutex,
};

use anyhow::Context;
use fs_err as fs;
use torpor_common::{lock, on_own_thread};
use torpor_protocol::{GATEWAY, NETMASK};
use torpor_system::fault;

use super::{
    DOWNLINK, GATEWAY_MAC, Network, Settings, TAP, Tripwire, UPLINK, firewall, links, rules,
    settings::own_addresses,
    tools::{in_new_namespace, inside, nft, this_namespace},
    tripwire,
};

const FORWARDING: &str = "/proc/sys/net/ipv4/ip_forward";

#[derive(Debug)]
pub struct Namespace(fs::File);

impl Namespace {
    /// With [`Network::None`] the tap leads nowhere. Members of `group` can open it.
    pub fn create(network: Network, group: u32, settings: &Settings) -> anyhow::Result<Self> {
        let namespace = Self(in_new_namespace(|| {
            fs::write(FORWARDING, "1")?;
            links::raise("lo", None)?;
            links::add_tap(TAP, group, GATEWAY_MAC)?;
            // While a guest is paused, the kernel holds its packets and asks for its address 20 times a second, for two
            // minutes. So the packet that wakes a guest reaches it at once, and its peer gets no error meanwhile.
            for (setting, value) in [("retrans_time_ms", "50"), ("mcast_solicit", "2400")] {
                fs::write(format!("/proc/sys/net/ipv4/neigh/{TAP}/{setting}"), value)?;
            }
            links::raise(TAP, Some((GATEWAY, ipnet::ipv4_mask_to_prefix(NETMASK)?)))
        })?);
        fault::step("network.made")?;
        if network == Network::Outbound {
            namespace.filter(settings)?;
            namespace.link(settings)?;
            fault::step("network.linked")?;
        }
        Ok(namespace)
    }

    /// The one that a VMM of an earlier daemon's is in.
    pub fn of(pid: i32) -> std::io::Result<Self> {
        fs::File::open(format!("/proc/{pid}/ns/net")).map(Self)
    }

    pub fn tripwire(&self) -> anyhow::Result<Tripwire> {
        Ok(Tripwire::new(inside(&self.0, || Ok(tripwire::open()?))?)?)
    }

    /// Removes its link to the host, if it has one.
    pub fn unplug(&self) -> anyhow::Result<()> {
        inside(&self.0, || links::remove(UPLINK))
    }

    /// Puts today's rules in force, in the namespace and on the host.
    pub fn filter(&self, settings: &Settings) -> anyhow::Result<()> {
        let host: Vec<_> = own_addresses()?.filter(|address| !settings.range.contains(address)).collect();
        let resolver = settings.resolver();
        inside(&self.0, || nft(&[], &rules::for_sandbox(settings, resolver, &host)).map(drop))?;
        nft(&[], &rules::for_host(settings, resolver))?;
        firewall::let_guests_pass()
            .context("the host's firewall drops forwarded packets, and cannot be opened")
    }

    fn link(&self, settings: &Settings) -> anyhow::Result<()> {
        if fs::read_to_string(FORWARDING)?.trim() == "0" {
            fs::write(FORWARDING, "1")?;
        }
        // Only the links that exist say which addresses are taken. Going round the range lets the
        // host forget a link's connections before its address is used again.
        static NEXT: Mutex<u32> = Mutex::new(0);
        let mut next = lock(&NEXT);
        let pairs = 1 << (31 - settings.range.prefix_len());
        let names = (*next..*next + pairs).map(|n| n % pairs).map(|n| (n, format!("{DOWNLINK}{n}")));
        let (number, name) = names
            .into_iter()
            .find(|(_, name)| nix::net::if_::if_nametoindex(name.as_str()).is_err())
            .context("every address in network.range is in use; kill some sandboxes, or widen it")?;
        *next = number + 1;
        let [outer, inner] =
            [0, 1].map(|end| Ipv4Addr::from(settings.range.network().to_bits() + 2 * number + end));
        let host = this_namespace()?;
        inside(&self.0, || {
            links::add_pair(UPLINK, &name, &host)?;
            links::raise(UPLINK, Some((inner, 31)))?;
            links::add_default_route(outer)
        })?;
        drop(next);
        on_own_thread(|| links::raise(&name, Some((outer, 31))))?
    }
}

impl AsFd for Namespace {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
