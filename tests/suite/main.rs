//! torpor's behaviour, through the real binary and socket.
//!
//! A test named in `tiers!` runs on the stand-in and on real VMMs, and the real ones decide. A test fails if the
//! machine lacks something that it needs, so `scripts/test` selects the tests that can run, and lists the others.

#[macro_use]
mod fixture;

mod admission;
mod api;
mod archives;
mod builds;
mod cape;
mod checkpoints;
mod cli;
mod confinement;
mod containers;
mod copies;
mod crashes;
mod daemon;
mod density;
mod diff;
mod durability;
mod e2b;
mod episode;
mod exec;
mod faults;
mod formats;
mod forward;
mod fsck;
mod full_disk;
mod gateway;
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
mod overcommit;
mod packing;
mod pressure;
mod processes;
mod qemu;
mod replay;
mod rights;
mod scripts;
mod sleep;
mod snapshots;
mod timers;
mod upkeep;
mod usage;
mod vmm;
mod volumes;
