//! The commands that look at the host itself, and need no daemon.

mod record;
mod vmm;

use std::{path::PathBuf, process::ExitCode, sync::Arc, time::Duration};

use anyhow::Context as _;
use futures_util::FutureExt;
use torpor_system::{
    LONGEST_WAIT,
    output::{self, or_none},
    size::Size,
};

use super::Context;
use crate::{
    api::Client,
    observe::{
        Tally,
        top::{Reasons, Sort, Top},
    },
    sandbox::SandboxInfo,
};

const DAEMON_WAIT: Duration = Duration::from_millis(500);

#[derive(clap::Subcommand)]
pub enum Observe {
    /// Watch every VMM on this host
    Top {
        /// The time between samples
        #[arg(short, long, value_name = "TIME", default_value = "1s", value_parser = period)]
        interval: Duration,
        /// The column to sort by
        #[arg(short, long, value_enum, default_value = "cpu")]
        sort: Sort,
    },
    /// List, pause, save and restore VMMs, whoever started them
    #[command(subcommand)]
    Vmm(vmm::Vmm),
    /// Measure files, allowing for holes, hard links and reflinks
    Du(Du),
    /// Write the host's and every VMM's figures to CSV files, as agent-benchmark's monitor does
    Record(record::Recording),
}

#[derive(clap::Args)]
pub struct Du {
    /// A file or a directory. No symlink is followed
    path: PathBuf,
    /// Do not look for reflinks, and leave exclusive and shared bytes unknown
    #[arg(long)]
    no_extents: bool,
}

/// `top` works without a daemon too, and then gives no reasons.
async fn reasons(client: Client) -> Reasons {
    let listed = tokio::time::timeout(DAEMON_WAIT, client.get::<Vec<SandboxInfo>>("/v1/sandboxes")).await;
    let reason = |view: SandboxInfo| Some((view.vmm_pid, view.why?.describe(view.busy_process.as_deref())));
    listed.into_iter().flatten().flatten().filter_map(reason).collect()
}

impl Observe {
    pub async fn run(self, context: &Context) -> anyhow::Result<ExitCode> {
        // Files are held open for each VMM, and for each level of a tree.
        torpor_system::allow_many_files()?;
        match self {
            Self::Du(du) => return du.run(context.json),
            Self::Top { interval, sort } => {
                let client = context.client.clone();
                let reasons = Arc::new(move || reasons(client.clone()).boxed());
                Top { interval, sort, reasons }.run(context.json).await?;
            }
            Self::Vmm(vmm) => vmm.run(context.json).await?,
            Self::Record(record) => record.run().await?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

impl Du {
    fn run(self, json: bool) -> anyhow::Result<ExitCode> {
        let mut tally = if self.no_extents { Tally::without_extents() } else { Tally::default() };
        tally.add(&self.path).with_context(|| format!("cannot measure {}", self.path.display()))?;
        let usage = tally.usage();
        if json {
            output::json(&usage)?;
        } else {
            let sizes = [
                Some(usage.apparent_bytes),
                Some(usage.allocated_bytes),
                usage.exclusive_bytes,
                usage.shared_bytes,
            ];
            let [apparent, allocated, exclusive, shared] = sizes.map(|bytes| or_none(bytes.map(Size)));
            output::table(
                ["APPARENT", "ALLOCATED", "EXCLUSIVE", "SHARED", "FILES", "PATH"],
                [[
                    apparent,
                    allocated,
                    exclusive,
                    shared,
                    usage.files.to_string(),
                    self.path.display().to_string(),
                ]],
            )?;
            usage.reason.iter().filter(|_| !self.no_extents).for_each(output::note);
        }
        if self.path.symlink_metadata().is_ok_and(|found| found.is_symlink()) {
            output::note(
                "that is a symlink, which is not followed; end a directory's name with / to measure it",
            );
        }
        tally.skipped.iter().for_each(output::note);
        Ok(if tally.skipped.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}

/// Parses the time between samples, or a recording's length.
fn period(text: &str) -> Result<Duration, String> {
    let period = Duration::try_from_secs_f64(super::seconds(text)?).ok();
    let allowed = Duration::from_millis(10)..=LONGEST_WAIT;
    period.filter(|period| allowed.contains(period)).ok_or_else(|| "expected from 10ms to a year".into())
}
