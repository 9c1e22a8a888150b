//! A guest that writes until the host's disk is full.

use nix::sys::signal::SIGUSR1;
use serde_json::json;

use super::{Filler, small_disk};
use crate::fixture::{Host, Tier, signal, stdout, until};

tiers!(qemu, real: [one_guest_costs_another_neither_its_files_nor_its_pause]);

fn one_guest_costs_another_neither_its_files_nor_its_pause(tier: Tier) {
    let Some(disk) = small_disk() else { return };
    let Some(host) = Host::on_with_disk(tier, &disk) else { return };
    let [greedy, modest] = [(); 2].map(|()| host.create());
    // This leaves what their pauses need, and about 100 MiB.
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
    assert_eq!([greedy.state(), modest.state()], ["paused"; 2]);
    greedy.kill();
    assert_eq!(modest.run(&format!("echo 3 >/proc/sys/vm/drop_caches; {digest}")), before);
}

#[test]
fn a_stalled_guest_goes_on_by_itself() {
    let Some(disk) = small_disk() else { return };
    let host = Host::on_disk(&disk, Tier::stand_in().unwrap(), "");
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
