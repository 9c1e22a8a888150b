//! Stored formats: the first ones, newer ones and mutated ones.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use nix::sys::signal::{SIGKILL, SIGTERM};
use proptest::{
    prelude::*,
    sample::{Index, select},
    test_runner::{RngSeed, TestRunner},
};
use serde_json::{Value, json};

use crate::{
    fixture::{Host, Sandbox, Tier, expected_hash, refused, signal, stdout, until},
    fsck::census,
};

/// Never made again. A release that changes a format adds an archive of its own beside it.
const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stores");
/// Two pages of the paused sandbox's RAM. The second was zeroed over what the snapshot has there.
const PAGES: std::ops::Range<u64> = 4096..4098;

/// In a tampered file, this stands for a directory beside the state directory.
const OUTSIDE: &str = "@outside";

impl Host {
    /// A stopped daemon, with the fixture for its state directory.
    pub fn from_fixture() -> Self {
        let host = Self::stopped(Tier::stand_in().unwrap(), "");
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
        let [sandbox, template] =
            ["\"role\":\"paused\"", "\"name\":\"default\""].map(|words| self.find_entry(words));
        [
            sandbox.join("record.json"),
            sandbox.join("vm/machine.json"),
            self.find_stored("cape.json"),
            template.join("record.json"),
            sandbox.join("vm/snapshot/manifest.json"),
            template.join("vm/snapshot/manifest.json"),
            template.join("digests.json"),
        ]
    }
}

