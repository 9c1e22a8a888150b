//! What a VM is made from: a kernel and disks, or a snapshot.
//!
//! A VMM is given only paths that are relative to its working directory. One saved configuration
//! then serves every clone, the state directory can move, and socket paths stay short.

use std::path::PathBuf;

use bytes::Bytes;
use torpor_system::size::Size;

use crate::{Dialect, Release, cloud, jail::CoreScheduling, qemu};

/// Where a booting VMM finds these, in its working directory.
pub(super) const KERNEL: &str = "kernel";
pub(super) const INITRAMFS: &str = "initramfs";
pub(super) const CONSOLE_SOCKET: &str = "console.sock";

#[derive(Clone, Debug, Default)]
pub struct Blueprint {
    pub vcpus: u8,
    pub memory: Size,
    /// The file that holds guest RAM while the VM boots, and that its clones map privately.
    pub memory_file: PathBuf,
    pub kernel: Bytes,
    pub initramfs: Option<Bytes>,
    pub cmdline: String,
    /// Read-only, and first in the guest's order of disks.
    pub root: Option<PathBuf>,
    /// The root's size, if it is to be offered as persistent memory too, which a guest maps and need not copy.
    pub mapped_root: Option<Size>,
    pub disk: Option<PathBuf>,
    /// Whether the guest runs an agent, and so needs a channel to the host.
    pub agent: bool,
    pub network: bool,
    pub core_scheduling: CoreScheduling,
}

/// Where a saved VM's files are to be found.
#[derive(Clone, Debug)]
pub struct Paths {
    pub memory: PathBuf,
    pub root: Option<PathBuf>,
    pub disk: Option<PathBuf>,
    /// Whether the disk is a qcow2 overlay, and not a raw image.
    pub is_layered: bool,
}

impl Paths {
    /// Gives a configuration that `saved_by` saved, with these in place of the paths that it had.
    pub fn put_in(&self, config: &[u8], saved_by: &Release) -> anyhow::Result<Vec<u8>> {
        match saved_by.dialect {
            Dialect::Qemu => qemu::with_paths(config, self),
            _ => Ok(cloud::with_paths(config, self)?),
        }
    }
}

/// A saved VM.
#[derive(Clone, Debug)]
pub struct Source {
    pub config: Vec<u8>,
    pub state: Bytes,
    /// The file that holds guest RAM, but for any [`Overlay`], and its length.
    pub memory: PathBuf,
    pub memory_bytes: u64,
    /// Whether this VMM has been proved to map that file and to leave it at that. Only then is there an overlay.
    pub takes_overlay: bool,
}

/// Writes the pages that differ from the base into a VMM that has mapped it, and has not looked at it yet.
pub type Overlay = Box<dyn FnOnce(&super::GuestMemory) -> anyhow::Result<()> + Send>;
