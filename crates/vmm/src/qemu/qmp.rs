//! QEMU's machine protocol: one JSON object to a line, with a deadline on every command.

use std::{
    io,
    path::PathBuf,
    sync::{
        OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use futures_util::{FutureExt, SinkExt, StreamExt};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::{net::UnixStream, sync::Mutex};
use tokio_util::codec::{Framed, LinesCodec};
use torpor_system::id::Id;

use crate::{Deadlines, DeviceCounters, Error, VmState, error::Cause};

const LONGEST_LINE: usize = 1 << 20;
const EVENT_POLL: Duration = Duration::from_millis(250);

type Lines = Framed<UnixStream, LinesCodec>;

/// A monitor serves one client at a time, and this keeps its place until it is dropped.
#[derive(Debug)]
pub struct Qmp {
    socket: PathBuf,
    pub deadlines: Deadlines,
    lines: Mutex<Option<Lines>>,
    /// Why QEMU said that it was shutting down.
    shutdown: OnceLock<String>,
    /// Whether a failed write has stopped the VM since it last ran.
    is_blocked: AtomicBool,
}

/// A reply, or an event.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Message {
    id: Value,
    #[serde(rename = "return")]
    returned: Value,
    error: Option<Complaint>,
    event: String,
    data: Value,
}

#[derive(Deserialize)]
struct Complaint {
    desc: String,
}

impl Qmp {
    /// Connects at the first command.
    pub fn new(socket: PathBuf, deadlines: Deadlines) -> Self {
        Self {
            socket,
            deadlines,
            lines: Mutex::default(),
            shutdown: OnceLock::new(),
            is_blocked: false.into(),
        }
    }

    /// Uses a connection that is made already. Nothing is sent before the first command.
    pub async fn take_over(&self, stream: UnixStream) {
        *self.lines.lock().await = Some(greet(stream));
    }

    pub async fn version(&self) -> Result<String, Error> {
        #[derive(Deserialize)]
        struct Reply {
            qemu: Version,
        }
        #[derive(Deserialize)]
        struct Version {
            major: u32,
            minor: u32,
            micro: u32,
        }
        let Reply { qemu: Version { major, minor, micro } } = self.call("query-version", json!({})).await?;
        Ok(format!("{major}.{minor}.{micro}"))
    }

    pub async fn state(&self) -> Result<VmState, Error> {
        let reply: Value = self.call("query-status", json!({})).await?;
        Ok(match reply["status"].as_str().unwrap_or_default() {
            "running" => VmState::Running,
            "prelaunch" | "inmigrate" => VmState::Created,
            "shutdown" | "guest-panicked" | "internal-error" => VmState::Shutdown,
            "debug" => VmState::BreakPoint,
            _ => VmState::Paused,
        })
    }

    /// The disks' counters, by the names that Cloud Hypervisor gives them.
    pub async fn disk_counters(&self) -> Result<DeviceCounters, Error> {
        const NAMES: [(&str, &str); 4] = [
            ("read_bytes", "rd_bytes"),
            ("write_bytes", "wr_bytes"),
            ("read_ops", "rd_operations"),
            ("write_ops", "wr_operations"),
        ];
        let disks: Vec<Value> = self.call("query-blockstats", json!({})).await?;
        let disks = disks.iter().filter_map(|disk| {
            let mut ids = ["device", "node-name"].into_iter().filter_map(|key| disk[key].as_str());
            let counters =
                NAMES.map(|(name, key)| (name.into(), disk["stats"][key].as_u64().unwrap_or_default()));
            Some((ids.find(|id| !id.is_empty())?.to_owned(), counters.into()))
        });
        Ok(disks.collect())
    }

    /// Why a QEMU that has exited shut down, if it said.
    pub async fn shutdown_reason(&self) -> Option<&str> {
        let drained = async {
            let mut lines = self.lines.lock().await.take()?;
            while self.receive(&mut lines).await.is_ok() {}
            Some(())
        };
        let _ = tokio::time::timeout(Duration::from_secs(1), drained).await;
        self.shutdown.get().map(String::as_str)
    }

    /// Waits until a failed write has stopped the VM. Events are read only between commands, hence the timer.
    pub async fn blocked_on_disk(&self) {
        while !self.is_blocked.load(Ordering::Relaxed) {
            tokio::time::sleep(EVENT_POLL).await;
            if let Some(lines) = self.lines.try_lock().ok().as_mut().and_then(|lines| lines.as_mut()) {
                while let Some(Ok(_)) = self.receive(lines).now_or_never() {}
            }
        }
    }

    pub async fn run(&self, command: &'static str, arguments: Value) -> Result<(), Error> {
        self.call::<Value>(command, arguments).await.map(drop)
    }

    pub async fn call<T: DeserializeOwned>(
        &self,
        command: &'static str,
        arguments: Value,
    ) -> Result<T, Error> {
        self.call_within(command, arguments, self.deadlines.call).await
    }

    pub async fn call_within<T: DeserializeOwned>(
        &self,
        route: &'static str,
        arguments: Value,
        deadline: Duration,
    ) -> Result<T, Error> {
        let exchange = async {
            let mut connection = self.lines.lock().await;
            let lines = match &mut *connection {
                Some(lines) => lines,
                none => none.insert(greet(UnixStream::connect(&self.socket).await?)),
            };
            let reply = self.exchange(lines, route, arguments).await;
            if reply.is_err() {
                *connection = None;
            }
            reply
        };
        match tokio::time::timeout(deadline, exchange).await {
            Err(_) => Err(Error::Timeout { route, waited: deadline }),
            Ok(Err(source)) => Err(Error::Unreachable { route, source }),
            Ok(Ok(Message { error: Some(Complaint { desc }), .. })) => {
                Err(Error::Refused { route, reason: crate::error::Reason::Other, message: desc })
            }
            Ok(Ok(reply)) => {
                serde_json::from_value(reply.returned).map_err(|source| Error::Garbled { route, source })
            }
        }
    }

    /// Replies to calls that were given up, this client's or an earlier one's, have other ids.
    async fn exchange(&self, lines: &mut Lines, command: &str, arguments: Value) -> Result<Message, Cause> {
        let id = Id::random();
        // A QEMU that has just exited takes no command, but has left its last event to be read.
        let sent =
            lines.send(json!({ "execute": command, "arguments": arguments, "id": id }).to_string()).await;
        loop {
            let message = self.receive(lines).await?;
            if message.id == id.as_str() {
                return Ok(sent.map(|()| message)?);
            }
        }
    }

    async fn receive(&self, lines: &mut Lines) -> Result<Message, Cause> {
        tokio::task::coop::consume_budget().await;
        let line = lines.next().await.ok_or(io::Error::from(io::ErrorKind::UnexpectedEof))??;
        let message: Message = serde_json::from_str(&line).unwrap_or_default();
        match (message.event.as_str(), message.data["reason"].as_str()) {
            ("SHUTDOWN", Some(reason)) => drop(self.shutdown.set(reason.into())),
            ("BLOCK_IO_ERROR", _) if message.data["action"] == "stop" => {
                self.is_blocked.store(true, Ordering::Relaxed)
            }
            ("RESUME", _) => self.is_blocked.store(false, Ordering::Relaxed),
            _ => {}
        }
        Ok(message)
    }
}

/// Queues the command that every connection must start with.
fn greet(stream: UnixStream) -> Lines {
    let mut lines = Framed::new(stream, LinesCodec::new_with_max_length(LONGEST_LINE));
    lines.write_buffer_mut().extend_from_slice(b"{\"execute\":\"qmp_capabilities\"}\n");
    lines
}
