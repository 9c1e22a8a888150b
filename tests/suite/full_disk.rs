//! A full disk at each write of each operation, on a tmpfs whose limits are stepped.
//!
//! Admission refuses most operations unless a guest's whole RAM would fit. So the bytes run out once
//! an operation is under way, as when a neighbour takes them, and the inodes before it begins.

use std::{collections::BTreeSet, fs, ops::Range, path::PathBuf};

use nix::mount::{MsFlags, mount};
use serde_json::{Value, json};

use crate::fixture::{Host, Mount, Reply, Sandbox, Tier, expected_hash, until};

tiers!(stand_in, qemu, real: [create, pause_and_merge, resume, snapshot, fork, rollback, kill, build]);
// Its diffs must be merged before they can be restored.
tiers!(stand_in_cube: [pause_and_merge, resume]);

const ROOMY: &str = "size=1g,nr_inodes=10000";

/// What is left on the disk.
#[derive(Clone, Copy, Debug)]
enum Room<'a> {
    Inodes(u64),
    /// From the named step on, or from the start.
    Blocks(u64, Option<&'a str>),
}

struct Trial {
    host: Host,
    disk: Mount,
    method: &'static str,
    /// `@` stands for the sandbox's own route.
    path: &'static str,
    body: Value,
    /// Whether the sandbox has a base of its own, which its layers are merged into.
    owns_base: bool,
}

impl Trial {
    fn new(tier: Tier, path: &'static str, body: Value) -> Self {
        let disk = Mount::tmpfs("1g");
        // Every pause is followed by a merge.
        let host = Host::on_disk(&disk, tier, "admission.disk_reserve = 0\nsnapshots.merge_threshold = 0");
        if host.tier.is_real {
            host.build_probe("32M");
        }
        let origin = host.create();
        mark(&origin, 1);
        origin.post("/snapshots", json!({ "name": "old" })).expect(201);
        origin.kill();
        Self { host, disk, method: "POST", path, body, owns_base: false }
    }

    fn limit(&self, options: impl Fn(u64, u64) -> String) {
        // The daemon may add a file between the reading and the remount, which then fails.
        until("the disk is resized", || {
            let now = nix::sys::statvfs::statvfs(self.disk.path()).unwrap();
            let options = options(now.blocks() - now.blocks_free(), now.files() - now.files_free());
            mount(None::<&str>, self.disk.path(), None::<&str>, MsFlags::MS_REMOUNT, Some(&*options)).is_ok()
        });
    }

    fn run(&self, states: &[&str]) {
        self.limit(|_, _| ROOMY.into());
        for state in states {
            let steps = self.once(state, None).1;
            (0..).find(|free| self.once(state, Some(Room::Inodes(*free))).0);
            // A pause is never refused in advance.
            let first = steps.first().map(String::as_str).filter(|_| !self.path.ends_with("pause"));
            // One block at a time at first, and then in strides through the large files.
            let mut amounts =
                std::iter::successors(Some(0), |free| Some(if *free < 8 { free + 1 } else { free * 3 / 2 }));
            amounts.find(|free| self.once(state, Some(Room::Blocks(*free, first))).0);
            self.once(state, Some(Room::Blocks(0, None)));
            for step in steps.iter().collect::<BTreeSet<_>>() {
                self.once(state, Some(Room::Blocks(0, Some(step))));
            }
        }
    }

    fn send(&self, sandbox: &Sandbox) -> Reply {
        self.host.send(self.method, &self.path.replace('@', &sandbox.route("")), self.body.to_string())
    }

