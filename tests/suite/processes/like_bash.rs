//! Generated commands go to a session and to an interactive bash on a terminal, and must do the same in both.
//!
//! What must differ is listed in docs/processes.md, and is left out here.

use nix::{
    sys::signal::{SIGKILL, kill},
    unistd::Pid,
};
use serde_json::{Value, json};

use super::text;
use crate::fixture::{Host, Sandbox, Tier, stdout, until};

tiers!(stand_in, qemu, real: [a_session_does_what_an_interactive_bash_does]);

/// A job that waits to be asked whether it is alive. It holds a lock for as long as it is.
const JOB: &str = "exec 9>$1.lock 8<>$1.gate; flock 9; echo >$1.ready; read x <&8; touch $1.alive";
const WHO_IS_ALIVE: &str =
    "for lock in *.lock; do echo 1<>${lock%.*}.gate; flock $lock true; done; echo *.alive";
/// Commands that print this are interrupted then.
const BEGUN: &str = "begun";

/// The commands of each scene stay in order, and scenes are shuffled into each other.
const SCENES: &[&[&str]] = &[
    &["K=kept", "echo $K $?"],
    &["set -e", "[ -f nope ] && echo found", "echo $?", "! true", "set +e"],
    &["set -euo pipefail", "false || true", "if false; then :; fi", "set +eu"],
    &["set -o pipefail", "false | true", "echo $?"],
    &["set -u", "echo $nonesuch; echo after", "echo $?"],
    &["set -C", "echo a >clobbered", "echo b >clobbered", "cat clobbered"],
    &["set -a; exported=1", "printenv exported"],
    &["shopt -s extglob nullglob", "echo @(nothing|here) end"],
    &["set -- a 'b c'", "echo $# $2", "shift", "echo $1"],
    &["IFS=:", "list=a:b; printf '%s\\n' $list", "unset IFS"],
    &["umask 077; ulimit -n 100", "umask; ulimit -n"],
    &["declare -A table=([a]=1); declare -i sum=2+3", "echo ${table[a]} $sum"],
    &["readonly fixed=1", "fixed=2; echo after", "echo $fixed"],
    &["greet() { echo hi $1; return 3; }", "greet you", "greet me && echo more", "unset -f greet"],
    &["alias hello='echo hello'", "hello there"],
    &["mkdir below && cd below", "echo ${PWD##*/}", "cd - >/dev/null"],
    &["exec 7>$top/seven", "echo through >&7", "exec 7>&-; cat $top/seven"],
    &["false", "echo $?"],
    &["(exit 7)", "echo $?; (exit 300)"],
    &["nonesuch", "echo $?"],
    &["exec nonesuch", "echo $?"],
    &["if then", "echo $?"],
    &["echo $((1 / 0)); echo after", "echo ${missing?is unset}; echo after"],
    &["echo out; echo err-one >&2", "cat <<END\n$K\nEND", "for word in a b\ndo echo $word\ndone"],
    &["yes | head -1", "sh -c 'kill -TERM $$'"],
    &["trap 'echo err-trapped >&2' ERR", "false", "false && true", "trap - ERR"],
    &["trap 'echo signalled' USR1", "kill -USR1 $$; echo after", "trap -p USR1"],
    &["trap 'touch $top/trap.alive' EXIT", "trap -p EXIT"],
    &["kill -TERM $$; kill -QUIT $$", "echo $?"],
    &["(read x <$top/late; echo late; echo err-late >&2; exit 5) & late=$!", "echo >$top/late; wait $late"],
    &[
        "sleep 1000 & sleeper=$!",
        "test $(jobs -p | grep -cx $sleeper) = 1",
        "kill -KILL $sleeper; wait $sleeper",
    ],
    &["sleep 1001 | sleep 1002 & pipeline=$!", "kill -KILL '%?1001'; wait $pipeline"],
    &["bash -c 'kill -STOP $$; echo woke'", "fg %bash >/dev/null"],
    &["sh -c 'echo begun; exec sleep 1000'; echo after", "echo $?"],
    &["while :; do sh -c 'echo begun; exec sleep 1000'; done", "echo $?"],
    &["sh $top/../job $top/plain & read x <$top/plain.ready"],
    &["nohup sh $top/../job $top/nohup >/dev/null 2>&1 </dev/null & read x <$top/nohup.ready"],
    &["sh $top/../job $top/disowned & disown; read x <$top/disowned.ready"],
    &["(sh $top/../job $top/orphan &); read x <$top/orphan.ready"],
];
const ENDINGS: &[&str] =
    &["echo still here", "echo still here", "exit 4", "false; exit", "exec sh -c 'exit 6'"];

