//! The E2B adapter's guards and framing. `tests/sdk` runs the SDKs themselves against it.

use std::{
    fs,
    net::{SocketAddr, TcpListener},
    sync::LazyLock,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use nix::sys::signal::SIGTERM;
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use crate::fixture::{Host, Reply, Sandbox, Tier, eventually, refused, until};

const VARIABLE: &str = "TORPOR_E2B_API_KEY";
const KEY: &str = "the-test's-key";
const WITH_KEY: (&str, &str) = ("x-api-key", KEY);
const START: &str = "/process.Process/Start";

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

struct Port(SocketAddr);

fn stopped(address: &str, key: &str) -> Host {
    let mut host = Host::stopped(Tier::stand_in(), "");
    host.arguments = vec!["--e2b-listen".into(), address.into()];
    host.env = vec![(VARIABLE.into(), key.into())];
    host
}

fn serving() -> (Host, Port) {
    let host = stopped("127.0.0.1:0", KEY);
    let port = Port::start(&host);
    (host, port)
}

impl Port {
    fn start(host: &Host) -> Self {
        let earlier = host.log().len();
        host.start();
        Self(eventually("the log names the port", || {
            host.log()[earlier..].split_once("E2B API on http://")?.1.split_once('\n')?.0.parse().ok()
        }))
    }

    fn open(
        &self,
        route: &str,
        headers: &[(&str, &str)],
        body: impl Into<Bytes>,
    ) -> hyper::Response<Incoming> {
        let (method, path) = route.split_once(' ').unwrap_or(("POST", route));
        let request = hyper::Request::builder().method(method).uri(format!("http://{}{path}", self.0));
        let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        let request = request.body(Full::new(body.into())).unwrap();
        RUNTIME
            .block_on(async { Client::builder(TokioExecutor::new()).build_http().request(request).await })
            .unwrap()
    }

    fn send(&self, route: &str, headers: &[(&str, &str)], body: impl Into<Bytes>) -> Reply {
        let (head, body) = self.open(route, headers, body).into_parts();
        let body = RUNTIME.block_on(body.collect()).unwrap().to_bytes();
        Reply { status: head.status.as_u16(), headers: head.headers, body }
    }

    /// On the data plane, as cubesandbox names the sandbox.
    fn send_to(
        &self,
        sandbox: &Sandbox,
        route: &str,
        headers: &[(&str, &str)],
        body: impl Into<Bytes>,
    ) -> Reply {
        let host = format!("49983-{}.localhost", sandbox.id);
        self.send(route, &[&[WITH_KEY, ("host", &host)], headers].concat(), body)
    }
}

#[track_caller]
fn fails(reply: Reply, status: u16, words: &str) {
    let error = reply.expect(status);
    let names =
        [(400, "invalid_argument"), (401, "unauthenticated"), (501, "unimplemented"), (502, "unavailable")];
    let is_named = names.iter().any(|(number, name)| *number == status && error["code"] == *name);
    assert!(
        (error["code"] == status || is_named) && error["message"].as_str().unwrap().contains(words),
        "{error}"
    );
}

fn frame(flags: u8, message: &Value) -> Vec<u8> {
    let json = message.to_string();
    [&[flags][..], &u32::try_from(json.len()).unwrap().to_be_bytes(), json.as_bytes()].concat()
}

fn shell(command: &str) -> Value {
    json!({ "process": { "cmd": "/bin/bash", "args": ["-l", "-c", command] } })
}

fn unframe(mut body: &[u8]) -> Vec<(u8, Value)> {
    let mut frames = Vec::new();
    while let Some((&[flags, length @ ..], rest)) = body.split_first_chunk::<5>() {
        let (json, rest) = rest.split_at(u32::from_be_bytes(length) as usize);
        frames.push((flags, serde_json::from_slice(json).unwrap()));
        body = rest;
    }
    assert_eq!(body, b"");
    frames
}

#[test]
fn no_port_is_open_unless_it_is_asked_for() {
    let ports = |host: &Host| {
        let process = procfs::process::Process::new(host.pid().cast_signed()).unwrap();
        let held: Vec<_> = process.fd().unwrap().flatten().map(|fd| fd.target).collect();
        let mut all = process.tcp().unwrap();
        all.extend(process.tcp6().unwrap_or_default());
        all.retain(|socket| held.contains(&procfs::process::FDTarget::Socket(socket.inode)));
        all.iter().map(|socket| socket.local_address).collect::<Vec<_>>()
    };
    let (mut host, port) = serving();
    assert_eq!(ports(&host), [port.0]);
    host.stop(SIGTERM);
    host.arguments.clear();
    host.start();
    assert_eq!(ports(&host), []);
}

#[test]
fn a_bad_address_or_key_stops_the_daemon_before_it_changes_anything() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    for (address, key, status, words) in [
        ("0.0.0.0:0", KEY, 1, "loopback only"),
        ("[::]:0", KEY, 1, "loopback only"),
        ("3000", KEY, 2, "127.0.0.1:PORT"),
        (&taken.local_addr().unwrap().to_string(), KEY, 1, "in use"),
        ("127.0.0.1:0", "", 1, "needs a key; set TORPOR_E2B_API_KEY"),
        ("127.0.0.1:0", " \n", 1, "holds no key"),
        ("127.0.0.1:0", "two words", 1, "no spaces"),
    ] {
        let host = stopped(address, key);
        refused(&host.serve_command().output().unwrap(), status, words);
        assert!(!host.state.exists() && !host.socket.exists());
    }
}

