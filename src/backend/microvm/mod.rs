//! A sandbox as a VM that has a process only while it runs.

mod brake;
mod compaction;
pub mod fsck;
mod mounts;
mod record;
mod replace;
mod room;
mod save;
mod start;

use std::{collections::HashMap, path::PathBuf, sync::Arc, time::Duration};

use async_trait::async_trait;
use futures_util::future::OptionFuture;
use tokio::{sync::watch, task::JoinHandle};
use tokio_util::task::AbortOnDropHandle;
use torpor_common::{files, in_full};
use torpor_gateway::Gate;
use torpor_protocol::{Abilities, Ability};
use torpor_snapshot::{Checkpoint, Method, ProvenVmm, VmDir};
use torpor_system::{
    blocking,
    durable::{self, LoadError},
    entry::Entry,
    error::{Code, Coded, warn},
    id::Id,
    process::Process,
    size::Size,
};
use torpor_vmm::{Release, Starter, Vmm, jail::Cell, net::Network};
use torpor_volumes::{Mounted, Volumes};

use self::{
    compaction::Compaction,
    record::{MachineRecord, RunRecord, StoredState},
};
use super::{Guest, Journal, Machine, Sleep, SnapshotSizes, Stall, State, Status, Tidied};
use crate::{
    binaries::Binaries,
    guest::Endpoint,
    metrics::Meter,
    scheduler::{Amounts, Demand, Gauge, Resource, Scheduler, Share},
    template::{Shape, Template, VmProfile},
};

/// What all microVMs on this host share.
pub struct Host {
    pub binaries: Binaries,
    pub scheduler: Arc<Scheduler>,
    pub volumes: Arc<Volumes>,
    pub guest_agent: PathBuf,
    pub guest_patience: Duration,
    pub boot_patience: Duration,
    pub merge_threshold: Size,
    /// Unset, nothing is packed.
    pub pack_after: Option<Duration>,
    /// A permit for each job of compaction that may run at once. No request needs one.
    pub compactions: tokio::sync::Semaphore,
}

pub struct MicroVm {
    id: Id,
    host: Arc<Host>,
    vm_dir: VmDir,
    shape: Shape,
    agent: bool,
    /// What its network device leads to. That is nothing, once it has a gate.
    network: Network,
    gate: Option<Arc<Gate>>,
    /// Set if it has any mounts.
    mounted: Option<Arc<Mounted>>,
    cpu_features: Arc<str>,
    cell: Cell,
    /// Until the first start.
    template: Option<Arc<Template>>,
    state: State,
    run: Option<Run>,
    sizes: Option<SnapshotSizes>,
    /// These two are as in its last record.
    profile: Option<Arc<VmProfile>>,
    serial: u64,
    /// These two are of the checkpoint that its guest was restored from.
    disk_bytes: u64,
    has_tap: bool,
    /// Whether this daemon has greeted this guest, and so may have clients that wait for its commands.
    has_greeted: bool,
    /// Whether this daemon has made it from a snapshot or rolled it back, and has not only taken it over.
    is_rewound: bool,
    /// Set from a pause that torpor chose until the guest has answered again.
    sleep: Option<Sleep>,
    gauge: Arc<Gauge>,
    /// The memory that a new VMM would hold, if that is known without reading the checkpoint.
    resident: Option<u64>,
    stall: Stall,
    meter: Arc<Meter>,
    journal: Arc<Journal>,
    compaction: Compaction,
}

/// One VMM's life.
struct Run {
    vmm: Arc<Vmm>,
    record: RunRecord,
    ended: watch::Sender<Option<String>>,
    /// From its last greeting.
    abilities: Abilities,
    /// Reads its console.
    listener: Option<JoinHandle<()>>,
    /// Answers its calls about its mounts' files.
    line: Option<AbortOnDropHandle<()>>,
    share: Share,
    brake: Option<brake::Brake>,
}

impl Run {
    /// Says why the run is about to end. The first reason stands.
    fn tell_commands(&self, why: &str) {
        self.ended.send_modify(|reason| _ = reason.get_or_insert_with(|| why.into()));
    }
}

impl MicroVm {
    pub fn new(host: Arc<Host>, entry: &Entry, profile: &VmProfile, template: Arc<Template>) -> Self {
        Self { template: Some(template), is_rewound: true, ..Self::blank(host, entry, profile) }
    }

