//! More sandboxes than fit.

use std::{
    fs,
    sync::atomic::{AtomicBool, Ordering},
    thread::scope,
};

use serde_json::json;

use crate::{
    fixture::{Host, Mount, Sandbox, Tier, expected_hash, names, until},
    limits::{begin, reply},
};

tiers!(stand_in, qemu, real: [a_fleet_that_uses_five_times_the_budget_finishes]);

fn a_fleet_that_uses_five_times_the_budget_finishes(tier: Tier) {
    const BUDGET: u64 = 128 << 20;
    // 14 guests of 48 MiB each. Callers of the probe are not seen as users, so they get a long grace.
    let (fleet, pages) = (14, 4096..16_384);
    assert!(fleet * (pages.end - pages.start) * 4096 >= 5 * BUDGET);
    let config = format!("[admission]\nmemory_budget = {BUDGET}\nevict_after = '10m'\nwait = '15m'");
    let host = Host::probing(tier, &config, "64M");
    let expected = expected_hash(pages.clone(), |_| 5);
    scope(|scope| {
        for _ in 0..fleet {
            scope.spawn(|| {
                let sandbox = host.create();
                sandbox.probe().write(pages.clone(), 5);
                sandbox.pause();
                assert_eq!(sandbox.probe().hash(pages.clone()), expected);
                assert!(host.get("/v1/health")["memory"]["charged_bytes"].as_u64().unwrap() <= BUDGET);
                sandbox.pause();
            });
        }
    });
}

/// Keeps a sandbox busy until `work` returns.
pub fn while_busy(sandbox: &Sandbox, work: impl FnOnce()) {
    let gate = sandbox.host.path(&sandbox.id);
    scope(|scope| {
        scope.spawn(|| {
            sandbox.run(&format!("touch {0}; while [ -e {0} ]; do sleep 0.02; done", gate.display()))
        });
        until("the command runs", || gate.exists());
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        fs::remove_file(&gate).unwrap();
        outcome.unwrap();
    });
}

#[test]
fn the_least_recently_used_sandbox_makes_room() {
    let host = Host::configured("[admission]\nmemory_budget = '192M'\nevict_after = '1ms'");
    let [a, b, c] = [(); 3].map(|()| host.create());
    a.run("true");
    let d = host.create();
    assert_eq!([&a, &b, &c, &d].map(Sandbox::state), ["running", "paused", "running", "running"]);
    b.run("true");
    assert_eq!([&a, &b, &c, &d].map(Sandbox::state), ["running", "running", "paused", "running"]);
}

#[test]
fn a_whole_fleet_woken_at_once_takes_turns() {
    let host = Host::configured("[admission]\nmemory_budget = '128M'\nevict_after = '1ms'");
    let fleet: Vec<_> = (0..12).map(|_| host.create()).collect();
    scope(|scope| {
        for sandbox in &fleet {
            scope.spawn(|| {
                let counts = [(); 3].map(|()| sandbox.run("echo >>lines; wc -l <lines"));
                assert_eq!(counts, ["1", "2", "3"]);
            });
        }
    });
    assert!(fleet.iter().filter(|sandbox| sandbox.state() == "running").count() <= 2);
}

#[test]
fn waiters_are_served_in_order() {
    let host = Host::configured("[admission]\nmemory_budget = '64M'\nevict_after = '1ms'");
    let fleet: Vec<_> = (0..5).map(|_| host.create()).collect();
    let order = host.path("order");
    scope(|scope| {
        while_busy(&fleet[4], || {
            for (place, sandbox) in fleet[..4].iter().enumerate() {
                let command = format!("echo {place} >>{}", order.display());
                scope.spawn(move || sandbox.run(&command));
                until("it waits", || host.get("/v1/health")["memory"]["waiting"] == place + 1);
            }
        });
    });
    assert_eq!(fs::read_to_string(order).unwrap(), "0\n1\n2\n3\n");
}

#[test]
fn a_wait_past_its_deadline_gets_503_and_changes_nothing() {
    let host = Host::configured("[admission]\nmemory_budget = '64M'\nwait = '200ms'");
    let paused = host.create();
    paused.pause();
    while_busy(&host.create(), || {
        for reply in [host.post("/v1/sandboxes", json!({})), paused.post("/resume", json!({}))] {
            assert!(reply.headers.contains_key("retry-after"));
            reply.refused(503, "busy", "memory budget");
        }
    });
    assert_eq!((host.sandboxes().len(), paused.state()), (2, "paused".into()));
}

#[test]
fn a_guest_larger_than_the_budget_is_refused_at_once() {
    let host = Host::plain();
    host.configure("admission.memory_budget = '32M'");
    host.crash_and_restart();
    host.post("/v1/sandboxes", json!({})).refused(507, "no_memory", "admission.memory_budget");
}

#[test]
fn a_full_disk_refuses_early_and_a_failed_pause_loses_nothing() {
    let disk = Mount::tmpfs("256m");
    let host = Host::on_disk(&disk, Tier::stand_in(), "");
    host.build_probe("64M");
    let (sandbox, pages) = (host.create(), 4096..8192);
    sandbox.probe().write(pages.clone(), 3);

    let (before, ballast) = (names(&sandbox.dir().join("vm")), disk.path().join("ballast"));
    std::io::copy(&mut std::io::repeat(1), &mut fs::File::create(&ballast).unwrap()).unwrap_err();
    let full = ballast.metadata().unwrap().len();
    for free in [0, 4096, 8192, 1 << 20] {
        fs::File::options().write(true).open(&ballast).unwrap().set_len(full - free).unwrap();
        host.post("/v1/sandboxes", json!({})).refused(507, "no_disk_space", "disk space");
        sandbox.post("/fork", json!({})).refused(507, "no_disk_space", "disk space");
        sandbox.post("/pause", json!({})).refused(507, "no_disk_space", "No space left");
        assert_eq!(sandbox.state(), "running");
        assert_eq!(names(&sandbox.dir().join("vm")), before);
    }
    fs::remove_file(ballast).unwrap();
    sandbox.pause();
    assert_eq!(sandbox.probe().hash(pages.clone()), expected_hash(pages, |_| 3));
}

