//! A guest sleeps while its model thinks.

use std::{
    collections::BTreeMap,
    io::{BufRead, BufReader},
    process::Stdio,
};

use serde_json::json;

use super::{ASK, finish, has, world::in_world};
use crate::{
    fixture::{Tier, stdout, until},
    sleep::cramped,
};

tiers!(qemu, real: [
    a_waiting_agent_sleeps_and_no_timeout_of_its_own_fires,
    a_long_reply_is_delivered_in_parts_and_a_terminal_gets_each_at_once,
    eight_agents_think_at_once_where_two_cannot_be_awake,
]);

const LOCAL: &str = "http://127.0.0.1:8000/v1";

fn a_waiting_agent_sleeps_and_no_timeout_of_its_own_fires(tier: Tier) {
    in_world(|world| {
        let host = world.host(tier, "");
        let sandbox = host.create_with_gpt(LOCAL, &["--idle-ttl", "0.3", "--kill-unused", "60"]);
        let agent = "timeout 600 python3 -c 'import os, urllib.request as u
print(len(u.urlopen(os.environ[\"OPENAI_BASE_URL\"] + \"/x\", b\"hello\", timeout=4).read()))'";
        let (client, call) = (sandbox.begin(agent), world.next_call());
        call.send("the first token");
        sandbox.is("paused", "model");
        has(&stdout(host.cli(&["calls", &sandbox.id])), " waiting");

        // More of the reply does not wake it, however much, and nor is it unused.
        stdout(host.cli(&["update", &sandbox.id, "--kill-unused", "0.1"]));
        for _ in 0..20 {
            call.send("x".repeat(100_000));
            std::thread::sleep(std::time::Duration::from_millis(250));
        }
        stdout(host.cli(&["update", &sandbox.id, "--kill-unused", "0"]));
        assert_eq!(sandbox.events("resume", ""), 0);
        drop(call);
        assert_eq!((finish(client).trim(), sandbox.events("resume", "data has come")), ("2000015", 1));
        assert!(sandbox.calls()[0]["asleep_s"].as_f64().unwrap() >= 5.0);

        // Other work keeps it awake, and a pause that a user asked for is not ended by the reply.
        let (client, call) = (sandbox.begin("sleep 1000 & ask x; kill $!"), world.next_call());
        sandbox.is("running", "timer");
        sandbox.pause();
        call.send("kept");
        drop(call);
        until("the reply is whole", || sandbox.calls()[1]["duration_s"].is_number());
        sandbox.is("paused", "user");
        sandbox.resume();
        assert_eq!(finish(client), "kept");

        let before = sandbox.events("resume", "a timer is due");
        let timed = sandbox.exec(json!({ "command": format!("{ASK}; ask x"), "timeout_s": 6 }));
        assert_eq!(
            (&timed["timed_out"], sandbox.events("resume", "a timer is due") - before),
            (&json!(true), 1)
        );
        let call = world.next_call();
        until("the call is dropped", || call.is_abandoned());
    });
}

fn a_long_reply_is_delivered_in_parts_and_a_terminal_gets_each_at_once(tier: Tier) {
    in_world(|world| {
        for (config, option) in
            [("gateway.deliver_within = '2s'", "--"), ("gateway.deliver_within = '1h'", "--tty")]
        {
            let host = world.host(tier.clone(), config);
            let sandbox = host.create_with_gpt(LOCAL, &["--idle-ttl", "0.3"]);
            let mut exec = host.command(&["exec", option, &sandbox.id, &format!("{ASK}; ask x")]);
            let mut client = exec.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
            let (mut lines, call) =
                (BufReader::new(client.stdout.take().unwrap()).lines(), world.next_call());
            for token in ["one", "two"] {
                sandbox.is("paused", "model");
                call.send(format!("{token}\n"));
                assert_eq!(lines.next().unwrap().unwrap(), token);
            }
            let _input = client.stdin.take();
            drop(call);
            assert!(client.wait().unwrap().success());
        }
    });
}

/// The model answers only once all eight have called it, so they must all be waiting at the same time.
fn eight_agents_think_at_once_where_two_cannot_be_awake(tier: Tier) {
    in_world(|world| {
        let host = cramped(tier);
        let start = |_| {
            let sandbox = host.create_with_gpt(LOCAL, &[]);
            let agent = sandbox.begin(
                r#"said=$(cat /dev/torpor-id); for turn in 1 2; do said=$(ask "$said"); done; echo "$said""#,
            );
            // A second guest would otherwise have to wait for this one's turn to end.
            (sandbox, agent, world.next_call())
        };
        let (mut agents, mut calls) = (Vec::new(), BTreeMap::new());
        for (sandbox, agent, call) in (0..8).map(start) {
            calls.insert(sandbox.id.clone(), call);
            agents.push((sandbox, agent));
        }
        calls.into_iter().for_each(|(said, call)| call.send(format!("{said} once")));
        for call in Vec::from_iter((0..8).map(|_| world.next_call())) {
            call.send(format!("{} twice", call.request["body"].as_str().unwrap()));
        }
        for (sandbox, agent) in agents {
            assert_eq!(finish(agent), format!("{} once twice\n", sandbox.id));
        }
        assert!(world.requests().len() == 16 && host.log().matches("detail=\"to make room\"").count() >= 14);
    });
}
