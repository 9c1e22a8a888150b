//! A daemon of the demo's own, in a temporary directory.

use std::{path::Path, process::Stdio, time::Duration};

use anyhow::{Context, bail};
use fs_err as fs;
use tokio::process::{Child, Command};

use crate::{
    api::{Client, wire::Health},
    sandbox::SandboxInfo,
};

/// A daemon and its directory. Only [`Self::close`] ends its sandboxes.
pub struct Stage {
    pub client: Client,
    daemon: Child,
    pub health: Health,
    _dir: tempfile::TempDir,
}

impl Stage {
    pub async fn open(vmm: &Path) -> anyhow::Result<Self> {
        let dir = tempfile::Builder::new().prefix("torpor-demo").tempdir()?;
        let [socket, state, log] = ["torpor.sock", "state", "log"].map(|name| dir.path().join(name));
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["serve", "--config", "/dev/null", "--vmm"]).arg(vmm);
        command.arg("--socket").arg(&socket).arg("--state-dir").arg(state);
        // In a group of its own, it outlasts Ctrl-C for long enough to kill the sandboxes.
        command
            .stdin(Stdio::null())
            .stderr(fs::File::create(&log)?.into_file())
            .process_group(0)
            .kill_on_drop(true);
        let (mut daemon, client) = (command.spawn()?, Client::new(socket));
        loop {
            if let Ok(health) = client.get("/v1/health").await {
                return Ok(Self { client, daemon, health, _dir: dir });
            }
            if daemon.try_wait()?.is_some() {
                bail!("the daemon did not start: {}", fs::read_to_string(log)?.trim());
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    pub async fn close(mut self) -> anyhow::Result<()> {
        for SandboxInfo { id, .. } in self.client.get::<Vec<SandboxInfo>>("/v1/sandboxes").await? {
            self.client.delete(&format!("/v1/sandboxes/{id}")).await?;
        }
        let pid =
            nix::unistd::Pid::from_raw(self.daemon.id().context("the daemon has exited")?.cast_signed());
        nix::sys::signal::kill(pid, nix::sys::signal::SIGTERM)?;
        Ok(self.daemon.wait().await.map(drop)?)
    }
}
