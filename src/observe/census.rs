//! Following the processes of one kind, without looking into every process each time.

use std::{
    collections::BTreeMap,
    io,
    time::{Duration, Instant},
};

use nix::{dir::Dir, fcntl::OFlag, sys::stat::Mode};

/// A process may become another program at any time, though it mostly does so at once.
const LONGEST_TRUST: Duration = Duration::from_secs(30);

pub struct Census<T> {
    /// By pid. Whoever reads a member removes it once it has ended.
    pub members: BTreeMap<i32, T>,
    /// In order of pid.
    strangers: Vec<Stranger>,
}

#[derive(Clone, Copy)]
struct Stranger {
    pid: i32,
    /// Of its directory in /proc. The next process with this pid gets another.
    inode: u64,
    first_seen: Instant,
    trusted_until: Instant,
}

impl<T> Census<T> {
    pub const fn new() -> Self {
        Self { members: BTreeMap::new(), strangers: Vec::new() }
    }

    /// Offers `admit` each new process, and each that it has turned down at ever longer intervals.
    pub fn scan(&mut self, mut admit: impl FnMut(i32) -> Option<T>) -> io::Result<()> {
        let (now, flags) = (Instant::now(), OFlag::O_DIRECTORY | OFlag::O_CLOEXEC);
        let mut earlier = std::mem::take(&mut self.strangers).into_iter().peekable();
        // /proc lists processes in order of pid.
        for entry in Dir::open("/proc", flags, Mode::empty())? {
            let entry = entry?;
            let Some(pid) = entry.file_name().to_str().ok().and_then(|name| name.parse().ok()) else {
                continue;
            };
            if self.members.contains_key(&pid) {
                continue;
            }
            while earlier.next_if(|stranger| stranger.pid < pid).is_some() {}
            let known = earlier.next_if(|stranger| stranger.pid == pid && stranger.inode == entry.ino());
            if let Some(stranger) = known.filter(|stranger| now < stranger.trusted_until) {
                self.strangers.push(stranger);
            } else if let Some(member) = admit(pid) {
                self.members.insert(pid, member);
            } else {
                let first_seen = known.map_or(now, |stranger| stranger.first_seen);
                let trusted_until = now + (now - first_seen).min(LONGEST_TRUST);
                self.strangers.push(Stranger { pid, inode: entry.ino(), first_seen, trusted_until });
            }
        }
        Ok(())
    }
}
