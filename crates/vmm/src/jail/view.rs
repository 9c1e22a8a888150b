//! The host as every VMM sees it. It is made once, so that a start has only to enter it.

use std::os::unix::fs::PermissionsExt;

use anyhow::Context;
use fs_err as fs;
use linux_raw_sys::general::{AT_RECURSIVE, MOUNT_ATTR_NOSUID, MOUNT_ATTR_RDONLY, mount_attr};
use nix::{
    errno::Errno,
    mount::{MsFlags, mount},
    sched::{CloneFlags, unshare},
    sys::stat::{Mode, SFlag, makedev, mknod, umask},
};
use torpor_common::on_own_thread;

use crate::net::TAP;

/// With nodes of its own, a VMM needs no group on the host.
const DEVICES: [(&str, u64, u64); 4] =
    [("/dev/null", 1, 3), ("/dev/urandom", 1, 9), ("/dev/kvm", 10, 232), ("/dev/net/tun", 10, 200)];

#[derive(Debug)]
pub struct HostView {
    pub mounts: fs::File,
    /// Has no interface that is up.
    pub network: fs::File,
}

impl HostView {
    pub fn make(last_uid: u32) -> anyhow::Result<Self> {
        // VMMs read their files as other users. What keeps those private is the directories above them.
        umask(Mode::from_bits_truncate(0o022));
        on_own_thread(|| {
            unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWNET).context("cannot make namespaces")?;
            let open = |kind| fs::File::open(format!("/proc/thread-self/ns/{kind}"));
            let view = Self { mounts: open("mnt")?, network: open("net")? };
            make_read_only().context("cannot make mounts read-only, which needs Linux 5.12")?;
            cover("/proc", "proc", "hidepid=2")?;
            cover("/dev", "tmpfs", "mode=755")?;
            fs::create_dir("/dev/net")?;
            for (path, major, minor) in DEVICES {
                mknod(path, SFlag::S_IFCHR, Mode::empty(), makedev(major, minor))
                    .context("cannot make a device")?;
                fs::set_permissions(path, PermissionsExt::from_mode(0o666))?;
            }
            fs::os::unix::fs::symlink("/proc/self/fd/2", "/dev/stderr")?;
            std::os::unix::fs::lchown("/dev/stderr", Some(last_uid), Some(last_uid))
                .context("the ids from confinement.first_uid are not usable here")?;
            // A VMM looks here for its tap, and cube-hypervisor tries to set up one that it does not find.
            cover("/sys/class/net", "tmpfs", "mode=755")?;
            fs::create_dir(format!("/sys/class/net/{TAP}"))?;
            Ok(view)
        })?
    }
}

fn cover(dir: &str, kind: &str, options: &str) -> anyhow::Result<()> {
    mount(Some(kind), dir, Some(kind), MsFlags::MS_NOSUID | MsFlags::MS_NOEXEC, Some(options))
        .with_context(|| format!("cannot mount {dir}"))
}

/// As slaves, the mounts still follow the host's unmounts, and pass nothing back.
fn make_read_only() -> nix::Result<()> {
    let attributes = mount_attr {
        attr_set: (MOUNT_ATTR_RDONLY | MOUNT_ATTR_NOSUID).into(),
        attr_clr: 0,
        propagation: libc::MS_SLAVE,
        userns_fd: 0,
    };
    let (root, size) = (c"/".as_ptr(), size_of::<mount_attr>());
    // SAFETY: the path and the attributes, of this size, outlive the call.
    let outcome = unsafe {
        libc::syscall(libc::SYS_mount_setattr, libc::AT_FDCWD, root, AT_RECURSIVE, &attributes, size)
    };
    Errno::result(outcome).map(drop)
}
