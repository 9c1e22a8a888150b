//! `torpor fsck`.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::{FileExt, MetadataExt, symlink},
    path::{Path, PathBuf},
    process::Output,
    sync::atomic::{AtomicBool, Ordering},
};

use nix::sys::signal::{SIGKILL, SIGTERM};
use serde_json::{Value, json};

use crate::fixture::{Host, Stored, Tier, names, refused, request, stdout, until};

tiers!(stand_in, qemu, real: [a_vmm_that_no_sandbox_owns_is_ended_and_an_owned_one_is_not]);

impl Host {
    pub fn fsck_output(&self, flags: &[&str]) -> Output {
        let mut command = self.command(&["fsck", "--config", "torpor.toml"]);
        command.args(flags).arg("--state-dir").arg(&self.state).output().unwrap()
    }

    /// Gives the exit status and the report.
    #[track_caller]
    pub fn fsck_report(&self, flags: &[&str]) -> (i32, Value) {
        let output = self.fsck_output(&[flags, &["--json"]].concat());
        let report = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
        (output.status.code().unwrap(), report)
    }

    /// Gives the exit status, and each finding's kind and path.
    #[track_caller]
    pub fn fsck(&self, flags: &[&str]) -> (i32, Vec<String>) {
        let (status, report) = self.fsck_report(flags);
        assert_eq!(report["ok"], status == 0);
        let findings = report["findings"].as_array().unwrap().iter().map(|found| {
            let kind = if found["removed"] == true { "removed" } else { found["kind"].as_str().unwrap() };
            format!("{kind} {}", found["path"].as_str().unwrap())
        });
        (status, findings.collect())
    }

    pub fn template_dir(&self, name: &str) -> PathBuf {
        self.state.join("templates").join(self.get(&format!("/v1/templates/{name}"))["id"].as_str().unwrap())
    }

    /// A finding as [`Self::fsck`] gives it.
    pub fn finding(&self, kind: &str, path: &Path) -> String {
        format!("{kind} {}", path.strip_prefix(&self.state).unwrap().display())
    }
}

/// Changes if any file is made, removed, replaced or written.
pub fn census(dir: &Path) -> BTreeMap<PathBuf, (u64, u64, i64, i64)> {
    let paths = walkdir::WalkDir::new(dir).into_iter().map(|found| found.unwrap().into_path());
    let files =
        paths.map(|path| (path.symlink_metadata().unwrap(), path)).filter(|(about, _)| !about.is_dir());
    files.map(|(about, path)| (path, (about.ino(), about.len(), about.mtime(), about.mtime_nsec()))).collect()
}

/// Writes into a file as a failing disk would, leaving its length and its time alone.
pub fn rot(path: &Path, offset: u64, bytes: &[u8]) {
    let file = fs::File::options().write(true).open(path).unwrap();
    let modified = file.metadata().unwrap().modified().unwrap();
    file.write_all_at(bytes, offset).unwrap();
    file.set_modified(modified).unwrap();
}

const REMOVE: &[&str] = &["--remove-orphans"];

#[test]
fn a_store_in_good_order_is_clean_with_its_daemon_or_without() {
    let host = Host::plain();
    let [running, paused, failed] = [(); 3].map(|()| host.create());
    running.snapshot();
    paused.pause_and_settle();
    crate::fixture::signal(failed.pid(), SIGKILL);
    failed.becomes("failed");
    let report = |daemon_running| json!({ "ok": true, "daemon_running": daemon_running, "sandboxes": 3, "templates": 2, "busy": 0, "findings": [] });
    assert_eq!(host.fsck_report(&[]), (0, report(true)));
    refused(&host.fsck_output(&[]), 0, "orphans were not looked for");
    refused(&host.fsck_output(REMOVE), 1, "a daemon is using");

    host.stop(SIGTERM);
    let before = census(&host.state);
    assert_eq!(host.fsck_report(REMOVE), (0, report(false)));
    assert_eq!(stdout(host.fsck_output(&[])), "sandboxes: 3, templates and snapshots: 2, problems: 0\n");
    assert_eq!(census(&host.state), before);
    host.start();
    assert_eq!(running.run("echo alive"), "alive");
}

#[test]
fn another_directory_is_refused() {
    let mut host = Host::stopped(Tier::stand_in(), "");
    refused(&host.fsck_output(&[]), 1, "No such file");
    host.state = host.path("");
    refused(&host.fsck_output(REMOVE), 1, "not a state directory");
}

