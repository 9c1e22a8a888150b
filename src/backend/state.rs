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
    use super::{Request::*, Verdict::*, *};

    #[test]
    fn each_state_gives_each_request_its_verdict() {
        let deny = |why: &str| Deny(why.into());
        let absent = || deny("it does not exist");
        for (state, verdicts) in [
            (State::Creating, [absent(), Proceed, absent(), absent()]),
            (State::Running, [Proceed, Repeat, Proceed, Proceed]),
            (State::Paused, [Repeat, Proceed, Proceed, Proceed]),
            (State::Unconfirmed, [Confirm, Confirm, Confirm, Proceed]),
            (State::Failed("died".into()), [deny("died"), deny("died"), deny("died"), Proceed]),
            (State::Remains("left".into()), ["left"; 4].map(deny)),
            (State::Gone, [absent(), absent(), absent(), absent()]),
        ] {
            assert_eq!(
                [Pause, Resume, Snapshot, Rollback].map(|request| state.judge(request)),
                verdicts,
                "{state:?}"
            );
        }
    }
}
