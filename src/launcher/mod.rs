//! The VMM binary that the daemon serves with, and what has been proved about it.

mod base;
mod halting;
mod kept;
mod proof;

use std::{
    os::unix::fs::MetadataExt,
    path::PathBuf,
    sync::{Arc, Mutex},
};

use fs_err as fs;
use torpor_common::{files, lock};
use torpor_system::{blocking, error::warn};
use torpor_vmm::{Kvm, Program, Release, Starter};

use self::kept::Kept;
pub use self::{
    base::start_for_base,
    kept::fsck,
    proof::{ProofReport, prove},
};
use crate::snapshot::{self, Image, Method, ProvenVmm};

/// Changes when the binary is replaced.
type Stamp = (u64, u64, i64, i64, bool);

pub struct Launcher {
    pub starter: Starter,
    wanted: Method,
    /// Where the proof runs: on the state directory's file system.
    scratch: Arc<tokio::sync::Mutex<PathBuf>>,
    proved: Mutex<Option<(Stamp, ProofReport)>>,
    /// Where binaries are kept. Unset in a launcher for one of those.
    shelf: Option<PathBuf>,
    kept: Mutex<Vec<(Kept, Arc<Self>)>>,
}

impl Launcher {
    pub fn new(starter: Starter, wanted: Method, scratch: PathBuf, shelf: PathBuf) -> Self {
        let (scratch, proved, kept) = (Arc::new(scratch.into()), Mutex::default(), Mutex::default());
        let launcher = Self { starter, wanted, scratch, proved, kept, shelf: Some(shelf.clone()) };
        Kept::list(&shelf).into_iter().for_each(|kept| launcher.shelve(kept));
        launcher
    }

    fn shelve(&self, kept: Kept) {
        let starter = Starter { program: Program::at(kept.program()), ..self.starter.clone() };
        let (scratch, proved, none) = (self.scratch.clone(), Mutex::default(), Mutex::default());
        let launcher = Self { starter, wanted: self.wanted, scratch, proved, shelf: None, kept: none };
        lock(&self.kept).push((kept, launcher.into()));
    }

    /// What restores a snapshot of `saved_by`: a binary that was kept, if today's cannot. If none can, it is today's.
    pub async fn for_release(&self, saved_by: &Release) -> anyhow::Result<(Starter, ProvenVmm)> {
        let proven = self.proven().await?;
        let is_needed = proven.vmm.name == saved_by.name && !proven.vmm.restores(saved_by);
        let kept = lock(&self.kept)
            .iter()
            .filter(|(kept, _)| is_needed && kept.release.restores(saved_by))
            .max_by_key(|(kept, _)| kept.release == *saved_by)
            .cloned();
        match kept {
            Some((_, old)) => Ok((old.starter.clone(), old.proven().await?)),
            None => Ok((self.starter.clone(), proven)),
        }
    }

    pub async fn for_image(&self, image: &Image) -> anyhow::Result<(Starter, ProvenVmm)> {
        let (proven, image) = (self.proven().await?, image.clone());
        // A restore names what is wrong with a manifest.
        if !self.old_releases(&proven.vmm).is_empty()
            && let Ok(saved_by) = blocking(move || snapshot::saved_by(&image)).await
        {
            return self.for_release(&saved_by).await;
        }
        Ok((self.starter.clone(), proven))
    }

    /// Those that are kept, and whose snapshots `current` cannot restore.
    pub fn old_releases(&self, current: &Release) -> Vec<Release> {
        let kept = lock(&self.kept);
        kept.iter().map(|(kept, _)| kept.release.clone()).filter(|old| !current.restores(old)).collect()
    }

    /// Removes every binary but `current` and those that are `needed`. No operation may be under way.
    pub fn keep_only(&self, current: &Release, needed: &[Release]) {
        let is_spare =
            |(kept, _): &mut (Kept, _)| kept.release != *current && !needed.contains(&kept.release);
        lock(&self.kept)
            .extract_if(.., is_spare)
            .for_each(|(kept, _)| warn(kept.remove(), "cannot remove an old VMM"));
    }

    /// An upgrade gives no notice, so this is done before any snapshot is taken.
    async fn keep(&self, release: &Release, program: PathBuf) {
        let is_new = !lock(&self.kept).iter().any(|(kept, _)| kept.release == *release);
        let is_wanted = is_new && release.must_be_kept() && self.caveat().is_none();
        let (Some(shelf), release) = (self.shelf.clone().filter(|_| is_wanted), release.clone()) else {
            return;
        };
        let kept = blocking(move || Kept::add(&shelf, release, &program)).await;
        warn(
            kept.map(|kept| self.shelve(kept)),
            "cannot keep a copy of the VMM, which its snapshots need after an upgrade",
        );
    }

    /// What users must be told about this VMM, if it is not a real one.
    pub fn caveat(&self) -> Option<&'static str> {
        self.starter.program.caveat
    }

    /// Runs the proof if this binary has not passed it. A failure is not remembered, so mending
    /// the host is enough.
    pub async fn proof(&self) -> anyhow::Result<ProofReport> {
        let program = self.starter.program.locate()?;
        let binary = fs::metadata(&program)?;
        // KVM's module may load after the daemon has started, and QEMU must then stop emulating.
        let stamp = (binary.ino(), binary.len(), binary.mtime(), binary.mtime_nsec(), Kvm::opens());
        let known = || lock(&self.proved).clone().filter(|(proved, _)| *proved == stamp);
        if let Some((_, report)) = known() {
            return Ok(report);
        }
        let scratch = self.scratch.lock().await;
        if let Some((_, report)) = known() {
            return Ok(report);
        }
        let dir = scratch.clone();
        blocking(move || files::remove(&dir).and_then(|()| fs::create_dir(&dir))).await?;
        let report = prove(&self.starter, &scratch, self.wanted).await;
        let dir = scratch.clone();
        blocking(move || files::remove(&dir)).await?;

        let report = report?;
        let ProvenVmm { vmm, method } = &report.proven;
        match &report.shortfall {
            Some(why) => tracing::warn!("{vmm} will take full snapshots: {why}"),
            None => tracing::info!(?method, "serving with {vmm}"),
        }
        self.keep(vmm, program).await;
        *lock(&self.proved) = Some((stamp, report.clone()));
        Ok(report)
    }

    pub async fn proven(&self) -> anyhow::Result<ProvenVmm> {
        Ok(self.proof().await?.proven)
    }
}
