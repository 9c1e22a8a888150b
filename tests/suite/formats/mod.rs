//! Stored formats: earlier ones and newer ones.

mod mutations;

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use nix::sys::signal::{SIGKILL, SIGTERM};
use serde_json::{Value, json};

use crate::{
    fixture::{Host, Sandbox, Tier, expected_hash, name_of, refused, signal, stdout, until},
    fsck::census,
};

/// Never made again. A release that changes a format adds an archive of its own beside it.
const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stores");
/// Two pages of the paused sandbox's RAM. The second was zeroed over what the snapshot has there.
const PAGES: std::ops::Range<u64> = 4096..4098;

impl Host {
    /// A stopped daemon, with the fixture for its state directory.
    pub fn from_fixture() -> Self {
        let host = Self::stopped(Tier::stand_in(), "");
        host.unpack_fixture(1);
        host
    }

    fn unpack_fixture(&self, format: u32) {
        let _ = fs::remove_dir_all(&self.state);
        fs::create_dir(&self.state).unwrap();
        stdout(
            Command::new("tar")
                .args(["--no-same-owner", "-xzf", &format!("{FIXTURES}/format-{format}.tar.gz"), "-C"])
                .arg(&self.state)
                .output()
                .unwrap(),
        );
    }

    pub fn find_stored(&self, name: &str) -> PathBuf {
        census(&self.state).into_keys().find(|path| path.ends_with(name)).unwrap()
    }

    /// The entry whose record has `words` in it.
    fn find_entry(&self, words: &str) -> PathBuf {
        let mut records = census(&self.state).into_keys().filter(|path| path.ends_with("record.json"));
        records
            .find(|path| fs::read_to_string(path).unwrap().contains(words))
            .unwrap()
            .parent()
            .unwrap()
            .into()
    }

    fn in_role(&self, role: &str) -> Sandbox<'_> {
        let views = self.get("/v1/sandboxes");
        self.sandbox(views.as_array().unwrap().iter().find(|view| view["metadata"]["role"] == role).unwrap())
    }

    /// One file of each kind.
    fn stored_files(&self) -> [PathBuf; 7] {
        let manifest = |entry: &Path| {
            ["vm/manifest.json", "vm/snapshot/manifest.json"]
                .map(|name| entry.join(name))
                .into_iter()
                .find(|path| path.exists())
        };
        let [sandbox, template] =
            ["\"role\":\"paused\"", "\"name\":\"default\""].map(|words| self.find_entry(words));
        [
            sandbox.join("record.json"),
            sandbox.join("vm/machine.json"),
            self.find_stored("cape.json"),
            template.join("record.json"),
            manifest(&sandbox).unwrap(),
            manifest(&template).unwrap(),
            template.join("digests.json"),
        ]
    }
}

