//! Guests whose RAM adds up to far more than the budget.

use std::{
    process::Command,
    sync::atomic::{AtomicBool, Ordering},
    thread::scope,
    time::Duration,
};

use nix::sys::signal::{SIGKILL, SIGTERM};
use procfs::process::Process;
use serde_json::json;

use crate::fixture::{Host, Sandbox, Tier, expected_hash, until};

tiers!(qemu, real: [idle_guests_share_one_guests_ram_and_growers_take_turns, freed_memory_goes_to_whoever_needs_it]);

mod in_full {
    use super::*;

    tiers!(qemu, real: [twelve_guests_of_2_gib_run_in_2_gib_and_six_fill_600_mib]);
}

const MIB: u64 = 1 << 20;

/// A host whose budget is the RAM of one guest.
fn host_for_one(tier: Tier, mib: u64) -> Host {
    let host = Host::with_memory(tier, &format!("{mib}M"));
    host.configure(&format!("[admission]\nmemory_budget = '{mib}M'\nwait = '30m'"));
    host.crash_and_restart();
    host
}

/// Fills memory with bytes that depend on `seed`, reads all of them back, and prints their checksum.
fn fill(mib: u64, seed: u8) -> String {
    format!(
        "python3 -c 'import zlib; held = [bytes([{seed}, n % 256]) * (1 << 19) for n in range({mib})]; print(sum(map(zlib.adler32, held)))'"
    )
}

fn private_bytes(pid: i32) -> u64 {
    Process::new(pid).and_then(|process| process.status()).ok().and_then(|status| status.rssanon).unwrap_or(0)
        << 10
}

/// Gives the most private memory that the VMMs held between them while `work` ran.
fn peak_during(host: &Host, work: impl FnOnce() + Send) -> u64 {
    let is_over = AtomicBool::new(false);
    scope(|scope| {
        let peak = scope.spawn(|| {
            let samples = std::iter::repeat_with(|| {
                std::thread::sleep(Duration::from_millis(20));
                host.processes().into_iter().map(private_bytes).sum::<u64>()
            });
            samples.take_while(|_| !is_over.load(Ordering::Relaxed)).max().unwrap()
        });
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        is_over.store(true, Ordering::Relaxed);
        outcome.map(|()| peak.join().unwrap()).unwrap()
    })
}

fn share(tier: Tier, ram: u64, idle: usize, (growers, each): (u8, u64)) -> Host {
    let host = host_for_one(tier, ram);
    let fleet = Vec::from_iter((0..idle).map(|_| host.create()));
    fleet.iter().for_each(|sandbox| drop(sandbox.run("true")));
    assert!(fleet.iter().all(|sandbox| sandbox.get("")["pause_seq"] == 0), "{}", host.get("/v1/sandboxes"));

    let check = |sandbox: &Sandbox, seed| {
        let on_the_host = Command::new("sh").args(["-c", &fill(each, seed)]).output().unwrap();
        assert_eq!(sandbox.run(&fill(each, seed)), crate::fixture::stdout(on_the_host).trim());
    };
    let peak = peak_during(&host, || {
        scope(|scope| {
            fleet
                .iter()
                .zip(0..growers)
                .for_each(|(sandbox, seed)| _ = scope.spawn(move || check(sandbox, seed)))
        })
    });
    let evictions = host.log().matches("detail=\"to make room\"").count();
    println!("the VMMs held at most {} of {ram} MiB, with {evictions} evictions", peak / MIB);
    assert!(peak <= ram * MIB / 10 * 11 && evictions > 0);
    host
}

fn idle_guests_share_one_guests_ram_and_growers_take_turns(tier: Tier) {
    let host = share(tier, 512, 3, (3, 200));
    // With its VMM's overhead it passes the budget, which one guest alone may do.
    let alone = &host.sandboxes()[0];
    let available: u64 =
        alone.run("awk '/^MemAvailable/ { print int($2 / 1024) }' /proc/meminfo").parse().unwrap();
    println!("its guest has {available} MiB available");
    // Python itself takes some.
    alone.run(&fill(available - 16, 1));
}

