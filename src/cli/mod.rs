//! The `torpor` command.

mod archive;
mod attach;
mod copy;
mod demo;
mod dockerfile;
mod doctor;
mod exec;
mod forward;
mod fsck;
mod gateway;
mod lifecycle;
mod observe;
mod process;
mod report;
mod select;
mod serve;
mod sizes;
mod template;
mod volume;

use std::{io, path::PathBuf, process::ExitCode};

use clap::{CommandFactory, Parser, Subcommand};
use torpor_system::output;
use torpor_vmm::Dialect;

use crate::{api::Client, config::DEFAULT_SOCKET, replay::Replay, sim};

/// Pauses AI-agent sandboxes to disk in milliseconds, on an unpatched Cloud Hypervisor or QEMU.
///
/// A sandbox is named by its id, or by any prefix that is unique. The exit status is 0 on success, 1
/// on failure and 2 for a wrong command line; `exec` passes on its command's.
#[derive(Parser)]
#[command(name = "torpor", version, max_term_width = 110)]
struct Cli {
    /// The daemon's socket [default: /run/torpor/torpor.sock]
    #[arg(long, global = true, env = "TORPOR_SOCKET", value_name = "PATH", display_order = 100)]
    socket: Option<PathBuf>,
    /// Print JSON
    #[arg(long, global = true, display_order = 100)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the daemon
    Serve(serve::Serve),
    /// Create a sandbox, and print its id
    Create(lifecycle::Create),
    /// List sandboxes
    #[command(visible_alias = "ps", alias = "list")]
    Ls(report::Ls),
    /// Describe a sandbox, as JSON
    Inspect { id: String },
    /// Change when a sandbox is paused or killed, or what it may reach
    Update(lifecycle::Update),
    /// Run a command in a sandbox, waking it if it is paused
    Exec(exec::Exec),
    /// Open a shell in a sandbox, on this terminal
    Shell(exec::Shell),
    /// Manage the processes that `exec --detach` started
    #[command(subcommand)]
    Process(process::Process),
    /// List and end the shells that `exec --session` opened
    #[command(subcommand)]
    Session(process::Session),
    /// Copy a file or a directory into or out of a sandbox
    Cp(copy::Cp),
    /// Forward ports on this host to ports in a sandbox
    PortForward(forward::PortForward),
    /// Save sandboxes to disk, and end their VMMs
    Pause(select::Selection),
    /// Restore paused sandboxes
    Resume(select::Selection),
    /// End sandboxes, and delete their files
    #[command(visible_alias = "rm")]
    Kill(select::Selection),
    /// Save a sandbox's memory and disk as a template, and print the snapshot's id
    Snapshot(lifecycle::Snapshot),
    /// Return a sandbox's memory and disk to a snapshot, or to its last pause
    Rollback(lifecycle::Rollback),
    /// List the files that a sandbox has added (A), changed (C) and deleted (D)
    Diff {
        id: String,
        /// A template, a snapshot or another sandbox to compare it with [default: its own template]
        other: Option<String>,
    },
    /// Boot a sandbox afresh on its own disk: its files are kept, and its processes are lost
    Reboot(lifecycle::Reboot),
    /// Print the end of a sandbox's console, and of its VMM's log
    Logs { id: String },
    /// Write a sandbox, a snapshot or a template to an archive
    Export(archive::Export),
    /// Import an archive that `export` wrote, and print the new id
    Import(archive::Import),
    /// Copy a sandbox, and print the copies' ids
    Fork(lifecycle::Fork),
    /// Show the sizes of paused sandboxes, a snapshot or a template
    Sizes(report::Subjects),
    /// Show where the state directory's space goes
    Df(sizes::Df),
    /// Show CPU time, memory and disk traffic
    Metrics(report::Subjects),
    #[command(flatten)]
    Observe(observe::Observe),
    /// Follow what happens to sandboxes and templates
    Events,
    /// Build, list and remove templates and snapshots
    #[command(subcommand)]
    Template(template::Template),
    /// Create, list and remove the volumes that sandboxes mount
    #[command(subcommand)]
    Volume(volume::Volume),
    /// Add, list and remove the models that sandboxes may call
    #[command(subcommand)]
    Model(gateway::Model),
    /// Add, list and remove the secrets that the gateway adds to requests
    #[command(subcommand)]
    Secret(gateway::Secret),
    /// List a sandbox's calls to models. With --json, those that it keeps have their requests and replies
    Calls { id: String },
    /// Replay recorded agent trajectories, and report what they cost
    Replay(Replay),
    /// Check that this host can run sandboxes
    Doctor(serve::Settings),
    /// Check the state directory in full, and report or remove orphans
    Fsck(fsck::Fsck),
    /// Create, pause and resume a few sandboxes, and show what that cost
    Demo(demo::Demo),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
    /// Write a manual page for each command into a directory
    #[command(hide = true)]
    ManPages { dir: PathBuf },
    #[command(hide = true)]
    Sim {
        #[arg(long, value_enum, default_value = "cloud-hypervisor")]
        dialect: Dialect,
        #[arg(long, value_name = "[path=]PATH")]
        api_socket: String,
        /// Accepted as the real VMM does; the stand-in logs to standard error.
        #[arg(long)]
        log_file: Option<PathBuf>,
    },
    #[command(hide = true)]
    SimSweep { leader: i32 },
    #[command(hide = true)]
    Guard(crate::scheduler::Guard),
}

