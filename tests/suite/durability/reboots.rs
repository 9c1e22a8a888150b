//! What a reboot finds on the disk.

use std::{fs, process::Command};

use nix::sys::signal::SIGTERM;
use serde_json::{Value, json};

use crate::fixture::{Host, Sandbox, Tier, stdout};

tiers!(qemu, real: [
    what_was_written_before_a_pause_or_a_snapshot_needs_no_memory,
    a_disk_with_no_journal_is_mended_and_given_one,
]);

/// Makes a paused sandbox's memory impossible to restore.
fn lose_memory(sandbox: &Sandbox) {
    fs::write(sandbox.pause_and_settle().state(), "{}").unwrap();
    sandbox.post("/resume", json!({})).refused(500, "snapshot_damaged", ".state");
}

fn what_was_written_before_a_pause_or_a_snapshot_needs_no_memory(tier: Tier) {
    let host = Host::on(tier, "");
    let sandbox = host.create();
    for file in 1..=3 {
        sandbox.run(&format!("echo {file} >file{file}"));
        sandbox.pause();
    }
    lose_memory(&sandbox);
    sandbox.reboot();
    sandbox.run("echo 4 >file4");
    sandbox.pause();
    sandbox.run("echo 5 >file5");
    sandbox.snapshot();
    sandbox.panic();
    sandbox.reboot();
    assert_eq!(sandbox.run("cat file?"), "1\n2\n3\n4\n5");
}

/// As the disks of formats 1 and 2 are. Their guests left the maps of free blocks stale at an fsync.
fn a_disk_with_no_journal_is_mended_and_given_one(tier: Tier) {
    let host = Host::on(tier, "");
    let sandbox = host.create();
    let write = |name| format!("for n in $(seq 20); do yes {name}$n | head -c 9000 >/{name}$n; done; sync");
    let digest = "echo 3 >/proc/sys/vm/drop_caches; cat /old* | md5sum";
    sandbox.run(&write("old"));
    let before = sandbox.run(digest);
    sandbox.pause_and_settle();
    sandbox.resume();
    sandbox.kill_vmm();
    let script = r#"PATH=$PATH:/sbin; e2fsck -fy "$0"; tune2fs -O ^has_journal "$0" &&
        for n in $(seq 20); do for block in $(debugfs -R "blocks /upper/old$n" "$0"); do echo freeb "$block"; done; done |
        debugfs -w -f - "$0""#;
    // A migration leaves such a guest's disk here.
    let disk = sandbox.dir().join("vm/disk.raw");
    fs::rename(sandbox.flat_disk(), &disk).unwrap();
    assert!(stdout(Command::new("sh").args(["-c", script]).arg(disk).output().unwrap()).contains("freeb"));
    sandbox.reboot();
    sandbox.run(&write("new"));
    assert_eq!(sandbox.run(digest), before);
    assert!(sandbox.run("ls /proc/fs/jbd2").starts_with("vdb"));
}

#[test]
fn writes_that_may_be_only_in_lost_memory_are_given_up_only_by_force() {
    let host = Host::plain();
    let sandbox = host.create();
    sandbox.run("echo kept >file");
    let path = sandbox.pause_and_settle().dir.join("manifest.json");
    host.stop(SIGTERM);
    // This is how earlier releases paused.
    let mut manifest: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    (manifest["is_flushed"], manifest["checksum"]) = (false.into(), Value::Null);
    fs::write(path, manifest.to_string()).unwrap();
    host.start();
    lose_memory(&sandbox);
    sandbox.post("/reboot", json!({})).refused(500, "snapshot_damaged", "only in its saved memory");
    assert_eq!(sandbox.state(), "paused");
    stdout(host.cli(&["reboot", "--force", &sandbox.id]));
    assert_eq!(sandbox.run("cat file"), "kept");
}

#[test]
fn a_second_reboot_never_undoes_what_followed_the_first() {
    let host = Host::plain();
    let sandbox = host.create();
    sandbox.run("echo old >file");
    let hold = host.inject("hold", "reboot.copied");
    std::thread::scope(|scope| {
        let first = scope.spawn(|| {
            sandbox.reboot();
            sandbox.post("/exec", json!({ "command": "echo new >file" })).status
        });
        crate::fixture::until("the first has its copy", || host.arrivals("reboot.copied") == 1);
        let second = scope.spawn(|| sandbox.reboot());
        fs::remove_file(hold).unwrap();
        second.join().unwrap();
        assert_eq!((first.join().unwrap(), sandbox.run("cat file")), (200, "new".into()));
    });
}

mod images {
    use super::*;

    tiers!(qemu, real: [a_rollback_gives_the_snapshots_user_and_directory]);
}

fn a_rollback_gives_the_snapshots_user_and_directory(tier: Tier) {
    let ([kernel, _], images) = (Tier::linux(), crate::fixture::provided("TORPOR_TEST_IMAGES"));
    let host = Host::on(tier, "");
    let image = format!("{images}/oci");
    stdout(
        host.cli(&["template", "build", "small", "--kernel", &kernel, "--image", &image, "--memory", "256M"]),
    );
    let (sandbox, other) = (host.create(), host.create_with(json!({ "template": "small" })));
    let ask = "busybox id -u; pwd; echo $GREETING";
    sandbox.rollback(&other.snapshot());
    assert_eq!(sandbox.run(ask), "1000\n/srv\nhello");
    host.crash_and_restart();
    assert_eq!([sandbox.run(ask), sandbox.fork(1)[0].run(ask)], ["1000\n/srv\nhello"; 2]);
}
