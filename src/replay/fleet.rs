//! Driving the sandboxes. All of them are futures of one task, so dropping it stops the whole replay.
//!
//! A request that the daemon fails is counted, and ends its trajectory. An `Err` from here ends the run.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
    time::Duration,
};

use anyhow::Context;
use futures_util::{StreamExt, TryStreamExt, future::try_join_all, stream};
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::json;
use tokio::sync::{Semaphore, SemaphorePermit};
use torpor_system::{
    error::{Code, Coded},
    id::Id,
    output,
};

use super::{
    Mode, Replay, action,
    deal::Deal,
    series::{Operation, Pass, Series, Slice, Span, took},
    trajectory::Trajectory,
};
use crate::{
    api::{
        Client,
        wire::{CreateRequest, ExecReply, ExecRequest},
    },
    backend::SnapshotSizes,
    sandbox::SandboxInfo,
};

/// Its value is the run's id. Cleaning up goes by it, so even a create whose reply was never read is undone.
pub const LABEL: &str = "torpor.replay";
/// Creates or kills in flight, while the whole fleet is made or removed.
const AT_ONCE: usize = 16;
const PROBE_TIMEOUT: Duration = Duration::from_secs(10);
const SESSION: &str = "replay";
const COMMAND_NOT_FOUND: i32 = 127;

pub struct Fleet<'a> {
    pub id: Id,
    pub options: &'a Replay,
    pub size: usize,
    pub slots: usize,
    pub series: Series,
    pub progress: ProgressBar,
    /// How many long-lived sandboxes have replayed all that they were dealt.
    pub finished: Cell<u32>,
    client: &'a Client,
    deal: Deal<'a>,
    /// First come, first served, as the bench's slots are.
    free_slots: Semaphore,
    waiting: Cell<usize>,
    leases: Cell<u64>,
    /// The programs and directories that have been reported as missing.
    missing: RefCell<BTreeSet<String>>,
}

struct Sandbox {
    id: Id,
    /// The pauses that followed a step.
    pauses: u64,
}

struct Slot<'a> {
    permit: SemaphorePermit<'a>,
    lease_id: u64,
    wait: Span,
}

impl<'a> Fleet<'a> {
    pub fn new(
        options: &'a Replay,
        client: &'a Client,
        deal: Deal<'a>,
        series: Series,
    ) -> anyhow::Result<Self> {
        let size = deal.size();
        let slots = options.slots.filter(|_| options.mode.pauses()).map_or(size, usize::from).min(size);
        let style = ProgressStyle::with_template("{elapsed:>3} {wide_bar} {pos}/{len} steps  {msg}")?;
        Ok(Self {
            id: Id::random(),
            options,
            size,
            slots,
            series,
            progress: ProgressBar::no_length().with_style(style),
            finished: Cell::new(0),
            client,
            deal,
            free_slots: Semaphore::new(slots),
            waiting: Cell::new(0),
            leases: Cell::new(0),
            missing: RefCell::default(),
        })
    }

    pub async fn replay(&self) -> anyhow::Result<()> {
        let indices = 1..=self.size;
        let steps =
            indices.clone().flat_map(|index| self.deal.hand(index)).map(|each| each.steps.len() as u64);
        self.progress.set_length(steps.sum());
        let prepared = stream::iter(indices.clone()).map(|index| self.prepare(index));
        let sandboxes: Vec<_> = prepared.buffered(self.slots.min(AT_ONCE)).try_collect().await?;
        try_join_all(indices.zip(sandboxes).map(|(index, sandbox)| self.work(index, sandbox))).await.map(drop)
    }

    /// This run's sandboxes, as the daemon has them.
    pub async fn list(&self) -> anyhow::Result<Vec<SandboxInfo>> {
        let mut views: Vec<SandboxInfo> = self.client.get("/v1/sandboxes").await?;
        views.retain(|view| view.metadata.get(LABEL).is_some_and(|run| run == self.id.as_str()));
        Ok(views)
    }

