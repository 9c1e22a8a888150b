//! Sending a sandbox's connections through the gateway, and changing what that lets pass.

use std::sync::Arc;

use torpor_gateway::PolicyChanges;
use torpor_system::{blocking, error::Code};

use super::Owner;
use crate::{
    backend::State,
    sandbox::gateway::{Carrier, check_policy},
};

impl Owner {
    /// Puts the record's policy in force, if it has one. The guest hears of that at its next handshake.
    pub(super) fn apply_policy(&mut self) {
        let Some(policy) = self.handle.record().gateway.clone() else { return };
        let carrier =
            self.carrier.get_or_insert_with(|| Carrier::start(&self.templates, &self.handle, policy.clone()));
        carrier.gate.set_policy(policy);
        self.machine.microvm("the gateway").into_iter().for_each(|vm| vm.use_gateway(carrier.gate.clone()));
    }

    /// A sandbox that is paused stays so.
    pub(super) async fn set_policy(&mut self, changes: PolicyChanges) -> anyhow::Result<()> {
        let (record, gateway, id) =
            (self.handle.record(), self.registry.gateway.clone(), self.entry.id.clone());
        record.backend.check_saves("the gateway")?;
        anyhow::ensure!(
            !matches!(self.handle.state(), State::Remains(_)),
            Code::Conflict.with("the sandbox has been killed")
        );
        let old = record.gateway.as_deref().cloned().unwrap_or_default();
        let policy = Arc::new(check_policy(changes, old, &record.profile, &gateway)?);
        let stored = policy.clone();
        blocking(move || gateway.store_values(&id, &stored)).await?;
        self.amend(Box::new(move |record| record.gateway = Some(policy.clone()))).await?;
        self.apply_policy();
        let told = self.machine.microvm("the gateway")?.tell_of_gateway().await;
        self.publish();
        told
    }
}
