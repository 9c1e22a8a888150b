//! The daemon's life: locking its directory, binding its socket, serving, and stopping.

mod wiring;

use std::{
    fs::TryLockError,
    io,
    os::{
        fd::FromRawFd,
        unix::{
            fs::{DirBuilderExt, FileTypeExt},
            net::{UnixListener, UnixStream},
        },
    },
    path::Path,
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

use anyhow::{Context, bail, ensure};
use fs_err as fs;
use nix::sys::stat::{Mode, umask};
use sd_notify::NotifyState;
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
};
use torpor_common::lock;
use torpor_system::{error::Coded, fault};
use torpor_vmm::Program;

pub use self::wiring::starter;
use crate::{api, config::Config, sandbox::Services};

/// How long operations in flight get at a stop. One that is cut off is mended at the next start.
const GRACE: Duration = Duration::from_secs(10);
const HANDOVER: Duration = Duration::from_secs(2);

pub struct Daemon {
    pub service: Arc<Services>,
    listener: UnixListener,
    metrics_listener: Option<TcpListener>,
    /// Whether the socket's file is this daemon's to remove, and not systemd's.
    owns_socket: bool,
    _lock: fs::File,
}

impl Daemon {
    /// Changes nothing if another daemon has the socket or the state directory.
    pub async fn start(mut config: Config, program: Program) -> anyhow::Result<Self> {
        torpor_system::allow_many_files()?;
        torpor_system::return_free_memory();
        let inherited = inherited_listener()?;
        let owns_socket = inherited.is_none();
        // Where both are taken, the state directory says more.
        let held = config.state_dir.is_dir().then(|| lock_state(&config.state_dir)).transpose()?;
        let listener = inherited.map_or_else(|| bind(&config.socket), Ok)?;
        let socket = config.socket.clone();
        let opened = async {
            let metrics_listener = config.metrics.bind().await?;
            let made = std::fs::DirBuilder::new().recursive(true).mode(0o700).create(&config.state_dir);
            made.with_context(|| {
                format!("cannot create the state directory {}", config.state_dir.display())
            })?;
            config.state_dir = fs::canonicalize(&config.state_dir)?;
            ensure!(config.state_dir.to_str().is_some(), "the state directory's path must be UTF-8");
            let _lock = held.map_or_else(|| lock_state(&config.state_dir), Ok)?;
            Ok(Self {
                service: wiring::open(config, program).await.map_err(|error| Coded::from(&error))?,
                listener,
                metrics_listener,
                owns_socket,
                _lock,
            })
        };
        opened.await.inspect_err(|_| drop(owns_socket.then(|| fs::remove_file(socket))))
    }

    /// Serves until SIGTERM or SIGINT. VMMs are left running. SIGUSR1 pauses every sandbox first, and
    /// it is an error if one cannot be.
    pub async fn serve(self) -> anyhow::Result<()> {
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let (mut shutdown, service) = (signal(SignalKind::user_defined1())?, &self.service);
        self.listener.set_nonblocking(true)?;
        let server = tokio::spawn(api::serve(self.listener.try_into()?, service.clone()));
        if let Some(listener) = self.metrics_listener {
            tracing::info!("serving http://{}/metrics", listener.local_addr()?);
            tokio::spawn(api::serve_metrics(listener, service.clone()));
        }
        tracing::info!("listening on {}", service.config.socket.display());
        sd_notify::notify(&[NotifyState::Ready])?;
        let pauses = tokio::select! {
            _ = shutdown.recv() => true,
            _ = terminate.recv() => false,
            _ = interrupt.recv() => false,
            never = feed_watchdog(service) => match never {},
        };

        let _ = sd_notify::notify(&[NotifyState::Stopping]);
        tracing::info!(
            "stopping; running sandboxes {}",
            if pauses { "are paused first" } else { "stay running" }
        );
        service.sandboxes.pauses_at_stop.store(pauses, Ordering::SeqCst);
        if self.owns_socket {
            let _ = fs::remove_file(&service.config.socket);
        }
        service.sandboxes.stopping.cancel();
        let _ =
            tokio::time::timeout(GRACE, async { tokio::join!(service.sandboxes.stopped(), server) }).await;
        if pauses {
            service.sandboxes.stopped().await;
        }
        let left = Vec::from_iter(lock(&service.sandboxes.not_paused).iter().map(ToString::to_string));
        ensure!(
            left.is_empty(),
            "these sandboxes could not be paused, and the log says why: {}",
            left.join(", ")
        );
        Ok(())
    }
}

/// Each beat passes through the registry and admission, so a deadlock there is noticed too.
async fn feed_watchdog(service: &Services) -> std::convert::Infallible {
    let Some(limit) = sd_notify::watchdog_enabled() else { return std::future::pending().await };
    loop {
        let status = format!(
            "{} sandboxes, {} waiting for room",
            service.sandboxes.handles().len(),
            service.sandboxes.scheduler.usage().waiting
        );
        let _ = sd_notify::notify(&[NotifyState::Watchdog, NotifyState::Status(&status)]);
        tokio::time::sleep(limit / 3).await;
    }
}

fn inherited_listener() -> io::Result<Option<UnixListener>> {
    // SAFETY: systemd passed this descriptor to this process, and nothing else takes it.
    Ok(sd_notify::listen_fds()?.next().map(|fd| unsafe { UnixListener::from_raw_fd(fd) }))
}

/// Repeats an attempt for a moment while another process holds the thing. A VMM that a daemon forked just
/// before it died has that daemon's lock and socket until it executes.
fn retry_while_held<T>(attempt: impl Fn() -> T, is_held: impl Fn(&T) -> bool) -> T {
    let deadline = Instant::now() + HANDOVER;
    loop {
        let outcome = attempt();
        if !is_held(&outcome) || Instant::now() > deadline {
            return outcome;
        }
        let _ = fault::step("daemon.waiting");
        std::thread::sleep(HANDOVER / 50);
    }
}

fn lock_state(dir: &Path) -> anyhow::Result<fs::File> {
    let opened = fs::File::open(dir)?;
    match retry_while_held(
        || opened.file().try_lock(),
        |tried| matches!(tried, Err(TryLockError::WouldBlock)),
    ) {
        Err(TryLockError::WouldBlock) => {
            bail!(
                "another torpor daemon is using the state directory {}; stop it, or pass --state-dir",
                dir.display()
            )
        }
        locked => locked.with_context(|| format!("cannot lock {}", dir.display())).map(|()| opened),
    }
}

fn bind(socket: &Path) -> anyhow::Result<UnixListener> {
    let bound = || {
        if let Ok(found) = fs::symlink_metadata(socket) {
            ensure!(found.file_type().is_socket(), "it exists, and is not a socket");
            match retry_while_held(|| UnixStream::connect(socket), Result::is_ok) {
                Ok(_) => bail!("another daemon is listening there; stop it, or pass --socket"),
                Err(stale) if stale.kind() == io::ErrorKind::ConnectionRefused => fs::remove_file(socket)?,
                Err(error) => return Err(error.into()),
            }
        }
        fs::create_dir_all(std::path::absolute(socket)?.parent().unwrap_or(socket))?;
        // The socket is born with mode 0660. Nothing else is creating files yet.
        umask(Mode::from_bits_truncate(0o117));
        let listener = UnixListener::bind(socket);
        umask(Mode::from_bits_truncate(0o022));
        Ok(listener?)
    };
    bound().with_context(|| format!("cannot listen on {}", socket.display()))
}
