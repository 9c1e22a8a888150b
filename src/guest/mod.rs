//! The guest agent, the protocol that it speaks, and the daemon's client for it.

mod client;
#[cfg(test)]
mod fuzz;
pub mod init;
pub mod kernel;
pub mod node;
mod outcome;
pub mod protocol;
mod secret;
pub mod server;

pub use client::{Endpoint, Flushed};
pub use outcome::{Error, Flow, Greeting, Listing, Output, Upload};
pub use secret::Secret;
