//! The bench's lifecycle series, and the measurements that are kept from it for the reports.

use std::{
    cell::{Ref, RefCell, RefMut},
    collections::BTreeMap,
    io::Write,
    path::Path,
    time::{Instant, SystemTime, UNIX_EPOCH},
};

use fs_err as fs;
use serde::Serialize;
use serde_json::{Value, json};
use torpor_system::id::Id;

use super::trajectory::Step;
use crate::{api::wire::ExecReply, backend::SnapshotSizes};

/// The bench's limits, in characters.
const KEPT_ACTION: usize = 512;
const KEPT_OUTPUT: usize = 4096;
const KEPT_ERROR: usize = 120;
/// The bench's waits for its own rate limits, which a replay does not have.
const UNUSED_WAITS: [&str; 6] = [
    "resume_rate_pacing_wait_sec",
    "resume_inflight_wait_sec",
    "pause_rate_pacing_wait_sec",
    "pause_inflight_wait_sec",
    "rate_pacing_wait_sec",
    "inflight_wait_sec",
];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Operation {
    Create,
    InitialPause,
    SlotWait,
    Resume,
    /// The bench runs `true` after each resume, and counts it as part of the resume.
    Probe,
    Exec,
    Pause,
    Kill,
}

/// Seconds since the epoch.
#[derive(Clone, Copy, Default)]
pub struct Span {
    pub start: f64,
    pub end: f64,
}

impl Span {
    pub fn seconds(self) -> f64 {
        self.end - self.start
    }
}

/// One replay of one trajectory.
#[derive(Clone, Copy, Serialize)]
pub struct Pass<'a> {
    pub sandbox_index: usize,
    pub trajectory_id: &'a str,
    pub round_id: usize,
}

/// The times of a step. All are zero for one that failed.
#[derive(Default)]
pub struct Slice {
    pub thought: f64,
    pub queued: f64,
    pub slot_held: f64,
    pub resume: Span,
    pub probe: Span,
    pub exec: Span,
    pub pause: Span,
}

#[derive(Clone, Copy, Default, Serialize)]
pub struct Counts {
    /// Those that were replayed to their end.
    pub trajectories: u32,
    /// Those whose command ran, with any exit code.
    pub steps: u32,
    pub nonzero_exits: u32,
    pub timeouts: u32,
    /// Requests that torpor failed.
    pub failures: u32,
}

/// A value, and the seconds into the run at which it was seen.
pub type Point = (f64, f64);

#[derive(Default)]
pub struct Measured {
    pub counts: Counts,
    pub milliseconds: BTreeMap<Operation, Vec<Point>>,
    /// For each pause, by the name of the size.
    pub bytes: BTreeMap<&'static str, Vec<Point>>,
    /// Of each sandbox's latest snapshot.
    pub disk_bytes: BTreeMap<Id, u64>,
    /// Seconds into the run.
    pub first_step: Option<f64>,
    /// The seconds of thinking before all the steps that ran.
    pub thought: f64,
}

impl Measured {
    /// What all of these took together.
    pub fn seconds(&self, operations: &[Operation]) -> f64 {
        let points = operations.iter().filter_map(|operation| self.milliseconds.get(operation));
        points.flatten().map(|(_, milliseconds)| milliseconds / 1e3).sum()
    }

    pub fn overhead_seconds(&self) -> f64 {
        self.seconds(&[Operation::Resume, Operation::Probe, Operation::Pause])
    }
}

pub struct Series {
    file: fs::File,
    /// Instants are counted from here on the monotonic clock, so a step of the wall clock bends no duration.
    origin: (f64, Instant),
    measured: RefCell<Measured>,
}

impl Series {
    pub fn create(path: &Path) -> anyhow::Result<Self> {
        let origin = (SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs_f64(), Instant::now());
        Ok(Self { file: fs::File::create_new(path)?, origin, measured: RefCell::default() })
    }

    pub fn elapsed(&self) -> f64 {
        self.origin.1.elapsed().as_secs_f64()
    }

    pub fn now(&self) -> f64 {
        self.origin.0 + self.elapsed()
    }

