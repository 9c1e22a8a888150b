//! Reaping. As PID 1 the agent inherits every orphan, so one task waits for all children.

use std::{
    collections::HashMap,
    io,
    os::unix::process::ExitStatusExt,
    process::{Child, Command, ExitStatus},
    sync::{Arc, Mutex},
};

use tokio::{
    signal::unix::{SignalKind, signal},
    sync::oneshot,
};
use torpor_common::lock;

#[derive(Default)]
pub struct Children(Mutex<HashMap<u32, oneshot::Sender<i32>>>);

impl Children {
    pub fn reap() -> io::Result<Arc<Self>> {
        let mut deaths = signal(SignalKind::child())?;
        let children = Arc::new(Self::default());
        let shared = children.clone();
        tokio::spawn(async move {
            while deaths.recv().await.is_some() {
                let mut awaited = lock(&shared.0);
                while let Some((pid, status)) = reap_one() {
                    if let Some(waiter) = awaited.remove(&pid) {
                        let signalled = || 128 + status.signal().unwrap_or_default();
                        let _ = waiter.send(status.code().unwrap_or_else(signalled));
                    }
                }
            }
        });
        Ok(children)
    }

    /// Starts a child. The receiver gets its exit code, as a shell would report it.
    pub fn spawn(&self, command: &mut Command) -> io::Result<(Child, oneshot::Receiver<i32>)> {
        let mut awaited = lock(&self.0);
        let child = command.spawn()?;
        let (sender, receiver) = oneshot::channel();
        awaited.insert(child.id(), sender);
        Ok((child, receiver))
    }
}

/// nix's `waitpid` would reap a child that a real-time signal ended, and not say which.
fn reap_one() -> Option<(u32, ExitStatus)> {
    let mut status = 0;
    // SAFETY: the kernel writes one `int`.
    let pid = unsafe { libc::waitpid(-1, &raw mut status, libc::WNOHANG) };
    (pid > 0).then(|| (pid.cast_unsigned(), ExitStatus::from_raw(status)))
}