impl Host {
    fn has_waiting(&self, count: usize) {
        until(&format!("{count} wait for room"), || self.get("/v1/health")["memory"]["waiting"] == count);
    }
}

#[test]
fn a_daemon_that_stops_refuses_its_waiters() {
    let host = Host::configured("[admission]\nmemory_budget = '640M'\nevict_after = '1h'");
    (0..10).for_each(|_| drop(host.create()));
    let waiters: Vec<_> = (0..100).map(|_| begin(&host, "POST /v1/sandboxes", "{}")).collect();
    host.has_waiting(100);
    host.stop(nix::sys::signal::SIGTERM);
    waiters.into_iter().for_each(|waiter| reply(waiter).refused(503, "busy", "stopping"));
    assert_eq!(host.processes().len(), 10);
    host.start();
    assert_eq!(host.sandboxes().len(), 10);
}

#[test]
fn sandboxes_that_are_polled_all_the_time_take_turns_with_a_waiter() {
    // None of them is ever unused for a whole `evict_after`.
    let host = Host::configured("[admission]\nmemory_budget = '256M'\nevict_after = '1s'\nwait = '1m'");
    let fifth = host.create();
    fifth.pause();
    let (polled, is_polling) = ([(); 4].map(|()| host.create()), AtomicBool::new(true));
    let served = scope(|scope| {
        for sandbox in &polled {
            scope.spawn(|| {
                while is_polling.load(Ordering::Relaxed) {
                    sandbox.run("sleep 0.05");
                }
            });
        }
        let served = fifth.post("/exec", json!({ "command": "true" }));
        is_polling.store(false, Ordering::Relaxed);
        served
    });
    served.expect(200);
}

#[test]
fn commands_for_one_sandbox_wait_side_by_side() {
    let host = Host::configured("[admission]\nmemory_budget = '64M'\nwait = '1h'");
    let paused = host.create();
    paused.pause();
    let exec = format!("POST {}", paused.route("/exec"));
    let ask = || [(); 4].map(|()| begin(&host, &exec, r#"{"command": "true"}"#));
    let busy = host.create();
    let mut asked = None;
    while_busy(&busy, || {
        asked = Some(ask());
        host.has_waiting(1);
        // Its owner is not the one that waits.
        assert_eq!(paused.state(), "resuming");
        host.send("PUT", &paused.route("/idle"), r#"{"idle_ttl_s":0}"#).expect(200);
    });
    asked.into_iter().flatten().for_each(|asked| drop(reply(asked).expect(200)));

    // One after another, these would outlast the tests' patience many times over.
    host.configure("[admission]\nmemory_budget = '64M'\nwait = '5s'");
    host.crash_and_restart();
    while_busy(&busy, || {
        let mut asked: Vec<_> = (0..25).flat_map(|_| ask()).collect();
        std::iter::from_fn(|| asked.pop())
            .for_each(|asked| reply(asked).refused(503, "busy", "memory budget"));
    });
}

#[test]
fn a_command_whose_client_has_left_evicts_nothing() {
    let host = Host::configured("[admission]\nmemory_budget = '64M'\nevict_after = '1ms'");
    let (paused, busy) = (host.create(), host.create());
    while_busy(&busy, || {
        let asked = begin(&host, &format!("POST {}", paused.route("/exec")), r#"{"command": "true"}"#);
        host.has_waiting(1);
        drop(asked);
        host.has_waiting(0);
    });
    busy.run("true");
    assert_eq!((paused.state(), &busy.get("")["pause_seq"]), ("paused".into(), &json!(0)));
}

#[test]
fn snapshots_leave_the_room_that_is_held_for_pauses() {
    let disk = Mount::tmpfs("400m");
    let host = Host::on_disk(&disk, Tier::stand_in(), "admission.disk_reserve = 0");
    host.build_probe("32M");
    let fleet: Vec<_> = (0..10).map(|_| host.create()).collect();
    fleet.iter().for_each(|sandbox| sandbox.probe().write(1024..8192, 3));
    let replies = (0..40).map(|_| fleet[0].post("/snapshots", json!({})));
    replies.into_iter().find(|reply| reply.status != 201).unwrap().refused(
        507,
        "no_disk_space",
        "held for pausing",
    );
    fleet.iter().for_each(|sandbox| drop(sandbox.pause()));
}

#[test]
fn no_more_pauses_write_at_once_than_there_are_slots() {
    let host = Host::configured("admission.io_slots = 2");
    let fleet: Vec<_> = (0..6).map(|_| host.create()).collect();
    let order = host.inject("hold", "capture.memory");
    host.steps();
    let pauses: Vec<_> =
        fleet.iter().map(|sandbox| begin(&host, &format!("POST {}", sandbox.route("/pause")), "")).collect();
    until("all are frozen, and two are writing", || {
        host.arrivals("pause.frozen") == 6 && host.arrivals("capture.memory") >= 2
    });
    assert_eq!(host.arrivals("capture.state"), 2);
    fs::remove_file(order).unwrap();
    pauses.into_iter().for_each(|pause| drop(reply(pause).expect(200)));
}
