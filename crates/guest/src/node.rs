//! The agent as an ordinary process on a shared machine, serving over TCP whoever has its secret.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Context, bail};
use nix::{
    sys::signal::{SIGKILL, kill},
    unistd::Pid,
};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    time::sleep,
};
use torpor_common::lock;
use torpor_protocol::{Env, Hello, Secret};

use super::server::{Platform, Server};
use crate::blocking;

/// These describe the agent's own process, and not the machine.
const NOT_PASSED_ON: [&str; 5] = ["HOME", "PWD", "OLDPWD", "SHLVL", "_"];
/// Seconds for which the secret's file must be missing, so that a file server's slip ends nothing.
const MISSES: u32 = 3;

/// Returns at SIGTERM, or once the secret's file is gone. The working directory stands for every home.
pub fn run(arguments: &[String]) -> anyhow::Result<()> {
    let [address, port, secret_file] = arguments else {
        bail!("usage: torpor-guest listen ADDRESS PORT SECRET_FILE")
    };
    let address = SocketAddr::new(address.parse::<IpAddr>()?, port.parse().context("that is not a port")?);
    let secret = Arc::new(Secret::read(Path::new(secret_file))?);
    let env = std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
        .filter(|(name, _)| !NOT_PASSED_ON.contains(&name.as_str()));
    let node = Node { home: std::env::current_dir()?, env: env.collect(), nonce: Mutex::default() };
    nix::sys::prctl::set_child_subreaper(true)?;

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let served = runtime.block_on(async {
        let (server, mut terminate) = (Server::start(node)?, signal(SignalKind::terminate())?);
        let listener =
            TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?;
        tokio::select! {
            () = accept(listener, secret, server) => {}
            () = removed(secret_file.into()) => eprintln!("torpor-guest: the sandbox has been removed"),
            _ = terminate.recv() => {}
        }
        end_descendants().await;
        Ok(())
    });
    runtime.shutdown_background();
    served
}

async fn accept(listener: TcpListener, secret: Arc<Secret>, server: Arc<Server>) {
    loop {
        let Ok((mut stream, _)) = listener.accept().await else {
            // Out of descriptors or memory, which passes.
            sleep(Duration::from_millis(10)).await;
            continue;
        };
        let (secret, server) = (secret.clone(), server.clone());
        tokio::spawn(async move {
            if stream.set_nodelay(true).is_ok() && secret.demand(&mut stream).await.is_ok() {
                server.serve(stream).await;
            }
        });
    }
}

/// This is how the machine is given back when a cancel cannot get through.
async fn removed(file: PathBuf) {
    let mut misses = 0;
    while misses < MISSES {
        sleep(Duration::from_secs(1)).await;
        let file = file.clone();
        misses = match blocking(move || std::fs::metadata(file)).await.map_err(|error| error.kind()) {
            Err(io::ErrorKind::NotFound | io::ErrorKind::StaleNetworkFileHandle) => misses + 1,
            _ => 0,
        };
    }
}

/// Commands have process groups of their own, which a signal to the agent's group would miss. As each
/// generation dies, the next becomes the agent's children.
async fn end_descendants() {
    for _ in 0..200 {
        let all = procfs::process::all_processes().into_iter().flatten().flatten();
        let stats = all.filter_map(|process| process.stat().ok());
        let children: Vec<_> = stats.filter(|stat| stat.ppid.cast_unsigned() == std::process::id()).collect();
        if children.is_empty() {
            return;
        }
        // Only this thread reaps them, so no pid has been reused.
        children.iter().for_each(|child| _ = kill(Pid::from_raw(child.pid), SIGKILL));
        sleep(Duration::from_millis(10)).await;
    }
}

struct Node {
    home: PathBuf,
    /// The image and the scheduler set these, among them which GPUs to use.
    env: Env,
    nonce: Mutex<Option<String>>,
}

impl Platform for Node {
    fn greet(&self, hello: Hello) -> io::Result<Option<String>> {
        Ok(lock(&self.nonce).replace(hello.nonce))
    }

    fn home(&self) -> Option<PathBuf> {
        Some(self.home.clone())
    }

    fn before_command(&self) -> io::Result<Env> {
        Ok(self.env.clone())
    }
}
