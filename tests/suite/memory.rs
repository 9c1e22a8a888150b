//! Guest RAM, held to a model, and what a pause writes.

use std::{collections::BTreeMap, ops::Range, os::unix::fs::MetadataExt, process::Command};

use serde_json::json;

use crate::fixture::{Host, Sandbox, Tier, expected_hash, setting, stdout};

tiers!(stand_in, qemu, real: [
    ram_follows_the_model,
    ram_follows_the_model_on_both_sides_of_the_hole_at_3_gib,
    ram_is_unchanged_by_cycles_with_no_delay,
    a_pause_writes_what_changed_and_disk_use_stays_bounded,
    a_zeroed_page_stays_zero_when_a_copy_turns_it_into_a_hole,
    a_bare_kernel_has_metrics_but_no_exec,
]);

/// The seed that each page was last written with.
#[derive(Clone, Default)]
struct Model(BTreeMap<u64, u64>);

impl Model {
    #[track_caller]
    fn check(&self, sandbox: &Sandbox, windows: &[Range<u64>], when: &str) {
        let mut probe = sandbox.probe();
        for window in windows {
            let expected = expected_hash(window.clone(), |page| self.0.get(&page).copied().unwrap_or(0));
            assert_eq!(probe.hash(window.clone()), expected, "pages {window:?} of {}, {when}", sandbox.id);
        }
    }
}

/// `TORPOR_MODEL_STEPS` and `TORPOR_MODEL_SEED` make longer and other runs.
fn run_model(tier: Tier, memory: &str, windows: &[Range<u64>]) {
    // A low threshold makes merges frequent, and packing is always about to begin.
    let host = Host::probing(
        tier,
        "snapshots.merge_threshold = '512K'\nsnapshots.pack_after = '20ms'\nadmission.memory_budget = '64G'",
        memory,
    );
    let seed = setting("TORPOR_MODEL_SEED", 1);
    let mut random = fastrand::Rng::with_seed(seed);
    let (mut sandboxes, mut snapshots) = (Vec::<(Sandbox, Model)>::new(), Vec::<(String, Model)>::new());
    for step in 0..setting("TORPOR_MODEL_STEPS", 120) {
        if sandboxes.is_empty() {
            let sandbox = host.create();
            if host.tier.is_qemu {
                // Its firmware leaves tables at the top of the RAM below the hole.
                let top = windows[windows.len() - 1].end.min(3 << 18);
                sandbox.probe().write(top - 64..top, 0);
            }
            sandboxes.push((sandbox, Model::default()));
        }
        let (at, count) = (random.usize(..sandboxes.len()), sandboxes.len());
        let (sandbox, model) = &mut sandboxes[at];
        let saved = (!snapshots.is_empty()).then(|| random.usize(..snapshots.len()));
        match (random.u8(..24), saved) {
            (0..=7, _) => {
                let window = &windows[random.usize(..windows.len())];
                let first = random.u64(window.clone());
                let pages = first..window.end.min(first + random.u64(1..200));
                let fill = if random.u8(..3) == 0 { 0 } else { random.u64(1..) };
                sandbox.probe().write(pages.clone(), fill);
                model.0.extend(pages.map(|page| (page, fill)));
            }
            (8..=12, _) => drop(sandbox.pause()),
            (13, _) if snapshots.len() < 3 => snapshots.push((sandbox.snapshot(), model.clone())),
            (13, Some(saved)) => drop(
                host.send("DELETE", &format!("/v1/templates/{}", snapshots.remove(saved).0), "").expect(204),
            ),
            (14, Some(saved)) => {
                sandbox.rollback(&snapshots[saved].0);
                *model = snapshots[saved].1.clone();
            }
            (15, Some(saved)) if count < 4 => {
                sandboxes.push((
                    host.create_with(json!({ "template": snapshots[saved].0 })),
                    snapshots[saved].1.clone(),
                ));
            }
            (16, _) if count < 4 => {
                let fork = (sandbox.fork(1).remove(0), model.clone());
                sandboxes.push(fork);
            }
            (17, _) => {
                model.check(sandbox, windows, &format!("before its kill at step {step} of seed {seed}"));
                sandboxes.remove(at).0.kill();
            }
            (18, _) => host.crash_and_restart(),
            _ => model.check(sandbox, windows, &format!("at step {step} of seed {seed}")),
        }
    }
    for (sandbox, model) in &sandboxes {
        model.check(sandbox, windows, &format!("at the end of seed {seed}"));
    }
}

