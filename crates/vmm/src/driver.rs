//! What torpor needs of a VMM.

use std::{collections::BTreeMap, ffi::OsString, fmt::Debug, io, path::PathBuf, sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite};
use torpor_common::files;
use torpor_system::{
    blocking,
    error::{Code, blame_full_disk},
    process::Process,
};

use super::{
    Blueprint, Error, Overlay, Release, Source,
    blueprint::{CONSOLE_SOCKET, INITRAMFS, KERNEL},
    instance::Instance,
    outbox::{MemoryFile, Outbox},
};

/// A VMM that has broken off a call is usually on its way out, and its log says more.
const DYING: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum VmState {
    Created,
    Running,
    Shutdown,
    Paused,
    BreakPoint,
}

/// Counters that only grow, by device and by name.
pub type DeviceCounters = BTreeMap<String, BTreeMap<String, u64>>;

/// A connection to a guest's agent. Dropping its second half hangs up.
pub type Channel = (Box<dyn AsyncRead + Send + Sync + Unpin>, Box<dyn AsyncWrite + Send + Sync + Unpin>);

/// What a save does about guest RAM.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ram {
    /// Nothing: the caller reads it from the process.
    Skip,
    All,
    /// For a VM that was booted, and is to be cloned. It is left in the blueprint's file if it is there.
    AsBooted,
}

/// A paused VM, but for its disks. Nothing is synced.
pub struct Saved {
    /// With the hardware that this VM has.
    pub release: Release,
    pub config: Vec<u8>,
    pub state: Vec<u8>,
    pub memory: Option<MemoryFile>,
}

/// How a driver wants its VMM started.
#[derive(Default)]
pub(super) struct Command {
    pub arguments: Vec<OsString>,
    /// To be put in its directory first.
    pub files: Vec<(&'static str, Bytes)>,
    /// A file that it will ask to write to, by this path, and needs only to read.
    pub only_reads: Option<PathBuf>,
}

/// One family of VMMs. [`Vmm`] says what each call promises.
#[async_trait]
pub(super) trait Driver: Debug + Send + Sync {
    async fn ready(&self) -> anyhow::Result<()>;
    async fn boot(&self, blueprint: &Blueprint) -> anyhow::Result<()>;
    /// The part of a restore that needs no VMM, and so is done while that starts.
    async fn stage(&self, _: &Source, _has_overlay: bool) -> anyhow::Result<()> {
        Ok(())
    }
    async fn restore(
        &self,
        source: &Source,
        overlay: Option<Overlay>,
        recorded: BoxFuture<'_, io::Result<()>>,
    ) -> anyhow::Result<()>;
    async fn state(&self) -> Result<Option<VmState>, Error>;
    async fn pause(&self) -> Result<(), Error>;
    async fn resume(&self) -> Result<(), Error>;
    async fn close(&self) -> Result<(), Error> {
        Ok(())
    }
    async fn plug_network(&self) -> Result<(), Error>;
    async fn counters(&self) -> Result<DeviceCounters, Error>;
    async fn save(&self, ram: Ram, outbox: Outbox) -> anyhow::Result<Saved>;
    async fn connect_to_agent(&self) -> io::Result<Channel>;
    fn has_console(&self) -> bool;
    async fn blocked_on_disk(&self) {
        std::future::pending().await
    }
    /// What the guest did to end its VMM, if it was the guest. The process has ended.
    async fn guest_ending(&self, log: &str, was_clean: bool) -> Option<&'static str>;
}

/// A VMM process, and the one VM that it holds.
#[derive(Debug)]
pub struct Vmm {
    pub(super) instance: Arc<Instance>,
    pub(super) driver: Box<dyn Driver>,
}

impl Vmm {
    /// From now on only [`Self::stop`] ends the process.
    pub fn outlive_the_daemon(&self) {
        self.instance.outlive_the_daemon();
    }

    pub fn process(&self) -> &Process {
        &self.instance.process
    }

    /// Waits until a new VMM takes calls.
    pub async fn ready(&self) -> anyhow::Result<()> {
        tokio::select! {
            ready = self.driver.ready() => self.or_last_words(ready, Code::VmmUnavailable).await,
            how = self.exited() => Err(blame_full_disk(Code::VmmUnavailable.error(how), self.instance.dir())),
        }
    }

    /// Runs the kernel that the VMM was started for. A guest that reboots ends its VMM.
    pub async fn boot(&self, blueprint: &Blueprint) -> anyhow::Result<()> {
        self.ready().await?;
        self.or_last_words(self.driver.boot(blueprint).await, Code::VmmFailed).await?;
        Ok([KERNEL, INITRAMFS].iter().try_for_each(|name| files::remove(&self.instance.path(name)))?)
    }

