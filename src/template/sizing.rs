//! A guest's CPUs, memory and disk.

use serde::Serialize;
use torpor_system::{
    error::{Code, Coded},
    size::Size,
};

use super::{Shape, Template};

/// What is unset is left to a template, or else to the defaults.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Sizing {
    pub vcpus: Option<u8>,
    pub memory: Option<Size>,
    pub disk: Option<Size>,
}

impl Sizing {
    /// From a request, in which a part of a core means a whole one.
    pub fn asked(cores: Option<f64>, memory: Option<Size>, disk: Option<Size>) -> Result<Self, Coded> {
        let round_up = |cores: f64| {
            let found = (1..=u8::MAX).find(|whole| cores > 0.0 && f64::from(*whole) >= cores);
            found.ok_or_else(|| Code::BadRequest.with("cpu must be more than zero, and at most 255"))
        };
        let sizing = Self { vcpus: cores.map(round_up).transpose()?, memory, disk };
        sizing.check().map(|()| sizing)
    }

    pub fn check(self) -> Result<(), Coded> {
        let (Shape { vcpus, memory }, disk) = (self.shape(), self.disk());
        let complaint = if vcpus == 0 {
            "vcpus must be at least 1"
        } else if !(Size::mib(32)..=Size::gib(4096)).contains(&memory) || !memory.0.is_multiple_of(1 << 20) {
            "memory must be a whole number of MiB, from 32M to 4T"
        } else if !(Size::mib(16)..=Size::gib(8192)).contains(&disk) {
            "disk must be from 16M to 8T"
        } else {
            return Ok(());
        };
        Err(Code::BadRequest.with(complaint))
    }

    pub fn or(self, other: Self) -> Self {
        Self {
            vcpus: self.vcpus.or(other.vcpus),
            memory: self.memory.or(other.memory),
            disk: self.disk.or(other.disk),
        }
    }

    pub fn shape(self) -> Shape {
        Shape { vcpus: self.vcpus.unwrap_or(1), memory: self.memory.unwrap_or(Size::mib(512)) }
    }

    /// Images come in pieces of 2 MiB.
    pub fn disk(self) -> Size {
        Size(self.disk.unwrap_or(Size::gib(4)).0.checked_next_multiple_of(2 << 20).unwrap_or(u64::MAX))
    }

    /// The size for a disk that has files on it, and is of `old` bytes.
    pub fn grown_from(self, old: u64) -> Result<u64, Coded> {
        match self.disk.map_or(old, |_| self.disk().0) {
            new if new >= old => Ok(new),
            _ => Err(Code::BadRequest
                .with(format!("a disk with files on it cannot shrink, and this one is of {}", Size(old)))),
        }
    }
}

impl From<Shape> for Sizing {
    fn from(Shape { vcpus, memory }: Shape) -> Self {
        Self { vcpus: Some(vcpus), memory: Some(memory), disk: None }
    }
}

impl Template {
    /// This blocks.
    pub fn sizing(&self) -> anyhow::Result<Sizing> {
        Ok(Sizing { disk: Some(Size(self.checkpoint()?.disk_bytes())), ..self.record.profile.shape.into() })
    }
}
