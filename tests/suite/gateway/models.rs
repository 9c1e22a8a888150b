//! Calling models.

use std::{
    io::{BufRead, BufReader},
    path::PathBuf,
};

use nix::sys::signal::SIGKILL;
use serde_json::{Value, json};

use super::{
    KEY, finish, has,
    world::{PRIVATE, in_world},
};
use crate::fixture::{Host, Tier, stdout, until};

tiers!(stand_in, qemu, real: [
    a_model_gets_a_key_that_the_guest_never_has,
    a_call_that_the_daemon_dies_in_fails_and_is_not_sent_again,
]);

/// The files under the state directory, and the archive, in which these bytes are.
fn search(host: &Host, archive: &[u8], wanted: &str) -> Vec<PathBuf> {
    let holds = |bytes: &[u8]| memchr::memmem::find(bytes, wanted.as_bytes()).is_some();
    let files =
        walkdir::WalkDir::new(&host.state).into_iter().flatten().filter(|found| found.file_type().is_file());
    // Only the template's root and the reserve of empty space are this large, and they are older than the key.
    let files = files.filter(|found| found.metadata().is_ok_and(|about| about.len() <= 256 << 20));
    let found = files.filter(|found| std::fs::read(found.path()).is_ok_and(|bytes| holds(&bytes)));
    let found = found.map(|found| found.path().strip_prefix(&host.state).unwrap().to_owned());
    found.chain(holds(archive).then(|| "the archive".into())).collect()
}

fn a_model_gets_a_key_that_the_guest_never_has(tier: Tier) {
    in_world(|world| {
        let host = world.host(tier, "");
        host.add_with_key(
            &["model", "add", "claude", "--api", "anthropic", "--url", "https://c.example.com:8443/v1/"],
            KEY,
        );
        stdout(host.cli(&["model", "add", "local", "--url", &format!("http://{PRIVATE}:8000/v1")]));
        let sandbox =
            host.create_with_gpt("https://api.example.com/v1", &["--model", "claude,local", "--keep-calls"]);
        assert_eq!(
            sandbox.run("echo $OPENAI_BASE_URL $ANTHROPIC_BASE_URL"),
            "http://gpt.torpor.internal/v1 http://claude.torpor.internal"
        );

        let bearer = format!("Bearer {KEY}");
        let usage = json!({ "text": "\"usage\":{\"prompt_tokens\":99}", "usage": { "prompt_tokens": 11, "completion_tokens": 7 } });
        let events = "data: {\"message\":{\"usage\":{\"input_tokens\":3,\"cache_read_input_tokens\":20,\"output_tokens\":1}}}\n\n\
                      data: {\"usage\":{\"output_tokens\":5}}\n\n";
        for (command, reply, sent) in [
            (
                "ask '{\"n\":1}'",
                usage.to_string(),
                json!({ "host": "api.example.com", "authorization": bearer, "version": "HTTP/2.0", "body": "{\"n\":1}" }),
            ),
            (
                "curl -sS --http2 -d 2 https://api.example.com/v1/responses",
                "two".into(),
                json!({ "path": "/v1/responses", "authorization": bearer }),
            ),
            (
                "curl -sS -H \"x-api-key: $ANTHROPIC_API_KEY\" -d 3 $ANTHROPIC_BASE_URL/v1/messages",
                events.into(),
                json!({ "host": "c.example.com:8443", "path": "/v1/messages", "x-api-key": KEY, "authorization": null, "version": "HTTP/1.1" }),
            ),
            (
                &format!("curl -sS -H 'Authorization: own' -d 4 {PRIVATE}:8000/v1/completions"),
                "four".into(),
                json!({ "authorization": "own" }),
            ),
        ] {
            let (client, call) = (sandbox.begin(command), world.next_call());
            sent.as_object()
                .unwrap()
                .iter()
                .for_each(|(key, value)| assert_eq!(call.request[key], *value, "{command}"));
            call.send(&reply);
            drop(call);
            assert_eq!(finish(client), reply);
        }
        let calls = sandbox.calls();
        let fields = ["number", "model", "status", "input_tokens", "output_tokens", "request", "error"];
        let rows = Value::from_iter(
            calls.iter().map(|call| Value::from_iter(fields.map(|field| call[field].clone()))),
        );
        assert_eq!(
            rows,
            json!([
                [1, "gpt", 200, 11, 7, { "n": 1 }, null], [2, "gpt", 200, null, null, 2, null],
                [3, "claude", 200, 23, 5, 3, null], [4, "local", 200, null, null, 4, null],
            ])
        );
        assert_eq!((&calls[0]["reply"], &calls[2]["reply"]), (&usage, &json!(events)));
        has(&stdout(host.cli(&["calls", &sandbox.id])), " TOKENS OUT ");

        // A server may repeat the key, in a header or split between two pieces of its reply.
        let echoed = sandbox.curl("-i $OPENAI_BASE_URL/models");
        assert_eq!(echoed.matches(&format!("Bearer {}", "*".repeat(KEY.len()))).count(), 2, "{echoed}");
        let (mut client, call) = (sandbox.begin("ask 5"), world.next_call());
        let mut lines = BufReader::new(client.stdout.take().unwrap()).lines();
        call.send(format!("wrong key:\n{}", &KEY[..10]));
        assert_eq!(lines.next().unwrap().unwrap(), "wrong key:");
        call.send(format!("{}\n", &KEY[10..]));
        assert_eq!(lines.next().unwrap().unwrap(), "*".repeat(KEY.len()));
        drop(call);
        finish(client);

        world.requests();
        for (arguments, words) in [
            ("gpt.torpor.internal/admin", "only paths under /v1/"),
            ("--path-as-is gpt.torpor.internal/v1/%2e%2e/admin", "only paths under /v1/"),
            ("other.torpor.internal/v1/", "no model named other"),
            ("https://api.example.com/admin", "not on the sandbox's allow list"),
            ("-H 'Host: evil.example.com' https://api.example.com/v1/models", "names another host"),
            ("http://api.example.com/v1/models", "not on the sandbox's allow list"),
        ] {
            has(&sandbox.curl(arguments), words);
        }
        assert_eq!(world.requests(), [Value::Null; 0]);

        // A pause writes all of the RAM that the guest has changed. The placeholder shows that the search can see that.
        sandbox.run("env >env; sleep 999 &>/dev/null &");
        sandbox.pause_and_settle();
        let archive = host.send("GET", &sandbox.route("/export"), "").body;
        let archive = zstd::decode_all(archive.strip_prefix(b"torpor archive 1\n").unwrap()).unwrap();
        assert!(search(&host, &archive, "torpor-model-gpt-placeholder").len() > 1);
        assert_eq!(search(&host, &archive, KEY), [PathBuf::from("gateway/secrets.json")]);
        let said = [
            host.log(),
            host.get("/v1/models").to_string(),
            sandbox.get("").to_string(),
            json!(sandbox.calls()).to_string(),
        ];
        assert!(!said.concat().contains(KEY));
    });
}

