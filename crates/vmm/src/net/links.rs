//! Devices, addresses and routes in the calling thread's namespace, which must not be running a runtime.

use std::{net::Ipv4Addr, os::fd::AsRawFd};

use anyhow::Context;
use fs_err as fs;
use nix::{errno::Errno, net::if_::if_nametoindex};
use rtnetlink::{Handle, LinkUnspec, LinkVeth, RouteMessageBuilder, packet_route::address::AddressAttribute};

/// Makes a tap that members of `group` can open, and that lasts as long as its namespace.
pub fn add_tap(name: &str, group: u32, mac: [u8; 6]) -> anyhow::Result<()> {
    let tun = fs::File::options().read(true).write(true).open("/dev/net/tun")?;
    // SAFETY: zero is a value of every field.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request
        .ifr_name
        .iter_mut()
        .zip(name.bytes())
        .for_each(|(to, byte)| *to = libc::c_char::from_ne_bytes([byte]));
    request.ifr_ifru.ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR).try_into()?;
    // SAFETY: the descriptor is open, and `request` outlives the one call that takes memory.
    unsafe {
        Errno::result(libc::ioctl(tun.as_raw_fd(), libc::TUNSETIFF, &raw mut request))
            .and_then(|_| Errno::result(libc::ioctl(tun.as_raw_fd(), libc::TUNSETGROUP, u64::from(group))))
            .and_then(|_| Errno::result(libc::ioctl(tun.as_raw_fd(), libc::TUNSETPERSIST, 1u64)))
    }
    .context("cannot make a tap")?;
    ask(async |kernel| {
        kernel.link().set(LinkUnspec::new_with_name(name).address(mac.into()).build()).execute().await
    })
    .context("cannot set the tap's address")
}

/// Makes a pair of devices: `near` here, and `far` in `namespace`.
pub fn add_pair(near: &str, far: &str, namespace: &fs::File) -> anyhow::Result<()> {
    // udev would replace a random address, after `near` had learnt it.
    let pair = LinkVeth::new(far, near)
        .address(super::DOWNLINK_MAC.into())
        .setns_by_fd(namespace.as_raw_fd())
        .build();
    ask(async |kernel| kernel.link().add(pair).execute().await)
        .with_context(|| format!("cannot make the link {far}"))
}

/// Brings a device up, with an address and its prefix length if it needs one.
pub fn raise(name: &str, address: Option<(Ipv4Addr, u8)>) -> anyhow::Result<()> {
    let index = if_nametoindex(name).with_context(|| format!("cannot find {name}"))?;
    ask(async |kernel| {
        if let Some((address, prefix)) = address {
            let mut request = kernel.address().add(index, address.into(), prefix);
            // In a /31 it would be the other end's address.
            request.message_mut().attributes.retain(|part| !matches!(part, AddressAttribute::Broadcast(_)));
            request.execute().await?;
        }
        kernel.link().set(LinkUnspec::new_with_index(index).up().build()).execute().await
    })
    .with_context(|| format!("cannot bring {name} up"))
}

/// Removes a device, if it exists.
pub fn remove(name: &str) -> anyhow::Result<()> {
    match if_nametoindex(name) {
        Err(Errno::ENODEV) => Ok(()),
        index => {
            let index = index?;
            ask(async |kernel| kernel.link().del(index).execute().await)
                .with_context(|| format!("cannot remove {name}"))
        }
    }
}

pub fn add_default_route(via: Ipv4Addr) -> anyhow::Result<()> {
    let route = RouteMessageBuilder::<Ipv4Addr>::new().gateway(via).build();
    ask(async |kernel| kernel.route().add(route).execute().await).context("cannot add a route")
}

/// A netlink socket belongs to the namespace that it was made in, so each request has its own.
fn ask(request: impl AsyncFnOnce(Handle) -> Result<(), rtnetlink::Error>) -> anyhow::Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_io().build()?.block_on(async {
        let (connection, kernel, _) = rtnetlink::new_connection()?;
        tokio::spawn(connection);
        Ok(request(kernel).await?)
    })
}
