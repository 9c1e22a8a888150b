//! The record of a sandbox's calls: a file `N.json` for each, and `N.bodies` for each that is kept.
//!
//! These are not synced, so a crash of the host may lose the last few.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use fs_err as fs;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};
use torpor_common::{files, lock};
use torpor_system::{blocking, error::warn, timestamp};
use utoipa::ToSchema;

/// How many of the latest calls are on record.
const LISTED: u64 = 1000;

/// A POST request to a model.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Call {
    /// Counts the sandbox's calls from 1. A fork goes on from the call that it was made at.
    pub number: u64,
    pub model: String,
    pub path: String,
    pub started_at: String,
    /// Until the model's reply was whole. Null while it is not.
    pub duration_s: Option<f64>,
    /// For how much of that time the sandbox was paused.
    pub asleep_s: f64,
    /// The HTTP status of the reply.
    pub status: Option<u16>,
    /// Null unless the reply gave them.
    pub input_tokens: Option<u64>,
    pub output_tokens: Option<u64>,
    /// Why the reply did not come whole.
    pub error: Option<String>,
    /// Whether the sandbox can be forked from this call, or rolled back to it.
    #[serde(default)]
    pub has_checkpoint: bool,
    /// Present if they were asked for, and the call was kept.
    #[serde(flatten)]
    #[schema(value_type = Option<Bodies>)]
    pub bodies: Option<Arc<Bodies>>,
}

/// Each is JSON if it parses as that, and otherwise text, as server-sent events are.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Bodies {
    #[schema(value_type = Value)]
    request: Box<RawValue>,
    #[schema(value_type = Value)]
    reply: Box<RawValue>,
    /// Whether they were too large to be kept whole.
    is_truncated: bool,
}

impl Bodies {
    pub fn of(request: &[u8], reply: &[u8], is_truncated: bool) -> serde_json::Result<Self> {
        // Parsed, a guest's JSON could take a hundred times its size.
        let read =
            |bytes| serde_json::from_slice(bytes).or_else(|_| to_raw_value(&String::from_utf8_lossy(bytes)));
        Ok(Self { request: read(request)?, reply: read(reply)?, is_truncated })
    }
}

pub struct Log {
    dir: PathBuf,
    /// The next number, and the calls whose files are not final yet.
    state: Mutex<(u64, BTreeMap<u64, Call>)>,
}

/// The numbers of the files in `dir` that have this extension.
fn numbers(dir: &Path, extension: &str) -> Vec<u64> {
    let names = std::fs::read_dir(dir).into_iter().flatten().flatten().map(|found| found.file_name());
    names.filter_map(|name| name.to_str()?.strip_suffix(extension)?.parse().ok()).collect()
}

fn load<T: serde::de::DeserializeOwned>(path: PathBuf) -> Option<T> {
    serde_json::from_slice(&std::fs::read(path).ok()?).ok()
}

impl Log {
    /// This blocks.
    pub fn open(dir: PathBuf, first: u64) -> Self {
        let next = numbers(&dir, ".json")
            .into_iter()
            .map(|last| last.saturating_add(1))
            .fold(first.max(1), u64::max);
        Self { dir, state: (next, BTreeMap::new()).into() }
    }

    /// The number that a fork's first call gets. That is the oldest call that has no reply, if there is one.
    pub fn number_for_a_fork(&self) -> u64 {
        let (next, open) = &*lock(&self.state);
        open.values().find(|call| call.duration_s.is_none()).map_or(*next, |call| call.number)
    }

    pub fn begin(&self, model: &str, target: &str) -> Call {
        let (next, open) = &mut *lock(&self.state);
        let path = format!("{:.200}", target.split('?').next().unwrap_or_default());
        let call =
            Call { number: *next, model: model.into(), path, started_at: timestamp(), ..Call::default() };
        *next = next.saturating_add(1);
        open.insert(call.number, call.clone());
        call
    }

    pub fn end(&self, call: Call, bodies: Option<Bodies>) {
        lock(&self.state).1.insert(call.number, Call { bodies: bodies.map(Arc::new), ..call });
    }

    /// Writes a call's files as it stands now. Only that call's task may ask for this.
    pub async fn store(&self, number: u64) {
        let (Some(call), dir) = (lock(&self.state).1.get(&number).cloned(), self.dir.clone()) else { return };
        let written = blocking(move || {
            crate::create_private(&dir)?;
            if let Some(bodies) = &call.bodies {
                fs::write(dir.join(format!("{number}.bodies")), serde_json::to_vec(bodies)?)?;
            }
            fs::write(dir.join(format!("{number}.json")), serde_json::to_vec(&Call { bodies: None, ..call })?)
        });
        warn(written.await, "cannot record a call");
    }

    /// Stores a call that has ended, and removes the files of those that are now too old.
    pub async fn retire(&self, number: u64, keep: u64) {
        self.store(number).await;
        let next = {
            let (next, open) = &mut *lock(&self.state);
            open.remove(&number);
            *next
        };
        let dir = self.dir.clone();
        let removed = blocking(move || {
            let stale = if keep > 0 { numbers(&dir, ".bodies") } else { Vec::new() };
            let stale = stale
                .into_iter()
                .filter(|old| old.saturating_add(keep) <= number)
                .map(|old| format!("{old}.bodies"));
            // One that has taken long may itself be too old by now.
            let unlisted = [number.checked_sub(LISTED), (next - number > LISTED).then_some(number)]
                .into_iter()
                .flatten()
                .flat_map(|old| ["json", "bodies"].map(|end| format!("{old}.{end}")));
            stale.chain(unlisted).try_for_each(|name| files::remove(&dir.join(name)))
        });
        warn(removed.await, "cannot remove an old call");
    }

    /// Oldest first, without their bodies. This blocks.
    pub fn list(&self) -> Vec<Call> {
        let open = || lock(&self.state).1.clone();
        let (before, mut all) = (open(), BTreeMap::new());
        for number in numbers(&self.dir, ".json") {
            all.extend(load::<Call>(self.dir.join(format!("{number}.json"))).map(|call| (number, call)));
        }
        all.values_mut().filter(|call| call.duration_s.is_none()).for_each(|call| {
            call.error = Some("the daemon stopped during the call".into());
        });
        // One may have ended, and another begun, while the files were read.
        all.extend(before.into_iter().chain(open()));
        all.into_values().map(|call| Call { bodies: None, ..call }).collect()
    }

    /// This blocks.
    pub fn with_bodies(&self, call: Call) -> Call {
        let held = lock(&self.state).1.get(&call.number).and_then(|open| open.bodies.clone());
        Call { bodies: held.or_else(|| load(self.dir.join(format!("{}.bodies", call.number)))), ..call }
    }
}
