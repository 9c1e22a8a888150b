//! The bench's trajectory files.

use std::{
    io::Read,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use fs_err as fs;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::{
    api::wire::{self, ExecRequest},
    guest::protocol::Start,
    host::{output, size::Size},
};

const LARGEST_FILE: Size = Size::mib(256);
/// The agent's tools for handing in its work. The recording ends at the first of them.
const LAST_WORDS: [&str; 3] = ["submit", "finish", "done"];
pub const EDITOR: &str = "str_replace_editor";

pub struct Trajectory {
    pub id: String,
    pub steps: Vec<Step>,
}

pub struct Step {
    pub action: String,
    /// The think time before it, already scaled.
    pub delay: Duration,
}

impl Step {
    pub fn kind(&self) -> &str {
        let program = self.action.split_whitespace().next();
        program.filter(|program| ["bash", EDITOR].contains(program)).unwrap_or("shell")
    }
}

#[derive(Deserialize)]
#[serde(expecting = "an object with a `trajectory` list")]
struct Recording {
    instance_id: Option<String>,
    trajectory: Vec<Map<String, Value>>,
}

/// Reads every file, so that one run names all the broken ones.
pub fn load(paths: &[PathBuf], delay_scale: f64) -> anyhow::Result<Vec<Trajectory>> {
    let (mut pool, mut broken) = (Vec::new(), Vec::new());
    for path in paths {
        for file in if path.is_dir() { list(path)? } else { vec![path.clone()] } {
            let name = output::tame(&file.to_string_lossy());
            match read(&file, delay_scale) {
                Ok(read) if read.steps.is_empty() => {
                    output::note(format_args!("skipping {name}, which has no commands"));
                }
                Ok(read) => pool.push(read),
                Err(cause) => broken.push(format!("cannot use {name}: {:.400}", format!("{cause:#}"))),
            }
        }
    }
    ensure!(broken.is_empty(), broken.join("\n"));
    ensure!(!pool.is_empty(), "no trajectory has a command to replay");
    Ok(pool)
}

fn list(dir: &Path) -> anyhow::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().to_ascii_lowercase();
        // Editors and macOS leave hidden files with the same endings.
        let wanted = !name.starts_with('.') && (name.ends_with(".json") || name.ends_with(".traj"));
        if wanted && !entry.path().is_dir() {
            files.push(entry.path());
        }
    }
    ensure!(!files.is_empty(), "{} has no .json or .traj files", dir.display());
    files.sort();
    Ok(files)
}

fn read(path: &Path, delay_scale: f64) -> anyhow::Result<Trajectory> {
    let file = std::fs::File::open(path)?;
    // A pipe has no length until it has been read.
    let fits = |length| length <= LARGEST_FILE.0;
    let mut bytes = Vec::new();
    ensure!(
        fits(file.metadata()?.len()) && fits(file.take(LARGEST_FILE.0 + 1).read_to_end(&mut bytes)? as u64),
        "it is larger than the limit of {LARGEST_FILE}"
    );
    let text = str::from_utf8(&bytes).context("save it as UTF-8")?.trim_start_matches('\u{feff}');
    ensure!(text.trim_start().starts_with('{'), "expected a JSON object with a `trajectory` list");
    let mut reader = serde_json::Deserializer::from_str(text);
    let recording: Recording = serde_path_to_error::deserialize(&mut reader)?;
    reader.end()?;

    let mut steps = Vec::new();
    for (index, entry) in recording.trajectory.iter().enumerate() {
        match step(entry, delay_scale).with_context(|| format!("trajectory[{index}]"))? {
            Some(step) => steps.push(step),
            None => break,
        }
    }
    let stem = || path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
    Ok(Trajectory { id: recording.instance_id.filter(|id| !id.is_empty()).unwrap_or_else(stem), steps })
}

/// Gives nothing for the action that ends the recording.
fn step(entry: &Map<String, Value>, delay_scale: f64) -> anyhow::Result<Option<Step>> {
    let action = match entry.get("action").context("it has no `action`")? {
        Value::String(action) => action.clone(),
        Value::Null => String::new(),
        other => bail!("action must be text, not {other}"),
    };
    if action.split_whitespace().next().is_some_and(|word| LAST_WORDS.contains(&word)) {
        return Ok(None);
    }
    let written = entry.get("delay_time").unwrap_or(&Value::Null);
    let delay = match written {
        Value::Null => Some(0.0),
        Value::String(text) => text.trim().parse().ok(),
        other => other.as_f64(),
    };
    let delay = delay.with_context(|| format!("delay_time must be a number of seconds, not {written}"))?;
    wire::seconds("delay_time", delay)?;
    let delay = wire::seconds("delay_time, once scaled,", delay * delay_scale)?;
    // The daemon's own check, so that it will not refuse the command halfway through the run.
    let action = Start::try_from(ExecRequest { command: action, ..ExecRequest::default() })?.exec.command;
    Ok(Some(Step { action, delay }))
}
