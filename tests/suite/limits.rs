//! The limits on clients, what one that misbehaves can harm, and the log of who changed what.

use std::{
    io::{BufRead, BufReader, ErrorKind, Read, Write},
    net::TcpStream,
    os::unix::net::UnixStream,
    time::Duration,
};

use nix::sys::{
    resource::{Resource::RLIMIT_NOFILE, getrlimit, setrlimit},
    signal::SIGSTOP,
};
use serde_json::json;

use crate::fixture::{Host, Reply, Tier, eventually, signal, stdout, until};

/// Only so that a test which would hang fails.
pub const PATIENCE: Duration = Duration::from_secs(120);
/// Far more than the buffers between a writer and a reader hold.
const UNBUFFERED: usize = 96 << 20;
const KEY: &str = "x-api-key: the-tests-key\r\n";

/// A daemon with all three listeners, and the addresses of the E2B one and the metrics one.
fn listening() -> (Host, [String; 2]) {
    let config = "[metrics]\nlisten = '127.0.0.1:0'\n[e2b]\nlisten = '127.0.0.1:0'";
    let mut host = Host::stopped(Tier::stand_in(), config);
    host.env = vec![("TORPOR_E2B_API_KEY".into(), "the-tests-key".into())];
    host.start();
    let address = |words| Some(host.log().split_once(words)?.1.split_once(['/', '\n'])?.0.to_owned());
    let addresses = ["API on http://", "serving http://"].map(|words| eventually(words, || address(words)));
    (host, addresses)
}

fn unix(host: &Host) -> UnixStream {
    let stream = UnixStream::connect(&host.socket).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream
}

fn tcp(address: &str) -> TcpStream {
    let stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream
}

fn head(route: &str, headers: &str, length: usize) -> String {
    format!("{route} HTTP/1.1\r\nhost: t\r\n{headers}content-length: {length}\r\n\r\n")
}

fn ask<S: Write>(mut stream: S, route: &str, headers: &str, body: &str) -> S {
    stream.write_all((head(route, headers, body.len()) + body).as_bytes()).unwrap();
    stream
}

/// Sends a request, and reads nothing. Dropping the result hangs up.
pub fn begin(host: &Host, route: &str, body: &str) -> UnixStream {
    ask(unix(host), route, "", body)
}

/// Of a reply that is streamed, it reads only the head.
pub fn reply(stream: impl Read) -> Reply {
    let mut stream = BufReader::with_capacity(1, stream);
    let head: Vec<_> =
        (&mut stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or_default()];
    stream.read_exact(&mut body).unwrap();
    let headers = head.iter().filter_map(|line| line.split_once(": "));
    let headers = headers
        .map(|(name, value)| (name.parse::<hyper::header::HeaderName>().unwrap(), value.parse().unwrap()));
    Reply { status: head[0][9..12].parse().unwrap(), headers: headers.collect(), body: body.into() }
}

/// `stream` has a write timeout. This fails if somebody keeps all that is written.
#[track_caller]
pub fn write_until_blocked(mut stream: impl Write, bytes: &[u8]) {
    let error = (0..UNBUFFERED / bytes.len()).find_map(|_| stream.write_all(bytes).err());
    assert_eq!(error.map(|error| error.kind()), Some(ErrorKind::WouldBlock));
}

/// The most memory that the daemon has had so far.
pub fn peak_memory(host: &Host) -> u64 {
    procfs::process::Process::new(host.pid().cast_signed()).unwrap().status().unwrap().vmhwm.unwrap() << 10
}

/// For a test that holds thousands of connections.
pub fn allow_many_files() {
    let (_, maximum) = getrlimit(RLIMIT_NOFILE).unwrap();
    assert!(maximum >= 8192, "the hard limit on open files is too low");
    setrlimit(RLIMIT_NOFILE, maximum, maximum).unwrap();
}

/// Opens connections until one is refused, with `count` open. An earlier one may take a moment to be let go.
#[track_caller]
fn fill<S: Read>(count: usize, connect: impl Fn() -> S) -> (Vec<S>, Reply) {
    let mut open = Vec::new();
    let refusal = eventually("the limit is reached", || {
        loop {
            let mut stream = connect();
            match reply(&mut stream) {
                refusal if refusal.status == 503 => return (open.len() == count).then_some(refusal),
                _ => open.push(stream),
            }
            assert!(open.len() <= count);
        }
    });
    (open, refusal)
}

