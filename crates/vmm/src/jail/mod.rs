//! Confining VMMs, for the day that a guest breaks into one.
//!
//! A VMM's user id is `first_uid` plus its pid, so no two that run share one. All are in the group
//! `first_uid`, which owns taps and nothing else. A VMM holds no capability,
//! and sees a read-only host with no network. Its working directory is its only way into the state
//! directory, since that is closed to it from above: it can reach its own sandbox's files, and of
//! those it can write only the disk.

mod cgroup;
mod view;

use std::{
    io,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::fs::PermissionsExt,
    },
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, ensure};
use fs_err as fs;
use serde::{Deserialize, Serialize};
use torpor_system::{blocking, error::Code, size::Size};
use utoipa::ToSchema;

use self::{cgroup::Cgroup, view::HostView};
use crate::net::{self, Namespace, Network};

/// Linux has no more pids than this.
const PIDS: u32 = 1 << 22;

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    first_uid: u32,
    pub cgroup: Option<PathBuf>,
    vmm_memory: Size,
    core_scheduling: CoreScheduling,
}

/// Who may run on the other threads of a vCPU's core. It is written as Cloud Hypervisor's API has it.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all(deserialize = "snake_case"))]
pub enum CoreScheduling {
    #[default]
    Vm,
    Vcpu,
    Off,
}

impl Default for Settings {
    fn default() -> Self {
        // systemd's plan of user ids leaves the range from here unused.
        Self {
            first_uid: 0x7000_0000,
            cgroup: None,
            vmm_memory: Size::mib(256),
            core_scheduling: CoreScheduling::Vm,
        }
    }
}

impl Settings {
    pub fn check(&self) -> anyhow::Result<()> {
        let last = (1 << 31) - PIDS;
        ensure!(
            (1 << 16..last).contains(&self.first_uid),
            "confinement.first_uid must be from 65536 to {last}"
        );
        ensure!(self.vmm_memory <= Size::gib(4096), "confinement.vmm_memory must be at most 4T");
        Ok(())
    }
}

/// One way in which VMMs are confined.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Measure {
    /// `vmm user` or `vmm limits`.
    pub name: String,
    pub in_force: bool,
    /// What it does, or why it is not in force.
    pub detail: String,
}

/// What this host lets the daemon confine VMMs with.
#[derive(Debug)]
pub struct Jail {
    view: Result<HostView, String>,
    cgroups: Result<PathBuf, String>,
    settings: Settings,
    network: net::Settings,
}

impl Jail {
    /// A program with an `exemption` keeps the daemon's user.
    pub fn open(settings: Settings, network: net::Settings, exemption: Option<&str>) -> Arc<Self> {
        let view = match exemption {
            Some(why) => Err(why.to_owned()),
            None => HostView::make(settings.first_uid + PIDS).map_err(|cause| {
                format!("VMMs run as the daemon's user, since only root can give each its own: {cause:#}")
            }),
        };
        let cgroups =
            settings.cgroup.clone().context("no cgroup is delegated to the daemon; see confinement.cgroup");
        let cgroups = cgroups.and_then(|parent| cgroup::take_over(&parent).map(|()| parent));
        let cgroups = cgroups.map_err(|cause| format!("VMMs have no memory, CPU or pid limits: {cause:#}"));
        Arc::new(Self { view, cgroups, settings, network })
    }

    pub fn core_scheduling(&self) -> CoreScheduling {
        self.settings.core_scheduling
    }

    pub fn measures(&self) -> Vec<Measure> {
        let user = self.view.as_ref().map_err(Clone::clone).and_then(|_| {
            // The VMM's directory is sticky, so this keeps it from turning a socket into a link to another's.
            if fs::read("/proc/sys/fs/protected_symlinks").is_ok_and(|value| value.starts_with(b"0")) {
                return Err("a VMM could lead the daemon to another's sockets; set fs.protected_symlinks=1".into());
            }
            Ok(format!(
                "each VMM has a user of its own from {}, no capabilities, a read-only host and its seccomp filters",
                self.settings.first_uid
            ))
        });
        let limits = self
            .cgroups
            .clone()
            .map(|parent| format!("each VMM has memory, CPU and pid limits, under {}", parent.display()));
        let measures = [("vmm user", user), ("vmm limits", limits)].map(|(name, outcome)| Measure {
            name: name.into(),
            in_force: outcome.is_ok(),
            detail: outcome.unwrap_or_else(|why| why),
        });
        measures.into()
    }

