//! Getting a guest to answer: from a template, from a pause, or from an earlier daemon.

use std::sync::Arc;

use anyhow::Context;
use nix::sys::signal::SIGCONT;
use torpor_common::files;
use torpor_gateway::Gate;
use torpor_snapshot::{Checkpoint, ProvenVmm};
use torpor_system::{
    blocking, durable,
    error::{Code, Coded, warn},
    fault,
    id::Id,
};
use torpor_vmm::{Starter, VmState, net::Network};

use super::{
    MicroVm, classify,
    record::{MachineRecord, RunRecord, StoredState},
    save::sync_new,
};
use crate::{
    backend::{Machine, Sleep, State},
    guest::{Endpoint, Introduction},
};

const AMNESIA: &str =
    "the guest does not remember what it was told before, so its memory is not what was saved";

impl MicroVm {
    pub(super) async fn start_from_template(&mut self) -> anyhow::Result<()> {
        let (template, vm_dir) =
            (self.template.take().context("it was created before")?, self.vm_dir.clone());
        let cloned = blocking(move || {
            // An error then names the template's file.
            let checkpoint = template.checkpoint()?;
            checkpoint.verify(torpor_snapshot::Depth::Start)?;
            anyhow::Ok(checkpoint.link_into(&vm_dir)?.store_unsynced()?)
        });
        cloned.await?;
        fault::step("create.cloned")?;
        self.restore().await?;
        // What its guest syncs must outlast a power cut, and so must the way to it.
        let (vm_dir, has_disk) = (self.vm_dir.clone(), self.agent);
        let synced = blocking(move || if has_disk { sync_new(&vm_dir) } else { Ok(()) });
        let (synced, woken) = tokio::join!(synced, self.wake());
        woken.and(Ok(synced?))
    }

