//! Things that go wrong around a sandbox: its VMM, its files and its clients.

use std::{
    fs,
    io::Write,
    os::unix::{fs::FileExt, net::UnixStream},
    process::Command,
};

use nix::sys::signal::{SIGCONT, SIGKILL, SIGSTOP, SIGTERM};
use serde_json::json;

use crate::fixture::{Host, Tier, signal, stdout, until};

tiers!([
    a_killed_vmm_fails_its_sandbox_and_a_rollback_revives_it,
    a_damaged_snapshot_is_refused_by_name_and_works_once_mended,
    a_hung_vmm_delays_no_other_and_can_be_killed,
]);

fn a_killed_vmm_fails_its_sandbox_and_a_rollback_revives_it(tier: Tier) {
    let Some(host) = Host::on(tier, "") else { return };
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
    let Some(host) = Host::on(tier, "") else { return };
    let sandbox = host.create();
    sandbox.run("echo kept >file");
    let (dir, hidden) = (sandbox.pause_and_settle(), host.path("hidden"));
    for name in ["disk.img", "memory-ranges", "state.json", "config.json", "base.mem", "manifest.json"] {
        let path = dir.join(name);
        let len = path.metadata().unwrap().len();
        fs::rename(&path, &hidden).unwrap();
        // Missing, cut short, and of the right length with the wrong contents.
        for replacement in [None, Some(len / 2), Some(len)] {
            if let Some(len) = replacement {
                fs::File::create(&path).unwrap().set_len(len).unwrap();
            }
            // Cube's memory file is only a second name for the base, and is made again.
            if !(host.tier.is_cube && name == "memory-ranges" && replacement == Some(len)) {
                sandbox.post("/resume", json!({})).refused(500, "snapshot_damaged", name);
                assert_eq!(sandbox.state(), "paused");
            }
        }
        fs::rename(&hidden, &path).unwrap();
    }
    assert_eq!(sandbox.run("cat file"), "kept");
}

fn a_hung_vmm_delays_no_other_and_can_be_killed(tier: Tier) {
    let Some(host) = Host::on(tier, "timeouts.vmm_call = '1h'") else { return };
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

#[test]
fn a_pause_that_times_out_leaves_a_sandbox_that_answers() {
    let host = Host::configured("timeouts.vmm_call = '1s'");
    let sandbox = host.create();
    let pid = sandbox.pid();
    signal(pid, SIGSTOP);
    sandbox.post("/pause", json!({})).refused(502, "vmm_failed", "did not answer vm.pause within 1s");
    assert_ne!(sandbox.state(), "running");
    signal(pid, SIGCONT);
    assert_eq!(sandbox.run("echo back"), "back");
}

#[test]
fn one_flipped_byte_in_a_diff_is_noticed() {
    let host = Host::plain();
    let sandbox = host.create();
    let diff =
        fs::File::options().write(true).open(sandbox.pause_and_settle().join("memory-ranges")).unwrap();
    let data = rustix::fs::seek(&diff, rustix::fs::SeekFrom::Data(0)).unwrap();
    diff.write_all_at(&[0xff], data + 1000).unwrap();
    sandbox.post("/resume", json!({})).refused(500, "snapshot_damaged", "memory-ranges has been altered");
}

#[test]
fn a_guest_that_has_lost_its_memory_is_failed() {
    let host = Host::plain();
    let sandbox = host.create();
    let path = sandbox.pause_and_settle().join("manifest.json");
    let mut manifest: serde_json::Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    manifest["nonces"] = json!(["another"]);
    fs::write(path, manifest.to_string()).unwrap();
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
        until("the step is reached", || host.steps().iter().any(|seen| seen == step));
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
    fs::write(&path, record.replace(&format!("\"pid\":{pid},"), &format!("\"pid\":{},", bystander.id())))
        .unwrap();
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
fn a_state_directory_may_be_moved_or_copied() {
    let mut host = Host::plain();
    let (running, paused) = (host.create().id, host.create().id);
    let get = |host: &Host, id: &str, command: &str| host.sandbox(&json!({ "id": id })).run(command);
    for (index, how) in ["mv", "cp -a", "cp -a --sparse=never", "tar"].into_iter().enumerate() {
        for id in [&running, &paused] {
            get(&host, id, "echo >>lines");
        }
        for id in [&paused].into_iter().chain((how != "mv").then_some(&running)) {
            host.sandbox(&json!({ "id": id })).pause_and_settle();
        }
        host.stop(SIGTERM);
        let to = host.path(&format!("state {index}"));
        let script = if how == "tar" {
            r#"mkdir "$1" && tar -C "$0" -cS . | tar -C "$1" -x"#.into()
        } else {
            format!(r#"{how} "$0" "$1""#)
        };
        stdout(Command::new("sh").args(["-c", &script]).args([&host.state, &to]).output().unwrap());
        host.state = to;
        host.start();
        for id in [&running, &paused] {
            assert_eq!(get(&host, id, "wc -l <lines"), (index + 1).to_string(), "after {how}");
        }
    }
}

#[test]
fn another_vmm_refuses_a_snapshot_by_name() {
    let mut host = Host::plain();
    let id = json!({ "id": host.create().pause()["id"] });
    host.tier = Tier::stand_in_cube().unwrap();
    host.crash_and_restart();
    host.sandbox(&id).post("/resume", json!({})).refused(409, "snapshot_incompatible", "made by stand-in 53");
    host.tier = Tier::stand_in().unwrap();
    host.crash_and_restart();
    host.sandbox(&id).resume();
}

#[test]
fn failed_creates_leave_nothing() {
    let host = Host::plain();
    let descriptors = || fs::read_dir(format!("/proc/{}/fd", host.pid())).unwrap().count();
    let before = descriptors();
    for step in ["create.cloned", "start.spawned", "start.recorded", "start.greeted"].repeat(10) {
        host.inject("fail", step);
        host.post("/v1/sandboxes", json!({})).refused(500, "internal", step);
    }
    assert!(host.sandboxes().is_empty());
    until("the descriptors are closed", || descriptors() <= before);
}
