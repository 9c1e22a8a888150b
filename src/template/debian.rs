//! The guest for a user who names none: a small Debian with Python, and Debian's cloud kernel.
//!
//! `mmdebstrap` makes it from Debian's packages, once. It runs as the user who asked, not in the daemon.

use std::{
    io::{BufRead, BufReader},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, ensure};
use fs_err as fs;
use serde::Serialize;

use crate::host::{durable, find_tool};

const SUITE: &str = "bookworm";
/// Raised when the guest changes, so that a cached one is not taken for it.
const EDITION: u32 = 2;
const PACKAGES: &str = "ca-certificates,curl,e2fsprogs,git,kmod,mount,procps,python3";
/// The kernel is unpacked beside the root, and not installed in it.
const HOOKS: [&str; 3] = [
    r#"chroot "$1" sh -ec 'mkdir /kernel && cd /kernel && chown _apt .
        apt-get download -qq $(apt-cache depends linux-image-cloud-$(dpkg --print-architecture) | sed -n "s/.*Depends: //p")
        dpkg -x *.deb . && rm *.deb && chown 0 . && depmod -b . $(ls lib/modules)'"#,
    "copy-out /kernel .",
    r#"rm -r "$1/kernel" && : >"$1/etc/resolv.conf" && echo sandbox >"$1/etc/hostname""#,
];

#[derive(Debug, Serialize)]
pub struct Debian {
    pub kernel: PathBuf,
    pub root: PathBuf,
}

/// Root's is where a system service can read it.
pub(super) fn cache() -> anyhow::Result<PathBuf> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let own = || variable("XDG_CACHE_HOME").or(variable("HOME").map(|home| home.join(".cache")));
    let shared = if nix::unistd::geteuid().is_root() { Some("/var/cache".into()) } else { own() };
    let dir = variable("TORPOR_CACHE_DIR").or(shared.map(|dir| dir.join("torpor")));
    Ok(std::path::absolute(dir.context("there is no cache directory; set TORPOR_CACHE_DIR")?)?)
}

impl Debian {
    /// Makes it unless it is in the cache, and tells `progress` each step.
    pub fn fetch(progress: impl Fn(&str)) -> anyhow::Result<Self> {
        let cache = cache()?;
        let dir = cache.join(format!("debian-{SUITE}-{EDITION}"));
        if !dir.exists() {
            fs::create_dir_all(&cache)?;
            let lock = fs::File::open(&cache)?;
            lock.file().lock()?;
            if !dir.exists() {
                let draft = durable::draft_of(&dir);
                let made = make(&draft, progress).and_then(|()| Ok(fs::rename(&draft, &dir)?));
                let _ = durable::remove(&draft);
                made.context(
                    "cannot make the Debian guest; mend that, or name your own with --kernel and --root",
                )?;
            }
        }
        Self::in_dir(&dir)
            .with_context(|| format!("{} is damaged; remove it, and it is made again", dir.display()))
    }

    fn in_dir(dir: &Path) -> anyhow::Result<Self> {
        let mut files = fs::read_dir(dir.join("kernel/boot"))?.flatten();
        let kernel = files.find(|file| file.file_name().to_string_lossy().starts_with("vmlinuz-"));
        let root = dir.join("root.tar");
        fs::metadata(&root)?;
        Ok(Self { kernel: kernel.context("it has no kernel")?.path(), root })
    }
}

fn make(dir: &Path, progress: impl Fn(&str)) -> anyhow::Result<()> {
    let mut command = Command::new(find_tool("mmdebstrap", "mmdebstrap and debian-archive-keyring")?);
    durable::remove(dir)?;
    fs::create_dir(dir)?;
    progress("making a Debian guest, which is done once");
    command.args(["--variant=apt", "--include", PACKAGES]);
    command.args(["doc", "man", "locale"].map(|name| format!("--dpkgopt=path-exclude=/usr/share/{name}/*")));
    command.args(HOOKS.map(|hook| format!("--customize-hook={hook}"))).args([SUITE, "root.tar"]);
    let mut child =
        command.current_dir(dir).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn()?;
    let mut complaints = Vec::new();
    for line in child.stderr.take().into_iter().flat_map(|log| BufReader::new(log).split(b'\n')) {
        let line = String::from_utf8_lossy(&line?).into_owned();
        match line.strip_prefix("I: ") {
            Some(step) if step.ends_with("...") => progress(step.trim_end_matches('.')),
            Some(_) => {}
            None => complaints.push(line),
        }
    }
    let last_words = complaints[complaints.len().saturating_sub(8)..].join("; ");
    ensure!(child.wait()?.success(), "mmdebstrap failed: {last_words}");
    // A cache that a power cut has emptied would pass for a whole one.
    Ok(nix::unistd::syncfs(fs::File::open(dir)?)?)
}
