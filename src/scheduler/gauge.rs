//! What one sandbox's VM is charged, and whether its guest must stop growing.
//!
//! The charge is what its VMM holds, and a margin. When half of the margin has gone, the scheduler is asked for more. If
//! all of it goes before that is granted, the guest is stopped.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{sync::watch, time::Instant};
use torpor_common::lock;
use torpor_system::size::Size;

use super::{Amounts, Resource, limits::VM_DESCRIPTORS, memory::Held};

const MARGIN: u64 = 64 << 20;
/// About what a VMM holds besides its guest's RAM, when it has just started.
pub const NEW_VMM: u64 = 32 << 20;
/// For this long a VM keeps all that it was admitted with, since it may be about to use that.
const GRACE: Duration = Duration::from_secs(20);

#[derive(Debug)]
pub struct Gauge {
    ram: u64,
    /// Whether its guest has a disk, and so files to write out at a pause.
    has_files: bool,
    dials: Mutex<Dials>,
    /// What its guest is stopped for, and since when.
    stop: watch::Sender<Option<(Resource, Instant)>>,
    /// Set while the host is over its budget, to what this VM holds.
    overrun: watch::Sender<Option<u64>>,
}

#[derive(Debug, Default)]
struct Dials {
    /// Its VMM, and when that started.
    vmm: Option<(i32, Instant)>,
    held: Held,
    charge: u64,
}

/// What a VM asks for, to start.
#[derive(Clone, Copy, Debug)]
pub struct Demand {
    pub amounts: Amounts,
    /// It is refused unless it could come to use all of this.
    pub ram: Size,
}

impl Demand {
    /// For a guest that boots, and so writes all of its RAM.
    pub fn to_boot(ram: Size) -> Self {
        Self { amounts: Amounts([ram.0, ram.0, VM_DESCRIPTORS, 0]), ram }
    }
}

impl Gauge {
    pub fn new(ram: Size, has_files: bool) -> Arc<Self> {
        let (stop, overrun) = Default::default();
        Arc::new(Self { ram: ram.0, has_files, dials: Mutex::default(), stop, overrun })
    }

    /// For a VM that is expected to hold `resident` bytes.
    pub fn demand(&self, resident: u64) -> Demand {
        Demand { amounts: self.amounts_at(self.with_margin(resident).min(self.ram)), ram: Size(self.ram) }
    }

    /// Starts from what a VM was admitted with.
    pub(super) fn admit(&self, amounts: Amounts) {
        lock(&self.dials).charge = amounts.get(Resource::Memory);
    }

    /// Follows a VMM. One that `saves_all` of its guest's RAM at a pause also holds all of it.
    pub fn attach(&self, pid: i32, saves_all: bool) {
        let mut dials = lock(&self.dials);
        (dials.vmm, dials.held) = (Some((pid, Instant::now())), Held::default());
        if saves_all {
            dials.charge = dials.charge.max(self.ram);
        } else if dials.charge == 0 {
            // It comes from an earlier daemon, and must ask for its margin like any guest that grows.
            dials.charge = Held::by(pid).unwrap_or_default().resident.max(1);
        }
    }

    /// Gives what its VMM held last.
    pub fn detach(&self) -> u64 {
        let last = self.sample();
        let mut dials = lock(&self.dials);
        (dials.vmm, dials.held) = (None, Held::default());
        self.stop.send_replace(None);
        self.overrun.send_replace(None);
        last
    }

    /// Reads what its VMM holds, and gives that. The charge follows at once if it has been overtaken or is far too high.
    pub fn sample(&self) -> u64 {
        let mut dials = lock(&self.dials);
        if let Some((pid, since)) = dials.vmm {
            dials.held = Held::by(pid).unwrap_or(dials.held);
            let total = dials.total();
            let most = if since.elapsed() > GRACE { self.with_margin(total + MARGIN / 2) } else { u64::MAX };
            dials.charge = dials.charge.min(most).max(total);
        }
        dials.held.resident
    }

    pub(super) fn ram(&self) -> u64 {
        self.ram
    }

    pub fn used(&self) -> u64 {
        lock(&self.dials).held.resident
    }

