//! `torpor vmm ls` and `/v1/vmms`.

use std::{
    os::unix::{net::UnixListener, process::CommandExt},
    process::{Command, Stdio},
};

use nix::sys::signal::{SIGCONT, SIGKILL, SIGSTOP};
use serde_json::json;

use super::{
    Helper, alone, bare, pick,
    shim::{self, Shim},
};
use crate::{
    fixture::{Host, Tier, eventually, signal, stdout, until},
    vmm::{Vmm, disks},
};

tiers!(stand_in, stand_in_cube, real, real_cube: [a_vmm_started_by_hand_is_described_and_measured]);

fn a_vmm_started_by_hand_is_described_and_measured(tier: Tier) {
    if !alone() {
        return;
    }
    let host = Host::stopped(tier.clone(), "");
    let empty = Vmm::start(&host, "path=empty.sock");
    let vmm = Vmm::booted(&host, "a b.sock", json!({ "disks": disks(&host, "disk") }));
    let [first, second] = &host.vmms()[..] else { panic!("{:?}", host.vmms()) };
    let kind = if tier.is_cube { "cube-hypervisor" } else { "cloud-hypervisor" };
    let keys = "pid kind stand_in sandbox_id api_socket state error";
    assert_eq!(
        pick(first, keys),
        json!([empty.pid(), kind, !tier.is_real, null, empty.socket, "empty", null])
    );
    assert_eq!(
        pick(second, keys),
        json!([vmm.pid(), kind, !tier.is_real, null, vmm.socket, "running", null])
    );
    assert_eq!(second["version"], vmm.get("vmm.ping").expect(200)["version"]);
    assert_eq!(pick(first, "vcpu_seconds devices"), json!([0.0, null]));
    assert_eq!(second["devices"]["data"]["write_ops"], 0);

    vmm.put("vm.pause", json!(null), 204, "");
    let paused = &host.vmms()[1];
    let figure = |key: &str| paused[key].as_f64().unwrap();
    assert_eq!((&paused["state"], &vmm.info()["state"]), (&json!("paused"), &json!("Paused")));
    assert!(0.0 < figure("vcpu_seconds") && figure("vcpu_seconds") < figure("cpu_seconds"), "{paused}");
    assert!((figure("vcpu_seconds") + figure("other_cpu_seconds") - figure("cpu_seconds")).abs() < 1e-6);
    let status = procfs::process::Process::new(vmm.pid()).unwrap().status().unwrap();
    for (key, kib) in [("rss_bytes", status.vmrss), ("private_bytes", status.rssanon)] {
        assert!((figure(key) / 1024.0 - kib.unwrap() as f64).abs() < 1024.0, "{key}: {paused} {status:?}");
    }
    // Before Linux 6.2 that count of resident pages may be megabytes behind, and only a walk is exact.
    let walked = procfs::process::Process::new(vmm.pid()).unwrap().smaps_rollup().unwrap();
    let resident = walked.memory_map_rollup.0[0].extension.map["Rss"] as f64;
    assert!(0.0 < figure("pss_bytes") && figure("pss_bytes") < resident, "{paused}");
    assert!(figure("minor_faults") > 0.0 && figure("memory_age_s") >= 0.0);
}

#[test]
fn cubes_shim_is_found_in_its_mount_namespace_and_is_only_read() {
    if !alone() {
        return;
    }
    let host = Host::stopped(Tier::stand_in_cube(), "");
    let vmm = Vmm::booted(&host, "api.sock", json!({}));
    let shim = Shim::before(&vmm);
    let idle = |name: &str, last: &str| {
        let mut command = Command::new("bash");
        command.arg0(name).args(["-c", "read", "-id", "ffff", last]).stdin(Stdio::piped());
        Helper::spawn(&mut command)
    };
    let _others = [
        idle("containerd-shim-runc-v2", "-debug"),
        idle("containerd-shim-cube-rs", "start"),
        idle("containerd-shim-cube-rs", "delete"),
        idle("cloud-hypervisor-provider", "-debug"),
    ];

    let [_, found] = &host.vmms()[..] else { panic!("{:?}", host.vmms()) };
    let socket = format!("/proc/{}/root/run/vc/vm/{}/chapi", shim.process.pid(), shim::ID);
    assert_eq!(
        pick(found, "kind version sandbox_id api_socket state"),
        json!(["cube-shim", "28.0.0", shim::ID, socket, "running"])
    );
    let routes = ["vmm.ping", "vm.pause2snapshot", "vm.info", "vm.counters"];
    assert_eq!(shim.requests(), routes.map(|route| format!("GET /api/v1/{route}")));
}

