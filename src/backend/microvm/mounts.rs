//! Serving a running guest the files of its mounts.

use std::time::Duration;

use tokio_util::task::AbortOnDropHandle;
use torpor_protocol::Operation;
use torpor_system::{blocking, error::warn};

use super::MicroVm;
use crate::{backend::State, guest::Endpoint};

/// A guest that keeps breaking its line gets no more than one in this time.
const RETRY: Duration = Duration::from_millis(20);

impl MicroVm {
    /// Call it after each handshake. A guest that `is_new` to this daemon is also told which mounts it is to have.
    pub(super) async fn serve_mounts(&mut self, guest: Endpoint, is_new: bool) -> anyhow::Result<()> {
        let Some((mounted, run)) = self.mounted.clone().zip(self.run.as_mut()) else { return Ok(()) };
        let (wanted, endpoint) = (Operation::Mount(mounted.mounts.clone()), guest.clone());
        // A snapshot may have broken the last line without a word to this end.
        run.line = Some(AbortOnDropHandle::new(tokio::spawn(async move {
            loop {
                let _ = tokio::join!(endpoint.answer_calls(mounted.clone()), tokio::time::sleep(RETRY));
            }
        })));
        if !is_new {
            return Ok(());
        }
        let told = guest.ask(wanted, Duration::ZERO).await.map(drop);
        if self.state == State::Creating {
            return Ok(told?);
        }
        // Its other files must stay in reach.
        warn(told, &format!("the sandbox {} lacks a mount", self.id));
        Ok(())
    }

    pub(super) async fn check_mounts(&self) -> anyhow::Result<()> {
        let Some(mounted) = self.mounted.clone() else { return Ok(()) };
        blocking(move || mounted.check()).await
    }

    /// For a machine that has been killed.
    pub(super) async fn leave_mounts(&mut self) {
        if let Some(mounted) = self.mounted.take() {
            blocking(move || mounted.leave()).await;
        }
    }
}
