//! Versioned JSON files, and making files survive a power cut.

use std::{
    io::{self, Write},
    os::fd::{AsFd, AsRawFd},
    path::{Path, PathBuf},
};

use fs_err as fs;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

/// A type that is stored as a JSON object, with its version in the key `format`.
pub trait Stored: Serialize + DeserializeOwned {
    /// Raised whenever an older torpor could misread the file.
    const FORMAT: u32;
}

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error(transparent)]
    Read(#[from] io::Error),
    #[error("{} is damaged", .0.display())]
    Damaged(PathBuf, #[source] serde_json::Error),
    #[error("{} has format {found}, and this torpor reads up to {known}; upgrade torpor", path.display())]
    Newer { path: PathBuf, found: u32, known: u32 },
}

pub fn load<T: Stored>(path: &Path) -> Result<T, LoadError> {
    #[derive(Deserialize)]
    struct Header {
        format: u32,
    }
    let bytes = fs::read(path)?;
    let damaged = |cause| LoadError::Damaged(path.to_owned(), cause);
    let Header { format } = serde_json::from_slice(&bytes).map_err(damaged)?;
    if format > T::FORMAT {
        return Err(LoadError::Newer { path: path.to_owned(), found: format, known: T::FORMAT });
    }
    serde_json::from_slice(&bytes).map_err(damaged)
}

/// Writes a file that does not exist yet. It is not durable until it and its directory are synced.
pub fn create<T: Stored>(path: &Path, value: &T) -> io::Result<fs::File> {
    #[derive(Serialize)]
    struct Versioned<'a, T> {
        format: u32,
        #[serde(flatten)]
        value: &'a T,
    }
    let mut file = fs::File::create_new(path)?;
    file.write_all(&serde_json::to_vec(&Versioned { format: T::FORMAT, value })?)?;
    Ok(file)
}

/// Replaces a file atomically and durably. After a failure it holds either the old value or the new.
pub fn replace<T: Stored>(path: &Path, value: &T) -> io::Result<()> {
    let draft = path.with_extension("draft");
    remove(&draft)?;
    let written = create(&draft, value).and_then(|file| file.sync_data());
    if let Err(error) = written.and_then(|()| fs::rename(&draft, path)) {
        let _ = fs::remove_file(draft);
        return Err(error);
    }
    sync_parent(path)
}

pub fn sync_parent(path: &Path) -> io::Result<()> {
    fs::File::open(path.parent().unwrap_or(path))?.sync_all()
}

/// Syncs files and directories all at once, so that they share journal commits and cache flushes.
pub fn sync_all(paths: &[PathBuf]) -> io::Result<()> {
    let files = paths.iter().map(fs::File::open).collect::<io::Result<Vec<_>>>()?;
    std::thread::scope(|scope| {
        let syncs =
            files.iter().map(|file| std::thread::Builder::new().spawn_scoped(scope, || file.sync_all()));
        let syncs = syncs.collect::<io::Result<Vec<_>>>()?;
        syncs
            .into_iter()
            .try_for_each(|sync| sync.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}

/// Starts writing a file's dirty pages, so that a later sync has less to wait for.
pub fn start_writeback(file: &impl AsFd) {
    // SAFETY: the descriptor is open, and no memory is passed. Errors resurface at the sync.
    unsafe { libc::sync_file_range(file.as_fd().as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
}

/// Removes a file or a whole tree, if it is there.
pub fn remove(path: &Path) -> io::Result<()> {
    let removed = match fs::symlink_metadata(path) {
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(error) => Err(error),
    };
    removed.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
