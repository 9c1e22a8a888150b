//! Forking an agent at its calls, and rewinding it.

use serde_json::{Value, json};

use super::{
    finish, has,
    world::{World, in_world},
};
use crate::fixture::{Sandbox, Stored, Tier, names, refused, stdout, until};

tiers!(qemu, real: [an_agent_is_forked_at_any_call_and_each_fork_gets_its_own_reply]);

/// It never retries, and makes all four calls on one TLS connection. Each call says all that it has heard.
const AGENT: &str = r#"cat >agent.py <<'END'
import http.client
model, heard = http.client.HTTPSConnection("api.example.com"), "start"
for turn in range(4):
    model.request("POST", "/v1/chat/completions", heard)
    heard += " " + model.getresponse().read().decode()
print(heard)
END
python3 agent.py &>out.part; mv out.part out"#;

#[track_caller]
fn answer(world: &World, heard: &str, reply: &str) {
    let call = world.next_call();
    assert_eq!(call.request["body"], heard);
    call.send(reply);
}

fn outcome(sandbox: &Sandbox) -> String {
    sandbox.run("until cat out; do sleep 0.1; done 2>/dev/null")
}

fn an_agent_is_forked_at_any_call_and_each_fork_gets_its_own_reply(tier: Tier) {
    in_world(|world| {
        let host = world.host(tier, "");
        let sandbox =
            host.create_with_gpt("https://api.example.com/v1", &["--keep-calls=3", "--idle-ttl", "1"]);
        let fork = |options: &[&str]| {
            let ids = stdout(host.cli(&[&["fork", &sandbox.id], options].concat()));
            Vec::from_iter(ids.lines().map(|id| host.sandbox(&json!({ "id": id }))))
        };
        let client = sandbox.begin(AGENT);
        answer(world, "start", "a");
        answer(world, "start a", "b");
        answer(world, "start a b", "c");

        // A fork of one that is waiting now has seen none of the reply that has begun.
        let last = world.next_call();
        sandbox.is("paused", "model");
        last.send("d");
        let waiting = fork(&[]).remove(0);
        answer(world, "start a b c", "forked");
        drop(last);
        assert_eq!([outcome(&sandbox), outcome(&waiting)], ["start a b c d", "start a b c forked"]);
        finish(client);
        // The command has no client in the fork, and so is a detached process there.
        until("it has ended", || waiting.get("/processes")[0]["exit"]["exit_code"] == 0);
        waiting.kill();

        let kept =
            Vec::from_iter(sandbox.calls().iter().map(|call| json!([call["has_checkpoint"], call["reply"]])));
        assert_eq!(Value::from(kept), json!([[false, null], [true, "b"], [true, "c"], [true, "d"]]));
        refused(
            &host.cli(&["fork", &sandbox.id, "--call", "1"]),
            1,
            "no checkpoint of call 1; those of calls 2 to 4 are kept",
        );
        let added = |kept: &Value| {
            let stored = Stored::of(&host.state.join("templates").join(kept["id"].as_str().unwrap()));
            stored.pages().last().unwrap().metadata().unwrap().len()
        };
        let sizes =
            Vec::from_iter(host.get("/v1/usage")["snapshots"]["each"].as_array().unwrap().iter().map(added));
        eprintln!("bytes of RAM that each checkpoint added: {sizes:?}");
        assert!(sizes.len() == 3 && sizes.iter().all(|size| *size < 4 << 20));
        assert_eq!(host.get("/v1/templates").as_array().unwrap().len(), 1);

        host.crash_and_restart();
        let forks = fork(&["--call", "3", "--count", "2"]);
        for (call, reply) in [world.next_call(), world.next_call()].into_iter().zip(["x", "y"]) {
            assert_eq!(call.request["body"], "start a b");
            call.send(reply);
        }
        [(); 2].into_iter().for_each(|()| world.next_call().send("end"));
        let mut outcomes = Vec::from_iter(forks.iter().map(outcome));
        outcomes.sort();
        assert_eq!(outcomes, ["start a b x end", "start a b y end"]);
        assert_eq!(Vec::from_iter(forks[0].calls().iter().map(|call| call["number"].clone())), [3, 4]);

        sandbox.is("paused", "idle");
        stdout(host.cli(&["rollback", &sandbox.id, "--call", "4"]));
        answer(world, "start a b c", "again");
        assert_eq!(outcome(&sandbox), "start a b c again");
        assert_eq!(world.requests().len(), 10);

        // Only a call to a model is sent again.
        sandbox.set_gateway(json!({ "allow": ["shop.example.com"] }));
        sandbox.run("rm out; (curl -sS -d order shop.example.com &>out.part; mv out.part out) &>/dev/null &");
        let order = world.next_call();
        has(&outcome(&fork(&[])[0]), "torpor_gateway");
        order.send("done");
        drop(order);
        assert_eq!((outcome(&sandbox).as_str(), world.requests().len()), ("done", 1));

        host.sandboxes().iter().for_each(Sandbox::kill);
        until("the calls are gone", || names(&host.state.join("gateway/sandboxes")).is_empty());
        assert_eq!(names(&host.state.join("templates")).len(), 1);
    });
}
