//! Accepting connections, within limits. Every listener of the daemon is served from here.

use std::{
    collections::HashMap,
    net::SocketAddr,
    os::fd::{AsRawFd, RawFd},
    pin::pin,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use axum::{
    Router,
    extract::{ConnectInfo, Request},
    middleware::Next,
    response::Response,
    serve::Listener,
};
use hyper::{
    body::Incoming,
    server::conn::http1,
    service::{Service, service_fn},
};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpStream, UnixStream},
    sync::Semaphore,
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use torpor_common::{in_memory, lock};
use torpor_system::{
    error::{Code, Coded},
    file_limit,
};

use super::{error::Reply, linger};

pub const MOST_CONNECTIONS: usize = 16_384;
/// For a connection's first head, and for any request's JSON.
pub const PROMPTLY: Duration = Duration::from_secs(10);
/// Longer than client libraries keep an idle connection, so that none is closed under a new request.
const IDLE: Duration = Duration::from_secs(3600);
/// Room for two of the longest paths, with every byte escaped.
const LARGEST_HEAD: usize = 32 << 10;
/// Of each direction of a connection. hyper itself refuses a head that does not fit.
const BUFFER: usize = 128 << 10;
/// Connections past the limit that may be waiting to be told so. Any more are just closed.
const MOST_REFUSALS: usize = 256;
const HANG_UP_CHECK: Duration = Duration::from_secs(2);

/// Who is on the other end of a connection, according to the kernel.
#[derive(Clone, Copy, Debug, Default)]
pub struct Caller {
    pub uid: Option<u32>,
    pub pid: Option<i32>,
    pub address: Option<SocketAddr>,
}

impl Caller {
    /// Whether it is root or the daemon's own user.
    pub fn is_operator(&self) -> bool {
        self.uid.is_some_and(|uid| uid == 0 || uid == nix::unistd::geteuid().as_raw())
    }
}

pub trait Connection: AsyncRead + AsyncWrite + AsRawFd + Unpin + Send + 'static {
    /// Readies a new connection.
    fn meet(&self) -> Caller;
}

impl Connection for UnixStream {
    fn meet(&self) -> Caller {
        let peer = self.peer_cred().ok();
        Caller { uid: peer.map(|peer| peer.uid()), pid: peer.and_then(|peer| peer.pid()), address: None }
    }
}

impl Connection for TcpStream {
    fn meet(&self) -> Caller {
        // A command's frames are small, and each would wait for the last one's delayed ACK.
        let _ = self.set_nodelay(true);
        Caller { address: self.peer_addr().ok(), ..Caller::default() }
    }
}

/// Serves until `stopping`, and the requests in flight have their replies. `app` needs [`screen`] as a layer.
pub async fn serve(
    mut listener: impl Listener<Io: Connection>,
    app: Router,
    most: usize,
    tls: Option<TlsAcceptor>,
    stopping: CancellationToken,
) {
    let (census, refusals) = (Arc::default(), Arc::new(Semaphore::new(MOST_REFUSALS)));
    let connections = TaskTracker::new();
    while let Some((stream, _)) = stopping.run_until_cancelled(listener.accept()).await {
        let caller = stream.meet();
        let seat = Seat::take(&census, caller.pid, most.min(affordable()));
        let Ok(refusing) = seat.is_err().then(|| refusals.clone().try_acquire_owned()).transpose() else {
            continue;
        };
        let (tls, app, seat, stopping) = (tls.clone(), app.clone(), seat.map(Arc::new), stopping.clone());
        connections.spawn(async move {
            let _held = refusing;
            let Some(tls) = tls else { return converse(stream, app, caller, seat, stopping).await };
            if let Ok(Ok(stream)) = Box::pin(timeout(PROMPTLY, tls.accept(stream))).await {
                Box::pin(converse(stream, app, caller, seat, stopping)).await;
            }
        });
    }
    drop(listener);
    connections.close();
    connections.wait().await;
}

