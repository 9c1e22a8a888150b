//! Things that go wrong around a sandbox: its VMM, its files and its clients.

use std::{
    fs,
    io::{Read, Write},
    os::unix::net::{UnixListener, UnixStream},
    process::Command,
};

use nix::sys::signal::{SIGCONT, SIGKILL, SIGSTOP, SIGTERM};
use serde_json::json;

use crate::{
    fixture::{Host, TORPOR, Tier, expected_hash, names, request, signal, stdout, until},
    fsck::rot,
};

tiers!([
    a_killed_vmm_fails_its_sandbox_and_a_rollback_revives_it,
    a_damaged_snapshot_is_refused_by_name_and_works_once_mended,
    a_hung_vmm_delays_no_other_and_can_be_killed,
]);

/// Tests that run on the probe guest, and so need no Linux.
mod bare {
    use super::*;

    tiers!(stand_in, qemu, real: [
        a_vmm_starts_where_a_killed_one_left_its_sockets,
        a_vmm_that_shuts_down_is_judged_by_its_exit,
        a_vmm_may_be_upgraded_under_a_running_daemon,
    ]);
}

fn a_killed_vmm_fails_its_sandbox_and_a_rollback_revives_it(tier: Tier) {
    let host = Host::on(tier, "");
    let (sandbox, unwatched) = (host.create(), host.create());
    sandbox.run("echo kept >file");
    let snapshot = sandbox.snapshot();
    signal(sandbox.pid(), SIGKILL);
    sandbox.becomes("failed");
    sandbox.post("/exec", json!({ "command": "true" })).refused(409, "sandbox_failed", "signal 9");

    let pid = unwatched.pid();
    host.stop(SIGTERM);
    signal(pid, SIGKILL);
    host.start();
    unwatched.becomes("failed");
    sandbox.rollback(&snapshot);
    assert_eq!(sandbox.run("cat file"), "kept");
}

fn a_damaged_snapshot_is_refused_by_name_and_works_once_mended(tier: Tier) {
    let host = Host::on(tier, "");
    let sandbox = host.create();
    sandbox.run("echo kept >file");
    let (dir, hidden) = (sandbox.pause_and_settle().dir, host.path("hidden"));
    let files = Vec::from_iter(names(&dir).into_iter().filter(|name| name != "machine.json"));
    assert!(files.len() >= 5, "{files:?}");
    for name in &files {
        let path = dir.join(name);
        let len = path.metadata().unwrap().len();
        fs::rename(&path, &hidden).unwrap();
        // Missing, cut short, and of the right length with the wrong contents.
        for replacement in [None, Some(len / 2), Some(len)] {
            if let Some(len) = replacement {
                std::os::unix::fs::FileExt::write_all_at(&fs::File::create(&path).unwrap(), b"x", len - 1)
                    .unwrap();
            }
            sandbox.post("/resume", json!({})).refused(500, "snapshot_damaged", name);
            assert_eq!(sandbox.state(), "paused");
        }
        fs::rename(&hidden, &path).unwrap();
    }
    assert_eq!(sandbox.run("cat file"), "kept");
}

fn a_hung_vmm_delays_no_other_and_can_be_killed(tier: Tier) {
    let host = Host::on(tier, "timeouts.vmm_call = '1h'");
    let (hung, late, other) = (host.create(), host.create(), host.create());
    let late_pid = late.pid();
    signal(hung.pid(), SIGSTOP);
    std::thread::scope(|scope| {
        let stuck = scope.spawn(|| hung.post("/pause", json!({})));
        hung.becomes("pausing");
        other.pause();
        assert!(hung.get("/metrics")["rss_bytes"].as_u64().unwrap() > 0);
        hung.kill();
        stuck.join().unwrap().refused(409, "interrupted", "killed");
    });

    signal(late_pid, SIGSTOP);
    host.crash_and_restart();
    assert_eq!((late.state(), other.run("echo served")), ("resuming".into(), "served".into()));
    signal(late_pid, SIGCONT);
    assert_eq!(late.run("echo back"), "back");
}

