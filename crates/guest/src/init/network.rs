//! The guest's network interfaces. A root file system need have no tools for them.

use std::{
    net::{Ipv4Addr, UdpSocket},
    os::fd::AsRawFd,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use libc::{__c_anonymous_ifr_ifru as Value, SIOCADDRT, SIOCSIFADDR, SIOCSIFFLAGS, SIOCSIFNETMASK};
use nix::sys::socket::{SockaddrIn, SockaddrLike};
use torpor_common::{arch::IS_ARM, files};
use torpor_protocol::{GATEWAY, GUEST, NETMASK};

const DEVICE: &str = "eth0";
const RESOLVER_FILE: &str = "/etc/resolv.conf";

pub fn raise(interface: &str) -> anyhow::Result<()> {
    set(interface, SIOCSIFFLAGS, Value { ifru_flags: libc::IFF_UP.try_into()? })
}

/// Waits for the device, which may be on its way by hot plug, and routes everything through it.
pub fn connect() -> anyhow::Result<()> {
    // There a guest boots without ACPI, so nothing tells it of a new device.
    if IS_ARM {
        fs_err::write("/sys/bus/pci/rescan", "1")?;
    }
    let start = Instant::now();
    while nix::net::if_::if_nametoindex(DEVICE).is_err() {
        ensure!(
            start.elapsed().as_secs() < 20,
            "no network device appeared; the kernel needs virtio_net, and ACPI PCI hot plug unless the template \
             was built with a network"
        );
        std::thread::sleep(Duration::from_millis(1));
    }
    // Images leave a link here, or the file of the machine that built them.
    files::remove(Path::new(RESOLVER_FILE))?;
    fs_err::write(RESOLVER_FILE, format!("nameserver {GATEWAY}\n"))?;
    set(DEVICE, SIOCSIFADDR, Value { ifru_addr: raw(GUEST) })?;
    set(DEVICE, SIOCSIFNETMASK, Value { ifru_netmask: raw(NETMASK) })?;
    raise(DEVICE)?;
    let route = libc::rtentry {
        rt_dst: raw(Ipv4Addr::UNSPECIFIED),
        rt_genmask: raw(Ipv4Addr::UNSPECIFIED),
        rt_gateway: raw(GATEWAY),
        rt_flags: libc::RTF_UP | libc::RTF_GATEWAY,
        // SAFETY: the rest are numbers, and a pointer that may be null.
        ..unsafe { std::mem::zeroed() }
    };
    // SAFETY: this request reads an `rtentry`.
    unsafe { control(SIOCADDRT, &route) }.context("cannot add the default route")
}

fn set(interface: &str, request: libc::c_ulong, value: Value) -> anyhow::Result<()> {
    let mut name = [0; libc::IFNAMSIZ];
    name.iter_mut().zip(interface.bytes()).for_each(|(to, byte)| *to = libc::c_char::from_ne_bytes([byte]));
    // SAFETY: each request that this is given reads an `ifreq`.
    unsafe { control(request, &libc::ifreq { ifr_name: name, ifr_ifru: value }) }
        .with_context(|| format!("cannot set up {interface}"))
}

/// # Safety
///
/// `request` must read a `T`, and write nothing.
unsafe fn control<T>(request: libc::c_ulong, argument: &T) -> anyhow::Result<()> {
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    // SAFETY: the caller's promise.
    nix::errno::Errno::result(unsafe { libc::ioctl(socket.as_raw_fd(), request as _, argument) })?;
    Ok(())
}

fn raw(address: Ipv4Addr) -> libc::sockaddr {
    let address = SockaddrIn::from(std::net::SocketAddrV4::new(address, 0));
    // SAFETY: an IPv4 address is exactly as long as a `sockaddr`.
    unsafe { *address.as_ptr() }
}
