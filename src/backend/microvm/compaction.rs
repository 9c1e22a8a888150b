//! Running compaction in the background, one job after another, and applying what each leaves.

use std::{path::PathBuf, sync::Arc, time::Duration};

use tokio::{sync::Mutex, task::JoinHandle, time::Instant};
use tokio_util::sync::CancellationToken;
use torpor_common::files;
use torpor_snapshot::{Policy, Rewrite, VmDir};
use torpor_system::{blocking, error::warn, fault};

use super::{Host, MicroVm};
use crate::backend::{State, Tidied};

#[derive(Default)]
pub struct Compaction {
    /// Whether the checkpoint has changed since a task last looked at it.
    is_due: bool,
    /// Whether the guest has been paused for long enough to be packed.
    packs: bool,
    garbage: Vec<PathBuf>,
    task: Option<Task>,
}

struct Task {
    handle: JoinHandle<Option<Done>>,
    signals: Signals,
    has_ended: CancellationToken,
}

#[derive(Clone)]
struct Signals {
    /// Ends any job.
    stop: CancellationToken,
    /// Ends a job that would be of no use once the guest has run.
    interrupt: CancellationToken,
    /// Held by a job while it changes the checkpoint's files in place.
    turn: Arc<Mutex<()>>,
}

struct Done {
    event: &'static str,
    start: Instant,
    outcome: anyhow::Result<Option<Rewrite>>,
}

impl Compaction {
    pub fn is_at_work(&self) -> bool {
        self.task.is_some()
    }
}

impl MicroVm {
    /// How long it must have been paused to be worth packing, unless that has begun or never will.
    pub fn packs_after(&self) -> Option<Duration> {
        self.host.pack_after.filter(|_| !self.compaction.packs)
    }

    /// Begins to make a paused machine smaller.
    pub fn pack(&mut self) {
        self.compaction.packs = true;
        self.compact(Vec::new());
    }

    /// Has `garbage` deleted, and whatever is due then done, once the machine is paused.
    pub(super) fn compact(&mut self, garbage: Vec<PathBuf>) {
        self.compaction.garbage.extend(garbage);
        self.compaction.is_due = true;
        self.launch();
    }

    fn launch(&mut self) {
        let Compaction { is_due, packs, garbage, task } = &mut self.compaction;
        let looks = *is_due && self.state == State::Paused;
        if task.is_some() || !looks && garbage.is_empty() {
            return;
        }
        *is_due &= !looks;
        let (stop, has_ended) = (CancellationToken::new(), CancellationToken::new());
        let signals = Signals { interrupt: stop.child_token(), stop, turn: Arc::default() };
        let job = looks.then(|| do_a_job(self.host.clone(), self.vm_dir.clone(), *packs, signals.clone()));
        let (garbage, guard) = (std::mem::take(garbage), has_ended.clone().drop_guard());
        let handle = tokio::spawn(async move {
            let _guard = guard;
            if !garbage.is_empty() {
                let removed = blocking(move || garbage.iter().try_for_each(|path| files::remove(path))).await;
                warn(removed, "cannot remove a file that no checkpoint needs");
            }
            job?.await
        });
        *task = Some(Task { handle, signals, has_ended });
    }

    /// Completes when there is something for [`Self::take_compaction`] to do.
    pub fn compacted(&self) -> Option<impl Future<Output = ()> + use<>> {
        self.compaction.task.as_ref().map(|task| task.has_ended.clone().cancelled_owned())
    }

    /// Applies what a task that has ended has left, and starts the next.
    pub(super) async fn take_compaction(&mut self) -> Option<Tidied> {
        let task = self.compaction.task.take_if(|task| task.has_ended.is_cancelled())?;
        let mut tidied = None;
        if let Ok(Some(Done { event, start, outcome })) = task.handle.await {
            // A packing that saved too little is no news, and a trim leaves nothing to apply.
            let outcome = match outcome {
                // Its VMM maps the old base, so it must keep its link to that. Another sandbox would otherwise write to it.
                Ok(Some(rewrite)) if self.run.is_some() && !rewrite.is_of_the_disk() => Ok(false),
                Ok(Some(rewrite)) => self.apply(rewrite).await,
                other => other.map(|_| event == "trim"),
            };
            tidied = outcome.as_ref().map_or(true, |is_news| *is_news).then(|| Tidied {
                event,
                start,
                outcome: outcome.map(drop),
            });
        }
        self.measure().await;
        self.launch();
        tidied
    }

    async fn apply(&mut self, rewrite: Rewrite) -> anyhow::Result<bool> {
        let vm_dir = self.vm_dir.clone();
        let applied = blocking(move || {
            let mut checkpoint = vm_dir.open()?;
            let applied = rewrite
                .apply(&mut checkpoint)
                .and_then(|fits| if fits { checkpoint.commit().map(|()| true) } else { Ok(false) });
            applied
                .inspect_err(|_| drop(vm_dir.sweep()))
                .map_err(Into::into)
                .and_then(|fits| anyhow::Ok((fits, vm_dir.garbage()?)))
        });
        let (fits, garbage) = applied.await?;
        self.compact(garbage);
        Ok(fits)
    }

    /// Call before the checkpoint's files are read, linked or added to. It waits only for a write that is under way.
    pub(super) async fn interrupt_compaction(&mut self) {
        self.compaction.packs = false;
        if let Some(Task { signals, .. }) = &self.compaction.task {
            signals.interrupt.cancel();
            if signals.turn.try_lock().is_err() {
                let _ = fault::step("compact.interrupted");
                drop(signals.turn.lock().await);
            }
        }
    }

    /// Returns once nothing is at work on its files, and none of them is garbage.
    pub async fn stop_compaction(&mut self) {
        self.compaction.is_due = false;
        while let Some(task) = &mut self.compaction.task {
            task.signals.stop.cancel();
            let _ = (&mut task.handle).await;
            self.compaction.task = None;
            self.launch();
        }
    }
}

/// Gives nothing if no job is due, there is no room for it, or it is told to stop.
async fn do_a_job(
    host: Arc<Host>,
    vm_dir: VmDir,
    packs: bool,
    Signals { stop, interrupt, turn }: Signals,
) -> Option<Done> {
    let _permit = interrupt.run_until_cancelled(host.compactions.acquire()).await?;
    let (start, threshold, binaries) = (Instant::now(), host.merge_threshold, &host.binaries);
    let due = async {
        let checkpoint = blocking(move || vm_dir.open()).await?;
        let (_, proven) = binaries.for_release(&checkpoint.vm()?.vmm).await?;
        blocking(move || checkpoint.due(&Policy { proven, threshold, packs })).await
    };
    let job = match due.await {
        _ if interrupt.is_cancelled() => return None,
        Ok(job) => job?,
        Err(error) => {
            return Some(Done { event: if packs { "pack" } else { "merge" }, start, outcome: Err(error) });
        }
    };
    let (_space, turn) = (host.scheduler.hold_disk(job.cost).ok()?, turn.lock_owned().await);
    let (event, stop) = (job.event(), if job.is_lasting() { stop } else { interrupt });
    if stop.is_cancelled() {
        return None;
    }
    let (outcome, stop) = blocking(move || (job.run(&stop, turn), stop)).await;
    (outcome.is_ok() || !stop.is_cancelled()).then_some(Done { event, start, outcome })
}
