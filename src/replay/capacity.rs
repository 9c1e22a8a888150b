//! How many agents like the replayed ones this host would hold, by each thing that could run out.

use serde::Serialize;

use super::{
    gauges::Reading,
    series::{Measured, Operation},
};

/// What the host has to give.
#[derive(Clone, Copy, Serialize)]
pub struct Room {
    pub memory_budget_bytes: u64,
    pub free_disk_bytes: u64,
    pub cores: usize,
}

#[derive(Serialize)]
pub struct Capacity {
    #[serde(flatten)]
    room: Room,
    /// Of the largest template.
    guest_bytes: u64,
    /// The most that any paused sandbox held.
    held_bytes: u64,
    /// The share of an agent's time for which its sandbox ran. For the rest it thought.
    awake_share: f64,
    /// Unset in a mode that never pauses.
    pub pausing: Option<Bounds>,
    pub never_pausing: Bounds,
}

/// A bound is unset where the run used none of that.
#[derive(Serialize)]
pub struct Bounds {
    pub by_memory: Option<f64>,
    pub by_disk: Option<f64>,
    pub by_cpu: Option<f64>,
    /// The least of them.
    pub agents: Option<f64>,
}

impl Capacity {
    /// Gives nothing if no step ran.
    pub fn of(room: Room, guest_bytes: u64, measured: &Measured, readings: &[Reading]) -> Option<Self> {
        let (working, switching) = (measured.seconds(&[Operation::Exec]), measured.overhead_seconds());
        let first_step = measured.first_step?;
        let before =
            readings.iter().take_while(|reading| reading.at <= first_step).last().or(readings.first());
        let cpu = readings.last()?.host_cpu_seconds - before?.host_cpu_seconds;
        let held = measured
            .bytes
            .get("disk_bytes")
            .map(|all| all.iter().fold(0.0, |most, (_, held)| held.max(most)));
        let bounds = |awake_share: f64, held: f64, awake: f64| {
            // The daemon sets a running sandbox's RAM aside twice: in its budget, and on disk for a pause.
            let memory = guest_bytes as f64 * awake_share;
            // Pausing is taken to use the CPU at the rate that commands do.
            let cores = cpu * awake / (working + switching) / (awake + measured.thought);
            let [by_memory, by_disk, by_cpu] = [
                room.memory_budget_bytes as f64 / memory,
                room.free_disk_bytes as f64 / (memory + held),
                room.cores as f64 / cores,
            ]
            .map(|agents| agents.is_finite().then_some(agents.floor()));
            let agents = [by_memory, by_disk, by_cpu].into_iter().flatten().reduce(f64::min);
            Bounds { by_memory, by_disk, by_cpu, agents }
        };
        let awake = working + switching;
        let awake_share = awake / (awake + measured.thought);
        (working > 0.0).then(|| Self {
            room,
            guest_bytes,
            held_bytes: super::whole(held.unwrap_or_default()),
            awake_share,
            pausing: held.map(|held| bounds(awake_share, held, awake)),
            never_pausing: bounds(1.0, 0.0, working),
        })
    }
}
