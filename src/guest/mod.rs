//! The guest agent, the protocol that it speaks, and the daemon's client for it.

mod client;
#[cfg(test)]
mod fuzz;
pub mod init;
pub mod node;
pub mod protocol;
mod secret;
pub mod server;

pub use client::{Endpoint, Error, Flow, Output, Upload, tame};
pub use secret::Secret;
