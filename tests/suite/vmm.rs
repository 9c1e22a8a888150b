//! The replies that torpor relies on, which the stand-in must give as the real VMM does.

use std::{
    fs,
    path::PathBuf,
    process::{Child, Command},
};

use serde_json::{Value, json};

use crate::fixture::{Host, Reply, Tier, request, torpor, until};

pub const MEMORY: u64 = 32 << 20;

tiers!(stand_in, stand_in_cube, real, real_cube: [the_api_answers_as_torpor_expects]);

/// A VMM that is started by hand, in the host's scratch directory.
pub struct Vmm {
    process: Child,
    pub socket: PathBuf,
}

impl Vmm {
    pub fn start(host: &Host, name: &str) -> Self {
        let mut command = if host.tier.is_real { Command::new(&host.tier.vmm) } else { torpor() };
        if !host.tier.is_real {
            command.args([
                "sim",
                "--dialect",
                if host.tier.is_cube { "cube-hypervisor" } else { "cloud-hypervisor" },
            ]);
        }
        command
            .args(["--api-socket", name, "--log-file", "/dev/null"])
            .current_dir(host.path(""))
            .env_clear();
        let vmm =
            Self { process: command.spawn().unwrap(), socket: host.path(name.trim_start_matches("path=")) };
        until("the VMM listens", || request(&vmm.socket, "GET", "/api/v1/vmm.ping", "").is_ok());
        vmm
    }

    /// Runs the probe guest, with `more` keys in its configuration.
    pub fn booted(host: &Host, name: &str, more: Value) -> Self {
        let (vmm, mut config) = (Self::start(host, name), config(host));
        config.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        vmm.put("vm.create", config, 204, "");
        vmm.put("vm.boot", Value::Null, 204, "");
        vmm
    }

    pub fn pid(&self) -> i32 {
        self.process.id().cast_signed()
    }

    #[track_caller]
    pub fn info(&self) -> Value {
        self.get("vm.info").expect(200)
    }

    pub fn get(&self, route: &str) -> Reply {
        request(&self.socket, "GET", &format!("/api/v1/{route}"), "").unwrap()
    }

    #[track_caller]
    pub fn put(&self, route: &str, body: Value, status: u16, words: &str) {
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let reply = request(&self.socket, "PUT", &format!("/api/v1/{route}"), body).unwrap();
        assert!(
            reply.status == status && reply.text().contains(words),
            "{route}: {} {}",
            reply.status,
            reply.text()
        );
    }
}

impl Drop for Vmm {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).unwrap();
    }
}

fn config(host: &Host) -> Value {
    json!({
        "cpus": { "boot_vcpus": 1, "max_vcpus": 1, "nested": false },
        "memory": { "size": MEMORY },
        "payload": { "kernel": host.probe_kernel() },
        "serial": { "mode": "Null" },
        "console": { "mode": "Off" },
    })
}

/// A disk called `data` on a new file.
pub fn disks(host: &Host, name: &str) -> Value {
    fs::write(host.path(name), vec![0; 1 << 20]).unwrap();
    json!([{ "id": "data", "path": host.path(name), "image_type": "Raw" }])
}

fn the_api_answers_as_torpor_expects(tier: Tier) {
    let (cube, host, none) = (tier.is_cube, Host::stopped(tier, ""), || Value::Null);
    let vmm = Vmm::start(&host, "first.sock");
    let info = vmm.get("vm.info");
    assert_eq!(
        (info.status, info.text().contains("VM is not created")),
        (if cube { 500 } else { 404 }, true)
    );
    assert_eq!(serde_json::from_slice::<Vec<String>>(&info.body).is_ok(), !cube);
    assert_eq!(
        [vmm.get("vm.nonesuch"), vmm.get("vm.pause"), vmm.get("vm.pause2snapshot")].map(|reply| reply.status),
        [404, 400, if cube { 400 } else { 404 }]
    );
    vmm.put("vm.pause", none(), 500, "VM is not running");
    vmm.put("vm.create", json!({ "cpus": "x" }), 400, "");

    let mut config = config(&host);
    config["vsock"] = json!({ "cid": 3, "socket": "v.sock" });
    vmm.put("vm.create", config.clone(), 204, "");
    vmm.put("vm.create", config, 500, "VM is already created");
    vmm.put("vm.boot", none(), 204, "");
    vmm.put("vm.resume", none(), 500, "InvalidStateTransition(Running, Running)");

    let to = |dir: &str| json!({ "destination_url": format!("file://{dir}") });
    ["whole", "part"].iter().for_each(|dir| fs::create_dir(host.path(dir)).unwrap());
    vmm.put("vm.snapshot", to("whole"), 500, "while VM is running");
    vmm.put("vm.pause", json!({}), 400, "Bad Request");
    vmm.put("vm.pause", none(), 204, "");
    vmm.put("vm.pause", none(), 500, "InvalidStateTransition(Paused, Paused)");
    vmm.put("vm.snapshot", to("missing"), 500, "not a directory");
    vmm.put("vm.snapshot", to("whole"), 204, "");
    vmm.put("vm.snapshot", to("whole"), 500, "File exists");
    fs::write(host.path("part/memory-ranges"), "").unwrap();
    vmm.put("vm.snapshot", to("part"), 500, "File exists");
    for dir in ["whole", "part"] {
        assert_eq!(crate::fixture::names(&host.path(dir)), ["config.json", "memory-ranges", "state.json"]);
    }
    drop(vmm);

    let (vmm, from) = (Vmm::start(&host, "second.sock"), json!({ "source_url": "file://whole" }));
    vmm.put("vm.restore", from.clone(), 500, "");
    fs::remove_file(host.path("v.sock")).unwrap();
    drop(vmm);
    let vmm = Vmm::start(&host, "third.sock");
    vmm.put("vm.restore", from, 204, "");
    assert_eq!(vmm.get("vm.info").expect(200)["state"], if cube { "Running" } else { "Paused" });
}

