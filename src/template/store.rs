//! The templates on disk, by name.
//!
//! Sandboxes hold hard links to a template's files, so removing one never disturbs them. Its own
//! directory goes when the last operation that is cloning it lets go.

use std::{
    collections::BTreeMap,
    io,
    path::PathBuf,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::Context;
use torpor_common::{files, in_full, lock};
use torpor_snapshot::{
    Checkpoint, Part, VmDir,
    fsck::{Findings, Kind},
};
use torpor_system::{
    durable,
    entry::Entry,
    error::{Code, Coded, warn},
    fault,
    id::Id,
};

use super::{TemplateRecord, fsck, vm_dir_of};

#[derive(Debug)]
pub struct Template {
    entry: Entry,
    pub record: TemplateRecord,
    /// Whether the files stay when this is dropped.
    kept: AtomicBool,
}

/// A template that has no place in the store yet, and is deleted unless it gets one.
#[derive(Clone)]
pub struct Draft(pub Arc<Template>);

pub struct Store {
    dir: PathBuf,
    by_name: Mutex<BTreeMap<String, Arc<Template>>>,
    /// Those whose records are damaged, so that their names are lost, and what is wrong with each.
    nameless: Mutex<BTreeMap<Id, (Entry, String)>>,
    /// Held across the disk writes that change which names exist.
    naming: Mutex<()>,
}

impl Template {
    pub fn id(&self) -> &Id {
        &self.entry.id
    }

    pub fn vm_dir(&self) -> VmDir {
        vm_dir_of(&self.entry)
    }

    /// This blocks.
    pub fn checkpoint(&self) -> anyhow::Result<Checkpoint> {
        self.vm_dir().open()
    }

    /// Tells a built template from any other, on any host.
    pub fn key(&self) -> Option<String> {
        fsck::key(&self.entry)
    }

    /// Holds all of its files.
    pub fn dir(&self) -> &std::path::Path {
        &self.entry.dir
    }

    fn condemn(&self) -> io::Result<()> {
        self.entry.condemn()?;
        self.kept.store(false, Ordering::Relaxed);
        Ok(())
    }
}

impl Draft {
    /// Adds what was not known when it was begun. Nothing else may hold the draft.
    pub fn amend(&mut self, change: impl FnOnce(&mut TemplateRecord)) -> anyhow::Result<()> {
        let template = Arc::get_mut(&mut self.0).context("the draft is in use")?;
        change(&mut template.record);
        Ok(template.entry.amend(&template.record)?)
    }
}

impl Drop for Template {
    fn drop(&mut self) {
        if !*self.kept.get_mut() {
            warn(
                tokio::task::block_in_place(|| self.entry.discard()),
                "cannot remove a template's files until the next start",
            );
        }
    }
}

impl Store {
    /// Loads every template, and sweeps up what a crash left half made or half replaced.
    pub fn open(dir: PathBuf) -> anyhow::Result<Self> {
        let (rubbish, entries): (Vec<_>, Vec<_>) =
            Entry::list(&dir)?.into_iter().partition(Entry::is_rubbish);
        let (mut found, mut nameless) = (Vec::new(), BTreeMap::new());
        for entry in entries {
            match entry.load() {
                Ok(record) => found.push(Arc::new(Template { entry, record, kept: true.into() })),
                // Its name would pass for vacant, and whatever took the name would replace it.
                Err(error) if !error.is_damage() => return Err(error.into()),
                Err(damage) => {
                    let damage = in_full(damage);
                    tracing::error!("skipping a template: {damage}");
                    nameless.insert(entry.id.clone(), (entry, damage));
                }
            }
        }
        rubbish.iter().for_each(|entry| warn(entry.remove(), "cannot tidy up"));
        found.sort_by(|a, b| a.record.created_at.cmp(&b.record.created_at));
        let mut by_name = BTreeMap::new();
        for template in found {
            if let Some(replaced) = by_name.insert(template.record.name.clone(), template) {
                replaced.condemn()?;
            }
        }
        for template in by_name.values() {
            torpor_system::ask_for_time();
            let opened = template.vm_dir().recover().and_then(|()| template.checkpoint());
            let swept = opened
                .and_then(|checkpoint| checkpoint.restore_holes())
                .and_then(|()| template.vm_dir().sweep());
            warn(swept, &format!("cannot open the template {}", template.record.name));
        }
        Ok(Self { dir, by_name: by_name.into(), nameless: nameless.into(), naming: Mutex::default() })
    }

    /// Whether every template's record could be read.
    pub fn is_whole(&self) -> bool {
        lock(&self.nameless).is_empty()
    }

    /// With the hidden ones.
    pub fn all(&self) -> Vec<Arc<Template>> {
        lock(&self.by_name).values().cloned().collect()
    }

    pub fn list(&self) -> Vec<Arc<Template>> {
        lock(&self.by_name).values().filter(|template| !template.record.is_hidden()).cloned().collect()
    }

    /// The name of the checkpoint of a call. No user can choose such a name.
    pub fn name_of_call(sandbox: &Id, number: u64) -> String {
        format!("{sandbox}/{number}")
    }

    /// The checkpoints of a sandbox's calls, by their numbers.
    pub fn calls_of(&self, sandbox: &Id) -> BTreeMap<u64, Arc<Template>> {
        let by_name = lock(&self.by_name);
        let own = by_name.range(format!("{sandbox}/")..format!("{sandbox}0"));
        own.filter_map(|(_, template)| Some((template.record.call?, template.clone()))).collect()
    }

    /// The name of another size of a template.
    pub fn name_of_size(template: &Id, size: &str) -> String {
        format!("size/{template}/{size}")
    }

    /// A hidden template that is only a cache. This counts as a use of it.
    pub fn cached(&self, name: &str) -> Option<Arc<Template>> {
        let found = lock(&self.by_name).get(name).cloned()?;
        warn(files::touch(found.dir()), "cannot note that a cached template was used");
        Some(found)
    }

    /// Removes the cached templates that have not been used for so long, and the sizes of templates that are gone. This blocks.
    pub fn expire(&self, unused: Duration) {
        for template in self.all().into_iter().filter(|found| found.record.is_cached()) {
            let parent = template.record.name.strip_prefix("size/").and_then(|rest| rest.split('/').next());
            if files::is_unused_for(template.dir(), unused)
                || parent.is_some_and(|id| self.find(id, true).is_err())
            {
                warn(self.remove(template.id().as_str()), "cannot remove a cached template");
            }
        }
    }

    /// Finds a template by name or by id. A cached one may have files that no client is meant to get, so it is left out.
    pub fn get(&self, name: &str) -> Result<Arc<Template>, Coded> {
        self.find(name, false)
    }

    fn find(&self, name: &str, with_cached: bool) -> Result<Arc<Template>, Coded> {
        let by_name = lock(&self.by_name);
        let found =
            by_name.get(name).or_else(|| by_name.values().find(|template| template.id().as_str() == name));
        found.filter(|found| with_cached || !found.record.is_cached()).cloned().ok_or_else(|| {
            let nameless = lock(&self.nameless);
            if let Some((_, damage)) = nameless.get(name) {
                return Code::SnapshotDamaged.with(format!("the template cannot be used: {damage}"));
            }
            let advice = match nameless.values().next() {
                Some((_, damage)) => format!("it may be one whose name is lost: {damage}; see `torpor fsck`"),
                None => "see `torpor template ls`, or make one with `torpor template build`".into(),
            };
            Code::TemplateNotFound.with(format!("there is no template or snapshot {name:.140?}; {advice}"))
        })
    }

    /// The name and the root of a template whose root has this key, and is still as it was built.
    pub fn with_root(&self, key: &str) -> Option<(String, PathBuf)> {
        let is_sound = |template: &Arc<Template>| {
            let mut findings = Findings::default();
            fsck::check(&template.entry, &mut findings).is_some() && !findings.has(Kind::Damaged)
        };
        let found = self
            .list()
            .into_iter()
            .filter(|template| template.record.root_key.as_deref() == Some(key))
            .find(is_sound)?;
        Some((found.record.name.clone(), found.checkpoint().ok()?.file(Part::Root)?))
    }

    pub fn check_vacant(&self, name: &str) -> anyhow::Result<()> {
        match self.get(name) {
            Ok(_) => Err(Code::Conflict.error(format!(
                "a template or snapshot is named {name:?} already; remove it, or ask to replace it"
            ))),
            Err(_) => Ok(()),
        }
    }

    /// Refuses a name that a client who is not an operator may not take from its template.
    pub fn check_replaceable(&self, name: &str) -> anyhow::Result<()> {
        let refusal = || {
            Code::Conflict.error(format!(
                "{name:?} is a snapshot, or a template that an operator built; choose another name"
            ))
        };
        if self.get(name).is_ok_and(|old| !old.record.is_clients) { Err(refusal()) } else { Ok(()) }
    }

    /// Makes a directory for a new template. One with an empty name is named by its id.
    pub fn draft(&self, mut record: TemplateRecord) -> io::Result<Draft> {
        let entry = Entry::fresh(&self.dir);
        if record.name.is_empty() {
            record.name = entry.id.to_string();
        }
        let draft = Draft(Arc::new(Template { entry, record, kept: false.into() }));
        draft.0.entry.begin(&draft.0.record)?;
        Ok(draft)
    }

    /// Gives a draft, whose checkpoint is committed already, its name.
    pub fn publish(&self, Draft(template): Draft, replace: bool) -> anyhow::Result<Arc<Template>> {
        // A build can spare the time to read its files again. A snapshot cannot.
        if template.record.sandbox.is_none() && !template.record.is_hidden() {
            fsck::take_digests(&template.entry)?;
        }
        durable::sync_parent(&template.vm_dir().manifest())?;
        template.entry.sync()?;
        fault::step("template.synced")?;
        let _naming = lock(&self.naming);
        if !replace {
            self.check_vacant(&template.record.name)?;
        } else if template.record.is_clients {
            self.check_replaceable(&template.record.name)?;
        }
        template.entry.commit()?;
        template.entry.sync()?;
        fault::step("template.committed")?;
        template.kept.store(true, Ordering::Relaxed);
        let replaced = lock(&self.by_name).insert(template.record.name.clone(), template.clone());
        replaced.iter().for_each(|replaced| {
            warn(replaced.condemn(), "cannot remove a replaced template until the next start")
        });
        Ok(template)
    }

    pub fn remove(&self, name: &str) -> anyhow::Result<()> {
        let _naming = lock(&self.naming);
        let nameless = lock(&self.nameless).get(name).cloned();
        if let Some((entry, _)) = nameless {
            entry.discard()?;
            lock(&self.nameless).remove(name);
            return Ok(());
        }
        let template = self.find(name, true)?;
        template.condemn()?;
        lock(&self.by_name).remove(&template.record.name);
        Ok(())
    }
}
