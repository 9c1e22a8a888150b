//! Checking a stored microVM.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::ensure;
use torpor_snapshot::{
    VmDir,
    fsck::{self, Findings, Kind},
};
use torpor_system::{
    durable::{self, Plausible},
    process::Identity,
};

use super::record::{MachineRecord, StoredState};
use crate::metrics::Meter;

impl Plausible for MachineRecord {
    /// The counts are added to, and must have room for that.
    fn check(&self) -> anyhow::Result<()> {
        const MOST: u64 = 1 << 48;
        ensure!(self.sizes.as_ref().is_none_or(|sizes| sizes.pause_seq < MOST), "pause_seq is too large");
        ensure!(self.serial < MOST, "its serial number is too large");
        ensure!(
            Meter::new(self.totals.clone()).cpu() < Duration::from_secs(MOST),
            "its CPU time is too large"
        );
        self.profile.iter().try_for_each(|profile| profile.check())
    }
}

/// Checks the machine in a sandbox's directory. Gives the paths there that are the machine's, and
/// the VMM that it claims.
pub fn check(dir: &Path, findings: &mut Findings) -> (Vec<PathBuf>, Option<Identity>) {
    let vm_dir = VmDir::at(dir.join("vm"));
    let (path, next, spare) = (
        MachineRecord::path(&vm_dir),
        MachineRecord::next_path(&vm_dir),
        vm_dir.dir().with_extension("next"),
    );
    // A damaged manifest is reported with the checkpoint.
    let state = findings
        .loaded(&path, durable::load::<MachineRecord>(&path))
        .and_then(|_| MachineRecord::load(&vm_dir).ok());
    let state = state.map(|record| record.state);
    if !findings.has(Kind::Newer) {
        let is_paused = matches!(state, Some(StoredState::Paused));
        fsck::check(&vm_dir, is_paused, &[path, next.clone()], findings);
        is_paused.then_some(&next).into_iter().chain([&spare]).for_each(|path| findings.unfinished(path));
    }
    let vmm = if let Some(StoredState::Running(run)) = state { Some(run.vmm) } else { None };
    let logs = dir.join(crate::backend::journal::FILE);
    if logs.exists() {
        findings.loaded(&logs, durable::load::<crate::backend::Logs>(&logs));
    }
    findings.unfinished(&durable::draft_of(&logs));
    (vec![vm_dir.dir().into(), spare, durable::draft_of(&logs), logs], vmm)
}