#[test]
#[ignore = "writes the archive that TORPOR_NEW_FIXTURE names"]
fn make_a_fixture() {
    let host = Host::stopped(Tier::stand_in(), "");
    let [pool, cape] = ["pool", "cape"].map(|name| host.path(name));
    fs::create_dir(&pool).unwrap();
    let script = r#"printf '#!/bin/sh\nexec python3 "%s" "%s" "$@"\n' "$1" "$2" >"$0"; chmod +x "$0"
                    printf token >"$2/token"; chmod 600 "$2/token"; touch "$2/calls""#;
    let fake = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fake_cape.py");
    stdout(Command::new("sh").args(["-c", script]).arg(&cape).arg(fake).arg(&pool).output().unwrap());
    let settings = json!({ "snapshots": { "merge_threshold": 0 }, "cape": {
        "binary": cape, "controller_url": "http://127.0.0.1:9", "token_file": pool.join("token"), "pool": "gpus",
        "user": "test", "meta_root": host.path("meta"), "workspace_root": host.path("work"),
        "node_address": "127.0.0.1", "ports": "19900-19910", "watch_interval": "100ms",
    } });
    ["meta", "work"].iter().for_each(|name| fs::create_dir(host.path(name)).unwrap());
    host.configure(&toml::to_string(&settings).unwrap());
    host.start();

    let leased = host.create_with(json!({ "backend": "cape", "metadata": { "role": "leased" } }));
    fs::write(pool.join("req-000001/state"), "EXPIRED").unwrap();
    until("it is released", || read(&leased.dir().join("cape.json"))["released"] == true);
    let failed = host.create_with(json!({ "metadata": { "role": "failed" } }));
    failed.run("echo saved >file");
    failed.probe().write(PAGES, 7);
    failed.post("/snapshots", json!({ "name": "warm" })).expect(201);
    signal(failed.pid(), SIGKILL);
    failed.becomes("failed");

    host.configure("");
    host.crash_and_restart();
    let labels = json!({ "role": "paused", "team": "données" });
    let paused = host.create_with(
        json!({ "template": "warm", "metadata": labels, "env": { "KEPT": "yes" }, "idle_ttl_s": 3600 }),
    );
    paused.run("echo paused >>file");
    paused.probe().write(PAGES.start + 1..PAGES.end, 0);
    paused.pause_and_settle();
    // A packed layer, under one that is not.
    host.configure("snapshots.pack_after = '1ms'");
    host.crash_and_restart();
    host.has_packed(&paused, 1);
    host.configure("");
    host.crash_and_restart();
    paused.run("true");
    paused.pause_and_settle();
    fs::write(host.create_volume("data", "1G").join("file"), "shared").unwrap();
    fs::write(host.path("key"), "not-a-real-key").unwrap();
    stdout(host.cli(&["model", "add", "gpt", "--url", "https://example.com/v1", "--key-file", "key"]));
    stdout(host.cli(&["secret", "add", "TOKEN", "--host", "example.org", "--key-file", "key"]));
    host.stop(SIGTERM);
    let archive = std::path::absolute(std::env::var("TORPOR_NEW_FIXTURE").unwrap()).unwrap();
    let mut tar = Command::new("tar");
    tar.args(["--sparse", "--owner=0", "--group=0", "--numeric-owner", "--exclude=*.sock", "-czf"])
        .arg(archive);
    tar.args(["sandboxes", "templates", "volumes", "gateway/secrets.json"]);
    stdout(tar.current_dir(&host.state).output().unwrap());
}

