//! The guest agent. It runs as PID 1 in a microVM, as the workload on a CAPE node, and inside the stand-in VMM.

pub mod init;
mod node;
pub mod server;

use std::{panic::resume_unwind, process::ExitCode};

/// Runs the agent: over TCP if its first argument is `listen`, as a guest's `modprobe` if the first argument is
/// `modprobe`, and otherwise as a VM's PID 1.
pub fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args_os().map(|word| word.to_string_lossy().into()).collect();
    let outcome = match arguments.as_slice() {
        [_, mode, rest @ ..] if mode == "listen" => node::run(rest),
        [_, mode, rest @ ..] if mode == "modprobe" => init::modprobe::run(rest),
        _ => init::run(),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    eprintln!("torpor-guest: {error:#}");
    ExitCode::FAILURE
}

/// Starts work on another thread at once, so that it cannot hold up other requests.
fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> impl Future<Output = T> {
    let job = tokio::task::spawn_blocking(work);
    async { job.await.unwrap_or_else(|failure| resume_unwind(failure.into_panic())) }
}
