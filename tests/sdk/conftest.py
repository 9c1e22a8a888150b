"""One daemon for each tier, with both SDKs pointed at it."""

import json
import os
import re
import secrets
import subprocess
import tempfile
import time
from pathlib import Path

import certifi
import guests
import pytest

TORPOR = os.environ.get("TORPOR") or Path(__file__).parents[2] / "target/debug/torpor"


class Daemon:
    def __init__(self, directory, vmm):
        self.vmm, self.is_real = vmm, vmm != "sim"
        self.directory = directory
        self.key = secrets.token_hex()
        self.port = 0
        self.process = None

    def start(self):
        log = self.directory / "log"
        command = [TORPOR, "serve", "--config", os.devnull, "--vmm", self.vmm]
        command += ["--state-dir", self.directory / "state", "--socket", self.directory / "socket"]
        command += ["--e2b-listen", f"127.0.0.1:{self.port}"]
        env = {**os.environ, "TORPOR_E2B_API_KEY": self.key, "RUST_LOG": "info"}
        with log.open("w") as stderr:
            self.process = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stderr=stderr)

        def announced():
            assert self.process.poll() is None, log.read_text()
            return re.search(r"E2B API on http://127\.0\.0\.1:(\d+)\n", log.read_text())

        self.port = int(self.until(announced)[1])

    def stop(self):
        self.process.terminate()
        assert self.process.wait() == 0
        assert "panicked" not in (self.directory / "log").read_text()

    def cli(self, *arguments):
        command = [TORPOR, "--socket", self.directory / "socket", *arguments]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    def sandboxes(self):
        """What torpor itself says, by id."""
        return {view["id"]: view for view in json.loads(self.cli("ls", "--json"))}

    @staticmethod
    def until(holds):
        deadline = time.monotonic() + 300
        while not (value := holds()):
            assert time.monotonic() < deadline, "gave up waiting"
            time.sleep(0.02)
        return value


def pytest_collection_modifyitems(config, items):
    """On real guests, the tests that need the code interpreter's template are a long sweep."""
    if os.environ.get("TORPOR_MODEL_INTERPRETER"):
        return
    marked = [item for item in items if item.get_closest_marker("interpreter")]
    long = [item for item in marked if item.callspec.params["running"] != "stand_in"]
    config.hook.pytest_deselected(items=long)
    items[:] = [item for item in items if item not in long]


@pytest.fixture(scope="session", params=guests.TIERS)
def running(request):
    vmm = guests.vmm_of(request.param)
    with tempfile.TemporaryDirectory(prefix="torpor-sdk") as directory, pytest.MonkeyPatch.context() as patch:
        # Nothing inherited may send an SDK anywhere else.
        for name in list(os.environ):
            if name.startswith(("E2B_", "CUBE_")) or name.lower().endswith("_proxy"):
                patch.delenv(name)
        daemon = Daemon(Path(directory), vmm)
        guests.borrow_template(request.param, daemon.directory / "state")
        try:
            daemon.start()
            url = f"http://127.0.0.1:{daemon.port}"
            for name, value in {
                "E2B_API_URL": url,
                "E2B_SANDBOX_URL": url,
                "E2B_API_KEY": daemon.key,
                "CUBE_API_URL": url,
                "CUBE_PROXY_NODE_IP": "127.0.0.1",
                "CUBE_PROXY_PORT_HTTP": str(daemon.port),
                "CUBE_API_KEY": daemon.key,
                "CUBE_TEMPLATE_ID": "default",
                # Both load certificates even for plain HTTP, and the lab's host has none.
                "SSL_CERT_FILE": certifi.where(),
            }.items():
                patch.setenv(name, value)
            if daemon.is_real:
                guests.need_template(daemon.cli)
            yield daemon
        finally:
            daemon.stop()


@pytest.fixture(autouse=True)
def daemon(running):
    yield running
    if left := running.sandboxes():
        running.cli("kill", *left)


@pytest.fixture
def short_timeout(running):
    """Seconds in which a command has certainly begun, even under emulation."""
    return 10 if running.is_real else 2


@pytest.fixture
def other_user(running):
    if not running.is_real and os.geteuid() != 0:
        pytest.skip("the stand-in can change user only when it runs as root")
    return "nobody"
