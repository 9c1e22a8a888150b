//! Booting a sandbox afresh on its own disk.
//!
//! A copy of the disk is booted as a template is, and the sandbox is rolled back to that. Until then it
//! is failed with its disk untouched, so a reboot that is cut short can be repeated.

use std::{sync::Arc, time::Duration};

use futures_util::TryStreamExt;
use tokio::time::Instant;

use super::{Handle, SandboxInfo, StateName, Templates};
use crate::{
    guest::protocol::Exec,
    host::{
        blocking, detached,
        error::{Code, Coded},
        fault,
    },
    scheduler::{Amounts, Request},
    template::{self, Payload, Progress},
};

const SYNC_WAIT: Duration = Duration::from_secs(60);

impl Templates {
    pub async fn reboot(self: &Arc<Self>, sandbox: Arc<Handle>) -> anyhow::Result<SandboxInfo> {
        sandbox.record().backend.check_saves("reboot")?;
        let service = self.clone();
        detached(async move {
            let (profile, _in_use) = (sandbox.record().profile.clone(), sandbox.hold());
            if sandbox.info().state != StateName::Failed {
                flush(&sandbox).await?;
            }
            let draft = service.draft_of(&sandbox, String::new()).await?;
            sandbox.halt(draft.clone()).await?;
            fault::step("reboot.halted")?;
            let need = Amounts::of_vm(profile.shape.memory);
            let room = service
                .registry
                .scheduler
                .admit(Request { need, arrival: Instant::now(), is_new: false, tenant: None })
                .await?;
            let (image, source, quiet): (_, _, Progress) =
                (draft.0.image(), draft.0.image(), Arc::new(|_| {}));
            let payload =
                Payload { network: profile.network, ..blocking(move || Payload::kept_in(&source)).await? };
            template::boot(
                &service.microvms.launcher,
                &image,
                profile.shape,
                payload,
                service.boot_patience,
                &quiet,
            )
            .await?;
            drop(room);
            sandbox.rollback(draft.0).await
        })
        .await
    }
}

/// Has the guest write out what it holds, unless it is past that.
async fn flush(sandbox: &Handle) -> anyhow::Result<()> {
    let sync = Exec { command: "sync".into(), timeout: Some(SYNC_WAIT), ..Exec::default() };
    let flushed =
        async { sandbox.lease().await?.exec(sync, None).await?.try_for_each(async |_| Ok(())).await };
    flushed.await.or_else(|error| match Coded::from(&error).code {
        Code::Busy | Code::NoMemory | Code::NoDiskSpace | Code::Interrupted | Code::VmmUnavailable => {
            Err(error)
        }
        _ => Ok(()),
    })
}
