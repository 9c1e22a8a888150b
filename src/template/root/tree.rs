//! Unpacking archives into a directory that no entry can escape.
//!
//! Paths are resolved as if the directory were `/`: a symlink, absolute or not, leads somewhere
//! inside it. Nothing else writes to the directory meanwhile, so what is checked stays true.

use std::{
    collections::{HashMap, HashSet},
    ffi::{OsStr, OsString},
    io,
    os::unix::{
        ffi::OsStrExt,
        fs::{DirBuilderExt, MetadataExt},
    },
    path::{Component, Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, bail, ensure};
use fs_err as fs;
use nix::sys::stat::Mode;
use torpor_common::files;

use super::archive::{Archive, Attributes, Entry, Kind};

/// As many as Linux follows.
const MOST_LINKS: usize = 40;
const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &str = ".wh..wh..opq";

/// Its files are the daemon's own, and plain. What the archives said of each is kept beside them, so
/// the result depends on neither the daemon's rights nor the host's file system.
pub struct Tree {
    pub dir: PathBuf,
    /// By inode.
    pub attributes: HashMap<u64, Attributes>,
    /// Those outside `/dev`, over which the guest mounts its own.
    pub devices_left_out: Vec<PathBuf>,
    pub(super) allowance: Allowance,
    /// The bytes of extended attributes that it has been given, which take memory.
    extended_bytes: usize,
    /// The lengths of the files that it has been given, whose holes take time to read.
    length: u64,
}

/// Is asked before bytes are written to a tree, since a small archive or disk can stand for very many.
#[derive(Clone, Default)]
pub struct Allowance(Option<Arc<dyn Fn(u64) -> anyhow::Result<()> + Send + Sync>>);

impl Allowance {
    pub fn new(spend: impl Fn(u64) -> anyhow::Result<()> + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(spend)))
    }

    pub fn spend(&self, bytes: u64) -> anyhow::Result<()> {
        self.0.as_ref().map_or(Ok(()), |spend| spend(bytes))
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Plain,
    /// One of a container image's, whose whiteouts delete what earlier layers made.
    Layer,
}

impl Tree {
    pub fn at(dir: PathBuf) -> Self {
        Self {
            dir,
            attributes: HashMap::new(),
            devices_left_out: Vec::new(),
            allowance: Allowance::default(),
            extended_bytes: 0,
            length: 0,
        }
    }

    pub fn create(dir: PathBuf, allowance: &Allowance) -> io::Result<Self> {
        std::fs::DirBuilder::new()
            .mode(0o700)
            .create(&dir)
            .map(|()| Self { allowance: allowance.clone(), ..Self::at(dir) })
    }

