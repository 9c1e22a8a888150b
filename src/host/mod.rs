//! What every layer needs: durable files, processes, a terminal, and the types that name things.

pub mod durable;
pub mod entry;
pub mod error;
pub mod fault;
pub mod id;
#[cfg(test)]
pub mod mutation;
pub mod output;
pub mod process;
pub mod ranges;
pub mod size;
pub mod sparse;

/// Runs file or process work where it cannot hold up other sandboxes.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await {
        Ok(value) => value,
        Err(failure) => std::panic::resume_unwind(failure.into_panic()),
    }
}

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

/// Raises this process's limit on open files as far as it may go.
pub fn allow_many_files() -> nix::Result<()> {
    use nix::sys::resource::{Resource, getrlimit, setrlimit};
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)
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

/// Runs work to its end even if the caller stops waiting.
pub async fn detached<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> T {
    match tokio::spawn(work).await {
        Ok(value) => value,
        Err(failure) => std::panic::resume_unwind(failure.into_panic()),
    }
}

/// What an ordinary user may still write on the file system that holds `path`.
pub fn free_space(path: &std::path::Path) -> std::io::Result<size::Size> {
    let disk = nix::sys::statvfs::statvfs(path)?;
    Ok(size::Size(disk.blocks_available() * disk.fragment_size()))
}
