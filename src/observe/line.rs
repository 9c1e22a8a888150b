//! The way to the API of any VMM on the host, whoever started it.

use std::{
    fs::File,
    io,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
};

use nix::{
    fcntl::{OFlag, open},
    sys::stat::Mode,
};
use serde_json::json;
use torpor_vmm::{Client, Deadlines, DeviceCounters, Dialect, Error, Qmp, VmState};

/// One API socket, which stays that socket whatever happens to its name.
pub struct Line {
    pub(super) api: Api,
    /// The process that listens, if it is in this pid namespace.
    pub(super) peer: Option<i32>,
    _socket: File,
}

pub(super) enum Api {
    Http(Box<Client>),
    Qmp(Box<Qmp>),
}

/// Takes hold of a file without opening it.
pub(super) fn pin(path: &Path) -> io::Result<File> {
    Ok(open(path, OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty())?.into())
}

impl Line {
    /// Sends nothing. `speaks_qmp` is given the process that listens.
    pub(super) async fn through(
        socket: File,
        deadlines: Deadlines,
        speaks_qmp: impl FnOnce(Option<i32>) -> bool,
    ) -> io::Result<Self> {
        // This name fits a socket address, however long the real one is.
        let path = PathBuf::from(format!("/proc/self/fd/{}", socket.as_raw_fd()));
        let stream = tokio::net::UnixStream::connect(&path).await?;
        let peer = stream.peer_cred()?.pid().filter(|pid| *pid > 0);
        let api = if speaks_qmp(peer) {
            let qmp = Qmp::new(path, deadlines);
            qmp.take_over(stream).await;
            Api::Qmp(qmp.into())
        } else {
            Api::Http(Client::new(path, deadlines).into())
        };
        Ok(Self { api, peer, _socket: socket })
    }

    /// Finds the dialect and version without changing anything.
    pub async fn identify(&self) -> Result<(Dialect, String), Error> {
        match &self.api {
            Api::Http(api) => api.identify().await,
            Api::Qmp(qmp) => Ok((Dialect::Qemu, qmp.version().await?)),
        }
    }

    /// The VM's state, or `None` if the VMM holds no VM.
    pub async fn state(&self) -> Result<Option<VmState>, Error> {
        match &self.api {
            Api::Http(api) => api.state().await,
            Api::Qmp(qmp) => qmp.state().await.map(Some),
        }
    }

    pub async fn counters(&self) -> Result<DeviceCounters, Error> {
        match &self.api {
            Api::Http(api) => api.counters().await,
            Api::Qmp(qmp) => qmp.disk_counters().await,
        }
    }

    pub(super) async fn pause(&self) -> Result<(), Error> {
        match &self.api {
            Api::Http(api) => api.pause().await,
            Api::Qmp(qmp) => qmp.run("stop", json!({})).await,
        }
    }

    pub(super) async fn resume(&self) -> Result<(), Error> {
        match &self.api {
            Api::Http(api) => api.resume().await,
            Api::Qmp(qmp) => qmp.run("cont", json!({})).await,
        }
    }
}
