//! Deciding when there is room for another running VM.
//!
//! A running VM is charged its whole RAM, since a guest may touch all of it at any moment. The sum
//! must fit the memory budget, and the free disk too, so that every running VM can be paused.
//! Waiters are served in order. The first one asks idle sandboxes to pause, for all who wait.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::Duration,
};

use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use super::activity::Activity;
use crate::{
    config,
    host::{error::Code, lock, size::Size},
};

/// Sandboxes turn idle, and disk space comes free, without a word.
const LOOK_AGAIN: Duration = Duration::from_millis(25);

pub struct Admission {
    budget: u64,
    settings: config::Admission,
    state_dir: PathBuf,
    /// Tokio's mutex is fair.
    turnstile: tokio::sync::Mutex<()>,
    ledger: Mutex<Ledger>,
    released: Notify,
}

#[derive(Default)]
struct Ledger {
    next: u64,
    accounts: BTreeMap<u64, Account>,
}

struct Account {
    bytes: u64,
    admitted: bool,
    /// Who to ask for the room back.
    tenant: Option<Arc<Activity>>,
}

/// Room for one VM, until dropped.
pub struct Charge {
    admission: Arc<Admission>,
    key: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Usage {
    pub budget_bytes: u64,
    pub charged_bytes: u64,
    pub waiting: usize,
}

impl Ledger {
    fn bytes(&self, admitted: bool) -> u64 {
        self.accounts
            .values()
            .filter(|account| account.admitted == admitted)
            .map(|account| account.bytes)
            .sum()
    }
}

impl Admission {
    pub fn new(budget: Size, settings: config::Admission, state_dir: PathBuf) -> Arc<Self> {
        let (turnstile, ledger, released) = Default::default();
        Arc::new(Self { budget: budget.0, settings, state_dir, turnstile, ledger, released })
    }

    pub fn usage(&self) -> Usage {
        let ledger = lock(&self.ledger);
        let waiting = ledger.accounts.values().filter(|account| !account.admitted).count();
        Usage { budget_bytes: self.budget, charged_bytes: ledger.bytes(true), waiting }
    }

    /// Charges for a VM that is running already.
    pub fn impose(self: &Arc<Self>, memory: Size, tenant: Arc<Activity>) -> Charge {
        self.open(Account { bytes: memory.0, admitted: true, tenant: Some(tenant) })
    }

    pub async fn admit(
        self: &Arc<Self>,
        memory: Size,
        tenant: Option<Arc<Activity>>,
    ) -> anyhow::Result<Charge> {
        if memory.0 > self.budget {
            return Err(Code::NoMemory.error(format!(
                "a guest of {memory} can never fit the memory budget of {}; raise admission.memory_budget",
                Size(self.budget)
            )));
        }
        let charge = self.open(Account { bytes: memory.0, admitted: false, tenant });
        let admitted = async {
            let _turn = self.turnstile.lock().await;
            while !self.try_admit(charge.key, self.budget.min(self.check_disk(memory)?.0)) {
                let _ = tokio::time::timeout(LOOK_AGAIN, self.released.notified()).await;
            }
            anyhow::Ok(())
        };
        tokio::time::timeout(self.settings.wait, admitted).await.map_err(|_| {
            let room = self.check_disk(Size(0)).map_or(0, |free| free.0);
            let limit = if room < self.budget { "the free disk space" } else { "the memory budget" };
            Code::Busy.error(format!(
                "temporarily unavailable: busy sandboxes filled {limit} of {} for {}; try again",
                Size(room.min(self.budget)),
                humantime::format_duration(self.settings.wait)
            ))
        })??;
        Ok(charge)
    }

    /// Refuses unless `needed` is free beyond the reserve. Gives all that is.
    pub fn check_disk(&self, needed: Size) -> anyhow::Result<Size> {
        let (free, reserve) = (crate::host::free_space(&self.state_dir)?, self.settings.disk_reserve);
        if free.0 < needed.0.saturating_add(reserve.0) {
            return Err(Code::NoDiskSpace.error(format!(
                "{} has {free} of disk space free, and saving this guest may take {needed} beyond the reserve of \
                 {reserve}; kill sandboxes or remove snapshots",
                self.state_dir.display()
            )));
        }
        Ok(Size(free.0 - reserve.0))
    }

    fn open(self: &Arc<Self>, account: Account) -> Charge {
        let mut ledger = lock(&self.ledger);
        ledger.next += 1;
        let key = ledger.next;
        ledger.accounts.insert(key, account);
        Charge { admission: self.clone(), key }
    }

    fn try_admit(&self, key: u64, room: u64) -> bool {
        let mut ledger = lock(&self.ledger);
        let charged = ledger.bytes(true);
        if let Some(account) = ledger.accounts.get_mut(&key).filter(|account| charged + account.bytes <= room)
        {
            account.admitted = true;
            return true;
        }
        let tenants = ledger.accounts.values().filter(|account| account.admitted);
        let mut idle: Vec<_> = tenants
            .filter_map(|account| {
                let tenant = account.tenant.as_ref()?;
                let since =
                    tenant.idle_since().filter(|since| since.elapsed() >= self.settings.evict_after)?;
                Some((since, account.bytes, tenant))
            })
            .collect();
        // Those that were asked before are the oldest, so they are counted before more are asked.
        idle.sort_by_key(|(since, ..)| *since);
        let mut shortage = (charged + ledger.bytes(false)).saturating_sub(room);
        for (_, bytes, tenant) in idle {
            if shortage == 0 {
                break;
            }
            tenant.ask_to_leave();
            shortage = shortage.saturating_sub(bytes);
        }
        false
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        lock(&self.admission.ledger).accounts.remove(&self.key);
        self.admission.released.notify_one();
    }
}
