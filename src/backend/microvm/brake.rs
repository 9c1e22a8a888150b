//! Stopping a running guest while the host has no room for its writes, or no memory for it to grow into.

use std::{sync::Arc, time::Duration};

use futures_util::future::OptionFuture;
use tokio::task::JoinHandle;
use tokio_util::sync::{CancellationToken, DropGuard};
use torpor_system::error::warn;
use torpor_vmm::net::Network;

use super::MicroVm;
use crate::{
    backend::Stall,
    guest::{Endpoint, Flushed, Introduction},
    scheduler::{Gauge, Reserve, Resource},
};

/// Nothing signals that a host would now take a write that it has refused.
const RETRY: Duration = Duration::from_millis(250);

/// A task of its own, since the sandbox's owner may be in a long operation. It ends when this is dropped.
pub struct Brake(DropGuard, JoinHandle<()>);

/// What a guest must not run without.
struct Room {
    /// Unset for a guest that has no disk.
    reserve: Option<Arc<Reserve>>,
    gauge: Arc<Gauge>,
}

impl Room {
    async fn until_short(&self) -> Resource {
        tokio::select! {
            Some(()) = OptionFuture::from(self.reserve.as_ref().map(|reserve| reserve.until_short(true))) => Resource::Disk,
            lacking = self.gauge.until_stopped() => lacking,
        }
    }

    async fn until_free(&self, lacking: Resource) {
        if lacking == Resource::Disk {
            tokio::time::sleep(RETRY).await;
        }
        while self.reserve.as_ref().is_some_and(|reserve| reserve.is_short()) || self.gauge.stop().is_some() {
            OptionFuture::from(self.reserve.as_ref().map(|reserve| reserve.until_short(false))).await;
            self.gauge.until_released().await;
        }
    }
}

impl MicroVm {
    fn room(&self) -> Room {
        Room { reserve: self.agent.then(|| self.host.scheduler.reserve().clone()), gauge: self.gauge.clone() }
    }

    /// From now on the guest runs whenever there is room. It must be running, unless it is marked as stalled.
    pub(super) fn watch_room(&mut self) {
        let room = self.room();
        let Some(run) = self.run.as_mut() else { return };
        run.share.keep();
        let (vmm, stall, has_agent) = (run.vmm.clone(), self.stall.clone(), self.agent);
        let guest = Endpoint::new(vmm.clone(), self.host.guest_patience);
        let (nonce, network) = (run.record.nonces.last().cloned().unwrap_or_default(), self.network);
        let stop = CancellationToken::new();
        let guard = stop.clone().drop_guard();
        let task = tokio::spawn(async move {
            let mut was_stopped = false;
            loop {
                let set_clock = (was_stopped && has_agent).then(|| {
                    guest.handshake(Introduction {
                        nonce: &nonce,
                        network: network == Network::Outbound,
                        ..Introduction::default()
                    })
                });
                let running = async {
                    OptionFuture::from(set_clock).await;
                    std::future::pending().await
                };
                let lacking = tokio::select! {
                    biased;
                    () = stop.cancelled() => return,
                    Some(lacking) = std::future::ready(stall.resource()) => lacking,
                    lacking = room.until_short() => lacking,
                    () = vmm.blocked_on_disk() => Resource::Disk,
                    never = running => never,
                };
                stall.set(Some(lacking));
                // A call to the VMM is never cut short, or it could arrive after the owner's next.
                warn(vmm.pause().await, "cannot stop a guest that has no room");
                if stop.run_until_cancelled(room.until_free(lacking)).await.is_some()
                    && vmm.resume().await.is_ok()
                {
                    stall.set(None);
                }
                was_stopped = true;
            }
        });
        run.brake = Some(Brake(guard, task));
    }

    /// Leaves it to the caller to stop and start the guest, until [`Self::watch_room`]. It may be stopped now.
    pub(super) async fn take_control(&mut self) {
        let Some(run) = &mut self.run else { return };
        if let Some(Brake(guard, task)) = run.brake.take() {
            drop(guard);
            let _ = task.await;
        }
        run.share.allow_flush();
    }

    /// Completes if a guest that runs under the caller's control has nearly filled the host's disk or memory. The
    /// caller must then stop it.
    pub(super) fn out_of_room(&self) -> impl Future<Output = anyhow::Error> + use<> {
        let vmm = self.run.as_ref().filter(|_| self.agent).map(|run| run.vmm.clone());
        let (reserve, stall) = (self.host.scheduler.reserve().clone(), self.stall.clone());
        let overrun = self.gauge.until_overrun();
        async move {
            let Some(vmm) = vmm else { return std::future::pending().await };
            let lacking = tokio::select! {
                () = reserve.until_exhausted() => Resource::Disk,
                () = vmm.blocked_on_disk() => Resource::Disk,
                () = overrun => Resource::Memory,
            };
            stall.set(Some(lacking));
            Stall::explain(lacking).into()
        }
    }

    /// Takes control, and has the guest write its files out. One that is hung or hostile must still be saved, so
    /// a failure is only logged.
    pub(super) async fn flush(&mut self) -> Option<Flushed> {
        self.take_control().await;
        let run = self.run.as_ref().filter(|_| self.agent)?;
        let flushed = async {
            torpor_system::fault::step("flush.asked")?;
            if self.stall.reason().is_some() {
                run.vmm.resume().await?;
            }
            anyhow::Ok(Endpoint::new(run.vmm.clone(), self.host.guest_patience).flush(&run.abilities).await?)
        };
        let flushed = tokio::select! {
            biased;
            error = self.out_of_room() => Err(error),
            flushed = flushed => flushed,
        };
        flushed.inspect_err(|error| tracing::warn!("a guest has not written its files out: {error:#}")).ok()
    }
}
