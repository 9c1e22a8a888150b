//! Versioned JSON files, and making files survive a power cut.

use std::{
    io::{self, BufReader, Read, Seek, Write},
    os::fd::{AsFd, AsRawFd},
    path::{Path, PathBuf},
};

use fs_err as fs;
use serde::{
    Deserialize, Serialize,
    de::{DeserializeOwned, Error, IgnoredAny},
};
use torpor_common::files::remove;

/// Only the manifest of a large, scattered diff is longer than this.
const USUAL_LENGTH: u64 = 1 << 20;

/// A type that is stored as a JSON object, with its version in the key `format`.
pub trait Stored: Serialize + DeserializeOwned + Plausible {
    /// Raised whenever an older torpor could misread the file.
    const FORMAT: u32;
    /// Whether it is written with a checksum, in the key `checksum`. One that has none is taken as it is.
    const HAS_CHECKSUM: bool = false;
}

/// Damage can leave a file that still parses.
pub trait Plausible {
    /// Refuses what torpor would never have written, and could not safely act on.
    fn check(&self) -> anyhow::Result<()>;
}

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    /// The file may be whole.
    #[error("cannot read {}", .0.display())]
    Unread(PathBuf, #[source] io::Error),
    #[error("{} is missing", .0.display())]
    Missing(PathBuf, #[source] io::Error),
    #[error("{} is damaged", .0.display())]
    Damaged(PathBuf, #[source] serde_json::Error),
    #[error("{} has format {found}, and this torpor reads up to {known}; upgrade torpor", path.display())]
    Newer { path: PathBuf, found: u32, known: u32 },
}

impl LoadError {
    /// Whether this proves that the file is not as torpor wrote it.
    pub fn is_damage(&self) -> bool {
        matches!(self, Self::Missing(..) | Self::Damaged(..))
    }
}

pub fn load<T: Stored>(path: &Path) -> Result<T, LoadError> {
    #[derive(Deserialize)]
    struct Header {
        format: u32,
        checksum: Option<String>,
    }
    let damaged = |cause| LoadError::Damaged(path.to_owned(), cause);
    let unread = |cause: io::Error| match cause.raw_os_error() {
        Some(libc::ENOENT | libc::ENOTDIR | libc::ELOOP) => LoadError::Missing(path.to_owned(), cause),
        _ => LoadError::Unread(path.to_owned(), cause),
    };
    let found = std::fs::metadata(path).map_err(unread)?;
    if !found.is_file() {
        return Err(damaged(Error::custom("it is not a regular file")));
    }
    let (mut file, mut bytes) = (std::fs::File::open(path).map_err(unread)?, Vec::new());
    // Gigabytes of junk are refused without being held in memory.
    if found.len() > USUAL_LENGTH {
        serde_json::from_reader::<_, IgnoredAny>(BufReader::new(&mut file))
            .map_err(|cause| if cause.is_io() { unread(cause.into()) } else { damaged(cause) })?;
        file.rewind().map_err(unread)?;
    }
    file.read_to_end(&mut bytes).map_err(unread)?;
    // An editor may have added this to a record that was mended by hand.
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    let Header { format, checksum } = serde_json::from_slice(bytes).map_err(damaged)?;
    if format > T::FORMAT {
        return Err(LoadError::Newer { path: path.to_owned(), found: format, known: T::FORMAT });
    }
    if checksum.is_some() && checksum != Some(checksum_of(bytes).map_err(damaged)?) {
        return Err(damaged(Error::custom("its checksum is wrong; once it is mended, delete that key")));
    }
    let value: T = serde_json::from_slice(bytes).map_err(damaged)?;
    value.check().map_err(|flaw| damaged(Error::custom(flaw)))?;
    Ok(value)
}

/// The contents of a value's file.
pub fn encode<T: Stored>(value: &T) -> io::Result<Vec<u8>> {
    #[derive(Serialize)]
    struct Versioned<'a, T> {
        format: u32,
        #[serde(skip_serializing_if = "Option::is_none")]
        checksum: Option<String>,
        #[serde(flatten)]
        value: &'a T,
    }
    let with = |checksum| serde_json::to_vec(&Versioned { format: T::FORMAT, checksum, value });
    Ok(if T::HAS_CHECKSUM { with(Some(checksum_of(&with(None)?)?)) } else { with(None) }?)
}

/// Of what it says, however that is laid out.
fn checksum_of(json: &[u8]) -> serde_json::Result<String> {
    let mut value: serde_json::Value = serde_json::from_slice(json)?;
    value.as_object_mut().map(|fields| fields.remove("checksum"));
    value.sort_all_objects();
    Ok(format!("{:016x}", twox_hash::XxHash3_64::oneshot(value.to_string().as_bytes())))
}

/// Writes a file that does not exist yet. It is not durable until it and its directory are synced.
pub fn create<T: Stored>(path: &Path, value: &T) -> io::Result<fs::File> {
    let mut file = fs::File::create_new(path)?;
    file.write_all(&encode(value)?)?;
    // rsync takes a file to be unchanged if its length and the second of its time are, and this may be replaced many
    // times in a second. So it gets a random time, from the years 2000 to 2016.
    let seconds = 946_684_800 + u32::from_ne_bytes(torpor_common::random()) % (1 << 29);
    file.file().set_modified(std::time::UNIX_EPOCH + std::time::Duration::from_secs(seconds.into()))?;
    Ok(file)
}

/// Where [`replace`] writes first, and so what a crash may leave.
pub fn draft_of(path: &Path) -> PathBuf {
    path.with_extension("draft")
}

/// Replaces a file atomically and durably. After a failure it holds either the old value or the new.
pub fn replace<T: Stored>(path: &Path, value: &T) -> io::Result<()> {
    let draft = draft_of(path);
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
    // The scheduler allows an I/O slot this many descriptors.
    paths.chunks(8).try_for_each(sync_together)
}

fn sync_together(paths: &[PathBuf]) -> io::Result<()> {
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
