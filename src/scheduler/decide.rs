//! Who gets what, as a pure function of the ledger.

use std::time::Duration;

use tokio::time::Instant;

use super::amounts::{Amounts, RESOURCES, Resource};

/// A sandbox that is used too often ever to count as idle keeps its room for this many times `evict_after`.
pub const TURN: u32 = 4;
/// One that is working keeps it for this many, and a second more for each so many bytes, up to a limit.
const WORK_TURN: u32 = 20;
const TURN_BYTES_PER_SECOND: u64 = 64 << 20;
const LONGEST_FOR_SIZE: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, Debug)]
pub struct Claim {
    pub need: Amounts,
    /// When it arrived, or when its turn began.
    pub since: Instant,
    pub stage: Stage,
    /// The memory that its VM really holds.
    pub used: u64,
    /// What its VM needs on top of `need`, since it has nearly used that up.
    pub growth: Amounts,
    /// Since when its guest has been stopped for want of that.
    pub stopped: Option<Instant>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    /// A new sandbox is refused for want of descriptors, since a limit that low is one to be told of.
    Waiting { is_new: bool },
    /// Held by something that cannot be paused now.
    Held,
    /// Held by a sandbox that is pinned, or has a request that a pause would cut short.
    InUse,
    /// Held by a sandbox whose guest is working, and would go on after a pause.
    Working,
    /// Held by a sandbox that has done nothing since then.
    Idle(Instant),
    /// Held by one that has been asked to pause.
    Leaving,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Decision {
    Grant,
    Refuse(Resource),
    /// Its growth is granted.
    Grow,
    /// Its growth must wait for this.
    Withhold(Resource),
    Evict,
}

impl Claim {
    pub fn new(need: Amounts, since: Instant, stage: Stage) -> Self {
        Self { need, since, stage, used: 0, growth: Amounts::default(), stopped: None }
    }

    fn is_held(&self) -> bool {
        !matches!(self.stage, Stage::Waiting { .. })
    }

