//! Other versions of the VMM, and hosts that differ from the usual one.

use std::{fs, process::Command};

use nix::sys::signal::SIGTERM;
use serde_json::{Value, json};

use crate::{
    cape::pool::script,
    fixture::{Host, Mount, TORPOR, Tier, names, stdout, until},
};

tiers!(stand_in, real: [core_scheduling_is_as_it_is_set]);

/// A stand-in that the daemon takes for a real VMM.
fn on_version(version: &str) -> Host {
    let mut host = Host::stopped(Tier::stand_in(), "");
    fs::copy(TORPOR, host.path("stand-in")).unwrap();
    // A script is read with its VMM's rights, where a program is not.
    fs::create_dir(&host.state).unwrap();
    host.tier.vmm = host.path("vmm");
    install(&host, version);
    host.start();
    host
}

fn install(host: &Host, version: &str) {
    script(
        &host.tier.vmm,
        &format!("TORPOR_SIM_VERSION={version} exec {:?} sim \"$@\"", host.path("stand-in")),
    );
}

#[test]
fn a_snapshot_resumes_on_the_vmm_that_saved_it_for_as_long_as_it_is_needed() {
    let host = on_version("53.0.0");
    host.build_probe("64M");
    let (sandbox, pages) = (host.create(), 4096..4160);
    sandbox.probe().write(pages.clone(), 5);
    let hash = sandbox.probe().hash(pages.clone());
    sandbox.pause();

    install(&host, "54.0.0");
    host.crash_and_restart();
    let snapshot = sandbox.snapshot();
    sandbox.rollback(&snapshot);
    sandbox.resume();
    assert_eq!(sandbox.fork(1)[0].probe().hash(pages), hash);
    host.create();
    let listed = String::from_utf8(host.cli(&["ls"]).stderr).unwrap();
    assert!(
        listed.contains("cloud-hypervisor 53.0.0 is kept for") && listed.contains(&sandbox.id),
        "{listed}"
    );

    host.sandboxes().iter().for_each(|sandbox| sandbox.kill());
    stdout(host.cli(&["template", "rm", "default", &snapshot]));
    host.crash_and_restart();
    assert_eq!(host.get("/v1/health")["old_vmms"], json!([]));
    assert_eq!(names(&host.state.join("vmms")), ["cloud-hypervisor-54.0.0"]);
}

#[test]
fn a_state_directory_in_ram_is_named() {
    let mount = Mount::tmpfs("512M");
    let host = Host::on_disk(&mount, Tier::stand_in(), "");
    let report = host.cli(&[
        "doctor",
        "--config",
        "/dev/null",
        "--vmm",
        "sim",
        "--state-dir",
        host.state.to_str().unwrap(),
    ]);
    assert!(host.log().contains("on tmpfs") && String::from_utf8_lossy(&report.stdout).contains("on tmpfs"));
}

#[test]
fn a_vmm_that_may_lose_disk_writes_builds_only_bare_kernels() {
    let host = on_version("52.0.0");
    host.build_probe("64M");
    fs::create_dir_all(host.path("root/bin")).unwrap();
    fs::write(host.path("root/bin/sh"), "").unwrap();
    let recipe = json!({ "name": "rooted", "kernel": host.probe_kernel(), "root": host.path("root") });
    host.post("/v1/templates", recipe).refused(503, "vmm_unavailable", "needs v53 or later");
}

#[test]
fn a_restore_that_fails_on_a_lesser_cpu_names_the_feature() {
    let host = Host::plain();
    let sandbox = host.create();
    sandbox.pause();
    host.stop(SIGTERM);
    let path = sandbox.dir().join("record.json");
    let mut record: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    record["traits"]["cpu_features"] = "avx9000".into();
    record.as_object_mut().unwrap().remove("checksum");
    fs::write(path, record.to_string()).unwrap();
    host.start();
    host.inject("fail", "start.recorded");
    sandbox.post("/resume", json!({})).refused(409, "snapshot_incompatible", "avx9000");
    assert_eq!(sandbox.state(), "paused");
}

