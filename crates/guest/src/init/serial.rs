//! Serving the host over a virtio serial port.

use std::{
    io::{self, Read, Write},
    path::PathBuf,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use anyhow::ensure;
use fs_err::{self as fs, os::unix::fs::OpenOptionsExt};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use tokio::{
    io::{AsyncRead, AsyncWrite, Interest, ReadBuf, unix::AsyncFd},
    time::Sleep,
};
use torpor_protocol::mux::Mux;

use crate::server::Server;

/// The port says that the host has gone for a moment at every restore.
const ABSENCE: Duration = Duration::from_secs(1);
/// Puts a timer off until it is set again.
const A_YEAR: Duration = Duration::from_secs(366 * 24 * 3600);

/// Whether the VMM has given the guest a serial line in place of a vsock.
pub fn is_wanted() -> io::Result<bool> {
    Ok(fs::read_to_string("/proc/cmdline")?
        .split_whitespace()
        .any(|word| word == torpor_protocol::mux::KERNEL_WORD))
}

pub async fn serve(server: Arc<Server>) -> anyhow::Result<()> {
    let file = fs::File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(find()?)?;
    loop {
        let mux = Mux::guest();
        let accept = async {
            loop {
                tokio::spawn(server.clone().serve(mux.accept().await));
            }
        };
        tokio::select! {
            () = accept => {}
            // Out of memory, which passes. PID 1 must not exit.
            _ = mux.carry(Port::watch(&file, &mux)?) => tokio::time::sleep(Duration::from_millis(10)).await,
        }
    }
}

/// The driver learns of its ports some time after it is loaded.
fn find() -> anyhow::Result<PathBuf> {
    let start = Instant::now();
    loop {
        let mut devices = fs::read_dir("/dev")?.flatten();
        if let Some(port) = devices.find(|device| device.file_name().to_string_lossy().starts_with("vport")) {
            return Ok(port.path());
        }
        ensure!(start.elapsed().as_secs() < 20, "no serial port appeared; the kernel needs virtio_console");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// A port hangs up while the host is away, and tokio would take that to be for ever. So tokio
/// watches an epoll that watches the port. One task must do both the reading and the writing.
struct Port<'a> {
    file: &'a fs::File,
    mux: &'a Mux,
    edges: AsyncFd<std::os::fd::OwnedFd>,
    epoll: Epoll,
    absence: Option<Pin<Box<Sleep>>>,
}

impl<'a> Port<'a> {
    fn watch(file: &'a fs::File, mux: &'a Mux) -> io::Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        epoll.add(
            file,
            EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLOUT | EpollFlags::EPOLLET, 0),
        )?;
        // SAFETY: an `OwnedFd` is one open descriptor for as long as it lives.
        let edges = unsafe { AsyncFd::register_with_interest(epoll.0.try_clone()?, Interest::READABLE) }?;
        Ok(Self { file, mux, edges, epoll, absence: None })
    }

    /// Has the task polled again once anything happens on the port.
    fn wait<T>(&self, context: &mut Context<'_>) -> Poll<io::Result<T>> {
        if let Poll::Ready(mut ready) = self.edges.poll_read_ready(context)? {
            ready.clear_ready();
            self.epoll.wait(&mut [EpollEvent::empty()], EpollTimeout::ZERO)?;
            context.waker().wake_by_ref();
        }
        Poll::Pending
    }
}

impl AsyncRead for Port<'_> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let read = self.file.file().read(buffer.initialize_unfilled());
        if matches!(read, Ok(0)) {
            let mux = self.mux;
            let absence = self.absence.get_or_insert_with(|| Box::pin(tokio::time::sleep(ABSENCE)));
            if absence.as_mut().poll(context).is_ready() {
                // As when a vsock's connections break. The carrier holds the lock now.
                let mux = mux.clone();
                tokio::spawn(async move { mux.hang_up() });
                absence.as_mut().reset(tokio::time::Instant::now() + A_YEAR);
            }
            return self.wait(context);
        }
        self.absence = None;
        match read {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => self.wait(context),
            read => Poll::Ready(read.map(|count| buffer.advance(count))),
        }
    }
}

impl AsyncWrite for Port<'_> {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        // The driver allocates each write in one piece, which a guest that is short of memory may not have.
        match self.file.file().write(&bytes[..bytes.len().min(16 << 10)]) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => self.wait(context),
            written => Poll::Ready(written),
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
