import asyncio
import contextlib
import errno
import inspect
import json
import os
import pickle
import queue
import re
import shlex
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from torpor import ApiError, AsyncClient, Client, NotFoundError, TransportError
from torpor._calls import Calls


def test_a_sandbox_keeps_its_files_through_a_pause(daemon):
    client = daemon.client
    id = client.create(metadata={"owner": "é"}, env={"GREETING": "héllo"}).id
    assert client.snapshot_sizes(id) is None
    client.exec(id, 'echo "$GREETING" >note')
    paused = client.pause(id)
    assert (paused.state, paused.vmm_pid, paused.metadata) == ("paused", None, {"owner": "é"})
    assert client.snapshot_sizes(id)["pause_seq"] == 1
    assert client.resume(id).state == "running"
    assert client.exec(id, "cat note").stdout == "héllo\n"
    client.kill(id)
    assert client.list() == []


def test_an_id_stays_one_part_of_the_path(daemon):
    id = daemon.client.create().id
    with pytest.raises(ApiError) as raised:
        daemon.client.inspect(f"{id}/metrics?\r\n")
    assert (raised.value.status, raised.value.code) == (404, "sandbox_not_found")
    with pytest.raises(ValueError, match="empty"):
        daemon.client.kill("")


def test_a_request_past_the_limit_gets_the_daemons_refusal(daemon):
    with pytest.raises(ApiError, match="3 MiB"):
        daemon.client.exec(daemon.client.create().id, "x" * (8 << 20))


def test_threads_share_a_client_and_the_socket_comes_from_the_environment(daemon, monkeypatch):
    monkeypatch.setenv("TORPOR_SOCKET", daemon.socket)
    client = Client()
    id = client.create().id
    with ThreadPoolExecutor(16) as pool:
        outputs = pool.map(lambda number: int(client.exec(id, f"echo {number}").stdout), range(32))
    assert list(outputs) == list(range(32))


