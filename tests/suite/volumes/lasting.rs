//! Mounts and their open files, through all that can happen to a sandbox.

use std::fs;

use serde_json::json;

use crate::fixture::{Host, Sandbox, Tier, names, refused, stdout, until};

tiers!(qemu, real: [open_files_live_through_pauses_forks_and_crashes, a_mount_goes_with_its_sandbox]);

/// Never closes its files. It stops with an error if any step is lost or done twice.
const WRITER: &str = r#"
import mmap, os, tempfile
os.chdir("/data")
log, removed, mapped = open("log", "ab", 0), tempfile.TemporaryFile(dir=".", buffering=0), open("mapped", "w+b")
mapped.truncate(5)
pages = mmap.mmap(mapped.fileno(), 5)
pages[:] = b"dirty"
n = 0
while not os.path.exists("/stop"):
    os.mkdir("new")
    os.rename("new", "old")
    os.rmdir("old")
    log.write(b"%d\n" % n)
    removed.write(b"%d\n" % n)
    n += 1
removed.seek(0)
assert removed.read() == open("log", "rb").read() == b"".join(b"%d\n" % i for i in range(n))
"#;

fn in_session(sandbox: &Sandbox, command: &str) -> String {
    let reply = sandbox.exec(json!({ "command": command, "session": "s" }));
    assert_eq!(reply["exit_code"], 0, "{command}: {reply}");
    reply["stdout"].as_str().unwrap().trim_end().into()
}

fn open_files_live_through_pauses_forks_and_crashes(tier: Tier) {
    let host = Host::on(tier, "");
    let files = host.create_volume("data", "64M");
    let sandbox = host.create_mounting(&["data:/data"]);
    let started = sandbox
        .post("/processes", json!({ "command": "python3 -c \"$W\" 2>/errors", "env": { "W": WRITER } }))
        .expect(201);
    let length = || fs::metadata(files.join("log")).map_or(0, |found| found.len());
    let goes_on = || {
        let before = length();
        until("the writer goes on", || length() > before + 10);
    };
    for _ in 0..3 {
        goes_on();
        sandbox.pause();
        assert_eq!(fs::read(files.join("mapped")).unwrap(), b"dirty");
        sandbox.resume();
        goes_on();
        sandbox.snapshot();
        goes_on();
        host.crash_and_restart();
    }
    sandbox.run("touch /stop");
    let ended =
        sandbox.post(&format!("/processes/{}/wait", started["id"].as_str().unwrap()), json!({})).expect(200);
    assert_eq!((sandbox.run("cat /errors"), &ended["exit"]["exit_code"]), (String::new(), &json!(0)));
    until("the removed file is deleted", || names(&files) == ["log", "mapped"]);

    in_session(
        &sandbox,
        "cd /data; seq 3 | tee kept gone >replaced; exec 3<kept 4<gone 5<replaced 6>>kept; read <&3; mv kept moved; rm gone; mv log replaced",
    );
    let fork = sandbox.fork(1).remove(0);
    in_session(&sandbox, "echo parent >&6");
    sandbox.kill();
    assert_eq!(
        in_session(&fork, "echo fork >&6; echo $(cat <&3; cat <&4; cat <&5; ls -A)"),
        "2 3 parent fork 1 2 3 1 2 3 mapped moved replaced"
    );
    fork.kill();
    assert_eq!(names(&files), ["mapped", "moved", "replaced"]);
}

fn a_mount_goes_with_its_sandbox(tier: Tier) {
    let host = Host::on(tier, "");
    let [files, other] = ["data", "other"].map(|name| host.create_volume(name, "64M"));
    fs::write(other.join("file"), "other").unwrap();
    let sandbox = host.create_mounting(&["data:/data"]);
    sandbox.run("echo before >/data/file");
    let snapshot = sandbox.snapshot();
    sandbox.run("echo after >/data/file");
    for to in [&*snapshot, "default"] {
        sandbox.rollback(to);
        assert_eq!(sandbox.run("cat /data/file"), "after");
    }
    sandbox.kill_vmm();
    sandbox.reboot();
    assert_eq!(sandbox.run("cat /data/file"), "after");
    stdout(host.cli(&["export", &sandbox.id, "--thin", "-o", "archive"]));
    sandbox.kill();

    for (mounts, seen) in [(json!([]), "after"), (json!([{ "volume": "other", "path": "/data" }]), "other")] {
        let copy = host.create_with(json!({ "template": snapshot, "mounts": mounts }));
        assert_eq!(copy.run("cat /data/file"), seen);
        copy.kill();
    }
    stdout(host.cli(&["volume", "rm", "data"]));
    assert!(!files.exists());
    refused(&host.cli(&["create", &snapshot]), 1, "no volume \"data\"");
    refused(
        &host.cli(&["import", "archive", "--keep-mounts"]),
        1,
        "this host lacks or does not allow: \"data\"",
    );
    fs::write(host.create_volume("data", "64M").join("file"), "anew").unwrap();
    refused(&host.cli(&["import", "archive"]), 1, "--keep-mounts");
    let id = stdout(host.cli(&["import", "archive", "--keep-mounts"])).trim().into();
    assert_eq!(Sandbox { host: &host, id }.run("cat /data/file"), "anew");
}
