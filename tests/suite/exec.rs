//! Commands and files.

use serde_json::json;

use crate::fixture::{Host, Tier, until};

tiers!([
    a_command_gets_its_settings_and_gives_its_results,
    a_timeout_kills_the_group_and_keeps_the_output,
    commands_run_at_once,
    a_pause_interrupts_a_command_and_the_next_one_works,
    files_go_in_and_out_unchanged,
]);

fn a_command_gets_its_settings_and_gives_its_results(tier: Tier) {
    let host = Host::on(tier, "");
    let sandbox = host.create_with(json!({ "env": { "A": "sandbox", "B": "sandbox" } }));
    let awkward = "$(id) `id` 'é\" \n;";
    let reply = sandbox.exec(json!({
        "command": "shopt -q login_shell && printf '%s|' \"$A\" \"$B\" \"$PWD\" \"$PATH\"; printf 'a\\xffb' >&2; exit 3",
        "cwd": "/usr",
        "env": { "B": awkward, "PATH": "/usr/bin:/bin:/mine" },
    }));
    let stdout = format!("sandbox|{awkward}|/usr|/usr/bin:/bin:/mine|");
    assert_eq!(
        reply,
        json!({ "exit_code": 3, "stdout": stdout, "stderr": "a\u{fffd}b", "timed_out": false, "truncated": false })
    );
    assert_eq!(sandbox.exec(json!({ "command": "kill -TERM $$" }))["exit_code"], 143);
    assert_eq!(sandbox.run("cat; sleep 1000 & echo left"), "left");
    sandbox.post("/exec", json!({ "command": "true", "cwd": "/nowhere" })).refused(
        400,
        "bad_request",
        "/nowhere",
    );
    sandbox.post("/exec", json!({ "command": "true", "user": "nonesuch" })).refused(
        400,
        "bad_request",
        "nonesuch",
    );
}

fn a_timeout_kills_the_group_and_keeps_the_output(tier: Tier) {
    let timeout_s = if tier.is_real { 8 } else { 2 };
    let host = Host::on(tier, "");
    let sandbox = host.create();
    let reply = sandbox
        .exec(json!({ "command": "sleep 1000 & echo $! >pid; echo so far; wait", "timeout_s": timeout_s }));
    assert_eq!(
        (&reply["exit_code"], &reply["timed_out"], &reply["stdout"]),
        (&json!(124), &json!(true), &json!("so far\n"))
    );
    until("the child is dead", || sandbox.run("cat /proc/$(cat pid)/cmdline 2>/dev/null; true").is_empty());
    assert_eq!(sandbox.exec(json!({ "command": "exit 124" }))["timed_out"], false);
}

fn commands_run_at_once(tier: Tier) {
    let host = Host::on(tier, "");
    let sandbox = host.create();
    sandbox.run("mkfifo pipe");
    std::thread::scope(|scope| {
        let reader = scope.spawn(|| sandbox.run("cat pipe"));
        sandbox.run("echo met >pipe");
        assert_eq!(reader.join().unwrap(), "met");
    });
}

fn a_pause_interrupts_a_command_and_the_next_one_works(tier: Tier) {
    let host = Host::on(tier, "");
    let sandbox = host.create();
    for cycle in 0..3 {
        std::thread::scope(|scope| {
            let command = format!("touch began{cycle}; while echo more; do sleep 0.01; done");
            let endless = {
                let sandbox = &sandbox;
                scope.spawn(move || sandbox.post("/exec", json!({ "command": command })))
            };
            sandbox.run(&format!("until [ -e began{cycle} ]; do sleep 0.05; done"));
            sandbox.pause();
            endless.join().unwrap().refused(409, "interrupted", "was paused");
        });
        assert_eq!(sandbox.run("echo next"), "next");
    }
}

fn files_go_in_and_out_unchanged(tier: Tier) {
    let host = Host::on(tier, "");
    let sandbox = host.create();
    let mut random = fastrand::Rng::with_seed(1);
    let contents: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(700_000).collect();
    let files = |method, rest: &str, body: &[u8]| {
        host.send(method, &sandbox.route(&format!("/files{rest}")), body.to_vec())
    };

    let entry = files("PUT", "?path=new/dir/a%20%26b&mode=750", &contents).expect(200);
    assert_eq!(
        (&entry["name"], &entry["size_bytes"], &entry["mode"]),
        (&json!("a &b"), &json!(700_000), &json!(0o750))
    );
    sandbox.pause();
    files("POST", "/rename?path=new/dir/a%20%26b&to=new/c", b"").expect(200);
    assert!(files("GET", "?path=new/c", b"").body == contents);
    assert_eq!(files("GET", "/list?path=new", b"").expect(200).as_array().unwrap().len(), 2);
    files("GET", "?path=new", b"").refused(400, "bad_request", "not a regular file");
    files("DELETE", "?path=new", b"").expect(204);
    files("GET", "/stat?path=new", b"").refused(404, "file_not_found", "new");
}

#[test]
fn output_past_the_limit_is_cut_and_the_command_still_ends() {
    let host = Host::plain();
    let reply = host.create().exec(json!({ "command": "yes | head -c 9000000; echo done >&2" }));
    assert_eq!(reply["stdout"].as_str().unwrap().len(), 8 << 20);
    assert_eq!(
        (&reply["truncated"], &reply["stderr"], &reply["exit_code"]),
        (&json!(true), &json!("done\n"), &json!(0))
    );
}

#[test]
fn a_command_dies_with_its_client() {
    let host = Host::plain();
    let sandbox = host.create();
    let mut client = host.command(&["exec", &sandbox.id, "echo $$ >pid; sleep 1000"]).spawn().unwrap();
    sandbox.run("until [ -s pid ]; do sleep 0.02; done");
    client.kill().and_then(|()| client.wait()).unwrap();
    until("the command is dead", || sandbox.run("cat /proc/$(cat pid)/cmdline 2>/dev/null; true").is_empty());
}
