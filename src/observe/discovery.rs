//! Recognising VMM processes, whoever started them, and reaching their API sockets.

use std::{
    ffi::OsStr,
    fs, io,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use nix::{
    errno::Errno,
    fcntl::{OFlag, OpenHow, ResolveFlag, openat2},
};
use serde::Serialize;
use torpor_system::id::Id;
use torpor_vmm::{Deadlines, Dialect};
use utoipa::ToSchema;

use super::line::{Line, pin};

const SHIM: &str = "containerd-shim-cube-rs";
/// Holds a directory for each of Cube's sandboxes, in the shim's mount namespace.
const SHIM_DIR: &str = "/run/vc/vm";
pub(super) const SHIM_SOCKET: &str = "chapi";
const LONGEST_ID: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ToSchema)]
#[serde(rename_all = "kebab-case")]
#[schema(as = VmmKind)]
pub enum Kind {
    CloudHypervisor,
    CubeHypervisor,
    /// CubeSandbox's containerd shim, which has cube-hypervisor linked in.
    CubeShim,
    Qemu,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::CloudHypervisor => Dialect::CloudHypervisor.name(),
            Self::CubeHypervisor => Dialect::CubeHypervisor.name(),
            Self::CubeShim => "cube-shim",
            Self::Qemu => Dialect::Qemu.name(),
        }
    }
}

impl From<Dialect> for Kind {
    fn from(dialect: Dialect) -> Self {
        match dialect {
            Dialect::CloudHypervisor => Self::CloudHypervisor,
            Dialect::CubeHypervisor => Self::CubeHypervisor,
            Dialect::Qemu => Self::Qemu,
        }
    }
}

/// A program that keeps its own record of a VM's state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    Cube,
    Torpor,
}

/// A VMM, as far as its command line and working directory tell.
#[derive(Clone, Debug)]
pub struct Found {
    pub pid: i32,
    pub kind: Kind,
    pub stand_in: bool,
    pub sandbox_id: Option<String>,
    pub owner: Option<Owner>,
    /// As the VMM spells it: perhaps relative, and in its own mount namespace.
    socket: Option<PathBuf>,
    /// Whether another process made the socket and passed it on.
    inherited: bool,
}

impl Found {
    /// Every VMM in this pid namespace.
    pub fn all() -> io::Result<Vec<Self>> {
        let pids =
            fs::read_dir("/proc")?.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        Ok(pids.filter_map(Self::of).collect())
    }

    /// `None` if the process is something else, or is gone.
    pub fn of(pid: i32) -> Option<Self> {
        let line = fs::read(format!("/proc/{pid}/cmdline")).ok().filter(|line| !line.is_empty())?;
        let words = line.strip_suffix(b"\0").unwrap_or(&line).split(|byte| *byte == 0);
        let words: Vec<_> = words.map(OsStr::from_bytes).collect();
        // `comm` is no help: its 15 bytes are the same for every containerd shim.
        let program = fs::read_link(format!("/proc/{pid}/exe")).unwrap_or_default();
        let names = [program.as_path(), Path::new(words[0])]
            .map(|path| path.file_name().and_then(OsStr::to_str).unwrap_or_default())
            .map(|name| name.trim_end_matches(" (deleted)"));
        if names.contains(&SHIM) {
            return Self::shim(pid, &words);
        }
        if names.iter().any(|name| name.starts_with("qemu-system-") || *name == "qemu-kvm") {
            return Some(Self::qemu(pid, &words));
        }

        let socket = option(&words, "--api-socket");
        let stand_in = socket.is_some() && words[1] == "sim";
        let named = |dialect: &Dialect| match stand_in {
            true => option(&words, "--dialect").is_some_and(|name| name == dialect.name()),
            false => names.iter().any(|name| is_build_of(name, dialect.name())),
        };
        let dialect = [Dialect::CubeHypervisor, Dialect::CloudHypervisor].into_iter().find(named);
        // A renamed binary still has the flag and the thread. `ch-remote` has only the flag.
        let unnamed = || stand_in || socket.is_some() && threads(pid).any(|(_, name)| name == "vmm");
        let kind = dialect.or_else(|| unnamed().then_some(Dialect::CloudHypervisor))?.into();

        let own_id = torpor_id(pid);
        let descriptor = socket.and_then(|socket| socket.to_str()?.strip_prefix("fd=")?.parse().ok());
        let socket = match descriptor {
            Some(descriptor) => bound_path(pid, descriptor),
            None => socket.map(|socket| after(socket, "path=").unwrap_or(socket).into()),
        };
        Some(Self {
            pid,
            kind,
            stand_in,
            owner: own_id.is_some().then_some(Owner::Torpor),
            sandbox_id: own_id.or_else(|| option(&words, "--sandbox-id").map(id_text)),
            socket,
            inherited: descriptor.is_some(),
        })
    }

    /// A monitor that is set up in any other way, as libvirt's is, has a client that keeps it.
    fn qemu(pid: i32, words: &[&OsStr]) -> Self {
        let monitor = option(words, "-qmp").and_then(|monitor| after(monitor, "unix:")?.to_str());
        let socket = monitor
            .filter(|monitor| monitor.contains(",server"))
            .and_then(|monitor| monitor.split(',').next());
        let sandbox_id = torpor_id(pid);
        Self {
            pid,
            kind: Kind::Qemu,
            stand_in: false,
            owner: sandbox_id.is_some().then_some(Owner::Torpor),
            sandbox_id,
            socket: socket.map(Into::into),
            inherited: false,
        }
    }

