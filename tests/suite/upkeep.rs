//! Shutdowns, labels, and what is left after a failure.

use nix::sys::signal::SIGUSR1;
use serde_json::json;

use crate::fixture::{Host, Tier, refused, request, stdout};

tiers!(stand_in, qemu, real: [a_shutdown_pauses_every_sandbox, a_reboot_keeps_the_files]);

mod linux {
    use super::*;

    tiers!(qemu, real: [a_guest_that_panicked_shows_its_trace_and_gives_back_its_files]);
}

fn a_shutdown_pauses_every_sandbox(tier: Tier) {
    let host = Host::on(tier, "admission.io_slots = 1");
    let all = [(); 3].map(|()| host.create());
    all.iter().for_each(|sandbox| drop(sandbox.run(&format!("echo {} >mark", sandbox.id))));
    all[0].pause();
    host.stop(SIGUSR1);
    assert_eq!(host.processes(), [0; 0]);
    host.start();
    for sandbox in &all {
        assert_eq!((sandbox.state(), sandbox.run("cat mark")), ("paused".into(), sandbox.id.clone()));
    }
}

fn a_reboot_keeps_the_files(tier: Tier) {
    let host = Host::on(tier, "");
    let sandbox = host.create_with(json!({ "env": { "GIVEN": "yes" } }));
    sandbox.exec(json!({ "command": "echo kept >mark; held=yes", "session": "s" }));
    sandbox.pause();
    stdout(host.cli(&["reboot", &sandbox.id]));
    assert_eq!((sandbox.state(), sandbox.get("/sessions")), ("running".into(), json!([])));
    assert_eq!(sandbox.fork(1)[0].run("cat mark; echo $GIVEN"), "kept\nyes");
}

fn a_guest_that_panicked_shows_its_trace_and_gives_back_its_files(tier: Tier) {
    let host = Host::on(tier, "");
    let sandbox = host.create();
    sandbox.run(r"echo kept >mark; rm /usr/bin/git; sync; printf 'before\033[2J\n' >/dev/console");
    sandbox.pause();
    sandbox.panic();
    let logs = stdout(host.cli(&["logs", &sandbox.id]));
    assert!(
        [r"console: before\u{1b}[2J", "Kernel panic", "Call Trace"].iter().all(|words| logs.contains(words)),
        "{logs}"
    );
    host.crash_and_restart();
    assert_eq!((stdout(host.cli(&["logs", &sandbox.id])), sandbox.state()), (logs, "failed".into()));
    assert!(sandbox.get("/metrics")["cpu_seconds"].as_f64().unwrap() > 0.0);
    stdout(host.cli(&["reboot", &sandbox.id]));
    assert_eq!(sandbox.run("cat mark; test ! -e /usr/bin/git && modprobe tun"), "kept");
}

#[test]
fn a_reboot_that_is_cut_short_can_be_repeated() {
    let host = Host::plain();
    let failed = || {
        let sandbox = host.create();
        sandbox.run("echo kept >mark");
        sandbox.pause();
        sandbox.resume();
        sandbox.kill_vmm();
        host.steps();
        sandbox
    };
    failed().post("/reboot", json!({})).expect(200);
    for step in std::collections::BTreeSet::from_iter(host.steps()) {
        for verb in ["crash", "fail"] {
            let sandbox = failed();
            host.inject(verb, &step);
            if request(&host.socket, "POST", &sandbox.route("/reboot"), "").is_err() {
                host.crash_and_restart();
            }
            sandbox.post("/reboot", json!({})).expect(200);
            assert_eq!(sandbox.run("cat mark"), "kept", "{verb} at {step}");
            sandbox.kill();
            host.assert_no_leaks();
        }
    }
}

#[test]
fn many_sandboxes_are_made_and_picked_at_once() {
    let host = Host::plain();
    let cli = |line: &str| stdout(host.cli(&Vec::from_iter(line.split(' '))));
    let made = cli("create --count 3 --label job=1");
    let [first, second, third] = made.lines().collect::<Vec<_>>()[..] else { panic!("{made}") };
    let fork = cli(&format!("fork {first} --label try=2"));
    let row = cli("ls --label try=2 --label job=1");
    assert!(row.contains("PARENT") && row.contains(first) && row.contains(fork.trim()), "{row}");

    cli(&format!("snapshot {first} kept"));
    let replaced = cli(&format!("snapshot {second} kept --replace"));
    assert_eq!(host.get("/v1/templates/kept")["id"], replaced.trim());
    refused(&host.cli(&["snapshot", first, "default", "--replace"]), 1, "built template");

    host.sandbox(&json!({ "id": third })).kill_vmm();
    cli("pause --all");
    cli("kill --state failed");
    assert_eq!((host.sandboxes().len(), cli("ls -q --state paused").lines().count()), (3, 3));
}

#[test]
fn labels_are_replaced_for_good_without_a_resume() {
    let host = Host::plain();
    let sandbox = host.create_with(json!({ "metadata": { "old": "1" }, "idle_ttl_s": 900 }));
    let sizes = sandbox.post("/pause?sizes=true", json!({})).expect(200)["snapshot_sizes"].take();
    assert!(sizes["pause_seq"] == 1 && sizes["disk_bytes"].as_u64() > Some(0), "{sizes}");
    assert_eq!(sandbox.post("/pause", json!({})).expect(200), sandbox.get(""));
    let relabel =
        |labels| host.send("PUT", &sandbox.route("/metadata"), json!({ "metadata": labels }).to_string());
    relabel(json!({ "": "x" })).refused(400, "bad_request", "empty");
    relabel(json!({ "new": "2" })).expect(200);
    host.crash_and_restart();
    let view = sandbox.get("");
    assert_eq!(
        json!([view["metadata"], view["state"], view["idle_ttl_s"]]),
        json!([{ "new": "2" }, "paused", 900.0])
    );
}
