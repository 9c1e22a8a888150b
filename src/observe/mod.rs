//! Watching and controlling every VMM on the host, whoever started it. None of this needs a daemon.

mod census;
pub mod cube;
mod discovery;
mod disk;
mod extents;
mod foreign;
mod gauges;
mod line;
mod prometheus;
mod recorder;
mod sampler;
pub mod top;

pub use discovery::{Found, Kind, Owner};
pub use disk::{DiskUsage, Space, Tally};
pub use foreign::{Foreign, Saving};
pub use gauges::Reading;
pub use prometheus::{SandboxFigures, Settings, scrape};
pub use prometheus_client::encoding::prometheus_text::CONTENT_TYPE;
pub use recorder::{HostProcess, Recorder};
pub use sampler::{Ask, readings};
