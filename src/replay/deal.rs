//! Which sandbox replays which trajectories.

use std::collections::BTreeMap;

use anyhow::ensure;

use super::{Replay, trajectory::Trajectory};

/// A sandbox that lasts replays only what was recorded on its template, so the trajectories are dealt in groups.
pub struct Deal<'a> {
    groups: Vec<Group<'a>>,
    /// For each sandbox, its group and its place there.
    seats: Vec<(usize, usize)>,
    rounds: Option<u16>,
}

struct Group<'a> {
    trajectories: Vec<&'a Trajectory>,
    sandboxes: usize,
}

impl<'a> Deal<'a> {
    pub fn new(options: &Replay, pool: &'a [Trajectory]) -> anyhow::Result<Self> {
        let (mut grouped, size) =
            (BTreeMap::<_, Vec<_>>::new(), options.fleet.map_or(pool.len(), usize::from));
        for trajectory in pool {
            let template = (!options.mode.is_ephemeral()).then_some(&trajectory.template);
            grouped.entry(template).or_default().push(trajectory);
        }
        let count = grouped.len();
        ensure!(size >= count, "the trajectories have {count} templates, so --fleet must be at least that");
        let mut groups =
            Vec::from_iter(grouped.into_values().map(|trajectories| Group { trajectories, sandboxes: 0 }));
        let mut seats = Vec::new();
        for _ in 0..size {
            // A group with no sandbox comes first, and then the one with the most for each to do.
            let load = |group: &Group| group.trajectories.len() as f64 / group.sandboxes as f64;
            let neediest = (0..count).min_by(|a, b| load(&groups[*b]).total_cmp(&load(&groups[*a])));
            let group = neediest.unwrap_or_default();
            seats.push((group, groups[group].sandboxes));
            groups[group].sandboxes += 1;
        }
        Ok(Self { groups, seats, rounds: options.rounds })
    }

    pub fn size(&self) -> usize {
        self.seats.len()
    }

    /// The bench's rotation if rounds were asked for, and otherwise a hand dealt so that no trajectory is left
    /// out and no sandbox is idle. Sandboxes count from 1.
    pub fn hand(&self, index: usize) -> impl Iterator<Item = &'a Trajectory> {
        let (group, first) = self.seats[index - 1];
        let Group { trajectories, sandboxes } = &self.groups[group];
        let turns = match self.rounds {
            Some(rounds) => (first..first + usize::from(rounds)).step_by(1),
            None => (first..trajectories.len().max(*sandboxes)).step_by(*sandboxes),
        };
        turns.map(|turn| trajectories[turn % trajectories.len()])
    }
}
