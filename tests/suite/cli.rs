//! The command line.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    os::unix::fs::{PermissionsExt, symlink},
    process::{Command, Stdio},
};

use serde_json::{Value, json};

use crate::fixture::{Host, names, refused, stdout, torpor, until};

fn parsed(host: &Host, arguments: &[&str]) -> Value {
    serde_json::from_str(&stdout(host.cli(arguments))).unwrap()
}

#[test]
fn sandboxes_are_chosen_by_prefix_label_or_all() {
    let host = Host::plain();
    let create = |label| stdout(host.cli(&["create", "-l", label])).trim().to_owned();
    let [a, b, c] = ["team=a", "team=b", "note=\x1b[2Jline\nbreak"].map(create);
    let table = stdout(host.cli(&["ls"]));
    assert!(table.lines().count() == 4 && !table.contains('\x1b') && table.contains("stand-in"), "{table}");

    assert_eq!(stdout(host.cli(&["pause", &a[..10], &format!("{b}\r")])), "");
    assert_eq!(stdout(host.cli(&["ls", "-q", "--state", "paused"])), format!("{a}\n{b}\n"));
    assert_eq!(parsed(&host, &["inspect", &a[..10]])["metadata"], json!({ "team": "a" }));
    assert_eq!(parsed(&host, &["sizes", &a, "--json"])["pause_seq"], 1);
    assert_eq!(parsed(&host, &["sizes", "--json"])[&c], Value::Null);
    assert!(stdout(host.cli(&["metrics"])).contains(&c));

    refused(&host.cli(&["kill", &a, "zz"]), 1, "no sandbox \"zz\"");
    refused(&host.cli(&["kill", ""]), 1, "empty");
    refused(&host.cli(&["kill"]), 2, "required");
    refused(&host.cli(&["resume", "0123456789abcdef", &a]), 1, "no sandbox");
    assert_eq!(parsed(&host, &["inspect", &a])["state"], "running");
    stdout(host.cli(&["kill", "-l", "team=b"]));
    assert_eq!(stdout(host.cli(&["ls", "-q"])), format!("{a}\n{c}\n"));
    stdout(host.cli(&["kill", "--all"]));
    assert_eq!(parsed(&host, &["ls", "--json"]), json!([]));
}

#[test]
fn exec_streams_both_ways_and_passes_the_exit_code() {
    let host = Host::plain();
    let id = host.create().id;
    let mut command = host.command(&["exec", &id, "while read -r line; do echo \"got $line\"; done; exit 7"]);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let (mut input, mut output) =
        (child.stdin.take().unwrap(), BufReader::new(child.stdout.take().unwrap()).lines());
    for word in ["one", "two"] {
        writeln!(input, "{word}").unwrap();
        assert_eq!(output.next().unwrap().unwrap(), format!("got {word}"));
    }
    drop(input);
    assert_eq!(child.wait().unwrap().code(), Some(7));

    assert_eq!(
        stdout(host.cli(&["exec", &id, "--", "printf", "%s|", "a b", "$HOME", "-x"])),
        "a b|$HOME|-x|"
    );
    assert_eq!(stdout(host.cli(&["exec", &id, "echo", "-n", "hi"])), "hi");
    assert_eq!(host.cli(&["exec", &id, r"printf '\xff\0'"]).stdout, b"\xff\0");
    assert_eq!(host.cli(&["exec", "--timeout", "100ms", &id, "sleep 1000"]).status.code(), Some(124));
    refused(&host.cli(&["exec", "ffffffffffffffff", "true"]), 125, "no sandbox");
}

#[test]
fn exec_ends_while_its_input_is_still_open_or_unread() {
    let host = Host::plain();
    let id = host.create().id;
    let mut child = host.command(&["exec", &id, "exit 3"]).stdin(Stdio::piped()).spawn().unwrap();
    let _open = child.stdin.take();
    assert_eq!(child.wait().unwrap().code(), Some(3));
    for _ in 0..10 {
        let endless = fs::File::open("/dev/zero").unwrap();
        assert_eq!(
            stdout(host.command(&["exec", &id, "head -c 300000 | wc -c"]).stdin(endless).output().unwrap()),
            "300000\n"
        );
    }
}

#[test]
fn cp_copies_trees_both_ways() {
    let host = Host::plain();
    let sandbox = host.create();
    let inside = |path| format!("{}:{path}", sandbox.id);
    fs::create_dir_all(host.path("tree/empty")).unwrap();
    fs::write(host.path("tree/a b&?é.sh"), "echo ran").unwrap();
    fs::set_permissions(host.path("tree/a b&?é.sh"), PermissionsExt::from_mode(0o755)).unwrap();
    symlink("/etc/passwd", host.path("tree/link")).unwrap();

    stdout(host.cli(&["cp", "tree", &inside("")]));
    assert_eq!(sandbox.run("tree/a*.sh; readlink tree/link"), "ran\n/etc/passwd");
    stdout(host.cli(&["cp", &inside("tree"), "back"]));
    stdout(
        Command::new("diff")
            .args(["-r", "--no-dereference"])
            .args([host.path("tree"), host.path("back")])
            .output()
            .unwrap(),
    );
    assert_eq!(stdout(host.cli(&["cp", &inside("tree/a b&?é.sh"), "-"])), "echo ran");
    refused(&host.cli(&["cp", &inside("nonesuch"), "x"]), 1, "nonesuch");
    refused(&host.cli(&["cp", "tree", "back"]), 1, "ID:PATH");
}

