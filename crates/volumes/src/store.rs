//! This host's volumes, by name.

use std::{
    collections::BTreeMap,
    os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    process::Command,
    sync::{Arc, Mutex},
};

use fs_err as fs;
use torpor_common::lock;
use torpor_system::{
    durable::{self, Plausible},
    entry::Entry,
    error::{Code, warn},
    size::Size,
    timestamp,
};

use crate::{Settings, Volume, VolumeRecord};

/// Says whether the state directory's file system can spare that many bytes.
type HasRoom = Box<dyn Fn(u64) -> bool + Send + Sync>;

/// Its methods block.
pub struct Volumes {
    dir: PathBuf,
    pub(crate) settings: Settings,
    /// The state directory's file system.
    pub(crate) device: u64,
    pub(crate) has_room: HasRoom,
    pub(crate) by_name: Mutex<BTreeMap<String, Arc<Volume>>>,
    /// Held while one is created, so that two do not get one name.
    creating: Mutex<()>,
}

impl Volumes {
    /// Removes what crashes have left, and writes nothing until there is a volume.
    pub fn open(state_dir: &Path, settings: Settings, has_room: HasRoom) -> anyhow::Result<Arc<Self>> {
        settings.check(&fs::canonicalize(state_dir)?)?;
        let (dir, mut by_name) = (state_dir.join(crate::DIR), BTreeMap::new());
        for entry in if dir.exists() { Entry::list(&dir)? } else { Vec::new() } {
            if entry.is_rubbish() {
                warn(Self::discard(&entry), "cannot tidy up");
                continue;
            }
            match entry.load::<VolumeRecord>() {
                Ok(record) => drop(by_name.insert(record.name.clone(), Volume::new(entry, record))),
                Err(damage) if damage.is_damage() => warn::<()>(Err(damage), "a volume is not listed"),
                Err(error) => return Err(error.into()),
            }
        }
        let device = fs::metadata(state_dir)?.dev();
        Ok(Arc::new(Self {
            dir,
            settings,
            device,
            has_room,
            by_name: by_name.into(),
            creating: Mutex::default(),
        }))
    }

    pub fn list(&self) -> Vec<Arc<Volume>> {
        lock(&self.by_name).values().cloned().collect()
    }

    /// By its name or its id.
    pub fn get(&self, name: &str) -> anyhow::Result<Arc<Volume>> {
        let all = lock(&self.by_name);
        let found = all.get(name).or_else(|| all.values().find(|volume| volume.id().as_str() == name));
        let missing = || format!("there is no volume {name:.140?}; see `torpor volume ls`");
        found.cloned().ok_or_else(|| Code::VolumeNotFound.error(missing()))
    }

    /// With no name, it is named by its id.
    pub fn create(&self, name: Option<String>, size: Option<Size>) -> anyhow::Result<Arc<Volume>> {
        let (_turn, entry) = (lock(&self.creating), Entry::fresh(&self.dir));
        let name = name.unwrap_or(entry.id.to_string());
        let record = VolumeRecord { name, created_at: timestamp(), size: size.unwrap_or(self.settings.size) };
        record.check()?;
        if self.get(&record.name).is_ok() {
            return Err(Code::Conflict.error(format!("there is a volume {:?} already", record.name)));
        }
        anyhow::ensure!(
            (self.has_room)(0),
            Code::NoDiskSpace.with("the host's disk has no room for a volume")
        );
        let volume = Volume::new(entry, record);
        let store = || {
            std::fs::DirBuilder::new().recursive(true).mode(0o700).create(&self.dir)?;
            durable::sync_parent(&self.dir)?;
            volume.entry.begin(&volume.record)?;
            fs::create_dir(volume.files())?;
            // Any of a guest's users may write to it. None of the host's can reach it.
            fs::set_permissions(volume.files(), std::fs::Permissions::from_mode(0o777))?;
            durable::sync_all(&[volume.files(), volume.entry.record()])?;
            volume.entry.commit()?;
            volume.entry.sync()
        };
        store().inspect_err(|_| drop(volume.entry.discard()))?;
        lock(&self.by_name).insert(volume.record.name.clone(), volume.clone());
        Ok(volume)
    }

    pub fn remove(&self, name: &str) -> anyhow::Result<()> {
        let volume = self.get(name)?;
        let (name, mut all) = (&volume.record.name, lock(&self.by_name));
        if Arc::strong_count(&volume.users) > 1 {
            let why = format!(
                "the volume {name:?} is mounted; kill the sandboxes that `torpor volume ls` shows for it"
            );
            return Err(Code::Conflict.error(why));
        }
        volume.entry.condemn()?;
        all.retain(|_, listed| !Arc::ptr_eq(listed, &volume));
        drop(all);
        Self::discard(&volume.entry)
    }

    /// Deletes a volume's entry that is rubbish. A guest can nest directories so deeply that `remove_dir_all`, which
    /// recurses, would overflow its stack.
    pub fn discard(entry: &Entry) -> anyhow::Result<()> {
        let removed = Command::new("rm")
            .args(["-rf", "--one-file-system", "--"])
            .arg(entry.dir.join("files"))
            .output()?;
        anyhow::ensure!(removed.status.success(), "cannot remove the files in {}", entry.dir.display());
        Ok(entry.remove()?)
    }
}
