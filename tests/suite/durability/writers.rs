//! The writers of `tests/writers.py` against a model of what they were told is durable, with a fault at a
//! random moment of each round. `TORPOR_MODEL_FAULTS` and `TORPOR_MODEL_SEED` vary the run.

use std::{
    collections::BTreeMap,
    io::{BufRead, BufReader, Lines, Write},
    process::{Child, ChildStdout, Stdio},
    sync::{
        atomic::{AtomicUsize, Ordering},
        mpsc,
    },
    time::Duration,
};

use fastrand::Rng;
use serde_json::{Value, json};

use super::{Filler, small_disk};
use crate::fixture::{Host, Mount, Sandbox, Tier, setting, until};

tiers!(qemu, real: [what_was_synced_survives_every_fault]);

const WRITERS: [&str; 3] = ["files", "renames", "rows"];

/// Contents in hexadecimal, by name. A name starts with its writer's.
type Contents = BTreeMap<String, String>;
/// `None` deletes.
type Changes = BTreeMap<String, Option<String>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    KillVmm,
    Panic,
    Reboot,
    FillHost,
}

struct Model {
    random: Rng,
    acknowledged: Contents,
    /// Each writer's order that has had no answer.
    open: BTreeMap<String, Changes>,
    orders: usize,
}

impl Model {
    fn noise(&mut self, most: usize) -> Option<String> {
        let length = self.random.usize(1..most);
        Some(hex::encode(Vec::from_iter((0..length).map(|_| self.random.u8(1..)))))
    }

    fn order(&mut self, writer: &str) -> Value {
        self.orders += 1;
        let files =
            Vec::from_iter(self.acknowledged.keys().filter(|name| name.starts_with("files")).cloned());
        let changes = match writer {
            // Deleting lets new files take the blocks of old ones.
            "files" if files.len() > self.random.usize(8..24) => {
                Changes::from([(self.random.choice(files).unwrap(), None)])
            }
            "files" => [(format!("files/{}", self.orders), self.noise(20_000))].into(),
            "renames" => [(format!("renames/{}", self.random.u8(..4)), self.noise(20_000))].into(),
            _ => (0..3).map(|_| (format!("rows/{}", self.random.u8(..12)), self.noise(4_000))).collect(),
        };
        self.open.insert(writer.into(), changes.clone());
        json!([writer, changes])
    }

    fn apply(&mut self, changes: Changes) {
        for (name, contents) in changes {
            match contents {
                Some(contents) => self.acknowledged.insert(name, contents),
                None => self.acknowledged.remove(&name),
            };
        }
    }

    /// An order that had no answer is done wholly or not at all, except that a new file may lack some of its bytes.
    #[track_caller]
    fn check(&mut self, found: &Contents) {
        for (writer, changes) in std::mem::take(&mut self.open) {
            let is_done = |(name, new): (&String, &Option<String>)| match (found.get(name), new) {
                (Some(found), Some(new)) if writer == "files" => {
                    let [found, new] = [found, new].map(|text| hex::decode(text).unwrap());
                    found.len() <= new.len() && found.iter().zip(&new).all(|(is, new)| is == new || *is == 0)
                }
                (found, new) => found == new.as_ref(),
            };
            if changes.iter().all(is_done) {
                self.apply(
                    changes.into_keys().map(|name| (name.clone(), found.get(&name).cloned())).collect(),
                );
            }
        }
        let names = self.acknowledged.keys().chain(found.keys());
        let wrong = std::collections::BTreeSet::from_iter(
            names.filter(|name| self.acknowledged.get(*name) != found.get(*name)),
        );
        assert!(wrong.is_empty(), "these are not what was acknowledged: {wrong:?}");
    }
}

/// One run of the script.
struct Writers {
    client: Child,
    answers: Lines<BufReader<ChildStdout>>,
}

impl Writers {
    /// Starts them, and compares every byte on the disk with the model.
    #[track_caller]
    fn start(sandbox: &Sandbox, model: &mut Model) -> Self {
        let script = include_str!("../../writers.py");
        let mut exec = sandbox.host.command(&["exec", "-i", &sandbox.id, "python3", "-ISc", script]);
        let mut client = exec.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut answers = BufReader::new(client.stdout.take().unwrap()).lines();
        model.check(&serde_json::from_str(&answers.next().expect("the files can be read").unwrap()).unwrap());
        Self { client, answers }
    }