    fn shim(pid: i32, words: &[&OsStr]) -> Option<Self> {
        // containerd also runs the shim for a moment, to start or to clean up after the real one.
        let is_errand = words.last().is_some_and(|last| *last == "start" || *last == "delete")
            || words.iter().any(|word| *word == "-info" || *word == "-v");
        let id = option(words, "-id");
        let directory = id.filter(|id| Path::new(id).file_name() == Some(id));
        (!is_errand).then(|| Self {
            pid,
            kind: Kind::CubeShim,
            stand_in: false,
            sandbox_id: id.map(id_text),
            owner: Some(Owner::Cube),
            socket: directory.map(|id| Path::new(SHIM_DIR).join(id).join(SHIM_SOCKET)),
            inherited: false,
        })
    }

    /// The API socket, by an absolute path that works in this mount namespace.
    pub fn api_socket(&self) -> Option<PathBuf> {
        let (pid, socket) = (self.pid, self.socket.as_ref()?);
        let cwd = || fs::read_link(format!("/proc/{pid}/cwd")).ok();
        let whole = if socket.is_absolute() { socket.clone() } else { cwd()?.join(socket) };
        let whole: PathBuf = whole.components().collect();
        let is_elsewhere = self.pin(socket).is_ok_and(|theirs| !is_at(&theirs, &whole));
        Some(if is_elsewhere { self.inside(&whole) } else { whole })
    }

    /// Any process can put any path on its command line, so nothing is sent to a socket that is not its own.
    pub async fn reach(&self, deadlines: Deadlines) -> anyhow::Result<Line> {
        let socket = self.socket.as_ref().context("it has no API socket")?;
        let line = async { Line::through(self.pin(socket)?, deadlines, |_| self.kind == Kind::Qemu).await };
        let line = line.await.with_context(|| format!("cannot connect to {}", socket.display()))?;
        ensure!(
            self.inherited || line.peer == Some(self.pid),
            "another process listens on {}",
            socket.display()
        );
        Ok(line)
    }

    /// Whether an absolute path is known to mean something else to the VMM than it does here.
    pub(super) fn is_blind_to(&self, path: &Path) -> bool {
        match self.pin(path) {
            Ok(theirs) => !is_at(&theirs, path),
            Err(error) => error.kind() == io::ErrorKind::NotFound,
        }
    }

    /// Takes hold of what the VMM means by `path`.
    pub(super) fn pin(&self, path: &Path) -> io::Result<fs::File> {
        if path.is_relative() {
            return pin(&Path::new(&format!("/proc/{}/cwd", self.pid)).join(path));
        }
        // A plain open would follow a link such as /var/run out of the VMM's root and into this one.
        let how =
            OpenHow::new().flags(OFlag::O_PATH | OFlag::O_CLOEXEC).resolve(ResolveFlag::RESOLVE_IN_ROOT);
        match openat2(pin(&self.inside(Path::new("/")))?, path, how) {
            Ok(pinned) => Ok(pinned.into()),
            Err(Errno::ENOENT) => Err(Errno::ENOENT.into()),
            Err(_) => pin(&self.inside(path)),
        }
    }

    fn inside(&self, path: &Path) -> PathBuf {
        Path::new(&format!("/proc/{}/root", self.pid)).join(path.strip_prefix("/").unwrap_or(path))
    }
}

/// A process's thread ids and names.
pub fn threads(pid: i32) -> impl Iterator<Item = (i32, String)> {
    fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten().filter_map(|task| {
        let name = fs::read_to_string(task.path().join("comm")).ok()?;
        Some((task.file_name().to_str()?.parse().ok()?, name.trim_end().to_owned()))
    })
}

fn is_at(file: &fs::File, path: &Path) -> bool {
    let inode = |found: io::Result<fs::Metadata>| found.ok().map(|found| (found.dev(), found.ino()));
    inode(file.metadata()) == inode(fs::metadata(path))
}

/// Releases are published as `cloud-hypervisor-static`, and often installed with their version.
fn is_build_of(name: &str, program: &str) -> bool {
    name.strip_prefix(program).is_some_and(|rest| {
        let version = rest.trim_start_matches(['-', '_', '.', 'v']);
        rest.is_empty() || rest.starts_with("-static") || version.starts_with(|c: char| c.is_ascii_digit())
    })
}

/// The value in `FLAG VALUE` or `FLAG=VALUE`.
fn option<'a>(words: &[&'a OsStr], flag: &str) -> Option<&'a OsStr> {
    (1..words.len()).find_map(|at| match after(words[at], flag)? {
        rest if rest.is_empty() => words.get(at + 1).copied(),
        rest => after(rest, "="),
    })
}

fn after<'a>(word: &'a OsStr, prefix: &str) -> Option<&'a OsStr> {
    word.as_bytes().strip_prefix(prefix.as_bytes()).map(OsStr::from_bytes)
}

fn id_text(word: &OsStr) -> String {
    word.to_string_lossy().chars().take(LONGEST_ID).collect()
}

/// A daemon runs each sandbox's VMM in `sandboxes/ID/vm/run`.
fn torpor_id(pid: i32) -> Option<String> {
    let cwd = fs::read_link(format!("/proc/{pid}/cwd")).ok()?;
    let dir = cwd.ancestors().nth(2).filter(|_| cwd.ends_with("vm/run"))?;
    let id: Id = dir.file_name()?.to_str()?.parse().ok()?;
    dir.parent()?.ends_with("sandboxes").then(|| id.to_string())
}

/// The name that one of a process's sockets is bound to.
fn bound_path(pid: i32, descriptor: i32) -> Option<PathBuf> {
    let inode = fs::metadata(format!("/proc/{pid}/fd/{descriptor}")).ok()?.ino();
    let sockets = procfs::process::Process::new(pid).ok()?.unix().ok()?;
    sockets.into_iter().find(|socket| socket.inode == inode)?.path
}
