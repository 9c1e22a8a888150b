//! A directory that comes into being, and ceases to be, in one atomic step.
//!
//! Its record is named `record.tentative` while it is being filled or emptied, and `record.json`
//! in between. So a crash leaves either a whole entry or one that is known to be rubbish, and an
//! entry whose record has merely gone missing is never mistaken for rubbish.

use std::{
    io,
    path::{Path, PathBuf},
};

use fs_err as fs;
use torpor_common::files;

use super::{
    durable::{self, LoadError, Stored},
    id::Id,
};

const RECORD: &str = "record.json";
const TENTATIVE: &str = "record.tentative";

#[derive(Clone, Debug)]
pub struct Entry {
    pub id: Id,
    pub dir: PathBuf,
}

impl Entry {
    /// Names a new entry under `parent`, without touching the disk.
    pub fn fresh(parent: &Path) -> Self {
        let id = Id::random();
        Self { dir: parent.join(id.as_str()), id }
    }

    /// The entries under `parent`. Names that are not ids are left alone.
    pub fn list(parent: &Path) -> io::Result<Vec<Self>> {
        let mut entries = Vec::new();
        for found in fs::read_dir(parent)? {
            let found = found?;
            if let Ok(id) = found.file_name().to_string_lossy().parse() {
                entries.push(Self { id, dir: found.path() });
            }
        }
        Ok(entries)
    }

    pub fn begin(&self, record: &impl Stored) -> io::Result<()> {
        fs::create_dir(&self.dir)?;
        durable::create(&self.dir.join(TENTATIVE), record).map(drop)
    }

    /// Changes the record of an entry that is not committed yet.
    pub fn amend(&self, record: &impl Stored) -> io::Result<()> {
        durable::replace(&self.dir.join(TENTATIVE), record)
    }

    /// Makes the entry exist as far as a restarted daemon is concerned.
    pub fn commit(&self) -> io::Result<()> {
        fs::rename(self.dir.join(TENTATIVE), self.dir.join(RECORD))
    }

    /// Makes the record, committed or not, survive a power cut.
    pub fn sync(&self) -> io::Result<()> {
        sync(&self.dir)
    }

    /// Where the record is, committed or not.
    pub fn record(&self) -> PathBuf {
        self.dir.join(if self.is_rubbish() { TENTATIVE } else { RECORD })
    }

    /// One that cannot be looked at is not.
    pub fn is_rubbish(&self) -> bool {
        self.dir.join(RECORD).try_exists().is_ok_and(|exists| !exists)
            && (self.dir.join(TENTATIVE).exists()
                || fs::read_dir(&self.dir).is_ok_and(|mut files| files.next().is_none()))
    }

    pub fn load<T: Stored>(&self) -> Result<T, LoadError> {
        durable::load(&self.dir.join(RECORD))
    }

    /// Loads the record, committed or not.
    pub fn load_any<T: Stored>(&self) -> Result<T, LoadError> {
        durable::load(&self.record())
    }

    pub fn rewrite(&self, record: &impl Stored) -> io::Result<()> {
        durable::replace(&self.dir.join(RECORD), record)
    }

    /// Marks the entry as rubbish, durably. A rename needs no space, so this works on a full disk.
    pub fn condemn(&self) -> io::Result<()> {
        match fs::rename(self.dir.join(RECORD), self.dir.join(TENTATIVE)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            renamed => renamed.and_then(|()| durable::sync_parent(&self.dir.join(TENTATIVE))),
        }
    }

    /// Deletes an entry, whether or not it is rubbish yet.
    pub fn discard(&self) -> io::Result<()> {
        self.condemn().and_then(|()| self.remove())
    }

    /// Deletes an entry that is rubbish, the mark last.
    pub fn remove(&self) -> io::Result<()> {
        for found in fs::read_dir(&self.dir).into_iter().flatten() {
            let found = found?;
            if found.file_name() != TENTATIVE {
                files::remove(&found.path())?;
            }
        }
        files::remove(&self.dir)
    }
}

/// Makes the entry in `dir` and its record, committed or not, survive a power cut.
pub fn sync(dir: &Path) -> io::Result<()> {
    let records = [RECORD, TENTATIVE].map(|name| dir.join(name)).into_iter().filter(|path| path.exists());
    durable::sync_all(&records.chain([dir.to_owned()]).collect::<Vec<_>>())?;
    durable::sync_parent(dir)
}