fn a_vmm_that_no_sandbox_owns_is_ended_and_an_owned_one_is_not(tier: Tier) {
    let host = Host::probing(tier, "", "64M");
    let (owned, paused) = (host.create(), host.create());
    let (kept, stray) = (owned.pid(), paused.pid());
    host.inject("crash", "pause.recorded");
    request(&host.socket, "POST", &paused.route("/pause"), "").unwrap_err();
    host.stop(SIGKILL);

    let (status, report) = host.fsck_report(&[]);
    let pids: Vec<_> =
        report["findings"].as_array().unwrap().iter().filter_map(|found| found["pid"].as_i64()).collect();
    assert_eq!((status, pids, host.processes().len()), (3, vec![stray.into()], 2));
    let (status, mut removed) = host.fsck(REMOVE);
    // The checkpoint before the pause had that.
    removed.retain(|found| !found.ends_with(".state"));
    assert_eq!((status, removed), (0, vec![host.finding("removed", &paused.dir().join("vm/run")); 2]));
    assert_eq!((host.fsck(&[]), host.processes()), ((0, vec![]), vec![kept]));
    host.start();
    [owned, paused].iter().for_each(|sandbox| sandbox.resume());
}

#[test]
fn what_a_crash_leaves_is_reported_and_then_removed() {
    let host = Host::configured("snapshots.merge_threshold = 0");
    let recipe = json!({ "name": "probe", "kernel": host.path("torpor.toml"), "memory": "32M", "boot_wait_s": 0, "replace": true });
    host.post("/v1/templates", recipe.clone()).expect(201);
    for (step, method, path, body) in [
        ("create.started", "POST", "/v1/sandboxes", json!({})),
        ("compact.written", "POST", "@/pause", json!({})),
        ("capture.memory", "POST", "@/snapshots", json!({})),
        ("rollback.prepared", "POST", "@/rollback", json!({ "snapshot": "default" })),
        ("template.booted", "POST", "/v1/templates", recipe.clone()),
        ("template.committed", "POST", "/v1/templates", recipe),
        ("kill.condemned", "DELETE", "@", json!({})),
    ] {
        let sandbox = host.create();
        sandbox.run("echo kept >file");
        let order = host.inject("crash", step);
        let _ = request(&host.socket, method, &path.replace('@', &sandbox.route("")), body.to_string());
        until("the step is reached", || !order.exists());
        host.stop(SIGKILL);

        let (status, found) = host.fsck(&[]);
        assert!(status == 3 && found.iter().all(|found| found.starts_with("orphan")), "{step}: {found:?}");
        let removed = found.iter().map(|found| found.replace("orphan", "removed")).collect();
        assert_eq!((host.fsck(REMOVE), host.fsck(&[])), ((0, removed), (0, vec![])), "{step}");
        let swept = ["sandboxes", "templates"].map(|name| names(&host.state.join(name)));
        host.start();
        assert_eq!(["sandboxes", "templates"].map(|name| names(&host.state.join(name))), swept, "{step}");
        if method != "DELETE" {
            assert_eq!(sandbox.run("cat file"), "kept");
            sandbox.kill();
        }
    }
    host.create_with(json!({ "template": "probe" }));
}

#[test]
fn damage_is_named_and_nothing_near_it_is_removed() {
    let host = Host::plain();
    let [cut, garbled, lost, running, sound] = [(); 5].map(|()| host.create());
    [&cut, &garbled, &lost, &sound].iter().for_each(|sandbox| drop(sandbox.pause_and_settle()));
    let (template, pid) = (host.template_dir("default"), running.pid());
    host.stop(SIGTERM);

    let mut damaged = [
        cut.stored().pages().remove(0),
        cut.stored().state(),
        garbled.dir().join("record.json"),
        running.dir().join("vm/machine.json"),
        template.join("record.json"),
    ];
    let records = damaged.each_ref().map(|path| (path.clone(), fs::read(path).unwrap()));
    damaged.iter().for_each(|path| fs::write(path, "{\"form").unwrap());
    fs::remove_file(lost.dir().join("record.json")).unwrap();
    let drafts = [&cut, &garbled, &sound].map(|sandbox| sandbox.dir().join("record.draft"));
    drafts.iter().for_each(|draft| fs::write(draft, "").unwrap());

    damaged.sort();
    let mut expected: Vec<_> = damaged.iter().map(|path| host.finding("damaged", path)).collect();
    expected.push(host.finding("damaged", &lost.dir().join("record.json")));
    expected.sort();
    expected.push(host.finding("removed", &drafts[2]));
    let mut before = census(&host.state);
    assert_eq!(host.fsck(REMOVE), (4, expected));
    before.remove(&drafts[2]);
    assert_eq!((census(&host.state), host.processes()), (before, vec![pid]));
    records.iter().for_each(|(path, bytes)| fs::write(path, bytes).unwrap());
    host.start();
    running.resume();
}

