//! Small helpers that both the host and the guest agent use.

pub mod arch;
pub mod files;

use std::{error::Error, io};

use nix::errno::Errno;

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

/// Runs work that changes its thread for good, as entering a namespace does.
pub fn on_own_thread<T: Send>(work: impl FnOnce() -> T + Send) -> std::io::Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, work)?;
        Ok(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}

/// A count of bytes in memory. torpor runs on 64-bit hosts only, so nothing is lost.
pub fn in_memory(bytes: u64) -> usize {
    usize::try_from(bytes).expect("a 64-bit host")
}

/// The system's error numbers among an error and its causes.
pub fn errnos<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = Errno> + 'a {
    std::iter::successors(Some(error), |error| (*error).source()).filter_map(|cause| {
        let number = cause.downcast_ref::<io::Error>().and_then(io::Error::raw_os_error).map(Errno::from_raw);
        number.or(cause.downcast_ref().copied())
    })
}

/// An error with all of its causes.
pub fn in_full(error: impl Into<anyhow::Error>) -> String {
    format!("{:#}", error.into())
}