fn core_scheduling_is_as_it_is_set(tier: Tier) {
    for (setting, expected) in [("", "Vm"), ("confinement.core_scheduling = 'off'", "Off")] {
        let host = Host::probing(tier.clone(), setting, "64M");
        let config = host.create().pause_and_settle().manifest["vm"]["config"].take();
        assert_eq!(
            serde_json::from_str::<Value>(config.as_str().unwrap()).unwrap()["cpus"]["core_scheduling"],
            expected
        );
    }
}

#[test]
fn a_firewall_that_is_running_is_named_with_its_remedy() {
    let host = Host::plain();
    // These are firewall-cmd's statuses for running and not.
    for (status, is_named) in [(0, true), (252, false)] {
        script(&host.path("bin/firewall-cmd"), &format!("exit {status}"));
        let mut doctor =
            host.command(&["doctor", "--config", "/dev/null", "--vmm", "sim", "--state-dir", "state"]);
        let report = doctor.env("PATH", host.path("bin")).output().unwrap().stdout;
        assert_eq!(String::from_utf8_lossy(&report).contains("--add-interface=torpor-+"), is_named);
    }
}

tiers!(qemu: [qemu_is_found_where_rhel_keeps_it]);

/// Runs the command in a mount namespace of its own, after the script, which has the directory as `$0`.
fn after_mounting(script: &str, dir: &Mount, command: &Command) -> Command {
    let mut unshare = Command::new(which::which("unshare").unwrap());
    unshare.args(["--mount", "sh", "-ec", &format!(r#"{script}; exec "$@""#)]).arg(dir.path());
    unshare.arg(command.get_program()).args(command.get_args());
    for (name, value) in command.get_envs() {
        match value {
            Some(value) => unshare.env(name, value),
            None => unshare.env_remove(name),
        };
    }
    unshare
}

fn qemu_is_found_where_rhel_keeps_it(tier: Tier) {
    let libexec = Mount::tmpfs("64M");
    fs::copy(&tier.vmm, libexec.path().join("qemu-kvm")).unwrap();
    let host = Host::stopped(Tier { vmm: "qemu".into(), ..tier }, "qemu.accelerator = 'tcg'");
    let script = r#"mount --bind "$0" /usr/libexec; PATH=/nonesuch"#;
    host.start_with(after_mounting(script, &libexec, &host.serve_command()));
    let health = host.get("/v1/health");
    assert!(health["vmm"].as_str().is_some_and(|vmm| vmm.starts_with("qemu ")), "{health}");
}

#[test]
fn the_vmm_is_proved_again_when_kvm_comes_late() {
    let dev = Mount::tmpfs("1M");
    let host = Host::stopped(Tier::stand_in(), "");
    let script = r#"cp -a /dev/null /dev/zero /dev/urandom "$0"; mount --bind "$0" /dev"#;
    host.start_with(after_mounting(script, &dev, &host.serve_command()));
    let proofs = || {
        host.get("/v1/health");
        host.log().matches("serving with").count()
    };
    until("the log has the first proof", || proofs() == 1);
    fs::write(dev.path().join("kvm"), "").unwrap();
    fs::set_permissions(dev.path().join("kvm"), std::os::unix::fs::PermissionsExt::from_mode(0o666)).unwrap();
    until("the log has another", || proofs() == 2);
}

#[test]
fn the_vmm_is_proved_again_only_if_something_has_changed() {
    let host = Host::plain();
    let is_proved_at_start = || {
        host.steps();
        host.crash_and_restart();
        host.arrivals("capture.memory") > 0
    };
    assert!(!is_proved_at_start());
    host.configure("qemu.accelerator = 'tcg'");
    assert!(is_proved_at_start() && !is_proved_at_start());
    fs::write(host.state.join("scratch/proof.json"), "{").unwrap();
    assert!(is_proved_at_start());
    assert_eq!(host.create().run("echo works"), "works");
}