fn sequence(random: &mut fastrand::Rng) -> Vec<&'static str> {
    let mut scenes = Vec::from_iter(random.choose_multiple(SCENES, 5).into_iter().map(|scene| scene.iter()));
    // To bash an interrupted command has failed. To a session it has not, so that a timeout keeps the shell.
    let heeds_failure = |command: &&str| command.contains("set -e") || command.contains("ERR");
    if scenes.iter().any(|scene| scene.clone().any(heeds_failure)) {
        scenes.retain(|scene| !scene.clone().any(|command| command.contains(BEGUN)));
    }
    let mut commands = vec!["top=$PWD; mkfifo {plain,nohup,disowned,orphan}.{gate,ready} late"];
    while !scenes.is_empty() {
        let at = random.usize(..scenes.len());
        match scenes[at].next() {
            Some(command) => commands.push(command),
            None => drop(scenes.remove(at)),
        }
    }
    commands.extend(random.choice(ENDINGS));
    commands
}

/// The shell's own messages name the command's file in a session, so only the commands' words are compared.
fn outcome(status: &Value, stdout: &str, stderr: &str, has_ended: bool) -> Value {
    json!([status, stdout, Vec::from_iter(stderr.lines().filter(|line| line.starts_with("err-"))), has_ended])
}

fn in_bash(sandbox: &Sandbox, dir: &str, commands: &[&str]) -> Vec<Value> {
    let steps = json!(Vec::from_iter(commands.iter().map(|command| (command, command.contains(BEGUN)))));
    let env = json!({ "SCRIPT": include_str!("interactive_bash.py"), "STEPS": steps.to_string() });
    let command = r#"python3 -Sc "$SCRIPT" "$STEPS""#;
    let reply = sandbox.exec(json!({ "command": command, "cwd": dir, "env": env, "timeout_s": 60 }));
    let results: Vec<(Value, String, String, bool)> = serde_json::from_str(reply["stdout"].as_str().unwrap())
        .unwrap_or_else(|_| panic!("{commands:#?} {reply}"));
    results
        .iter()
        .map(|(status, stdout, stderr, has_ended)| outcome(status, stdout, stderr, *has_ended))
        .collect()
}

fn in_session(sandbox: &Sandbox, dir: &str, commands: &[&str]) -> Vec<Value> {
    let mut results = Vec::new();
    let pid = sandbox.exec(json!({ "command": "echo $$", "session": "s", "cwd": dir }))["stdout"].take();
    for command in commands {
        let process = sandbox.start(json!({ "command": command, "session": "s", "timeout_s": 60 }));
        if command.contains(BEGUN) {
            process.shows(BEGUN);
            stdout(sandbox.host.cli(&["process", "signal", &sandbox.id, &process.id, "INT"]));
        }
        let (exit, lines) = (process.wait(), process.lines(""));
        let has_ended = exit["session_ended"] == true;
        results.push(outcome(
            &exit["exit_code"],
            &text(&lines, "stdout"),
            &text(&lines, "stderr"),
            has_ended,
        ));
        if has_ended {
            return results;
        }
    }
    stdout(sandbox.host.cli(&["session", "rm", &sandbox.id, "s"]));
    let is_gone = format!("test -e /proc/{} || echo gone", pid.as_str().unwrap().trim());
    until("the shell has gone", || sandbox.run(&is_gone).contains("gone"));
    results
}

/// `TORPOR_MODEL_SEQUENCES` asks for more.
fn a_session_does_what_an_interactive_bash_does(tier: Tier) {
    let usual_count = if tier.is_real { 10 } else { 300 };
    let host = Host::on(tier, "");
    let sandbox = host.create();
    sandbox.exec(json!({ "command": r#"echo "$JOB" >job"#, "env": { "JOB": JOB } }));
    let count = std::env::var("TORPOR_MODEL_SEQUENCES").map(|count| count.parse().unwrap());
    let mut differences = Vec::new();
    for seed in 0..count.unwrap_or(usual_count) {
        let commands = sequence(&mut fastrand::Rng::with_seed(seed));
        let [expected, got] = [in_bash, in_session].map(|run| {
            sandbox.run("rm -rf scene; mkdir scene");
            let mut results = run(&sandbox, "scene", &commands);
            results.push(sandbox.run(&format!("cd scene; {WHO_IS_ALIVE}")).into());
            results
        });
        if let Some(at) = expected.iter().zip(&got).position(|(expected, got)| expected != got) {
            let commands = &commands[1..commands.len().min(at + 1)];
            differences
                .push(format!("{seed}: {commands:?}\n  bash    {}\n  session {}", expected[at], got[at]));
        }
    }
    // The reference's jobs are in its terminal's session, where the stand-in does not look for what to end.
    for pid in host.processes().into_iter().filter(|pid| *pid != sandbox.pid()) {
        let _ = kill(Pid::from_raw(pid), SIGKILL);
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}
