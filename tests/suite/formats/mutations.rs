//! Stored files that have been tampered with.

use std::{fs, path::Path};

use proptest::{
    prelude::*,
    sample::{Index, select},
    test_runner::{RngSeed, TestRunner},
};
use serde_json::{Value, json};

use super::*;

/// In a tampered file, this stands for a directory beside the state directory.
const OUTSIDE: &str = "@outside";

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
fn tamper(host: &Host, format: u32, kind: usize, change: impl FnOnce(&Path)) -> bool {
    host.unpack_fixture(format);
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
        assert!(tamper(&host, 1, kind, |path| edit(path, pointer, value)), "{pointer}");
    }
    assert!(tamper(&host, 1, 4, |path| fs::File::create(path).unwrap().set_len(1 << 40).unwrap()));
    assert!(tamper(&host, 1, 1, |path| {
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
    let outcome =
        runner.run(&(select(vec![1, 3]), 0..7usize, Mutation::any()), |(format, kind, mutation)| {
            tamper(&Host::stopped(Tier::stand_in(), ""), format, kind, |path| mutation.apply(path));
            Ok(())
        });
    outcome.unwrap();
}
