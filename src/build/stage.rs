//! Going through a stage's steps, and running those that are not cached.

use anyhow::Context;
use futures_util::future::BoxFuture;
use torpor_common::arch::NAME as ARCHITECTURE;
use torpor_dockerfile::{Origin, Stage, Step, Work};
use torpor_system::error::{Code, Coded};

use super::{Build, Failed, Layer, hash, worker::Worker};

fn numbered(line: usize, title: &str) -> String {
    if line == 0 { title.into() } else { format!("line {line}: {title}") }
}

/// A failure with no code of its own is the Dockerfile's.
fn blame(error: anyhow::Error, line: usize, title: &str) -> anyhow::Error {
    if error.is::<Failed>() {
        return error;
    }
    let Coded { code, message, .. } = Coded::from(&error);
    let code = if code == Code::Internal { Code::BadRequest } else { code };
    code.error(message).context(Failed { line, title: numbered(line, title) })
}

impl Build {
    /// Builds only those earlier stages that it needs.
    pub(super) fn stage(&mut self, number: usize) -> BoxFuture<'_, anyhow::Result<Layer>> {
        Box::pin(async move {
            if let Some(built) = self.stages.get(&number) {
                return Ok(built.clone());
            }
            let stage = self.order.dockerfile.stages[number].clone();
            let begun = self.begin(&stage, number).await;
            let mut layer =
                begun.map_err(|error| blame(error, stage.line, &format!("FROM {:.200}", stage.base)))?;
            let mut worker = None;
            for step in &stage.steps {
                let taken = self.step(step, number, &mut layer, &mut worker).await;
                taken.map_err(|error| blame(error, step.line, &step.title))?;
            }
            if let Some(worker) = worker {
                worker.dismiss().await;
            }
            Ok(self.stages.entry(number).or_insert(layer).clone())
        })
    }

    async fn begin(&mut self, stage: &Stage, number: usize) -> anyhow::Result<Layer> {
        let expand = |text| self.order.dockerfile.expand(text, &self.global);
        if let Some(platform) = stage.platform.as_deref().map(expand).transpose()? {
            let fits = platform.split('/').any(|part| [ARCHITECTURE, std::env::consts::ARCH].contains(&part));
            anyhow::ensure!(fits, "this host runs linux/{ARCHITECTURE}, and not {platform:.80}");
        }
        let name = expand(&stage.base)?;
        let layer = self.find(&name, number).await?;
        self.say(numbered(stage.line, &format!("FROM {name}"))).await;
        Ok(Layer { settings: layer.settings.inherited(), ..layer })
    }

    /// What `FROM` or `--from` means by a name, in the stage with that number.
    async fn find(&mut self, name: &str, number: usize) -> anyhow::Result<Layer> {
        let (stages, lower) = (&self.order.dockerfile.stages, Some(name.to_lowercase()));
        match stages.iter().position(|stage| stage.name == lower).or(name.parse().ok()) {
            Some(earlier) if earlier < number => self.stage(earlier).await,
            // `FROM python AS python` means the image.
            Some(later) if later > number || name.parse() == Ok(number) => {
                anyhow::bail!("the stage {name:.80} must come before the one that uses it")
            }
            _ => self.base(name).await,
        }
    }

    async fn step(
        &mut self,
        step: &Step,
        number: usize,
        layer: &mut Layer,
        worker: &mut Option<Worker>,
    ) -> anyhow::Result<()> {
        let (title, variables) = (numbered(step.line, &step.title), (&self.order.arguments, &self.global));
        let Some(work) = layer.settings.apply(&step.action, variables, self.order.dockerfile.escape)? else {
            self.say(title).await;
            return Ok(());
        };
        let (mut from, mut cargo) = (None, None);
        if let Work::Copy(copy) = &work {
            match &copy.origin {
                Origin::Stage(name) => from = Some(self.find(name, number).await?.files),
                Origin::Context(_) => cargo = Some(self.gather(copy, None).await?),
            }
        }
        let inputs = (from.as_ref().map(|files| files.id()), cargo.as_ref().map(|cargo| &cargo.digest));
        // A command may succeed with another result if it cannot reach a host.
        let reach = matches!(work, Work::Run { .. }).then_some((&self.order.allow, &self.order.deny));
        let name =
            format!("step/{}", hash((layer.files.id(), &work, inputs, reach, self.order.is_operators))?);
        let templates = self.services.templates.clone();
        // Another build that is at the same step does the work for both.
        let _turn = templates.turn_at(&name).await;
        if let Some(cached) =
            templates.store.cached(&name).filter(|_| self.order.uses_cache && !step.is_forced)
        {
            if let Some(stale) = worker.take() {
                stale.dismiss().await;
            }
            layer.files = cached;
            self.say(format!("{title} (cached)")).await;
            return Ok(());
        }
        self.say(title).await;
        let worker = match worker {
            Some(worker) => worker,
            none => none.insert(Worker::start(self, layer).await?),
        };
        match work {
            Work::Run { words, env, user, cwd } => worker.run(words, env, (user, cwd), &self.news).await?,
            Work::Copy(copy) => {
                let cargo = match cargo {
                    Some(cargo) => cargo,
                    None => self.gather(&copy, from).await?,
                };
                worker.copy(&copy, cargo).await?;
            }
        }
        layer.files = worker.save(name).await.context("cannot save the step")?;
        Ok(())
    }
}
