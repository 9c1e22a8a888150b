//! What guests can reach. The stand-in's commands run in the sandbox's namespace, under the same rules.

use nix::sys::signal::SIGTERM;
use serde_json::json;

use crate::fixture::{
    Host, Sandbox, Tier, names, request, stdout, until,
    wan::{HOST, PORTS, PRIVATE, PRIVATE_HOST, PUBLIC, on_own_network, shell},
};

tiers!(stand_in, qemu, real, real_cube: [
    a_network_survives_pauses_forks_rollbacks_and_restarts,
    only_the_public_and_the_allowed_are_reached,
    a_template_passes_its_network_on,
]);

const PORT: u16 = PORTS[0];

fn config(allow: &str) -> String {
    format!("[network]\ndns = {PRIVATE:?}\nallow = [{allow}]")
}

fn online(host: &Host) -> Sandbox<'_> {
    host.create_with(json!({ "network": "outbound" }))
}

/// Gives the address that the server saw. A refusal must be prompt, and not a silence.
#[track_caller]
fn call(sandbox: &Sandbox, address: &str, port: u16) -> Option<String> {
    let reply =
        sandbox.exec(json!({ "command": format!("head -1 </dev/tcp/{address}/{port}"), "timeout_s": 60 }));
    assert_eq!(reply["timed_out"], false, "{address}:{port}");
    (reply["exit_code"] == 0).then(|| reply["stdout"].as_str().unwrap().trim().into())
}

#[track_caller]
fn assert_online(sandbox: &Sandbox) {
    assert_eq!(call(sandbox, PUBLIC, PORT).as_deref(), Some(HOST));
    if sandbox.host.tier.is_real {
        assert_eq!(call(sandbox, "peer.test", PORT).as_deref(), Some(HOST));
    } else {
        let query =
            r"printf '\0\1\1\0\0\1\0\0\0\0\0\0\1a\0\0\1\0\1' >&3; head -c 35 <&3 | tail -c 4 | od -An -tu1";
        let answer = sandbox.run(&format!("exec 3<>/dev/udp/192.0.0.1/53; {query}"));
        assert_eq!(answer.split_whitespace().collect::<Vec<_>>().join("."), PUBLIC);
    }
}

fn links() -> usize {
    shell("ip -o link").matches(" torpor-").count()
}

fn a_network_survives_pauses_forks_rollbacks_and_restarts(tier: Tier) {
    on_own_network(|| {
        let host = Host::on(tier, &config(""));
        let sandbox = online(&host);
        assert_eq!(sandbox.get("")["network"], "outbound");
        assert_online(&sandbox);
        if host.tier.is_real {
            let talk = "read a <&3; echo >ready; until [ -e go ]; do sleep 1; done; echo >&3; read b <&3; echo $b >heard";
            sandbox.run(&format!("(exec 3<>/dev/tcp/{PUBLIC}/{PORT}; {talk}) &>/dev/null & until [ -e ready ]; do sleep 1; done"));
            sandbox.pause();
            assert_eq!(sandbox.run("touch go; until [ -s heard ]; do sleep 1; done; cat heard"), HOST);
        }
        let fork = sandbox.fork(1).remove(0);
        sandbox.pause();
        [&sandbox, &fork].into_iter().for_each(assert_online);
        assert_eq!(links(), 2);

        fork.pause();
        host.crash_and_restart();
        [&sandbox, &fork].into_iter().for_each(assert_online);
        sandbox.pause();
        assert_online(&sandbox);
        // The template has no network device.
        sandbox.rollback("default");
        assert_online(&sandbox);

        let snapshot = sandbox.snapshot();
        let offline = host.create_with(json!({ "template": snapshot, "network": "none" }));
        assert_eq!(call(&offline, PUBLIC, PORT), None);
        assert_online(&host.create_with(json!({ "template": snapshot })));
        let plain = host.create();
        assert_eq!(plain.get("")["network"], "none");
        assert!(!host.tier.is_real || call(&plain, PUBLIC, PORT).is_none());
        plain.rollback(&snapshot);
        assert_eq!(call(&plain, PUBLIC, PORT), None);

        host.sandboxes().iter().for_each(Sandbox::kill);
        until("the links are gone", || links() == 0);
    });
}

