//! Making templates: from files, and from sandboxes. Each finishes even if its client leaves.

use std::sync::Arc;

use tokio::time::Instant;

use super::{Event, Handle, Sandboxes};
use crate::{
    host::{blocking, detached, fault, timestamp},
    snapshot::Image,
    template::{self, Draft, Payload, Progress, Recipe, Template, TemplateRecord, VmProfile},
};

impl Sandboxes {
    pub async fn build_template(self: &Arc<Self>, recipe: Recipe) -> anyhow::Result<Arc<Template>> {
        let profile = recipe.check()?;
        let agent = self.config.guest_agent()?;
        let (name, replace) = (recipe.name.clone(), recipe.replace);
        self.build_with(name, profile, replace, move |image, progress| {
            recipe.lay_out(image, &agent, progress)
        })
        .await
    }

    /// Builds a template whose disks and kernel `lay_out` provides.
    pub async fn build_with(
        self: &Arc<Self>,
        name: String,
        profile: VmProfile,
        replace: bool,
        lay_out: impl FnOnce(&Image, &Progress) -> anyhow::Result<Payload> + Send + 'static,
    ) -> anyhow::Result<Arc<Template>> {
        if !replace {
            self.templates.check_vacant(&name)?;
        }
        let (service, events, template) = (self.clone(), self.events.clone(), Some(name.clone()));
        let progress: Progress = Arc::new(move |step| {
            events.emit(Event {
                template: template.clone(),
                detail: Some(step.into()),
                ..Event::new("template_progress")
            });
        });
        detached(self.owners.track_future(async move {
            let (start, shape) = (Instant::now(), profile.shape);
            let built = async {
                let vmm = service.launcher().proven().await?.vmm.name;
                let _room = service.admission.admit(shape.memory, None).await?;
                let record = TemplateRecord {
                    name: name.clone(),
                    created_at: timestamp(),
                    sandbox: None,
                    vmm,
                    profile,
                };
                let mut draft = service.templates.draft(record)?;
                let (image, report) = (draft.0.image(), progress.clone());
                let payload = blocking(move || {
                    image.create_dirs()?;
                    lay_out(&image, &report)
                })
                .await?;
                draft.set_defaults(payload.defaults.clone())?;
                fault::step("template.laid_out")?;
                let patience = service.config.timeouts.boot;
                template::boot(
                    service.launcher(),
                    &draft.0.image(),
                    shape,
                    payload,
                    patience,
                    &progress,
                    &service.stopping,
                )
                .await?;
                service.publish(draft, replace).await
            };
            let built = built.await;
            service.events.emit(Event {
                template: Some(name),
                ..Event::outcome("template_build", start.elapsed(), &built)
            });
            built
        }))
        .await
    }

    /// Saves a sandbox's memory and disk as a template. With no name, it is named by its id.
    pub async fn snapshot(
        self: &Arc<Self>,
        sandbox: Arc<Handle>,
        name: Option<String>,
    ) -> anyhow::Result<Arc<Template>> {
        sandbox.record().backend.check_saves("snapshot")?;
        if let Some(name) = &name {
            template::check_name(name)?;
            self.templates.check_vacant(name)?;
        }
        let service = self.clone();
        detached(async move {
            let draft = service.capture(&sandbox, name.unwrap_or_default()).await?;
            service.publish(draft, false).await
        })
        .await
    }

    pub async fn remove_template(&self, name: String) -> anyhow::Result<()> {
        let (templates, template) = (self.templates.clone(), Some(name.clone()));
        blocking(move || templates.remove(&name)).await?;
        self.events.emit(Event { template, ..Event::new("template_remove") });
        Ok(())
    }

    pub(super) async fn capture(&self, sandbox: &Handle, name: String) -> anyhow::Result<Draft> {
        let source = sandbox.record();
        self.admission.check_disk(source.profile.shape.memory)?;
        let (vmm, profile) = (source.vmm.clone(), source.profile.clone());
        let record =
            TemplateRecord { name, created_at: timestamp(), sandbox: Some(sandbox.id.clone()), vmm, profile };
        let draft = self.templates.draft(record)?;
        sandbox.snapshot(draft.clone()).await?;
        Ok(draft)
    }

    async fn publish(&self, draft: Draft, replace: bool) -> anyhow::Result<Arc<Template>> {
        let templates = self.templates.clone();
        blocking(move || templates.publish(draft, replace)).await
    }
}