#[test]
fn the_config_gives_the_address_and_a_key_file_however_it_was_saved() {
    let mut host = stopped("", "");
    let file = host.path("key");
    host.arguments.clear();
    host.configure(&format!("[e2b]\nlisten = \"0.0.0.0:0\"\nkey_file = {file:?}"));
    refused(&host.serve_command().output().unwrap(), 1, "loopback only");
    host.configure(&format!("[e2b]\nlisten = \"127.0.0.1:0\"\nkey_file = {file:?}"));
    refused(&host.serve_command().output().unwrap(), 1, file.to_str().unwrap());
    fs::write(&file, b"\xff\xfek\0e\0y\0").unwrap();
    refused(&host.serve_command().output().unwrap(), 1, "not UTF-8");

    fs::write(&file, format!("\u{feff}{KEY}\r\n\r\n")).unwrap();
    assert_eq!(Port::start(&host).send("GET /health", &[WITH_KEY], "").expect(200)["status"], "ok");
    host.stop(SIGTERM);
    host.env = vec![(VARIABLE.into(), "another".into())];
    let port = Port::start(&host);
    port.send("GET /health", &[("x-api-key", "another")], "").expect(200);
    fails(port.send("GET /health", &[WITH_KEY], ""), 401, "key");
}

#[test]
fn both_planes_need_the_key() {
    let (host, port) = serving();
    let sandbox = host.create();
    let routes = [
        "GET /health",
        "GET /sandboxes",
        "/sandboxes",
        &format!("DELETE /sandboxes/{}", sandbox.id),
        START,
        "/files?path=made",
        "/filesystem.Filesystem/Stat",
        "GET /nowhere",
    ];
    let longer = format!("{KEY}x");
    for route in routes {
        for name in ["x-api-key", "x-access-token", "x-other"] {
            for wrong in ["", &KEY[..KEY.len() - 1], &longer] {
                let headers = [(name, wrong), ("e2b-sandbox-id", &sandbox.id)];
                let reply = port.send(route, &headers, frame(0, &shell("touch made")));
                // With no key at all, a sandbox's health is as private as its ports.
                if (route, name) == ("GET /health", "x-other") {
                    assert_eq!(reply.status, 403);
                } else {
                    fails(reply, 401, "key");
                }
            }
        }
    }
    assert_eq!((host.sandboxes().len(), sandbox.run("ls").as_str()), (1, ""));

    let token = [("x-access-token", KEY), ("e2b-sandbox-id", &sandbox.id)];
    port.send("/files?path=made", &token, "").expect(200);
    assert_eq!(sandbox.run("ls; env | grep -c TORPOR_E2B; true"), "made\n0");
    assert!(!port.send("GET /sandboxes", &[WITH_KEY], "").text().contains(KEY) && !host.log().contains(KEY));
}

