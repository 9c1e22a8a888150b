"""What the e2b package leaves running in a sandbox, and how it is reached."""

import json
import os
import socket
import subprocess
from pathlib import Path

import httpx
import pytest
from e2b import (
    CommandExitException,
    FilesystemEventType,
    FileType,
    NotFoundException,
    PtySize,
    Sandbox,
    SandboxNotRunningException,
)

# It prints its port, shows each request's headers, and echoes after an upgrade.
SERVER = """
import http.server, json
class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    def do_POST(self):
        sent = self.rfile.read(int(self.headers["content-length"])).decode()
        body = json.dumps({"sent": sent, "path": self.path, **dict(self.headers)}).encode()
        self.wfile.write(b"HTTP/1.1 418 Tea\\r\\nContent-Length: %d\\r\\n\\r\\n%b" % (len(body), body))
    def do_GET(self):
        self.wfile.write(b"HTTP/1.1 101 Go\\r\\nConnection: Upgrade\\r\\nUpgrade: websocket\\r\\n\\r\\n")
        for line in self.rfile:
            self.wfile.write(line.upper())
server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
print(server.server_port, flush=True)
server.serve_forever()
"""


@pytest.fixture
def sandbox():
    return Sandbox.create()


def serve(sandbox):
    sandbox.files.write("server.py", SERVER)
    server, printed = sandbox.commands.run("python3 server.py", background=True, timeout=0), ""
    for out, _, _ in server:
        if (printed := printed + (out or "")).endswith("\n"):
            return server, sandbox.get_host(int(printed))


def test_a_command_is_listed_fed_and_joined_again(daemon, sandbox):
    left = sandbox.commands.run(
        "cat; echo $E2B_SANDBOX_ID; pwd", background=True, stdin=True, cwd="~", timeout=0
    )
    left.disconnect()
    if daemon.is_real:
        sandbox.pause()
    assert [(found.pid, found.cwd) for found in sandbox.commands.list()] == [(left.pid, "~")]
    joined = sandbox.commands.connect(left.pid, timeout=0)
    sandbox.commands.send_stdin(left.pid, "é\n")
    if daemon.is_real:
        sandbox.pause()
    sandbox.commands.close_stdin(left.pid)
    assert joined.wait().stdout == f"é\n{sandbox.sandbox_id}\n" + sandbox.commands.run("echo ~").stdout
    assert sandbox.commands.list() == []
    with pytest.raises(NotFoundException):
        sandbox.commands.connect(4_000_000)


def test_a_kill_tells_a_commands_client(sandbox):
    command = sandbox.commands.run("sleep 1000", background=True)
    sandbox.kill()
    with pytest.raises(SandboxNotRunningException, match="was killed or reached its end of life"):
        command.wait()


def test_a_pty_has_its_size_and_its_exit_code(sandbox):
    terminal, shown = sandbox.pty.create(PtySize(rows=24, cols=80)), []
    sandbox.pty.resize(terminal.pid, PtySize(rows=30, cols=100))
    sandbox.pty.send_stdin(terminal.pid, b"stty size; exit 3\n")
    with pytest.raises(CommandExitException) as raised:
        terminal.wait(on_pty=shown.append)
    assert raised.value.exit_code == 3
    assert b"30 100" in b"".join(shown)


def test_files_are_watched_packed_and_annotated(daemon, sandbox):
    files = sandbox.files
    files.make_dir("tree")
    watcher = files.watch_dir("tree", recursive=True)
    if daemon.is_real:
        sandbox.pause()
    assert files.write("tree/a/note", "x" * 9999, gzip=True, metadata={"by": "me"}).metadata == {"by": "me"}
    assert (files.read("tree/a/note"), files.get_info("tree/a/note").metadata) == ("x" * 9999, {"by": "me"})
    assert files.write("tree/a/note", "again").metadata is None
    assert ("a/note", FilesystemEventType.WRITE) in [
        (event.name, event.type) for event in watcher.get_new_events()
    ]
    watcher.stop()
    sandbox.commands.run("ln -s tree link")
    link = files.get_info("link")
    assert (link.type, link.symlink_target) == (FileType.SYMLINK, files.get_info("tree").path)


