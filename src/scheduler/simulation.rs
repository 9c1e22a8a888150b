//! [`decide`] on a simulated host of 10,000 agents, for starvation and for thrashing.
//!
//! Think times are log-normal, with the median of 5.7 s and the 90th percentile of 22.2 s that TraceLab found for the model
//! calls of real coding agents (github.com/uw-syfi/TraceLab). Steps last 0.3 s at the median. One step in a hundred is a build,
//! which runs for 20 to 60 s and grows by up to 1 GiB. A few guests are hostile: they work for ever, and grow to their limit.

use std::time::Duration;

use tokio::time::Instant;

use super::{
    Amounts, Resource,
    decide::{Claim, Decision, Stage, decide},
};

const AGENTS: usize = 10_000;
const HOSTILE: usize = 10;
const TICK: Duration = Duration::from_millis(200);
const RUN: Duration = Duration::from_secs(120);
const EVICT_AFTER: Duration = Duration::from_millis(250);
const MIB: u64 = 1 << 20;
const RAM: u64 = 2048 * MIB;
const MARGIN: u64 = 64 * MIB;
/// What an idle guest holds, and how much one that grows adds in a tick. A pause writes this much in a tick.
const AT_REST: u64 = 40 * MIB;
const GROWTH: u64 = 30 * MIB;
const WRITTEN: u64 = 100 * MIB;

#[derive(Default)]
struct Agent {
    /// Set while it waits for room or holds some.
    claim: Option<Claim>,
    /// Ticks until its model answers, of work that its step has left, and until its pause has finished.
    thinks: u64,
    works: u64,
    leaves: u64,
    holds: u64,
    will_hold: u64,
    steps: u64,
    has_worked: bool,
}

#[derive(Debug, Default)]
struct Outcome {
    longest_wait: Duration,
    longest_stop: Duration,
    /// Ticks of work, and ticks spent on pausing guests that had work.
    worked: u64,
    swapped: u64,
    steps: u64,
    /// Agents that never ran.
    starved: usize,
}

fn log_normal(random: &mut fastrand::Rng, median: f64, p90: f64) -> u64 {
    let normal = (-2.0 * (1.0 - random.f64()).ln()).sqrt() * (std::f64::consts::TAU * random.f64()).cos();
    let seconds = (median * ((p90 / median).ln() / 1.2816 * normal).exp()).min(120.0);
    Duration::from_secs_f64(seconds).as_millis().div_ceil(TICK.as_millis()).try_into().unwrap()
}

fn memory(bytes: u64) -> Amounts {
    Amounts::of(Resource::Memory, bytes)
}

impl Agent {
    fn live(&mut self, is_hostile: bool, now: Instant, random: &mut fastrand::Rng, outcome: &mut Outcome) {
        if self.works == 0 {
            self.thinks = self.thinks.saturating_sub(1);
            if self.thinks == 0 {
                (self.works, self.will_hold) = match random.u8(..100) {
                    _ if is_hostile => (u64::MAX, RAM),
                    0 => (random.u64(100..300), AT_REST + random.u64(..1024 * MIB)),
                    _ => (log_normal(random, 0.3, 2.0), AT_REST),
                };
            }
        }
        let Some(claim) = &mut self.claim else {
            // A pause leaves out what the guest has freed.
            self.holds = self.holds.min(self.will_hold).max(AT_REST);
            let need = memory((self.holds + MARGIN).min(RAM));
            self.claim = (self.works > 0).then(|| Claim::new(need, now, Stage::Waiting { is_new: false }));
            return;
        };
        match claim.stage {
            Stage::Waiting { .. } => outcome.longest_wait = outcome.longest_wait.max(now - claim.since),
            Stage::Leaving => {
                (self.leaves, outcome.swapped) =
                    (self.leaves - 1, outcome.swapped + u64::from(self.works > 0));
                self.claim.take_if(|_| self.leaves == 0);
            }
            _ if self.works == 0 => {}
            _ => {
                let (charge, grown) =
                    (claim.need.get(Resource::Memory), self.will_hold.min(self.holds + GROWTH));
                if grown > charge {
                    outcome.longest_stop = outcome.longest_stop.max(now - *claim.stopped.get_or_insert(now));
                } else {
                    (self.holds, self.works, claim.stopped) = (self.holds.max(grown), self.works - 1, None);
                    (outcome.worked, self.has_worked) = (outcome.worked + 1, true);
                }
                let wanted =
                    if self.holds + MARGIN / 2 > charge { (self.holds + MARGIN).min(RAM) } else { 0 };
                (claim.used, claim.growth) = (self.holds, memory(wanted.saturating_sub(charge)));
                claim.stage = if self.works > 0 { Stage::Working } else { Stage::Idle(now) };
                if self.works == 0 {
                    (self.steps, self.thinks) = (self.steps + 1, log_normal(random, 5.7, 22.2));
                }
            }
        }
    }
}

