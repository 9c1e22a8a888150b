//! Two clients act on one sandbox at once, and the outcome must be that of some order of their requests.
//! `TORPOR_MODEL_PAIRS` and `TORPOR_MODEL_SEED` vary the run.

use std::{
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
    time::{Duration, Instant},
};

use bytes::Bytes;
use fastrand::Rng;
use serde_json::{Value, json};

use crate::fixture::{Host, Reply, Sandbox, Tier, setting};

tiers!(stand_in, qemu, real: [each_outcome_is_that_of_some_order]);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Operation {
    /// Adds a letter to a file.
    Write(char),
    Pause,
    Resume,
    Snapshot,
    Fork,
    Rollback,
    Reboot,
    Export,
    /// Of an archive of the same sandbox, as it was at the start.
    Import,
    Kill,
}

use Operation::*;

/// What a guest shows: a variable that its snapshot gave it, and the file.
#[derive(Clone, Debug, PartialEq)]
struct Sight {
    origin: String,
    file: String,
}

/// A sandbox that has not been killed.
#[derive(Clone, Debug)]
struct State {
    is_paused: bool,
    sight: Sight,
}

#[derive(Debug)]
struct Call {
    operation: Operation,
    time: (Instant, Instant),
    reply: Reply,
    /// What was found in the copy that it made.
    copy: Option<Sight>,
}

impl Sight {
    fn new(origin: &str, file: &str) -> Self {
        Self { origin: origin.into(), file: file.into() }
    }

    /// Leaves out the letters of writes that were cut short, which may land at any time or never.
    fn of(sandbox: &Sandbox, doubtful: &[char]) -> Self {
        let text = sandbox.run("echo $ORIGIN; cat file");
        let (origin, file) = text.split_once('\n').unwrap();
        Self::new(origin, &file.replace(doubtful, ""))
    }
}

impl Call {
    fn make(sandbox: &Sandbox, operation: Operation, archive: &Bytes) -> Self {
        let (host, start) = (sandbox.host, Instant::now());
        let reply = match operation {
            Write(letter) => sandbox.post("/exec", json!({ "command": format!("printf {letter} >>file") })),
            Pause => sandbox.post("/pause", json!({})),
            Resume => sandbox.post("/resume", json!({})),
            Snapshot => sandbox.post("/snapshots", json!({})),
            Fork => sandbox.post("/fork", json!({})),
            Rollback => sandbox.post("/rollback", json!({ "snapshot": "other" })),
            Reboot => sandbox.post("/reboot", json!({})),
            Export => host.send("GET", &sandbox.route("/export?thin=true"), ""),
            Import => host.send("POST", "/v1/import", archive.clone()),
            Kill => host.send("DELETE", &sandbox.route(""), ""),
        };
        Self { operation, time: (start, Instant::now()), reply, copy: None }
    }

    fn succeeded(&self) -> bool {
        self.reply.status < 300
    }

    fn look_at_copy(&mut self, host: &Host, doubtful: &[char]) {
        let parse = |reply: &Reply| serde_json::from_slice::<Value>(&reply.body).unwrap();
        let copy = match self.operation {
            _ if !self.succeeded() => return,
            Snapshot => host.create_with(json!({ "template": parse(&self.reply)["id"] })),
            Fork => host.sandbox(&parse(&self.reply)[0]),
            Export => {
                host.sandbox(&host.send("POST", "/v1/import", self.reply.body.clone()).expect(201)["sandbox"])
            }
            Import => host.sandbox(&parse(&self.reply)["sandbox"]),
            _ => return,
        };
        self.copy = Some(Sight::of(&copy, doubtful));
        copy.kill();
        self.reply.body = Bytes::new();
    }

    /// The states in which this call leaves a sandbox, if it can have had its outcome in `before`.
    fn after(&self, before: Option<State>) -> Vec<Option<State>> {
        if self.operation == Import {
            return Vec::from_iter((self.copy == Some(Sight::new("own", "-"))).then_some(before));
        }
        let Some(mut state) = before else {
            // A second kill may wait for the first, and share its success.
            return Vec::from_iter((!self.succeeded() || self.operation == Kill).then_some(None));
        };
        match self.operation {
            // It may have woken the sandbox before it was cut short.
            Write(_) if !self.succeeded() => {
                return vec![Some(State { is_paused: false, ..state.clone() }), Some(state)];
            }
            _ if !self.succeeded() => return Vec::new(),
            Write(letter) => (state.is_paused, ()) = (false, state.sight.file.push(letter)),
            Pause => state.is_paused = true,
            Resume | Reboot => state.is_paused = false,
            Rollback => state.sight = Sight::new("other", "+"),
            Snapshot | Fork | Export if self.copy.as_ref() == Some(&state.sight) => {}
            Snapshot | Fork | Export | Import => return Vec::new(),
            Kill => return vec![None],
        }
        vec![Some(state)]
    }
}

