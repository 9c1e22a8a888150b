//! The replies that torpor relies on, which the stand-in must give as the real VMM does.

use std::{
    fs,
    path::PathBuf,
    process::{Child, Command},
};

use serde_json::{Value, json};

use crate::fixture::{Host, Reply, Tier, request, torpor, until};

tiers!([the_api_answers_as_torpor_expects]);

struct Vmm {
    process: Child,
    socket: PathBuf,
}

impl Vmm {
    fn start(host: &Host, name: &str) -> Self {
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
        let vmm = Self { process: command.spawn().unwrap(), socket: host.path(name) };
        until("the VMM listens", || request(&vmm.socket, "GET", "/api/v1/vmm.ping", "").is_ok());
        vmm
    }

    fn get(&self, route: &str) -> Reply {
        request(&self.socket, "GET", &format!("/api/v1/{route}"), "").unwrap()
    }

    #[track_caller]
    fn put(&self, route: &str, body: Value, status: u16, words: &str) {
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

    let config = json!({
        "cpus": { "boot_vcpus": 1, "max_vcpus": 1 },
        "memory": { "size": 32 << 20 },
        "payload": { "kernel": host.probe_kernel() },
        "serial": { "mode": "Null" },
        "console": { "mode": "Off" },
        "vsock": { "cid": 3, "socket": "v.sock" },
    });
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
