//! torpor's behaviour, through the real binary and socket.
//!
//! A test named in `tiers!` runs on the stand-in and on the real VMM, and the real one decides.

#[macro_use]
mod fixture;

mod admission;
mod api;
mod cape;
mod cli;
mod crashes;
mod daemon;
mod e2b;
mod exec;
mod faults;
mod forward;
mod hostile;
mod images;
mod lifecycle;
mod limits;
mod linux;
mod memory;
mod observe;
mod replay;
mod scripts;
mod snapshots;
mod vmm;
