//! Volumes and host directories.

mod lasting;
mod sharing;

use std::{path::PathBuf, process::Command};

use serde_json::json;

use crate::fixture::{Host, Sandbox, names, refused, stdout};

impl Host {
    /// Gives the directory that has its files.
    pub fn create_volume(&self, name: &str, size: &str) -> PathBuf {
        assert_eq!(stdout(self.cli(&["volume", "create", name, "--size", size])).trim(), name);
        self.files_of_volume(name)
    }

    pub fn files_of_volume(&self, name: &str) -> PathBuf {
        self.get(&format!("/v1/volumes/{name}"))["path"].as_str().unwrap().into()
    }

    fn create_mounting(&self, mounts: &[&str]) -> Sandbox<'_> {
        let arguments =
            Vec::from_iter(["create"].into_iter().chain(mounts.iter().flat_map(|mount| ["-v", mount])));
        Sandbox { host: self, id: stdout(self.cli(&arguments)).trim().into() }
    }
}

#[test]
fn a_volume_is_listed_measured_kept_and_removed() {
    let host = Host::plain();
    let files = host.create_volume("data", "2G");
    std::fs::write(files.join("file"), vec![1; 3 << 20]).unwrap();
    host.crash_and_restart();
    let listed = stdout(host.cli(&["volume", "ls"]));
    assert_eq!(Vec::from_iter(listed.split_whitespace().skip(4)), ["data", "3.0", "MiB", "2.0", "GiB", "-"]);
    let usage = host.get("/v1/usage");
    assert_eq!(usage["volumes"]["bytes"], (3 << 20) + 4096);
    assert!(usage["shared_bytes"].as_u64().unwrap() < 3 << 20, "{usage}");
    stdout(host.cli(&["fsck", "--state-dir", host.state.to_str().unwrap()]));

    refused(&host.cli(&["volume", "create", "data"]), 1, "already");
    refused(&host.cli(&["volume", "create", "../x"]), 1, "not a usable name");
    refused(&host.cli(&["volume", "create", "--size", "1K"]), 1, "at least 1M");
    refused(&host.cli(&["create", "-v", "data"]), 2, "expected NAME:/PATH");
    refused(&host.cli(&["create", "-v", "data:/data"]), 1, "a real VMM");
    for (mounts, status, code, words) in [
        (json!([{ "volume": "other", "path": "/a" }]), 404, "volume_not_found", "other"),
        (json!([{ "volume": "data", "path": "a" }]), 400, "bad_request", "absolute"),
        (json!([{ "volume": "data", "path": "/a/../proc" }]), 400, "bad_request", "the guest agent needs"),
        (json!([{ "path": "/a" }]), 400, "bad_request", "either"),
        (
            json!([{ "volume": "data", "path": "/a" }, { "volume": "data", "path": "/a/" }]),
            400,
            "bad_request",
            "two mounts",
        ),
    ] {
        host.post("/v1/sandboxes", json!({ "mounts": mounts })).refused(status, code, words);
    }

    // The longest path that a guest can use is too long for the host, once the state directory is before it.
    let script = "mkdir -p $0 && head -c 1M /dev/urandom >${0}file";
    let longest = format!("{}/", "n".repeat(99)).repeat(40) + &"n".repeat(90) + "/";
    let used = || host.get("/v1/usage")["volumes"]["bytes"].as_u64().unwrap();
    stdout(Command::new("sh").args(["-c", script, &longest]).current_dir(&files).output().unwrap());
    host.crash_and_restart();
    assert_eq!(used(), (4 << 20) + 42 * 4096);

    // Each rename of a guest's can make a tree deeper, without limit. What cannot be counted leaves no room.
    for _ in 0..20 {
        let below = files.join("new").join("d/".repeat(1000));
        std::fs::create_dir_all(&below).unwrap();
        let _ = std::fs::rename(files.join("deep"), below.join("d"));
        std::fs::rename(files.join("new"), files.join("deep")).unwrap();
    }
    host.crash_and_restart();
    assert_eq!(used(), 2 << 30);
    stdout(host.cli(&["volume", "rm", "data"]));
    assert_eq!(names(&host.state.join("volumes")), [""; 0]);
    refused(&host.cli(&["volume", "inspect", "data"]), 1, "no volume");
}
