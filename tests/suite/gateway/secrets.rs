//! Secrets, and rules that set headers or refuse single requests.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use super::{KEY, has, world::in_world};
use crate::fixture::{Tier, stdout};

tiers!(stand_in, qemu, real: [a_secret_goes_only_to_its_own_hosts]);

const PLACEHOLDER: &str = "torpor-secret-TOKEN-placeholder";

fn a_secret_goes_only_to_its_own_hosts(tier: Tier) {
    in_world(|world| {
        let host = world.host(tier, "");
        host.add_with_key(
            &["secret", "add", "TOKEN", "--host", "git.example.com,git.example.com:8443,wrong.example"],
            KEY,
        );
        let sandbox = host.create_by_cli(&["--allow", "*", "--secret", "TOKEN"]);
        let sent = |arguments: &str| {
            let said = sandbox.curl(arguments);
            (
                Vec::from_iter(
                    world
                        .requests()
                        .iter()
                        .map(|request| request["authorization"].as_str().unwrap_or("").to_owned()),
                ),
                said,
            )
        };
        let [bearer, unchanged] = [KEY, PLACEHOLDER].map(|token| format!("Bearer {token}"));
        let (with, basic) =
            (r#"-H "Authorization: Bearer $TOKEN""#, BASE64_STANDARD.encode(format!("me:{KEY}")));
        for (arguments, expected) in [
            (format!("{with} --http1.1 https://git.example.com"), vec![bearer.clone()]),
            (format!("{with} --http2 https://git.example.com:8443"), vec![bearer.clone()]),
            ("-u me:$TOKEN https://git.example.com".into(), vec![format!("Basic {basic}")]),
            (format!("{with} http://git.example.com"), vec![unchanged.clone()]),
            (format!("{with} -k https://other.example.com"), vec![unchanged.clone()]),
            (
                format!("{with} -k -H 'Host: git.example.com' https://other.example.com"),
                vec![unchanged.clone()],
            ),
            // It is the client that follows a redirect.
            (format!("{with} https://git.example.com/redirect"), vec![bearer.clone()]),
            (
                format!("{with} -k --location-trusted https://git.example.com/redirect"),
                vec![bearer.clone(), unchanged.clone()],
            ),
            (format!("{with} -H 'Host: other.example.com' https://git.example.com"), vec![]),
            (
                format!(
                    "{with} -k --connect-to ::git.example.com: -H 'Host: git.example.com' https://other.example.com"
                ),
                vec![],
            ),
            (format!("{with} https://wrong.example"), vec![]),
        ] {
            let (got, said) = sent(&arguments);
            assert_eq!(got, expected, "{arguments}: {said}");
            assert!(!said.contains(KEY) && !said.contains(&basic), "{said}");
        }
        has(&sandbox.curl("-v --http2 https://git.example.com"), "< HTTP/2 200");
        has(&sandbox.curl("-vk https://git.example.com"), "issuer: CN=torpor gateway");
        has(&sandbox.curl("-vk https://other.example.com"), "issuer: CN=the upstream's authority");
    });
}

#[test]
fn a_rules_headers_last_through_a_restart_and_a_fork_and_are_in_no_record() {
    in_world(|world| {
        let host = world.host(Tier::stand_in(), "");
        let rules = json!([
            { "host": "api.example.com", "methods": ["DELETE"], "deny": true },
            { "host": "api.example.com", "path": "/admin/*", "deny": true },
            { "host": "*.example.com", "headers": { "Authorization": KEY } },
        ]);
        std::fs::write(host.path("rules.json"), format!("\u{feff}{rules}\r\n")).unwrap();
        let sandbox = host.create_by_cli(&["--allow", "*.example.com", "--rules", "rules.json"]);
        assert_eq!(sandbox.get("")["gateway"]["rules"][2]["headers"], json!({ "Authorization": null }));
        host.crash_and_restart();
        for sandbox in [&sandbox.fork(1)[0], &sandbox] {
            let echoed =
                sandbox.curl("-H 'Authorization: own' https://api.example.com/admin http://api.example.com");
            has(&echoed, &"*".repeat(KEY.len()));
            assert_eq!(
                Vec::from_iter(world.requests().iter().map(|request| request["authorization"].clone())),
                [KEY, "own"]
            );
        }
        has(
            &sandbox.curl("-X DELETE https://api.example.com"),
            "rule 1 of the sandbox denies DELETE api.example.com:443/",
        );
        for path in ["/admin/x", "//admin/x", "/%61dmin/x"] {
            has(&sandbox.curl(&format!("api.example.com{path}")), "rule 2 of the sandbox denies");
        }
        has(&sandbox.curl("--path-as-is api.example.com/x/../admin/x"), "may not have . or ..");
        has(&sandbox.curl("-p -H 'Host: api.example.com' b.example.com/admin/x"), "has rules of its own");

        let snapshot = sandbox.snapshot();
        let cut_off = host.create_with(json!({ "template": snapshot, "network": "none" }));
        has(&cut_off.curl("api.example.com"), "allow list");
        let copy = host.create_with(json!({ "template": snapshot }));
        has(&copy.curl("https://api.example.com"), "does not keep the value of Authorization");
        assert_eq!(world.requests(), [Value::Null; 0]);
        let holders = || {
            let found = std::process::Command::new("grep")
                .args(["-rlsD", "skip", KEY])
                .arg(&host.state)
                .output()
                .unwrap();
            Vec::from_iter(
                String::from_utf8(found.stdout)
                    .unwrap()
                    .lines()
                    .map(|path| path.rsplit('/').next().unwrap().to_owned()),
            )
        };
        assert_eq!(holders(), ["headers.json"; 2]);
        stdout(host.cli(&["fsck", "--state-dir", host.state.to_str().unwrap()]));
        host.sandboxes().iter().for_each(|sandbox| sandbox.kill());
        assert!(holders().is_empty() && !host.log().contains(KEY));
    });
}
