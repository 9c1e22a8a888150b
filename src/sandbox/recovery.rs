//! Taking over the sandboxes in a state directory, in whatever state the last daemon left them.

use std::{
    collections::{HashMap, HashSet},
    path::Path,
    sync::Arc,
    time::Duration,
};

use futures_util::future::join_all;
use tokio::time::timeout;
use torpor_common::in_full;
use torpor_system::{ask_for_time, entry::Entry, error::warn, process::Process};

use super::{Templates, owner::Owner, record::SandboxRecord};
use crate::backend::{
    AnyMachine, Backend, State,
    cape::{self, Cape},
    microvm::{self, MicroVm},
};

/// Healthy VMMs answer well within this. Start-up does not wait longer for a hung one.
const ADOPTION_WAIT: Duration = Duration::from_millis(500);
const STRAY_WAIT: Duration = Duration::from_secs(5);

/// The stored sandboxes, before they have owners.
pub struct Recovered(Vec<(Entry, SandboxRecord, AnyMachine)>);

impl Recovered {
    /// Reads the sandboxes in `dir`, and gives each its VMM from `vmms`. It then ends the other VMMs, and removes
    /// what crashes have left behind.
    pub async fn load(
        dir: &Path,
        mut vmms: HashMap<i32, Process>,
        microvms: &Arc<microvm::Host>,
        cape: &Arc<cape::Pool>,
    ) -> anyhow::Result<Self> {
        // Even one that is rubbish has a request to cancel first.
        let is_on_cape = |entry: &Entry| {
            Cape::is_in(entry)
                || entry.load::<SandboxRecord>().is_ok_and(|record| record.backend == Backend::Cape)
        };
        let (on_cape, local): (Vec<_>, Vec<_>) = Entry::list(dir)?.into_iter().partition(is_on_cape);
        let on_cape = on_cape.into_iter().map(|entry| load_request(cape, entry));
        let on_cape = on_cape.collect::<anyhow::Result<Vec<_>>>()?;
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
        microvms.binaries.starter.jail.sweep();
        rubbish.iter().for_each(|entry| warn(entry.remove(), "cannot tidy up"));
        for (entry, _, machine) in &mut found {
            ask_for_time();
            warn(machine.recover(), &format!("cannot open the sandbox {}", entry.id));
        }
        let found =
            found.into_iter().map(|(entry, record, vm)| (entry, record, AnyMachine::MicroVm(vm.into())));
        Ok(Self(found.chain(on_cape).collect()))
    }

    /// Gives each sandbox an owner, at once. The future waits a moment for those that were running to answer.
    pub fn adopt(self, templates: &Arc<Templates>) -> impl Future<Output = ()> + use<> {
        let gateway = &templates.registry.gateway;
        let ids: HashSet<_> = self.0.iter().map(|(entry, ..)| entry.id.clone()).collect();
        gateway.sweep(|id| ids.contains(id));
        for template in templates.store.all().into_iter().filter(|template| template.record.call.is_some()) {
            if !template.record.sandbox.as_ref().is_some_and(|id| ids.contains(id)) {
                warn(templates.store.remove(&template.record.name), "cannot tidy up");
            }
        }
        let spawn = |(entry, mut record, machine): (Entry, SandboxRecord, _)| {
            record
                .gateway
                .iter_mut()
                .for_each(|policy| gateway.load_values(&entry.id, Arc::make_mut(policy)));
            Owner::spawn(templates, entry, record, machine)
        };
        let handles = Vec::from_iter(self.0.into_iter().map(spawn));
        async move {
            let answers = handles.iter().map(|handle| handle.until(|state| *state != State::Unconfirmed));
            let _ = timeout(ADOPTION_WAIT, join_all(answers)).await;
        }
    }
}

fn load_request(pool: &Arc<cape::Pool>, entry: Entry) -> anyhow::Result<(Entry, SandboxRecord, AnyMachine)> {
    let record = match entry.load_any() {
        Ok(record) => record,
        Err(error) if !error.is_damage() => return Err(error.into()),
        // The request is on record by itself, and can still be used and cancelled.
        Err(damage) => {
            tracing::warn!(id = %entry.id, "its labels and variables are lost: {}", in_full(damage));
            SandboxRecord { backend: Backend::Cape, vmm: cape::NAME.into(), ..SandboxRecord::default() }
        }
    };
    Ok((entry.clone(), record, AnyMachine::Cape(Cape::load(pool.clone(), entry)?.into())))
}
