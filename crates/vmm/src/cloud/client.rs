//! The VMM's HTTP API, with a deadline on every call.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::{Method, Request, StatusCode};
use hyper_util::{client::legacy, rt::TokioExecutor};
use hyperlocal::UnixConnector;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{Overrides, SnapshotType, config};
use crate::{
    Deadlines, DeviceCounters, Dialect, Error, MEMORY_FILE, VmState,
    error::{Cause, Reason},
};

const LARGEST_REPLY: usize = 1 << 20;

#[derive(Debug, Deserialize)]
pub struct Info {
    pub state: VmState,
    #[serde(default)]
    pub memory_actual_size: u64,
    #[serde(default)]
    config: Value,
}

impl Info {
    pub fn logs_dirty_pages(&self) -> bool {
        self.config["memory"]["dirty_log"] == true
    }

    pub fn pmem_files(&self) -> impl Iterator<Item = &Path> {
        self.config["pmem"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(|pmem| pmem["file"].as_str())
            .map(Path::new)
    }
}

#[derive(Clone, Debug)]
pub struct Client {
    socket: PathBuf,
    deadlines: Deadlines,
    http: legacy::Client<UnixConnector, Full<Bytes>>,
}

impl Client {
    pub fn new(socket: PathBuf, deadlines: Deadlines) -> Self {
        // A VMM serves ten connections at most, so none is kept open between calls.
        let http =
            legacy::Client::builder(TokioExecutor::new()).pool_max_idle_per_host(0).build(UnixConnector);
        Self { socket, deadlines, http }
    }

    /// Finds the dialect and version without changing anything.
    pub async fn identify(&self) -> Result<(Dialect, String), Error> {
        #[derive(Deserialize)]
        struct Ping {
            version: String,
        }
        let Ping { version } = self.get("vmm.ping").await?;
        // Only Cube has this route. It takes PUT, so a GET is turned away unexecuted.
        match self.get::<Value>("vm.pause2snapshot").await {
            Err(Error::Refused { reason: Reason::BadRequest, .. }) => Ok((Dialect::CubeHypervisor, version)),
            Ok(_) | Err(Error::Refused { .. }) => Ok((Dialect::CloudHypervisor, version)),
            Err(error) => Err(error),
        }
    }

    /// The VM's state, or `None` if the VMM holds no VM.
    pub async fn state(&self) -> Result<Option<VmState>, Error> {
        Ok(self.info().await?.map(|info| info.state))
    }