def test_a_signed_url_opens_one_file_for_a_while(sandbox):
    Sandbox.create().files.write("note", "another's")
    assert httpx.post(sandbox.upload_url("note"), files={"file": b"mine"}).is_success
    url = sandbox.download_url("note", use_signature_expiration=1000)
    assert httpx.get(url).text == "mine"
    two = [("file", ("note", b"mine")), ("file", ("other", b""))]
    for refused in (
        httpx.get(url.replace("path=note", "path=other")),
        httpx.post(url, content=b""),
        httpx.get(sandbox.download_url("note", use_signature_expiration=-9)),
        httpx.post(sandbox.upload_url("note"), files=two),
    ):
        assert refused.status_code == 401
    assert not sandbox.files.exists("other")


def test_looking_moves_no_end_and_wakes_nothing():
    sandbox = Sandbox.create(timeout=1000)
    end = sandbox.get_info().end_at
    (sample,) = sandbox.get_metrics()
    assert 0 < sample.mem_used < sample.mem_total
    assert Sandbox.connect(sandbox.sandbox_id, timeout=10).get_info().end_at == end
    sandbox.pause()
    assert (sandbox.get_metrics(), sandbox.is_running()) == ([], False)


def test_a_background_command_that_outlasts_the_timeout_finishes_before_the_pause(daemon):
    sandbox = Sandbox.create(timeout=1, lifecycle={"on_timeout": "pause"})
    command = sandbox.commands.run("sleep 4; echo built", background=True, timeout=0)
    assert command.wait().stdout == "built\n"


def test_a_request_to_a_port_wakes_the_sandbox_and_an_idle_connection_does_not_hold_it(daemon):
    sandbox = Sandbox.create(timeout=1000, lifecycle={"on_timeout": "pause"})
    _server, host = serve(sandbox)
    with socket.create_connection(("127.0.0.1", daemon.port)) as raw, raw.makefile("rb") as replies:
        raw.sendall(
            f"GET / HTTP/1.1\r\nHost: {host}\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n".encode()
        )
        assert b"".join(iter(replies.readline, b"\r\n")).startswith(b"HTTP/1.1 101 ")
        raw.sendall(b"both ways\n")
        assert replies.readline() == b"BOTH WAYS\n"
    with httpx.Client(
        base_url=f"http://127.0.0.1:{daemon.port}", headers={"host": host}, timeout=None
    ) as client:
        reply = client.post("/sandboxes?a=%20", content="é", headers={"x-api-key": daemon.key})
        assert (reply.status_code, reply.json()["sent"], reply.json()["path"]) == (
            418,
            "é",
            "/sandboxes?a=%20",
        )
        assert daemon.key not in reply.text
        sandbox.set_timeout(1)
        daemon.until(lambda: daemon.sandboxes()[sandbox.sandbox_id]["state"] == "paused")
        # The stand-in keeps no server through a pause.
        assert client.post("/").status_code == (418 if daemon.is_real else 502)


def test_private_ports_need_their_own_token(daemon):
    network = {"allow_public_traffic": False, "mask_request_host": "inside:${PORT}"}
    sandbox, other = Sandbox.create(network=network), Sandbox.create(network=network)
    _server, host = serve(sandbox)

    def ask(token):
        headers = {"host": host, "e2b-traffic-access-token": token}
        return httpx.post(f"http://127.0.0.1:{daemon.port}", headers=headers, timeout=None)

    assert [ask(token).status_code for token in ("", other.traffic_access_token)] == [403, 403]
    assert ask(sandbox.traffic_access_token).json()["Host"] == "inside:" + host.partition("-")[0]


def test_the_javascript_sdk(daemon):
    if not os.environ.get("TORPOR_TEST_NODE_MODULES"):
        pytest.skip("no JavaScript SDK; scripts/test provides one")
    env = {
        **os.environ,
        "NODE_PATH": os.environ["TORPOR_TEST_NODE_MODULES"],
        "KEEPS_MEMORY": json.dumps(daemon.is_real),
    }
    subprocess.run(["node", Path(__file__).with_name("e2b.cjs")], env=env, check=True)


def test_a_handle_that_is_never_read_holds_up_nobody(sandbox):
    sandbox.commands.run("yes | head -c 8M; touch done", background=True, timeout=0)
    sandbox.commands.run("until [ -e done ]; do sleep 0.2; done", timeout=240)


def test_a_command_that_has_ended_gives_its_status(sandbox):
    command = sandbox.commands.run("echo result", background=True)
    assert command.wait().stdout == "result\n"
    assert sandbox.commands.connect(command.pid).wait().exit_code == 0
