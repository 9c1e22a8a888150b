//! `torpor record`: when to sample.

use std::{path::PathBuf, time::Duration};

use tokio::time::{MissedTickBehavior, interval, sleep};
use torpor_system::{output, process::interruption};

use super::period;
use crate::observe::{HostProcess, Recorder};

const BENCH_LOCK: &str = "/dev/shm/bench_core_monitor.lock";
const LOCK_POLL: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Recording {
    /// The files go in DIR/raw_data
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// The time between samples. Disks and host processes are also sampled each second
    #[arg(short, long, value_name = "TIME", default_value = "2s", value_parser = period)]
    interval: Duration,
    /// Wait for this file to appear, and stop when it is gone [default FILE: /dev/shm/bench_core_monitor.lock]
    #[arg(long, alias = "stress-file", value_name = "FILE", num_args = 0..=1, default_missing_value = BENCH_LOCK)]
    lock_file: Option<PathBuf>,
    /// Stop after recording for this long
    #[arg(short = 't', long, value_name = "TIME", value_parser = period)]
    duration: Option<Duration>,
    /// Also record the processes with this name, and with TEXT in their command line; may be repeated
    /// [default: torpor's daemon]
    // The spaces make it a whole argument. Otherwise any run of /opt/server/torpor would match.
    #[arg(
        long = "host-proc",
        value_name = "COMM[:TEXT]",
        default_value = "torpor: serve ",
        hide_default_value = true
    )]
    host_processes: Vec<HostProcess>,
}

impl Recording {
    pub async fn run(self) -> anyhow::Result<()> {
        let dir = Recorder::prepare(&self.out)?;
        let mut interrupted = std::pin::pin!(interruption()?);
        if let Some(lock) = self.lock_file.as_ref().filter(|lock| !lock.exists()) {
            output::note(format_args!("waiting for {} to appear", lock.display()));
            tokio::select! {
                () = &mut interrupted => return Ok(()),
                () = async { while !lock.exists() { sleep(LOCK_POLL).await } } => {}
            }
        }

        let mut recorder = Recorder::start(&dir, self.host_processes)?;
        let parts = u32::try_from(self.interval.as_secs())?.max(1);
        let mut ticks = interval(self.interval / parts);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
        let mut over = std::pin::pin!(sleep(self.duration.unwrap_or(Duration::MAX)));
        ticks.tick().await;
        for part in (0..parts).cycle() {
            recorder.sample(part == 0)?;
            tokio::select! {
                () = &mut interrupted => break,
                () = &mut over => break,
                _ = ticks.tick() => {}
            }
            if self.lock_file.as_ref().is_some_and(|lock| !lock.exists()) {
                break;
            }
        }
        Ok(())
    }
}
