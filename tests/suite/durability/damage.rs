//! Damage that keeps a file's length and time is reported, and stays reported.

use std::{fs, path::Path, process::Command};

use nix::sys::signal::SIGTERM;
use serde_json::json;

use crate::{
    fixture::{Host, Sandbox, Stored, Tier, name_of, refused, stdout, until},
    fsck::rot,
};

tiers!(stand_in, qemu, real: [a_rotten_disk_is_neither_run_nor_copied]);

#[track_caller]
fn assert_reported(host: &Host, path: &Path) {
    assert_eq!(host.fsck(&[]), (4, vec![host.finding("damaged", path)]));
}

#[track_caller]
fn assert_not_exported(sandbox: &Sandbox, name: &str) {
    refused(&sandbox.host.cli(&["export", &sandbox.id, "--output", "archive"]), 1, name);
    assert!(!sandbox.host.path("archive").exists());
}

fn a_rotten_disk_is_neither_run_nor_copied(tier: Tier) {
    let host = Host::on(tier, "");
    let sandbox = host.create();
    sandbox.run("echo kept >file");
    let disk = sandbox.pause_and_settle().disks().pop().unwrap();
    let mut first = [0];
    std::os::unix::fs::FileExt::read_exact_at(&fs::File::open(&disk).unwrap(), &mut first, 0).unwrap();
    rot(&disk, 0, &[!first[0]]);
    for route in ["/resume", "/fork", "/snapshots", "/reboot"] {
        sandbox.post(route, json!({})).refused(500, "snapshot_damaged", name_of(&disk));
    }
    assert_not_exported(&sandbox, name_of(&disk));
    assert_reported(&host, &disk);
    rot(&disk, 0, &first);
    assert_eq!(sandbox.run("cat file"), "kept");
}

#[test]
fn rotten_memory_stays_reported_through_a_plain_copy_a_packing_and_an_export() {
    let host = Host::configured("snapshots.merge_threshold = 0");
    let sandbox = host.create();
    sandbox.probe().write(4096..4100, 7);
    let base = sandbox.pause_and_settle().base();
    host.stop(SIGTERM);
    // This keeps the times, so that a start has no reason to read the base, and it keeps no holes or links.
    let script = r#"cp -r --sparse=never --preserve=timestamps,mode "$0" "$0.copy" && rm -r "$0" && mv "$0.copy" "$0""#;
    stdout(Command::new("sh").args(["-c", script]).arg(&host.state).output().unwrap());
    assert_eq!(host.fsck(&[]), (0, vec![]));
    rot(&base, 4097 * 4096, b"rotten");
    assert_reported(&host, &base);

    host.configure("snapshots.pack_after = '1ms'");
    host.start();
    until("the packing has refused it", || host.log().contains(".mem has been altered"));
    assert_not_exported(&sandbox, name_of(&base));
    // A fork shares the file without reading it, and so shares the finding.
    let fork = sandbox.fork(1).remove(0);
    assert!(host.fsck(&[]).1.contains(&host.finding("damaged", &fork.stored().base())));
    fork.kill();
    assert_reported(&host, &base);

    // A merge writes other pages into the same file.
    host.configure("snapshots.merge_threshold = 0");
    host.crash_and_restart();
    sandbox.probe().write(5000..5004, 8);
    assert_reported(&host, &sandbox.pause_and_settle().base());
}

#[test]
fn a_merge_does_not_vouch_for_a_rotten_base() {
    let host = Host::configured("snapshots.merge_threshold = 0");
    let sandbox = host.create();
    sandbox.probe().write(4096..4100, 7);
    rot(&Stored::of(&host.template_dir("default")).base(), 40 << 20, b"rotten");
    let base = sandbox.pause_and_settle().base();
    assert!(host.fsck(&[]).1.contains(&host.finding("damaged", &base)));
}

#[test]
fn every_stored_file_has_a_checksum() {
    let host = Host::plain();
    let (paused, failed) = (host.create(), host.create());
    paused.run("echo kept >file");
    paused.snapshot();
    paused.pause_and_settle();
    failed.kill_vmm();
    host.stop(SIGTERM);
    let mut checked = 0;
    for path in crate::fsck::census(&host.state).into_keys() {
        // A guest that died was writing to its live disk.
        let is_left_over =
            ["vm/disk.qcow2", "vm/run"].iter().any(|name| path.starts_with(failed.dir().join(name)));
        if is_left_over || path.metadata().unwrap().len() == 0 {
            continue;
        }
        let bytes = fs::read(&path).unwrap();
        // Another digit leaves JSON that parses.
        let digit = bytes.iter().rposition(|byte| (b'2'..=b'9').contains(byte));
        let at = if name_of(&path).ends_with(".mem") { 40 << 20 } else { digit.unwrap_or(bytes.len() - 1) };
        rot(&path, at as u64, &[bytes[at] ^ 1]);
        assert_eq!(host.fsck(&[]).0, 4, "{}", path.display());
        rot(&path, at as u64, &bytes[at..=at]);
        checked += 1;
    }
    assert!(checked >= 20 && host.fsck(&[]).0 == 0, "{checked}");
    host.start();
}
