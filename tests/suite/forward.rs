//! `torpor port-forward`.

use std::{
    fs,
    io::{BufRead, BufReader, ErrorKind, Read, Write},
    net::{Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream},
    process::{Child, Command, Stdio},
    time::Duration,
};

use nix::sys::signal::SIGTERM;
use serde_json::{Value, json};
use tokio::net::TcpSocket;

use crate::{
    fixture::{Host, Sandbox, Tier, eventually, refused, until},
    limits::{PATIENCE, write_until_blocked},
};

tiers!([connections_reach_the_guest_and_wake_it]);

/// A connection's first line says whether to echo it, or to speak first and then keep what it hears.
const SERVER: &str = r#"
use IO::Socket::INET;
sub keep { open my $file, ">", "draft$$"; print $file $_[1]; close $file; rename "draft$$", $_[0] }
my $listener = IO::Socket::INET->new(LocalAddr => "127.0.0.1", Listen => 16) or die;
keep("port", $listener->sockport);
while (my $peer = $listener->accept) {
    next if fork;
    if (<$peer> eq "echo\n") {
        print $peer $_ while <$peer>;
        print $peer "bye\n";
    } else {
        print $peer "hello\n";
        shutdown $peer, 1;
        keep("heard", join "", <$peer>);
    }
    exit;
}
"#;

struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

struct Forwarder<'a> {
    host: &'a Host,
    process: Process,
    addresses: Vec<SocketAddr>,
}

impl<'a> Forwarder<'a> {
    fn start(sandbox: &Sandbox<'a>, guest_ports: &[u16]) -> Self {
        let host = sandbox.host;
        let mut command = host.command(&["port-forward", "--json", &sandbox.id[..8]]);
        command.args(guest_ports.iter().map(|port| format!("0:{port}")));
        command.stdout(Stdio::piped()).stderr(fs::File::create(host.path("complaints")).unwrap());
        let mut process = Process(command.spawn().unwrap());
        let mut lines = BufReader::new(process.0.stdout.take().unwrap()).lines();
        let addresses = guest_ports.iter().map(|port| {
            let line: Value = serde_json::from_str(&lines.next().unwrap().unwrap()).unwrap();
            assert_eq!((&line["address"], &line["guest_port"]), (&json!("127.0.0.1"), &json!(port)));
            format!("127.0.0.1:{}", line["port"]).parse().unwrap()
        });
        Self { host, addresses: addresses.collect(), process }
    }

    fn connect(&self, index: usize) -> TcpStream {
        patient(TcpStream::connect(self.addresses[index]).unwrap())
    }

    #[track_caller]
    fn complains(&self, words: &str) {
        until(words, || fs::read_to_string(self.host.path("complaints")).unwrap().contains(words));
    }
}

fn patient(stream: TcpStream) -> TcpStream {
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream
}

/// The stand-in's loopback is the host's, so the test can be the guest's server.
fn listen() -> (TcpListener, u16) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    (listener, port)
}

/// A port where nothing listens, and nothing else on this host can while the sockets are kept.
fn closed_port() -> (u16, [TcpSocket; 2]) {
    eventually("a port is free on both loopbacks", || {
        let v4 = TcpSocket::new_v4().unwrap();
        v4.bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
        let (port, v6) =
            (v4.local_addr().unwrap().port(), TcpSocket::new_v6().or(TcpSocket::new_v4()).unwrap());
        let bound = v6.bind((Ipv6Addr::LOCALHOST, port).into());
        (!bound.is_err_and(|error| error.kind() == ErrorKind::AddrInUse)).then_some((port, [v4, v6]))
    })
}

#[track_caller]
fn is_reset(mut stream: &TcpStream) {
    assert_eq!(stream.read_to_end(&mut Vec::new()).unwrap_err().kind(), ErrorKind::ConnectionReset);
}

#[track_caller]
fn passes(mut from: &TcpStream, mut to: &TcpStream) {
    let mut received = [0; 5];
    from.write_all(b"ping\n").unwrap();
    to.read_exact(&mut received).unwrap();
    assert_eq!(&received, b"ping\n");
}

fn connections_reach_the_guest_and_wake_it(tier: Tier) {
    let host = Host::on(tier, "");
    let sandbox = host.create();
    // The stand-in's own processes do not survive a pause.
    let (dir, _server) = if host.tier.is_real {
        sandbox.run(&format!("cd /tmp; perl -e '{SERVER}' &"));
        ("/tmp".into(), None)
    } else {
        let server = Command::new("perl").args(["-e", SERVER]).current_dir(host.path("")).spawn().unwrap();
        (host.path(""), Some(Process(server)))
    };
    let kept =
        |name| sandbox.run(&format!("cd {dir:?}; until [ -e {name} ]; do sleep 0.05; done; cat {name}"));
    let (closed, _reserved) = closed_port();
    let mut forwarder = Forwarder::start(&sandbox, &[kept("port").parse().unwrap(), closed]);

    is_reset(&forwarder.connect(1));
    forwarder.complains(&format!("nothing listens on port {closed}"));

    let mut cut = forwarder.connect(0);
    cut.write_all(b"echo\n").unwrap();
    passes(&cut, &cut);
    sandbox.pause();
    is_reset(&cut);
    forwarder.complains("the sandbox was paused");
    assert_eq!(sandbox.state(), "paused");

    let mut random = fastrand::Rng::with_seed(1);
    let sent: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(1 << 20).collect();
    let (echo, mut received) = (forwarder.connect(0), Vec::new());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            (&echo).write_all(&[b"echo\n", &sent[..]].concat()).unwrap();
            echo.shutdown(Shutdown::Write).unwrap();
        });
        (&echo).read_to_end(&mut received).unwrap();
    });
    assert!(received == [&sent[..], b"bye\n"].concat());
    assert_eq!(sandbox.state(), "running");

    let mut listening = forwarder.connect(0);
    listening.write_all(b"speak\n").unwrap();
    assert_eq!(std::io::read_to_string(&listening).unwrap(), "hello\n");
    listening.write_all(b"after its end").unwrap();
    drop(listening);
    assert_eq!(kept("heard"), "after its end");

    sandbox.kill();
    assert_eq!(eventually("it ends", || forwarder.process.0.try_wait().unwrap()).code(), Some(1));
    forwarder.complains("is gone");
}

