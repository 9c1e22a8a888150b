//! `torpor replay`: recorded agent trajectories, run against the daemon as the bench would run them.
//!
//! [`fleet`] drives the sandboxes and writes the [`series`], while [`gauges`] watches them. The
//! [`summary`] and the [`page`] are made from what the two have measured.

mod action;
mod capacity;
mod deal;
mod fleet;
mod gauges;
mod json;
mod options;
mod page;
mod series;
mod summary;
mod trajectory;

use std::{collections::BTreeSet, path::PathBuf, process::ExitCode};

use anyhow::{Context, bail, ensure};
use fs_err as fs;
use tokio::signal::unix::{Signal, SignalKind, signal};
use torpor_protocol::Ability;
use torpor_system::output;

pub use self::options::{Mode, Replay, Sessions};
use self::{
    capacity::{Capacity, Room},
    deal::Deal,
    fleet::Fleet,
    series::Series,
    summary::Summary,
    trajectory::Trajectory,
};
use crate::{
    api::{
        Client,
        wire::{self, Health},
    },
    sandbox::StoreUsage,
    template::check_name,
};

const SERIES: &str = "replay_lifecycle_series.jsonl";
const SUMMARY: &str = "summary.json";
const PAGE: &str = "report.html";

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
        let mut pool = trajectory::load(&self)?;
        let health = self.check_daemon(&client).await?;
        let guest_bytes = self.check_templates(&client, &mut pool).await?;
        let deal = Deal::new(&self, &pool)?;
        let room = Room {
            memory_budget_bytes: health.memory.budget_bytes,
            free_disk_bytes: client.get::<StoreUsage>("/v1/usage").await?.free_bytes,
            cores: std::thread::available_parallelism()?.get(),
        };
        let mut signals = Signals::catch()?;
        let out = self.make_out()?;
        // Each command in flight holds a connection.
        torpor_system::allow_many_files()?;

        let fleet = Fleet::new(&self, &client, deal, Series::create(&out.join(SERIES))?)?;
        let mut readings = Vec::from_iter(gauges::read(&fleet).await);
        let (outcome, stopped_by) = tokio::select! {
            outcome = fleet.replay() => (outcome, None),
            never = gauges::watch(&fleet, &mut readings) => match never {},
            status = signals.next() => (Ok(()), Some(status)),
        };
        fleet.progress.finish_and_clear();
        readings.extend(gauges::read(&fleet).await);
        let capacity = Capacity::of(room, guest_bytes, &fleet.series.measured(), &readings);
        let summary = Summary::new(&fleet, &pool, health, capacity, outcome.is_ok() && stopped_by.is_none());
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
        if self.slots.is_some() && !self.mode.pauses() {
            output::note("--slots has no effect in a mode that never pauses");
        }
        Ok(health)
    }

    /// Names every one that cannot be used, and otherwise gives the RAM of the largest.
    async fn check_templates(&self, client: &Client, pool: &mut [Trajectory]) -> anyhow::Result<u64> {
        let (mut largest, mut faults) = (0, Vec::new());
        for name in BTreeSet::from_iter(pool.iter().map(|trajectory| trajectory.template.clone())) {
            let found = async {
                check_name(&name)?;
                let template: wire::Template = client.get(&format!("/v1/templates/{name}")).await?;
                ensure!(template.guest_agent, "the template {name} has no guest agent to run commands");
                let too_old = template.rebuild_brings.iter().any(|it| it == Ability::Processes.description());
                let mut wanting =
                    pool.iter_mut().filter(|it| it.template == name && it.in_session).peekable();
                if too_old && wanting.peek().is_some() {
                    let cause = format!("the template {name} is too old for sessions");
                    ensure!(self.sessions == Sessions::Auto, "{cause}; rebuild it");
                    output::note(format_args!("{cause}, so each of its steps starts afresh"));
                    wanting.for_each(|trajectory| trajectory.in_session = false);
                }
                Ok(template.memory_bytes)
            };
            match found.await {
                Ok(memory) => largest = largest.max(memory),
                Err(error) => faults.push(format!("{error:#}")),
            }
        }
        ensure!(faults.is_empty(), faults.join("\n"));
        Ok(largest)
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

#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "each was a count of bytes")]
fn whole(bytes: f64) -> u64 {
    bytes as u64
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
