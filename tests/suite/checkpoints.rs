//! Going back to the last pause, and a disk that forks and snapshots share.

use std::collections::BTreeMap;

use nix::sys::signal::{SIGKILL, SIGTERM};
use serde_json::json;

use crate::fixture::{Host, Sandbox, Tier, expected_hash, setting, signal, stdout, until};

tiers!([after_a_crash_the_user_picks_the_last_pause_or_the_latest_files]);

mod layered {
    use super::*;

    tiers!(stand_in, qemu, real: [a_copy_costs_what_has_changed_on_the_disk, files_follow_the_model]);
}

mod linux {
    use super::*;

    tiers!(qemu, real: [a_guest_that_will_not_flush_loses_no_write]);
}

const MIB: u64 = 1 << 20;

fn after_a_crash_the_user_picks_the_last_pause_or_the_latest_files(tier: Tier) {
    let host = Host::on(tier, "");
    let both = [(); 2].map(|()| host.create());
    for sandbox in &both {
        sandbox.run("echo paused >file");
        if host.tier.is_real {
            sandbox.run("echo held >/dev/shm/memory; sleep 9999 &>/dev/null &");
        }
        sandbox.pause();
        sandbox.run("echo later >file; sync");
        // This is no pause, and it has the stand-in write its disk.
        sandbox.snapshot();
    }
    let [back, on] = &both;
    back.kill_vmm();
    let pid = on.pid();
    host.stop(SIGTERM);
    signal(pid, SIGKILL);
    host.start();
    on.becomes("failed");

    on.reboot();
    assert_eq!(on.run("cat file"), "later");
    for _ in ["after the crash", "while it runs"] {
        stdout(host.cli(&["rollback", &back.id]));
        assert_eq!(
            (back.state(), back.run("cat file; echo again >file")),
            ("running".into(), "paused".into())
        );
        assert!(!host.tier.is_real || back.run("cat /dev/shm/memory; pgrep -cx sleep") == "held\n1");
    }
    both.iter().for_each(|sandbox| drop(sandbox.pause_and_settle()));
    assert_eq!(back.post("/rollback", json!({})).expect(200)["state"], "paused");
    assert_eq!((back.run("cat file"), host.fsck(&[])), ("again".into(), (0, vec![])));
}

#[test]
fn a_power_cut_in_a_commit_leaves_the_new_checkpoint_or_the_old() {
    let host = Host::plain();
    for is_torn in [false, true] {
        let (sandbox, pages) = (host.create(), 4096..4160);
        sandbox.probe().write(pages.clone(), 1);
        let before = sandbox.pause_and_settle().pages();
        sandbox.probe().write(pages.clone(), 2);
        host.inject("crash", "commit.written");
        crate::fixture::request(&host.socket, "POST", &sandbox.route("/pause"), "").unwrap_err();
        host.stop(SIGKILL);
        host.processes().into_iter().for_each(|pid| signal(pid, SIGKILL));
        until("the VMM is gone", || host.processes().is_empty());
        let files = std::fs::read_dir(sandbox.stored().dir).unwrap().map(|found| found.unwrap().path());
        let new =
            files.filter(|path| path.extension().is_some_and(|end| end == "pages") && !before.contains(path));
        new.filter(|_| is_torn).for_each(|layer| crate::fsck::rot(&layer, 8192, &[0; 4096]));
        assert!(host.fsck(&["--remove-orphans"]).1.iter().all(|found| found.starts_with("removed")));
        host.start();
        sandbox.becomes(if is_torn { "failed" } else { "paused" });
        sandbox.post("/rollback", json!({})).expect(200);
        assert_eq!(
            sandbox.probe().hash(pages.clone()),
            expected_hash(pages, |_| if is_torn { 1 } else { 2 })
        );
        sandbox.kill();
    }
}

/// The space that the layers of disks take, with the live disks.
fn disk_space(host: &Host) -> u64 {
    let script = r#"find "$0" -name '*.disk' -o -name disk.qcow2 | xargs du -cB1 | tail -1 | cut -f1"#;
    let du = std::process::Command::new("sh").args(["-c", script]).arg(&host.state).output().unwrap();
    stdout(du).trim().parse().unwrap()
}

fn a_copy_costs_what_has_changed_on_the_disk(tier: Tier) {
    let host = Host::on(tier, "");
    let parent = host.create();
    let digest = parent
        .run("head -c 1M /dev/urandom >seed; for n in $(seq 48); do cat seed; done >big; sync; md5sum big");
    if !host.tier.is_real {
        parent.pause();
        parent.resume();
    }
    let before = disk_space(&host);
    let mut family = parent.fork(2);
    let pid = parent.pid();
    parent.run("seq 1000 >small");
    family.push(host.create_with(json!({ "template": parent.snapshot() })));
    assert_eq!(parent.pid(), pid, "a small change is copied while the guest keeps its VMM");
    family.extend(family[0].fork(1));
    family.push(parent);
    family.iter().for_each(|member| drop(member.pause_and_settle()));
    let added = disk_space(&host).saturating_sub(before);
    assert!(before > 48 * MIB && added < 3 * MIB, "{added} on top of {before}");
    for member in &family {
        assert_eq!(member.run(&format!("{} md5sum big", uncache(&host))), digest);
        member.kill();
    }
}

fn uncache(host: &Host) -> &'static str {
    if host.tier.is_real { "sync; echo 3 >/proc/sys/vm/drop_caches;" } else { "" }
}

/// Each file's length and the line that it repeats.
type Model = BTreeMap<u8, (u32, u64)>;

