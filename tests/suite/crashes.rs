//! Each operation is crashed, and made to fail, at each of its steps in turn. QEMU gets a seeded
//! sample of those trials, which `TORPOR_CRASH_SEED` and `TORPOR_CRASH_TRIALS` change. So does any tier once the second
//! is set.

use std::collections::BTreeSet;

use nix::sys::signal::{SIGKILL, SIGUSR1};
use serde_json::{Value, json};

use crate::fixture::{Host, Sandbox, Tier, names, request, setting, signal, until};

tiers!([
    create,
    pause,
    pause_into_its_own_base,
    resume,
    snapshot,
    fork,
    rollback,
    rollback_to_the_last_pause,
    kill,
    shutdown,
    an_eviction_and_the_wake_after_it
]);

mod layered {
    use super::*;

    tiers!(stand_in, qemu, real: [pause_over_layers, resume_from_layers, fork_with_layers]);
}

struct Trial {
    method: &'static str,
    /// `@` stands for the sandbox's own route.
    path: &'static str,
    body: Value,
    from: &'static [&'static str],
    /// The state that success leaves, if that is not the one before.
    to: Option<&'static str>,
    /// Whether the sandbox has been through a pause and its merge.
    owns_base: bool,
    /// Whether every capture is followed by a merge. If not, layers pile up.
    merges: bool,
    /// Whether the stand-in's guest has written so much of its RAM that a capture makes a new base.
    rewrites: bool,
}

impl Trial {
    fn post(path: &'static str, from: &'static [&'static str]) -> Self {
        Self {
            method: "POST",
            path,
            body: json!({}),
            from,
            to: None,
            owns_base: false,
            merges: true,
            rewrites: false,
        }
    }

    fn run(&self, tier: Tier) {
        let config = if self.merges { "snapshots.merge_threshold = 0" } else { "" };
        let host = Host::on(tier, config);
        let origin = host.create();
        origin.run("echo old >mark");
        origin.post("/snapshots", json!({ "name": "old" })).expect(201);
        origin.kill();
        for state in self.from {
            let steps = self.once(&host, state, None);
            assert!(
                !steps.is_empty()
                    && (!self.owns_base || self.to != Some("paused") || steps.contains("compact.folding"))
            );
            for (verb, step) in faults(&host, &steps) {
                eprintln!("{verb} at {step}, from {state}");
                self.once(&host, state, Some((verb, step)));
            }
        }
    }

    /// Gives the steps that the operation went through.
    fn once(&self, host: &Host, state: &str, fault: Option<(&str, &str)>) -> BTreeSet<String> {
        let sandbox = host.create_with(json!({ "template": "old" }));
        if self.owns_base || !self.merges {
            sandbox.pause_and_settle();
        }
        sandbox.run("echo new >mark");
        if self.rewrites {
            sandbox.probe().write(4096..6144, 1);
        }
        if state == "paused" {
            sandbox.pause_and_settle();
        }
        host.steps();
        let order = fault.map(|(verb, step)| host.inject(verb, step));
        let path = self.path.replace('@', &sandbox.route(""));
        let succeeded = request(&host.socket, self.method, &path, self.body.to_string())
            .map(|reply| reply.status < 300)
            .ok();
        until("the step is reached", || order.as_ref().is_none_or(|order| !order.exists()));
        match fault {
            Some(("crash", _)) => restart_undamaged(host),
            _ if self.method == "DELETE" => {}
            _ => sandbox.settle(),
        }
        let steps = host.steps().into_iter().collect();
        assert!(fault.is_some() || succeeded == Some(true));
        self.check_promise(&sandbox, state, succeeded);
        steps
    }

    /// `succeeded` is unknown where the daemon died before it replied.
    fn check_promise(&self, sandbox: &Sandbox, before: &str, succeeded: Option<bool>) {
        let host = sandbox.host;
        host.sandboxes().iter().for_each(|listed| until("it is adopted", || listed.state() != "resuming"));
        host.assert_no_leaks();
        if self.method != "DELETE" {
            sandbox.settle();
            let is_left_over = |name: &&String| name.ends_with(".draft") || name.ends_with(".next");
            assert_eq!(names(&sandbox.dir().join("vm")).iter().find(is_left_over), None);
        }
        let (listed, templates) = (host.sandboxes(), host.get("/v1/templates"));
        let extra: Vec<_> = templates
            .as_array()
            .unwrap()
            .iter()
            .filter(|template| template["name"] == template["id"])
            .collect();
        let rolled_back = self.path.ends_with("rollback");
        if listed.iter().any(|listed| listed.id == sandbox.id) {
            assert!(self.method != "DELETE" || succeeded.is_none());
            let (state, mark) = (sandbox.state(), sandbox.run("cat mark"));
            match succeeded {
                Some(true) => assert_eq!(
                    (&*state, &*mark),
                    (self.to.unwrap_or(before), if rolled_back { "old" } else { "new" })
                ),
                // A rollback whose resume fails has still happened.
                Some(false) if rolled_back && mark == "old" => assert_eq!(state, "paused"),
                Some(false) => {
                    assert_eq!((&*state, &*mark, listed.len(), extra.len()), (before, "new", 1, 0))
                }
                None => assert!(mark == "new" || rolled_back && mark == "old", "{mark}"),
            }
            sandbox.pause();
            assert_eq!(sandbox.run("cat mark"), mark);
        } else {
            assert_eq!(self.method, "DELETE");
        }
        for snapshot in extra {
            host.create_with(json!({ "template": snapshot["id"] }));
            host.send("DELETE", &format!("/v1/templates/{}", snapshot["id"].as_str().unwrap()), "")
                .expect(204);
        }
        for other in host.sandboxes() {
            if other.id != sandbox.id {
                assert_eq!(other.run("cat mark"), if self.body["template"] == "old" { "old" } else { "new" });
            }
            other.kill();
        }
    }
}

fn faults<'a>(host: &Host, steps: &'a BTreeSet<String>) -> Vec<(&'static str, &'a str)> {
    let mut faults: Vec<_> = steps.iter().flat_map(|step| [("crash", &**step), ("fail", step)]).collect();
    if host.tier.is_qemu || std::env::var_os("TORPOR_CRASH_TRIALS").is_some() {
        fastrand::Rng::with_seed(setting("TORPOR_CRASH_SEED", 1)).shuffle(&mut faults);
        faults.truncate(setting("TORPOR_CRASH_TRIALS", 6).try_into().unwrap());
    }
    faults
}