    pub async fn clean_up(&self) -> anyhow::Result<()> {
        // A create that was cut off may show only in a later list.
        while let left @ [_, ..] = self.list().await?.as_slice() {
            stream::iter(left).map(Ok).try_for_each_concurrent(AT_ONCE, |view| self.kill(&view.id)).await?;
        }
        Ok(())
    }

    /// Makes a long-lived sandbox. Pausing it at once keeps even the start of the run within the slots.
    async fn prepare(&self, index: usize) -> anyhow::Result<Option<Sandbox>> {
        let Some(first) = self.deal.hand(index).next().filter(|_| !self.options.mode.is_ephemeral()) else {
            return Ok(None);
        };
        let which = || format!("cannot prepare sandbox {index} of {}", self.size);
        let (id, _) = self.create(&first.template, None).await.with_context(which)?;
        if self.options.mode.pauses() {
            let pause = self.series.time(Operation::InitialPause, self.post(&id, "pause"));
            self.series.initial_pause(index, pause.await.with_context(which)?.1)?;
            self.sizes(&id).await.with_context(which)?;
        }
        Ok(Some(Sandbox { id, pauses: 0 }))
    }

    async fn work(&self, sandbox_index: usize, mut sandbox: Option<Sandbox>) -> anyhow::Result<()> {
        for (round_id, trajectory) in self.deal.hand(sandbox_index).enumerate() {
            let pass = Pass { sandbox_index, trajectory_id: &trajectory.id, round_id };
            let finished = match &mut sandbox {
                Some(sandbox) => self.steps(pass, sandbox, trajectory).await?,
                None => self.in_new_sandbox(pass, trajectory).await?,
            };
            self.series.counts().trajectories += u32::from(finished);
        }
        self.finished.set(self.finished.get() + u32::from(sandbox.is_some()));
        Ok(())
    }

    async fn in_new_sandbox(&self, pass: Pass<'_>, trajectory: &Trajectory) -> anyhow::Result<bool> {
        let slot = self.acquire(Mode::Trajectory, pass, "trajectory", 0.0).await?;
        let created = self.create(&trajectory.template, Some(pass.trajectory_id)).await;
        self.series.milestone("create", pass, &created)?;
        let (mut finished, mut kill_sec) = (false, 0.0);
        if let Some((id, _)) = self.tolerate(pass, "create", &created) {
            finished = self.steps(pass, &mut Sandbox { id: id.clone(), pauses: 0 }, trajectory).await?;
            let killed = self.series.time(Operation::Kill, self.kill(id)).await;
            self.series.milestone("kill", pass, &killed)?;
            self.tolerate(pass, "kill", &killed);
            kill_sec = took(&killed);
        }
        if !finished {
            let times = json!({ "create_sec": took(&created), "kill_sec": kill_sec });
            self.series.write("trajectory_failed", [json!(pass), times])?;
        }
        self.release(pass, slot)?;
        Ok(finished)
    }

    /// Says whether every step ran.
    async fn steps(
        &self,
        pass: Pass<'_>,
        sandbox: &mut Sandbox,
        trajectory: &Trajectory,
    ) -> anyhow::Result<bool> {
        for (index, step) in trajectory.steps.iter().enumerate() {
            if !step.delay.is_zero() {
                tokio::time::sleep(step.delay).await;
            }
            let thought = step.delay.as_secs_f64();
            let slot = self.acquire(Mode::Lifecycle, pass, &format!("step{index}"), thought).await?;
            let mut outcome = self.slice(&sandbox.id, trajectory, index).await;
            match (&mut outcome, &slot) {
                (Ok((slice, _)), Some(Slot { wait, .. })) => {
                    (slice.queued, slice.slot_held) = (wait.seconds(), self.series.now() - wait.end);
                }
                // The slot stands for its memory. The failure that matters is the one already in hand.
                (Err(_), Some(_)) => _ = self.post(&sandbox.id, "pause").await,
                (_, None) => {}
            }
            self.series.step(pass, (index, step), &outcome)?;
            self.release(pass, slot)?;
            self.progress.inc(1);
            if self.tolerate(pass, &format!("step {index}"), &outcome).is_none() {
                return Ok(false);
            }
            if self.options.mode.pauses() {
                sandbox.pauses += 1;
                if let Some(Some(sizes)) = self.tolerate(pass, "sizes", &self.sizes(&sandbox.id).await) {
                    self.series.snapshot_size(
                        pass.sandbox_index,
                        &sandbox.id,
                        sandbox.pauses,
                        sizes.clone(),
                    )?;
                }
            }
        }
        Ok(true)
    }

