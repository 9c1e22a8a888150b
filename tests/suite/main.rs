//! torpor's behaviour, through the real binary and socket.
//!
//! A test named in `tiers!` runs on the stand-in and on the real VMM, and the real one decides.

#[macro_use]
mod fixture;

mod admission;
mod api;
mod cli;
mod crashes;
mod daemon;
mod exec;
mod faults;
mod lifecycle;
mod linux;
mod memory;
mod observe;
mod snapshots;
mod vmm;
