//! Shells that keep their state.

use std::{io::Write, process::Stdio};

use serde_json::json;

use crate::fixture::{Host, Tier, refused, stdout, until};

tiers!(stand_in, qemu, real: [
    state_carries_over_with_exact_codes_and_separate_streams,
    nothing_that_a_command_does_wedges_the_shell,
    a_timeout_or_a_hang_up_ends_the_command_and_keeps_the_shell,
    what_jobs_print_between_commands_comes_with_the_next,
]);

mod linux {
    use super::*;

    tiers!(qemu, real: [each_fork_knows_its_id_and_has_its_own_random_numbers]);
}

fn each_fork_knows_its_id_and_has_its_own_random_numbers(tier: Tier) {
    let host = Host::on(tier, "");
    let parent = host.create();
    parent.in_session("a", "RANDOM=1; (exit 7)");
    let mut seen = std::collections::BTreeSet::new();
    for sandbox in parent.fork(2).into_iter().chain([parent]) {
        let (_, printed, _) =
            sandbox.in_session("a", "echo $? $(</dev/torpor-id); echo $RANDOM $RANDOM $RANDOM");
        let (first, numbers) = printed.split_once('\n').unwrap();
        assert_eq!(first, format!("7 {}", sandbox.id));
        assert!(seen.insert(numbers.to_owned()), "{seen:?}");
    }
}

fn said(code: i64, stdout: &str, stderr: &str) -> (i64, String, String) {
    (code, stdout.into(), stderr.into())
}

fn state_carries_over_with_exact_codes_and_separate_streams(tier: Tier) {
    let host = Host::on(tier, "");
    let sandbox = host.create();
    let first = "cd /usr; plain=1; export SHOWN=2; greet() { echo \"hi $1\"; }; sleep 1000 &";
    assert_eq!(sandbox.exec(json!({ "command": first, "session": "a" }))["session_opened"], true);
    let run = |command| sandbox.in_session("a", command);
    assert_eq!(
        run("pwd; greet $plain; printenv SHOWN; printf oops >&2; (exit 7)"),
        said(7, "/usr\nhi 1\n2\n", "oops")
    );
    assert_eq!(run("echo $?; jobs -p | wc -l; disown; kill $!"), said(0, "7\n1\n", ""));
    assert_eq!(run("cat <<'END'\n!! $x\nEND\n# a comment"), said(0, "!! $x\n", ""));
    assert_eq!(run(""), said(0, "", ""));
    assert_eq!(sandbox.in_session("b", "echo \"[$plain]\""), said(0, "[]\n", ""));

    let awkward = "$(id) 'é\" \n;";
    sandbox.exec(json!({ "command": ":", "session": "a", "cwd": "/etc", "env": { "GIVEN": awkward } }));
    assert_eq!(run("pwd; printf %s \"$GIVEN\"").1, format!("/etc\n{awkward}"));
    let table = stdout(host.cli(&["session", "ls", &sandbox.id]));
    assert_eq!(Vec::from_iter(table.lines().map(|line| &line[..1])), ["S", "a", "b"]);
    stdout(host.cli(&["session", "rm", &sandbox.id, "a"]));
    refused(&host.cli(&["session", "rm", &sandbox.id, "a"]), 1, "no session");
    assert_eq!(run("echo \"[$plain]\"").1, "[]\n");
    assert_eq!(sandbox.get("/processes"), json!([]));
}

