//! A per-host agent that pauses AI-agent sandboxes to disk on an unpatched Cloud Hypervisor.
//!
//! The interface is the `torpor` command and its HTTP API. This library only holds the two
//! programs' entry points.

mod api;
mod backend;
mod cli;
mod config;
mod daemon;
mod guest;
mod host;
mod jail;
mod launcher;
mod metrics;
mod mux;
mod net;
mod observe;
mod replay;
mod sandbox;
mod scheduler;
mod sim;
mod snapshot;
mod template;
mod vmm;

use std::process::ExitCode;

/// Runs the `torpor` command with this process's arguments.
pub fn main() -> ExitCode {
    cli::main()
}

/// Runs the guest agent: over TCP if its first argument is `listen`, as a guest's `modprobe` if it is
/// that, and otherwise as a VM's PID 1.
pub fn guest_main() -> ExitCode {
    let arguments: Vec<String> = std::env::args_os().map(|word| word.to_string_lossy().into()).collect();
    let outcome = match arguments.as_slice() {
        [_, mode, rest @ ..] if mode == "listen" => guest::node::run(rest),
        [_, mode, rest @ ..] if mode == "modprobe" => guest::init::modprobe::run(rest),
        _ => guest::init::run(),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    eprintln!("torpor-guest: {error:#}");
    ExitCode::FAILURE
}
