//! Starting the daemon: its config, its socket and its claim on the state directory.

use std::{
    fs,
    os::unix::{
        fs::PermissionsExt,
        net::{UnixDatagram, UnixListener},
    },
};

use nix::sys::signal::SIGTERM;
use serde_json::json;

use crate::fixture::{Host, Tier, refused, torpor, until};

fn stopped(config: &str) -> Host {
    Host::stopped(Tier::stand_in(), config)
}

#[test]
fn the_socket_and_the_state_are_private_and_systemd_is_told() {
    let mut host = stopped("");
    let systemd = UnixDatagram::bind(host.path("notify")).unwrap();
    host.env.push(("NOTIFY_SOCKET".into(), host.path("notify").display().to_string()));
    host.start();
    let mut message = [0; 64];
    let len = systemd.recv(&mut message).unwrap();
    assert_eq!(message[..len].trim_ascii(), b"READY=1");
    let mode = |path: &std::path::Path| path.metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!((mode(&host.socket), mode(&host.state)), (0o660, 0o700));
    host.stop(SIGTERM);
    assert!(!host.socket.exists());
}

#[test]
fn a_second_daemon_is_refused_and_the_first_is_unharmed() {
    let host = Host::plain();
    let sandbox = host.create();
    for (state, socket, words) in [
        (&host.state, &host.path("other.sock"), "another torpor daemon is using the state directory"),
        (&host.path("other"), &host.socket, "another daemon is listening"),
        (&host.path("other"), &host.path("torpor.toml"), "is not a socket"),
    ] {
        let mut second = torpor();
        second
            .args(["serve", "--config", "/dev/null", "--vmm", "sim", "--state-dir"])
            .arg(state)
            .arg("--socket")
            .arg(socket);
        refused(&second.output().unwrap(), 1, words);
    }
    assert!(!host.path("other").exists() && !host.path("other.sock").exists());
    assert_eq!(sandbox.run("echo fine"), "fine");
}

#[test]
fn a_lock_and_a_socket_that_a_dead_daemons_child_still_holds_are_waited_for() {
    let host = stopped("");
    fs::create_dir(&host.state).unwrap();
    let (lock, socket) = (fs::File::open(&host.state).unwrap(), UnixListener::bind(&host.socket).unwrap());
    lock.lock().unwrap();
    let waits = || {
        until("the daemon waits", || host.arrivals("daemon.waiting") > 0);
        host.steps();
    };
    std::thread::scope(|scope| {
        scope.spawn(|| host.start());
        waits();
        drop(lock);
        host.steps();
        waits();
        drop(socket);
    });
    assert_eq!(host.create().run("echo fine"), "fine");
}

#[test]
fn a_bad_config_names_its_cause_and_changes_nothing() {
    let host = stopped("");
    for (config, words) in [
        (&b"stat_dir = 'x'"[..], "unknown field `stat_dir`"),
        (b"[admission]\nmemory_budget = 'lots'", "\"lots\" is not a size"),
        (b"timeouts.guest = '0s'", "timeouts.guest must be more than zero"),
        (b"socket = ", "line 1"),
        (b"\xff\xfes\0", "not UTF-8"),
    ] {
        fs::write(host.path("torpor.toml"), config).unwrap();
        refused(&host.serve_command().output().unwrap(), 1, words);
    }
    assert!(!host.state.exists() && !host.socket.exists());
}

#[test]
fn a_config_saved_on_windows_is_read() {
    let host = Host::configured("\u{feff}[admission]\r\nmemory_budget = \"1 GiB\"\r\n");
    assert_eq!(host.get("/v1/health")["memory"]["budget_bytes"], 1 << 30);
}

#[test]
fn every_line_of_the_sample_config_is_accepted() {
    let sample = include_str!("../../systemd/torpor.toml");
    let uncommented: Vec<_> = sample
        .lines()
        .map(|line| {
            line.strip_prefix('#')
                .filter(|rest| rest.contains(" = ") && !rest.starts_with(' '))
                .unwrap_or(line)
        })
        .collect();
    assert!(uncommented.iter().any(|line| line.starts_with("merge_threshold")));
    // The sample's own ports and files are not this test's to use.
    let config = uncommented
        .join("\n")
        .replace("127.0.0.1:3000", "127.0.0.1:0")
        .replace("127.0.0.1:3443", "127.0.0.1:0")
        .replace("127.0.0.1:9464", "127.0.0.1:0");
    let (mut host, made) = (stopped(""), rcgen::generate_simple_self_signed(["localhost".into()]).unwrap());
    std::fs::write(host.path("e2b-cert.pem"), made.cert.pem()).unwrap();
    std::fs::write(host.path("e2b-cert.key"), made.signing_key.serialize_pem()).unwrap();
    host.configure(&config.replace("/etc/torpor/e2b-cert", host.path("e2b-cert").to_str().unwrap()));
    host.env.push(("TORPOR_E2B_API_KEY".into(), "key".into()));
    host.start();
    assert_eq!(host.create().run("echo up"), "up");
}

#[test]
fn a_missing_vmm_is_named_and_the_stand_in_is_never_picked_unasked() {
    let mut host = stopped("");
    host.tier.vmm = host.path("nonesuch");
    refused(&host.serve_command().output().unwrap(), 1, "cannot find the VMM");
    assert!(!host.state.exists());

    host.tier.vmm = "/bin/false".into();
    host.start();
    assert_eq!(host.get("/v1/health")["status"], "degraded");
    host.post("/v1/templates", json!({ "kernel": "/bin/false" })).refused(
        503,
        "vmm_unavailable",
        "exited with status 1",
    );
    assert_eq!(host.get("/v1/templates"), json!([]));
}

#[test]
fn a_newer_format_is_refused_and_left_alone() {
    let host = Host::plain();
    let path = host.create().dir().join("record.json");
    host.stop(SIGTERM);
    let record = fs::read_to_string(&path).unwrap();
    fs::write(&path, record.replace("\"format\":1", "\"format\":99")).unwrap();
    refused(&host.serve_command().output().unwrap(), 1, "has format 99");
    fs::write(&path, record).unwrap();
    host.start();
    host.sandboxes()[0].becomes("running");
}
