import asyncio
import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from torpor import ApiError, AsyncClient, Client, NotFoundError, TransportError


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
    with pytest.raises(ApiError, match="1 MiB"):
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