    fn send_with(&self, sandbox: &Sandbox, room: Room) -> Reply {
        let leave_blocks = |free| self.limit(|blocks, _| format!("nr_blocks={}", blocks + free));
        match room {
            Room::Inodes(free) => self.limit(|_, inodes| format!("nr_inodes={}", inodes + free)),
            Room::Blocks(free, None) => leave_blocks(free),
            Room::Blocks(free, Some(step)) => {
                let order = self.host.inject("hold", step);
                return std::thread::scope(|scope| {
                    let reply = scope.spawn(|| self.send(sandbox));
                    let seen = || fs::read_to_string(self.host.path("faults/seen")).unwrap_or_default();
                    until("the step is reached", || seen().lines().any(|seen| seen == step));
                    leave_blocks(free);
                    fs::remove_file(order).unwrap();
                    reply.join().unwrap()
                });
            }
        }
        self.send(sandbox)
    }

    /// The stored files. A VMM's directory is its own, but for what a capture puts there.
    fn files(&self) -> BTreeSet<PathBuf> {
        let walk =
            walkdir::WalkDir::new(&self.host.state).into_iter().flatten().map(|found| found.into_path());
        // The reserve is empty space, which comes and goes with the disk's size.
        walk.filter(|path| !path.ends_with("reserve"))
            .filter(|path| {
                !path.ancestors().skip(1).any(|dir| dir.ends_with("run")) || path.ends_with("outbox")
            })
            .collect()
    }

    /// Says whether there was room for all of it, and gives the steps that it went through.
    fn once(&self, state: &str, room: Option<Room>) -> (bool, Vec<String>) {
        eprintln!("from {state}, with {room:?}");
        let host = &self.host;
        let sandbox = host.create_with(json!({ "template": "old" }));
        let settle = |state: &str| {
            sandbox.post(if state == "paused" { "/pause" } else { "/resume" }, json!({}));
            sandbox.settle();
        };
        if self.owns_base {
            sandbox.pause_and_settle();
        }
        mark(&sandbox, 2);
        settle(state);
        let (before, failures) = (self.files(), host.log().matches("No space left").count());
        host.steps();

        let reply = room.map_or_else(|| self.send(&sandbox), |room| self.send_with(&sandbox, room));
        let (succeeded, is_rollback) = (reply.status < 300, self.path.ends_with("rollback"));
        let now = (self.method != "DELETE").then(|| sandbox.state()).inspect(|now| settle(now));
        let (steps, was_easy) = (host.steps(), host.log().matches("No space left").count() == failures);
        self.limit(|_, _| ROOMY.into());
        if !succeeded {
            assert!(room.is_some() && self.method != "DELETE", "{}", reply.text());
            reply.refused(507, "no_disk_space", "");
            // A rollback whose resume fails has still happened.
            let is_rolled_back = is_rollback && steps.iter().any(|step| step == "rollback.committed");
            if !is_rolled_back {
                let mut after = self.files();
                if self.path.ends_with("snapshots") || self.path.ends_with("fork") {
                    // What a copy stored of a running guest is whole, and its next pause goes on from it.
                    let is_stored_ram = |path: &PathBuf| {
                        let name = path.file_name().unwrap().to_string_lossy();
                        path.starts_with(sandbox.dir())
                            && ["latest.json", ".mem", ".pages", ".disk", ".state"]
                                .iter()
                                .any(|end| name.ends_with(end))
                    };
                    after.retain(|path| before.contains(path) || !is_stored_ram(path));
                }
                assert_eq!((now.as_deref(), after), (Some(state), before));
            }
            host.assert_no_leaks();
            if state == "running" {
                assert_marked(&sandbox, if is_rolled_back { 1 } else { 2 });
            }
            let retried = self.send(&sandbox);
            assert!(retried.status < 300, "{}", retried.text());
        } else {
            assert!(
                !self
                    .files()
                    .iter()
                    .any(|path| path.extension().is_some_and(|end| end == "draft" || end == "next"))
            );
        }

        for template in
            host.get("/v1/templates").as_array().unwrap().iter().filter(|made| made["name"] == made["id"])
        {
            host.create_with(json!({ "template": template["id"] }));
            host.send("DELETE", &format!("/v1/templates/{}", template["id"].as_str().unwrap()), "")
                .expect(204);
        }
        for listed in host.sandboxes() {
            let is_old = is_rollback || self.body["template"] == "old" && listed.id != sandbox.id;
            assert_marked(&listed, if is_old { 1 } else { 2 });
            listed.kill();
        }
        (succeeded && was_easy, steps)
    }
}

