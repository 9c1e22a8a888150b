//! When a sandbox is paused or killed without being asked, and when a command times out.

use std::time::{Duration, Instant};

use nix::sys::signal::{SIGKILL, SIGTERM};
use serde_json::{Value, json};

use crate::fixture::{Host, Sandbox, Tier, refused, stdout, until};

tiers!(qemu, real: [the_clock_that_timeouts_go_by_stands_still_during_a_pause]);

pub fn is_gone(sandbox: &Sandbox) -> bool {
    sandbox.host.send("GET", &sandbox.route(""), "").status == 404
}

fn timers(sandbox: &Sandbox) -> Value {
    let view = sandbox.get("");
    json!([view["idle_ttl_s"], view["idle_action"], view["kill_at"].is_string(), view["kill_unused_s"]])
}

#[test]
fn the_timers_are_set_and_changed_independently() {
    let host = Host::plain();
    let id = stdout(host.cli(&["create", "--idle-ttl", "10m", "--kill-after", "1h"]));
    let sandbox = host.sandbox(&json!({ "id": id.trim() }));
    let update = |options: &[&str]| host.cli(&[&["update", &sandbox.id], options].concat());
    assert_eq!(timers(&sandbox), json!([600.0, "pause", true, null]));
    let deadline = sandbox.get("")["kill_at"].take();
    stdout(update(&["--kill-unused", "20m"]));
    host.crash_and_restart();
    let fork = sandbox.fork(1).remove(0);
    assert_eq!(
        (timers(&fork), fork.get("")["kill_at"].take()),
        (json!([600.0, "pause", true, 1200.0]), deadline)
    );
    stdout(update(&["--kill-after", "0", "--idle-ttl", "0"]));
    assert_eq!(timers(&sandbox), json!([null, "pause", false, 1200.0]));
    refused(&update(&[]), 2, "--kill-after");
    host.send("PUT", &sandbox.route("/idle"), r#"{"kill_after_s":-1}"#).refused(
        400,
        "bad_request",
        "kill_after_s",
    );
}

#[test]
fn a_sandbox_is_paused_when_idle_and_killed_when_it_stays_unused() {
    let host = Host::plain();
    let sandbox = host.create_with(json!({ "idle_ttl_s": 0.1, "kill_unused_s": 3 }));
    until("it is killed", || is_gone(&sandbox));
    assert!(host.log().contains(&format!("INFO pause id={}", sandbox.id)));
}

#[test]
fn a_deadline_kills_a_sandbox_that_is_in_use() {
    let host = Host::plain();
    let sandbox = host.create_with(json!({ "kill_after_s": 2 }));
    sandbox.post("/exec", json!({ "command": "sleep 1000" })).refused(409, "interrupted", "was killed");
}

#[test]
fn no_restart_renews_a_timer() {
    for how in [SIGKILL, SIGTERM] {
        let host = Host::plain();
        let doomed = [
            json!({ "idle_ttl_s": 4, "idle_action": "kill" }),
            json!({ "kill_unused_s": 4 }),
            json!({ "kill_after_s": 4 }),
        ]
        .map(|timers| host.create_with(timers));
        let sleepy = host.create_with(json!({ "idle_ttl_s": 4 }));
        doomed[0].pause();
        until("each has run out", || {
            std::thread::sleep(Duration::from_secs(1));
            let is_done = doomed.iter().all(is_gone) && sleepy.state() == "paused";
            host.stop(how);
            host.start();
            is_done
        });
    }
}

#[test]
fn a_crash_during_a_long_use_does_not_kill_early() {
    let host = Host::plain();
    let sandbox = host.create_with(json!({ "kill_unused_s": 5 }));
    let record = || std::fs::read_to_string(sandbox.dir().join("record.json")).unwrap();
    until("its last use is stored", || record().contains("unused_since"));
    let mut client = host.command(&["exec", &sandbox.id, "sleep 1000"]).spawn().unwrap();
    std::thread::sleep(Duration::from_secs(6));
    host.crash_and_restart();
    assert_eq!((client.wait().unwrap().code(), sandbox.run("echo alive")), (Some(125), "alive".into()));
}

fn the_clock_that_timeouts_go_by_stands_still_during_a_pause(tier: Tier) {
    let host = Host::on(tier, "");
    let sandbox = host.create();
    // A guest that goes by the TSC would pass whatever the VMM did.
    let uptime =
        "echo kvm-clock >/sys/devices/system/clocksource/clocksource0/current_clocksource; cat /proc/uptime";
    let uptime = || sandbox.run(uptime).split(' ').next().unwrap().parse::<f64>().unwrap();
    let (start, before) = (Instant::now(), uptime());
    sandbox.pause();
    std::thread::sleep(Duration::from_secs(15));
    assert!(uptime() - before < start.elapsed().as_secs_f64() - 14.0);
}
