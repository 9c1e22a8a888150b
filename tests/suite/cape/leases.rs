//! Whatever goes wrong, no request is left that nobody knows of.

use std::{collections::BTreeSet, fs, io::read_to_string};

use nix::sys::signal::{SIGKILL, SIGTERM};
use serde_json::json;

use super::pool::{Pool, values};
use crate::fixture::{Sandbox, eventually, names, request, signal, until};

fn delete(sandbox: &Sandbox) {
    sandbox.host.send("DELETE", &sandbox.route(""), "").expect(204);
}

#[track_caller]
fn fails_with(sandbox: &Sandbox, words: &str) {
    until(words, || sandbox.get("")["error"].as_str().is_some_and(|error| error.contains(words)));
    assert_eq!(sandbox.state(), "failed");
}

/// Gives a client whose request CAPE has accepted, while `cape run` has not yet said so.
fn stall_submit(pool: &Pool) -> std::os::unix::net::UnixStream {
    pool.set("queue", "");
    pool.set("fault.run", "slow");
    let client = pool.begin_create();
    until("it is accepted", || pool.states() == ["QUEUED"]);
    client
}

#[test]
fn a_client_that_leaves_during_the_submit_leaks_nothing() {
    let pool = Pool::new();
    drop(stall_submit(&pool));
    until("the daemon has noticed", || pool.arrivals("kill.condemned") > 0);
    pool.unset("fault.run");
    pool.assert_nothing_left();
    assert_eq!(pool.states(), ["CANCELLED"]);
}

#[test]
fn a_daemon_that_stops_during_the_submit_cancels_first() {
    let pool = Pool::new();
    let client = stall_submit(&pool);
    signal(pool.pid().cast_signed(), SIGTERM);
    until("the create is given up", || pool.arrivals("kill.condemned") > 0);
    pool.unset("fault.run");
    assert!(read_to_string(client).unwrap().contains("the daemon is stopping"));
    pool.stop(SIGTERM);
    assert_eq!(pool.states(), ["CANCELLED"]);
    pool.start();
}

#[test]
fn a_submit_that_outlives_the_daemon_is_harvested_by_the_next() {
    let pool = Pool::new();
    let _client = stall_submit(&pool);
    pool.crash_and_restart();
    fails_with(&pool.sandboxes()[0], "is being cancelled");
    pool.unset("fault.run");
    pool.assert_nothing_left();
    assert_eq!(pool.states(), ["CANCELLED"]);
}

#[test]
fn a_create_that_times_out_says_what_it_waited_for() {
    let pool = Pool::with("create_timeout = '5s'");
    pool.set("queue", "");
    pool.try_create(json!({})).refused(502, "cape_failed", "create_timeout, 5s: its request is QUEUED");
    pool.assert_nothing_left();
    assert_eq!(pool.states(), ["CANCELLED"]);
}

#[test]
fn a_create_that_times_out_during_the_submit_leaks_nothing() {
    let pool = Pool::with("create_timeout = '5s'");
    let _client = stall_submit(&pool);
    until("the create is given up", || pool.arrivals("kill.condemned") > 0);
    pool.unset("fault.run");
    pool.assert_nothing_left();
    assert_eq!(pool.states(), ["CANCELLED"]);
}

#[test]
fn a_hung_command_is_killed_and_the_id_that_it_printed_is_cancelled() {
    let pool = Pool::with("call_timeout = '5s'");
    pool.set("queue", "");
    pool.set("faults.cancel", "hang\n");
    pool.try_create(json!({ "task_id": "hang-after-id" })).refused(
        502,
        "cape_failed",
        "within 5s, and was killed",
    );
    pool.assert_nothing_left();
    assert_eq!((pool.states(), pool.calls("cancel").len()), (vec!["CANCELLED".into()], 2));
    let all = procfs::process::all_processes().unwrap().flatten().filter_map(|process| process.stat().ok());
    assert_eq!(all.filter(|stat| stat.ppid.cast_unsigned() == pool.pid()).count(), 0);
}

#[test]
fn an_unknown_id_leaves_the_session_key_listed_until_it_is_killed() {
    for (fault, crash) in [("garbage", false), ("hang-before-id", false), ("hang-before-id", true)] {
        let pool = Pool::with("call_timeout = '5s'");
        pool.set("queue", "");
        pool.set("fault.run", fault);
        let _client = pool.begin_create();
        until("it is accepted", || pool.states() == ["QUEUED"]);
        if crash {
            pool.crash_and_restart();
        }
        let (sandbox, run) = (pool.sandboxes().remove(0), pool.calls("run").remove(0));
        let words = format!("session key {} cancelled", values(&run, "--session-key")[0]);
        fails_with(&sandbox, &words);
        until("the log has it", || pool.log().contains(&words));
        pool.assert_token_kept();
        pool.crash_and_restart();
        fails_with(&sandbox, &words);

        // Without its meta directory, the workload gives the node straight back.
        pool.unset("queue");
        until("it has ended", || pool.states() == ["FAILED"]);
        sandbox.kill();
    }
}

