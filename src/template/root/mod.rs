//! A template's root image: from a directory, an archive, a container image or a saved guest, with the kernel's modules.

mod archive;
mod container;
mod crowds;
mod inodes;
mod saved;
mod tree;

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, anyhow, ensure};
use fs_err as fs;
use sha2::{Digest, Sha256};
use torpor_common::files;
use torpor_snapshot::{Checkpoint, VmDir};
use torpor_system::{
    error::{Code, Coded, blame_full_disk},
    find_tool,
};

pub use self::{
    archive::{Attributes, is_archive, sha256},
    saved::files_of,
    tree::{Allowance, Tree},
};
use self::{container::Container, crowds::Shards, inodes::Numbered, tree::Role};
use super::{Defaults, Progress, Store, ext4, modules::Modules};

/// Raised whenever the same input would give another root.
const METHOD: u32 = 1;

#[derive(Clone, Copy)]
pub enum Source<'a> {
    /// A directory or a tar archive.
    Files(&'a Path),
    /// The same, and which of the images in it.
    Container(&'a Path, Option<&'a str>),
    /// The files of a saved guest, and what tells it from any other. They include its kernel's modules.
    Guest(&'a Checkpoint, &'a str),
}

#[derive(Default)]
pub struct Made {
    pub defaults: Defaults,
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    /// Roots with the same key have the same files.
    pub key: Option<String>,
    /// What was left out.
    pub notes: Vec<String>,
}

pub struct Maker<'a> {
    pub vm_dir: &'a VmDir,
    pub modules: Option<&'a Modules>,
    /// Where an equal root may be already.
    pub store: &'a Store,
    pub progress: &'a Progress,
    pub allowance: &'a Allowance,
}

impl Maker<'_> {
    pub fn make(&self, source: Source) -> anyhow::Result<Made> {
        fs::create_dir(self.scratch(""))?;
        let mut made = Made::default();
        match source {
            Source::Files(dir) if dir.is_dir() && crowds::find(dir)?.is_empty() => {
                self.pack(dir, true).and_then(|()| self.add_modules(dir))?
            }
            // The user's own directories must not be split, so this works on a copy.
            Source::Files(dir) if dir.is_dir() => {
                let archive = self.scratch("root.tar");
                archive_of(dir, &archive)?;
                self.share_or_unpack(None, |tree| unpack(&archive, tree), &mut made)?;
            }
            Source::Files(archive) => {
                let fill = |tree: &mut Tree| unpack(archive, tree);
                self.share_or_unpack(Some(sha256(archive)?), fill, &mut made)?;
            }
            Source::Container(path, tag) => {
                (self.progress)("reading the image");
                let unusable = || Code::BadRequest.with(format!("cannot use the image {}", path.display()));
                let mut layout = Tree::at(path.into());
                if !path.is_dir() {
                    layout = Tree::create(self.scratch("layout"), self.allowance)?;
                    unpack(path, &mut layout)?;
                }
                let container = Container::find(&layout, tag).with_context(unusable)?;
                let fill = |tree: &mut Tree| {
                    container.unpack(&layout, tree, self.progress).with_context(unusable)?;
                    Ok(files::remove(&self.scratch("layout"))?)
                };
                self.share_or_unpack(container.identity(), fill, &mut made)?;
                (made.defaults, made.entrypoint, made.cmd) =
                    (container.defaults, container.entrypoint, container.cmd);
            }
            Source::Guest(checkpoint, identity) => {
                self.share_or_unpack(
                    Some(identity.into()),
                    |tree| tree.read_guest(checkpoint, true),
                    &mut made,
                )?;
            }
        }
        files::remove(&self.scratch(""))?;
        Ok(made)
    }

    fn scratch(&self, name: &str) -> PathBuf {
        self.vm_dir.dir().join("scratch").join(name)
    }

    fn share_or_unpack(
        &self,
        identity: Option<String>,
        fill: impl FnOnce(&mut Tree) -> anyhow::Result<()>,
        made: &mut Made,
    ) -> anyhow::Result<()> {
        let modules = self.modules.map(Modules::identity).transpose()?;
        made.key =
            identity.map(|identity| hex::encode(Sha256::digest(format!("{METHOD} {identity} {modules:?}"))));
        if let Some((name, other)) = made.key.as_ref().and_then(|key| self.store.with_root(key)) {
            (self.progress)(&format!("sharing the root of {name}"));
            return Ok(fs::hard_link(other, self.vm_dir.new_root())?);
        }
        (self.progress)("unpacking the root");
        let mut tree = Tree::create(self.scratch("tree"), self.allowance)?;
        fill(&mut tree)?;
        let (dir, devices) = (tree.dir.clone(), &tree.devices_left_out);
        made.notes.extend(
            devices
                .first()
                .map(|first| format!("left out {} device nodes, such as {first:?}", devices.len())),
        );
        let shards = Shards::split(&dir)?;
        let numbered = Numbered::stamp(tree)?;
        self.pack(&dir, false)?;
        fs::create_dir(self.scratch("attributes"))?;
        let (inodes, notes) = numbered.apply(&self.vm_dir.new_root(), &self.scratch("attributes"))?;
        made.notes.extend(notes);
        shards.join(&self.vm_dir.new_root(), &self.scratch(""), &inodes)?;
        self.add_modules(&dir)
    }

    /// `is_as_given` says that the files have the guest's attributes on the host.
    fn pack(&self, tree: &Path, is_as_given: bool) -> anyhow::Result<()> {
        if fs::symlink_metadata(tree.join("bin")).is_err() {
            return Err(Code::BadRequest.error(
                "the root has no /bin, so it could run no shell; its top level must be the file system's own, and a container image takes --image",
            ));
        }
        (self.progress)("packing the root");
        ext4::make_root(&self.vm_dir.new_root(), tree, self.modules.map(|modules| &*modules.dir), is_as_given)
    }

    fn add_modules(&self, tree: &Path) -> anyhow::Result<()> {
        // mke2fs adds this, and a container has none.
        let mut commands =
            String::from(if tree.join("lost+found").exists() { "" } else { "rmdir lost+found\n" });
        commands.extend(self.modules.map(|modules| modules.copy_commands(&self.scratch(""))).transpose()?);
        match ext4::edit(&self.vm_dir.new_root(), &self.scratch(""), &commands)?.complaints.first() {
            Some(words) => {
                Err(blame_full_disk(anyhow!("cannot add the kernel's modules: {words}"), self.vm_dir.dir()))
            }
            None => Ok(()),
        }
    }
}

/// Text that is the same only for equal images.
pub fn identify_image(path: &Path, tag: Option<&str>) -> anyhow::Result<String> {
    if !path.is_dir() {
        return Ok(sha256(path)?);
    }
    Container::find(&Tree::at(path.into()), tag)?.fingerprint().context("the image has no diff_ids")
}

fn unpack(archive: &Path, tree: &mut Tree) -> anyhow::Result<()> {
    let refusal = || -> Coded {
        Code::BadRequest.with(format!("cannot unpack {} as a tar archive", archive.display()))
    };
    tree.unpack(archive, Role::Plain).map(drop).with_context(refusal)
}

fn archive_of(dir: &Path, archive: &Path) -> anyhow::Result<()> {
    let mut tar = Command::new(find_tool("tar", "tar")?);
    tar.args(["--format=posix", "--sparse", "--numeric-owner", "--xattrs", "--xattrs-include=*", "-cf"]);
    let output = tar.arg(archive).arg("-C").arg(dir).arg(".").env_remove("TAR_OPTIONS").output()?;
    ensure!(output.status.success(), "tar failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}
