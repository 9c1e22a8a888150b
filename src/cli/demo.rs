//! `torpor demo`: a daemon of its own in a temporary directory, put through its paces.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    process::Stdio,
    time::{Duration, Instant},
};

use anyhow::{Context, bail, ensure};
use fs_err as fs;
use serde::Serialize;
use serde_json::json;
use tokio::{
    process::{Child, Command},
    signal::unix::{SignalKind, signal},
};

use super::{doctor::is_pvm, serve::program, template};
use crate::{
    api::{
        Client,
        wire::{ExecReply, Health},
    },
    backend::SnapshotSizes,
    host::{id::Id, output, size::Size},
    metrics::Metrics,
    sandbox::{State, View},
    sim,
};

const SANDBOXES: usize = 3;
const CYCLES: usize = 5;
const REAL_THING: &str = "for real microVMs, run `scripts/quickstart --download` in torpor's source on a host with \
    KVM, or give this command --vmm, --kernel and --root";

#[derive(clap::Args)]
pub struct Demo {
    /// The VMM's binary, or `sim` [default: $CLOUD_HYPERVISOR, else cloud-hypervisor on PATH, else
    /// the stand-in]
    #[arg(long, value_name = "PATH|sim")]
    vmm: Option<PathBuf>,
    /// The guest's kernel, for a real VMM
    #[arg(long, value_name = "FILE", requires = "root")]
    kernel: Option<PathBuf>,
    /// The guest's root: a directory or a tar archive
    #[arg(long, value_name = "PATH", requires = "kernel")]
    root: Option<PathBuf>,
}

#[derive(Default, Serialize)]
struct Findings {
    vmm: String,
    stand_in: bool,
    /// Every sample, by operation.
    milliseconds: BTreeMap<&'static str, Vec<f64>>,
    sandboxes: Vec<Cost>,
}

#[derive(Serialize)]
struct Cost {
    id: Id,
    memory_bytes: u64,
    /// The VMM's private memory just before its last pause.
    freed_bytes: u64,
    sizes: SnapshotSizes,
}

/// A daemon and its directory. Only [`Self::close`] ends its sandboxes.
struct Stage {
    client: Client,
    daemon: Child,
    health: Health,
    _dir: tempfile::TempDir,
}

impl Demo {
    pub async fn run(self, json: bool) -> anyhow::Result<()> {
        let (mut interrupt, mut terminate) =
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        let stage = match self.open_real().await {
            Ok(Some(stage)) => stage,
            // A VMM that was asked for by name is never swapped for the stand-in.
            Err(obstacle) if self.vmm.is_some() => return Err(obstacle),
            other => {
                other.err().inspect(|obstacle| output::note(format_args!("no real microVMs: {obstacle:#}")));
                output::note(sim::WARNING);
                output::note(REAL_THING);
                Stage::open(self.vmm.as_deref().unwrap_or("sim".as_ref())).await?
            }
        };
        let findings = tokio::select! {
            findings = self.perform(&stage) => findings,
            _ = interrupt.recv() => Err(anyhow::anyhow!("interrupted")),
            _ = terminate.recv() => Err(anyhow::anyhow!("terminated")),
        };
        let closed = stage.close().await;
        let findings = findings.and_then(|findings| closed.map(|()| findings))?;
        if json { output::json(&findings) } else { Ok(findings.print()?) }
    }

    async fn open_real(&self) -> anyhow::Result<Option<Stage>> {
        let program = program(self.vmm.as_deref())?;
        if program.caveat.is_some() {
            return Ok(None);
        }
        let path = program.locate().map_err(|_| anyhow::anyhow!("cannot find the VMM {:?}", program.path))?;
        ensure!(!is_pvm(), "this is a PVM host, where a stock Linux guest does not finish booting");
        ensure!(self.kernel.is_some(), "a real VMM needs a guest, from --kernel and --root");
        let stage = Stage::open(&path).await?;
        if stage.health.vmm.is_none() {
            let warning = stage.health.warning.clone().unwrap_or_default();
            stage.close().await?;
            bail!(warning);
        }
        Ok(Some(stage))
    }