mod cube {
    use super::*;

    tiers!(stand_in_cube, real_cube: [overrides_match_on_ids_or_are_skipped, snapshots_write_over_whatever_base_is_there]);

    fn to(host: &Host, dir: &str, kind: &str) -> Value {
        fs::create_dir(host.path(dir)).unwrap();
        json!({ "destination_url": format!("file://{dir}"), "snapshot_type": kind })
    }

    fn overrides_match_on_ids_or_are_skipped(tier: Tier) {
        let host = Host::stopped(tier, "");
        let devices = json!({ "disks": disks(&host, "old"), "vsock": { "cid": 3, "socket": "old.sock" } });
        let vmm = Vmm::booted(&host, "api.sock", devices);
        vmm.put("vm.pause2snapshot", to(&host, "saved", "full"), 204, "");
        assert_eq!(vmm.get("vm.info").status, 500);

        disks(&host, "new");
        for (id, used) in [(json!("other"), "old"), (Value::Null, "old"), (json!("data"), "new")] {
            let vsock = json!({ "id": id, "cid": 9, "socket": "new.sock" });
            let disks = json!([{ "id": id, "path": host.path("new") }]);
            let request =
                json!({ "source_url": "file://saved", "resume": false, "disks": disks, "vsock": vsock });
            vmm.put("vm.resume-from-snapshot", request.clone(), 204, "");
            let info = vmm.info();
            assert_eq!(info["state"], "Running");
            assert_eq!(info["config"]["disks"][0]["path"], json!(host.path(used)));
            assert_eq!(info["config"]["vsock"]["socket"], if id.is_null() { "old.sock" } else { "new.sock" });
            vmm.put("vm.restore", request, 500, "VM is already created");
            vmm.put("vm.delete", Value::Null, 204, "");
        }
    }

    fn snapshots_write_over_whatever_base_is_there(tier: Tier) {
        let host = Host::stopped(tier, "");
        let vmm = Vmm::booted(&host, "api.sock", json!({}));
        let mut request = to(&host, "base", "full");
        request["memory_vol_url"] = json!(host.path("volume"));
        fs::write(host.path("volume"), vec![0; 32 << 20]).unwrap();
        vmm.put("vm.pause2snapshot", request, 204, "");
        assert_eq!(crate::fixture::names(&host.path("base")), ["config.json", "state.json"]);
        vmm.put("vm.restore", json!({ "source_url": "file://base" }), 500, "Memory manager error");
        vmm.put(
            "vm.restore",
            json!({ "source_url": "file://base", "memory_vol_url": host.path("volume") }),
            204,
            "",
        );

        vmm.put("vm.pause", Value::Null, 204, "");
        vmm.put(
            "vm.pause2snapshot",
            to(&host, "paused", "full"),
            500,
            "InvalidStateTransition(Paused, Paused)",
        );
        vmm.put("vm.snapshot", to(&host, "unknown", "diff"), 400, "unknown variant `diff`");
        vmm.put("vm.snapshot", to(&host, "baseless", "incremental"), 500, "Base snapshot file not found");
        vmm.put("vm.snapshot", to(&host, "full", "full"), 204, "");
        let memory = |dir: &str| host.path(dir).join("memory-ranges");
        let (right, wrong) = (to(&host, "right", "incremental"), to(&host, "wrong", "incremental"));
        fs::copy(host.path("volume"), memory("right")).unwrap();
        fs::write(memory("wrong"), vec![1; 32 << 20]).unwrap();
        [right, wrong].into_iter().for_each(|request| vmm.put("vm.snapshot", request, 204, ""));
        let [full, right, wrong] = ["full", "right", "wrong"].map(|dir| fs::read(memory(dir)).unwrap());
        assert!(right == full && wrong != full);
    }
}
