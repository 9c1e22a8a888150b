//! The guest agent, the protocol that it speaks, and the daemon's client for it.

mod client;
pub mod init;
pub mod node;
pub mod protocol;
mod secret;
pub mod server;

pub use client::{Endpoint, Error, Output, Upload};
pub use secret::Secret;