fn a_call_that_the_daemon_dies_in_fails_and_is_not_sent_again(tier: Tier) {
    in_world(|world| {
        let is_real = tier.is_real;
        let host = world.host(tier, "");
        let sandbox = host.create_with_gpt("https://api.example.com/v1", &[]);
        for (sleeps, last) in [(false, 2), (true, 4)].into_iter().filter(|(sleeps, _)| is_real || !sleeps) {
            // The second request is the client's own retry, on the same connection.
            let agent = "curl -sS -w ' %{http_code} %{num_connects}\n' -d hello https://api.example.com/v1/chat/completions{,}";
            stdout(host.cli(&["update", &sandbox.id, "--idle-ttl", if sleeps { "0.2" } else { "0" }]));
            sandbox.run(&format!("rm -f out; ({agent} >out.part 2>&1; mv out.part out) &>/dev/null &"));
            let lost = world.next_call();
            sandbox.is(if sleeps { "paused" } else { "running" }, "model");
            until("the call is on record", || {
                host.state.join(format!("gateway/sandboxes/{}/{}.json", sandbox.id, last - 1)).exists()
            });
            host.stop(SIGKILL);
            until("the call is dropped", || lost.is_abandoned());
            host.start();
            world.next_call().send("retried");
            let out = sandbox.run("until cat out; do sleep 0.1; done 2>/dev/null");
            assert!(out.contains("torpor_gateway") && out.ends_with(" 502 1\nretried 200 0"), "{out}");
            assert_eq!(world.requests().len(), 2);
            let calls = sandbox.calls();
            assert_eq!(
                (calls.len(), &calls[last - 2]["error"]),
                (last, &json!("the daemon stopped during the call"))
            );
        }
    });
}

#[test]
fn a_model_that_fails_or_is_removed_says_so_and_a_new_key_is_used_at_once() {
    in_world(|world| {
        let host = world.host(Tier::stand_in(), "");
        let sandbox = host.create_with_gpt("https://api.example.com:9/v1", &[]);
        has(
            &sandbox.curl("-w %{http_code} -d x $OPENAI_BASE_URL/x"),
            "Connection refused (os error 111)\",\"type\":\"torpor_gateway\"}}\n502",
        );
        host.add_with_key(&["model", "add", "gpt", "--url", "https://wrong.example/v1"], KEY);
        has(&sandbox.curl("-d x $OPENAI_BASE_URL/x"), "invalid peer certificate");
        assert_eq!(world.requests(), [Value::Null; 0]);

        host.add_with_key(&["model", "add", "gpt", "--url", "https://api.example.com/v1"], "sk-rotated");
        sandbox.set_gateway(
            json!({ "rules": [{ "host": "api.example.com", "path": "/v1/files*", "deny": true }] }),
        );
        has(&sandbox.curl("$OPENAI_BASE_URL/files/1"), "rule 1 of the sandbox denies");
        stdout(host.cli(&["export", &sandbox.id, "--output", "archive"]));
        for (options, models) in [(&[][..], json!([])), (&["--keep-keys"], json!(["gpt"]))] {
            let id = stdout(host.cli(&[&["import", "archive"], options].concat()));
            assert_eq!(host.sandbox(&json!({ "id": id.trim() })).get("")["gateway"]["models"], models);
        }

        let (client, call) = (sandbox.begin("ask x"), world.next_call());
        assert_eq!(call.request["authorization"], "Bearer sk-rotated");
        stdout(host.cli(&["model", "rm", "gpt"]));
        has(&finish(client), "no model named gpt");
        until("the call is dropped", || call.is_abandoned());
        assert!(
            sandbox.calls().iter().all(|call| call["error"].is_string() && call.get("request").is_none())
        );
    });
}
