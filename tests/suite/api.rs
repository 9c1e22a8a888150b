//! The API's description, and what it does with bad requests.

use std::fs;

use serde_json::json;

use crate::fixture::Host;

/// `UPDATE_OPENAPI=1` rewrites the file.
#[test]
fn the_checked_in_description_is_the_served_one() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/openapi.json");
    let served = serde_json::to_string_pretty(&Host::plain().get("/openapi.json")).unwrap() + "\n";
    if std::env::var_os("UPDATE_OPENAPI").is_some() {
        fs::write(path, &served).unwrap();
    }
    assert!(
        fs::read_to_string(path).unwrap() == served,
        "docs/openapi.json is stale; run this test with UPDATE_OPENAPI=1"
    );
    for name in served.split("#/components/schemas/").skip(1).map(|rest| rest.split('"').next().unwrap()) {
        assert!(served.contains(&format!("\"{name}\": {{")), "{name} is referred to and not described");
    }
}

#[test]
fn bad_requests_name_their_cause_and_change_nothing() {
    let host = Host::plain();
    let sandbox = host.create();
    sandbox.pause();
    let (create, exec) = ("/v1/sandboxes".to_owned(), sandbox.route("/exec"));
    let many: serde_json::Map<_, _> = (0..65).map(|n| (n.to_string(), json!(""))).collect();
    for (path, body, status, code, words) in [
        (&create, "{".into(), 400, "bad_request", "EOF"),
        (&create, "[]".into(), 400, "bad_request", "cannot use the request's JSON"),
        (&create, "{} {}".into(), 400, "bad_request", "trailing"),
        (&create, "[".repeat(100_000), 400, "bad_request", "cannot use the request's JSON"),
        (&create, json!({ "templat": "x" }).to_string(), 400, "bad_request", "unknown field `templat`"),
        (&create, json!({ "metadata": { "a": 1 } }).to_string(), 400, "bad_request", "metadata.a"),
        (&create, json!({ "metadata": many }).to_string(), 413, "too_large", "64 labels"),
        (&create, json!({ "template": "../x" }).to_string(), 404, "template_not_found", "../x"),
        (&create, json!({ "backend": "cloud" }).to_string(), 400, "bad_request", "cloud"),
        (&create, json!({ "idle_ttl_s": -1 }).to_string(), 400, "bad_request", "idle_ttl_s"),
        (&create, json!({ "env": { "A=B": "" } }).to_string(), 400, "bad_request", "A=B"),
        (&create, json!({ "template": "x".repeat(1 << 20) }).to_string(), 413, "too_large", "1 MiB"),
        (&exec, "{}".into(), 400, "bad_request", "missing field `command`"),
        (&exec, json!({ "command": "a\0b" }).to_string(), 400, "bad_request", "NUL"),
        (&exec, json!({ "command": "x".repeat(1281 << 10) }).to_string(), 413, "too_large", "1.25 MiB"),
        (&exec, json!({ "command": "x".repeat(3 << 20) }).to_string(), 413, "too_large", "3 MiB"),
        (&exec, json!({ "command": ["echo", "x".repeat(200_000)] }).to_string(), 413, "too_large", "127 KiB"),
        (&exec, json!({ "command": [] }).to_string(), 400, "bad_request", "empty"),
        (
            &exec,
            json!({ "command": "true", "timeout_s": 1e300 }).to_string(),
            400,
            "bad_request",
            "timeout_s",
        ),
        (&sandbox.route("/fork"), json!({ "count": 0 }).to_string(), 400, "bad_request", "count"),
        (
            &sandbox.route("/pause"),
            json!({ "wait": true }).to_string(),
            400,
            "bad_request",
            "unknown field `wait`",
        ),
        (
            &sandbox.route("/snapshots"),
            json!({ "name": "a/b" }).to_string(),
            400,
            "bad_request",
            "not a usable name",
        ),
        (&"/v1/sandboxes/..%2Fx/pause".into(), String::new(), 404, "sandbox_not_found", "../x"),
        (
            &"/v1/templates".into(),
            json!({ "kernel": "/nonesuch" }).to_string(),
            400,
            "bad_request",
            "/nonesuch",
        ),
        (&"/v2/sandboxes".into(), String::new(), 404, "route_not_found", "/openapi.json"),
        (&"/v1/health".into(), String::new(), 405, "method_not_allowed", "POST"),
    ] {
        host.send("POST", path, body).refused(status, code, words);
    }
    assert_eq!((host.sandboxes().len(), sandbox.state()), (1, "paused".into()));
}

#[test]
fn the_longest_command_runs() {
    let host = Host::plain();
    let sandbox = host.create();
    for length in [127 << 10, (127 << 10) + 1, 1280 << 10] {
        let text = "é".repeat((length - "echo $# '' | wc -c".len()) / 2);
        let command = format!("echo $# '{text}' | wc -c") + &" ".repeat(length % 2);
        let reply = sandbox.exec(json!({ "command": command, "env": { "PATH": "/usr/bin:/bin" } }));
        assert_eq!((command.len(), &reply["stdout"]), (length, &json!(format!("{}\n", text.len() + 3))));
    }
}