/// Refuses what is past a limit. It is a layer of each listener's own, so that the error has that one's form.
pub async fn screen(request: Request, next: Next) -> Reply<Response> {
    let request = linger::wrap(request);
    if let Some(refusal) = request.extensions().get::<Coded>() {
        return Err(refusal.clone().into());
    }
    let target = request.uri().path_and_query().map_or(0, |target| target.as_str().len());
    let headers = request.headers().iter().map(|(name, value)| name.as_str().len() + value.len());
    if target + headers.sum::<usize>() > LARGEST_HEAD {
        let message = "the request's URL and headers are larger than the limit of 32 KiB";
        return Err(Code::TooLarge.with(message).into());
    }
    Ok(next.run(request).await)
}

async fn converse(
    stream: impl AsyncRead + AsyncWrite + AsRawFd + Unpin + Send + 'static,
    app: Router,
    caller: Caller,
    seat: Result<Arc<Seat>, Coded>,
    stopping: CancellationToken,
) {
    let (app, descriptor) = (TowerToHyperService::new(app), stream.as_raw_fd());
    let (is_seated, has_asked) = (seat.is_ok(), AtomicBool::new(false));
    let service = service_fn(|mut request: Request<Incoming>| {
        has_asked.store(true, Ordering::Relaxed);
        request.extensions_mut().insert(ConnectInfo(caller));
        match seat.clone() {
            Ok(seat) => drop(request.extensions_mut().insert(seat)),
            Err(refusal) => drop(request.extensions_mut().insert(refusal)),
        }
        app.call(request)
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(IDLE).max_buf_size(BUFFER).keep_alive(is_seated);
    let mut connection = pin!(http.serve_connection(TokioIo::new(stream), service).with_upgrades());
    let served = async {
        if stopping.run_until_cancelled(connection.as_mut()).await.is_none() {
            connection.as_mut().graceful_shutdown();
            let _ = connection.await;
        }
    };
    let overdue = async {
        sleep(PROMPTLY).await;
        if is_seated && has_asked.load(Ordering::Relaxed) {
            std::future::pending::<()>().await;
        }
    };
    tokio::select! {
        biased;
        () = served => {}
        () = overdue => {}
        () = hung_up(descriptor) => {}
    }
}

/// hyper learns that a client has left by reading, which it does not while a guest leaves input unread.
async fn hung_up(fd: RawFd) {
    loop {
        sleep(HANG_UP_CHECK).await;
        // With no event asked for, only a hang-up or an error is reported.
        let mut asked = libc::pollfd { fd, events: 0, revents: 0 };
        // SAFETY: `asked` is the one entry that the call is told of.
        if unsafe { libc::poll(&raw mut asked, 1, 0) } > 0 {
            return;
        }
    }
}

/// A connection can take a second descriptor to reach a guest, and VMMs and snapshots need theirs.
fn affordable() -> usize {
    in_memory(file_limit() / 4)
}

/// One listener's open connections.
#[derive(Default)]
struct Census {
    all: usize,
    by_process: HashMap<Option<i32>, usize>,
}

/// A connection's place among them. Whatever takes a connection over keeps this, which is in its request.
pub struct Seat {
    census: Arc<Mutex<Census>>,
    pid: Option<i32>,
}

impl Seat {
    /// No process gets them all, so one that leaks connections cannot keep an operator out.
    fn take(census: &Arc<Mutex<Census>>, pid: Option<i32>, most: usize) -> Result<Self, Coded> {
        let refuse = |who, count| {
            Err(Code::Busy.with(format!(
                "temporarily unavailable: {who} has {count} connections open, which is the limit"
            )))
        };
        let Census { all, by_process } = &mut *lock(census);
        let own = by_process.get(&pid).copied().unwrap_or_default();
        if *all >= most {
            return refuse("the listener", *all);
        }
        if pid.is_some() && own >= most - most / 16 {
            return refuse("this process", own);
        }
        *all += 1;
        by_process.insert(pid, own + 1);
        Ok(Self { census: census.clone(), pid })
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let Census { all, by_process } = &mut *lock(&self.census);
        *all -= 1;
        if let Some(own @ 2..) = by_process.remove(&self.pid) {
            by_process.insert(self.pid, own - 1);
        }
    }
}
