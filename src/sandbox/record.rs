//! What a sandbox was asked to be. Where its machine stands is the backend's to record.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::Context;
use serde::{Deserialize, Serialize};
use torpor_gateway::Policy;
use torpor_system::{durable::Stored, id::Id};

use super::timers::Timers;
use crate::{backend::Backend, template::VmProfile};

pub type Labels = BTreeMap<String, String>;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SandboxRecord {
    pub created_at: String,
    pub backend: Backend,
    pub template: String,
    /// The sandbox that this one was forked from.
    pub parent: Option<Id>,
    /// The name of the VMM that it was created on.
    pub vmm: String,
    pub metadata: Labels,
    /// The template's, with the sandbox's own environment added.
    #[serde(rename = "traits")]
    pub profile: VmProfile,
    #[serde(flatten)]
    pub timers: Timers,
    #[serde(default, skip_serializing_if = "Ports::is_default")]
    pub ports: Ports,
    /// Set once its connections go through the gateway.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gateway: Option<Arc<Policy>>,
    /// The number of its first call to a model, if it is a fork of a sandbox that has a gateway.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub first_call: Option<u64>,
}

/// How the E2B adapter serves the guest's ports.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ports {
    /// Whether a request needs no token.
    pub are_public: bool,
    /// The `Host` that the guest sees, with `${PORT}` for the port.
    pub host: Option<String>,
}

impl Ports {
    fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

impl SandboxRecord {
    /// Refuses an idle TTL that could never be acted on.
    pub fn check_idle(&self) -> anyhow::Result<()> {
        if self.timers.pause_after_idle().is_none() {
            return Ok(());
        }
        self.backend.check_saves("pause").context("an idle TTL needs the idle action kill here")
    }
}

impl Stored for SandboxRecord {
    const FORMAT: u32 = 1;
    const HAS_CHECKSUM: bool = true;
}