    pub fn charge(&self) -> u64 {
        lock(&self.dials).charge
    }

    pub fn amounts(&self) -> Amounts {
        self.amounts_at(self.charge())
    }

    /// The disk space that its next pause may take: for RAM, and for the files that its guest has yet to write out.
    pub fn pause_bytes(&self) -> (u64, u64) {
        self.pause_bytes_at(self.charge())
    }

    /// Whether a pause would give back much of what it holds, if its guest has `in_use` bytes that are not free.
    pub fn has_freed_much(&self, in_use: u64) -> bool {
        self.used() > in_use.saturating_add(2 * MARGIN).saturating_add(in_use / 2)
    }

    /// Whether its guest could come to hold more than it is charged.
    pub(super) fn can_grow(&self) -> bool {
        self.charge() < self.ram
    }

    /// What it needs on top of its charge. A guest that is charged for all of its RAM needs nothing more, ever.
    pub(super) fn growth(&self) -> Amounts {
        let dials = lock(&self.dials);
        let is_due =
            dials.vmm.is_some() && dials.charge < self.ram && dials.total() + MARGIN / 2 > dials.charge;
        if is_due {
            self.amounts_at(self.with_margin(dials.total())) - self.amounts_at(dials.charge)
        } else {
            Amounts::default()
        }
    }

    /// Carries out a decision about its growth. `short` is what the host lacks for that.
    pub(super) fn settle(&self, growth: Amounts, short: Option<Resource>, now: Instant) {
        let mut dials = lock(&self.dials);
        dials.charge += if short.is_none() { growth.get(Resource::Memory) } else { 0 };
        let short = short.filter(|_| dials.vmm.is_some() && dials.total() >= dials.charge);
        self.stop.send_if_modified(|stop| {
            let is_new = stop.map(|(resource, _)| resource) != short;
            *stop = short.map(|resource| (resource, stop.map_or(now, |(_, since)| since)));
            is_new
        });
    }

    /// What its guest must be stopped for, and since when.
    pub fn stop(&self) -> Option<(Resource, Instant)> {
        *self.stop.borrow()
    }

    /// Gives what its guest must be stopped for.
    pub async fn until_stopped(&self) -> Resource {
        let stop = self.stop.subscribe().wait_for(Option::is_some).await.ok().and_then(|stop| *stop);
        stop.map_or(Resource::Memory, |(lacking, _)| lacking)
    }

    pub async fn until_released(&self) {
        let _ = self.stop.subscribe().wait_for(Option::is_none).await;
    }

    pub(super) fn note_overrun(&self, is_over: bool) {
        let now = is_over.then(|| self.used());
        self.overrun.send_if_modified(|overrun| std::mem::replace(overrun, now) != now);
    }

    /// For a guest that must run for a moment in spite of a shortage. Completes if it has gone on growing, and the host
    /// is well over its budget.
    pub fn until_overrun(&self) -> impl Future<Output = ()> + use<> {
        let (mut overrun, most, ram) = (self.overrun.subscribe(), self.charge() + MARGIN / 4, self.ram);
        async move {
            if most >= ram || overrun.wait_for(|held| held.is_some_and(|held| held > most)).await.is_err() {
                std::future::pending().await
            }
        }
    }

    fn with_margin(&self, held: u64) -> u64 {
        held.saturating_add(MARGIN).min(self.ram.max(held))
    }

    fn amounts_at(&self, charge: u64) -> Amounts {
        let (ram, files) = self.pause_bytes_at(charge);
        Amounts([charge, ram + files, VM_DESCRIPTORS, 0])
    }

    /// A new base may be half as large again as the pages that changed. Linux lets a fifth of its RAM be files that it has yet to
    /// write out, and those are among the changed pages too.
    fn pause_bytes_at(&self, charge: u64) -> (u64, u64) {
        (self.ram.min(charge + charge / 2), if self.has_files { charge.min(self.ram / 4) } else { 0 })
    }
}

impl Dials {
    /// A page in swap may come back at any time, and a pause must save it.
    fn total(&self) -> u64 {
        self.held.resident + self.held.swapped
    }
}
