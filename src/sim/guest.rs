//! What runs inside the stand-in's VM: the guest agent on vsock, and the probe on the serial port.
//!
//! Both run on one thread, which is parked while the VM is paused.

use std::{
    io,
    os::unix::net::UnixListener,
    path::{Path, PathBuf},
    sync::{Arc, mpsc},
};

use anyhow::Context;
use nix::sys::signal::{SIGCONT, SIGKILL, SIGSTOP};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::UnixStream,
    sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel},
};
use torpor_guest::server::{Platform, Server};
use torpor_protocol::{Env, Hello};

use super::{
    ram::{PAGE, Ram},
    session::Session,
};

/// Holds the writable disk's files while the VM exists. The disk image is a tar archive of it.
pub const FILES: &str = "sim-disk";
/// A length byte and the text.
const NONCE: std::ops::Range<usize> = PAGE..PAGE + 256;
/// Each command dirties a run of pages somewhere in here, as a real one would.
const SCRIBBLE_PAGES: std::ops::Range<usize> = 16..2048;

/// The thread sends once it is parked, and again only when it is let go.
type Parking = mpsc::SyncSender<()>;

pub struct Guest {
    orders: UnboundedSender<Parking>,
    parked: Option<mpsc::Receiver<()>>,
    session: Arc<Session>,
    sockets: Vec<PathBuf>,
}

impl Guest {
    /// Starts frozen.
    pub fn start(ram: Arc<Ram>, vsock: Option<&Path>, serial: Option<&Path>) -> anyhow::Result<Self> {
        let listen = |path: Option<&Path>| {
            let listener = path.map(UnixListener::bind).transpose()?;
            listener.iter().try_for_each(|listener| listener.set_nonblocking(true)).map(|()| listener)
        };
        let agent = listen(vsock).context("Error binding to the host-side Unix socket")?;
        let probe = listen(serial).context("Error creating console devices")?;
        let session = Arc::new(Session::default());
        let machine = Machine { ram: ram.clone(), session: session.clone() };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (orders, mut inbox) = unbounded_channel();
        std::thread::Builder::new().name("vcpu0".into()).spawn(move || {
            runtime.block_on(async {
                inbox.recv().await.into_iter().for_each(park);
                let server = Server::start(machine)?;
                tokio::select! {
                    stopped = accept(agent, |stream| connect(server.clone(), stream)) => stopped,
                    stopped = accept(probe, |stream| serve_probe(ram.clone(), stream)) => stopped,
                    () = obey(inbox) => Ok(()),
                }
            })
        })?;
        let sockets = vsock.into_iter().chain(serial).map(Path::to_owned).collect();
        let mut guest = Self { orders, parked: None, session, sockets };
        guest.freeze();
        Ok(guest)
    }

    pub fn is_frozen(&self) -> bool {
        self.parked.is_some()
    }

    pub fn freeze(&mut self) {
        let (parking, parked) = mpsc::sync_channel(0);
        let _ = self.orders.send(parking);
        let _ = parked.recv();
        self.parked = Some(parked);
        self.session.signal(SIGSTOP);
    }

    pub fn thaw(&mut self) {
        self.session.signal(SIGCONT);
        self.parked = None;
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        self.session.signal(SIGKILL);
        self.sockets.iter().for_each(|socket| drop(std::fs::remove_file(socket)));
    }
}

fn park(parking: Parking) {
    while parking.send(()).is_ok() {}
}

async fn obey(mut inbox: UnboundedReceiver<Parking>) {
    while inbox.recv().await.map(park).is_some() {}
}

async fn accept<F>(listener: Option<UnixListener>, serve: impl Fn(UnixStream) -> F) -> io::Result<()>
where
    F: Future<Output = io::Result<()>> + Send + 'static,
{
    let Some(listener) = listener else { return std::future::pending().await };
    let listener = tokio::net::UnixListener::from_std(listener)?;
    loop {
        tokio::spawn(serve(listener.accept().await?.0));
    }
}

/// The VMM's half of a vsock connection. One to a port where nothing listens is just closed.
async fn connect(server: Arc<Server>, stream: UnixStream) -> io::Result<()> {
    let (mut stream, mut line) = (BufReader::new(stream), String::new());
    stream.read_line(&mut line).await?;
    if line.trim().eq_ignore_ascii_case(&format!("CONNECT {}", torpor_protocol::VSOCK_PORT)) {
        stream.write_all(b"OK 1073741824\n").await?;
        server.serve(stream).await;
    }
    Ok(())
}

/// The language of `scripts/probe/probe.c`.
async fn serve_probe(ram: Arc<Ram>, stream: UnixStream) -> io::Result<()> {
    const ODD: u64 = 0x2545_f491_4f6c_dd1d;
    let mut lines = BufReader::new(stream).lines();
    while let Some(line) = lines.next_line().await? {
        let argument =
            |at| line.split(' ').nth(at).and_then(|hex| u64::from_str_radix(hex, 16).ok()).unwrap_or(0);
        let bytes = |pages| torpor_common::in_memory(pages).saturating_mul(PAGE);
        let range = bytes(argument(1))..bytes(argument(1).saturating_add(argument(2)));
        let answer = if line.starts_with('w') {
            let (seed, first) = (argument(3), range.start as u64 / 8);
            ram.write(range, |bytes| {
                for (word, index) in bytes.as_chunks_mut().0.iter_mut().zip(first..) {
                    *word = seed.wrapping_mul(index.wrapping_mul(ODD) | 1).to_le_bytes();
                }
                0
            })
        } else {
            let mix = |sum: u64, word: &[u8; 8]| {
                (sum.rotate_left(23) ^ u64::from_le_bytes(*word)).wrapping_mul(ODD).wrapping_add(1)
            };
            ram.read().get(range).map(|bytes| bytes.as_chunks().0.iter().fold(0, mix))
        };
        let answer = answer.ok_or(io::ErrorKind::InvalidInput)?;
        lines.get_mut().write_all(format!("{answer:x}\n").as_bytes()).await?;
    }
    Ok(())
}

struct Machine {
    ram: Arc<Ram>,
    session: Arc<Session>,
}

impl Platform for Machine {
    fn greet(&self, hello: Hello) -> io::Result<Option<String>> {
        let len = u8::try_from(hello.nonce.len()).map_err(io::Error::other)?;
        let old = self.ram.write(NONCE, |slot| {
            let old = String::from_utf8_lossy(&slot[1..][..slot[0].into()]).into_owned();
            slot[0] = len;
            slot[1..][..len.into()].copy_from_slice(hello.nonce.as_bytes());
            old
        });
        Ok(old.filter(|old| !old.is_empty()))
    }

    fn home(&self) -> Option<PathBuf> {
        std::path::absolute(FILES).ok()
    }

    fn before_command(&self) -> io::Result<Env> {
        self.session.guard()?;
        let [high, low, fill] = torpor_common::random();
        let page = SCRIBBLE_PAGES.start + usize::from(u16::from_be_bytes([high, low])) % SCRIBBLE_PAGES.len();
        self.ram.write(page * PAGE..(page + 16) * PAGE, |bytes| bytes.fill(fill));
        Ok(Env::new())
    }
}
