//! The merged view that overlayfs gives a guest, with `redirect_dir=on` and `index=on`.

use anyhow::{Context, ensure};

use crate::{
    Files,
    attributes::Attributes,
    volume::{Listing, Node, Volume},
};

pub struct Overlay {
    root: Volume,
    disk: Volume,
    /// The copies of hard-linked files of the root, each named by the original's file handle.
    pub index: Listing,
    /// What every such name starts with: a version, a magic number, a length, flags, a type and the root's UUID.
    handle_prefix: String,
}

/// What a path leads to. Only a directory can be in both layers.
#[derive(Default)]
pub struct Entry<'a> {
    pub upper: Option<Node<'a>>,
    pub lower: Option<Node<'a>>,
}

impl<'a> Entry<'a> {
    /// The file that the guest sees, if there is one.
    pub fn shown(&self) -> Option<&Node<'a>> {
        self.upper.as_ref().or(self.lower.as_ref())
    }

    pub fn is_dir(&self) -> bool {
        self.shown().is_some_and(Node::is_dir)
    }
}

impl Overlay {
    pub fn open(files: Files) -> anyhow::Result<Self> {
        let root = Volume::open(files.root).context("cannot read the root image")?;
        let disk = Volume::open(files.disk).context("cannot read the disk")?;
        let handle_prefix = format!("00fb1d0001{}", hex::encode(root.uuid()));
        let index = child(disk.top()?.child(b"work")?.as_ref(), b"index")?;
        let mut index = index.map(|index| index.list()).transpose()?.unwrap_or_default().as_ref().clone();
        // overlayfs keeps its temporary files here too.
        index.retain(|name, _| !name.starts_with(b"#"));
        let is_known = index.keys().all(|name| name.starts_with(handle_prefix.as_bytes()));
        ensure!(is_known, "the disk's index of hard links does not belong to this root image");
        Ok(Self { root, disk, index: index.into(), handle_prefix })
    }

    pub fn top(&self) -> anyhow::Result<Entry<'_>> {
        let (upper, mut lower) = (self.disk.top()?.child(b"upper")?, self.root.top()?);
        ensure!(upper.iter().chain([&lower]).all(Node::is_dir), "the top of a layer is not a directory");
        // This shows only until the first boot, so it is given what that boot gives `/upper`.
        lower.attributes = Attributes { mode: 0o040_755, ..Default::default() };
        Ok(Entry { upper, lower: Some(lower) })
    }

    /// Follows `ovl_lookup` in Linux's `fs/overlayfs/namei.c`.
    pub fn look_up<'a>(&'a self, parent: &Entry<'a>, name: &[u8]) -> anyhow::Result<Entry<'a>> {
        if !parent.is_dir() {
            return Ok(Entry::default());
        }
        let Some(upper) = child(parent.upper.as_ref(), name)? else {
            let lower = child(parent.lower.as_ref(), name)?.filter(|lower| !is_whiteout(lower));
            return lower.map_or(Ok(Entry::default()), |lower| self.through_index(lower));
        };
        let lower = match upper.marks.redirect.as_deref() {
            _ if !upper.is_dir() || upper.marks.is_opaque => None,
            Some(redirect) => self.follow(parent, redirect)?,
            None => child(parent.lower.as_ref(), name)?,
        };
        Ok(Entry {
            upper: Some(upper).filter(|upper| !is_whiteout(upper)),
            lower: lower.filter(Node::is_dir),
        })
    }

    /// Finds where a renamed directory was: at a path from the top, or under another name in the same parent.
    fn follow<'a>(&'a self, parent: &Entry<'a>, redirect: &[u8]) -> anyhow::Result<Option<Node<'a>>> {
        let check = |name: &[u8]| {
            let is_valid = !matches!(name, b"" | b"." | b"..") && !name.contains(&0) && !name.contains(&b'/');
            ensure!(is_valid, "a renamed directory's redirect is damaged");
            Ok(())
        };
        let Some(path) = redirect.strip_prefix(b"/") else {
            return check(redirect).and_then(|()| child(parent.lower.as_ref(), redirect));
        };
        path.split(|&byte| byte == b'/').try_fold(Some(self.root.top()?), |dir, name| {
            check(name).and_then(|()| child(dir.filter(Node::is_dir).as_ref(), name))
        })
    }

    /// Once a file has been copied up under one of its names, all of its names show the copy.
    fn through_index<'a>(&'a self, lower: Node<'a>) -> anyhow::Result<Entry<'a>> {
        let id = [lower.inode.index.get(), lower.generation].map(u32::to_le_bytes).concat();
        let copy = self.indexed(format!("{}{}", self.handle_prefix, hex::encode(id)).as_bytes())?;
        let Some(copy) = copy else { return Ok(Entry { upper: None, lower: Some(lower) }) };
        let is_sound =
            copy.inode.file_type() == lower.inode.file_type() && !copy.is_dir() && !is_whiteout(&copy);
        ensure!(is_sound, "the disk's index of hard links is damaged");
        Ok(Entry { upper: Some(copy), lower: None })
    }

    pub fn indexed(&self, handle: &[u8]) -> anyhow::Result<Option<Node<'_>>> {
        self.index.get(handle).map(|&copy| self.disk.node(copy)).transpose()
    }
}

fn child<'a>(dir: Option<&Node<'a>>, name: &[u8]) -> anyhow::Result<Option<Node<'a>>> {
    dir.map_or(Ok(None), |dir| dir.child(name))
}

fn is_whiteout(node: &Node) -> bool {
    node.inode.file_type().is_char_dev() && node.attributes.device == 0
}
