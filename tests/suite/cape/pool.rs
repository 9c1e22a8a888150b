//! A daemon with a fake pool of its own, which is policed for leftovers when the test ends.

use std::{
    fs,
    io::Write,
    net::TcpListener,
    ops::Deref,
    os::unix::{fs::PermissionsExt, net::UnixStream},
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
};

use serde_json::{Value, json};

use crate::fixture::{Host, Reply, Sandbox, Tier, names, stdout, until};

/// It starts with a dash, and JSON would escape it.
pub const TOKEN: &str = "-s3cr3t\"t0ken";
/// Nothing connects to it: the fake keeps its controller in files.
pub const CONTROLLER: &str = "http://127.0.0.1:9";
const PORTS: u16 = 60;

/// The interpreter itself, since a version manager's shim is slow to start.
pub static PYTHON: LazyLock<String> = LazyLock::new(|| {
    let found = Command::new("python3").args(["-c", "import sys; print(sys.executable)"]).output();
    stdout(found.expect("the fake cape needs python3")).trim().into()
});

pub struct Pool {
    pub host: Host,
    /// The fake's own directory.
    pub dir: PathBuf,
    pub meta_root: PathBuf,
    pub workspace_root: PathBuf,
    pub token_file: PathBuf,
    pub first_port: u16,
}

impl Pool {
    pub fn new() -> Self {
        Self::with("")
    }

    pub fn with(settings: &str) -> Self {
        let pool = Self::stopped(settings);
        pool.start();
        pool
    }

    pub fn stopped(settings: &str) -> Self {
        let host = Host::stopped(Tier::stand_in(), "");
        let [dir, meta_root, workspace_root, token_file] =
            ["pool", "meta 'a' \"b\" $HOME", "work; `it` *\\n", "the token"].map(|name| host.path(name));
        let pool = Self { host, dir, meta_root, workspace_root, token_file, first_port: free_ports() };
        [&pool.dir, &pool.meta_root, &pool.workspace_root]
            .iter()
            .for_each(|dir| fs::create_dir(dir).unwrap());
        let fake = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fake_cape.py");
        let words = shlex::try_join([&PYTHON, "-S", fake, pool.dir.to_str().unwrap()]).unwrap();
        script(&pool.binary(), &format!("exec {words} \"$@\""));
        pool.set("calls", "");
        pool.rotate(TOKEN);
        pool.settle(settings, &[]);
        pool
    }

    pub fn binary(&self) -> PathBuf {
        self.dir.join("cape command")
    }

    /// Writes the config for the next start: what works, with `settings` over it, less the keys `without`.
    pub fn settle(&self, settings: &str, without: &[&str]) {
        let usual = json!({
            "binary": self.binary(), "controller_url": CONTROLLER, "token_file": self.token_file,
            "pool": "h100 'west'", "user": "ada", "meta_root": self.meta_root, "workspace_root": self.workspace_root,
            "node_address": "127.0.0.1", "ports": format!("{}-{}", self.first_port, self.first_port + PORTS - 1),
            "poll_interval": "50ms", "watch_interval": "200ms",
        });
        let mut table = toml::Table::try_from(usual).unwrap();
        table.extend(settings.parse::<toml::Table>().unwrap());
        table.retain(|key, _| !without.contains(&key));
        self.configure(&format!("[cape]\n{table}"));
    }

    pub fn rotate(&self, token: &str) {
        self.set("token", token);
        fs::write(&self.token_file, format!("{token}\n")).unwrap();
        fs::set_permissions(&self.token_file, PermissionsExt::from_mode(0o600)).unwrap();
    }

    /// Writes one of the fake's files, whole.
    pub fn set(&self, name: &str, text: &str) {
        fs::write(self.dir.join("draft"), text).unwrap();
        fs::rename(self.dir.join("draft"), self.dir.join(name)).unwrap();
    }

    pub fn unset(&self, name: &str) {
        fs::remove_file(self.dir.join(name)).unwrap();
    }

    pub fn try_create(&self, mut request: Value) -> Reply {
        request["backend"] = "cape".into();
        self.post("/v1/sandboxes", request)
    }

