//! Connecting to a confined VMM's vsock socket, which cube-hypervisor opens only to its own user.

use std::{
    io,
    os::{fd::AsRawFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
};

use nix::{
    sys::socket::{self, AddressFamily, SockFlag, SockType, UnixAddr},
    unistd::{geteuid, setfsuid},
};
use tokio::net::UnixStream;
use torpor_common::on_own_thread;
use torpor_system::blocking;

pub async fn connect_as_owner(socket: PathBuf) -> io::Result<UnixStream> {
    let owner = std::fs::symlink_metadata(&socket)?.uid();
    if owner == geteuid().as_raw() {
        return UnixStream::connect(socket).await;
    }
    UnixStream::from_std(blocking(move || on_own_thread(|| connect_as(owner, &socket))).await??)
}

/// A peer is known by its effective id. The real and saved ones stay, so the VMM cannot signal this
/// thread, and the one for files is put back.
fn connect_as(user: u32, path: &Path) -> io::Result<std::os::unix::net::UnixStream> {
    let flags = SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC;
    let (stream, daemon) = (socket::socket(AddressFamily::Unix, SockType::Stream, flags, None)?, geteuid());
    // SAFETY: no memory is passed. The C library's call would change every thread.
    nix::errno::Errno::result(unsafe { libc::syscall(libc::SYS_setresuid, u32::MAX, user, u32::MAX) })?;
    setfsuid(daemon);
    socket::connect(stream.as_raw_fd(), &UnixAddr::new(path)?)?;
    Ok(stream.into())
}
