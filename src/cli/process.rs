//! `torpor process` and `torpor session`.

use std::process::ExitCode;

use anyhow::Context as _;
use futures_util::TryStreamExt;
use hyper::Method;
use tokio_util::io::ReaderStream;
use torpor_protocol::{DATA_BYTES, ProcessInfo, SessionInfo};
use torpor_system::output::{self, or_none};

use super::{
    Context,
    attach::{Remote, finish},
    seconds,
    select::resolve,
};
use crate::api::wire::{SignalRequest, WaitRequest, check_session};

/// Of a terminal's output, to give an attach its prompt and some of its screen.
const REPLAYED: u64 = 4 << 10;

#[derive(clap::Subcommand)]
pub enum Process {
    /// List a sandbox's processes
    #[command(alias = "list")]
    Ls { id: String },
    /// Print a process's output
    Logs {
        /// Keep printing new output until the process exits
        #[arg(short, long)]
        follow: bool,
        /// Start after this many bytes
        #[arg(long, value_name = "BYTES", default_value_t = 0)]
        offset: u64,
        #[command(flatten)]
        named: Named,
    },
    /// Connect to a process's input and output, and exit with its status. If it has a terminal, Ctrl-] detaches
    Attach {
        #[command(flatten)]
        named: Named,
    },
    /// Send standard input to a process that was started with --interactive or --tty
    Input {
        /// Close the process's standard input afterwards
        #[arg(long)]
        close: bool,
        #[command(flatten)]
        named: Named,
    },
    /// Send a signal
    Signal {
        #[command(flatten)]
        named: Named,
        /// Such as TERM or 15
        signal: String,
    },
    /// Wait for a process to end, and exit with its status
    Wait {
        /// Give up after this long, with status 125, and leave it running
        #[arg(short, long, value_name = "TIME", value_parser = seconds)]
        timeout: Option<f64>,
        #[command(flatten)]
        named: Named,
    },
    /// Kill a process and its descendants, and discard its output
    #[command(visible_alias = "rm")]
    Kill {
        #[command(flatten)]
        named: Named,
    },
}

#[derive(clap::Args)]
pub struct Named {
    id: String,
    /// The process's id, or its pid in the sandbox
    process: String,
}

#[derive(clap::Subcommand)]
pub enum Session {
    /// List a sandbox's sessions
    #[command(alias = "list")]
    Ls { id: String },
    /// Hang up a session's shell, which ends the jobs that it has not disowned
    #[command(visible_alias = "kill")]
    Rm { id: String, name: String },
}

impl Process {
    pub async fn run(self, Context { client, json }: &Context) -> anyhow::Result<ExitCode> {
        let find = async |named: Named| {
            anyhow::Ok(Remote::new(client, &resolve(client, &named.id).await?, &named.process))
        };
        match self {
            Self::Ls { id } => {
                let all: Vec<ProcessInfo> =
                    client.get(&format!("/v1/sandboxes/{}/processes", resolve(client, &id).await?)).await?;
                if *json { output::json(&all)? } else { list(all)? }
            }
            Self::Logs { follow, offset, named } => drop(find(named).await?.follow(offset, follow).await?),
            Self::Attach { named } => {
                let remote = find(named).await?;
                let info: ProcessInfo = client.get(&remote.path).await?;
                let offset = if info.terminal { info.output_end.saturating_sub(REPLAYED) } else { 0 };
                return remote.attach(offset, info.terminal, false).await;
            }
            Self::Input { close, named } => {
                let (remote, mut input) =
                    (find(named).await?, ReaderStream::with_capacity(tokio::io::stdin(), DATA_BYTES));
                client.get::<ProcessInfo>(&remote.path).await?;
                while let Some(bytes) = input.try_next().await? {
                    remote.send(bytes, false).await?;
                }
                if close {
                    remote.send(Default::default(), true).await?;
                }
            }
            Self::Signal { named, signal } => {
                let body = serde_json::to_vec(&SignalRequest { signal })?;
                client
                    .send(Method::POST, &format!("{}/signal", find(named).await?.path), body.into())
                    .await?;
            }
            Self::Wait { timeout, named } => {
                let path = format!("{}/wait", find(named).await?.path);
                let info: ProcessInfo = client.post(&path, &WaitRequest { timeout_s: timeout }).await?;
                if *json {
                    output::json(&info)?;
                }
                return Ok(finish(info.exit.context("the process is still running")?));
            }
            Self::Kill { named } => client.delete(&find(named).await?.path).await?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn list(all: Vec<ProcessInfo>) -> std::io::Result<()> {
    let rows = all.into_iter().map(|info| {
        let state = info.exit.map_or("running".into(), |exit| format!("exited ({})", exit.exit_code));
        let place = info.session.or(info.terminal.then(|| "(terminal)".into()));
        [info.id, info.pid.to_string(), state, or_none(place), format!("{:.60}", info.command)]
    });
    output::table(["PROCESS", "PID", "STATE", "SESSION", "COMMAND"], rows)
}

impl Session {
    pub async fn run(self, Context { client, json }: &Context) -> anyhow::Result<()> {
        let (Self::Ls { id } | Self::Rm { id, .. }) = &self;
        let path = format!("/v1/sandboxes/{}/sessions", resolve(client, id).await?);
        if let Self::Rm { name, .. } = &self {
            check_session(name)?;
            return client.delete(&format!("{path}/{name}")).await;
        }
        let all: Vec<SessionInfo> = client.get(&path).await?;
        if *json {
            return output::json(&all);
        }
        let rows = all.into_iter().map(|info| {
            [info.name, info.pid.to_string(), info.user, if info.is_busy { "busy" } else { "idle" }.into()]
        });
        Ok(output::table(["SESSION", "PID", "USER", "STATE"], rows)?)
    }
}