    /// Loads the snapshot that a new VMM was started for. The guest may then be running or
    /// paused, but it does not run before `recorded` has succeeded. Nor is that polled while a
    /// VM that lacks its overlay could pass for whole.
    pub async fn restore(
        &self,
        source: &Source,
        overlay: Option<Overlay>,
        recorded: impl Future<Output = io::Result<()>> + Send,
    ) -> anyhow::Result<()> {
        let (ready, staged) = tokio::join!(self.ready(), self.driver.stage(source, overlay.is_some()));
        ready.and(staged)?;
        self.or_last_words(self.driver.restore(source, overlay, Box::pin(recorded)).await, Code::VmmFailed)
            .await
    }

    /// The VM's state, or `None` if the VMM holds no VM.
    pub async fn state(&self) -> Result<Option<VmState>, Error> {
        self.driver.state().await
    }

    /// Stops the vCPUs and devices. A VM that is paused already stays so.
    pub async fn pause(&self) -> Result<(), Error> {
        self.driver.pause().await
    }

    /// Starts the vCPUs and devices. A VM that is running already stays so.
    pub async fn resume(&self) -> Result<(), Error> {
        self.driver.resume().await
    }

    /// Has the VMM write out all that it holds back of a paused VM's disk. The VM may never run again.
    pub async fn close(&self) -> Result<(), Error> {
        self.driver.close().await
    }

    /// Completes if the VMM has stopped the VM because the host refused a write. [`Self::resume`] tries that again.
    ///
    /// Only QEMU can. Cloud Hypervisor passes the error on to its guest, and its process is then ended.
    pub async fn blocked_on_disk(&self) {
        self.driver.blocked_on_disk().await;
    }

    /// Hot-plugs the network device into a running VM. One that has it already stays so.
    pub async fn plug_network(&self) -> Result<(), Error> {
        self.driver.plug_network().await
    }

    /// Since this process started.
    pub async fn counters(&self) -> Result<DeviceCounters, Error> {
        self.driver.counters().await
    }

    /// Saves a paused VM. Whether it succeeds or fails, the VM is unharmed.
    ///
    /// Reading the vCPUs' state can write to guest RAM, so RAM that is skipped is read afterwards.
    pub async fn save(&self, ram: Ram) -> anyhow::Result<Saved> {
        let dir = self.instance.dir().to_owned();
        let saved = self.driver.save(ram, blocking(move || Outbox::make(&dir)).await?).await;
        saved.map_err(|error| self.blame_disk(error))
    }

    /// A connection may break at once while the guest is starting.
    pub async fn connect_to_agent(&self) -> io::Result<Channel> {
        self.driver.connect_to_agent().await
    }

    /// The socket that carries the guest's console, if there is one.
    pub fn console_socket(&self) -> Option<PathBuf> {
        self.driver.has_console().then(|| self.instance.dir().join(CONSOLE_SOCKET))
    }

    pub async fn connect_to_console(&self) -> io::Result<tokio::net::UnixStream> {
        tokio::net::UnixStream::connect(self.instance.path(CONSOLE_SOCKET)).await
    }

    pub fn log(&self) -> String {
        self.instance.log()
    }

    /// Waits for the process to end, and says how it did, with its last words.
    pub async fn exited(&self) -> String {
        let exit = self.instance.exited().await;
        if self.instance.lost_write.is_cancelled() {
            return "the host's disk was full or failed as the guest wrote to it, so the guest was stopped at once".into();
        }
        if let Some(ending) = self.driver.guest_ending(&self.instance.log(), exit.is_clean()).await {
            return ending.into();
        }
        match self.instance.last_words() {
            last if last.is_empty() => format!("the VMM {exit}"),
            last => format!("the VMM {exit}: {last}"),
        }
    }

    /// Ends the process and waits until it is gone, and its disk locks with it.
    ///
    /// The VMM holds back nothing that its guest has flushed, and an orderly shutdown could hang.
    pub async fn stop(&self) {
        self.process().kill();
        self.instance.exited().await;
    }

    /// A VMM may say that the disk is full and tidy up, or leave it full and not say.
    fn blame_disk(&self, error: anyhow::Error) -> anyhow::Error {
        if error.downcast_ref().is_some_and(Error::is_for_a_full_disk) {
            error.context(Code::NoDiskSpace.with("the host's disk is full"))
        } else {
            blame_full_disk(error, self.instance.dir())
        }
    }

    async fn or_last_words(&self, outcome: anyhow::Result<()>, code: Code) -> anyhow::Result<()> {
        let outcome = match outcome {
            Err(error) if matches!(error.downcast_ref(), Some(Error::Unreachable { .. })) => {
                Err(tokio::time::timeout(DYING, self.exited()).await.map_or(error, |how| code.error(how)))
            }
            other => other,
        };
        outcome.map_err(|error| self.blame_disk(error))
    }
}
