//! A sandbox sleeps whenever it waits, and never while it works. Nothing here touches a sandbox that it is waiting for.

use std::{
    io::{BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
    process::Stdio,
    thread::scope,
    time::Duration,
};

use nix::sys::{
    signal::{SIGKILL, SIGUSR1},
    socket::{setsockopt, sockopt},
};
use serde_json::{Value, json};

use crate::{
    fixture::{
        Host, Sandbox, Tier, signal, stdout, until,
        wan::{PRIVATE, on_own_network, shell},
    },
    timers::is_gone,
};

tiers!(stand_in, qemu, real: [no_ttl_fires_on_work_in_the_background, a_pinned_sandbox_stays_awake]);

mod linux {
    use super::*;

    tiers!(qemu, real: [
        every_kind_of_countdown_is_work,
        servers_and_shells_that_only_wait_sleep,
        a_command_that_only_waits_sleeps_until_its_input_or_its_timeout,
        evicted_work_goes_on_by_itself_and_a_users_pause_does_not,
        a_guest_that_never_rests_takes_turns_and_meets_its_deadline,
        data_wakes_a_guest_and_a_dead_connection_is_reset,
    ]);
}

impl Sandbox<'_> {
    #[track_caller]
    pub fn is(&self, state: &str, why: &str) {
        until(&format!("the sandbox is {state}, for {why}"), || {
            let view = self.get("");
            view["state"] == state && view["why"] == why
        });
    }

    #[track_caller]
    fn set(&self, timers: Value) {
        self.host.send("PUT", &self.route("/idle"), timers.to_string()).expect(200);
    }

    /// Runs a job that nobody waits for, which makes the file `done` as its last step.
    #[track_caller]
    fn start_job(&self, job: &str) {
        self.run(&format!(
            "rm -f done; cat >job <<'EOF'\n{job}\ntouch done\nEOF\nnohup bash job &>/dev/null &"
        ));
    }

    pub fn events(&self, event: &str, detail: &str) -> usize {
        self.host.log().matches(&format!("INFO {event} id={} detail=\"{detail}", self.id)).count()
    }
}

fn no_ttl_fires_on_work_in_the_background(tier: Tier) {
    let host = Host::on(tier, "");
    let (ticking, doomed) = (host.create(), host.create());
    ticking.start_job("for tick in 1 2 3 4 5 6; do sleep 1; echo $tick >tick; done");
    ticking.set(json!({ "idle_ttl_s": 1 }));
    ticking.is("running", "timer");
    let (listed, watched) = (stdout(host.cli(&["ls"])), stdout(host.cli(&["top", "--interval", "100ms"])));
    assert!(listed.contains(" WHY ") && watched.contains(" WHY"), "{listed}{watched}");
    ticking.is("paused", "idle");
    assert_eq!((ticking.events("busy", ""), ticking.events("pause", "idle")), (1, 1));
    assert_eq!(ticking.run("cat tick"), "6");

    // Following a log is no use of the sandbox.
    let spin = "end=$((SECONDS + 4)); while ((SECONDS < end)); do :; done; echo computed";
    for (sandbox, command, printed) in
        [(&ticking, spin, "computed\n"), (&doomed, "sleep 4; echo slept", "slept\n")]
    {
        let process = stdout(host.cli(&["exec", "--detach", &sandbox.id, command]));
        let logs = host
            .command(&["process", "logs", "--follow", &sandbox.id, process.trim()])
            .stdout(Stdio::piped())
            .spawn();
        sandbox.set(
            json!({ "idle_ttl_s": 2, "idle_action": if sandbox.id == doomed.id { "kill" } else { "pause" } }),
        );
        assert_eq!(stdout(logs.unwrap().wait_with_output().unwrap()), printed);
    }
    until("the idle one is killed", || is_gone(&doomed));
}

fn a_pinned_sandbox_stays_awake(tier: Tier) {
    let host = Host::on(tier, "");
    let pinned = host.create_with(json!({ "idle_ttl_s": 0.1, "kill_unused_s": 0.2, "pinned": true }));
    let other = host.create_with(json!({ "idle_ttl_s": 1 }));
    other.is("paused", "idle");
    let view = pinned.get("");
    assert_eq!([&view["why"], &view["pause_seq"]], [&json!("pinned"), &json!(0)]);

    stdout(host.cli(&["update", &other.id, "--pin"]));
    other.is("running", "pinned");
    assert_eq!(other.pause()["why"], "user");
    stdout(host.cli(&["update", &pinned.id, "--unpin"]));
    until("its timers run again", || is_gone(&pinned));
    assert_eq!(other.get("")["why"], "user");
}