#[test]
fn cp_never_writes_through_a_link_that_the_guest_made() {
    let host = Host::plain();
    let (sandbox, outside) = (host.create(), host.path("outside"));
    fs::create_dir(&outside).unwrap();
    let copy = || host.cli(&["cp", &format!("{}:tree", sandbox.id), "."]);
    sandbox.run(&format!("mkdir tree; ln -s {0} tree/dir; ln -s {0}/file tree/file", outside.display()));
    stdout(copy());
    sandbox.run("rm tree/*; mkdir tree/dir; touch tree/dir/planted tree/file");
    refused(&copy(), 1, "File exists");
    assert_eq!(names(&outside), [""; 0]);
}

#[test]
fn snapshots_forks_and_templates_have_commands() {
    let host = Host::plain();
    let sandbox = host.create();
    stdout(host.cli(&["snapshot", &sandbox.id, "--name", "clean"]));
    sandbox.run("touch dirt");
    stdout(host.cli(&["rollback", &sandbox.id, "clean"]));
    assert_eq!(sandbox.run("ls"), "");
    assert_eq!(stdout(host.cli(&["fork", &sandbox.id, "--count", "3"])).lines().count(), 3);
    assert!(stdout(host.cli(&["template", "ls"])).contains(&sandbox.id));
    stdout(host.cli(&["template", "rm", "clean"]));
    refused(&host.cli(&["create", "clean"]), 1, "no template or snapshot \"clean\"");

    let built = host.cli(&["template", "build", "bare", "--kernel", "torpor.toml", "--boot-wait", "0"]);
    refused(&built, 0, "booting");
    refused(&host.cli(&["template", "build", "bare", "--kernel", "torpor.toml"]), 1, "already");
    refused(
        &host.cli(&["template", "build", "x", "--kernel", "torpor.toml", "--root", "log"]),
        1,
        "as a tar archive",
    );
    refused(
        &host.cli(&["template", "build", "x", "--kernel", "torpor.toml", "--memory", "512"]),
        1,
        "memory must be",
    );
}

#[test]
fn events_are_followed_live() {
    let host = Host::plain();
    let sandbox = host.create();
    let log = host.path("events");
    let mut follower =
        host.command(&["events", "--json"]).stdout(fs::File::create(&log).unwrap()).spawn().unwrap();
    until("the follower hears", || {
        sandbox.pause();
        sandbox.resume();
        log.metadata().unwrap().len() > 0
    });
    sandbox.pause();
    sandbox.kill();
    until("the kill is reported", || fs::read_to_string(&log).unwrap().contains("\"kill\""));
    follower.kill().and_then(|()| follower.wait()).unwrap();
    let lines = fs::read_to_string(&log).unwrap();
    let pause: Value = serde_json::from_str(lines.lines().rev().nth(1).unwrap()).unwrap();
    assert_eq!(
        (&pause["event"], &pause["id"], &pause["state"]),
        (&json!("pause"), &json!(sandbox.id), &json!("paused"))
    );
}

#[test]
fn doctor_demo_and_completions_need_no_daemon() {
    let [dir, tools] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let run = |arguments: &[&str]| {
        torpor()
            .args(arguments)
            .env("TMPDIR", dir.path())
            .env("TORPOR_SOCKET", dir.path().join("none"))
            // No VMM is to be found there.
            .env("PATH", tools.path())
            .current_dir(&dir)
            .output()
            .unwrap()
    };
    let doctor = |vmm| run(&["doctor", "--config", "/dev/null", "--state-dir", "state", "--vmm", vmm]);
    assert!(stdout(doctor("sim")).contains("only the pages that changed"));
    let failed = doctor("./nonesuch");
    assert!(
        failed.status.code() == Some(1)
            && String::from_utf8_lossy(&failed.stdout).contains("cannot find the VMM")
    );

    let demo = run(&["demo"]);
    ["not using cloud-hypervisor", "not using qemu", "no isolation"]
        .iter()
        .for_each(|words| refused(&demo, 0, words));
    assert!(stdout(demo).contains("MEMORY FREED"));
    refused(&run(&["demo", "--vmm", "./nonesuch"]), 1, "cannot find the VMM");
    assert!(stdout(run(&["completions", "bash"])).contains("rollback"));
    refused(&run(&["ls"]), 1, "start `torpor serve`");
    assert_eq!(names(dir.path()), [""; 0]);
}
