//! What every layer needs: durable files, processes, a terminal, and the types that name things.

pub mod allowance;
pub mod arch;
pub mod durable;
pub mod entry;
pub mod error;
pub mod fault;
pub mod filesystem;
pub mod id;
pub mod jobs;
#[cfg(test)]
pub mod mutation;
pub mod output;
pub mod process;
pub mod ranges;
pub mod size;
pub mod sparse;
pub mod version;

pub use jobs::{blocking, detached};

/// Runs work that changes its thread for good, as entering a namespace does.
pub fn on_own_thread<T: Send>(work: impl FnOnce() -> T + Send) -> std::io::Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, work)?;
        Ok(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}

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

/// How many files this process may have open.
pub fn file_limit() -> u64 {
    use nix::sys::resource::{Resource, getrlimit};
    getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(now, _)| now)
}

/// Locks a mutex whose data stays valid if a holder panics, as all of torpor's do.
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// Bytes from the kernel's generator.
pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("getrandom does not fail once the kernel has booted");
    bytes
}

/// No timeout may be longer, so adding one to an instant cannot overflow.
pub const LONGEST_WAIT: std::time::Duration = std::time::Duration::from_secs(366 * 24 * 3600);

/// The time now, in the form that records and replies give it: RFC 3339, UTC, which sorts as text.
pub fn timestamp() -> String {
    humantime::format_rfc3339_micros(std::time::SystemTime::now()).to_string()
}

/// What an ordinary user may still write on the file system that holds `path`.
pub fn free_space(path: &std::path::Path) -> std::io::Result<size::Size> {
    let disk = nix::sys::statvfs::statvfs(path)?;
    Ok(size::Size(disk.blocks_available() * disk.fragment_size()))
}
