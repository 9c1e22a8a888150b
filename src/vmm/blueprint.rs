//! What a VM is made from: a kernel and disks, or a snapshot.
//!
//! A VMM is given only paths that are relative to its working directory. One saved configuration
//! then serves every clone, the state directory can move, and socket paths stay short.

use std::path::PathBuf;

use bytes::Bytes;

use crate::host::size::Size;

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
    pub disk: Option<PathBuf>,
    /// Whether the guest runs an agent, and so needs a channel to the host.
    pub agent: bool,
    pub network: bool,
}

/// A snapshot's directory.
#[derive(Clone, Debug)]
pub struct Source {
    pub dir: PathBuf,
    /// The same, from the VMM's working directory.
    pub from_inside: PathBuf,
}