    /// Removes the cgroups that an earlier daemon left with no VMM in them.
    pub fn sweep(&self) {
        self.cgroups.iter().for_each(|parent| cgroup::sweep(parent));
    }

    /// The surroundings for one VM's VMMs, one after another. Nothing is made yet.
    pub fn cell(self: &Arc<Self>, name: &str, vcpus: u8, memory: Size) -> Cell {
        // Page tables, the VMM's and KVM's, take up to a 256th of what they map.
        let memory = Size(memory.0.saturating_add(memory.0 / 256 + self.settings.vmm_memory.0));
        let cgroup = self.cgroups.as_ref().ok().map(|parent| Cgroup::under(parent, name, vcpus, memory));
        Cell { jail: self.clone(), cgroup, namespace: None }
    }
}

/// Kept through a pause, since a cgroup and a namespace are slow to make. Dropping it releases both,
/// unless a VMM is still in them.
#[derive(Debug)]
pub struct Cell {
    jail: Arc<Jail>,
    cgroup: Option<Cgroup>,
    namespace: Option<Namespace>,
}

/// What a new process must enter or become to be in a cell. Each part is unset where the host does not allow it.
pub(crate) struct Confinement<'a> {
    pub cgroup: Option<fs::File>,
    pub network: Option<BorrowedFd<'a>>,
    pub mounts: Option<BorrowedFd<'a>>,
    pub first_uid: Option<u32>,
}

impl Cell {
    pub(crate) fn confinement(&self) -> io::Result<Confinement<'_>> {
        let view = self.jail.view.as_ref().ok();
        Ok(Confinement {
            cgroup: self.cgroup.as_ref().map(Cgroup::open).transpose()?,
            network: self.namespace.as_ref().map(AsFd::as_fd).or(view.map(|view| view.network.as_fd())),
            mounts: view.map(|view| view.mounts.as_fd()),
            first_uid: view.map(|_| self.jail.settings.first_uid),
        })
    }

    /// Makes sure that the next VMM finds a tap.
    pub async fn wire(&mut self, network: Network) -> anyhow::Result<()> {
        if self.namespace.is_none() {
            let jail = self.jail.clone();
            let group =
                if jail.view.is_ok() { jail.settings.first_uid } else { nix::unistd::getegid().as_raw() };
            let made = blocking(move || Namespace::create(network, group, &jail.network)).await;
            self.namespace = Some(made.context(Code::NetworkUnavailable.with("cannot set up its network"))?);
        }
        Ok(())
    }

    /// Takes over the namespace of an earlier daemon's VMM, and holds it to this daemon's settings.
    pub async fn rewire(&mut self, network: Network, pid: i32) -> anyhow::Result<()> {
        let (namespace, jail) = (Namespace::of(pid)?, self.jail.clone());
        self.namespace = Some(match network {
            Network::None => blocking(move || namespace.unplug().map(|()| namespace)).await?,
            Network::Outbound => {
                blocking(move || namespace.filter(&jail.network).map(|()| namespace)).await?
            }
        });
        Ok(())
    }

    /// Leaves its tap leading nowhere. This blocks.
    pub fn unplug(&self) -> anyhow::Result<()> {
        self.namespace.as_ref().map_or(Ok(()), Namespace::unplug)
    }

    /// Makes a directory for a VMM to create files in. What the daemon puts there, it cannot replace.
    pub fn create_dir(&self, dir: &Path) -> io::Result<()> {
        fs::create_dir(dir)?;
        match self.jail.view {
            Ok(_) => fs::set_permissions(dir, PermissionsExt::from_mode(0o1733)),
            Err(_) => Ok(()),
        }
    }

    pub fn is_wired(&self) -> bool {
        self.namespace.is_some()
    }

    /// Gives nothing if it has no network.
    pub fn tripwire(&self) -> anyhow::Result<Option<net::Tripwire>> {
        self.namespace.as_ref().map(Namespace::tripwire).transpose()
    }

    /// Names the OOM killer, if that is what ended the VMM.
    pub fn out_of_memory(&self) -> Option<String> {
        self.cgroup.as_ref()?.out_of_memory()
    }

    /// For when no VMM will run here soon, and the last one's history is not to count.
    pub fn vacate(&mut self) {
        self.namespace = None;
        self.cgroup.iter().for_each(Cgroup::remove);
    }
}

impl Drop for Cell {
    fn drop(&mut self) {
        self.vacate();
    }
}
