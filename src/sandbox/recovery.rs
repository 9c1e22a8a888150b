//! Taking over a state directory, in whatever state the last daemon left it.

use std::{os::unix::fs::DirBuilderExt, sync::Arc, time::Duration};

use anyhow::Context;
use futures_util::future::join_all;
use procfs::{Current, Meminfo};
use tokio::time::timeout;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use torpor_common::in_full;
use torpor_system::{blocking, durable, entry::Entry, error::warn, filesystem, id::Id, size::Size};
use torpor_vmm::Program;

use super::{
    Event, Factory, Registry, Services, Templates, events::Events, owner::Owner, record::SandboxRecord,
};
use crate::{
    backend::{
        Backend, State,
        cape::{self, Cape},
        microvm::{self, MicroVm},
    },
    config::Config,
    launcher::Launcher,
    metrics::Memory,
    scheduler::{self, Scheduler},
    template::Store,
};

/// Healthy VMMs answer well within this. Start-up does not wait longer for a hung one.
const ADOPTION_WAIT: Duration = Duration::from_millis(500);
const STRAY_WAIT: Duration = Duration::from_secs(5);

impl Services {
    /// The caller holds the lock on `config.state_dir`.
    pub async fn open(config: Config, program: Program) -> anyhow::Result<Arc<Self>> {
        let [dir, templates, scratch] =
            ["sandboxes", "templates", "scratch"].map(|name| config.state_dir.join(name));
        for dir in [&dir, &templates, &scratch] {
            let made = std::fs::DirBuilder::new().recursive(true).mode(0o700).create(dir);
            made.with_context(|| format!("cannot create {}", dir.display()))?;
        }
        for words in filesystem::shortfalls(&scratch) {
            tracing::warn!("the state directory is a poor one: {words}");
        }
        let root = [config.state_dir.clone()];
        blocking(move || durable::sync_all(&root)).await?;
        let mut vmms = torpor_vmm::running_under(&config.state_dir)?;
        scheduler::check_file_limit(vmms.len())?;

        let (stopping, events, tasks) = (CancellationToken::new(), Events::default(), TaskTracker::new());
        let budget =
            config.admission.memory_budget.map_or_else(|| default_budget(vmms.keys().copied()), Ok)?;
        let scheduler =
            Scheduler::start(config.admission.clone(), budget, config.state_dir.clone(), stopping.clone());
        let microvms = Arc::new(microvm::Host {
            launcher: Launcher::new(
                config.starter(program),
                config.snapshots.method,
                scratch.join("vm"),
                config.state_dir.join("vmms"),
            ),
            scheduler: scheduler.clone(),
            guest_agent: config.guest_agent()?,
            guest_patience: config.timeouts.guest,
            boot_patience: config.timeouts.boot,
            merge_threshold: config.snapshots.merge_threshold,
            pack_after: Some(config.snapshots.pack_after).filter(|after| !after.is_zero()),
            packing: Default::default(),
        });
        let cape = cape_pool(&config, &stopping, &events, &tasks)?;
        // Even one that is rubbish has a request to cancel first.
        let on_cape = |entry: &Entry| {
            Cape::is_in(entry)
                || entry.load::<SandboxRecord>().is_ok_and(|record| record.backend == Backend::Cape)
        };
        let (leased, local): (Vec<_>, Vec<_>) = Entry::list(&dir)?.into_iter().partition(on_cape);
        let leased = leased.into_iter().map(|entry| load_leased(&cape, entry));
        let leased = leased.collect::<anyhow::Result<Vec<_>>>()?;
        let (rubbish, entries): (Vec<_>, Vec<_>) = local.into_iter().partition(Entry::is_rubbish);
        let mut found = Vec::new();
        for entry in entries {
            let (record, machine) = match entry.load::<SandboxRecord>() {
                Ok(record) => {
                    let machine = MicroVm::load(microvms.clone(), &entry, &record.profile, &mut vmms)?;
                    (record, machine)
                }
                // Its VMM would be taken for a stray.
                Err(error) if !error.is_damage() => return Err(error.into()),
                Err(damage) => {
                    (SandboxRecord::default(), MicroVm::unreadable(microvms.clone(), &entry, damage))
                }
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
        microvms.launcher.starter.jail.sweep();
        let swept =
            rubbish.iter().map(Entry::remove).chain(found.iter().map(|(.., machine)| machine.sweep()));
        swept.for_each(|swept| warn(swept, "cannot tidy up"));

        scheduler.reserve().watch();

        let registry = Registry::new(scheduler, events, stopping, tasks);
        let templates = Arc::new(Templates {
            store: blocking(|| Store::open(templates)).await?.into(),
            registry: registry.clone(),
            microvms: microvms.clone(),
        });
        let found = found
            .into_iter()
            .map(|(entry, record, machine)| Owner::spawn(&registry, entry, record, Box::new(machine)));
        let leased = leased
            .into_iter()
            .map(|(entry, record, machine)| Owner::spawn(&registry, entry, record, Box::new(machine)));
        let handles: Vec<_> = found.chain(leased).collect();
        let adopted = async {
            for handle in handles {
                handle.until(|state| *state != State::Unconfirmed).await;
            }
        };
        let _ = timeout(ADOPTION_WAIT, adopted).await;
        let factory = Factory {
            dir,
            idle: config.idle.clone(),
            registry: registry.clone(),
            templates: templates.clone(),
            microvms,
            cape,
        };
        Ok(Arc::new(Self { config, sandboxes: registry, factory, templates }))
    }
}

fn cape_pool(
    config: &Config,
    stopping: &CancellationToken,
    events: &Events,
    tasks: &TaskTracker,
) -> anyhow::Result<Arc<cape::Pool>> {
    let events = events.clone();
    let announce = Box::new(move |id: &Id, state: &str| {
        events.emit(Event { id: Some(id.clone()), detail: Some(state.into()), ..Event::new("cape_state") });
    });
    let (settings, agent, patience) = (config.cape.clone(), config.guest_agent()?, config.timeouts.guest);
    Ok(cape::Pool::new(settings, agent, patience, stopping.clone(), tasks.clone(), announce))
}

fn load_leased(pool: &Arc<cape::Pool>, entry: Entry) -> anyhow::Result<(Entry, SandboxRecord, Cape)> {
    let record = match entry.load_any() {
        Ok(record) => record,
        Err(error) if !error.is_damage() => return Err(error.into()),
        // The request is on record by itself, and can still be used and cancelled.
        Err(damage) => {
            tracing::warn!(id = %entry.id, "its labels and variables are lost: {}", in_full(damage));
            SandboxRecord { backend: Backend::Cape, vmm: cape::NAME.into(), ..SandboxRecord::default() }
        }
    };
    Ok((entry.clone(), record, Cape::load(pool.clone(), entry)?))
}

/// Nine tenths of what would be available if no sandbox were running.
fn default_budget(vmms: impl Iterator<Item = i32>) -> anyhow::Result<Size> {
    let available =
        Meminfo::current()?.mem_available.context("the kernel does not report available memory")?;
    let held: u64 = vmms.filter_map(Memory::of).map(|memory| memory.private_bytes).sum();
    Ok(Size((available + held) / 10 * 9))
}
