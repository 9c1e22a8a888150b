//! Checking a stored microVM.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::ensure;
use torpor_snapshot::{
    Part, VmDir,
    fsck::{self, Findings, Kind},
};
use torpor_system::{
    durable::{self, Plausible},
    process::Identity,
};

use super::record::{MachineRecord, StoredState};
use crate::metrics::Meter;

impl Plausible for MachineRecord {
    /// Both counts are added to, and must have room for that.
    fn check(&self) -> anyhow::Result<()> {
        const MOST: u64 = 1 << 48;
        ensure!(self.sizes.as_ref().is_none_or(|sizes| sizes.pause_seq < MOST), "pause_seq is too large");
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
    let (path, spare) = (vm_dir.dir().join("machine.json"), vm_dir.dir().with_extension("next"));
    let mut vmm = None;
    match findings.loaded(&path, MachineRecord::load(&vm_dir)).map(|record| (record.state, record.sums)) {
        Some((StoredState::Paused, _)) => fsck::at_rest(&vm_dir, findings),
        Some((StoredState::Running(run), sums)) => {
            fsck::in_use(&vm_dir, sums, findings);
            vmm = Some(run.vmm);
        }
        // A reboot needs these. The rest is kept for whoever asks why it failed.
        Some((StoredState::Failed(_), sums)) => fsck::by_sums(&vm_dir, sums.only(&Part::FIXED), findings),
        None => {}
    }
    if !findings.has(Kind::Newer) {
        let draft = durable::draft_of(&path);
        [&draft, &spare].into_iter().for_each(|path| findings.unfinished(path));
        fsck::survey(&vm_dir, &[path, draft], findings);
    }
    let logs = dir.join(crate::backend::journal::FILE);
    if logs.exists() {
        findings.loaded(&logs, durable::load::<crate::backend::Logs>(&logs));
    }
    findings.unfinished(&durable::draft_of(&logs));
    (vec![vm_dir.dir().into(), spare, durable::draft_of(&logs), logs], vmm)
}