    fn blank(host: Arc<Host>, entry: &Entry, profile: &VmProfile) -> Self {
        let (vm_dir, meter) = (VmDir::at(entry.dir.join("vm")), Arc::default());
        Self {
            cell: host.binaries.starter.jail.cell(
                entry.id.as_str(),
                profile.shape.vcpus,
                profile.shape.memory,
            ),
            id: entry.id.clone(),
            mounted: (!profile.mounts.is_empty())
                .then(|| host.volumes.mount(entry.id.clone(), profile.mounts.clone()).into()),
            host,
            vm_dir,
            shape: profile.shape,
            agent: profile.agent,
            network: profile.network,
            gate: None,
            cpu_features: profile.cpu_features.clone(),
            template: None,
            state: State::Creating,
            run: None,
            sizes: None,
            profile: None,
            serial: 0,
            disk_bytes: 0,
            has_tap: false,
            has_greeted: false,
            is_rewound: false,
            sleep: None,
            gauge: Gauge::new(profile.shape.memory, profile.agent),
            resident: None,
            stall: Stall::default(),
            meter,
            journal: Journal::in_dir(&entry.dir),
            compaction: Compaction::default(),
        }
    }

    /// Reads the entry's record, and takes the VMM that it names out of `vmms`. Nothing is changed.
    pub fn load(
        host: Arc<Host>,
        entry: &Entry,
        profile: &VmProfile,
        vmms: &mut HashMap<i32, Process>,
    ) -> anyhow::Result<Self> {
        let mut machine = Self::blank(host, entry, profile);
        match MachineRecord::load(&machine.vm_dir) {
            Ok(record) => machine.state = machine.take_up(record, vmms)?,
            Err(damage) if damage.is_damage() => machine.state = State::Failed(in_full(damage)),
            Err(error) => return Err(error.into()),
        }
        Ok(machine)
    }

    /// A machine whose files are left as they are, for an operator to mend or kill.
    pub fn unreadable(host: Arc<Host>, entry: &Entry, damage: LoadError) -> Self {
        Self { state: State::Failed(in_full(damage)), ..Self::blank(host, entry, &VmProfile::default()) }
    }

    fn take_up(&mut self, record: MachineRecord, vmms: &mut HashMap<i32, Process>) -> anyhow::Result<State> {
        let MachineRecord { serial, state, sizes, totals, profile, sleep } = record;
        self.sleep = sleep;
        (self.serial, self.sizes, self.meter) = (serial, sizes, Arc::new(Meter::new(totals)));
        self.set_profile(profile);
        let record = match state {
            StoredState::Paused => return Ok(State::Paused),
            StoredState::Failed(reason) => return Ok(State::Failed(reason)),
            StoredState::Running(record) if !record.vmm.is_from_this_boot()? => {
                return Ok(State::Failed("the host went down while the sandbox was running".into()));
            }
            StoredState::Running(record) => record,
        };
        if vmms.get(&record.vmm.pid).is_some_and(|process| *process.identity() == record.vmm)
            && let Some(process) = vmms.remove(&record.vmm.pid)
        {
            let vmm =
                self.host.binaries.starter.adopt(process, &self.vm_dir.run_dir(), &record.proven.vmm)?;
            let old_disk = || {
                fs_err::metadata(self.vm_dir.dir().join("snapshot/disk.img")).map_or(0, |found| found.len())
            };
            self.disk_bytes = self.vm_dir.load()?.map_or_else(old_disk, |checkpoint| checkpoint.disk_bytes());
            self.begin_run(vmm, record);
        }
        Ok(State::Unconfirmed)
    }

    fn set_profile(&mut self, profile: Option<Arc<VmProfile>>) {
        if let Some(VmProfile { shape, cpu_features, agent, .. }) = profile.as_deref() {
            self.cpu_features = cpu_features.clone();
            // It has been rebooted in another size.
            if *shape != self.shape {
                self.cell = self.host.binaries.starter.jail.cell(self.id.as_str(), shape.vcpus, shape.memory);
                (self.shape, self.gauge) = (*shape, Gauge::new(shape.memory, *agent));
            }
        }
        self.profile = profile;
    }

