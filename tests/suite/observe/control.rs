//! `torpor vmm pause`, `resume`, `snapshot` and `restore`.

use std::fs;

use serde_json::json;

use super::{
    alone,
    shim::{self, Shim},
};
use crate::{
    fixture::{Host, Mount, Tier, names, refused, stdout},
    vmm::{MEMORY, Vmm, disks},
};

tiers!(stand_in, stand_in_cube, real, real_cube: [a_vm_is_paused_saved_and_restored, a_failed_snapshot_leaves_the_vm_running_and_no_files]);

fn run(host: &Host, line: &str) -> std::process::Output {
    host.cli(&Vec::from_iter(["vmm"].into_iter().chain(line.split(' '))))
}

#[track_caller]
fn succeed(host: &Host, line: &str) {
    assert_eq!(stdout(run(host, line)), "");
}

fn a_vm_is_paused_saved_and_restored(tier: Tier) {
    let host = Host::stopped(tier, "");
    let vmm = Vmm::booted(&host, "first.sock", json!({}));
    let pid = vmm.pid();
    for (line, state) in [
        ("pause first.sock", "Paused"),
        (&format!("pause {pid}"), "Paused"),
        ("snapshot first.sock still", "Paused"),
        (&format!("resume {pid}"), "Running"),
        ("resume ./first.sock", "Running"),
        ("snapshot first.sock new/live", "Running"),
    ] {
        succeed(&host, line);
        assert_eq!(vmm.info()["state"], state, "{line}");
    }
    assert_eq!(names(&host.path("new/live")), ["config.json", "memory-ranges", "state.json"]);
    refused(&run(&host, "snapshot first.sock still"), 1, "is not empty");
    refused(&run(&host, "restore first.sock still"), 1, "holds a VM already");
    refused(&run(&host, "pause 1"), 1, "no VMM has");
    refused(&run(&host, "pause ./missing.sock"), 1, "cannot connect");

    succeed(&host, "snapshot first.sock last --delete");
    refused(&run(&host, "pause first.sock"), 1, "holds no VM");
    let second = Vmm::start(&host, "second.sock");
    refused(&run(&host, "restore second.sock new"), 1, "config.json");
    succeed(&host, "restore second.sock last");
    assert_eq!(second.info()["state"], "Running");
    if !host.tier.is_cube {
        refused(&run(&host, "snapshot second.sock x --type incremental"), 1, "only cube-hypervisor");
        refused(&run(&host, "restore first.sock last --vsock v.sock"), 1, "only cube-hypervisor");
    }
}

fn a_failed_snapshot_leaves_the_vm_running_and_no_files(tier: Tier) {
    let small = Mount::tmpfs("4k");
    let host = Host::stopped(tier, "");
    let vmm = Vmm::booted(&host, "api.sock", json!({}));
    let output = run(&host, &format!("snapshot api.sock {}/full --delete", small.path().display()));
    refused(&output, 1, "refused vm.snapshot");
    assert_eq!((&vmm.info()["state"], names(small.path()).len()), (&json!("Running"), 0));
}

mod cube {
    use super::*;

    tiers!(stand_in_cube, real_cube: [overrides_are_checked_and_an_incremental_snapshot_finds_its_base, what_would_harm_cubes_own_vm_is_refused]);

    fn overrides_are_checked_and_an_incremental_snapshot_finds_its_base(tier: Tier) {
        let host = Host::stopped(tier, "");
        let devices = json!({ "disks": disks(&host, "old"), "vsock": { "cid": 3, "socket": "old.sock" } });
        let vmm = Vmm::booted(&host, "api.sock", devices);
        refused(&run(&host, "snapshot api.sock early --type incremental"), 1, "take a full snapshot");
        succeed(&host, "snapshot api.sock base --delete");
        // Only a copy of the right base can have this, since the guest never writes there.
        let mut base = fs::read(host.path("base/memory-ranges")).unwrap();
        assert_eq!(base.len() as u64, MEMORY);
        base[30 << 20..].fill(7);
        fs::write(host.path("volume"), &base).unwrap();

        disks(&host, "new");
        refused(&run(&host, "restore api.sock base --disk typo=new"), 1, r#"it has ["data"]"#);
        refused(&run(&host, "restore api.sock base --tap net=tap0"), 1, "no network device");
        succeed(&host, "restore api.sock base --disk data=new --vsock new.sock --memory volume");
        assert_eq!(vmm.info()["config"]["disks"][0]["path"], json!(host.path("new")));
        assert!(host.path("new.sock").exists());

        succeed(&host, "pause api.sock");
        succeed(&host, "snapshot api.sock full");
        succeed(&host, "snapshot api.sock changed --type incremental");
        refused(&run(&host, "snapshot api.sock soft --type soft-dirty"), 1, "needs --base");
        succeed(&host, "snapshot api.sock soft --type soft-dirty --base changed");
        let memory = |dir: &str| fs::read(host.path(dir).join("memory-ranges")).unwrap();
        assert!(memory("full")[31 << 20] == 7 && memory("changed") == memory("full"));
        assert!(memory("soft") == memory("full") && fs::read(host.path("volume")).unwrap() == base);
    }

    fn what_would_harm_cubes_own_vm_is_refused(tier: Tier) {
        if !alone() {
            return;
        }
        let host = Host::stopped(tier, "");
        let vmm = Vmm::booted(&host, "api.sock", json!({}));
        let shim = Shim::before(&vmm);
        let (id, pid) = (shim::ID, shim.process.pid());
        for target in [id.into(), pid.to_string(), format!("/proc/{pid}/root/run/vc/vm/{id}/chapi")] {
            refused(&run(&host, &format!("snapshot {target} x --delete")), 1, "mark the sandbox as exited");
            refused(
                &run(&host, &format!("snapshot {target} x --type soft-dirty")),
                1,
                "Cubelet's next snapshot",
            );
            refused(&run(&host, &format!("restore {target} x")), 1, "through CubeAPI");
        }
        // The shim has a /run of its own.
        let none = None::<&str>;
        nix::mount::mount(none, "/run", Some("tmpfs"), nix::mount::MsFlags::empty(), none).unwrap();
        refused(&run(&host, &format!("snapshot {id} /run/unseen")), 1, "another mount namespace");
        assert!(
            shim.requests().iter().all(|request| request.starts_with("GET ")) && !host.path("x").exists()
        );

        succeed(&host, "snapshot 0123456789ab saved");
        assert_eq!((&vmm.info()["state"], names(&host.path("saved")).len()), (&json!("Running"), 3));

        let _logging =
            Vmm::booted(&host, "log.sock", json!({ "memory": { "size": MEMORY, "dirty_log": true } }));
        refused(&run(&host, "snapshot log.sock x"), 1, "dirty_log");
    }
}

#[test]
fn a_daemons_vm_can_be_saved_by_id_but_not_taken_from_it() {
    let host = Host::plain();
    let sandbox = host.create();
    refused(&run(&host, &format!("snapshot {} x --delete", sandbox.id)), 1, "use `torpor pause`");
    succeed(&host, &format!("snapshot {} saved", sandbox.id));
    assert_eq!((sandbox.run("echo alive"), names(&host.path("saved")).len()), ("alive".into(), 3));
}