#[test]
fn a_token_opens_its_own_sandbox_and_nothing_else() {
    let (host, port) = serving();
    let bearer = format!("Bearer {KEY}");
    let create = || {
        port.send(
            "/sandboxes",
            &[("authorization", &bearer)],
            r#"{"network": {"allowPublicTraffic": false}}"#,
        )
    };
    let [own, other] = [(); 2].map(|()| create().expect(201));
    let ask = |route: &str, token: &str, view: &Value, number: &str| {
        let (token, id) = (own[token].as_str().unwrap(), view["sandboxID"].as_str().unwrap());
        port.send(
            route,
            &[("x-access-token", token), ("e2b-sandbox-id", id), ("e2b-sandbox-port", number)],
            "",
        )
    };
    ask("/files?path=made", "envdAccessToken", &own, "49983").expect(200);
    let kill = format!("DELETE /sandboxes/{}", own["sandboxID"].as_str().unwrap());
    for (route, token, view, number) in [
        ("/files?path=made", "envdAccessToken", &other, "49983"),
        ("/execute", "envdAccessToken", &other, "49999"),
        ("GET /sandboxes", "envdAccessToken", &own, "49983"),
        (&kill, "envdAccessToken", &own, "49983"),
        ("/files?path=made", "trafficAccessToken", &own, "49983"),
        ("/execute", "trafficAccessToken", &own, "049999"),
    ] {
        fails(ask(route, token, view, number), 401, "key");
    }
    assert_eq!(
        ask("/filesystem.Filesystem/Stat", "envdAccessToken", &other, "49983").expect(401)["code"],
        "unauthenticated"
    );
    assert_eq!(
        (host.sandboxes().len(), &port.send("GET /health", &[], "").expect(200)["status"]),
        (2, &json!("ok"))
    );
}

#[test]
fn a_command_is_a_start_then_whole_characters_then_an_end() {
    let (host, port) = serving();
    let command = shell(r"printf 'a\xe2\x82'; sleep 0.1; printf '\xac\xe2'; printf oops >&2");
    let reply = port.send_to(&host.create(), START, &[], frame(0, &command));
    assert_eq!(reply.headers["content-type"], "application/connect+json");
    let frames = unframe(&reply.body);
    let [(0, start), data @ .., (0, end), (2, last)] = &frames[..] else { panic!("{frames:?}") };
    let text = |name: &str| -> String {
        let pieces = data.iter().filter_map(|(_, frame)| frame["event"]["data"][name].as_str());
        pieces
            .map(|piece| String::from_utf8_lossy(&BASE64_STANDARD.decode(piece).unwrap()).into_owned())
            .collect()
    };
    assert!(start["event"]["start"]["pid"].is_u64());
    assert_eq!([text("stdout"), text("stderr")], ["a€\u{fffd}", "oops"]);
    assert_eq!((&end["event"]["end"]["exitCode"], last), (&json!(0), &json!({})));
}

#[test]
fn stdin_is_open_unless_the_request_or_its_sdk_says_otherwise() {
    let (host, port) = serving();
    let sandbox = host.create();
    let reads = shell("read -t 0.1; (($? > 128))");
    let is_open =
        |reply: Reply| unframe(&reply.body).iter().any(|(_, frame)| frame["event"]["end"]["exitCode"] == 0);
    let as_e2b = [WITH_KEY, ("e2b-sandbox-id", &sandbox.id), ("e2b-sandbox-port", "49983")];
    assert!(is_open(port.send(START, &as_e2b, frame(0, &reads))));
    assert!(!is_open(port.send(
        START,
        &as_e2b,
        frame(0, &json!({ "process": reads["process"], "stdin": false }))
    )));
    assert!(!is_open(port.send_to(&sandbox, START, &[], frame(0, &reads))));
}

#[test]
fn hanging_up_kills_the_command_of_a_client_with_no_background() {
    let (host, port) = serving();
    let sandbox = host.create();
    let name = format!("49983-{}.localhost", sandbox.id);
    let stream = port.open(START, &[WITH_KEY, ("host", &name)], frame(0, &shell("echo $$ >pid; sleep 1000")));
    let is_alive = || sandbox.run("test -s pid && kill -0 $(cat pid) && echo yes; true") == "yes";
    until("it runs", is_alive);
    drop(stream);
    until("it is dead", || !is_alive());
}