    async fn perform(&self, Stage { client, health, .. }: &Stage) -> anyhow::Result<Findings> {
        if let (Some(kernel), Some(root), false) = (&self.kernel, &self.root, health.stand_in) {
            let recipe =
                json!({ "kernel": std::path::absolute(kernel)?, "root": std::path::absolute(root)? });
            template::build(client, &serde_json::from_value(recipe)?).await?;
        }
        let vmm = health.vmm.clone().with_context(|| health.warning.clone().unwrap_or_default())?;
        let mut findings = Findings { vmm, stand_in: health.stand_in, ..Findings::default() };
        let nothing = json!({});
        for _ in 0..SANDBOXES {
            let View { id, memory_bytes, .. } =
                findings.time("create", client.post("/v1/sandboxes", &nothing)).await?;
            let route = |name| format!("/v1/sandboxes/{id}/{name}");
            let (mut diary, mut freed_bytes) = (String::new(), 0);
            for cycle in 0..CYCLES {
                if cycle > 0 {
                    findings.time("resume", client.post::<View>(&route("resume"), &nothing)).await?;
                }
                diary += &format!("{id} {cycle}\n");
                let command = json!({ "command": format!("echo {id} {cycle} >>diary && cat diary") });
                let reply: ExecReply = findings.time("exec", client.post(&route("exec"), &command)).await?;
                ensure!(reply.stdout.ends_with(&diary), "{id} lost its state: it printed {reply:?}");
                freed_bytes = client.get::<Metrics>(&route("metrics")).await?.memory.private_bytes;
                let paused: View = findings.time("pause", client.post(&route("pause"), &nothing)).await?;
                ensure!(paused.state == State::Paused && paused.vmm_pid.is_none(), "{id} did not pause");
            }
            let sizes = client.get(&route("snapshot-sizes")).await?;
            findings.sandboxes.push(Cost { id, memory_bytes, freed_bytes, sizes });
        }
        Ok(findings)
    }
}

impl Findings {
    async fn time<T>(&mut self, operation: &'static str, work: impl Future<Output = T>) -> T {
        let (start, outcome) = (Instant::now(), work.await);
        self.milliseconds.entry(operation).or_default().push(start.elapsed().as_secs_f64() * 1e3);
        outcome
    }

    fn print(self) -> std::io::Result<()> {
        let vmm = if self.stand_in {
            "the stand-in VMM, whose figures say nothing of real microVMs"
        } else {
            &self.vmm
        };
        output::line(format_args!(
            "{SANDBOXES} sandboxes kept their state through {CYCLES} pauses each, on {vmm}.\n"
        ))?;
        let latencies = self.milliseconds.into_iter().map(|(operation, mut samples)| {
            samples.sort_by(f64::total_cmp);
            let [median, slowest] =
                [samples.len() / 2, samples.len() - 1].map(|at| format!("{:.1} ms", samples[at]));
            [operation.into(), samples.len().to_string(), median, slowest]
        });
        output::table(["OPERATION", "COUNT", "MEDIAN", "SLOWEST"], latencies)?;
        output::line("")?;
        let costs = self.sandboxes.into_iter().map(|Cost { id, memory_bytes, freed_bytes, sizes }| {
            let size = |bytes| Size(bytes).to_string();
            [
                id.to_string(),
                size(memory_bytes),
                size(sizes.sizes.disk_bytes),
                size(sizes.sizes.inherited_bytes),
                size(freed_bytes),
            ]
        });
        output::table(
            ["SANDBOX", "GUEST RAM", "SNAPSHOT ON DISK", "SHARED WITH TEMPLATE", "MEMORY FREED"],
            costs,
        )
    }
}

impl Stage {
    async fn open(vmm: &Path) -> anyhow::Result<Self> {
        let dir = tempfile::Builder::new().prefix("torpor-demo").tempdir()?;
        let [socket, state, log] = ["torpor.sock", "state", "log"].map(|name| dir.path().join(name));
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["serve", "--config", "/dev/null", "--vmm"]).arg(vmm);
        command.arg("--socket").arg(&socket).arg("--state-dir").arg(state);
        // In a group of its own, it outlasts Ctrl-C for long enough to kill the sandboxes.
        command
            .stdin(Stdio::null())
            .stderr(fs::File::create(&log)?.into_file())
            .process_group(0)
            .kill_on_drop(true);
        let (mut daemon, client) = (command.spawn()?, Client::new(socket));
        loop {
            if let Ok(health) = client.get("/v1/health").await {
                return Ok(Self { client, daemon, health, _dir: dir });
            }
            if daemon.try_wait()?.is_some() {
                bail!("the daemon did not start: {}", fs::read_to_string(log)?.trim());
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    async fn close(mut self) -> anyhow::Result<()> {
        for View { id, .. } in self.client.get::<Vec<View>>("/v1/sandboxes").await? {
            self.client.delete(&format!("/v1/sandboxes/{id}")).await?;
        }
        let pid =
            nix::unistd::Pid::from_raw(self.daemon.id().context("the daemon has exited")?.cast_signed());
        nix::sys::signal::kill(pid, nix::sys::signal::SIGTERM)?;
        Ok(self.daemon.wait().await.map(drop)?)
    }
}