    async fn slice(
        &self,
        id: &Id,
        trajectory: &Trajectory,
        index: usize,
    ) -> anyhow::Result<(Slice, ExecReply)> {
        let (series, Replay { mode, timeout, .. }, step) =
            (&self.series, self.options, &trajectory.steps[index]);
        series.begin_step();
        let instant = |at| Span { start: at, end: at };
        let (mut resume, mut probe) = (instant(series.now()), None);
        if mode.pauses() {
            resume = series.time(Operation::Resume, self.post(id, "resume")).await?.1;
            probe = Some(
                series.time(Operation::Probe, self.exec(id, request("true".into(), PROBE_TIMEOUT))).await?.1,
            );
        }
        let in_session = trajectory.in_session;
        if in_session && index == 0 {
            self.open_shell(id, trajectory).await?;
        }
        let command = ExecRequest {
            session: in_session.then(|| SESSION.into()),
            cwd: self.options.workdir.clone().filter(|_| !in_session || index == 0),
            ..request(action::to_shell(&step.action), *timeout)
        };
        let (reply, exec) = series.time(Operation::Exec, self.exec(id, command)).await?;
        let mut pause = instant(exec.end);
        if mode.pauses() {
            pause = series.time(Operation::Pause, self.post(id, "pause")).await?.1;
        }
        let program = action::program(&step.action);
        if reply.exit.exit_code == COMMAND_NOT_FOUND && self.missing.borrow_mut().insert(program.into()) {
            let (template, said) = (&trajectory.template, reply.stderr.lines().last().unwrap_or_default());
            self.note(format!(
                "the template {template} lacks something that {program:.60?} needs: {said:.200?}"
            ));
        }
        let (thought, probe) = (step.delay.as_secs_f64(), probe.unwrap_or(resume));
        Ok((Slice { thought, resume, probe, exec, pause, ..Slice::default() }, reply))
    }

    /// Replaces an earlier trajectory's shell.
    async fn open_shell(&self, id: &Id, trajectory: &Trajectory) -> anyhow::Result<()> {
        if let Err(error) = self.client.delete(&format!("/v1/sandboxes/{id}/sessions/{SESSION}")).await
            && Coded::from(&error).code != Code::ProcessNotFound
        {
            return Err(error);
        }
        let cwd = trajectory.recorded_dir.clone().filter(|_| self.options.workdir.is_none());
        let enter =
            ExecRequest { session: Some(SESSION.into()), cwd, ..request("true".into(), PROBE_TIMEOUT) };
        match (self.exec(id, enter).await, &trajectory.recorded_dir) {
            (Err(error), Some(dir)) if Coded::from(&error).code == Code::BadRequest => {
                if self.missing.borrow_mut().insert(dir.clone()) {
                    let template = &trajectory.template;
                    self.note(format!("the template {template} lacks the recorded directory {dir:.200?}"));
                }
                Ok(())
            }
            (entered, _) => entered.map(drop),
        }
    }

