//! What a VMM could do if its guest broke into it.

use std::{
    fs,
    os::unix::{fs::MetadataExt, process::CommandExt},
    path::{Path, PathBuf},
    process::Command,
};

use procfs::process::Process;
use serde_json::json;

use crate::fixture::{Host, Sandbox, Tier, names, provided, stdout, until};

tiers!(qemu, real, real_cube: [
    a_vmm_has_its_own_user_and_reaches_only_its_own_files,
    a_vmm_has_limits_and_an_oom_kill_is_named,
]);

/// Any guest will do, so where there is no Linux it is the probe.
fn host_with(tier: Tier, config: &str) -> Host {
    if !tier.is_real || std::env::var_os("TORPOR_TEST_KERNEL").is_some() {
        return Host::on(tier, config);
    }
    Host::probing(tier, config, "64M")
}

/// Whether a shell with the VMM's user, namespaces and working directory succeeds.
fn could(vmm: i32, script: &str) -> bool {
    let user = Process::new(vmm).unwrap().status().unwrap().euid.to_string();
    let mut shell = Command::new("nsenter");
    shell.args(["-t", &vmm.to_string(), "-m", "-n", "-w", "-S", &user, "-G", &user, "sh", "-c", script]);
    shell.output().unwrap().status.success()
}

fn a_vmm_has_its_own_user_and_reaches_only_its_own_files(tier: Tier) {
    assert!(nix::unistd::geteuid().is_root(), "only root can give VMMs users of their own");
    let host = host_with(tier, "");
    let (sandbox, other) = (host.create(), host.create());
    sandbox.pause();
    sandbox.resume();
    let (vmm, process) = (sandbox.pid(), Process::new(sandbox.pid()).unwrap());
    let status = process.status().unwrap();
    assert!(status.euid > 65535 && [status.ruid, status.suid, status.egid] == [status.euid; 3]);
    assert_ne!(status.euid, Process::new(other.pid()).unwrap().status().unwrap().euid);
    assert_eq!((status.capprm, status.capamb, status.nonewprivs), (0, Some(0), Some(1)));
    assert_eq!(status.groups, [0x7000_0000]);
    let mut threads = process.tasks().unwrap().flatten().map(|thread| thread.status().unwrap());
    let is_vcpu = |name: &str| name == "vcpu0" || name.contains("CPU");
    assert_eq!(threads.find(|thread| is_vcpu(&thread.name)).unwrap().seccomp, Some(2));

    let base = fs::canonicalize(sandbox.stored().base()).unwrap();
    for open in process.fd().unwrap().flatten() {
        let is_base = fs::read_link(format!("/proc/{vmm}/fd/{}", open.fd)).is_ok_and(|file| file == base);
        assert!(!is_base || !open.mode().contains(procfs::process::FDPermissions::WRITE));
    }
    assert!(could(vmm, "cat ../machine.json && touch own && rm own"));
    let (id, theirs) = (&other.id, other.dir().join("vm/machine.json"));
    for script in [
        format!("cat {}", theirs.display()),
        format!("cat ../../../{id}/vm/machine.json"),
        format!("cat /proc/{}/maps", other.pid()),
        format!("kill -0 {}", other.pid()),
        format!("test -w {}", host.socket.display()),
        format!("test -w ../{}", crate::fixture::name_of(&base)),
        "test -w ..".into(),
        "test -w ../manifest.json".into(),
        "test -w ../machine.json".into(),
        "test -w /tmp".into(),
        "mv inbox other || mv config.json other".into(),
    ] {
        assert!(!could(vmm, &script), "{script}");
    }
    assert_eq!(fs::read_to_string(format!("/proc/{vmm}/net/route")).unwrap().lines().skip(1).count(), 0);
}

#[test]
fn a_vmm_inherits_nothing() {
    let host = Host::stopped(Tier::stand_in(), "");
    let secret = fs::File::create(host.path("secret")).unwrap();
    let mut serve = host.serve_command();
    // SAFETY: this makes one system call.
    unsafe {
        serve.pre_exec(move || {
            Ok(nix::fcntl::fcntl(&secret, nix::fcntl::FcntlArg::F_SETFD(nix::fcntl::FdFlag::empty()))
                .map(drop)?)
        })
    };
    host.start_with(serve);
    let holds_it = |pid: String| {
        let dir = PathBuf::from(format!("/proc/{pid}/fd"));
        names(&dir).iter().any(|fd| fs::read_link(dir.join(fd)).is_ok_and(|file| file == host.path("secret")))
    };
    let vmm = host.create().pid();
    assert!(holds_it(host.pid().to_string()) && !holds_it(vmm.to_string()));
    assert!(Process::new(vmm).unwrap().environ().unwrap().is_empty());
    for private in ["", "sandboxes", "templates"] {
        assert_eq!(fs::metadata(host.state.join(private)).unwrap().mode() & 0o777, 0o700);
    }
}

