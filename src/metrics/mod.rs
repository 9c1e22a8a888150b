//! What VMMs cost, from procfs and their own counters.

mod meter;
mod process;

pub use meter::{Meter, Metrics, Totals};
pub use process::Memory;
