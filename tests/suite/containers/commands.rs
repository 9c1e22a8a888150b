//! A command's environment, the end of its output, ending it, and why it died.

use serde_json::json;

use crate::fixture::{Host, Tier, refused, until};

mod any_guest {
    use super::*;

    tiers!(stand_in, qemu, real: [output_through_a_filter_arrives_and_a_server_holds_nothing_up]);
}

tiers!(qemu, real: [
    the_profile_wins_over_the_image_and_the_caller_over_both,
    ending_a_command_ends_all_that_it_started,
    a_death_names_the_setting_to_change,
]);

fn the_profile_wins_over_the_image_and_the_caller_over_both(tier: Tier) {
    let host = Host::with_workbench(tier);
    let look = |sandbox: &crate::fixture::Sandbox, env| {
        let command = "echo $(command -v python) $(command -v from-image) $GREETING $PWD ${PATH##*:}";
        sandbox.exec(json!({ "command": command, "env": env }))["stdout"].clone()
    };
    let sandbox = host.create_with(json!({ "env": { "HOME": "/home/profiled" } }));
    let profiled = "/opt/env/bin/python /opt/image/bin/from-image profile /srv/work /opt/late/bin\n";
    assert_eq!(look(&sandbox, json!({})), profiled);
    let mine = json!({ "PATH": "/opt/image/bin:/bin", "GREETING": "mine" });
    assert_eq!(look(&sandbox, mine), "/opt/image/bin/python /opt/image/bin/from-image mine /srv/work /bin\n");

    let clone = host.create_with(json!({ "template": sandbox.snapshot() }));
    assert_eq!(look(&clone, json!({ "HOME": "/home/profiled" })), profiled);
    clone.run("echo 'PATH=/opt/env/bin:$PATH' >/etc/profile.d/env.sh");
    for user in ["root", "agent", "4321"] {
        assert_eq!(
            clone.exec(json!({ "command": "python; from-image", "user": user }))["stdout"],
            "env\nimage\n"
        );
    }
}

fn output_through_a_filter_arrives_and_a_server_holds_nothing_up(tier: Tier) {
    let host = Host::on(tier, "");
    let sandbox = host.create();
    for _ in 0..5 {
        assert_eq!(sandbox.run("exec > >(tee log); echo hello"), "hello");
        assert_eq!(sandbox.run("exec > >(cat | tr a-z A-Z | sort); echo b; echo a"), "A\nB");
    }
    let closes_first = "read -r line; exec <&-; for ((i = 0; i < 3000; i++)); do :; done; echo $line";
    assert_eq!(sandbox.run(&format!("exec > >(bash -c '{closes_first}' | sort); echo late")), "late");
    assert_eq!(sandbox.run("exec > >(tee log); seq 100000").lines().count(), 100_000);
    for server in ["sleep 1000", "sleep 1000 | cat", "yes >&2"] {
        assert_eq!(sandbox.run(&format!("exec > >(tee log); {server} & echo $! >pid; echo up")), "up");
        sandbox.run("kill $(cat pid)");
    }
}

fn ending_a_command_ends_all_that_it_started(tier: Tier) {
    let host = Host::on(tier, "");
    let sandbox = host.create();
    sandbox.run("setsid sleep 1000 & sleep 1000 &");
    let sleepers = |seconds| sandbox.run(&format!("pgrep -cfx 'sleep {seconds}' || :"));
    for command in [
        "timeout 900 sleep 999 | tail",
        "setsid sleep 999 & wait",
        "(setsid sleep 999 &); sleep 998",
        "set -m; trap '' HUP TERM; sleep 999 & wait",
        "mkdir /sys/fs/cgroup/away; (echo 0 >/sys/fs/cgroup/away/cgroup.procs; exec setsid sleep 999) & wait",
    ] {
        let mut client = host.command(&["exec", &sandbox.id, command]).spawn().unwrap();
        until("it has started", || sleepers(999) == "1");
        client.kill().and_then(|()| client.wait()).unwrap();
        until(&format!("nothing is left of {command}"), || sleepers(999) == "0");
        assert_eq!(sandbox.exec(json!({ "command": command, "timeout_s": 2 }))["timed_out"], true);
        until(&format!("nothing is left of {command}"), || sleepers(999) == "0");
    }
    assert_eq!(sleepers(1000), "2");
}

fn a_death_names_the_setting_to_change(tier: Tier) {
    let host = Host::with_workbench(tier);
    let sandbox = host.create();
    let (hog, fill) = ("tail /dev/zero", "fallocate -l 1G big || { rm big; exit 3; }");
    refused(&host.cli(&["exec", "--timeout", "1s", &sandbox.id, "sleep 1000"]), 124, "raise --timeout");
    refused(&host.cli(&["exec", &sandbox.id, hog]), 137, "a larger --memory");
    refused(&host.cli(&["exec", &sandbox.id, fill]), 3, "a larger --disk");

    let reply = sandbox.exec(json!({ "command": format!("{hog} | cat; echo went on"), "user": "agent" }));
    assert_eq!((&reply["out_of_memory"], &reply["stdout"]), (&json!(true), &json!("went on\n")));
    for innocent in ["kill -KILL $$", "exit 137", "echo x >/dev/full"] {
        assert_eq!(sandbox.exec(json!({ "command": innocent })).get("explanation"), None);
    }
}
