//! The VMM binaries that the daemon has, today's and any that old snapshots need, and what it has proved about each.

mod halting;
mod kept;
mod proof;
mod stamp;

use std::{
    path::PathBuf,
    sync::{Arc, Mutex},
};

use fs_err as fs;
use torpor_common::{files, lock};
use torpor_snapshot::{Method, ProvenVmm};
use torpor_system::{blocking, error::warn};
use torpor_vmm::{Program, Release, Starter};

use self::{kept::Kept, stamp::Stamp};
pub use self::{
    kept::fsck,
    proof::{ProofReport, prove},
    stamp::{PROOF_FILE, fsck_proof},
};

pub struct Binaries {
    pub starter: Starter,
    wanted: Method,
    /// Where the proof runs: on the state directory's file system.
    scratch: Arc<tokio::sync::Mutex<PathBuf>>,
    proved: Mutex<Option<(Stamp, ProofReport)>>,
    /// Where binaries are kept. Unset in the instance for one of those.
    shelf: Option<PathBuf>,
    kept: Mutex<Vec<(Kept, Arc<Self>)>>,
}

impl Binaries {
    pub fn new(starter: Starter, wanted: Method, scratch: PathBuf, shelf: PathBuf) -> Self {
        let (scratch, proved, kept) = (Arc::new(scratch.into()), Mutex::default(), Mutex::default());
        let binaries = Self { starter, wanted, scratch, proved, kept, shelf: Some(shelf.clone()) };
        Kept::list(&shelf).into_iter().for_each(|kept| binaries.shelve(kept));
        binaries
    }

    fn shelve(&self, kept: Kept) {
        let starter = Starter { program: Program::at(kept.program()), ..self.starter.clone() };
        let (scratch, proved, none) = (self.scratch.clone(), Mutex::default(), Mutex::default());
        let binaries = Self { starter, wanted: self.wanted, scratch, proved, shelf: None, kept: none };
        lock(&self.kept).push((kept, binaries.into()));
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
        let stamp = Stamp::of(&program)?;
        let known = || lock(&self.proved).clone().filter(|(proved, _)| *proved == stamp);
        if let Some((_, report)) = known() {
            return Ok(report);
        }
        let scratch = self.scratch.lock().await;
        if let Some((_, report)) = known() {
            return Ok(report);
        }
        // A binary that was kept is seldom used, so only the current one's proof is stored.
        let stored =
            self.shelf.as_ref().and_then(|_| stamp.stored_in(&scratch, &self.starter, self.wanted).ok());
        let report = match stored.as_ref().and_then(|stored| stored.load()) {
            Some(proven) => ProofReport { proven, shortfall: None },
            None => {
                let (dir, again) = (scratch.join("vm"), scratch.join("vm"));
                blocking(move || files::remove(&dir).and_then(|()| fs::create_dir(&dir))).await?;
                let report = prove(&self.starter, &again, self.wanted).await;
                blocking(move || files::remove(&again)).await?;
                let report = report?;
                if let Some(stored) = stored.filter(|_| report.shortfall.is_none()) {
                    let proven = report.proven.clone();
                    warn(blocking(move || stored.save(proven)).await, "cannot store the VMM's proof");
                }
                report
            }
        };
        let ProvenVmm { vmm, method } = &report.proven;
        match &report.shortfall {
            Some(why) => tracing::warn!("{vmm} will take full snapshots: {why}"),
            None => tracing::info!(?method, "serving with {vmm}"),
        }
        self.keep(vmm, program).await;
        *lock(&self.proved) = Some((stamp, report.clone()));
        Ok(report)
    }

    /// Whether a pause is known to write all of a guest's RAM. This runs no proof.
    pub fn saves_all(&self) -> bool {
        lock(&self.proved).as_ref().map_or(self.wanted, |(_, report)| report.proven.method) == Method::Full
    }

    pub async fn proven(&self) -> anyhow::Result<ProvenVmm> {
        Ok(self.proof().await?.proven)
    }
}
