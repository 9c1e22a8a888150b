//! Copies of the state directory.

use std::{fs, process::Command};

use nix::sys::signal::SIGTERM;
use serde_json::json;

use crate::fixture::{Host, Tier, expected_hash, stdout};

tiers!(stand_in, qemu, real: [a_second_rsync_brings_every_change_and_a_stale_file_is_refused]);

fn a_second_rsync_brings_every_change_and_a_stale_file_is_refused(tier: Tier) {
    let (host, copy) =
        (Host::probing(tier.clone(), "snapshots.merge_threshold = '1M'", "64M"), Host::stopped(tier, ""));
    let rsync = |flags: &[&str]| {
        let from = format!("{}/", host.state.display());
        stdout(
            Command::new("rsync")
                .args(["-aHS", "--delete"])
                .args(flags)
                .arg(from)
                .arg(&copy.state)
                .output()
                .unwrap(),
        );
    };
    let sandbox = host.create();
    let in_copy = copy.sandbox(&sandbox.get(""));
    // Two layers, a merge, and two more layers, each maybe within a second of the last.
    for (seed, count) in (1..).zip([8, 8, 1024, 8, 8]) {
        let pages = 4096..4096 + count;
        sandbox.probe().write(pages.clone(), seed);
        sandbox.pause_and_settle();
        if count > 8 {
            rsync(&["--exclude", "*.mem"]);
            assert_eq!(copy.fsck(&[]).0, 4, "the base is from before the merge");
        }
        rsync(&[]);
        stdout(Command::new("diff").arg("-r").args([&host.state, &copy.state]).output().unwrap());
        assert_eq!(copy.fsck(&[]), (0, vec![]));
    }
    sandbox.probe().write(4096..5120, 9);
    sandbox.pause_and_settle();
    rsync(&["--exclude", "*.mem"]);
    copy.start();
    in_copy.post("/resume", json!({})).refused(500, "snapshot_damaged", ".mem");
    copy.stop(SIGTERM);
    rsync(&[]);
    copy.start();
    assert_eq!(in_copy.probe().hash(4096..4104), expected_hash(4096..4104, |_| 9));
}

#[test]
fn a_state_directory_may_be_moved_or_copied() {
    let mut host = Host::configured("snapshots.merge_threshold = '512K'");
    let (origin, pages) = (host.create(), 4096..4352);
    origin.probe().write(pages.clone(), 7);
    origin.post("/snapshots", json!({ "name": "warm" })).expect(201);
    let [running, paused] = [origin.get(""), host.create_with(json!({ "template": "warm" })).get("")];
    // Zeros over a base that has data are what a copy is likeliest to lose.
    let zeroed = 4100..4120;
    let expected = expected_hash(pages.clone(), |page| if zeroed.contains(&page) { 0 } else { 7 });
    let scripts = [
        r#"mv "$0" "$1""#,
        r#"cp -a "$0" "$1""#,
        r#"cp -a --sparse=always "$0" "$1""#,
        r#"rsync -aHS "$0/" "$1""#,
        r#"mkdir "$1" && tar -C "$0" -cS . | tar -C "$1" -x"#,
        r#"rsync -a "$0/" "$1""#,
        r#"cp -r --sparse=never "$0" "$1""#,
    ];
    for (index, script) in scripts.into_iter().enumerate() {
        let fresh = host.create_with(json!({ "template": "warm" })).get("");
        for view in [&running, &paused, &fresh] {
            let sandbox = host.sandbox(view);
            sandbox.run("echo >>lines");
            sandbox.probe().write(zeroed.clone(), 0);
            if index > 0 || *view != running {
                sandbox.pause_and_settle();
            }
        }
        host.stop(SIGTERM);
        let to = host.path(&format!("state {index}"));
        stdout(Command::new("sh").args(["-c", script]).args([&host.state, &to]).output().unwrap());
        let _ = fs::remove_dir_all(std::mem::replace(&mut host.state, to));
        assert_eq!(host.fsck(&[]), (0, vec![]), "after {script}");
        host.start();
        for (view, lines) in [(&running, index + 1), (&paused, index + 1), (&fresh, 1)] {
            let sandbox = host.sandbox(view);
            let found = (sandbox.run("wc -l <lines"), sandbox.probe().hash(pages.clone()));
            assert_eq!(found, (lines.to_string(), expected), "after {script}");
        }
        host.sandbox(&fresh).kill();
    }
}

#[test]
fn a_copy_leaves_the_original_its_vmms() {
    let original = Host::plain();
    let (running, paused) = (original.create(), original.create());
    paused.pause_and_settle();
    let copy = Host::stopped(Tier::stand_in(), "");
    stdout(Command::new("cp").arg("-r").args([&original.state, &copy.state]).output().unwrap());
    copy.fsck(&["--remove-orphans"]);
    copy.start();
    copy.sandbox(&running.get("")).becomes("failed");
    assert_eq!(copy.sandbox(&paused.get("")).run("echo whole"), "whole");
    drop(copy);
    assert_eq!(running.run("echo alive"), "alive");
}
