//! Operations that a kill or a bug cuts into.

use std::fs;

use serde_json::json;

use crate::{
    fixture::{Host, until},
    limits::{begin, reply},
};

#[test]
fn a_kill_waits_for_the_file_work_that_it_cuts_into_and_nothing_comes_back() {
    let host = Host::configured("snapshots.merge_threshold = 0");
    let rollback = json!({ "snapshot": host.create().snapshot() }).to_string();
    for (verb, body, step) in [
        ("/rollback", &*rollback, "rollback.prepared"),
        ("/rollback", &rollback, "rollback.committed"),
        ("/pause", "", "capture.memory"),
        ("/pause", "", "compact.written"),
        ("/snapshots", "", "snapshot.copied"),
    ] {
        let (sandbox, order) = (host.create(), host.inject("hold", step));
        host.steps();
        let asked = begin(&host, &format!("POST {}", sandbox.route(verb)), body);
        until("the step is reached", || host.arrivals(step) == 1);
        let kill = begin(&host, &format!("DELETE {}", sandbox.route("")), "");
        // A merge follows its pause's reply.
        assert_eq!(reply(asked).status, if step.starts_with("compact") { 200 } else { 409 });
        assert_eq!(
            host.arrivals(if step.starts_with("compact") { "kill.stopped" } else { "kill.condemned" }),
            0,
            "{step}"
        );
        fs::remove_file(order).unwrap();
        reply(kill).expect(204);
        assert!(!sandbox.dir().exists());
        host.assert_no_leaks();
    }
    host.crash_and_restart();
    assert_eq!(host.sandboxes().len(), 1);
}

#[test]
fn a_kill_that_cannot_remove_the_files_says_so_and_can_be_repeated() {
    let host = Host::plain();
    let sandbox = host.create();
    let kill = begin(&host, "GET /v1/health", "");
    reply(&kill).expect(200);
    host.allow_files(3);
    std::io::Write::write_all(
        &mut &kill,
        format!("DELETE {} HTTP/1.1\r\n\r\n", sandbox.route("")).as_bytes(),
    )
    .unwrap();
    let answer = reply(kill);
    host.allow_files(1024);
    answer.refused(503, "busy", "its files remain");
    assert_eq!((sandbox.state(), host.processes()), ("failed".into(), vec![]));
    sandbox.kill();
}

#[test]
fn a_bug_in_any_operation_leaves_a_sandbox_that_can_be_killed_or_none() {
    let host = Host::plain();
    for step in ["create.begun", "start.spawned", "start.recorded", "create.started"] {
        host.inject("panic", step);
        host.post("/v1/sandboxes", json!({})).refused(500, "internal", "met a bug");
        assert!(host.sandboxes().is_empty());
        host.assert_no_leaks();
    }
    let sandbox = host.create();
    host.inject("panic", "commit.synced");
    sandbox.post("/pause", json!({})).refused(500, "internal", "met a bug");
    sandbox.becomes("failed");
    // The fixture fails a test whose log has a panic.
    fs::write(host.path("log"), "").unwrap();
}

#[test]
fn a_damaged_record_is_never_overwritten() {
    let host = Host::plain();
    let sandbox = host.create_with(json!({ "metadata": { "kept": "yes" } }));
    sandbox.pause_and_settle();
    let path = sandbox.dir().join("record.json");
    let whole = fs::read_to_string(&path).unwrap();
    let set_idle = || host.send("PUT", &sandbox.route("/idle"), r#"{"idle_ttl_s":3600}"#);
    fs::write(&path, &whole[1..]).unwrap();
    for _ in ["while the daemon runs", "since before it started"] {
        set_idle().refused(409, "conflict", "record.json is damaged");
        assert_eq!(fs::read_to_string(&path).unwrap(), whole[1..]);
        host.crash_and_restart();
    }
    fs::write(&path, whole).unwrap();
    set_idle().expect(200);
    host.crash_and_restart();
    assert_eq!((sandbox.state(), &sandbox.get("")["metadata"]["kept"]), ("paused".into(), &json!("yes")));
}
