//! What has just happened, for the log, for Prometheus and for clients that follow along.

use std::time::Duration;

use futures_util::{Stream, stream};
use serde::{Deserialize, Serialize};
use tokio::sync::broadcast::{self, error::RecvError};
use torpor_system::{error::Coded, id::Id, timestamp};
use utoipa::ToSchema;

use super::StateName;
use crate::metrics::OPERATIONS;

/// A follower that falls this far behind loses events, and is told so.
const BACKLOG: usize = 4096;

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Event {
    pub time: String,
    /// `create`, `pause`, `resume`, `merge`, `trim`, `pack`, `snapshot`, `rollback`, `reboot`,
    /// `adopt`, `busy`, `idle`, `refuse`, `fail`, `kill`,
    /// `template_progress`, `template_build`, `template_remove`, `cape_state` or `lost`. `trim` frees blocks of a disk that
    /// are no longer in use, and `adopt` is a new daemon taking over a running sandbox. `busy` is a guest being found
    /// at work, and `idle` is the end of that. `refuse` is the gateway turning a connection or a request away. More kinds may be added.
    pub event: String,
    /// The sandbox.
    pub id: Option<Id>,
    /// The sandbox's state afterwards.
    pub state: Option<StateName>,
    pub template: Option<String>,
    /// The reason, if no client asked for the operation. For `busy`, the kind of work. For `refuse`, the rule. For `template_progress`, the step that the build has reached.
    pub detail: Option<String>,
    pub duration_ms: Option<f64>,
    /// Set if the operation failed.
    pub error: Option<Coded>,
}

impl Event {
    pub fn new(event: &str) -> Self {
        Self { time: timestamp(), event: event.into(), ..Self::default() }
    }

    pub fn outcome<T>(event: &str, took: Duration, outcome: &anyhow::Result<T>) -> Self {
        let duration_ms = Some((took.as_secs_f64() * 1e6).round() / 1e3);
        Self { duration_ms, error: outcome.as_ref().err().map(Coded::from), ..Self::new(event) }
    }
}

#[derive(Clone)]
pub struct Events(broadcast::Sender<Box<Event>>);

impl Default for Events {
    fn default() -> Self {
        Self(broadcast::Sender::new(BACKLOG))
    }
}

impl Events {
    pub fn emit(&self, event: Event) {
        let Event { id, template, detail, duration_ms: ms, .. } = &event;
        let id = id.as_ref().map(tracing::field::display);
        match &event.error {
            None => tracing::info!(id, template, detail, ms, "{}", event.event),
            Some(error) => tracing::warn!(id, template, detail, error = error.message, "{}", event.event),
        }
        if let Some(ms) = ms {
            OPERATIONS.observe(&event.event, ms / 1e3, event.error.is_some());
        }
        let _ = self.0.send(event.into());
    }

    pub fn follow(&self) -> impl Stream<Item = Event> + use<> {
        stream::unfold(self.0.subscribe(), |mut events| async {
            let event = match events.recv().await {
                Ok(event) => *event,
                Err(RecvError::Lagged(count)) => Event {
                    detail: Some(format!("{count} events were not read in time")),
                    ..Event::new("lost")
                },
                Err(RecvError::Closed) => return None,
            };
            Some((event, events))
        })
    }
}