def test_a_missing_or_silent_daemon_is_a_transport_error(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(TransportError, match="start `torpor serve`"):
        Client("mute.sock").health()
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("mute.sock")
        listener.listen()
        with pytest.raises(TransportError, match="timed out"):
            Client("mute.sock", timeout=0.05).health()


def test_sessions_and_processes(daemon):
    client = daemon.client
    id = client.create().id
    assert client.exec(id, "x=é", session="s").session_opened
    assert client.exec(id, "echo $x", session="s").stdout == "é\n"
    assert [session.name for session in client.sessions(id)] == ["s"]
    client.end_session(id, "s")

    counter = client.start(id, "wc -c; exit 3", stdin=True).id
    assert client.wait(id, counter, timeout=0.1) is None
    client.send(id, counter, bytes(1_100_000), close=True)
    assert b"".join(piece.data for piece in client.output(id, counter, follow=True)) == b"1100000\n"
    assert [(piece.data, piece.next_offset) for piece in client.output(id, counter, offset=6)] == [
        (b"0\n", 8)
    ]
    assert client.process(id, counter).exit.exit_code == 3
    client.remove(id, counter)

    terminal = client.start(id, "read; stty size; exec sleep 1000", terminal=(24, 80))
    client.resize(id, terminal.id, 30, 100)
    client.send(id, terminal.id, "\n")
    assert any(b"30 100" in piece.data for piece in client.output(id, terminal.id, follow=True))
    client.signal(id, terminal.id, "TERM")
    assert client.wait(id, terminal.id).exit_code == 143
    assert [process.pid for process in client.processes(id)] == [terminal.pid]


def test_a_file_error_is_the_matching_os_error(stand_in):
    client = stand_in.client
    with client.sandbox() as sandbox:
        for path, kinds in [
            (".", (IsADirectoryError, ApiError)),
            ("none", (FileNotFoundError, NotFoundError)),
        ]:
            with pytest.raises(kinds[0]) as raised:
                client.read_file(sandbox.id, path)
            # The pool's errors cross between processes.
            error = pickle.loads(pickle.dumps(raised.value))
            assert all(isinstance(error, kind) for kind in kinds) and str(error) == raised.value.message
        assert error.errno == errno.ENOENT
        assert client.set_kill(sandbox.id, unused=900).kill_unused_s == 900


def test_links_special_files_and_attributes(stand_in):
    client = stand_in.client
    with client.sandbox() as sandbox:
        client.write_file(sandbox.id, "first", b"")
        client.link(sandbox.id, "second", "first")
        client.set_attributes(sandbox.id, "second", mode=0o640, modified_ns=1_500_000_001)
        client.mknod(sandbox.id, "pipe")
        said = client.exec(sandbox.id, "stat -c '%h %a %.9Y' first; stat -c '%F %a' pipe").stdout
        assert said == "2 640 1.500000001\nfifo 644\n"


def test_files_copies_and_archives(stand_in):
    client, name = stand_in.client, "a b/é?&+%2E"
    with client.sandbox() as sandbox:
        id = sandbox.id
        assert client.write_file(id, name, [b"\0", b"\xff"], mode=0o600).mode == 0o600
        snapshot = client.snapshot(id, "kept")
        assert client.template("kept") == client.templates()[1]
        client.rename(id, name, client.make_dir(id, "d").path + "/moved")
        client.symlink(id, "d/link", "moved")
        assert sorted(entry.kind for entry in client.list_dir(id, "d")) == ["file", "symlink"]
        client.remove_file(id, "d")
        with pytest.raises(NotFoundError):
            client.stat(id, "d")
        client.rollback(id, snapshot.id)
        (fork,) = client.fork(id, metadata={"try": "2"})
        assert (fork.parent, client.set_idle(fork.id, 99, "kill").idle_ttl_s) == (id, 99)
        moved = client.import_archive(client.export(fork.id, thin=True))
        assert client.read_file(client.reboot(moved).id, name) == b"\0\xff"
        assert client.metrics(moved).rss_bytes > 0 == len(client.logs(moved).console)
        client.import_archive(client.export_template("kept"), name="again")
        client.remove_template("kept")
        assert [holder["name"] for holder in client.usage()["snapshots"]["each"]] == ["again"]
    assert id not in stand_in.states()


def test_the_asynchronous_client_runs_calls_at_once_and_cancels_them(daemon):
    async def use(client):
        async with client.sandbox() as sandbox:
            id = sandbox.id
            meet = "touch {0}; until [ -e {1} ]; do sleep 0.05; done; echo {0}"
            results = await asyncio.gather(*(client.exec(id, meet.format(*pair)) for pair in ("ab", "ba")))
            assert [result.stdout for result in results] == ["a\n", "b\n"]

            slow = asyncio.create_task(client.exec(id, "touch begun; sleep 1000", session="s"))
            await client.exec(id, "until [ -e begun ]; do sleep 0.05; done")
            slow.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await slow
            assert (await client.exec(id, "echo free", session="s")).stdout == "free\n"

            await client.write_file(id, "note", iter([b"a", b"b"]))
            process = await client.start(id, "cat note")
            assert [piece.data async for piece in client.output(id, process.id, follow=True)] == [b"ab"]
            with pytest.raises(NotFoundError):
                await client.inspect("..")
        assert await client.list() == []
        with pytest.raises(TransportError, match="start `torpor serve`"):
            await AsyncClient(daemon.dir / "none").health()

    asyncio.run(use(AsyncClient(daemon.socket)))


ECHO = """
import socket
server = socket.create_server(("127.0.0.1", 0))
print(server.getsockname()[1], end="")
while True:
    with server.accept()[0] as peer:
        while piece := peer.recv(99):
            peer.sendall(piece)
"""


def test_streams_flow_both_ways_at_once(daemon):
    client, asynchronous = daemon.client, AsyncClient(daemon.socket)
    id, large = client.create().id, [os.urandom(1 << 16) for _ in range(48)]

    async def collect(stream):
        return [item async for item in stream]

    command = "cat; echo said >&2; exit 3"
    for *chunks, exit in (
        client.exec_stream(id, command, stdin=iter(large)),
        asyncio.run(collect(asynchronous.exec_stream(id, command, stdin=b"".join(large)))),
    ):
        heard = [
            b"".join(each.data for each in chunks if each.stream == name) for name in ("stdout", "stderr")
        ]
        assert (heard, exit.exit_code) == ([b"".join(large), b"said\n"], 3)

    server = client.start(id, f"python3 -uc {shlex.quote(ECHO)}").id
    port = int(next(client.output(id, server, follow=True)).data)
    lines = queue.Queue()
    lines.put(b"ping")
    replies = client.forward(id, port, iter(lines.get, None))
    assert next(replies) == b"ping"
    lines.put(None)
    assert list(replies) == []
    assert asyncio.run(collect(asynchronous.forward(id, port, b"pong"))) == [b"pong"]


def test_a_body_that_raises_is_not_taken_for_a_whole_one(stand_in):
    def broken():
        yield b"half"
        raise KeyError("mine")

    client = stand_in.client
    id = client.create().id
    with pytest.raises(KeyError, match="mine"):
        asyncio.run(AsyncClient(stand_in.socket).write_file(id, "note", broken()))
    with pytest.raises(KeyError, match="mine"):
        list(client.exec_stream(id, "cat", stdin=broken()))
    with pytest.raises(NotFoundError):
        client.stat(id, "note")


def test_every_route_has_a_method(tmp_path, monkeypatch):
    # Each argument is "1", and one is a local path.
    (tmp_path / "1").mkdir()
    monkeypatch.chdir(tmp_path)
    spec = json.loads((Path(__file__).parents[2] / "docs/openapi.json").read_text())
    routes = {
        (verb.upper(), re.sub("{.*?}", "1", path)) for path in spec["paths"] for verb in spec["paths"][path]
    }
    for name in (name for name in vars(Client) if hasattr(Calls, name) and not name.startswith("_")):
        make = getattr(Calls, name).declared
        needed = [each for each in inspect.signature(make).parameters.values() if each.default is each.empty]
        named = {each.name: "1" for each in needed if each.kind is each.KEYWORD_ONLY}
        made = make(*("1" for each in needed if each.kind < each.KEYWORD_ONLY), **named)
        for request in getattr(made, "requests", None) or [made.request]:
            routes.discard((request.method, request.path.partition("?")[0]))
    assert routes == set()


def test_the_wheel_works_outside_the_checkout(stand_in, tmp_path):
    source = shutil.copytree(Path(__file__).parents[1], tmp_path / "source")
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, source], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    subprocess.run([*pip, "install", "--no-deps", "--target", tmp_path / "site", wheel], check=True)
    shutil.rmtree(source)
    program = """
import torpor, torpor.bench
from types import SimpleNamespace
provider = torpor.bench.build_provider(SimpleNamespace(workflow_type="replay"))
result = provider.exec(provider.create_one(1), "str_replace_editor create f --file_text a")
print(torpor.__file__, result.stdout)
"""
    env = {**os.environ, "PYTHONPATH": tmp_path / "site", "TORPOR_SOCKET": stand_in.socket}
    said = subprocess.check_output([sys.executable, "-S", "-c", program], env=env, cwd=tmp_path, text=True)
    assert said.split() == [str(tmp_path / "site/torpor/__init__.py"), "Created", "f"]
    assert (tmp_path / "site/torpor/py.typed").exists()
    assert "--scenario" in subprocess.check_output(
        [tmp_path / "site/bin/torpor-bench", "-h"], env=env, text=True
    )


def test_events_are_followed(stand_in):
    client = stand_in.client
    with client.sandbox() as sandbox, ThreadPoolExecutor() as pool:
        first = pool.submit(next, client.events())
        while not first.done():
            client.pause(client.resume(sandbox.id).id)
        assert first.result().id == sandbox.id


def test_both_clients_have_the_same_methods():
    sync, other = ([name for name in dir(kind) if not name.startswith("_")] for kind in (Client, AsyncClient))
    assert sync == other
