//! Sandboxes that stay paused.

use std::fs;

use nix::sys::signal::SIGKILL;
use serde_json::json;

use crate::{
    fixture::{Host, Sandbox, Tier, expected_hash, until},
    fsck::rot,
    limits::{begin, reply},
};

tiers!(stand_in, stand_in_cube: [a_crash_or_a_failure_at_any_step_of_packing_loses_nothing]);

const SOON: &str = "snapshots.pack_after = '1ms'";

/// The probe's patterns do not compress, and the stand-in's commands leave runs of one byte in RAM.
fn scribble(sandbox: &Sandbox) {
    (0..8).for_each(|_| drop(sandbox.run("echo kept >file")));
}

/// Of the stand-in's whole RAM but for the page with its nonce. Cube's has no console.
fn ram(sandbox: &Sandbox) -> Option<u64> {
    sandbox.resume();
    (!sandbox.host.tier.is_cube).then(|| sandbox.probe().hash(2..16_384))
}

fn a_crash_or_a_failure_at_any_step_of_packing_loses_nothing(tier: Tier) {
    for base in ["shared", "own"] {
        let config = if base == "own" { "snapshots.merge_threshold = 0" } else { "" };
        let host = Host::on(tier.clone(), config);
        let trial = |fault: Option<(&str, &str)>| {
            host.configure(config);
            host.crash_and_restart();
            let sandbox = host.create();
            scribble(&sandbox);
            let before = ram(&sandbox);
            sandbox.pause_and_settle();
            let size = sandbox.size("disk_bytes");
            host.stop(SIGKILL);
            host.configure(&format!("{config}\n{SOON}"));
            host.steps();
            let order = fault.map(|(verb, step)| host.inject(verb, step));
            if let Some(("crash", _)) = fault {
                host.serve_command().output().unwrap();
                assert!(host.fsck(&[]).1.iter().all(|found| found.starts_with("orphan")), "{fault:?}");
            }
            host.start();
            match order {
                Some(order) => until("the step is reached", || !order.exists()),
                None => {
                    host.has_packed(&sandbox, 1);
                    assert!(sandbox.size("disk_bytes") < size / 4);
                }
            }
            let steps = host.steps();
            assert_eq!(
                (ram(&sandbox), sandbox.run("cat file")),
                (before, "kept".into()),
                "{base}, {fault:?}"
            );
            sandbox.kill();
            steps
        };
        let mut steps = trial(None);
        steps.retain(|step| step.starts_with("compact.") || step.starts_with("commit."));
        steps.sort();
        steps.dedup();
        assert!(steps.len() >= 4, "{steps:?}");
        steps
            .iter()
            .for_each(|step| ["crash", "fail"].iter().for_each(|verb| drop(trial(Some((verb, step))))));
    }
}

#[test]
fn no_request_waits_for_a_compaction_that_is_stuck() {
    for config in [SOON, "snapshots.merge_threshold = 0"] {
        let host = Host::configured(config);
        let (sandbox, order) = (host.create(), host.inject("hold", "compact.begun"));
        scribble(&sandbox);
        let before = ram(&sandbox);
        host.steps();
        sandbox.pause();
        until("it has begun", || host.arrivals("compact.begun") == 1);
        assert_eq!(sandbox.get("/snapshot-sizes")["is_compacting"], true);
        sandbox.pause();
        assert_eq!(ram(&sandbox), before);
        sandbox.run("echo later >file");
        sandbox.pause();
        fs::remove_file(order).unwrap();
        sandbox.settle();
        assert_eq!(sandbox.run("cat file"), "later");
    }
}

#[test]
fn a_merge_into_the_base_that_is_cut_short_changes_nothing() {
    let host = Host::configured("snapshots.merge_threshold = '1M'");
    let (sandbox, pages) = (host.create(), 4096..8192);
    sandbox.probe().write(pages.clone(), 1);
    let base = sandbox.pause_and_settle().base();
    sandbox.probe().write(4096..5120, 0);
    host.steps();
    let order = host.inject("hold", "compact.folding");
    sandbox.pause();
    until("it has written some", || host.arrivals("compact.folding") == 1);
    host.steps();
    let asked = begin(&host, &format!("POST {}", sandbox.route("/resume")), "");
    until("it is told to stop", || host.arrivals("compact.interrupted") == 1);
    fs::remove_file(order).unwrap();
    reply(asked).expect(200);
    sandbox.settle();
    assert_eq!((sandbox.stored().base(), host.fsck(&[])), (base, (0, vec![])));
    sandbox.probe().write(4096..4200, 1);
    let expected = expected_hash(pages.clone(), |page| u64::from(!(4200..5120).contains(&page)));
    for copy in [sandbox.fork(1).remove(0), sandbox] {
        copy.pause_and_settle();
        assert_eq!((copy.probe().hash(pages.clone()), host.fsck(&[])), (expected, (0, vec![])));
    }
}

#[test]
fn pages_that_newer_ones_have_replaced_are_freed() {
    let host = Host::plain();
    let sandbox = host.create();
    for (pages, seed) in [(4096..6144, 1), (4096..5120, 2)] {
        sandbox.probe().write(pages, seed);
        sandbox.pause_and_settle();
    }
    assert!(sandbox.size("disk_bytes") < 9 << 20);
    assert_eq!(
        sandbox.probe().hash(4096..6144),
        expected_hash(4096..6144, |page| if page < 5120 { 2 } else { 1 })
    );
}

#[test]
fn a_packed_sandbox_is_checked_as_it_resumes_and_stores_nothing_twice() {
    let host = Host::configured(SOON);
    let sandbox = host.create();
    scribble(&sandbox);
    sandbox.probe().write(4096..5000, 3);
    sandbox.pause();
    host.has_packed(&sandbox, 1);
    let [layer] = &sandbox.stored().pages()[..] else { panic!("one layer takes the place of all") };
    let byte = fs::read(layer).unwrap()[100_000];
    rot(layer, 100_000, &[!byte]);
    sandbox.post("/resume", json!({})).refused(500, "snapshot_damaged", "has been altered");
    assert_eq!(host.fsck(&[]), (4, vec![host.finding("damaged", layer)]));
    rot(layer, 100_000, &[byte]);
    sandbox.resume();
    sandbox.pause();
    assert!(sandbox.size("written_bytes") < 64 << 10);
}
