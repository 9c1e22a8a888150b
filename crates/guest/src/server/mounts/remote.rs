//! One mount's files, as calls to the host.

use std::{
    ffi::OsStr,
    io,
    os::unix::ffi::OsStrExt,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
};

use bytes::Bytes;
use nix::errno::Errno;
use torpor_common::lock;
use torpor_protocol::mounts::{Action, Answer, Attributes, Call, Mount};

use super::{
    line::{Line, Turn},
    nodes::{Nodes, TOP},
};

/// A file that is read or written from start to end keeps between this much and twice as much in the page cache.
const KEPT: u64 = 2 << 20;

pub struct Remote {
    pub mount: Mount,
    pub nodes: Mutex<Nodes>,
    line: Arc<Line>,
    /// Whether it has been written to since it was last made durable.
    is_dirty: AtomicBool,
    /// Takes a file and a length, and drops that much from the start of its cached pages. A length of 0 is all.
    evictions: mpsc::Sender<(u64, u64)>,
}

impl Remote {
    pub fn new(mount: Mount, line: Arc<Line>, evictions: mpsc::Sender<(u64, u64)>) -> Self {
        Self { mount, nodes: Mutex::default(), line, is_dirty: false.into(), evictions }
    }

    pub fn call(&self, id: u64, action: Action, data: &[u8]) -> io::Result<(Answer, Bytes)> {
        let turn = self.line.turn();
        self.is_dirty.fetch_or(action.writes(), Ordering::Relaxed);
        self.call_in(&turn, id, action, data)
    }

    fn call_in(&self, turn: &Turn, id: u64, action: Action, data: &[u8]) -> io::Result<(Answer, Bytes)> {
        let file = lock(&self.nodes).place(id)?;
        turn.call(
            Call { mount: self.mount.path.clone(), file, action, is_repeat: false },
            data.to_vec().into(),
        )
    }

    pub fn describe(&self, id: u64, action: Action, data: &[u8]) -> io::Result<Attributes> {
        let (Answer::Attributes(file), _) = self.call(id, action, data)? else {
            return Err(Errno::EIO.into());
        };
        let is_held = lock(&self.nodes).get(file.id).is_some_and(|node| node.held.is_some());
        Ok(Attributes { links: file.links.saturating_sub(is_held.into()), ..file })
    }

    /// For an action that finds or makes the entry `name` in the directory `parent`.
    pub fn enter(&self, parent: u64, name: &OsStr, action: Action, data: &[u8]) -> io::Result<Attributes> {
        self.describe(parent, action, data).inspect(|file| lock(&self.nodes).found(parent, name, file))
    }

    pub fn remove(&self, parent: u64, name: &OsStr, is_dir: bool) -> io::Result<()> {
        self.hold_at(parent, name);
        self.call(parent, Action::Remove { name: name.as_bytes().into(), is_dir }, &[]).map(drop)
    }

    pub fn rename(&self, from: (u64, &OsStr), to: (u64, &OsStr), replaces: bool) -> io::Result<()> {
        self.hold_at(to.0, to.1);
        let [name, new_name] = [from.1, to.1].map(|name| name.as_bytes().into());
        let action = Action::Rename { name, to: lock(&self.nodes).place(to.0)?, new_name, replaces };
        self.describe(from.0, action, &[]).map(|file| lock(&self.nodes).moved(file.id, from, to))
    }

    fn hold_at(&self, parent: u64, name: &OsStr) {
        let open = lock(&self.nodes).open_at(parent, name);
        self.hold(open);
    }

    /// For a fork, which must not depend on the names that its parent holds its files by.
    pub fn hold_again(&self) {
        let held = lock(&self.nodes).open_where(|node| node.held.is_some());
        self.hold(held);
    }

    /// A file that cannot be held, as on a file system that has no hard links, goes stale when it is removed.
    fn hold(&self, files: Vec<u64>) {
        for id in files {
            if let Ok((_, name)) = self.call(id, Action::Hold, &[]) {
                lock(&self.nodes).get(id).into_iter().for_each(|node| node.held = Some(name.to_vec()));
            }
        }
    }

    /// The host has the file's pages already, and shares them among its guests.
    ///
    /// This only moves forward, so a program that goes over a file again does get it from the guest's cache.
    pub fn drop_behind(&self, id: u64, offset: u64) {
        if let Some(node) = lock(&self.nodes).get(id).filter(|node| offset >= node.dropped + 2 * KEPT) {
            node.dropped = offset - KEPT;
            let _ = self.evictions.send((id, node.dropped));
        }
    }

    pub fn close(&self, id: u64) {
        let Some(is_held) = lock(&self.nodes).closed(id).map(|node| node.held.is_some()) else { return };
        // The next open would drop them anyway, since another sandbox may have changed the file.
        let _ = self.evictions.send((id, 0));
        if is_held {
            let _ = self.call(id, Action::Release, &[]);
            lock(&self.nodes).get(id).into_iter().for_each(|node| node.held = None);
        }
    }

    pub fn make_durable(&self, turn: &Turn) -> io::Result<()> {
        if self.is_dirty.load(Ordering::Relaxed) && !self.mount.read_only {
            self.call_in(turn, TOP, Action::SyncAll, &[])?;
            self.is_dirty.store(false, Ordering::Relaxed);
        }
        Ok(())
    }
}
