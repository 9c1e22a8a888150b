//! A network namespace with no route out, in which every name leads to a scripted server.

use std::{
    convert::Infallible,
    net::{Ipv4Addr, UdpSocket},
    path::Path,
    sync::{Arc, Mutex, mpsc},
    thread,
    time::Duration,
};

use axum::{
    body::{Body, to_bytes},
    response::{IntoResponse, Response},
};
use hyper::{Request, StatusCode, body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use nix::{
    mount::{MsFlags, mount},
    sched::{CloneFlags, unshare},
};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::{ServerConfig, pki_types::PrivatePkcs8KeyDer};
use serde_json::{Value, json};
use simple_dns::{CLASS, Packet, QTYPE, ResourceRecord, TYPE, rdata::RData};
use tokio::{net::TcpListener, sync::mpsc::UnboundedSender};
use tokio_rustls::TlsAcceptor;

use crate::fixture::{Host, Tier, wan::shell};

/// Names resolve to the first, unless they begin with `private` or `metadata`.
pub const PUBLIC: &str = "203.0.113.2";
pub const PRIVATE: &str = "10.9.0.2";
pub const METADATA: &str = "169.254.169.254";
/// The servers' certificate is for these names only.
const NAMES: [&str; 3] = ["*.example.com", "*.example.org", "*.example.net"];

/// It serves HTTP on ports 80 and 8000, TLS with HTTP/2 on 443, and TLS with only HTTP/1.1 on 8443.
pub struct World {
    /// Holds `ca.pem`, and the files that are served under `/files/`.
    pub dir: tempfile::TempDir,
    calls: mpsc::Receiver<Call>,
    seen: Arc<Seen>,
    _runtime: tokio::runtime::Runtime,
}

struct Seen {
    requests: Mutex<Vec<Value>>,
    names: Mutex<Vec<String>>,
    calls: mpsc::Sender<Call>,
    files: std::path::PathBuf,
}

/// A POST request, which the test answers. The reply begins with its first piece, and ends when this is dropped.
pub struct Call {
    pub request: Value,
    pieces: UnboundedSender<String>,
}

impl Call {
    pub fn send(&self, piece: impl Into<String>) {
        self.pieces.send(piece.into()).expect("the gateway has hung up");
    }

    pub fn is_abandoned(&self) -> bool {
        self.pieces.is_closed()
    }
}

/// Runs `test` in the namespace, which it and its children take for the machine.
pub fn in_world(test: impl FnOnce(&World) + Send) {
    let run = || {
        unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS).expect("making namespaces needs root");
        let change = |from, to: &str, flags| mount(from, to, None::<&str>, flags, None::<&str>).unwrap();
        change(None, "/", MsFlags::MS_REC | MsFlags::MS_PRIVATE);
        // With no servers listed, the resolver asks the loopback.
        if Path::new("/etc/resolv.conf").exists() {
            change(Some("/dev/null"), "/etc/resolv.conf", MsFlags::MS_BIND);
        }
        // These are no interface's addresses, so the daemon does not take them for the host's own.
        let routes =
            ["203.0.113.0/24", PRIVATE, METADATA].map(|range| format!("ip route add local {range} dev lo"));
        shell(&format!("ip link set lo up; ip address add 198.51.100.1/32 dev lo; {}", routes.join("; ")));
        test(&World::start());
    };
    thread::scope(|scope| scope.spawn(run).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic));
}

impl World {
    fn start() -> Self {
        let (dir, runtime) = (tempfile::tempdir().unwrap(), tokio::runtime::Runtime::new().unwrap());
        let (sender, calls) = mpsc::channel();
        let seen = Arc::new(Seen {
            requests: Mutex::default(),
            names: Mutex::default(),
            calls: sender,
            files: dir.path().into(),
        });
        let mut authority = CertificateParams::default();
        authority.distinguished_name.push(DnType::CommonName, "the upstream's authority");
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
        std::fs::write(dir.path().join("ca.pem"), authority.pem()).unwrap();
        let key = KeyPair::generate().unwrap();
        let leaf =
            CertificateParams::new(NAMES.map(String::from)).unwrap().signed_by(&key, &authority).unwrap();
        #[expect(deprecated, reason = "it is the provider that the gateway uses")]
        let tls = |protocols: &[&str]| {
            let server = ServerConfig::builder().with_no_client_auth();
            let key = PrivatePkcs8KeyDer::from(key.serialize_der()).into();
            let mut server = server.with_single_cert(vec![leaf.der().clone()], key).unwrap();
            server.alpn_protocols = protocols.iter().map(|name| name.as_bytes().into()).collect();
            Some(TlsAcceptor::from(Arc::new(server)))
        };
        for (port, tls) in
            [(80, None), (8000, None), (443, tls(&["h2", "http/1.1"])), (8443, tls(&["http/1.1"]))]
        {
            let listener = runtime.block_on(TcpListener::bind(("0.0.0.0", port))).unwrap();
            runtime.spawn(listen(listener, tls, seen.clone()));
        }
        let (dns, shared) = (UdpSocket::bind("127.0.0.1:53").unwrap(), seen.clone());
        thread::spawn(move || resolve(&dns, &shared));
        Self { dir, calls, seen, _runtime: runtime }
    }

