//! Export and import. Both work on a draft, which is removed whatever happens.

use std::{
    io::{Read, Write},
    sync::Arc,
};

use serde::{Deserialize, Serialize};
use torpor_snapshot::{
    VmDir,
    archive::{self, Contents, is_shared, refusal},
};
use torpor_system::{blocking, detached, durable::Plausible, error::Code, fault, timestamp};
use torpor_vmm::Blueprint;

use super::{Handle, SandboxInfo, Services, handle::Original, record::SandboxRecord};
use crate::{
    backend::Backend,
    template::{Draft, Template, TemplateRecord},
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
    draft: Draft,
    parent: Option<Arc<Template>>,
}

impl Export {
    /// This blocks.
    pub fn write(self, to: impl Write) -> anyhow::Result<()> {
        let parent = self.parent.as_ref().map(|parent| parent.vm_dir());
        self.header.contents.write(&self.header, &self.draft.0.vm_dir(), parent.as_ref(), to)
    }
}

impl Services {
    /// Leaves its subject as it was.
    pub async fn export(self: &Arc<Self>, subject: Subject, is_thin: bool) -> anyhow::Result<Export> {
        let service = self.clone();
        detached(async move {
            let (templates, scheduler) = (&service.templates, &service.sandboxes.scheduler);
            let (draft, mut template, sandbox) = match subject {
                Subject::Sandbox(sandbox) => {
                    sandbox.record().backend.check_saves("export")?;
                    let (draft, Original { record, is_paused }) =
                        templates.capture(&sandbox, String::new()).await?;
                    (draft.clone(), draft.0.record.clone(), Some(((*record).clone(), is_paused)))
                }
                Subject::Template(template) => {
                    if is_thin && template.record.sandbox.is_none() {
                        return Err(
                            Code::BadRequest.error("a built template is what a thin archive leaves out")
                        );
                    }
                    let _space = scheduler.hold_disk(template.vm_dir().copy_cost())?;
                    let (draft, mut record) =
                        (templates.draft(template.record.clone()).await?, template.record.clone());
                    record.name.truncate(if record.name == template.id().as_str() { 0 } else { usize::MAX });
                    blocking(move || {
                        template.vm_dir().clone_to(&draft.0.vm_dir()).map(|()| (draft, record, None))
                    })
                    .await?
                }
            };
            template.root_key = None;
            let origin = sandbox.as_ref().map(|(record, _)| record.template.as_str());
            let parent = is_thin.then(|| service.parent_of(&draft.0, origin)).transpose()?;
            let _space = scheduler.hold_disk(template.profile.shape.memory.0)?;
            let _slot = scheduler.slot().await;
            blocking(move || {
                let contents =
                    Contents::of(&draft.0.vm_dir(), parent.as_ref().map(|parent| parent.vm_dir()).as_ref())?;
                fault::step("export.merged")?;
                let named =
                    parent.as_ref().and_then(|parent| Some((parent.record.name.clone(), parent.key()?)));
                let header = Header {
                    template,
                    sandbox,
                    parent: named,
                    cpu_features: contents.vmm.cpu_features(),
                    contents,
                };
                Ok(Export { header, draft, parent })
            })
            .await
        })
        .await
    }

    /// The built template that a copy has most in common with.
    fn parent_of(&self, copy: &Template, origin: Option<&str>) -> anyhow::Result<Arc<Template>> {
        let shares = |file, other: &Template| is_shared(file, &copy.vm_dir(), &other.vm_dir());
        let fits = |other: &Arc<Template>| {
            other.record.profile.shape == copy.record.profile.shape
                && shares(VmDir::root, other)
                && other.key().is_some()
        };
        let likeness = |other: &Arc<Template>| {
            (shares(VmDir::base, other), shares(VmDir::boot, other), origin == Some(&other.record.name))
        };
        let found = self.templates.store.list().into_iter().filter(fits).max_by_key(likeness);
        found.ok_or_else(|| {
            Code::TemplateNotFound
                .error("the template that it came from is gone, so it cannot be exported thin")
        })
    }

    /// `name` is for a template or a snapshot, in place of its own.
    pub async fn import(
        &self,
        from: impl Read + Send + 'static,
        name: Option<String>,
    ) -> anyhow::Result<Imported> {
        let (header, rest) = blocking(move || archive::open::<Header, _>(from)).await?;
        let Header { template, sandbox, parent, cpu_features, mut contents } = header;
        if name.is_some() && sandbox.is_some() {
            return Err(Code::BadRequest.error("the archive holds a sandbox, which has no name"));
        }
        let name = name.or(sandbox.is_none().then(|| template.name.clone())).unwrap_or_default();
        let (_, proven) = self.binaries().for_release(&contents.vmm).await?;
        let (vmm, profile) = (proven.vmm.name.clone(), template.profile.clone());
        let record =
            TemplateRecord { name, created_at: timestamp(), vmm: vmm.clone(), root_key: None, ..template };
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
        let parent = parent.transpose()?;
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
        let checked = checked
            .and_then(|()| contents.check(shape, parent.as_ref().map(|parent| parent.vm_dir()).as_ref()));
        checked.map_err(|error| refusal(format!("{error:#}")))?;

        // A thin archive's memory is written twice.
        let copies =
            parent.as_ref().map_or(0, |parent| parent.vm_dir().copy_cost() + record.profile.shape.memory.0);
        let space = self.sandboxes.scheduler.hold_disk(contents.data_bytes + copies)?;
        let (draft, threshold) = (self.templates.draft(record).await?, self.config.snapshots.merge_threshold);
        let draft = blocking(move || {
            let (vm_dir, _space) = (draft.0.vm_dir(), space);
            parent.iter().try_for_each(|parent| torpor_snapshot::verify_in_full(&parent.vm_dir()))?;
            contents.unpack(rest, &vm_dir, parent.as_ref().map(|parent| parent.vm_dir()).as_ref())?;
            torpor_snapshot::prepare(&vm_dir, &proven, threshold)?;
            vm_dir.sync_snapshot()?;
            anyhow::Ok(draft)
        })
        .await?;
        let Some((record, is_paused)) = sandbox else {
            return Ok(Imported::Template(self.templates.publish(draft, false).await?));
        };
        Ok(Imported::Sandbox(self.factory.revive(draft, record, is_paused).await?.into()))
    }
}