#[test]
fn a_hung_vmm_is_listed_and_a_dead_one_is_not() {
    if !alone() {
        return;
    }
    let host = Host::plain();
    let (sandbox, hung, dead) = (host.create(), Vmm::start(&host, "hung"), Vmm::start(&host, "dead"));
    let states = || {
        let vmms = host.get("/v1/vmms");
        json!(Vec::from_iter(vmms.as_array().unwrap().iter().map(|vmm| pick(vmm, "sandbox_id state"))))
    };
    assert_eq!(states(), json!([[sandbox.id, "running"], [null, "empty"], [null, "empty"]]));
    signal(hung.pid(), SIGSTOP);
    signal(dead.pid(), SIGKILL);
    until("the zombie is gone", || states() == json!([[sandbox.id, "running"], [null, "unresponsive"]]));
    let table = host.cli(&["vmm", "ls"]);
    assert!(String::from_utf8_lossy(&table.stderr).contains("did not answer"));
    assert_eq!(stdout(table).matches("stand-in").count(), 2);
    signal(hung.pid(), SIGCONT);
    until("it answers", || states()[1][1] == "empty");
}

#[test]
fn nothing_is_sent_to_a_socket_that_the_process_only_names() {
    if !alone() {
        return;
    }
    let host = bare();
    let other = UnixListener::bind(host.path("other.sock")).unwrap();
    let mut command = Command::new("bash");
    command.arg0("cloud-hypervisor-static").args(["-c", "read", "--api-socket=other.sock"]);
    let _pretender = Helper::spawn(command.current_dir(host.path("")).stdin(Stdio::piped()));
    let found = &host.vmms()[0];
    assert_eq!(pick(found, "kind state version"), json!(["cloud-hypervisor", "unknown", null]));
    assert!(found["error"].as_str().unwrap().contains("another process listens"));
    assert_eq!(std::io::read_to_string(other.accept().unwrap().0).unwrap(), "");
}

#[test]
fn a_process_that_becomes_a_vmm_later_is_found_while_others_come_and_go() {
    if !alone() {
        return;
    }
    let host = Host::plain();
    let shell = |script| {
        let mut command = Command::new("bash");
        command.args(["-c", script, crate::fixture::TORPOR]).current_dir(host.path(""));
        Helper::spawn(command.stdin(Stdio::piped()))
    };
    let mut late = shell(r#"read; exec "$0" sim --api-socket late.sock"#);
    assert_eq!(host.get("/v1/vmms"), json!([]));
    let _churn = shell("while :; do (exec -a cloud-hypervisor sleep 0.002); done");
    (0..50).for_each(|_| assert!(host.get("/v1/vmms").is_array()));
    drop(late.0.stdin.take());
    let is_late = |vmm: &&serde_json::Value| vmm["pid"] == late.pid() && vmm["state"] == "empty";
    eventually("it is listed", || host.get("/v1/vmms").as_array().unwrap().iter().find(is_late).map(drop));
}

#[test]
fn slow_figures_take_turns_and_state_their_age() {
    if !alone() {
        return;
    }
    let host = Host::plain();
    let _vmms: Vec<_> = (0..20).map(|index| Vmm::start(&host, &format!("{index}.sock"))).collect();
    let ages = || {
        let vmms = host.get("/v1/vmms");
        vmms.as_array().unwrap().iter().map(|vmm| vmm["memory_age_s"].as_f64()).collect::<Option<Vec<_>>>()
    };
    let first = eventually("all have been walked", ages);
    let second = ages().unwrap();
    assert!(first.iter().zip(&second).any(|(first, second)| second > first), "{first:?} {second:?}");
    for index in 0..20 {
        let mut last = 0.0;
        until("its turn comes", || {
            let age = ages().unwrap()[index];
            std::mem::replace(&mut last, age) > age
        });
    }
}
