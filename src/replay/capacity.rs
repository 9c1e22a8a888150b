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
    /// What a running sandbox was charged against the budget, on average.
    charged_bytes: u64,
    /// The most that any paused sandbox held.
    held_bytes: u64,
    /// The share of an agent's time for which its sandbox ran. For the rest it thought.
    awake_share: f64,
    /// The average number of agents that were not waiting for room. It is set if the budget was full for most of the run, and
    /// is then a measurement of how many it holds.
    pub agents_held: Option<f64>,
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
        let during = Vec::from_iter(readings.windows(2).filter(|pair| pair[0].at >= first_step));
        let over_time = |pairs: &[&[Reading]], figure: &dyn Fn(&Reading) -> f64| {
            pairs.iter().map(|pair| figure(&pair[0]) * (pair[1].at - pair[0].at)).sum::<f64>()
        };
        let charged = over_time(&during, &|reading| reading.charged_bytes as f64)
            / over_time(&during, &|reading| reading.admitted.into());
        // A run may be too short for any sample to find a sandbox running.
        let charged = if charged.is_finite() { charged } else { guest_bytes as f64 };
        // Time spent in the queue for room is part of a resume's, but no sandbox is awake for it.
        let switching = (switching - over_time(&during, &|reading| reading.waiting.into())).max(0.0);
        let full = Vec::from_iter(during.iter().copied().filter(|pair| pair[0].waiting > 0));
        let time_full = over_time(&full, &|_| 1.0);
        let agents_held = (time_full * 2.0 > over_time(&during, &|_| 1.0))
            .then(|| over_time(&full, &|reading| reading.held.into()) / time_full);
        let bounds = |awake_share: f64, held: f64, awake: f64| {
            // For a running sandbox's pause, the daemon sets aside up to two and a half times its charge on disk.
            let for_pause = (charged * 2.5).min(guest_bytes as f64 * 1.25) * awake_share;
            // Pausing is taken to use the CPU at the rate that commands do.
            let cores = cpu * awake / (working + switching) / (awake + measured.thought);
            let [by_memory, by_disk, by_cpu] = [
                (room.memory_budget_bytes as f64 / charged).floor().max(1.0) / awake_share,
                room.free_disk_bytes as f64 / (for_pause + held),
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
            charged_bytes: super::whole(charged),
            agents_held,
            held_bytes: super::whole(held.unwrap_or_default()),
            awake_share,
            pausing: held.map(|held| bounds(awake_share, held, awake)),
            never_pausing: bounds(1.0, 0.0, working),
        })
    }
}
