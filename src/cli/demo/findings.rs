//! What the demo measured.

use std::{collections::BTreeMap, time::Instant};

use serde::Serialize;
use torpor_system::{id::Id, output, size::Size};
use torpor_vmm::Accelerator;

use crate::backend::SnapshotSizes;

#[derive(Default, Serialize)]
pub struct Findings {
    pub vmm: String,
    pub accelerator: Option<Accelerator>,
    pub stand_in: bool,
    /// Every sample, by operation.
    pub milliseconds: BTreeMap<&'static str, Vec<f64>>,
    pub sandboxes: Vec<Cost>,
    /// Of the first sandbox.
    pub forks: Vec<Cost>,
}

#[derive(Serialize)]
pub struct Cost {
    pub id: Id,
    pub memory_bytes: u64,
    /// The VMM's private memory just before its last pause.
    pub freed_bytes: u64,
    pub cpu_seconds: f64,
    /// Where its counter stood at the end.
    pub count: usize,
    pub sizes: SnapshotSizes,
}

impl Findings {
    pub async fn time<T>(&mut self, operation: &'static str, work: impl Future<Output = T>) -> T {
        let (start, outcome) = (Instant::now(), work.await);
        self.milliseconds.entry(operation).or_default().push(start.elapsed().as_secs_f64() * 1e3);
        outcome
    }

    pub fn print(self, pauses: usize) -> std::io::Result<()> {
        let vmm = match self.stand_in {
            true => "the stand-in VMM, whose figures say nothing of real microVMs",
            false => &self.vmm,
        };
        let count = self.sandboxes.len();
        output::line(format_args!(
            "{count} sandboxes kept their state through {pauses} pauses each, on {vmm}.\n"
        ))?;
        let latencies = self.milliseconds.into_iter().map(|(operation, mut samples)| {
            samples.sort_by(f64::total_cmp);
            let [median, slowest] =
                [samples.len() / 2, samples.len() - 1].map(|at| format!("{:.1} ms", samples[at]));
            [operation.into(), samples.len().to_string(), median, slowest]
        });
        output::table(["OPERATION", "COUNT", "MEDIAN", "SLOWEST"], latencies)?;
        output::line("")?;
        let rows = self
            .sandboxes
            .iter()
            .map(|cost| (cost, ""))
            .chain(self.forks.iter().map(|cost| (cost, " (fork)")));
        let rows = rows.map(|(Cost { id, memory_bytes, freed_bytes, cpu_seconds, sizes, .. }, kind)| {
            let size = |bytes| Size(bytes).to_string();
            [
                format!("{id}{kind}"),
                size(*memory_bytes),
                size(sizes.sizes.disk_bytes),
                size(sizes.sizes.inherited_bytes),
                size(*freed_bytes),
                format!("{cpu_seconds:.2}s"),
            ]
        });
        output::table(["SANDBOX", "GUEST RAM", "SNAPSHOT ON DISK", "SHARED", "MEMORY FREED", "CPU"], rows)
    }
}
