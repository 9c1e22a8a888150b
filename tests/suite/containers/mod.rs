//! Whatever works in a container works in a sandbox.

mod commands;
mod differential;
mod files;
mod kernel;
mod reference;
