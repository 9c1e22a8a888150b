//! The allow and deny lists.

use serde_json::{Value, json};

use super::{
    finish, has,
    world::{METADATA, PRIVATE, PUBLIC, in_world},
};
use crate::fixture::{Host, Sandbox, Tier, stdout, until, wan};

tiers!(stand_in, qemu, real: [only_what_is_allowed_gets_out]);

mod linux {
    use super::*;

    tiers!(qemu, real: [
        no_trick_with_names_or_addresses_gets_past_the_lists,
        a_sandbox_with_a_network_device_loses_it_to_the_gateway,
    ]);
}

#[track_caller]
fn assert_outcomes(sandbox: &Sandbox, cases: &[(&str, &str)]) {
    let script = cases
        .iter()
        .map(|(arguments, _)| format!("curl -sSk {arguments} 2>&1; echo; echo ==="))
        .collect::<Vec<_>>();
    let said = sandbox.run(&script.join("\n"));
    said.split("===")
        .zip(cases)
        .for_each(|(said, (arguments, words))| assert!(said.contains(words), "{arguments}: {said}"));
}

const PASSED: &str = "\"user-agent\":\"curl/";

fn only_what_is_allowed_gets_out(tier: Tier) {
    in_world(|world| {
        let host = world.host(tier, &format!("network.allow = ['{PRIVATE}:8000']"));
        let allow = format!(
            "*.example.org,a.example.com:8000-8443,{PRIVATE},{METADATA},198.51.100.1,203.0.113.128/25"
        );
        let sandbox = host.create_by_cli(&["--allow", &allow, "--deny", "Bad.example.org."]);
        assert_outcomes(
            &sandbox,
            &[
                ("a.b.example.org", PASSED),
                ("https://a.example.org", PASSED),
                ("https://a.example.com:8443", PASSED),
                ("https://203.0.113.200", PASSED),
                (&format!("{PRIVATE}:8000"), PASSED),
                ("private.example.org:8000", PASSED),
            ],
        );
        assert_eq!(world.requests().len(), 6);
        assert_outcomes(
            &sandbox,
            &[
                ("example.org", "example.org:80 is not on the sandbox's allow list"),
                ("leak.example.com", "allow list"),
                ("a.example.com", "a.example.com:80 is not on the sandbox's allow list"),
                ("bad.example.org:8000", "matches bad.example.org on the sandbox's deny list"),
                (PUBLIC, "allow list"),
                (PRIVATE, "network.allow does not open that"),
                (METADATA, "network.allow does not open that"),
                ("metadata.example.org", "network.allow does not open that"),
                ("198.51.100.1:8000", "network.allow does not open that"),
                ("https://leak.example.com", "curl: ("),
            ],
        );
        assert_eq!(world.requests(), [Value::Null; 0]);
        assert!(!["leak", "bad"].iter().any(|name| world.lookups().contains(name)), "{}", world.lookups());
        has(
            &host.log(),
            &format!(
                "refuse id={} detail=\"leak.example.com:443 is not on the sandbox's allow list\"",
                sandbox.id
            ),
        );

        // The lists change while it is paused, and hold for the next daemon, a fork and a snapshot's sandbox.
        sandbox.pause();
        stdout(host.cli(&["update", &sandbox.id, "--allow", "*", "--deny", "203.0.113.0/25:443"]));
        assert_eq!(sandbox.state(), "paused");
        host.crash_and_restart();
        let copies = [sandbox.fork(1).remove(0), host.create_with(json!({ "template": sandbox.snapshot() }))];
        for sandbox in copies.iter().chain([&sandbox]) {
            assert_outcomes(
                sandbox,
                &[
                    ("leak.example.com", PASSED),
                    ("https://a.example.org", "curl: ("),
                    (METADATA, "network.allow"),
                ],
            );
        }

        // A connection that is open ends as soon as it is forbidden.
        for url in ["a.example.org", "https://a.example.org:8443"] {
            sandbox.set_gateway(json!({ "deny": [] }));
            let (client, call) = (sandbox.begin(&format!("! curl -fsk -d x {url}")), world.next_call());
            assert_eq!(sandbox.set_gateway(json!({ "deny": ["*.org"] }))["gateway"]["allow"], json!(["*"]));
            finish(client);
            until("the request is dropped", || call.is_abandoned());
        }
    });
}

