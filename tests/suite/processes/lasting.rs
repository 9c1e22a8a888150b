//! Through pauses, restarts and forks. The stand-in keeps no process at a pause.

use std::{
    io::{BufRead, BufReader, Read},
    process::Stdio,
};

use serde_json::json;

use crate::fixture::{Host, Tier, until};

tiers!(qemu, real: [
    a_session_a_server_and_a_prompt_live_on_in_parent_and_child,
    attached_clients_lose_and_repeat_nothing,
]);

fn a_session_a_server_and_a_prompt_live_on_in_parent_and_child(tier: Tier) {
    let host = Host::on(tier, "");
    let parent = host.create();
    let setup = "mkdir site && cd site && echo served >page && python3 -m venv --without-pip env && . env/bin/activate
                 python -m http.server -b 127.0.0.1 8000 >/dev/null 2>&1 &";
    assert_eq!(parent.in_session("work", setup).0, 0);
    let fetch =
        "(exec 3<>/dev/tcp/127.0.0.1/8000 && printf 'GET /page HTTP/1.0\\r\\n\\r\\n' >&3 && tail -n1 <&3)";
    until("the server answers", || parent.in_session("work", fetch).1 == "served\n");
    let prompt = parent.start(json!({ "command": "python -qiu", "session": "work", "stdin": true }));
    let terminal = parent.start(json!({ "command": "python3", "terminal": { "rows": 24, "cols": 80 } }));
    for process in [&prompt, &terminal] {
        process.type_in("import sys; x = 41; print('set', x)\n");
        process.shows("set 41");
    }

    parent.pause();
    host.crash_and_restart();
    let child = parent.fork(1).remove(0);
    for (sandbox, more) in [(&child, 1), (&parent, 2)] {
        for process in [&terminal, &prompt].map(|process| sandbox.process(&process.id)) {
            process.type_in(&format!("x += {more}; print('now', x)\n"));
            assert_eq!(process.shows(&format!("now {}", 41 + more)).matches("now 4").count(), 1);
        }
        let prompt = sandbox.process(&prompt.id);
        prompt.send("POST", "/input?close=true", "print(sys.prefix)\n").expect(204);
        assert_eq!(prompt.wait()["exit_code"], 0);
        prompt.shows("/root/site/env");
        assert_eq!(
            sandbox.in_session("work", &format!("type -p python; {fetch}")).1,
            "/root/site/env/bin/python\nserved\n"
        );
    }
}

fn attached_clients_lose_and_repeat_nothing(tier: Tier) {
    let host = Host::on(tier, "");
    let sandbox = host.create();
    let count = "n=0; until [ -e stop ]; do seq $((n + 1)) $((n += 2000)); done; echo end";
    let detached =
        sandbox.start(json!({ "command": format!("until [ -e go ]; do echo 0; sleep 1; done; {count}") }));
    let clients =
        [&["process", "attach", &sandbox.id, &detached.id][..], &["exec", "-s", "s", &sandbox.id, count]];
    let readers = clients.map(|arguments| {
        let mut client = host.command(arguments).stdout(Stdio::piped()).spawn().unwrap();
        let mut output = BufReader::new(client.stdout.take().unwrap());
        assert!(!output.fill_buf().unwrap().is_empty());
        std::thread::spawn(move || {
            let mut text = String::new();
            output.read_to_string(&mut text).unwrap();
            (client.wait().unwrap(), text)
        })
    });
    sandbox.run("touch go");
    for _ in 0..3 {
        sandbox.pause();
        assert_eq!(sandbox.state(), "paused");
        sandbox.run("true");
    }
    // Its copies of the two have no reader, and do not wait for one.
    let child = sandbox.fork(1).remove(0);
    child.run("touch stop");
    assert_eq!(child.process(&detached.id).wait()["exit_code"], 0);
    assert_eq!(child.in_session("s", "test $n -gt 0").0, 0);
    sandbox.run("touch stop");
    for (status, text) in readers.map(|reader| reader.join().unwrap()) {
        let numbers = text.strip_suffix("end\n").unwrap().lines().skip_while(|line| *line == "0");
        assert!(status.success() && numbers.zip(1..).all(|(line, number)| line.parse() == Ok(number)));
    }
}
