//! Which mounts a sandbox may have, and finding the directory that each stands for.

use std::{
    io,
    path::{Component, Path, PathBuf},
    sync::{Arc, Mutex},
};

use anyhow::Context;
use cap_std::{ambient_authority, fs::Dir};
use rustix::{
    fs::{Mode, OFlags, openat},
    io::Errno,
};
use torpor_common::lock;
use torpor_protocol::mounts::{Answer, Call, Mount};
use torpor_system::{
    error::{Code, Coded, warn},
    id::Id,
};

use crate::{Tree, Volume, Volumes};

const MOST_MOUNTS: usize = 32;

/// Resolves `.` and `..` without looking at any file.
fn tidy(path: &str) -> PathBuf {
    let mut tidy = PathBuf::new();
    for part in Path::new(path).components() {
        if part == Component::ParentDir { _ = tidy.pop() } else { tidy.push(part) }
    }
    tidy
}

/// Checks their form, and gives each path its one spelling. Programs that were written for Cube look for some of these words.
pub fn check_mounts(mut mounts: Vec<Mount>) -> Result<Vec<Mount>, Coded> {
    let refuse = |why: String| Err(Code::BadRequest.with(why));
    if mounts.len() > MOST_MOUNTS {
        return Err(Code::TooLarge.with(format!("a sandbox may have {MOST_MOUNTS} mounts")));
    }
    for Mount { volume, host_path, path, .. } in &mut mounts {
        if volume.is_some() == host_path.is_some() {
            return refuse("a mount needs either `volume` or `host_path`".into());
        }
        for (what, path) in host_path.iter_mut().map(|path| ("host", path)).chain([("mount", &mut *path)]) {
            if !path.starts_with('/') || path.len() > 1024 || path.contains('\0') {
                return refuse(format!(
                    "a {what} path must be an absolute path of up to 1024 bytes, unlike {path:.140?}"
                ));
            }
            *path = tidy(path).to_string_lossy().into();
        }
        if path == "/" || ["/dev", "/proc", "/sys"].iter().any(|own| Path::new(path).starts_with(own)) {
            return refuse(format!("nothing can be mounted on {path:?}, which the guest agent needs"));
        }
    }
    mounts.sort_by(|a, b| a.path.cmp(&b.path));
    match mounts.windows(2).find(|pair| pair[0].path == pair[1].path) {
        Some(pair) => refuse(format!("two mounts have the path {:?}", pair[0].path)),
        None => Ok(mounts),
    }
}

/// One sandbox's mounts. Their volumes cannot be removed until it has left them.
pub struct Mounted {
    volumes: Arc<Volumes>,
    sandbox: Id,
    pub mounts: Vec<Mount>,
    /// Held during each call, so that calls keep their order when a line is replaced. It is unset once the sandbox is gone.
    uses: Mutex<Option<Vec<Arc<()>>>>,
}

impl Volumes {
    pub fn mount(self: &Arc<Self>, sandbox: Id, mounts: Vec<Mount>) -> Mounted {
        let all = lock(&self.by_name);
        let volumes = mounts.iter().filter_map(|mount| all.get(mount.volume.as_ref()?));
        Mounted {
            volumes: self.clone(),
            sandbox,
            uses: Some(volumes.map(|volume| volume.users.clone()).collect()).into(),
            mounts,
        }
    }

    /// Finds a mount's directory, if this host has it and allows it. This blocks.
    pub fn reach(self: &Arc<Self>, mount: &Mount) -> anyhow::Result<Tree> {
        anyhow::ensure!(
            mount.read_only || rustix::process::geteuid().is_root(),
            Code::NotSupported.with("only a daemon that runs as root can give files to a guest's users, so this one mounts read-only")
        );
        let tree = match &mount.volume {
            Some(name) => self.tree(self.get(name)?)?,
            None => Tree::new(self.clone(), None, self.open_host_dir(mount.source())?),
        };
        Ok(if mount.read_only { tree.read_only() } else { tree })
    }

    pub fn tree(self: &Arc<Self>, volume: Arc<Volume>) -> io::Result<Tree> {
        let top = Dir::open_ambient_dir(volume.files(), ambient_authority())?;
        Ok(Tree::new(self.clone(), Some(volume), top))
    }

    /// Gives the allowed prefix that a host path is under, and the rest of it.
    fn split(&self, path: &str) -> anyhow::Result<(&Path, PathBuf)> {
        let tidy = tidy(path);
        let inside = self
            .settings
            .host_prefixes
            .iter()
            .filter_map(|prefix| Some((&**prefix, tidy.strip_prefix(prefix).ok()?.into())));
        let why = || {
            format!(
                "{path:?} is not within an allowed mount prefix; the operator lists those in volumes.host_prefixes"
            )
        };
        // A longer prefix may itself be among the files that a guest can change.
        inside
            .min_by_key(|(prefix, _)| prefix.components().count())
            .ok_or_else(|| Code::BadRequest.error(why()))
    }

    /// No link below the prefix is followed, even one that stays there. A guest may have made it, to lead to another's files.
    fn open_host_dir(&self, path: &str) -> anyhow::Result<Dir> {
        let (prefix, rest) = self.split(path)?;
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let step = |dir: Dir, name| Ok(Dir::from_std_file(openat(dir, name, flags, Mode::empty())?.into()));
        let opened = Dir::open_ambient_dir(prefix, ambient_authority())
            .and_then(|top| rest.iter().try_fold(top, step));
        opened.with_context(|| {
            Code::BadRequest
                .with(format!("cannot resolve host path {path:?} to a directory for a bind mount, without following symlinks"))
        })
    }
}

/// Its methods block.
impl Mounted {
    pub fn check(&self) -> anyhow::Result<()> {
        // One that is forbidden matters more than one that is missing.
        self.mounts
            .iter()
            .filter_map(|mount| mount.host_path.as_deref())
            .try_for_each(|path| self.volumes.split(path).map(drop))?;
        self.mounts.iter().try_for_each(|mount| self.volumes.reach(mount).map(drop))
    }

    pub fn answer(&self, call: Call, data: &[u8]) -> (Answer, Vec<u8>) {
        let uses = lock(&self.uses);
        let carry_out = || {
            let mount = self
                .mounts
                .iter()
                .find(|mount| mount.path == call.mount && uses.is_some())
                .ok_or(Errno::STALE)?;
            // The operator may have taken it away since the sandbox was made.
            let tree = self.volumes.reach(mount).map_err(|_| Errno::IO)?;
            tree.carry_out(self.sandbox.as_str(), call, data)
        };
        let failed =
            |error: io::Error| Answer::Failed { errno: error.raw_os_error().unwrap_or(libc::EACCES) };
        carry_out().unwrap_or_else(|error| (failed(error), Vec::new()))
    }

    /// Waits for the call that is under way, and deletes the files that its guest had removed and still had open.
    pub fn leave(&self) {
        let _uses = lock(&self.uses).take();
        let writable = self.mounts.iter().filter(|mount| !mount.read_only);
        for tree in writable.flat_map(|mount| self.volumes.reach(mount)) {
            warn(
                tree.release_all(self.sandbox.as_str()),
                "cannot delete the files that a guest had removed from a mount",
            );
        }
    }
}
