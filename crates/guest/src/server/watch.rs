//! Watching directories for changes.

use std::{
    collections::{HashMap, VecDeque},
    io,
    os::fd::AsFd,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use nix::{
    errno::Errno,
    sys::inotify::{AddWatchFlags as Flags, InitFlags, Inotify, InotifyEvent, WatchDescriptor},
};
use tokio::{io::unix::AsyncFd, sync::watch};
use tokio_util::task::AbortOnDropHandle;
use torpor_common::{lock, on_own_thread};
use torpor_protocol::{Change, ChangeKind, Refusal, Reply, WATCH_WAIT, WatchAction};

use super::{
    Server,
    accounts::{Account, Accounts},
    failure, files, invalid, refuse,
    write::is_draft,
};

const MOST_WATCHERS: usize = 64;
/// That nobody has taken.
const MOST_CHANGES: usize = 16_384;
/// So that a reply fits in a frame.
const IN_ONE_REPLY: usize = 1 << 20;
const KINDS: [(Flags, ChangeKind); 5] = [
    (Flags::IN_CREATE.union(Flags::IN_MOVED_TO), ChangeKind::Create),
    (Flags::IN_MODIFY, ChangeKind::Write),
    (Flags::IN_DELETE, ChangeKind::Remove),
    (Flags::IN_MOVED_FROM, ChangeKind::Rename),
    (Flags::IN_ATTRIB, ChangeKind::Chmod),
];

#[derive(Default)]
pub struct Watchers(Mutex<HashMap<String, Running>>);

type Running = (Arc<watch::Sender<Watcher>>, AbortOnDropHandle<io::Result<()>>);

struct Watcher {
    inotify: Inotify,
    root: PathBuf,
    recursive: bool,
    /// Set if it may see only what this user may.
    user: Option<Account>,
    /// By paths from the root.
    dirs: HashMap<WatchDescriptor, PathBuf>,
    changes: VecDeque<(ChangeKind, PathBuf)>,
    /// The number of the first of those.
    first: u64,
    has_overflowed: bool,
    /// Pairs the two halves of the rename that ends an upload.
    upload: Option<u32>,
}

impl Watchers {
    pub async fn answer(&self, server: &Server, id: String, action: WatchAction) -> io::Result<Reply> {
        let found = lock(&self.0).get(&id).map(|(watcher, _)| watcher.clone());
        match (action, found) {
            (WatchAction::Create { .. }, Some(_)) => {}
            (WatchAction::Create { dir, recursive }, None) => {
                let mut all = lock(&self.0);
                if all.len() >= MOST_WATCHERS {
                    let message =
                        format!("the sandbox has {MOST_WATCHERS} watchers, which is the limit; stop one");
                    return Err(refuse(Refusal::Limit, message));
                }
                let account = Accounts::read().find(server, dir.user.as_deref())?;
                let root = files::resolve(&account, &dir, &dir.path);
                all.insert(id, Watcher::start(root, recursive, dir.is_limited.then_some(account))?);
            }
            (_, None) => {
                return Err(refuse(Refusal::NoProcess, format!("the sandbox has no watcher {id:.40?}")));
            }
            (WatchAction::Remove, _) => drop(lock(&self.0).remove(&id)),
            (WatchAction::Take(from), Some(watcher)) => {
                watcher.send_modify(|watcher| watcher.catch_up(from));
                if from.is_some() {
                    let mut news = watcher.subscribe();
                    let any = news.wait_for(|watcher| !watcher.changes.is_empty());
                    drop(tokio::time::timeout(WATCH_WAIT, any).await);
                }
                let changes = {
                    let watcher = &*watcher.borrow();
                    as_user(watcher.user.as_ref(), || watcher.describe())?
                };
                let taken = from.is_none().then(|| watcher.borrow().first + changes.len() as u64);
                watcher.send_modify(|watcher| watcher.catch_up(taken));
                return Ok(Reply::Changes(changes));
            }
        }
        Ok(Reply::Done)
    }
}

fn as_user<T: Send>(user: Option<&Account>, work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    match user {
        Some(user) => on_own_thread(|| user.assume().and_then(|()| work()))?,
        None => work(),
    }
}

impl Watcher {
    fn start(root: PathBuf, recursive: bool, user: Option<Account>) -> io::Result<Running> {
        if !as_user(user.as_ref(), || fs_err::metadata(&root))?.is_dir() {
            return Err(failure(Errno::ENOTDIR, format!("{} is not a directory", root.display())));
        }
        as_user(user.as_ref(), || fs_err::read_dir(&root).map(drop))?;
        let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC)?;
        // SAFETY: the descriptor is owned, and nothing replaces it.
        let readable = unsafe { AsyncFd::register(inotify.as_fd().try_clone_to_owned()?) }?;
        let (dirs, changes) = Default::default();
        let mut watcher = Self {
            inotify,
            root,
            recursive,
            user,
            dirs,
            changes,
            first: 0,
            has_overflowed: false,
            upload: None,
        };
        watcher.add("".as_ref(), false)?;
        let watcher = Arc::new(watch::Sender::new(watcher));
        let shared = watcher.clone();
        let task = tokio::spawn(async move {
            loop {
                readable.readable().await?.clear_ready();
                shared.send_modify(|watcher| watcher.catch_up(None));
            }
        });
        Ok((watcher, AbortOnDropHandle::new(task)))
    }

    /// What a directory that `is_new` holds was made before it could be watched.
    fn add(&mut self, dir: &Path, is_new: bool) -> io::Result<()> {
        as_user(self.user.clone().as_ref(), || self.add_tree(dir, is_new))
    }

    fn add_tree(&mut self, dir: &Path, is_new: bool) -> io::Result<()> {
        let wanted = KINDS.iter().fold(Flags::IN_ONLYDIR, |all, (flags, _)| all | *flags);
        let walk =
            walkdir::WalkDir::new(self.root.join(dir)).max_depth(if self.recursive { usize::MAX } else { 0 });
        for entry in walk.into_iter().flatten().filter(|entry| !is_draft(entry.file_name())) {
            let name = entry.path().strip_prefix(&self.root).map_err(io::Error::other)?.to_owned();
            if is_new && entry.depth() > 0 {
                self.note(ChangeKind::Create, &name);
            }
            if entry.depth() == 0 || entry.file_type().is_dir() {
                match self.inotify.add_watch(entry.path(), wanted) {
                    Ok(descriptor) => drop(self.dirs.insert(descriptor, name)),
                    Err(Errno::ENOENT | Errno::EACCES) => {}
                    Err(error) => {
                        return Err(invalid(format!("cannot watch {}: {error}", entry.path().display())));
                    }
                }
            }
        }
        Ok(())
    }

    /// Forgets the changes before the number `taken`, and reads the kernel's new ones.
    fn catch_up(&mut self, taken: Option<u64>) {
        while taken.is_some_and(|taken| self.first < taken) && self.changes.pop_front().is_some() {
            self.first += 1;
        }
        while !self.has_overflowed
            && let Ok(events) = self.inotify.read_events()
        {
            events.into_iter().for_each(|event| self.take_in(event));
        }
    }

    fn take_in(&mut self, InotifyEvent { wd, mask, cookie, name }: InotifyEvent) {
        self.has_overflowed |= mask.contains(Flags::IN_Q_OVERFLOW);
        if mask.contains(Flags::IN_IGNORED) {
            self.dirs.remove(&wd);
        }
        let (Some(dir), Some(name)) = (self.dirs.get(&wd), name) else { return };
        let path = dir.join(&name);
        if is_draft(&name) {
            self.upload = mask.contains(Flags::IN_MOVED_FROM).then_some(cookie).or(self.upload);
            return;
        }
        KINDS
            .iter()
            .filter(|(flags, _)| mask.intersects(*flags))
            .for_each(|(_, kind)| self.note(*kind, &path));
        // An upload is given its owner and its contents under another name.
        if self.upload.take_if(|upload| *upload == cookie).is_some() {
            [ChangeKind::Chmod, ChangeKind::Write].into_iter().for_each(|kind| self.note(kind, &path));
        }
        if mask.contains(Flags::IN_ISDIR | Flags::IN_MOVED_FROM) {
            for (descriptor, _) in self.dirs.extract_if(|_, dir| dir.starts_with(&path)) {
                let _ = self.inotify.rm_watch(descriptor);
            }
        }
        if self.recursive && mask.contains(Flags::IN_ISDIR) && mask.intersects(KINDS[0].0) {
            self.has_overflowed |= self.add(&path, mask.contains(Flags::IN_CREATE)).is_err();
        }
    }

    fn note(&mut self, kind: ChangeKind, name: &Path) {
        self.has_overflowed |= self.changes.len() >= MOST_CHANGES;
        self.changes.extend((!self.has_overflowed).then(|| (kind, name.to_owned())));
    }

    fn describe(&self) -> io::Result<Vec<Change>> {
        if self.has_overflowed && self.changes.is_empty() {
            let message = format!("changes were lost, past the limit of {MOST_CHANGES} unread; watch afresh");
            return Err(refuse(Refusal::Limit, message));
        }
        let (accounts, mut bytes) = (Accounts::read(), 0);
        let changes = self.changes.iter().map(|(kind, name)| {
            let path = self.root.join(name);
            let entry =
                std::fs::symlink_metadata(&path).ok().map(|found| files::describe(&accounts, &path, &found));
            Change { kind: *kind, name: name.to_string_lossy().into(), entry }
        });
        Ok(Vec::from_iter(changes.take_while(|change| {
            bytes += serde_json::to_vec(change).map_or(0, |json| json.len());
            bytes < IN_ONE_REPLY
        })))
    }
}