/// A crash may leave orphans, and nothing worse.
fn restart_undamaged(host: &Host) {
    host.stop(SIGKILL);
    // Hashing a Linux root at every step would take too long under emulation.
    if !host.tier.is_real {
        let (_, found) = host.fsck(&[]);
        assert!(found.iter().all(|found| found.starts_with("orphan")), "{found:?}");
    }
    host.start();
}

const EITHER: &[&str] = &["running", "paused"];

fn create(tier: Tier) {
    Trial { body: json!({ "template": "old" }), ..Trial::post("/v1/sandboxes", &["running"]) }.run(tier);
}

fn pause(tier: Tier) {
    Trial { to: Some("paused"), ..Trial::post("@/pause", &["running"]) }.run(tier);
}

fn pause_into_its_own_base(tier: Tier) {
    Trial { to: Some("paused"), owns_base: true, ..Trial::post("@/pause", &["running"]) }.run(tier);
}

#[test]
fn pause_into_a_new_base() {
    Trial { to: Some("paused"), rewrites: true, ..Trial::post("@/pause", &["running"]) }
        .run(Tier::stand_in());
}

fn resume(tier: Tier) {
    Trial { to: Some("running"), ..Trial::post("@/resume", &["paused"]) }.run(tier);
}

fn pause_over_layers(tier: Tier) {
    Trial { to: Some("paused"), merges: false, ..Trial::post("@/pause", &["running"]) }.run(tier);
}

fn resume_from_layers(tier: Tier) {
    Trial { to: Some("running"), merges: false, ..Trial::post("@/resume", &["paused"]) }.run(tier);
}

fn fork_with_layers(tier: Tier) {
    Trial { merges: false, ..Trial::post("@/fork", &["running"]) }.run(tier);
}

fn snapshot(tier: Tier) {
    Trial::post("@/snapshots", EITHER).run(tier);
}

fn fork(tier: Tier) {
    Trial { body: json!({ "count": 2 }), ..Trial::post("@/fork", &["running"]) }.run(tier);
}

fn rollback(tier: Tier) {
    Trial { body: json!({ "snapshot": "old" }), ..Trial::post("@/rollback", &["running"]) }.run(tier);
}

