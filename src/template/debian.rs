//! The stock guests, for a user who names none: a small Debian with Python, and Debian's cloud kernel.
//!
//! `mmdebstrap` makes each from Debian's packages, once. It runs as the user who asked, not in the daemon.

use std::{
    io::{BufRead, BufReader},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, ensure};
use fs_err as fs;
use serde::Serialize;
use torpor_common::files;
use torpor_system::{durable, find_tool};

const SUITE: &str = "bookworm";
/// Raised when the guest changes, so that a cached one is not taken for it.
const EDITION: u32 = 3;
const PACKAGES: &str =
    "ca-certificates,curl,e2fsprogs,git,kmod,mount,procps,python3,python3-pip,python-is-python3,sudo";
/// The kernel is unpacked beside the root, and not installed in it.
const HOOKS: [&str; 4] = [
    // As on E2B, `user` may become root, and pip installs without a virtual environment.
    r#"chroot "$1" sh -ec 'useradd --create-home --shell /bin/bash --groups sudo user
        printf "Defaults !fqdn\nuser ALL=(ALL:ALL) NOPASSWD: ALL\n" >/etc/sudoers.d/user && chmod 440 /etc/sudoers.d/user
        rm /usr/lib/python3*/EXTERNALLY-MANAGED'"#,
    r#"chroot "$1" sh -ec 'mkdir /kernel && cd /kernel && chown _apt .
        apt-get download -qq $(apt-cache depends linux-image-cloud-$(dpkg --print-architecture) | sed -n "s/.*Depends: //p")
        dpkg -x *.deb . && rm *.deb && chown 0 . && depmod -b . $(ls lib/modules)'"#,
    "copy-out /kernel .",
    r#"rm -r "$1/kernel" && : >"$1/etc/resolv.conf" && echo sandbox >"$1/etc/hostname""#,
];

/// The template that E2B's code interpreter asks for.
pub const CODE_INTERPRETER: &str = "code-interpreter-v1";
/// The version of Python in [`SUITE`], and the newest wheels that its C library runs.
const PYTHON: (&str, u32) = ("3.11", 36);
/// Deno is the kernel for JavaScript and TypeScript. Matplotlib is of the series that E2B has, since the next one
/// drops arguments that much code still uses.
const WHEELS: &str = "bash_kernel beautifulsoup4 deno e2b-charts ipykernel==6.* matplotlib==3.10.* numpy \
    openpyxl pandas pillow requests scikit-learn scipy seaborn typing_extensions";
/// These install the wheels. pip has written their scripts for the host's Python, so only Deno's program is kept.
const INTERPRETER_HOOKS: [&str; 2] = [
    "copy-in wheels /",
    r#"chroot "$1" sh -ec 'install /wheels/bin/deno /usr/local/bin && rm -r /wheels/bin /wheels/share
        packages=$(python3 -c "import site; print(site.getsitepackages()[0])")
        chown -R 0:0 /wheels && chmod -R go=rX /wheels && mv /wheels/* $packages && rmdir /wheels
        find $packages -depth -type d -name tests -exec rm -r {} +
        python3 -m compileall -qq -j0 $packages || :
        export HOME=/root && unset XDG_CACHE_HOME XDG_CONFIG_HOME
        python3 -m bash_kernel.install --prefix /usr/local >/dev/null
        python3 -c "import matplotlib.pyplot"
        mkdir /usr/local/share/jupyter/kernels/javascript && cat >/usr/local/share/jupyter/kernels/javascript/kernel.json' <<'END'
{"argv": ["deno", "jupyter", "--kernel", "--conn", "{connection_file}"], "display_name": "Deno",
 "language": "typescript", "interrupt_mode": "message", "env": {"NO_COLOR": "1", "DENO_NO_UPDATE_CHECK": "1"}}
END"#,
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flavour {
    Small,
    /// With Jupyter kernels and libraries for data, from the Python package index that the host's pip uses.
    CodeInterpreter,
}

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
    pub fn fetch(flavour: Flavour, progress: impl Fn(&str)) -> anyhow::Result<Self> {
        let cache = cache()?;
        let name = if flavour == Flavour::Small { "debian" } else { "code-interpreter" };
        let dir = cache.join(format!("{name}-{SUITE}-{EDITION}"));
        if !dir.exists() {
            fs::create_dir_all(&cache)?;
            let lock = fs::File::open(&cache)?;
            lock.file().lock()?;
            if !dir.exists() {
                let draft = durable::draft_of(&dir);
                let made = make(&draft, flavour, progress).and_then(|()| Ok(fs::rename(&draft, &dir)?));
                let _ = files::remove(&draft);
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

fn download_wheels(to: &Path) -> anyhow::Result<()> {
    let mut pip = Command::new(find_tool("pip3", "python3-pip")?);
    pip.args(["install", "--quiet", "--no-compile", "--only-binary=:all:", "--python-version", PYTHON.0]);
    let libraries = (17..=PYTHON.1).rev().map(|minor| format!("_2_{minor}")).chain(["2014".into()]);
    pip.args(libraries.map(|library| format!("--platform=manylinux{library}_{}", std::env::consts::ARCH)));
    let output = pip.arg("--target").arg(to).args(WHEELS.split_whitespace()).output()?;
    ensure!(output.status.success(), "pip failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}

fn make(dir: &Path, flavour: Flavour, progress: impl Fn(&str)) -> anyhow::Result<()> {
    let mut command = Command::new(find_tool("mmdebstrap", "mmdebstrap and debian-archive-keyring")?);
    files::remove(dir)?;
    fs::create_dir(dir)?;
    progress("making a Debian guest, which is done once");
    command.args(["--variant=apt", "--include", PACKAGES]);
    command.args(["doc", "man", "locale"].map(|name| format!("--dpkgopt=path-exclude=/usr/share/{name}/*")));
    if flavour == Flavour::CodeInterpreter {
        progress("downloading Python packages");
        download_wheels(&dir.join("wheels"))?;
        command.args(INTERPRETER_HOOKS.map(|hook| format!("--customize-hook={hook}")));
    }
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
    files::remove(&dir.join("wheels"))?;
    // A cache that a power cut has emptied would pass for a whole one.
    Ok(nix::unistd::syncfs(fs::File::open(dir)?)?)
}