/// A cgroup of the test's own, as systemd would delegate it.
struct Delegated(PathBuf);

impl Delegated {
    fn new() -> Self {
        let parent = provided("TORPOR_TEST_CGROUP");
        fs::write(Path::new(&parent).join("cgroup.subtree_control"), "+memory +cpu +pids").unwrap();
        Self(tempfile::tempdir_in(parent).unwrap().keep())
    }

    fn of(&self, sandbox: &Sandbox) -> PathBuf {
        self.0.join(format!("vmm-{}", sandbox.id))
    }
}

impl Drop for Delegated {
    fn drop(&mut self) {
        assert!(fs::remove_dir(&self.0).is_ok() || std::thread::panicking(), "a cgroup was left");
    }
}

fn a_vmm_has_limits_and_an_oom_kill_is_named(tier: Tier) {
    let cgroup = Delegated::new();
    let host = host_with(tier, &format!("confinement.cgroup = {:?}", cgroup.0));
    let (sandbox, other) = (host.create(), host.create());
    let read = |file| fs::read_to_string(cgroup.of(&sandbox).join(file)).unwrap().trim().to_owned();
    let memory = sandbox.get("")["memory_bytes"].as_u64().unwrap();
    assert_eq!(read("memory.max"), (memory + memory / 256 + (256 << 20)).to_string());
    assert_eq!([read("cpu.max"), read("pids.max")], ["200000 100000", "513"]);
    assert!(
        stdout(host.cli(&["doctor", "--vmm", "sim", "--state-dir", "."]))
            .contains("has memory, CPU and pid limits")
    );

    other.pause();
    host.crash_and_restart();
    sandbox.pause();
    // This is what a restart of torpor-vmms.service leaves.
    fs::write(cgroup.0.join("cgroup.subtree_control"), "-memory -cpu -pids").unwrap();
    sandbox.resume();
    assert!(read("cgroup.procs").lines().any(|pid| pid == sandbox.pid().to_string()));
    fs::write(cgroup.of(&sandbox).join("memory.swap.max"), "0").unwrap();
    fs::write(cgroup.of(&sandbox).join("memory.max"), "0").unwrap();
    sandbox.becomes("failed");
    assert!(
        sandbox.get("")["error"]
            .as_str()
            .unwrap()
            .contains("the OOM killer ended it: it reached its cgroup's limit")
    );
    other.resume();

    sandbox.rollback("default");
    crate::fixture::signal(sandbox.pid(), nix::sys::signal::SIGKILL);
    sandbox.becomes("failed");
    assert!(sandbox.get("")["error"].as_str().unwrap().contains("killed by signal 9"));
    other.kill();
    until("its cgroup is gone", || !cgroup.of(&other).exists());
}

#[test]
fn what_is_not_in_force_is_said() {
    let host = Host::configured("confinement.cgroup = '/nonexistent'");
    let report = stdout(host.cli(&["doctor", "--json", "--vmm", "sim", "--state-dir", "."]));
    let report: serde_json::Value = serde_json::from_str(&report).unwrap();
    for (name, why) in [("vmm user", "stand-in"), ("vmm limits", "/nonexistent")] {
        let check = report["checks"].as_array().unwrap().iter().find(|check| check["name"] == name).unwrap();
        assert_eq!(check["status"], json!("warn"));
        assert!(check["detail"].as_str().unwrap().contains(why), "{check}");
    }
}

#[test]
fn what_a_vmm_has_forked_ends_with_it_even_while_no_daemon_runs() {
    assert!(nix::unistd::geteuid().is_root(), "only root can give VMMs users of their own");
    let mut host = Host::stopped(Tier::stand_in(), "");
    let (vmm, stand_in) = (host.path("vmm"), host.path("stand-in"));
    fs::copy(crate::fixture::TORPOR, &stand_in).unwrap();
    let script = format!(
        "#!/bin/sh\n[ $1 = --version ] || setsid sleep 600 &\nexec {} sim \"$@\"\n",
        stand_in.display()
    );
    fs::write(&vmm, script).unwrap();
    stdout(Command::new("chmod").arg("755").args([&vmm, &host.path("")]).output().unwrap());
    host.tier.vmm = vmm;
    host.start();
    host.build_probe("64M");
    let sandbox = host.create();
    until("the VMM has forked", || host.processes().len() == 2);
    sandbox.pause();
    assert_eq!(host.processes(), [0; 0]);

    sandbox.resume();
    let pid = sandbox.pid();
    until("the VMM has forked", || host.processes().len() == 2);
    host.stop(nix::sys::signal::SIGTERM);
    crate::fixture::signal(pid, nix::sys::signal::SIGKILL);
    until("nothing of it is left", || host.processes().is_empty());
    host.start();
}
