//! The ledger of memory, disk, descriptors and I/O slots, and the one queue for them.
//!
//! A running VM holds its whole RAM, since a guest may touch all of it, and as much disk, so that it
//! can be paused. Whoever wants one to run waits here, in its own task: a client that leaves takes its
//! claim with it. [`decide`] makes every decision, and this module carries them out.

mod activity;
mod decide;
mod limits;
mod reserve;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, HashSet},
    path::PathBuf,
    sync::{Arc, Mutex},
    time::Duration,
};

use serde::{Deserialize, Serialize};
use tokio::{
    sync::{Notify, oneshot},
    time::{Instant, timeout_at},
};
use tokio_util::sync::CancellationToken;
use torpor_common::lock;
use torpor_system::{error::stopping, size::Size};
use utoipa::ToSchema;

pub use self::{
    activity::{Activity, InUse},
    decide::{Amounts, Resource},
    limits::{Settings, check_file_limit},
    reserve::{Needs, RESERVE_FILE, Reserve, Share},
};
use self::{
    decide::{Claim, Decision, Stage, decide},
    limits::{Limits, VM_DESCRIPTORS},
};

/// Time passes, and disk space comes free, without a word.
const LOOK_AGAIN: Duration = Duration::from_millis(25);

pub struct Scheduler {
    limits: Limits,
    stopping: CancellationToken,
    ledger: Mutex<Ledger>,
    has_waiters: Notify,
}

/// A claim's arrival, and its place among those of that instant.
type Key = (Instant, u64);

#[derive(Default)]
struct Ledger {
    count: u64,
    accounts: BTreeMap<Key, Account>,
    waiting: BTreeMap<Key, oneshot::Sender<Result<(), Resource>>>,
}

struct Account {
    claim: Claim,
    activity: Option<Arc<Activity>>,
}

/// A claim, until it is dropped.
pub struct Grant {
    scheduler: Arc<Scheduler>,
    key: Key,
}

/// What a sandbox or a build asks for, to run a VM.
pub struct Request {
    pub need: Amounts,
    /// Its place in the queue, and the start of its wait.
    pub arrival: Instant,
    pub is_new: bool,
    /// The sandbox that it is for. Of one sandbox's requests, only the first counts.
    pub activity: Option<Arc<Activity>>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Usage {
    pub budget_bytes: u64,
    /// The RAM of all running guests.
    pub charged_bytes: u64,
    /// Creates and resumes that are waiting for room.
    pub waiting: usize,
}

impl Amounts {
    pub fn of_vm(memory: Size) -> Self {
        Self([memory.0, memory.0, VM_DESCRIPTORS, 0])
    }
}

impl Ledger {
    fn held(&self) -> Amounts {
        let held = self.accounts.values().filter(|account| account.claim.stage == Stage::Held);
        held.fold(Amounts::default(), |sum, account| sum + account.claim.need)
    }

    /// The claims as they stand now, with one for each sandbox's VM.
    fn claims(&self, now: Instant) -> (Vec<Key>, Vec<Claim>) {
        let vm = |account: &Account| {
            account
                .activity
                .as_ref()
                .filter(|_| account.claim.need.get(Resource::Memory) > 0)
                .map(Arc::as_ptr)
        };
        let held = self.accounts.values().filter(|account| account.claim.stage == Stage::Held);
        let mut counted: HashSet<_> = held.filter_map(vm).collect();
        let claims = self.accounts.iter().filter_map(|(key, account)| {
            let stage = match (account.claim.stage, vm(account), &account.activity) {
                (Stage::Held, Some(_), Some(activity)) => activity.stage(now),
                (_, Some(activity), _) if !counted.insert(activity) => return None,
                (stage, ..) => stage,
            };
            Some((*key, Claim { stage, ..account.claim }))
        });
        claims.unzip()
    }
}

tokio::task_local! {
    /// Shortens `admission.wait` for the request of a client that would give up sooner.
    pub static LONGEST_QUEUE: Duration;
}

impl Scheduler {
    pub fn start(
        settings: Settings,
        budget: Size,
        state_dir: PathBuf,
        stopping: CancellationToken,
    ) -> Arc<Self> {
        let reserve = Reserve::open(state_dir.clone(), settings.disk_reserve, stopping.clone());
        let limits = Limits { settings, budget, state_dir, reserve };
        let scheduler =
            Arc::new(Self { limits, stopping, ledger: Mutex::default(), has_waiters: Notify::new() });
        let clock = scheduler.clone();
        tokio::spawn(async move {
            loop {
                clock.has_waiters.notified().await;
                tokio::time::sleep(LOOK_AGAIN).await;
                clock.reconsider(&mut lock(&clock.ledger));
            }
        });
        scheduler
    }

    pub fn reserve(&self) -> &Arc<Reserve> {
        &self.limits.reserve
    }

    /// `last_used` is for a sandbox that an earlier daemon had.
    pub fn activity(self: &Arc<Self>, last_used: Option<std::time::SystemTime>) -> Arc<Activity> {
        // One that is used all the time is idle only for an instant.
        let scheduler = self.clone();
        Activity::new(last_used, move || scheduler.reconsider(&mut lock(&scheduler.ledger)))
    }