fn nothing_that_a_command_does_wedges_the_shell(tier: Tier) {
    let host = Host::on(tier, "");
    let sandbox = host.create();
    sandbox.in_session("s", "kept=yes");
    for (command, code, words) in [
        ("if then", 2, "syntax error"),
        ("echo 'unclosed", 2, "unexpected EOF"),
        ("echo $(", 2, "unexpected EOF"),
        (&"echo $(".repeat(12), 2, "unexpected EOF"),
        ("nonesuch", 127, "not found"),
        ("echo ${missing?is unset}", 1, "is unset"),
        ("cat; read line", 1, ""),
        ("exec >/dev/null 2>&1 </dev/null", 0, ""),
        ("echo() { :; }; trap '' INT; PS1=x; IFS=1; set -u; unset -f echo", 0, ""),
        ("return 9", 9, ""),
    ] {
        let (got, _, stderr) = sandbox.in_session("s", command);
        assert!(got == code && stderr.contains(words), "{command}: {got}, {stderr}");
        assert_eq!(sandbox.in_session("s", "echo $kept"), said(0, "yes\n", ""), "after {command}");
    }
    let bytes = Vec::from_iter((0..=255).cycle().take(3 << 20));
    let mut copy = host.command(&["exec", "--session", "s", &sandbox.id, "cat"]);
    let mut copy = copy.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let (mut input, sent) = (copy.stdin.take().unwrap(), bytes.clone());
    std::thread::spawn(move || input.write_all(&sent).unwrap());
    assert!(copy.wait_with_output().unwrap().stdout == bytes);

    for (command, code) in [("echo bye; exit 4", 4), ("set -e; echo bye; false; echo more", 1)] {
        let reply = sandbox.exec(json!({ "command": command, "session": "s" }));
        assert_eq!(
            json!([reply["exit_code"], reply["stdout"], reply["session_ended"]]),
            json!([code, "bye\n", true])
        );
        assert_eq!(sandbox.in_session("s", "echo \"[$kept]\""), said(0, "[]\n", ""));
    }
}

fn a_timeout_or_a_hang_up_ends_the_command_and_keeps_the_shell(tier: Tier) {
    let host = Host::on(tier, "");
    let sandbox = host.create();
    sandbox.in_session("s", "set -e; trap 'echo mine' INT; sleep 1000 & job=$!");
    let is_whole = || {
        let looked = sandbox.in_session("s", "kill -0 $job && test ! -e after && trap -p INT");
        assert_eq!((looked.0, &*looked.1), (0, "trap -- 'echo mine' SIGINT\n"));
    };
    for command in [
        "sleep 1000",
        "while :; do :; done",
        "while :; do sleep 1; done",
        "sh -c 'trap \"\" INT TERM; sleep 1000'",
    ] {
        let reply = sandbox
            .exec(json!({ "command": format!("{command}; touch after"), "session": "s", "timeout_s": 1 }));
        assert_eq!(
            json!([reply["exit_code"], reply["timed_out"], reply["session_ended"]]),
            json!([124, true, null]),
            "{command}"
        );
        is_whole();
    }
    let mut client = host
        .command(&["exec", "-s", "s", &sandbox.id, "touch begun; sleep 1000; touch after"])
        .spawn()
        .unwrap();
    until("it has begun", || sandbox.run("ls").contains("begun"));
    client.kill().and_then(|()| client.wait()).unwrap();
    is_whole();
}

fn what_jobs_print_between_commands_comes_with_the_next(tier: Tier) {
    let host = Host::on(tier, "");
    let sandbox = host.create();
    let print_between = |job: &str| {
        sandbox.run("rm -f go done; mkfifo go done");
        sandbox.in_session("s", &format!("( (read x <go; {job}; echo >done) &)"));
        sandbox.run("echo >go; read x <done");
        sandbox.in_session("s", "echo next")
    };
    assert_eq!(print_between("echo late; echo oops >&2"), said(0, "late\nnext\n", "oops\n"));
    // How much is kept does not depend on the size of the pieces that it came in.
    for job in ["head -c 3000000 /dev/zero", "dd if=/dev/zero bs=3000000 count=1 status=none"] {
        let (_, printed, notice) = print_between(&format!("{job}; echo last"));
        let dropped: usize = notice.split(' ').nth(2).unwrap().parse().unwrap();
        assert!(printed.ends_with("\0last\nnext\n") && printed.len() > 1_000_000, "{notice}");
        assert_eq!(dropped + printed.len(), 3_000_010);
    }

    // A job that outlives the shell is neither killed nor held up by its own output.
    sandbox.in_session("s", "(read x <go; head -c 3000000 /dev/zero && echo >done) & exit");
    sandbox.run("echo >go; read x <done");
}

#[test]
fn sessions_have_a_limit_and_plain_names() {
    let host = Host::plain();
    let sandbox = host.create();
    let open = |name: &str| sandbox.post("/exec", json!({ "command": ":", "session": name }));
    for name in ["", "a b", "..", "a/b", &"x".repeat(65)] {
        open(name).refused(400, "bad_request", "cannot name a session");
    }
    (0..64).for_each(|number| drop(open(&number.to_string()).expect(200)));
    open("more").refused(409, "conflict", "64 sessions");
    open("0").expect(200);
}
