//! Other processes' sockets: what they are for, and whether their peers are still there after a pause.
//!
//! A socket is borrowed only for a moment, since its owner could not close it meanwhile.

use std::{collections::HashMap, net::SocketAddr, os::fd::AsRawFd, time::Duration};

use procfs::process::{FDInfo, FDTarget, all_processes};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use socket2::{Socket, TcpKeepalive};
use tokio::time::{Instant, sleep};

/// The kernel's `TCP_SYN_SENT`.
const CONNECTING: u8 = 2;
/// A peer that leaves this many probes unanswered, at this interval, is given up on.
const PROBES: (u32, Duration) = (10, Duration::from_secs(1));
/// Between looks at the answers. It also leaves time for packets that the host has held to be delivered.
const LOOK: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Use {
    Listens,
    /// A TCP connection to the outside.
    Connected,
    /// One that is being made, or has sent what its peer has not acknowledged. The kernel will send that again.
    Sends,
    /// One on which a model has been called, and has not finished its reply.
    Calls,
}

/// The uses of the sockets whose connections the gateway carries, by their own addresses.
pub type Carried = HashMap<SocketAddr, Use>;

/// Gives nothing for a descriptor that is none of those.
pub fn use_of(pid: i32, open: &FDInfo, carried: &Carried) -> Option<Use> {
    let socket = borrow(pid, open)?;
    if socket.is_listener().ok()? {
        return Some(Use::Listens);
    }
    let own = socket.local_addr().ok()?.as_socket()?;
    if let Some(purpose) = carried.get(&(own.ip().to_canonical(), own.port()).into()) {
        return Some(*purpose);
    }
    outside(&socket).map(|info| match info.tcpi_state == CONNECTING || info.tcpi_unacked > 0 {
        true => Use::Sends,
        false => Use::Connected,
    })
}

/// Has each connection to the outside send keep-alive probes, until its peer has answered or it has been given up on.
/// A peer that has forgotten it answers with a reset. Each socket then gets its own settings back.
pub async fn probe_peers() {
    let probing = TcpKeepalive::new().with_time(PROBES.1).with_interval(PROBES.1).with_retries(PROBES.0);
    let (start, mut probed) = (Instant::now(), Vec::new());
    for process in all_processes().into_iter().flatten().flatten() {
        for open in process.fd().into_iter().flatten().flatten() {
            let is_new = probed.iter().all(|(_, other, _): &(_, FDInfo, _)| other.target != open.target);
            if let Some(socket) =
                borrow(process.pid, &open).filter(|socket| is_new && outside(socket).is_some())
                && let Ok(own) = settings(&socket)
                && socket.set_tcp_keepalive(&probing).is_ok()
            {
                probed.push((process.pid, open, own));
            }
        }
    }
    while !probed.is_empty() {
        sleep(LOOK).await;
        probed.retain(|(pid, open, (is_on, own))| {
            let Some(socket) = borrow(*pid, open) else { return false };
            let is_unheard =
                |info: libc::tcp_info| u128::from(info.tcpi_last_ack_recv) > start.elapsed().as_millis();
            let waits =
                outside(&socket).is_some_and(is_unheard) && start.elapsed() < PROBES.1 * (PROBES.0 + 3);
            if !waits {
                let _ = socket.set_tcp_keepalive(own).and_then(|()| socket.set_keepalive(*is_on));
            }
            waits
        });
    }
}

fn settings(socket: &Socket) -> std::io::Result<(bool, TcpKeepalive)> {
    let times = TcpKeepalive::new()
        .with_time(socket.tcp_keepalive_time()?)
        .with_interval(socket.tcp_keepalive_interval()?);
    Ok((socket.keepalive()?, times.with_retries(socket.tcp_keepalive_retries()?)))
}

/// Gives nothing if it is no socket, or if the descriptor stands for something else by now.
fn borrow(pid: i32, open: &FDInfo) -> Option<Socket> {
    let FDTarget::Socket(inode) = open.target else { return None };
    let owner = pidfd_open(Pid::from_raw(pid)?, PidfdFlags::empty()).ok()?;
    let socket = pidfd_getfd(owner, open.fd, PidfdGetfdFlags::empty()).ok()?;
    (nix::sys::stat::fstat(&socket).ok()?.st_ino == inode).then(|| socket.into())
}

/// The state of a TCP socket that has a peer beyond the loopback, or is calling one.
fn outside(socket: &Socket) -> Option<libc::tcp_info> {
    let own = socket.local_addr().ok()?.as_socket()?.ip().to_canonical();
    // SAFETY: zero is a value of every field.
    let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
    let mut length = size_of_val(&info).try_into().ok()?;
    // SAFETY: the descriptor is open, and the kernel writes no more than `length`.
    let outcome = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::IPPROTO_TCP,
            libc::TCP_INFO,
            (&raw mut info).cast(),
            &raw mut length,
        )
    };
    let has_peer = info.tcpi_state == CONNECTING || socket.peer_addr().is_ok();
    (outcome == 0 && has_peer && !own.is_loopback()).then_some(info)
}
