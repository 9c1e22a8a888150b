//! The guest agent, the protocol that it speaks, and the daemon's client for it.

mod client;
pub mod init;
pub mod protocol;
pub mod server;

pub use client::{Endpoint, Error, Output, Upload};
