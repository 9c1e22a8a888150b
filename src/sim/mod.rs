//! The stand-in VMM, for machines with no Cloud Hypervisor or no KVM. It isolates nothing.
//!
//! It serves either dialect's API, maps real memory, writes snapshots in the real layout, and runs
//! the real guest server behind the same vsock handshake. Commands run on the host, in a directory
//! that stands for the disk. Processes cannot be put in a snapshot, so they end with the stand-in.

mod api;
mod disk;
mod guest;
mod ram;
mod session;
mod vm;

use std::{io, path::Path};

pub use session::sweep_after_parent;
use torpor_snapshot::VmDir;
use torpor_system::size::Size;
use torpor_vmm::{Dialect, Program, STAND_IN};

use crate::template::{Payload, Shape};

pub const WARNING: &str = "this is the stand-in VMM: commands run on the host, with no isolation";
pub const DEFAULT_SHAPE: Shape = Shape { vcpus: 1, memory: Size::mib(64) };

/// How the daemon starts a stand-in: as a hidden command of its own program.
pub fn program(dialect: Dialect) -> io::Result<Program> {
    let leading_arguments = ["sim", "--dialect", dialect.name()].map(Into::into).to_vec();
    Ok(Program {
        path: std::env::current_exe()?,
        leading_arguments,
        alias: Some(STAND_IN),
        caveat: Some(WARNING),
    })
}

/// Lays out the `default` template's files. The stand-in boots no kernel and formats its own disk.
pub fn default_payload(vm_dir: &VmDir) -> anyhow::Result<Payload> {
    fs_err::File::create_new(vm_dir.raw_disk())?;
    Ok(Payload { agent: true, ..Payload::default() })
}

/// Serves the API until the VMM is shut down.
pub async fn run(dialect: Dialect, socket: &str) -> anyhow::Result<()> {
    api::serve(Path::new(socket.strip_prefix("path=").unwrap_or(socket)), dialect).await
}