    #[track_caller]
    pub fn lease(&self, request: Value) -> Sandbox<'_> {
        self.sandbox(&self.try_create(request).expect(201))
    }

    /// Sends a create, and waits for nothing. Dropping the result hangs up.
    pub fn begin_create(&self) -> UnixStream {
        let (mut client, body) = (UnixStream::connect(&self.socket).unwrap(), r#"{"backend":"cape"}"#);
        write!(
            client,
            "POST /v1/sandboxes HTTP/1.1\r\nhost: t\r\ncontent-length: {}\r\n\r\n{body}",
            body.len()
        )
        .unwrap();
        client
    }

    /// The argv of each call of `verb` so far.
    pub fn calls(&self, verb: &str) -> Vec<Vec<String>> {
        let calls = fs::read_to_string(self.dir.join("calls")).unwrap();
        let calls = calls.lines().filter_map(|line| serde_json::from_str::<Vec<String>>(line).ok());
        calls.filter(|argv| argv[0] == verb).collect()
    }

    /// Of every request that the controller knows, oldest first.
    pub fn states(&self) -> Vec<String> {
        let requests = names(&self.dir).into_iter().filter(|name| name.starts_with("req-"));
        requests.filter_map(|name| fs::read_to_string(self.dir.join(name).join("state")).ok()).collect()
    }

    /// The fake's commands and nodes, workloads, and what they have started.
    pub fn leftovers(&self) -> Vec<i32> {
        let all = procfs::process::all_processes().unwrap().flatten();
        let inside = |path: &Path| path.starts_with(&self.dir) || path.starts_with(&self.workspace_root);
        let ours = all.filter(|process| {
            process.cwd().is_ok_and(|cwd| inside(&cwd))
                || process.cmdline().is_ok_and(|argv| argv.iter().any(|word| inside(word.as_ref())))
        });
        ours.map(|process| process.pid).collect()
    }

    #[track_caller]
    pub fn assert_nothing_left(&self) {
        until("no sandbox is listed", || self.sandboxes().is_empty());
        until("no process is left", || self.leftovers().is_empty());
        assert!(!self.states().iter().any(|state| ["QUEUED", "RUNNING"].contains(&state.as_str())));
        assert_eq!(names(&self.meta_root), [""; 0]);
        self.assert_no_leaks();
        self.assert_token_kept();
    }

    #[track_caller]
    pub fn assert_token_kept(&self) {
        let files = walkdir::WalkDir::new(self.state.join("sandboxes")).into_iter().flatten();
        let mut texts: Vec<_> = files.filter_map(|file| fs::read_to_string(file.path()).ok()).collect();
        texts.extend([self.log(), self.get("/v1/sandboxes").to_string()]);
        assert_eq!(texts.iter().find(|text| text.contains("s3cr3t")), None);
    }
}

impl Deref for Pool {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        if std::thread::panicking() {
            for pid in self.leftovers() {
                let _ = nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid), nix::sys::signal::SIGKILL);
            }
        } else if self.socket.exists() {
            self.assert_token_kept();
            self.sandboxes().iter().for_each(|sandbox| drop(self.send("DELETE", &sandbox.route(""), "")));
            self.assert_nothing_left();
        }
    }
}

/// Writes an executable through another process. A thread of this one could fork with it still open.
pub fn script(path: &Path, body: &str) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    let write = r#"printf '#!/bin/sh\n%s\n' "$1" >"$0" && chmod +x "$0""#;
    stdout(Command::new("sh").args(["-c", write]).arg(path).arg(body).output().unwrap());
}

/// The value after each `flag` in `argv`.
pub fn values<'a>(argv: &'a [String], flag: &str) -> Vec<&'a str> {
    argv.windows(2).filter(|pair| pair[0] == flag).map(|pair| pair[1].as_str()).collect()
}

/// A range below the ephemeral ports, which no earlier test's workload still holds. A listener just
/// before it keeps other tests off it.
fn free_ports() -> u16 {
    let bind = |port| TcpListener::bind(("127.0.0.1", port)).ok();
    let mut guards =
        (20000..32000).step_by(usize::from(PORTS) + 1).filter_map(|port| Some((port, bind(port)?)));
    let (port, guard) = guards.find(|(port, _)| (1..=PORTS).all(|next| bind(port + next).is_some())).unwrap();
    std::mem::forget(guard);
    port + 1
}
