//! Which VMM it is, and which snapshots it can restore.

use std::fmt;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

const EMULATION: &str = "QEMU is emulating the CPU, with no KVM: guests compute some 20 times slower, each \
    running one costs some 90 MiB more, and QEMU does not treat its emulator as a security boundary";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Dialect {
    CloudHypervisor,
    /// CubeSandbox's fork of Cloud Hypervisor v28.
    CubeHypervisor,
    #[value(skip)]
    Qemu,
}

impl Dialect {
    pub fn name(self) -> &'static str {
        match self {
            Self::CloudHypervisor => "cloud-hypervisor",
            Self::CubeHypervisor => "cube-hypervisor",
            Self::Qemu => "qemu",
        }
    }
}

/// What runs a guest's instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Accelerator {
    Kvm,
    /// QEMU's emulator.
    Tcg,
}

impl Accelerator {
    pub fn name(self) -> &'static str {
        match self {
            Self::Kvm => "kvm",
            Self::Tcg => "tcg",
        }
    }
}

/// The machine that a guest sees, where the VMM has a choice. A VM keeps the one that it booted on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Hardware {
    pub accelerator: Accelerator,
    /// A versioned machine type, such as `pc-i440fx-7.2`.
    pub machine: String,
    /// The value of `-cpu`: a model, and each feature that is added to it.
    pub cpu: String,
}

/// One version of one VMM.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Release {
    pub name: String,
    pub(super) dialect: Dialect,
    pub(super) version: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) hardware: Option<Hardware>,
}

impl Release {
    /// Cloud Hypervisor does not carry snapshots across major versions. QEMU takes an earlier one's.
    pub fn restores(&self, saved_by: &Self) -> bool {
        let fits = match self.dialect {
            Dialect::Qemu => self.series() >= saved_by.series(),
            _ => self.version.split('.').next() == saved_by.version.split('.').next(),
        };
        fits && self.name == saved_by.name
            && self.dialect == saved_by.dialect
            && self.accelerator() == saved_by.accelerator()
    }

    pub fn dialect(&self) -> Dialect {
        self.dialect
    }

    /// Whether a pause waits for the disks' requests in flight.
    pub fn drains_disks(&self) -> bool {
        self.dialect != Dialect::CloudHypervisor || self.series() >= [53, 0]
    }

    /// The first of the instructions that a guest was `offered` that it could not have here.
    pub fn lacking<'a>(&self, offered: &'a str) -> Option<&'a str> {
        let own = self.cpu_features();
        offered.split_whitespace().find(|feature| !own.iter().any(|own| own == feature))
    }

    /// Whether a later version may refuse its snapshots.
    pub fn must_be_kept(&self) -> bool {
        self.dialect != Dialect::Qemu
    }

    /// The optional instructions that its guests are offered on this host, by the names that it gives them.
    pub fn cpu_features(&self) -> Vec<String> {
        const FAMILIES: [&str; 16] = [
            "abm", "adx", "aes", "amx", "avx", "bmi", "f16c", "fma", "gfni", "movbe", "pclmul", "rdrand",
            "sha", "sse", "vaes", "xsave",
        ];
        if let Some(hardware) = &self.hardware {
            return hardware
                .cpu
                .split(',')
                .filter_map(|word| word.strip_prefix('+'))
                .map(Into::into)
                .collect();
        }
        let about = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let listed = |heading| {
            let line = about.lines().find(|line| line.starts_with(heading)).unwrap_or_default();
            line.split_once(':').unwrap_or_default().1.split_whitespace()
        };
        let x86 = listed("flags").filter(|flag| FAMILIES.iter().any(|family| flag.starts_with(family)));
        // These two are the kernel's doing, and not the CPU's.
        let arm = listed("Features").filter(|flag| !["evtstrm", "cpuid"].contains(flag));
        x86.chain(arm).map(Into::into).collect()
    }

    /// Whether pages can be laid over the base before the guest runs. Cube starts its guest by itself.
    pub fn takes_overlays(&self) -> bool {
        self.dialect != Dialect::CubeHypervisor
    }

    /// Whether it reads a disk through a chain of qcow2 images.
    pub fn takes_layered_disks(&self) -> bool {
        self.dialect != Dialect::CubeHypervisor
    }

    /// Whether a pause has it write out the tables of a qcow2 image. If not, only its guest's flush does, or a close.
    pub fn flushes_at_a_pause(&self) -> bool {
        self.dialect == Dialect::Qemu || self.name == super::STAND_IN
    }

    /// Whether a root on persistent memory is known to come through its snapshots.
    pub fn maps_roots(&self) -> bool {
        self.dialect != Dialect::CubeHypervisor
    }

    pub fn accelerator(&self) -> Accelerator {
        self.hardware.as_ref().map_or(Accelerator::Kvm, |hardware| hardware.accelerator)
    }

    /// What users give up by running guests this way, if anything.
    pub fn cost(&self) -> Option<&'static str> {
        (self.accelerator() == Accelerator::Tcg).then_some(EMULATION)
    }

    /// Every field, one to a line, for a checksum.
    pub fn fingerprint(&self) -> String {
        let hardware = self
            .hardware
            .iter()
            .flat_map(|Hardware { accelerator, machine, cpu }| [accelerator.name(), machine, cpu]);
        [&self.name, self.dialect.name(), &self.version]
            .into_iter()
            .chain(hardware)
            .collect::<Vec<_>>()
            .join("\n")
    }

    /// The major and minor version.
    pub(super) fn series(&self) -> [u32; 2] {
        let mut numbers = self.version.split('.').map(|number| number.parse().unwrap_or_default());
        [(); 2].map(|()| numbers.next().unwrap_or_default())
    }
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.name, self.version)?;
        self.hardware.iter().try_for_each(|hardware| write!(f, " ({})", hardware.accelerator.name()))
    }
}