    pub async fn info(&self) -> Result<Option<Info>, Error> {
        match self.get("vm.info").await {
            Ok(info) => Ok(Some(info)),
            Err(Error::Refused { reason: Reason::NoVm, .. }) => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub async fn counters(&self) -> Result<DeviceCounters, Error> {
        let mut devices: DeviceCounters = self.get("vm.counters").await?;
        // Latencies do not add up across restores, and read as u64::MAX until they have a sample.
        devices.values_mut().for_each(|counters| counters.retain(|name, _| !name.contains("latency")));
        Ok(devices)
    }

    pub async fn boot(&self, config: Value) -> Result<(), Error> {
        self.put("vm.create", Some(config), self.deadlines.call).await?;
        self.put("vm.boot", None, self.deadlines.call).await
    }

    /// Hot-plugs the network device into a running VM. One that has it already stays so.
    pub async fn plug_network(&self) -> Result<(), Error> {
        if self.info().await?.is_some_and(|info| config::has_network_device(&info.config)) {
            return Ok(());
        }
        self.put("vm.add-net", Some(config::network_device()), self.deadlines.call).await
    }

    /// Stops the vCPUs and devices. A VM that is paused already stays so.
    pub async fn pause(&self) -> Result<(), Error> {
        self.transition("vm.pause", VmState::Paused).await
    }

    /// Starts the vCPUs and devices. A VM that is running already stays so.
    pub async fn resume(&self) -> Result<(), Error> {
        self.transition("vm.resume", VmState::Running).await
    }

    /// Has the VMM write a paused VM's snapshot into an empty directory. It syncs nothing.
    pub async fn snapshot(&self, dir: &Path) -> Result<(), Error> {
        self.snapshot_as(dir, SnapshotType::Full).await
    }

    /// Any type but `Full` writes over a memory file that is in `dir` already.
    pub async fn snapshot_as(&self, dir: &Path, kind: SnapshotType) -> Result<(), Error> {
        let mut request = json!({ "destination_url": url(dir) });
        if kind != SnapshotType::Full {
            request["snapshot_type"] = json!(kind);
        }
        self.put("vm.snapshot", Some(request), self.deadlines.snapshot).await
    }

    /// Has the VMM write a snapshot's two JSON files only.
    ///
    /// `dir` must hold a memory file already. The VMM writes that one last and never overwrites,
    /// so it stops there, and that exact refusal is success.
    pub async fn snapshot_without_memory(&self, dir: &Path, dialect: Dialect) -> Result<(), Error> {
        match self.snapshot(dir).await {
            Err(Error::Refused { reason: Reason::FileExists { is_memory }, .. })
                if is_memory || dialect == Dialect::CubeHypervisor =>
            {
                Ok(())
            }
            Err(error) => Err(error),
            Ok(()) => Err(Error::Overwrote),
        }
    }

    /// Loads a snapshot into an empty VMM. Upstream leaves the VM paused. Cube leaves it running, whatever it is asked.
    pub async fn restore(&self, dir: &Path) -> Result<(), Error> {
        self.restore_with(dir, &Overrides::default()).await
    }

    pub async fn restore_with(&self, dir: &Path, overrides: &Overrides) -> Result<(), Error> {
        let mut request = json!({ "source_url": url(dir) });
        overrides.apply(&mut request);
        self.put("vm.restore", Some(request), self.deadlines.snapshot).await
    }

    /// Ends the VM, and leaves the VMM empty.
    pub async fn delete(&self) -> Result<(), Error> {
        self.put("vm.delete", None, self.deadlines.call).await
    }

    async fn transition(&self, route: &'static str, goal: VmState) -> Result<(), Error> {
        match self.put(route, None, self.deadlines.call).await {
            // A repeat is a 500 like any other failure, so only the state tells them apart.
            Err(Error::Refused { .. }) if self.state().await? == Some(goal) => Ok(()),
            other => other,
        }
    }

    async fn get<T: DeserializeOwned>(&self, route: &'static str) -> Result<T, Error> {
        let reply = self.call(Method::GET, route, None, self.deadlines.call).await?;
        serde_json::from_slice(&reply).map_err(|source| Error::Garbled { route, source })
    }

    async fn put(&self, route: &'static str, body: Option<Value>, deadline: Duration) -> Result<(), Error> {
        self.call(Method::PUT, route, body, deadline).await.map(drop)
    }

    async fn call(
        &self,
        method: Method,
        route: &'static str,
        body: Option<Value>,
        deadline: Duration,
    ) -> Result<Bytes, Error> {
        let exchange = async {
            let request = Request::builder()
                .method(method)
                .uri(hyperlocal::Uri::new(&self.socket, &format!("/api/v1/{route}")))
                .header("host", "localhost")
                .body(body.map(|body| body.to_string().into()).unwrap_or_default())?;
            let (head, reply) = self.http.request(request).await?.into_parts();
            Ok::<_, Cause>((head.status, Limited::new(reply, LARGEST_REPLY).collect().await?.to_bytes()))
        };
        match tokio::time::timeout(deadline, exchange).await {
            Err(_) => Err(Error::Timeout { route, waited: deadline }),
            Ok(Err(source)) => Err(Error::Unreachable { route, source }),
            Ok(Ok((status, reply))) if status.is_success() => Ok(reply),
            Ok(Ok((status, reply))) => {
                let message = complaint(&reply);
                Err(Error::Refused { route, reason: reason(status, &message), message })
            }
        }
    }
}

/// The VMM strips the scheme and takes the rest as a path, with no unescaping.
fn url(path: &Path) -> String {
    format!("file://{}", path.display())
}

/// Upstream's errors are JSON arrays of causes, and Cube's are plain text.
fn complaint(reply: &[u8]) -> String {
    match serde_json::from_slice::<Vec<String>>(reply) {
        Ok(causes) => {
            causes.into_iter().filter(|cause| cause != "Error from API").collect::<Vec<_>>().join(": ")
        }
        Err(_) => String::from_utf8_lossy(reply).into_owned(),
    }
}

/// This API has no error codes, and nearly every failure is a 500, so its words are all there is to go by.
fn reason(status: StatusCode, complaint: &str) -> Reason {
    match complaint {
        _ if complaint.contains("VM is not created") => Reason::NoVm,
        _ if complaint.contains("File exists") => {
            Reason::FileExists { is_memory: complaint.contains(MEMORY_FILE) }
        }
        _ if complaint.to_lowercase().replace(' ', "").contains("nestedstate") => Reason::NoNestedState,
        _ if ["(os error 28)", "(os error 122)"].iter().any(|number| complaint.contains(number)) => {
            Reason::DiskFull
        }
        _ if status == StatusCode::BAD_REQUEST => Reason::BadRequest,
        _ => Reason::Other,
    }
}