#[test]
fn make_a_fixture() {
    if std::env::var_os("TORPOR_NEW_FIXTURE").is_none() {
        return crate::fixture::skip("writes the archive that TORPOR_NEW_FIXTURE names").unwrap_or_default();
    }
    let host = Host::stopped(Tier::stand_in().unwrap(), "");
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
    host.stop(SIGTERM);
    let archive = std::path::absolute(std::env::var("TORPOR_NEW_FIXTURE").unwrap()).unwrap();
    let mut tar = Command::new("tar");
    tar.args(["--sparse", "--owner=0", "--group=0", "--numeric-owner", "--exclude=*.sock", "-czf"])
        .arg(archive);
    stdout(tar.args(["sandboxes", "templates"]).current_dir(&host.state).output().unwrap());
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
fn format_1_can_be_packed_before_it_ever_resumes() {
    let host = Host::from_fixture();
    host.configure("snapshots.pack_after = '1ms'");
    host.start();
    host.has_packed(&host.in_role("paused"), 1);
    assert_eq!(host.fsck(&[]), (0, vec![]));
    assert_whole(&host.in_role("paused"));
}

fn opens_whole_and_resumes(format: u32) {
    let host = Host::stopped(Tier::stand_in().unwrap(), "");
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
        json!(["paused", "warm", "données", 3600.0, format])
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
    assert_eq!(host.fsck(&[]), (0, vec![]));
}

#[test]
fn every_file_that_torpor_writes_has_a_format() {
    let host = Host::plain();
    let sandbox = host.create();
    sandbox.snapshot();
    sandbox.pause_and_settle();
    // The VMM's own files, and plain images, are described by the manifest beside them.
    let described = ["config.json", "state.json", "base.mem", "disk.img"];
    let files =
        census(&host.state).into_keys().filter(|path| !described.iter().any(|name| path.ends_with(name)));
    let mut checked = 0;
    for path in files {
        match path.file_name().unwrap().to_str().unwrap() {
            name if name.starts_with("pages-") => {
                assert_eq!(fs::read(&path).unwrap().rchunks(4).nth(2), Some(&[1, 0, 0, 0][..]))
            }
            name => assert_eq!(read(&path)["format"], if name == "manifest.json" { 2 } else { 1 }),
        }
        checked += 1;
    }
    assert!(checked >= 10);
}

#[test]
fn a_newer_format_of_each_kind_is_refused_and_left_alone() {
    for kind in 0..7 {
        let host = Host::from_fixture();
        let path = &host.stored_files()[kind];
        // A later release may lay its files out in any way.
        replace(path, r#"{"format":3,"unheard_of":true}"#);
        let orphan = host.find_entry("\"role\":\"failed\"").join("record.draft");
        fs::write(&orphan, "").unwrap();
        let before = census(&host.state);
        let found = vec![host.finding("newer", path), host.finding("orphan", &orphan)];
        assert_eq!((host.fsck(&["--remove-orphans"]), census(&host.state)), ((4, found), before.clone()));

        let known = if path.ends_with("manifest.json") { 2 } else { 1 };
        let words =
            format!("{} has format 3, and this torpor reads up to {known}; upgrade torpor", path.display());
        if kind < 4 {
            refused(&host.serve_command().output().unwrap(), 1, &words);
            assert_eq!(census(&host.state), before);
            continue;
        }
        host.start();
        match kind {
            4 => host.in_role("paused").post("/resume", json!({})).refused(
                409,
                "snapshot_incompatible",
                &words,
            ),
            5 => host.post("/v1/sandboxes", json!({})).refused(409, "snapshot_incompatible", "has format 3"),
            // Only fsck reads digests.
            _ => drop(host.create()),
        }
        let after = census(&host.state);
        assert!(before.iter().all(|(path, was)| path.ends_with("machine.json") || after[path] == *was));
    }
}

#[test]
fn records_saved_by_a_windows_editor_are_read() {
    let host = Host::from_fixture();
    for path in host.stored_files() {
        replace(&path, format!("\u{feff}{:#}\n", read(&path)).replace('\n', "\r\n"));
    }
    assert_eq!(host.fsck(&[]), (0, vec![]));
    host.start();
    assert_whole(&host.in_role("paused"));
}

/// Holds the daemon and fsck to the promise, once `path` has been tampered with. Says whether fsck objected.
fn is_refused(host: &Host, path: &Path, paused: &Path) -> bool {
    let name = path.file_name().unwrap().to_str().unwrap();
    let (status, found) = host.fsck(&[]);
    let entry: PathBuf = path.strip_prefix(&host.state).unwrap().components().take(2).collect();
    assert!(
        [0, 4].contains(&status) && found.iter().all(|found| found.contains(entry.to_str().unwrap())),
        "{found:?}"
    );
    if found.iter().any(|found| found.starts_with("newer")) {
        return true;
    }

    host.start();
    let sandbox = host.sandbox(&json!({ "id": paused.file_name().unwrap().to_str() }));
    let (resumed, created) = (sandbox.post("/resume", json!({})), host.post("/v1/sandboxes", json!({})));
    for reply in [&resumed, &created].into_iter().filter(|reply| reply.status >= 300) {
        let text = reply.text();
        let is_named = status == 4 && (text.contains(name) || text.contains("/vm/"));
        // A record that asks for more than there is need not be damaged.
        assert!(is_named || text.contains("no_memory"), "{text}");
    }
    if resumed.status == 200 {
        assert!(status == 0 || !path.starts_with(paused), "fsck found {found:?}, and it ran");
        assert_eq!(
            sandbox.probe().hash(PAGES),
            expected_hash(PAGES, |page| if page == PAGES.start { 7 } else { 0 })
        );
        sandbox.pause();
    }
    assert_eq!(host.send("GET", "/metrics", "").status, 200);
    for sandbox in host.sandboxes() {
        host.send("DELETE", &sandbox.route(""), "").expect(204);
    }
    host.stop(SIGTERM);
    assert!(!host.log().contains("panicked") && host.processes().is_empty());
    status == 4
}

/// Gives whether the file was refused.
fn tamper(host: &Host, kind: usize, change: impl FnOnce(&Path)) -> bool {
    host.unpack_fixture(1);
    let (path, paused) = (&host.stored_files()[kind], host.find_entry("\"role\":\"paused\""));
    let outside = host.path("outside");
    fs::create_dir_all(&outside).and_then(|()| fs::write(outside.join("file"), "mine")).unwrap();
    let before = census(&outside);
    change(path);
    if path.metadata().is_ok_and(|about| about.is_file() && about.len() < 1 << 20)
        && let Ok(text) = fs::read_to_string(path)
    {
        replace(path, text.replace(OUTSIDE, outside.to_str().unwrap()));
    }
    let is_refused = is_refused(host, path, &paused);
    assert_eq!(census(&outside), before);
    is_refused
}

#[test]
fn files_that_parse_and_make_no_sense_are_refused() {
    let host = Host::from_fixture();
    let most = u64::MAX;
    let stamp = json!({ "stamp": { "bytes": 64 << 20, "modified": 0 } });
    for (kind, pointer, value) in [
        (0, "/idle_ttl/secs", json!(most)),
        (0, "/traits/shape/memory", json!(most)),
        (1, "/sizes/pause_seq", json!(most)),
        (1, "/totals/cpu/total/secs", json!(most)),
        (2, "/meta_dir", json!(OUTSIDE)),
        (2, "/request", json!("--all")),
        (3, "/name", json!("\u{1b}[2J")),
        (4, "/diff", json!([[0, most], [0, most]])),
        (4, "/diff", json!([[most - 1, most]])),
        (4, "/diff", json!([[8192, 4096]])),
        (4, "/nonces/0", json!("another")),
        (4, "/files", json!({ "snapshot/base.mem": stamp, "@outside/file": { "hash": "0" } })),
        (4, "/files/snapshot~1base.mem", json!({ "hash": "0" })),
        (4, "/files", json!({})),
        (6, "/files", json!({ "../../../../outside/file": "0" })),
    ] {
        assert!(tamper(&host, kind, |path| edit(path, pointer, value)), "{pointer}");
    }
    assert!(tamper(&host, 4, |path| fs::File::create(path).unwrap().set_len(1 << 40).unwrap()));
    assert!(tamper(&host, 1, |path| {
        fs::remove_file(path).unwrap();
        nix::unistd::mkfifo(path, nix::sys::stat::Mode::S_IRWXU).unwrap();
    }));
}

#[derive(Clone, Debug)]
enum Mutation {
    FlipBit(Index, u8),
    Cut(Index),
    Set(Index, Value),
    Drop(Index),
    RenameKey(Index, &'static str),
}

/// The pointer of every value inside `value`.
fn pointers(value: &Value) -> Vec<String> {
    let children: Vec<_> = match value {
        Value::Object(fields) => fields.iter().map(|(key, child)| (key.replace('/', "~1"), child)).collect(),
        Value::Array(items) => items.iter().enumerate().map(|(at, child)| (at.to_string(), child)).collect(),
        _ => Vec::new(),
    };
    let below = |(key, child)| {
        pointers(child).into_iter().chain([String::new()]).map(move |rest| format!("/{key}{rest}"))
    };
    children.into_iter().flat_map(below).collect()
}

impl Mutation {
    fn any() -> impl Strategy<Value = Self> {
        // Should a check fail, none of these leads out of the test's own directory.
        let texts = ["", OUTSIDE, "snapshot/disk.img", "a\0b"];
        let keys = ["", OUTSIDE, "snapshot/disk.img", "../../../../outside/file"];
        let numbers = [0, 1, 4095, 1 << 32, 1 << 40, i64::MAX.cast_unsigned(), u64::MAX];
        let shapes = [json!(null), json!(-1), json!(1e300), json!([]), json!({}), json!([[0, u64::MAX]])];
        let value = prop_oneof![
            2 => select(numbers.to_vec()).prop_map(Value::from),
            1 => select(texts.to_vec()).prop_map(Value::from),
            1 => select(shapes.to_vec()),
        ];
        prop_oneof![
            3 => (any::<Index>(), 0..8u8).prop_map(|(at, bit)| Self::FlipBit(at, bit)),
            1 => any::<Index>().prop_map(Self::Cut),
            8 => (any::<Index>(), value).prop_map(|(at, value)| Self::Set(at, value)),
            2 => any::<Index>().prop_map(Self::Drop),
            2 => (any::<Index>(), select(keys.to_vec())).prop_map(|(at, key)| Self::RenameKey(at, key)),
        ]
    }

    fn apply(self, path: &Path) {
        let (mut bytes, mut value) = (fs::read(path).unwrap(), read(path));
        let pointers = pointers(&value);
        let mut take = |at: Index, new_key: Option<&str>| {
            let (parent, key) = at.get(&pointers).rsplit_once('/').unwrap();
            match value.pointer_mut(parent).unwrap() {
                Value::Object(fields) => {
                    let taken = fields.remove(&key.replace("~1", "/"));
                    fields.extend(new_key.map(String::from).zip(taken));
                }
                items => drop(items.as_array_mut().unwrap().remove(key.parse().unwrap())),
            }
            value.to_string().into_bytes()
        };
        match self {
            Self::FlipBit(at, bit) => *at.get_mut(&mut bytes) ^= 1 << bit,
            Self::Cut(at) => bytes.truncate(at.index(bytes.len())),
            Self::Set(at, value) => return edit(path, at.get::<String>(&pointers), value),
            Self::Drop(at) => bytes = take(at, None),
            Self::RenameKey(at, key) => bytes = take(at, Some(key)),
        }
        replace(path, bytes);
    }
}

/// `TORPOR_FUZZ_CASES` and `TORPOR_FUZZ_SEED` make longer and other runs.
#[test]
fn a_mutated_file_is_refused_by_name_or_harmless() {
    let setting = |name, default| std::env::var(name).map_or(default, |value| value.parse().unwrap());
    let mut runner = TestRunner::new(ProptestConfig {
        cases: setting("TORPOR_FUZZ_CASES", 48),
        rng_seed: RngSeed::Fixed(setting("TORPOR_FUZZ_SEED", 1).into()),
        max_shrink_iters: 0,
        failure_persistence: None,
        ..Default::default()
    });
    let outcome = runner.run(&(0..7usize, Mutation::any()), |(kind, mutation)| {
        tamper(&Host::stopped(Tier::stand_in().unwrap(), ""), kind, |path| mutation.apply(path));
        Ok(())
    });
    outcome.unwrap();
}