fn a_vmm_starts_where_a_killed_one_left_its_sockets(tier: Tier) {
    let host = Host::probing(tier, "", "64M");
    let (sandbox, pages) = (host.create(), 4096..4160);
    sandbox.probe().write(pages.clone(), 5);
    sandbox.pause_and_settle();
    host.inject("crash", "start.recorded");
    request(&host.socket, "POST", &sandbox.route("/resume"), "").unwrap_err();
    host.stop(SIGKILL);
    host.processes().into_iter().for_each(|pid| signal(pid, SIGKILL));
    until("the VMM is gone", || host.processes().is_empty());
    let (run, stale) = (sandbox.dir().join("vm/run"), host.path("stale"));
    assert!(run.join("api.sock").exists() && run.join("console.sock").exists());
    stdout(Command::new("cp").arg("-a").args([&run, &stale]).output().unwrap());

    host.start();
    sandbox.becomes("paused");
    // A start sweeps them away, and they must do no harm even if it could not.
    fs::rename(stale, run).unwrap();
    assert_eq!(sandbox.probe().hash(pages.clone()), expected_hash(pages, |_| 5));
}

fn a_vmm_that_shuts_down_is_judged_by_its_exit(tier: Tier) {
    let host = Host::probing(tier, "", "64M");
    let sandbox = host.create();
    // The VMM may well exit before it replies.
    if host.tier.is_qemu {
        let mut monitor = UnixStream::connect(sandbox.dir().join("vm/run/monitor.sock")).unwrap();
        monitor.write_all(br#"{"execute":"qmp_capabilities"}{"execute":"quit"}"#).unwrap();
        let _ = monitor.read_to_end(&mut Vec::new());
    } else {
        let _ = request(&sandbox.dir().join("vm/run/api.sock"), "PUT", "/api/v1/vmm.shutdown", "");
    }
    sandbox.becomes("failed");
    sandbox.post("/resume", json!({})).refused(409, "sandbox_failed", "told to shut down");
    host.assert_no_leaks();
}

fn a_vmm_may_be_upgraded_under_a_running_daemon(tier: Tier) {
    let mut host = Host::stopped(tier.clone(), "");
    let vmm = host.path("vmm");
    // As a package manager does it: a new file, renamed over the old.
    let install = |script: &str, from: &std::ffi::OsStr| {
        let script = format!(r#"{script} && chmod +x "$0.new" && mv "$0.new" "$0""#);
        stdout(Command::new("sh").args(["-c", &script]).arg(&vmm).arg(from).output().unwrap());
    };
    // The script is confined like any VMM, and its user may not be able to enter the checkout.
    let stand_in = host.path("stand-in");
    fs::copy(TORPOR, &stand_in).unwrap();
    let install_stand_in = |dialect: &str| {
        let script =
            format!(r#"printf '#!/bin/sh\nexec "%s" sim --dialect {dialect} "$@"\n' "$1" >"$0.new""#);
        install(&script, stand_in.as_ref());
    };
    let install_same = || match tier.is_real {
        // QEMU finds its modules from where its binary is.
        true if tier.is_qemu => {
            install(r#"printf '#!/bin/sh\nexec "%s" "$@"\n' "$1" >"$0.new""#, tier.vmm.as_ref())
        }
        true => install(r#"cp "$1" "$0.new""#, tier.vmm.as_ref()),
        false => install_stand_in("cloud-hypervisor"),
    };
    install_same();
    host.tier.vmm = vmm.clone();
    host.start();
    host.build_probe("64M");
    let ([running, paused], pages) = ([(); 2].map(|()| host.create()), 4096..4160);
    [&running, &paused].iter().for_each(|sandbox| sandbox.probe().write(pages.clone(), 5));
    paused.pause();
    let pid = running.pid();

    install_same();
    paused.resume();
    paused.pause();
    assert_eq!(host.log().matches("serving with").count(), 2, "a new binary is proved afresh");
    fs::remove_file(&vmm).unwrap();
    paused.post("/resume", json!({})).refused(503, "vmm_unavailable", "cannot find the VMM");
    install_stand_in("cube-hypervisor");
    let maker = if tier.is_qemu { "made by qemu" } else { "made by cloud-hypervisor" };
    paused.post("/resume", json!({})).refused(409, "snapshot_incompatible", maker);
    host.post("/v1/sandboxes", json!({})).refused(409, "snapshot_incompatible", "rebuild the template");
    host.crash_and_restart();
    running.becomes("running");
    assert_eq!(running.pid(), pid);
    running.pause_and_settle();

    install_same();
    for sandbox in [running, paused] {
        assert_eq!(sandbox.probe().hash(pages.clone()), expected_hash(pages.clone(), |_| 5));
    }
}

#[test]
fn a_handshake_that_stalls_after_its_client_has_left_blocks_no_resume_or_kill() {
    for (patience, is_killed) in [("2s", false), ("1h", true)] {
        let host = Host::configured(&format!("timeouts.guest = '{patience}'"));
        let sandbox = host.create();
        sandbox.run("echo kept >file");
        sandbox.pause_and_settle();
        let order = host.inject("hold", "start.resumed");
        host.steps();
        let mut client = UnixStream::connect(&host.socket).unwrap();
        let path = sandbox.route("/resume");
        write!(client, "POST {path} HTTP/1.1\r\nhost: test\r\ncontent-length: 0\r\n\r\n").unwrap();
        let seen = || fs::read_to_string(host.path("faults/seen")).unwrap_or_default();
        until("the vCPUs run", || seen().contains("start.resumed"));
        // The VMM answers still, and whoever calls its guest hears nothing.
        let vsock = sandbox.dir().join("vm/run/vsock.sock");
        fs::remove_file(&vsock).unwrap();
        let silent = UnixListener::bind(vsock).unwrap();
        fs::remove_file(order).unwrap();
        let _handshake = silent.accept().unwrap();
        drop(client);
        if is_killed {
            sandbox.kill();
        } else {
            sandbox.becomes("paused");
            assert_eq!(sandbox.run("cat file"), "kept");
        }
    }
}

#[test]
fn a_damaged_template_is_refused_by_name_and_can_be_removed() {
    let host = Host::plain();
    let sandbox = host.create();
    sandbox.run("echo kept >file");
    let id = sandbox.post("/snapshots", json!({ "name": "warm" })).expect(201)["id"].clone();
    let (dir, hidden) = (host.template_dir("warm"), host.path("hidden"));
    sandbox.run("echo newer >file");
    for name in names(&dir.join("vm")) {
        let path = dir.join("vm").join(&name);
        fs::rename(&path, &hidden).unwrap();
        for is_missing in [true, false] {
            if !is_missing {
                fs::write(&path, "cut").unwrap();
            }
            host.post("/v1/sandboxes", json!({ "template": "warm" })).refused(500, "snapshot_damaged", &name);
            sandbox.post("/rollback", json!({ "snapshot": "warm" })).refused(500, "snapshot_damaged", &name);
            assert_eq!(host.fsck(&[]), (4, vec![host.finding("damaged", &path)]));
        }
        fs::rename(&hidden, &path).unwrap();
    }
    host.assert_no_leaks();
    assert_eq!(sandbox.run("cat file"), "newer");
    assert_eq!(host.create_with(json!({ "template": "warm" })).run("cat file"), "kept");

    fs::write(dir.join("record.json"), "").unwrap();
    host.crash_and_restart();
    let words = "record.json is damaged";
    host.post("/v1/sandboxes", json!({ "template": "warm" })).refused(404, "template_not_found", words);
    host.post("/v1/sandboxes", json!({ "template": id })).refused(500, "snapshot_damaged", words);
    host.create();
    stdout(host.cli(&["template", "rm", id.as_str().unwrap()]));
    assert!(!dir.exists());
}

#[test]
fn a_pause_that_times_out_leaves_a_sandbox_that_answers() {
    let host = Host::configured("timeouts.vmm_call = '1s'\ntimeouts.guest = '3s'");
    let sandbox = host.create();
    let pid = sandbox.pid();
    signal(pid, SIGSTOP);
    sandbox.post("/pause", json!({})).refused(502, "vmm_failed", "did not answer vm.pause within 1s");
    assert_ne!(sandbox.state(), "running");
    signal(pid, SIGCONT);
    assert_eq!(sandbox.run("echo back"), "back");
}

#[test]
fn one_flipped_byte_in_a_layer_is_noticed() {
    let host = Host::plain();
    let sandbox = host.create();
    let snapshot = sandbox.snapshot();
    let layer = sandbox.pause_and_settle().pages().remove(0);
    let whole = fs::read(&layer).unwrap();
    // In a page, in the table, and in the footer.
    for at in [1000, whole.len() - 30, whole.len() - 18] {
        rot(&layer, at as u64, &[!whole[at]]);
        let words = ".pages has been altered";
        sandbox.post("/resume", json!({})).refused(500, "snapshot_damaged", words);
        sandbox.post("/rollback", json!({ "snapshot": snapshot })).refused(500, "snapshot_damaged", words);
        host.post("/v1/sandboxes", json!({ "template": snapshot })).refused(500, "snapshot_damaged", words);
        rot(&layer, at as u64, &whole[at..=at]);
    }
    sandbox.resume();
}

#[test]
fn a_guest_that_has_lost_its_memory_is_failed() {
    let host = Host::configured("snapshots.merge_threshold = 0");
    let sandbox = host.create();
    // The stand-in keeps its nonce in the second page.
    rot(&sandbox.pause_and_settle().base(), 4096, &[0; 4096]);
    sandbox.post("/resume", json!({})).refused(409, "sandbox_failed", "does not remember");
    assert_eq!(sandbox.state(), "failed");
}

#[test]
fn a_client_that_leaves_changes_nothing_but_a_create() {
    let host = Host::plain();
    let sandbox = host.create();
    let abandon = |path: &str, step: &str| {
        let order = host.inject("hold", step);
        host.steps();
        let mut client = UnixStream::connect(&host.socket).unwrap();
        write!(client, "POST {path} HTTP/1.1\r\nhost: test\r\ncontent-length: 0\r\n\r\n").unwrap();
        until("the step is reached", || host.arrivals(step) > 0);
        host.steps();
        drop(client);
        host.get("/v1/health");
        fs::remove_file(order).unwrap();
    };
    abandon(&sandbox.route("/pause"), "pause.frozen");
    sandbox.becomes("paused");
    abandon(&sandbox.route("/resume"), "start.resumed");
    sandbox.becomes("running");
    abandon("/v1/sandboxes", "create.cloned");
    until("the unclaimed sandbox is gone", || host.sandboxes().len() == 1);
}

#[test]
fn a_reused_pid_is_never_signalled() {
    let host = Host::plain();
    let sandbox = host.create();
    let (pid, path) = (sandbox.pid(), sandbox.dir().join("vm/machine.json"));
    host.stop(SIGTERM);
    signal(pid, SIGKILL);
    let mut bystander = Command::new("sleep").arg("1000").spawn().unwrap();
    let record = fs::read_to_string(&path).unwrap();
    assert!(record.contains(&format!("\"pid\":{pid},")));
    let record = record.replace(&format!("\"pid\":{pid},"), &format!("\"pid\":{},", bystander.id()));
    fs::write(&path, record.replace("checksum", "ignored")).unwrap();
    host.start();
    sandbox.becomes("failed");
    sandbox.kill();
    assert_eq!(bystander.try_wait().unwrap(), None);
    bystander.kill().and_then(|()| bystander.wait()).unwrap();
}

#[test]
fn one_corrupt_record_harms_no_other_sandbox() {
    let host = Host::plain();
    let [good, outer, inner] = [(); 3].map(|()| host.create());
    [&good, &outer, &inner].iter().for_each(|sandbox| drop(sandbox.pause_and_settle()));
    fs::write(outer.dir().join("record.json"), "{\"form").unwrap();
    fs::write(inner.dir().join("vm/machine.json"), "").unwrap();
    host.crash_and_restart();
    outer.post("/resume", json!({})).refused(409, "sandbox_failed", "record.json is damaged");
    inner.post("/resume", json!({})).refused(409, "sandbox_failed", "machine.json is damaged");
    assert_eq!(good.run("echo fine"), "fine");
}

#[test]
fn another_vmm_refuses_a_snapshot_by_name() {
    let mut host = Host::plain();
    let id = json!({ "id": host.create().pause()["id"] });
    host.tier = Tier::stand_in_cube();
    host.crash_and_restart();
    host.sandbox(&id).post("/resume", json!({})).refused(409, "snapshot_incompatible", "made by stand-in 53");
    host.tier = Tier::stand_in();
    host.crash_and_restart();
    host.sandbox(&id).resume();
}

#[test]
fn failed_creates_leave_nothing() {
    let host = Host::plain();
    let descriptors = || fs::read_dir(format!("/proc/{}/fd", host.pid())).unwrap().count();
    let before = descriptors();
    for step in ["create.cloned", "start.spawned", "start.recorded", "start.greeted"].repeat(50) {
        host.inject("fail", step);
        host.post("/v1/sandboxes", json!({})).refused(500, "internal", step);
    }
    assert!(host.sandboxes().is_empty());
    host.assert_no_leaks();
    until("the descriptors are closed", || descriptors() <= before);
}