    /// Keeps each writer busy for as long as it answers, and `goes_on` holds.
    fn drive(mut self, model: &mut Model, mut goes_on: impl FnMut() -> bool) {
        let mut orders = self.client.stdin.take().unwrap();
        let mut send = |model: &mut Model, writer| drop(writeln!(orders, "{}", model.order(writer)));
        WRITERS.into_iter().for_each(|writer| send(model, writer));
        let mut busy = WRITERS.len();
        while busy > 0
            && let Some(Ok(answer)) =
                self.answers.next().map(|line| serde_json::from_str::<Value>(&line.unwrap()))
        {
            let writer = WRITERS.into_iter().find(|writer| answer["writer"] == *writer).unwrap();
            let has_failed = answer["error"].is_string();
            if !has_failed {
                let changes = model.open.remove(writer).unwrap();
                model.apply(changes);
            }
            if !has_failed && goes_on() { send(model, writer) } else { busy -= 1 }
        }
        drop(orders);
        self.client.wait().unwrap();
    }
}

/// Gives what became of the sandbox.
fn inflict(fault: Fault, sandbox: &Sandbox, disk: &Mount) -> &'static str {
    match fault {
        Fault::KillVmm => sandbox.kill_vmm(),
        Fault::Panic => sandbox.panic(),
        Fault::Reboot => sandbox.reboot(),
        Fault::FillHost => {
            let filler = Filler::on(disk);
            until("the guest is stopped", || {
                let view = sandbox.get("");
                view["stalled"].is_string() || view["state"] == "failed"
            });
            drop(filler);
            until("the guest is no longer stalled", || sandbox.get("")["stalled"].is_null());
        }
    }
    if sandbox.state() == "failed" { "failed" } else { "running" }
}

fn what_was_synced_survives_every_fault(tier: Tier) {
    let disk = small_disk();
    let host = Host::on_with_disk(tier, &disk);
    let (sandbox, mut random) = (host.create(), Rng::with_seed(setting("TORPOR_MODEL_SEED", 1)));
    let mut model =
        Model { random: random.fork(), acknowledged: Contents::new(), open: BTreeMap::new(), orders: 0 };
    let (mut faults, mut tally) = (Vec::new(), BTreeMap::<_, usize>::new());
    for round in 0..setting("TORPOR_MODEL_FAULTS", 4) {
        if faults.is_empty() {
            faults = vec![Fault::KillVmm, Fault::Panic, Fault::Reboot, Fault::FillHost];
            random.shuffle(&mut faults);
        }
        let (fault, answers, delay) = (faults.pop().unwrap(), random.usize(10..40), random.u64(..100));
        eprintln!("round {round}: {fault:?} after {answers} answers and {delay} ms");
        let writers = Writers::start(&sandbox, &mut model);
        let (left, (answered, heard)) = (AtomicUsize::new(usize::MAX), mpsc::channel());
        let outcome = std::thread::scope(|scope| {
            let (left, model) = (&left, &mut model);
            scope.spawn(move || {
                writers.drive(model, || {
                    let _ = answered.send(());
                    left.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(1))
                        .is_ok()
                });
            });
            assert_eq!(heard.iter().take(answers).count(), answers, "a writer failed before the fault");
            std::thread::sleep(Duration::from_millis(delay));
            let outcome =
                std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| inflict(fault, &sandbox, &disk)));
            // Writers that have lived through it write some more.
            left.store(10, Ordering::Relaxed);
            outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        });
        if outcome == "failed" {
            sandbox.reboot();
        }
        *tally.entry((fault, outcome)).or_default() += 1;
    }
    let mut left = 0..30;
    Writers::start(&sandbox, &mut model).drive(&mut model, || left.next().is_some());
    assert!(model.open.is_empty());
    Writers::start(&sandbox, &mut model).drive(&mut model, || false);
    eprintln!("{} orders; the faults, and the state after them: {tally:?}", model.orders);
}
