//! The words that options take for the lower layers' enums.

use clap::{ValueEnum, builder::PossibleValue};

use crate::{
    backend::Backend,
    config::IdleAction,
    net::Network,
    observe::top::Sort,
    replay::{Mode, Sessions},
    sandbox::StateName,
    vmm::{Dialect, SnapshotType},
};

/// Each variant has a word, then any aliases, then perhaps its help.
macro_rules! values {
    ($kind:ty { $($variant:ident => $word:literal $(| $alias:literal)* $(: $help:literal)?),+ $(,)? }) => {
        impl ValueEnum for $kind {
            fn value_variants<'a>() -> &'a [Self] {
                &[$(Self::$variant),+]
            }

            fn to_possible_value(&self) -> Option<PossibleValue> {
                let values = [$((Self::$variant, PossibleValue::new($word)$(.alias($alias))*$(.help($help))?)),+];
                values.into_iter().find(|(variant, _)| variant == self).map(|(_, value)| value)
            }
        }
    };
}

values!(Backend { Microvm => "microvm", Cape => "cape": "A request to a CAPE GPU pool" });
values!(Dialect { CloudHypervisor => "cloud-hypervisor", CubeHypervisor => "cube-hypervisor" });
values!(IdleAction { Pause => "pause", Kill => "kill" });
values!(Mode {
    ExecOnly => "exec_only" | "exec-only": "Create the fleet, then only run commands",
    Lifecycle => "lifecycle": "Create the fleet, and keep each sandbox paused between its commands",
    ExecEphemeral => "exec_ephemeral" | "exec-ephemeral": "Create a sandbox for each trajectory, and never pause it",
    Trajectory => "trajectory":
        "Create a sandbox for each trajectory, pause it after each command, and hold one slot throughout",
});
values!(Sessions {
    Auto => "auto": "If the recording notes its shell's state, as SWE-agent's do",
    Always => "always": "Whatever the recording says",
    Never => "never": "Each step starts afresh, as in the bench",
});
values!(Network {
    None => "none": "Loopback only",
    Outbound => "outbound": "Public IPv4 addresses, DNS, and whatever the daemon's `network.allow` lists",
});
values!(SnapshotType {
    Full => "full": "All of memory",
    Incremental => "incremental": "The pages changed since the restore, over a copy of the memory that was restored",
    SoftDirty => "soft-dirty": "The pages changed since the last soft-dirty snapshot, over a copy of --base",
});
values!(Sort {
    Pid => "pid", Id => "id", State => "state", Cpu => "cpu", Rss => "rss", Pss => "pss", Private => "private",
    Faults => "faults", Io => "io", Time => "time",
});
values!(StateName {
    Creating => "creating", Running => "running", Pausing => "pausing", Paused => "paused", Resuming => "resuming",
    Failed => "failed",
});
