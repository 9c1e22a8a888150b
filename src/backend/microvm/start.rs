//! Getting a guest to answer: from a template, from a pause, or from an earlier daemon.

use anyhow::Context;
use torpor_snapshot::ProvenVmm;
use torpor_system::{
    blocking,
    error::{Code, Coded, HostFault, warn},
    fault,
    id::Id,
};
use torpor_vmm::{Starter, VmState, net::Network};

use super::{
    Chore, MicroVm, classify,
    record::{MachineRecord, RunRecord, StoredState},
};
use crate::{
    backend::{Machine, State},
    guest::{Endpoint, Introduction},
};

const AMNESIA: &str =
    "the guest does not remember what it was told before, so its memory is not what was saved";

impl MicroVm {
    pub(super) async fn start_from_template(&mut self) -> anyhow::Result<()> {
        let (template, vm_dir) =
            (self.template.take().context("it was created before")?, self.vm_dir.clone());
        blocking(move || template.vm_dir().clone_to(&vm_dir)).await?;
        fault::step("create.cloned")?;
        self.restore().await?;
        // What its guest syncs must outlast a power cut, and so must the way to it.
        let (vm_dir, has_disk) = (self.vm_dir.clone(), self.agent);
        let synced =
            blocking(
                move || if has_disk { vm_dir.sync_disks(&MachineRecord::path(&vm_dir)) } else { Ok(()) },
            );
        let (synced, woken) = tokio::join!(synced, self.wake());
        woken.and(Ok(synced?))
    }

    /// Takes a paused machine to running. A failure leaves it paused.
    pub async fn resume(&mut self) -> anyhow::Result<()> {
        let explain = |error| classify(error, "resume the sandbox");
        if let Err(error) = self.restore().await {
            self.undo_restore().await;
            return Err(explain(error));
        }
        let woken = self.wake().await;
        if woken.is_err() && self.state == State::Paused {
            self.undo_wake().await;
        }
        woken.map_err(explain)
    }

    /// Loads the snapshot into a new VMM, and records that it is used up.
    async fn restore(&mut self) -> anyhow::Result<()> {
        let (starter, proven) = self.host.binaries.for_snapshot(&self.vm_dir).await?;
        let release = proven.vmm.clone();
        // A VMM that refuses the CPU gives only the numbers of some registers.
        self.restore_on(&starter, proven).await.map_err(|error| match release.lacking(&self.cpu_features) {
            Some(feature) if matches!(Coded::from(&error).code, Code::Internal | Code::VmmFailed | Code::VmmUnavailable) => {
                let why = format!("the guest booted on a CPU with {feature:.40}, which this host lacks; reboot the sandbox, or rebuild the template");
                error.context(Code::SnapshotIncompatible.with(why))
            }
            _ => error,
        })
    }

    async fn restore_on(&mut self, starter: &Starter, proven: ProvenVmm) -> anyhow::Result<()> {
        let is_wired = self.network == Network::Outbound || self.vm_dir.needs_tap();
        if is_wired {
            self.cell.wire(self.network).await?;
        }
        // Starting a VMM gives the disk another owner, which would look like a change to it.
        let vm_dir = self.vm_dir.clone();
        blocking(move || torpor_snapshot::verify_disk(&vm_dir)).await?;
        let prepared = blocking({
            let (vm_dir, proven, threshold) =
                (self.vm_dir.clone(), proven.clone(), self.host.merge_threshold);
            move || torpor_snapshot::prepare(&vm_dir, &proven, threshold)
        });
        let (site, source) = (self.vm_dir.site(&self.cell), self.vm_dir.source(&proven));
        let (vmm, prepared) = starter.to_restore(&site, &proven.vmm, &source, prepared).await?;
        let record =
            RunRecord { vmm: vmm.process().identity().clone(), proven, nonces: Vec::new(), is_wired };
        self.begin_run(vmm.clone(), record);
        let torpor_snapshot::Prepared { mut nonces, overlay, sums } = prepared.await?;
        self.sums = sums.but_the_disk();
        fault::step("start.spawned")?;

        nonces.push(Id::random().to_string());
        self.run.iter_mut().for_each(|run| run.record.nonces = nonces.clone());
        let run = self.run()?;
        let (record, vm_dir) = (self.record(StoredState::Running(run.record.clone())), self.vm_dir.clone());
        let is_new = self.state == State::Creating;
        let record = move || {
            if is_new { record.store_unsynced(&vm_dir) } else { record.store(&vm_dir) }?;
            fault::step("start.recorded")
        };
        vmm.restore(&source, overlay, async { blocking(record).await }).await?;
        self.run.iter_mut().filter(|_| !is_new).for_each(|run| run.unsynced = torpor_snapshot::Unsynced::New);
        Ok(())
    }

    /// Starts the vCPUs, and makes sure that the guest is the one that was saved.
    async fn wake(&mut self) -> anyhow::Result<()> {
        // A bare kernel's console is its users'.
        if let Some(run) = self.run.as_mut().filter(|run| self.agent && run.listener.is_none()) {
            run.listener = self.journal.listen(&run.vmm).await;
        }
        self.run_and_greet(true).await?;
        fault::step("start.greeted")?;
        self.invalidate().await?;
        (self.state, self.chore) = (State::Running, Some(Chore::ExpireSnapshot));
        Ok(())
    }

