//! A daemon that is short of descriptors or of memory.

use std::{os::unix::process::CommandExt, process::Command};

use nix::sys::{
    resource::{Resource::RLIMIT_NOFILE, setrlimit},
    signal::SIGTERM,
};
use serde_json::json;

use crate::{
    fixture::{Host, Sandbox, refused, until},
    limits::{begin, peak_memory, reply},
};

fn serve_with_files(host: &Host, count: u64) -> Command {
    let mut serve = host.serve_command();
    // SAFETY: this makes one system call.
    unsafe { serve.pre_exec(move || Ok(setrlimit(RLIMIT_NOFILE, count, count)?)) };
    serve
}

#[test]
fn a_daemon_with_too_few_descriptors_for_its_vmms_does_not_start_and_ends_none() {
    let host = Host::configured("admission.memory_budget = '64G'");
    let fleet: Vec<_> = (0..70).map(|_| host.create()).collect();
    fleet[60..].iter().for_each(|sandbox| drop(sandbox.pause()));
    host.stop(SIGTERM);
    let vmms = host.processes();
    for count in [24, 64, 128, 256] {
        let mut daemon = serve_with_files(&host, count).stderr(std::process::Stdio::piped()).spawn().unwrap();
        until("it gives up", || daemon.try_wait().unwrap().is_some() || host.processes() != vmms);
        let _ = daemon.kill();
        refused(&daemon.wait_with_output().unwrap(), 1, "LimitNOFILE=");
        assert_eq!(host.processes(), vmms);
    }
    host.start_with(serve_with_files(&host, 400));
    fleet[..60].iter().for_each(|sandbox| sandbox.becomes("running"));
    assert_eq!(host.processes(), vmms);
    fleet.iter().for_each(|sandbox| drop(sandbox.pause()));
}

#[test]
fn a_record_that_cannot_be_read_is_not_taken_for_damaged() {
    let host = Host::plain();
    let sandbox = host.create();
    let pid = sandbox.pid();
    host.stop(SIGTERM);
    for name in ["record.json", "vm/machine.json"] {
        let (record, aside) = (sandbox.dir().join(name), host.path("aside"));
        std::fs::rename(&record, &aside).unwrap();
        // A regular file, any read of whose start gives EIO.
        std::os::unix::fs::symlink("/proc/self/mem", &record).unwrap();
        let mut daemon = host.serve_command().stderr(std::process::Stdio::piped()).spawn().unwrap();
        until("it gives up", || daemon.try_wait().unwrap().is_some() || host.processes().is_empty());
        let _ = daemon.kill();
        refused(&daemon.wait_with_output().unwrap(), 1, "check the disk");
        std::fs::rename(aside, record).unwrap();
    }
    host.start();
    sandbox.becomes("running");
    assert_eq!(sandbox.pid(), pid);
}

#[test]
fn creates_are_refused_while_pauses_and_kills_still_have_descriptors() {
    let host = Host::configured("admission.memory_budget = '64G'");
    host.allow_files(288);
    let (made, turned_down): (Vec<_>, Vec<_>) =
        (0..120).map(|_| host.post("/v1/sandboxes", json!({}))).partition(|reply| reply.status == 201);
    assert!(made.len() >= 10 && !turned_down.is_empty());
    turned_down.into_iter().for_each(|reply| reply.refused(503, "busy", "LimitNOFILE="));
    let fleet = host.sandboxes();
    let all_at_once = |work: fn(&Sandbox)| {
        std::thread::scope(|scope| fleet.iter().for_each(|sandbox| drop(scope.spawn(move || work(sandbox)))));
    };
    all_at_once(|sandbox| drop(sandbox.pause()));
    all_at_once(|sandbox| drop(sandbox.run("true")));
    all_at_once(|sandbox| sandbox.kill());
}

#[test]
fn a_moment_with_no_descriptors_loses_no_sandbox() {
    for step in
        ["start.spawned", "start.recorded", "start.resumed", "start.greeted", "pause.frozen", "commit.synced"]
    {
        let host = Host::configured("timeouts.guest = '1s'");
        let sandbox = host.create();
        sandbox.run("echo kept >file");
        let verb = if step.starts_with("start") {
            sandbox.pause_and_settle();
            "/resume"
        } else {
            "/pause"
        };
        let order = host.inject("hold", step);
        host.steps();
        let asked = begin(&host, &format!("POST {}", sandbox.route(verb)), "");
        until("the step is reached", || host.arrivals(step) == 1);
        host.allow_files(3);
        std::fs::remove_file(order).unwrap();
        let answer = reply(asked);
        host.allow_files(1024);
        if answer.status != 200 {
            assert!(!answer.text().contains("damaged"), "{step}: {}", answer.text());
        }
        assert_eq!(sandbox.run("cat file"), "kept", "{step}");
    }
}

#[test]
fn buffered_output_is_bounded_for_all_commands_together() {
    let host = Host::plain();
    let (sandbox, before) = (host.create(), peak_memory(&host));
    let command = json!({ "command": "head -c 8M /dev/zero; head -c 8M /dev/zero >&2" }).to_string();
    let exec = format!("POST {}", sandbox.route("/exec"));
    // No client reads until every command has ended, so the daemon cannot let go of any output.
    let asked: Vec<_> = (0..20).map(|_| begin(&host, &exec, &command)).collect();
    let mut lengths: Vec<usize> = asked
        .iter()
        .map(|asked| {
            let head =
                std::io::BufRead::lines(std::io::BufReader::with_capacity(1, asked)).map(Result::unwrap);
            head.into_iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok()).unwrap()
        })
        .collect();
    lengths.sort_unstable();
    assert!(lengths[0] < 96 << 20 && lengths[19] > 96 << 20, "some are cut, and some whole: {lengths:?}");
    assert!(peak_memory(&host) - before < 256 << 20, "{}", peak_memory(&host) - before);
    assert_eq!(sandbox.run("echo short replies are whole"), "short replies are whole");
    drop(asked);
    let whole = sandbox.exec(json!({ "command": "head -c 8M /dev/zero" }));
    assert_eq!((whole["stdout"].as_str().unwrap().len(), &whole["truncated"]), (8 << 20, &json!(false)));
}
