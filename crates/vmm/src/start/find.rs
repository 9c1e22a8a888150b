//! Finding the VMMs that an earlier daemon started.

use std::{collections::HashMap, io, os::unix::fs::MetadataExt, path::Path};

use anyhow::Context;
use fs_err as fs;
use torpor_system::{error::HostFault, process::Process};

use crate::{cloud, qemu};

/// The VMMs that torpor started in the state directory `root`, by pid.
///
/// A working directory marks a VMM from its first instruction, which no record can. It also tells
/// a moved state directory, whose VMMs follow it, from a copy, whose records name another's VMMs.
///
/// It fails rather than leave one out, since a VMM that is not found is taken to have ended.
pub fn running_under(root: &Path) -> anyhow::Result<HashMap<i32, Process>> {
    let (root, mut found) = (fs::metadata(root)?, HashMap::new());
    let pids = fs::read_dir("/proc")?.map(|entry| Ok(entry?.file_name().to_string_lossy().parse().ok()));
    for pid in pids.collect::<io::Result<Vec<_>>>()?.into_iter().flatten() {
        let open = || {
            let process = works_under(pid, &root)?.then(|| Process::open(pid)).transpose()?;
            // The pid may have been reused since the first look.
            Ok::<_, io::Error>(if process.is_some() && works_under(pid, &root)? { process } else { None })
        };
        match open() {
            Ok(process) => found.extend(process.map(|process| (pid, process))),
            // It has ended, or it is another user's.
            Err(error) if matches!(HostFault::of(&error), None | Some(HostFault::Denied)) => {}
            Err(error) => return Err(error).context("cannot look for running VMMs"),
        }
    }
    Ok(found)
}

fn works_under(pid: i32, root: &std::fs::Metadata) -> io::Result<bool> {
    /// A VMM works in `sandboxes/ID/vm/run` at the deepest.
    const DEPTH: usize = 4;
    let line = std::fs::read(format!("/proc/{pid}/cmdline"))?;
    let ends_with = |words: &[&str]| line.ends_with(format!("\0{}\0", words.join("\0")).as_bytes());
    if ends_with(&cloud::ARGUMENTS) || ends_with(&qemu::LAST_ARGUMENTS) {
        for depth in 1..=DEPTH {
            let above = std::fs::metadata(format!("/proc/{pid}/cwd{}", "/..".repeat(depth)))?;
            if (above.dev(), above.ino()) == (root.dev(), root.ino()) {
                return Ok(true);
            }
        }
    }
    Ok(false)
}
