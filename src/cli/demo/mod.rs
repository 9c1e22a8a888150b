//! `torpor demo`: a daemon of its own on the best VMM that works here, put through its paces.

mod findings;
mod stage;
mod tour;

use std::path::PathBuf;

use anyhow::{anyhow, bail};
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};
use torpor_system::output;
use torpor_vmm::{Kvm, Program};

use self::stage::Stage;
use super::{serve::program, template};
use crate::api::wire::TemplateRequest;

const REAL_THING: &str =
    "for real guests, install QEMU and mmdebstrap, or run `scripts/quickstart` in torpor's source";

#[derive(clap::Args)]
pub struct Demo {
    /// The VMM's binary, `qemu` or `sim` [default: the first that works of $CLOUD_HYPERVISOR or
    /// cloud-hypervisor on PATH, QEMU, and the stand-in]
    #[arg(long, value_name = "PATH|qemu|sim")]
    vmm: Option<PathBuf>,
    /// The guest's kernel [default: Debian's; see `torpor template fetch`]
    #[arg(long, value_name = "FILE", requires = "root")]
    kernel: Option<PathBuf>,
    /// The guest's root: a directory or a tar archive
    #[arg(long, value_name = "PATH", requires = "kernel")]
    root: Option<PathBuf>,
}

impl Demo {
    pub async fn run(self, json: bool) -> anyhow::Result<()> {
        let (stage, recipe) = self.choose().await?;
        let (mut interrupt, mut terminate) =
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        let performed = async {
            stage.health.warning.iter().for_each(output::note);
            if let Some(recipe) = recipe {
                output::note(format_args!(
                    "building a template on {}",
                    output::or_none(stage.health.vmm.as_ref())
                ));
                template::build(&stage.client, &recipe).await?;
            }
            tour::perform(&stage).await
        };
        let findings = tokio::select! {
            findings = performed => findings,
            _ = interrupt.recv() => Err(anyhow!("interrupted")),
            _ = terminate.recv() => Err(anyhow!("terminated")),
        };
        let closed = stage.close().await;
        let findings = findings.and_then(|findings| closed.map(|()| findings))?;
        if json { output::json(&findings) } else { Ok(findings.print(tour::CYCLES)?) }
    }

    /// A VMM that was asked for by name is never swapped for another. The stand-in needs no recipe.
    async fn choose(&self) -> anyhow::Result<(Stage, Option<TemplateRequest>)> {
        if let Some(vmm) = &self.vmm {
            return match program(Some(vmm))? {
                program if program.caveat.is_some() => Ok((Stage::open(vmm).await?, None)),
                program => self.open_real(&program).await,
            };
        }
        for program in [Program::preferred(), Program::portable()] {
            match self.open_real(&program).await {
                Ok(opened) => return Ok(opened),
                Err(obstacle) => {
                    output::note(format_args!("not using {}: {obstacle:#}", program.path.display()))
                }
            }
        }
        output::note(format_args!("no real microVMs, so the {} will do; {REAL_THING}", torpor_vmm::STAND_IN));
        Ok((Stage::open("sim".as_ref()).await?, None))
    }

    async fn open_real(&self, program: &Program) -> anyhow::Result<(Stage, Option<TemplateRequest>)> {
        let path = program.locate().map_err(|_| anyhow!("cannot find the VMM {:?}", program.path))?;
        let absolute = |path: &Option<PathBuf>| path.as_ref().map(std::path::absolute).transpose();
        let recipe = json!({ "kernel": absolute(&self.kernel)?, "root": absolute(&self.root)? });
        let mut recipe: TemplateRequest = serde_json::from_value(recipe)?;
        if recipe.kernel.is_none() {
            recipe.complete(template::fetch(recipe.flavour()).await?);
        }
        let stage = Stage::open(&path).await?;
        let obstacle = match stage.health.accelerator {
            None => stage.health.warning.clone(),
            Some(accelerator) => {
                Kvm::find().obstacle().filter(|_| accelerator == torpor_vmm::Accelerator::Kvm)
            }
        };
        if let Some(obstacle) = obstacle {
            stage.close().await?;
            bail!(obstacle);
        }
        Ok((stage, Some(recipe)))
    }
}