#[test]
fn a_bad_command_is_refused_and_does_not_wake_the_sandbox() {
    let (host, port) = serving();
    let sandbox = host.create();
    sandbox.post("/pause", json!({})).expect(200);
    let good = frame(0, &shell("true"));
    for (body, status, words) in [
        (vec![], 400, "a header takes 5"),
        (good[..good.len() - 1].to_vec(), 400, "announces"),
        (good.repeat(2), 400, "announces"),
        (vec![0, 0xff, 0xff, 0xff, 0xff], 400, "4294967295"),
        (shell("true").to_string().into_bytes(), 400, "flags are 0x7b"),
        (frame(1, &shell("true")), 501, "compressed"),
        (frame(0, &json!({})), 400, "process"),
        (frame(0, &shell("a\0b")), 400, "NUL"),
        (frame(0, &shell(&"x".repeat(1 << 20))), 400, "1 MiB"),
        (frame(0, &shell(&"x".repeat(2 << 20))), 400, "1 MiB"),
        (frame(0, &json!({ "process": { "cmd": "sh", "envs": { "A=B": "" } } })), 400, "A=B"),
        (frame(0, &json!({ "process": { "cmd": "sh" }, "other": true })), 501, "other"),
    ] {
        fails(port.send_to(&sandbox, START, &[], body), status, words);
    }
    for (header, status, words) in [
        (("connect-timeout-ms", "soon"), 400, "Connect-Timeout-Ms"),
        (("connect-timeout-ms", "-5"), 400, "from 0 to a year"),
        (("authorization", "Basic !"), 400, "Authorization"),
        (("content-type", "application/connect+proto"), 501, "protobuf"),
        (("e2b-sandbox-id", "nonesuch"), 502, "was not found"),
    ] {
        fails(port.send_to(&sandbox, START, &[header], good.clone()), status, words);
    }
    fails(port.send(START, &[WITH_KEY], good), 400, "name the sandbox");
    assert_eq!(host.get(&format!("/v1/sandboxes/{}", sandbox.id))["state"], "paused");
}

