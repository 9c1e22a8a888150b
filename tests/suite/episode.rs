//! An agent's work on a real guest, with pauses wherever they can fall.

use std::{
    io::Read,
    process::Stdio,
    sync::atomic::{AtomicBool, Ordering},
};

use serde_json::json;

use crate::fixture::{Host, Sandbox, Tier, request, until};

tiers!(qemu, real, real_cube: [streams_cut_by_a_pause_confuse_no_later_request]);

/// On the other VMMs, `density.rs` runs the episode and measures it too.
mod unmeasured {
    use super::*;

    tiers!(real_cube: [an_episode_has_a_pause_after_every_step]);
}

/// Each command, and what it prints.
pub const STEPS: [(&str, &str); 12] = [
    ("mkdir /srv/app && cd /srv/app && cp -r /usr/lib/python3*/{json,logging} . && git init -qb main", ""),
    ("cd /srv/app && git config user.name agent && git config user.email agent@sandbox && git add .", ""),
    ("cd /srv/app && git commit -qm start && git rev-list --count HEAD", "1"),
    ("python3 -m http.server -d /srv/app -b 127.0.0.1 8000 &>/dev/null &", ""),
    ("cd /srv/app && echo 'ANSWER = 42' >>json/tool.py && git diff --numstat", "1\t0\tjson/tool.py"),
    ("cd /srv/app && python3 -Bc 'import json.tool; print(json.tool.ANSWER)'", "42"),
    ("python3 -c 'print(sum(bytes([1]) * (64 << 20)) >> 20)'", "64"),
    (
        "curl -s --retry 99 --retry-delay 1 --retry-connrefused 127.0.0.1:8000/json/tool.py | tail -1",
        "ANSWER = 42",
    ),
    ("cd /srv/app && git commit -qam answer && sync && echo 3 >/proc/sys/vm/drop_caches", ""),
    ("cd /srv/app && git fsck --strict && git rev-list --count HEAD && pgrep -c python3", "2\n1"),
    ("grep -rlx 'def getLogger(name=None):' /usr/lib/python3* /srv/app --include '*.py' | wc -l", "2"),
    ("cd /srv/app && python3 -m compileall -qf json logging && ls logging/__pycache__ | wc -l", "3"),
];

/// Runs the steps with a pause after each. Gives the bytes of RAM that those pauses wrote.
pub fn run(sandbox: &Sandbox) -> u64 {
    let step = |(command, printed): (&str, &str)| {
        assert_eq!(sandbox.run(command), printed, "{command}");
        sandbox.pause_and_settle();
        assert_eq!(sandbox.host.processes(), [0; 0]);
        sandbox.size("written_bytes")
    };
    STEPS.map(step).iter().sum()
}

fn an_episode_has_a_pause_after_every_step(tier: Tier) {
    run(&Host::on(tier, "").create());
}

fn streams_cut_by_a_pause_confuse_no_later_request(tier: Tier) {
    let host = Host::on(tier, "");
    let sandbox = host.create();
    for round in 0..6 {
        // Both ways are full, and the client stops reading.
        let mut flood = host.command(&["exec", "-i", &sandbox.id, "cat"]);
        let noise = std::fs::File::open("/dev/urandom").unwrap();
        let mut flood = flood.stdin(noise).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        flood.stdout.as_mut().unwrap().read_exact(&mut vec![0; 1 + round * 70_001]).unwrap();
        let is_busy = AtomicBool::new(true);
        let forks = std::thread::scope(|scope| {
            // A fork freezes its parent, whose streams must go on.
            scope.spawn(|| {
                while is_busy.load(Ordering::Relaxed) {
                    let command = json!({ "command": "seq 20000" }).to_string();
                    let reply = request(&host.socket, "POST", &sandbox.route("/exec"), command).unwrap();
                    assert!(reply.text().contains("19999\\n20000\\n"));
                }
            });
            let forks = sandbox.post("/fork", json!({}));
            is_busy.store(false, Ordering::Relaxed);
            forks
        });
        let fork = host.sandbox(&forks.expect(201)[0]);
        if round % 3 == 2 {
            host.crash_and_restart()
        } else {
            drop(sandbox.pause())
        }
        for sandbox in [&sandbox, &fork] {
            assert_eq!(sandbox.run(&format!("echo round {round}")), format!("round {round}"));
        }
        fork.kill();
        flood.kill().and_then(|()| flood.wait()).unwrap();
    }
    until("the commands whose clients left have ended", || sandbox.run("pgrep -cx cat || true") == "0");
}
