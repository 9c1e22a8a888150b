//! How much the host has to give, and what to tell those who cannot have it.

use std::{path::PathBuf, sync::Arc, time::Duration};

use serde::Deserialize;
use torpor_system::{error::Code, file_limit, size::Size};

use super::{
    Amounts, Reserve, Resource,
    memory::{Budget, HostMemory},
};

/// What a running VM may have open: its process, directory, log, namespace and sockets, and the files of a start.
pub const VM_DESCRIPTORS: u64 = 9;
/// What a pause opens to sync it all at once.
const SLOT_DESCRIPTORS: u64 = 8;
/// The daemon's listeners, lock, namespaces and runtime.
const OWN_DESCRIPTORS: u64 = 24;

/// The `[admission]` table.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub memory_budget: Option<Size>,
    pub disk_reserve: Size,
    pub io_slots: std::num::NonZeroU16,
    #[serde(with = "humantime_serde")]
    pub wait: Duration,
    #[serde(with = "humantime_serde")]
    pub evict_after: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            memory_budget: None,
            disk_reserve: Size::mib(64),
            io_slots: const { std::num::NonZeroU16::new(8).unwrap() },
            wait: Duration::from_secs(120),
            evict_after: Duration::from_millis(250),
        }
    }
}

pub struct Limits {
    pub settings: Settings,
    pub memory: HostMemory,
    pub state_dir: PathBuf,
    pub reserve: Arc<Reserve>,
}

/// Refuses a limit on open files under which this many VMMs could not even be paused and killed.
pub fn check_file_limit(vmms: usize) -> anyhow::Result<()> {
    let (vmms, limit) = (vmms as u64, file_limit());
    anyhow::ensure!(
        vmms * 6 + OWN_DESCRIPTORS + 2 * SLOT_DESCRIPTORS <= limit,
        "a limit of {limit} open files is too low for the {vmms} VMMs that are running; raise it to {} or more \
         (LimitNOFILE=, or `ulimit -n`)",
        2 * (vmms * VM_DESCRIPTORS + OWN_DESCRIPTORS + 8 * SLOT_DESCRIPTORS)
    );
    Ok(())
}

pub fn too_large(ram: Size, budget: Size) -> anyhow::Error {
    Code::NoMemory.error(format!(
        "a guest of {ram} can never fit the memory budget of {budget}; raise admission.memory_budget"
    ))
}

impl Limits {
    /// Half of the descriptors are left to clients' connections, and theirs to guests.
    pub fn capacity(&self, budget: Budget) -> Amounts {
        let files = file_limit();
        let slots = (files / 128).clamp(1, self.settings.io_slots.get().into());
        let descriptors = (files / 2).saturating_sub(OWN_DESCRIPTORS + slots * SLOT_DESCRIPTORS);
        let free = self.reserve.total();
        Amounts([budget.now, free.saturating_sub(self.settings.disk_reserve.0), descriptors, slots])
    }

    /// For a claim that waiting would not help.
    pub fn refusal(&self, resource: Resource, need: Amounts, held: Amounts) -> anyhow::Error {
        let (need, held) = (Size(need.get(resource)), Size(held.get(resource)));
        match resource {
            Resource::Disk => Code::NoDiskSpace.error(format!(
                "{} has {} of disk space free, and this may take {need} beyond the reserve of {} and the {held} that is \
                 held for pausing running sandboxes; kill sandboxes or remove snapshots",
                self.state_dir.display(),
                Size(self.reserve.total()),
                self.settings.disk_reserve
            )),
            _ => Code::Busy.error(format!(
                "temporarily unavailable: the daemon's limit of {} open files leaves none for another running sandbox; \
                 pause or kill some, or raise it (LimitNOFILE=, or `ulimit -n`)",
                file_limit()
            )),
        }
    }

    /// For a claim that has waited for as long as it may.
    pub fn overdue(&self, need: Amounts, held: Amounts, budget: Budget, wait: Duration) -> anyhow::Error {
        let capacity = self.capacity(budget);
        let limit = match (held + need - capacity).overlap(need) {
            Some(Resource::Disk) => format!("the free disk space of {}", Size(capacity.get(Resource::Disk))),
            Some(Resource::Descriptors) => format!("the limit of {} open files", file_limit()),
            _ => format!("the memory budget of {}", Size(budget.now)),
        };
        let wait = humantime::format_duration(wait);
        Code::Busy
            .error(format!("temporarily unavailable: busy sandboxes filled {limit} for {wait}; try again"))
    }
}
