//! `torpor replay`.

mod recordings;

use std::{
    fs,
    process::{Child, Output, Stdio},
};

use nix::sys::signal::{SIGINT, SIGKILL, SIGTERM};
use serde_json::{Value, json};

use crate::fixture::{Host, Tier, refused, signal, stdout, until};

const SAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/trajectories");
/// Those of the bench's `step` event.
const STEP_FIELDS: &str = "event sandbox_index trajectory_id round_id step_index action_type action resume_start \
    resume_end exec_start exec_end pause_start pause_end resume_sec exec_sec pause_sec slice_total_sec exit_code \
    timed_out slice_failed slot_contention_wait_sec natural_delay_sec capacity_wait_sec \
    resume_rate_pacing_wait_sec resume_api_sec resume_ready_wait_sec resume_inflight_wait_sec \
    pause_rate_pacing_wait_sec pause_api_sec pause_inflight_wait_sec rate_pacing_wait_sec inflight_wait_sec \
    running_slot_held_sec interaction_total_sec stdout stderr retries_in_slice";

tiers!(stand_in, qemu, real, real_cube: [a_lifecycle_replay_of_the_samples_reports_every_step]);

fn write(host: &Host, name: &str, contents: impl AsRef<[u8]>) {
    fs::create_dir_all(host.path("in")).unwrap();
    fs::write(host.path("in").join(name), contents).unwrap();
}

fn record(host: &Host, name: &str, actions: &[&str]) {
    let steps: Vec<_> = actions.iter().map(|action| json!({ "action": action })).collect();
    write(host, &format!("{name}.json"), json!({ "trajectory": steps }).to_string());
}

