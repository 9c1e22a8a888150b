//! Making the template of a build's last snapshot.

use std::sync::Arc;

use torpor_dockerfile::Settings;

use super::{Build, Layer, context::allowance, hash};
use crate::{
    sandbox::Built,
    template::{Defaults, Maker, Payload, Source, Template, TemplateRecord, VmProfile, make_disk},
};

impl Build {
    /// It has the stage's kernel, a new root with all of the stage's files, and an empty disk.
    pub(super) async fn finish(self, Layer { files, settings, sizing }: Layer) -> anyhow::Result<Built> {
        let Settings { env, user, cwd, entrypoint, cmd, .. } = settings;
        let (templates, order, sizing) =
            (&self.services.templates, &self.order, self.order.sizing.or(sizing));
        let identity = format!("guest {}", files.id());
        let inputs = hash((
            &identity,
            &env,
            &user,
            &cwd,
            &entrypoint,
            &cmd,
            sizing,
            &order.startup,
            order.is_operators,
        ))?;
        let key = Some(order.key.clone().unwrap_or(inputs));
        // Two builds at once share a root, and are one if they have the same name too.
        let _turn = templates.turn_at(&identity).await;
        let is_same = |other: &Arc<Template>| order.uses_cache && other.record.build_key == key;
        if let Some(same) = templates.store.get(&order.name).ok().filter(is_same) {
            return Ok((same, Vec::new()));
        }
        self.say("making the template".into()).await;
        let (agent, store, startup) =
            (templates.microvms.guest_agent.clone(), templates.store.clone(), order.startup.clone());
        let record = TemplateRecord {
            name: order.name.clone(),
            profile: VmProfile {
                shape: sizing.shape(),
                agent: true,
                network: startup.network,
                ..VmProfile::default()
            },
            build_key: key,
            is_clients: !order.is_operators,
            ..TemplateRecord::default()
        };
        let allowance = allowance(&self.services);
        let built = templates.build_with(record, order.replace, move |vm_dir, progress| {
            let maker = Maker { vm_dir, modules: None, store: &store, progress, allowance: &allowance };
            let made = maker.make(Source::Guest(&files.checkpoint()?, &identity))?;
            make_disk(vm_dir, sizing.disk())?;
            let (defaults, kept) = (Defaults { env, user, cwd }, files.payload(Some(&agent))?);
            let indexes_modules = kept.setup.as_ref().is_none_or(|setup| setup.indexes_modules);
            startup.apply(
                Payload { defaults, entrypoint, cmd, root_key: made.key, notes: made.notes, ..kept },
                indexes_modules,
            )
        });
        built.await
    }
}