fn simulate(budget: u64) -> Outcome {
    let (mut random, mut outcome, start) = (fastrand::Rng::with_seed(1), Outcome::default(), Instant::now());
    let mut agents =
        Vec::from_iter((0..AGENTS).map(|_| Agent { thinks: random.u64(1..50), ..Agent::default() }));
    for now in (0..).map(|tick| start + TICK * tick).take_while(|now| *now < start + RUN) {
        for (index, agent) in agents.iter_mut().enumerate() {
            agent.live(index < HOSTILE, now, &mut random, &mut outcome);
        }
        let mut entries = Vec::from_iter(
            agents.iter().enumerate().filter_map(|(index, agent)| Some((index, agent.claim?))),
        );
        entries.sort_by_cached_key(|(_, claim)| {
            matches!(claim.stage, Stage::Waiting { .. }).then_some(claim.since)
        });
        let (owners, claims): (Vec<_>, Vec<_>) = entries.into_iter().unzip();
        for (index, decision) in decide(memory(budget), &claims, now, EVICT_AFTER) {
            let Agent { claim: Some(claim), holds, leaves, .. } = &mut agents[owners[index]] else {
                unreachable!()
            };
            match decision {
                Decision::Grant => (claim.stage, claim.since, claim.used) = (Stage::Working, now, *holds),
                Decision::Grow => {
                    (claim.need, claim.growth, claim.stopped) = (claim.need + claim.growth, memory(0), None)
                }
                Decision::Withhold(_) => {}
                Decision::Evict => (claim.stage, *leaves) = (Stage::Leaving, holds.div_ceil(WRITTEN)),
                Decision::Refuse(resource) => panic!("refused for {resource:?}"),
            }
        }
        let held = agents
            .iter()
            .filter_map(|agent| agent.claim)
            .filter(|claim| !matches!(claim.stage, Stage::Waiting { .. }));
        assert!(held.map(|claim| claim.need.get(Resource::Memory)).sum::<u64>() <= budget);
    }
    let honest = &agents[HOSTILE..];
    let starved = honest.iter().filter(|agent| !agent.has_worked).count();
    let outcome = Outcome { steps: honest.iter().map(|agent| agent.steps).sum(), starved, ..outcome };
    println!("{} GiB: {outcome:?}", budget >> 30);
    outcome
}

#[test]
fn ten_thousand_agents_neither_starve_nor_thrash() {
    let unlimited = simulate(AGENTS as u64 * RAM);
    assert_eq!((unlimited.longest_wait, unlimited.swapped), (Duration::ZERO, 0));

    // A fiftieth of their RAM is enough for them to lose little.
    let roomy = simulate(400 << 30);
    assert!(roomy.steps * 100 >= unlimited.steps * 95);
    // With a quarter of that they all still get their turns, and the host spends its memory on work.
    let tight = simulate(100 << 30);
    for outcome in [roomy, tight] {
        assert_eq!(outcome.starved, 0);
        assert!(
            outcome.longest_wait < Duration::from_secs(60) && outcome.longest_stop <= Duration::from_secs(20)
        );
        assert!(outcome.swapped * 10 <= outcome.worked);
    }
}
