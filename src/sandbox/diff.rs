//! Comparing a sandbox's files with those of a template, a snapshot or another sandbox.

use std::sync::Arc;

use anyhow::Context;
use torpor_diff::Change;
use torpor_snapshot::{Checkpoint, Part};
use torpor_system::{
    blocking, detached,
    error::{Code, HostFault},
};

use super::{Handle, Services};
use crate::template::{Template, files_of};

impl Services {
    /// Gives the files that differ from `other`'s, or else from those of the sandbox's own template. No guest takes part,
    /// beyond writing its files out as it does for a snapshot.
    pub async fn diff(
        self: &Arc<Self>,
        sandbox: Arc<Handle>,
        other: Option<String>,
    ) -> anyhow::Result<Vec<Change>> {
        let service = self.clone();
        detached(async move {
            let record = sandbox.record();
            record.backend.check_saves("diff")?;
            if !record.profile.agent || service.binaries().caveat().is_some() {
                return Err(Code::NotSupported.error("only a Linux guest with a root has files to compare"));
            }
            let before = match other.as_deref().map(|name| (service.sandboxes.get(name), name)) {
                Some((Ok(other), _)) => service.copy_of(&other).await?,
                Some((Err(_), name)) => service.templates.store.get(name)?,
                None => service.templates.store.get(&record.template).ok().filter(|found| found.record.created_at <= record.created_at).context(
                    Code::TemplateNotFound.with("the template that it was made from has been removed or replaced; name something else to compare it with"),
                )?,
            };
            let after = service.copy_of(&sandbox).await?;
            // It shares the permits of compaction, which is as slow and as little urgent.
            let _permit = service.factory.microvms.compactions.acquire().await?;
            blocking(move || compare(&before.checkpoint()?, &after.checkpoint()?)).await
        })
        .await
    }

    async fn copy_of(&self, sandbox: &Handle) -> anyhow::Result<Arc<Template>> {
        sandbox.record().backend.check_saves("diff")?;
        Ok(self.templates.capture(sandbox, String::new()).await?.0.0)
    }
}

fn compare(before: &Checkpoint, after: &Checkpoint) -> anyhow::Result<Vec<Change>> {
    torpor_diff::compare(files_of(before)?, files_of(after)?, before.shares(after, Part::Root)).map_err(
        |error| {
            if HostFault::of(error.as_ref()).is_some() {
                error
            } else {
                error.context(Code::Conflict.with("cannot compare the files"))
            }
        },
    )
}