#[test]
fn connections_past_the_limit_are_refused_and_others_are_served() {
    let (host, [e2b, metrics]) = listening();
    let (paused, killed) = (host.create(), host.create());
    host.allow_files(512);

    let (held, refusal) = fill(120, || begin(&host, "GET /v1/health", ""));
    assert_eq!(refusal.headers["retry-after"], "1");
    refusal.refused(503, "busy", "this process has 120 connections");
    let (sdks, refusal) = fill(128, || ask(tcp(&e2b), "GET /sandboxes", KEY, ""));
    assert_eq!(refusal.expect(503)["code"], 503);
    let (_scrapers, refusal) = fill(64, || ask(tcp(&metrics), "GET /", "", ""));
    refusal.refused(503, "busy", "64 connections");

    stdout(host.cli(&["pause", &paused.id]));
    stdout(host.cli(&["kill", &killed.id]));
    let inspect = format!("GET {}", paused.route(""));
    assert_eq!(reply(ask(&held[0], &inspect, "", "")).expect(200)["state"], "paused");
    drop((held, sdks));
    until("there is room again", || {
        host.send("GET", "/v1/health", "").status == 200
            && reply(ask(tcp(&e2b), "GET /sandboxes", KEY, "")).status == 200
    });
    host.allow_files(getrlimit(RLIMIT_NOFILE).unwrap().1);
}

#[test]
fn a_client_that_is_slow_to_ask_is_let_go_and_one_that_waits_is_not() {
    let (host, [e2b, metrics]) = listening();
    let sandbox = host.create();
    let kept = begin(&host, "GET /v1/health", "");
    reply(&kept).expect(200);
    let waiting = begin(
        &host,
        &format!("POST {}", sandbox.route("/exec")),
        r#"{"command": "until [ -e go ]; do sleep 0.2; done"}"#,
    );
    let silent: [Box<dyn Read>; 3] = [Box::new(unix(&host)), Box::new(tcp(&e2b)), Box::new(tcp(&metrics))];
    let unfinished = ["/v1/sandboxes".into(), sandbox.route("/exec/stream")].map(|path| {
        let mut stream = unix(&host);
        write!(stream, "{}{{", head(&format!("POST {path}"), "", 100)).unwrap();
        stream
    });

    let mut dripping = unix(&host);
    dripping.write_all(b"GET /v1/health HTTP/1.1\r\nx: ").unwrap();
    until("the daemon hangs up", || dripping.write_all(b"x").is_err());
    silent.into_iter().for_each(|stream| assert_eq!(std::io::read_to_string(stream).unwrap(), ""));
    unfinished.iter().for_each(|stream| reply(stream).refused(400, "bad_request", "within 10 s"));
    sandbox.run("touch go");
    assert_eq!(reply(&waiting).expect(200)["exit_code"], 0);
    reply(ask(&kept, "GET /v1/health", "", "")).expect(200);
}

