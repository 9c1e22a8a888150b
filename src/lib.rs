//! A per-host agent that pauses AI-agent sandboxes to disk on an unpatched Cloud Hypervisor.
//!
//! The interface is the `torpor` command and its HTTP API. This library exports only that program's entry point.

#![warn(missing_docs)]

mod api;
mod backend;
mod binaries;
mod build;
mod cli;
mod config;
mod daemon;
mod e2b;
mod guest;
mod metrics;
mod observe;
mod replay;
mod sandbox;
mod scheduler;
mod sim;
mod template;

use std::process::ExitCode;

/// Runs the `torpor` command with this process's arguments.
pub fn main() -> ExitCode {
    cli::main()
}
