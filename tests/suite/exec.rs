//! Commands and files.

use std::process::Stdio;

use serde_json::json;

use crate::fixture::{Host, Sandbox, Tier, stdout, until};

tiers!([
    a_command_gets_its_settings_and_gives_its_results,
    a_timeout_kills_the_group_and_keeps_the_output,
    commands_run_at_once,
    a_rollback_interrupts_a_command_and_the_next_one_works,
    a_slow_client_loses_no_output,
    files_go_in_and_out_unchanged,
]);

mod paused {
    use super::*;

    tiers!(qemu, real, real_cube: [a_command_lives_through_pauses_and_ends_where_its_client_is_not]);
}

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

fn a_command_lives_through_pauses_and_ends_where_its_client_is_not(tier: Tier) {
    let host = Host::on(tier, "");
    let sandbox = host.create();
    let count = |sandbox: &Sandbox| sandbox.run("pgrep -cf 'counted[=]' || true");
    let command =
        "counted=0; touch began; until [ -e done ]; do echo $((++counted)); done; echo end >&2; exit 3";
    let reply = std::thread::scope(|scope| {
        let counting = scope.spawn(|| sandbox.exec(json!({ "command": command })));
        sandbox.run("until [ -e began ]; do sleep 0.05; done");
        for _ in 0..3 {
            sandbox.pause();
            assert_eq!((sandbox.state(), counting.is_finished()), ("paused".into(), false));
            assert_eq!(count(&sandbox), "1");
        }
        let fork = host.sandbox(&sandbox.post("/fork", json!({})).expect(201)[0]);
        until("the fork's copy has ended", || count(&fork) == "0");
        sandbox.run("touch done");
        counting.join().unwrap()
    });
    let lines =
        Vec::<usize>::from_iter(reply["stdout"].as_str().unwrap().lines().map(|line| line.parse().unwrap()));
    assert!(!lines.is_empty() && lines == Vec::from_iter(1..=lines.len()));
    assert_eq!(
        (&reply["exit_code"], &reply["stderr"], &reply["truncated"]),
        (&json!(3), &json!("end\n"), &json!(false))
    );
    assert_eq!(sandbox.get("/processes"), json!([]));
}

fn a_rollback_interrupts_a_command_and_the_next_one_works(tier: Tier) {
    let host = Host::on(tier, "");
    let sandbox = host.create();
    std::thread::scope(|scope| {
        let command = json!({ "command": "touch began; while echo more; do sleep 0.01; done" });
        let endless = scope.spawn(|| sandbox.post("/exec", command));
        sandbox.run("until [ -e began ]; do sleep 0.05; done");
        // The snapshot has the command too, with less of its output.
        sandbox.rollback(&sandbox.snapshot());
        endless.join().unwrap().refused(409, "interrupted", "lost this command");
    });
    assert_eq!((sandbox.run("echo next"), sandbox.get("/processes")), ("next".into(), json!([])));
}

/// A detached process would wait 5 seconds for such a reader, and then drop output.
fn a_slow_client_loses_no_output(tier: Tier) {
    let host = Host::on(tier, "");
    let sandbox = host.create();
    let mut client = host.command(&["exec", &sandbox.id, "head -c 12000000 /dev/zero; touch finished"]);
    let client = client.stdout(Stdio::piped()).spawn().unwrap();
    assert_eq!(sandbox.run("sleep 8; ls finished 2>/dev/null || echo waiting"), "waiting");
    assert!(stdout(client.wait_with_output().unwrap()) == "\0".repeat(12_000_000));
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

#[test]
fn a_command_dies_once_the_daemon_has_restarted() {
    let host = Host::plain();
    let sandbox = host.create();
    let mut client = host.command(&["exec", &sandbox.id, "echo $$ >pid; sleep 1000"]);
    let mut client = client.stderr(Stdio::null()).spawn().unwrap();
    sandbox.run("until [ -s pid ]; do sleep 0.02; done");
    host.crash_and_restart();
    assert!(!client.wait().unwrap().success());
    until("the command is dead", || sandbox.run("cat /proc/$(cat pid)/cmdline 2>/dev/null; true").is_empty());
}

#[test]
fn plain_commands_do_not_count_against_the_limits_on_processes() {
    let host = Host::plain();
    let sandbox = host.create();
    sandbox.run("mkdir begun; mkfifo gate");
    std::thread::scope(|scope| {
        let sandbox = &sandbox;
        let wait = |at| {
            scope.spawn(move || sandbox.run(&format!("exec 3<>gate; : >begun/{at}; read -u3 -N1; echo {at}")))
        };
        let commands = Vec::from_iter((0..300).map(wait));
        sandbox.run("until [ $(ls begun | wc -l) = 300 ]; do sleep 0.5; done; printf %300s >gate");
        for (at, command) in commands.into_iter().enumerate() {
            assert_eq!(command.join().unwrap(), at.to_string());
        }
    });
}
