//! Export and import. A sandbox passes through a draft, which is removed whatever happens.

use std::{
    io::{Read, Write},
    sync::Arc,
};

use serde::{Deserialize, Serialize};
use torpor_protocol::mounts::Mount;
use torpor_snapshot::{
    Checkpoint, Depth, Part,
    archive::{self, Contents, refusal},
};
use torpor_system::{blocking, detached, durable::Plausible, error::Code, fault, timestamp};
use torpor_vmm::Blueprint;

use super::{Handle, SandboxInfo, Services, handle::Original, record::SandboxRecord};
use crate::{
    backend::Backend,
    template::{Template, TemplateRecord},
};

pub enum Subject {
    Sandbox(Arc<Handle>),
    Template(Arc<Template>),
}

pub enum Imported {
    Sandbox(Box<SandboxInfo>),
    Template(Arc<Template>),
}

#[derive(Serialize, Deserialize)]
struct Header {
    template: TemplateRecord,
    /// Set for a sandbox, with whether it was paused.
    sandbox: Option<(SandboxRecord, bool)>,
    /// Set in a thin archive: the name and the key of the template that it leaves out.
    parent: Option<(String, String)>,
    cpu_features: Vec<String>,
    contents: Contents,
}

/// An export that has only to be written.
pub struct Export {
    header: Header,
    checkpoint: Checkpoint,
    parent: Option<Checkpoint>,
    /// They keep the files of both.
    _holders: Vec<Arc<Template>>,
}

impl Export {
    /// This blocks.
    pub fn write(self, to: impl Write) -> anyhow::Result<()> {
        self.header.contents.write(&self.header, &self.checkpoint, self.parent.as_ref(), to)
    }
}

impl Services {
    /// Leaves its subject as it was.
    pub async fn export(self: &Arc<Self>, subject: Subject, is_thin: bool) -> anyhow::Result<Export> {
        let service = self.clone();
        detached(async move {
            let (templates, scheduler) = (&service.templates, &service.sandboxes.scheduler);
            let (source, mut template, sandbox) = match subject {
                Subject::Sandbox(sandbox) => {
                    sandbox.record().backend.check_saves("export")?;
                    let (draft, Original { record, is_paused }) =
                        templates.capture(&sandbox, String::new()).await?;
                    (draft.0.clone(), draft.0.record.clone(), Some(((*record).clone(), is_paused)))
                }
                Subject::Template(template) => {
                    if is_thin && template.record.sandbox.is_none() {
                        return Err(
                            Code::BadRequest.error("a built template is what a thin archive leaves out")
                        );
                    }
                    let mut record = template.record.clone();
                    record.name.truncate(if record.name == template.id().as_str() { 0 } else { usize::MAX });
                    (template, record, None)
                }
            };
            template.root_key = None;
            let (_slot, service) = (scheduler.slot().await, service.clone());
            blocking(move || {
                let (checkpoint, origin) =
                    (source.checkpoint()?, sandbox.as_ref().map(|(record, _)| record.template.as_str()));
                let found = is_thin.then(|| service.parent_of(&source, &checkpoint, origin)).transpose()?;
                let (holder, parent) = found.unzip();
                let contents = Contents::of(&checkpoint, parent.as_ref())?;
                fault::step("export.checked")?;
                let named =
                    holder.as_ref().and_then(|parent| Some((parent.record.name.clone(), parent.key()?)));
                let header = Header {
                    template,
                    sandbox,
                    parent: named,
                    cpu_features: contents.vmm.cpu_features(),
                    contents,
                };
                Ok(Export {
                    header,
                    checkpoint,
                    parent,
                    _holders: holder.into_iter().chain([source]).collect(),
                })
            })
            .await
        })
        .await
    }

    /// The built template that a copy has most in common with. This blocks.
    fn parent_of(
        &self,
        copy: &Template,
        own: &Checkpoint,
        origin: Option<&str>,
    ) -> anyhow::Result<(Arc<Template>, Checkpoint)> {
        let fits = |other: &Arc<Template>| {
            other.record.profile.shape == copy.record.profile.shape && other.key().is_some()
        };
        let others = self
            .templates
            .store
            .list()
            .into_iter()
            .filter(fits)
            .filter_map(|other| Some((other.clone(), other.checkpoint().ok()?)));
        let likeness = |(other, theirs): &(Arc<Template>, Checkpoint)| {
            (
                [Part::Memory, Part::Disk, Part::Boot].map(|part| own.shares(theirs, part)),
                origin == Some(&other.record.name),
            )
        };
        others.filter(|(_, theirs)| own.shares(theirs, Part::Root)).max_by_key(likeness).ok_or_else(|| {
            Code::TemplateNotFound.error(
                "the template that it came from is gone or has another size, so it cannot be exported thin",
            )
        })
    }