    /// Takes a paused machine to running. A failure leaves it paused.
    pub async fn resume(&mut self) -> anyhow::Result<()> {
        let explain = |error| classify(error, "resume the sandbox");
        self.interrupt_compaction().await;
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

    /// Loads the checkpoint into a new VMM, and records that the guest may have run.
    async fn restore(&mut self) -> anyhow::Result<()> {
        let (checkpoint, starter, proven) = self.open(self.vm_dir.clone()).await?;
        let release = proven.vmm.clone();
        // A VMM that refuses the CPU gives only the numbers of some registers.
        self.restore_on(checkpoint, &starter, proven).await.map_err(|error| match release.lacking(&self.cpu_features) {
            Some(feature) if matches!(Coded::from(&error).code, Code::Internal | Code::VmmFailed | Code::VmmUnavailable) => {
                let why = format!("the guest booted on a CPU with {feature:.40}, which this host lacks; reboot the sandbox, or rebuild the template");
                error.context(Code::SnapshotIncompatible.with(why))
            }
            _ => error,
        })
    }

    async fn restore_on(
        &mut self,
        mut checkpoint: Checkpoint,
        starter: &Starter,
        proven: ProvenVmm,
    ) -> anyhow::Result<()> {
        self.has_tap = checkpoint.needs_tap();
        let is_wired = self.network == Network::Outbound || self.has_tap;
        if is_wired {
            self.cell.wire(self.network).await?;
        }
        let (nonces, by) =
            ([checkpoint.vm()?.nonces.clone(), vec![Id::random().to_string()]].concat(), proven.clone());
        let (restore, checkpoint) =
            blocking(move || checkpoint.begin_restore(&by).map(|restore| (restore, checkpoint))).await?;
        self.disk_bytes = checkpoint.disk_bytes();
        let (site, checked) = (restore.site(&self.cell), blocking(move || checkpoint.overlay()));
        let (vmm, checked) = starter.to_restore(&site, &proven.vmm, &restore.source, checked).await?;
        let run = RunRecord { vmm: vmm.process().identity().clone(), proven, nonces, is_wired };
        self.begin_run(vmm.clone(), run.clone());

        let (record, vm_dir, is_new) =
            (self.record(StoredState::Running(run)), self.vm_dir.clone(), self.state == State::Creating);
        let (next, path) = (MachineRecord::next_path(&vm_dir), MachineRecord::path(&vm_dir));
        let written = next.clone();
        let written = blocking(move || {
            if is_new { durable::create(&written, &record).map(drop) } else { record.store_next(&vm_dir) }
        });
        let (report, is_written) = tokio::sync::oneshot::channel();
        let recorded = async {
            is_written.await.map_err(std::io::Error::other)??;
            blocking(move || fault::step("start.recorded").and_then(|()| fs_err::rename(next, path))).await
        };
        let restored = async {
            let overlay = checked.await?;
            fault::step("start.spawned")?;
            vmm.restore(&restore.source, overlay, recorded).await
        };
        tokio::join!(restored, async { report.send(written.await) }).0
    }

    /// Starts the vCPUs, and makes sure that the guest is the one that was saved.
    async fn wake(&mut self) -> anyhow::Result<()> {
        // A bare kernel's console is its users'.
        if let Some(run) = self.run.as_mut().filter(|run| self.agent && run.listener.is_none()) {
            run.listener = self.journal.listen(&run.vmm).await;
        }
        self.run_and_greet(true).await?;
        fault::step("start.greeted")?;
        (self.state, self.sleep) = (State::Running, None);
        Ok(())
    }

    /// Lets the vCPUs run, and waits for the guest to answer. Whether it does or not, it is then held to the
    /// host's free space and memory.
    pub(super) async fn run_and_greet(&mut self, is_starting: bool) -> anyhow::Result<()> {
        self.take_control().await;
        self.stall.set(None);
        let (vmm, out_of_room) = (self.run()?.vmm.clone(), self.out_of_room());
        let greeted = async {
            vmm.resume().await?;
            // Its RAM is about to change, so a capture from before is of no use any more.
            files::remove(&self.vm_dir.closing())?;
            if is_starting {
                fault::step("start.resumed")?;
                if self.network == Network::Outbound && !self.has_tap {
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

    /// Reseeds the guest and sets its clock. One that has lost its memory fails the sandbox.
    async fn greet(&mut self) -> anyhow::Result<()> {
        let Some(run) = self.run.as_mut().filter(|_| self.agent) else { return Ok(()) };
        let nonce = run.record.nonces.last().cloned().unwrap_or_default();
        let guest = Endpoint::new(run.vmm.clone(), self.host.guest_patience);
        let setup = self.gate.as_ref().map(|gate| gate.setup());
        let introduction = Introduction {
            nonce: &nonce,
            network: self.network == Network::Outbound,
            sandbox: Some(&self.id),
            gateway: setup.as_ref(),
            ends_tethers: !self.has_greeted,
            spares_callers: self.is_rewound,
            slept: self.sleep.as_ref().map(Sleep::time_idle).unwrap_or_default(),
        };
        let greeting = guest.handshake(introduction).await?;
        if greeting.nonce.is_some_and(|held| run.record.nonces.contains(&held)) {
            (run.record.nonces, run.abilities) = (vec![nonce], greeting.abilities);
            self.serve_mounts(guest, !self.has_greeted).await?;
            self.has_greeted = true;
            return Ok(());
        }
        self.fail(AMNESIA.into()).await;
        Err(Code::SandboxFailed.error(AMNESIA))
    }

    /// From its next start, or from [`Self::tell_of_gateway`], its only way out is through that gate.
    pub fn use_gateway(&mut self, gate: Arc<Gate>) {
        (self.gate, self.network) = (Some(gate), Network::None);
    }

    /// Cuts off the network that it has had, and tells a guest that is running what the gateway needs of it now.
    pub async fn tell_of_gateway(&mut self) -> anyhow::Result<()> {
        tokio::task::block_in_place(|| self.cell.unplug())?;
        if self.state != State::Running {
            return Ok(());
        }
        self.greet()
            .await
            .map_err(|error| classify(error, "tell the guest of the new policy, which is in force"))
    }

    /// Goes back to the checkpoint, to which the guest has added nothing.
    async fn undo_restore(&mut self) {
        // If this is lost, the next daemon may take the sandbox for failed, and a rollback mends that.
        warn(self.store(StoredState::Paused).await, "cannot record that the sandbox is paused again");
        let next = MachineRecord::next_path(&self.vm_dir);
        let _ = blocking(move || files::remove(&next)).await;
        self.come_to_rest("did not resume").await;
    }

    /// If the guest has written to its disk, it takes a new checkpoint to be paused again.
    async fn undo_wake(&mut self) {
        let Some(vmm) = self.run.as_ref().map(|run| run.vmm.clone()) else { return };
        let vm_dir = self.vm_dir.clone();
        self.take_control().await;
        let frozen = vmm.pause().await;
        if blocking(move || anyhow::Ok(vm_dir.open()?.has_live_writes()?))
            .await
            .is_ok_and(|has_written| !has_written)
        {
            return self.undo_restore().await;
        }
        // If it cannot be saved, it is asked again later.
        self.state = State::Unconfirmed;
        let undone = async {
            frozen.inspect_err(|_| self.watch_room())?;
            self.pause_to_disk(self.sleep.clone()).await
        };
        warn(undone.await, "cannot pause the sandbox again after a failed resume");
    }

    pub(super) async fn adopt(&mut self) -> anyhow::Result<()> {
        let Some(vmm) = self.run.as_ref().map(|run| run.vmm.clone()) else {
            self.fail("the VMM ended while the daemon was not running".into()).await;
            return Ok(());
        };
        // The last daemon may have been anywhere in a pause, a snapshot or a resume.
        // If its guard stopped the VMM and was then killed, nothing else would let that go on.
        let state = vmm.state().await.inspect_err(|_| _ = vmm.process().signal(Some(SIGCONT)))?;
        if !matches!(state, Some(VmState::Running | VmState::Paused)) {
            if !self.finish_closed_pause().await? {
                self.fail("the VMM no longer holds its VM".into()).await;
            }
            return Ok(());
        }
        if self.run()?.record.is_wired
            && let Err(error) = self.cell.rewire(self.network, vmm.process().pid()).await
        {
            tracing::warn!("the sandbox's network keeps its old rules until its next pause: {error:#}");
        }
        self.wake().await
    }
}
