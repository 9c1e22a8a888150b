//! Choosing the files of a `COPY` or an `ADD`, and writing them as the archive that the guest agent unpacks.

use std::{
    collections::HashMap,
    ffi::{OsStr, OsString},
    io::{self, Write},
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Component, Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, ensure};
use fs_err as fs;
use sha2::{Digest, Sha256};
use tar::{EntryType, Header};
use torpor_dockerfile::{Copying, Origin, Source, has_wildcards, matches};
use torpor_system::blocking;

use super::{Build, context::receive};
use crate::template::{Attributes, Template, Tree, is_archive, sha256};

const LONE_FILE: &str = "file";
/// Links that lead back up can make a few files have very many paths.
const MOST_SOURCES: usize = 200_000;

/// All that one step copies.
pub struct Cargo {
    items: Vec<Item>,
    /// Of the files' names, modes and contents. Their times do not count.
    pub digest: String,
}

/// A file, or a directory whose contents are copied.
struct Item {
    tree: Arc<Tree>,
    path: PathBuf,
    name: OsString,
    keeps_owners: bool,
}

impl Build {
    /// `stage` has the files, unless they came with the build.
    pub(super) async fn gather(
        &mut self,
        copy: &Copying,
        stage: Option<Arc<Template>>,
    ) -> anyhow::Result<Cargo> {
        let (mut items, keeps_owners) = (Vec::new(), stage.is_some());
        for source in &copy.sources {
            let pattern = match source {
                Source::Text { text, .. } => {
                    let tree = self.sources.fresh_tree()?;
                    fs::write(tree.dir.join(LONE_FILE), text)?;
                    items.push(Item::lone(tree, LONE_FILE, 0o644)?);
                    continue;
                }
                Source::Path(url) if copy.is_add && (url.contains("://") || url.starts_with("git@")) => {
                    items.push(self.download(url, copy.checksum.as_deref()).await?);
                    continue;
                }
                Source::Path(pattern) => pattern.clone(),
            };
            ensure!(copy.checksum.is_none(), "--checksum is only for a URL");
            let tree = match (&stage, &copy.origin) {
                (Some(files), _) => self.sources.of_stage(files.clone()).await?,
                (None, Origin::Context(name) | Origin::Stage(name)) => {
                    let archive =
                        self.order.contexts.get(name).context("its files have not been uploaded")?;
                    self.sources.of_archive(archive.clone(), self.order.ignore.clone()).await?
                }
            };
            let searched = tree.clone();
            for (path, name) in blocking(move || find(&searched, &pattern)).await? {
                ensure!(
                    items.len() < MOST_SOURCES,
                    "it has more than {MOST_SOURCES} sources; copy their directory"
                );
                let file = path.clone();
                items.push(if copy.is_add && blocking(move || file.is_file() && is_archive(&file)).await {
                    let tree = self.sources.of_archive(path, Arc::default()).await?;
                    Item { path: tree.dir.clone(), tree, name, keeps_owners: true }
                } else {
                    Item { tree: tree.clone(), path, name, keeps_owners }
                });
            }
        }
        // A stage is known by its snapshot, so its files need not be read twice.
        blocking(move || {
            Ok(Cargo { digest: if keeps_owners { String::new() } else { digest(&items)? }, items })
        })
        .await
    }

    /// The host fetches it, under the rules that the build's steps have.
    async fn download(&self, url: &str, checksum: Option<&str>) -> anyhow::Result<Item> {
        let path = url.split(['?', '#']).next().unwrap_or_default();
        ensure!(
            url.starts_with("http") && !path.ends_with(".git"),
            "torpor adds only an http:// or https:// URL of a file"
        );
        let name = path.splitn(4, '/').nth(3).and_then(|path| Path::new(path).file_name()?.to_str());
        let policy = self.order.policy().apply(Default::default());
        let pieces = Box::pin(self.services.sandboxes.gateway.fetch(policy, url).await?);
        let tree = self.sources.fresh_tree()?;
        receive(&self.services, pieces, &tree.dir.join(LONE_FILE)).await?;
        let item = Item::lone(tree, name.unwrap_or("download"), 0o600)?;
        let file = item.path.clone();
        let found = format!("sha256:{}", blocking(move || sha256(&file)).await?);
        ensure!(
            checksum.is_none_or(|wanted| wanted == found),
            "what was fetched has another checksum, {found}"
        );
        Ok(item)
    }
}

/// The files that a source names, each with the name that it was found under. No link leads out of the tree.
fn find(tree: &Tree, pattern: &str) -> anyhow::Result<Vec<(PathBuf, OsString)>> {
    ensure!(pattern.len() <= 4096, "a source is longer than 4096 bytes");
    let (mut found, mut tried) = (vec![PathBuf::from("/")], 0);
    for part in Path::new(pattern).components() {
        let Some(wild) = part.as_os_str().to_str().filter(|part| has_wildcards(part)) else {
            found
                .iter_mut()
                .for_each(|path| if part == Component::ParentDir { _ = path.pop() } else { path.push(part) });
            continue;
        };
        for dir in std::mem::take(&mut found) {
            for entry in std::fs::read_dir(tree.resolve(&dir)?).into_iter().flatten() {
                let name = entry?.file_name();
                tried += 1;
                ensure!(
                    tried <= MOST_SOURCES,
                    "its wildcards reach more than {MOST_SOURCES} names; copy their directory"
                );
                found.extend(
                    (name == wild || matches(wild, &name.to_string_lossy())?).then(|| dir.join(name)),
                );
            }
        }
    }
    found.sort();
    let named = |path: &PathBuf| Ok((tree.resolve(path)?, path.file_name().unwrap_or_default().to_owned()));
    let mut found: Vec<_> = found.iter().map(named).collect::<anyhow::Result<_>>()?;
    found.retain(|(path, _)| path.exists());
    // As in Docker, a wildcard may match nothing.
    ensure!(
        !found.is_empty() || has_wildcards(pattern),
        "there is no {pattern:.200} to copy, or .dockerignore leaves it out"
    );
    Ok(found)
}