    /// Settles what a crash has left, and migrates an earlier format. No VMM but its own may be running there.
    pub fn recover(&mut self) -> anyhow::Result<()> {
        // Its records could not be read, so nothing is known to be spare.
        if self.serial == 0
            && matches!(self.state, State::Failed(_))
            && MachineRecord::load(&self.vm_dir).is_err()
        {
            return Ok(());
        }
        files::remove(self.spare_dir().dir())?;
        files::remove(&durable::draft_of(&self.vm_dir.dir().with_file_name(super::journal::FILE)))?;
        self.vm_dir.recover()?;
        let checkpoint = if self.state == State::Paused {
            files::remove(&MachineRecord::next_path(&self.vm_dir))?;
            self.vm_dir.forget_run()?;
            self.vm_dir
                .open()
                .inspect(|checkpoint| warn(checkpoint.restore_holes(), "cannot make a disk sparse again"))?
        } else {
            self.vm_dir.open_live()?
        };
        self.vm_dir.sweep()?;
        self.sizes
            .iter_mut()
            .try_for_each(|recorded| checkpoint.sizes().map(|sizes| recorded.sizes = sizes))?;
        Ok(())
    }

    /// Where a reboot boots its copy of the disk.
    fn spare_dir(&self) -> VmDir {
        VmDir::at(self.vm_dir.dir().with_extension("next"))
    }

    /// Its own checkpoint, in whatever state it is.
    async fn open_own(&self) -> anyhow::Result<Checkpoint> {
        let (vm_dir, is_paused) = (self.vm_dir.clone(), self.state == State::Paused);
        blocking(move || if is_paused { vm_dir.open() } else { vm_dir.open_live() }).await
    }

    /// The checkpoint in a directory, and the VMM that restores it.
    async fn open(&self, vm_dir: VmDir) -> anyhow::Result<(Checkpoint, Starter, ProvenVmm)> {
        let checkpoint = blocking(move || vm_dir.open()).await?;
        let (starter, proven) = self.host.binaries.for_release(&checkpoint.vm()?.vmm).await?;
        checkpoint.check_vmm(&proven).map(|()| (checkpoint, starter, proven))
    }

    /// Its next record.
    fn record(&mut self, state: StoredState) -> MachineRecord {
        self.serial += 1;
        MachineRecord {
            serial: self.serial,
            sleep: self.sleep.clone().filter(|_| matches!(state, StoredState::Paused)),
            state,
            sizes: self.sizes.clone(),
            totals: self.meter.totals(),
            profile: self.profile.clone(),
        }
    }

    /// After its checkpoint's files have changed.
    async fn measure(&mut self) {
        let (Some(recorded), vm_dir) = (&mut self.sizes, self.vm_dir.clone()) else { return };
        let measured = blocking(move || anyhow::Ok(vm_dir.open()?.sizes()?)).await;
        warn(measured.map(|sizes| recorded.sizes = sizes), "cannot measure a checkpoint");
    }

    /// Ends the VMM, if there is one, of a machine whose checkpoint is now all that there is to it.
    async fn come_to_rest(&mut self, why: &str) {
        self.end_run(why).await;
        self.state = State::Paused;
        let vm_dir = self.vm_dir.clone();
        let found = blocking(move || {
            vm_dir.forget_run()?;
            anyhow::Ok((vm_dir.open()?.sizes()?, vm_dir.garbage()?))
        });
        let tidied = found.await.map(|(sizes, garbage)| {
            self.sizes.iter_mut().for_each(|recorded| recorded.sizes = sizes.clone());
            self.compact(garbage);
        });
        warn(tidied, "cannot tidy a paused sandbox's files");
    }

    async fn store(&mut self, state: StoredState) -> std::io::Result<()> {
        let (record, vm_dir) = (self.record(state), self.vm_dir.clone());
        blocking(move || record.store(&vm_dir)).await
    }

    fn begin_run(&mut self, vmm: Arc<Vmm>, record: RunRecord) {
        vmm.outlive_the_daemon();
        self.meter.attach(&vmm);
        self.journal.attach(&vmm);
        self.gauge.attach(vmm.process().pid(), record.proven.method == Method::Full);
        self.run = Some(Run {
            vmm,
            record,
            ended: watch::Sender::default(),
            abilities: Abilities::default(),
            listener: None,
            line: None,
            share: self.host.scheduler.reserve().enter(Some(self.gauge.clone()), self.disk_bytes),
            brake: None,
        });
    }

    fn run(&self) -> anyhow::Result<&Run> {
        self.run.as_ref().ok_or_else(|| Code::Conflict.error("the sandbox is not running"))
    }

    /// Ends the VMM, if there is one, after telling the commands in it why.
    async fn end_run(&mut self, why: &str) {
        if let Some(run) = &self.run {
            run.tell_commands(why);
            self.meter.detach();
            self.resident = Some(self.gauge.detach()).filter(|held| *held <= room::SMALL);
            run.vmm.stop().await;
        }
        // The last run's brake may not have ended yet.
        (self.run, self.stall) = (None, Stall::default());
    }
}

