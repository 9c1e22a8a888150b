//! Where a sandbox stands, and what a request means there. The module `sandbox` has the diagram.

/// Its machine has the one true copy, and its owner publishes that after each operation.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum State {
    #[default]
    Creating,
    /// It has a VMM that has not answered since a restart of the daemon, or since a freeze.
    Unconfirmed,
    Running,
    Pausing,
    Paused,
    Resuming,
    Failed(String),
    /// It has been killed, and something of it remains. Only another kill is of any use.
    Remains(String),
    Gone,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    Pause,
    /// To run, whether for the first time or not.
    Resume,
    Snapshot,
    /// Or a reboot.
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

impl State {
    pub fn judge(&self, request: Request) -> Verdict {
        match (self, request) {
            (Self::Creating, Request::Resume) => Verdict::Proceed,
            (Self::Creating | Self::Gone, _) => Verdict::Deny("it does not exist".into()),
            (Self::Remains(reason), _) => Verdict::Deny(reason.clone()),
            (_, Request::Rollback) => Verdict::Proceed,
            (Self::Failed(reason), _) => Verdict::Deny(reason.clone()),
            (Self::Unconfirmed | Self::Pausing | Self::Resuming, _) => Verdict::Confirm,
            (Self::Paused, Request::Pause) | (Self::Running, Request::Resume) => Verdict::Repeat,
            (Self::Paused | Self::Running, _) => Verdict::Proceed,
        }
    }

    /// Whether it must be admitted before it runs.
    pub fn needs_room(&self) -> bool {
        matches!(self, Self::Creating | Self::Paused | Self::Failed(_))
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
        fn in_any_order_a_machine_is_asked_only_what_its_state_allows(
            steps in prop::collection::vec(
                prop::option::weighted(0.9, select(vec![Request::Pause, Request::Resume, Request::Snapshot, Request::Rollback])),
                0..40,
            ),
        ) {
            let mut state = State::Running;
            for step in steps {
                let Some(request) = step else {
                    state = State::Failed("died".into());
                    continue;
                };
                let failed = matches!(state, State::Failed(_));
                match (state.judge(request), request) {
                    (Verdict::Proceed, Request::Pause) => prop_assert_eq!(std::mem::replace(&mut state, State::Paused), State::Running),
                    (Verdict::Proceed, Request::Resume) => prop_assert_eq!(std::mem::replace(&mut state, State::Running), State::Paused),
                    (Verdict::Proceed, Request::Snapshot) => prop_assert!(!failed),
                    (Verdict::Proceed, Request::Rollback) => state = State::Paused,
                    (Verdict::Repeat, _) => {}
                    (verdict, _) => prop_assert!(failed && verdict == Verdict::Deny("died".into())),
                }
                if !failed && matches!(request, Request::Pause | Request::Resume) {
                    prop_assert_eq!(state.judge(request), Verdict::Repeat);
                }
            }
        }
    }
}
