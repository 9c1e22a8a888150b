//! The names of a checkpoint's files, such as `9f2c41d07be3a655-1c0ffee5.pages`.
//!
//! A name has the file's checksum, a random tag and the file's kind. With the tag no directory has a name twice, so
//! a new file cannot replace one that a checkpoint needs, and an old one can be deleted at any time.

use std::{
    fmt, io,
    path::{Path, PathBuf},
    str::FromStr,
};

use anyhow::Context;
use fs_err as fs;
use serde::{Deserialize, Serialize};
use torpor_common::random;

const EXTENSIONS: [(Kind, &str); 6] = [
    (Kind::Base, "mem"),
    (Kind::Pages, "pages"),
    (Kind::Disk, "disk"),
    (Kind::State, "state"),
    (Kind::Root, "root"),
    (Kind::Boot, "boot"),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The RAM that a VMM maps.
    Base,
    /// A layer of RAM.
    Pages,
    /// A layer of the disk.
    Disk,
    /// The devices and vCPUs, as the VMM saved them.
    State,
    /// The read-only root file system.
    Root,
    /// The kernel, for a reboot.
    Boot,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Name {
    pub kind: Kind,
    pub sum: u64,
    tag: u32,
}

impl Name {
    pub fn new(kind: Kind, sum: u64) -> Self {
        Self { kind, sum, tag: u32::from_ne_bytes(random()) }
    }

    pub fn of(path: &Path) -> Option<Self> {
        path.file_name()?.to_str()?.parse().ok()
    }

    pub fn under(self, dir: &Path) -> PathBuf {
        dir.join(self.to_string())
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}-{:08x}.{}", self.sum, self.tag, EXTENSIONS[self.kind as usize].1)
    }
}

impl FromStr for Name {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let parse = || {
            let ((sum, tag), extension) =
                text.split_once('.').and_then(|(stem, end)| Some((stem.split_once('-')?, end)))?;
            let (kind, _) = EXTENSIONS.into_iter().find(|(_, known)| *known == extension)?;
            Some(Self {
                kind,
                sum: u64::from_str_radix(sum, 16).ok()?,
                tag: u32::from_str_radix(tag, 16).ok()?,
            })
        };
        parse()
            .filter(|name| name.to_string() == text)
            .with_context(|| format!("{text:.80?} is no file's name"))
    }
}

impl From<Name> for String {
    fn from(name: Name) -> Self {
        name.to_string()
    }
}

impl TryFrom<String> for Name {
    type Error = anyhow::Error;

    fn try_from(text: String) -> anyhow::Result<Self> {
        text.parse()
    }
}

/// Where a file is written until its checksum is known. It is deleted when this is dropped.
#[derive(Debug)]
pub struct Draft(pub PathBuf);

impl Draft {
    pub fn under(dir: &Path) -> Self {
        Self(dir.join(format!("{}.draft", hex::encode(random::<4>()))))
    }

    pub fn is_one(path: &Path) -> bool {
        path.extension().is_some_and(|extension| extension == "draft")
    }

    pub fn create(&self) -> io::Result<fs::File> {
        fs::File::options().read(true).write(true).create_new(true).open(&self.0)
    }

    pub fn keep_as(mut self, name: Name) -> io::Result<Name> {
        fs::rename(&self.0, self.0.with_file_name(name.to_string()))?;
        self.0.clear();
        Ok(name)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.0);
    }
}