fn start(host: &Host, options: &str) -> Child {
    let _ = fs::remove_dir_all(host.path("out"));
    let mut command = host.command(&["replay", "in", "--out", "out", "--allow-stand-in"]);
    command.args(options.split_whitespace()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

fn replay(host: &Host, options: &str) -> Output {
    start(host, options).wait_with_output().unwrap()
}

fn series(host: &Host) -> Vec<Value> {
    let text = fs::read_to_string(host.path("out/replay_lifecycle_series.jsonl")).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn events(host: &Host, event: &str) -> Vec<Value> {
    series(host).into_iter().filter(|line| line["event"] == event).collect()
}

fn column(host: &Host, event: &str, field: &str) -> Value {
    events(host, event).iter().map(|line| line[field].clone()).collect()
}

fn summary(host: &Host) -> Value {
    serde_json::from_slice(&fs::read(host.path("out/summary.json")).unwrap()).unwrap()
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

fn a_lifecycle_replay_of_the_samples_reports_every_step(tier: Tier) {
    let host = Host::on(tier, "");
    std::os::unix::fs::symlink(SAMPLES, host.path("in")).unwrap();
    let printed = stdout(replay(&host, "--fleet 4 --slots 2 --delay-scale 0.01 --json"));
    let (summary, steps) = (summary(&host), events(&host, "step"));
    assert_eq!(serde_json::from_str::<Value>(&printed).unwrap(), summary);
    assert!(host.sandboxes().is_empty());

    // Only the sample's test, before its fix, exits with an error. The rest need the earlier steps' files.
    let failing: Vec<_> = steps.iter().filter(|step| step["exit_code"] != 0).collect();
    assert!(
        failing.len() == 2 && failing.iter().all(|step| step["action"] == "sh calc/check.sh"),
        "{failing:?}"
    );
    let totals = ["trajectories", "steps", "nonzero_exits", "failures"].map(|key| number(&summary[key]));
    assert_eq!((totals, steps.len()), ([4.0, 24.0, 2.0, 0.0], 24));
    assert_eq!(summary["stand_in"], !host.tier.is_real);

    for step in &steps {
        assert!(STEP_FIELDS.split_whitespace().all(|field| !step[field].is_null()), "{step}");
        let order = ["resume_start", "resume_end", "exec_start", "exec_end", "pause_start", "pause_end"];
        assert!(order.map(|field| number(&step[field])).is_sorted(), "{step}");
        let at = number(&step["resume_start"]);
        let spans =
            |other: &&Value| (number(&other["resume_start"])..number(&other["pause_end"])).contains(&at);
        assert!(steps.iter().filter(spans).count() <= 2, "more were running than there are slots");
    }
    let mut pauses: Vec<_> = steps.iter().map(|step| number(&step["pause_sec"]) * 1e3).collect();
    pauses.sort_by(f64::total_cmp);
    for (name, rank) in [("p50", 12), ("p95", 23), ("p99", 24), ("max", 24)] {
        assert!((number(&summary["latency_ms"]["pause"][name]) - pauses[rank - 1]).abs() < 1e-6, "{name}");
    }

    assert_eq!(events(&host, "initial_pause").len(), 4);
    let mut sizes = events(&host, "snapshot_size");
    assert!(sizes.iter().all(|size| number(&size["disk_bytes"]) > 0.0 && number(&size["files"]) > 0.0));
    sizes.retain(|size| size["sandbox_index"] == 4);
    assert_eq!(
        sizes.iter().map(|size| number(&size["pause_seq"])).collect::<Vec<_>>(),
        [1., 2., 3., 4., 5., 6.]
    );

    let page = fs::read_to_string(host.path("out/report.html")).unwrap();
    let figures = page.split_once("application/json\">").unwrap().1.split_once("</script>").unwrap().0;
    let figures: Value = serde_json::from_str(figures).unwrap();
    assert_eq!(figures["milliseconds"]["resume"].as_array().unwrap().len(), 24);
    let last = figures["readings"].as_array().unwrap().last().unwrap();
    assert!(last["paused"] == 4 && last["running"] == 0 && number(&last["snapshot_bytes"]) > 0.0, "{last}");
    assert!(number(&last["host_used_bytes"]) > 0.0, "{last}");

    let total = |field| steps.iter().map(|step| number(&step[field])).sum::<f64>();
    let (awake, capacity) = (total("slice_total_sec"), &summary["capacity"]);
    let share = number(&capacity["awake_share"]);
    assert!((share - awake / (awake + total("natural_delay_sec"))).abs() < 0.01, "{capacity}");
    let charged = number(&capacity["charged_bytes"]);
    assert!(
        f64::from(64 << 20) - 1.0 <= charged && charged <= number(&capacity["guest_bytes"]),
        "{capacity}"
    );
    let fit = number(&capacity["never_pausing"]["by_memory"]);
    assert!((fit + 0.5 - number(&capacity["memory_budget_bytes"]) / charged).abs() <= 0.501, "{capacity}");
    assert!((number(&capacity["pausing"]["by_memory"]) - fit / share).abs() <= 1.0, "{capacity}");
    assert!(!page.contains("src=") && !page.contains("href="), "the page loads something");
}

#[test]
fn a_fleet_that_fills_the_budget_measures_how_many_it_holds() {
    let host = Host::configured("admission.memory_budget = '128M'");
    record(&host, "busy", &["sleep 0.2"; 4]);
    let held = |fleet| {
        let summary = stdout(host.cli(&[
            "--json",
            "replay",
            "in",
            "--allow-stand-in",
            "--fleet",
            fleet,
            "--out",
            fleet,
        ]));
        serde_json::from_str::<Value>(&summary).unwrap()["capacity"]["agents_held"].as_f64()
    };
    // These agents never think, so the budget holds no more of them than can run at once.
    assert_eq!((held("2"), held("8").map(f64::round)), (None, Some(2.0)));
}

#[test]
fn each_mode_has_its_own_order_of_events() {
    let host = Host::plain();
    record(&host, "count", &["echo >>tally; wc -l <tally"]);
    for (mode, first, each, tallies) in [
        ("exec_only", "", "step", ["1\n", "2\n"]),
        ("lifecycle", "initial_pause", "slot_acquire step slot_release snapshot_size", ["1\n", "2\n"]),
        ("exec_ephemeral", "", "trajectory_create step trajectory_kill", ["1\n", "1\n"]),
        (
            "trajectory",
            "",
            "slot_acquire trajectory_create step snapshot_size trajectory_kill slot_release",
            ["1\n", "1\n"],
        ),
    ] {
        assert!(stdout(replay(&host, &format!("--mode {mode} --rounds 2"))).contains("stand-in"));
        let seen: Vec<_> = series(&host).iter().map(|line| line["event"].clone()).collect();
        assert_eq!(seen, format!("{first} {each} {each}").split_whitespace().collect::<Vec<_>>(), "{mode}");
        assert_eq!(column(&host, "step", "stdout"), json!(tallies), "{mode}");
        assert_eq!(column(&host, "step", "round_id"), json!([0, 1]));
        assert_eq!(number(&events(&host, "step")[1]["pause_sec"]) > 0.0, each.contains("snapshot_size"));
        assert!(host.sandboxes().is_empty());
    }
}

#[test]
fn a_small_fleet_still_replays_every_trajectory() {
    let host = Host::plain();
    ["a", "b", "c"].into_iter().for_each(|name| record(&host, name, &["true"]));
    stdout(replay(&host, "--fleet 2 --slots 1 --mode trajectory"));
    assert_eq!(column(&host, "step", "trajectory_id"), json!(["a", "b", "c"]));
    assert_eq!(column(&host, "step", "sandbox_index"), json!([1, 2, 1]));
}

#[test]
fn a_run_that_should_not_start_is_refused() {
    let host = Host::plain();
    record(&host, "a", &["true"]);
    refused(&host.cli(&["replay", "in", "--out", "out"]), 1, "--allow-stand-in");
    refused(&replay(&host, "--template missing"), 1, "missing");
    for options in ["--fleet 0", "--slots 0", "--delay-scale -1", "--delay-scale nan", "--timeout soon"] {
        refused(&replay(&host, options), 2, "invalid value");
    }
    assert!(!host.path("out").exists());

    stdout(replay(&host, ""));
    let before = series(&host);
    refused(&host.cli(&["replay", "in", "--out", "out", "--allow-stand-in"]), 1, "exists already");
    assert_eq!(series(&host), before);
}

#[test]
fn timeouts_and_long_output_are_results() {
    let host = Host::plain();
    record(&host, "a", &["sleep 600"]);
    stdout(replay(&host, "--timeout 100ms"));
    assert_eq!((column(&host, "step", "exit_code"), &summary(&host)["timeouts"]), (json!([124]), &json!(1)));

    let chatty = format!("printf 'é%.0s' $(seq 5000); printf end #{}", "ü".repeat(600));
    record(&host, "a", &[&chatty, "find_file x"]);
    refused(&replay(&host, ""), 0, "lacks something that \"find_file\" needs");
    let step = &events(&host, "step")[0];
    assert_eq!(step["stdout"], "é".repeat(4093) + "end");
    assert_eq!(step["action"], chatty.chars().take(512).collect::<String>());
}

#[test]
fn a_failed_request_ends_its_trajectory_and_fails_the_run() {
    let host = Host::plain();
    record(&host, "a", &["true", "true"]);
    refused(&replay(&host, "--mode trajectory --rounds 2 --workdir missing"), 1, "is not a directory");
    assert_eq!(column(&host, "step", "slice_failed"), json!([true, true]));
    assert_eq!(column(&host, "step", "exec_end"), json!([0.0, 0.0]));
    assert_eq!(column(&host, "trajectory_failed", "round_id"), json!([0, 1]));
    assert!(summary(&host)["failures"] == 2 && host.sandboxes().is_empty());
}

#[test]
fn a_signal_removes_only_the_runs_own_sandboxes_and_keeps_its_results() {
    let host = Host::plain();
    let bystander = host.create();
    record(&host, "a", &["true", "sleep 600"]);
    for (how, status, mode) in [(SIGINT, 130, "lifecycle"), (SIGTERM, 143, "exec_ephemeral")] {
        let child = start(&host, &format!("--fleet 3 --mode {mode}"));
        let written =
            || fs::read_to_string(host.path("out/replay_lifecycle_series.jsonl")).unwrap_or_default();
        until("each has run a step", || written().matches("\"event\":\"step\"").count() == 3);
        signal(child.id().cast_signed(), how);
        refused(&child.wait_with_output().unwrap(), status, "report.html");
        assert_eq!(host.sandboxes().iter().map(|left| &left.id).collect::<Vec<_>>(), [&bystander.id]);
        assert!(summary(&host)["complete"] == false && summary(&host)["steps"] == 3);
    }
}

#[test]
fn losing_the_daemon_says_how_to_remove_what_is_left() {
    let host = Host::plain();
    record(&host, "a", &[&format!("touch {:?}; sleep 600", host.path("started"))]);
    let child = start(&host, "--mode exec_only");
    until("the command runs", || host.path("started").exists());
    host.stop(SIGKILL);
    let output = child.wait_with_output().unwrap();
    refused(&output, 1, "lost the daemon");
    host.start();
    let advice = String::from_utf8(output.stderr).unwrap();
    let remedy = advice.split_once("with `torpor ").unwrap().1.split_once('`').unwrap().0;
    stdout(host.cli(&remedy.split(' ').collect::<Vec<_>>()));
    assert!(host.sandboxes().is_empty());
}
