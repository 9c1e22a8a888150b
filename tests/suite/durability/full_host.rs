//! A guest that writes until the host's disk is full.

use std::{
    io::{BufRead, BufReader, Write},
    os::{fd::AsRawFd, unix::net::UnixStream},
};

use nix::sys::signal::{SIGTERM, SIGUSR1};
use serde_json::json;

use super::{Filler, small_disk};
use crate::fixture::{Host, Sandbox, Tier, signal, stdout, until};

tiers!(qemu, real: [
    one_guest_costs_another_neither_its_files_nor_its_pause,
    a_write_that_the_host_refuses_is_never_dropped_in_silence,
]);

fn one_guest_costs_another_neither_its_files_nor_its_pause(tier: Tier) {
    let disk = small_disk();
    let host = Host::on_with_disk(tier, &disk);
    let [greedy, modest] = [(); 2].map(|()| host.create());
    // This leaves the most that their pauses can need, and about 100 MiB.
    let ballast = std::fs::File::create(disk.path().join("ballast")).unwrap();
    let reserved = host.state.join("reserve").metadata().map_or(0, |found| found.len());
    let taken = (disk.free() + reserved - (772 << 20)).cast_signed();
    nix::fcntl::fallocate(&ballast, nix::fcntl::FallocateFlags::empty(), 0, taken).unwrap();

    let write = "mkdir -p /kept && for n in $(seq 20); do yes $n | head -c 9000 >/kept/$n; done";
    let digest = "cat /kept/* | md5sum";
    modest.run(write);
    let before = modest.run(digest);
    let mut flood = host.command(&["exec", &greedy.id, "yes | dd of=/big bs=1M iflag=fullblock count=900"]);
    let mut flood = flood.spawn().unwrap();
    until("both are stalled", || [&greedy, &modest].iter().all(|each| each.get("")["stalled"].is_string()));
    assert_eq!(stdout(host.cli(&["ls"])).matches("running (host disk full)").count(), 2);
    assert!(stdout(host.cli(&["inspect", &modest.id])).contains("disk is full"));

    host.stop(SIGUSR1);
    assert_eq!((host.processes(), flood.wait().unwrap().code()), (vec![], Some(125)));
    host.start();
    // A guest that is stopped cannot say that it is idle, so either may be on its way to running again.
    assert!(
        [&greedy, &modest]
            .map(|each| each.get(""))
            .iter()
            .all(|view| view["pause_seq"] == 1 && view["error"].is_null())
    );
    greedy.kill();
    assert_eq!(modest.run(&format!("echo 3 >/proc/sys/vm/drop_caches; {digest}")), before);
}

/// QEMU has then stopped its guest, and Cloud Hypervisor has written to its log.
fn has_met_an_error(sandbox: &Sandbox, pid: i32) -> bool {
    if !sandbox.host.tier.is_qemu {
        let log = std::fs::File::open(format!("/proc/{pid}/fd/2")).unwrap();
        let mut unread = 0;
        // SAFETY: the descriptor is open, and the kernel writes one `int`.
        unsafe { libc::ioctl(log.as_raw_fd(), libc::FIONREAD, &raw mut unread) };
        return unread > 0;
    }
    let mut monitor = UnixStream::connect(sandbox.dir().join("vm/run/monitor.sock")).unwrap();
    monitor.write_all(br#"{"execute":"qmp_capabilities"}{"execute":"query-status"}"#).unwrap();
    let mut lines = BufReader::new(monitor).lines().map(Result::unwrap);
    lines.find(|line| line.contains("\"running\"")).unwrap().contains("io-error")
}

/// With no daemon, nothing stops the guest before the disk is full.
fn a_write_that_the_host_refuses_is_never_dropped_in_silence(tier: Tier) {
    let disk = small_disk();
    let host = Host::on_with_disk(tier, &disk);
    let sandbox = host.create();
    let writer = "until [ -e stop ]; do head -c 256K /dev/zero | tr '\\0' x >>log && sync log || exit; sleep 0.2; done";
    sandbox.run("echo kept >file; sync");
    let (writer, pid) = (sandbox.post("/processes", json!({ "command": writer })).expect(201), sandbox.pid());
    host.stop(SIGTERM);
    let filler = Filler::on(&disk);
    until("a write has failed", || has_met_an_error(&sandbox, pid));
    drop(filler);
    host.start();
    if host.tier.is_qemu {
        sandbox.run("touch stop");
        let ended = sandbox.post(&format!("/processes/{}/wait", writer["id"].as_str().unwrap()), json!({}));
        assert_eq!(ended.expect(200)["exit"]["exit_code"], 0);
        let check = "echo 3 >/proc/sys/vm/drop_caches; echo $(($(tr -cd x <log | wc -c) - $(wc -c <log)))";
        assert_eq!(sandbox.run(check), "0");
    } else {
        sandbox.becomes("failed");
        sandbox.post("/resume", json!({})).refused(409, "sandbox_failed", "disk was full");
        sandbox.reboot();
    }
    assert_eq!(sandbox.run("cat file"), "kept");
}

#[test]
fn a_stalled_guest_goes_on_by_itself() {
    let disk = small_disk();
    let host = Host::on_disk(&disk, Tier::stand_in(), "");
    let sandbox = host.create();
    sandbox.run("echo kept >file");
    let filler = Filler::on(&disk);
    until("it is stalled", || sandbox.get("")["stalled"].is_string());
    drop(filler);
    until("it goes on", || sandbox.get("")["stalled"].is_null());
    assert_eq!(sandbox.exec(json!({ "command": "cat file" }))["stdout"], "kept\n");
}

#[test]
fn a_shutdown_that_cannot_pause_a_sandbox_exits_with_an_error() {
    let host = Host::plain();
    let sandbox = host.create();
    host.inject("fail", "pause.frozen");
    signal(host.pid().cast_signed(), SIGUSR1);
    assert_eq!(host.exit_status().code(), Some(1));
    assert!(host.log().contains(&format!("could not be paused, and the log says why: {}", sandbox.id)));
    host.start();
}
