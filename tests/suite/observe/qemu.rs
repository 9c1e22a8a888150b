//! QEMU, as `torpor vmm` sees it.

use std::process::Command;

use serde_json::json;

use super::{Helper, alone, pick};
use crate::fixture::{Host, Tier, refused, stdout, until};

tiers!(qemu: [a_sandboxs_qemu_and_a_strangers_are_listed_and_paused]);

fn a_sandboxs_qemu_and_a_strangers_are_listed_and_paused(tier: Tier) {
    if !alone() {
        return;
    }
    let host = Host::on(tier, "");
    let sandbox = host.create();
    sandbox.run("echo x >file && sync");
    let mut stranger = Command::new(&host.tier.vmm);
    stranger.args(["-machine", "none", "-display", "none", "-qmp", "unix:own.sock,server=on,wait=off"]);
    let stranger = Helper::spawn(stranger.current_dir(host.path("")));
    until("it answers", || host.vmms().get(1).is_some_and(|vmm| vmm["state"] == "running"));
    let [ours, theirs] = &host.vmms()[..] else { panic!("{:?}", host.vmms()) };
    let keys = "pid kind sandbox_id state error";
    assert_eq!(pick(ours, keys), json!([sandbox.pid(), "qemu", sandbox.id, "running", null]));
    assert_eq!(pick(theirs, keys), json!([stranger.pid(), "qemu", null, "running", null]));
    assert!(ours["devices"]["disk"]["write_bytes"].as_u64().unwrap() > 0, "{ours}");
    let vcpu = ours["vcpu_seconds"].as_f64().unwrap();
    assert!(0.0 < vcpu && vcpu < ours["cpu_seconds"].as_f64().unwrap(), "{ours}");
    assert!(host.get("/v1/health")["vmm"].as_str().unwrap().contains(ours["version"].as_str().unwrap()));

    for (index, target) in [&sandbox.id, "./own.sock"].into_iter().enumerate() {
        for (verb, state) in [("pause", "paused"), ("resume", "running")] {
            stdout(host.cli(&["vmm", verb, target]));
            assert_eq!(host.vmms()[index]["state"], state);
        }
        refused(&host.cli(&["vmm", "snapshot", target, "saved"]), 1, "this is QEMU");
    }
    assert_eq!(sandbox.run("cat file"), "x");
}
