//! `torpor vmm`.

use std::{path::PathBuf, time::Duration};

use torpor_system::{
    output::{self, or_none},
    process::interruption,
    size::Size,
};
use torpor_vmm::{Deadlines, Overrides, SnapshotType};

use crate::{
    cli::pair,
    observe::{self, Ask, Foreign, Owner, Saving},
};

const DEADLINES: Deadlines = Deadlines { call: Duration::from_secs(10), snapshot: Duration::from_secs(600) };

#[derive(clap::Subcommand)]
pub enum Vmm {
    /// List every VMM on this host: Cloud Hypervisor, cube-hypervisor, CubeSandbox's shims and torpor's QEMUs
    #[command(alias = "list")]
    Ls,
    /// Stop a VM's vCPUs and devices, leaving it in memory
    Pause(Target),
    /// Let a paused VM run
    Resume(Target),
    /// Save a VM's memory and device state, but not its disks, and leave it as it was
    Snapshot {
        #[command(flatten)]
        target: Target,
        /// A new or empty directory
        dir: PathBuf,
        /// Which pages to write; only cube-hypervisor has a choice
        #[arg(long = "type", value_name = "TYPE", value_enum, default_value = "full")]
        kind: SnapshotType,
        /// For soft-dirty: the VM's latest snapshot, which is not changed
        #[arg(long, value_name = "DIR")]
        base: Option<PathBuf>,
        /// Then delete the VM, so that its disks stay as the snapshot needs them
        #[arg(long)]
        delete: bool,
    },
    /// Load a snapshot into an empty VMM, and run it
    Restore {
        #[command(flatten)]
        target: Target,
        /// The snapshot
        dir: PathBuf,
        /// Use another file for this disk (cube-hypervisor only)
        #[arg(long = "disk", value_name = "ID=FILE", value_parser = pair)]
        disks: Vec<(String, String)>,
        /// Use another tap for this network device (cube-hypervisor only)
        #[arg(long = "tap", value_name = "ID=NAME", value_parser = pair)]
        taps: Vec<(String, String)>,
        /// Use another vsock socket (cube-hypervisor only)
        #[arg(long, value_name = "PATH")]
        vsock: Option<PathBuf>,
        /// Take memory from this volume (cube-hypervisor only)
        #[arg(long, value_name = "FILE")]
        memory: Option<PathBuf>,
    },
}

#[derive(clap::Args)]
pub struct Target {
    /// The VMM's API socket, its pid, or its sandbox's id or a prefix of that
    #[arg(value_name = "VMM")]
    name: String,
}

impl Target {
    async fn find(&self) -> anyhow::Result<Foreign> {
        Foreign::find(&self.name, DEADLINES).await
    }
}

impl Vmm {
    pub async fn run(self, json: bool) -> anyhow::Result<()> {
        match self {
            Self::Ls => list(json).await,
            Self::Pause(target) => {
                let vmm = target.find().await?;
                vmm.pause().await?;
                if let Some(owner) = vmm.owner {
                    let owner = if owner == Owner::Cube { "Cube" } else { "its torpor daemon" };
                    output::note(format_args!(
                        "{owner} takes this VM to be running; commands wait until you resume it"
                    ));
                }
                Ok(())
            }
            Self::Resume(target) => target.find().await?.resume().await,
            Self::Snapshot { target, dir, kind, base, delete } => {
                let vmm = target.find().await?;
                // Leaving half way would leave the VM paused.
                let interrupted = interruption()?;
                tokio::spawn(async {
                    interrupted.await;
                    output::note("finishing the snapshot first, so that the VM is not left paused");
                });
                vmm.snapshot(&dir, Saving { kind, base, delete }).await
            }
            Self::Restore { target, dir, disks, taps, vsock, memory } => {
                let disks = disks.into_iter().map(|(id, file)| (id, file.into())).collect();
                target.find().await?.restore(&dir, Overrides { disks, taps, vsock, memory }).await
            }
        }
    }
}

async fn list(json: bool) -> anyhow::Result<()> {
    let vmms = observe::readings(Ask::All).await?;
    if json {
        return output::json(&vmms);
    }
    let rows = vmms.iter().map(|vmm| {
        [
            vmm.pid.to_string(),
            vmm.kind_name().into(),
            or_none(vmm.version.as_ref()),
            or_none(vmm.sandbox_id.as_ref()),
            vmm.state.into(),
            format!("{:.2}s", vmm.cpu_seconds),
            Size(vmm.rss_bytes).to_string(),
            or_none(vmm.api_socket.as_ref()),
        ]
    });
    output::table(["PID", "KIND", "VERSION", "SANDBOX", "STATE", "CPU", "RSS", "SOCKET"], rows)?;
    for (pid, error) in vmms.iter().filter_map(|vmm| Some((vmm.pid, vmm.error.as_ref()?))) {
        output::note(format_args!("VMM {pid}: {}", output::tame(error)));
    }
    Ok(())
}
