//! Creating a sandbox, and using it.

use std::{
    fs,
    io::{BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    os::unix::fs::PermissionsExt,
    process::Stdio,
};

use serde_json::json;

use super::pool::{CONTROLLER, PYTHON, Pool, TOKEN, script, values};
use crate::fixture::{eventually, names, refused, stdout, until};

const AWKWARD: &str = "it's \"$(odd)\" `a`\n=b";

const SERVER: &str = r#"
import http.server, os, socketserver
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(503 if self.path != "/health" or os.path.exists(os.environ["UNWELL"]) else 200)
        self.end_headers()
        open("asked", "w")
socketserver.TCPServer(("127.0.0.1", int(os.environ["AGENTIX_BIND_PORT"])), Handler).serve_forever()
"#;

/// A bundle that runs `first`, and then is healthy unless the pool has a file `unwell`.
fn bundle(pool: &Pool, first: &str) -> String {
    let (dir, unwell) = (pool.path("the 'bundle'"), format!("UNWELL={}/unwell", pool.dir.display()));
    let serve = shlex::try_join(["env", &unwell, &PYTHON, "-S", "-c", SERVER]).unwrap();
    script(&dir.join("runtime/bootstrap.sh"), &format!("{first}\nexec {serve}"));
    dir.to_str().unwrap().into()
}

#[test]
fn no_port_of_a_node_is_forwarded() {
    let pool = Pool::new();
    let (sandbox, port) = (pool.lease(json!({})), pool.first_port);
    sandbox.post(&format!("/forward?port={port}"), json!({})).refused(501, "not_supported", "loopback");
    refused(&pool.cli(&["port-forward", &sandbox.id, &format!("0:{port}")]), 1, "loopback");
}

#[test]
fn a_create_is_one_request_that_runs_commands() {
    let pool =
        Pool::with("binds = ['/data sets:/data:ro']\nmax_duration = '1h'\nruntime_adapter = 'local-process'");
    let request =
        json!({ "image": "my image:1", "gpus": 2, "cpu": 2.5, "memory": "1025M", "env": { "ODD": AWKWARD } });
    let sandbox = pool.lease(request);
    let (view, key) = (sandbox.get(""), format!("torpor-{}", sandbox.id));
    let [meta, workspace] = [&pool.meta_root, &pool.workspace_root].map(|root| root.join(&sandbox.id));
    assert_eq!((&view["state"], &view["backend"]), (&json!("running"), &json!("cape")));
    assert_eq!(
        (&view["cape"]["request_id"], &view["cape"]["session_key"]),
        (&json!("req-000001"), &json!(key))
    );
    assert!(view["runtime_url"].is_null() && view["vmm_pid"].is_null());
    assert_eq!(pool.get("/v1/health")["memory"]["charged_bytes"], 0);

    let [run] = &pool.calls("run")[..] else { panic!("not one request") };
    #[rustfmt::skip]
    assert_eq!(run[..run.iter().position(|word| word == "--").unwrap()], [
        "run", "--controller-url", CONTROLLER, &format!("--token={TOKEN}"), "--pool", "h100 'west'", "--user", "ada",
        "--task-id", &key, "--image", "my image:1", "--gpus", "2", "--cpu-cores", "3", "--memory-gb", "2",
        "--isolation-policy", "default", "--runtime-adapter", "local-process", "--max-duration-seconds", "3600",
        "--session-key", &key, "--bind", &format!("{}:/agentix-meta:rw", meta.display()),
        "--bind", "/data sets:/data:ro",
    ]);

    assert_eq!(sandbox.run(r#"printf %s "$ODD""#), AWKWARD);
    assert_eq!(sandbox.run("echo $CUDA_VISIBLE_DEVICES"), "0,1");
    assert_eq!(sandbox.run("pwd"), workspace.to_str().unwrap());
    assert_eq!(sandbox.exec(json!({ "command": "sleep 300", "timeout_s": 0.1 }))["exit_code"], 124);
    let contents: Vec<u8> = (0..=255).cycle().take(300_000).collect();
    fs::write(pool.path("in"), &contents).unwrap();
    stdout(pool.cli(&["cp", "in", &format!("{}:a file", sandbox.id)]));
    stdout(pool.cli(&["cp", &format!("{}:a file", sandbox.id), "out"]));
    assert!(fs::read(pool.path("out")).unwrap() == contents);

    sandbox.run("setsid sleep 300 >/dev/null 2>&1 &");
    sandbox.kill();
    pool.assert_nothing_left();
    assert_eq!((pool.states(), pool.calls("run").len()), (vec!["CANCELLED".into()], 1));
    assert_eq!(names(&workspace), ["a file"]);
}

#[test]
fn the_agent_serves_only_whoever_has_its_secret() {
    let pool = Pool::with("runtime_adapter = 'apptainer'");
    let [sandbox, other] = [(); 2].map(|()| pool.lease(json!({})));
    let files = [&sandbox, &other].map(|sandbox| pool.meta_root.join(&sandbox.id).join("secret"));
    let [own, others] = files.each_ref().map(|file| fs::read_to_string(file).unwrap());
    assert_eq!(fs::metadata(&files[0]).unwrap().permissions().mode() & 0o777, 0o600);

    let answer = |secret: &str| {
        let mut stream = TcpStream::connect(("127.0.0.1", pool.first_port)).unwrap();
        stream.write_all(secret.as_bytes()).unwrap();
        let mut answer = String::new();
        let _ = stream.take(3).read_to_string(&mut answer);
        answer
    };
    assert_eq!([answer(&others), answer(&"0".repeat(64)), answer(&own)], ["", "", "OK\n"]);

    let agent = sandbox.run("cat /proc/$PPID/cmdline /proc/$PPID/environ; env");
    assert!(agent.contains("mounted-agentix-meta/secret"), "{agent}");
    for text in [agent, pool.calls("run").concat().concat(), pool.log(), sandbox.get("").to_string()] {
        assert!(!text.contains(&own), "{text}");
    }
}

#[test]
fn a_bundle_gives_its_url_once_it_is_healthy() {
    for (adapter, started_as) in
        [("local-process", "the 'bundle'/runtime"), ("bubblewrap", "mounted-nix/runtime")]
    {
        let mut pool = Pool::stopped(&format!("runtime_adapter = '{adapter}'"));
        let proxy = TcpListener::bind("127.0.0.1:0").unwrap();
        let names = ["http_proxy", "HTTP_PROXY", "ALL_PROXY"];
        pool.host.env =
            names.map(|name| (name.into(), format!("http://{}", proxy.local_addr().unwrap()))).into();
        pool.host.env.extend(["no_proxy", "NO_PROXY"].map(|name| (name.into(), String::new())));
        pool.start();
        pool.set("unwell", "");
        let bundle = bundle(&pool, r#"printf %s "$0 $ODD" >started"#);
        let view = std::thread::scope(|scope| {
            let created =
                scope.spawn(|| pool.try_create(json!({ "bundle": bundle, "env": { "ODD": AWKWARD } })));
            let sandbox = eventually("it is listed", || pool.sandboxes().pop());
            until("its health is asked", || pool.workspace_root.join(&sandbox.id).join("asked").exists());
            assert!(sandbox.state() == "creating" && sandbox.get("")["runtime_url"].is_null());
            pool.unset("unwell");
            created.join().unwrap().expect(201)
        });
        let sandbox = pool.sandbox(&view);
        assert_eq!(view["runtime_url"], format!("http://127.0.0.1:{}", pool.first_port));
        assert_eq!(values(&pool.calls("run")[0], "--bind")[1], format!("{bundle}:/nix:ro"));
        let started = fs::read_to_string(pool.workspace_root.join(&sandbox.id).join("started")).unwrap();
        assert!(started.ends_with(&format!("{started_as}/bootstrap.sh {AWKWARD}")), "{started}");
        sandbox.post("/exec", json!({ "command": "true" })).refused(501, "not_supported", "runtime_url");

        pool.crash_and_restart();
        sandbox.becomes("running");
        assert_eq!(sandbox.get("")["runtime_url"], view["runtime_url"]);
    }
}

#[test]
fn a_node_finds_its_own_address_and_a_template_leads_through_a_tunnel() {
    let pool = Pool::stopped("");
    pool.settle("url_template = 'http://127.0.0.1:{port}/'", &["node_address"]);
    pool.start();
    for (addresses, node) in
        [("127.0.1.1 fe80::1 192.0.2.7 192.0.2.8", "192.0.2.7"), ("127.0.1.1", "gpu-7.invalid")]
    {
        let hostname = format!(r#"if [ "$1" = -i ]; then echo {addresses}; else echo gpu-7.invalid; fi"#);
        script(&pool.dir.join("bin/hostname"), &hostname);
        let view = pool.try_create(json!({ "bundle": bundle(&pool, "") })).expect(201);
        assert_eq!(view["cape"]["node"], node);
        assert_eq!(view["runtime_url"], format!("http://127.0.0.1:{}", view["cape"]["port"]));
    }
}

#[test]
fn a_half_written_marker_is_waited_for() {
    let pool = Pool::new();
    pool.set("queue", "");
    let _client = pool.begin_create();
    until("it is queued", || pool.states() == ["QUEUED"]);
    let sandbox = pool.sandboxes().remove(0);
    let listener = TcpListener::bind(("127.0.0.1", pool.first_port)).unwrap();
    listener.set_nonblocking(true).unwrap();
    let whole = format!("AGENTIX_ENDPOINT 127.0.0.1 {}\n", pool.first_port);
    for cut in [0, 9, 22, whole.len() - 1] {
        fs::write(pool.meta_root.join(&sandbox.id).join("endpoint"), &whole[..cut]).unwrap();
        let polls = pool.calls("status").len();
        until("it has been read", || pool.calls("status").len() > polls + 1);
    }
    assert!(listener.accept().is_err() && sandbox.state() == "creating");
    drop(listener);
    pool.unset("queue");
    assert_eq!(sandbox.run("echo up"), "up");
}

#[test]
fn the_command_line_shows_the_queue() {
    let pool = Pool::new();
    pool.set("queue", "");
    let arguments =
        ["create", "--backend", "cape", "--image=-i", "--gpus", "1", "--cpu", "0.5", "--memory", "16g"];
    let mut create = pool.command(&arguments).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut notes = BufReader::new(create.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(notes.next().unwrap(), "torpor: req-000001 is QUEUED");
    let _other = pool.begin_create();
    until("both are queued", || pool.get("/v1/sandboxes")[1]["cape"]["state"] == "QUEUED");
    pool.set("req-000001/state", "PREPARING_IMAGE");
    assert_eq!(notes.next().unwrap(), "torpor: req-000001 is PREPARING_IMAGE");
    pool.unset("queue");
    let id = stdout(create.wait_with_output().unwrap());
    assert_eq!(stdout(pool.cli(&["exec", id.trim(), "--", "echo", "up"])), "up\n");
    let run = &pool.calls("run")[0];
    assert_eq!(["--gpus", "--cpu-cores", "--memory-gb"].map(|flag| values(run, flag)[0]), ["1", "1", "16"]);
    assert!(run.contains(&"--image=-i".into()));
    refused(&pool.cli(&["create", "--backend", "cape", "--cpu", "nan"]), 2, "expected a number");
}

#[test]
fn a_final_state_fails_the_create_with_its_logs() {
    let pool = Pool::new();
    let logs = "req-000001 ended as FAILED, with these logs: booting\nno GPU for <redacted>";
    pool.try_create(json!({ "task_id": "exit" })).refused(502, "cape_failed", logs);
    pool.try_create(json!({ "task_id": "infeasible" })).refused(502, "cape_failed", "INFEASIBLE");
    pool.try_create(json!({ "bundle": pool.path("absent") })).refused(502, "cape_failed", "absent/runtime");
    let flood = bundle(&pool, "seq 1000000; echo last words; exit 1");
    let reply = pool.try_create(json!({ "bundle": flood }));
    assert!(reply.body.len() < 5000);
    reply.refused(502, "cape_failed", "1000000\nlast words");
    let _taken = TcpListener::bind(("127.0.0.1", pool.first_port + 4)).unwrap();
    pool.try_create(json!({})).refused(502, "cape_failed", "Address already in use");
    pool.assert_nothing_left();
}

#[test]
fn only_too_many_failed_polls_in_a_row_fail_a_create() {
    let pool = Pool::with("failed_polls = 2");
    pool.set("queue", "");
    pool.set("faults.status", "503\ngarbage\nnone\nstranger\n404\nnone\n500\n500\n503\n");
    let words = "3 polls in a row failed: `cape status` failed (exit status: 1): {\"status\": 503";
    pool.try_create(json!({})).refused(502, "cape_failed", words);
    pool.assert_nothing_left();
    assert_eq!((pool.calls("status").len(), pool.states()), (9, vec!["CANCELLED".into()]));
}

#[test]
fn what_needs_a_snapshot_is_not_supported() {
    let pool = Pool::new();
    let (sandbox, words) = (pool.lease(json!({ "memory": "100T" })), "not supported by this backend");
    for route in ["/pause", "/snapshots", "/fork"] {
        sandbox.post(route, json!({})).refused(501, "not_supported", words);
    }
    sandbox.post("/rollback", json!({ "snapshot": "any" })).refused(501, "not_supported", words);
    pool.send("PUT", &sandbox.route("/idle"), r#"{"idle_ttl_s":1}"#).refused(501, "not_supported", words);
    pool.try_create(json!({ "idle_ttl_s": 1 })).refused(501, "not_supported", "idle action kill");
    sandbox.resume();
    assert_eq!(sandbox.run("echo up"), "up");
    assert!(sandbox.get("/snapshot-sizes").is_null());

    pool.send("PUT", &sandbox.route("/idle"), r#"{"idle_ttl_s":0.01,"idle_action":"kill"}"#).expect(200);
    pool.assert_nothing_left();
    assert_eq!(pool.states(), ["CANCELLED"]);
}
