//! `torpor fsck`: checks a state directory, with or without its daemon.

use std::{
    fs::TryLockError,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, ensure};
use fs_err as fs;
use serde::Serialize;
use torpor_snapshot::fsck::{Finding, Kind, Remedy};
use torpor_system::output;

use crate::{
    config::Config,
    sandbox::fsck::{self, Report},
};

const STATUSES: &str = "The exit status is 0 if nothing is left to report, 3 if only orphans or unknown files are, \
                        4 if anything is damaged or of a newer format, and 1 if the check could not be made.";

#[derive(clap::Args)]
#[command(after_help = STATUSES)]
pub struct Fsck {
    /// The config file [default: /etc/torpor/torpor.toml, if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The directory to check [default: /var/lib/torpor]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// End the VMMs and delete the files that no sandbox or template needs. The daemon must be stopped
    #[arg(long)]
    remove_orphans: bool,
}

#[derive(Serialize)]
struct Row {
    kind: Kind,
    /// From the state directory.
    path: String,
    /// Of a VMM.
    pid: Option<i32>,
    detail: String,
    removed: bool,
}

impl Fsck {
    pub async fn run(self, socket: Option<PathBuf>, json: bool) -> anyhow::Result<ExitCode> {
        let config = Config::load(self.config.as_deref())?;
        let root = fs::canonicalize(self.state_dir.unwrap_or(config.state_dir))?;
        let lock = fs::File::open(&root).context("run this as the daemon's user")?.into_file();
        // A mere check does not keep the lock, since no daemon could start meanwhile.
        let is_in_use = || is_taken(fs::File::open(&root)?.file().try_lock_shared());
        let was_in_use = if self.remove_orphans { is_taken(lock.try_lock())? } else { is_in_use()? };
        ensure!(
            !(was_in_use && self.remove_orphans),
            "a daemon is using {}, and its work in progress looks like orphans; stop it first, which leaves \
             sandboxes running",
            root.display()
        );
        let Report { mut findings, sandboxes, templates, busy, .. } = Report::of(&root)?;
        let in_use = !self.remove_orphans && (was_in_use || is_in_use()?);
        let socket = fs::canonicalize(socket.unwrap_or(config.socket)).ok();
        findings
            .0
            .retain(|found| !(in_use && found.kind == Kind::Orphan) && Some(&found.path) != socket.as_ref());

        let mut rows: Vec<_> = findings.0.iter().map(|found| Row::new(found, &root)).collect();
        if self.remove_orphans && findings.has(Kind::Newer) {
            output::note(
                "nothing was removed, since a newer torpor may need what this one takes for orphans",
            );
        } else if self.remove_orphans {
            remove_orphans(&findings.0, &mut rows).await;
        }

        let is_clean = rows.iter().all(|row| row.removed);
        if json {
            output::json(&serde_json::json!({
                "ok": is_clean, "daemon_running": in_use, "sandboxes": sandboxes, "templates": templates,
                "busy": busy, "findings": rows,
            }))?;
        } else {
            print(rows, sandboxes, templates)?;
            if in_use {
                output::note("a daemon is running, so orphans were not looked for");
            }
            if busy > 0 {
                output::note(format_args!("{busy} more changed too often to be checked"));
            }
        }
        Ok(ExitCode::from(match findings.is_sound() {
            true if is_clean => 0,
            true => 3,
            false => 4,
        }))
    }
}

impl Row {
    fn new(found: &Finding, root: &Path) -> Self {
        let path = found.path.strip_prefix(root).unwrap_or(&found.path).to_string_lossy().into_owned();
        // Messages name their file in full, and the row names it already.
        let named = found.path.to_string_lossy();
        let detail =
            found.detail.strip_prefix(&*named).map_or(found.detail.clone(), |rest| format!("it{rest}"));
        let pid = if let Some(Remedy::End(process)) = &found.remedy { Some(process.pid()) } else { None };
        Self { kind: found.kind, path, pid, detail, removed: false }
    }
}

fn is_taken(locked: Result<(), TryLockError>) -> anyhow::Result<bool> {
    match locked {
        Err(TryLockError::WouldBlock) => Ok(true),
        locked => locked.map(|()| false).context("cannot lock the state directory"),
    }
}

async fn remove_orphans(findings: &[Finding], rows: &mut [Row]) {
    let mut orphans: Vec<_> = findings.iter().zip(rows).collect();
    // A VMM could still be writing in a directory that is to go.
    orphans.sort_by_key(|(_, row)| row.pid.is_none());
    for (orphan, row) in orphans {
        match fsck::remove(orphan).await {
            Ok(removed) => row.removed = removed,
            Err(error) => row.detail += &format!(", and it cannot be removed: {error:#}"),
        }
    }
}

fn print(rows: Vec<Row>, sandboxes: usize, templates: usize) -> std::io::Result<()> {
    let left = rows.iter().filter(|row| !row.removed).count();
    if !rows.is_empty() {
        let cells = rows.into_iter().map(|Row { kind, path, detail, removed, .. }| {
            let word =
                if removed { "removed" } else { ["damaged", "newer", "orphan", "unknown"][kind as usize] };
            [word.into(), path, detail]
        });
        output::table(["FINDING", "PATH", "DETAIL"], cells)?;
    }
    output::line(format_args!(
        "sandboxes: {sandboxes}, templates and snapshots: {templates}, problems: {left}"
    ))
}