    pub fn usage(&self) -> Usage {
        let ledger = lock(&self.ledger);
        let waits = |claim: &&Claim| {
            matches!(claim.stage, Stage::Waiting { .. }) && claim.need.get(Resource::Memory) > 0
        };
        Usage {
            budget_bytes: self.limits.budget.0,
            charged_bytes: ledger.held().get(Resource::Memory),
            waiting: ledger.claims(Instant::now()).1.iter().filter(waits).count(),
        }
    }

    /// Waits for room to run a VM, while idle sandboxes are paused to make it.
    pub async fn admit(self: &Arc<Self>, request: Request) -> anyhow::Result<Grant> {
        let wait = LONGEST_QUEUE.try_get().into_iter().fold(self.limits.settings.wait, Duration::min);
        let (need, deadline) = (request.need, request.arrival + wait);
        let (grant, verdict) = self.enqueue(request);
        let verdict = self.stopping.run_until_cancelled(timeout_at(deadline, verdict)).await;
        let held = || lock(&self.ledger).held();
        match verdict.filter(|_| !self.stopping.is_cancelled()).ok_or_else(stopping)? {
            Ok(Ok(Ok(()))) => Ok(grant),
            Ok(Ok(Err(resource))) => Err(self.limits.refusal(resource, need, held())),
            _ => Err(self.limits.overdue(need, held(), wait)),
        }
    }

    /// Waits for a turn at heavy file work. The holder must wait for nothing else from here.
    pub async fn slot(self: &Arc<Self>) -> Grant {
        let need = Amounts::of(Resource::Slots, 1);
        let (grant, verdict) =
            self.enqueue(Request { need, arrival: Instant::now(), is_new: false, activity: None });
        // There is always at least one slot, so none is refused.
        let _ = verdict.await;
        grant
    }

    /// Holds disk space for files that are about to be written, unless that would take what pauses need.
    pub fn hold_disk(self: &Arc<Self>, bytes: u64) -> anyhow::Result<Grant> {
        // Small files and directories take some too.
        let need = Amounts::of(Resource::Disk, bytes.max(Size::mib(1).0));
        let mut ledger = lock(&self.ledger);
        let held = ledger.held();
        match (held + need - self.limits.capacity()).overlap(need) {
            Some(resource) => Err(self.limits.refusal(resource, need, held)),
            None => {
                Ok(self.open(&mut ledger, Claim { need, since: Instant::now(), stage: Stage::Held }, None))
            }
        }
    }

    /// Enters what a sandbox has already, whether or not it fits.
    pub fn impose(self: &Arc<Self>, need: Amounts, activity: Arc<Activity>) -> Grant {
        self.open(
            &mut lock(&self.ledger),
            Claim { need, since: Instant::now(), stage: Stage::Held },
            Some(activity),
        )
    }

    fn enqueue(
        self: &Arc<Self>,
        Request { need, arrival, is_new, activity }: Request,
    ) -> (Grant, oneshot::Receiver<Result<(), Resource>>) {
        let (mut ledger, (sender, verdict)) = (lock(&self.ledger), oneshot::channel());
        let grant = self.open(
            &mut ledger,
            Claim { need, since: arrival, stage: Stage::Waiting { is_new } },
            activity,
        );
        ledger.waiting.insert(grant.key, sender);
        self.reconsider(&mut ledger);
        (grant, verdict)
    }

    fn open(self: &Arc<Self>, ledger: &mut Ledger, claim: Claim, activity: Option<Arc<Activity>>) -> Grant {
        ledger.count += 1;
        let key = (claim.since, ledger.count);
        ledger.accounts.insert(key, Account { claim, activity });
        Grant { scheduler: self.clone(), key }
    }

    fn reconsider(&self, ledger: &mut Ledger) {
        if ledger.waiting.is_empty() {
            return;
        }
        let now = Instant::now();
        let (keys, claims) = ledger.claims(now);
        for (index, decision) in
            decide(self.limits.capacity(), &claims, now, self.limits.settings.evict_after)
        {
            let Some(Account { claim, activity }) = ledger.accounts.get_mut(&keys[index]) else { continue };
            let verdict = match decision {
                Decision::Evict => {
                    activity.iter().for_each(|activity| activity.ask_to_leave());
                    continue;
                }
                Decision::Grant => {
                    (claim.stage, claim.since) = (Stage::Held, now);
                    Ok(())
                }
                Decision::Refuse(resource) => {
                    ledger.accounts.remove(&keys[index]);
                    Err(resource)
                }
            };
            ledger.waiting.remove(&keys[index]).map(|waiter| waiter.send(verdict));
        }
        if !ledger.waiting.is_empty() {
            self.has_waiters.notify_one();
        }
    }
}

impl Grant {
    pub fn resize(&self, need: Amounts) {
        let mut ledger = lock(&self.scheduler.ledger);
        if let Some(account) = ledger.accounts.get_mut(&self.key) {
            account.claim.need = need;
        }
        self.scheduler.reconsider(&mut ledger);
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        let mut ledger = lock(&self.scheduler.ledger);
        ledger.accounts.remove(&self.key);
        ledger.waiting.remove(&self.key);
        self.scheduler.reconsider(&mut ledger);
    }
}
