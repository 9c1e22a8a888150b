//! The VMM binary that the daemon serves with, and what has been proved about it.

mod base;
mod proof;

use std::{os::unix::fs::MetadataExt, path::PathBuf, sync::Mutex};

use fs_err as fs;

pub use self::{
    base::start_for_base,
    proof::{ProofReport, prove},
};
use crate::{
    host::{blocking, durable, lock},
    snapshot::{Method, ProvenVmm},
    vmm::Starter,
};

/// Changes when the binary is replaced.
type Stamp = (u64, u64, i64, i64);

pub struct Launcher {
    pub starter: Starter,
    wanted: Method,
    /// Where the proof runs: on the state directory's file system.
    scratch: tokio::sync::Mutex<PathBuf>,
    proved: Mutex<Option<(Stamp, ProofReport)>>,
}

impl Launcher {
    pub fn new(starter: Starter, wanted: Method, scratch: PathBuf) -> Self {
        Self { starter, wanted, scratch: scratch.into(), proved: Mutex::default() }
    }

    /// What users must be told about this VMM, if it is not a real one.
    pub fn caveat(&self) -> Option<&'static str> {
        self.starter.program.caveat
    }

    /// Runs the proof if this binary has not passed it. A failure is not remembered, so mending
    /// the host is enough.
    pub async fn proof(&self) -> anyhow::Result<ProofReport> {
        let binary = fs::metadata(self.starter.program.locate()?)?;
        let stamp = (binary.ino(), binary.len(), binary.mtime(), binary.mtime_nsec());
        let known = || lock(&self.proved).clone().filter(|(proved, _)| *proved == stamp);
        if let Some((_, report)) = known() {
            return Ok(report);
        }
        let scratch = self.scratch.lock().await;
        if let Some((_, report)) = known() {
            return Ok(report);
        }
        let dir = scratch.clone();
        blocking(move || durable::remove(&dir).and_then(|()| fs::create_dir(&dir))).await?;
        let report = prove(&self.starter, &scratch, self.wanted).await;
        let dir = scratch.clone();
        blocking(move || durable::remove(&dir)).await?;

        let report = report?;
        let ProvenVmm { vmm, method } = &report.proven;
        match &report.shortfall {
            Some(why) => tracing::warn!("{vmm} will take full snapshots: {why}"),
            None => tracing::info!(?method, "serving with {vmm}"),
        }
        *lock(&self.proved) = Some((stamp, report.clone()));
        Ok(report)
    }

    pub async fn proven(&self) -> anyhow::Result<ProvenVmm> {
        Ok(self.proof().await?.proven)
    }
}
