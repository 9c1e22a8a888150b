//! The demo's job: sandboxes that count, through pauses and forks.

use anyhow::{Context, ensure};
use serde_json::json;
use torpor_system::{id::Id, output};

use super::{
    findings::{Cost, Findings},
    stage::Stage,
};
use crate::{
    api::{Client, wire::ExecReply},
    metrics::Metrics,
    sandbox::{SandboxInfo, StateName},
};

const SANDBOXES: usize = 3;
pub const CYCLES: usize = 5;
const FORKS: usize = 2;

/// A process that holds a number in RAM only, and adds one each time that it is asked.
const START_COUNTER: &str = r#"cd /run && mkfifo ask answer && if command -v python3 >/dev/null; then
    python3 -c 'import itertools, pathlib
for count in itertools.count(1):
    pathlib.Path("ask").read_text()
    pathlib.Path("answer").write_text(f"{count}\n")' >/dev/null 2>&1 &
else
    while cat ask; do echo $((count += 1)) >answer; done >/dev/null 2>&1 &
fi"#;
const ASK_COUNTER: &str = "true >/run/ask && cat /run/answer";
/// The stand-in keeps no process through a pause.
const COUNT_ON_DISK: &str = "echo >>count && wc -l <count";

struct Tour<'a> {
    client: &'a Client,
    findings: Findings,
}

pub async fn perform(Stage { client, health, .. }: &Stage) -> anyhow::Result<Findings> {
    let vmm = health.vmm.clone().with_context(|| health.warning.clone().unwrap_or_default())?;
    let findings =
        Findings { vmm, accelerator: health.accelerator, stand_in: health.stand_in, ..Findings::default() };
    let mut tour = Tour { client, findings };
    for _ in 0..SANDBOXES {
        let cost = tour.live().await?;
        tour.findings.sandboxes.push(cost);
    }
    let (source, forks) = (tour.findings.sandboxes[0].id.clone(), json!({ "count": FORKS }));
    let forks: Vec<SandboxInfo> =
        tour.findings.time("fork", client.post(&route(&source, "fork"), &forks)).await?;
    for fork in forks {
        let cost = tour.count_and_pause(&fork, CYCLES + 1).await?;
        output::note(format_args!("{}, a fork of {source}, went on to {}", fork.id, cost.count));
        tour.findings.forks.push(cost);
    }
    Ok(tour.findings)
}

fn route(id: &Id, name: &str) -> String {
    format!("/v1/sandboxes/{id}/{name}")
}

impl Tour<'_> {
    async fn live(&mut self) -> anyhow::Result<Cost> {
        let (client, nothing) = (self.client, json!({}));
        let view: SandboxInfo = self.findings.time("create", client.post("/v1/sandboxes", &nothing)).await?;
        if !self.findings.stand_in {
            let command = json!({ "command": START_COUNTER });
            let reply: ExecReply = client.post(&route(&view.id, "exec"), &command).await?;
            ensure!(reply.exit.exit_code == 0, "cannot start a counter: {}", reply.stderr.trim());
        }
        let mut cost = self.count_and_pause(&view, 1).await?;
        for count in 2..=CYCLES {
            self.findings
                .time("resume", client.post::<SandboxInfo>(&route(&view.id, "resume"), &nothing))
                .await?;
            cost = self.count_and_pause(&view, count).await?;
        }
        let place = if self.findings.stand_in { "on its disk" } else { "in a process's RAM" };
        output::note(format_args!(
            "{} counted to {CYCLES} {place}, with no VMM left after each pause",
            view.id
        ));
        Ok(cost)
    }

    async fn count_and_pause(&mut self, view: &SandboxInfo, count: usize) -> anyhow::Result<Cost> {
        let (client, id, nothing) = (self.client, &view.id, json!({}));
        let command = if self.findings.stand_in { COUNT_ON_DISK } else { ASK_COUNTER };
        let command = json!({ "command": command, "timeout_s": 60 });
        let reply: ExecReply = self.findings.time("exec", client.post(&route(id, "exec"), &command)).await?;
        ensure!(
            reply.stdout.trim() == count.to_string(),
            "{id} lost its count of {count}: it printed {reply:?}"
        );

        let Metrics { memory, cpu_seconds, .. } = client.get(&route(id, "metrics")).await?;
        let vmm = client
            .get::<SandboxInfo>(&format!("/v1/sandboxes/{id}"))
            .await?
            .vmm_pid
            .context("it has no VMM")?;
        let paused: SandboxInfo =
            self.findings.time("pause", client.post(&route(id, "pause"), &nothing)).await?;
        let has_vmm = std::path::Path::new(&format!("/proc/{vmm}")).exists();
        ensure!(paused.state == StateName::Paused && !has_vmm, "{id} did not pause");
        let sizes = client.get(&route(id, "snapshot-sizes")).await?;
        let (memory_bytes, freed_bytes) = (view.memory_bytes, memory.private_bytes);
        Ok(Cost { id: id.clone(), memory_bytes, freed_bytes, cpu_seconds, count, sizes })
    }
}
