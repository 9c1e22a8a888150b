//! Unpacking archives into a directory that no entry can escape.
//!
//! Paths are resolved as if the directory were `/`: a symlink, absolute or not, leads somewhere
//! inside it. Nothing else writes to the directory meanwhile, so what is checked stays true.

use std::{
    collections::HashSet,
    ffi::{OsStr, OsString},
    io::{self, BufReader, Read},
    os::unix::ffi::OsStrExt,
    path::{Component, Path, PathBuf},
};

use anyhow::{Context, bail, ensure};
use fs_err as fs;

use crate::host::durable;

/// As many as Linux follows.
const MOST_LINKS: usize = 40;
const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &str = ".wh..wh..opq";

pub struct Tree(pub PathBuf);

#[derive(Clone, Copy, PartialEq)]
pub enum Archive {
    Plain,
    /// One of a container image's, whose whiteouts delete what earlier layers made.
    Layer,
}

impl Tree {
    pub fn create(dir: PathBuf) -> io::Result<Self> {
        fs::create_dir(&dir).map(|()| Self(dir))
    }

    /// Where `path` leads. The result has no symlink in it, and need not exist.
    pub fn resolve(&self, path: &Path) -> anyhow::Result<PathBuf> {
        let reversed = |path: &Path| -> Vec<OsString> { path.iter().rev().map(Into::into).collect() };
        let (mut at, mut rest, mut links) = (self.0.clone(), reversed(path), 0);
        while let Some(name) = rest.pop() {
            match name.as_bytes() {
                b"/" => at.clone_from(&self.0),
                b"." => {}
                b".." => _ = at != self.0 && at.pop(),
                _ => match std::fs::read_link(at.join(&name)) {
                    Ok(target) => {
                        links += 1;
                        ensure!(links <= MOST_LINKS, "{path:?} has a loop of symlinks");
                        rest.extend(reversed(&target));
                    }
                    Err(_) => at.push(name),
                },
            }
        }
        Ok(at)
    }

    /// Lays a tar archive, which may be compressed, over what is here.
    pub fn unpack(&self, file: &Path, kind: Archive) -> anyhow::Result<()> {
        let (reader, _) = niffler::get_reader(Box::new(BufReader::new(fs::File::open(file)?)))?;
        let mut archive = tar::Archive::new(reader);
        let privileged = nix::unistd::geteuid().is_root();
        archive.set_preserve_permissions(true);
        archive.set_preserve_ownerships(privileged);
        archive.set_unpack_xattrs(privileged);
        // A whiteout spares what its own layer makes, wherever in the layer that comes.
        let mut own = HashSet::new();
        for entry in archive.entries()? {
            let mut entry = entry?;
            let path = entry.path()?.into_owned();
            self.place(&mut entry, &path, kind, &mut own)
                .with_context(|| format!("at its entry {path:?}"))?;
        }
        // A compressed stream's checksum comes last.
        io::copy(&mut archive.into_inner(), &mut io::sink())?;
        Ok(())
    }

    fn place(
        &self,
        entry: &mut tar::Entry<impl Read>,
        path: &Path,
        archive: Archive,
        own: &mut HashSet<PathBuf>,
    ) -> anyhow::Result<()> {
        let Some((dir, name)) = self.split(path)? else { return Ok(()) };
        if let (Archive::Layer, Some(hidden)) = (archive, name.as_bytes().strip_prefix(WHITEOUT)) {
            return Ok(match hidden {
                _ if name == OPAQUE => prune_inside(&dir, own),
                b"" | b"." | b".." => bail!("it is a whiteout of nothing"),
                _ => prune(&dir.join(OsStr::from_bytes(hidden)), own),
            }?);
        }
        let (target, kind) = (dir.join(name), entry.header().entry_type());
        // The guest mounts its own /dev.
        if kind.is_character_special()
            || kind.is_block_special()
            || kind.is_fifo()
            || kind.is_pax_global_extensions()
        {
            return Ok(());
        }
        fs::create_dir_all(&dir)?;
        if !(kind.is_dir() && is_dir(&target)) {
            durable::remove(&target)?;
        }
        if kind.is_hard_link() {
            let original = entry.link_name()?.unwrap_or_default();
            let (dir, name) = self.split(&original)?.context("it is a link to nothing")?;
            fs::hard_link(dir.join(name), &target)?;
        } else {
            entry.unpack(&target)?;
        }
        own.extend(target.ancestors().take_while(|path| *path != self.0).map(Path::to_owned));
        Ok(())
    }

    /// An entry's directory, resolved, and its own name, which is not followed. The root has none.
    fn split<'a>(&self, path: &'a Path) -> anyhow::Result<Option<(PathBuf, &'a OsStr)>> {
        ensure!(
            path.components().all(|part| part != Component::ParentDir),
            "{path:?} leads outside the root"
        );
        let parts = path.parent().zip(path.file_name());
        parts.map(|(parent, name)| Ok((self.resolve(parent)?, name))).transpose()
    }
}

fn is_dir(path: &Path) -> bool {
    fs::symlink_metadata(path).is_ok_and(|found| found.is_dir())
}

fn prune(path: &Path, own: &HashSet<PathBuf>) -> io::Result<()> {
    if own.contains(path) { prune_inside(path, own) } else { durable::remove(path) }
}

fn prune_inside(dir: &Path, own: &HashSet<PathBuf>) -> io::Result<()> {
    if is_dir(dir) { fs::read_dir(dir)?.try_for_each(|child| prune(&child?.path(), own)) } else { Ok(()) }
}
