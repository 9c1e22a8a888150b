//! The files of one mount that the kernel knows, and the path that each was last seen at.

use std::{
    collections::{HashMap, HashSet},
    ffi::{OsStr, OsString},
    io,
    os::unix::ffi::OsStrExt,
};

use nix::errno::Errno;
use torpor_protocol::mounts::{Attributes, Place};

/// FUSE's number for the top directory. Every other file has the id that the host gave it.
pub const TOP: u64 = 1;

#[derive(Default)]
pub struct Nodes {
    all: HashMap<u64, Node>,
    open: HashSet<u64>,
}

#[derive(Default)]
pub struct Node {
    parent: u64,
    name: OsString,
    lookups: u64,
    opens: u64,
    /// Its hidden name, if it was removed while it was open.
    pub held: Option<Vec<u8>>,
    /// The offset up to which its pages have been dropped from the cache since it was opened.
    pub dropped: u64,
}

impl Nodes {
    pub fn get(&mut self, id: u64) -> Option<&mut Node> {
        self.all.get_mut(&id)
    }

    pub fn place(&self, id: u64) -> io::Result<Place> {
        let (mut names, mut at) = (Vec::new(), id);
        while at != TOP {
            // Another sandbox's renames can make the names that were last seen go in a circle.
            let node = self.all.get(&at).filter(|_| names.len() < self.all.len()).ok_or(Errno::ESTALE)?;
            names.push(node.held.as_deref().unwrap_or(node.name.as_bytes()));
            at = if node.held.is_some() { TOP } else { node.parent };
        }
        names.reverse();
        Ok(Place { path: names.join(&b'/').into(), id: (id != TOP).then_some(id) })
    }

    /// Notes that the kernel has been told of a file under that name.
    pub fn found(&mut self, parent: u64, name: &OsStr, file: &Attributes) {
        let node = self.all.entry(file.id).or_default();
        node.lookups += 1;
        // The kernel remembers the directories of the name that a file was opened by, and perhaps of no other.
        if node.opens == 0 || file.links == 1 {
            (node.parent, node.name) = (parent, name.into());
        }
    }

    pub fn forget(&mut self, id: u64, lookups: u64) {
        let Some(node) = self.get(id) else { return };
        node.lookups = node.lookups.saturating_sub(lookups);
        if node.lookups == 0 {
            self.all.remove(&id);
        }
    }

    pub fn moved(&mut self, id: u64, from: (u64, &OsStr), to: (u64, &OsStr)) {
        if let Some(node) = self.get(id).filter(|node| (node.parent, &*node.name) == from) {
            (node.parent, node.name) = (to.0, to.1.into());
        }
    }

    pub fn opened(&mut self, id: u64) {
        self.open.insert(id);
        self.get(id).into_iter().for_each(|node| (node.opens, node.dropped) = (node.opens + 1, 0));
    }

    /// Gives the node if nothing has it open any more.
    pub fn closed(&mut self, id: u64) -> Option<&mut Node> {
        let node = self.all.get_mut(&id)?;
        node.opens = node.opens.saturating_sub(1);
        (node.opens == 0 && self.open.remove(&id)).then_some(node)
    }

    /// The open files for which `holds` is true.
    pub fn open_where(&self, holds: impl Fn(&Node) -> bool) -> Vec<u64> {
        self.open.iter().copied().filter(|id| self.all.get(id).is_some_and(&holds)).collect()
    }

    pub fn open_at(&self, parent: u64, name: &OsStr) -> Vec<u64> {
        self.open_where(|node| node.parent == parent && node.name == name && node.held.is_none())
    }
}
