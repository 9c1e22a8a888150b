//! What only a real Linux guest can show.

use std::{
    collections::BTreeSet,
    fs,
    process::Command,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use serde_json::json;

use crate::fixture::{Host, Tier, names, refused, stdout, until};

tiers!(qemu, real, real_cube: [
    three_sandboxes_keep_everything_through_ten_cycles,
    forks_have_their_own_random_bytes_the_right_time_and_clean_disks,
    users_and_orphans_are_handled,
    a_guest_that_goes_down_fails_its_sandbox,
    a_root_with_another_libc_works_and_a_bad_build_says_why,
]);

fn three_sandboxes_keep_everything_through_ten_cycles(tier: Tier) {
    let host = Host::on(tier, "");
    let sandboxes = [(); 3].map(|()| host.create());
    for sandbox in &sandboxes {
        let private = sandbox.get("/metrics")["private_bytes"].as_u64().unwrap();
        eprintln!("{}: an idle clone holds {private} private bytes", sandbox.id);
        // QEMU has a heap of its own, and its emulator keeps the code that it has translated.
        assert!(private < if host.tier.is_qemu { 48 << 20 } else { 10 << 20 });
    }
    let look = "sha256sum /root/disk /dev/shm/ram && pgrep -x sleep && cat /proc/sys/kernel/random/boot_id";
    let expected = sandboxes.each_ref().map(|sandbox| {
        sandbox
            .run("head -c 1M /dev/urandom >/root/disk && head -c 1M /dev/urandom >/dev/shm/ram; sleep 1d &");
        sandbox.run(look)
    });
    for cycle in 1..=10 {
        sandboxes.iter().for_each(|sandbox| drop(sandbox.pause()));
        if cycle == 5 {
            sandboxes[0].resume();
            host.crash_and_restart();
            eprintln!("the daemon was killed and restarted:\n{}", stdout(host.cli(&["ls"])));
        }
        for (sandbox, expected) in sandboxes.iter().zip(&expected) {
            sandbox.resume();
            // Dropping the cache makes the file come from the disk.
            assert_eq!(&sandbox.run(&format!("sync; echo 1 >/proc/sys/vm/drop_caches; {look}")), expected);
        }
        eprintln!("cycle {cycle}: each kept its disk file, tmpfs file and background process");
    }
    eprintln!("{}{}", stdout(host.cli(&["sizes"])), stdout(host.cli(&["metrics"])));
    stdout(host.cli(&["kill", "--all"]));
    assert_eq!((host.processes(), names(&host.state.join("sandboxes"))), (vec![], vec![]));
}

fn forks_have_their_own_random_bytes_the_right_time_and_clean_disks(tier: Tier) {
    let host = Host::on(tier, "");
    let parent = host.create();
    parent.run("mkdir churn; cd churn; (while :; do for n in {1..20}; do head -c 40000 /dev/urandom >$n; done; sync; rm 1*; done) &");
    let busy = parent.fork(1).remove(0);
    parent.run("pkill -o -f 'mkdir [c]hurn'");
    // Once the guest has flushed its cache, the image must need no repair but for being mounted.
    busy.run("pkill -o -f 'mkdir [c]hurn'; sleep 2; sync");
    busy.pause_and_settle();
    let disk = busy.flat_disk();
    let checked = Command::new("e2fsck").arg("-fn").arg(disk).output().unwrap();
    assert!(checked.status.success(), "{}", String::from_utf8_lossy(&checked.stdout));

    parent.pause();
    let paused_at = SystemTime::now();
    until("the guest's clock would lag", || paused_at.elapsed().unwrap() > Duration::from_secs(5));
    let forks = parent.fork(8);
    let random: BTreeSet<_> = forks.iter().map(|fork| fork.run("od -An -N16 -tx1 /dev/urandom")).collect();
    assert_eq!(random.len(), 8);
    let now = || SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs_f64();
    for sandbox in [&forks[0], &forks[7], &parent] {
        sandbox.resume();
        let (before, guest, after) =
            (now(), sandbox.run("echo $EPOCHREALTIME").parse::<f64>().unwrap(), now());
        eprintln!("the guest says {guest:.2}, between the host's {before:.2} and {after:.2}");
        assert!((before - 1.0..after + 1.0).contains(&guest));
    }
}

fn users_and_orphans_are_handled(tier: Tier) {
    let host = Host::on(tier, "");
    let sandbox = host.create();
    let reply =
        sandbox.exec(json!({ "command": "echo $(id -un) $HOME $PWD; touch /etc/x", "user": "agent" }));
    assert_eq!(
        (&reply["stdout"], &reply["exit_code"]),
        (&json!("agent /home/agent /home/agent\n"), &json!(1))
    );
    assert_eq!(
        host.send("PUT", &sandbox.route("/files?path=a/b&user=agent"), "x").expect(200)["owner"],
        "agent"
    );
    sandbox.run("for n in 1 2 3; do (true &); done; kill -KILL 1; kill -TERM 1");
    until("the orphans are reaped", || !sandbox.run("ps -eo stat").contains('Z'));
    assert_eq!(sandbox.run("cat /sys/block/vda/ro"), "1");
}

fn a_guest_that_goes_down_fails_its_sandbox(tier: Tier) {
    let host = Host::on(tier, "");
    let key = |key| format!("echo {key} >/proc/sysrq-trigger");
    // Like a power-off, this tells each device first.
    let orderly = "python3 -c 'import ctypes; ctypes.CDLL(None).reboot(0x1234567)'".into();
    for (command, words) in
        [(key('c'), "panicked"), (key('b'), "rebooted"), (key('o'), "powered off"), (orderly, "rebooted")]
    {
        let sandbox = host.create();
        let reply =
            sandbox.post("/exec", json!({ "command": format!("{command}; sleep 1000"), "timeout_s": 60 }));
        assert!(reply.status >= 400, "{reply:?}");
        sandbox.becomes("failed");
        // Cube wires a reset to its exit.
        let words = if host.tier.is_cube { "a panic or a reboot" } else { words };
        sandbox.post("/resume", json!({})).refused(409, "sandbox_failed", words);
    }
}

fn a_root_with_another_libc_works_and_a_bad_build_says_why(tier: Tier) {
    let (host, [kernel, _]) = (Host::on(tier, ""), Tier::linux());
    // A static shell, and no C library at all.
    let root = host.path("root");
    fs::create_dir_all(root.join("bin")).unwrap();
    fs::copy(std::env::var("TORPOR_TEST_BUSYBOX").unwrap(), root.join("bin/sh")).unwrap();
    let build = ["template", "build", "tiny", "--kernel", &kernel, "--root", "root", "--memory", "192M"];
    // Cube has no console to quote.
    let why = if host.tier.is_cube { "did not boot" } else { "needs virtio_pci and virtio_blk" };
    refused(&host.cli(&[&build[..], &["--modules", "root"]].concat()), 1, why);
    host.assert_no_leaks();

    stdout(host.cli(&[&build[..], &["--vcpus", "2", "--disk", "64M"]].concat()));
    let sandbox = host.create_with(json!({ "template": "tiny" }));
    sandbox.pause();
    assert_eq!(
        sandbox.run("ls /lib* 2>/dev/null; grep -c ^processor /proc/cpuinfo; cat /sys/block/vdb/size"),
        "modules\n2\n131072"
    );
}