#[test]
fn a_bad_request_is_refused_and_creates_nothing() {
    let (host, port) = serving();
    for (route, body, status, words) in [
        ("/sandboxes", "{", 400, "JSON"),
        ("/sandboxes", r#"{"timeout": -2}"#, 400, "-1 for never"),
        ("/sandboxes", r#"{"timeout": 1e300}"#, 400, "a year"),
        ("/sandboxes", r#"{"metadata": {"a": 1}}"#, 400, "metadata.a"),
        ("/sandboxes", r#"{"envVars": {"": "x"}}"#, 400, "variable's name"),
        ("/sandboxes", r#"{"lifecycle": {"onTimeout": "melt"}}"#, 400, "melt"),
        ("/sandboxes", r#"{"templateID": "nonesuch"}"#, 404, "template"),
        ("/sandboxes", r#"{"network": {"maskRequestHost": "a b"}}"#, 400, "maskRequestHost"),
        ("/v2/sandboxes", r#"{"network": {"denyOut": ["a b"]}}"#, 400, "not a host that a rule can name"),
        (
            "/v2/sandboxes",
            r#"{"network": {"egressProxy": {"address": "a:1"}}}"#,
            501,
            "\"egressProxy\" is not supported",
        ),
        ("GET /v2/sandboxes?limit=0", "", 400, "query"),
        ("GET /v2/sandboxes?state=asleep", "", 400, "state"),
        ("GET /v2/sandboxes?startedAfter=noon", "", 400, "startedAfter"),
        ("/sandboxes/nonesuch/pause", "", 404, "no sandbox"),
        ("DELETE /templates/default", "", 501, "built template"),
        ("PUT /sandboxes", "", 501, "PUT /sandboxes is not supported"),
        ("GET /v1/sandboxes", "", 501, "not supported"),
    ] {
        fails(port.send(route, &[WITH_KEY], body), status, words);
    }
    fails(port.send("GET /health", &[WITH_KEY, ("host", "8080-id.localhost")], ""), 502, "was not found");
    assert!(host.sandboxes().is_empty());
}

#[test]
fn a_bad_upload_or_path_leaves_the_old_file() {
    let (host, port) = serving();
    let sandbox = host.create();
    sandbox.run("echo old >kept");
    let form = [("content-type", "multipart/form-data; boundary=edge")];
    let cut =
        "--edge\r\nContent-Disposition: form-data; name=\"file\"; filename=\"kept\"\r\n\r\nnew, and cut sh";
    fails(port.send_to(&sandbox, "/files", &form, cut), 400, "cut short");
    fails(port.send_to(&sandbox, "/files", &[("content-type", "multipart/form-data")], cut), 400, "boundary");
    for (encoding, status, words) in [("gzip", 400, "cut short"), ("br", 501, "compressed")] {
        fails(
            port.send_to(&sandbox, "/files?path=kept", &[("content-encoding", encoding)], "x"),
            status,
            words,
        );
    }
    fails(port.send_to(&sandbox, "/files", &[], "x"), 400, "empty");
    fails(port.send_to(&sandbox, "/filesystem.Filesystem/Remove", &[], "{}"), 400, "empty");
    fails(port.send_to(&sandbox, "/filesystem.Filesystem/Move", &[], r#"{"source": "kept"}"#), 400, "empty");
    assert_eq!(sandbox.run("cat kept"), "old");
}

#[test]
fn a_failed_sandbox_says_why_and_can_be_killed() {
    let (host, port) = serving();
    let path = format!("/sandboxes/{}", host.create().id);
    let view = || host.get(&format!("/v1{path}"));
    crate::fixture::signal(
        i32::try_from(view()["vmm_pid"].as_i64().unwrap()).unwrap(),
        nix::sys::signal::SIGKILL,
    );
    until("it has failed", || view()["state"] == "failed");
    fails(port.send(&format!("GET {path}"), &[WITH_KEY], ""), 422, "has failed");
    fails(port.send(&format!("{path}/pause"), &[WITH_KEY], ""), 422, "has failed");
    assert_eq!(port.send("GET /v2/sandboxes", &[WITH_KEY], "").expect(200), json!([]));
    port.send(&format!("DELETE {path}"), &[WITH_KEY], "").expect(204);
    assert!(host.sandboxes().is_empty());
}

const AS_E2B: [(&str, &str); 2] = [WITH_KEY, ("publisher", "e2b")];

impl Port {
    fn create<'a>(&self, host: &'a Host, request: Value) -> Sandbox<'a> {
        let made = self.send("/sandboxes", &AS_E2B, request.to_string()).expect(201);
        host.sandbox(&json!({ "id": made["sandboxID"] }))
    }

    fn ask(&self, sandbox: &Sandbox, verb: &str, request: Value) -> Reply {
        self.send(&format!("/sandboxes/{}/{verb}", sandbox.id), &AS_E2B, request.to_string())
    }
}

#[test]
fn an_eviction_changes_no_timeout() {
    let host = stopped("127.0.0.1:0", KEY);
    host.configure("admission.memory_budget = '128M'");
    let port = Port::start(&host);
    for (request, ttl) in [(json!({}), json!(300.0)), (json!({ "timeout": -1 }), Value::Null)] {
        let all = [(); 3].map(|()| port.create(&host, request.clone()));
        assert_eq!([all[0].state(), all[2].state()], ["paused", "running"]);
        for sandbox in [&all[2], &all[0]] {
            port.ask(sandbox, "connect", json!({ "timeout": 2 })).expect(200);
            assert_eq!(sandbox.get("")["idle_ttl_s"], ttl);
        }
        all.iter().for_each(Sandbox::kill);
    }
}

#[test]
fn a_timeout_waits_out_the_sdks_pause_and_then_goes_on() {
    let (host, port) = serving();
    let [kept, running] = [(); 2].map(|()| port.create(&host, json!({ "timeout": 2 })));
    port.ask(&kept, "pause", json!({})).expect(204);
    running.run("true");
    host.crash_and_restart();
    until("the other has expired", || crate::timers::is_gone(&running));
    assert_eq!(kept.run("echo awake"), "awake");
    until("it has expired", || crate::timers::is_gone(&kept));
}

#[test]
fn a_full_host_answers_before_the_sdk_gives_up() {
    let host = stopped("127.0.0.1:0", KEY);
    host.configure("admission = { memory_budget = '64M', evict_after = '1h' }");
    let port = Port::start(&host);
    host.create();
    fails(port.send("/sandboxes", &AS_E2B, "{}"), 503, "for 45s");
}

#[test]
fn the_code_interpreters_template_and_the_internet_can_be_asked_for() {
    crate::fixture::wan::on_own_network(|| {
        let (host, port) = serving();
        let request = json!({ "templateID": "code-interpreter-v1", "allow_internet_access": true });
        let view = port.create(&host, request).get("");
        assert_eq!([&view["template"], &view["network"]], ["default", "outbound"]);
    });
}
