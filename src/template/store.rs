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
};

use anyhow::Context;

use super::{Defaults, Record};
use crate::{
    host::{
        entry::Entry,
        error::{Code, Coded},
        fault,
        id::Id,
        lock,
    },
    snapshot::Image,
};

#[derive(Debug)]
pub struct Template {
    entry: Entry,
    pub record: Record,
    /// Whether the files stay when this is dropped.
    kept: AtomicBool,
}

/// A template that has no place in the store yet, and is deleted unless it gets one.
#[derive(Clone)]
pub struct Draft(pub Arc<Template>);

pub struct Store {
    dir: PathBuf,
    by_name: Mutex<BTreeMap<String, Arc<Template>>>,
    /// Held across the disk writes that change which names exist.
    naming: Mutex<()>,
}

impl Template {
    pub fn id(&self) -> &Id {
        &self.entry.id
    }

    pub fn image(&self) -> Image {
        Image::at(self.entry.dir.join("vm"))
    }

    fn condemn(&self) -> io::Result<()> {
        self.entry.condemn()?;
        self.kept.store(false, Ordering::Relaxed);
        Ok(())
    }
}

impl Draft {
    /// Adds what is known only once the root is unpacked. Nothing else may hold the draft yet.
    pub fn set_defaults(&mut self, defaults: Defaults) -> anyhow::Result<()> {
        let template = Arc::get_mut(&mut self.0).context("the draft is in use")?;
        template.record.traits.defaults = defaults;
        Ok(template.entry.amend(&template.record)?)
    }
}

impl Drop for Template {
    fn drop(&mut self) {
        if !*self.kept.get_mut()
            && let Err(error) =
                tokio::task::block_in_place(|| self.entry.condemn().and_then(|()| self.entry.remove()))
        {
            tracing::warn!("cannot remove a template's files until the next start: {error}");
        }
    }
}

impl Store {
    /// Loads every template, and sweeps up what a crash left half made or half replaced.
    pub fn open(dir: PathBuf) -> anyhow::Result<Self> {
        let mut found = Vec::new();
        for entry in Entry::list(&dir)? {
            if entry.is_rubbish() {
                entry.remove()?;
                continue;
            }
            match entry.load() {
                Ok(record) => found.push(Arc::new(Template { entry, record, kept: true.into() })),
                Err(error) => tracing::error!("skipping a template: {:#}", anyhow::Error::from(error)),
            }
        }
        found.sort_by(|a, b| a.record.created_at.cmp(&b.record.created_at));
        let mut by_name = BTreeMap::new();
        for template in found {
            if let Some(replaced) = by_name.insert(template.record.name.clone(), template) {
                replaced.condemn()?;
            }
        }
        Ok(Self { dir, by_name: by_name.into(), naming: Mutex::default() })
    }

    pub fn list(&self) -> Vec<Arc<Template>> {
        lock(&self.by_name).values().cloned().collect()
    }

    /// Finds a template by name or by id.
    pub fn get(&self, name: &str) -> Result<Arc<Template>, Coded> {
        let by_name = lock(&self.by_name);
        let found =
            by_name.get(name).or_else(|| by_name.values().find(|template| template.id().as_str() == name));
        found.cloned().ok_or_else(|| {
            Code::TemplateNotFound.with(format!(
                "there is no template or snapshot {name:.140?}; see `torpor template ls`, or make one with \
                 `torpor template build`"
            ))
        })
    }

    pub fn check_vacant(&self, name: &str) -> anyhow::Result<()> {
        match self.get(name) {
            Ok(_) => Err(Code::Conflict.error(format!(
                "a template or snapshot is named {name:?} already; remove it, or ask to replace it"
            ))),
            Err(_) => Ok(()),
        }
    }

    /// Makes a directory for a new template. One with an empty name is named by its id.
    pub fn draft(&self, mut record: Record) -> io::Result<Draft> {
        let entry = Entry::fresh(&self.dir);
        if record.name.is_empty() {
            record.name = entry.id.to_string();
        }
        let draft = Draft(Arc::new(Template { entry, record, kept: false.into() }));
        draft.0.entry.begin(&draft.0.record)?;
        Ok(draft)
    }

    /// Gives a draft, whose snapshot directory is durable already, its name.
    pub fn publish(&self, Draft(template): Draft, replace: bool) -> anyhow::Result<Arc<Template>> {
        template.image().sync_surroundings()?;
        fault::step("template.synced")?;
        let _naming = lock(&self.naming);
        if !replace {
            self.check_vacant(&template.record.name)?;
        }
        template.entry.commit()?;
        template.entry.sync()?;
        fault::step("template.committed")?;
        template.kept.store(true, Ordering::Relaxed);
        let replaced = lock(&self.by_name).insert(template.record.name.clone(), template.clone());
        if let Some(Err(error)) = replaced.map(|replaced| replaced.condemn()) {
            tracing::warn!("cannot remove a replaced template until the next start: {error}");
        }
        Ok(template)
    }

    pub fn remove(&self, name: &str) -> anyhow::Result<()> {
        let _naming = lock(&self.naming);
        let template = self.get(name)?;
        template.condemn()?;
        lock(&self.by_name).remove(&template.record.name);
        Ok(())
    }
}
