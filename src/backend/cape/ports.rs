//! Ports for workloads. Any two may land on one node, or come through one tunnel, so none is shared.

use std::{
    collections::BTreeSet,
    ops::RangeInclusive,
    sync::{Arc, Mutex},
};

use torpor_common::lock;
use torpor_system::error::Code;

pub struct Ports {
    range: RangeInclusive<u16>,
    ledger: Mutex<Ledger>,
}

#[derive(Default)]
struct Ledger {
    taken: BTreeSet<u16>,
    latest: u16,
}

/// One port, until dropped.
pub struct Port {
    pub number: u16,
    ports: Arc<Ports>,
}

impl Ports {
    pub fn new(range: RangeInclusive<u16>) -> Arc<Self> {
        Arc::new(Self { range, ledger: Mutex::default() })
    }

    /// Goes round the range, because a workload may hold its port for a while after its cancel.
    pub fn take(self: &Arc<Self>) -> anyhow::Result<Port> {
        let mut ledger = lock(&self.ledger);
        let free = self.range.clone().filter(|port| !ledger.taken.contains(port));
        let number = free.min_by_key(|port| (*port <= ledger.latest, *port)).ok_or_else(|| {
            Code::Busy.error(format!(
                "temporarily unavailable: every port from {} to {} is in use; kill a CAPE sandbox, or widen \
                 cape.ports",
                self.range.start(),
                self.range.end()
            ))
        })?;
        ledger.taken.insert(number);
        ledger.latest = number;
        Ok(Port { number, ports: self.clone() })
    }

    /// For a workload that has its port already, in the range or not.
    pub fn impose(self: &Arc<Self>, number: u16) -> Port {
        let mut ledger = lock(&self.ledger);
        ledger.taken.insert(number);
        ledger.latest = ledger.latest.max(number);
        Port { number, ports: self.clone() }
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        lock(&self.ports.ledger).taken.remove(&self.number);
    }
}
