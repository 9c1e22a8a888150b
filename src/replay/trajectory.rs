//! Trajectory files, the bench's and SWE-agent's, and the manifests that give them their templates.

use std::{
    collections::BTreeMap,
    io::Read,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use fs_err as fs;
use serde_json::{Value, value::RawValue};
use torpor_protocol::Start;
use torpor_system::{output, size::Size};

use super::{
    Replay, Sessions,
    action::{self, EDITOR},
    json::{self, Object},
};
use crate::api::wire::{self, ExecRequest};

const LARGEST_FILE: Size = Size::mib(256);

pub struct Trajectory {
    pub id: String,
    pub template: String,
    /// Whether its steps share a shell, which its template may turn out too old for.
    pub in_session: bool,
    /// Where the recorded shell started.
    pub recorded_dir: Option<String>,
    pub steps: Vec<Step>,
}

pub struct Step {
    pub action: String,
    /// The think time before it, already scaled.
    pub delay: Duration,
}

impl Step {
    pub fn kind(&self) -> &str {
        Some(action::program(&self.action)).filter(|name| ["bash", EDITOR].contains(name)).unwrap_or("shell")
    }
}

/// Reads every file, so that one run names all the broken ones.
pub fn load(options: &Replay) -> anyhow::Result<Vec<Trajectory>> {
    let (mut pool, mut broken) = (Vec::new(), Vec::new());
    for (file, template) in choose(options)? {
        let name = output::tame(&file.to_string_lossy());
        match read(&file, template, options) {
            Ok(read) if read.steps.is_empty() => {
                output::note(format_args!("skipping {name}, which has no commands"));
            }
            Ok(read) => {
                if let count @ 1.. = read.steps.iter().filter(|step| step.action.is_empty()).count() {
                    output::note(format_args!("{name} has no `action` in {count} of its steps"));
                }
                pool.push(read);
            }
            Err(cause) => broken.push(format!("cannot use {name}: {:.400}", format!("{cause:#}"))),
        }
    }
    ensure!(broken.is_empty(), broken.join("\n"));
    ensure!(!pool.is_empty(), "no trajectory has a command to replay");
    Ok(pool)
}

/// Gives each file with its template. As in the bench, a manifest says which files are replayed.
fn choose(options: &Replay) -> anyhow::Result<Vec<(PathBuf, String)>> {
    let manifest = options.manifest.as_ref().map(|path| {
        let read =
            text_of(path).and_then(|text| Ok(serde_json::from_str::<BTreeMap<PathBuf, Value>>(&text)?));
        read.with_context(|| format!("cannot use the manifest {}", path.display()))
    });
    let (manifest, mut chosen) = (manifest.transpose()?, Vec::new());
    for path in &options.paths {
        let (dir, mut files) = match path.is_dir() {
            true => (path.as_path(), list(path)?),
            false => (path.parent().unwrap_or(path), vec![path.clone()]),
        };
        let Some(manifest) = &manifest else {
            ensure!(!files.is_empty(), "{} has no .json or .traj files", dir.display());
            chosen.extend(files.into_iter().map(|file| (file, options.template.clone())));
            continue;
        };
        let named = manifest.iter().filter_map(|(name, template)| Some((dir.join(name), template.as_str()?)));
        let is_meant = |file: &PathBuf| file == path || path.is_dir() && file.is_file();
        for (file, template) in named.filter(|(file, template)| is_meant(file) && !template.is_empty()) {
            files.retain(|other| *other != file);
            chosen.push((file, template.into()));
        }
        files.retain(|file| Some(file) != options.manifest.as_ref());
        if let [first, more @ ..] = files.as_slice() {
            let (first, more) = (output::tame(&first.to_string_lossy()), more.len());
            output::note(format_args!(
                "skipping {first} and {more} more, to which the manifest gives no template"
            ));
        }
    }
    Ok(chosen)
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
    files.sort();
    Ok(files)
}

fn text_of(path: &Path) -> anyhow::Result<String> {
    let file = std::fs::File::open(path)?;
    // A pipe has no length until it has been read.
    let fits = |length| length <= LARGEST_FILE.0;
    let mut bytes = Vec::new();
    ensure!(
        fits(file.metadata()?.len()) && fits(file.take(LARGEST_FILE.0 + 1).read_to_end(&mut bytes)? as u64),
        "it is larger than the limit of {LARGEST_FILE}"
    );
    Ok(json::standardise(str::from_utf8(&bytes).context("save it as UTF-8")?.trim_start_matches('\u{feff}')))
}

fn read(path: &Path, template: String, options: &Replay) -> anyhow::Result<Trajectory> {
    let text = text_of(path)?;
    ensure!(text.trim_start().starts_with('{'), "expected a JSON object with a `trajectory` list");
    let recording: Object = serde_json::from_str(&text)?;
    let entries: Vec<&RawValue> = match recording.get("trajectory").filter(|raw| raw.get().starts_with('[')) {
        Some(list) => serde_json::from_str(list.get())?,
        None if json::field(&recording, "trajectory")?.is_none() => Vec::new(),
        None => bail!("`trajectory` must be a list"),
    };
    let (mut steps, mut shell) = (Vec::new(), None);
    for (index, entry) in entries.into_iter().enumerate() {
        let place = || format!("trajectory[{index}]");
        let entry: Object = serde_json::from_str(entry.get()).with_context(place)?;
        let Some(step) = step(&entry, options).with_context(place)? else { break };
        steps.push(step);
        if shell.is_none() {
            shell = json::field(&entry, "state").ok().flatten();
        }
    }
    let id = match json::field(&recording, "instance_id")? {
        Some(Value::String(id)) => id,
        Some(other) => other.to_string(),
        None => path.file_stem().unwrap_or_default().to_string_lossy().into_owned(),
    };
    let in_session =
        options.sessions == Sessions::Always || options.sessions == Sessions::Auto && shell.is_some();
    let recorded_dir = shell.and_then(directory_in);
    Ok(Trajectory { id, template, in_session, recorded_dir, steps })
}

/// SWE-agent notes its shell's state at each step: an object, or before 1.0 that object's text.
fn directory_in(state: Value) -> Option<String> {
    let state = state.as_str().and_then(|text| serde_json::from_str(text).ok()).unwrap_or(state);
    state["working_dir"].as_str().map(Into::into)
}

/// Gives nothing for the action that ends the recording.
fn step(entry: &Object, options: &Replay) -> anyhow::Result<Option<Step>> {
    let action = match json::field(entry, "action")? {
        Some(Value::String(action)) => action,
        None => String::new(),
        Some(other) => bail!("action must be text, not {other}"),
    };
    if action::is_last(&action) {
        return Ok(None);
    }
    let written = json::field(entry, "delay_time")?.unwrap_or_default();
    let delay = match &written {
        Value::Null if !entry.contains_key("delay_time") => Some(options.think.as_secs_f64()),
        Value::Null => Some(0.0),
        Value::Bool(_) => Some(1.0),
        Value::String(text) => text.trim().parse().ok(),
        other => other.as_f64(),
    };
    // A recorder's clock may step back.
    let delay =
        delay.with_context(|| format!("delay_time must be a number of seconds, not {written}"))?.max(0.0);
    wire::seconds("delay_time", delay)?;
    let delay = wire::seconds("delay_time, once scaled,", delay * options.delay_scale)?;
    // The daemon's own check, so that it will not refuse the command halfway through the run.
    Start::try_from(ExecRequest { command: action::to_shell(&action).into(), ..ExecRequest::default() })?;
    Ok(Some(Step { action, delay }))
}
