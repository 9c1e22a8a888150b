//! What programs expect of any Linux system, and container images leave out.

use std::{fs::Permissions, os::unix::fs::PermissionsExt, path::Path};

use fs_err::{self as fs, os::unix::fs::symlink};
use nix::{
    mount::MsFlags,
    sys::{
        resource::{RLIM_INFINITY, Resource, setrlimit},
        stat::{Mode, SFlag, makedev, mknod},
    },
};
use torpor_common::files;

use super::{ALL_MODULES_DIR, INITRAMFS_DIR, modprobe, mount, network};
use crate::server::{COMMAND_CGROUPS, OWN_ADDRESS};

const HOSTNAME: &str = "sandbox";
const PLAIN: MsFlags = MsFlags::MS_NOSUID.union(MsFlags::MS_NODEV);

pub fn all() -> anyhow::Result<()> {
    mount("proc", "/proc", "proc", PLAIN, "")?;
    mount("sysfs", "/sys", "sysfs", PLAIN, "")?;
    mount("devtmpfs", "/dev", "devtmpfs", MsFlags::MS_NOSUID, "")?;
    mount("devpts", "/dev/pts", "devpts", MsFlags::MS_NOSUID, "gid=5,mode=620,ptmxmode=666")?;
    mount("tmpfs", "/dev/shm", "tmpfs", PLAIN, "mode=1777")?;
    for (name, target) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
        symlink(format!("/proc/self/fd{target}"), format!("/dev/{name}"))?;
    }
    if fs::create_dir("/tmp").is_ok() {
        fs::set_permissions("/tmp", Permissions::from_mode(0o1777))?;
    }
    let _ = fs::create_dir("/run");
    name_the_host()?;
    setrlimit(Resource::RLIMIT_NOFILE, 65536, 1 << 20)?;
    setrlimit(Resource::RLIMIT_NPROC, RLIM_INFINITY, RLIM_INFINITY)?;
    network::raise("lo")?;

    // A kernel may be built without any of the rest.
    let _ = mount("mqueue", "/dev/mqueue", "mqueue", PLAIN, "");
    let _ = fs::write("/proc/sys/net/ipv4/ping_group_range", "0 2147483647");
    let _ = fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0");
    for outcome in [mount_cgroups(), offer_modules()] {
        outcome.unwrap_or_else(|error| eprintln!("going on, though {error:#}"));
    }
    ["/dev/fuse", "/dev/net/tun"]
        .iter()
        .for_each(|node| _ = fs::set_permissions(node, Permissions::from_mode(0o666)));
    Ok(())
}

/// An image has these files as the machine that built it left them, or as links to what is not there.
fn name_the_host() -> anyhow::Result<()> {
    nix::unistd::sethostname(HOSTNAME)?;
    fs::create_dir_all("/etc")?;
    let mut hosts = format!(
        "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\nff02::1\tip6-allnodes\nff02::2\tip6-allrouters\n\
         {OWN_ADDRESS}\t{HOSTNAME}\n"
    );
    let own = Vec::from_iter(hosts.split_whitespace().map(str::to_owned));
    for line in String::from_utf8_lossy(&fs::read("/etc/hosts").unwrap_or_default()).lines() {
        let mut words = line.split('#').next().unwrap_or_default().split_whitespace();
        let (address, names) =
            (words.next(), Vec::from_iter(words.filter(|name| !own.iter().any(|own| own == name))));
        hosts.extend(
            address.filter(|_| !names.is_empty()).map(|address| format!("{address}\t{}\n", names.join(" "))),
        );
    }
    let resolver = fs::read("/etc/resolv.conf").unwrap_or_default();
    for (path, contents) in [
        ("/etc/hosts", hosts.into()),
        ("/etc/hostname", format!("{HOSTNAME}\n").into()),
        ("/etc/resolv.conf", resolver),
    ] {
        files::remove(path.as_ref())?;
        fs::write(path, contents)?;
    }
    let _ = symlink("/proc/mounts", "/etc/mtab");
    Ok(())
}

fn mount_cgroups() -> anyhow::Result<()> {
    let mount = |options| mount("cgroup2", "/sys/fs/cgroup", "cgroup2", PLAIN, options);
    // Since Linux 6.0 it takes this for a process to join one quickly.
    mount("favordynmods").or_else(|_| mount(""))?;
    for controller in fs::read_to_string("/sys/fs/cgroup/cgroup.controllers")?.split_whitespace() {
        fs::write("/sys/fs/cgroup/cgroup.subtree_control", format!("+{controller}"))?;
    }
    fs::create_dir(COMMAND_CGROUPS)?;
    Ok(fs::write(Path::new(COMMAND_CGROUPS).join("cgroup.subtree_control"), "+memory")?)
}

fn offer_modules() -> anyhow::Result<()> {
    let (dir, stored) = (modprobe::dir()?, format!("image/{ALL_MODULES_DIR}"));
    if Path::new(&stored).exists() && !Path::new(&dir).join("modules.dep").exists() {
        ["disk/modules", "disk/modules-work"].iter().try_for_each(fs::create_dir_all)?;
        let options = format!("lowerdir={stored},upperdir=disk/modules,workdir=disk/modules-work");
        mount("modules", &dir, "overlay", MsFlags::empty(), &options)?;
    }
    if !Path::new(&dir).exists() {
        return Ok(());
    }
    mount(".", INITRAMFS_DIR, "", MsFlags::MS_BIND, "")?;
    let script = format!("{INITRAMFS_DIR}/modprobe");
    fs::write("/proc/sys/kernel/modprobe", &script)?;
    if !["/sbin", "/usr/sbin", "/bin", "/usr/bin"].iter().any(|bin| Path::new(bin).join("modprobe").exists())
    {
        fs::create_dir_all("/sbin")?;
        symlink(script, "/sbin/modprobe")?;
    }
    // To open one of these loads its module. A line is as in `fuse fuse c10:229`.
    for line in fs::read_to_string(format!("{dir}/modules.devname")).unwrap_or_default().lines() {
        if let [_, name, numbers] = line.split(' ').collect::<Vec<_>>()[..]
            && let Some((major, minor)) =
                numbers.strip_prefix('c').and_then(|numbers| numbers.split_once(':'))
        {
            let node = Path::new("/dev").join(name);
            node.parent().map_or(Ok(()), fs::create_dir_all)?;
            let _ = mknod(
                &node,
                SFlag::S_IFCHR,
                Mode::S_IRUSR | Mode::S_IWUSR,
                makedev(major.parse()?, minor.parse()?),
            );
        }
    }
    Ok(())
}
