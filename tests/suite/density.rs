//! What sandboxes write and hold.

use std::{
    fs::File,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use serde_json::json;

use crate::{
    episode,
    fixture::{Host, Sandbox, Tier, expected_hash, setting},
};

tiers!(stand_in, qemu, real: [
    only_pages_that_differ_from_what_is_stored_are_written,
    no_step_makes_a_sandbox_stop_sharing_a_large_base,
    a_running_sandbox_shares_one_base_with_its_snapshots_and_forks,
]);

mod linux {
    use super::*;

    tiers!(qemu, real: [an_episode_and_its_copies_stay_small, a_guest_that_writes_to_its_mapped_root_harms_only_itself]);
}

const MIB: u64 = 1 << 20;

fn total(host: &Host) -> u64 {
    host.get("/v1/usage")["total_bytes"].as_u64().unwrap()
}

fn step(sandbox: &Sandbox, pages: std::ops::Range<u64>, seed: u64) -> u64 {
    sandbox.probe().write(pages, seed);
    sandbox.pause_and_settle();
    sandbox.size("written_bytes")
}

fn only_pages_that_differ_from_what_is_stored_are_written(tier: Tier) {
    for config in ["", "snapshots.merge_threshold = 0"] {
        let host = Host::probing(tier.clone(), config, "64M");
        let (sandbox, pages) = (host.create(), 4096..6144);
        assert!(step(&sandbox, pages.clone(), 0) < MIB, "zeros over zeros");
        assert!(step(&sandbox, pages.clone(), 1) >= 8 * MIB);
        assert!(step(&sandbox, pages.clone(), 1) < MIB, "the same again");
        let fork = sandbox.fork(1).remove(0);
        assert!(step(&fork, pages.clone(), 1) < MIB, "the same as its parent has");
        assert!(step(&fork, pages.clone(), 0) < MIB, "zeros over data");
        assert_eq!(fork.probe().hash(pages.clone()), expected_hash(pages.clone(), |_| 0));
        assert_eq!(sandbox.probe().hash(pages.clone()), expected_hash(pages.clone(), |_| 1));
        fork.kill();
        step(&sandbox, pages, 0);
        assert!(sandbox.size("exclusive_bytes") < 4 * MIB, "what was freed is held no more");
    }
}

fn no_step_makes_a_sandbox_stop_sharing_a_large_base(tier: Tier) {
    let host = Host::probing(tier, "snapshots.merge_threshold = '4M'", "128M");
    let origin = host.create();
    origin.probe().write(4096..4096 + 96 * 256, 1);
    let sandbox = host.create_with(json!({ "template": origin.snapshot() }));
    for changed in [3, 5, 16, 40, 60, 70, 96] {
        step(&sandbox, 4096..4096 + changed * 256, 2);
        let held = sandbox.size("exclusive_bytes");
        assert!(
            (changed * MIB..changed * MIB * 3 / 2 + MIB).contains(&held),
            "{held} bytes for {changed} MiB"
        );
    }
    assert_eq!(sandbox.stored().base().metadata().unwrap().nlink(), 1, "in the end it has its own");
}

fn a_running_sandbox_shares_one_base_with_its_snapshots_and_forks(tier: Tier) {
    let host = Host::probing(tier, "snapshots.merge_threshold = '4M'", "64M");
    let (sandbox, pages, before) = (host.create(), 4096..12_288, total(&host));
    sandbox.probe().write(pages.clone(), 1);
    let snapshots = [sandbox.snapshot(), sandbox.snapshot()];
    let mut all = sandbox.fork(2);
    // It now runs on a base that is not its last capture's.
    sandbox.probe().write(4096..4100, 2);
    host.crash_and_restart();
    all.push(host.create_with(json!({ "template": snapshots[1] })));
    all.iter().chain([&sandbox]).for_each(|sandbox| drop(sandbox.pause_and_settle()));
    assert!(total(&host) - before < 40 * MIB, "{}", host.get("/v1/usage"));
    all.iter()
        .for_each(|copy| assert_eq!(copy.probe().hash(pages.clone()), expected_hash(pages.clone(), |_| 1)));
    assert_eq!(
        sandbox.probe().hash(pages.clone()),
        expected_hash(pages, |page| if page < 4100 { 2 } else { 1 })
    );
}

/// `TORPOR_AGING_STEPS` makes it longer.
#[test]
fn cost_stays_flat_however_many_steps_there_are() {
    let host = Host::probing(Tier::stand_in(), "", "64M");
    let (sandbox, mut random) = (host.create(), fastrand::Rng::with_seed(1));
    let (steps, mut seeds, mut written) = (setting("TORPOR_AGING_STEPS", 200), vec![0; 2048], 0);
    for seed in 1..=steps {
        let first = random.u64(..2048 - 64);
        written += step(&sandbox, 4096 + first..4096 + first + 64, seed);
        seeds[usize::try_from(first).unwrap()..][..64].fill(seed);
        assert!(
            sandbox.size("exclusive_bytes") < 11 * MIB && sandbox.stored().pages().len() <= 32,
            "at step {seed}"
        );
    }
    assert!(written < steps * 3 * 64 * 4096, "{written}");
    assert_eq!(
        sandbox.probe().hash(4096..6144),
        expected_hash(4096..6144, |page| seeds[usize::try_from(page - 4096).unwrap()])
    );
}

/// Bytes of a file that are in the page cache.
fn cached(path: &Path) -> u64 {
    // SAFETY: the mapping is never read.
    let map = unsafe { memmap2::Mmap::map(&File::open(path).unwrap()) }.unwrap();
    let mut pages = vec![0; map.len().div_ceil(4096)];
    // SAFETY: there is a byte for each page of the mapping.
    assert_eq!(unsafe { libc::mincore(map.as_ptr().cast_mut().cast(), map.len(), pages.as_mut_ptr()) }, 0);
    pages.iter().map(|page| u64::from(page & 1) * 4096).sum()
}

fn shared_files(sandbox: &Sandbox) -> [PathBuf; 2] {
    [sandbox.stored().root(), sandbox.stored().base()]
}

fn print_host_ram(sandbox: &Sandbox) {
    sandbox.run("true");
    let vmm = procfs::process::Process::new(sandbox.get("")["vmm_pid"].as_i64().unwrap().try_into().unwrap());
    let status = vmm.unwrap().status().unwrap();
    let figures = [
        (status.rssanon.unwrap() + status.vmpte.unwrap()) * 1024,
        sandbox.stored().pages().iter().chain(&sandbox.stored().disks()[1..]).map(|path| cached(path)).sum(),
        shared_files(sandbox).iter().map(|path| cached(path)).sum(),
    ];
    let figures = figures.map(|bytes| bytes as f64 / MIB as f64);
    eprintln!(
        "MiB of host RAM in its VMM, in the cache of its own files and in that of shared ones: {figures:.1?}"
    );
}

fn an_episode_and_its_copies_stay_small(tier: Tier) {
    let host = Host::with_memory(tier, "512M");
    let template = host.get("/v1/templates/default");
    assert_eq!([&template["root_by_dax"], &template["zeroes_freed_memory"]], [true, true]);
    let sandbox = host.create();
    for path in shared_files(&sandbox) {
        posix_fadvise(File::open(path).unwrap(), 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED).unwrap();
    }
    let mut written = episode::run(&sandbox);
    let (held, before) = (sandbox.size("exclusive_bytes"), total(&host));
    let snapshot = sandbox.snapshot();
    let added = total(&host) - before;
    let forks = sandbox.fork(8);
    forks.iter().for_each(|fork| drop(fork.pause_and_settle()));
    let each = (total(&host) - before - added) / 8;
    forks.iter().for_each(Sandbox::kill);
    host.send("DELETE", &format!("/v1/templates/{snapshot}"), "").expect(204);

    print_host_ram(&sandbox);
    sandbox.pause_and_settle();

    host.configure("snapshots.pack_after = '1ms'");
    host.crash_and_restart();
    host.has_packed(&sandbox, 1);
    let packed = sandbox.size("exclusive_bytes");
    written += sandbox.stored().pages().iter().map(|layer| layer.metadata().unwrap().len()).sum::<u64>();
    let figures = [written, held, packed, added, each].map(|bytes| bytes as f64 / MIB as f64);
    eprintln!("MiB written, held, held once packed, added by a snapshot and by each fork: {figures:.1?}");
    assert!(figures.iter().zip([70.0, 35.0, 12.0, 35.0, 8.0]).all(|(figure, most)| *figure <= most));
    assert_eq!(sandbox.run("curl -s 127.0.0.1:8000/json/tool.py | tail -1"), "ANSWER = 42");
}

fn a_guest_that_writes_to_its_mapped_root_harms_only_itself(tier: Tier) {
    let host = Host::on(tier, "");
    let ([hostile, other], read) = ([(); 2].map(|()| host.create()), "head -c 16M /dev/pmem0 | md5sum");
    let before = other.run(read);
    let scrawl = "blockdev --setrw /dev/pmem0; dd if=/dev/zero of=/dev/pmem0 bs=1M count=16 oflag=direct";
    hostile.post("/exec", json!({ "command": scrawl, "timeout_s": 60 }));
    hostile.post("/pause", json!({}));
    assert_eq!(
        [other.run(&format!("echo 3 >/proc/sys/vm/drop_caches; {read}")), host.create().run(read)],
        [before.clone(), before]
    );
}
