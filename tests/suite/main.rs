//! torpor's behaviour, through the real binary and socket.
//!
//! A test named in `tiers!` runs on the stand-in and on real VMMs, and the real ones decide.

#[macro_use]
extern crate test_attribute;

#[macro_use]
mod runner;
#[macro_use]
mod fixture;

mod admission;
mod api;
mod archives;
mod cape;
mod cli;
mod confinement;
mod containers;
mod copies;
mod crashes;
mod daemon;
mod density;
mod durability;
mod e2b;
mod episode;
mod exec;
mod faults;
mod formats;
mod forward;
mod fsck;
mod full_disk;
mod hostile;
mod hosts;
mod images;
mod interruptions;
mod layers;
mod lifecycle;
mod limits;
mod linux;
mod memory;
mod network;
mod observe;
mod packing;
mod pressure;
mod processes;
mod qemu;
mod replay;
mod rights;
mod scripts;
mod snapshots;
mod timers;
mod upkeep;
mod usage;
mod vmm;

fn main() -> std::process::ExitCode {
    runner::main()
}
