//! A run's totals and percentiles.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
};

use serde::Serialize;
use torpor_system::{output, size::Size};

use super::{
    Mode,
    capacity::{Bounds, Capacity},
    fleet::Fleet,
    series::{Counts, Operation, Point},
    trajectory::Trajectory,
};
use crate::api::wire::Health;

#[derive(Serialize)]
pub struct Summary {
    format: u32,
    mode: Mode,
    vmm: Option<String>,
    stand_in: bool,
    template: String,
    fleet: usize,
    slots: usize,
    delay_scale: f64,
    /// False if a signal or an error cut the run short.
    complete: bool,
    wall_sec: f64,
    #[serde(flatten)]
    pub counts: Counts,
    steps_per_sec: f64,
    /// The share of the steps' time that went on resuming, probing and pausing.
    lifecycle_overhead_pct: f64,
    latency_ms: BTreeMap<Operation, Spread>,
    snapshot_bytes: BTreeMap<&'static str, Spread>,
    /// The guest RAM that all the steps' pauses wrote.
    written_bytes: u64,
    capacity: Option<Capacity>,
}

/// Percentiles by nearest rank, so each is a value that was measured.
#[derive(Serialize)]
struct Spread {
    count: usize,
    p50: f64,
    p95: f64,
    p99: f64,
    max: f64,
}

impl Spread {
    /// There must be a point.
    fn of(points: &[Point]) -> Self {
        let mut values: Vec<_> = points.iter().map(|(_, value)| *value).collect();
        values.sort_by(f64::total_cmp);
        let [p50, p95, p99, max] =
            [50, 95, 99, 100].map(|rank| values[(values.len() * rank).div_ceil(100) - 1]);
        Self { count: values.len(), p50, p95, p99, max }
    }

    fn row(&self, name: impl Serialize, show: impl Fn(f64) -> String) -> [String; 6] {
        [word(name), self.count.to_string(), show(self.p50), show(self.p95), show(self.p99), show(self.max)]
    }
}

impl Summary {
    pub fn new(
        fleet: &Fleet,
        pool: &[Trajectory],
        health: Health,
        capacity: Option<Capacity>,
        complete: bool,
    ) -> Self {
        let (measured, wall_sec) = (fleet.series.measured(), fleet.series.elapsed());
        let overhead = measured.overhead_seconds();
        let whole = overhead + measured.seconds(&[Operation::Exec]);
        let templates = BTreeSet::from_iter(pool.iter().map(|trajectory| trajectory.template.as_str()));
        Self {
            format: 1,
            mode: fleet.options.mode,
            vmm: health.vmm,
            stand_in: health.stand_in,
            template: Vec::from_iter(templates).join(", "),
            fleet: fleet.size,
            slots: fleet.slots,
            delay_scale: fleet.options.delay_scale,
            complete,
            wall_sec,
            counts: measured.counts,
            steps_per_sec: f64::from(measured.counts.steps) / wall_sec,
            lifecycle_overhead_pct: if overhead > 0.0 { 100.0 * overhead / whole } else { 0.0 },
            latency_ms: measured.milliseconds.iter().map(|(name, all)| (*name, Spread::of(all))).collect(),
            snapshot_bytes: measured.bytes.iter().map(|(name, all)| (*name, Spread::of(all))).collect(),
            written_bytes: measured
                .bytes
                .get("written_bytes")
                .into_iter()
                .flatten()
                .map(|(_, bytes)| super::whole(*bytes))
                .sum(),
            capacity,
        }
    }

    pub fn print(&self) -> io::Result<()> {
        let Counts { trajectories, steps, nonzero_exits, timeouts, failures } = self.counts;
        let vmm = match self.stand_in {
            true => "the stand-in VMM, whose figures say nothing of real microVMs".into(),
            false => output::tame(&output::or_none(self.vmm.as_ref())),
        };
        output::line(format_args!(
            "{} {} replay on {vmm}.\n\
             Fleet: {}. Slots: {}. Trajectories: {trajectories}. Steps: {steps} in {:.1} s, {:.1} a second.\n\
             Non-zero exits: {nonzero_exits}. Timeouts: {timeouts}. Failed requests: {failures}. Lifecycle \
             overhead: {:.1}%.\n",
            if self.complete { "Finished the" } else { "Interrupted the" },
            word(self.mode),
            self.fleet,
            self.slots,
            self.wall_sec,
            self.steps_per_sec,
            self.lifecycle_overhead_pct,
        ))?;
        let size = |bytes| Size(super::whole(bytes)).to_string();
        let latencies = self.latency_ms.iter().map(|(name, all)| all.row(name, |ms| format!("{ms:.1} ms")));
        let sizes = self.snapshot_bytes.iter().map(|(name, all)| all.row(name, size));
        output::table(["MEASURE", "COUNT", "P50", "P95", "P99", "MAX"], latencies.chain(sizes))?;
        let Some(Capacity { pausing, never_pausing, agents_held, .. }) = &self.capacity else {
            return Ok(());
        };
        let row = |name: &str, Bounds { by_memory, by_disk, by_cpu, agents }: &Bounds| {
            let [agents, memory, disk, cpu] =
                [agents, by_memory, by_disk, by_cpu].map(|count| output::or_none(*count));
            [name.into(), agents, memory, disk, cpu]
        };
        output::line("")?;
        if let Some(held) = agents_held {
            output::line(format_args!("The memory budget was full, and held {held:.1} of these agents.\n"))?;
        }
        let rows =
            pausing.iter().map(|bounds| row("pausing", bounds)).chain([row("never pausing", never_pausing)]);
        output::table(["THIS HOST HOLDS", "AGENTS", "BY MEMORY", "BY DISK", "BY CPU"], rows)
    }
}

/// A name as the JSON spells it.
fn word(name: impl Serialize) -> String {
    serde_json::json!(name).as_str().unwrap_or_default().into()
}
