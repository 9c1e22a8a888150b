//! The ledger of memory, disk, descriptors and I/O slots, and the one queue for them.
//!
//! A running VM is charged the memory that it holds and a margin, and enough disk space to be paused. Its [`Gauge`] keeps
//! up with that. Whoever wants a VM to run waits here, in its own task: a client that leaves takes its claim with it.
//! [`decide`] makes every decision, and the ledger carries them out.

mod activity;
mod amounts;
mod decide;
mod gauge;
mod guard;
mod ledger;
mod limits;
mod memory;
mod reserve;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;

use std::{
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
use torpor_system::{
    error::{stopping, warn},
    size::Size,
};
use utoipa::ToSchema;

pub use self::{
    activity::{Activity, InUse, Tenure},
    amounts::{Amounts, Resource},
    gauge::{Demand, Gauge, NEW_VMM},
    guard::Guard,
    limits::{Settings, check_file_limit},
    reserve::{RESERVE_FILE, Reserve, Share},
};
use self::{
    decide::{Claim, Stage},
    guard::Post,
    ledger::{Key, Ledger},
    limits::Limits,
    memory::{HostMemory, time_to_fill},
};

/// Nothing signals that a turn has ended or that disk space has come free, so the queue is looked at on a timer.
const LOOK_AGAIN: Duration = Duration::from_millis(25);

pub struct Scheduler {
    limits: Limits,
    stopping: CancellationToken,
    ledger: Mutex<Ledger>,
    has_waiters: Notify,
}

/// A claim, until it is dropped.
pub struct Grant {
    scheduler: Arc<Scheduler>,
    key: Key,
}

/// What a sandbox or a build asks for, to run a VM.
pub struct Request {
    pub demand: Demand,
    /// Its place in the queue, and the start of its wait.
    pub arrival: Instant,
    pub asker: Asker,
    /// The sandbox that it is for. Of one sandbox's requests, only the first counts.
    pub activity: Option<Arc<Activity>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Asker {
    /// A client that wants a new sandbox or a template.
    Creator,
    /// A client of a sandbox that exists.
    Client,
    /// The sandbox itself, which has work to do. It waits for as long as it takes.
    Sleeper,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Usage {
    /// The memory that running sandboxes may hold between them. It falls if other programs leave too little.
    pub budget_bytes: u64,
    /// What their VMMs hold, with a margin for each to grow into.
    pub charged_bytes: u64,
    /// Creates and resumes that are waiting for room.
    pub waiting: usize,
}

tokio::task_local! {
    /// Shortens `admission.wait` for the request of a client that would give up sooner.
    pub static LONGEST_QUEUE: Duration;
}

impl Scheduler {
    /// `cgroup` is the one that is delegated for VMMs.
    pub fn start(
        settings: Settings,
        cgroup: Option<PathBuf>,
        state_dir: PathBuf,
        stopping: CancellationToken,
    ) -> anyhow::Result<Arc<Self>> {
        let reserve = Reserve::open(state_dir.clone(), settings.disk_reserve, stopping.clone());
        let (memory, mut ledger) =
            (HostMemory { setting: settings.memory_budget, cgroup }, Ledger::default());
        ledger.budget = memory.budget(0)?;
        let limits = Limits { settings, memory, state_dir, reserve };
        let scheduler =
            Arc::new(Self { limits, stopping, ledger: ledger.into(), has_waiters: Notify::new() });
        let clock = scheduler.clone();
        tokio::spawn(async move {
            loop {
                clock.has_waiters.notified().await;
                tokio::time::sleep(LOOK_AGAIN).await;
                clock.reconsider(&mut lock(&clock.ledger));
            }
        });
        Ok(scheduler)
    }

    /// Takes over from an earlier daemon's guard. The future follows what VMMs hold, for as long as it is polled.
    pub fn watch_memory(self: &Arc<Self>) -> std::io::Result<impl Future<Output = ()> + use<>> {
        let (scheduler, mut post) = (self.clone(), Post::take_over(&self.limits.state_dir)?);
        Ok(async move {
            loop {
                tokio::time::sleep(scheduler.measure(&mut post)).await;
            }
        })
    }

    /// Gives the time until it must be called again.
    fn measure(&self, post: &mut Post) -> Duration {
        let gauges = lock(&self.ledger).gauges();
        let used = gauges.iter().map(|gauge| gauge.sample()).sum();
        let measured = self.limits.memory.budget(used);
        let mut ledger = lock(&self.ledger);
        // A shortage of descriptors leaves the last figure standing.
        let budget = measured.unwrap_or(ledger.budget);
        (ledger.budget, ledger.is_tight) = (budget, !gauges.is_empty());
        self.reconsider(&mut ledger);
        let free_disk = (self.limits.capacity(budget) - ledger.held()).get(Resource::Disk);
        drop(ledger);

        gauges.iter().for_each(|gauge| gauge.note_overrun(budget.spare(used) == 0));
        if gauges.iter().map(|gauge| gauge.ram()).sum::<u64>() > budget.now {
            warn(
                post.keep_guard(&self.limits.state_dir, &self.limits.memory),
                "cannot start the guard of running guests",
            );
        } else if gauges.is_empty() {
            warn(post.dismiss_guard(), "cannot end the guard of running guests");
        }
        let margins = gauges
            .iter()
            .filter(|gauge| gauge.can_grow())
            .map(|gauge| gauge.charge().saturating_sub(gauge.used()))
            .min();
        // A guest may start at any time, but not before it has room.
        let disk = margins.map_or(u64::MAX, |margin| margin.saturating_add(free_disk / 2));
        time_to_fill(budget.spare(used).min(disk))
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
            budget_bytes: ledger.budget.now,
            charged_bytes: ledger.held().get(Resource::Memory),
            waiting: ledger.claims(Instant::now()).1.iter().filter(waits).count(),
        }
    }

    /// Refuses a guest that could never use all of its RAM.
    pub fn check_fits(&self, ram: Size) -> anyhow::Result<()> {
        let ceiling = lock(&self.ledger).budget.ceiling;
        if ram.0 <= ceiling { Ok(()) } else { Err(limits::too_large(ram, Size(ceiling))) }
    }

    /// Waits for room to run a VM, while other sandboxes are paused to make it.
    pub async fn admit(self: &Arc<Self>, request: Request) -> anyhow::Result<Grant> {
        let Request { demand: Demand { amounts: need, ram }, arrival, asker, activity } = request;
        self.check_fits(ram)?;
        let wait = LONGEST_QUEUE.try_get().into_iter().fold(self.limits.settings.wait, Duration::min);
        let deadline = arrival + if asker == Asker::Sleeper { torpor_system::LONGEST_WAIT } else { wait };
        let stage = Stage::Waiting { is_new: asker == Asker::Creator };
        let (grant, verdict) = self.enqueue(Claim::new(need, arrival, stage), activity);
        let verdict = self.stopping.run_until_cancelled(timeout_at(deadline, verdict)).await;
        let verdict = verdict.filter(|_| !self.stopping.is_cancelled()).ok_or_else(stopping)?;
        if let Ok(Ok(Ok(()))) = verdict {
            return Ok(grant);
        }
        let ledger = lock(&self.ledger);
        Err(match verdict {
            Ok(Ok(Err(resource))) => self.limits.refusal(resource, need, ledger.held()),
            _ => self.limits.overdue(need, ledger.held(), ledger.budget, wait),
        })
    }

    /// Waits for a turn at heavy file work. The holder must wait for nothing else from here.
    pub async fn slot(self: &Arc<Self>) -> Grant {
        let claim =
            Claim::new(Amounts::of(Resource::Slots, 1), Instant::now(), Stage::Waiting { is_new: false });
        let (grant, verdict) = self.enqueue(claim, None);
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
        match (held + need - self.limits.capacity(ledger.budget)).overlap(need) {
            Some(resource) => Err(self.limits.refusal(resource, need, held)),
            None => Ok(self.open(&mut ledger, Claim::new(need, Instant::now(), Stage::Held), None)),
        }
    }

    /// Opens a claim for what a sandbox has already, whether or not that fits. [`Grant::set`] says how much it is.
    pub fn impose(self: &Arc<Self>, activity: Arc<Activity>) -> Grant {
        self.open(
            &mut lock(&self.ledger),
            Claim::new(Amounts::default(), Instant::now(), Stage::Held),
            Some(activity),
        )
    }

    fn enqueue(
        self: &Arc<Self>,
        claim: Claim,
        activity: Option<Arc<Activity>>,
    ) -> (Grant, oneshot::Receiver<Result<(), Resource>>) {
        let (mut ledger, (sender, verdict)) = (lock(&self.ledger), oneshot::channel());
        let grant = self.open(&mut ledger, claim, activity);
        ledger.waiting.insert(grant.key, sender);
        self.reconsider(&mut ledger);
        (grant, verdict)
    }

    fn open(self: &Arc<Self>, ledger: &mut Ledger, claim: Claim, activity: Option<Arc<Activity>>) -> Grant {
        Grant { scheduler: self.clone(), key: ledger.open(claim, activity) }
    }

    fn reconsider(&self, ledger: &mut Ledger) {
        let is_open = |ledger: &Ledger| !ledger.waiting.is_empty() || ledger.is_tight;
        if is_open(ledger) {
            ledger.reconsider(self.limits.capacity(ledger.budget), self.limits.settings.evict_after);
        }
        if is_open(ledger) {
            self.has_waiters.notify_one();
        }
    }
}

impl Grant {
    /// Hands what has been granted to a VM's gauge, which says what the claim needs from now on.
    pub fn start(&self, gauge: &Arc<Gauge>) {
        if let Some(account) = lock(&self.scheduler.ledger).accounts.get_mut(&self.key) {
            gauge.admit(account.claim.need);
            account.gauge = Some(gauge.clone());
        }
    }

    /// From now on it needs what `gauge` says, or else `need`.
    pub fn set(&self, gauge: Option<Arc<Gauge>>, need: Amounts) {
        let mut ledger = lock(&self.scheduler.ledger);
        if let Some(account) = ledger.accounts.get_mut(&self.key) {
            (account.gauge, account.claim.need) = (gauge, need);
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
