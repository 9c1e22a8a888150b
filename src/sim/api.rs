//! The stand-in's HTTP API, with the statuses and wording of each dialect.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use anyhow::{Context, anyhow, bail, ensure};
use axum::{
    body::Bytes,
    http::{Method, StatusCode, Uri, header},
    response::{IntoResponse, Response},
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;
use torpor_common::lock;
use torpor_system::blocking;
use torpor_vmm::{Dialect, SnapshotType, VmState};

use super::vm::{Config, Vm};

const READS: [&str; 3] = ["vmm.ping", "vm.info", "vm.counters"];
const WRITES: [&str; 10] = [
    "vm.add-net",
    "vm.create",
    "vm.boot",
    "vm.pause",
    "vm.resume",
    "vm.snapshot",
    "vm.restore",
    "vm.shutdown",
    "vm.delete",
    "vmm.shutdown",
];
const CUBE_WRITES: [&str; 2] = ["vm.pause2snapshot", "vm.resume-from-snapshot"];

struct Vmm {
    dialect: Dialect,
    config: Option<Value>,
    vm: Option<Vm>,
    shutdown: CancellationToken,
}

#[derive(Deserialize)]
struct SnapshotRequest {
    destination_url: String,
    #[serde(default)]
    snapshot_type: SnapshotType,
    memory_vol_url: Option<String>,
}

#[derive(Deserialize)]
struct RestoreRequest {
    source_url: String,
    #[serde(default)]
    resume: bool,
    disks: Option<Vec<Value>>,
    net: Option<Vec<Value>>,
    vsock: Option<Value>,
    memory_vol_url: Option<String>,
}

struct Failure(StatusCode, anyhow::Error);

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self(StatusCode::INTERNAL_SERVER_ERROR, error.context("Error from API"))
    }
}

pub async fn serve(socket: &Path, dialect: Dialect) -> anyhow::Result<()> {
    let listener = tokio::net::UnixListener::bind(socket).context("cannot bind the API socket")?;
    let shutdown = CancellationToken::new();
    // One lock, as one thread serves the real API: a call waits out a snapshot.
    let vmm = Arc::new(Mutex::new(Vmm { dialect, config: None, vm: None, shutdown: shutdown.clone() }));
    let app = axum::Router::new().fallback(move |method: Method, uri: Uri, body: Bytes| {
        blocking(move || lock(&vmm).respond(&method, uri.path().trim_start_matches("/api/v1/"), &body))
    });
    axum::serve(listener, app).with_graceful_shutdown(shutdown.cancelled_owned()).await?;
    Ok(std::fs::remove_file(socket)?)
}

impl Vmm {
    fn is_cube(&self) -> bool {
        self.dialect == Dialect::CubeHypervisor
    }

    fn respond(&mut self, method: &Method, route: &str, body: &[u8]) -> Response {
        let (status, body) = match self.route(method, route, body) {
            Ok(None) if route == "vmm.shutdown" => (StatusCode::OK, String::new()),
            Ok(None) => (StatusCode::NO_CONTENT, String::new()),
            Ok(Some(reply)) => (StatusCode::OK, reply.to_string()),
            Err(Failure(status, error)) => {
                let mut causes: Vec<_> = error.chain().map(ToString::to_string).collect();
                if self.is_cube() {
                    causes.retain(|cause| {
                        !cause.starts_with("Error from API") && !cause.starts_with("The VM ")
                    });
                }
                (status, if self.is_cube() { causes.join(": ") } else { json!(causes).to_string() })
            }
        };
        (status, [(header::SERVER, "Cloud Hypervisor API"), (header::CONTENT_TYPE, "application/json")], body)
            .into_response()
    }

    fn route(&mut self, method: &Method, route: &str, body: &[u8]) -> Result<Option<Value>, Failure> {
        let writes = WRITES.contains(&route) || self.is_cube() && CUBE_WRITES.contains(&route);
        if !writes && !READS.contains(&route) {
            return Err(Failure(StatusCode::NOT_FOUND, anyhow!("Not Found")));
        }
        let takes_body = ["create", "snapshot", "restore", "net"].iter().any(|verb| route.ends_with(verb));
        if *method != if writes { Method::PUT } else { Method::GET } || takes_body == body.is_empty() {
            return Err(Failure(StatusCode::BAD_REQUEST, anyhow!("Bad Request")));
        }
        match route {
            "vmm.ping" => return Ok(Some(self.ping())),
            "vm.info" => return self.info().map(Some),
            "vm.counters" => {
                let dialect = self.dialect;
                return Ok(Some(self.booted().context("The VM info is not available")?.counters(dialect)));
            }
            "vm.create" => {
                parse::<Config>(body)?;
                self.vacant().context("The VM could not be created")?;
                self.config = Some(parse(body)?);
            }
            "vm.add-net" => {
                self.booted().context("The network device could not be added to the VM")?;
                let (device, config): (Value, _) = (parse(body)?, self.config.get_or_insert_default());
                let devices = config["net"].as_array().into_iter().flatten().chain([&device]);
                config["net"] = devices.cloned().collect();
                return Ok(Some(json!({ "id": device["id"], "bdf": "0000:00:05.0" })));
            }
            "vm.boot" => self.boot().context("The VM could not boot")?,
            "vm.pause" => self.booted().and_then(Vm::pause).context("The VM could not be paused")?,
            "vm.resume" => self.booted().and_then(Vm::resume).context("The VM could not resume")?,
            "vm.snapshot" => self.snapshot(&parse(body)?).context("The VM could not be snapshotted")?,
            "vm.pause2snapshot" => {
                let request = parse(body)?;
                self.booted().and_then(Vm::pause)?;
                self.snapshot(&request)?;
                (self.vm, self.config) = (None, None);
            }
            "vm.restore" | "vm.resume-from-snapshot" => {
                self.restore(parse(body)?).context("The VM could not be restored")?;
            }
            "vm.shutdown" => drop(self.vm.take().context("VM is not running")?),
            "vm.delete" => (self.vm, self.config) = (None, None),
            _ => {
                self.vm = None;
                self.shutdown.cancel();
            }
        }
        Ok(None)
    }

