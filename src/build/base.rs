//! What a stage starts from, if that is no earlier stage: a template, an image or nothing.

use std::sync::Arc;

use anyhow::Context;
use torpor_dockerfile::Settings;
use torpor_protocol::{Abilities, Ability};
use torpor_system::{blocking, error::Code};

use super::{Build, Layer, News, context::allowance, hash, worker};
use crate::template::{Debian, Flavour, Payload, Recipe, Sizing, Template, identify_image, pull};

impl Build {
    pub(super) async fn base(&self, name: &str) -> anyhow::Result<Layer> {
        let store = &self.services.templates.store;
        let is_latest = || store.get(name.strip_suffix(":latest")?).ok();
        // Any client can name a snapshot after an image, and an operator who means the image must not get that.
        let is_meant = |found: &Arc<Template>| {
            !self.order.is_operators || found.record.is_operators() || found.id().as_str() == name
        };
        let named =
            store.get(name).ok().or_else(is_latest).filter(|found| name != "scratch" && is_meant(found));
        let is_template = named.is_some();
        let files = match named {
            Some(template) => template,
            None => self.template_of_image(name).await?,
        };
        let (profile, source) = (&files.record.profile, files.clone());
        anyhow::ensure!(
            profile.agent && profile.abilities.has(Ability::Builds),
            Code::NotSupported
                .with(format!("{name:.140} has no guest agent, or one from an earlier release; rebuild it"))
        );
        anyhow::ensure!(
            profile.mounts.is_empty(),
            Code::NotSupported.with(format!("{name:.140} has mounts, which a build's steps are not given"))
        );
        let (Payload { mut defaults, entrypoint, cmd, .. }, sizing) =
            blocking(move || anyhow::Ok((source.payload(None)?, source.sizing()?))).await?;
        defaults.env.extend(profile.defaults.env.clone());
        let (user, cwd) = (profile.defaults.user.clone(), profile.defaults.cwd.clone());
        Ok(Layer {
            settings: Settings { env: defaults.env, user, cwd, entrypoint, cmd, ..Settings::default() },
            files,
            sizing: if is_template { sizing } else { Sizing::default() },
        })
    }

    /// A registry is asked each time, since a tag may have moved. The image is booted only once.
    async fn template_of_image(&self, name: &str) -> anyhow::Result<Arc<Template>> {
        anyhow::ensure!(
            pull::is_name(name),
            "{name:.200?} is not the name of a stage, a template or an image"
        );
        let (name, is_operators, kernel) =
            (name.to_owned(), self.order.is_operators, self.order.kernel.clone());
        let (registries, images) = (
            self.services.config.build.registries.clone(),
            self.services.templates.uploads().join(".images"),
        );
        let (news, empty) = (self.news.clone(), self.sources.fresh_path());
        let (recipe, key, _pulled) = blocking(move || {
            let say = |step: &str| drop(news.try_send(News::Step(step.into())));

            let mut recipe = Recipe::default();
            let (identity, pulled) = if name == "scratch" {
                fs_err::create_dir_all(empty.join("bin"))?;
                recipe.root = Some(empty);
                (String::new(), None)
            } else {
                let pulled = if is_operators {
                    pull::pull(&name, say)
                } else {
                    pull::pull_public(&name, &registries, &images, say)
                };
                let pulled = pulled.context(Code::BadRequest.with("it is no stage or template"))?;
                (recipe.image, recipe.tag) = (Some(pulled.image.clone()), pulled.tag.clone());
                (identify_image(&pulled.image, pulled.tag.as_deref())?, Some(pulled))
            };
            recipe.kernel =
                kernel.map_or_else(|| Debian::fetch(Flavour::Small, say).map(|stock| stock.kernel), Ok)?;
            let kernel = (&recipe.kernel, fs_err::metadata(&recipe.kernel)?.modified()?);
            anyhow::Ok((recipe.clone(), hash((identity, kernel, Abilities::current()))?, pulled))
        })
        .await?;
        let (templates, name) = (&self.services.templates, format!("image/{key}"));
        let _turn = templates.turn_at(&name).await;
        if let Some(cached) = templates.store.cached(&name) {
            return Ok(cached);
        }
        let sizing = worker::sizing(self.order.sizing);
        self.say("unpacking and booting the image".into()).await;
        Ok(templates
            .build_hidden(Recipe {
                name,
                sizing,
                replace: true,
                allowance: allowance(&self.services),
                ..recipe
            })
            .await?
            .0)
    }
}