#[test]
fn requests_that_are_too_large_or_too_deep_are_refused() {
    let (host, [e2b, _]) = listening();
    let sandbox = host.create();
    let mut announced = unix(&host);
    announced.write_all(head("POST /v1/sandboxes", "", 1 << 40).as_bytes()).unwrap();
    reply(announced).refused(413, "too_large", "1 MiB");
    let mut chunked = unix(&host);
    let (start, spaces) = ("POST /v1/sandboxes HTTP/1.1\r\ntransfer-encoding: chunked", " ".repeat(2 << 20));
    write!(chunked, "{start}\r\n\r\n200000\r\n{spaces}").unwrap();
    reply(chunked).refused(413, "too_large", "1 MiB");
    host.send("GET", &sandbox.route(&format!("/files?path={}", "x".repeat(33 << 10))), "").refused(
        413,
        "too_large",
        "32 KiB",
    );
    sandbox.post("/fork", json!({ "count": 1001 })).refused(400, "bad_request", "1000");
    for label in [json!({ "k".repeat(257): "" }), json!({ "k": "v".repeat(4097) })] {
        host.post("/v1/sandboxes", json!({ "metadata": label })).refused(413, "too_large", "labels");
    }

    // Only the adapter has fields that may hold anything.
    let deep = format!(r#"{{"network": {}"#, "[".repeat(100_000));
    let refusal = reply(ask(tcp(&e2b), "POST /sandboxes", KEY, &deep));
    assert!(refusal.status == 400 && refusal.text().contains("cannot use the request's JSON"), "{refusal:?}");
    assert_eq!(host.sandboxes().len(), 1);
}

#[test]
fn a_form_is_not_kept_in_memory() {
    let (host, [e2b, _]) = listening();
    let sandbox = host.create();
    let headers =
        format!("{KEY}e2b-sandbox-id: {}\r\ncontent-type: multipart/form-data; boundary=b\r\n", sandbox.id);
    let part = |n| {
        format!(
            "--b\r\ncontent-disposition: form-data; name=file; filename=\"f{n}\"\r\n\r\n{}\r\n",
            "x".repeat(n)
        )
    };
    let form = (30_000..30_100).chain([0, 3 << 20]).map(part).collect::<String>() + "--b--\r\n";
    assert_eq!(
        reply(ask(tcp(&e2b), "POST /files", &headers, &form)).expect(200).as_array().unwrap().len(),
        102
    );
    assert_eq!(sandbox.run("cat f0 f30099 f3145728 | wc -c"), (30_099 + (3 << 20)).to_string());
    assert_eq!(reply(ask(tcp(&e2b), "POST /files", &headers, &(part(1) + "--b--\r\n"))).status, 200);

    let mut endless = tcp(&e2b);
    write!(endless, "{}--b\r\nx: {}", head("POST /files", &headers, 1 << 40), "x".repeat(2 << 20)).unwrap();
    assert!(reply(endless).text().contains("limit of 1 MiB"));
}

#[test]
fn a_full_queue_refuses_more_and_a_kill_still_cuts_in() {
    allow_many_files();
    let host = Host::configured("[timeouts]\nvmm_call = '10m'");
    let (stuck, other) = (host.create(), host.create());
    signal(stuck.pid(), SIGSTOP);
    let pause = || begin(&host, &format!("POST {}", stuck.route("/pause")), "");
    let first = pause();
    stuck.becomes("pausing");
    let queued: Vec<_> = (0..1025).map(|_| pause()).collect();
    until("one is refused", || host.log().contains("status=503"));
    stuck.post("/resume", json!({})).refused(503, "busy", "1024 requests");
    assert_eq!(other.run("echo served"), "served");
    stuck.kill();
    reply(first).refused(409, "interrupted", "killed");
    assert_eq!(queued.iter().filter(|stream| reply(*stream).status == 409).count(), 1024);
}

#[test]
fn clients_that_never_read_harm_only_themselves() {
    let (host, [e2b, _]) = listening();
    let (sandbox, other) = (host.create(), host.create());
    sandbox.run("truncate -s 1G large");
    let before = peak_memory(&host);
    let command = json!({ "command": "echo $$ >pid; exec yes" }).to_string();
    let download = format!("GET {}", sandbox.route("/files?path=large"));
    let unread = [
        begin(&host, &format!("POST {}", sandbox.route("/exec/stream")), &command),
        begin(&host, &download, ""),
    ];
    let sdk =
        ask(tcp(&e2b), "GET /files?path=large", &format!("{KEY}e2b-sandbox-id: {}\r\n", sandbox.id), "");
    assert_eq!([reply(&unread[0]).status, reply(&unread[1]).status, reply(&sdk).status], [200; 3]);

    let written =
        || sandbox.run("until [ -s pid ]; do sleep 0.02; done; grep wchar /proc/$(cat pid)/io; sleep 0.2");
    until("the command is held up", || written() == written());
    assert_eq!(other.run("echo served"), "served");
    sandbox.pause();
    assert_eq!(sandbox.run("echo resumed"), "resumed");
    sandbox.kill();
    assert!(peak_memory(&host) < before + (64 << 20));
}

#[test]
fn a_follower_that_never_reads_loses_events_and_is_told() {
    let host = Host::plain();
    let sandbox = host.create();
    let follower = begin(&host, "GET /v1/events", "");
    assert_eq!(reply(&follower).status, 200);
    // With its VMM out of reach, each pause fails at once, and is an event.
    let (socket, aside) = (sandbox.dir().join("vm/run/api.sock"), host.path("aside"));
    std::fs::rename(&socket, &aside).unwrap();
    let (client, pause) = (unix(&host), format!("POST {}", sandbox.route("/pause")));
    (0..5500).for_each(|_| assert_eq!(reply(BufReader::new(ask(&client, &pause, "", ""))).status, 502));
    std::fs::rename(&aside, &socket).unwrap();
    sandbox.pause();
    assert!(BufReader::new(follower).lines().any(|line| line.unwrap().contains("were not read in time")));
}

#[test]
fn a_command_dies_with_a_client_whose_input_it_left_unread() {
    let host = Host::plain();
    let sandbox = host.create();
    let mut client = unix(&host);
    let start = head(&format!("POST {}", sandbox.route("/exec/stream")), "", 1 << 40);
    writeln!(client, "{start}{}", json!({ "command": "echo $$ >pid; sleep 1000" })).unwrap();
    sandbox.run("until [ -s pid ]; do sleep 0.02; done");
    client.set_write_timeout(Some(Duration::from_millis(500))).unwrap();
    write_until_blocked(client, &[0; 64 << 10]);
    until("the command is dead", || sandbox.run("cat /proc/$(cat pid)/cmdline 2>/dev/null; true").is_empty());
}

#[test]
fn each_change_is_logged_with_its_caller_and_nothing_that_it_held() {
    let (host, [e2b, _]) = listening();
    let sandbox = host.create_with(json!({ "env": { "A": "s3cret" }, "metadata": { "id": "s3cret" } }));
    sandbox.run("true s3cret");
    host.send("PUT", &sandbox.route("/files?path=s3cret"), "s3cret").expect(200);
    host.send("GET", &sandbox.route("/files?path=s3cret"), "");
    host.send("POST", "/v1/sandboxes/s3cret%0A/pause", "").expect(404);
    host.send("DELETE", "/v1/templates/a%0Ab%1B", "").expect(404);
    sandbox.post("/exec/stream", json!({})).expect(400);
    let left = begin(
        &host,
        &format!("POST {}", sandbox.route("/exec")),
        r#"{"command": "touch began; sleep 1000"}"#,
    );
    until("it has begun", || host.send("GET", &sandbox.route("/files?path=began"), "").status == 200);
    drop(left);
    until("that is logged", || host.log().contains("abandoned"));

    let sdk = tcp(&e2b);
    let made =
        host.sandbox(&json!({ "id": reply(ask(&sdk, "POST /sandboxes", KEY, "")).expect(201)["sandboxID"] }));
    for (call, status) in [("Stat", 404), ("MakeDir", 200)] {
        let (route, headers) =
            (format!("POST /filesystem.Filesystem/{call}"), format!("{KEY}e2b-sandbox-id: {}\r\n", made.id));
        reply(ask(&sdk, &route, &headers, r#"{"path": "s3cret"}"#)).expect(status);
    }

    let socket = format!("via=socket uid={} pid={}", nix::unistd::geteuid(), std::process::id());
    let (adapter, id, log) = (format!("via=e2b from={}", sdk.local_addr().unwrap()), &sandbox.id, host.log());
    assert_eq!(
        log.lines().filter_map(|line| Some(line.split_once(" INFO request ")?.1)).collect::<Vec<_>>(),
        [
            format!("{socket} method=POST route=/v1/sandboxes id={id} status=201"),
            format!("{socket} method=POST route=/v1/sandboxes/{{id}}/exec id={id} status=200"),
            format!("{socket} method=PUT route=/v1/sandboxes/{{id}}/files id={id} status=200"),
            format!("{socket} method=POST route=/v1/sandboxes/{{id}}/pause status=404"),
            format!(
                r#"{socket} method=DELETE route=/v1/templates/{{name}} template="a\nb\u{{1b}}" status=404"#
            ),
            format!("{socket} method=POST route=/v1/sandboxes/{{id}}/exec/stream id={id} status=400"),
            format!("{socket} method=POST route=/v1/sandboxes/{{id}}/exec id={id} status=abandoned"),
            format!("{adapter} method=POST route=/sandboxes id={} status=201", made.id),
            format!("{adapter} method=POST route=/filesystem.Filesystem/MakeDir id={} status=200", made.id),
        ]
    );
    assert!(!log.contains("s3cret"));
}

#[test]
fn a_file_systems_limit_on_links_is_named() {
    let disk = crate::fixture::Mount::image("mkfs.ext4");
    let host = Host::on_disk(&disk, crate::fixture::Tier::stand_in(), "");
    let (first, links) = (host.create(), disk.path().join("links"));
    std::fs::create_dir(&links).unwrap();
    let base = first.stored().base();
    let made = (0..).take_while(|name: &u32| std::fs::hard_link(&base, links.join(name.to_string())).is_ok());
    assert!(made.count() > 64_000);
    host.post("/v1/sandboxes", json!({})).refused(409, "conflict", "65,000");
    first.kill();
    assert_eq!(host.create().run("echo room"), "room");
}