fn rollback_to_the_last_pause(tier: Tier) {
    Trial { owns_base: true, ..Trial::post("@/rollback", &["running"]) }.run(tier);
}

fn kill(tier: Tier) {
    Trial { method: "DELETE", ..Trial::post("@", EITHER) }.run(tier);
}

/// An I/O error may cost one sandbox its pause, and a crash any. None may cost a sandbox its state.
fn shutdown(tier: Tier) {
    let host = Host::on(tier, "");
    let both = [(); 2].map(|()| host.create());
    let once = |fault: Option<(&str, &str)>| {
        let mark = format!("{fault:?}");
        both.iter().for_each(|sandbox| drop(sandbox.run(&format!("echo '{mark}' >mark"))));
        host.steps();
        let order = fault.map(|(verb, step)| host.inject(verb, step));
        signal(host.pid().cast_signed(), SIGUSR1);
        let (status, steps) = (host.exit_status(), BTreeSet::from_iter(host.steps()));
        assert!(order.is_none_or(|order| !order.exists()), "{fault:?} was not reached");
        restart_undamaged(&host);
        both.iter().for_each(|sandbox| until("it is adopted", || sandbox.state() != "resuming"));
        host.assert_no_leaks();
        let paused = both.iter().filter(|sandbox| sandbox.state() == "paused").count();
        match fault {
            None => assert!(status.success() && paused == 2),
            Some(("fail", _)) => assert!(paused >= 1 && status.success() == (paused == 2), "{fault:?}"),
            Some(_) => assert!(!status.success()),
        }
        both.iter().for_each(|sandbox| assert_eq!(sandbox.run("cat mark"), mark));
        steps
    };
    let steps = &once(None) & &once(None);
    assert!(steps.iter().any(|step| step.starts_with("pause.")), "{steps:?}");
    faults(&host, &steps).into_iter().for_each(|fault| drop(once(Some(fault))));
}

/// Whatever happens, a guest that was working goes on by itself.
fn an_eviction_and_the_wake_after_it(tier: Tier) {
    let host = if tier.is_real {
        crate::sleep::cramped(tier)
    } else {
        Host::on(tier, "admission.memory_budget = '64M'\nadmission.evict_after = '20ms'")
    };
    let other = host.create();
    other.pause();
    let worker = host.create();
    let once = |fault: Option<(&str, &str)>| {
        let mark = format!("{fault:?}");
        worker.run(&format!(
            "echo '{mark}' >mark; touch busy; while [ -e busy ]; do sleep 0.2; done &>/dev/null &"
        ));
        host.steps();
        let order = fault.map(|(verb, step)| host.inject(verb, step));
        let is_served = |verb| request(&host.socket, "POST", &other.route(verb), "").is_ok();
        let is_running = || {
            request(&host.socket, "GET", &worker.route(""), "")
                .map_or(true, |view| view.text().contains("\"state\":\"running"))
        };
        let _ = is_served("/resume") && is_served("/pause");
        until("the step is reached", || order.as_ref().map_or_else(is_running, |order| !order.exists()));
        let steps = BTreeSet::from_iter(host.steps());
        if let Some(("crash", _)) = fault {
            restart_undamaged(&host);
        }
        other.pause();
        worker.becomes("running");
        assert_eq!(worker.run("rm busy; cat mark"), mark);
        host.assert_no_leaks();
        steps
    };
    // A merge comes only now and then.
    let steps = BTreeSet::from_iter(once(None).into_iter().filter(|step| !step.starts_with("compact.")));
    assert!(steps.contains("pause.recorded") && steps.contains("start.greeted"), "{steps:?}");
    faults(&host, &steps).into_iter().for_each(|fault| drop(once(Some(fault))));
}

#[test]
fn a_template_build_is_whole_or_gone() {
    let host = Host::plain();
    let recipe = json!({ "name": "probe", "kernel": host.path("torpor.toml"), "memory": "32M", "boot_wait_s": 0, "replace": true });
    host.steps();
    host.post("/v1/templates", recipe.clone()).expect(201);
    for step in host.steps() {
        for verb in ["crash", "fail"] {
            host.inject(verb, &step);
            match request(&host.socket, "POST", "/v1/templates", recipe.to_string()) {
                Ok(reply) => reply.refused(500, "internal", "injected"),
                Err(_) => restart_undamaged(&host),
            }
            host.assert_no_leaks();
            host.create_with(json!({ "template": "probe" })).kill();
        }
    }
}
