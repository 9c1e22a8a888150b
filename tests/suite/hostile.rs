//! Guests that flood, stall or send garbage. Each is a mock in the place of a stand-in's vsock socket.

use std::{
    fs,
    io::{self, BufRead, BufReader, Read, Write},
    os::unix::net::{UnixListener, UnixStream},
    sync::mpsc,
    thread,
    time::Duration,
};

use serde_json::{Value, json};

use crate::{
    fixture::{Host, Sandbox, until},
    limits::{PATIENCE, allow_many_files, begin, peak_memory, reply, write_until_blocked},
};

/// Connections to the guest, each past the VMM's handshake and the daemon's request. Requests to start, feed or remove
/// a process are granted at once, so for an exec the connection is the one that reads its output.
struct Guest(mpsc::Receiver<UnixStream>);

impl Guest {
    /// It lasts until the sandbox's next resume.
    fn take_over(sandbox: &Sandbox) -> Self {
        let aside = sandbox.host.path("mock.sock");
        let (listener, (sender, connections)) = (UnixListener::bind(&aside).unwrap(), mpsc::channel());
        fs::rename(aside, sandbox.dir().join("vm/run/vsock.sock")).unwrap();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let Ok(request) = hear_request(&stream) else { continue };
                let process = &request["operation"]["process"];
                if process["start"].is_object() {
                    let _ = (&stream).write_all(&started());
                } else if process["act"][1] == "remove" || process["act"][1]["input"].is_object() {
                    let _ = (&stream).write_all(&message(json!("done")));
                } else if request["operation"]["survey"].is_object() {
                    // The daemon asks this whenever it likes, so it must not be taken for the test's own request.
                } else if sender.send(stream).is_err() {
                    break;
                }
            }
        });
        Self(connections)
    }

    fn answer(&self, bytes: &[u8]) -> UnixStream {
        let mut stream = self.0.recv_timeout(PATIENCE).unwrap();
        // The daemon may have heard enough.
        let _ = stream.write_all(bytes);
        stream
    }
}

fn hear_request(mut stream: &UnixStream) -> io::Result<Value> {
    BufReader::new(stream).read_line(&mut String::new())?;
    stream.write_all(b"OK 1\n")?;
    let mut length = [0; 4];
    stream.read_exact(&mut length)?;
    let mut request = vec![0; u32::from_be_bytes(length) as usize];
    stream.read_exact(&mut request)?;
    Ok(serde_json::from_slice(&request[1..])?)
}

fn frame(kind: u8, payload: &[u8]) -> Vec<u8> {
    [&u32::try_from(payload.len() + 1).unwrap().to_be_bytes()[..], &[kind], payload].concat()
}

fn message(message: Value) -> Vec<u8> {
    frame(b'M', message.to_string().as_bytes())
}

fn started() -> Vec<u8> {
    message(
        json!({ "process": { "id": "p", "pid": 7, "command": "", "terminal": false, "output_start": 0, "output_end": 0 } }),
    )
}

fn entry() -> Vec<u8> {
    message(
        json!({ "entry": { "name": "n", "path": "p".repeat(4000), "kind": "file", "size_bytes": 1, "mode": 0,
        "owner": "", "group": "", "modified": 0 } }),
    )
}

/// Ends when the daemon hangs up.
fn flood(mut stream: UnixStream, frame: Vec<u8>) -> thread::JoinHandle<()> {
    let frames = frame.repeat((1usize << 20).div_ceil(frame.len()));
    let mut heard = stream.try_clone().unwrap();
    thread::spawn(move || io::copy(&mut heard, &mut io::sink()));
    thread::spawn(move || while stream.write_all(&frames).is_ok() {})
}

fn call(sandbox: &Sandbox, method: &str, rest: &str, body: &str) -> UnixStream {
    begin(sandbox.host, &format!("{method} {}", sandbox.route(rest)), body)
}

