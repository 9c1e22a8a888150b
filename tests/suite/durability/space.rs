//! Space that must be given back, or never taken.

use std::{fs, io::Write, os::unix::fs::MetadataExt, path::Path, process::Command};

use nix::sys::signal::SIGTERM;
use serde_json::json;

use crate::fixture::{Host, Tier, stdout, until};

tiers!(qemu, real: [what_is_deleted_is_given_back_and_is_in_no_copy, a_plain_copy_of_the_store_is_made_sparse_again]);

fn allocated(path: &Path) -> u64 {
    fs::metadata(path).unwrap().blocks() * 512
}

fn what_is_deleted_is_given_back_and_is_in_no_copy(tier: Tier) {
    let host = Host::on(tier, "");
    let sandbox = host.create();
    let held = || {
        sandbox.pause_and_settle();
        sandbox.size("disk_bytes")
    };
    let before = held();
    for _ in 0..2 {
        sandbox.run("yes | dd of=/big bs=1M iflag=fullblock count=200 && sync && rm /big");
        sandbox.pause();
    }
    let after = held();
    eprintln!("it held {before} bytes before, and {after} after");
    assert!(after < before + (20 << 20));

    // Here the file is in a layer already, beside one that stays.
    let on_disk = || sandbox.pause_and_settle().disks().iter().map(|layer| allocated(layer)).sum::<u64>();
    sandbox.run("yes | dd of=/big bs=1M iflag=fullblock count=60 && yes | head -c 8M >/kept");
    assert!(on_disk() > 68 << 20);
    sandbox.run("rm /big");
    assert!(on_disk() < 11 << 20, "{}", on_disk());
    sandbox.run("echo 3 >/proc/sys/vm/drop_caches; yes | head -c 8M | cmp - /kept");

    // The command's own text stays in the guest's RAM, so it must not hold the secret.
    sandbox.run("for n in $(seq 9); do printf 'se%s\\n' cret-7f3a >/s$n; done; sync; rm /s?");
    let fork = sandbox.fork(1).remove(0);
    for copy in [&fork, &sandbox] {
        let packed =
            Command::new("tar").arg("-Scf-").args(copy.pause_and_settle().disks()).output().unwrap().stdout;
        assert!(!packed.is_empty() && memchr::memmem::find(&packed, b"secret-7f3a").is_none());
    }
}

fn a_plain_copy_of_the_store_is_made_sparse_again(tier: Tier) {
    let host = Host::on(tier, "");
    host.stop(SIGTERM);
    let script = r#"cd "$0" && tar -cf - templates | { mkdir ../copy && tar -C ../copy -xf -; } &&
        rm -r templates && mv ../copy/templates ."#;
    stdout(Command::new("sh").args(["-c", script]).arg(&host.state).output().unwrap());
    host.start();
    let sandbox = host.create();
    let held: u64 = sandbox.stored().disks().iter().map(|layer| allocated(layer)).sum();
    assert!(held < 1 << 20, "{held}");
    assert_eq!((sandbox.run("echo alive"), host.fsck(&[])), ("alive".into(), (0, vec![])));
}

#[test]
fn a_vmm_that_logs_without_end_takes_no_space_and_its_last_words_are_the_reason() {
    let host = Host::plain();
    let sandbox = host.create();
    host.crash_and_restart();
    let mut stderr = fs::File::options().append(true).open(format!("/proc/{}/fd/2", sandbox.pid())).unwrap();
    stderr.write_all(("chatter\n".repeat(1 << 17) + "the real reason\n").as_bytes()).unwrap();
    until("it has been read", || sandbox.get("/logs")["vmm"].as_str().unwrap().contains("the real reason"));
    let run = fs::read_dir(sandbox.dir().join("vm/run")).unwrap();
    assert!(run.map(|found| allocated(&found.unwrap().path())).sum::<u64>() < 128 << 10);
    sandbox.kill_vmm();
    sandbox.post("/resume", json!({})).refused(409, "sandbox_failed", "the real reason");
}
