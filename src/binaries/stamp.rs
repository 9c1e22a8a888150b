//! What a proof depends on, so that it is repeated only when one of those things has changed.
//!
//! The proof is also stored, as `scratch/proof.json`, for the next daemon. That file is only a cache, and is good
//! until the host reboots.

use std::{
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use fs_err as fs;
use serde::{Deserialize, Serialize};
use torpor_snapshot::{Method, ProvenVmm, fsck::Findings};
use torpor_system::durable::{self, Plausible, Stored};
use torpor_vmm::{Kvm, Starter};

pub const PROOF_FILE: &str = "proof.json";

/// The things that can change while a daemon runs.
#[derive(Clone, Debug, PartialEq)]
pub struct Stamp {
    /// The binary's inode, length and modification time.
    binary: (u64, u64, i64, i64),
    /// KVM's module may load after the daemon has started, and QEMU must then stop emulating.
    has_kvm: bool,
}

/// The stored proof's file, and the conditions under which this daemon can use it.
pub struct Cache {
    path: PathBuf,
    conditions: String,
}

#[derive(Serialize, Deserialize)]
struct Record {
    conditions: String,
    proven: ProvenVmm,
}

impl Stored for Record {
    const FORMAT: u32 = 1;
    const HAS_CHECKSUM: bool = true;
}

impl Plausible for Record {
    /// It is used only if its conditions are this daemon's.
    fn check(&self) -> anyhow::Result<()> {
        Ok(())
    }
}

fn identity(program: &Path) -> io::Result<(u64, u64, i64, i64)> {
    fs::metadata(program).map(|found| (found.ino(), found.len(), found.mtime(), found.mtime_nsec()))
}

impl Stamp {
    pub fn of(program: &Path) -> io::Result<Self> {
        Ok(Self { binary: identity(program)?, has_kvm: Kvm::opens() })
    }

    /// Between daemons, torpor itself, its settings, the kernel and the file system can change too.
    pub fn stored_in(&self, scratch: &Path, starter: &Starter, wanted: Method) -> anyhow::Result<Cache> {
        let conditions = (
            (self, identity("/proc/self/exe".as_ref())?),
            (wanted, &starter.program, starter.qemu, starter.jail.measures()),
            (procfs::sys::kernel::random::boot_id()?, fs::metadata(scratch)?.dev()),
        );
        Ok(Cache { path: scratch.join(PROOF_FILE), conditions: format!("{conditions:?}") })
    }
}

impl Cache {
    pub fn load(&self) -> Option<ProvenVmm> {
        let record: Record = durable::load(&self.path).ok()?;
        (record.conditions == self.conditions).then_some(record.proven)
    }

    pub fn save(self, proven: ProvenVmm) -> io::Result<()> {
        durable::replace(&self.path, &Record { conditions: self.conditions, proven })
    }
}

/// Checks the stored proof at `path`, if there is one.
pub fn fsck_proof(path: &Path, findings: &mut Findings) {
    if path.exists() {
        findings.loaded(path, durable::load::<Record>(path));
    }
}
