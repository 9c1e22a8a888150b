//! Reaping. As PID 1 the agent inherits every orphan, so one task waits for all children.

use std::{
    collections::HashMap,
    io,
    process::{Child, Command},
    sync::{Arc, Mutex},
};

use rustix::process::{WaitOptions, wait};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::oneshot,
};

use crate::host::lock;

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
                while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
                    if let Some(waiter) = awaited.remove(&pid.as_raw_pid().cast_unsigned()) {
                        let signalled = || 128 + status.terminating_signal().unwrap_or_default();
                        let _ = waiter.send(status.exit_status().unwrap_or_else(signalled));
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