impl Item {
    /// For a tree that holds only [`LONE_FILE`].
    fn lone(mut tree: Tree, name: &str, mode: u32) -> io::Result<Self> {
        let path = tree.dir.join(LONE_FILE);
        tree.record(
            &path,
            Attributes { mode, modified: (fs::metadata(&path)?.mtime(), 0), ..Attributes::default() },
        )?;
        Ok(Self { tree: tree.into(), path, name: name.into(), keeps_owners: false })
    }

    /// Each file in it, with its path from the item, and what the guest is to be told of it.
    fn walk(&self) -> impl Iterator<Item = io::Result<(PathBuf, &Path, std::fs::Metadata, Attributes)>> {
        let all = walkdir::WalkDir::new(&self.path).min_depth(self.path.is_dir().into()).sort_by_file_name();
        all.into_iter().map(|entry| {
            let entry = entry?;
            let found = fs::symlink_metadata(entry.path())?;
            let mut attributes = self.tree.attributes.get(&found.ino()).cloned().unwrap_or_default();
            if !self.keeps_owners {
                // It becomes root's, so it must not run as its owner.
                (attributes.uid, attributes.gid, attributes.mode) = (0, 0, attributes.mode & !0o6000);
            }
            Ok((entry.into_path(), &*self.path, found, attributes))
        })
    }
}

fn digest(items: &[Item]) -> anyhow::Result<String> {
    let mut hash = Sha256::new();
    for item in items {
        hash.update(format!("{:?} {}\n", item.name, item.path.is_dir()));
        for entry in item.walk() {
            let (path, top, found, Attributes { mode, uid, gid, extended, .. }) = entry?;
            let contents =
                (found.is_file().then(|| sha256(&path)).transpose()?, std::fs::read_link(&path).ok());
            let kind = found.mode() & libc::S_IFMT;
            hash.update(format!(
                "{:?}\n",
                (path.strip_prefix(top)?, kind, mode, uid, gid, extended, contents)
            ));
        }
    }
    Ok(hex::encode(hash.finalize()))
}

impl Cargo {
    /// Whether it is one file, which takes the destination's name unless that is a directory.
    pub fn is_one_file(&self) -> bool {
        matches!(&self.items[..], [item] if !item.path.is_dir())
    }

    /// Its paths are from the destination's directory. One file may be given another `name`. This blocks.
    pub fn write(&self, to: impl Write, name: Option<&OsStr>, mode: Option<u32>) -> anyhow::Result<()> {
        let (mut archive, mut first_names) = (tar::Builder::new(to), HashMap::new());
        for item in &self.items {
            for entry in item.walk() {
                let (path, top, found, attributes) = entry?;
                let inside =
                    if path == top { Path::new(name.unwrap_or(&item.name)) } else { path.strip_prefix(top)? };
                let mut header = Header::new_gnu();
                header.set_mode(mode.unwrap_or(attributes.mode));
                header.set_uid(attributes.uid.into());
                header.set_gid(attributes.gid.into());
                header.set_mtime(attributes.modified.0.try_into().unwrap_or_default());
                header.set_size(0);
                let extended = attributes.extended.iter().map(|(name, value)| {
                    (format!("SCHILY.xattr.{}", OsStr::from_bytes(name).display()), value.as_slice())
                });
                // A header's own setter would tidy a link's target, and so change it.
                let target = std::fs::read_link(&path).ok();
                let extended = extended
                    .chain(target.iter().map(|target| ("linkpath".into(), target.as_os_str().as_bytes())));
                let extended = Vec::from_iter(extended);
                archive
                    .append_pax_extensions(extended.iter().map(|(name, value)| (name.as_str(), *value)))?;
                let first = (found.is_file() && found.nlink() > 1)
                    .then(|| first_names.entry(found.ino()).or_insert(inside.to_owned()).clone());
                if let Some(first) = first.filter(|first| first != inside) {
                    header.set_entry_type(EntryType::Link);
                    archive.append_link(&mut header, inside, first)?;
                } else if found.is_file() {
                    header.set_size(found.len());
                    archive.append_data(&mut header, inside, fs::File::open(&path)?)?;
                } else {
                    let other = if target.is_some() { EntryType::Symlink } else { EntryType::Fifo };
                    header.set_entry_type(if found.is_dir() { EntryType::Directory } else { other });
                    archive.append_data(&mut header, inside, io::empty())?;
                }
            }
        }
        Ok(archive.into_inner()?.flush()?)
    }
}
