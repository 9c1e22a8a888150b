//! What a request means in each phase.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::backend::Phase;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Creating,
    /// The guest has answered since its restore.
    Running,
    Pausing,
    /// The snapshot is durable, and the VMM is gone.
    Paused,
    Resuming,
    Failed,
}

impl State {
    pub const ALL: [Self; 6] =
        [Self::Creating, Self::Running, Self::Pausing, Self::Paused, Self::Resuming, Self::Failed];
}

impl From<&Phase> for State {
    fn from(phase: &Phase) -> Self {
        match phase {
            Phase::New => Self::Creating,
            Phase::Unconfirmed => Self::Resuming,
            Phase::Running => Self::Running,
            Phase::Paused => Self::Paused,
            Phase::Failed(_) => Self::Failed,
        }
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    Pause,
    Resume,
    Snapshot,
    Rollback,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    Proceed,
    /// The sandbox is where the request would put it.
    Repeat,
    /// Its state must be found out first.
    Confirm,
    Deny(String),
}

pub fn judge(phase: &Phase, request: Request) -> Verdict {
    match (phase, request) {
        (Phase::New, _) => Verdict::Deny("it was never created".into()),
        (_, Request::Rollback) => Verdict::Proceed,
        (Phase::Failed(reason), _) => Verdict::Deny(reason.clone()),
        (Phase::Unconfirmed, _) => Verdict::Confirm,
        (Phase::Paused, Request::Pause) | (Phase::Running, Request::Resume) => Verdict::Repeat,
        (Phase::Paused | Phase::Running, _) => Verdict::Proceed,
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::select, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        /// `None` stands for the VMM dying.
        #[test]
        fn in_any_order_a_machine_is_asked_only_what_its_phase_allows(
            steps in prop::collection::vec(
                prop::option::weighted(0.9, select(vec![Request::Pause, Request::Resume, Request::Snapshot, Request::Rollback])),
                0..40,
            ),
        ) {
            let mut phase = Phase::Running;
            for step in steps {
                let Some(request) = step else {
                    phase = Phase::Failed("died".into());
                    continue;
                };
                let failed = matches!(phase, Phase::Failed(_));
                match (judge(&phase, request), request) {
                    (Verdict::Proceed, Request::Pause) => prop_assert_eq!(std::mem::replace(&mut phase, Phase::Paused), Phase::Running),
                    (Verdict::Proceed, Request::Resume) => prop_assert_eq!(std::mem::replace(&mut phase, Phase::Running), Phase::Paused),
                    (Verdict::Proceed, Request::Snapshot) => prop_assert!(!failed),
                    (Verdict::Proceed, Request::Rollback) => phase = Phase::Paused,
                    (Verdict::Repeat, _) => {}
                    (verdict, _) => prop_assert!(failed && verdict == Verdict::Deny("died".into())),
                }
                if !failed && matches!(request, Request::Pause | Request::Resume) {
                    prop_assert_eq!(judge(&phase, request), Verdict::Repeat);
                }
            }
        }
    }
}
