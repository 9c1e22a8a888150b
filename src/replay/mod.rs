//! `torpor replay`: recorded agent trajectories, run against the daemon as the bench would run them.
//!
//! [`fleet`] drives the sandboxes and writes the [`series`], while [`gauges`] watches them. The
//! [`summary`] and the [`page`] are made from what the two have measured.

mod fleet;
mod gauges;
mod page;
mod series;
mod summary;
mod trajectory;

use std::{path::PathBuf, process::ExitCode, time::Duration};

use anyhow::{Context, bail, ensure};
use fs_err as fs;
use serde::Serialize;
use tokio::signal::unix::{Signal, SignalKind, signal};

use self::{fleet::Fleet, series::Series, summary::Summary};
use crate::{
    api::{
        Client,
        wire::{self, Health},
    },
    host::output,
    template::check_name,
};

const SERIES: &str = "replay_lifecycle_series.jsonl";
const SUMMARY: &str = "summary.json";
const PAGE: &str = "report.html";

#[derive(clap::Args)]
#[command(after_help = "The exit status is 1 if torpor failed a step, and 130 after Ctrl-C. A recorded \
    command's own exit code is only counted.")]
pub struct Replay {
    /// A directory of .json and .traj files, or single files
    #[arg(value_name = "DIR", required = true)]
    paths: Vec<PathBuf>,
    /// When sandboxes are created, paused and killed
    #[arg(short, long, value_enum, default_value = "lifecycle")]
    mode: Mode,
    /// How many sandboxes replay side by side [default: one for each trajectory]
    #[arg(short = 'n', long, value_name = "COUNT", value_parser = clap::value_parser!(u16).range(1..))]
    fleet: Option<u16>,
    /// How many of them may run at once, in the modes that pause [default: all]
    #[arg(short, long, value_name = "COUNT", value_parser = clap::value_parser!(u16).range(1..))]
    slots: Option<u16>,
    /// What each recorded delay is multiplied by; 0 leaves them out
    #[arg(short, long, value_name = "FACTOR", default_value = "1", value_parser = factor)]
    #[arg(allow_negative_numbers = true)]
    delay_scale: f64,
    /// How many trajectories each sandbox replays [default: enough to replay them all]
    #[arg(short, long, value_name = "COUNT", value_parser = clap::value_parser!(u16).range(1..))]
    rounds: Option<u16>,
    /// The sandboxes' template
    #[arg(short, long, value_name = "NAME", default_value = "default")]
    template: String,
    /// The directory that commands run in [default: the template's]
    #[arg(short, long, value_name = "DIR")]
    workdir: Option<String>,
    /// Kill a command after this long; 0 is never
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = time)]
    timeout: Duration,
    /// Where to write the series, the summary and the page [default: replay-DATE-TIME]
    #[arg(short, long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Go ahead on the stand-in VMM, where the recorded commands run on this host
    #[arg(long)]
    allow_stand_in: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
enum Mode {
    /// Create the fleet, then only run commands
    #[value(alias = "exec-only")]
    ExecOnly,
    /// Create the fleet, and keep each sandbox paused between its commands
    Lifecycle,
    /// Create a sandbox for each trajectory, and never pause it
    #[value(alias = "exec-ephemeral")]
    ExecEphemeral,
    /// Create a sandbox for each trajectory, pause it after each command, and hold one slot throughout
    Trajectory,
}

impl Mode {
    fn pauses(self) -> bool {
        matches!(self, Self::Lifecycle | Self::Trajectory)
    }

    fn is_ephemeral(self) -> bool {
        matches!(self, Self::ExecEphemeral | Self::Trajectory)
    }
}

impl Replay {
    pub async fn run(self, client: Client, json: bool) -> anyhow::Result<ExitCode> {
        let pool = trajectory::load(&self.paths, self.delay_scale)?;
        let health = self.check_daemon(&client).await?;
        let mut signals = Signals::catch()?;
        let out = self.make_out()?;
        // Each command in flight holds a connection.
        crate::host::allow_many_files()?;

        let fleet = Fleet::new(&self, &client, &pool, Series::create(&out.join(SERIES))?)?;
        let mut readings = Vec::new();
        let (outcome, stopped_by) = tokio::select! {
            outcome = fleet.replay() => (outcome, None),
            never = gauges::watch(&fleet, &mut readings) => match never {},
            status = signals.next() => (Ok(()), Some(status)),
        };
        fleet.progress.finish_and_clear();
        readings.extend(gauges::read(&fleet).await);
        let summary = Summary::new(&fleet, health, outcome.is_ok() && stopped_by.is_none());
        let cleaned = tokio::select! {
            cleaned = fleet.clean_up() => cleaned,
            _ = signals.next() => Err(anyhow::anyhow!("interrupted")),
        };
        if let Err(error) = &cleaned {
            let remedy = format!("torpor kill --label {}={}", fleet::LABEL, fleet.id);
            output::note(format_args!("sandboxes may be left: {error:#}\nremove them with `{remedy}`"));
        }

        fs::write(out.join(SUMMARY), serde_json::to_string_pretty(&summary)? + "\n")?;
        fs::write(out.join(PAGE), page::render(&summary, &fleet.series.measured(), &readings)?)?;
        outcome?;
        if json {
            output::json(&summary)?
        } else {
            summary.print()?
        }
        output::note(format_args!("wrote {SERIES}, {SUMMARY} and {PAGE} in {}", out.display()));
        Ok(stopped_by.unwrap_or(u8::from(summary.counts.failures > 0 || cleaned.is_err())).into())
    }

    async fn check_daemon(&self, client: &Client) -> anyhow::Result<Health> {
        let health: Health = client.get("/v1/health").await?;
        ensure!(
            self.allow_stand_in || !health.stand_in,
            "the daemon uses the stand-in VMM, so the recorded commands would run on this host with no \
             isolation; if you trust them, add --allow-stand-in"
        );
        health.warning.iter().for_each(output::note);
        check_name(&self.template)?;
        let template: wire::Template = client.get(&format!("/v1/templates/{}", self.template)).await?;
        ensure!(template.guest_agent, "the template {} has no guest agent to run commands", template.name);
        if self.slots.is_some() && !self.mode.pauses() {
            output::note("--slots has no effect in a mode that never pauses");
        }
        Ok(health)
    }

    fn make_out(&self) -> anyhow::Result<PathBuf> {
        let stamp = jiff::ZonedDateTime::now().strftime("replay-%Y%m%d-%H%M%S").to_string();
        let unused = |count| Some(PathBuf::from(format!("{stamp}-{count}"))).filter(|dir| !dir.exists());
        let out = match &self.out {
            Some(out) => out.clone(),
            None if !fs::exists(&stamp)? => stamp.into(),
            None => (2..u16::MAX).find_map(unused).context("name a directory with --out")?,
        };
        if let Some(taken) = [SERIES, SUMMARY, PAGE].iter().map(|name| out.join(name)).find(|at| at.exists())
        {
            bail!("{} exists already; name another directory with --out", taken.display());
        }
        fs::create_dir_all(&out)?;
        Ok(out)
    }
}

struct Signals {
    interrupt: Signal,
    terminate: Signal,
}

impl Signals {
    fn catch() -> std::io::Result<Self> {
        Ok(Self { interrupt: signal(SignalKind::interrupt())?, terminate: signal(SignalKind::terminate())? })
    }

    /// Gives the exit status that a shell reports for the signal.
    async fn next(&mut self) -> u8 {
        tokio::select! {
            _ = self.interrupt.recv() => 130,
            _ = self.terminate.recv() => 143,
        }
    }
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
