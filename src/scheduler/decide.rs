//! Who gets what, as a pure function of the ledger.

use std::{
    array,
    ops::{Add, Sub},
    time::Duration,
};

use tokio::time::Instant;

/// A sandbox that is used too often ever to count as idle keeps its room for this many times `evict_after`.
pub const TURN: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource {
    Memory,
    Disk,
    Descriptors,
    Slots,
}

const RESOURCES: [Resource; 4] = [Resource::Memory, Resource::Disk, Resource::Descriptors, Resource::Slots];

/// So much of each [`Resource`]. Sums and differences saturate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Amounts(pub(super) [u64; 4]);

impl Amounts {
    pub fn of(resource: Resource, amount: u64) -> Self {
        Self(RESOURCES.map(|each| if each == resource { amount } else { 0 }))
    }

    pub fn get(self, resource: Resource) -> u64 {
        self.0[resource as usize]
    }

    /// The first resource that both have some of.
    pub fn overlap(self, other: Self) -> Option<Resource> {
        RESOURCES.into_iter().find(|resource| self.get(*resource) > 0 && other.get(*resource) > 0)
    }
}

impl Add for Amounts {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(array::from_fn(|at| self.0[at].saturating_add(other.0[at])))
    }
}

impl Sub for Amounts {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(array::from_fn(|at| self.0[at].saturating_sub(other.0[at])))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Claim {
    pub need: Amounts,
    /// When it arrived, or when it was granted.
    pub since: Instant,
    pub stage: Stage,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    /// A new sandbox is refused for want of descriptors, since a limit that low is one to be told of.
    Waiting {
        is_new: bool,
    },
    Held,
    /// Held by a sandbox that could be paused, and has been unused since then.
    Idle(Instant),
    /// Held by one that has been asked to pause.
    Leaving,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Decision {
    Grant,
    Refuse(Resource),
    Evict,
}

/// `claims` are in order of arrival. Gives the indices of those that are to change.
///
/// A waiter may use only what is left once every earlier one has been counted in. So none is ever
/// overtaken to its cost, and one that needs other resources, as a pause does, is not held up.
pub fn decide(
    capacity: Amounts,
    claims: &[Claim],
    now: Instant,
    evict_after: Duration,
) -> Vec<(usize, Decision)> {
    let sum = |wanted: fn(Stage) -> bool| {
        claims
            .iter()
            .filter(|claim| wanted(claim.stage))
            .fold(Amounts::default(), |sum, claim| sum + claim.need)
    };
    let (mut demand, mut decisions) = (sum(|stage| !matches!(stage, Stage::Waiting { .. })), Vec::new());
    // The demand up to the last waiter that has waited for long, and what all waiters need.
    let (mut overdue, mut wanted) = (Amounts::default(), Amounts::default());
    for (index, Claim { need, since, stage }) in claims.iter().copied().enumerate() {
        let Stage::Waiting { is_new } = stage else { continue };
        let short = (demand + need - capacity).overlap(need);
        let refusal = (need - capacity)
            .overlap(need)
            .or(short.filter(|short| is_new && *short == Resource::Descriptors));
        if let Some(resource) = refusal {
            decisions.push((index, Decision::Refuse(resource)));
            continue;
        }
        demand = demand + need;
        if short.is_none() {
            decisions.push((index, Decision::Grant));
            continue;
        }
        wanted = wanted + need;
        if now >= since + evict_after {
            overdue = demand;
        }
    }

    let idle = claims.iter().enumerate().filter_map(|(index, claim)| match claim.stage {
        Stage::Idle(since) if claim.need.overlap(wanted).is_some() => Some((since, index)),
        _ => None,
    });
    let (mut idle, mut room): (Vec<_>, _) = (idle.collect(), capacity + sum(|stage| stage == Stage::Leaving));
    idle.sort_unstable();
    for (idle_since, index) in idle {
        let Claim { need, since, .. } = claims[index];
        let helps = |demand: Amounts| {
            RESOURCES.iter().any(|each| [demand - room, need, wanted].iter().all(|all| all.get(*each) > 0))
        };
        if now >= idle_since + evict_after && helps(demand)
            || now >= since + evict_after * TURN && helps(overdue)
        {
            decisions.push((index, Decision::Evict));
            room = room + need;
        }
    }
    decisions
}
