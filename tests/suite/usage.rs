//! Sizes, held to what the file system says, over random histories.

use std::process::Command;

use serde_json::json;

use crate::fixture::{Host, Mount, Sandbox, Tier, setting, stdout};

/// `used` is the truth. XFS's own records of files are no file's, and come and go in `slack`.
fn run_history(disk: &Mount, used: impl Fn(&Host) -> u64, slack: u64) {
    let host = Host::on_disk(
        disk,
        Tier::stand_in(),
        "snapshots.merge_threshold = '12M'\nadmission.disk_reserve = 0",
    );
    let mut random = fastrand::Rng::with_seed(setting("TORPOR_MODEL_SEED", 1));
    let (mut sandboxes, mut snapshots) = (Vec::<Sandbox>::new(), Vec::<String>::new());
    let frees = |claimed: u64, remove: &dyn Fn()| {
        let before = used(&host);
        remove();
        let freed = before.saturating_sub(used(&host));
        assert!(claimed.abs_diff(freed) <= slack, "{claimed} bytes were claimed, and {freed} freed");
    };
    for step in 0..setting("TORPOR_MODEL_STEPS", 80) {
        if sandboxes.is_empty() {
            sandboxes.push(host.create());
            sandboxes[0].probe().write(4096..12_288, 1);
            sandboxes[0].pause_and_settle();
        }
        let (at, saved) = (random.usize(..sandboxes.len()), random.usize(..snapshots.len().max(1)));
        let sandbox = sandboxes[at].clone();
        match random.u8(..10) {
            0 | 1 if sandboxes.len() < 6 => sandboxes.extend(sandbox.fork(1)),
            2 if snapshots.len() < 4 => snapshots.push(sandbox.snapshot()),
            3 if !snapshots.is_empty() => sandbox.rollback(&snapshots[saved]),
            4 => frees(sandboxes.remove(at).size("exclusive_bytes"), &|| sandbox.kill()),
            5 if !snapshots.is_empty() => {
                let route = format!("/v1/templates/{}", snapshots.remove(saved));
                let claimed =
                    host.get(&format!("{route}/snapshot-sizes"))["exclusive_bytes"].as_u64().unwrap();
                frees(claimed, &|| drop(host.send("DELETE", &route, "").expect(204)));
            }
            kind => {
                let first = random.u64(4096..12_000);
                sandbox.probe().write(first..first + random.u64(1..4000), random.u64(..3));
                sandbox.run(&format!("head -c {} /dev/urandom >file", random.u32(..2 << 20)));
                if kind == 9 && sandboxes.len() < 6 {
                    sandboxes.extend(sandbox.fork(1));
                }
            }
        }
        sandboxes.iter().for_each(|sandbox| drop(sandbox.pause_and_settle()));
        let (real, usage) = (used(&host), host.get("/v1/usage"));
        let number = |pointer| usage.pointer(pointer).unwrap().as_u64().unwrap();
        let parts = ["/sandboxes/bytes", "/snapshots/bytes", "/templates/bytes", "/shared_bytes"].map(number);
        assert_eq!(parts.iter().sum::<u64>(), number("/total_bytes"));
        assert!(
            real.abs_diff(number("/total_bytes")) <= slack.max(real / 50),
            "{real} in use at step {step}: {usage}"
        );
    }
}

#[test]
fn sizes_agree_with_du_on_ext4() {
    let du = |host: &Host| stdout(Command::new("du").arg("-sB1").arg(&host.state).output().unwrap());
    let disk = Mount::image("mkfs.ext4");
    run_history(&disk, |host| du(host).split('\t').next().unwrap().parse().unwrap(), 0);
}

#[test]
fn sizes_agree_with_free_space_on_xfs() {
    let disk = Mount::image("mkfs.xfs -m reflink=1");
    let empty = disk.free();
    run_history(&disk, |_| empty - disk.free(), 256 << 10);
}

#[test]
fn the_command_line_shows_sizes_of_everything() {
    let host = Host::plain();
    let sandbox = host.create();
    sandbox.post("/snapshots", json!({ "name": "warm" })).expect(201);
    let column = |arguments: &[&str], at| {
        Vec::from_iter(
            stdout(host.cli(arguments)).lines().map(|row| row.split_whitespace().nth(at).unwrap().to_owned()),
        )
    };
    assert_eq!(
        column(&["df"], 0),
        ["KIND", "sandboxes", "snapshots", "templates", "volumes", "shared", "total"]
    );
    assert_eq!(column(&["df", "-v"], 1), ["NAME", &sandbox.id, "warm", "default", "-", "-"]);
    assert_eq!(column(&["sizes", "warm"], 0), ["ID", "warm"]);
    assert!(stdout(host.cli(&["template", "ls"])).lines().next().unwrap().ends_with("SIZE"));
    let found: serde_json::Value =
        serde_json::from_str(&stdout(host.cli(&["template", "inspect", "warm"]))).unwrap();
    assert!(
        found["size_bytes"].as_u64().unwrap()
            >= host.get("/v1/templates/warm/snapshot-sizes")["cumulative_bytes"].as_u64().unwrap()
    );
}
