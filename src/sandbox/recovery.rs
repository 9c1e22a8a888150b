//! Taking over a state directory, in whatever state the last daemon left it.

use std::{os::unix::fs::DirBuilderExt, sync::Arc, time::Duration};

use anyhow::Context;
use futures_util::future::join_all;
use procfs::{Current, Meminfo};
use tokio::time::{Instant, timeout};

use super::{Sandboxes, State, admission::Admission, owner::Owner, record::Record};
use crate::{
    backend::{
        Machine,
        microvm::{self, MicroVm},
    },
    config::Config,
    host::{
        durable::{self, LoadError},
        entry::Entry,
        size::Size,
    },
    metrics::Memory,
    snapshot::Launcher,
    template::Store,
    vmm::{self, Program},
};

/// A VMM works in `sandboxes/ID/vm/run` at the deepest.
const DEPTH: usize = 4;
/// Healthy VMMs answer well within this. Start-up does not wait longer for a hung one.
const ADOPTION_WAIT: Duration = Duration::from_millis(500);
const STRAY_WAIT: Duration = Duration::from_secs(5);

impl Sandboxes {
    /// The caller holds the lock on `config.state_dir`.
    pub async fn open(config: Config, program: Program) -> anyhow::Result<Arc<Self>> {
        let [dir, templates, scratch] =
            ["sandboxes", "templates", "scratch"].map(|name| config.state_dir.join(name));
        for dir in [&dir, &templates, &scratch] {
            let made = std::fs::DirBuilder::new().recursive(true).mode(0o700).create(dir);
            made.with_context(|| format!("cannot create {}", dir.display()))?;
        }
        durable::sync_all(std::slice::from_ref(&config.state_dir))?;
        let microvms = Arc::new(microvm::Host {
            launcher: Launcher::new(program, config.deadlines(), config.snapshots.method, scratch.join("vm")),
            guest_patience: config.timeouts.guest,
            merge_threshold: config.snapshots.merge_threshold,
        });

        let mut vmms = vmm::running_under(&config.state_dir, DEPTH)?;
        let (rubbish, entries): (Vec<_>, Vec<_>) =
            Entry::list(&dir)?.into_iter().partition(Entry::is_rubbish);
        let mut found = Vec::new();
        for entry in entries {
            let (record, machine) = match entry.load::<Record>() {
                Ok(record) => {
                    let machine =
                        MicroVm::load(microvms.clone(), &entry.dir, record.traits.agent, &mut vmms)?;
                    (record, machine)
                }
                // Its VMM would be taken for a stray.
                Err(newer @ LoadError::Newer { .. }) => return Err(newer.into()),
                Err(damage) => (Record::default(), MicroVm::unreadable(microvms.clone(), &entry.dir, damage)),
            };
            found.push((entry, record, machine));
        }

        // No record names these: their sandboxes were being created, paused or killed.
        let strays = vmms.values().map(|stray| {
            tracing::info!(pid = stray.pid(), "ending a VMM that no sandbox needs");
            stray.kill();
            stray.exited()
        });
        let _ = timeout(STRAY_WAIT, join_all(strays)).await;
        let swept =
            rubbish.iter().map(Entry::remove).chain(found.iter().map(|(.., machine)| machine.sweep()));
        swept.filter_map(Result::err).for_each(|error| tracing::warn!("cannot tidy up: {error}"));

        let adopted = found.iter().filter_map(|(.., machine)| machine.status().vmm_pid);
        let budget = config.admission.memory_budget.map_or_else(|| default_budget(adopted), Ok)?;
        let service = Arc::new(Self {
            templates: Store::open(templates)?.into(),
            admission: Admission::new(budget, config.admission.clone(), config.state_dir.clone()),
            config,
            dir,
            microvms,
            stopping: Default::default(),
            events: Default::default(),
            registry: Default::default(),
            owners: Default::default(),
        });
        let spawn = |(entry, record, machine)| Owner::spawn(&service, entry, record, Box::new(machine), None);
        let deadline = Instant::now() + ADOPTION_WAIT;
        for handle in found.into_iter().map(spawn).collect::<Vec<_>>() {
            while handle.view().state == State::Resuming && Instant::now() < deadline {
                tokio::time::sleep(Duration::from_millis(2)).await;
            }
        }
        Ok(service)
    }
}

/// Nine tenths of what would be available if no sandbox were running.
fn default_budget(vmms: impl Iterator<Item = i32>) -> anyhow::Result<Size> {
    let available =
        Meminfo::current()?.mem_available.context("the kernel does not report available memory")?;
    let held: u64 = vmms.filter_map(Memory::of).map(|memory| memory.private_bytes).sum();
    Ok(Size((available + held) / 10 * 9))
}