    /// A daemon that trusts the servers.
    pub fn host(&self, tier: Tier, config: &str) -> Host {
        self.trusted_by(Host::on(tier, config))
    }

    pub fn trusted_by(&self, mut host: Host) -> Host {
        host.env.push(("SSL_CERT_FILE".into(), self.dir.path().join("ca.pem").to_str().unwrap().into()));
        host.crash_and_restart();
        host
    }

    #[track_caller]
    pub fn next_call(&self) -> Call {
        self.calls.recv_timeout(Duration::from_secs(120)).expect("no call came")
    }

    /// Takes the requests that have come since the last time.
    pub fn requests(&self) -> Vec<Value> {
        std::mem::take(&mut self.seen.requests.lock().unwrap())
    }

    /// All the names that have been looked up.
    pub fn lookups(&self) -> String {
        self.seen.names.lock().unwrap().join(" ")
    }
}

async fn listen(listener: TcpListener, tls: Option<TlsAcceptor>, seen: Arc<Seen>) {
    while let Ok((socket, _)) = listener.accept().await {
        let (tls, seen) = (tls.clone(), seen.clone());
        tokio::spawn(async move {
            let service = service_fn(|request| answer(request, seen.clone()));
            let server = auto::Builder::new(TokioExecutor::new());
            match tls {
                Some(tls) => {
                    server
                        .serve_connection_with_upgrades(TokioIo::new(tls.accept(socket).await?), service)
                        .await
                }
                None => server.serve_connection_with_upgrades(TokioIo::new(socket), service).await,
            }
        });
    }
}

/// A GET request is sent back as JSON, unless it is for a file, a redirect or a WebSocket, which echoes.
async fn answer(mut request: Request<Incoming>, seen: Arc<Seen>) -> Result<Response, Infallible> {
    let upgrade = request.headers().contains_key("upgrade").then(|| hyper::upgrade::on(&mut request));
    let (head, body) = request.into_parts();
    let mut about = json!({
        "path": head.uri.path(),
        "host": head.uri.authority().map(ToString::to_string),
        "version": format!("{:?}", head.version),
        "body": String::from_utf8_lossy(&to_bytes(Body::new(body), usize::MAX).await.unwrap_or_default()),
    });
    head.headers.iter().for_each(|(name, value)| about[name.as_str()] = value.to_str().unwrap().into());
    seen.requests.lock().unwrap().push(about.clone());
    if let Some(upgrade) = upgrade {
        tokio::spawn(async {
            let (mut from, mut to) = tokio::io::split(TokioIo::new(upgrade.await.unwrap()));
            tokio::io::copy(&mut from, &mut to).await
        });
        return Ok((StatusCode::SWITCHING_PROTOCOLS, [("connection", "upgrade"), ("upgrade", "websocket")])
            .into_response());
    }
    if head.method == "POST" {
        let (pieces, mut queued) = tokio::sync::mpsc::unbounded_channel();
        seen.calls.send(Call { request: about, pieces }).unwrap();
        let mut first = queued.recv().await;
        let all = futures_util::stream::poll_fn(move |context| match first.take() {
            None => queued.poll_recv(context).map(|piece| piece.map(Ok::<_, Infallible>)),
            some => std::task::Poll::Ready(some.map(Ok)),
        });
        return Ok(Body::from_stream(all).into_response());
    }
    Ok(match head.uri.path().strip_prefix("/files/").map(|name| std::fs::read(seen.files.join(name))) {
        Some(Ok(bytes)) => bytes.into_response(),
        Some(Err(_)) => StatusCode::NOT_FOUND.into_response(),
        None if head.uri.path() == "/redirect" => {
            axum::response::Redirect::to("https://other.example.org/").into_response()
        }
        None => ([("x-echo", about["authorization"].as_str().unwrap_or("none"))], about.to_string())
            .into_response(),
    })
}

/// Every answer has a TTL of zero.
fn resolve(socket: &UdpSocket, seen: &Seen) {
    let mut buffer = [0; 512];
    while let Ok((count, caller)) = socket.recv_from(&mut buffer) {
        let mut reply = Packet::parse(&buffer[..count]).unwrap().into_reply();
        reply.set_flags(simple_dns::PacketFlag::RECURSION_AVAILABLE);
        let (question, name) = (reply.questions[0].clone(), reply.questions[0].qname.to_string());
        let special = [("private", PRIVATE), ("metadata", METADATA)]
            .into_iter()
            .find(|(start, _)| name.starts_with(start));
        if question.qtype == QTYPE::TYPE(TYPE::A) {
            let address: Ipv4Addr = special.map_or(PUBLIC, |(_, address)| address).parse().unwrap();
            reply.answers.push(ResourceRecord::new(question.qname, CLASS::IN, 0, RData::A(address.into())));
        }
        seen.names.lock().unwrap().push(name);
        socket.send_to(&reply.build_bytes_vec().unwrap(), caller).unwrap();
    }
}