#[test]
fn an_open_connection_is_use_and_a_listening_forwarder_is_not() {
    let (host, (server, port)) = (Host::plain(), listen());
    let sandbox = host.create_with(json!({ "idle_ttl_s": 0.2 }));
    let forwarder = Forwarder::start(&sandbox, &[port]);
    sandbox.becomes("paused");
    let (near, far) = (forwarder.connect(0), patient(server.accept().unwrap().0));
    host.create_with(json!({ "idle_ttl_s": 1 })).becomes("paused");
    passes(&far, &near);
    drop((near, far));
    sandbox.becomes("paused");
}

#[test]
fn it_outlives_a_restart_of_the_daemon() {
    let (host, (server, port)) = (Host::plain(), listen());
    let forwarder = Forwarder::start(&host.create(), &[port]);
    let (near, far) = (forwarder.connect(0), patient(server.accept().unwrap().0));
    passes(&near, &far);
    host.stop(SIGTERM);
    is_reset(&near);
    is_reset(&far);
    host.start();
    passes(&forwarder.connect(0), &patient(server.accept().unwrap().0));
}

#[test]
fn a_reset_at_either_end_reaches_the_other() {
    let (host, (server, port)) = (Host::plain(), listen());
    let forwarder = Forwarder::start(&host.create(), &[port]);
    for near_resets in [true, false] {
        let (near, far) = (forwarder.connect(0), patient(server.accept().unwrap().0));
        let (mut stays, leaves) = if near_resets { (far, near) } else { (near, far) };
        // Closing on unread input resets a connection.
        stays.write_all(b"unread").unwrap();
        leaves.peek(&mut [0]).unwrap();
        drop(leaves);
        is_reset(&stays);
    }
}

#[test]
fn ends_that_never_read_hold_up_only_their_own_connection() {
    let (host, (server, port)) = (Host::plain(), listen());
    let sandbox = host.create();
    let forwarder = Forwarder::start(&sandbox, &[port]);
    let (near, far) = (forwarder.connect(0), patient(server.accept().unwrap().0));
    for end in [&near, &far] {
        end.set_write_timeout(Some(Duration::from_millis(500))).unwrap();
        write_until_blocked(end, &[0; 64 << 10]);
    }
    passes(&forwarder.connect(0), &patient(server.accept().unwrap().0));
    assert_eq!(sandbox.run("echo served"), "served");
    sandbox.pause();
    sandbox.kill();
}

#[test]
fn a_forwarder_that_dies_behind_unread_input_lets_go_of_the_sandbox() {
    let (host, (server, port)) = (Host::plain(), listen());
    let sandbox = host.create_with(json!({ "idle_ttl_s": 0.2 }));
    let forwarder = Forwarder::start(&sandbox, &[port]);
    let (near, _far) = (forwarder.connect(0), server.accept().unwrap());
    near.set_write_timeout(Some(Duration::from_millis(500))).unwrap();
    write_until_blocked(&near, &[0; 64 << 10]);
    drop(forwarder);
    sandbox.becomes("paused");
}

#[test]
fn bad_ports_are_refused_before_anything_listens() {
    let (host, (_taken, port)) = (Host::plain(), listen());
    let sandbox = host.create();
    for (ports, status, words) in [
        ("0:0", 2, "the guest's port"),
        ("0:http", 2, "the guest's port"),
        ("65536:80", 2, "the local port"),
        ("::1:0:80", 2, "[::1]"),
        ("a.invalid:0:80", 2, "the address"),
        (&format!("localhost:{port}:80"), 1, &*format!("cannot listen on 127.0.0.1:{port}")),
        (&format!("{port}"), 1, "cannot listen on"),
    ] {
        let output = host.cli(&["port-forward", &sandbox.id, ":80", ports]);
        refused(&output, status, words);
        assert_eq!(output.stdout, b"");
    }
    refused(&host.cli(&["port-forward", "0123456789abcdef", "0:80"]), 1, "there is no sandbox");
    for query in ["", "?port=0", "?port=65536", &format!("?port={port}&host=localhost")] {
        sandbox.post(&format!("/forward{query}"), json!({})).refused(400, "bad_request", "query");
    }
}
