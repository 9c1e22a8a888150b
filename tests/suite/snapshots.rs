//! Named snapshots, rollbacks and forks.

use std::{fs, os::unix::fs::MetadataExt};

use serde_json::{Value, json};

use crate::fixture::{Host, Mount, Tier, names, stdout};

tiers!([a_snapshot_is_a_template_that_outlives_its_sandbox, a_rollback_restores_the_disk, forks_diverge]);

fn a_snapshot_is_a_template_that_outlives_its_sandbox(tier: Tier) {
    let host = Host::on(tier, "");
    let sandbox = host.create_with(json!({ "env": { "KEPT": "yes" } }));
    sandbox.run("echo one >file");
    let snapshot = sandbox.post("/snapshots", json!({ "name": "warm" })).expect(201);
    assert_eq!((&snapshot["sandbox"], sandbox.state()), (&json!(sandbox.id), "running".into()));
    sandbox.post("/snapshots", json!({ "name": "warm" })).refused(409, "conflict", "already");
    sandbox.run("echo two >file");
    sandbox.kill();
    host.crash_and_restart();

    let clone = host.create_with(json!({ "template": "warm" }));
    for name in ["warm", "default"] {
        host.send("DELETE", &format!("/v1/templates/{name}"), "").expect(204);
    }
    assert_eq!(names(&host.state.join("templates")), [""; 0]);
    clone.pause();
    assert_eq!(clone.run("echo $KEPT $(cat file)"), "yes one");
}

fn a_rollback_restores_the_disk(tier: Tier) {
    let host = Host::on(tier, "");
    let sandbox = host.create();
    sandbox.run("echo one >file");
    sandbox.pause();
    let snapshot = sandbox.snapshot();
    assert_eq!(sandbox.state(), "paused");
    for state in ["running", "paused"] {
        sandbox.run("echo two >file");
        sandbox.post("/rollback", json!({ "snapshot": "nonesuch" })).refused(
            404,
            "template_not_found",
            "nonesuch",
        );
        if state == "paused" {
            sandbox.pause();
        }
        sandbox.rollback(&snapshot);
        assert_eq!((sandbox.state(), sandbox.run("cat file")), (state.into(), "one".into()));
        assert_eq!(names(&sandbox.dir()), ["record.json", "vm"]);
    }
}

fn forks_diverge(tier: Tier) {
    let host = Host::on(tier, "");
    let parent = host.create_with(json!({ "metadata": { "team": "a" } }));
    parent.run("echo shared >file");
    let pid = parent.pid();
    let mut family = parent.fork(2);
    assert_eq!((parent.pid(), parent.run("cat file")), (pid, "shared".into()));
    parent.pause();
    family.extend(parent.fork(1));
    assert_eq!(parent.state(), "paused");
    assert!(
        family
            .iter()
            .map(|fork| fork.get(""))
            .all(|fork| fork["parent"] == parent.id && fork["metadata"]["team"] == "a")
    );

    family.push(parent);
    for member in &family {
        member.run(&format!("echo {} >>file", member.id));
        member.pause();
    }
    for member in family.iter().rev() {
        assert_eq!(member.run("cat file"), format!("shared\n{}", member.id));
        member.kill();
    }
    assert_eq!(host.get("/v1/templates").as_array().unwrap().len(), 1);
}

#[test]
fn a_fork_that_fails_leaves_no_copy() {
    let host = Host::plain();
    let parent = host.create();
    host.inject("fail", "create.started");
    parent.post("/fork", json!({ "count": 4 })).refused(500, "internal", "injected");
    assert_eq!(host.sandboxes().len(), 1);
    host.assert_no_leaks();
}

#[test]
fn a_rollback_to_another_shape_is_refused() {
    let host = Host::plain();
    let sandbox = host.create();
    host.build_probe("32M");
    sandbox.post("/rollback", json!({ "snapshot": "default" })).refused(
        409,
        "conflict",
        "different kind of VM",
    );
    assert_eq!(sandbox.run("echo unharmed"), "unharmed");
}

mod bare {
    use super::*;

    tiers!(stand_in, qemu, real: [a_fork_leaves_its_parents_log_and_sockets_alone]);
}

fn a_fork_leaves_its_parents_log_and_sockets_alone(tier: Tier) {
    let host = Host::probing(tier, "", "64M");
    let parent = host.create();
    let (mut console, run) = (parent.probe(), parent.dir().join("vm/run"));
    let inodes = || -> Vec<_> {
        names(&run).into_iter().map(|name| (run.join(&name).metadata().unwrap().ino(), name)).collect()
    };
    fs::write(format!("/proc/{}/fd/2", parent.pid()), "before the fork\n").unwrap();
    let (before, hash) = (inodes(), console.hash(4096..4100));
    for fork in parent.fork(2) {
        fork.probe().write(4096..4100, 9);
        fork.kill();
    }
    assert_eq!((inodes(), console.hash(4096..4100)), (before, hash));
    assert!(parent.get("/logs")["vmm"].as_str().unwrap().contains("before the fork"));
}

#[test]
fn the_sizes_of_ten_forks_on_xfs_agree_with_the_drop_in_free_space() {
    let xfs = Mount::image("mkfs.xfs -m reflink=1");
    let free = || xfs.free();
    let host = Host::on_disk(&xfs, Tier::stand_in(), "snapshots.merge_threshold = 0");
    host.build_probe("64M");
    let parent = host.create();
    parent.probe().write(4096..8192, 1);
    parent.pause_and_settle();

    let allocated = || {
        let report = stdout(host.cli(&["du", "--json", host.state.to_str().unwrap()]));
        let report: Value = serde_json::from_str(&report).unwrap();
        ["exclusive_bytes", "shared_bytes"].map(|key| report[key].as_u64().unwrap()).iter().sum::<u64>()
    };
    let (before, stored) = (free(), allocated());
    let sizes = parent.fork(10).into_iter().map(|fork| {
        fork.probe().write(4096..4608, 2);
        fork.pause_and_settle();
        fork.get("/snapshot-sizes")["exclusive_bytes"].as_u64().unwrap()
    });
    let (claimed, dropped) = (sizes.sum::<u64>(), before - free());
    // Each has a base of 18 MiB, of which 2 are its own. XFS's records of them take a little.
    for total in [claimed, allocated() - stored] {
        assert!(total >= 20 << 20 && total.abs_diff(dropped) < 1 << 20, "{total} against {dropped}");
    }
}