fn read(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// Gives the file an inode of its own, since a manifest may be a link.
fn replace(path: &Path, contents: impl AsRef<[u8]>) {
    fs::remove_file(path).unwrap();
    fs::write(path, contents).unwrap();
}

fn edit(path: &Path, pointer: &str, value: Value) {
    let mut stored = read(path);
    *stored.pointer_mut(pointer).unwrap() = value;
    replace(path, stored.to_string());
}

#[track_caller]
fn assert_whole(paused: &Sandbox) {
    assert_eq!(paused.run("cat file"), "saved\npaused");
    assert_eq!(
        paused.probe().hash(PAGES),
        expected_hash(PAGES, |page| if page == PAGES.start { 7 } else { 0 })
    );
}

#[test]
fn format_1_opens_whole_and_resumes() {
    opens_whole_and_resumes(1);
}

#[test]
fn format_2_opens_whole_and_resumes() {
    opens_whole_and_resumes(2);
}

#[test]
fn format_3_opens_whole_and_resumes() {
    opens_whole_and_resumes(3);
}

#[test]
fn a_crash_or_a_failure_at_any_step_of_a_migration_loses_nothing() {
    for format in [1, 2] {
        let host = Host::stopped(Tier::stand_in(), "");
        host.unpack_fixture(format);
        host.start();
        let steps = std::collections::BTreeSet::from_iter(host.steps());
        assert!(steps.contains("migrate.committed"));
        host.stop(SIGTERM);
        let is_tried = |step: &&String| step.starts_with("migrate.") || step.starts_with("commit.");
        for (step, verb) in steps.iter().filter(is_tried).flat_map(|step| [(step, "crash"), (step, "fail")]) {
            host.unpack_fixture(format);
            // Each start gets one directory further, until the fault has met them all.
            for _ in 0..if verb == "crash" { 4 } else { 0 } {
                let order = host.inject(verb, step);
                let mut daemon = host.serve_command().stderr(std::process::Stdio::null()).spawn().unwrap();
                until("it has crashed or serves", || {
                    !order.exists() || crate::fixture::request(&host.socket, "GET", "/v1/health", "").is_ok()
                });
                daemon.kill().and_then(|()| daemon.wait()).unwrap();
                let _ = fs::remove_file(order);
                assert!(host.fsck(&[]).1.iter().all(|found| found.starts_with("orphan")), "{step}");
            }
            (verb == "fail").then(|| host.inject(verb, step));
            host.start();
            assert_whole(&host.in_role("paused"));
            assert_eq!(
                host.create_with(json!({ "template": "warm" })).run("cat file"),
                "saved",
                "{verb} at {step}"
            );
            host.sandboxes().iter().for_each(Sandbox::kill);
            host.stop(SIGTERM);
        }
    }
}

#[test]
fn an_old_sandbox_whose_memory_is_damaged_is_left_as_it_is_until_it_is_mended() {
    let host = Host::stopped(Tier::stand_in(), "");
    host.unpack_fixture(2);
    let dir = host.find_entry("\"role\":\"paused\"");
    let (path, hidden) = (dir.join("vm/snapshot/state.json"), host.path("hidden"));
    fs::rename(&path, &hidden).unwrap();
    let before = census(&dir);
    host.start();
    host.in_role("paused").post("/resume", json!({})).refused(500, "snapshot_damaged", "state.json");
    assert!(before.iter().all(|(path, was)| path.ends_with("machine.json") || census(&dir)[path] == *was));
    fs::rename(hidden, path).unwrap();
    assert_whole(&host.in_role("paused"));
}

#[test]
fn format_1_can_be_packed_before_it_ever_resumes() {
    let host = Host::from_fixture();
    host.configure("snapshots.pack_after = '1ms'");
    host.start();
    host.has_packed(&host.in_role("paused"), 1);
    assert_eq!(host.fsck(&[]), (0, vec![]));
    assert_whole(&host.in_role("paused"));
}

fn opens_whole_and_resumes(format: u32) {
    let host = Host::stopped(Tier::stand_in(), "");
    host.unpack_fixture(format);
    assert_eq!(host.fsck(&[]), (0, vec![]));
    host.start();
    let [paused, failed, leased] = ["paused", "failed", "leased"].map(|role| host.in_role(role));
    let view = paused.get("");
    assert_eq!(
        json!([
            view["state"],
            view["template"],
            view["metadata"]["team"],
            view["idle_ttl_s"],
            view["pause_seq"]
        ]),
        json!(["paused", "warm", "données", 3600.0, format.min(2)])
    );
    assert!(paused.get("/snapshot-sizes")["written_bytes"].as_u64().unwrap() > 0);
    assert!(paused.get("/metrics")["cpu_seconds"].as_f64().unwrap() > 0.0);
    for _ in 0..2 {
        assert_whole(&paused);
        assert_eq!(paused.run("echo $KEPT"), "yes");
        paused.pause_and_settle();
        host.crash_and_restart();
    }

    failed.post("/resume", json!({})).refused(409, "sandbox_failed", "signal 9");
    failed.rollback("warm");
    assert_eq!(
        (failed.run("cat file"), failed.probe().hash(PAGES)),
        ("saved".into(), expected_hash(PAGES, |_| 7))
    );
    leased.post("/exec", json!({ "command": "true" })).refused(409, "sandbox_failed", "EXPIRED");
    assert_eq!(leased.get("")["cape"]["request_id"], "req-000001");
    assert_eq!(host.get("/v1/templates/warm")["sandbox"], failed.id);
    assert_eq!(host.create().run("ls"), "");
    if format >= 3 {
        assert_eq!(fs::read_to_string(host.files_of_volume("data").join("file")).unwrap(), "shared");
        assert!(stdout(host.cli(&["model", "ls"])).contains("https://example.com/v1   yes"));
        assert!(stdout(host.cli(&["secret", "ls"])).contains("TOKEN   example.org"));
    }
    assert_eq!(host.fsck(&[]), (0, vec![]));
}

fn latest_format(path: &Path) -> u32 {
    match name_of(path) {
        "manifest.json" => 3,
        "machine.json" => 2,
        _ => 1,
    }
}

#[test]
fn every_file_that_torpor_writes_has_a_format() {
    let host = Host::plain();
    let sandbox = host.create();
    sandbox.snapshot();
    sandbox.pause_and_settle();
    // The VMM's state and plain RAM are described by the manifest beside them.
    let files = census(&host.state)
        .into_keys()
        .filter(|path| ![".state", ".mem"].iter().any(|end| name_of(path).ends_with(end)));
    let mut checked = 0;
    for path in files {
        match name_of(&path) {
            name if name.ends_with(".pages") || name.ends_with(".disk") => {
                assert_eq!(fs::read(&path).unwrap().rchunks(4).nth(2), Some(&[2, 0, 0, 0][..]))
            }
            name if name.ends_with(".boot") => {
                let mut archive = tar::Archive::new(fs::File::open(&path).unwrap());
                let first = archive.entries().unwrap().next().unwrap().unwrap();
                assert_eq!(serde_json::from_reader::<_, serde_json::Value>(first).unwrap()["format"], 1);
            }
            _ => assert_eq!(read(&path)["format"], latest_format(&path)),
        }
        checked += 1;
    }
    assert!(checked >= 10);
}

#[test]
fn a_newer_format_of_each_kind_is_refused_and_left_alone() {
    for kind in 0..7 {
        let host = Host::stopped(Tier::stand_in(), "");
        host.unpack_fixture(3);
        let path = &host.stored_files()[kind];
        // A later release may lay its files out in any way.
        replace(path, r#"{"format":4,"unheard_of":true}"#);
        let orphan = host.find_entry("\"role\":\"failed\"").join("record.draft");
        fs::write(&orphan, "").unwrap();
        let before = census(&host.state);
        let found = vec![host.finding("newer", path), host.finding("orphan", &orphan)];
        assert_eq!((host.fsck(&["--remove-orphans"]), census(&host.state)), ((4, found), before.clone()));

        let known = latest_format(path);
        let words =
            format!("{} has format 4, and this torpor reads up to {known}; upgrade torpor", path.display());
        if kind < 5 {
            refused(&host.serve_command().output().unwrap(), 1, &words);
            assert_eq!(census(&host.state), before);
            continue;
        }
        host.start();
        match kind {
            5 => host.post("/v1/sandboxes", json!({})).refused(409, "snapshot_incompatible", "has format 4"),
            // Only fsck reads digests.
            _ => drop(host.create()),
        }
        let after = census(&host.state);
        assert!(before.iter().all(|(path, was)| path.ends_with("machine.json") || after[path] == *was));
    }
}

#[test]
fn records_saved_by_a_windows_editor_are_read() {
    for format in [1, 3] {
        let host = Host::stopped(Tier::stand_in(), "");
        host.unpack_fixture(format);
        for path in host.stored_files() {
            replace(&path, format!("\u{feff}{:#}\n", read(&path)).replace('\n', "\r\n"));
        }
        assert_eq!(host.fsck(&[]), (0, vec![]));
        host.start();
        assert_whole(&host.in_role("paused"));
    }
}