fn only_the_public_and_the_allowed_are_reached(tier: Tier) {
    on_own_network(|| {
        let host = Host::on(tier, &config(""));
        let (sandbox, _other) = (online(&host), online(&host));
        // Both ends of both links.
        let links = ["198.19.0.0", "198.19.0.1", "198.19.0.2", "198.19.0.3"];
        assert!(shell("ip address").contains(links[2]));
        for address in [PRIVATE, PRIVATE_HOST, HOST].iter().chain(&links) {
            assert_eq!(call(&sandbox, address, PORT), None, "{address}");
        }
        let rules = shell(&format!("nsenter -t {} -n nft list chain ip torpor leaving", sandbox.pid()));
        assert!(rules.contains("ip daddr 169.254.0.0/16 reject"), "{rules}");

        // The host's own rules cover an address that it gains later.
        shell("ip address add 203.0.113.7/24 dev wan");
        assert_eq!(call(&sandbox, "203.0.113.7", PORT), None);
        // And the sandbox's own cover a reload of the host's firewall.
        shell("nft flush ruleset");
        assert_eq!(call(&sandbox, HOST, PORT), None);

        host.stop(SIGTERM);
        host.configure(&config(&format!(r#""{PRIVATE}:{PORT}", "{HOST}/32", "198.19.0.0/16""#)));
        host.start();
        assert_eq!(call(&sandbox, PRIVATE, PORT).as_deref(), Some(PRIVATE_HOST));
        assert_eq!(call(&sandbox, PRIVATE, PORTS[1]), None);
        assert!(call(&sandbox, HOST, PORTS[1]).is_some());
        assert_eq!(call(&sandbox, links[2], PORT), None);
        assert_online(&sandbox);
    });
}

#[test]
fn guests_pass_a_firewall_that_forwards_nothing_and_fit_the_hosts_link() {
    on_own_network(|| {
        let host = Host::configured(&config(""));
        // The first is what Docker and ufw do.
        shell("iptables-nft -P FORWARD DROP; ip link set wan mtu 1400");
        shell(
            "nft 'add table inet own; add chain inet own pass { type filter hook forward priority 5; policy drop; }'",
        );
        let [sandbox, other] = [(); 2].map(|()| online(&host));
        [&sandbox, &other].into_iter().for_each(assert_online);
        assert_eq!(call(&sandbox, PRIVATE, PORT), None);
        assert_eq!(shell("iptables-nft -S FORWARD").matches("torpor-+ -j ACCEPT").count(), 2);
        // 1400, less the headers of IP and TCP, and TCP's timestamps.
        let connection = sandbox.run(&format!("exec 3<>/dev/tcp/{PUBLIC}/{PORT}; ss -ti"));
        assert!(connection.contains(" mss:1348 "), "{connection}");
        // udev leaves alone an address that it did not find to be random.
        assert_eq!(shell("ip -o link").matches("link/ether 02:00:00:00:00:03").count(), 2);
    });
}

#[test]
fn failed_creates_leave_no_link_and_no_descriptor() {
    on_own_network(|| {
        let host = Host::configured(&config(""));
        let descriptors = || names(format!("/proc/{}/fd", host.pid()).as_ref()).len();
        online(&host).kill();
        let before = descriptors();
        let steps = ["network.made", "network.linked", "start.spawned", "start.plugged", "create.started"];
        for step in steps.iter().cycle().take(200) {
            host.inject("fail", step);
            assert!(host.post("/v1/sandboxes", json!({ "network": "outbound" })).status >= 500);
        }
        until("the links and descriptors are gone", || links() == 0 && descriptors() <= before);
        for step in steps {
            host.inject("crash", step);
            assert!(request(&host.socket, "POST", "/v1/sandboxes", r#"{"network":"outbound"}"#).is_err());
            host.crash_and_restart();
            until("the link is gone", || links() == 0);
        }
        assert!(host.sandboxes().is_empty());
    });
}

#[test]
fn a_full_range_is_named_and_a_kill_makes_room() {
    on_own_network(|| {
        let host = Host::configured("network.range = '10.200.0.0/30'");
        let (first, _second) = (online(&host), online(&host));
        host.post("/v1/sandboxes", json!({ "network": "outbound" })).refused(
            503,
            "network_unavailable",
            "network.range",
        );
        first.kill();
        until("its link is gone", || links() == 1);
        assert_eq!(call(&online(&host), PUBLIC, PORT).as_deref(), Some(HOST));
    });
}

fn a_template_passes_its_network_on(tier: Tier) {
    on_own_network(|| {
        let host = Host::probing(tier, &config(""), "32M");
        let plugged = online(&host);
        plugged.pause();
        plugged.resume();
        plugged.kill();
        let build = ["template", "build", "wired", "--memory", "32M", "--network", "outbound", "--kernel"];
        stdout(host.command(&build).arg(host.probe_kernel()).output().unwrap());
        assert_eq!(host.get("/v1/templates/wired")["network"], "outbound");
        until("the build's link is gone", || links() == 0);
        stdout(host.cli(&["create", "wired", "--network", "none"]));
        assert_eq!(links(), 0);
        stdout(host.cli(&["create", "wired"]));
        assert_eq!(links(), 1);
    });
}
