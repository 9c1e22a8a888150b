//! What is read from trajectory files and manifests, and what their steps are given.

use super::*;

tiers!(stand_in, qemu, real: [recorded_steps_have_their_editor]);

#[test]
fn files_as_people_save_them_read_as_clean_ones_do() {
    let host = Host::plain();
    let steps = r#"[{"action": "echo é", "delay_time": 0.02}, {"action": "bash -c 'echo b'"},
        {"action": " submit now"}, {"action": "echo never"}]"#;
    write(&host, "clean.json", format!(r#"{{"instance_id": "same", "trajectory": {steps}}}"#));
    let untidy = steps.replace("0.02", "\"0.02\", \"thought\": [1]").replace('\n', "\r\n\r\n");
    write(&host, "same.traj", format!("\u{feff}\r\n{{\"info\": {{}},\r\n\"trajectory\": {untidy}}}\r\n\r\n"));
    write(&host, "._same.traj", [0, 5, 22, 7]);
    write(&host, "notes.txt", "not a trajectory");
    stdout(replay(&host, "--fleet 1 --mode exec_only --delay-scale 0.5"));
    assert_eq!(column(&host, "step", "stdout"), json!(["é\n", "b\n", "é\n", "b\n"]));
    assert_eq!(column(&host, "step", "trajectory_id"), json!(["same", "same", "same", "same"]));
    assert_eq!(column(&host, "step", "action_type"), json!(["shell", "bash", "shell", "bash"]));
    assert_eq!(column(&host, "step", "natural_delay_sec"), json!([0.01, 0.0, 0.01, 0.0]));
}

#[test]
fn every_broken_file_is_named_before_anything_is_created() {
    let host = Host::plain();
    record(&host, "good", &["true"]);
    record(&host, "long", &[&"x".repeat(2 << 20)]);
    write(&host, "cut.json", "{\"trajectory\": [\n{\"action\": ");
    write(&host, "late.json", r#"{"trajectory": [{"action": "ls"}, {"action": "ls", "delay_time": 1e9}]}"#);
    write(&host, "comma.json", r#"{"trajectory": [{"action": "ls", "delay_time": "1,5"}]}"#);
    write(&host, "list.json", r#"{"trajectory": [{"action": ["ls"]}]}"#);
    write(&host, "other.json", r#"{"trajectory": "ls"}"#);
    write(&host, "wide.json", b"\xff\xfe{\0}\0");
    fs::File::create(host.path("in/huge.json")).unwrap().set_len(1 << 30).unwrap();
    host.steps();
    let output = replay(&host, "");
    for words in [
        "long.json: trajectory[0]: command is longer than the limit",
        "cut.json: EOF while parsing a value at line 2",
        "late.json: trajectory[1]: delay_time must be from 0",
        "comma.json: trajectory[0]: delay_time must be a number of seconds, not \"1,5\"",
        "list.json: trajectory[0]: action must be text",
        "other.json: `trajectory` must be a list",
        "wide.json: save it as UTF-8",
        "huge.json: it is larger than the limit",
    ] {
        refused(&output, 1, words);
    }
    assert!(host.steps().is_empty() && !host.path("out").exists());
}

#[test]
fn whatever_the_benchs_loader_takes_is_taken() {
    let host = Host::plain();
    write(&host, "empty.json", "{}");
    write(&host, "null.json", r#"{"trajectory": null}"#);
    let deep = "[".repeat(200) + &"]".repeat(200);
    let steps = format!(
        r#"{{"action": "no", "action": "echo \udc80", "delay_time": -1, "cost": NaN, "observation": {deep}}},
        {{"command": "ls", "delay_time": ""}}, {{"action": "done"}}, 7"#
    );
    write(&host, "odd.json", format!(r#"{{"instance_id": 12, "trajectory": [{steps}]}}"#));
    let output = replay(&host, "");
    for words in ["empty.json, which has no", "null.json, which has no", "odd.json has no `action` in 1 of"] {
        refused(&output, 0, words);
    }
    assert_eq!(column(&host, "step", "stdout"), json!(["\u{fffd}\n", ""]));
    assert_eq!(column(&host, "step", "trajectory_id"), json!(["12", "12"]));
}

#[test]
fn a_manifest_gives_each_trajectory_its_template() {
    let host = Host::plain();
    for name in ["x", "y"] {
        let origin = host.create();
        origin.run(&format!("printf {name} >origin"));
        origin.post("/snapshots", json!({ "name": name })).expect(201);
        origin.kill();
    }
    fs::create_dir_all(host.path("in/deep")).unwrap();
    ["a", "b", "c", "deep/d", "unnamed"].into_iter().for_each(|name| record(&host, name, &["cat origin"]));
    let map = |last| json!({ "a.json": "x", "b.json": "y", "c.json": "x", "deep/d.json": last, "gone.json": "z", "unnamed.json": null });
    write(&host, "map.json", format!("\u{feff}{}", map("x")));
    for options in ["", "--fleet 2", "--fleet 1 --mode exec_ephemeral"] {
        refused(&replay(&host, &format!("--manifest in/map.json {options}")), 0, "unnamed.json and 0 more");
        let ran = events(&host, "step")
            .into_iter()
            .map(|step| format!("{}{}", step["trajectory_id"], step["stdout"]));
        let mut ran = Vec::from_iter(ran.map(|pair| pair.replace('"', "")));
        ran.sort();
        assert_eq!(ran, ["ax", "by", "cx", "dx"], "{options}");
    }
    refused(&replay(&host, "--manifest in/map.json --fleet 1"), 1, "have 2 templates");
    write(&host, "map.json", map("unbuilt").to_string());
    refused(&replay(&host, "--manifest in/map.json"), 1, "unbuilt");
}

#[test]
fn a_recording_that_had_a_shell_gets_one() {
    let host = Host::plain();
    let state = json!({ "working_dir": "/usr" });
    let actions =
        ["echo \"$PWD $kept\"; cd bin; kept=yes", "echo \"$PWD $kept\"", "cat\n$(false)\nend_of_cat\n"];
    for (name, state) in [("new.traj", state.clone()), ("old.traj", state.to_string().into())] {
        let steps = actions.map(|action| json!({ "action": action, "state": state }));
        write(&host, name, json!({ "trajectory": steps }).to_string());
    }
    stdout(replay(&host, "--fleet 1 --mode exec_only --think 10ms"));
    let each = ["/usr \n", "/usr/bin yes\n", "$(false)\n"];
    assert_eq!(column(&host, "step", "stdout"), json!([each, each].concat()));
    assert_eq!(events(&host, "step")[0]["natural_delay_sec"], 0.01);
    stdout(replay(&host, "--fleet 1 --sessions never --workdir /usr"));
    assert_eq!(events(&host, "step")[1]["stdout"], "/usr \n");
}

#[test]
fn a_recorded_shell_asks_nothing_of_the_template() {
    let host = Host::plain();
    let steps =
        ["kept=yes", "echo $kept"].map(|it| json!({ "action": it, "state": { "working_dir": "/gone" } }));
    write(&host, "a.traj", json!({ "trajectory": steps }).to_string());
    let ran = |note: &str, last: &str| {
        let output = replay(&host, "--fleet 1 --mode exec_only");
        assert!(String::from_utf8_lossy(&output.stderr).contains(note), "{output:?}");
        stdout(output);
        assert_eq!(column(&host, "step", "stdout"), json!(["", last]));
    };
    ran("lacks the recorded directory \"/gone\"", "yes\n");

    let path = host.template_dir("default").join("record.json");
    let mut record: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    record["traits"]["abilities"] = json!(["exec", "files", "forward"]);
    record["checksum"].take();
    fs::write(path, record.to_string()).unwrap();
    host.crash_and_restart();
    ran("too old for sessions", "\n");
    refused(&replay(&host, "--sessions always"), 1, "too old for sessions; rebuild");
}

fn recorded_steps_have_their_editor(tier: Tier) {
    let host = Host::on(tier, "");
    let steps = [
        ("create f --file_text '-é\ntwo\ntwo'", 0, "Created f\n"),
        ("create f --file_text again", 1, ""),
        ("str_replace f --old_str two --new_str 2", 1, ""),
        ("str_replace f --old_str 'é\ntwo' --new_str \"it's\"", 0, "Edited f:\n     1\t-it's\n     2\ttwo\n"),
        ("insert f --insert_line 0 --new_str top >/dev/null; cat f", 0, "top\n-it's\ntwo"),
        ("undo_edit f >/dev/null; str_replace_editor view f --view_range 2 -1", 0, "     2\ttwo\n"),
    ];
    let actions = steps.map(|(words, ..)| format!("str_replace_editor {words}"));
    record(&host, "a", &actions.each_ref().map(String::as_str));
    stdout(replay(&host, "--mode exec_only"));
    let results = events(&host, "step").into_iter().map(|step| json!([step["exit_code"], step["stdout"]]));
    assert_eq!(Value::from_iter(results), json!(steps.map(|(_, status, said)| json!([status, said]))));
}
