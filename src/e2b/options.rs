//! The SDKs' options, in torpor's terms.

use std::time::Duration;

use serde::Deserialize;
use serde_json::{Map, Value};
use torpor_system::error::{Code, Coded};

use super::not_supported;
use crate::{
    api::wire,
    sandbox::{Handle, SandboxInfo, TimerChanges},
};

/// The fields of a request that torpor has no use for.
#[derive(Default, Deserialize)]
pub struct Others(Map<String, Value>);

impl Others {
    /// Refuses any that asks for something. Ignoring it would let the client think that it has it.
    pub fn refuse(&self) -> Result<(), Coded> {
        let asks = |(name, value): &(&String, &Value)| match (name.as_str(), value) {
            (_, Value::Null) => false,
            (_, Value::Array(items)) => !items.is_empty(),
            // Memory is always saved, the key is always needed, and any use resumes a sandbox.
            ("memory" | "autoPauseMemory", Value::Bool(true)) | ("secure" | "autoResume", _) => false,
            // The SDK starts the gateway itself, from a template that has it.
            ("mcp", _) => false,
            ("network", Value::Object(rules)) => !rules.is_empty(),
            _ => true,
        };
        match self.0.iter().find(asks) {
            Some((name, _)) => Err(not_supported(format_args!("the option {name:.80?}"))),
            None => Ok(()),
        }
    }
}

/// A sandbox's timeout, as an idle TTL. `None` is never.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "f64")]
pub struct Timeout(pub Option<Duration>);

impl Timeout {
    /// What E2B's cloud gives a sandbox that names none. e2b leaves that to the server.
    pub const E2B: Self = Self(Some(Duration::from_secs(300)));

    pub async fn set_on(self, sandbox: &Handle) -> anyhow::Result<SandboxInfo> {
        sandbox
            .set_timers(TimerChanges { idle_ttl: Some(self.0.unwrap_or_default()), ..Default::default() })
            .await
    }
}

impl TryFrom<f64> for Timeout {
    type Error = Coded;

    fn try_from(seconds: f64) -> Result<Self, Coded> {
        if seconds == -1.0 {
            return Ok(Self(None));
        }
        let ttl = wire::seconds("timeout", seconds)
            .map_err(|cause| Code::BadRequest.with(format!("{cause}, or -1 for never")))?;
        // To the SDKs zero is now, and to torpor it is never.
        Ok(Self(Some(ttl.max(Duration::from_millis(1)))))
    }
}
