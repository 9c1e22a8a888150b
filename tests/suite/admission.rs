//! More sandboxes than fit.

use std::{fs, thread::scope};

use serde_json::json;

use crate::fixture::{Host, Mount, Sandbox, Tier, expected_hash, until};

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
fn while_busy(sandbox: &Sandbox, work: impl FnOnce()) {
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
    let Some(disk) = Mount::tmpfs("256m") else { return };
    let mut host = Host::stopped(Tier::stand_in().unwrap(), "");
    host.state = disk.path().join("state");
    host.start();
    host.build_probe("64M");
    let (sandbox, pages) = (host.create(), 4096..8192);
    sandbox.probe().write(pages.clone(), 3);

    let ballast = disk.path().join("ballast");
    std::io::copy(&mut std::io::repeat(1), &mut fs::File::create(&ballast).unwrap()).unwrap_err();
    let full = ballast.metadata().unwrap().len();
    for free in [0, 4096, 8192, 1 << 20] {
        fs::File::options().write(true).open(&ballast).unwrap().set_len(full - free).unwrap();
        host.post("/v1/sandboxes", json!({})).refused(507, "no_disk_space", "disk space");
        sandbox.post("/fork", json!({})).refused(507, "no_disk_space", "disk space");
        sandbox.post("/pause", json!({})).refused(507, "no_disk_space", "No space left");
        assert_eq!(sandbox.state(), "running");
        assert_eq!(crate::fixture::names(&sandbox.dir().join("vm/snapshot")), ["base.mem"]);
    }
    fs::remove_file(ballast).unwrap();
    sandbox.pause();
    assert_eq!(sandbox.probe().hash(pages.clone()), expected_hash(pages, |_| 3));
}