fn twelve_guests_of_2_gib_run_in_2_gib_and_six_fill_600_mib(tier: Tier) {
    share(tier, 2048, 12, (6, 600));
}

fn freed_memory_goes_to_whoever_needs_it(tier: Tier) {
    let host = host_for_one(tier, 512);
    let server = host.create_with(json!({ "pinned": true }));
    server.run(&format!("{}; sleep 10000 &>/dev/null &", fill(340, 1)));
    assert!(server.get("")["charged_bytes"].as_u64() > Some(340 * MIB));
    let newcomer = host.create_with(json!({ "pinned": true }));
    newcomer.run(&fill(150, 2));
    until("it has been paused and has gone on", || {
        server.get("")["pause_seq"] == 1 && server.state() == "running"
    });
    assert!(private_bytes(server.pid()) < 150 * MIB);
    assert_eq!((server.run("pgrep -c sleep"), newcomer.state()), ("1".into(), "running".into()));
}

#[test]
fn guests_are_held_to_the_budget_while_there_is_no_daemon() {
    for how in [SIGKILL, SIGTERM] {
        let host = Host::probing(Tier::stand_in(), "admission.memory_budget = '256M'", "256M");
        let (both, pages) = ([(); 2].map(|()| host.create()), 4096..40_960);
        let (pids, probes) = (both.each_ref().map(Sandbox::pid), both.each_ref().map(Sandbox::probe));
        let children = || {
            Process::new(host.pid().cast_signed())
                .unwrap()
                .tasks()
                .unwrap()
                .flatten()
                .flat_map(|task| task.children())
                .flatten()
        };
        until("the daemon has a guard", || children().count() == 3);
        host.stop(how);
        let is_stopped = |pid: &i32| Process::new(*pid).unwrap().stat().unwrap().state == 'T';
        scope(|scope| {
            for mut probe in probes {
                let pages = pages.clone();
                scope.spawn(move || {
                    for start in pages.clone().step_by(256) {
                        std::thread::sleep(Duration::from_millis(10));
                        probe.write(start..start + 256, 3);
                    }
                    assert_eq!(probe.hash(pages.clone()), expected_hash(pages, |_| 3));
                });
            }
            until("both are stopped", || pids.iter().all(is_stopped));
            assert!(pids.map(private_bytes).iter().sum::<u64>() <= 256 * MIB / 10 * 11);
            host.configure("");
            host.start();
        });
    }
}

#[test]
fn the_default_budget_follows_a_cgroup_and_what_else_is_in_it() {
    let host = Host::stopped(Tier::stand_in(), "");
    let cgroup = host.path("cgroup");
    std::fs::create_dir(&cgroup).unwrap();
    let write = |name, text: String| std::fs::write(cgroup.join(name), text).unwrap();
    write("memory.max", (1000 * MIB).to_string());
    write("memory.current", (300 * MIB).to_string());
    write("memory.stat", format!("anon 1\nactive_file {0}\ninactive_file {0}\n", 100 * MIB));
    let (serve, mut inside) = (host.serve_command(), Command::new("unshare"));
    inside.args(["--mount", "sh", "-c", "mount --bind \"$0\" /sys/fs/cgroup && exec \"$@\""]).arg(&cgroup);
    inside.arg(serve.get_program()).args(serve.get_args());
    host.start_with(inside);
    let budget = || host.get("/v1/health")["memory"]["budget_bytes"].as_u64().unwrap();
    assert_eq!(budget(), 810 * MIB);

    let both = [(); 2].map(|()| host.create());
    both.iter().for_each(|sandbox| sandbox.probe().write(1024..16_000, 1));
    write("memory.current", (1200 * MIB).to_string());
    until("one has made way for the other program", || {
        both.iter().any(|sandbox| sandbox.get("")["why"] == "evicted")
    });
    assert!(budget() < 200 * MIB);
}
