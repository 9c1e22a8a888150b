//! Creating a sandbox in another size than its template's, and rebooting one into another.

use std::os::unix::fs::MetadataExt;

use serde_json::json;

use crate::fixture::{Host, Sandbox, Stored, Tier, names, refused, stdout, until};

tiers!(qemu, real: [a_template_comes_in_any_size_and_a_reboot_enlarges_a_sandbox]);

/// Its CPUs, and its memory and disk to the nearest 100 MB.
fn measure(sandbox: &Sandbox) -> String {
    sandbox.run("echo $(nproc) $(awk '/^MemTotal/ { printf \"%.0f\", $2 / 1e5 }' /proc/meminfo) $(($(cat /sys/block/vdb/size) >> 21)) $(df -k / | awk 'END { printf \"%.0f\", $2 / 1048576 }')")
}

fn a_template_comes_in_any_size_and_a_reboot_enlarges_a_sandbox(tier: Tier) {
    let host = Host::stopped(tier, "");
    host.start();
    host.build_base(&["--disk", "1G", "--setup", "mkdir /once; sleep 100000 &"]);
    let request = json!({ "template": "base", "cpu": 1.5, "memory": "256M", "disk": "10G" });
    let [first, second] = [(); 2].map(|()| host.create_with(request.clone()));
    assert_eq!(measure(&first), "2 2 10 10");
    second.run("pidof sleep");
    let view = second.get("");
    assert_eq!(
        (&view["template"], &view["vcpus"], &view["memory_bytes"]),
        (&json!("base"), &json!(2), &json!(256 << 20))
    );
    let templates = names(&host.state.join("templates"));
    let root =
        |id: &String| Stored::of(&host.state.join("templates").join(id)).root().metadata().unwrap().ino();
    assert!(templates.len() == 2 && root(&templates[0]) == root(&templates[1]));
    second.kill();

    let sum = first.run("head -c 20000000 /dev/urandom >/kept; md5sum /kept");
    refused(&host.cli(&["reboot", &first.id, "--disk", "9G"]), 1, "cannot shrink");
    refused(&host.cli(&["reboot", &first.id, "--memory", "4T"]), 1, "can never fit");
    first.run("pidof sleep");
    stdout(host.cli(&["reboot", &first.id, "--cpu", "1", "--memory", "448M", "--disk", "40G"]));
    host.crash_and_restart();
    first.run("mount -t tmpfs -o size=1g none /tmp; head -c 300000000 /dev/zero >/tmp/more; rm /tmp/more");
    first.pause();
    assert!(
        first.stored().disks().iter().map(|disk| disk.metadata().unwrap().blocks() * 512).sum::<u64>()
            < 40 << 20
    );
    assert_eq!([measure(&first), first.run("md5sum /kept")], ["1 4 40 39".into(), sum.clone()]);

    // A snapshot in another size has its files.
    let copy = host.create_with(json!({ "template": first.snapshot(), "memory": "160M" }));
    assert_eq!([measure(&copy), copy.run("md5sum /kept")], ["1 1 40 39".into(), sum]);
    host.check_and_prune();
}

#[test]
fn a_size_is_booted_once_and_goes_when_it_is_unused_or_its_template_goes() {
    let host = Host::plain();
    let stored = || names(&host.state.join("templates")).len();
    let create = |template: &str| host.create_with(json!({ "template": template, "memory": "96M" }));
    let snapshot = host.create().snapshot();
    std::thread::scope(|scope| drop([(); 3].map(|()| scope.spawn(|| create("default")))));
    let sandbox = create(&snapshot);
    assert_eq!((stored(), host.get("/v1/templates").as_array().unwrap().len()), (4, 2));
    stdout(host.cli(&["template", "rm", &snapshot]));
    assert_eq!(stored(), 2);

    host.configure("[build]\nkeep_unused = '1s'");
    host.crash_and_restart();
    until("the size is removed", || stored() == 1);
    assert_eq!(
        (sandbox.run("echo here"), sandbox.get("")["memory_bytes"].clone()),
        ("here".into(), json!(96 << 20))
    );
    for (request, words) in [
        (json!({ "cpu": 0 }), "cpu must"),
        (json!({ "memory": "1M" }), "memory must"),
        (json!({ "disk": "9T" }), "disk must"),
    ] {
        host.post("/v1/sandboxes", request).refused(400, "bad_request", words);
    }
}
