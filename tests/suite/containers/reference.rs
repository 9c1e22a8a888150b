//! The tests' image as umoci unpacks it, and as runc runs it with the defaults of `docker run --network none`.

use std::{
    fs,
    path::PathBuf,
    process::{Command, Output, Stdio},
};

use serde_json::{Value, json};

use crate::fixture::{Tier, stdout};

const CAPABILITIES: &str = "AUDIT_WRITE CHOWN DAC_OVERRIDE FOWNER FSETID KILL MKNOD NET_BIND_SERVICE NET_RAW \
                            SETFCAP SETGID SETPCAP SETUID SYS_CHROOT";
const HOSTS: &str = "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n127.0.1.1\tsandbox\n";

pub struct Bundle(tempfile::TempDir);

impl Bundle {
    pub fn unpack() -> Self {
        assert!(nix::unistd::geteuid().is_root(), "umoci and runc need root");
        let (image, dir) = (Tier::workbench(), tempfile::tempdir().unwrap());
        let mut umoci = Command::new("umoci");
        stdout(umoci.args(["unpack", "--image", &format!("{image}:v1")]).arg(dir.path()).output().unwrap());
        Self(dir)
    }

    pub fn root(&self) -> PathBuf {
        self.0.path().join("rootfs")
    }

    fn runc(&self) -> Command {
        let mut runc = Command::new("runc");
        runc.arg("--root").arg(self.0.path().join("state")).current_dir(self.0.path()).stdin(Stdio::null());
        runc
    }

    /// It names a cgroup, so it is no other test's.
    fn name(&self) -> String {
        format!("torpor-test-{}", std::process::id())
    }

    pub fn start(self) -> Container {
        let path = self.0.path().join("config.json");
        let mut config: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        let capabilities = Vec::from_iter(CAPABILITIES.split(' ').map(|name| format!("CAP_{name}")));
        let mut env = config["process"]["env"].as_array().unwrap().clone();
        env.retain(|pair| !["TERM=", "HOME="].iter().any(|name| pair.as_str().unwrap().starts_with(name)));
        env.push("HOSTNAME=sandbox".into());
        config["process"] = json!({
            "args": ["sleep", "infinity"], "env": env, "cwd": config["process"]["cwd"], "user": { "uid": 0, "gid": 0 },
            "capabilities": { "bounding": capabilities, "effective": capabilities, "permitted": capabilities },
            "oomScoreAdj": 0,
        });
        config["hostname"] = "sandbox".into();
        config["linux"]["sysctl"] = json!({ "net.ipv4.ip_unprivileged_port_start": "0", "net.ipv4.ping_group_range": "0 2147483647" });
        fs::write(path, config.to_string()).unwrap();
        for (name, text) in [("hosts", HOSTS), ("hostname", "sandbox\n"), ("resolv.conf", "")] {
            let file = self.root().join("etc").join(name);
            fs::remove_file(&file).and_then(|()| fs::write(&file, text)).unwrap();
        }
        std::os::unix::fs::symlink("/proc/mounts", self.root().join("etc/mtab")).unwrap();

        let log = self.0.path().join("log");
        let mut run = self.runc();
        run.args(["run", "--detach", &self.name()])
            .stdout(Stdio::null())
            .stderr(fs::File::create(&log).unwrap());
        assert!(run.status().unwrap().success(), "runc failed: {}", fs::read_to_string(log).unwrap());
        Container(self)
    }
}

pub struct Container(Bundle);

impl Container {
    /// As `docker exec --user USER` does. runc takes only numbers, and adds no groups itself.
    pub fn exec(&self, user: &str, command: &str) -> Output {
        let table = |name: &str| {
            let text = fs::read_to_string(self.0.root().join("etc").join(name)).unwrap();
            Vec::from_iter(text.lines().map(|line| Vec::from_iter(line.split(':').map(str::to_owned))))
        };
        let number = |file, name: &str| {
            table(file).iter().find(|row| row[0] == name).map_or(name.to_owned(), |row| row[2].clone())
        };
        let mut runc = self.0.runc();
        runc.arg("exec");
        if let Some((user, group)) = user.split_once(':') {
            runc.arg(format!("--user={}:{}", number("passwd", user), number("group", group)));
        } else {
            let uid = number("passwd", user);
            let account = table("passwd").into_iter().find(|row| row[2] == uid);
            runc.arg(format!("--user={uid}:{}", account.as_ref().map_or("0", |row| &row[3])));
            let has_it = |group: &Vec<String>| {
                account.iter().any(|row| group[3].split(',').any(|name| name == row[0]))
            };
            runc.args(
                table("group")
                    .into_iter()
                    .filter(has_it)
                    .map(|group| format!("--additional-gids={}", group[2])),
            );
        }
        runc.args([&self.0.name(), "/bin/bash", "-c", command]).output().unwrap()
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        let _ = self.0.runc().args(["delete", "--force", &self.0.name()]).status();
    }
}
