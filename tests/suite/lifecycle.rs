//! Create, pause, resume and kill, and the figures that they leave.

use std::{fs, os::unix::fs::MetadataExt, path::Path};

use nix::sys::signal::SIGTERM;
use serde_json::{Value, json};

use crate::fixture::{Host, Tier, until};

tiers!([
    state_survives_cycles_and_restarts,
    pause_resume_and_kill_are_idempotent,
    sizes_agree_with_stat,
    totals_never_fall,
    full_snapshots_serve_where_asked_for,
]);

fn state_survives_cycles_and_restarts(tier: Tier) {
    let host = Host::on(tier, "");
    let (running, paused) = (host.create_with(json!({ "env": { "KEPT": "yes" } })), host.create());
    for cycle in 0..3 {
        for sandbox in [&running, &paused] {
            sandbox.run(&format!("echo {} {cycle} >>diary", sandbox.id));
            let pid = sandbox.pid();
            sandbox.pause();
            assert!(!Path::new(&format!("/proc/{pid}")).exists() || cycle > 0, "a pause ends the VMM");
        }
        running.resume();
        let (pid, sizes) = (running.pid(), paused.get("/snapshot-sizes"));
        if cycle == 0 {
            host.stop(SIGTERM);
        }
        host.crash_and_restart();
        running.becomes("running");
        assert_eq!((running.pid(), paused.state()), (pid, "paused".into()));
        assert_eq!(paused.get("/snapshot-sizes")["pause_seq"], sizes["pause_seq"]);
    }
    for sandbox in [&running, &paused] {
        assert_eq!(sandbox.run("cat diary"), format!("{0} 0\n{0} 1\n{0} 2", sandbox.id));
    }
    assert_eq!(running.run("echo $KEPT"), "yes");
}

fn pause_resume_and_kill_are_idempotent(tier: Tier) {
    let host = Host::on(tier, "");
    let sandbox = host.create();
    let pid = sandbox.pid();
    sandbox.resume();
    assert_eq!((sandbox.pid(), &sandbox.get("")["snapshot_dir"]), (pid, &Value::Null));
    assert_eq!(sandbox.pause(), sandbox.pause());
    sandbox.kill();
    sandbox.kill();
    host.send("GET", &sandbox.route(""), "").refused(404, "sandbox_not_found", &sandbox.id);
}

fn sizes_agree_with_stat(tier: Tier) {
    let host = Host::on(tier, "");
    let sandbox = host.create();
    assert_eq!(sandbox.get("/snapshot-sizes"), Value::Null);
    for pause_seq in 1..=2 {
        sandbox.run("head -c 1000000 /dev/urandom >>data && sync data");
        let paths = fs::read_dir(sandbox.pause_and_settle().dir).unwrap().map(|entry| entry.unwrap().path());
        let is_counted = |path: &std::path::PathBuf| {
            ![".root", ".boot", "machine.json"].iter().any(|end| path.to_str().unwrap().ends_with(end))
        };
        let files: Vec<_> = paths.filter(is_counted).map(|path| path.metadata().unwrap()).collect();
        let inherited = |file: &fs::Metadata| {
            file.nlink() > files.iter().filter(|other| other.ino() == file.ino()).count() as u64
        };
        let allocated = |wanted: &dyn Fn(&fs::Metadata) -> bool| -> u64 {
            let inodes: std::collections::HashMap<_, _> = files
                .iter()
                .filter(|file| wanted(file))
                .map(|file| (file.ino(), file.blocks() * 512))
                .collect();
            inodes.values().sum()
        };
        let sizes = sandbox.get("/snapshot-sizes");
        for (key, expected) in [
            ("logical_bytes", files.iter().map(fs::Metadata::len).sum()),
            ("inherited_bytes", files.iter().filter(|file| inherited(file)).map(fs::Metadata::len).sum()),
            ("disk_bytes", allocated(&|file| !inherited(file))),
            ("cumulative_bytes", allocated(&|_| true)),
            ("files", files.len() as u64),
            ("generations", 1),
            ("pause_seq", pause_seq),
        ] {
            assert_eq!(sizes[key], expected, "{key} in {sizes}");
        }
        assert!(sizes["disk_bytes"].as_u64().unwrap() > pause_seq * 1_000_000);
        sandbox.resume();
        let mut now = sandbox.get("/snapshot-sizes");
        now["exclusive_bytes"] = sizes["exclusive_bytes"].clone();
        assert_eq!(now, sizes);
    }
}

