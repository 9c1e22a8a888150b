//! Guest networking: outbound IPv4 with NAT and DNS.
//!
//! ```text
//!  guest            the sandbox's namespace                  host
//!  eth0 ─────────── guest   filter, DNS, NAT   uplink ────── torpor-N   filter, NAT ──▶
//!  GUEST            GATEWAY                    two addresses of `network.range`
//! ```
//!
//! Clones share their address and MAC, so each has a namespace of its own. It has no name: it lasts
//! while the daemon or the VMM holds it, and the kernel then removes its devices. So no crash can
//! leak one, and since the daemon holds it through a pause, a resume has only to enter it.

mod firewall;
mod links;
mod namespace;
mod rules;
mod settings;
mod tools;
mod tripwire;

use clap::ValueEnum;
pub use namespace::Namespace;
use serde::{Deserialize, Serialize};
pub use settings::Settings;
pub use tripwire::Tripwire;
use utoipa::ToSchema;

// Snapshots hold all of these, so they never change.
pub const TAP: &str = "guest";
pub const GUEST_MAC: &str = "02:00:00:00:00:02";
const GATEWAY_MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];

const UPLINK: &str = "uplink";
/// Starts the name of each uplink's other end.
const DOWNLINK: &str = "torpor-";
const DOWNLINK_MAC: [u8; 6] = [2, 0, 0, 0, 0, 3];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema, ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Network {
    /// Loopback only
    #[default]
    None,
    /// Public IPv4 addresses, DNS, and whatever the daemon's `network.allow` lists
    Outbound,
}

/// Tries all that a guest's network takes, in namespaces that are thrown away.
pub fn rehearse(settings: &Settings) -> anyhow::Result<()> {
    tools::in_new_namespace(|| Namespace::create(Network::Outbound, 0, settings).map(drop)).map(drop)
}