    fn ping(&self) -> Value {
        if self.is_cube() {
            return json!({ "version": "28.0.0" });
        }
        // A wrapper can set this, to stand for an upgrade.
        let version = std::env::var("TORPOR_SIM_VERSION").unwrap_or("53.0.0".into());
        json!({ "build_version": torpor_vmm::STAND_IN, "version": version, "pid": std::process::id(), "features": [] })
    }

    fn info(&self) -> Result<Value, Failure> {
        let Some(mut config) = self.config.clone() else {
            let Failure(status, error) =
                anyhow!("VM is not created").context("The VM info is not available").into();
            return Err(Failure(if self.is_cube() { status } else { StatusCode::NOT_FOUND }, error));
        };
        if self.is_cube() {
            config["sys_ctrl"] = config["sys_ctrl"].as_bool().unwrap_or(false).into();
        }
        let state = self.vm.as_ref().map_or(VmState::Created, Vm::state);
        let size = Config::deserialize(&config).map(|config| config.memory_bytes()).unwrap_or_default();
        Ok(json!({ "config": config, "state": state, "memory_actual_size": size, "device_tree": {} }))
    }

    fn booted(&mut self) -> anyhow::Result<&mut Vm> {
        self.vm.as_mut().context("VM is not running")
    }

    fn vacant(&self) -> anyhow::Result<()> {
        ensure!(self.config.is_none(), "VM is already created");
        Ok(())
    }

    fn boot(&mut self) -> anyhow::Result<()> {
        let config = self.config.as_ref().context("VM config is missing")?;
        ensure!(self.vm.is_none(), "invalid VM state transition: Running to Running");
        self.vm = Some(Vm::boot(config)?);
        Ok(())
    }

    fn snapshot(&mut self, request: &SnapshotRequest) -> anyhow::Result<()> {
        let (dialect, config) = (self.dialect, self.config.clone().unwrap_or_default());
        let volume = self.volume(request.memory_vol_url.as_deref());
        let vm = self.booted()?;
        if vm.state() != VmState::Paused {
            return Err(anyhow!("Trying to snapshot while VM is running").context("Cannot snapshot VM"));
        }
        directory(&request.destination_url)
            .and_then(|dir| vm.snapshot(&dir, &config, dialect, request.snapshot_type, volume?))
            .context("Cannot send VM snapshot")
    }

    /// Upstream ignores the key.
    fn volume(&self, url: Option<&str>) -> anyhow::Result<Option<PathBuf>> {
        let Some(url) = url.filter(|_| self.is_cube()) else { return Ok(None) };
        let path = PathBuf::from(url.strip_prefix("file://").unwrap_or(url));
        ensure!(path.is_absolute(), "Memory blob path must be absolute: {url}");
        std::fs::metadata(&path).with_context(|| format!("Failed to stat memory blob path {url}"))?;
        Ok(Some(path))
    }

    fn restore(&mut self, request: RestoreRequest) -> anyhow::Result<()> {
        self.vacant()?;
        let dir = directory(&request.source_url).context("Cannot restore VM")?;
        let mut config: Value = serde_json::from_slice(&std::fs::read(dir.join(torpor_vmm::CONFIG_FILE))?)?;
        if self.is_cube() {
            override_devices(&mut config, &request);
        }
        let mut vm =
            Vm::restore(&dir, &config, self.dialect, self.volume(request.memory_vol_url.as_deref())?)?;
        if request.resume || self.is_cube() {
            vm.resume()?;
        }
        (self.vm, self.config) = (Some(vm), Some(config));
        Ok(())
    }
}

/// Cube skips, without a word, a device whose id it does not know and a vsock that has none.
fn override_devices(config: &mut Value, request: &RestoreRequest) {
    for (key, field, overrides) in [("disks", "path", &request.disks), ("net", "tap", &request.net)] {
        for device in config[key].as_array_mut().into_iter().flatten() {
            let matches = |new: &&Value| !new["id"].is_null() && new["id"] == device["id"];
            if let Some(new) = overrides.iter().flatten().find(matches) {
                device[field] = new[field].clone();
            }
        }
    }
    if let Some(new) = request.vsock.as_ref().filter(|new| !new["id"].is_null() && !config["vsock"].is_null())
    {
        config["vsock"]["socket"] = new["socket"].clone();
    }
}

fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, Failure> {
    let parsed = serde_json::from_slice(body).context("Failed to deserialize JSON");
    parsed.map_err(|error| Failure(StatusCode::BAD_REQUEST, error))
}

fn directory(url: &str) -> anyhow::Result<PathBuf> {
    match url.strip_prefix("file://").map(PathBuf::from) {
        Some(dir) if dir.is_dir() => Ok(dir),
        Some(dir) => bail!("Destination is not a directory: {dir:?}"),
        None => bail!("Could not extract path from URL: {url}"),
    }
}