    pub fn measured(&self) -> Ref<'_, Measured> {
        self.measured.borrow()
    }

    pub fn counts(&self) -> RefMut<'_, Counts> {
        RefMut::map(self.measured.borrow_mut(), |measured| &mut measured.counts)
    }

    pub fn begin_step(&self) {
        self.measured.borrow_mut().first_step.get_or_insert(self.elapsed());
    }

    /// Only work that succeeds counts towards the percentiles.
    pub async fn time<T>(
        &self,
        operation: Operation,
        work: impl Future<Output = anyhow::Result<T>>,
    ) -> anyhow::Result<(T, Span)> {
        let (start, value) = (self.now(), work.await?);
        let span = Span { start, end: self.now() };
        let point = (self.elapsed(), span.seconds() * 1e3);
        self.measured.borrow_mut().milliseconds.entry(operation).or_default().push(point);
        Ok((value, span))
    }

    /// Writes one whole line at once, so the file can be followed, and is sound after an interruption.
    pub fn write(&self, event: &str, parts: impl IntoIterator<Item = Value>) -> anyhow::Result<()> {
        let mut line = serde_json::Map::from_iter([("event".into(), event.into())]);
        for mut part in parts {
            part.as_object_mut().into_iter().for_each(|fields| line.append(fields));
        }
        Ok((&self.file).write_all((serde_json::to_string(&line)? + "\n").as_bytes())?)
    }

    pub fn initial_pause(&self, sandbox_index: usize, pause: Span) -> anyhow::Result<()> {
        let times = json!({ "pause_start": pause.start, "pause_end": pause.end, "initial_pause_sec": pause.seconds() });
        self.write("initial_pause", [json!({ "sandbox_index": sandbox_index }), times])
    }

    pub fn step(
        &self,
        pass: Pass,
        (index, step): (usize, &Step),
        outcome: &anyhow::Result<(Slice, ExecReply)>,
    ) -> anyhow::Result<()> {
        let (slice, result) = match outcome {
            Ok((slice, ExecReply { exit, stdout, stderr, .. })) => {
                self.measured.borrow_mut().thought += slice.thought;
                let mut counts = self.counts();
                counts.steps += 1;
                counts.nonzero_exits += u32::from(exit.exit_code != 0);
                counts.timeouts += u32::from(exit.timed_out);
                let result = json!({
                    "exit_code": exit.exit_code, "timed_out": exit.timed_out,
                    "stdout": tail(stdout), "stderr": tail(stderr),
                });
                (slice, result)
            }
            Err(_) => {
                (&Slice::default(), json!({ "exit_code": 1, "timed_out": false, "stdout": "", "stderr": "" }))
            }
        };
        let Slice { thought, queued, slot_held, resume, probe, exec, pause } = *slice;
        let waking = Span { start: resume.start, end: probe.end };
        let total = waking.seconds() + exec.seconds() + pause.seconds();
        let what = json!({
            "step_index": index, "action_type": step.kind(), "action": format!("{:.KEPT_ACTION$}", step.action),
            "slice_failed": outcome.is_err(), "retries_in_slice": 0,
        });
        let times = json!({
            "resume_start": waking.start, "resume_end": waking.end, "resume_sec": waking.seconds(),
            "resume_api_sec": resume.seconds(), "resume_ready_wait_sec": probe.seconds(),
            "exec_start": exec.start, "exec_end": exec.end, "exec_sec": exec.seconds(),
            "pause_start": pause.start, "pause_end": pause.end, "pause_sec": pause.seconds(),
            "pause_api_sec": pause.seconds(), "slice_total_sec": total,
            "natural_delay_sec": thought, "capacity_wait_sec": queued, "slot_contention_wait_sec": thought + queued,
            "running_slot_held_sec": slot_held, "interaction_total_sec": thought + queued + total,
        });
        let unused = UNUSED_WAITS.into_iter().map(|wait| (wait, 0.0)).collect();
        self.write("step", [json!(pass), what, result, times, unused, cause(outcome)])
    }

    /// `pause_seq` is the bench's count, which leaves out the initial pause.
    pub fn snapshot_size(
        &self,
        sandbox_index: usize,
        id: &Id,
        pause_seq: u64,
        sizes: SnapshotSizes,
    ) -> anyhow::Result<()> {
        for (name, bytes) in [("disk_bytes", sizes.sizes.disk_bytes), ("written_bytes", sizes.written_bytes)]
        {
            self.measured.borrow_mut().bytes.entry(name).or_default().push((self.elapsed(), bytes as f64));
        }
        let which = json!({
            "sandbox_index": sandbox_index, "sandbox_id": id, "timestamp": self.now(), "pause_seq": pause_seq,
        });
        self.write("snapshot_size", [json!(sizes), which])
    }

    pub fn holds_on_disk(&self, id: &Id, bytes: u64) {
        self.measured.borrow_mut().disk_bytes.insert(id.clone(), bytes);
    }

    /// `verb` is `create` or `kill`.
    pub fn milestone<T>(
        &self,
        verb: &str,
        pass: Pass,
        outcome: &anyhow::Result<(T, Span)>,
    ) -> anyhow::Result<()> {
        let fields = json!({ "timestamp": self.now(), format!("{verb}_sec"): took(outcome), "success": outcome.is_ok() });
        self.write(&format!("trajectory_{verb}"), [json!(pass), fields, cause(outcome)])
    }
}

pub fn took<T>(outcome: &anyhow::Result<(T, Span)>) -> f64 {
    outcome.as_ref().map_or(0.0, |(_, span)| span.seconds())
}

fn cause<T>(outcome: &anyhow::Result<T>) -> Value {
    outcome.as_ref().err().map_or(Value::Null, |error| {
        let error = torpor_system::error::Coded::from(error);
        json!({ "error_type": error.code, "error": format!("{:.KEPT_ERROR$}", error.message) })
    })
}

fn tail(output: &str) -> &str {
    &output[output.char_indices().nth_back(KEPT_OUTPUT - 1).map_or(0, |(at, _)| at)..]
}