    /// Waits for a slot, if `mode` is the run's.
    async fn acquire(
        &self,
        mode: Mode,
        pass: Pass<'_>,
        task: &str,
        thought: f64,
    ) -> anyhow::Result<Option<Slot<'_>>> {
        if self.options.mode != mode {
            return Ok(None);
        }
        self.waiting.update(|waiting| waiting + 1);
        let queue = async { Ok(self.free_slots.acquire().await?) };
        let (permit, wait) = self.series.time(Operation::SlotWait, queue).await?;
        self.waiting.update(|waiting| waiting - 1);
        let lease_id = self.leases.replace(self.leases.get() + 1) + 1;
        let fields = json!({
            "task_id": format!("sbx{}_{task}", pass.sandbox_index),
            "queue_wait_sec": wait.seconds(), "natural_delay_sec": thought,
        });
        self.series.write("slot_acquire", [self.occupancy(pass, lease_id), fields])?;
        Ok(Some(Slot { permit, lease_id, wait }))
    }

    fn release(&self, pass: Pass, slot: Option<Slot>) -> anyhow::Result<()> {
        let Some(Slot { permit, lease_id, .. }) = slot else { return Ok(()) };
        drop(permit);
        self.series.write("slot_release", [self.occupancy(pass, lease_id)])
    }

    fn occupancy(&self, pass: Pass, lease_id: u64) -> serde_json::Value {
        json!({
            "sandbox_index": pass.sandbox_index, "timestamp": self.series.now(), "lease_id": lease_id,
            "active_after": self.slots - self.free_slots.available_permits(), "waiting_after": self.waiting.get(),
        })
    }

    /// Counts and reports a request's failure.
    fn tolerate<'o, T>(&self, pass: Pass, what: &str, outcome: &'o anyhow::Result<T>) -> Option<&'o T> {
        let report = |error: &&anyhow::Error| {
            self.series.counts().failures += 1;
            let (index, trajectory) = (pass.sandbox_index, pass.trajectory_id);
            self.note(format!("sandbox {index}, {trajectory:.100?}, {what}: {error:#}"));
        };
        outcome.as_ref().inspect_err(report).ok()
    }

    fn note(&self, text: String) {
        self.progress.suspend(|| output::note(text));
    }

    async fn create(&self, template: &str, trajectory_id: Option<&str>) -> anyhow::Result<(Id, Span)> {
        let labels = trajectory_id.map(|id| ("trajectory_id".into(), format!("{id:.256}")));
        let request = CreateRequest {
            template: Some(template.into()),
            metadata: Some(labels.into_iter().chain([(LABEL.into(), self.id.to_string())]).collect()),
            // The daemon's idle TTL would pause or kill a sandbox during a long think.
            idle_ttl_s: Some(0.0),
            ..CreateRequest::default()
        };
        let create = async { Ok(self.client.post::<SandboxInfo>("/v1/sandboxes", &request).await?.id) };
        self.series.time(Operation::Create, create).await
    }

    async fn post(&self, id: &Id, verb: &str) -> anyhow::Result<SandboxInfo> {
        self.client.post(&format!("/v1/sandboxes/{id}/{verb}"), &json!({})).await
    }

    async fn exec(&self, id: &Id, request: ExecRequest) -> anyhow::Result<ExecReply> {
        self.client.post(&format!("/v1/sandboxes/{id}/exec"), &request).await
    }

    async fn sizes(&self, id: &Id) -> anyhow::Result<Option<SnapshotSizes>> {
        let sizes: Option<SnapshotSizes> =
            self.client.get(&format!("/v1/sandboxes/{id}/snapshot-sizes")).await?;
        sizes.iter().for_each(|sizes| self.series.holds_on_disk(id, sizes.sizes.disk_bytes));
        Ok(sizes)
    }

    async fn kill(&self, id: &Id) -> anyhow::Result<()> {
        self.client.delete(&format!("/v1/sandboxes/{id}")).await
    }
}

fn request(command: String, timeout: Duration) -> ExecRequest {
    ExecRequest { command: command.into(), timeout_s: Some(timeout.as_secs_f64()), ..ExecRequest::default() }
}
