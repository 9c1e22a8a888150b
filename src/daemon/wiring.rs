//! Building the daemon's parts from its settings, and connecting them.

use std::{os::unix::fs::DirBuilderExt, sync::Arc};

use anyhow::Context;
use tokio_util::sync::CancellationToken;
use torpor_gateway::Gateway;
use torpor_system::{blocking, durable, filesystem, id::Id};
use torpor_vmm::{Program, Starter, jail::Jail};
use torpor_volumes::Volumes;

use crate::{
    backend::{cape, microvm},
    binaries::Binaries,
    config::Config,
    sandbox::{Event, Factory, Recovered, Registry, Services, Templates},
    scheduler::{self, Scheduler},
    template::Store,
};

/// The caller holds the lock on `config.state_dir`.
pub async fn open(config: Config, program: Program) -> anyhow::Result<Arc<Services>> {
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
    let vmms = torpor_vmm::running_under(&config.state_dir)?;
    scheduler::check_file_limit(vmms.len())?;

    let stopping = CancellationToken::new();
    let cgroup = config.confinement.cgroup.clone();
    let scheduler =
        Scheduler::start(config.admission.clone(), cgroup, config.state_dir.clone(), stopping.clone())?;
    let gateway = Gateway::open(&config.state_dir, config.gateway, config.network.clone())?;
    let registry = Registry::new(scheduler.clone(), gateway, stopping);
    let (state_dir, settings, admission) =
        (config.state_dir.clone(), config.volumes.clone(), scheduler.clone());
    let has_room = Box::new(move |bytes| admission.hold_disk(bytes).is_ok());
    let volumes = blocking(move || Volumes::open(&state_dir, settings, has_room)).await?;
    let microvms = Arc::new(microvm::Host {
        binaries: Binaries::new(
            starter(&config, program),
            config.snapshots.method,
            scratch,
            config.state_dir.join("vmms"),
        ),
        scheduler: scheduler.clone(),
        volumes,
        guest_agent: config.guest_agent()?,
        guest_patience: config.timeouts.guest,
        boot_patience: config.timeouts.boot,
        merge_threshold: config.snapshots.merge_threshold,
        pack_after: Some(config.snapshots.pack_after).filter(|after| !after.is_zero()),
        compactions: tokio::sync::Semaphore::new(2),
    });
    let cape = cape_pool(&config, &registry)?;
    let recovered = Recovered::load(&dir, vmms, &microvms, &cape).await?;
    scheduler.reserve().watch();
    let templates = Arc::new(Templates {
        store: blocking(|| Store::open(templates)).await?.into(),
        registry: registry.clone(),
        microvms: microvms.clone(),
        scratch: config.state_dir.join(crate::sandbox::BUILDS_DIR),
        turns: Default::default(),
    });
    let left = templates.scratch.clone();
    blocking(move || torpor_common::files::remove(&left)).await?;
    tokio::spawn(templates.clone().expire(config.build.keep_unused));
    let watching = scheduler.watch_memory()?;
    let adopted = recovered.adopt(&templates);
    // Each VM that is running has its claim by now.
    let owners = registry.clone();
    tokio::spawn(async move {
        let left = async {
            owners.stopping.cancelled().await;
            owners.stopped().await;
        };
        // As soon as the owners have left, the guard takes over.
        tokio::select! {
            () = watching => {}
            () = left => {}
        }
    });
    adopted.await;
    let factory = Factory {
        dir,
        idle: config.idle.clone(),
        registry: registry.clone(),
        templates: templates.clone(),
        microvms,
        cape,
    };
    Ok(Arc::new(Services { config, sandboxes: registry, factory, templates }))
}

/// The stand-in's commands run on the host, so it keeps the daemon's user.
pub fn starter(config: &Config, program: Program) -> Starter {
    let jail = Jail::open(config.confinement.clone(), config.network.clone(), program.caveat);
    Starter { program, qemu: config.qemu, deadlines: config.deadlines(), jail }
}

fn cape_pool(config: &Config, registry: &Registry) -> anyhow::Result<Arc<cape::Pool>> {
    let events = registry.events.clone();
    let announce = Box::new(move |id: &Id, state: &str| {
        events.emit(Event { id: Some(id.clone()), detail: Some(state.into()), ..Event::new("cape_state") });
    });
    let (settings, agent, patience) = (config.cape.clone(), config.guest_agent()?, config.timeouts.guest);
    Ok(cape::Pool::new(
        settings,
        agent,
        patience,
        registry.stopping.clone(),
        registry.tasks.clone(),
        announce,
    ))
}