/// Prints whether a TLS handshake with the address `$1`, for the name `$2`, gets anywhere. The name comes late in the
/// handshake's first message, which arrives in two parts.
const HELLO: &str = r#"cat >hello.py <<'END'
import socket, ssl, sys, time
incoming, outgoing, context = ssl.MemoryBIO(), ssl.MemoryBIO(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
for host, name in zip(sys.argv[1::2], sys.argv[2::2]):
    try:
        context.wrap_bio(incoming, outgoing, server_hostname=name).do_handshake()
    except ssl.SSLWantReadError:
        hello = bytearray(outgoing.read())
    at = 44 + hello[43]
    at += 2 + int.from_bytes(hello[at : at + 2]) + 2
    hello[at + 2 : at + 2] = b"\xfa\xfa" + (4000).to_bytes(2) + bytes(4000)
    for start, end in (3, 5), (6, 9), (at, at + 2):
        hello[start:end] = (int.from_bytes(hello[start:end]) + 4004).to_bytes(end - start)
    peer = socket.create_connection((host, 443))
    try:
        peer.sendall(hello[:1200]), time.sleep(0.1), peer.sendall(hello[1200:])
        print({b"\x16": "hello", b"\x15": "alert"}[peer.recv(1)])
    except ConnectionError:
        print("reset")
END
python3 hello.py"#;

fn no_trick_with_names_or_addresses_gets_past_the_lists(tier: Tier) {
    in_world(|world| {
        let host = world.host(tier, "");
        host.add_with_key(&["secret", "add", "TOKEN", "--host", "leak.example.com"], super::KEY);
        let sandbox = host.create_by_cli(&["--allow", "a.example.org", "--secret", "TOKEN"]);
        assert_eq!(sandbox.run("env | grep -ci proxy; :"), "0");
        let pairs = format!(
            "a.example.org a.example.org a.example.org leak.example.com {PUBLIC} a.example.org leak.example.com leak.example.com"
        );
        // A host that is not allowed gets an alert, and no certificate, although it has a secret.
        assert_eq!(sandbox.run(&format!("{HELLO} {pairs}")), "hello\nreset\nalert\nalert");
        let refusals = sandbox.run("cat /dev/torpor-refusals");
        has(&refusals, "the connection to a.example.org:443 asks for leak.example.com");
        has(&refusals, &format!("{PUBLIC}:443 is not on the sandbox's allow list"));
        has(&sandbox.curl("https://leak.example.com"), "alert access denied");
        has(&sandbox.curl(&format!("--resolve a.example.org:80:{PUBLIC} a.example.org")), "allow list");

        has(&sandbox.curl("-H 'Host: leak.example.com' a.example.org"), "asks for leak.example.com");

        // A client may close its half first, and one that only writes learns that its peer has gone.
        let half = "import socket; s = socket.create_connection(('a.example.org', 80)); s.send(b'GET / HTTP/1.0\\r\\n\\r\\n'); s.shutdown(1); print(s.recv(15))";
        has(&sandbox.run(&format!("python3 -c \"{half}\"")), "200 OK");
        assert_eq!(world.requests().len(), 1);
        sandbox.run("! yes >/dev/tcp/a.example.org/8000");

        // Nothing is asked of any DNS server, and the guest's own servers still have every port.
        sandbox.run(&format!(
            "getent hosts leak.example.net; echo leak >/dev/udp/{PUBLIC}/53; ! getent hosts database"
        ));
        assert!(!world.lookups().contains("leak") && world.requests().is_empty());
        sandbox.run("echo mine >mine; python3 -m http.server 80 &>/dev/null & until curl -sf localhost/mine; do kill -0 $! || exit; sleep 0.2; done");
        assert_outcomes(&sandbox, &[("sandbox/mine", "mine"), ("a.example.org/mine", PASSED)]);

        sandbox.reboot();
        assert_outcomes(&sandbox, &[("a.example.org", PASSED), ("b.example.org", "allow list")]);
    });
}

fn a_sandbox_with_a_network_device_loses_it_to_the_gateway(tier: Tier) {
    wan::on_own_network(|| {
        let host = Host::on(tier, "");
        let sandbox = host.create_with(json!({ "network": "outbound" }));
        let ([open, closed], peer) = (wan::PORTS, wan::PUBLIC);
        let reach = |port| sandbox.run(&format!("timeout 5 head -1 </dev/tcp/{peer}/{port} 2>&1; :"));
        assert_eq!([reach(open), reach(closed)], [wan::HOST; 2]);
        let before = sandbox.snapshot();
        let reader =
            sandbox.begin(&format!("exec 3</dev/tcp/{peer}/{closed}; read -u 3; touch held; ! read -u 3"));
        sandbox.run("until [ -e held ]; do sleep 0.1; done");

        sandbox.set_gateway(json!({ "deny": [format!("{peer}:{closed}")] }));
        assert!(!wan::shell("ip link").contains("torpor-"));
        finish(reader);
        assert_eq!([reach(open) == wan::HOST, reach(closed) == wan::HOST], [true, false]);
        sandbox.rollback(&before);
        assert_eq!([reach(open) == wan::HOST, reach(closed) == wan::HOST], [true, false]);
        assert!(!wan::shell("ip link").contains("torpor-"));
    });
}

#[test]
fn a_guest_that_opens_connections_without_end_starves_nobody() {
    in_world(|world| {
        let host = world.host(Tier::stand_in(), "");
        let [greedy, other] = [(); 2].map(|()| host.create_by_cli(&["--allow", "*"]));
        let files = || std::fs::read_dir(format!("/proc/{}/fd", host.pid())).unwrap().count();
        let before = files();
        let flood = greedy.begin(
            "curl -s --parallel --parallel-immediate --parallel-max 300 -d x 'a.example.org/[1-300]' | wc -c",
        );
        let held = Vec::from_iter((0..256).map(|_| world.next_call()));
        has(&other.curl("a.example.org"), PASSED);
        assert!(world.requests().len() == 257 && files() < before + 256 + 16);
        // The rest have waited for their turn.
        held.into_iter().chain((256..300).map(|_| world.next_call())).for_each(|call| call.send("x"));
        assert_eq!(finish(flood).trim(), "300");

        greedy.run("curl -s 'private.example.org/[1-200]' >/dev/null");
        assert_eq!(host.log().matches(" refuse id=").count(), 60);
    });
}