/// What every command that talks to the daemon needs.
struct Context {
    client: Client,
    json: bool,
}

pub fn main() -> ExitCode {
    let cli = Cli::try_parse().unwrap_or_else(|error| exec::explain(error).exit());
    // 125 keeps torpor's own failure apart from a command's, as docker does.
    let failure = if matches!(
        cli.command,
        Command::Exec(_)
            | Command::Shell(_)
            | Command::Process(process::Process::Attach { .. } | process::Process::Wait { .. })
    ) {
        125
    } else {
        1
    };
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    if !matches!(cli.command, Command::Serve(_)) {
        runtime.worker_threads(1);
    }
    let outcome = runtime.enable_all().build().map_err(Into::into).and_then(|runtime| {
        let outcome = runtime.block_on(run(cli));
        // A thread may be reading standard input, or waiting on a hung disk.
        runtime.shutdown_background();
        outcome
    });
    outcome.unwrap_or_else(|error| match error.downcast_ref::<io::Error>().map(io::Error::kind) {
        // The reader has left, as `head` does. A shell reports SIGPIPE so.
        Some(io::ErrorKind::BrokenPipe) => ExitCode::from(141),
        _ => {
            output::complain(&error);
            ExitCode::from(failure)
        }
    })
}

async fn run(Cli { socket, json, command }: Cli) -> anyhow::Result<ExitCode> {
    let context = &Context { client: Client::new(socket.clone().unwrap_or(DEFAULT_SOCKET.into())), json };
    match command {
        Command::Exec(exec) => return exec.run(context).await,
        Command::Shell(shell) => return shell.run(context).await,
        Command::Process(process) => return process.run(context).await,
        Command::Session(session) => session.run(context).await?,
        Command::Replay(arguments) => return arguments.run(context.client.clone(), json).await,
        Command::Pause(selection) => return lifecycle::transition(context, selection, "pause").await,
        Command::Resume(selection) => return lifecycle::transition(context, selection, "resume").await,
        Command::Kill(selection) => return lifecycle::kill(context, selection).await,
        Command::Doctor(settings) => return doctor::run(settings, socket, json).await,
        Command::Fsck(fsck) => return fsck.run(socket, json).await,
        Command::Observe(observe) => return observe.run(context).await,
        Command::Serve(serve) => serve.run(socket).await?,
        Command::Create(create) => create.run(context).await?,
        Command::Ls(ls) => ls.run(context).await?,
        Command::Inspect { id } => report::inspect(context, &id).await?,
        Command::Update(update) => update.run(context).await?,
        Command::Cp(copy) => copy.run(context).await?,
        Command::PortForward(forward) => forward.run(context).await?,
        Command::Snapshot(snapshot) => snapshot.run(context).await?,
        Command::Rollback(rollback) => rollback.run(context).await?,
        Command::Diff { id, other } => report::diff(context, &id, other).await?,
        Command::Reboot(reboot) => reboot.run(context).await?,
        Command::Logs { id } => report::logs(context, &id).await?,
        Command::Export(export) => export.run(context).await?,
        Command::Import(import) => import.run(context).await?,
        Command::Fork(fork) => fork.run(context).await?,
        Command::Sizes(subjects) => sizes::sizes(context, subjects).await?,
        Command::Df(df) => df.run(context).await?,
        Command::Metrics(subjects) => report::metrics(context, subjects).await?,
        Command::Events => report::events(context).await?,
        Command::Template(template) => template.run(context).await?,
        Command::Volume(volume) => volume.run(context).await?,
        Command::Model(model) => model.run(context).await?,
        Command::Secret(secret) => secret.run(context).await?,
        Command::Calls { id } => gateway::calls(context, &id).await?,
        Command::Demo(demo) => demo.run(json).await?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "torpor", &mut script);
            io::Write::write_all(&mut io::stdout(), &script)?;
        }
        Command::ManPages { dir } => clap_mangen::generate_to(Cli::command(), dir)?,
        Command::Sim { dialect, api_socket, .. } => sim::run(dialect, &api_socket).await?,
        Command::Guard(guard) => guard.run()?,
        Command::SimSweep { leader } => sim::sweep_after_parent(leader)?,
    }
    Ok(ExitCode::SUCCESS)
}

/// Parses `KEY=VALUE`.
fn pair(text: &str) -> Result<(String, String), String> {
    let (key, value) = text.split_once('=').ok_or("expected KEY=VALUE")?;
    Ok((key.into(), value.into()))
}

/// Parses a number of seconds, or a time with units such as `5m`.
fn seconds(text: &str) -> Result<f64, String> {
    let plain = text.parse().ok().filter(|seconds: &f64| seconds.is_finite());
    let with_units = || humantime::parse_duration(text).ok().map(|duration| duration.as_secs_f64());
    plain.or_else(with_units).ok_or_else(|| "expected seconds, or a time such as 90s or 5m".into())
}