fn ram_follows_the_model(tier: Tier) {
    run_model(tier, "64M", &[4096..4700, 16_000..16_384]);
}

fn ram_follows_the_model_on_both_sides_of_the_hole_at_3_gib(tier: Tier) {
    const GIB: u64 = 1 << 18;
    run_model(tier, "4G", &[4096..4300, 3 * GIB - 200..3 * GIB + 200, 4 * GIB - 200..4 * GIB]);
}

fn ram_is_unchanged_by_cycles_with_no_delay(tier: Tier) {
    let host = Host::probing(tier, "snapshots.merge_threshold = '4M'", "32M");
    let (sandbox, pages) = (host.create(), 4096..8192);
    sandbox.probe().write(pages.clone(), 3);
    for _ in 0..40 {
        sandbox.pause();
        sandbox.resume();
    }
    assert_eq!(sandbox.probe().hash(pages.clone()), expected_hash(pages, |_| 3));
}

fn a_pause_writes_what_changed_and_disk_use_stays_bounded(tier: Tier) {
    let host = Host::probing(tier, "snapshots.merge_threshold = '8M'", "128M");
    let (sandbox, used) = (host.create(), 4096..4096 + 16 * 256);
    sandbox.probe().write(used.clone(), 1);
    assert_eq!(
        sandbox.pause_and_settle().base().metadata().unwrap().nlink(),
        1,
        "a large layer is merged into a base of its own"
    );
    for cycle in 0..16 {
        let first = used.start + cycle * 256;
        sandbox.probe().write(first..first + 256, 2);
        sandbox.pause_and_settle();
        let sizes = sandbox.get("/snapshot-sizes");
        assert!((1 << 20..2 << 20).contains(&sizes["written_bytes"].as_u64().unwrap()), "{sizes}");
        assert!(sizes["cumulative_bytes"].as_u64().unwrap() < 24 << 20, "{sizes}");
    }
    assert_eq!(sandbox.probe().hash(used.clone()), expected_hash(used, |_| 2));
}

fn a_zeroed_page_stays_zero_when_a_copy_turns_it_into_a_hole(tier: Tier) {
    let host = Host::probing(tier, "snapshots.merge_threshold = '1M'", "64M");
    let (parent, pages) = (host.create(), 4096..4608);
    parent.probe().write(pages.clone(), 7);
    let sandbox = parent.fork(2).remove(0);
    sandbox.probe().write(4200..4300, 0);
    for file in std::fs::read_dir(sandbox.pause_and_settle().dir).unwrap().map(|file| file.unwrap().path()) {
        stdout(Command::new("fallocate").arg("--dig-holes").arg(&file).output().unwrap());
    }
    let seed = |page| if (4200..4300).contains(&page) { 0 } else { 7 };
    assert_eq!(sandbox.probe().hash(pages.clone()), expected_hash(pages, seed));
}

fn a_bare_kernel_has_metrics_but_no_exec(tier: Tier) {
    let host = Host::probing(tier, "", "64M");
    let sandbox = host.create();
    let private = || sandbox.get("/metrics")["private_bytes"].as_u64().unwrap();
    let grows = |pages| {
        let before = private();
        sandbox.probe().write(pages, 1);
        private() >= before + (16 << 20)
    };
    // QEMU gives some of its heap back once, soon after it starts.
    assert!(grows(4096..8192) || host.tier.is_qemu && grows(8192..12_288));
    sandbox.post("/exec", json!({ "command": "true" })).refused(501, "not_supported", "bare kernel");
}
