//! A per-host agent that pauses AI-agent sandboxes to disk on an unpatched Cloud Hypervisor.
//!
//! The interface is the `torpor` command and its HTTP API. This library only holds the two
//! programs' entry points.

mod api;
mod backend;
mod cli;
mod config;
mod cube;
mod daemon;
mod guest;
mod host;
mod metrics;
mod sandbox;
mod sim;
mod snapshot;
mod template;
mod vmm;

use std::process::ExitCode;

/// Runs the `torpor` command with this process's arguments.
pub fn main() -> ExitCode {
    cli::main()
}

/// Runs the guest agent. It must be PID 1, and returns only if the machine cannot be set up.
pub fn guest_main() -> ExitCode {
    if let Err(error) = guest::init::run() {
        eprintln!("torpor-guest: {error:#}");
    }
    ExitCode::FAILURE
}