    /// An archive has none of its mounts' files, so this host must.
    fn check_mounts(&self, mounts: &[Mount], is_allowed: bool) -> anyhow::Result<()> {
        let mounts = torpor_volumes::check_mounts(mounts.to_vec()).map_err(|error| refusal(error.message))?;
        let lacks = |mount: &&Mount| tokio::task::block_in_place(|| self.volumes().reach(mount)).is_err();
        let list = |some: Vec<&Mount>| {
            Vec::from_iter(some.iter().map(|mount| format!("{:.140?}", mount.source()))).join(", ")
        };
        let (lacking, all) = (list(mounts.iter().filter(lacks).collect()), list(mounts.iter().collect()));
        let flag = "import with --keep-mounts (keep_mounts)";
        anyhow::ensure!(lacking.is_empty(), Code::VolumeNotFound.with(format!(
            "the archive mounts volumes or directories that this host lacks or does not allow: {lacking}; provide them, and {flag}"
        )));
        let why =
            format!("the archive's guest would get this host's files in {all}; if you trust it, {flag}");
        anyhow::ensure!(all.is_empty() || is_allowed, Code::Conflict.with(why));
        Ok(())
    }

    /// `name` is for a template or a snapshot, in place of its own. An archive may be a stranger's, so it gets this
    /// host's models and secrets only if it `keeps_keys`, and its files only if it `keeps_mounts`.
    pub async fn import(
        &self,
        from: impl Read + Send + 'static,
        name: Option<String>,
        keeps_keys: bool,
        keeps_mounts: bool,
    ) -> anyhow::Result<Imported> {
        let (header, rest) = blocking(move || archive::open::<Header, _>(from)).await?;
        let Header { mut template, mut sandbox, parent, cpu_features, mut contents } = header;
        let own = sandbox.iter_mut().filter_map(|(record, _)| record.gateway.as_mut().map(Arc::make_mut));
        for policy in own.chain(&mut template.gateway).filter(|_| !keeps_keys) {
            (policy.models, policy.secrets) = (Vec::new(), Vec::new());
        }
        self.check_mounts(&template.profile.mounts, keeps_mounts)?;
        if name.is_some() && sandbox.is_some() {
            return Err(Code::BadRequest.error("the archive holds a sandbox, which has no name"));
        }
        let name = name.or(sandbox.is_none().then(|| template.name.clone())).unwrap_or_default();
        let (_, proven) = self.binaries().for_release(&contents.vmm).await?;
        let (vmm, profile) = (proven.vmm.name.clone(), template.profile.clone());
        let record = TemplateRecord {
            name,
            created_at: timestamp(),
            vmm: vmm.clone(),
            root_key: None,
            call: None,
            ..template
        };
        if !record.name.is_empty() {
            crate::template::check_name(&record.name)?;
            self.templates.store.check_vacant(&record.name)?;
        }
        let offered = proven.vmm.cpu_features();
        let incompatible = |why: String| Err(Code::SnapshotIncompatible.error(format!("{why:.400}")));
        if !proven.vmm.restores(&contents.vmm) {
            return incompatible(format!(
                "the archive was made by {}, and {} cannot restore it",
                contents.vmm, proven.vmm
            ));
        } else if let Some(feature) = cpu_features.iter().find(|feature| !offered.contains(feature)) {
            return incompatible(format!(
                "the archive's guest has used a CPU with {feature:.40?}, which this host lacks"
            ));
        }
        let parent = parent.map(|(name, key)| {
            let found = self.templates.store.list().into_iter().find(|found| found.key().as_ref() == Some(&key));
            found.ok_or_else(|| Code::TemplateNotFound.error(format!("the archive is thin; export the template {name:.140?} where it was made, and import that first")))
        });
        let holder = parent.transpose()?;
        let parent = holder.clone();
        let parent = blocking(move || parent.map(|parent| parent.checkpoint()).transpose()).await?;
        let shape = Blueprint {
            vcpus: profile.shape.vcpus,
            memory: profile.shape.memory,
            agent: profile.agent,
            ..Blueprint::default()
        };
        let sandbox = sandbox.map(|(own, is_paused)| {
            let timers = own.timers.for_a_copy();
            (
                SandboxRecord {
                    created_at: timestamp(),
                    backend: Backend::Microvm,
                    vmm,
                    profile,
                    timers,
                    ..own
                },
                is_paused,
            )
        });
        let checked =
            record.profile.check().and_then(|()| sandbox.iter().try_for_each(|(record, _)| record.check()));
        let checked =
            checked.and_then(|()| Ok(record.gateway.iter().try_for_each(torpor_gateway::Policy::check)?));
        let checked = checked.and_then(|()| contents.check(shape, parent.as_ref()));
        checked.map_err(|error| refusal(format!("{error:#}")))?;

        // What a thin archive holds is written twice.
        let space =
            self.sandboxes.scheduler.hold_disk(contents.data_bytes * if parent.is_some() { 2 } else { 1 })?;
        let (draft, threshold) = (self.templates.draft(record).await?, self.config.snapshots.merge_threshold);
        let draft = blocking(move || {
            let (vm_dir, _held) = (draft.0.vm_dir(), (space, holder));
            parent.iter().try_for_each(|parent| parent.verify(Depth::Full))?;
            let mut checkpoint = contents.unpack(rest, &vm_dir, parent.as_ref(), threshold)?;
            checkpoint.commit()?;
            checkpoint.merge_now(&proven, threshold)?;
            vm_dir.sweep().map(|()| draft)
        })
        .await?;
        let Some((record, is_paused)) = sandbox else {
            return Ok(Imported::Template(self.templates.publish(draft, false).await?));
        };
        Ok(Imported::Sandbox(self.factory.revive(draft, record, is_paused).await?.into()))
    }
}
