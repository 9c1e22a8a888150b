//! What VMMs cost, from procfs and their own counters.

mod census;
mod disk;
mod gauges;
mod meter;
mod operations;
mod process;
mod prometheus;
mod recorder;
mod sampler;

use std::net::SocketAddr;

use anyhow::Context;
use serde::Deserialize;
use tokio::net::TcpListener;

pub use disk::{DiskUsage, Tally};
pub use gauges::Reading;
pub use meter::{Meter, Metrics, Totals};
pub use operations::OPERATIONS;
pub use process::Memory;
pub use prometheus::{SandboxFigures, scrape};
pub use prometheus_client::encoding::prometheus_text::CONTENT_TYPE;
pub use recorder::{HostProcess, Recorder};
pub use sampler::{Ask, readings};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Where to serve `/metrics` over TCP.
    pub listen: Option<SocketAddr>,
}

impl Settings {
    pub async fn bind(&self) -> anyhow::Result<Option<TcpListener>> {
        let Some(address) = self.listen else { return Ok(None) };
        let listener = TcpListener::bind(address).await;
        listener.map(Some).with_context(|| format!("cannot listen on {address}, which is metrics.listen"))
    }
}