    /// Where `path` leads. The result has no symlink in it, and need not exist.
    pub fn resolve(&self, path: &Path) -> anyhow::Result<PathBuf> {
        let reversed = |path: &Path| -> Vec<OsString> { path.iter().rev().map(Into::into).collect() };
        let (mut at, mut rest, mut links) = (self.dir.clone(), reversed(path), 0);
        while let Some(name) = rest.pop() {
            match name.as_bytes() {
                b"/" => at.clone_from(&self.dir),
                b"." => {}
                b".." => _ = at != self.dir && at.pop(),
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

    /// Lays a tar archive, which may be compressed, over what is here. Gives its SHA-256, uncompressed.
    pub fn unpack(&mut self, file: &Path, role: Role) -> anyhow::Result<String> {
        let mut archive = Archive::open(file)?;
        // A whiteout spares what its own layer makes, wherever in the layer that comes.
        let mut own = HashSet::new();
        while let Some(entry) = archive.next()? {
            self.place(&mut archive, &entry, role, &mut own)
                .with_context(|| format!("at its entry {:?}", entry.path))?;
        }
        Ok(archive.finish()?)
    }

    /// Unpacks an archive that is no layer of an image.
    pub fn unpack_plain(&mut self, file: &Path) -> anyhow::Result<()> {
        self.unpack(file, Role::Plain).map(drop)
    }

    fn place(
        &mut self,
        archive: &mut Archive,
        entry: &Entry,
        role: Role,
        own: &mut HashSet<PathBuf>,
    ) -> anyhow::Result<()> {
        let Some((dir, name)) = self.split(&entry.path)?.filter(|_| entry.kind != Kind::Label) else {
            return Ok(());
        };
        if let (Role::Layer, Some(hidden)) = (role, name.as_bytes().strip_prefix(WHITEOUT)) {
            return Ok(match hidden {
                _ if name == OPAQUE => prune_inside(&dir, own),
                b"" | b"." | b".." => bail!("it is a whiteout of nothing"),
                _ if !is_dir(&dir) => Ok(()),
                _ => prune(&dir.join(OsStr::from_bytes(hidden)), own),
            }?);
        }
        own.extend(dir.join(name).ancestors().take_while(|path| *path != self.dir).map(Path::to_owned));
        self.allowance.spend(entry.stored_bytes())?;
        self.length = self.length.saturating_add(entry.length());
        ensure!(
            self.allowance.0.is_none() || self.length < 128 << 30,
            "the files' lengths pass the limit of 128 GiB"
        );
        self.add(&entry.path, &entry.kind, &entry.attributes, |to| archive.extract(entry, to))
    }

    /// Puts a file in place of what has its name. If it is a regular one, `write` fills it.
    pub(super) fn add(
        &mut self,
        path: &Path,
        kind: &Kind,
        attributes: &Attributes,
        write: impl FnOnce(&mut fs::File) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let Some((dir, name)) = self.split(path)? else { return Ok(()) };
        self.allowance.spend(crate::template::ext4::BLOCK)?;
        self.extended_bytes +=
            attributes.extended.iter().map(|(name, value)| 64 + name.len() + value.len()).sum::<usize>();
        ensure!(self.extended_bytes <= 256 << 20, "the files' extended attributes pass the limit of 256 MiB");
        let target = dir.join(name);
        self.make_dirs(&dir, attributes.modified)?;
        match kind {
            Kind::Directory if is_dir(&target) => return Ok(self.record(&target, attributes.clone())?),
            Kind::HardLink(original) => {
                let (dir, name) = self.split(original)?.context("it is a link to nothing")?;
                if dir.join(name) != target {
                    files::remove(&target)?;
                    fs::hard_link(dir.join(name), &target)?;
                }
                return Ok(());
            }
            _ => files::remove(&target)?,
        }
        match kind {
            Kind::File => write(&mut fs::File::create_new(&target)?)?,
            Kind::Directory => fs::create_dir(&target)?,
            Kind::Symlink(to) => fs::os::unix::fs::symlink(to, &target)?,
            Kind::Fifo => nix::unistd::mkfifo(&target, Mode::S_IRUSR)?,
            _ => {
                self.devices_left_out.extend((!dir.starts_with(self.dir.join("dev"))).then(|| path.into()));
                return Ok(());
            }
        }
        Ok(self.record(&target, attributes.clone())?)
    }

    /// Makes those that are missing, as root's. `dir` is resolved.
    pub fn make_dirs(&mut self, dir: &Path, modified: (i64, u32)) -> io::Result<()> {
        for missing in Vec::from_iter(dir.ancestors().take_while(|dir| *dir != self.dir && !is_dir(dir)))
            .into_iter()
            .rev()
        {
            fs::create_dir(missing)?;
            self.record(missing, Attributes { mode: 0o755, modified, ..Attributes::default() })?;
        }
        Ok(())
    }

    pub fn record(&mut self, path: &Path, attributes: Attributes) -> io::Result<()> {
        self.attributes.insert(fs::symlink_metadata(path)?.ino(), attributes);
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
    if own.contains(path) { prune_inside(path, own) } else { files::remove(path) }
}

fn prune_inside(dir: &Path, own: &HashSet<PathBuf>) -> io::Result<()> {
    if is_dir(dir) { fs::read_dir(dir)?.try_for_each(|child| prune(&child?.path(), own)) } else { Ok(()) }
}
