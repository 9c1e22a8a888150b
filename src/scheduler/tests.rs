//! The scheduler over random orders of arrival, use and departure.

use std::{num::NonZeroU16, time::Duration};

use futures_util::FutureExt;
use proptest::prelude::*;
use tokio::time::Instant;
use torpor_fuzz::{config, run};

use super::{
    decide::{Decision, TURN, decide},
    *,
};

const TICK: Duration = Duration::from_millis(10);
const EVICT_AFTER: Duration = Duration::from_millis(50);
const CAPACITY: Amounts = Amounts([10, 12, 40, 2]);

#[derive(Clone, Debug)]
enum Step {
    Vm {
        memory: u64,
        is_new: bool,
    },
    Slot,
    /// Whether the claim there is waiting or held.
    Leave(prop::sample::Index),
    Tick,
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let vm = (1..13u64, any::<bool>()).prop_map(|(memory, is_new)| Step::Vm { memory, is_new });
    let step = prop_oneof![3 => vm, 1 => Just(Step::Slot), 1 => any::<prop::sample::Index>().prop_map(Step::Leave), 3 => Just(Step::Tick)];
    prop::collection::vec(step, 0..80)
}

fn is_waiting(claim: &Claim) -> bool {
    matches!(claim.stage, Stage::Waiting { .. })
}

/// A host on which every sandbox is used at every tick, so that none is ever idle for long.
struct Model {
    claims: Vec<Claim>,
    now: Instant,
}

impl Model {
    fn take(&mut self, step: Step) {
        let mut arrive =
            |need, is_new| self.claims.push(Claim::new(need, self.now, Stage::Waiting { is_new }));
        match step {
            // One that could never fit is refused before it queues.
            Step::Vm { memory: 11.., .. } => {}
            Step::Vm { memory, is_new } => arrive(Demand::to_boot(Size(memory)).amounts, is_new),
            Step::Slot => arrive(Amounts::of(Resource::Slots, 1), false),
            Step::Leave(at) if !self.claims.is_empty() => _ = self.claims.remove(at.index(self.claims.len())),
            Step::Leave(_) => {}
            Step::Tick => {
                self.now += TICK;
                self.claims.retain(|claim| {
                    is_waiting(claim) || claim.stage != Stage::Leaving && claim.need.get(Resource::Slots) == 0
                });
                self.claims
                    .iter_mut()
                    .filter(|claim| !is_waiting(claim))
                    .for_each(|claim| claim.stage = Stage::Idle(self.now));
            }
        }
        for (index, decision) in decide(CAPACITY, &self.claims, self.now, EVICT_AFTER) {
            let claim = &mut self.claims[index];
            assert_eq!(decision == Decision::Evict, matches!(claim.stage, Stage::Idle(_)));
            match decision {
                Decision::Grant => (claim.stage, claim.since) = (Stage::Held, self.now),
                Decision::Refuse(_) => claim.need = Amounts::default(),
                Decision::Grow | Decision::Withhold(_) => panic!("nothing grows here"),
                Decision::Evict => {
                    assert!(self.now >= claim.since + EVICT_AFTER * TURN, "a busy sandbox lost its turn");
                    claim.stage = Stage::Leaving;
                }
            }
        }
        self.claims.retain(|claim| claim.need != Amounts::default());
        let held = self.claims.iter().filter(|claim| !is_waiting(claim));
        assert_eq!(
            held.fold(Amounts::default(), |sum, claim| sum + claim.need) - CAPACITY,
            Amounts::default(),
            "over budget"
        );
        // No claim is held ahead of one for the same resource that came earlier.
        let first =
            self.claims.iter().position(|claim| is_waiting(claim) && claim.need.get(Resource::Memory) > 0);
        let mut later = first.into_iter().flat_map(|first| &self.claims[first..]);
        assert!(later.all(|claim| is_waiting(claim) || claim.need.get(Resource::Memory) == 0), "overtaken");
    }
}

/// Gives the decisions about claims of this much memory, which are a minute old, in a budget of 100.
fn decisions(claims: &[(Stage, u64, u64, bool)]) -> Vec<(usize, Decision)> {
    let (since, memory) = (Instant::now(), |bytes| Amounts::of(Resource::Memory, bytes));
    let claim = |(stage, need, growth, is_stopped): &(Stage, u64, u64, bool)| Claim {
        growth: memory(*growth),
        stopped: is_stopped.then_some(since),
        ..Claim::new(memory(*need), since, *stage)
    };
    decide(
        memory(100),
        &Vec::from_iter(claims.iter().map(claim)),
        since + Duration::from_secs(60),
        EVICT_AFTER,
    )
}

#[test]
fn a_waiter_that_cannot_fit_beside_a_pinned_sandbox_holds_up_no_other() {
    let waiting = Stage::Waiting { is_new: false };
    let claims = [
        (Stage::InUse, 60, 0, false),
        (Stage::Working, 10, 0, false),
        (waiting, 50, 0, false),
        (waiting, 10, 0, false),
    ];
    assert_eq!(decisions(&claims), [(3, Decision::Grant)]);
}

#[test]
fn a_guest_that_is_stopped_comes_first_and_one_that_is_leaving_may_not_grow() {
    let withheld = Decision::Withhold(Resource::Memory);
    let claims = [(Stage::InUse, 50, 5, false), (Stage::InUse, 50, 5, true)];
    assert_eq!(decisions(&claims), [(1, withheld), (0, withheld), (0, Decision::Evict)]);
    assert_eq!(decisions(&[(Stage::Leaving, 10, 5, false)]), [(0, withheld)]);
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn nothing_is_over_budget_and_each_waiter_is_served_within_a_turn_of_the_one_before(steps in steps()) {
        let mut model = Model { claims: Vec::new(), now: Instant::now() };
        steps.into_iter().for_each(|step| model.take(step));
        let waiting = |model: &Model| model.claims.iter().filter(|claim| is_waiting(claim)).count();
        while let before @ 1.. = waiting(&model) {
            let deadline = model.now + EVICT_AFTER * TURN + TICK;
            while waiting(&model) == before {
                prop_assert!(model.now < deadline, "starved: {:?}", model.claims);
                model.take(Step::Tick);
            }
        }
    }

    #[test]
    fn everything_is_returned_however_claims_end(steps in steps()) {
        run(async {
            let settings = Settings { io_slots: NonZeroU16::MIN, disk_reserve: Size(0), memory_budget: Some(Size(10)), ..Settings::default() };
            let scheduler = Scheduler::start(settings, None, std::env::temp_dir(), CancellationToken::new()).unwrap();
            let (mut waiting, mut granted) = (Vec::new(), Vec::new());
            for step in steps {
                match step {
                    Step::Vm { memory, is_new } => {
                        let (demand, activity) = (Demand::to_boot(Size(memory)), Some(scheduler.activity(None)));
                        let asker = if is_new { Asker::Creator } else { Asker::Client };
                        waiting.push(scheduler.admit(Request { demand, arrival: Instant::now(), asker, activity }).boxed());
                    }
                    Step::Slot => waiting.push(scheduler.slot().map(Ok).boxed()),
                    Step::Leave(at) if !waiting.is_empty() => drop(waiting.remove(at.index(waiting.len()))),
                    _ => drop(granted.pop()),
                }
                waiting.retain_mut(|claim| claim.now_or_never().map(|outcome| granted.extend(outcome)).is_none());
                assert!(scheduler.usage().charged_bytes <= 10);
            }
            drop((waiting, granted));
            let ledger = lock(&scheduler.ledger);
            assert!(ledger.accounts.is_empty() && ledger.waiting.is_empty());
        });
    }
}
