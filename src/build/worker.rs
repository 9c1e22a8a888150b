//! The sandbox in which a stage's steps run.

use std::{path::Path, sync::Arc, time::Duration};

use anyhow::{Context, bail};
use futures_util::{StreamExt, TryStreamExt};
use tokio::sync::mpsc;
use torpor_dockerfile::{Copying, Variables};
use torpor_protocol::{Exec, FileAction, FileKind, Operation, Start};
use torpor_system::{blocking, error::warn, pipe::written_by, size::Size};
use torpor_vmm::net::Network;

use super::{Build, Layer, News, copy::Cargo};
use crate::{
    guest::Output,
    sandbox::{Handle, IdleAction, Spec, Templates, TimerChanges},
    template::{Sizing, Template},
};

/// A worker that a dead daemon has left is killed after so long. One whose build is alive is always in use.
const ABANDONED: Duration = Duration::from_secs(60);

/// A longer line of output is split.
const LONGEST_LINE: usize = 16 << 10;

/// A worker has the template's CPUs and memory. Its disk is large, since it takes all that will be in the template's root.
pub fn sizing(template: Sizing) -> Sizing {
    Sizing { disk: Some(template.disk().max(Size::gib(32))), ..template.shape().into() }
}

/// Dropping it kills the sandbox.
pub struct Worker {
    sandbox: Arc<Handle>,
    templates: Arc<Templates>,
    _in_use: crate::scheduler::InUse,
}

impl Drop for Worker {
    fn drop(&mut self) {
        drop(self.sandbox.kill());
    }
}

impl Worker {
    pub async fn start(Build { services, order, .. }: &Build, layer: &Layer) -> anyhow::Result<Self> {
        let timers = TimerChanges {
            idle_ttl: Some(Duration::ZERO),
            idle_action: Some(IdleAction::Pause),
            kill_unused: Some(ABANDONED),
            ..TimerChanges::default()
        };
        let spec = Spec {
            metadata: [("torpor.build".into(), order.name.clone())].into(),
            timers,
            network: Some(Network::None),
            gateway: Some(order.policy()),
            ..Spec::default()
        };
        let (mut wanted, files) = (sizing(order.sizing.or(layer.sizing)), layer.files.clone());
        wanted.disk = wanted.disk.max(blocking(move || files.sizing()).await?.disk);
        let sized = services.templates.sized(layer.files.clone(), wanted, true).await?;
        let sandbox = services
            .sandboxes
            .get(services.factory.create_from(layer.files.clone(), sized, spec).await?.id.as_str())?;
        Ok(Self { _in_use: sandbox.hold(), sandbox, templates: services.templates.clone() })
    }

    pub async fn dismiss(self) {
        warn(self.sandbox.kill().await, "cannot remove a build's sandbox");
    }

    pub async fn run(
        &self,
        program: Vec<String>,
        env: Variables,
        (user, cwd): (String, String),
        news: &mpsc::Sender<News>,
    ) -> anyhow::Result<()> {
        let exec = Exec {
            command: program.join(" "),
            program,
            is_bare: true,
            env,
            user: Some(user),
            cwd: Some(cwd),
            ..Exec::default()
        };
        let mut outputs = self.sandbox.exec(Start { exec, ..Start::default() }, None).await?;
        let mut unsent = Vec::new();
        while let Some(output) = outputs.try_next().await? {
            if let Output::Stdout(bytes) | Output::Stderr(bytes) = &output {
                unsent.extend_from_slice(bytes);
            }
            let whole = match matches!(output, Output::Exited(_)) || unsent.len() > LONGEST_LINE {
                true => unsent.len(),
                false => memchr::memrchr(b'\n', &unsent).map_or(0, |last| last + 1),
            };
            if whole > 0 {
                let lines = Vec::from_iter(unsent.drain(..whole));
                let _ = news.send(News::Output(String::from_utf8_lossy(&lines).into())).await;
            }
            match output {
                Output::Exited(exit) if exit.exit_code == 0 => return Ok(()),
                Output::Exited(exit) => {
                    let why = exit.explanation().map(|why| format!(" ({why})")).unwrap_or_default();
                    bail!("it exited with status {}{why}", exit.exit_code)
                }
                _ => {}
            }
        }
        bail!("the guest agent gave no exit code")
    }

    pub async fn copy(&self, copy: &Copying, cargo: Cargo) -> anyhow::Result<()> {
        let octal = |mode: &String| u32::from_str_radix(mode, 8).ok().filter(|mode| *mode <= 0o7777);
        let mode = copy
            .mode
            .as_ref()
            .map(|mode| octal(mode).context("--chmod takes a mode in octal"))
            .transpose()?;
        // As in Docker, a number with no group is the group's too.
        let owner = copy.owner.as_ref().map(|owner| match owner.parse::<u32>() {
            Ok(id) if !copy.sources.is_empty() => format!("{id}:{id}"),
            _ => owner.clone(),
        });
        let (client, destination) = (self.sandbox.client().await?, Path::new(&copy.destination));
        let is_dir = async || {
            let found = client
                .file(FileAction::Stat, copy.destination.clone().into(), Some("root".into()), None)
                .await;
            let entry = found.ok().and_then(|mut listing| listing.entries.pop());
            entry.is_some_and(|entry| {
                entry.resolved.map_or(entry.kind, |resolved| resolved.kind) == FileKind::Directory
            })
        };
        let (dir, name) = match destination.parent().zip(destination.file_name()) {
            Some((dir, name))
                if cargo.is_one_file() && !copy.destination.ends_with('/') && !is_dir().await =>
            {
                (dir, Some(name.to_owned()))
            }
            _ => (destination, None),
        };
        let archive = written_by(move |to| cargo.write(to, name.as_deref(), mode)).boxed();
        let dir = dir.as_os_str().as_encoded_bytes().into();
        client.file(FileAction::Unpack { owner }, dir, Some("root".into()), Some(archive)).await.map(drop)
    }

    /// As in Docker, no process outlives its step. The guest's page cache goes too, since it could be most of a snapshot.
    pub async fn save(&self, name: String) -> anyhow::Result<Arc<Template>> {
        self.sandbox.ask_guest(Operation::Settle, true).await?;
        self.templates.cache(self.sandbox.clone(), name).await
    }
}
