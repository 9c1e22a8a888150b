//! Stopping a running guest while the host has no room for its writes.

use std::{sync::Arc, time::Duration};

use futures_util::future::OptionFuture;
use tokio::task::JoinHandle;
use tokio_util::sync::{CancellationToken, DropGuard};
use torpor_system::error::{Code, warn};
use torpor_vmm::{Vmm, net::Network};

use super::MicroVm;
use crate::{
    backend::Stall,
    guest::{Endpoint, Flushed, Introduction},
    scheduler::Reserve,
};

/// Nothing signals that a host would now take a write that it has refused.
const RETRY: Duration = Duration::from_millis(250);

/// A task of its own, since the sandbox's owner may be in a long operation. It ends when this is dropped.
pub struct Brake(DropGuard, JoinHandle<()>);

impl MicroVm {
    /// From now on the guest runs whenever there is room. It must be running, unless it is marked as stalled.
    pub(super) fn watch_room(&mut self) {
        let Some(run) = self.run.as_mut().filter(|_| self.agent) else { return };
        run.share.keep();
        let (vmm, reserve, stall) =
            (run.vmm.clone(), self.host.scheduler.reserve().clone(), self.stall.clone());
        let guest = Endpoint::new(vmm.clone(), self.host.guest_patience);
        let (nonce, network) = (run.record.nonces.last().cloned().unwrap_or_default(), self.network);
        let stop = CancellationToken::new();
        let guard = stop.clone().drop_guard();
        let task = tokio::spawn(async move {
            let mut was_stopped = false;
            loop {
                let set_clock = was_stopped.then(|| {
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
                tokio::select! {
                    biased;
                    () = stop.cancelled() => return,
                    () = std::future::ready(()), if stall.reason().is_some() => {}
                    () = reserve.until_short(true) => {}
                    () = vmm.blocked_on_disk() => {}
                    () = running => {}
                }
                wait_for_room(&vmm, &reserve, &stall, &stop).await;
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

    /// Completes if a guest that runs under the caller's control has nearly filled the host's disk. The
    /// caller must then stop it.
    pub(super) fn out_of_room(&self) -> impl Future<Output = anyhow::Error> + use<> {
        let vmm = self.run.as_ref().filter(|_| self.agent).map(|run| run.vmm.clone());
        let (reserve, stall) = (self.host.scheduler.reserve().clone(), self.stall.clone());
        async move {
            let Some(vmm) = vmm else { return std::future::pending().await };
            tokio::select! {
                () = reserve.until_exhausted() => {}
                () = vmm.blocked_on_disk() => {}
            }
            stall.set(true);
            Code::NoDiskSpace.error(stall.reason().unwrap_or_default())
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

/// A call to the VMM is never cut short, or it could arrive after the owner's next.
async fn wait_for_room(vmm: &Arc<Vmm>, reserve: &Reserve, stall: &Stall, stop: &CancellationToken) {
    stall.set(true);
    warn(vmm.pause().await, "cannot stop a guest that has no room to write");
    let room = async {
        tokio::time::sleep(RETRY).await;
        reserve.until_short(false).await;
    };
    if stop.run_until_cancelled(room).await.is_some() && vmm.resume().await.is_ok() {
        stall.set(false);
    }
}
