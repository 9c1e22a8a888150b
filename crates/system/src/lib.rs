//! The host's operating system as the daemon uses it: durable files, processes, background jobs, ids and errors.

pub mod allowance;
pub mod durable;
pub mod entry;
pub mod error;
pub mod fault;
pub mod filesystem;
pub mod id;
pub mod jobs;
pub mod output;
pub mod pipe;
pub mod process;
pub mod ranges;
pub mod size;
pub mod sparse;

pub use jobs::{blocking, detached};

/// Finds a system program. An ordinary user's PATH may lack `/sbin`.
pub fn find_tool(name: &str, package: &str) -> anyhow::Result<std::path::PathBuf> {
    let found = which::which(name).or_else(|_| which::which(format!("/sbin/{name}")));
    found.map_err(|_| anyhow::anyhow!("cannot find {name}; install {package}"))
}

/// Reads a leading `~` as a shell would, for a path from a file or a variable.
pub fn from_home(path: impl AsRef<std::path::Path>) -> std::path::PathBuf {
    let path = path.as_ref();
    path.strip_prefix("~").ok().zip(std::env::home_dir()).map_or(path.into(), |(rest, home)| home.join(rest))
}

/// Raises this process's limit on open files as far as it may go.
pub fn allow_many_files() -> nix::Result<()> {
    use nix::sys::resource::{Resource, getrlimit, setrlimit};
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)
}

/// Makes glibc give large free blocks back to the kernel. Left alone, it may keep 64 MiB for each thread that was once busy.
pub fn return_free_memory() {
    #[cfg(target_env = "gnu")]
    if std::env::var_os("MALLOC_MMAP_THRESHOLD_").is_none() {
        for threshold in [libc::M_MMAP_THRESHOLD, libc::M_TRIM_THRESHOLD] {
            // SAFETY: no memory is passed, and the call takes the allocator's own lock.
            unsafe { libc::mallopt(threshold, 4 << 20) };
        }
    }
}

/// How many files this process may have open.
pub fn file_limit() -> u64 {
    use nix::sys::resource::{Resource, getrlimit};
    getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(now, _)| now)
}

/// Keeps systemd from ending a start that has much stored data to migrate. Each call allows ten more minutes.
pub fn ask_for_time() {
    let _ = sd_notify::notify(&[sd_notify::NotifyState::ExtendTimeoutUsec(600_000_000)]);
}

/// No timeout may be longer, so adding one to an instant cannot overflow.
pub const LONGEST_WAIT: std::time::Duration = std::time::Duration::from_secs(366 * 24 * 3600);

/// The time now, in the form that records and replies give it: RFC 3339, UTC, which sorts as text.
pub fn timestamp() -> String {
    humantime::format_rfc3339_micros(std::time::SystemTime::now()).to_string()
}