#[test]
fn a_template_that_rots_is_noticed_but_one_whose_holes_are_filled_is_whole() {
    let host = Host::plain();
    let base = Stored::of(&host.template_dir("default")).base();
    rot(&base, 20 << 20, &[0; 10_000]);
    assert_eq!(host.fsck(&[]), (0, vec![]));
    rot(&base, 40 << 20, &[1]);
    assert_eq!(host.fsck(&[]), (4, vec![host.finding("damaged", &base)]));
}

#[test]
fn a_sandboxs_own_memory_that_rots_is_noticed_after_any_number_of_pauses() {
    let host = Host::configured("snapshots.merge_threshold = 0");
    let sandbox = host.create();
    for seed in [1, 2, 0, 3] {
        sandbox.probe().write(4096..4100 + seed, seed);
        sandbox.pause_and_settle();
        assert_eq!(host.fsck(&[]), (0, vec![]));
    }
    let base = sandbox.stored().base();
    rot(&base, 4097 * 4096, b"rotten");
    assert_eq!(host.fsck(&[]), (4, vec![host.finding("damaged", &base)]));
}

#[test]
fn a_record_that_still_parses_is_held_to_its_checksum_until_it_is_mended() {
    let host = Host::plain();
    let sandbox = host.create_with(json!({ "metadata": { "job": "1" } }));
    sandbox.pause_and_settle();
    let path = sandbox.dir().join("record.json");
    let mut record: serde_json::Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    let check = |record: &serde_json::Value| {
        fs::write(&path, format!("\u{feff}{record:#}\r\n")).unwrap();
        host.fsck(&[]).1
    };
    assert_eq!(check(&record), [""; 0]);
    record["metadata"]["job"] = "3".into();
    assert_eq!(check(&record), [host.finding("damaged", &path)]);
    record.as_object_mut().unwrap().remove("checksum");
    assert_eq!(check(&record), [""; 0]);
}

#[test]
fn unknown_files_are_reported_and_kept() {
    let host = Host::plain();
    let sandbox = host.create();
    let snapshot = sandbox.pause_and_settle().dir;
    host.stop(SIGTERM);
    let (elsewhere, link) = (host.path("elsewhere"), host.state.join("sandboxes/0123456789abcdef"));
    fs::create_dir(&elsewhere).unwrap();
    fs::write(elsewhere.join("record.tentative"), "").unwrap();
    symlink(&elsewhere, &link).unwrap();
    let mut strangers = vec![
        host.state.join("notes \u{1b}[2J"),
        host.state.join("scratch/mine"),
        host.state.join("templates/backup"),
        sandbox.dir().join("record.json.bak"),
        snapshot.join("core"),
    ];
    strangers.iter().for_each(|path| fs::write(path, "mine").unwrap());
    strangers.push(link.clone());
    strangers.sort();

    let before = census(&host.path(""));
    assert_eq!(host.fsck(REMOVE), (3, strangers.iter().map(|path| host.finding("unknown", path)).collect()));
    assert_eq!(census(&host.path("")), before);
    assert!(String::from_utf8(host.fsck_output(&[]).stdout).unwrap().contains("notes \\u{1b}[2J"));
}

#[test]
fn a_killed_sandbox_that_may_hold_a_cape_request_is_left_to_the_daemon() {
    let host = Host::from_fixture();
    let dir = host.find_stored("cape.json").parent().unwrap().to_owned();
    fs::rename(dir.join("record.json"), dir.join("record.tentative")).unwrap();
    assert_eq!(host.fsck(REMOVE), (3, vec![host.finding("orphan", &dir)]));
    host.start();
    until("the daemon has removed it", || !dir.exists());
}

#[test]
fn a_busy_daemon_causes_no_false_finding() {
    let host = Host::configured("snapshots.merge_threshold = 0");
    let done = AtomicBool::new(false);
    let churn = || {
        for _ in 0..4 {
            let sandbox = host.create();
            let snapshot = sandbox.snapshot();
            for _ in 0..4 {
                sandbox.pause();
                sandbox.rollback(&snapshot);
                sandbox.pause();
                sandbox.resume();
            }
            sandbox.fork(1)[0].kill();
            host.send("DELETE", &format!("/v1/templates/{snapshot}"), "").expect(204);
            sandbox.kill();
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Ordering::Relaxed) {
                assert_eq!(host.fsck(&[]), (0, vec![]));
            }
        });
        let churned = scope.spawn(churn).join();
        done.store(true, Ordering::Relaxed);
        churned.unwrap();
    });
}