#[track_caller]
fn check(sandbox: &Sandbox, model: &Model, when: &str) {
    let compare = |(name, (length, line)): (&u8, &(u32, u64))| {
        format!("yes {line} | head -c {length} | cmp - f{name} &&")
    };
    let script = format!(
        "{} {} ls | grep -c '^f[0-9]' || :",
        uncache(sandbox.host),
        String::from_iter(model.iter().map(compare))
    );
    assert_eq!(sandbox.run(&script), model.len().to_string(), "{when}");
}

/// Enough captures for layers to be merged in the background, and for a running guest to reach the limit on them.
/// `TORPOR_MODEL_STEPS` and `TORPOR_MODEL_SEED` make longer and other runs.
fn files_follow_the_model(tier: Tier) {
    let host = Host::on(tier, "");
    let (seed, steps) = (
        setting("TORPOR_MODEL_SEED", 1),
        setting("TORPOR_MODEL_STEPS", if host.tier.is_real { 24 } else { 90 }),
    );
    let (mut random, mut sandbox) = (fastrand::Rng::with_seed(seed), host.create());
    let (mut model, mut at_pause) = (Model::new(), Model::new());
    for step in 0..steps {
        let (name, length) = (random.u8(..6), 1 << random.u32(4..21));
        if random.u8(..4) == 0 {
            sandbox.run(&format!("rm -f f{name}"));
            model.remove(&name);
        } else {
            sandbox.run(&format!("yes {step} | head -c {length} >f{name}"));
            model.insert(name, (length, step));
        }
        match if step < 10 { 0 } else { random.u8(..8) } {
            0 => drop(host.send("DELETE", &format!("/v1/templates/{}", sandbox.snapshot()), "").expect(204)),
            1 => {
                let fork = sandbox.fork(1).remove(0);
                std::mem::replace(&mut sandbox, fork).kill();
                at_pause.clone_from(&model);
            }
            2 => {
                sandbox.post("/rollback", json!({})).expect(200);
                model.clone_from(&at_pause);
            }
            kind => {
                if kind < 6 {
                    drop(sandbox.pause())
                } else {
                    drop(sandbox.pause_and_settle())
                }
                at_pause.clone_from(&model);
            }
        }
        if step % 6 == 5 {
            check(&sandbox, &model, &format!("at step {step} of seed {seed}"));
        }
    }
    assert!(sandbox.pause_and_settle().disks().len() <= 7);
    assert_eq!(host.fsck(&[]), (0, vec![]));
    if host.tier.is_real {
        stdout(std::process::Command::new("e2fsck").arg("-fn").arg(sandbox.flat_disk()).output().unwrap());
    }
}

/// Direct writes are acknowledged with no flush, so Cloud Hypervisor has their places only in its own memory.
#[test]
fn a_merge_under_a_running_guest_leaves_it_the_layers_that_it_reads() {
    let host = Host::plain();
    let sandbox = host.create();
    host.steps();
    let order = host.inject("hold", "compact.written");
    let write_and_pause = |step: &usize| {
        sandbox.run(&format!("echo {step} >{step}"));
        sandbox.pause();
        until("it is settled, or merging", || {
            host.arrivals("compact.written") > 0 || sandbox.get("/snapshot-sizes")["is_compacting"] == false
        });
        host.arrivals("compact.written") > 0
    };
    assert!((0..8).find(write_and_pause).is_some());
    let layers = sandbox.stored().disks();
    sandbox.resume();
    std::fs::remove_file(order).unwrap();
    sandbox.settle();
    assert!(sandbox.stored().disks().len() < layers.len() && layers.iter().all(|layer| layer.exists()));
    sandbox.pause_and_settle();
    assert!(!layers.iter().all(|layer| layer.exists()));
}

fn a_guest_that_will_not_flush_loses_no_write(tier: Tier) {
    let host = Host::on(tier, "");
    let sandbox = host.create();
    let write =
        "head -c 2M /dev/urandom >/dev/shm/data; dd if=/dev/shm/data of=/file bs=1M oflag=direct 2>/dev/null";
    let compare = "dd if=/file bs=1M iflag=direct 2>/dev/null | cmp - /dev/shm/data";
    for saves in ["pause", "fork"] {
        sandbox.run(&format!("rm -f /file; {write}"));
        let order = host.inject("fail", "flush.asked");
        let copy = if saves == "fork" {
            sandbox.fork(1).remove(0)
        } else {
            sandbox.pause();
            sandbox.clone()
        };
        assert!(!order.exists());
        copy.run(compare);
        sandbox.run(compare);
    }
    // Cloud Hypervisor has to close such a guest's VM before the pause is complete.
    for verb in ["fail", "crash"].into_iter().filter(|_| !host.tier.is_qemu) {
        sandbox.run(&format!("rm -f /file; {write}"));
        let orders = [host.inject("fail", "flush.asked"), host.inject(verb, "capture.closed")];
        if crate::fixture::request(&host.socket, "POST", &sandbox.route("/pause"), "").is_err() {
            host.crash_and_restart();
        }
        assert!(orders.iter().all(|order| !order.exists()));
        sandbox.becomes("running");
        sandbox.run(compare);
    }

    host.inject("fail", "flush.asked");
    sandbox.pause();
    sandbox.resume();
    sandbox.kill_vmm();
    sandbox.post("/reboot", json!({})).refused(409, "conflict", "torpor rollback");
    sandbox.post("/rollback", json!({})).expect(200);
    sandbox.run(compare);
}
