//! PID 1 in a guest: sets the machine up from the initramfs, then serves the host.
//!
//! It never executes itself again, so it keeps the C library that it started with, whatever the
//! root file system has.

mod disk;
mod furnish;
pub mod modprobe;
mod network;
mod root;
mod serial;

use std::{
    io,
    os::fd::AsRawFd,
    path::Path,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::{Context, ensure};
use fs_err as fs;
use nix::{
    errno::Errno,
    mount::MsFlags,
    time::{ClockId, clock_settime},
};
use tokio_vsock::{VMADDR_CID_ANY, VsockAddr, VsockListener};
use torpor_common::lock;
use torpor_protocol::{Hello, Savings, VSOCK_PORT};

use super::server::{Platform, Server};
use crate::blocking;

/// Holds the sandbox's id. It is in RAM, so a handshake never waits for the disk.
const ID_FILE: &str = "/dev/torpor-id";
/// Holds the kernel modules, whose names sort in the order to load them.
pub const MODULES_DIR: &str = "modules";
/// In the root image, and hidden from the guest: all of the kernel's modules.
pub const ALL_MODULES_DIR: &str = ".torpor-modules";
/// Where the initramfs stays in reach, for the script `modprobe` in it.
pub const INITRAMFS_DIR: &str = "/dev/.torpor";

/// The kernel's `struct rand_pool_info`, with room for one handshake's entropy.
#[repr(C)]
struct PoolInfo {
    bits: libc::c_int,
    bytes: libc::c_int,
    entropy: [u8; 32],
}

mod ioctl {
    nix::ioctl_write_ptr_bad!(add_entropy, linux_raw_sys::ioctl::RNDADDENTROPY, libc::c_void);
    nix::ioctl_none_bad!(reseed, linux_raw_sys::ioctl::RNDRESEEDCRNG);
}

/// Returns only if the machine cannot be set up.
pub fn run() -> anyhow::Result<()> {
    ensure!(
        std::process::id() == 1,
        "this program is PID 1 of a sandbox; `torpor template build` puts it there"
    );
    mount("devtmpfs", "/dev", "devtmpfs", MsFlags::empty(), "")?;
    load_modules()?;
    let random = fs::File::open("/dev/urandom")?;
    let initramfs = fs::File::open("/")?;
    let (disk, root_by_dax) = root::enter()?;
    // Relative paths lead into the initramfs, and absolute ones into the root.
    nix::unistd::fchdir(initramfs)?;
    furnish::all()?;
    std::env::set_current_dir("/")?;
    let savings = Savings { root_by_dax, zeroes_freed_memory: zeroes_freed_memory()? };
    let machine = Machine { random, disk, nonce: Mutex::default(), is_connected: false.into(), savings };
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build();
    runtime()?.block_on(async {
        let server = Server::start(machine)?;
        // The host is listened to on a thread of its own; see `Server::serve`.
        blocking(move || runtime()?.block_on(listen(server))).await
    })
}

async fn listen(server: Arc<Server>) -> anyhow::Result<()> {
    if serial::is_wanted()? {
        return serial::serve(server).await;
    }
    let listener = VsockListener::bind(VsockAddr::new(VMADDR_CID_ANY, VSOCK_PORT))
        .context("cannot listen on vsock; the kernel needs virtio vsock")?;
    loop {
        match listener.accept().await {
            Ok((stream, _)) => drop(tokio::spawn(server.clone().serve(stream))),
            // Out of descriptors or memory, which passes. PID 1 must not exit.
            Err(_) => tokio::time::sleep(Duration::from_millis(10)).await,
        }
    }
}

/// The kernel hands PID 1, as a variable, any word that it does not know. Of several, the last counts.
fn zeroes_freed_memory() -> io::Result<bool> {
    let words = fs::read_to_string("/proc/cmdline")?;
    let setting = words.split_whitespace().filter_map(|word| word.strip_prefix("init_on_free=")).next_back();
    Ok(setting.is_some_and(|setting| ["1", "y", "on"].contains(&setting))
        && std::env::var_os("init_on_free").is_none())
}

fn load_modules() -> anyhow::Result<()> {
    let dir = Path::new("/").join(MODULES_DIR);
    let mut modules = fs::read_dir(&dir)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    modules.sort();
    for module in modules {
        match nix::kmod::init_module(&fs::read(&module)?, c"") {
            Ok(()) | Err(Errno::EEXIST) => {}
            Err(error) => {
                return Err(error).context(format!("cannot load {}; is it this kernel's?", module.display()));
            }
        }
    }
    Ok(fs::remove_dir_all(dir)?)
}

fn mount(source: &str, target: &str, kind: &str, flags: MsFlags, options: &str) -> anyhow::Result<()> {
    fs::create_dir_all(target)?;
    nix::mount::mount(Some(source), target, Some(kind), flags, Some(options))
        .with_context(|| format!("cannot mount {source} on {target}; does the kernel have {kind}?"))
}

struct Machine {
    random: fs::File,
    disk: disk::Disk,
    nonce: Mutex<Option<String>>,
    is_connected: AtomicBool,
    savings: Savings,
}

impl Platform for Machine {
    fn owns_machine(&self) -> bool {
        true
    }

    fn savings(&self) -> Option<Savings> {
        Some(self.savings)
    }

    fn flush(&self, then: Box<dyn FnOnce(io::Result<()>)>) {
        self.disk.flush(then);
    }

    fn greet(&self, hello: Hello) -> io::Result<Option<String>> {
        clock_settime(ClockId::CLOCK_REALTIME, hello.unix_time.into())?;
        let pool = PoolInfo { bits: 256, bytes: 32, entropy: hello.entropy };
        // SAFETY: `pool` has the layout that the kernel reads, and holds as many bytes as it says.
        unsafe { ioctl::add_entropy(self.random.as_raw_fd(), (&raw const pool).cast()) }?;
        // Without this, the generator would go on from the state that all clones share.
        // SAFETY: this ioctl takes no argument.
        unsafe { ioctl::reseed(self.random.as_raw_fd()) }?;
        // A guest that has made a mess of /dev must still answer.
        hello.sandbox.iter().for_each(|id| _ = fs::write(ID_FILE, format!("{id}\n")));
        if hello.network && !self.is_connected.load(Ordering::Relaxed) {
            network::connect().map_err(|error| io::Error::other(format!("{error:#}")))?;
            self.is_connected.store(true, Ordering::Relaxed);
        }
        Ok(lock(&self.nonce).replace(hello.nonce))
    }
}