fn totals_never_fall(tier: Tier) {
    let host = Host::on(tier, "");
    let sandbox = host.create();
    let read = || {
        let metrics = sandbox.get("/metrics");
        let written = metrics["devices"]["disk"]["write_bytes"].as_u64().unwrap();
        (metrics["cpu_seconds"].as_f64().unwrap(), written, metrics["private_bytes"].as_u64().unwrap())
    };
    let mut before = (0.0, 0, 0);
    for cycle in 0..3 {
        sandbox.run("head -c 500000 /dev/urandom >data && sync data");
        let running = read();
        sandbox.pause();
        if cycle == 1 {
            host.crash_and_restart();
        }
        let paused = read();
        assert!(before.0 < running.0 && running.0 <= paused.0, "{before:?} {running:?} {paused:?}");
        assert!(running.1 <= paused.1 && before.1 + 500_000 <= paused.1, "{before:?} {running:?} {paused:?}");
        assert!(running.2 > 0 && paused.2 == 0);
        before = paused;
    }
}

fn full_snapshots_serve_where_asked_for(tier: Tier) {
    let host = Host::on(tier, "snapshots.method = 'full'");
    assert_eq!(host.get("/v1/health")["snapshot_method"], "full");
    let sandbox = host.create();
    for _ in 0..2 {
        sandbox.run("echo x >>marks");
        sandbox.pause();
        assert_eq!(sandbox.get("/snapshot-sizes")["written_bytes"], sandbox.get("")["memory_bytes"]);
    }
    // Each method restores the other's snapshots.
    for config in ["", "snapshots.method = 'full'"] {
        host.configure(config);
        host.crash_and_restart();
        sandbox.run("echo x >>marks");
        sandbox.pause();
    }
    assert_eq!(sandbox.run("wc -l <marks"), "4");
}

#[test]
fn an_idle_sandbox_is_paused_or_killed_but_a_busy_one_is_not() {
    let host = Host::plain();
    let (busy, forever) = (host.create(), host.create());
    std::thread::scope(|scope| {
        let gate = host.path("gate");
        let waiting = format!("touch {0}.reached; until [ -e {0} ]; do sleep 0.02; done", gate.display());
        scope.spawn(|| busy.run(&{ waiting }));
        until("the command runs", || gate.with_extension("reached").exists());
        host.send("PUT", &busy.route("/idle"), json!({ "idle_ttl_s": 0.05 }).to_string()).expect(200);

        let doomed = host.create_with(json!({ "idle_ttl_s": 0.3, "idle_action": "kill" }));
        host.create_with(json!({ "idle_ttl_s": 0.3 })).becomes("paused");
        until("it is killed", || host.send("GET", &doomed.route(""), "").status == 404);
        assert_eq!(busy.state(), "running");
        fs::write(gate, "").unwrap();
    });
    busy.becomes("paused");
    assert_eq!(forever.state(), "running");
}

/// The reply is written in batches.
#[test]
fn a_long_listing_is_whole_and_oldest_first() {
    let host = Host::plain();
    let mut made = vec![];
    for count in [0, 1, 64, 65] {
        made.resize_with(count, || {
            let sandbox = host.create();
            sandbox.pause();
            sandbox.id
        });
        assert_eq!(host.sandboxes().into_iter().map(|listed| listed.id).collect::<Vec<_>>(), made);
    }
}
