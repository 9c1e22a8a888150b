//! Finding, measuring and controlling VMMs that torpor did not start.

mod control;
mod cube;
mod discovery;
mod du;
mod prometheus;
mod qemu;
mod record;
mod shim;
mod top;

use std::{
    ffi::OsString,
    process::{Child, Command, Stdio},
};

use serde_json::Value;

use crate::fixture::{Host, Tier, stdout};

const INSIDE: &str = "TORPOR_TEST_ALONE";

/// Runs the calling test again in pid and mount namespaces of its own, and is true there. Discovery
/// then sees that test's VMMs, and touches nobody else's.
fn alone() -> bool {
    if std::env::var_os(INSIDE).is_some() {
        shim::serve_if_asked();
        return true;
    }
    let mut unshare = Command::new("unshare");
    unshare.args(["--pid", "--kill-child", "--mount-proc"]);
    unshare.args((!nix::unistd::geteuid().is_root()).then_some("--map-root-user"));
    let output = unshare.args(this_test()).env(INSIDE, "1").stderr(Stdio::inherit()).output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && report.contains("ok. 1 passed"), "{report}");
    false
}

/// The command that runs the calling test, whose thread has its name.
fn this_test() -> [OsString; 4] {
    let name = std::thread::current().name().unwrap().into();
    [std::env::current_exe().unwrap().into(), "--include-ignored".into(), "--exact".into(), name]
}

/// A scratch directory and the command line, with no daemon.
fn bare() -> Host {
    Host::stopped(Tier::stand_in(), "")
}

/// A process that ends with the test.
struct Helper(Child);

impl Helper {
    fn spawn(command: &mut Command) -> Self {
        Self(command.spawn().unwrap())
    }

    fn pid(&self) -> i32 {
        self.0.id().cast_signed()
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

impl Host {
    #[track_caller]
    fn printed(&self, arguments: &[&str]) -> Value {
        serde_json::from_str(&stdout(self.cli(&[arguments, &["--json"]].concat()))).unwrap()
    }

    #[track_caller]
    fn vmms(&self) -> Vec<Value> {
        serde_json::from_value(self.printed(&["vmm", "ls"])).unwrap()
    }
}

/// The values of some keys, to compare at once.
fn pick(value: &Value, keys: &str) -> Value {
    keys.split(' ')
        .map(|key| value.get(key).unwrap_or_else(|| panic!("no {key} in {value}")).clone())
        .collect()
}
