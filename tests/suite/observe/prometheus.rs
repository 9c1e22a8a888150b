//! `/metrics`.

use std::{
    fs,
    io::Write,
    net::{TcpListener, TcpStream},
    os::unix::process::CommandExt,
    process::{Command, Stdio},
};

use serde_json::json;

use super::{Helper, alone, bare};
use crate::fixture::{Host, refused, stdout};

fn scrape(host: &Host) -> String {
    let reply = host.send("GET", "/metrics", "");
    assert_eq!((reply.status, &reply.headers["content-type"].as_bytes()[..10]), (200, &b"text/plain"[..]));
    reply.text()
}

#[track_caller]
fn value(text: &str, series: &str) -> f64 {
    let found =
        text.lines().find_map(|line| line.strip_prefix("torpor_")?.strip_prefix(series)?.strip_prefix(' '));
    found.unwrap_or_else(|| panic!("no {series} in {text}")).parse().unwrap()
}

#[test]
fn operations_vmms_and_the_host_are_exported_in_a_form_that_promtool_passes() {
    if !alone() {
        return;
    }
    let host = Host::plain();
    let sandbox = host.create();
    let order = host.inject("fail", "pause.frozen");
    assert_eq!(sandbox.post("/pause", json!({})).status, 500);
    let _ = fs::remove_file(order);
    sandbox.pause();
    sandbox.run("true");
    let mut command = Command::new("bash");
    command.arg0("cube-hypervisor").args(["-c", "read", "--sandbox-id", "a\"} 1\n\\"]);
    let _odd = Helper::spawn(command.stdin(Stdio::piped()));

    let text = scrape(&host);
    for (operation, count, failures) in
        [("create", 1, 0), ("pause", 2, 1), ("resume", 1, 0), ("exec", 1, 0), ("kill", 0, 0)]
    {
        let of = |name| value(&text, &format!(r#"operation_{name}{{operation="{operation}"}}"#));
        assert_eq!(
            [of("duration_seconds_count"), of("failures_total")],
            [count, failures].map(f64::from),
            "{operation}"
        );
    }
    let labels = format!(r#"pid="{}",kind="cloud-hypervisor",sandbox_id="{}""#, sandbox.pid(), sandbox.id);
    for series in [
        format!(r#"vmm_cpu_seconds_total{{{labels},threads="vcpu"}}"#),
        format!(r#"vmm_info{{{labels},version="53.0.0",state="running",stand_in="true"}}"#),
        format!(r#"vmm_device_total{{{labels},device="disk",counter="read_bytes"}}"#),
        format!("vmm_pss_bytes{{{labels}}}"),
        format!(r#"guest_pss_bytes{{sandbox_id="{}"}}"#, sandbox.id),
        format!(r#"guest_device_bytes_total{{sandbox_id="{}",device="disk",direction="read"}}"#, sandbox.id),
        r#"sandboxes{state="running"}"#.into(),
        "host_memory_available_bytes".into(),
    ] {
        assert!(value(&text, &series) > 0.0, "{series}");
    }
    assert!(value(&text, "vmms") == 2.0 && text.contains(r#"sandbox_id="a\"} 1\n\\""#), "{text}");

    fs::write(host.path("scraped"), text).unwrap();
    let scraped = fs::File::open(host.path("scraped")).unwrap();
    let checked = Command::new("promtool").args(["check", "metrics"]).stdin(scraped).output();
    assert_eq!(stdout(checked.expect("promtool is installed")), "");
}

#[test]
fn a_vm_that_lives_between_two_scrapes_has_its_cpu_time_counted() {
    if !alone() {
        return;
    }
    let host = Host::plain();
    let ended = || value(&scrape(&host), "ended_vmm_cpu_seconds_total");
    let cpu_seconds = |pid| {
        let clock = nix::time::clock_getcpuclockid(nix::unistd::Pid::from_raw(pid)).unwrap();
        std::time::Duration::from(clock.now().unwrap()).as_secs_f64()
    };
    let (before, paused) = (ended(), host.create());
    let first = cpu_seconds(paused.pid());
    paused.pause();
    let killed = host.create();
    let second = cpu_seconds(killed.pid());
    killed.kill();
    assert!(first > 0.0 && ended() - before >= first + second);
    assert!(
        value(&scrape(&host), &format!(r#"sandbox_cpu_seconds_total{{sandbox_id="{}"}}"#, paused.id))
            >= first
    );
    assert_eq!(paused.state(), "paused");
}

#[test]
fn the_tcp_listener_serves_nothing_else() {
    if !alone() {
        return;
    }
    let host = Host::configured("[metrics]\nlisten = '127.0.0.1:0'");
    let log = host.log();
    let address = log.split("serving http://").nth(1).unwrap().split('/').next().unwrap();
    let send = |request: &str| {
        let mut stream = TcpStream::connect(address).unwrap();
        write!(stream, "{request} HTTP/1.1\r\nhost: x\r\nconnection: close\r\n\r\n").unwrap();
        std::io::read_to_string(stream).unwrap()
    };
    assert_eq!(value(&send("GET /metrics"), "vmms"), 0.0);
    for request in ["GET /v1/vmms", "GET /v1/sandboxes", "POST /v1/sandboxes", "GET /openapi.json", "GET /"] {
        assert!(send(request).starts_with("HTTP/1.1 404"), "{request}");
    }
    assert!(send("POST /metrics").starts_with("HTTP/1.1 405"));
}

#[test]
fn a_metrics_port_that_is_taken_stops_the_start() {
    let (host, taken) = (bare(), TcpListener::bind("127.0.0.1:0").unwrap());
    host.configure(&format!("[metrics]\nlisten = '{}'", taken.local_addr().unwrap()));
    refused(&host.serve_command().output().unwrap(), 1, "metrics.listen");
    assert!(!host.socket.exists());
}
