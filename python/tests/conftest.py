"""Daemons to test against. The binary is $TORPOR, or else the debug build."""

import os
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import guests
import pytest

from torpor import Client, TransportError
from torpor.bench import build_provider

TORPOR = os.environ.get("TORPOR") or str(Path(__file__).parents[2] / "target/debug/torpor")


def until(holds):
    deadline = time.monotonic() + 120
    while not holds():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.005)


class Daemon:
    def __init__(self, dir, vmm, config):
        self.dir, self.vmm = dir, vmm
        self.socket = str(dir / "torpor.sock")
        self.client = Client(self.socket)
        (dir / "faults").mkdir()
        (dir / "torpor.toml").write_text(config)

    def start(self):
        command = [TORPOR, "serve", "--vmm", self.vmm, "--socket", self.socket]
        command += ["--config", self.dir / "torpor.toml", "--state-dir", self.dir / "state"]
        self.process = subprocess.Popen(command, env={**os.environ, "TORPOR_FAULTS": self.dir / "faults"})
        until(self.answers)

    def answers(self):
        assert self.process.poll() is None, "the daemon has exited"
        try:
            return self.client.health()
        except TransportError:
            return False

    def stop(self):
        self.process.terminate()
        self.process.wait()

    def cli(self, *arguments):
        command = [TORPOR, "--socket", self.socket, *arguments]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    def states(self):
        return {sandbox.id: sandbox.state for sandbox in self.client.list()}

    def provider(self, count=1, workflow="replay", batch=None, **block):
        config = SimpleNamespace(
            total_count=count, workflow_type=workflow, create_batch_size=batch, create_batch_interval=0
        )
        return build_provider(config, {"torpor": {"socket": self.socket, **block}})


@contextmanager
def running(tier="stand_in", config=""):
    # pytest's own directories can be too deep for a socket's path.
    with tempfile.TemporaryDirectory(prefix="torpor-test") as dir:
        daemon = Daemon(Path(dir), guests.vmm_of(tier), config)
        guests.borrow_template(tier, daemon.dir / "state")
        daemon.start()
        try:
            yield daemon
        finally:
            if daemon.process.poll() is not None:
                daemon.start()
            daemon.cli("kill", "--all")
            daemon.stop()


@pytest.fixture(scope="session", params=guests.TIERS)
def shared_daemon(request):
    with running(request.param) as daemon:
        if daemon.vmm != "sim":
            guests.need_template(daemon.cli)
        source = daemon.client.create()
        daemon.client.exec(source.id, "echo other >origin")
        daemon.client.request("POST", f"/v1/sandboxes/{source.id}/snapshots", {"name": "other"})
        daemon.client.kill(source.id)
        yield daemon


@pytest.fixture
def daemon(shared_daemon):
    """Has no sandboxes, and the templates `default` and `other`."""
    yield shared_daemon
    shared_daemon.cli("kill", "--all")


@pytest.fixture
def stand_in():
    """A daemon that the test may stop."""
    with running() as daemon:
        yield daemon
