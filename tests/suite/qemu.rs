//! What is particular to QEMU: its accelerator, its pinned hardware, and what it does without.

use std::{fs, os::unix::process::CommandExt, process::Command};

use nix::sys::signal::SIGTERM;
use serde_json::{Value, json};

use crate::fixture::{Host, TORPOR, Tier, names, refused, stdout, torpor};

tiers!(qemu: [
    emulation_and_its_cost_are_said,
    a_daemon_does_not_emulate_unasked,
    the_hardware_is_pinned_and_runs_todays_wheels,
    no_ram_is_set_aside_for_bounce_buffers,
    another_vmms_snapshot_is_refused_by_name,
    a_sandbox_needs_no_root_and_no_device,
    the_demo_counts_in_ram_on_real_guests,
    a_kernel_that_qemu_refuses_says_why,
]);

const EMULATED: &str = "qemu.accelerator = 'tcg'";

fn emulation_and_its_cost_are_said(tier: Tier) {
    let host = Host::stopped(tier, EMULATED);
    host.start();
    let health = host.get("/v1/health");
    assert_eq!((&health["accelerator"], &health["snapshot_method"]), (&json!("tcg"), &json!("diff")));
    assert!(health["vmm"].as_str().is_some_and(|vmm| vmm.starts_with("qemu ") && vmm.ends_with(" (tcg)")));
    let vmm = host.tier.vmm.to_str().unwrap();
    let doctor = stdout(host.cli(&["doctor", "--config", "torpor.toml", "--state-dir", ".", "--vmm", vmm]));
    let row = doctor.lines().find(|row| row.starts_with("accelerator")).unwrap();
    for said in [health["warning"].as_str().unwrap(), row, &host.log()] {
        assert!(said.contains("times slower") && said.contains("security boundary"), "{said}");
    }
}

fn a_daemon_does_not_emulate_unasked(tier: Tier) {
    let host = Host::stopped(tier, "");
    let mut serve = torpor();
    serve
        .args(["serve", "--config", "/dev/null", "--state-dir"])
        .arg(&host.state)
        .arg("--socket")
        .arg(&host.socket);
    serve.env("CLOUD_HYPERVISOR", host.path("nonesuch"));
    host.start_with(serve);
    let health = host.get("/v1/health");
    assert_eq!(
        json!([health["status"], health["vmm"], health["accelerator"]]),
        json!(["degraded", null, null])
    );
    assert!(health["warning"].as_str().unwrap().contains("--vmm qemu"), "{health}");
}

fn the_hardware_is_pinned_and_runs_todays_wheels(tier: Tier) {
    let host = Host::on(tier, "");
    let sandbox = host.create();
    let levels = sandbox.run("/lib64/ld-linux-x86-64.so.2 --help");
    assert!(levels.contains("x86-64-v2 (supported"), "{levels}");
    let path = sandbox.pause_and_settle().dir.join("manifest.json");
    let text = fs::read_to_string(&path).unwrap();
    let hardware = &serde_json::from_str::<Value>(&text).unwrap()["vm"]["vmm"]["hardware"];
    let [machine, cpu] = ["machine", "cpu"].map(|key| hardware[key].as_str().unwrap());
    assert!(
        machine.starts_with("pc-i440fx-") && cpu.starts_with("base,vendor=") && cpu.contains("+sse4.2"),
        "{text}"
    );

    fs::write(&path, text.replace(machine, "pc-i440fx-2.12")).unwrap();
    sandbox.post("/resume", json!({})).refused(500, "snapshot_damaged", "manifest.json");
    fs::write(&path, &text).unwrap();
    sandbox.resume();
    let words = procfs::process::Process::new(sandbox.pid()).unwrap().cmdline().unwrap();
    assert!(words.iter().any(|word| word == cpu) && words.iter().any(|word| word.starts_with(machine)));
}

fn no_ram_is_set_aside_for_bounce_buffers(tier: Tier) {
    let host = Host::on(tier, "");
    let log = host.create().run("dmesg");
    assert!(log.contains("Kernel command line") && !log.contains("software IO TLB: mapped"), "{log}");
}

fn another_vmms_snapshot_is_refused_by_name(qemu: Tier) {
    let mut host = Host::probing(qemu.clone(), "", "32M");
    let name = host.get("/v1/health")["vmm"].as_str().unwrap().to_owned();
    let mut paused: Vec<Value> = Vec::new();
    for next in [Tier::stand_in(), qemu] {
        paused.push(host.create().pause());
        host.stop(SIGTERM);
        host.tier = next;
        host.start();
        let sandbox = host.sandbox(paused.last().unwrap());
        for words in [&name, "stand-in"] {
            sandbox.post("/resume", json!({})).refused(409, "snapshot_incompatible", words);
            host.post("/v1/sandboxes", json!({})).refused(409, "snapshot_incompatible", words);
        }
        host.build_probe("32M");
    }
    host.sandbox(&paused[0]).resume();
}

fn a_sandbox_needs_no_root_and_no_device(tier: Tier) {
    const NOBODY: u32 = 65534;
    let host = Host::on(tier, "");
    if nix::unistd::geteuid().is_root() {
        host.stop(SIGTERM);
        // The templates are links to those that other tests use, and the program may be in root's home.
        let script =
            format!("cp -a state own && rm -r state && mv own state && cp \"$0\" . && chown -R {NOBODY} .");
        stdout(
            Command::new("sh").args(["-ec", &script, TORPOR]).current_dir(host.path("")).output().unwrap(),
        );
        let mut serve = Command::new(host.path("torpor"));
        serve.args(host.serve_command().get_args()).uid(NOBODY).gid(NOBODY);
        host.start_with(serve);
    }
    let sandbox = host.create();
    sandbox.run("echo kept >/dev/shm/mark");
    sandbox.pause();
    assert_eq!(sandbox.fork(1)[0].run("cat /dev/shm/mark"), "kept");
    assert!(sandbox.get("/snapshot-sizes")["written_bytes"].as_u64().unwrap() < 32 << 20);
    sandbox.resume();
    let dir = std::path::PathBuf::from(format!("/proc/{}/fd", sandbox.pid()));
    let open: Vec<_> = names(&dir).iter().filter_map(|fd| fs::read_link(dir.join(fd)).ok()).collect();
    assert!(open.len() > 3 && !open.iter().any(|file| file.to_string_lossy().contains("vhost")), "{open:?}");
}

fn the_demo_counts_in_ram_on_real_guests(tier: Tier) {
    let (dir, [kernel, root]) = (tempfile::tempdir().unwrap(), Tier::linux());
    let mut demo = torpor();
    demo.args(["demo", "--json", "--kernel", &kernel, "--root", &root, "--vmm"]).arg(&tier.vmm);
    let demo = demo.env("TMPDIR", dir.path()).output().unwrap();
    refused(&demo, 0, "counted to 5 in a process's RAM");
    let findings: Value = serde_json::from_str(&stdout(demo)).unwrap();
    assert!(findings["accelerator"].is_string() && findings["stand_in"] == false, "{findings}");
    assert_eq!(json!([findings["forks"][0]["count"], findings["forks"][1]["count"]]), json!([6, 6]));
    assert_eq!(names(dir.path()), [""; 0]);
}

fn a_kernel_that_qemu_refuses_says_why(tier: Tier) {
    let host = Host::stopped(tier, "");
    host.start();
    fs::write(host.path("notes"), "this is no kernel").unwrap();
    refused(&host.cli(&["template", "build", "--kernel", "notes"]), 1, "kernel");
    assert!(host.log().contains("the VMM exited with status 1"), "{}", host.log());
}