fn exec(sandbox: &Sandbox) -> UnixStream {
    call(sandbox, "POST", "/exec", r#"{"command": "true"}"#)
}

/// Another sandbox is served, and this one can be paused, and resumed with its real agent. The fixture kills it.
#[track_caller]
fn assert_contained(sandbox: &Sandbox, guest: &Guest) {
    assert_eq!(sandbox.host.create().run("echo served"), "served");
    thread::scope(|scope| {
        scope.spawn(|| sandbox.pause());
        // It answers the request to flush its files with garbage.
        guest.answer(&frame(b'?', b""))
    });
    sandbox.resume();
    // Until the commands that were waiting have been told, it may be too crowded for another.
    until("it has room", || sandbox.post("/exec", json!({ "command": "true" })).status != 503);
    assert_eq!(sandbox.run("echo itself again"), "itself again");
}

#[test]
fn garbage_fails_its_own_request() {
    let host = Host::plain();
    let sandbox = host.create();
    let guest = Guest::take_over(&sandbox);
    for (garbage, words) in [
        (vec![0xff; 64], "broke the protocol"),
        (vec![0; 64], "broke the protocol"),
        (frame(b'?', b""), "broke the protocol"),
        (frame(b'M', &[b'['; 100_000]), "broke the protocol"),
        (message(json!("x".repeat(3 << 20))), "broke the protocol"),
        (frame(b'.', b""), "broke the protocol"),
        (started()[..9].into(), "lost the connection"),
    ] {
        for (method, rest) in [("POST", "/exec"), ("GET", "/files?path=p"), ("POST", "/forward?port=1")] {
            let client = call(&sandbox, method, rest, r#"{"command": "true"}"#);
            guest.answer(&garbage).shutdown(std::net::Shutdown::Write).unwrap();
            reply(client).refused(502, "guest_failed", words);
        }
    }
    assert_contained(&sandbox, &guest);
}

#[test]
fn a_guest_can_neither_forge_nor_fill_the_log() {
    let host = Host::plain();
    let sandbox = host.create();
    let guest = Guest::take_over(&sandbox);
    let words = format!("\nforged line\u{1b}[2J{}", "x".repeat(3 << 20));
    let refusal = message(json!({ "refused": { "reason": "invalid", "message": words } }));
    // After a snapshot the daemon greets the guest, and logs why that failed.
    let client = call(&sandbox, "POST", "/snapshots", "");
    let _greetings = [guest.answer(&refusal), guest.answer(&refusal)];
    reply(client).expect(201);
    let log = host.log();
    assert!(log.contains("forged line") && !log.contains("\nforged line") && log.len() < 64 << 10);
    sandbox.kill();
}

#[test]
fn a_guest_that_stalls_is_given_up_on() {
    let host = Host::configured("[timeouts]\nguest = '5s'");
    let sandbox = host.create();
    let guest = Guest::take_over(&sandbox);
    let stall = |client, said: &[u8]| (client, guest.answer(said));
    let mut upload = begin(&host, "GET /v1/health", "");
    reply(&upload).expect(200);
    write!(
        upload,
        "PUT {} HTTP/1.1\r\ncontent-length: {}\r\n\r\n",
        sandbox.route("/files?path=p"),
        1u64 << 40
    )
    .unwrap();
    let stalled = [
        stall(upload, &message(json!("alive"))),
        stall(exec(&sandbox), b""),
        stall(exec(&sandbox), &started()[..9]),
        stall(call(&sandbox, "GET", "/files/list?path=p", ""), &entry()),
        stall(call(&sandbox, "POST", "/forward?port=1", ""), b""),
    ];
    let timed =
        stall(call(&sandbox, "POST", "/exec", r#"{"command": "true", "timeout_s": 0.1}"#), &started());
    let untimed = stall(exec(&sandbox), &started());
    (&stalled[0].0).write_all(&vec![0; 16 << 20]).unwrap();

    stalled
        .iter()
        .for_each(|(client, _)| reply(client).refused(502, "guest_failed", "did not answer within 5s"));
    assert_eq!(reply(timed.0).expect(200)["timed_out"], true);
    assert_contained(&sandbox, &guest);
    reply(untimed.0).refused(409, "interrupted", "lost this command");
}

#[test]
fn a_kill_cuts_into_a_handshake_that_the_guest_never_answers() {
    let host = Host::configured("[timeouts]\nguest = '1h'");
    let sandbox = host.create();
    let guest = Guest::take_over(&sandbox);
    let (client, _greeting) = (call(&sandbox, "POST", "/snapshots", ""), guest.answer(b""));
    assert_eq!(host.create().run("echo served"), "served");
    sandbox.kill();
    reply(client).refused(409, "interrupted", "killed");
}

#[test]
fn floods_are_not_kept_and_others_are_served_meanwhile() {
    let host = Host::plain();
    let sandbox = host.create();
    let (guest, before) = (Guest::take_over(&sandbox), peak_memory(&host));
    let data = frame(b'1', &[b'x'; 64 << 10]);

    let listing = call(&sandbox, "GET", "/files/list?path=p", "");
    flood(guest.answer(b""), entry()).join().unwrap();
    reply(listing).refused(413, "too_large", "32 MiB");

    let (client, mut output) = (exec(&sandbox), guest.answer(&started()));
    (0..4096).for_each(|_| output.write_all(&data).unwrap());
    drop(client);

    let mut unread = Vec::new();
    for (method, rest, first) in [
        ("POST", "/exec/stream", started()),
        ("GET", "/files?path=p", entry()),
        ("POST", "/forward?port=1", message(json!("connected"))),
    ] {
        let (client, stream) = (call(&sandbox, method, rest, r#"{"command": "true"}"#), guest.answer(&first));
        stream.set_write_timeout(Some(Duration::from_millis(300))).unwrap();
        write_until_blocked(&stream, &data);
        unread.push((client, stream));
    }
    assert!(peak_memory(&host) < before + (128 << 20));

    let noise = [message(json!("alive")), frame(b'1', b""), frame(b'2', b"x")];
    let floods = noise.map(|frame| (exec(&sandbox), flood(guest.answer(&started()), frame)));
    assert_contained(&sandbox, &guest);
    for (client, flood) in floods {
        reply(client).refused(409, "interrupted", "lost this command");
        flood.join().unwrap();
    }
}

#[test]
fn a_guest_that_ends_no_command_ties_up_only_so_many_connections() {
    allow_many_files();
    let host = Host::plain();
    let sandbox = host.create();
    let guest = Guest::take_over(&sandbox);
    let held: Vec<_> = (0..1000).map(|_| (exec(&sandbox), guest.answer(&started()))).collect();
    reply(exec(&sandbox)).refused(503, "busy", "1000 requests");
    assert_contained(&sandbox, &guest);
    held.iter().for_each(|(client, _)| reply(client).refused(409, "interrupted", "lost this command"));
}

#[test]
fn an_agent_is_asked_only_for_what_it_lists_and_the_rest_needs_a_rebuild() {
    let host = Host::plain();
    let (sandbox, abilities) = (host.create(), json!(["exec", "files", "from_a_later_release"]));
    let read = |path| serde_json::from_slice::<Value>(&fs::read(path).unwrap()).unwrap();
    let nonces = read(sandbox.dir().join("vm/machine.json"))["claim"]["running"]["nonces"].clone();
    let path = host.template_dir("default").join("record.json");
    assert_eq!(host.get("/v1/templates/default")["rebuild_brings"], json!([]));
    let mut record = read(path.clone());
    record["traits"]["abilities"] = abilities.clone();
    record["checksum"].take();
    fs::write(path, record.to_string()).unwrap();

    let guest = Guest::take_over(&sandbox);
    thread::scope(|scope| {
        scope.spawn(|| host.crash_and_restart());
        guest.answer(&message(
            json!({ "welcome": { "version": 1, "nonce": nonces[0], "abilities": abilities } }),
        ))
    });
    sandbox.post("/forward?port=80", json!({})).refused(
        501,
        "not_supported",
        "too old for port forwarding; rebuild",
    );
    // Such an agent runs a command on one connection.
    let client = exec(&sandbox);
    let [started, exited] =
        [json!({ "started": { "pid": 7 } }), json!({ "exited": { "exit_code": 3, "timed_out": false } })]
            .map(message);
    let _connection = guest.answer(&[started, frame(b'1', b"out"), exited].concat());
    let answer = reply(client).expect(200);
    assert_eq!((&answer["exit_code"], &answer["stdout"]), (&json!(3), &json!("out")));
    let listed = host.cli(&["template", "ls"]);
    assert!(
        String::from_utf8_lossy(&listed.stderr).contains("rebuilding default would bring port forwarding")
    );
}
