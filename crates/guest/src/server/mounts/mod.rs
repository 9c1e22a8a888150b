//! Mounting volumes and host directories. [`torpor_protocol::mounts`] describes how their files are reached.

mod fuse;
mod line;
mod nodes;
mod remote;

use std::{
    io,
    os::fd::AsRawFd,
    path::Path,
    sync::{Arc, Mutex, mpsc},
    thread,
};

use fs_err as fs;
use fuser::{INodeNo, Notifier, Session, SessionACL};
use nix::mount::{MntFlags, MsFlags};
use torpor_common::{in_full, lock};
use torpor_protocol::mounts::{LARGEST_PIECE, Mount};

use self::{fuse::Fuse, line::Line, remote::Remote};
use super::invalid;

#[derive(Default)]
pub struct Mounts {
    pub line: Arc<Line>,
    /// Each comes after any that it is mounted in.
    all: Mutex<Vec<(Arc<Remote>, Notifier)>>,
}

impl Mounts {
    /// Mounts and unmounts until the guest has just these. This blocks.
    pub fn set(&self, mut wanted: Vec<Mount>) -> io::Result<()> {
        wanted.sort_by(|a, b| Path::new(&a.path).cmp(b.path.as_ref()));
        let mut all = lock(&self.all);
        let had = Vec::from_iter(all.iter().map(|(remote, _)| remote.mount.clone()));
        let changed = had.iter().chain(&wanted).filter(|mount| had.contains(mount) != wanted.contains(mount));
        // One that is inside another goes and comes with that.
        let changes =
            |mount: &Mount| changed.clone().any(|other| Path::new(&mount.path).starts_with(&other.path));
        for (gone, _) in all.extract_if(.., |(remote, _)| changes(&remote.mount)) {
            let _ = nix::mount::umount2(&*gone.mount.path, MntFlags::MNT_DETACH);
        }
        all.iter().for_each(|(remote, _)| remote.hold_again());
        for mount in wanted.iter().filter(|mount| changes(mount)) {
            let explain = |error| invalid(format!("cannot mount {}: {}", mount.path, in_full(error)));
            all.push(self.mount(mount).map_err(explain)?);
        }
        Ok(())
    }

    fn mount(&self, mount: &Mount) -> io::Result<(Arc<Remote>, Notifier)> {
        fs::create_dir_all(&mount.path)?;
        let device = fs::File::options().read(true).write(true).open("/dev/fuse")?.into_file();
        let options = format!(
            "fd={},rootmode=40000,user_id=0,group_id=0,allow_other,default_permissions,max_read={LARGEST_PIECE}",
            device.as_raw_fd()
        );
        nix::mount::mount(
            Some(mount.source()),
            &*mount.path,
            Some("fuse.torpor"),
            flags(mount),
            Some(&*options),
        )?;
        let (evictions, to_evict) = mpsc::channel();
        let remote = Arc::new(Remote::new(mount.clone(), self.line.clone(), evictions));
        let session =
            Session::from_fd(Fuse(remote.clone()), device.into(), SessionACL::All, Default::default())?;
        let (notifier, evictor) = (session.notifier(), session.notifier());
        thread::Builder::new().spawn(|| session.run())?;
        // This waits for pages that are being read, so it cannot be done by the thread that answers reads.
        thread::Builder::new().spawn(move || {
            to_evict
                .iter()
                .for_each(|(id, length)| _ = evictor.inval_inode(INodeNo(id), 0, length.cast_signed()));
        })?;
        Ok((remote, notifier))
    }

    /// Writes out and drops all that the guest has cached of them, so that a checkpoint has none of it. This blocks.
    ///
    /// The result keeps programs from using them until its own `then` has returned. It must be called only once the guest's
    /// disk is frozen, since a freeze waits for a program that is copying from a mount to the disk.
    pub fn flush(&self) -> impl FnOnce(Box<dyn FnOnce(io::Result<()>)>) + use<> {
        let (all, line) = (lock(&self.all).clone(), self.line.clone());
        for (remote, notifier) in &all {
            let open = lock(&remote.nodes).open_where(|_| true);
            open.into_iter().for_each(|id| _ = notifier.inval_inode(INodeNo(id), 0, 0));
            // This makes the kernel forget the files that are not open. The guest's user may have unmounted it.
            let again = flags(&remote.mount) | MsFlags::MS_REMOUNT;
            let _ = nix::mount::mount(None::<&str>, &*remote.mount.path, None::<&str>, again, None::<&str>);
        }
        move |then| {
            let turn = line.turn();
            then(all.iter().try_for_each(|(remote, _)| remote.make_durable(&turn)));
            turn.hang_up();
        }
    }
}

fn flags(mount: &Mount) -> MsFlags {
    let mut flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOATIME;
    flags.set(MsFlags::MS_RDONLY, mount.read_only);
    flags
}
