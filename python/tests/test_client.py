import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from torpor import ApiError, Client, TransportError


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