/// The VMM that the sandbox in `dir` runs on, or was saved by. A failed one has none.
pub fn release_in(dir: &std::path::Path) -> Result<Option<Release>, LoadError> {
    let vm_dir = VmDir::at(dir.join("vm"));
    match MachineRecord::load(&vm_dir)?.state {
        StoredState::Running(run) => Ok(Some(run.proven.vmm)),
        StoredState::Paused => vm_dir.saved_by(),
        StoredState::Failed(_) => Ok(None),
    }
}

/// Gives an error from the VMM or the guest its code, unless it has one.
pub fn classify(error: anyhow::Error, doing: &str) -> anyhow::Error {
    let code = match Coded::from(&error).code {
        Code::Internal if error.downcast_ref().is_some_and(torpor_vmm::Error::is_for_a_full_disk) => {
            Code::NoDiskSpace
        }
        Code::Internal if error.is::<torpor_vmm::Error>() => Code::VmmFailed,
        Code::Internal if error.is::<crate::guest::Error>() => Code::GuestFailed,
        code => code,
    };
    error.context(code.with(format!("cannot {doing}")))
}

#[async_trait]
impl Machine for MicroVm {
    fn status(&self) -> Status {
        let is_compacting = self.compaction.is_at_work();
        Status {
            state: self.state.clone(),
            gauge: self.run.as_ref().map(|_| self.gauge.clone()),
            holds: Amounts::of(Resource::Descriptors, self.cell.is_wired().into()),
            sleep: self.sleep.clone().filter(|_| self.state == State::Paused),
            vmm_pid: self.run.as_ref().map(|run| run.vmm.process().pid()),
            snapshot_dir: (self.state == State::Paused).then(|| self.vm_dir.dir().into()),
            console_socket: self.run.as_ref().and_then(|run| run.vmm.console_socket()),
            sizes: self.sizes.clone().map(|sizes| SnapshotSizes { is_compacting, ..sizes }),
            meter: self.meter.clone(),
            journal: self.journal.clone(),
            stall: self.stall.clone(),
            profile: self.profile.clone(),
            ..Status::default()
        }
    }

    async fn demand(&mut self) -> Option<Demand> {
        Some(self.estimate().await)
    }

    async fn create(&mut self) -> anyhow::Result<()> {
        self.check_mounts().await?;
        self.start_from_template().await.map_err(|error| classify(error, "create the sandbox"))
    }

    async fn confirm(&mut self) -> anyhow::Result<()> {
        self.adopt().await.map_err(|error| classify(error, "take the sandbox over from the last daemon"))
    }

    fn guest(&self) -> anyhow::Result<Guest> {
        if !self.agent {
            return Err(
                Code::NotSupported.error("the sandbox's template is a bare kernel, with no guest agent")
            );
        }
        let run = self.run()?;
        Ok(Guest {
            endpoint: Endpoint::new(run.vmm.clone(), self.host.guest_patience),
            abilities: run.abilities.clone(),
            ended: run.ended.subscribe(),
            stall: self.stall.clone(),
            // The stand-in's processes end at a pause.
            sleeps_under_commands: run.abilities.has(Ability::Surveys)
                && self.host.binaries.caveat().is_none(),
        })
    }

    async fn stopped(&mut self) -> String {
        match &self.run {
            Some(run) => {
                let how = run.vmm.exited().await;
                self.cell.out_of_memory().unwrap_or(how)
            }
            None => std::future::pending().await,
        }
    }

    async fn fail(&mut self, reason: String) {
        // Without the record, the next daemon finds no VMM and comes to the same end.
        warn(self.store(StoredState::Failed(reason.clone())).await, "cannot record a failure");
        let last = self.run.as_mut().map(|run| (run.vmm.clone(), run.listener.take()));
        self.end_run(&format!("failed ({reason})")).await;
        if let Some((_vmm, listener)) = last {
            OptionFuture::from(listener).await;
            let journal = self.journal.clone();
            warn(blocking(move || journal.store()).await, "cannot keep a failed sandbox's logs");
        }
        self.cell.vacate();
        self.state = State::Failed(reason);
    }

    async fn destroy(&mut self) -> anyhow::Result<()> {
        self.end_run("was killed").await;
        self.cell.vacate();
        self.leave_mounts().await;
        self.state = State::Gone;
        self.stop_compaction().await;
        Ok(())
    }

    async fn tidy(&mut self) -> Option<Tidied> {
        self.take_compaction().await
    }
}
