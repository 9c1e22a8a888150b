"""Both providers, through the daemon, to the fake `cape`."""

import asyncio
import http.client
import importlib
import json
import socket
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from conftest import running, until

TESTS = Path(__file__).parent
RUNTIME = """
import http.server, os

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200, os.environ["GREETING"])
        self.end_headers()

http.server.HTTPServer(("127.0.0.1", int(os.environ["AGENTIX_BIND_PORT"])), Handler).serve_forever()
"""


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o700)


def states(pool):
    return [path.read_text() for path in sorted(pool.glob("req-*/state"))]


def asked(pool, *flags):
    (argv,) = (
        argv for argv in map(json.loads, (pool / "calls").read_text().splitlines()) if argv[0] == "run"
    )
    return [argv[argv.index(flag) + 1] for flag in flags]


@pytest.fixture
def cape(tmp_path):
    script(
        tmp_path / "cape",
        f'#!/bin/sh\nexec {sys.executable} {TESTS.parents[1]}/tests/fake_cape.py {tmp_path} "$@"',
    )
    script(tmp_path / "token", "secret")
    script(tmp_path / "bundle/runtime/bootstrap.sh", f"#!{sys.executable}{RUNTIME}")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    paths = {"binary": "cape", "token_file": "token", "meta_root": "meta", "workspace_root": "work"}
    settings = {key: str(tmp_path / name) for key, name in paths.items()}
    settings |= dict(controller_url="http://127.0.0.1:9", pool="p", user="u", node_address="127.0.0.1")
    settings |= dict(ports=str(port), poll_interval="50ms", watch_interval="50ms", cpu=4)
    with running(
        config="".join(f"cape.{key} = {json.dumps(value)}\n" for key, value in settings.items())
    ) as daemon:
        yield daemon
    assert set(states(tmp_path)) <= {"CANCELLED", "EXPIRED"}


@pytest.fixture
def agentix(cape, monkeypatch):
    monkeypatch.syspath_prepend(TESTS / "mock_agentix")
    return importlib.import_module("torpor.agentix").TorporProvider(cape.socket)


def config(pool, **resource):
    resource = SimpleNamespace(**resource) if resource else None
    return SimpleNamespace(
        image="task:1", bundle=str(pool / "bundle"), env={"GREETING": "hi"}, resource=resource
    )


def test_agentix_gets_a_bundle_that_answers(agentix, cape, tmp_path):
    made = asyncio.run(agentix.create(config(tmp_path, gpu=2, cpu=None, memory="16g")))
    runtime = http.client.HTTPConnection(made.runtime_url.removeprefix("http://"))
    runtime.request("GET", "/")
    assert (made.status, runtime.getresponse().reason) == ("running", "hi")
    assert asked(tmp_path, "--image", "--gpus", "--cpu-cores", "--memory-gb") == ["task:1", "2", "4", "16"]
    assert asyncio.run(agentix.get(made.sandbox_id)) == made

    (tmp_path / "expired").write_text("EXPIRED")
    (tmp_path / "expired").replace(tmp_path / "req-000001/state")
    until(lambda: asyncio.run(agentix.get(made.sandbox_id)).status == "exited")
    for _ in range(2):
        asyncio.run(agentix.delete(made.sandbox_id))
    with pytest.raises(KeyError):
        asyncio.run(agentix.get(made.sandbox_id))


def test_a_create_that_is_cancelled_in_the_queue_gives_its_lease_up(agentix, cape, tmp_path):
    async def give_up():
        creating = asyncio.create_task(agentix.create(config(tmp_path)))
        await asyncio.to_thread(until, lambda: states(tmp_path) == ["QUEUED"])
        creating.cancel()

    (tmp_path / "queue").touch()
    asyncio.run(give_up())
    until(lambda: states(tmp_path) == ["CANCELLED"] and cape.states() == {})


def test_the_bench_runs_commands_on_a_lease(cape, tmp_path):
    provider = cape.provider(backend="cape", gpus=2)
    (inst,) = provider.create_all().values()
    assert provider.exec(inst, "echo $CUDA_VISIBLE_DEVICES").stdout == "0,1\n"
    assert asked(tmp_path, "--gpus") == ["2"]
    provider.cleanup_all()
    assert states(tmp_path) == ["CANCELLED"]