    /// Lets the vCPUs run, and waits for the guest to answer. Whether it does or not, it is then held to the
    /// host's free space.
    pub(super) async fn run_and_greet(&mut self, is_starting: bool) -> anyhow::Result<()> {
        self.take_control().await;
        self.stall.set(false);
        let (vmm, out_of_room) = (self.run()?.vmm.clone(), self.out_of_room());
        let greeted = async {
            vmm.resume().await?;
            if is_starting {
                fault::step("start.resumed")?;
                if self.network == Network::Outbound && !self.vm_dir.needs_tap() {
                    vmm.plug_network().await?;
                    fault::step("start.plugged")?;
                }
            }
            self.greet().await
        };
        let greeted = tokio::select! {
            biased;
            error = out_of_room => Err(error),
            greeted = greeted => greeted,
        };
        self.watch_room();
        greeted
    }

    async fn invalidate(&self) -> std::io::Result<()> {
        let vm_dir = self.vm_dir.clone();
        blocking(move || vm_dir.invalidate()).await
    }

    /// Reseeds the guest and sets its clock. One that has lost its memory fails the sandbox.
    async fn greet(&mut self) -> anyhow::Result<()> {
        let Some(run) = self.run.as_mut().filter(|_| self.agent) else { return Ok(()) };
        let nonce = run.record.nonces.last().cloned().unwrap_or_default();
        let guest = Endpoint::new(run.vmm.clone(), self.host.guest_patience);
        let introduction = Introduction {
            nonce: &nonce,
            network: self.network == Network::Outbound,
            sandbox: Some(&self.id),
            ends_tethers: !self.has_greeted,
        };
        let greeting = guest.handshake(introduction).await?;
        if greeting.nonce.is_some_and(|held| run.record.nonces.contains(&held)) {
            (run.record.nonces, run.abilities) = (vec![nonce], greeting.abilities);
            self.has_greeted = true;
            return Ok(());
        }
        self.fail(AMNESIA.into()).await;
        Err(Code::SandboxFailed.error(AMNESIA))
    }

    /// The guest has not run, so the snapshot is as good as it was.
    async fn undo_restore(&mut self) {
        // If this is lost, the next daemon finds no VMM and a whole snapshot, and says the same.
        warn(self.store(StoredState::Paused).await, "cannot record that the sandbox is paused again");
        self.end_run("did not resume").await;
        let vm_dir = self.vm_dir.clone();
        let _ = blocking(move || vm_dir.sweep()).await;
    }

    /// If the guest has written to its disk, it takes a new snapshot to be paused again.
    async fn undo_wake(&mut self) {
        let Some(vmm) = self.run.as_ref().map(|run| run.vmm.clone()) else { return };
        let vm_dir = self.vm_dir.clone();
        self.take_control().await;
        let frozen = vmm.pause().await;
        let undone = if blocking(move || torpor_snapshot::verify(&vm_dir)).await.is_ok() {
            self.fall_back("its VMM stopped answering during a resume").await
        } else {
            // The VMM has the only copy of the guest's memory now. If it cannot be saved, it is asked again later.
            self.state = State::Unconfirmed;
            async {
                frozen.inspect_err(|_| self.watch_room())?;
                self.pause_to_disk().await
            }
            .await
        };
        warn(undone, "cannot pause the sandbox again after a failed resume");
    }

    pub(super) async fn adopt(&mut self) -> anyhow::Result<()> {
        let Some(vmm) = self.run.as_ref().map(|run| run.vmm.clone()) else {
            return self.fall_back("the VMM ended while the daemon was not running").await;
        };
        match vmm.state().await? {
            // The last daemon may have been anywhere in a pause, a snapshot or a resume.
            Some(VmState::Running | VmState::Paused) => {
                self.invalidate().await?;
                if self.run()?.record.is_wired
                    && let Err(error) = self.cell.rewire(self.network, vmm.process().pid()).await
                {
                    tracing::warn!(
                        "the sandbox's network keeps its old rules until its next pause: {error:#}"
                    );
                }
                self.wake().await
            }
            _ => self.fall_back("the VMM no longer holds its VM").await,
        }
    }

    /// Settles a machine that has no VM any more. A snapshot is invalidated before any command
    /// runs, and notices a changed disk, so one that is still whole has missed nothing.
    async fn fall_back(&mut self, reason: &str) -> anyhow::Result<()> {
        self.end_run(&format!("failed ({reason})")).await;
        let (vm_dir, record) = (self.vm_dir.clone(), self.record(StoredState::Paused));
        let paused = blocking(move || {
            torpor_snapshot::verify(&vm_dir)?;
            vm_dir.sweep()?;
            vm_dir.sync_snapshot()?;
            vm_dir.sync_root_and_entry()?;
            anyhow::Ok(record.store(&vm_dir)?)
        });
        match paused.await {
            Ok(()) => self.state = State::Paused,
            Err(error) if HostFault::of(error.as_ref()).is_some() => {
                self.state = State::Unconfirmed;
                return Err(error);
            }
            Err(_) => self.fail(reason.into()).await,
        }
        Ok(())
    }
}