#[test]
fn a_kill_succeeds_at_once_and_the_cancel_is_retried_across_restarts() {
    let pool = Pool::stopped("");
    pool.settle(&format!("ports = '{}'", pool.first_port), &[]);
    pool.start();
    let sandbox = pool.lease(json!({ "metadata": { "job": "7" } }));
    pool.set("fault.cancel", "503");
    let killed = pool.cli(&["kill", &sandbox.id]);
    assert!(killed.status.success() && String::from_utf8_lossy(&killed.stderr).contains("stays listed"));
    fails_with(&sandbox, "not cancelled yet");
    delete(&sandbox);
    sandbox.post("/exec", json!({ "command": "true" })).refused(409, "sandbox_failed", "not cancelled yet");
    pool.send("PUT", &sandbox.route("/idle"), r#"{"idle_ttl_s":0}"#).refused(409, "conflict", "killed");
    until("the agent has left by itself", || pool.states() == ["COMPLETED"]);

    pool.crash_and_restart();
    fails_with(&sandbox, "not cancelled yet");
    assert_eq!(sandbox.get("")["metadata"]["job"], "7");
    pool.try_create(json!({})).refused(503, "busy", "cape.ports");
    pool.assert_token_kept();
    let tries = pool.calls("cancel").len();
    until("it tries again", || pool.calls("cancel").len() > tries);
    pool.unset("fault.cancel");
    pool.assert_nothing_left();
    assert_eq!(pool.lease(json!({})).get("")["cape"]["port"], pool.first_port);
}

#[test]
fn a_404_confirms_a_cancel() {
    let pool = Pool::new();
    let sandbox = pool.lease(json!({}));
    pool.set("fault.cancel", "404");
    delete(&sandbox);
    pool.assert_nothing_left();
    assert_eq!(pool.calls("cancel").len(), 1);
}

#[test]
fn a_lease_that_ends_is_noticed_and_a_controller_that_is_down_ends_nothing() {
    let pool = Pool::with("failed_polls = 1");
    let [expired, lost, forgotten] = [(); 3].map(|()| pool.lease(json!({})));
    pool.set("fault.status", "503");
    let polls = pool.calls("status").len();
    until("many polls have failed", || pool.calls("status").len() > polls + 12);
    pool.unset("fault.status");
    assert_eq!(expired.run("echo up"), "up");

    pool.set("req-000001/state", "EXPIRED");
    fails_with(&expired, "req-000001 ended as EXPIRED");
    expired.post("/exec", json!({ "command": "true" })).refused(409, "sandbox_failed", "EXPIRED");
    pool.unset("req-000003/state");
    fails_with(&forgotten, "no longer knows the request req-000003");

    // A node that is lost closes no connection.
    let agent = lost.run("echo $PPID").parse().unwrap();
    std::thread::scope(|scope| {
        let command = scope.spawn(|| lost.post("/exec", json!({ "command": "touch begun; sleep 300" })));
        until("it has begun", || pool.workspace_root.join(&lost.id).join("begun").exists());
        signal(agent, nix::sys::signal::SIGSTOP);
        pool.set("req-000002/state", "LOST");
        command.join().unwrap().refused(409, "interrupted", "LOST");
        signal(agent, nix::sys::signal::SIGCONT);
    });
    until("their meta directories are gone", || names(&pool.meta_root).is_empty());
}

#[test]
fn a_new_daemon_adopts_live_requests_and_their_ports() {
    let pool = Pool::new();
    let [kept, expired] = [(); 2].map(|()| pool.lease(json!({ "env": { "WHO": "me" } })));
    let background = kept.run("sleep 300 >/dev/null 2>&1 & echo $!");
    pool.stop(SIGTERM);
    assert_eq!(pool.states(), ["RUNNING", "RUNNING"]);
    pool.set("req-000002/state", "EXPIRED");
    pool.start();
    assert_eq!(kept.run(&format!("kill -0 {background} && echo $WHO")), "me");
    fails_with(&expired, "EXPIRED");

    pool.stop(SIGKILL);
    pool.set("fault.status", "503");
    pool.settle("controller_url = 'http://127.0.0.1:10'", &[]);
    pool.start();
    assert_eq!(kept.run("echo up"), "up");
    fails_with(&expired, "EXPIRED");
    pool.unset("fault.status");
    assert_ne!(pool.lease(json!({})).get("")["cape"]["port"], kept.get("")["cape"]["port"]);
    delete(&kept);
    let cancel = eventually("it is cancelled", || {
        pool.calls("cancel").into_iter().find(|argv| argv[1] == "req-000001")
    });
    assert_eq!(values(&cancel, "--controller-url"), [super::pool::CONTROLLER]);
}

#[test]
fn a_damaged_record_shows_the_session_key_and_a_newer_one_stops_the_daemon() {
    let pool = Pool::new();
    let sandbox = pool.lease(json!({}));
    let path = sandbox.dir().join("cape.json");
    let record = fs::read_to_string(&path).unwrap();
    pool.stop(SIGKILL);
    fs::write(&path, record.replace("\"format\":1", "\"format\":2")).unwrap();
    crate::fixture::refused(&pool.serve_command().output().unwrap(), 1, "upgrade torpor");
    fs::write(&path, &record[..20]).unwrap();
    pool.start();
    fails_with(&sandbox, &format!("session key torpor-{}", sandbox.id));

    fs::write(&path, record).unwrap();
    pool.crash_and_restart();
    assert_eq!(sandbox.run("echo mended"), "mended");
}

#[test]
fn a_crash_or_a_failure_at_any_step_leaks_nothing() {
    let pool = Pool::new();
    let cycle = || {
        let created = request(&pool.socket, "POST", "/v1/sandboxes", r#"{"backend":"cape"}"#).ok()?;
        if created.status != 201 {
            created.refused(500, "internal", "injected");
            return None;
        }
        request(&pool.socket, "DELETE", &pool.sandbox(&created.expect(201)).route(""), "").ok()
    };
    pool.steps();
    cycle().unwrap().expect(204);
    pool.assert_nothing_left();
    let steps = pool.steps();
    assert_eq!(steps.iter().filter(|step| step.starts_with("cape.")).count(), 7, "{steps:?}");
    for step in steps {
        for verb in ["crash", "fail"] {
            eprintln!("{verb} at {step}");
            let order = pool.inject(verb, &step);
            cycle();
            until("the step is reached", || !order.exists());
            if verb == "crash" {
                pool.crash_and_restart();
            }
            pool.assert_nothing_left();
            // A workload ends by itself without its meta directory, which must not hide a missing cancel.
            let cancelled: BTreeSet<_> =
                pool.calls("cancel").into_iter().map(|argv| argv[1].clone()).collect();
            assert_eq!(cancelled.len(), pool.states().len());
        }
    }
}

#[test]
fn fifty_creates_at_once_with_a_third_failing_leave_nothing() {
    let pool = Pool::stopped("");
    let ports = pool.first_port..pool.first_port + 50;
    let settings =
        format!("ports = '{}-{}'\npoll_interval = '1s'\nwatch_interval = '1m'", ports.start, ports.end - 1);
    pool.settle(&settings, &[]);
    pool.start();
    let create = |n: usize| {
        let fault = if n.is_multiple_of(3) { ["503", "exit", "infeasible", "403"][n % 4] } else { "none" };
        let reply = pool.try_create(json!({ "task_id": fault, "env": { "N": n.to_string() } }));
        if fault != "none" {
            reply.refused(502, "cape_failed", "");
            return None;
        }
        let sandbox = pool.sandbox(&reply.expect(201));
        assert_eq!(sandbox.run("echo $N"), n.to_string());
        Some(sandbox)
    };
    let sandboxes: Vec<_> = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..50).map(|n| scope.spawn(move || create(n))).collect();
        threads.into_iter().filter_map(|thread| thread.join().unwrap()).collect()
    });
    let used: BTreeSet<_> =
        sandboxes.iter().map(|sandbox| sandbox.get("")["cape"]["port"].as_u64()).collect();
    let runs = pool.calls("run");
    let keys: BTreeSet<_> = runs.iter().map(|argv| values(argv, "--session-key")).collect();
    assert_eq!((sandboxes.len(), used.len(), keys.len()), (33, 33, 50));
    std::thread::scope(|scope| sandboxes.iter().for_each(|sandbox| drop(scope.spawn(|| delete(sandbox)))));
    pool.assert_nothing_left();
    assert_eq!(pool.calls("cancel").len(), pool.states().len());
    assert_eq!(names(&pool.workspace_root), [""; 0]);

    // The daemon has every port back too: all fifty are given out again before the range is full.
    ports.for_each(|port| drop(std::net::TcpListener::bind(("127.0.0.1", port)).unwrap()));
    let hold = pool.inject("hold", "create.begun");
    let clients: Vec<_> = (0..50).map(|_| pool.begin_create()).collect();
    until("all fifty have a port", || pool.sandboxes().len() == 50);
    pool.try_create(json!({})).refused(503, "busy", "cape.ports");
    drop(clients);
    fs::remove_file(hold).unwrap();
}
