//! The options of `torpor replay`.

use std::{path::PathBuf, time::Duration};

use clap::ValueEnum;
use serde::Serialize;

use crate::api::wire;

#[derive(clap::Args)]
#[command(after_help = "The exit status is 1 if torpor failed a step, and 130 after Ctrl-C. A recorded \
    command's own exit code is only counted.")]
pub struct Replay {
    /// A directory of .json and .traj files, or single files
    #[arg(value_name = "DIR", required = true)]
    pub paths: Vec<PathBuf>,
    /// When sandboxes are created, paused and killed
    #[arg(short, long, value_enum, default_value = "lifecycle")]
    pub mode: Mode,
    /// How many sandboxes replay side by side [default: one for each trajectory]
    #[arg(short = 'n', long, value_name = "COUNT", value_parser = clap::value_parser!(u16).range(1..))]
    pub fleet: Option<u16>,
    /// How many sandboxes may run at once, in the modes that pause [default: all]
    #[arg(short, long, value_name = "COUNT", value_parser = clap::value_parser!(u16).range(1..))]
    pub slots: Option<u16>,
    /// What each recorded delay is multiplied by; 0 leaves them out
    #[arg(short, long, value_name = "FACTOR", default_value = "1", value_parser = factor)]
    #[arg(allow_negative_numbers = true)]
    pub delay_scale: f64,
    /// How many trajectories each sandbox replays [default: enough to replay them all]
    #[arg(short, long, value_name = "COUNT", value_parser = clap::value_parser!(u16).range(1..))]
    pub rounds: Option<u16>,
    /// The sandboxes' template
    #[arg(short, long, value_name = "NAME", default_value = "default")]
    pub template: String,
    /// A JSON object that gives each file's template, by its path from DIR; other files are left out
    #[arg(long, value_name = "FILE", conflicts_with = "template")]
    pub manifest: Option<PathBuf>,
    /// Whether a trajectory's steps share one shell
    #[arg(long, value_enum, value_name = "WHEN", default_value = "auto")]
    pub sessions: Sessions,
    /// The think time before a step that was recorded with none
    #[arg(long, value_name = "TIME", default_value = "0", value_parser = time)]
    pub think: Duration,
    /// The directory that commands run in [default: the recorded shell's, or the template's]
    #[arg(short, long, value_name = "DIR")]
    pub workdir: Option<String>,
    /// Kill a command after this long; 0 is never
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = time)]
    pub timeout: Duration,
    /// Where to write the series, the summary and the page [default: replay-DATE-TIME]
    #[arg(short, long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Allow the simulated VMM (--vmm sim), where the recorded commands run on this host
    #[arg(long)]
    pub allow_stand_in: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    /// Create the fleet, then only run commands
    #[value(name = "exec_only", alias = "exec-only")]
    ExecOnly,
    /// Create the fleet, and keep each sandbox paused between its commands
    Lifecycle,
    /// Create a sandbox for each trajectory, and never pause it
    #[value(name = "exec_ephemeral", alias = "exec-ephemeral")]
    ExecEphemeral,
    /// Create a sandbox for each trajectory, pause it after each command, and hold one slot throughout
    Trajectory,
}

/// Which trajectories' steps share a shell.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Sessions {
    /// Share a shell if the recording notes its shell's state, as SWE-agent's recordings do
    Auto,
    /// Share a shell, whatever the recording says
    Always,
    /// Start each step in a new shell, as the bench does
    Never,
}

fn factor(text: &str) -> Result<f64, &'static str> {
    let factor = text.parse().ok().filter(|factor: &f64| factor.is_finite() && *factor >= 0.0);
    factor.ok_or("expected a number that is 0 or more, such as 0.1")
}

fn time(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().or(humantime::parse_duration(text).ok().map(|time| time.as_secs_f64()));
    let time = seconds.and_then(|seconds| wire::seconds("", seconds).ok());
    time.ok_or("expected seconds, or a time such as 90s or 5m, of up to a year")
}
