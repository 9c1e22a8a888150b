//! Noticing that a packet has come for a guest that has no VMM.

use std::{
    io,
    os::fd::{AsRawFd, OwnedFd},
};

use nix::sys::socket::{AddressFamily, LinkAddr, SockFlag, SockProtocol, SockType, recvfrom, socket};
use tokio::io::{Interest, unix::AsyncFd};

/// It sees every IPv4 packet that arrives in a sandbox's namespace. The host forwards only those of connections that
/// the guest has made.
#[derive(Debug)]
pub struct Tripwire(Option<AsyncFd<OwnedFd>>);

/// Call it in the namespace.
pub(super) fn open() -> nix::Result<OwnedFd> {
    socket(
        AddressFamily::Packet,
        SockType::Datagram,
        SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC,
        SockProtocol::EthIp,
    )
}

impl Tripwire {
    pub(super) fn new(socket: OwnedFd) -> io::Result<Self> {
        // SAFETY: an `OwnedFd` is one open descriptor for as long as it lives.
        Ok(Self(Some(unsafe { AsyncFd::register_with_interest(socket, Interest::READABLE) }?)))
    }

    /// Completes once a packet has come since this was made, or since it last completed.
    pub async fn tripped(&self) {
        let Some(socket) = &self.0 else { return };
        // The host may send broadcasts of its own to the link.
        while socket
            .async_io(Interest::READABLE, is_for_the_guest)
            .await
            .is_ok_and(|is_for_the_guest| !is_for_the_guest)
        {}
    }

    /// The same, without waiting.
    pub fn has_tripped(&self) -> bool {
        self.0
            .iter()
            .any(|socket| std::iter::from_fn(|| is_for_the_guest(socket.get_ref()).ok()).any(|is| is))
    }
}

fn is_for_the_guest(socket: &OwnedFd) -> io::Result<bool> {
    let (_, link) = recvfrom::<LinkAddr>(socket.as_raw_fd(), &mut [0])?;
    Ok(link.is_some_and(|link| link.pkttype() == libc::PACKET_HOST))
}

impl Drop for Tripwire {
    fn drop(&mut self) {
        // To close a packet socket takes an RCU grace period, which is longer than a whole resume.
        let socket = self.0.take().map(AsyncFd::into_inner);
        tokio::task::spawn_blocking(|| drop(socket));
    }
}
