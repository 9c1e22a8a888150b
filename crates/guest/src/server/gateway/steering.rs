//! Bringing every TCP connection to the outside to the agent's listener, with no network device and no firewall.
//!
//! Two routes make all IPv4 addresses local, and give their packets a source address that nothing else uses. A BPF
//! program then hands each connection from that address to the listener, whatever its port. So the guest's own servers
//! can still use every port. It needs Linux 5.9.

use std::{
    io,
    net::Ipv4Addr,
    os::fd::{AsRawFd, RawFd},
};

use anyhow::Context;
use nix::{errno::Errno, net::if_::if_nametoindex};
use rtnetlink::{
    RouteMessageBuilder,
    packet_route::route::{RouteScope, RouteType},
};
use tokio::net::TcpListener;

use super::names;

const SOURCE: Ipv4Addr = Ipv4Addr::new(127, 0, 2, 1);

// From the kernel's linux/bpf.h.
const MAP_CREATE: u32 = 0;
const MAP_UPDATE_ELEM: u32 = 2;
const PROG_LOAD: u32 = 5;
const LINK_CREATE: u32 = 28;
const MAP_TYPE_SOCKMAP: u32 = 15;
const PROG_TYPE_SK_LOOKUP: u32 = 30;
const ATTACH_SK_LOOKUP: u32 = 36;

/// It lasts until the guest ends, so the descriptors that hold it are never closed.
pub async fn steer(listener: &TcpListener) -> anyhow::Result<()> {
    socket2::SockRef::from(listener).set_ip_transparent_v4(true)?;
    attach_program(listener.as_raw_fd()).context("the kernel cannot run a BPF program for socket lookups")?;
    let (connection, kernel, _) = rtnetlink::new_connection()?;
    tokio::spawn(connection);
    // Two halves win over the default route of a network device that the guest had before.
    for half in [Ipv4Addr::UNSPECIFIED, Ipv4Addr::new(128, 0, 0, 0)] {
        let route = RouteMessageBuilder::<Ipv4Addr>::new()
            .destination_prefix(half, 1)
            .kind(RouteType::Local)
            .scope(RouteScope::Host)
            .output_interface(if_nametoindex("lo")?)
            .pref_source(SOURCE)
            .priority(1);
        kernel.route().add(route.build()).replace().execute().await.context("cannot add a route")?;
    }
    Ok(())
}

/// Makes a `connect` to the `new` ranges fail, in place of the `old` ones. Each route is at least as narrow as a half,
/// and comes before it.
pub async fn close(old: &[(Ipv4Addr, u8)], new: &[(Ipv4Addr, u8)]) -> anyhow::Result<()> {
    let route = |&(address, length): &(Ipv4Addr, u8)| {
        RouteMessageBuilder::<Ipv4Addr>::new()
            .destination_prefix(address, length)
            .kind(RouteType::Prohibit)
            .build()
    };
    let (connection, kernel, _) = rtnetlink::new_connection()?;
    tokio::spawn(connection);
    for range in old.iter().filter(|range| !new.contains(range)) {
        // The guest's user may have removed it.
        let _ = kernel.route().del(route(range)).execute().await;
    }
    for range in new.iter().filter(|range| !old.contains(range)) {
        kernel.route().add(route(range)).replace().execute().await?;
    }
    Ok(())
}

/// One instruction: its code, its destination and source registers, its offset and its constant.
fn op(code: u8, to: u8, from: u8, offset: i16, constant: i32) -> [u8; 8] {
    let ([a, b], [c, d, e, f]) = (offset.to_le_bytes(), constant.to_le_bytes());
    [code, from << 4 | to, a, b, c, d, e, f]
}

/// A container in the guest has a source address of its own, so a connection to a name's address is taken too.
fn program(map: RawFd) -> [[u8; 8]; 22] {
    let word = |address: Ipv4Addr| i32::from_ne_bytes(address.octets());
    [
        op(0xbf, 6, 1, 0, 0),                     // r6 = context
        op(0x61, 2, 6, 16, 0),                    // r2 = context.remote_ip4
        op(0x16, 2, 0, 3, word(SOURCE)),          // if r2 == SOURCE, skip to the lookup
        op(0x61, 2, 6, 40, 0),                    // r2 = context.local_ip4
        op(0x54, 2, 0, 0, word(names::MASK)),     // r2 &= MASK
        op(0x56, 2, 0, 14, word(names::NETWORK)), // if r2 != NETWORK, skip to the end
        op(0x62, 10, 0, -4, 0),                   // key = 0
        op(0xbf, 2, 10, 0, 0),                    // r2 = &key
        op(0x07, 2, 0, 0, -4),                    //
        op(0x18, 1, 1, 0, map),                   // r1 = map
        op(0, 0, 0, 0, 0),                        //
        op(0x85, 0, 0, 0, 1),                     // r0 = bpf_map_lookup_elem(r1, r2)
        op(0x15, 0, 0, 7, 0),                     // if r0 == 0, skip to the end
        op(0xbf, 7, 0, 0, 0),                     // r7 = the listener
        op(0xbf, 1, 6, 0, 0),                     // bpf_sk_assign(context, r7, 0), which fails for UDP
        op(0xbf, 2, 7, 0, 0),                     //
        op(0xb7, 3, 0, 0, 0),                     //
        op(0x85, 0, 0, 0, 124),                   //
        op(0xbf, 1, 7, 0, 0),                     // bpf_sk_release(r7)
        op(0x85, 0, 0, 0, 86),                    //
        op(0xb7, 0, 0, 0, 1),                     // return SK_PASS
        op(0x95, 0, 0, 0, 0),                     //
    ]
}

fn attach_program(listener: RawFd) -> anyhow::Result<()> {
    let pair = |first: u32, second: u32| u64::from(first) | u64::from(second) << 32;
    // SAFETY: these attributes hold no pointer.
    let map = unsafe { bpf(MAP_CREATE, &[pair(MAP_TYPE_SOCKMAP, 4), pair(8, 1)]) }?;
    let (key, socket) = (0u32, u64::try_from(listener)?);
    // SAFETY: the key and the value have the sizes that the map was made with.
    unsafe { bpf(MAP_UPDATE_ELEM, &[map.into(), &raw const key as u64, &raw const socket as u64]) }?;
    let (code, mut attributes) = (program(map.try_into()?), [0; 9]);
    attributes[0] = pair(PROG_TYPE_SK_LOOKUP, code.len().try_into()?);
    (attributes[1], attributes[2]) = (code.as_ptr() as u64, c"".as_ptr() as u64);
    attributes[8] = pair(0, ATTACH_SK_LOOKUP);
    // SAFETY: they point to that many instructions, and to a string for the licence.
    let program = unsafe { bpf(PROG_LOAD, &attributes) }?;
    let network = fs_err::File::open("/proc/self/ns/net")?;
    // SAFETY: these attributes hold no pointer.
    unsafe { bpf(LINK_CREATE, &[pair(program, network.as_raw_fd().try_into()?), ATTACH_SK_LOOKUP.into()]) }?;
    Ok(())
}

/// # Safety
///
/// `attributes` must be the start of the kernel's `union bpf_attr` for that command, with valid pointers.
unsafe fn bpf(command: u32, attributes: &[u64]) -> io::Result<u32> {
    // SAFETY: the caller's promise.
    let outcome =
        unsafe { libc::syscall(libc::SYS_bpf, command, attributes.as_ptr(), size_of_val(attributes)) };
    Errno::result(outcome)?.try_into().map_err(io::Error::other)
}
