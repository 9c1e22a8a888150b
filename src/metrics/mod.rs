//! What this daemon's sandboxes and operations cost, from procfs and their VMMs' own counters.

mod meter;
mod operations;
mod process;

pub use meter::{Meter, Metrics, Totals};
pub use operations::OPERATIONS;
pub use process::Memory;
