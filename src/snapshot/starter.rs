//! Starting a confined VMM for an image.

use std::{path::PathBuf, sync::Arc};

use super::{Image, base::blank_base};
use crate::{
    host::size::Size,
    jail::{Cell, Jail},
    vmm::{Deadlines, Program, Vmm},
};

/// A VMM that this starts is killed when dropped.
pub struct Starter {
    pub program: Program,
    pub deadlines: Deadlines,
    pub jail: Arc<Jail>,
}

impl Starter {
    pub fn to_restore(&self, image: &Image, cell: &Cell) -> anyhow::Result<Arc<Vmm>> {
        self.start(image, cell, &image.writable())
    }

    /// For [`super::boot_for_base`].
    pub fn to_boot(&self, image: &Image, cell: &Cell, memory: Size) -> anyhow::Result<Arc<Vmm>> {
        self.start(image, cell, &blank_base(image, memory)?)
    }

    fn start(&self, image: &Image, cell: &Cell, writable: &[PathBuf]) -> anyhow::Result<Arc<Vmm>> {
        Ok(Arc::new(Vmm::spawn(&self.program, cell, &image.run_dir(), writable, self.deadlines)?))
    }
}
