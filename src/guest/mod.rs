//! The daemon's client for a guest agent, and the program that it sends to a guest to run code cells.

mod client;
#[cfg(test)]
mod fuzz;
pub mod kernel;
mod outcome;

pub use client::{Endpoint, Flushed, Introduction, Position};
pub use outcome::{Error, Flow, Greeting, Listing, Output, Upload};