    /// How long it may work while others wait. A larger guest takes longer to swap, so it is swapped less often.
    pub fn turn(&self, evict_after: Duration) -> Duration {
        let for_size =
            Duration::from_millis(self.need.get(Resource::Memory) / (TURN_BYTES_PER_SECOND / 1000));
        evict_after * WORK_TURN + for_size.min(LONGEST_FOR_SIZE)
    }
}

/// What would be held if claims were granted, up to each of a few points in the queue.
#[derive(Default)]
struct Demand {
    /// With the growth of running guests.
    growers: Amounts,
    /// With the waiters too, up to the last that has waited for `evict_after`.
    overdue: Amounts,
    all: Amounts,
    /// What those that must wait need between them.
    wanted: Amounts,
    /// The first guest that cannot grow. Others make way for it, so that at least one always goes on.
    first_grower: Option<usize>,
}

/// `claims` are in order of arrival. Gives the indices of those that are to change.
///
/// Guests that are running already may grow first: those that are stopped, and then the oldest. After that, a waiter may use only what is left once every
/// earlier one has been counted in. So none is overtaken by another waiter to its cost, and one that needs other
/// resources, as a pause does, is not held up.
pub fn decide(
    capacity: Amounts,
    claims: &[Claim],
    now: Instant,
    evict_after: Duration,
) -> Vec<(usize, Decision)> {
    let held = || claims.iter().enumerate().filter(|(_, claim)| claim.is_held());
    let (mut demand, mut decisions) =
        (Demand { all: held().map(|(_, claim)| claim.need).sum(), ..Demand::default() }, Vec::new());

    let mut growers = Vec::from_iter(held().filter(|(_, claim)| claim.growth != Amounts::default()));
    growers.sort_by_key(|(_, claim)| (claim.stopped.is_none(), claim.since));
    for (index, Claim { growth, stage, .. }) in growers {
        if *stage == Stage::Leaving {
            decisions.push((index, Decision::Withhold(Resource::Memory)));
            continue;
        }
        let short = (demand.all + *growth - capacity).overlap(*growth);
        decisions.push((index, short.map_or(Decision::Grow, Decision::Withhold)));
        // To pause a sandbox makes no room on a disk that is full.
        if short != Some(Resource::Disk) {
            demand.all = demand.all + *growth;
        }
        if short == Some(Resource::Memory) {
            demand.wanted = demand.wanted + Amounts::of(Resource::Memory, growth.get(Resource::Memory));
            demand.first_grower.get_or_insert(index);
        }
    }
    demand.growers = demand.first_grower.map_or(Amounts::default(), |_| demand.all);

    // No waiter can have the room of a sandbox that is pinned or in use, and one that has been so for a whole turn may stay so.
    let stays = |claim: &&Claim| claim.stage == Stage::InUse && now >= claim.since + claim.turn(evict_after);
    let fixed: u64 = claims.iter().filter(stays).map(|claim| claim.need.get(Resource::Memory)).sum();
    let attainable = capacity - Amounts::of(Resource::Memory, fixed);
    for (index, Claim { need, since, stage, .. }) in claims.iter().copied().enumerate() {
        let Stage::Waiting { is_new } = stage else { continue };
        let short = (demand.all + need - capacity).overlap(need);
        match (need - attainable)
            .overlap(need)
            .or(short.filter(|short| is_new && *short == Resource::Descriptors))
        {
            // There may be room again, as such sandboxes or other programs end. Until then it must not hold up the rest.
            Some(Resource::Memory) => continue,
            Some(resource) => decisions.push((index, Decision::Refuse(resource))),
            None if short.is_none() => {
                demand.all = demand.all + need;
                decisions.push((index, Decision::Grant));
            }
            None => {
                (demand.all, demand.wanted) = (demand.all + need, demand.wanted + need);
                if now >= since + evict_after {
                    demand.overdue = demand.all;
                }
            }
        }
    }
    let used: u64 = claims.iter().map(|claim| claim.used).sum();
    if demand.wanted != Amounts::default() || used > capacity.get(Resource::Memory) {
        decisions.extend(
            victims(capacity, claims, &demand, now, evict_after).map(|index| (index, Decision::Evict)),
        );
    }
    decisions
}

/// Goes through the sandboxes that could be paused, cheapest first, until enough room would be free. One that is needed
/// is counted even if it may not be paused yet, so that no dearer one goes in its place.
fn victims(
    capacity: Amounts,
    claims: &[Claim],
    demand: &Demand,
    now: Instant,
    evict_after: Duration,
) -> impl Iterator<Item = usize> {
    let first_grower = demand.first_grower.map(|index| claims[index]);
    let mut order = Vec::from_iter(claims.iter().enumerate().filter_map(|(index, claim)| {
        let rank = match claim.stage {
            Stage::Idle(since) => (0, since),
            Stage::Working if claim.stopped.is_some() && Some(index) != demand.first_grower => {
                (1, claim.since)
            }
            Stage::Working => (2, claim.since + claim.turn(evict_after)),
            Stage::InUse if Some(index) != demand.first_grower => (3, claim.since),
            _ => return None,
        };
        Some((rank, index))
    }));
    // Of guests that are stopped or in use, the youngest has the least to lose.
    order.sort_unstable_by(|(a, _), (b, _)| if a.0 == b.0 && a.0 % 2 == 1 { b.cmp(a) } else { a.cmp(b) });

    let (leaving, staying): (Vec<_>, Vec<_>) = claims.iter().partition(|claim| claim.stage == Stage::Leaving);
    let mut room = capacity + leaving.iter().map(|claim: &&Claim| claim.need).sum();
    let mut used: u64 = staying.iter().map(|claim: &&Claim| claim.used).sum();
    order.into_iter().filter_map(move |((rank, since), index)| {
        let claim = &claims[index];
        let helps = |all: Amounts| {
            RESOURCES
                .iter()
                .any(|each| [all - room, claim.need, demand.wanted].iter().all(|all| all.get(*each) > 0))
        };
        // The host itself is short, as when another program has grown.
        let is_pressing = used > capacity.get(Resource::Memory);
        let for_growth = helps(demand.growers) && Some(index) != demand.first_grower;
        let for_waiters = helps(demand.overdue);
        let (is_needed, is_due) = match rank {
            0 => (
                helps(demand.all),
                now >= since + evict_after
                    || now >= claim.since + evict_after * TURN && (for_growth || for_waiters),
            ),
            1 | 2 => (
                for_growth || for_waiters,
                for_growth && rank == 1 || now >= claim.since + claim.turn(evict_after),
            ),
            _ => (
                for_growth,
                first_grower?.stopped.is_some_and(|since| now >= since + evict_after * WORK_TURN),
            ),
        };
        if is_needed || is_pressing {
            (room, used) = (room + claim.need + claim.growth, used.saturating_sub(claim.used));
        }
        (is_needed && is_due || is_pressing && rank < 3).then_some(index)
    })
}
