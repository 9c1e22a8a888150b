//! Processes that outlive their requests.

use serde_json::json;

use super::text;
use crate::fixture::{Host, Tier, refused, stdout, until};

tiers!(stand_in, qemu, real: [
    a_process_takes_input_and_signals_and_is_read_from_any_offset,
    a_flood_is_kept_whole_on_the_disk,
]);

fn a_process_takes_input_and_signals_and_is_read_from_any_offset(tier: Tier) {
    let host = Host::on(tier, "");
    let sandbox = host.create();
    let script = "echo one; read line; echo $line >&2; cat; exit 5";
    let process = sandbox.process(stdout(host.cli(&["exec", "-di", &sandbox.id, script])).trim());
    let cli =
        |verb: &str, rest: &[&str]| host.cli(&[&["process", verb, &sandbox.id, &process.id], rest].concat());
    process.shows("one");
    assert!(stdout(host.cli(&["process", "ls", &sandbox.id])).contains("running"));
    refused(&cli("wait", &["-t", "0.1"]), 125, "still running");
    for _repeat in 0..2 {
        process.send("POST", "/input?token=t", "two\nthree").expect(204);
    }
    stdout(cli("input", &["--close"]));
    refused(&cli("wait", &[]), 5, "");
    let lines = process.lines("offset=2");
    assert_eq!([text(&lines, "stdout"), text(&lines, "stderr")], ["e\nthree", "two\n"]);
    assert_eq!(lines.last().unwrap()["exit"]["exit_code"], 5);
    assert_eq!(stdout(cli("logs", &[])), "one\nthree");
    refused(&cli("attach", &[]), 5, "two");
    process.send("GET", "/output?offset=14", "").refused(400, "bad_request", "past the end");
    process.send("POST", "/input", "late").refused(404, "process_not_found", "has ended");
    stdout(cli("kill", &[]));
    refused(&cli("logs", &[]), 1, "no process");

    let trapping =
        sandbox.start(json!({ "command": "trap 'exit 9' USR1; echo set; while sleep 1; do :; done" }));
    trapping.shows("set");
    trapping.send("POST", "/input", "x").refused(400, "bad_request", "input open");
    trapping.send("POST", "/signal", r#"{"signal": "MELT"}"#).refused(400, "bad_request", "not a signal");
    stdout(host.cli(&["process", "signal", &sandbox.id, &trapping.id, "usr1"]));
    assert_eq!(trapping.wait()["exit_code"], 9);
    assert_eq!(sandbox.start(json!({ "command": "sleep 1000", "timeout_s": 0.2 })).wait()["timed_out"], true);
}

fn a_flood_is_kept_whole_on_the_disk(tier: Tier) {
    let host = Host::on(tier, "");
    let sandbox = host.create();
    let all = String::from_iter((1..=400_000).map(|number| format!("{number}\n")));
    let unread = sandbox.start(json!({ "command": "seq 400000" }));
    unread.wait();
    if host.tier.is_real {
        sandbox.pause();
    }
    assert!(text(&unread.lines(""), "stdout") == all);
    assert!(stdout(host.cli(&["exec", "--session", "s", &sandbox.id, "seq 400000"])) == all);
}

#[test]
fn a_reader_that_stalls_holds_up_nobody_and_the_last_64_mib_are_kept() {
    let host = Host::plain();
    let sandbox = host.create();
    let process = sandbox.start(json!({ "command": "echo first; read; yes | head -c 80M", "stdin": true }));
    let mut stalled = host.command(&["process", "logs", "-f", &sandbox.id, &process.id]);
    let mut stalled = stalled.stdout(std::process::Stdio::piped()).spawn().unwrap();
    std::io::Read::read_exact(stalled.stdout.as_mut().unwrap(), &mut [0; 6]).unwrap();
    process.send("POST", "/input", "\n").expect(204);
    assert_eq!(process.wait()["exit_code"], 0);
    let kept = host.cli(&["process", "logs", &sandbox.id, &process.id]);
    assert!((64 << 20..66 << 20).contains(&kept.stdout.len()), "{}", kept.stdout.len());
    assert!(kept.stdout.rchunks_exact(2).all(|line| line == b"y\n") && !kept.stderr.is_empty());
    stalled.kill().and_then(|()| stalled.wait()).unwrap();
}

#[test]
fn neither_a_waiting_process_nor_its_follower_keeps_a_sandbox_awake() {
    let host = Host::plain();
    let sandbox = host.create();
    let process = sandbox.start(json!({ "command": "echo waiting; cat", "stdin": true }));
    let log = host.path("followed");
    let mut follower = host.command(&["process", "logs", "-f", &sandbox.id, &process.id]);
    let follower = follower
        .stdout(std::fs::File::create(&log).unwrap())
        .stderr(std::process::Stdio::piped())
        .spawn()
        .unwrap();
    until("it follows", || log.metadata().unwrap().len() > 0);
    host.send("PUT", &sandbox.route("/idle"), r#"{"idle_ttl_s": 0.2}"#).expect(200);
    sandbox.becomes("paused");
    sandbox.kill();
    refused(&follower.wait_with_output().unwrap(), 1, "was killed");
}

#[test]
fn only_so_many_processes_run_or_are_remembered() {
    let host = Host::plain();
    let sandbox = host.create();
    let request = json!({ "command": "exec cat", "stdin": true });
    let all = Vec::from_iter((0..256).map(|_| sandbox.start(request.clone())));
    sandbox.post("/processes", request).refused(409, "conflict", "256 processes");
    all[0].send("POST", "/input", vec![0; (1 << 20) + 1]).refused(413, "too_large", "1 MiB");
    all.iter().for_each(|process| drop(process.send("POST", "/signal", r#"{"signal": "9"}"#).expect(204)));
    until("64 are left", || sandbox.get("/processes").as_array().unwrap().len() == 64);
}
