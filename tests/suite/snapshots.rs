//! Named snapshots, rollbacks and forks.

use serde_json::json;

use crate::fixture::{Host, Tier, names};

tiers!([a_snapshot_is_a_template_that_outlives_its_sandbox, a_rollback_restores_the_disk, forks_diverge]);

fn a_snapshot_is_a_template_that_outlives_its_sandbox(tier: Tier) {
    let Some(host) = Host::on(tier, "") else { return };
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
    let Some(host) = Host::on(tier, "") else { return };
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
    let Some(host) = Host::on(tier, "") else { return };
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
