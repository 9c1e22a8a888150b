//! What a machine asks the scheduler for before it runs.

use std::sync::Arc;

use torpor_system::blocking;

use super::MicroVm;
use crate::scheduler::{Demand, Gauge, NEW_VMM};

/// A VMM that held no more than this is taken to need as much again, which saves reading its checkpoint.
pub const SMALL: u64 = 96 << 20;

impl MicroVm {
    pub fn gauge(&self) -> &Arc<Gauge> {
        &self.gauge
    }

    /// A restore writes the checkpoint's layers into the VMM. A guest that was stopped in the middle of its work asks for
    /// all that it had, or it would be stopped again as soon as it had touched that.
    pub(super) async fn estimate(&self) -> Demand {
        let (template, vm_dir) = (self.template.clone(), self.vm_dir.clone());
        let read =
            || template.map_or_else(move || vm_dir.open(), |template| template.checkpoint())?.layered_bytes();
        let resident = match self.resident {
            _ if self.host.binaries.saves_all() => self.shape.memory.0,
            Some(known) => known,
            // The start itself reports a checkpoint that cannot be read.
            None => NEW_VMM + blocking(read).await.unwrap_or(0),
        };
        self.gauge.demand(
            self.sleep
                .iter()
                .filter(|sleep| sleep.has_work)
                .fold(resident, |most, sleep| most.max(sleep.working_set)),
        )
    }
}