/// Makes one client's calls. `writes` counts the writes that either client is waiting for.
fn run_script(sandbox: &Sandbox, script: &[Operation], archive: &Bytes, writes: &AtomicUsize) -> Vec<Call> {
    let mut calls = Vec::from_iter(script.iter().map(|operation| {
        let count = usize::from(matches!(operation, Write(_)));
        writes.fetch_add(count, SeqCst);
        let call = Call::make(sandbox, *operation, archive);
        writes.fetch_sub(count, SeqCst);
        call
    }));
    // A command that a pause has caught waits for a resume. One that begins later must wake the sandbox itself.
    if script.last() == Some(&Pause) && writes.load(SeqCst) > 0 {
        calls.push(Call::make(sandbox, Resume, archive));
    }
    calls
}

/// Whether the calls can be put in an order that keeps to their times, and that leads from `state` to `end`.
fn has_an_order(state: &Option<State>, calls: &[&Call], end: &Option<State>) -> bool {
    if calls.is_empty() {
        let plain = |state: &Option<State>| state.clone().map(|state| (state.is_paused, state.sight));
        return plain(state) == plain(end);
    }
    (0..calls.len()).any(|index| {
        let (first, rest) = (calls[index], [&calls[..index], &calls[index + 1..]].concat());
        rest.iter().all(|other| other.time.1 > first.time.0)
            && first.after(state.clone()).iter().any(|next| has_an_order(next, &rest, end))
    })
}

fn each_outcome_is_that_of_some_order(tier: Tier) {
    let rounds = setting("TORPOR_MODEL_PAIRS", if tier.is_real { 3 } else { 100 });
    let host = Host::on(tier.clone(), "");
    let mut random = Rng::with_seed(setting("TORPOR_MODEL_SEED", 1));
    let mut archive = Bytes::new();
    for (name, file) in [("other", '+'), ("own", '-')] {
        let origin = host.create_with(json!({ "env": { "ORIGIN": name } }));
        origin.run(&format!("printf %s {file} >file"));
        origin.post("/snapshots", json!({ "name": name })).expect(201);
        archive = origin.host.send("GET", &origin.route("/export?thin=true"), "").body;
        origin.kill();
    }
    let all = [Write('w'), Pause, Resume, Snapshot, Fork, Rollback, Reboot, Export, Import, Kill];
    let mut pairs = Vec::from_iter(all.iter().flat_map(|first| all.map(|second| [*first, second])));
    random.shuffle(&mut pairs);
    for (round, pair) in (0..rounds).zip(pairs.iter().cycle()) {
        let (sandbox, is_paused) = (host.create_with(json!({ "template": "own" })), random.bool());
        if is_paused {
            sandbox.pause();
        }
        // A client may follow its operation with a write, which nothing that began earlier may undo.
        let scripts = [(pair[0], 'a', 0), (pair[1], 'b', random.u64(..40))].map(|(first, letter, delay)| {
            let first = if first == Write('w') { Write(letter.to_ascii_uppercase()) } else { first };
            (Vec::from_iter([first].into_iter().chain(random.bool().then_some(Write(letter)))), delay)
        });
        eprintln!("round {round}: {scripts:?}, paused: {is_paused}");
        let writes = AtomicUsize::new(0);
        let mut calls: Vec<_> = std::thread::scope(|scope| {
            let clients = scripts.each_ref().map(|(script, delay)| {
                scope.spawn(|| {
                    std::thread::sleep(Duration::from_millis(*delay));
                    run_script(&sandbox, script, &archive, &writes)
                })
            });
            clients.into_iter().flat_map(|client| client.join().unwrap()).collect()
        });
        let doubtful = Vec::from_iter(calls.iter().filter_map(|call| match call.operation {
            Write(letter) if !call.succeeded() => Some(letter),
            _ => None,
        }));
        // The stand-in's processes do not live through a pause.
        let ends_commands =
            |cause| matches!(cause, Rollback | Reboot | Kill) || cause == Pause && !tier.is_real;
        assert!(doubtful.is_empty() || pair.iter().copied().any(ends_commands));
        calls.iter_mut().for_each(|call| call.look_at_copy(&host, &doubtful));
        let end = (host.send("GET", &sandbox.route(""), "").status == 200)
            .then(|| State { is_paused: sandbox.state() == "paused", sight: Sight::of(&sandbox, &doubtful) });
        let start = Some(State { is_paused, sight: Sight::new("own", "-") });
        assert!(has_an_order(&start, &Vec::from_iter(&calls), &end), "no order of {calls:?} gives {end:?}");
        end.inspect(|_| sandbox.kill());
    }
}
