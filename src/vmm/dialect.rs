//! Which VMM is on the other end of a socket.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum, utoipa::ToSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Dialect {
    CloudHypervisor,
    /// CubeSandbox's fork of Cloud Hypervisor v28.
    CubeHypervisor,
}

impl Dialect {
    pub fn name(self) -> &'static str {
        match self {
            Self::CloudHypervisor => "cloud-hypervisor",
            Self::CubeHypervisor => "cube-hypervisor",
        }
    }

    /// Upstream leaves a restored VM paused. Cube leaves it running, whatever it is asked.
    pub fn restore_starts_vcpus(self) -> bool {
        self == Self::CubeHypervisor
    }

    pub fn has_socket_console(self) -> bool {
        self == Self::CloudHypervisor
    }

    /// Upstream copies a snapshot's memory file over a zone's file. Cube maps the memory file itself.
    pub fn restores_over_a_zone(self) -> bool {
        self == Self::CloudHypervisor
    }
}

/// One version of one VMM.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Release {
    pub name: String,
    pub dialect: Dialect,
    pub version: String,
}

impl Release {
    /// Upstream does not carry snapshots across major versions.
    pub fn restores(&self, saved_by: &Self) -> bool {
        let major = |release: &Self| release.version.split('.').next().map(str::to_owned);
        self.name == saved_by.name && self.dialect == saved_by.dialect && major(self) == major(saved_by)
    }
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.name, self.version)
    }
}