fn every_kind_of_countdown_is_work(tier: Tier) {
    let host = Host::on(tier, "");
    let python =
        |code| format!("python3 -c 'import asyncio, select, signal, socket, threading, time; {code}'");
    let jobs = [
        python("asyncio.run(asyncio.sleep(4))"),
        python("threading.Event().wait(4)"),
        python("select.select([], [], [], 4)"),
        python("signal.alarm(4); signal.pause()"),
        python("server = socket.create_server((\"\", 0)); time.sleep(5)"),
        "timeout 4 sleep infinity".into(),
        "read -t 4 <> <(:)".into(),
    ];
    let sandboxes = jobs.each_ref().map(|job| {
        let sandbox = host.create();
        sandbox.start_job(job);
        sandbox.set(json!({ "idle_ttl_s": 1.5 }));
        sandbox
    });
    for (sandbox, job) in sandboxes.iter().zip(&jobs) {
        sandbox.is("paused", "idle");
        assert_eq!(
            sandbox.host.send("GET", &sandbox.route("/files/stat?path=done"), "").status,
            200,
            "{job}"
        );
    }
}

fn servers_and_shells_that_only_wait_sleep(tier: Tier) {
    let host = Host::with_workbench(tier);
    let sandbox = host.create();
    let answer =
        "redis-cli ping && su postgres -c 'psql -Atc \"select 7\"' && exec 3<>/dev/tcp/127.0.0.1/8000";
    sandbox.run(&format!(
        "for server in 'python3 -m http.server' redis-server 'sleep infinity' 'tail -f /dev/null'; do $server &>/dev/null & done
        pg_ctlcluster 15 main start; cd /; until ({answer}) &>/dev/null; do sleep 0.2; done"
    ));
    sandbox.exec(json!({ "command": "true", "session": "agent" }));
    sandbox
        .post("/processes", json!({ "command": "bash", "terminal": { "rows": 24, "cols": 80 } }))
        .expect(201);
    sandbox.set(json!({ "idle_ttl_s": 1 }));
    sandbox.is("paused", "idle");

    // A server that is really at work is another matter.
    sandbox.start_job("redis-cli eval 'local stop = redis.call(\"time\")[1] + 4; while redis.call(\"time\")[1] + 0 < stop do end' 0");
    sandbox.is("running", "cpu");
    sandbox.is("paused", "idle");
    assert_eq!(sandbox.run(&format!("test -e done && cd / && {answer}")), "PONG\n7");
    assert_eq!(sandbox.events("resume", ""), 0);
}

fn a_command_that_only_waits_sleeps_until_its_input_or_its_timeout(tier: Tier) {
    let host = Host::on(tier, "");
    let sandbox = host.create_with(json!({ "idle_ttl_s": 0.3 }));
    let mut cat = host.command(&["exec", "-i", &sandbox.id, "while read word; do sleep 1; echo $word; done"]);
    let mut cat = cat.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(cat.stdout.take().unwrap()).lines();
    for word in ["one", "two"] {
        writeln!(cat.stdin.as_ref().unwrap(), "{word}").unwrap();
        assert_eq!(lines.next().unwrap().unwrap(), word);
        sandbox.is("paused", "idle");
    }
    // Somebody is waiting for it, so it is not unused.
    sandbox.set(json!({ "kill_unused_s": 0.1 }));
    std::thread::sleep(Duration::from_secs(1));
    sandbox.set(json!({ "kill_unused_s": 0 }));
    drop(cat.stdin.take());
    assert!(cat.wait().unwrap().success());

    for (session, round) in [(None, 1), (Some("agent"), 2)] {
        let reply = sandbox.exec(json!({ "command": "sleep infinity", "timeout_s": 8, "session": session }));
        assert_eq!((&reply["timed_out"], sandbox.events("resume", "a timer is due")), (&json!(true), round));
    }

    // A client that has stopped reading stops the command, and gets the rest when it reads again.
    let mut flood =
        host.command(&["exec", &sandbox.id, "head -c 6M /dev/zero"]).stdout(Stdio::piped()).spawn().unwrap();
    std::io::Read::read_exact(flood.stdout.as_mut().unwrap(), &mut [0]).unwrap();
    sandbox.is("paused", "idle");
    assert_eq!(flood.wait_with_output().unwrap().stdout.len(), (6 << 20) - 1);
}