/// The second mark covers the first, and as much again that needs new blocks.
fn pages(seed: u64) -> Range<u64> {
    4096..4096 + 16 * seed
}

/// Writes to RAM where the guest has a console, and to its disk where it has one.
fn mark(sandbox: &Sandbox, seed: u64) {
    if !sandbox.host.tier.is_cube {
        sandbox.probe().write(pages(seed), seed);
    }
    if !sandbox.host.tier.is_real {
        sandbox.run(&format!("yes {seed} | head -c 6000 >mark"));
    }
}

#[track_caller]
fn assert_marked(sandbox: &Sandbox, seed: u64) {
    if !sandbox.host.tier.is_cube {
        let expected = expected_hash(pages(2), |page| if pages(seed).contains(&page) { seed } else { 0 });
        assert_eq!(sandbox.probe().hash(pages(2)), expected);
    }
    if !sandbox.host.tier.is_real {
        assert_eq!(sandbox.run("cat mark"), format!("{seed}\n").repeat(3000).trim_end());
    }
}

const EITHER: &[&str] = &["running", "paused"];

fn create(tier: Tier) {
    Trial::new(tier, "/v1/sandboxes", json!({ "template": "old" })).run(&["running"]);
}

fn pause_and_merge(tier: Tier) {
    let trial = Trial::new(tier, "@/pause", json!({}));
    trial.run(&["running"]);
    Trial { owns_base: true, ..trial }.run(&["running"]);
}

fn resume(tier: Tier) {
    Trial::new(tier, "@/resume", json!({})).run(&["paused"]);
}

fn snapshot(tier: Tier) {
    Trial::new(tier, "@/snapshots", json!({})).run(EITHER);
}

fn fork(tier: Tier) {
    Trial::new(tier, "@/fork", json!({})).run(&["running"]);
}

fn rollback(tier: Tier) {
    Trial::new(tier, "@/rollback", json!({ "snapshot": "old" })).run(&["running"]);
}

fn kill(tier: Tier) {
    let trial = Trial::new(tier, "@", json!({}));
    Trial { method: "DELETE", ..trial }.run(EITHER);
}

fn build(tier: Tier) {
    let mut trial = Trial::new(tier, "/v1/templates", json!({}));
    let kernel = trial.host.probe_kernel();
    trial.body =
        json!({ "name": "built", "kernel": kernel, "memory": "32M", "boot_wait_s": 0, "replace": true });
    trial.run(&["running"]);
    assert_eq!(trial.host.fsck(&[]), (0, vec![]));
}

#[test]
fn a_root_that_does_not_fit_is_refused_while_it_is_unpacked_or_packed() {
    let mut trial = Trial::new(Tier::stand_in(), "/v1/templates", json!({}));
    let (host, script) =
        (&trial.host, "mkdir -p root/bin && yes | head -c 48M >root/bin/sh && tar -C root -cf root.tar .");
    crate::fixture::stdout(
        std::process::Command::new("sh").args(["-c", script]).current_dir(host.path("")).output().unwrap(),
    );
    let before = trial.files();
    trial.limit(|blocks, _| format!("nr_blocks={}", blocks + (40 << 8)));
    for root in ["root", "root.tar"] {
        let (kernel, root) = (trial.host.path("torpor.toml"), trial.host.path(root));
        trial.body = json!({ "name": "big", "kernel": kernel, "root": root, "memory": "32M", "disk": "16M" });
        trial.host.post(trial.path, trial.body.clone()).refused(507, "no_disk_space", "");
        assert_eq!(trial.files(), before);
    }
    trial.limit(|_, _| ROOMY.into());
    trial.host.post(trial.path, trial.body.clone()).expect(201);
}
