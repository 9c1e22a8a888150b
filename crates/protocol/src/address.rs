//! Where the host and a guest find each other. Snapshots hold these values, so they never change.

use std::net::Ipv4Addr;

/// Where a guest's agent listens.
pub const VSOCK_PORT: u32 = 1024;

// RFC 7335 reserves these addresses for use inside a host.
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 1);
pub const GUEST: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 2);
pub const NETMASK: Ipv4Addr = Ipv4Addr::new(255, 255, 255, 252);