/// A host on which no two Linux guests fit.
pub fn cramped(tier: Tier) -> Host {
    let host = Host::with_memory(tier, "128M");
    host.configure("[admission]\nmemory_budget = '128M'\nevict_after = '20ms'");
    host.crash_and_restart();
    host
}

fn evicted_work_goes_on_by_itself_and_a_users_pause_does_not(tier: Tier) {
    let host = cramped(tier);
    let worker = host.create();
    worker.start_job("sleep 8");
    let tenant = host.create_with(json!({ "pinned": true }));
    worker.is("paused", "waiting_for_room");
    assert!(stdout(host.cli(&["ls"])).contains(" waiting_for_room"));
    host.crash_and_restart();
    worker.is("paused", "waiting_for_room");
    tenant.kill();
    worker.is("running", "timer");

    // A shutdown is torpor's choice too.
    signal(host.pid().cast_signed(), SIGUSR1);
    assert!(host.exit_status().success());
    host.start();
    worker.is("running", "idle");
    assert_eq!(worker.events("resume", "to go on with its work"), 2);
    worker.run("test -e done");

    worker.start_job("sleep 1000");
    let tenant = host.create_with(json!({ "pinned": true }));
    worker.is("paused", "waiting_for_room");
    worker.pause();
    tenant.kill();
    host.crash_and_restart();
    let idler = host.create();
    idler.is("running", "idle");
    assert_eq!(worker.get("")["why"], "user");
    worker.resume();
    idler.is("paused", "evicted");
}

fn a_guest_that_never_rests_takes_turns_and_meets_its_deadline(tier: Tier) {
    let host = cramped(tier);
    let greedy = host.create_with(json!({ "idle_ttl_s": 1, "idle_action": "kill" }));
    scope(|scope| {
        let spinning = scope.spawn(|| greedy.post("/exec", json!({ "command": "while :; do :; done" })));
        greedy.is("running", "cpu");
        let modest = host.create();
        assert_eq!(modest.run("sleep 4; echo served"), "served");
        assert!(
            greedy.events("resume", "to go on with its work") >= 1
                && modest.events("pause", "to make room") >= 1
        );
        greedy.set(json!({ "kill_after_s": 1 }));
        spinning.join().unwrap().refused(409, "interrupted", "was killed");
    });
}

/// Sends one reset, and forgets the connection.
fn abort(connection: TcpStream) {
    setsockopt(&connection, sockopt::Linger, &libc::linger { l_onoff: 1, l_linger: 0 }).unwrap();
}

fn data_wakes_a_guest_and_a_dead_connection_is_reset(tier: Tier) {
    on_own_network(|| {
        let host = Host::on(tier, &format!("[network]\ndns = {PRIVATE:?}\nallow = ['203.0.113.1:9000']"));
        let (listener, sandbox) = (
            TcpListener::bind("203.0.113.1:9000").unwrap(),
            host.create_with(json!({ "network": "outbound" })),
        );
        let connect = || {
            sandbox.start_job("exec 3<>/dev/tcp/203.0.113.1/9000; cat <&3 >&3");
            listener.accept().unwrap().0
        };
        let was_reset = || {
            sandbox.is("paused", "idle");
            sandbox.host.send("GET", &sandbox.route("/files/stat?path=done"), "").expect(200);
        };
        let peer = connect();
        sandbox.set(json!({ "idle_ttl_s": 0.2 }));
        let mut echoes = BufReader::new(&peer).lines();
        for word in ["one", "two"] {
            sandbox.is("paused", "idle");
            writeln!(&peer, "{word}").unwrap();
            assert_eq!(echoes.next().unwrap().unwrap(), word);
        }
        until("both wakes are logged", || sandbox.events("resume", "data has come for it") >= 2);

        // The peer gives up, and its last word is lost.
        sandbox.pause();
        shell(
            "nft 'add table ip loss; add chain ip loss out { type filter hook output priority -300; policy drop; }'",
        );
        abort(peer);
        shell("nft delete table ip loss");
        sandbox.resume();
        was_reset();

        // The same while there is no daemon.
        let peer = connect();
        sandbox.is("paused", "idle");
        host.stop(SIGKILL);
        abort(peer);
        host.start();
        until("it is woken", || sandbox.events("resume", "to check its connections") == 1);
        was_reset();
    });
}
